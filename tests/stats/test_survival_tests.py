"""The log-rank test, cumulative incidence and proportional hazards, against R's survival."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter
from lifelines.statistics import multivariate_logrank_test

import hedgerow as hr
from hedgerow.protocols.horizontal import hazards, incidence
from tests.deployment.consortium import hedgerow
from tests.stats.cohorts import cohort, cohorts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
R = json.loads((Path(__file__).parents[1] / "reference" / "survival_tests.json").read_text())
COHORTS = cohorts()
NAMES = [n if n == "mixed" else pytest.param(n, marks=pytest.mark.slow) for n in COHORTS]
POLICY = hr.Policy(actions=("train", "stats"), allow_coordinating_site=True)


def sites_of(frame, **options):
    parts = {f"s{k}": frame[k::3].drop(columns="site", errors="ignore") for k in range(3)}
    return hr.simulate(parts, policy=POLICY, **options)


def entry_of(frame):
    return {"entry": "entry"} if "entry" in frame else {}


def hazards_of(data, frame, **parameters):
    model = hr.CoxRegression(test_hazards=True, **parameters)
    return model.fit(data, "y", event="event", drop="cause", **entry_of(frame)).summary()


def root_gaps(summary, expected):
    """The root of a chi-squared statistic is in standard errors."""
    assert list(summary.hazards) == ["x", "treated", "ward", "(overall)"]
    assert [test.degrees_of_freedom for test in summary.hazards.values()] == [1, 1, 2, 4]
    found = [test.statistic for test in summary.hazards.values()]
    return np.abs(np.sqrt(found) - np.sqrt(list(expected.values()))).max()


@pytest.mark.parametrize("name", NAMES)
def test_the_log_rank_test_is_r_s(name):
    frame = COHORTS[name]
    for by, degrees in [("treated", 1), ("ward", 2)]:
        test = hr.log_rank(sites_of(frame), "y", "event", by, **entry_of(frame))
        assert test.statistic**0.5 == pytest.approx(R[name]["log_rank"][by] ** 0.5, abs=0.05)
        assert test.degrees_of_freedom == degrees


def test_a_group_with_no_curve_is_not_in_the_test():
    frame = cohort("visits")
    frame.loc[:29, ["ward", "event"]] = "rare", False
    curves = hr.kaplan_meier(sites_of(frame), "y", "event", by="ward")
    with pytest.warns(UserWarning, match="in no test.*'rare'"):
        hr.log_rank(sites_of(frame), "y", "event", "ward")
    kept = frame[frame.ward != "rare"]
    expected = multivariate_logrank_test(kept.y, kept.ward, kept.event)
    assert curves["east"].log_rank.p_value == pytest.approx(expected.p_value, rel=1e-3)
    assert hr.kaplan_meier(frame, "y", "event").log_rank is None
    with pytest.raises(hr.DataError, match="needs two groups"):
        hr.log_rank(frame.assign(ward="east"), "y", "event", "ward")


@pytest.mark.parametrize("name", NAMES)
def test_cumulative_incidence_is_r_s(name):
    frame, expected = COHORTS[name], R[name]["treated"]
    for data, tolerance in [
        (sites_of(frame), 0.21 if name in ("visits", "mixed") else 0.1),
        (frame, 1e-3),
    ]:
        curves = hr.cumulative_incidence(data, "y", "cause", by="treated", **entry_of(frame))
        assert list(curves["true"]) == ["1", "2"]
        for at, curve in enumerate(curves["true"].values()):
            steps = np.searchsorted(expected["time"], np.add(curve.time, 1e-7), "right") - 1
            level, error = (np.array(expected[key][at])[steps] for key in ("incidence", "error"))
            assert (np.abs(curve.incidence - level) <= tolerance * error).all()
            # With late entry, R's jackknife is not the delta method.
            assert curve.standard_error == pytest.approx(
                error, rel=0.03 if name == "entry" else 0.01
            )
            assert np.less_equal(curve.low, curve.incidence).all()
            assert np.less_equal(curve.incidence, curve.high).all()
            assert curve.at(curve.time) == pytest.approx(curve.incidence)


@pytest.mark.slow
def test_with_late_entry_the_errors_are_those_of_lifelines():
    frame = COHORTS["entry"][:400]
    curve = hr.cumulative_incidence(sites_of(frame), "y", "cause", entry="entry")["1"]
    variances = AalenJohansenFitter().fit(frame.y, frame.cause, 1, entry=frame.entry).variance_
    assert curve.standard_error == pytest.approx(variances.asof(curve.time) ** 0.5, rel=0.01)


@pytest.mark.slow
def test_a_word_for_censoring_must_be_named_and_causes_are_in_the_study_s_order():
    frame = cohort("days")
    words = frame.assign(cause=np.array(["alive", "relapse", "death"])[frame.cause])
    listed = {"cause": {"categories": ["alive", "relapse", "death"]}}
    sites = sites_of(words, study={"label": "y", "event": "cause", "columns": listed})
    for censored in (None, "alvie"):
        with pytest.raises(hr.DataError, match="means no event"):
            hr.cumulative_incidence(sites, "y", "cause", censored=censored)
    found = hr.cumulative_incidence(sites, "y", "cause", censored="Alive")
    assert list(found) == ["relapse", "death"]
    assert found["death"] == hr.cumulative_incidence(sites_of(frame), "y", "cause")["2"]


def yearly(counts):
    """Uncensored until the end, with these events of each cause in each year."""
    years, causes = np.indices(np.shape(counts)).reshape(2, -1).repeat(np.ravel(counts), axis=1)
    frame = pd.DataFrame({"y": [*years + 1, *[9] * 100], "cause": [*causes + 1, *[0] * 100]})
    return frame.assign(event=frame.cause > 0)


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
@pytest.mark.parametrize(
    "counts", [[[25, 4], [25, 30], [25, 30]], [[25, 25, 6], [25, 25, 0]]], ids=["step", "cause"]
)
@pytest.mark.slow
def test_all_causes_less_one_show_no_few_events(counts, is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(incidence._CauseSteps, "_are_whole", lambda _, c: c[:, 0] >= 0)
        monkeypatch.setattr(
            incidence, "_merged", lambda names, *_: (names[:2], np.eye(len(names), dtype=int)[:2])
        )
    frame = yearly(counts)
    whole = hr.kaplan_meier(sites_of(frame), "y", "event")
    curves = list(hr.cumulative_incidence(sites_of(frame), "y", "cause").values())
    levels = [np.array(curve.incidence) for curve in curves]
    rest = 1 - whole.at(curves[0].time) - sum(levels)
    events = np.diff([*levels, rest], prepend=0) * len(frame)
    assert ((events > 2) & (events < 18)).any() != is_protected


@pytest.mark.parametrize("name", NAMES)
def test_proportional_hazards_are_tested_as_by_cox_zph(name):
    frame, expected = COHORTS[name], R[name]
    sites = sites_of(frame)
    assert root_gaps(hazards_of(sites, frame), expected["hazards"]) < 0.06
    assert root_gaps(hazards_of(sites, frame, stratify=True), expected["stratified"]) < 0.06
    assert root_gaps(hazards_of(frame.drop(columns="site"), frame), expected["hazards"]) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("name", ["crossing", "visits", "small"])
def test_a_site_may_coordinate_the_test(name):
    sites = sites_of(COHORTS[name])
    for site in sites.sites.values():
        site.coordinating_site = "s0"
    assert root_gaps(hazards_of(sites, COHORTS[name]), R[name]["hazards"]) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
def test_the_test_does_not_show_when_a_level_s_only_event_was(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(hazards, "_of_few_events", lambda *_: [])

    def seen(time):
        frame = cohort("exact", 400).assign(rare=lambda rows: rows.index < 30)
        frame.loc[:29, ["y", "event"]] = 3.9, False
        frame.loc[0, ["y", "event"]] = time, True
        return hazards_of(sites_of(frame), frame)

    early, middle = seen(0.01), seen(1.0)
    if is_protected:
        assert "rare" not in early.hazards
        assert any("not tested for 'rare'" in note for note in early.notes)
    else:
        assert early.hazards["rare"].statistic > middle.hazards["rare"].statistic + 1


@pytest.mark.parametrize(
    ("parameters", "options", "words"),
    [({"alpha": 0.1}, {}, "unpenalised"), ({}, {"sample_weight": "site"}, "as so many rows")],
)
def test_refusals_of_the_test(parameters, options, words):
    with pytest.raises(hr.SettingError, match=words):
        model = hr.CoxRegression(test_hazards=True, **parameters)
        model.fit(COHORTS["small"], "y", event="event", **options)


@pytest.mark.slow
def test_the_commands(tmp_path):
    path, out, model = tmp_path / "rows.csv", tmp_path / "curves.csv", tmp_path / "cox.json"
    COHORTS["crossing"].to_csv(path, index=False)
    command = ["survival", path, "--label", "y", "--by", "treated", "--out", out, "--event"]
    assert "Log-rank test: chi-squared = " in hedgerow(*command, "event").out
    assert (
        json.loads(hedgerow(*command, "event", "--json").out)["True"]["log_rank"]["p_value"] < 0.01
    )
    assert "treated = 'True': cause '2'." in hedgerow(*command, "cause", "--competing").out
    found = json.loads(hedgerow(*command, "cause", "--competing", "--json").out)
    written = pd.read_csv(out).query("group and cause == 2")
    assert written.incidence.tolist() == found["True"]["2"]["incidence"]
    assert "goes with --competing" in hedgerow(*command, "cause", "--censored", 0).err

    roles = ["--label", "y", "--event", "event", "--drop", "cause", "--out", model]
    hedgerow("train", path, "--model", "linear", "--test-hazards", *roles)
    assert "Proportional hazards, 'treated': chi-squared = " in hedgerow("summary", model).out
    assert (
        json.loads(hedgerow("summary", model, "--json").out)["hazards"]["treated"]["p_value"] < 1e-6
    )


@pytest.mark.slow
def test_a_formula_s_terms_are_tested():
    frame = COHORTS["crossing"]
    model = hr.CoxRegression(formula="y ~ x + treated + ward", test_hazards=True)
    assert (
        root_gaps(model.fit(sites_of(frame), event="event").summary(), R["crossing"]["hazards"])
        < 0.06
    )
