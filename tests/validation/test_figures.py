"""Validation's figures are the pooled tools' on the raw table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import brier_score_loss, roc_auc_score

import hedgerow as hr
from hedgerow.models.losses import Logistic
from hedgerow.models.meta_analysis import pool
from hedgerow.models.metrics import ProportionalHazards
from hedgerow.models.validation import auc_gain, validate
from tests.helpers import REAL_DATA, estimator, fit, needs_real_data, patients, scatter
from tests.validation.oracles import (
    POLICY,
    assert_agrees,
    cohort,
    delong_error,
    fitted,
    hospitals,
    placements,
    pooled_figures,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
R = json.loads((Path(__file__).parents[1] / "reference" / "validation.json").read_text())
MODEL = fitted()


def chances(model, rows):
    return model.predict_proba(rows)[:, 1]


@pytest.mark.parametrize(
    ("n", "shift", "slope"), [(600, 0, 1), (20_000, -4, 0.6), (3000, 1, 3), (2000, 0, 0.1)]
)
def test_two_classes_overall_and_by_group(n, shift, slope):
    rows = cohort(n, 1, shift, slope)
    result = MODEL.validate(hospitals(rows, MODEL), by="sex")
    expected = {name: pooled_figures(g.y, chances(MODEL, g)) for name, g in rows.groupby("sex")}
    expected[None] = pooled_figures(rows.y, chances(MODEL, rows))
    for group, figures in expected.items():
        assert_agrees(result, figures, group)
    gap = next(gap for gap in result.gaps if gap.metric == "calibration_slope")
    (men, men_error), (women, error) = (expected[s]["calibration_slope"] for s in "mf")
    assert (gap.group, gap.against) == ("m", "f")
    assert gap.high == pytest.approx(
        men - women + 1.96 * np.hypot(men_error, error), abs=error / 30
    )


@needs_real_data
def test_heart_disease():
    rows = pd.read_parquet(REAL_DATA / "heart_disease.parquet")
    rows, label = rows.drop(columns="num"), "disease"
    model = hr.BoostingClassifier(30, max_depth=2).fit(rows[::2], label)
    test = rows[1::2]
    sites = hr.simulate([test[i::3] for i in range(3)], policy=POLICY, models=model)
    expected = pooled_figures(1 * (test[label] == model.classes_[1]), chances(model, test))
    assert_agrees(model.validate(sites), expected)


def test_curves_are_exact_at_their_thresholds():
    rows = cohort(3000, 2, -0.5)
    result, risks = MODEL.validate(hospitals(rows, MODEL)), chances(MODEL, rows)
    assert len(result.decision_curve) > 25
    for point in result.decision_curve:
        worth = np.where(rows.y, 1, -point.threshold / (1 - point.threshold))
        assert point.net_benefit == pytest.approx((worth * (risks > point.threshold)).mean())
        assert point.treat_all == pytest.approx(worth.mean())
    curve = result.to_frame("calibration")
    bins = np.repeat(curve.index, curve.rows)
    for name, values in {"predicted": risks, "observed": rows.y.to_numpy()}.items():
        means = pd.Series(values[np.argsort(risks)]).groupby(bins).mean()
        np.testing.assert_allclose(curve[name], means, atol=2e-4)
    low, high = sm.stats.proportion_confint(means * curve.rows, curve.rows, method="wilson")
    np.testing.assert_allclose(curve[["low", "high"]].T, [low, high], atol=5e-4)


def test_plain_arrays_and_the_paired_lift():
    rows = cohort(1500, 3)
    labels, scores, base = rows.y.to_numpy(float), rows.a + rows.b / 2, rows.a.round(1).to_numpy()
    result = validate(Logistic(), labels, scores.to_numpy()[None])
    assert_agrees(result, pooled_figures(labels, 1 / (1 + np.exp(-scores.to_numpy()))))
    gain, new = (f(labels, scores.to_numpy()) for f in (roc_auc_score, placements))
    differences = [a - b for a, b in zip(new, placements(labels, base), strict=True)]
    found = auc_gain(labels, base, scores.to_numpy())
    assert found.estimate == pytest.approx(gain - roc_auc_score(labels, base), abs=1e-7)
    assert found.standard_error == pytest.approx(delong_error(differences), rel=1e-5)


def test_a_persons_rows_count_once():
    rows = cohort(500, 4).assign(patient=np.arange(500))
    thrice = pd.concat([rows[i::3] for i in range(3)] * 3).sort_values("patient")
    parts = [thrice[thrice.patient % 3 == site] for site in range(3)]
    study = hr.Study.of({"label": "y", "person": "patient"})
    result = MODEL.validate(hr.simulate(parts, study=study, models=MODEL))
    expected = pooled_figures(rows.y, chances(MODEL, rows))
    design = sm.add_constant(MODEL.decision_function(rows))
    robust = sm.GLM(rows.y.to_numpy(), design, sm.families.Binomial()).fit(cov_type="HC0")
    expected["calibration_slope"] = robust.params[1], robust.bse[1]
    del expected["calibration_intercept"]
    assert_agrees(result, expected)
    named, ignored = (MODEL.evaluate(thrice, person=name) for name in ("patient", None))
    assert named["auc"] - named["auc_low"] > 1.7 * (ignored["auc"] - ignored["auc_low"])


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_amounts_and_counts_with_an_offset(loss):
    rows = patients(loss, 1500).assign(exposure=lambda rows: rows.index % 3 / 4)
    rows["y"] += 1e6 * (loss == "squared_error")
    model = estimator(loss).fit(rows[:500], "y", offset="exposure")
    test, is_count = rows[500:], loss == "poisson"
    scores = np.log(model.predict(test)) if is_count else model.predict(test)
    family, labels = sm.families.Poisson() if is_count else None, test.y.to_numpy()
    large = sm.GLM(labels, np.ones(1000), family, offset=scores).fit(cov_type="HC0")
    design = sm.add_constant((own := scores - test.exposure.to_numpy()) - own.mean())
    slope = sm.GLM(labels, design, family, offset=test.exposure.to_numpy()).fit(cov_type="HC0")
    result = model.validate(hospitals(test, model, groups=[], offset="exposure"))
    expected = {"calibration_intercept": (large.params[0], large.bse[0])}
    assert_agrees(result, expected | {"calibration_slope": (slope.params[1], slope.bse[1])})
    curve = result.to_frame("calibration")
    assert len(curve) > 5 and not result.decision_curve
    assert curve.observed @ curve.rows / 1000 == pytest.approx(labels.mean(), abs=0.005)


@pytest.mark.slow
def test_many_classes_each_against_the_rest():
    model, rows = fit(estimator("softmax"), patients("softmax")), patients("softmax", 900, 1)
    result, shares = model.validate(scatter(rows)), model.predict_proba(rows)
    expected = ((shares - pd.get_dummies(rows.y).to_numpy()) ** 2).sum(axis=1).mean()
    assert result.metrics()["brier"] == pytest.approx(expected)
    for name, risks in zip(model.classes_, shares.T, strict=True):
        slope, error = pooled_figures(1 * (rows.y == name), risks)["calibration_slope"]
        found = result.metrics(outcome=name)["calibration_slope_high"]
        assert found == pytest.approx(slope + 1.96 * error, abs=error / 100)
    assert {point.outcome for point in result.decision_curve} == set(model.classes_)


@pytest.mark.slow
def test_survival_against_the_models_own_hazards_with_late_entry():
    rng, rows = np.random.default_rng(0), cohort(2000)[["a", "b"]]
    start, wait = rng.uniform(0, 0.5, 2000), rng.exponential(np.exp(-rows.a))
    rows = rows.assign(start=start, y=start + np.minimum(wait, 1.5), dead=wait < 1.5)
    model = hr.CoxRegression().fit(scatter(rows[:1000]), "y", event="dead", entry="start")
    test = rows[1000:]
    last, first = (
        np.diag(model.predict_survival(test, test[t].to_numpy())) for t in ("y", "start")
    )
    expected, risks = np.log(first / last), model.predict(test)
    design, offset = sm.add_constant(risks), np.log(np.maximum(expected, 1e-9)) - risks
    slope = sm.GLM(1 * test.dead.to_numpy(), design, sm.families.Poisson(), offset=offset).fit()
    result = model.validate(hospitals(test, model, groups=[], event="dead", entry="start"))
    assert_agrees(result, {"calibration_slope": (slope.params[1], slope.bse[1])})
    found = result.metrics()
    assert found["observed_over_expected"] == pytest.approx(test.dead.sum() / expected.sum(), 1e-3)
    assert found["observed_over_expected_low"] < 1 < found["observed_over_expected_high"]

    # With no study and no option, the model knows its entry column.
    assert model.evaluate(test)["observed_over_expected"] == pytest.approx(
        found["observed_over_expected"], 1e-3
    )
    shift = model.recalibrate(test, slope=False).recalibration_["intercept"]
    assert shift == pytest.approx(np.log(found["observed_over_expected"]), abs=1e-3)
    with pytest.raises(hr.SettingError, match="late entry"):
        model.evaluate(test.drop(columns="start"))
    assert model.score(test.drop(columns="start")) == pytest.approx(model.score(test))


def test_concordance_has_the_error_of_r():
    known = R["concordance"]
    labels = np.array([known["time"], known["event"]], float).T
    result = validate(ProportionalHazards(), labels, np.array([known["risk"]]))
    assert_agrees(result, {"concordance": (known["estimate"], known["error"])})


@pytest.mark.parametrize("case", R["pooled"])
def test_pooling_is_metafors(case):
    found = pool(case["estimates"], case["errors"])._asdict()
    assert found == pytest.approx(case["expected"], abs=1e-5)


def test_figures_that_are_undefined_are_left_out():
    labels, scores = np.repeat([0.0, 1.0], 50), np.linspace(-2, 2, 100)[None]
    parted, flat = (validate(Logistic(), labels, s).metrics() for s in (scores, 0 * scores))
    assert (parted["auc"], flat["auc"]) == (1, 0.5)
    assert "calibration_slope" not in parted | flat
    assert flat["calibration_intercept"] == 0


def test_each_site_is_tested_on_a_model_of_the_others():
    parts = {
        name: cohort(500, seed, shift)[["a", "b", "y"]]
        for seed, (name, shift) in enumerate([("leeds", -1), ("york", 0), ("hull", 1)])
    }
    result = hr.leave_site_out(hr.LogisticRegression(), hr.simulate(parts, policy=POLICY), "y")
    assert result.sites.groups == list(parts) == list(result.to_frame().site.unique())
    for name, rows in parts.items():
        others = pd.concat([part for other, part in parts.items() if other != name])
        model = sm.Logit(others.y, sm.add_constant(others[["a", "b"]])).fit(disp=False)
        risks = model.predict(sm.add_constant(rows[["a", "b"]])).to_numpy()
        assert_agrees(result.sites, pooled_figures(rows.y, risks), name)
        assert result.sites.metrics(name)["brier"] == pytest.approx(
            brier_score_loss(rows.y, risks), 1e-3
        )
    table = result.to_frame().query("metric == 'auc'")
    errors = table.standard_error / table.estimate / (1 - table.estimate)
    expected = pool(np.log(table.estimate / (1 - table.estimate)), errors)
    assert result.pooled["auc"].low == pytest.approx(1 / (1 + np.exp(-expected.low)))
    assert result.pooled["calibration_intercept"].i_squared > 0.95


def test_bad_requests_are_refused():
    sites = hospitals(cohort(300), MODEL)
    with pytest.raises(hr.PolicyError, match="does not declare 'ward' as a group"):
        MODEL.evaluate(sites, by="ward")
    with pytest.raises(hr.SettingError, match="another role"):
        MODEL.evaluate(sites, by="y")
    with pytest.raises(hr.SettingError, match="only to survival"):
        MODEL.evaluate(sites, entry="a")
    with pytest.raises(hr.DataError, match="two values"):
        MODEL.evaluate(cohort(300), by="a")
    with pytest.raises(hr.SettingError, match="two sites"):
        hr.leave_site_out(MODEL, cohort(300), "y")
