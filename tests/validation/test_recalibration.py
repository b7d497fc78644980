"""A recalibrated model is an ordinary one: it predicts, evaluates and exports as it should."""

import numpy as np
import onnxruntime
import pytest
import statsmodels.api as sm
import xgboost
from msgspec.structs import replace
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import hedgerow as hr
from tests.helpers import outputs, scatter
from tests.validation.oracles import cohort, fitted

pytestmark = pytest.mark.filterwarnings("ignore")
OWN = cohort(900, 1, -1, 0.6)[["a", "b", "y"]]
slow = pytest.mark.slow


def assert_stored_and_exported(model, rows, folder):
    model.save(folder / "model.json")
    expected, matrix = outputs(model, rows), rows[["a", "b"]].to_numpy()
    assert_allclose(outputs(hr.load(folder / "model.json"), rows), expected)
    model.export(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    is_single = "float" in session.get_inputs()[0].type
    found = session.run(None, {"features": matrix.astype("f" if is_single else "d")})[-1]
    assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    if type(model).__name__.startswith("Boosting"):
        model.export(folder / "xgboost.json")
        found = xgboost.Booster(model_file=folder / "xgboost.json").inplace_predict(matrix)
        assert_allclose(
            found, expected[:, 1] if found.ndim < expected.ndim else expected, 1e-4, 1e-6
        )


@pytest.mark.parametrize(
    "model",
    [
        hr.LogisticRegression(),
        hr.BoostingClassifier(8, max_depth=2),
        hr.ForestClassifier(4, max_depth=3),
        pytest.param(hr.SVC(), marks=slow),
        pytest.param(hr.MLPClassifier((4,), max_iter=30), marks=slow),
    ],
    ids=repr,
)
def test_two_classes(model, tmp_path):
    model, family = fitted(model), sm.families.Binomial()
    odds = logit(model.predict_proba(OWN)[:, 1].clip(1e-7, 1 - 1e-7))
    expected = sm.GLM(OWN.y, sm.add_constant(odds), family).fit()
    shifted = sm.GLM(OWN.y, np.ones(900), family, offset=odds).fit()
    both, one = model.recalibrate(OWN), model.recalibrate(OWN[["a", "b"]], OWN.y, slope=False)
    assert list(both.recalibration_.values()) == pytest.approx(expected.params.tolist(), abs=1e-5)
    assert_allclose(both.predict_proba(OWN)[:, 1], expected.fittedvalues, atol=1e-5)
    assert_allclose(one.predict_proba(OWN)[:, 1], shifted.fittedvalues, atol=1e-5)
    assert_allclose(one.recalibrate(OWN).predict_proba(OWN), both.predict_proba(OWN), atol=1e-5)
    assert_allclose(model.predict_proba(OWN)[:, 1], expit(odds), atol=1e-6)
    found = both.evaluate(scatter(OWN))
    assert (found["calibration_slope"], found["observed_over_expected"]) == pytest.approx(
        (1, 1), 1e-4
    )
    assert_stored_and_exported(both, OWN, tmp_path)


@slow
@pytest.mark.parametrize(
    ("model", "has_slope"),
    [
        (hr.LinearRegression(), True),
        (hr.BoostingRegressor(8, max_depth=2), True),
        (hr.ForestRegressor(3, max_depth=3), True),
        (hr.PoissonRegressor(), True),
        (hr.BoostingRegressor(8, loss="poisson", max_depth=2), True),
        (hr.ForestRegressor(3, criterion="poisson", max_depth=3), False),
    ],
    ids=repr,
)
def test_amounts_and_counts(model, has_slope, tmp_path):
    rng, far = np.random.default_rng(0), 1e5 * (model._task() == "regression")
    model.fit(OWN.assign(y=far + rng.poisson(np.exp(OWN.a))), "y")
    own = OWN.assign(y=far + rng.poisson(2 * np.exp(OWN.a / 2)))
    changed = model.recalibrate(own, slope=has_slope)
    assert changed.predict(own).mean() == pytest.approx(own.y.mean(), abs=1e-4)
    assert not has_slope or changed.evaluate(own)["calibration_slope"] == pytest.approx(1, 1e-4)
    assert_stored_and_exported(changed, own, tmp_path)


@slow
@pytest.mark.parametrize(
    "model", [hr.LogisticRegression(), hr.BoostingClassifier(5), hr.ForestClassifier(3)], ids=repr
)
def test_many_classes(model, tmp_path):
    noisy = OWN.a + np.random.default_rng(0).normal(size=900)
    model.fit(OWN.assign(y=np.digitize(noisy, [-0.5, 0.5])), "y")
    own, is_forest = (
        OWN.assign(y=np.digitize(noisy, [0, 1.5])),
        isinstance(model, hr.ForestClassifier),
    )
    changed = model.recalibrate(own, slope=not is_forest)
    assert_allclose(changed.predict_proba(own).mean(axis=0), np.bincount(own.y) / 900, atol=1e-4)
    assert_stored_and_exported(changed, own, tmp_path)
    if is_forest:
        with pytest.raises(hr.SettingError, match="intercept only"):
            model.recalibrate(own)


@slow
@pytest.mark.parametrize(
    "model", [hr.CoxRegression(), hr.BoostingRegressor(20, loss="aft", max_depth=2)]
)
def test_survival(model):
    def followed(rate):
        times = np.random.default_rng(0).exponential(1 / rate)
        return OWN.assign(y=np.minimum(times, 1), dead=times < 1)

    model.fit(scatter(followed(np.exp(OWN.a))), "y", event="dead")
    own = followed(2 * np.exp(OWN.a / 2))
    before, after = model.evaluate(own), model.recalibrate(own).evaluate(own)
    assert before["observed_over_expected"] > 1.3
    if isinstance(model, hr.CoxRegression):
        assert (after["observed_over_expected"], after["calibration_slope"]) == pytest.approx(
            (1, 1)
        )
    else:
        assert after["aft_loss"] < before["aft_loss"] - 0.05


def test_what_cannot_be_recalibrated_is_refused():
    model = fitted()
    assert all(e.standard_error is None for e in model.recalibrate(OWN).summary().estimates)
    for rows, message in [
        (OWN[OWN.y == 0], "every class"),
        (OWN.assign(y=1 - OWN.y), "no positive, finite slope"),
        (OWN.assign(y=1 * (model.decision_function(OWN) > 0)), "no positive, finite slope"),
    ]:
        with pytest.raises(hr.DataError, match=message):
            model.recalibrate(rows)
    with pytest.raises(hr.SettingError, match="its own rows"):
        model.recalibrate(scatter(OWN))
    forest = fitted(hr.TreeClassifier(max_depth=2)).recalibrate(OWN)
    with pytest.raises(hr.SettingError, match="recalibrated forest"):
        hr.score_privately(forest, OWN[:2])


@slow
def test_a_formula_with_blanks_and_a_scorecard():
    rows = OWN.assign(b=OWN.b.where(OWN.index % 9 > 0))
    model = hr.LogisticRegression(formula="y ~ a * b").fit(cohort(800))
    found = model.recalibrate(rows).evaluate(scatter(rows))
    assert (found["rows"], found["calibration_slope"]) == pytest.approx((800, 1), 1e-4)
    card = fitted(hr.ScorecardClassifier(20)).recalibrate(OWN)
    assert card.evaluate(OWN)["calibration_slope"] == pytest.approx(1, 1e-4)


@slow
def test_a_sites_copy_is_measured_with_its_own_intercept():
    model = fitted()
    head = replace(model.model_.head, site_variance=1.0, own_intercept=-1.0)
    model.model_ = replace(model.model_, head=head)
    expected = OWN.y.sum() / model.predict_proba(OWN)[:, 1].sum()
    assert model.evaluate(OWN)["observed_over_expected"] == pytest.approx(expected)
    changed = model.recalibrate(OWN, slope=False)
    assert changed.predict_proba(OWN)[:, 1].sum() == pytest.approx(OWN.y.sum())
