"""Kaplan-Meier curves (1958) of all the sites' rows, in steps that each hold a minimum of events.

The sites work a curve out from a hidden life table, whose cells they subdivide until the order of
the rows within a cell no longer matters. The coordinator gets only the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from statistics import NormalDist
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from hedgerow.data.encoding import look_up
from hedgerow.data.roles import Named, named_roles
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.categories import common_categories
from hedgerow.disclosure.cells import counted_values
from hedgerow.disclosure.floor import RowCounts, merge_neighbours
from hedgerow.disclosure.groups import require_apart
from hedgerow.disclosure.tables import host_of_few, round_unit
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.design import Floats
from hedgerow.models.glm.cox import FollowUp, Indices
from hedgerow.models.target import Target
from hedgerow.protocols.horizontal.event_times import (
    Counts,
    LifeTable,
    Mask,
    TimeScale,
    find_life_tables,
    follow_up,
    note_never_at_risk,
    roundest,
)
from hedgerow.protocols.horizontal.log_rank import log_rank

_MOST_STEPS = 4096
_NEGLIGIBLE = 0.01  # a share of a group's rows
_HALF = 0.5 + 1e-12  # with room for rounding
# In standard errors, the most that survival may lose to the order within cells, and to rounding.
_ORDER_ERROR, _ROUNDING_ERROR = 0.15, 0.08
_MEDIAN_FALL = 0.2  # likewise, the most that it may fall in the median's cell
# Where curves could be subtracted at tie times: how many times coarser their rounding is, and in
# squared floors, the events from which its unit is then several events.
_COARSER, _BLURRED_EVENTS = 2.5, 1 / 2


class KaplanMeierJob(Job, kw_only=True):
    time: str
    event: str
    by: str | None = None
    entry: str | None = None
    min_events: Annotated[int, Meta(ge=1, le=1 << 30)] = 20
    declared_groups: tuple[str, ...] = ()  # each site fills them in from its study

    def __post_init__(self) -> None:
        if len(set(map(fold, self.columns))) < len(self.columns):
            raise SettingError(
                "The time, the event, the entry and the groups must be different columns."
            )

    @property
    def named(self) -> Named:
        return named_roles(label=self.time, event=self.event, entry=self.entry, groups=self.by)

    @property
    def columns(self) -> list[str]:
        return [name for _, name in self.named]

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands("stats", self.columns, smallest_leaf=self.min_events)

    def text_columns(self) -> Sequence[str]:
        return [] if self.by is None else [self.by]


class Curve(msgspec.Struct, forbid_unknown_fields=True):
    """A Kaplan-Meier curve, in steps that each hold a minimum number of events.

    Attributes
    ----------
    time : list of float
        The end of each step.
    at_risk : list of int
        The rows that fail in each step, or are still followed at its end.
    events : list of int
        The events in each step.
    survival, low, high : list of float
        Survival at each `time`, and Greenwood's 95% interval on the log-log scale.
    median : float or None
        The median survival time. None if more than half survive.
    start : float
        The start of the first step.
    mean_time : list of float
        Roughly, the mean time of each step's fall.
    notes : list of str
        What was left out, or made rough.
    log_rank : ChiSquared or None
        With groups: the log-rank test that all those with a curve have the same survival.
    """

    time: list[float]
    at_risk: list[int]
    events: list[int]
    survival: list[float]
    low: list[float]
    high: list[float]
    median: float | None
    start: float
    mean_time: list[float]
    notes: list[str] = []
    log_rank: ChiSquared | None = None

    def __post_init__(self) -> None:
        columns = self.at_risk, self.events, self.survival, self.low, self.high, self.mean_time
        if not self.time or any(len(column) != len(self.time) for column in columns):
            raise ValueError("The curve's columns do not suit its times")

    def at(self, times: Any) -> Any:
        """The chance of surviving beyond a time, or beyond each of several. Within a step it is
        interpolated, by two lines that keep the mean time of the step's fall."""
        levels = [1.0, *self.survival]
        return interpolate(times, self.start, self.time, self.mean_time, levels)


def interpolate(
    times: Any, start: float, lasts: list[float], means: list[float], values: list[float]
) -> Any:
    """A curve that has `values` at its `start`, and then at the steps' `lasts`."""
    times, ends = np.asarray(times), np.array([start, *lasts, np.inf])
    step = np.searchsorted(lasts, times, "right")
    levels = np.array([*values, values[-1]])
    with np.errstate(divide="ignore", invalid="ignore"):
        span = ends[step + 1] - ends[step]
        way = np.clip((times - ends[step]) / span, 0, 1)
        bend = (np.append(means, np.inf)[step] - ends[step]) / span
        fallen = np.where(way < bend, way * (1 - bend) / bend, 1 - (1 - way) * bend / (1 - bend))
    return levels[step] + np.nan_to_num(fallen) * (levels[step + 1] - levels[step])


class Curves(Message):
    by_group: dict[str, Curve]


def coordinate(job: KaplanMeierJob, sites: CoordinatorChannel, hooks: Hooks) -> dict[str, Curve]:
    """A curve for each group that has enough events. Without groups, the one is named "all"."""
    return sites.conclusion(Curves).by_group


@dataclass(frozen=True)
class Cohorts:
    """The groups that have enough events for a curve, with their life tables."""

    members: dict[str, Mask]  # this site's rows of each that are ever at risk
    left_out: int  # the rows with no curve
    rows: list[FollowUp]
    placed: list[FollowUp]  # the same, with positions for times
    tables: list[LifeTable]
    scale: TimeScale
    floor: int
    fewest: int  # events in a step
    codes: Indices  # the group of each of this site's rows, with or without a curve
    shown: Mask  # which codes have one
    event_times: Floats  # each row's, as a position; NaN if it has none
    tie_times: Floats  # of all groups together, if their curves must be kept apart from the whole's

    @classmethod
    def find(
        cls, job: KaplanMeierJob, table: Table, labels: Floats, coordinator: SiteChannel
    ) -> "Cohorts":
        rows, is_at_risk = follow_up(labels, table, job.entry)
        note_never_at_risk(coordinator, job.entry, is_at_risk)
        floor = coordinator.floor.rows if coordinator.floor.binds else job.min_events
        fewest = -(-job.min_events // floor) * floor  # or jobs could probe for the exact counts
        members, left_out, codes, shown = _groups(job, table, rows, is_at_risk, fewest, coordinator)
        at_risk = {name: mask & is_at_risk for name, mask in members.items()}
        groups = list(map(rows.take, at_risk.values()))
        scale = TimeScale.agree(coordinator, rows)
        placed = list(map(scale.place, groups))
        needs_refining = partial(_needs_refining, floor=floor)
        whole, times, tie_times = [], np.zeros(0), np.zeros(0)
        if coordinator.floor.protects_rows and (len(members) > 1 or left_out):
            times = np.where(rows.failed & is_at_risk, scale.positions(rows.exits), np.nan)
            failed = times[~np.isnan(times)]
            whole = [FollowUp(failed, np.ones(len(failed), bool))]
        tables = find_life_tables(
            coordinator, scale, placed + whole, floor, _MOST_STEPS, needs_refining
        )
        if whole:
            life = tables.pop()
            tie_times = life.high[life.is_point & (life.counted >= floor)]
        if coordinator.floor.binds and job.entry:
            _require_entry_apart(job, [*members.values()], is_at_risk, placed, tables, coordinator)
        if job.by:
            require_apart(coordinator, table, job.by, job.declared_groups, [*members.values()])
        found = at_risk, left_out, groups, placed, tables, scale, floor, fewest
        return cls(*found, codes, shown, times, tie_times)

    def barred(self, coordinator: SiteChannel, causes: Any = 0, n_causes: int = 1) -> list[Floats]:
        """For each curve, the tie times at which no step may end, given each row's cause."""
        if not len(self.tie_times):
            return [self.tie_times] * len(self.tables)
        shape = len(self.tie_times) + 1, len(self.shown), n_causes
        places = np.searchsorted(self.tie_times, self.event_times)
        cells = (places * shape[1] + self.codes) * n_causes + causes
        own = np.bincount(cells[~np.isnan(self.event_times)], minlength=prod(shape)).reshape(shape)
        waiting = _waiting(HiddenAggregator(coordinator).ask(RowCounts(own)).cumsum(0), self.floor)
        if waiting[self.shown].any():
            coordinator.notes.append(
                f"At times that many events share, some groups have under {self.floor}. So that "
                "those do not follow from the whole's curve, some steps are longer, and the curves "
                "are rounded more."
            )
        return [self.tie_times[waits] for waits in waiting[self.shown]]


def serve(job: KaplanMeierJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    coordinator.conclude(Curves(find_curves(job, table, coordinator)))


def find_curves(job: KaplanMeierJob, table: Table, coordinator: SiteChannel) -> dict[str, Curve]:
    labels = Target(job.time, "survival", event=job.event).labels(table)
    n_own_notes = len(coordinator.notes)
    found = Cohorts.find(job, table, labels, coordinator)
    members, floor, left_out = found.members, found.floor, found.left_out
    barred = found.barred(coordinator)
    steps = [
        Steps(life, found.scale, floor, found.fewest, times)
        for life, times in zip(found.tables, barred, strict=True)
    ]
    own = map(Steps.own_sums, steps, found.rows, found.placed)
    counts, residuals = (np.hstack(parts) for parts in zip(*own, strict=True))
    hidden = HiddenAggregator(coordinator)
    totals = hidden.ask_all(Sum(counts, 32), RowCounts(counts), Sum(residuals))
    ends = np.cumsum([len(group.lasts) + 1 for group in steps])[:-1]
    by_group = (np.split(total, ends, axis=-1) for total in totals)
    # The whole's curve, less the groups', would show their steps' differences and whoever is left.
    differ = any(not np.array_equal(group.ends, steps[0].ends) for group in steps)
    curves = {}
    for name, group, total, counted, residual in zip(members, steps, *by_group, strict=True):
        at_risk, events, is_rough = _released_counts(
            group.events, total, counted, floor, differ, left_out
        )
        curves[name] = group.curve(at_risk, events, residual[:-1], is_rough * roughness(barred))
        if is_rough:
            coordinator.notes.append(
                f"So that no count under {floor} follows from the others, the numbers at risk and "
                f"of events are rough, by about {floor}. Survival comes from the exact numbers, "
                "and is rounded."
            )
    test = log_rank(coordinator, found.scale, found.placed, floor) if len(curves) > 1 else None
    for curve in curves.values():
        curve.notes, curve.log_rank = list(dict.fromkeys(coordinator.notes[n_own_notes:])), test
    return curves


def _groups(
    job: KaplanMeierJob,
    table: Table,
    rows: FollowUp,
    is_at_risk: Mask,
    fewest: int,
    coordinator: SiteChannel,
) -> tuple[dict[str, Mask], int, Indices, Mask]:
    """A mask for each group that has enough events, the number of rows in none of them, a code for
    each row's group, and which codes have a mask."""
    names, codes = ["all"], np.zeros(table.n_rows, np.intp)
    if job.by is not None:
        column = table[job.by].take(counted_values(coordinator, np.arange(table.n_rows)))
        names = [category.name for category in common_categories(coordinator, [column])[0][0]]
        places = look_up(table[job.by], names, len(names))
        codes = np.nan_to_num(places, nan=len(names) + 1).astype(np.intp)
    own = np.array(
        [
            np.bincount(codes[chosen], minlength=len(names) + 2)
            for chosen in (slice(None), is_at_risk, rows.failed & is_at_risk)
        ]
    )
    sizes, judged = HiddenAggregator(coordinator).ask_all(Sum(own[0]), RowCounts(own))
    titles, floor = list(names), coordinator.floor
    if floor.binds and job.by and names:
        # Left out, a few rows would be the whole less the groups. They go where Table 1 has them,
        # or the two would differ by those rows.
        host, is_few = host_of_few(names, sizes, judged[0], floor), judged[0] < floor.rows
        codes, n_merged = np.where(is_few[codes], host, codes), sizes[is_few].sum()
        judged[:, host] += judged[:, is_few].sum(axis=1)
        judged[:, is_few] = 0
        if n_merged and host < len(names):
            titles[host] += " or (other)" * int(n_merged > _NEGLIGIBLE * sizes[host])
            coordinator.notes.append(
                f"A few rows have no group of {job.by!r}, or too small a one. They count in "
                f"{titles[host]!r}, or the whole less the groups would show them."
            )
    if not (shown := np.flatnonzero(judged[2, : len(names)] >= fewest).tolist()):
        refusal = PolicyError if floor.binds else DataError
        raise refusal(f"No curve would have {fewest} events, the fewest for one step.")
    if left_out := int(judged[1].sum() - judged[1, shown].sum()):
        known = ", ".join(repr(name) for at, name in enumerate(names) if at not in shown)
        coordinator.notes.append(
            f"Rows with no group have no curve and are in no test, and nor are groups of "
            f"{job.by!r} with fewer than {fewest} events{known and f', such as {known}'}."
        )
    return (
        {titles[at]: codes == at for at in shown},
        left_out,
        codes,
        np.isin(range(len(sizes)), shown),
    )


def _waiting(counts: Counts, floor: int) -> Mask:
    """(groups, tie times): where a group's step may not end, given its events of each cause up to
    each time and then in all, as (times, groups, causes).

    The whole's curve has a step at every tie time. Less the groups that have one too, it gives the
    others' events. So if those are few, the smallest group that could end its step waits as well,
    unless its curve's rounding hides them.
    """

    def are_few(events: Counts) -> Any:
        return ((events > 0) & (events < floor)).any(axis=-1)

    totals, done = counts[-1], np.zeros_like(counts[-1])
    order = np.argsort(totals.sum(axis=1), kind="stable")
    found = np.zeros((len(counts) - 1, len(totals)), bool)
    for waits, until, own in zip(found, counts, np.diff(counts, axis=0, prepend=0), strict=False):
        spans = np.array([until - done, totals - until, own])
        waits[:] = are_few(spans[:2]).any(axis=0)
        if not (until[~waits] >= _BLURRED_EVENTS * floor**2).any(axis=0).all():
            for group in order:
                if not are_few(spans[:, waits].sum(axis=1)).any():
                    break
                waits[group] = True
        done[~waits] = until[~waits]
    return found.T


def _require_entry_apart(
    job: KaplanMeierJob,
    members: Sequence[Mask],
    is_at_risk: Mask,
    placed: Sequence[FollowUp],
    tables: Sequence[LifeTable],
    coordinator: SiteChannel,
) -> None:
    """Each curve must differ by no rows, or by the floor, from the one with no entry column."""
    own = []
    for rows, late, times in zip(members, placed, tables, strict=True):
        first = times.high[np.flatnonzero(times.events)[0]]  # an earlier entry changes little
        own.append(np.count_nonzero(rows & ~is_at_risk) + np.count_nonzero(late.late >= first))
    gaps, floor = HiddenAggregator(coordinator).ask(RowCounts(own)), coordinator.floor.rows
    if ((gaps > 0) & (gaps < floor)).any():
        raise PolicyError(
            f"A curve with the entry column {job.entry!r} would differ from one without it by "
            f"fewer than {floor} rows, which the two would reveal. Leave out the entry column, or "
            "ask the sites for a lower min_leaf."
        )


def _needs_refining(life: LifeTable, floor: int) -> Mask:
    """Cells in which the unknown order of events and censoring could move the curve too far.

    A cell's share of the error is v / (2 sqrt V) for its own variance v and the running total V.
    Those shares add up to less than the standard error sqrt V.
    """
    events, risk_sets = life.events, life.at_start
    most = np.maximum(risk_sets + life.entering, 1)
    least = np.maximum(risk_sets - life.censored, np.maximum(events, 1))
    variances = events / most**2
    first_step = min(int(np.searchsorted(np.cumsum(events), floor)), len(events) - 1)
    errors = np.sqrt(np.maximum(np.cumsum(variances), variances[: first_step + 1].sum()))
    kept = 1 - events / life.at_risk
    chosen = (events / least - events / most) * errors > _ORDER_ERROR * kept * variances
    if len(past := np.flatnonzero(np.cumprod(kept) <= _HALF + _ORDER_ERROR * errors / 2)):
        near = past[np.append(1, np.cumprod(kept))[past] > 0.5 - _ORDER_ERROR * errors[past] / 2]
        chosen[near] |= (events[near] > 1) & (1 - kept[near] > _MEDIAN_FALL * errors[near])
    return np.asarray(chosen)


@dataclass(frozen=True)
class Steps:
    """One group's steps. Longer ones are unions of the floor's, or jobs could be differenced."""

    life: LifeTable
    scale: TimeScale
    floor: int
    fewest: int
    barred: Floats  # positions at which no step may end

    @cached_property
    def lasts(self) -> Indices:
        """Each step's last cell with events."""
        lasts, counts = self._possible_lasts, np.cumsum(self.life.counted)
        for fewest in (max(self.floor, counts[-1] / _MOST_STEPS), self.fewest):
            bands = merge_neighbours(np.diff(counts[lasts], prepend=0), fewest)
            lasts = lasts[np.diff(bands, append=-1) != 0]
        censored = self.life.censored.sum()
        if len(lasts) > 2 and 0 < censored < 2 * self.floor - np.diff(counts[lasts[-2:]])[0]:
            return np.delete(lasts, -2)  # so that it has events to spare, to hide those few among
        return lasts

    @cached_property
    def events(self) -> Counts:
        return np.diff(np.cumsum(self.life.events)[self.lasts], prepend=0)

    @cached_property
    def ends(self) -> Floats:
        """In positions."""
        return np.array([self._after(cell) for cell in self.lasts.tolist()])

    def own_sums(self, rows: FollowUp, placed: FollowUp) -> tuple[Counts, Floats]:
        """This site's rows that are censored, and that enter, before each step's end and after the
        last. And how far the true times of tied rows lie from their position's."""
        size = len(self.ends) + 1
        counts = [
            np.bincount(np.searchsorted(self.ends, times, "right"), minlength=size)
            for times in (placed.exits[~placed.failed], placed.late)
        ]
        steps = np.searchsorted(self.ends, placed.exits).clip(max=size - 2)
        is_tied = self._is_tie_time[self.lasts][steps] & (placed.exits == self.ends[steps])
        residuals = (rows.exits - self.scale.times(placed.exits))[is_tied]
        return np.array(counts), np.bincount(steps[is_tied], residuals, size).astype(float)

    def curve(self, at_risk: Counts, events: Counts, residuals: Floats, rough: float) -> Curve:
        """The product-limit estimate, with Greenwood's (1926) variance on the log-log scale."""
        life, lasts, risk_sets = self.life, self.lasts, self.life.at_risk
        by_cell = np.cumprod(1 - life.events / risk_sets)
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = np.cumsum(life.events / risk_sets / (risk_sets - life.events))
            survival, greenwood = by_cell[lasts], np.sqrt(variances)[lasts]
            spread = NormalDist().inv_cdf(0.975) * greenwood / -np.log(survival)
            errors = np.nan_to_num(survival * greenwood)
        survival, low, high = with_interval(survival, np.nan_to_num(spread), errors, rough)
        times = self.times(residuals)
        crossing, median = int(np.argmax(by_cell <= _HALF)), None
        if crossing in lasts and self._is_tie_time[crossing]:
            median = float(times[lasts == crossing][0]) if by_cell[crossing] <= _HALF else None
        elif by_cell[crossing] <= _HALF:
            before = by_cell[crossing - 1] if crossing else 1.0
            median = self._median(crossing, (before - 0.5) / (before - by_cell[crossing]))
        return Curve(
            times.tolist(),
            at_risk.tolist(),
            events.tolist(),
            np.minimum.accumulate(survival).tolist(),
            low.tolist(),
            high.tolist(),
            median,
            self.start,
            self.mean_times(-np.diff(by_cell, prepend=1), life.counted, times),
        )

    def times(self, residuals: Floats) -> Floats:
        """The steps' ends, given the total of `own_sums`' residuals."""
        sizes = (self.life.events + self.life.censored)[self.lasts]
        return self.scale.times(self.ends) + residuals / sizes

    @property
    def start(self) -> float:
        first = self.life.low[self._event_cells[0]]
        position = roundest(first - (self.ends[0] - first) / 2, first)
        return max(float(self.scale.times(position)), 0.0)

    def mean_times(self, falls: Floats, counted: Counts, times: Floats) -> list[float]:
        """From counts alone, and rounded. A few events beside a tie time are ignored, or the mean
        would show their time."""
        life, firsts = self.life, np.append(0, self.lasts[:-1] + 1)
        middles = np.where(life.is_point, life.high, (life.low + life.high) / 2)
        steps = np.searchsorted(self.lasts[:-1], np.arange(len(falls)))
        is_untied = ~life.is_point | (counted < self.floor)
        are_few = np.add.reduceat(counted * is_untied, firsts) < self.floor
        ends, falls = self.ends[steps], falls * ~(is_untied & are_few[steps])
        totals, early = (np.add.reduceat(x, firsts) for x in (falls, falls * (ends - middles)))
        early = early / np.maximum(totals, 1e-300) * float(self.scale.step or 1)
        reaches = np.minimum(early, np.diff(times, prepend=-np.inf) - early).clip(0) / 16
        return list(map(roundest, times - early - reaches, times - early + reaches))

    @cached_property
    def _event_cells(self) -> Indices:
        return np.flatnonzero(self.life.events)

    @cached_property
    def _possible_lasts(self) -> Indices:
        """Not the last cell with events up to a barred time, unless no more follow."""
        cells = self._event_cells
        lows = np.where(self.life.is_point, self.life.high, np.nextafter(self.life.low, np.inf))
        before = np.searchsorted(lows[cells], self.barred, "right") - 1
        return np.delete(cells, before[(before >= 0) & (before < len(cells) - 1)])

    @cached_property
    def _is_tie_time(self) -> Mask:
        """Whether a cell is one time, which the floor's rows share."""
        life = self.life
        censored = life.censored * (life.counted == life.events).all()  # 0 if a site coordinates
        return life.is_point & (life.counted + censored >= self.floor)

    def _after(self, cell: int) -> float:
        """A position at which the curve has fallen by this cell's events, and by no later ones."""
        life, later = self.life, int(np.searchsorted(self._event_cells, cell, "right"))
        high = float(life.high[cell])
        if self._is_tie_time[cell]:
            return high
        if later < len(self._event_cells):
            return self.scale.between(high, float(life.low[self._event_cells[later]]))
        earlier = float(life.low[self._event_cells[max(0, later - self.floor)]])
        furthest = high + (high - earlier) / 4
        if life.censored[cell:].any():  # not past the end of follow-up
            furthest = min(furthest, max(high, float(life.low[-1])))
        return self.scale.between(high, furthest)

    def _median(self, cell: int, share: float) -> float:
        """From counts alone, as if the events were spread evenly over their cell."""
        life = self.life
        low, high = float(life.low[cell]), float(life.high[cell])
        middle, reach = low + share * (high - low), (high - low) / 8
        if life.is_point[cell]:
            position = high if life.events[cell] > 1 else self.scale.between(high, high)
        elif life.events[cell] > 1:
            position = self.scale.between(middle - reach, middle + reach)
        else:
            position = self.scale.between(low + 2 * reach, high - 2 * reach)
        return float(f"{self.scale.times(position):.15g}")


def roughness(barred: Sequence[Floats]) -> float:
    return _COARSER if any(map(len, barred)) else 1.0


def with_interval(level: Any, spread: Floats, errors: Floats, rough: float) -> list[Floats]:
    """A rounded curve, and its bounds on the log-log scale. Those of the exact curve would undo
    the rounding."""
    level = _coarsened(level, errors * rough).clip(0, 1)
    bounds = (level ** np.exp(sign * spread) for sign in (1, -1))
    return [level, *(_coarsened(bound, errors * bool(rough)) for bound in bounds)]


def _coarsened(figures: Floats, errors: Floats) -> Floats:
    """Rounded to at most a sixth of their standard errors."""
    units = np.array([round_unit(2 * _ROUNDING_ERROR * error) for error in errors.tolist()])
    return np.asarray((np.rint(figures / units) * units).round(12))


def _released_counts(
    events: Counts, totals: Counts, counted: Counts, floor: int, differ: bool, left_out: int
) -> tuple[Counts, Counts, bool]:
    """The rows at risk and the events in each step, and whether they had to be made rough.

    `totals` has the rows censored and entering between the steps' ends, and `counted` those of them
    that count towards the floor.
    """
    censored, waiting = np.cumsum(totals[0]), totals[1, :0:-1].cumsum()[::-1]
    failed = np.cumsum(events)
    n_rows = int(failed[-1] + censored[-1])
    if floor == 1 or not (differ or left_out or ((counted > 0) & (counted < floor)).any()):
        return n_rows - (failed - events) - censored[:-1] - waiting, events, False
    rough = failed - failed % floor * bool(differ or left_out)
    if not left_out:
        rough[-1] = failed[-1]
        if 0 < counted[0].sum() < floor:  # some of the last step's events count as censored
            rough[-1] = max(rough[-1] + counted[0].sum() - floor, np.append(0, rough)[-2] + floor)
    n_rows -= n_rows % floor * (0 < left_out < floor)
    released, spare = np.diff(rough, prepend=0), n_rows - rough[-1]
    # Rows are censored in multiples of the floor, and the last batch takes what is left over.
    due = censored[:-1] + (failed - events) - (rough - released)
    most = max(spare // floor - 1, 0) * floor
    gone = np.minimum((due + floor // 2) // floor * floor, most)
    gone[(2 * due > most + spare) & (spare >= floor)] = spare
    at_risk = n_rows - (rough - released) - np.maximum.accumulate(gone)
    return np.maximum(at_risk - (waiting + floor // 2) // floor * floor, released), released, True
