"""Formula fits beside R, statsmodels and lifelines on the pooled raw table."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from tests.formulas.trial import hospitals, trial
from tests.helpers import REAL_DATA, needs_real_data

TRIAL = trial()
FITS = json.loads((Path(__file__).parents[1] / "reference" / "formulas.json").read_text())
MODELS = {
    "linear": hr.LinearRegression,
    "binomial": hr.LogisticRegression,
    "poisson": hr.PoissonRegressor,
    "cox": hr.CoxRegression,
}


def assert_close(ours, coefficients, errors):
    mine = np.array([(row.coefficient, row.standard_error) for row in ours], float).T
    assert np.abs((mine[0] - coefficients) / errors).max() < 0.01
    assert np.abs(mine[1] / errors - 1).max() < 0.01


def unspaced(name):
    """Without a spline's arguments, which differ where R is given the knots."""
    return re.sub(r"([bn]s\(age),.*\)(?=\d)", r"\1)", name).lower()


@pytest.mark.parametrize(
    "fit",
    [
        pytest.param(fit, id=fit["formula"], marks=[pytest.mark.slow] * (fit["model"] == "cox"))
        for fit in FITS
    ],
)
def test_names_estimates_and_errors_are_those_of_r(fit):
    formula = fit["formula"].replace(" - site", "")  # which only R's table has as a column
    model = MODELS[fit["model"]](formula=formula).fit(hospitals(TRIAL, allow_site_folds=True))
    ours = model.summary().estimates
    assert [unspaced(row.term) for row in ours] == list(map(unspaced, fit["names"]))
    is_estimated = [value is not None for value in fit["coefficients"]]
    assert [row.standard_error is not None for row in ours] == is_estimated
    theirs = np.array([fit["coefficients"], fit["errors"]], float)[:, is_estimated]
    assert_close([row for row in ours if row.standard_error], *theirs)
    for low, *inner, high in model.knots_.values():
        assert f"Boundary.knots=c({low:g}, {high:g})" in fit["placed"]
        assert ", ".join(f"{knot:g}" for knot in inner) in fit["placed"]
    assert model.cost_["rounds"] <= (26 if fit["model"] == "cox" else 20)


@pytest.mark.slow
def test_a_cox_fit_with_late_entry_is_that_of_lifelines():
    lifelines = pytest.importorskip("lifelines")
    terms = "log(age) + sex * treated"
    model = hr.CoxRegression(formula=f"Surv(entry, time, died) ~ {terms}").fit(hospitals(TRIAL))
    peer = lifelines.CoxPHFitter().fit(TRIAL, "time", "died", entry_col="entry", formula=terms)
    assert_close(model.summary().estimates, peer.params_.values, peer.standard_errors_.values)


@pytest.mark.slow
@needs_real_data
def test_a_spline_on_real_rows_is_that_of_statsmodels_at_the_reported_knots():
    import statsmodels.formula.api as smf

    about = json.loads((REAL_DATA / "reference.json").read_text())
    (about,) = (entry for name, entry in about.items() if "adult" in name)
    frame = pd.read_parquet(REAL_DATA / about["file"])
    frame = frame.assign(y=pd.factorize(frame[about["label"]], sort=True)[0])[["y", "age", "sex"]]
    model = hr.LogisticRegression(formula="y ~ bs(age, df=5) + sex").fit(hospitals(frame))
    ((_, *knots, _),) = model.knots_.values()
    # patsy cannot go beyond its boundary, which changes the basis and not the fit.
    peer = smf.logit(f"y ~ sex + bs(age, knots={knots})", frame).fit(disp=False)
    assert_close(model.summary().estimates[-1:], peer.params.iloc[1], peer.bse.iloc[1])
    np.testing.assert_allclose(model.predict_proba(frame)[:, 1], peer.predict(frame), atol=1e-6)


def test_a_penalty_is_on_standardised_columns():
    columns = TRIAL[["cost", "age", "bmi"]].assign(both=TRIAL.age * TRIAL.bmi)
    plain = hr.LinearRegression(0.5).fit(columns, "cost")
    model = hr.LinearRegression(0.5, formula="cost ~ age * bmi").fit(hospitals(TRIAL))
    np.testing.assert_allclose(model.coef_, plain.coef_, rtol=1e-6)


def test_knots_lie_near_the_quantiles_however_the_rows_are_divided():
    skewed = TRIAL.assign(x=np.random.default_rng(1).lognormal(3, 1, len(TRIAL)) + 2000)
    model = hr.LinearRegression(formula="cost ~ ns(x, df=4)")
    (knots,) = model.fit(hospitals(skewed)).knots_.values()
    shares = [(skewed.x < knot).mean() for knot in knots]
    np.testing.assert_allclose(shares, [0.01, 0.25, 0.5, 0.75, 0.99], atol=0.05)
    assert list(model.fit(hospitals(skewed.sort_values("x"))).knots_.values()) == [knots]
