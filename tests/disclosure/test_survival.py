"""What Cox regression and Kaplan-Meier curves show of single patients."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.disclosure import basis
from hedgerow.disclosure.basis import Divide, Request, Solved
from hedgerow.federation.secure_sum import as_floats
from hedgerow.protocols.horizontal import kaplan_meier
from hedgerow.protocols.horizontal.parametric import Agreement
from hedgerow.protocols.horizontal.regression import Fitted
from tests.classical.cohorts import trial
from tests.classical.test_survival import cox, guarded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_no_record_follows_from_the_sums_of_a_cox_fit():
    """A sum that holds one death's risk at several points is a linear system in its numbers. The
    coordinator is even given the points, which the sites keep to themselves."""
    rng, frame = np.random.default_rng(0), trial("exact", 600).drop(columns="treated")
    wards = rng.integers(0, 12, len(frame))
    frame = frame.assign(z=frame.x**2 + rng.normal(size=len(frame)), ward=wards.astype(str))
    with (sites := guarded(frame)).observe() as view:
        model = cox(frame, sites)
    columns = model.model_.design.matrix(read_table(frame))
    fits = [cox(frame, settings={"max_iter": n}) for n in (1, 2, 3)]
    points = np.array([0 * columns[0], *(fit.model_.head.coefficients[0] for fit in fits)])

    died = frame.event.to_numpy()
    cells = np.searchsorted(np.sort(frame.y[died])[20::20], frame.y, "right")
    members = (cells[:, None] == np.unique(cells))[:, :, None] * columns[:, None, 2:]
    members = members.reshape(len(frame), -1) * died[:, None]
    members = members[:, members.any(axis=0)]
    lone = columns[members[:, members.sum(axis=0) == 1].any(axis=1), :2]

    def share_recovered(sums):
        logs = np.log(np.abs(sums[1:] / sums[0]))
        assert np.isfinite(logs).all()
        guesses = [
            np.linalg.lstsq(points[1:, :2], logs - column[:, None])[0]
            for column in points[1:, 2:].T
        ]
        return (np.abs(np.hstack(guesses).T - lone[:, None]).max(axis=2).min(axis=1) < 1e-3).mean()

    assert len(lone) > 30
    assert share_recovered(np.exp(points @ columns.T) @ members) == 1  # sums by cell of time
    fitting = view[
        next(at for at, event in enumerate(view) if isinstance(event.content, Agreement)) :
    ]
    steps = [event.content for event in fitting if isinstance(event.content, Solved)]
    seen = [as_floats(event.content[0]) for event in fitting if event.step == "total"][:4]
    seen = np.array([sums[step.best, 1:] for sums, step in zip(seen, steps, strict=False)])
    assert share_recovered(seen[:4]) == 0


@pytest.mark.parametrize("is_secret", [True, False], ids=["protected", "control"])
def test_no_record_follows_from_the_ratios_of_the_risk_sets(is_secret, monkeypatch):
    """Two risk sets that differ by one row give that row, as the ratio of their differences."""
    if not is_secret:
        monkeypatch.setattr(basis.Keystream, "uniform", lambda _, *shape: np.full(shape, 0.5))
        monkeypatch.setattr(basis, "random_basis", lambda _, size: np.eye(size))
    frame = trial("exact", 300).drop(columns="treated")
    frame = frame.assign(z=np.sin(frame.index), v=np.cos(3 * frame.index))
    with (sites := guarded(frame)).observe() as view:
        columns = cox(frame, sites).model_.design.matrix(read_table(frame))
    asked = next(
        message.wanted for message in view.messages(Request) if isinstance(message.wanted, Divide)
    )
    sums = next(as_floats(x)[0] for (x,) in view.totals() if x.shape[-1] == 5 * asked.n_terms + 4)
    terms = sums[1:-3].reshape(-1, 5)
    terms = terms[np.argsort(terms[:, 1])]
    gaps = np.diff(terms[:, 1:], axis=0)
    gaps = gaps[gaps[:, 0] > 1e-9 * terms[1:, 1]]
    guesses = np.vstack([rows[:, 1:] / rows[:, :1] for rows in (gaps, terms[terms[:, 1] > 0, 1:])])
    found = (np.abs(guesses - columns[:, None]).max(axis=2).min(axis=1) < 1e-3).mean()
    assert found == 0 if is_secret else found > 0.3


def test_a_site_that_coordinates_gets_no_risk_sets():
    frame = trial("exact", 300)
    (sites := guarded(frame)).sites["site1"].coordinating_site = "site1"
    with sites.observe() as view:
        cox(frame, sites)
    assert not any(isinstance(message.wanted, Divide) for message in view.messages(Request))


def test_a_baseline_shows_no_event_time_unless_it_stays_at_its_site():
    frame = trial("exact", 300)

    def share_shown(baseline):
        times, reaches = np.array(baseline.times), np.array(baseline.reaches or 0)
        shown = np.concatenate([times, times - reaches, times + reaches])
        return (np.abs(shown - frame.y[frame.event].to_numpy()[:, None]).min(axis=1) < 1e-6).mean()

    for stratify in (False, True):
        with (sites := guarded(frame)).observe() as view:
            model = cox(frame, sites, {"stratify": stratify})
        for head in [model.model_.head, *(message.head for message in view.messages(Fitted))]:
            assert share_shown(head.baseline) == 0 and not head.own_baseline
            assert len(head.baseline.times) <= frame.event.sum() / 20
    own = list(model._own_copies.values())
    assert sum(share_shown(copy.head.own_baseline) for copy in own) == pytest.approx(1)
    assert {copy.digest() for copy in own} == {model.model_.digest()}


def censored_between(curve, n_rows):
    at_risk, events = np.array([n_rows, *curve.at_risk, 0]), np.array([0, *curve.events])
    return -np.diff(at_risk) - events


@pytest.mark.parametrize("end", [2, 10, 100])
def test_no_small_count_follows_from_the_numbers_at_risk(end):
    frame = trial("days", 400, end=end)
    with (sites := guarded(frame)).observe() as view:
        curve = hr.kaplan_meier(sites, "y", "event")
    assert not view.totals() and "rough" in curve.notes[0]
    found = censored_between(curve, len(frame))
    assert ((found == 0) | (found >= 20)).all()
    exact = np.bincount(np.searchsorted(curve.time, frame.y[~frame.event]))
    assert ((exact > 0) & (exact < 20)).any()
    failing = np.diff(np.sort(frame.y[frame.event]).searchsorted(curve.time), prepend=0)
    lasting = len(frame) - np.sort(frame.y).searchsorted(curve.time)
    assert np.abs(curve.at_risk - failing - lasting).max() <= 20


def test_a_small_group_does_not_follow_from_the_whole_less_the_others():
    frame = trial("visits", 3000, end=2).query("y < 1.2")
    frame["arm"] = np.where(frame.index < 7, "c", np.where(frame.treated, "a", "b"))
    few = frame[frame.arm == "c"]
    truth = [len(few), *((few.event & (few.y == y)).sum() for y in np.unique(frame.y))]

    def inferred(data):
        whole = hr.kaplan_meier(data, "y", "event")
        groups = hr.kaplan_meier(data, "y", "event", by="arm")
        curves = [whole, *(curve for name, curve in groups.items() if name != "c")]
        whole, a, b = (np.array([c.at_risk[0], *c.events]) for c in curves)
        return whole - a - b

    assert (inferred(frame) == truth).all()
    assert not inferred(guarded(frame)).any()


@pytest.mark.parametrize("option", ["by", "entry", "other"])
@pytest.mark.parametrize("floor", [20, 1], ids=["protected", "control"])
def test_no_two_curves_differ_by_one_patient(option, floor):
    """The curves' events would differ by that patient's."""
    frame = trial("exact", 120, end=50)[["y", "event"]].assign(event=True)
    is_odd = frame.y == frame.y.sort_values().iloc[70]
    frame["by"], frame["entry"] = np.where(is_odd, None, "a"), frame.y * is_odd
    frame["arm"] = np.where(is_odd | (frame.index % 3 > 0), "a", "b")
    frame["other"] = frame.arm.mask(is_odd, "b")
    study = {"label": "y", "event": "event", "entry": "entry", "groups": ["by", "arm", "other"]}
    study = study if option == "other" else None
    policy = hr.Policy(actions=("stats",), min_leaf=floor)
    frame = frame.assign(entry=0, by="a") if study else frame
    sites = hr.simulate([frame[k::3] for k in range(3)], policy=policy, study=study)

    def events(**options):
        found = hr.kaplan_meier(sites, "y", "event", min_events=floor, **options)
        curve = next(iter(found.values())) if "by" in options else found
        return np.repeat(curve.time, curve.events)

    def shown():
        one = events(by="arm") if option == "other" else events()
        two = events(entry="entry") if option == "entry" else events(by=option)
        return len(one) - len(two)

    if floor == 1:
        assert shown() == 1
    elif option == "by":
        assert shown() == 0
    else:
        with pytest.raises(hr.PolicyError, match="fewer than 20 rows"):
            shown()


def test_longer_steps_show_nothing_that_the_floors_do_not():
    frame = trial("exact", 600)
    floors, longer = (hr.kaplan_meier(guarded(frame), "y", "event", min_events=n) for n in (20, 23))
    assert set(longer.time) < set(floors.time)
    apart = [hr.kaplan_meier(frame, "y", "event", min_events=n).time for n in (20, 23)]
    assert not set(apart[1]) <= set(apart[0])  # with no floor beneath them, their steps overlap


def test_a_coordinating_sites_events_do_not_count_towards_a_step():
    frame = trial("exact", 600)
    sites, others = guarded(frame), pd.concat([frame.iloc[1::3], frame.iloc[2::3]])

    def fewest_of_the_others():
        curve = hr.kaplan_meier(sites, "y", "event")
        return np.bincount(np.searchsorted(curve.time, others.y[others.event])).min()

    assert fewest_of_the_others() < 20
    sites.sites["site1"].coordinating_site = "site1"
    assert fewest_of_the_others() >= 20


def test_curves_take_the_studys_entry_time():
    rng = np.random.default_rng(0)
    entry = rng.uniform(0, 5, 900)
    frame = pd.DataFrame({"from": entry, "to": entry + rng.exponential(3, 900), "died": True})
    sites = hr.simulate([frame], study={"label": "to", "event": "died", "entry": "from"})
    taken, named = (hr.kaplan_meier(sites, "to", "died", entry=entry) for entry in (None, "from"))
    assert taken == named != hr.kaplan_meier(frame, "to", "died", min_events=20)


def test_a_patient_with_no_group_is_in_the_same_curve_whatever_the_fewest_events():
    times = np.random.default_rng(0).exponential(700, 400).round()
    stage = [None] + ["I"] * 259 + ["II"] * 110 + ["III"] * 30
    frame = pd.DataFrame({"stage": stage, "y": times, "event": 1})
    short, long = (
        hr.kaplan_meier(guarded(frame), "y", "event", by="stage", min_events=n) for n in (20, 40)
    )
    assert (list(short), list(long)) == (["I", "II", "III or (other)"], ["I", "II"])
    assert all(set(long[name].time) <= set(short[name].time) for name in long)


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
def test_curves_and_table_1_do_not_differ_by_the_rows_with_no_group(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(kaplan_meier, "host_of_few", lambda _, sizes, *__: sizes.argmax())
    frame = trial("exact", 200, end=50)[["y", "event"]].assign(event=True)
    sites = guarded(frame.assign(arm=[None] * 3 + ["a"] * 120 + ["b"] * 77))
    curves, table = hr.kaplan_meier(sites, "y", "event", by="arm"), hr.stats(sites, by="arm")
    gaps = [
        curve.at_risk[0] - group.rows
        for curve, group in zip(curves.values(), table.groups.values(), strict=True)
    ]
    assert gaps == ([0, 0] if is_protected else [3, -3])


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
@pytest.mark.parametrize(
    "deaths",
    [
        [[40, 40, 40, 40], [4, 20, 7, 20]],
        pytest.param([[40, 40, 40, 40], [25, 25, 25, 25], [3, 0, 0, 0]], marks=pytest.mark.slow),
    ],
    ids=["few in a year", "few in all"],
)
def test_the_whole_less_some_groups_shows_no_few_events_at_a_visit(
    deaths, is_protected, monkeypatch
):
    if not is_protected:
        monkeypatch.setattr(kaplan_meier, "_waiting", lambda c, _: c[:-1, :, 0].T < 0)
    years = [np.repeat([1, 2, 3, 4, 9], [*counts, 200 - sum(counts)]) for counts in deaths]
    frame = pd.DataFrame({"y": np.concatenate(years), "arm": np.arange(200 * len(deaths)) // 200})
    sites = guarded(frame.assign(event=frame.y < 9))
    whole, curves = (hr.kaplan_meier(sites, "y", "event", by=by) for by in (None, "arm"))
    rest = len(frame) * (1 - whole.survival[0])
    rest -= sum(200 * (1 - curve.survival[0]) for curve in curves.values() if curve.time[0] == 1)
    assert (rest == pytest.approx(deaths[-1][0], abs=1.5)) != is_protected
    assert len(curves["0"].time) >= 2
