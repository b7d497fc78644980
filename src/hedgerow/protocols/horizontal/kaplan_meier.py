"""Kaplan-Meier curves (1958) of all the sites' rows, in steps that each hold a minimum of events.

The sites work a curve out from a hidden life table, whose cells they subdivide until the order of
the rows within a cell no longer matters. The coordinator gets only the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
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
from hedgerow.disclosure.groups import gaps_to_unions
from hedgerow.disclosure.tables import round_unit
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum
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

    @classmethod
    def find(
        cls, job: KaplanMeierJob, table: Table, labels: Floats, coordinator: SiteChannel
    ) -> "Cohorts":
        rows, is_at_risk = follow_up(labels, table, job.entry)
        note_never_at_risk(coordinator, job.entry, is_at_risk)
        floor = coordinator.floor.rows if coordinator.floor.binds else job.min_events
        fewest = -(-job.min_events // floor) * floor  # or jobs could probe for the exact counts
        members, left_out = _groups(job, table, rows, is_at_risk, fewest, coordinator)
        at_risk = {name: mask & is_at_risk for name, mask in members.items()}
        groups = list(map(rows.take, at_risk.values()))
        scale = TimeScale.agree(coordinator, rows)
        placed = list(map(scale.place, groups))
        needs_refining = partial(_needs_refining, floor=floor)
        tables = find_life_tables(coordinator, scale, placed, floor, _MOST_STEPS, needs_refining)
        if coordinator.floor.binds and (job.entry or job.by):
            _require_apart(job, table, [*members.values()], is_at_risk, placed, tables, coordinator)
        return cls(at_risk, left_out, groups, placed, tables, scale, floor, fewest)


def serve(job: KaplanMeierJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    coordinator.conclude(Curves(find_curves(job, table, coordinator)))


def find_curves(job: KaplanMeierJob, table: Table, coordinator: SiteChannel) -> dict[str, Curve]:
    labels = Target(job.time, "survival", event=job.event).labels(table)
    n_own_notes = len(coordinator.notes)
    found = Cohorts.find(job, table, labels, coordinator)
    members, floor, left_out = found.members, found.floor, found.left_out
    steps = [Steps(life, found.scale, floor, found.fewest) for life in found.tables]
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
        curves[name] = group.curve(at_risk, events, residual[:-1], is_rough)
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
) -> tuple[dict[str, Mask], int]:
    """A mask for each group that has enough events, and the number of rows in none of them."""
    names, codes = ["all"], np.zeros(table.n_rows)
    if job.by is not None:
        column = table[job.by].take(counted_values(coordinator, np.arange(table.n_rows)))
        names = [category.name for category in common_categories(coordinator, [column])[0][0]]
        codes = look_up(table[job.by], names, -1)
    groups, failed = [codes == code for code in range(len(names))], rows.failed & is_at_risk
    hidden = HiddenAggregator(coordinator)
    events = hidden.ask(RowCounts([*(failed[mask].sum() for mask in groups), 0]))
    n_events = dict(zip(names, events, strict=False))
    if not (shown := [name for name in names if n_events[name] >= fewest]):
        refusal = PolicyError if coordinator.floor.binds else DataError
        raise refusal(f"No curve would have {fewest} events, the fewest for one step.")
    members = dict(zip(names, groups, strict=True))
    if job.by is None:
        return members, 0
    # Who is in a curve must not depend on `fewest`, or two jobs would differ by those rows.
    floor = coordinator.floor.rows if coordinator.floor.binds else fewest
    large = [name for name in names if n_events[name] >= floor]
    others = ~np.any([members[name] for name in large], axis=0)
    own = [is_at_risk[mask].sum() for mask in (others, *(members[name] for name in large))]
    (left_out, *sizes), is_any = hidden.ask_all(RowCounts(own), AnySite(own[:1]))
    titles = {name: name for name in shown}
    if is_merged := coordinator.floor.binds and 0 < left_out < floor:
        # The whole's curve less the groups' would be these few rows'.
        largest = large[int(np.argmax(sizes))]
        members[largest] |= others
        if largest in shown:
            titles[largest] += " or (other)" * int(left_out > _NEGLIGIBLE * max(sizes))
            coordinator.notes.append(
                f"A few rows have no group of {job.by!r}, or too small a one. They count in the "
                f"curve {titles[largest]!r}, or the whole less the groups would show them."
            )
    dropped = [size for name, size in zip(large, sizes, strict=True) if name not in shown]
    if dropped or (is_any.any() and not is_merged):
        known = ", ".join(repr(name) for name in names if name not in shown)
        coordinator.notes.append(
            f"Rows with no group have no curve, and nor have groups of {job.by!r} with fewer than "
            f"{fewest} events{known and f', such as {known}'}."
        )
    n_without = sum(dropped) + left_out * (not is_merged)
    return {titles[name]: members[name] for name in shown}, int(n_without)


def _require_apart(
    job: KaplanMeierJob,
    table: Table,
    members: Sequence[Mask],
    is_at_risk: Mask,
    placed: Sequence[FollowUp],
    tables: Sequence[LifeTable],
    coordinator: SiteChannel,
) -> None:
    """Against differencing: each curve must differ by no rows, or by the floor, from the one with
    no entry column and from the nearest union of each other declared column's groups."""
    unions = gaps_to_unions(table, job.by, job.declared_groups, members)
    gaps = np.column_stack([np.zeros(len(members), np.int64), unions])
    for own, rows, late, times in zip(gaps, members, placed, tables, strict=True):
        first = times.high[np.flatnonzero(times.events)[0]]  # an earlier entry changes little
        own[0] = np.count_nonzero(rows & ~is_at_risk) + np.count_nonzero(late.late >= first)
    gaps, floor = HiddenAggregator(coordinator).ask(RowCounts(gaps)), coordinator.floor.rows
    if (is_near := ((gaps > 0) & (gaps < floor)).any(axis=0)).any():
        what = f"the entry column {job.entry!r}" if is_near[0] else f"the groups {job.by!r}"
        other = (
            "a curve without it" if is_near[0] else "those of another declared column or a subset"
        )
        raise PolicyError(
            f"A curve with {what} would differ from {other} by fewer than {floor} rows, which the "
            f"two would reveal. Leave out {what}, or ask the sites for a lower min_leaf."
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

    @cached_property
    def lasts(self) -> Indices:
        """Each step's last cell with events."""
        lasts, counts = self._event_cells, np.cumsum(self.life.counted)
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

    def curve(self, at_risk: Counts, events: Counts, residuals: Floats, is_rough: bool) -> Curve:
        """The product-limit estimate, with Greenwood's (1926) variance on the log-log scale."""
        life, lasts, risk_sets = self.life, self.lasts, self.life.at_risk
        by_cell = np.cumprod(1 - life.events / risk_sets)
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = np.cumsum(life.events / risk_sets / (risk_sets - life.events))
            survival, greenwood = by_cell[lasts], np.sqrt(variances)[lasts]
            spread = NormalDist().inv_cdf(0.975) * greenwood / -np.log(survival)
            errors = np.nan_to_num(survival * greenwood)
        figures = [survival ** np.exp(sign * np.nan_to_num(spread)) for sign in (0, 1, -1)]
        survival, low, high = (coarsened(figure, errors * is_rough) for figure in figures)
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


def coarsened(figures: Floats, errors: Floats) -> Floats:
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
