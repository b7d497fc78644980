"""Cox regression against lifelines, on the untouched times."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from numpy.testing import assert_allclose, assert_array_equal

import hedgerow as hr
from hedgerow.models.design import Matrix
from hedgerow.models.glm.cox import BaselineHazard, FollowUp, HazardLikelihood, TimeTransform
from tests.classical.cohorts import FORMS, late_treatment, real, roles, trial, two_peaks
from tests.classical.regressions import cohort, estimated, fit
from tests.helpers import cut, needs_real_data, scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
POLICY = hr.Policy(actions=("train", "evaluate", "stats"))
FRAME = cohort("survival")
# Six visits: every time has many tied events, and many censored rows.
VISITS = FRAME.assign(y=np.digitize(FRAME.y, [8, 16, 26, 40, 60]) + 1.0)


def guarded(frame):
    return hr.simulate([frame.iloc[k::3] for k in range(3)], policy=POLICY)


def cox(frame, data=None, settings=None, **others):
    data = guarded(frame) if data is None else data
    return hr.CoxRegression(**settings or {}).fit(data, "y", **roles(frame), **others)


def lifelines_fit(frame, **options):
    exact, entry = {"precision": 1e-12, "r_precision": 1e-16}, roles(frame).get("entry")
    return CoxPHFitter().fit(frame, "y", "event", entry_col=entry, fit_options=exact, **options)


def assert_near(model, found, gap=0.1, error=0.01):
    """Coefficients, as a share of lifelines' standard errors, and those errors."""
    ours = [model.summary()[name] for name in found.params_.index]
    gaps = ([term.coefficient for term in ours] - found.params_) / found.standard_errors_
    assert_allclose(gaps, 0, atol=gap)
    assert_allclose([term.standard_error for term in ours], found.standard_errors_, rtol=error)


def test_the_likelihood_has_the_derivatives_that_it_claims():
    rng = np.random.default_rng(0)
    exits = np.where(rng.random(200) < 0.3, rng.integers(1, 3, 200), rng.uniform(0, 3, 200))
    rows = FollowUp(exits, rng.random(200) < 0.7, exits * rng.random(200))
    transform = TimeTransform(
        np.array([0.0, 1, 2]), np.array([1.0, 2, 3]), np.array([0.2, 0.5, 1]), np.zeros(3)
    )
    ties = np.array([1.0, 2]), np.array([20, 25]), np.array([90, 50])
    matrix = Matrix(rng.normal(size=(1, 200)), rng.integers(-1, 2, (1, 200), np.int32), 2)
    hazard = BaselineHazard(transform, transform.cumulative, *ties, 20)
    at = HazardLikelihood(hazard, rows, matrix, rng.random(200), rng.normal(size=200)).at
    point = rng.normal(size=4 + hazard.size) / 3
    point[6] = point[5] + 0.005  # a piece that is nearly level
    pairs = [(at(point + d, False), at(point - d, False)) for d in 1e-5 * np.eye(len(point))]
    found = at(point, True)
    assert_allclose(found.gradient, [(a.loss - b.loss) / 2e-5 for a, b in pairs], atol=1e-6)
    assert_allclose(found.hessian, [(a.gradient - b.gradient) / 2e-5 for a, b in pairs], atol=1e-6)


@pytest.mark.slow
def test_a_true_null_is_rejected_as_often_as_by_exact_cox():
    frames = list(map(late_treatment, range(30)))
    ours, exact = (
        np.array([cox(frame, pool(frame)).summary()["treated"].statistic for frame in frames])
        for pool in (lambda frame: hr.simulate([frame]), lambda frame: frame)
    )
    assert np.abs(ours - exact).max() < 0.1 and abs(np.mean(ours - exact)) < 0.02
    assert abs(ours.mean()) < 0.5 and (np.abs(ours) > 1.96).sum() <= 4


@pytest.mark.parametrize("form", [*FORMS, "two peaks"])
@pytest.mark.slow
def test_times_of_any_form_give_coxs_estimates(form):
    frame = two_peaks() if form == "two peaks" else trial(form, shape=0.7)
    model, exact = cox(frame), cox(frame, frame)
    assert_near(model, found := lifelines_fit(frame))
    assert_near(exact, found, 1e-5, 5e-4)
    if form not in ("months", "visits", "mixed"):  # with heavy ties, Breslow's baseline falls short
        times = np.quantile(frame.y[frame.event], [0.2, 0.5, 0.8], method="lower")
        ours, theirs = (fit.predict_survival(frame, times) for fit in (model, exact))
        assert np.abs(ours - theirs).mean() < 0.01


@needs_real_data
@pytest.mark.parametrize("ninth", [0, 8])
def test_a_few_rows_that_make_up_much_of_a_risk_set(ninth):
    frame = real("flchain by age").drop(columns="mgus").iloc[ninth::9]
    assert_near(cox(frame), lifelines_fit(frame), error=0.2)


@pytest.mark.parametrize("settings", [{}, {"solver": "lbfgs", "alpha": 0}], ids=["newton", "lbfgs"])
def test_very_unequal_weights(settings):
    frame = real("gbsg2")
    frame["w"] = np.random.default_rng(1).lognormal(size=len(frame))
    model, found = (
        cox(frame, None, settings, sample_weight="w"),
        lifelines_fit(frame, weights_col="w"),
    )
    assert_allclose((model.coef_ - found.params_) / found.standard_errors_, 0, atol=0.03)


@pytest.mark.parametrize(
    "name",
    [
        *["gbsg2", "dd", "recur"],
        *(pytest.param(f"flchain{suffix}", marks=needs_real_data) for suffix in ("", " by age")),
    ],
)
def test_real_cohorts(name):
    frame = real(name)
    model = cox(frame)
    if "entry" not in frame:
        assert_near(model, lifelines_fit(frame))
        return
    exact = cox(frame, frame)  # which is lifelines' fit, as above, and far quicker
    for ours, theirs in zip(estimated(model), estimated(exact), strict=True):
        assert abs(ours.coefficient - theirs.coefficient) < 0.1 * theirs.standard_error


def test_heavy_ties_follow_efron_and_a_site_may_have_no_events():
    frame = trial("visits", 5000, effect=1.2).sort_values("event")
    assert not frame.event[:100].any()
    assert_near(cox(frame, cut(frame, 100, 3000)), lifelines_fit(frame), 0.05)


def test_survival_falls_at_visits_as_it_does_in_truth():
    rng = np.random.default_rng(0)
    treated = rng.random(8000) < 0.5
    y = np.ceil(rng.exponential(3 * np.exp(-0.5 * treated)))
    frame = pd.DataFrame({"treated": treated, "y": y.clip(max=4) / 10, "event": y <= 4})
    found = cox(frame).predict_survival({"treated": [False]}, [0.05, 0.1, 0.15, 0.3, 9])[0]
    assert found[0] == 1 and found[1] == found[2]
    assert_allclose(found, np.exp(-np.array([0, 1, 1, 3, 4]) / 3), atol=0.015)


def test_a_few_events_after_the_last_tie_time_count_but_are_not_shown():
    frame = trial("visits", 400)
    late = frame[frame.event & (frame.y > 1.2)].index[8:]
    frame.loc[late, "event"] = False
    model = cox(frame)
    assert_near(model, lifelines_fit(frame))
    assert "Too few events lie outside" in model.notes_[0]
    assert_array_equal(*model.predict_survival(frame, [1.2, 9]).T)


def test_few_events():
    frame = trial("exact", 150, end=0.8)
    assert 20 <= frame.event.sum() < 40
    assert_near(cox(frame), lifelines_fit(frame), 0.1, 0.03)
    few = frame.assign(event=frame.event & (frame.event.cumsum() <= 9))
    assert_near(cox(few, scatter(few)), lifelines_fit(few), 0.2, 0.05)
    with pytest.raises(hr.PolicyError, match="at least 20 rows"):
        cox(few)
    for data in (none := few.assign(event=False), scatter(none)):
        with pytest.raises(hr.DataError, match="event"):
            cox(none, data)


def test_weights_count_as_so_many_rows():
    frame = trial("exact").assign(w=np.random.default_rng(0).integers(1, 4, 900))
    model = cox(frame, None, {"errors": "model"}, sample_weight="w")
    assert_near(model, lifelines_fit(frame, weights_col="w"))


def test_a_penalty_spares_the_baseline():
    frame = trial("exact")
    for l1_ratio in (0, 1):
        settings = {"alpha": 0.05, "l1_ratio": l1_ratio}
        model, exact = cox(frame, None, settings), cox(frame, frame, settings)
        assert_allclose(model.coef_, exact.coef_, atol=0.005)
        assert (model.coef_ < 0.95 * cox(frame, frame).coef_).all()
        assert_allclose(*(fit.predict_survival(frame, 1) for fit in (model, exact)), atol=0.02)


@pytest.mark.parametrize("form", ["months", "entry"])
def test_stratifying_is_exact_and_each_site_keeps_its_own_baseline(form):
    frame = trial(form)
    frame = frame.assign(site=(np.arange(len(frame)) >= 150).astype(int))
    frame.loc[(frame.site == 1) & (frame.index % 2 == 0), "event"] = False
    parts = {name: frame[frame.site == k].drop(columns="site") for k, name in enumerate("ab")}
    sites = hr.simulate(parts, policy=hr.Policy(min_sites=2))
    model = cox(frame, sites, {"stratify": True})
    assert_near(model, lifelines_fit(frame, strata="site"), 1e-5, 5e-4)
    assert "average baseline" in model.notes_[0] and not model.model_.head.own_baseline

    def breslow(rows, horizon):
        risks, entries = np.exp(model.predict(rows)), rows.get("entry", -1)
        times = rows.y[rows.event & (rows.y <= horizon)]
        hazard = sum(1 / risks[(entries < t) & (t <= rows.y)].sum() for t in times)
        return np.exp(-hazard * np.exp(model.predict(frame)))

    horizon = frame.y.median()
    for name, rows in parts.items():
        assert_allclose(model.predict_survival(frame, horizon, site=name), breslow(rows, horizon))
    assert_allclose(model.predict_survival(frame, horizon), breslow(frame, horizon), atol=0.04)
    with pytest.raises(hr.SettingError, match="stay at the sites"):
        model.predict_survival(frame, horizon, site="c")


def test_ones_own_rows_get_the_exact_curve():
    frame = trial("days")
    model, found = cox(frame, frame), lifelines_fit(frame)
    expected = found.predict_survival_function(frame, times=[frame.y[0]]).T
    assert_allclose(model.predict_survival(frame, [frame.y[0]]), expected, atol=1e-6)
    assert model.score(frame) == pytest.approx(found.concordance_index_)


def test_rows_that_enter_at_zero_beside_late_ones():
    frame = trial("zeros")
    late = (frame.index % 2) * 9.0  # nobody is at risk for a while
    frame = frame.assign(y=frame.y + late * 1.01, entry=late)
    assert (frame.event & (frame.y == 0)).any()
    assert_near(cox(frame), lifelines_fit(frame.assign(y=frame.y + 1, entry=late + (late > 0))))


def test_a_version_1_checkpoint_starts_again(tmp_path, caplog):
    def stop(done, _total):
        if done == 2:
            raise InterruptedError

    frame, path = trial("days", 300), tmp_path / "checkpoint.json"
    with pytest.raises(InterruptedError):
        cox(frame, scatter(frame), checkpoint=path, progress=stop)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 1}))
    resumed = cox(frame, scatter(frame), checkpoint=path, resume=True)
    assert "grid of times. The job starts again" in caplog.text
    assert_allclose(resumed.coef_, cox(frame, scatter(frame)).coef_)


def test_entry_must_not_be_after_exit_and_rows_with_no_follow_up_are_noted():
    frame = trial("entry")
    with pytest.raises(hr.DataError, match="later than the label"):
        cox(frame.assign(y=frame.y - frame.entry))
    model = cox(pd.concat([frame, frame[:5].assign(entry=frame.y[:5], event=True)]))
    assert "never at risk" in model.notes_[0]
    assert_allclose(model.coef_, cox(frame).coef_, atol=2e-5)


@pytest.mark.parametrize("stratify", [False, True])
def test_an_offset_holds_a_coefficient_and_solvers_agree(stratify):
    free = fit("survival", scatter(VISITS), {"stratify": stratify})
    held = VISITS.assign(smoker=VISITS.smoker * free.summary()["smoker"].coefficient)
    settings = {"stratify": stratify, "solver": "lbfgs", "alpha": 0}
    model = fit("survival", scatter(held), settings, offset="smoker")
    assert_allclose(model.predict_survival(held, 3), free.predict_survival(VISITS, 3), atol=1e-4)


def test_collinear_and_separating_columns_are_named():
    frame = FRAME.sort_values("smoker")
    model = fit("survival", cut(frame, (~frame.smoker).sum()), {"stratify": True})
    assert "'smoker' can be worked out from the site" in model.notes_[0]
    frame = trial("exact")
    assert "'other' can be worked out from 'x'" in cox(frame.assign(other=1 - frame.x)).notes_[0]
    model = cox(frame.assign(spared=~frame.event & (frame.index % 8 == 0)))
    assert "separated, in some rows or all, by 'spared'" in model.notes_[0]
    assert model.summary()["x"].standard_error and not model.summary()["spared"].standard_error
