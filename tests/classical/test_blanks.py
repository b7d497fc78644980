"""Complete cases and multiple imputation, against statsmodels and R's mice on the raw tables."""

import json
from pathlib import Path

import numpy as np
import pytest
import statsmodels.formula.api as smf
from sklearn.base import clone

import hedgerow as hr
from hedgerow.crypto.keystream import Keystream
from hedgerow.models.glm.rubin import pooled_test, rubin
from hedgerow.protocols.horizontal import analysis, imputed_tables
from hedgerow.protocols.horizontal.imputed_hazards import Likelihood
from tests.classical.registers import STUDY, TERMS, register, sites_of, with_blanks
from tests.deployment.consortium import Consortium, hedgerow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
R = json.loads((Path(__file__).parents[1] / "reference" / "blanks.json").read_text())
ROWS = with_blanks(register(), "amount")
FITS = {
    "amount": hr.LinearRegression(formula=f"amount ~ {TERMS}"),
    "case": hr.LogisticRegression(formula=f"case ~ {TERMS}"),
    "died": hr.CoxRegression(formula=f"Surv(days, died) ~ {TERMS}"),
}


def figures(model):
    return np.array([(row.coefficient, row.standard_error) for row in model.summary().estimates]).T


def imputing(estimator, imputations=2, **parameters):
    return clone(estimator).set_params(blanks="impute", imputations=imputations, **parameters)


@pytest.mark.parametrize("rules", [{}, {"study": STUDY}])
def test_a_formula_takes_the_complete_cases(rules):
    rows = ROWS.assign(amount=ROWS.amount.mask(ROWS.index % 40 == 0))
    model = clone(FITS["amount"]).fit(sites_of(rows, **rules))
    peer = smf.ols(f"amount ~ {TERMS}", rows).fit()
    for term, name in {"marker": "marker", "wardwest": "ward[T.west]"}.items():
        assert model.summary()[term].coefficient == pytest.approx(peer.params[name], abs=1e-7)
        assert model.summary()[term].standard_error == pytest.approx(peer.bse[name], rel=1e-3)
    said = f"Blanks: complete cases. {len(rows) - peer.nobs:.0f} rows were excluded."
    assert said in model.summary().notes


def test_a_summary_says_that_blanks_became_the_mean():
    model = hr.LinearRegression().fit(sites_of(ROWS[["amount", "marker"]]), "amount")
    assert "Blanks: the mean, and an indicator" in str(model.summary())
    assert not model.model_.cases  # so the model is the one that it always was


def test_the_pooling_rules_are_those_of_mice():
    given = {name: np.array(values) for name, values in R["rules"].items()}
    assert rubin(given["estimates"], given["errors"], 26) == pytest.approx(given["pooled"])
    assert pooled_test(given["statistics"], 3) == pytest.approx(given["test"])


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["amount", "case"])
def test_imputation_agrees_with_mice_within_monte_carlo_error(outcome):
    sites, m = sites_of(with_blanks(register(), outcome), study=STUDY), 20
    theirs = {name: np.array(values) for name, values in R[outcome].items()}
    estimates, errors = figures(imputing(FITS[outcome], m).fit(sites))
    noise = np.sqrt(theirs["between"] * (1 / m + 1 / theirs["m"]))
    assert np.abs((estimates - theirs["coefficients"]) / noise).max() < 4
    spread = theirs["missing_information"] * np.sqrt((1 / m + 1 / theirs["m"]) / 2)
    # mice draws no coefficients for a column of several categories, so its errors are a little low.
    assert (np.abs(np.log(errors / theirs["errors"])) < 4 * spread + 0.03).all()


@pytest.mark.slow
def test_imputation_for_a_cox_model_is_near_that_of_mice():
    """Only near, since the cumulative hazard as a predictor draws mice's estimates towards 0."""
    sites = sites_of(with_blanks(register(), "died"), study=STUDY)
    estimates, errors = figures(imputing(FITS["died"], 10).fit(sites))
    assert np.abs((estimates - R["died"]["coefficients"]) / errors).max() < 1.5
    assert errors == pytest.approx(R["died"]["errors"], rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("has_ties", [False, True])
def test_imputation_does_not_shrink_hazard_ratios(has_ties):
    whole = register(12_000)
    whole["days"] = np.ceil(whole.days / 100) if has_ties else whole.days
    rows = whole.assign(marker=whole.marker.mask(whole.index % 5 < 2))
    estimator = hr.CoxRegression(formula="Surv(days, died) ~ age + marker + smoker + treated")
    found = imputing(estimator, 3).fit(sites_of(rows)).summary()["marker"].coefficient
    assert found == pytest.approx(estimator.fit(whole).summary()["marker"].coefficient, rel=0.06)


def test_a_blank_is_drawn_from_its_normal_density_times_the_likelihood():
    n, x = 20_000, np.linspace(-9, 9, 2001)
    given = Likelihood(np.ones(n), np.full(n, 1.5), np.array([-1.2]))
    drawn = given.draw(np.full(n, 0.3), 1.4, Keystream(bytes(32)))
    density = np.exp(-(((x - 0.3) / 1.4) ** 2) / 2 - 1.2 * x - np.exp(1.5 - 1.2 * x))
    assert (
        np.abs(np.searchsorted(np.sort(drawn), x) / n - density.cumsum() / density.sum()).max()
        < 0.02
    )


@pytest.mark.slow
def test_imputations_share_round_trips_and_repeat(tmp_path, monkeypatch):
    estimator = hr.LinearRegression(
        formula="amount ~ age + marker + treated", contrasts=["age - marker"], test_terms=["marker"]
    )
    sites = sites_of(ROWS)
    few, many = (imputing(estimator, m).fit(sites) for m in (2, 6))
    assert few.n_iter_ == many.n_iter_
    summary = many.summary()
    assert "6 imputations by chained equations, of 'marker'" in str(summary)
    assert summary.rows == len(ROWS) and summary.aic is None
    age, marker, contrast = summary["age"], summary["marker"], summary["age - marker"]
    assert contrast.coefficient == pytest.approx(age.coefficient - marker.coefficient)
    assert summary.tests[0].statistic == pytest.approx(marker.statistic**2, rel=0.3)
    assert (marker.high - marker.coefficient) / marker.standard_error > 1.97  # Student's t
    many.save(tmp_path / "model.json")
    assert hr.load(tmp_path / "model.json").summary() == summary
    monkeypatch.setattr(analysis, "_MOST_CELLS", 1)  # as in a table too large to fit side by side
    assert imputing(estimator, 6).fit(sites).summary() == summary
    assert imputing(estimator, 6, random_state=1).fit(sites).summary() != summary


@pytest.mark.slow
def test_an_auxiliary_column_restores_what_it_knows():
    whole = register()
    rows = whole.assign(marker=whole.marker.mask(whole.index % 2 == 0), copy=whole.marker.round(1))
    sites, estimator = sites_of(rows, study=STUDY), hr.LinearRegression(formula="amount ~ marker")
    model = imputing(estimator, 4, auxiliary="copy").fit(sites)
    assert figures(model) == pytest.approx(figures(estimator.fit(whole)), rel=0.01)
    assert list(model.feature_names_in_) == ["marker"]
    with pytest.raises(hr.PolicyError, match="'case' is a label"):
        imputing(estimator, auxiliary="case").fit(sites)


@pytest.mark.slow
def test_imputed_values_suit_their_columns_at_a_site_that_has_none(monkeypatch):
    rows = ROWS.assign(dose=np.exp(ROWS.marker), sex=ROWS.smoker + 1)
    rows["grade"] = ROWS.ward.map({"east": 1, "north": 2, "west": 4})
    rows["flag"] = (ROWS.age > 0).astype("boolean").mask(ROWS.index % 9 == 0)
    rows.loc[:239, ["dose", "sex", "grade", "flag"]] = None
    tables, usual = [], imputed_tables.Imputer.table
    monkeypatch.setattr(
        imputed_tables.Imputer, "table", lambda *given: tables.append(usual(*given)) or tables[-1]
    )
    formula = "amount ~ log(dose) * treated + sex + factor(grade) + flag + site"
    model = imputing(hr.LinearRegression(formula=formula)).fit(sites_of(rows))
    found = {n: np.concatenate([t[n].values for t in tables]) for n in rows.columns[-4:]}
    assert found.pop("dose").min() > 0
    assert [set(values) for values in found.values()] == [{1, 2}, {1, 2, 4}, {0, 1}]
    assert any("drawn towards zero: 'log(dose):treated'" in note for note in model.notes_)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "roles"),
    [
        (hr.LogisticRegression(formula="kind ~ age + marker"), {}),
        (hr.NegativeBinomialRegressor(formula="count ~ age + marker + offset(log(days))"), {}),
        (hr.LinearRegression(formula="log(days) ~ age + marker"), {"sample_weight": "weight"}),
        (hr.LinearRegression(formula="amount ~ age + marker", random_intercept=True), {}),
        (hr.CoxRegression(formula="Surv(entry, days, died) ~ age + marker", stratify=True), {}),
        (hr.CoxRegression(formula="Surv(days, died) ~ age + marker * treated"), {}),
    ],
)
def test_other_regressions_come_near_the_fit_without_blanks(estimator, roles):
    rows, rng = register(), np.random.default_rng(0)
    rows["count"] = rng.negative_binomial(2, 2 / (2 + rows.days / 50 * np.exp(rows.marker / 2)))
    rows["kind"], rows["entry"] = np.digitize(rows.amount, [0, 1.2]).astype(str), rows.days / 9
    rows["weight"] = rng.integers(0, 4, len(rows))
    whole, errors = figures(clone(estimator).fit(sites_of(rows), **roles))
    rows.loc[::6, "marker"] = np.nan
    estimates, wider = figures(imputing(estimator, 4).fit(sites_of(rows), **roles))
    assert np.abs((estimates - whole) / errors).max() < 2
    assert (wider > 0.85 * errors).all() and (wider < 1.8 * errors).all()


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (hr.LinearRegression(blanks="drop"), "blanks"),
        (hr.LinearRegression(imputations=5), "needs blanks to be 'impute'"),
        (hr.LinearRegression(blanks="impute", imputations=1), "imputations"),
        (hr.LinearRegression(blanks="impute", validation_fraction=0.2), "held back"),
        (hr.LinearRegression(blanks="impute"), "'rare' cannot be imputed"),
    ],
)
def test_refusals(estimator, reason):
    rows = ROWS[["amount", "age"]].assign(rare=np.where(ROWS.index < 99, np.nan, 1))
    with pytest.raises(hr.HedgerowError, match=reason):
        estimator.fit(sites_of(rows), "amount")


@pytest.mark.slow
def test_real_sites_impute_and_weight(tmp_path):
    model, study = tmp_path / "model.json", {"label": "ill", "treatment": "old"}
    study["derive"] = {"old": "age > 55 OR (ward = 'west' AND age % 2 = 0) OR age % 3 = 0"}
    with Consortium(tmp_path) as real:
        for name in real.names:
            real.start_thread(name, hr.Policy(actions=("train", "stats")), study=study)
        common = ["--model", "linear", *real.as_hub, "--out", model, "--json"]
        impute = ["--blanks", "impute", "--imputations", 3]
        done = hedgerow("train", "--formula", "ill ~ age + dose", *impute, *common)
        assert json.loads(done.out)["cases"]["imputed"]["columns"] == ["dose"]
        assert not hedgerow("train", "--formula", "old ~ ward + dose", *common).failed
        done = hedgerow("balance", "--propensity", model, *real.as_hub, "--json")
        assert json.loads(done.out)["cases"]["excluded"] > 20
