"""A formula at a site on Dask, and beside a site that coordinates."""

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.errors import PolicyError
from tests.formulas.trial import hospitals, trial

TRIAL = trial()
FORMULA = "y ~ ns(age, df=3) + poly(bmi, 2) + stage * treated + site"
CONSENT = {"allow_site_folds": True, "allow_coordinating_site": True}


@pytest.mark.slow
@pytest.mark.xdist_group("dask")
def test_a_site_on_dask_gives_the_same_model(tmp_path):
    pytest.importorskip("distributed")
    from tests.engines.test_dask import System, spread

    tables = {"a": TRIAL[:900].sort_values("stage"), "b": TRIAL[900:1200], "c": TRIAL[1200:]}

    def fit(tables):
        sites = hr.simulate(tables, policy=hr.Policy(**CONSENT))
        return hr.LogisticRegression(formula=FORMULA).fit(sites)

    expected = fit(tables)
    with System() as system:
        system.start(tmp_path)
        found = fit(tables | {"a": spread(tables["a"])})
    assert found.knots_ == expected.knots_
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-5)


@pytest.mark.slow
@pytest.mark.xdist_group("dask")
def test_a_site_on_dask_remembers_earlier_formulas(tmp_path):
    pytest.importorskip("distributed")
    from tests.engines.test_dask import System, spread

    with System() as system:
        system.start(tmp_path)
        policy = hr.Policy(min_rows_per_parameter=750)  # 4 columns
        tables = {name: spread(TRIAL[at::3]) for at, name in enumerate("abc")}
        sites = hr.simulate(tables, policy=policy)
        for terms in ("ns(age, 3)", "ns(age, 3) + log(age)"):
            hr.LinearRegression(formula=f"cost ~ {terms}").fit(sites)
        with pytest.raises(PolicyError, match="earlier formulas"):
            hr.LinearRegression(formula="cost ~ sqrt(bmi)").fit(sites)


def test_a_coordinating_sites_rows_count_in_the_fit_and_not_towards_the_floor():
    def fit(frame, formula):
        sites = hospitals(frame, **CONSENT)
        for site in sites.sites.values():
            site.coordinating_site = "hull"
        return hr.LogisticRegression(formula=formula).fit(sites)

    formula = "y ~ log(age) + stage * treated + site"
    expected = hr.LogisticRegression(formula=formula).fit(hospitals(TRIAL, **CONSENT))
    np.testing.assert_allclose(fit(TRIAL, formula).coef_, expected.coef_, atol=1e-5)
    mostly_its_own = TRIAL.assign(flag=((TRIAL.index % 3 == 0) | (TRIAL.index < 9)).astype(int))
    with pytest.raises(PolicyError, match="Each level of flag"):
        fit(mostly_its_own, "y ~ age + flag")
