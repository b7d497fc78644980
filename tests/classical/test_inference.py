"""Robust errors, contrasts, likelihoods, two families and a random intercept, against peers."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import chi2

import hedgerow as hr
from hedgerow.models.glm.contrasts import parse_contrast
from tests.classical.regressions import guarded
from tests.classical.visits import COLUMNS, CONTRAST, fit_visits, gaps_from, reference, visits
from tests.cli.test_commands import hedgerow  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS, R = visits(), reference()
THREE = ROWS.assign(site=ROWS.site.clip(upper=2))
QUICK = ["gamma weighted", "negative_binomial model", "cox clustered", "linear reml", "logistic ml"]
POLICY = hr.Policy(allow_site_folds=True)
slow = pytest.mark.slow


def errors_of(model):
    return [row.standard_error for row in model.summary().estimates]


def sites_of(*columns, frame=THREE, **options):
    return hr.simulate([rows[[*columns]] for _, rows in frame.groupby("site")], **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in R if " " in name]
)
def test_figures_match_r(name):
    frame, figures = ROWS if name.endswith("ml") or "strat" in name else THREE, R[name]
    model = fit_visits(name, frame, policy=POLICY, contrasts=CONTRAST, test_terms="ward")
    summary = model.summary()
    assert (gaps_from(figures, model) < [0.01, 0.01, 0.01, 0.02]).all()
    is_approximate = name.split()[0] in ("cox", "cox_late")
    assert summary.aic == pytest.approx(
        figures.get("aic", summary.aic), abs=0.3 if is_approximate else 0.03
    )
    for key, value in (figures.get("parameters") or {}).items():
        assert summary.parameters[key] == pytest.approx(value, rel=0.005)
    kinds = {"robust": "robust", "weighted": "robust", "clustered": "clustered"}
    assert (summary.errors, summary.rows) == (kinds.get(name.split()[1], "model-based"), len(ROWS))
    for site, intercept in enumerate(figures.get("intercepts", []), 1):
        own = model.at_site(f"site{site}").summary().parameters["own_intercept"]
        assert own == pytest.approx(
            intercept, abs=0.005 * summary.parameters["site_variance"] ** 0.5
        )


def test_a_formula_matches_statsmodels_with_clusters_that_only_the_study_names():
    formula, study = "amount ~ age + smoker * ward", {"label": "amount", "person": "person"}
    model = hr.LinearRegression(formula=formula, test_terms="smoker:ward")
    model.fit(sites_of(*COLUMNS, "amount", "person", study=study))
    pooled = smf.ols(formula, ROWS).fit(
        cov_type="cluster", cov_kwds={"groups": ROWS.person}, use_t=True
    )
    summary = model.summary()
    assert_allclose(sorted(errors_of(model)), sorted(pooled.bse), rtol=1e-3)
    assert_allclose(
        sorted(row.p_value for row in summary.estimates), sorted(pooled.pvalues), atol=1e-3
    )
    expected = pooled.wald_test_terms(scalar=True).table.loc["smoker:ward"]
    assert summary.tests[0].statistic == pytest.approx(expected.statistic, rel=0.02)
    assert f"clustered by person ({ROWS.person.nunique()} people)" in repr(summary)


def test_several_classes_match_statsmodels():
    contrast = {"north: age": 1, "west: age": -1}
    model = hr.LogisticRegression(errors="robust", contrasts=contrast, test_terms="age")
    summary = model.fit(ROWS[["age", "smoker", "ward"]], "ward").summary()
    x = sm.add_constant(ROWS[["age", "smoker"]].to_numpy())
    pooled = sm.MNLogit(ROWS.ward.factorize(sort=True)[0], x).fit(disp=False, cov_type="HC0")
    ages, block = pooled.params[1], pooled.cov_params()[1::3, 1::3]
    assert_allclose(errors_of(model), pooled.bse.ravel("F"), rtol=1e-3)
    assert summary.contrasts[0].standard_error == pytest.approx(
        np.sqrt([1, -1] @ block @ [1, -1]), rel=1e-3
    )
    assert summary.tests[0].statistic == pytest.approx(
        ages @ np.linalg.solve(block, ages), rel=2e-3
    )
    assert summary.aic == pytest.approx(pooled.aic, abs=0.011)


def test_robust_errors_pass_over_separated_and_collinear_columns():
    frame = ROWS[[*COLUMNS, "case"]].assign(
        twice=2 * ROWS.age, case=ROWS.case * (ROWS.ward != "west")
    )
    model = hr.LogisticRegression(errors="robust", test_terms="age").fit(frame, "case")
    rest = smf.logit("case ~ age + smoker + ward", frame[frame.ward != "west"])
    expected = rest.fit(disp=False, cov_type="HC0").bse[
        ["Intercept", "age", "smoker", "ward[T.north]"]
    ]
    assert errors_of(model)[4:] == [None, None]
    assert_allclose(errors_of(model)[:4], expected, rtol=2e-3)
    with pytest.raises(hr.DataError, match=r"no standard error.*'ward=west'"):
        model.set_params(test_terms="ward").fit(frame, "case")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != "logistic")) for n in R["likelihood_ratios"]]
)
def test_likelihood_ratios_match_r(name):
    small, large = (fit_visits(f"{name} model", THREE, COLUMNS[:n]) for n in (2, 3))
    test = hr.likelihood_ratio_test(large, small)
    assert test.statistic == pytest.approx(
        R["likelihood_ratios"][name], abs=0.05 if name == "cox" else 0.021
    )
    assert test.p_value == pytest.approx(chi2.sf(test.statistic, 2), rel=1e-4)


@slow
def test_cox_likelihoods_of_a_small_table_are_those_of_the_pooled_rows():
    frame = visits(150, seed=2, n_sites=3).assign(offset=lambda rows: rows.exposure * 3)
    columns, roles = [*COLUMNS, "months", "event", "offset"], {"event": "event", "offset": "offset"}
    joint = hr.CoxRegression().fit(
        sites_of(*columns, frame=frame, policy=POLICY), "months", **roles
    )
    exact = hr.CoxRegression(stratify=True).fit(frame[columns], "months", **roles)
    assert joint.summary().aic == pytest.approx(exact.summary().aic, abs=0.05)


def test_offsets_made_of_one_column_are_told_apart():
    formulas = "count ~ offset(w)", "count ~ age + offset(log(w))"
    with pytest.raises(hr.SettingError, match="offsets"):
        hr.likelihood_ratio_test(*(hr.PoissonRegressor(formula=f).fit(ROWS) for f in formulas))


def test_models_that_cannot_be_compared_are_refused():
    def fitted(columns, rows=ROWS[:600], label="case", **roles):
        return hr.LogisticRegression().fit(rows[[*columns, label, *roles.values()]], label, **roles)

    small = fitted(["age"])
    others = {
        "different rows": fitted(COLUMNS, ROWS[599::-1]),  # as many, and as many cases
        "not nested: only one has 'age'": fitted(["smoker", "ward"]),
        "by their AIC": small,
        "differ in their label": fitted(COLUMNS, label="event"),
        "Wald test": fitted(COLUMNS, sample_weight="w"),
        "no log-likelihood": hr.LogisticRegression(C=1).fit(ROWS[["age", "case"]], "case"),
        "fitted horizontal regressions": hr.LogisticRegression(),
    }
    for reason, other in others.items():
        with pytest.raises(hr.SettingError, match=reason):
            hr.likelihood_ratio_test(small, other)


@pytest.mark.parametrize(
    ("estimator", "label"), [(hr.LinearRegression, "amount"), (hr.LogisticRegression, "case")]
)
def test_a_random_intercept_takes_few_round_trips(estimator, label):
    model = estimator(formula=f"{label} ~ age + smoker + ward", random_intercept=True)
    assert model.fit(sites_of(*COLUMNS, label, policy=POLICY)).cost_["rounds"] <= 20


@slow
def test_a_random_intercept_settles_when_one_site_has_all_the_cases():
    frame = visits(900, 5, 5, by_site=0.5).eval("case = case * (site == 0)")
    summary = fit_visits("logistic ml", frame, ["age", "smoker"]).summary()
    found = summary.log_likelihood, summary["smoker"].coefficient, summary["smoker"].standard_error
    assert found == pytest.approx((-196.46, 0.9898, 0.2660), rel=1e-3)  # glmer's


@slow
def test_variances_at_their_boundary():
    rng = np.random.default_rng(0)
    frame = THREE.assign(count=rng.binomial(4, 0.5, len(ROWS)), exposure=0.0)
    poisson, wider = (
        fit_visits(f"{name} model", frame) for name in ("poisson", "negative_binomial")
    )
    assert_allclose(errors_of(wider), errors_of(poisson), rtol=2e-3)
    assert "Theta is too large" in repr(wider.summary()) and not wider.notes_
    assert hr.likelihood_ratio_test(poisson, wider).p_value > 0.4
    alike = pd.concat([ROWS[:300].assign(site=site) for site in range(3)])
    for name in ("linear", "logistic"):
        plain, mixed = (fit_visits(f"{name} {kind}", alike) for kind in ("model", "ml"))
        assert mixed.summary().parameters["site_variance"] == 0
        assert_allclose(mixed.coef_, plain.coef_, rtol=1e-6)
        assert hr.likelihood_ratio_test(plain, mixed).p_value > 0.4
    with pytest.raises(hr.SettingError, match="REML fits"):
        hr.likelihood_ratio_test(*(fit_visits("linear reml", THREE, COLUMNS[:n]) for n in (2, 3)))


@slow
@pytest.mark.parametrize(("mean", "theta"), [(0.05, 0.3), (3, 0.05), (2, 40), (1e6, 8)])
def test_theta_is_found_far_from_its_start(mean, theta):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=4000)})
    frame["y"] = rng.poisson(mean * np.exp(frame.x) * rng.gamma(theta, 1 / theta, len(frame)))
    model = hr.NegativeBinomialRegressor().fit(guarded(frame), "y")
    pooled = smf.negativebinomial("y ~ x", frame)
    found = [model.intercept_, *model.coef_, 1 / model.summary().parameters["theta"]]
    pooled._transparams = False
    step = np.linalg.solve(pooled.hessian(np.array(found)), pooled.score(np.array(found)))
    assert np.abs(step[:2] / errors_of(model)).max() < 0.01 and abs(step[2] / found[2]) < 1e-3
    assert not model.notes_


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("10*age", {"age": 10}),
        ("-a + 2.5 * b:c - a", {"a": -2, "b:c": 2.5}),
        ("band=18-25 - I(x - log(y + 1))", {"band=18-25": 1, "I(x - log(y + 1))": -1}),
        ("(intercept) + `ward=A - E`", {"(intercept)": 1, "ward=A - E": 1}),
    ],
)
def test_contrasts_are_read(text, weights):
    assert parse_contrast(text) == weights


@pytest.mark.parametrize(
    ("estimator", "roles", "reason"),
    [
        (hr.LinearRegression(contrasts="age - weight"), {}, "no coefficient 'weight'. It has"),
        (hr.LinearRegression(contrasts="age - age"), {}, "weight is not 0"),
        (hr.LinearRegression(contrasts="(age"), {}, "Cannot read"),
        (hr.LinearRegression(contrasts=["age"] * 21), {}, "Bad value for contrasts"),
        (hr.LinearRegression(test_terms="ward=east"), {}, "no term"),
        (hr.LinearRegression(1.0, errors="robust"), {}, "unpenalised"),
        (hr.LinearRegression(errors="HC3"), {}, "Bad value for errors"),
        (hr.LinearRegression(reml=False), {}, "only with a random intercept"),
        (hr.LinearRegression(random_intercept=True), {}, "needs 3 sites"),
        (hr.LinearRegression(random_intercept=True), {"sample_weight": "age"}, "weights"),
        (hr.LinearRegression(random_intercept=True), {"person": "age"}, "clustered by person"),
        (hr.GammaRegressor(), {}, "above zero"),
    ],
)
def test_what_is_not_supported_is_refused(estimator, roles, reason):
    with pytest.raises(hr.HedgerowError, match=reason):
        estimator.fit(ROWS[[*COLUMNS, "count"]][:200], "count", **roles)


def test_vertical_sites_refuse_the_new_options():
    rows = ROWS.reset_index()
    sites = hr.simulate([rows[["index", "age", "cost"]], rows[["index", "w"]]], id="index")
    for estimator in (hr.LinearRegression(errors="robust"), hr.GammaRegressor()):
        with pytest.raises(hr.SettingError, match="same columns"):
            estimator.fit(sites, "cost")


@slow
def test_the_commands(hedgerow):  # noqa: F811
    for site, rows in THREE.groupby("site"):
        rows[[*COLUMNS, "count"]].to_csv(f"{site}.csv", index=False)
    train = "train 0.csv 1.csv 2.csv --label count --model linear --family negative_binomial"
    hedgerow(f"{train} --drop ward --out small.json")
    hedgerow(f"{train} --errors robust --contrast 10*age --test-term ward --out large.json")
    printed = hedgerow("summary large.json --out table.csv").out
    for words in ("rate ratio", "Rows used: 1,500", "errors: robust", "AIC", "Theta", "Wald test"):
        assert words in printed
    table, model = pd.read_csv("table.csv", index_col="term"), hr.load("large.json")
    assert_allclose(table.loc["10*age"][:2], 10 * table.loc["age"][:2], rtol=1e-3)
    assert_allclose(table.p_value, model.summary().to_frame().p_value)
    assert json.loads(hedgerow("summary large.json --json").out)["aic"] == model.summary().aic
    assert type(model) is hr.NegativeBinomialRegressor and model.errors == "robust"
    test = json.loads(hedgerow("lrtest small.json large.json --json").out)
    assert test["p_value"] == hr.likelihood_ratio_test(hr.load("small.json"), model).p_value
    hedgerow(
        "train 0.csv 1.csv 2.csv --label age --model linear --random-intercept --out mixed.json"
    )
    assert "Site variance" in hedgerow("summary mixed.json").out
