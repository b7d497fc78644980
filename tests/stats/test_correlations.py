import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr

import hedgerow as hr
from hedgerow.statistics import correlations as module
from tests.helpers import patients, scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = patients("squared_error", 1200).drop(columns=["ward", "admitted"])
ROWS = ROWS.assign(far=1e9 + ROWS.dose, high=ROWS.y.where(ROWS.age > 50))
CONTROL = pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])


def sites_of(frame):
    return hr.simulate([frame[k::3] for k in range(3)], policy=hr.Policy(actions=("stats",)))


def test_pearson_s_are_those_of_pandas_and_scipy():
    found = hr.correlations(scatter(ROWS))
    pd.testing.assert_frame_equal(found.to_frame(), ROWS.corr(), atol=1e-6)
    pair, both = found["y", "marker"], ROWS.dropna(subset="marker")
    expected = pearsonr(both.y, both.marker)
    assert pair.rows == len(both)
    assert (pair.low, pair.high) == pytest.approx(expected.confidence_interval())
    assert pair.p_value == pytest.approx(expected.pvalue, rel=0.01)


@pytest.mark.parametrize(("method", "errors"), [("pearson", 0.01), ("spearman", 0.1)])
def test_under_a_policy_they_are_within_a_part_of_a_standard_error(method, errors):
    frame = ROWS.drop(columns="far")
    expected = frame.corr(method)
    for pair in hr.correlations(sites_of(frame), method=method).pairs:
        r = expected[pair.first][pair.second]
        assert abs(pair.correlation - r) <= errors * (1 - r * r) / pair.rows**0.5 + 1e-4


def sum_of_products(frame):
    """From the means and deviations of `stats`, and the correlation, unless it is withheld."""
    sites, n, (x, y) = sites_of(frame), len(frame), (frame.x, frame.y)
    r = hr.correlations(sites)["x", "y"].correlation
    return None if r is None else r * x.std() * y.std() * (n - 1) + n * x.mean() * y.mean()


@CONTROL
def test_columns_that_meet_in_one_row_do_not_give_its_value(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "_screen", lambda *_: (np.ones((2, 2), bool), np.zeros(2)))
    amounts, place = np.random.default_rng(0).uniform(50, 150, 15_000), np.arange(15_000)
    frame = pd.DataFrame({"x": 1.0 * (place <= 100), "y": amounts * (place >= 100) * (place < 200)})
    assert sum_of_products(frame) == (None if is_protected else pytest.approx(amounts[100], abs=4))


@CONTROL
def test_one_extreme_value_does_not_give_its_row_s_other_one(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "_FEWEST_SQUARES", 0)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["x", "y"])
    frame.loc[0, "x"] = 1e6
    expected = pytest.approx(1e6 * frame.y[0], abs=2e4)
    assert sum_of_products(frame) == (None if is_protected else expected)
    assert hr.correlations(sites_of(frame), method="spearman").pairs[0].correlation is not None


@pytest.mark.slow
@CONTROL
def test_two_flags_do_not_give_their_cross_tabulation(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "_ROUNDING_ROWS", 0)
    n_right, place = 0, np.arange(600)
    for both in range(60, 72):
        frame = pd.DataFrame({"x": place < 250, "y": (place >= 250 - both) & (place < 450 - both)})
        n_right += round(sum_of_products(frame)) == both
    assert n_right <= 3 if is_protected else n_right == 12


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"columns": ["age", "ward"]}, hr.DataError, "'ward' is text"),
        ({"columns": ["age", "AGE"]}, hr.DataError, "from 2 to 200 columns"),
        ({"method": "kendall"}, hr.SettingError, "method"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        hr.correlations(patients(), **options)


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.slow
def test_constant_and_empty_columns_have_none(method):
    frame = ROWS[["age"]].assign(one=0.1, none=np.nan)
    for sites in (frame, sites_of(frame)):
        assert [p.correlation for p in hr.correlations(sites, method=method).pairs] == [None] * 3


def test_the_interval_and_the_test_allow_for_coarse_rounding():
    """The exact correlation is 0.06, with p = 0.23. Taken as 0.1, it would be significant."""
    cells = np.repeat(range(4), [106, 94, 94, 106])
    sites = hr.simulate([{"a": cells // 2, "b": cells % 2}], study={"label": "a"})
    (pair,) = hr.correlations(sites).pairs
    assert pair.correlation == 0.1
    assert pair.p_value >= 0.23 and pair.low < 0.06 - 0.097 and pair.high > 0.06 + 0.097
