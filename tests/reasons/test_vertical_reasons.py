"""Reasons from a vertical model equal exact Shapley values on the opened one."""

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.data.read import read_table
from tests.reasons.exact import shapley
from tests.reasons.lending import BANK, GROUPS, SHOP, TELCO, customers, sites

slow = pytest.mark.slow
SMALL = {"max_depth": 4, "max_bins": 16}
STEP = 2.0**-10


def boosting(protocol, **options):
    return hr.BoostingClassifier(10, learning_rate=0.4, protocol=protocol, **SMALL | options)


def players(names):
    columns = {"telco": TELCO, "shop": SHOP} | {f"telco.{k}": v for k, v in GROUPS.items()}
    return [columns.get(name, [name]) for name in names]


@pytest.mark.parametrize(
    ("model", "label", "n_sites", "groups"),
    [
        (boosting("sealed"), "binary", 2, GROUPS),
        (boosting("buckets", epsilon=50), "binary", 3, GROUPS),
        pytest.param(boosting("two-party"), "binary", 2, GROUPS, marks=slow),
        pytest.param(boosting("buckets", epsilon=50), "classes", 2, None, marks=slow),
        pytest.param(boosting("sealed", max_depth=2), "classes", 3, None, marks=slow),
        pytest.param(hr.ForestRegressor(10, **SMALL), "amount", 2, GROUPS, marks=slow),
    ],
)
def test_trees_give_exact_shapley_values(model, label, n_sites, groups):
    frame = customers(label=label)
    model.fit(sites(frame, n_sites), "y")
    rows = frame[frame.id % 5 > 0][:60]
    explained = hr.explain(model, sites(rows, n_sites, groups))
    partners = ["telco.bills", "telco.usage"] if groups else ["telco"]
    assert explained.names == (*BANK, *partners, *["shop"] * (n_sites - 2))

    opened, step = model.open().model_, STEP * model.model_.label.scale
    base, values = shapley(opened, rows, players(explained.names))
    assert np.abs(values).max(axis=(0, 1)).min() > 10 * step
    assert np.abs(explained.values - values).max() < 0.6 * step
    assert np.abs(explained.base - base).max() < 3 * step
    predicted = opened.loss.predict(explained.scores.T)
    usual = getattr(model, "predict_proba", model.predict)(sites(rows, n_sites))
    np.testing.assert_allclose(predicted, usual, rtol=1e-6)


@pytest.mark.parametrize(
    ("protocol", "n_sites"), [("sealed", 3), pytest.param("two-party", 2, marks=slow)]
)
def test_a_regression_gives_each_term_less_its_mean(protocol, n_sites):
    frame = customers()
    model = hr.LogisticRegression(protocol=protocol).fit(sites(frame, n_sites), "y")
    common = frame[frame.id % 5 > 0]
    explained = hr.explain(model, sites(common, n_sites, GROUPS))
    opened = model.open().model_
    scores = opened.scores(read_table(common))[0]
    for at, columns in enumerate(players(explained.names)):
        term = opened.scores(
            read_table(common.head(1).drop(columns=columns).merge(common[columns], "cross"))
        )[0]
        np.testing.assert_allclose(explained.values[:, 0, at], term - term.mean(), atol=2**-7)
    np.testing.assert_allclose(explained.scores[:, 0], scores, atol=2**-7)
    np.testing.assert_allclose(explained.base, scores.mean(), atol=2**-5)


@pytest.mark.parametrize("model", [boosting("buckets", epsilon=50), boosting("sealed")])
@pytest.mark.parametrize("own", [BANK, []])
@slow
def test_a_partner_with_no_split_is_no_reason(model, own):
    frame = customers(200).assign(**dict.fromkeys(TELCO, 1))
    model.set_params(n_estimators=1).fit(sites(frame, own=own), "y")
    assert hr.explain(model, sites(frame, own=own)).names == tuple(own)
