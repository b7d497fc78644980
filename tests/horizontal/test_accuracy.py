"""With default settings, as accurate as pooled XGBoost."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import hedgerow as hr
from tests.helpers import REAL_DATA, needs_real_data, scatter

SETS = [
    "adult",
    "bike_sharing",
    "credit_default",
    "diamonds",
    "flchain",
    "give_me_some_credit",
    "heart_disease",
    "nyc_flights",
    "wisdm_activity",
]


@needs_real_data
@pytest.mark.parametrize("name", SETS)
def test_reference_scores(name):
    about = json.loads((REAL_DATA / "reference.json").read_text())[name]
    frame = pd.read_parquet(REAL_DATA / about["file"]).drop(columns=about["drop"])
    is_test = np.arange(len(frame)) % 5 == 0
    loss = {"regression": "squared_error", "poisson": "poisson", "survival": "aft"}.get(
        about["task"]
    )
    model = hr.BoostingRegressor(loss=loss) if loss else hr.BoostingClassifier()
    model.fit(frame[~is_test], about["label"], event=about.get("event"))

    metric, theirs = about["metric"].removeprefix("mean_poisson_"), about["scores"]["xgboost"]
    ours = model.evaluate(frame[is_test])[metric]
    if metric in ("rmse", "deviance"):
        assert ours <= 1.03 * theirs
    else:
        margin = 0.02 if name == "heart_disease" else 0.01 if metric == "accuracy" else 0.005
        assert ours >= theirs - margin


@pytest.mark.parametrize("subsample", [1, 0.5])
@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.slow
def test_tables_that_are_mostly_duplicates(task, subsample):
    """Equal rows are rounded and sampled alike, so their noise does not average out."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(3, size=(8000, 4)), columns=list("abcd"))
    truth = 1 / (1 + np.exp(X.a * X.b / 2 - (X.c == 1) - X.d / 4))
    if task == "binary":
        y, objective = (rng.random(8000) < truth).astype(int), "binary:logistic"
        model = hr.BoostingClassifier(subsample=subsample).fit(scatter(X.assign(y=y), 2), "y")
        ours = model.predict_proba(X)[:, 1]
    else:
        y, objective = truth + rng.normal(scale=0.3, size=8000), "reg:squarederror"
        ours = hr.BoostingRegressor(subsample=subsample).fit(X, y).predict(X)

    settings = {"objective": objective, "eta": 0.1, "subsample": subsample, "nthread": 1}
    theirs = xgboost.train(settings, xgboost.DMatrix(X, y), 100).predict(xgboost.DMatrix(X))
    assert np.std(ours - truth) < 1.15 * np.std(theirs - truth)
