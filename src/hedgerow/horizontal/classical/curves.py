"""Kaplan-Meier curves over all the sites' rows, in steps that each hold a minimum of events."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.data.encoding import look_up
from hedgerow.data.roles import Named, named_roles
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.secure_sum import Integers, Reals, exact_sum
from hedgerow.horizontal.agreeing.categories import common_categories, share_categories
from hedgerow.horizontal.classical.sums import as_floats, float_form, float_part
from hedgerow.horizontal.classical.times import events_per_cell, find_events, share_events
from hedgerow.models.binning import MAX_CODES
from hedgerow.models.classical.cox import at_risk
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.time_grid import Clock, TimeGrid, mean_times, staircase
from hedgerow.models.target import Target

_MOST_STEPS = 4096
_HALF = 0.5 + 1e-12  # with room for rounding


class KaplanMeierJob(Job, kw_only=True):
    time: str
    event: str
    by: str | None = None
    min_events: Annotated[int, Meta(ge=1, le=1 << 30)] = 20

    def __post_init__(self) -> None:
        if len(set(map(fold, self.columns))) < len(self.columns):
            raise SettingError("The time, the event and the groups must be different columns.")

    @property
    def named(self) -> Named:
        return named_roles(label=self.time, event=self.event, groups=self.by)

    @property
    def columns(self) -> list[str]:
        return [self.time, self.event, *self.text_columns()]

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands("stats", self.columns, smallest_leaf=self.min_events)

    def text_columns(self) -> Sequence[str]:
        return [] if self.by is None else [self.by]


class AskTime(Message):
    """There are enough rows for their total time to hide each."""


class Groups(Message):
    names: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_CODES)]
    clock: Clock


class Grids(Message):
    grids: tuple[TimeGrid, ...]


class Steps(Message):
    times: Array  # of all the groups, one after another


class Curve(msgspec.Struct):
    """Each step stands at the mean time of its events, which lie about `reach` to either side.
    The bounds are a 95% interval."""

    time: list[float]
    reach: list[float]
    at_risk: list[int]
    events: list[int]
    survival: list[float]
    low: list[float]
    high: list[float]
    median: float | None  # None if more than half survive

    @classmethod
    def of(
        cls, times: Floats, reaches: Floats, risking: NDArray[Any], events: NDArray[Any]
    ) -> "Curve":
        survival = np.cumprod(1 - events / risking)
        with np.errstate(divide="ignore", invalid="ignore"):
            greenwood = np.cumsum(events / risking / (risking - events))
            spread = NormalDist().inv_cdf(0.975) * np.sqrt(greenwood) / -np.log(survival)
        low, high = (survival ** np.exp(sign * np.nan_to_num(spread)) for sign in (1, -1))
        median = None
        if survival[at := np.argmax(survival <= _HALF)] <= _HALF:
            before = survival[at - 1] if at else 1.0
            share = (before - 0.5) / (before - survival[at])
            median = float(times[at] + reaches[at] * (2 * share - 1))
        columns = (its.tolist() for its in (times, reaches, risking, events, survival, low, high))
        return cls(*columns, median)  # type: ignore[call-arg]

    def at(self, times: Any) -> Any:
        """The chance of surviving beyond a time, or beyond each of several."""
        return staircase(self.time, self.reach, [1.0, *self.survival], np.asarray(times))


def coordinate(job: KaplanMeierJob, sites: CoordinatorChannel, hooks: Hooks) -> dict[str, Curve]:
    """A curve for each group that has enough events. Without groups, the one is named "all"."""
    n_rows, n_events = sites.total(Integers((2,)))[0].tolist()
    too_few = DataError(f"No curve would have {job.min_events} events, the fewest for one step.")
    if min(n_rows, n_events) < job.min_events:
        raise too_few
    names = ["all"]
    if job.by is not None:
        names = [category.name for category in common_categories(sites, 1)[0][0]]
        if not names:
            raise too_few
    sites.broadcast(AskTime())
    clock = Clock.around(float(sites.total(Reals(1))[0][0]) / n_rows, 32)
    sites.broadcast(Groups(tuple(names), clock))
    found = find_events(sites, clock, len(names), job.min_events, _MOST_STEPS)
    grids = [TimeGrid.of(clock, f, events_per_cell(f, job.min_events, _MOST_STEPS)) for f in found]
    events = [grid.counts(its)[:, 0] for grid, its in zip(grids, found, strict=True)]
    if not (size := sum(map(len, events))):
        raise too_few
    sites.broadcast(Grids(tuple(grids)))
    totals = as_floats(sites.total(float_form(size))[0]) * clock.middle
    times = np.array(mean_times(totals, np.concatenate(events)))
    sites.broadcast(Steps(times))
    (risking,) = sites.total(Integers((size,)))
    require((risking >= np.concatenate(events)).all(), "the sites' sums do not add up")
    steps = _by_group(times, grids)
    reaches = map(TimeGrid.reaches, grids, found, [job.min_events] * len(grids), steps)
    pieces = zip(names, steps, reaches, _by_group(risking, grids), events, strict=True)
    return {name: Curve.of(t, reach, n, d) for name, t, reach, n, d in pieces if len(d)}


def serve(job: KaplanMeierJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    labels = Target(job.time, "survival", event=job.event).labels(table)
    coordinator.contribute((Integers((2,)), [len(labels), labels[:, 1].sum()]))
    if job.by is not None:
        share_categories(coordinator, [table[job.by]])
    coordinator.receive(AskTime)
    coordinator.contribute((Reals(1), [exact_sum(labels[:, 0], "times")]))
    asked = coordinator.receive(Groups)
    codes = np.zeros(len(labels)) if job.by is None else look_up(table[job.by], asked.names, -1)
    groups = [labels[codes == code] for code in range(len(asked.names))]
    share_events(coordinator, asked.clock, groups)

    grids = coordinator.receive(Grids).grids
    is_sound = len(grids) == len(groups) and all(len(g.starts) <= _MOST_STEPS for g in grids)
    require(is_sound, "the grids do not suit the groups")
    failing = [its[its[:, 1] > 0] for its in groups]
    totals = [_by_cell(g, its, its[:, 0]) for g, its in zip(grids, failing, strict=True)]
    coordinator.contribute(float_part(np.concatenate(totals) / asked.clock.middle))
    times = expect(coordinator.receive(Steps).times, np.float64, sum(map(len, totals)))
    risking = np.concatenate(list(map(_at_risk, grids, groups, _by_group(times, grids))))
    coordinator.contribute((Integers(risking.shape), risking))


def _at_risk(grid: TimeGrid, labels: Floats, steps: Floats) -> Floats:
    """Those who fail in a step or a later one, and the censored who last until it."""
    censored = np.sort(labels[labels[:, 1] == 0, 0])
    failing = labels[labels[:, 1] > 0]
    lasting = len(censored) - np.searchsorted(censored, steps)
    return at_risk(_by_cell(grid, failing, failing[:, 1])) + lasting


def _by_cell(grid: TimeGrid, labels: Floats, values: Floats) -> NDArray[Any]:
    return np.bincount(grid.cells(labels) + 1, values, len(grid.starts) + 1)[1:]


def _by_group(values: NDArray[Any], grids: Sequence[TimeGrid]) -> list[NDArray[Any]]:
    return np.split(values, np.cumsum([len(grid.starts) for grid in grids])[:-1])
