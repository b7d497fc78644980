"""Propensity weights, against statsmodels, lifelines and R's survival on the raw table."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines import CoxPHFitter

import hedgerow as hr
from tests.classical.registers import STUDY, register, sites_of, with_blanks
from tests.classical.test_blanks import R
from tests.deployment.consortium import hedgerow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS, FORMULA = register(), "treated ~ age + marker + smoker + ward"
ROWS["months"] = np.ceil(ROWS.days / 60)
ROWS["entry"] = np.where(ROWS.index % 3 == 2, ROWS.days / 2, 0)


def weights(rows, estimand, stabilised=False):
    p, share = smf.logit(FORMULA, rows).fit(disp=False).predict(rows), rows.treated.mean()
    treated, control = {"ate": (1 / p, 1 / (1 - p)), "att": (1, p / (1 - p))}.get(
        estimand, (1 - p, p)
    )
    if stabilised:
        treated, control = treated * share, control * (1 - share)
    return pd.Series(np.where(rows.treated == 1, treated, control), rows.index)


def assert_agree(ours, estimate, error):
    assert abs(ours.coefficient - estimate) < 0.01 * error
    assert ours.standard_error == pytest.approx(error, rel=0.01)


@pytest.fixture(scope="module")
def ruled():
    sites = sites_of(ROWS, study=STUDY)
    return sites, hr.LogisticRegression(formula=FORMULA).fit(sites)


@pytest.mark.parametrize(
    ("estimand", "stabilised"), [("ate", False), ("ate", True), ("att", False), ("overlap", False)]
)
def test_weighted_regressions_agree_with_statsmodels(ruled, estimand, stabilised):
    (sites, model), w = ruled, weights(ROWS, estimand, stabilised)
    options = {"propensity": model, "estimand": estimand, "stabilised": stabilised}
    ours = hr.LinearRegression(formula="amount ~ treated + age", **options).fit(sites).summary()
    peer = smf.wls("amount ~ treated + age", ROWS, weights=w).fit(cov_type="HC1")
    assert_agree(ours["age"], peer.params.age, peer.bse.age)
    assert ours.errors == "robust" and "propensity weights for 'treated'" in str(ours)
    assert "usually conservative" in str(ours)
    ours = hr.LogisticRegression(formula="case ~ treated", **options).fit(sites).summary()
    peer = smf.glm("case ~ treated", ROWS, family=sm.families.Binomial(), var_weights=w)
    peer = peer.fit(cov_type="HC0")
    assert_agree(ours["treated"], peer.params.treated, peer.bse.treated)


@pytest.mark.slow
def test_a_weighted_cox_model_agrees_with_lifelines(ruled):
    sites, model = ruled
    ours = hr.CoxRegression(formula="Surv(days, died) ~ treated", propensity=model).fit(sites)
    rows = ROWS[["days", "died", "treated"]].assign(w=weights(ROWS, "ate"))
    peer = CoxPHFitter().fit(rows, "days", "died", weights_col="w", robust=True)
    assert_agree(ours.summary()["treated"], peer.params_.treated, peer.standard_errors_.treated)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "time"), [("days",) * 2, ("months",) * 2, ("late", "days")])
def test_weighted_curves_agree_with_r(name, time):
    sites = sites_of(ROWS, study=STUDY | {"label": ["days", "months"], "entry": "entry"})
    model, entry = hr.LogisticRegression(formula=FORMULA).fit(sites), "entry" * (name == "late")
    curves = hr.kaplan_meier(sites, time, "died", entry=entry or None, propensity=model)
    for arm, curve in curves.items():
        theirs = pd.DataFrame(R["curves"][name][arm])
        theirs = theirs.iloc[np.searchsorted(theirs.time, np.add(curve.time, 1e-7), "right") - 1]
        assert len(curve.time) > 3 and curve.log_rank is None
        assert np.abs((curve.survival - theirs.survival) / theirs.errors).max() < 0.25
        errors = np.log(np.log(curve.low) / np.log(curve.survival)) / 1.96
        errors *= -np.log(curve.survival) * curve.survival
        assert errors[:-1] == pytest.approx(theirs.errors[:-1], rel=0.02)
        assert errors[-1] == pytest.approx(theirs.errors.iloc[-1], rel=0.08)


def test_balance_is_that_of_the_pooled_rows():
    sites, w = sites_of(ROWS), weights(ROWS, "att")
    model = hr.LogisticRegression(formula=FORMULA).fit(sites)
    found = hr.balance(sites, model, estimand="att", columns="entry")
    table, arms = found.to_frame().fillna({"level": ""}), [ROWS.treated == k for k in (0, 1)]
    table = table.set_index(["column", "level"])
    for when, weight in {"before": w * 0 + 1, "after": w}.items():
        means = [np.average(ROWS.age[arm], weights=weight[arm]) for arm in arms]
        spread = np.mean([np.cov(ROWS.age[arm], aweights=weight[arm]) for arm in arms]) ** 0.5
        difference = table.loc[("age", ""), f"difference_{when}"]
        assert difference == pytest.approx((means[1] - means[0]) / spread, abs=1e-5)
        share = np.average(ROWS.ward[arms[0]] == "west", weights=weight[arms[0]])
        assert table.loc[("ward", "west"), f"control_{when}"] == pytest.approx(share, abs=1e-5)
    assert ("entry", "") in table.index
    assert found.effective_rows["0"] == pytest.approx(
        w[arms[0]].sum() ** 2 / (w[arms[0]] ** 2).sum(), 1e-3
    )
    p = smf.logit(FORMULA, ROWS).fit(disp=False).predict(ROWS)
    for band in found.overlap:
        assert band.treated == (p.between(band.low, band.high) & arms[1]).sum()


def test_rows_that_the_propensity_model_left_out_stay_out():
    rows = with_blanks(ROWS, "amount")
    sites, complete = sites_of(rows), rows.dropna()
    model = hr.LogisticRegression(formula=FORMULA).fit(sites)
    ours = hr.LinearRegression(formula="amount ~ treated", propensity=model).fit(sites).summary()
    peer = smf.wls("amount ~ treated", complete, weights=weights(complete, "ate")).fit(
        cov_type="HC1"
    )
    assert_agree(ours["treated"], peer.params.treated, peer.bse.treated)
    assert ours.cases.excluded == len(rows) - len(complete)


def test_refusals(ruled):
    sites, model = ruled
    amounts = hr.LinearRegression(formula="amount ~ age").fit(sites)
    for reason, options in {
        "needs a model": {"estimand": "att"},
        "two classes": {"propensity": amounts},
        "must be a fitted": {"propensity": hr.LogisticRegression()},
        "can be stabilised": {"propensity": model, "estimand": "att", "stabilised": True},
        "multiple imputation": {"propensity": model, "blanks": "impute"},
        "which is the outcome": {"propensity": model, "formula": "age ~ treated"},
    }.items():
        with pytest.raises(hr.SettingError, match=reason):
            hr.LinearRegression(**{"formula": "amount ~ treated"} | options).fit(sites)
    with pytest.raises(hr.SettingError, match="no other groups"):
        hr.kaplan_meier(sites, "days", "died", by="ward", propensity=model)


@pytest.mark.slow
def test_commands_with_boosted_propensities(tmp_path):
    files = [tmp_path / f"{name}.csv" for name in "abc"]
    for start, file in enumerate(files):
        ROWS[["age", "ward", "treated", "days", "died"]][start::3].to_csv(file, index=False)
    (study := tmp_path / "study.toml").write_text('label="days"\nevent="died"\ntreatment="treated"')
    given, model, out = [*files, "--study", study], tmp_path / "p.json", tmp_path / "out.csv"
    trees = ["--label", "treated", "--task", "binary", "--trees", 10, "--depth", 2]
    assert not hedgerow("train", *given, *trees, "--out", model).failed
    given += ["--propensity", model, "--estimand", "overlap"]
    for _ in range(2):  # it replaces its own output
        assert "overlap population" in hedgerow("balance", *given, "--out", out).out
    age = pd.read_csv(out).set_index("column").loc["age"]
    assert abs(age.difference_after) < age.difference_before / 2
    assert list(json.loads(hedgerow("survival", *given, "--json").out)) == ["0", "1"]
    cox = ["--model", "linear", "--drop", "age", "--drop", "ward", "--out", tmp_path / "cox.json"]
    assert "overlap population" in hedgerow("train", *given, *cox).out
    assert not hedgerow("train", *files, *trees, "--blanks", "complete", "--out", model).out
