"""What the metrics of rows that everyone can name tell of their labels."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr

LAX = hr.Policy(strategies=("joint", "local", "cyclic"))


def flagged(n_rows, n_cases):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(900, 4))).add_prefix("x")
    labels = (frame.x0 + 2 * rng.normal(size=900) > 0).to_numpy() * 1
    labels[:n_rows] = rng.permutation(n_rows) < n_cases
    return frame.assign(y=labels, late=np.arange(900) < n_rows)


def hospitals(frame, **rules):
    return hr.simulate([frame[start::3] for start in range(3)], **rules)


@pytest.mark.parametrize(
    "model",
    [
        hr.BoostingClassifier(2),
        hr.BoostingClassifier(3, strategy="cyclic"),
        hr.ForestClassifier(2),
        hr.ForestClassifier(2, strategy="local"),
        hr.LogisticRegression(),
        hr.SVC(),
        hr.MLPClassifier(max_iter=2),
        hr.CoxRegression(),
    ],
    ids=repr,
)
def test_a_validation_column_with_a_few_cases_is_refused(model):
    def n_measured(n_cases, **rules):
        frame, roles = flagged(120, n_cases), {"validation": "late"}
        if isinstance(model, hr.CoxRegression):
            frame, roles = (
                frame.assign(dead=frame.y, y=np.exp(frame.pop("x3"))),
                roles | {"event": "dead"},
            )
        return model.fit(hospitals(frame, **rules), "y", **roles).validation_metrics_["rows"]

    with pytest.raises(hr.PolicyError, match="in the validation rows must have at least 20"):
        n_measured(3, policy=LAX)
    assert n_measured(20, policy=LAX) == n_measured(3) == 120
