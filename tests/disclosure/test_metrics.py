"""What the metrics of rows that everyone can name tell of their labels."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data.read import read_table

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
@pytest.mark.slow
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


@pytest.mark.parametrize("min_leaf", [1, 20], ids=["control", "protected"])
def test_one_log_loss_does_not_name_the_labels_of_a_small_set(min_leaf):
    """The loss gives the sum of the cases' scores. Meet in the middle, over all labellings."""
    frame = flagged(40, 20)
    sites = hospitals(frame, policy=hr.Policy(min_leaf=min_leaf))
    with sites.observe() as view:
        model = hr.LogisticRegression().fit(sites, "y", validation="late")
    scores = model.model_.scores(read_table(frame[:40]))[0]
    ((_, loss, _),) = view.totals()[-2]  # as the coordinator sees it, before any rounding
    assert model.validation_metrics_["log_loss"] == pytest.approx(float(loss) / 40, rel=1e-3)

    def subset_sums(values):
        return reduce(lambda sums, value: np.append(sums, sums + value), values, np.zeros(1))

    wanted = np.logaddexp(0, scores).sum() - float(loss) - subset_sums(scores[:20])
    order = np.argsort(others := subset_sums(scores[20:]))
    nearest = order[np.searchsorted(others[order], wanted - 5e-14).clip(max=len(order) - 1)]
    best = np.abs(others[nearest] - wanted).argmin()
    found = np.array([[best], [nearest[best]]]) >> np.arange(20) & 1
    right = np.mean(found.ravel() == frame.y[:40])
    assert right == 1 if min_leaf == 1 else right < 0.85
