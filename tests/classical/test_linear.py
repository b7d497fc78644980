"""Linear, logistic and Poisson regression against statsmodels and scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

import hedgerow as hr
from tests.classical.regressions import (
    assert_agrees,
    cohort,
    columns,
    estimated,
    fit,
    guarded,
    skewed,
    standardised,
)
from tests.helpers import REAL_DATA, cut, needs_real_data, outputs, scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TASKS = ["regression", "binary", "multiclass", "poisson"]


def pooled(task, model, frame, weights=None, offset=None):
    terms = list(dict.fromkeys(row.term for row in estimated(model)))[1:]
    (x, back), y = standardised(columns(frame, terms)), frame.y.to_numpy(float)
    if task == "multiclass":
        found = sm.MNLogit(y, x).fit(tol=1e-12, disp=False)
    elif task == "regression":
        found = sm.WLS(y - (0 if offset is None else offset), x, 1 if weights is None else weights)
        found = found.fit()
    else:
        family = sm.families.Binomial() if task == "binary" else sm.families.Poisson()
        glm = sm.GLM(y, x, family, offset=offset, freq_weights=weights)
        found = glm.fit(start_params=glm.fit().params, tol=1e-13)
    return found, (np.ravel(found.params, "F"), found.cov_params(), back)


@pytest.mark.parametrize("task", TASKS)
def test_skewed_sites_and_bad_scales_match_statsmodels(task):
    frame = cohort(task)
    model = fit(task, skewed(frame))
    assert_agrees(model, *pooled(task, model, frame)[1])
    assert len(model.terms_) == 8 and not model.notes_
    assert model.cost_["rounds"] <= 45


@pytest.mark.parametrize("task", [*TASKS, "balanced"])
def test_noisy_rounds_end_at_statsmodels_fit_and_repeat(task):
    settings = {"class_weight": task, "errors": "model"} if task == "balanced" else {}
    frame = cohort(task := "binary" if settings else task)
    weights = len(frame) / 2 / frame.y.map(frame.y.value_counts()).to_numpy() if settings else None
    model = fit(task, guarded(frame), settings)
    assert_agrees(model, *pooled(task, model, frame, weights)[1])
    assert fit(task, guarded(frame), settings).model_ == model.model_


@pytest.mark.parametrize("task", TASKS)
def test_noisy_gradients_end_at_the_pooled_fit_and_repeat(task):
    frame = cohort(task)
    settings = {"l1_ratio": 1} | (
        {"C": 0.2} if task in ("binary", "multiclass") else {"alpha": 0.01}
    )
    model = fit(task, guarded(frame), settings)
    assert_allclose(outputs(model, frame), outputs(fit(task, frame, settings), frame), rtol=1e-3)
    assert not model.notes_ and fit(task, guarded(frame), settings).model_ == model.model_


@pytest.mark.parametrize("task", ["regression", "binary", "poisson"])
def test_weights_and_offsets_match_statsmodels(task):
    rng = np.random.default_rng(1)
    frame = cohort(task).dropna()
    frame = frame.assign(w=rng.integers(1, 6, len(frame)), o=rng.normal(3, 0.5, len(frame)))
    model = fit(task, skewed(frame), {"errors": "model"}, sample_weight="w", offset="o")
    found, figures = pooled(task, model, frame, frame.w.to_numpy(), frame.o.to_numpy())
    assert_agrees(model, *figures)
    expected = found.fittedvalues + (frame.o if task == "regression" else 0)
    assert_allclose(outputs(model, frame).reshape(len(frame), -1)[:, -1], expected, rtol=1e-7)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_intervals_and_p_values_match_statsmodels(task):
    frame = cohort(task, n=300)
    model = fit(task, frame)
    found, (_, _, back) = pooled(task, model, frame)
    ours = pd.DataFrame(model.summary(0.9).columns())[1:]
    assert_allclose(ours.p_value, found.pvalues[1:], rtol=0.02, atol=0)
    assert_allclose(ours.p_value, found.pvalues[1:], rtol=0, atol=3e-4)  # errors have four digits
    gaps = ours[["low", "high"]] - (back @ found.conf_int(0.1))[1:]
    assert_allclose(gaps.T / ours.standard_error, 0, atol=1e-3)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize(
    ("task", "penalty", "peer"),
    [
        ("regression", {"alpha": 3, "l1_ratio": 0.7}, linear_model.ElasticNet(tol=1e-12)),
        ("poisson", {"alpha": 0.1}, linear_model.PoissonRegressor(tol=1e-10)),
        ("multiclass", {"C": 0.02}, linear_model.LogisticRegression(tol=1e-10)),
        (
            "binary",
            {"C": 0.05, "l1_ratio": 0.5},
            linear_model.LogisticRegression(solver="saga", tol=1e-9, max_iter=5000, random_state=0),
        ),
    ],
)
def test_penalties_match_scikit_learn_on_scaled_columns(task, penalty, peer, solver):
    frame = cohort(task)
    model = fit(task, skewed(frame), penalty | {"solver": solver})
    x = columns(frame, model.terms_)
    scales = np.array([frame[t].astype(float).std(ddof=0) if t in frame else 1 for t in x])
    peer.set_params(**penalty).fit((x - x.mean()) / scales, frame.y)
    assert_allclose(model.coef_ * scales, peer.coef_, atol=1e-4 * np.abs(peer.coef_).max())
    assert ((model.coef_ == 0) == (peer.coef_ == 0)).all()
    assert not estimated(model) and not model.notes_


def test_offsets_may_be_arrays():
    frame = cohort("poisson")
    x, exposure = frame[["salary", "trace"]].to_numpy(), np.linspace(1, 9, len(frame))
    model = hr.PoissonRegressor().fit(x, frame.y, offset=np.log(exposure))
    assert_allclose(model.predict(x, np.log(exposure)), model.predict(x, 0) * exposure)
    assert model.predict(x, np.log(exposure)).sum() == pytest.approx(frame.y.sum())
    with pytest.raises(hr.SettingError, match="has an offset"):
        model.predict(x)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_balanced_classes_are_weights(task):
    frame = cohort(task).dropna()
    model = fit(task, scatter(frame), {"class_weight": "balanced"})
    weights = len(frame) / frame.y.nunique() / frame.y.map(frame.y.value_counts())
    assert_allclose(model.coef_, fit(task, frame, sample_weight=weights).coef_, rtol=1e-6)


def test_coefficients_are_in_the_tables_units_and_a_constant_has_zero():
    frame = cohort("regression").assign(constant=7.0)
    model = fit("regression", scatter(frame))
    by_hand = columns(frame, model.terms_) @ model.coef_ + model.intercept_
    assert_allclose(model.predict(frame), by_hand, rtol=1e-10)
    assert model.coef_[model.terms_.index("constant")] == 0 and "'constant'" in model.notes_[0]


def test_a_wide_table_gets_a_ridge_and_the_first_order_solver(monkeypatch):
    frame = cohort("binary")
    ridge = fit("binary", scatter(frame), {"C": 1})
    monkeypatch.setattr("hedgerow.models.settings.USUAL_NEWTON_SIZE", 5)
    wide = fit("binary", scatter(frame))
    assert "ridge" in wide.notes_[0] and wide.cost_["rounds"] > ridge.cost_["rounds"]
    assert_allclose(wide.predict_proba(frame), ridge.predict_proba(frame), atol=1e-4)


def test_collinear_columns_are_named():
    frame = cohort("binary").assign(pay=lambda f: f.salary / 12 + 1e12 * f.trace)
    complaint = "collinear: 'pay' can be worked out from 'salary', 'trace'"
    with pytest.raises(hr.DataError, match=complaint):
        fit("binary", scatter(frame), {"C": np.inf})
    model = fit("binary", scatter(frame))
    assert complaint in model.notes_[0]
    assert_agrees(model, *pooled("binary", model, frame)[1])


@pytest.mark.parametrize("task", ["binary", "poisson"])
@pytest.mark.parametrize("column", ["ward=west", "smoker", "ward=east"])
@pytest.mark.parametrize("sites", [scatter, guarded])
@pytest.mark.slow
def test_a_separated_group_is_named_and_other_errors_survive(task, column, sites):
    frame = cohort(task)
    group = columns(frame, [column])[column] == 1
    frame["y"] = frame.y.astype(int).where(~group, 0)
    with pytest.raises(hr.DataError, match="perfectly separated"):
        fit(task, sites(frame), {"C": np.inf} if task == "binary" else {"alpha": 0})
    model = fit(task, sites(frame))
    assert column.split("=")[0] in model.notes_[0]
    ours, rest = model.summary()["salary"], fit(task, frame[~group]).summary()["salary"]
    assert ours.coefficient == pytest.approx(rest.coefficient, rel=1e-5)
    assert ours.standard_error == pytest.approx(rest.standard_error, rel=1e-5)
    assert 0.05 < outputs(model, frame[group]).reshape(group.sum(), -1)[:, -1].sum() < 2


@pytest.mark.parametrize(
    "sites", [lambda iris: cut(iris, 50, 100), guarded], ids=["cut", "guarded"]
)
def test_separated_species_fall_back_to_a_ridge(sites):
    iris = load_iris(as_frame=True).frame.rename(columns={"target": "y"})
    model = fit("multiclass", sites(iris))
    assert "perfectly separated" in model.notes_[0] and "petal" in model.notes_[0]
    ridge = fit("multiclass", iris, {"C": 1})
    assert_allclose(model.predict_proba(iris), ridge.predict_proba(iris), atol=1e-8)


def test_the_bases_do_not_decide_whether_columns_are_collinear():
    """A cubic in calendar years is within a rounding error of it."""
    years = np.random.default_rng(0).uniform(1990, 2020, 300)
    frame = pd.DataFrame({f"t{k}": years**k for k in (1, 2, 3)}).assign(y=np.sin(years))
    assert len({tuple(fit("regression", frame).notes_) for _ in range(12)}) == 1


def test_a_fit_that_is_cut_short_says_so():
    with pytest.warns(UserWarning, match="did not converge"):
        model = fit("binary", cohort("binary"), {"max_iter": 1})
    assert not estimated(model)


@pytest.mark.parametrize(
    ("task", "change", "options", "complaint"),
    [
        ("binary", {"trace": np.inf}, {}, "'trace' holds infinity"),
        ("poisson", {"o": 365.0}, {"offset": "o"}, "logarithm of the exposure"),
        ("multiclass", {"o": 1.0}, {"offset": "o"}, "more than two classes"),
        ("poisson", {"y": 0}, {}, "not 0 has no rows"),
    ],
)
def test_bad_input_is_refused(task, change, options, complaint):
    with pytest.raises(hr.HedgerowError, match=complaint):
        fit(task, scatter(cohort(task).assign(**change)), **options)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_an_interrupted_fit_resumes(solver, tmp_path):
    def interrupt(done, _total):
        if done == 3:
            raise KeyboardInterrupt

    frame, settings = cohort("binary"), {"solver": solver, "C": 1}
    options = {"checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        fit("binary", scatter(frame), settings, progress=interrupt, **options)
    with pytest.raises(hr.DataError, match="has changed"):
        fit("binary", scatter(frame[1:]), settings, resume=True, **options)
    resumed = fit("binary", scatter(frame), settings, resume=True, **options)
    whole = fit("binary", scatter(frame), settings)
    assert resumed.cost_["rounds"] < whole.cost_["rounds"]
    assert_allclose(resumed.coef_, whole.coef_, rtol=0 if solver == "newton" else 1e-3)


@pytest.mark.parametrize("task", ["binary", "survival"])
def test_cross_validation_scores_alike_however_the_rows_are_divided(task):
    frame, roles = cohort(task), {"event": "event"} if task == "survival" else {}
    estimator = hr.CoxRegression() if roles else hr.LogisticRegression()
    scores = [
        hr.cross_val_score(estimator, s, "y", cv=2, **roles) for s in (cut(frame), cut(frame, 300))
    ]
    assert_allclose(*np.mean(scores, axis=1), atol=0.03)  # each site draws its own folds
    assert scores[0].min() > 0.55


@parametrize_with_checks([hr.LinearRegression(), hr.LogisticRegression(), hr.PoissonRegressor()])
@pytest.mark.slow
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@needs_real_data
@pytest.mark.parametrize("name", ["credit_default", "diamonds", "bike_sharing"])
def test_real_data_matches_statsmodels(name):
    about = json.loads((REAL_DATA / "reference.json").read_text())[name]
    frame = pd.read_parquet(REAL_DATA / about["file"]).drop(columns=about["drop"])
    frame = frame.rename(columns={"y": "width", about["label"]: "y"})
    model = fit(about["task"], skewed(frame))
    assert_agrees(model, *pooled(about["task"], model, frame)[1])
    assert model.cost_["rounds"] <= 45


def test_many_classes_match_statsmodels():
    frame = cohort("regression")[["salary", "trace", "smoker", "y"]]
    frame["y"] = pd.qcut(frame.y, 7, labels=False)
    model = fit("multiclass", skewed(frame))
    x, back = standardised(columns(frame, model.terms_))
    found = sm.MNLogit(frame.y.to_numpy(), x).fit(disp=False, tol=1e-12)
    assert_agrees(model, found.params.T.ravel(), found.cov_params(), back)
