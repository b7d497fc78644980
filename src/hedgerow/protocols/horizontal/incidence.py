"""Cumulative incidence under competing risks, by the Aalen-Johansen estimator.

The sites divide the events of the Kaplan-Meier life table by cause. A group's causes share their
steps, in which each has no event or the floor's. Otherwise the curve of all causes, less the
others', would show the few events of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import msgspec
import numpy as np

from hedgerow.data.encoding import look_up
from hedgerow.data.roles import numbers, require_complete
from hedgerow.data.table import Table
from hedgerow.data.values import is_numeral, places_of, truth
from hedgerow.disclosure.categories import common_categories
from hedgerow.disclosure.floor import RowCounts, counted_rows
from hedgerow.disclosure.tables import MAX_LEVELS, OTHER
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.models.design import Floats
from hedgerow.models.glm.cox import Indices
from hedgerow.protocols.horizontal.event_times import Counts
from hedgerow.protocols.horizontal.kaplan_meier import (
    Cohorts,
    KaplanMeierJob,
    Steps,
    interpolate,
    roughness,
    with_interval,
)

_MOST_STEPS = 1024


class IncidenceJob(KaplanMeierJob, kw_only=True):
    censored: str | None = None  # the event column's value for no event; by default 0, no or false

    def text_columns(self) -> Sequence[str]:
        return [*super().text_columns(), self.event]


class Incidence(msgspec.Struct, forbid_unknown_fields=True):
    """The cumulative incidence of one cause.

    Attributes
    ----------
    time : list of float
        The end of each step.
    incidence, standard_error, low, high : list of float
        The chance of this cause by each `time`, its standard error by the delta method, and a 95%
        interval on the log-log scale.
    start : float
        The start of the first step.
    mean_time : list of float
        Roughly, the mean time of each step's rise.
    notes : list of str
        What was left out or merged.
    """

    time: list[float]
    incidence: list[float]
    standard_error: list[float]
    low: list[float]
    high: list[float]
    start: float
    mean_time: list[float]
    notes: list[str] = []

    def __post_init__(self) -> None:
        columns = self.incidence, self.standard_error, self.low, self.high, self.mean_time
        if not self.time or any(len(column) != len(self.time) for column in columns):
            raise ValueError("The curve's columns do not suit its times")

    def at(self, times: Any) -> Any:
        """The chance of this cause by a time, or by each of several; interpolated within a step."""
        return interpolate(times, self.start, self.time, self.mean_time, [0.0, *self.incidence])


class Incidences(Message):
    by_group: dict[str, dict[str, Incidence]]


def coordinate(
    job: IncidenceJob, sites: CoordinatorChannel, hooks: Hooks
) -> dict[str, dict[str, Incidence]]:
    """By group, and then by cause. Without groups, the one is named "all"."""
    return sites.conclusion(Incidences).by_group


def serve(job: IncidenceJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    n_own_notes, hidden = len(coordinator.notes), HiddenAggregator(coordinator)
    if ((times := numbers(table, job.time, "label")) < 0).any():
        raise DataError(
            f"The label column {job.time!r} has negative values, which times cannot be."
        )
    names, codes = _causes(job, table, coordinator)
    found = Cohorts.find(job, table, np.column_stack([times, codes >= 0]), coordinator)
    own = [
        np.array([life.own_counts(rows.exits[causes == at]) for at in range(len(names))])
        for life, rows, mask in zip(found.tables, found.placed, found.members.values(), strict=True)
        for causes in [codes[mask]]
    ]
    totals = hidden.ask_all(*(Sum(counts, 32) for counts in own), *map(RowCounts, own))
    exact, counted = totals[: len(own)], totals[len(own) :]
    sizes = np.array([counts.sum(axis=1) for counts in counted])
    names, merges = _merged(names, sizes, found.floor, coordinator.notes)

    barred = found.barred(coordinator, merges.argmax(axis=0)[codes], len(names))
    rough = roughness(barred) * (found.floor > 1)
    steps = [
        _CauseSteps(life, found.scale, found.floor, found.fewest, times, merges @ counts)
        for life, times, counts in zip(found.tables, barred, counted, strict=True)
    ]
    sums = map(Steps.own_sums, steps, found.rows, found.placed)
    residuals = hidden.ask_all(*(Sum(own[:-1]) for _, own in sums))
    notes = list(dict.fromkeys(coordinator.notes[n_own_notes:]))
    curves = {
        title: {
            name: group.incidence(events, judged, group.times(residual), rough, notes)
            for name, events, judged in zip(names, merges @ counts, group.counted, strict=True)
        }
        for title, group, counts, residual in zip(
            found.members, steps, exact, residuals, strict=True
        )
    }
    coordinator.conclude(Incidences(curves))


def _causes(job: IncidenceJob, table: Table, coordinator: SiteChannel) -> tuple[list[str], Indices]:
    """The common causes and then "(other)"; and each row's, or -1 if it is censored."""
    require_complete(table, job.event, "event")
    column, declared = table[job.event].as_text(), table.declared_levels(job.event)
    ((common, _),) = common_categories(
        coordinator, [column.take(counted_rows(coordinator))], MAX_LEVELS
    )
    values = [category.name for category in common]

    def are_censored(texts: Sequence[str]) -> list[bool]:
        if job.censored is None:
            return [truth(text) is False for text in texts]
        return [place >= 0 for place in places_of(texts, [job.censored])]

    # A word for censoring must not pass for a cause. And were a rare value taken for censoring,
    # two jobs would differ by its rows.
    if not any(are_censored(values)) and (job.censored or not all(map(is_numeral, values))):
        raise DataError(
            f"Name the value of {job.event!r} that means no event, with censored (--censored). It "
            f"must have {coordinator.floor.rows} rows or more, unless it is 0 among numbers."
        )
    names = [name for name, is_so in zip(values, are_censored(values), strict=True) if not is_so]
    places = dict(zip(names, places_of(names, declared), strict=True))
    names.sort(key=lambda name: (places[name], float(name) if is_numeral(name) else np.inf))
    is_censored = np.array(are_censored(column.levels), bool)[column.values]
    codes = np.where(is_censored, -1, look_up(column, names, len(names))).astype(np.intp)
    return [*names, OTHER], codes


def _merged(
    names: list[str], sizes: Counts, floor: int, notes: list[str]
) -> tuple[list[str], Counts]:
    """The causes that get curves, and a matrix that adds the others into them, given each group's
    events of each. Left out, a cause's few events would be the difference from all causes'."""
    is_few = ((sizes > 0) & (sizes < floor)).any(axis=0)
    is_pooled = is_few | (np.arange(len(names)) == len(names) - 1)
    rest = sizes[:, is_pooled].sum(axis=1)
    for at in np.argsort(sizes.sum(axis=0), kind="stable"):
        if ((rest > 0) & (rest < floor)).any() and not is_pooled[at]:
            is_pooled[at], rest = True, rest + sizes[:, at]
    is_held = sizes.any(axis=0)
    kept = np.flatnonzero(~is_pooled & is_held)
    titles, merges = [names[at] for at in kept], np.eye(len(names), dtype=np.int64)[kept]
    if rest.any():
        titles.append(" or ".join(names[at] for at in np.flatnonzero(is_pooled & is_held)))
        merges = np.vstack([merges, is_pooled | ~is_held])
        notes.append(
            f"Causes with under {floor} events in some curve are not shown apart, and count in "
            f"{titles[-1]!r}."
        )
    return titles, merges


@dataclass(frozen=True)
class _CauseSteps(Steps):
    counted: Counts  # (causes, cells): the events that count towards the floor

    @cached_property
    def lasts(self) -> Indices:
        lasts, counts = self._possible_lasts, self.counted.cumsum(axis=1).T
        for fewest in (max(self.floor, counts[-1].sum() / _MOST_STEPS), self.fewest):
            to_come, done, n_done, ends = counts[-1] - counts[lasts], 0, 0, []
            cells = lasts[self._are_whole(to_come) & (to_come.sum(axis=1) >= fewest)]
            for cell, n_events in zip(cells.tolist(), counts[cells].sum(1).tolist(), strict=True):
                if n_events - n_done >= fewest and self._are_whole(counts[[cell]] - done)[0]:
                    done, n_done = counts[cell], n_events
                    ends.append(cell)
            lasts = np.array([*ends, lasts[-1]])
        return lasts

    def _are_whole(self, counts: Counts) -> Any:
        return ((counts == 0) | (counts >= self.floor)).all(axis=1)

    def incidence(
        self, own: Counts, counted: Counts, times: Floats, rough: float, notes: list[str]
    ) -> Incidence:
        """Of the cause that has `own` events in each cell."""
        events, at_risk = self.life.events, self.life.at_risk
        before = np.append(1, np.cumprod(1 - events / at_risk)[:-1])
        rises = before * own / at_risk
        level = np.cumsum(rises)
        # A cell's hazards move the curve by their own rise, and by a share of all that follows.
        greenwood = events / at_risk / np.where(at_risk > events, at_risk - events, np.inf)
        crossed = rises / at_risk
        terms = [
            greenwood * level**2 + 2 * crossed * level + crossed * before * (1 - own / at_risk),
            -2 * (greenwood * level + crossed),
            greenwood,
        ]
        variances = sum(np.cumsum(term) * level**power for power, term in enumerate(terms))
        level, errors = level[self.lasts].clip(0, 1), np.sqrt(np.maximum(variances, 0))[self.lasts]
        with np.errstate(all="ignore"):
            spread = NormalDist().inv_cdf(0.975) * errors / (level * -np.log(level))
        level, low, high = with_interval(level, np.nan_to_num(spread).clip(0, 100), errors, rough)
        digits = 3 if self.floor > 1 else 8
        return Incidence(
            times.tolist(),
            np.maximum.accumulate(level).tolist(),
            [float(f"{error:.{digits}g}") for error in errors],
            low.tolist(),
            high.tolist(),
            self.start,
            self.mean_times(rises, counted, times),
            notes,
        )
