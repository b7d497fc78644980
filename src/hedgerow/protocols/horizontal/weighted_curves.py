"""Kaplan-Meier curves of the treated and the controls, under propensity weights.

A weighted life table would show the sites single rows' weights, with their times. So they start
from the unweighted curves, and scale each step's hazard by how the weights change its events
against its exposure. Those sums rest on the floor. The variance is the sum of the rows' squared
influences, as for robust errors.
"""

from functools import partial
from statistics import NormalDist

import numpy as np
from msgspec.structs import replace

from hedgerow.data.encoding import look_up
from hedgerow.data.table import Table
from hedgerow.disclosure.basis import four_digits
from hedgerow.disclosure.floor import RowCounts, effective_rows, require_rows
from hedgerow.errors import SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Vault
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum, hidden_sum, in_lockstep
from hedgerow.models.design import Floats
from hedgerow.models.glm.cox import FollowUp
from hedgerow.models.target import Target
from hedgerow.protocols.horizontal.blanks import Standing, complete_cases
from hedgerow.protocols.horizontal.event_times import follow_up
from hedgerow.protocols.horizontal.kaplan_meier import (
    Curve,
    Curves,
    KaplanMeierJob,
    find_curves,
    interpolate,
)
from hedgerow.protocols.horizontal.weighting import WeightedJob, Weighting

_SLACK = 2e-7  # of a time, which may have been stored in 32 bits
_DECAYS = np.linspace(0.01, 3, 100)
_PEOPLE = (
    "Some people have several rows. The intervals take them as independent, and so are narrow."
)


class WeightedCurvesJob(WeightedJob, KaplanMeierJob, kw_only=True):
    weighting: Weighting
    standing: Standing = "near"  # each site sets it, as it admits the job

    def __post_init__(self) -> None:
        self.weighting.require_apart_from([self.time, self.event])
        if self.by is not None:
            raise SettingError("Weighted curves are by treatment, and take no other groups.")
        super().__post_init__()


def serve(job: WeightedCurvesJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    """The coordinator's side is that of unweighted curves."""
    weighting, by, n_own_notes = job.weighting, job.weighting.treatment.name, len(coordinator.notes)
    complete = job.complete_columns(table.names)
    table, cases = complete_cases(table, complete, weighting.blanks, job.standing, coordinator)
    weighted = weighting.weigh(table, coordinator)
    fields = {name: getattr(job, name) for name in KaplanMeierJob.__struct_fields__}
    arms = table.with_column(by, table[by].as_text())
    plain = find_curves(replace(KaplanMeierJob(**fields), by=by), arms, coordinator)
    labels = Target(job.time, "survival", event=job.event).labels(table)
    rows, is_at_risk = follow_up(labels, table, job.entry)
    codes = look_up(table[by], list(plain), -1)
    members = [is_at_risk & (codes == code) for code in range(len(plain))]
    has_repeats = AnySite([len(np.unique(table.units)) < table.n_rows])
    is_clustered, *curves = in_lockstep(
        coordinator,
        lambda channel: HiddenAggregator(channel).ask(has_repeats).any(),
        *(
            partial(_weighted, curve, rows.take(arm), weighted.weights[arm])
            for curve, arm in zip(plain.values(), members, strict=True)
        ),
    )
    coordinator.notes += [_PEOPLE] * bool(is_clustered)
    notes = [
        *replace(cases, weights=weighted.description).remarks,
        "The numbers at risk and of events count rows, and not their weights.",
        *dict.fromkeys(coordinator.notes[n_own_notes:]),
    ]
    by_arm = {name: replace(curve, notes=notes) for name, curve in zip(plain, curves, strict=True)}
    coordinator.conclude(Curves(by_arm))


def _weighted(plain: Curve, rows: FollowUp, weights: Floats, coordinator: SiteChannel) -> Curve:
    size, floor = len(plain.time), coordinator.floor
    falls = 1 - np.divide(plain.survival, np.maximum([1, *plain.survival[:-1]], 1e-300))
    limited = np.append(falls, 0).clip(1e-9, 0.99)

    def position(times: Floats) -> tuple[np.ndarray, Floats]:
        """The whole steps that are past, and the share of the next one's hazard."""
        levels = list(map(float, range(size + 1)))
        places = interpolate(times * (1 + _SLACK), plain.start, plain.time, plain.mean_time, levels)
        fall = limited[steps := places.astype(np.intp)]
        return steps, np.log1p(-fall * (places % 1)) / np.log1p(-fall)

    def by_step(steps: np.ndarray, values: Floats) -> Floats:
        return np.bincount(steps, values, size + 1)[:size].astype(float)

    def past(steps: np.ndarray, values: Floats) -> Floats:
        """For each step, the total of the values that come after it."""
        return np.asarray(values.sum() - by_step(steps, values).cumsum())

    exits = position(rows.exits)
    entries = position(
        np.full(len(weights), -1.0) if rows.entries is None else rows.entries.clip(-1)
    )
    last = np.searchsorted(plain.time, rows.exits * (1 - _SLACK))  # the step in which a row leaves

    def sums(w: Floats) -> list[Floats]:
        out, late = (past(steps, w) + by_step(steps, w * part) for steps, part in (exits, entries))
        return [by_step(last, w * rows.failed), out - late]

    ones = np.ones_like(weights)
    out, late = (past(steps + (part > 0), ones) for steps, part in (exits, entries))
    powers = by_step(last, weights**2 * rows.failed)
    own = np.array([*sums(ones), *sums(weights), powers, out - late])
    totals, judged = HiddenAggregator(coordinator).ask_all(Sum(own), RowCounts(own[[2, 4]]))
    fewest = floor.rows if floor.binds else 0
    what = "Each arm's events, counted in effective rows under its weights,"
    require_rows(floor, effective_rows(*judged.sum(axis=1)), what, "Use overlap weights")
    counts, spans, events, exposures, event_squares, at_start = np.maximum(totals, 1e-12)

    ratios, is_tie = events / exposures * spans / counts, np.less_equal(plain.time, plain.mean_time)
    kept = np.where(is_tie & (falls < 1), 1 - ratios * falls, (1 - falls) ** ratios).clip(1e-12, 1)
    # A risk set that shrinks within its step, here exponentially, makes the last events count more.
    decays = np.interp(-spans / at_start, np.expm1(-_DECAYS) / _DECAYS, _DECAYS) / 2
    hazards = -np.log(kept) * np.sinh(decays) / decays
    slopes = np.where(is_tie, 1 / kept - 1, hazards) / events  # of -log survival, in events
    expected = np.append(0, np.cumsum(slopes * events / exposures))  # for a row followed so far
    until, since = (np.interp(s + part, range(size + 1), expected) for s, part in (exits, entries))
    influences = weights * (rows.failed * np.append(slopes, 0)[last] - until + since)
    followed = [past(last, x) - past(entries[0], x) for x in weights**2 * since ** np.c_[:3]]
    squares = by_step(last, influences**2).cumsum()
    squares += expected[1:] ** 2 * followed[0] - 2 * expected[1:] * followed[1] + followed[2]
    ends = _ends(judged.cumsum(axis=1), fewest)
    variances = hidden_sum(coordinator, squares[ends]).clip(0)
    # The very last events, among few at risk, count for more still. The plain interval has that.
    excess = _last_variance(plain) - (hazards[-1] / ratios[-1]) ** 2 / counts[-1]
    design_effect = counts[-1] * event_squares[-1] / events[-1] ** 2
    variances[-1] += max(excess, 0) * design_effect * ratios[-1] ** 2 * (not is_tie[-1])
    return _curve(plain, np.cumprod(kept), np.sqrt(variances), ends)


def _last_variance(curve: Curve) -> float:
    """What the last step adds to the variance of log survival, from the log-log intervals."""
    level, high = np.array([curve.survival[-2:], curve.high[-2:]])
    if not ((level > 0) & (high < 1)).all():
        return 0.0
    errors = np.log(np.log(high) / np.log(level)) * np.log(level) / NormalDist().inv_cdf(0.975)
    return float(np.diff(errors**2, prepend=0)[-1])


def _ends(running: Floats, fewest: int) -> list[int]:
    """The steps that end runs with so many effective events, from running sums of w and w**2."""
    ends, before = list[int](), np.zeros(2)
    for step, until in enumerate(running.T[:-1]):
        if min(effective_rows(*until - before), effective_rows(*running[:, -1] - until)) >= fewest:
            ends, before = [*ends, step], until
    return [*ends, running.shape[1] - 1]


def _curve(plain: Curve, survival: Floats, errors: Floats, ends: list[int]) -> Curve:
    """With merged steps, and intervals on the log-log scale."""
    firsts = [0, *(end + 1 for end in ends[:-1])]
    events, falls = np.add.reduceat(plain.events, firsts), -np.diff(survival, prepend=1) + 1e-300
    means = np.add.reduceat(falls * plain.mean_time, firsts) / np.add.reduceat(falls, firsts)
    times, level = np.take(plain.time, ends), survival[ends]
    starts = np.append(plain.start, times[:-1])
    means = np.where(  # coarsely, since they follow the weights of the steps that were merged
        np.equal(firsts, ends),
        np.take(plain.mean_time, ends),
        starts + (times - starts) * np.rint(8 * (means - starts) / (times - starts + 1e-300)) / 8,
    )
    spread = (NormalDist().inv_cdf(0.975) * errors / np.maximum(-np.log(level), 1e-12)).clip(max=50)
    level, low, high = (
        (four_digits(level ** np.exp(sign * spread)) * (level > 1e-11)).tolist()
        for sign in (0, 1, -1)
    )
    at_risk = np.take(plain.at_risk, ends) + events - np.take(plain.events, ends)
    columns = times.tolist(), at_risk.tolist(), events.tolist(), level, low, high
    curve = Curve(*columns, None, plain.start, means.tolist())
    if level[-1] <= 0.5:
        step = int(np.argmax(np.less_equal(level, 0.5)))
        tried = np.linspace(starts[step], times[step], 65)
        curve.median = float(f"{tried[np.argmax(curve.at(tried) <= 0.5)]:.6g}")
    return curve
