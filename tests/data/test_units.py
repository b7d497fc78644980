"""A label, or a widely spread column, that one site has in other units."""

import warnings

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.errors import HedgerowError


def site(seed, n_rows=300):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": rng.normal(size=n_rows),
            "balance": rng.lognormal(7, 2, n_rows),
            "weight": rng.normal(75, 10, n_rows),
            "days": rng.exponential(400, n_rows).round() + 1,
            "died": rng.integers(0, 2, n_rows),
        }
    )


def findings(model, tables, label, **roles):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(hr.simulate(tables), label, **roles)
    return [str(warning.message) for warning in caught if "At site" in str(warning.message)]


def test_a_label_in_other_units_is_refused():
    tables = [site(0), site(1), site(2).eval("weight = weight * 1000")]
    with pytest.raises(HedgerowError, match=r"site3.*'weight'.*other units"):
        hr.BoostingRegressor(1).fit(hr.simulate(tables), "weight")
    study = {"label": "weight", "unchecked": ["weight"]}
    with pytest.warns(UserWarning, match="other units"):
        hr.BoostingRegressor(1).fit(hr.simulate(tables, study=study))


def test_one_sites_code_for_missing_does_not_hide_anothers_units():
    coded, other_units = site(1).eval("weight = weight / 75"), site(2)
    coded.loc[:20, "weight"] = -999
    tables = [site(0).eval("weight = weight / 75"), coded, other_units]
    with pytest.raises(HedgerowError, match=r"site3.*'weight'.*other units"):
        hr.BoostingRegressor(1).fit(hr.simulate(tables), "x")


def test_a_code_for_missing_in_a_label_is_named():
    odd = site(1)
    odd.loc[:40, "weight"] = -999
    (found,) = findings(hr.LinearRegression(), [site(0), odd], "weight")
    assert "'site2', column 'weight'" in found


@pytest.mark.parametrize(
    "change", ["days = days / 30.4", "days = days // 30 + 1", "balance = balance / 1000"]
)
def test_months_beside_days_and_thousands_beside_units_are_named(change):
    tables = [site(0), site(1), site(2).eval(change)]
    (found,) = findings(hr.CoxRegression(), tables, "days", event="died")
    assert f"'site3', column {change.split()[0]!r}" in found


def test_like_sites_of_unlike_sizes_are_not_named():
    tables = [site(seed, n_rows) for seed, n_rows in enumerate([90, 100, 200, 3000])]
    assert not findings(hr.CoxRegression(), tables, "days", event="died")


def test_a_large_code_in_about_a_hundredth_of_the_rows_is_no_unit():
    tables = [site(seed, 4000) for seed in range(3)]
    for seed, (table, n_coded) in enumerate(zip(tables, [45, 45, 35], strict=True)):
        table["arrears"] = np.random.default_rng(seed).geometric(0.6, 4000)
        table.loc[: n_coded - 1, "arrears"] = 98
    assert not findings(hr.BoostingClassifier(1), tables, "died")


def test_codes_for_classes_are_no_amounts():
    tables = [site(n).assign(y=np.arange(300) % 2 + 100**n) for n in range(4)]
    assert not findings(hr.BoostingClassifier(1), tables, "y")
