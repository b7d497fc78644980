"""optbinning's pooled scorecard: TRAIN TEST LABEL. It runs in a Python of its own."""

import json
import sys
import time

import pandas as pd
from optbinning import BinningProcess, Scorecard
from sklearn.linear_model import LogisticRegression

train, test, label = pd.read_parquet(sys.argv[1]), pd.read_parquet(sys.argv[2]), sys.argv[3]
names = list(train.columns.drop(label))
began = time.perf_counter()
card = Scorecard(BinningProcess(names), LogisticRegression(max_iter=1000))
card.fit(train[names], train[label], metric_missing="empirical")
seconds = time.perf_counter() - began
risks = card.predict_proba(test[names])[:, 1].tolist()
print(json.dumps({"risks": risks, "seconds": seconds}))
