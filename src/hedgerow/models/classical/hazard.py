"""The proportional-hazards likelihood with a fitted baseline, which is a sum over rows.

Between knots, the log-hazard is linear in log time, where time is read on a `Clock`. A crowd, a
time at which many rows fail, has a parameter of its own. Efron's rule has the l-th of its d events
face the risk set less l/d of those that fail; here a quadrature over l stands for that sum.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.matrix import Floats, Matrix

Places = NDArray[np.intp]
_NODES, NODE_WEIGHTS = (its / 2 for its in np.polynomial.legendre.leggauss(4))
_NOWHERE = np.empty(0, np.intp), np.empty(0)
_LEAD = 1 / 16  # log time is counted from this share of the first piece before its start


class FollowUp(NamedTuple):
    """A row is at risk after its entry, and until its exit."""

    exits: Floats
    failed: NDArray[np.bool_]
    entries: Floats | None = None

    def take(self, rows: NDArray[np.bool_]) -> "FollowUp":
        entries = None if self.entries is None else self.entries[rows]
        return FollowUp(self.exits[rows], self.failed[rows], entries)

    @property
    def late(self) -> Floats:
        """The entries of those that are not at risk from the start."""
        return self.exits[:0] if self.entries is None else self.entries[self.entries > -np.inf]


@dataclass(frozen=True)
class Clock:
    """Time as the cumulative hazard of all rows alike, without the crowds'. It runs evenly through
    each cell that has events, and stands still in between. So the knots need only follow the
    average risk of those at risk, which changes slowly, whatever the hazard's shape or origin."""

    low: Floats  # of each cell, in order
    high: Floats
    rises: Floats
    delays: Floats  # how long before its time an event counts, for the sake of those tied with it

    @cached_property
    def readings(self) -> Floats:
        """At each cell's start, and at the end."""
        return running(self.rises)

    def at(self, times: Floats, failed: NDArray[np.bool_] | bool = False) -> Floats:
        cells = np.searchsorted(self.high[:-1], times)
        inside = times - self.low[cells] - failed * self.delays[cells]
        shares = np.clip(inside / (self.high - self.low)[cells], 0, 1)
        return self.readings[cells] + self.rises[cells] * shares


@dataclass(frozen=True)
class Hazard:
    """The form of a baseline. Its parameters are the log-hazard at each knot, that of each crowd,
    and one that says how much faster crowds' risk sets shrink than their counts would suggest."""

    clock: Clock
    knots: Floats  # on the clock, from its start to its end; none if all events are in crowds
    crowds: Floats
    events: NDArray[np.int64]  # of each crowd
    at_risk: NDArray[np.int64]
    fewest: int  # the last parameter heeds only crowds with so many survivors

    @property
    def size(self) -> int:
        return len(self.knots) + len(self.crowds) + 1

    @cached_property
    def log_knots(self) -> Floats:
        return self._log_times(self.knots) if len(self.knots) else self.knots

    @cached_property
    def gone(self) -> Floats:
        return efron_nodes(self.events)

    @cached_property
    def tilts(self) -> tuple[Floats, Floats]:
        """(crowds, nodes): the log-hazard's rise over a crowd's events if all risks were equal, and
        what a unit of the last parameter adds to it."""
        rises = -np.log1p(-self.gone * (self.events / self.at_risk)[:, None])
        rises -= (rises @ NODE_WEIGHTS)[:, None]
        free = rises * (self.at_risk - self.events >= self.fewest)[:, None]
        largest = np.abs(free).max(initial=0)
        return rises, free / largest if largest > 1e-9 else 0 * free

    def for_equal_risks(self) -> Floats:
        """The parameters that the counts alone would give."""
        left = self.at_risk[:, None] - self.gone * self.events[:, None]
        crowds = np.log(self.events / ((np.exp(self.tilts[0]) * left) @ NODE_WEIGHTS))
        return np.concatenate([self.log_knots + np.log(self.knots[1:2]), crowds, [0]])

    def locate(self, readings: Floats) -> tuple[Places, Floats]:
        """Each reading's piece, and how far along it the reading lies, from 0 to 1."""
        knots, logs = self.log_knots, self._log_times(readings)
        pieces = np.searchsorted(knots[1:-1], logs)
        return pieces, (logs - knots[pieces]) / np.diff(knots)[pieces]

    def integrals(self, parameters: Floats, pieces: Places, reached: Floats) -> Floats:
        """(3, times): the hazard from each piece's start, times the powers of the way along it."""
        rises = np.diff(parameters[: len(self.knots)])[pieces] * reached
        first = (np.diff(self.log_knots) * np.exp(parameters[: len(self.knots) - 1]))[pieces]
        return _moments(rises) * (first * reached) * np.vander(reached, 3, increasing=True).T

    def wholes(self, parameters: Floats) -> Floats:
        """The `integrals` of whole pieces."""
        n_pieces = len(self.knots) - 1
        return self.integrals(parameters, np.arange(n_pieces), np.ones(n_pieces))

    def smooth(self, parameters: Floats, times: Floats) -> Floats:
        """The cumulative hazard without the crowds'."""
        if not len(self.knots):
            return np.zeros(len(times))
        pieces, reached = self.locate(self.clock.at(times))
        before = running(self.wholes(parameters)[0])
        return before[pieces] + self.integrals(parameters, pieces, reached)[0]

    def jumps(self, parameters: Floats) -> Floats:
        """(crowds, nodes): the hazard that a survivor meets."""
        rises, free = self.tilts
        logs = parameters[len(self.knots) : -1, None] + rises + parameters[-1] * free
        return NODE_WEIGHTS * np.exp(logs)

    def _log_times(self, readings: Floats) -> Floats:
        return np.log(readings / self.knots[1] + _LEAD)


class _End(NamedTuple):
    """Rows' exits, or their entries, whose hazard is taken away again."""

    sign: int
    n_crowds: Places  # up to that time
    pieces: Places
    reached: Floats


class HazardLikelihood:
    """Of some rows. A point has an intercept, the coefficients, and the hazard's parameters."""

    def __init__(
        self, hazard: Hazard, rows: FollowUp, matrix: Matrix, weights: Floats, offsets: Floats
    ) -> None:
        self.hazard, self._matrix, self._weights, self._offsets = hazard, matrix, weights, offsets
        n_knots, n_crowds = len(hazard.knots), len(hazard.crowds)
        in_crowd = rows.failed & np.isin(rows.exits, hazard.crowds)
        scattered = rows.failed & ~in_crowd
        ends: list[tuple[int, Floats, Any]] = [(1, rows.exits, scattered)]
        ends += [] if rows.entries is None else [(-1, rows.entries, False)]
        self._ends = [
            _End(
                sign,
                np.searchsorted(hazard.crowds, times, "right"),
                *hazard.locate(hazard.clock.at(times, failed)) if n_knots else _NOWHERE,
            )
            for sign, times, failed in ends
        ]
        last, events = self._ends[0], weights * rows.failed
        self._own_crowds = last.n_crowds * in_crowd  # counted from 1
        self.observed = np.zeros(hazard.size)  # the events' weight, shared among the parameters
        self.observed[n_knots:-1] = np.bincount(self._own_crowds, events, n_crowds + 1)[1:]
        if n_knots:
            for place, share in enumerate([1 - last.reached, last.reached]):
                shared = events * scattered * share
                self.observed[:n_knots] += np.bincount(last.pieces + place, shared, n_knots)
        self._totals = np.concatenate([[events.sum()], matrix.sums(events[None])[0], self.observed])
        self._total_offset = events @ offsets

    def at(self, point: Floats, with_hessian: bool) -> Sums:
        size = 1 + self._matrix.width
        parameters, n_knots = point[size:], len(self.hazard.knots)
        scores = self._matrix.times(point[None, 1:size])[0] + point[0] + self._offsets
        risks = self._weights * np.exp(scores)
        # The expected events' derivatives by the hazard's parameters, times 1 and each column.
        crossed = np.zeros((len(parameters), size if with_hessian else 1))
        curvatures = np.zeros((len(parameters),) * 2)
        expected = np.zeros(len(risks))
        if n_knots:
            own = slice(n_knots)
            expected += self._smooth(parameters, risks, crossed[own], curvatures[own, own])
        if len(self.hazard.crowds):
            own = slice(n_knots, None)
            expected += self._crowded(parameters, risks, crossed[own], curvatures[own, own])
        expected = np.maximum(expected, 0) * risks
        first = np.concatenate([[expected.sum()], self._matrix.sums(expected[None])[0]])
        loss = float(first[0] - self._totals @ point - self._total_offset)
        gradient = np.append(first, crossed[:, 0]) - self._totals
        if not with_hessian:
            return Sums(loss, gradient, None)
        gram = np.block([[first], [first[1:, None], self._matrix.gram(expected)]])
        return Sums(loss, gradient, np.block([[gram, crossed.T], [crossed, curvatures]]))

    def _smooth(
        self, parameters: Floats, risks: Floats, crossed: Floats, curvatures: Floats
    ) -> Floats:
        """Each row's cumulative hazard. Its derivatives are added to the last two arguments."""
        wholes, hazards = self.hazard.wholes(parameters), np.zeros(len(risks))
        n_pieces, width = wholes.shape[1], crossed.shape[1]
        for sign, _, pieces, reached in self._ends:
            parts, signed = self.hazard.integrals(parameters, pieces, reached), sign * risks
            hazards += sign * (running(wholes[0])[pieces] + parts[0])
            later = beyond(self._sums(pieces, signed, n_pieces + 1, width))
            level, slope, square = (
                whole[:, None] * later[:, :n] + self._sums(pieces, signed * part, n_pieces, n)
                for whole, part, n in zip(wholes, parts, (width, width, 1), strict=True)
            )
            crossed[:-1] += level - slope
            crossed[1:] += slope
            level, slope, square, left = level[:, 0], slope[:, 0], square[:, 0], np.arange(n_pieces)
            curvatures[left, left] += level - 2 * slope + square
            curvatures[left + 1, left + 1] += square
            curvatures[left, left + 1] += slope - square
            curvatures[left + 1, left] += slope - square
        return hazards

    def _crowded(
        self, parameters: Floats, risks: Floats, crossed: Floats, curvatures: Floats
    ) -> Floats:
        """Like `_smooth`."""
        jumps, free = self.hazard.jumps(parameters), self.hazard.tilts[1]
        n_crowds, width = len(jumps), crossed.shape[1]
        whole, spared = (
            np.array([(its * free**power).sum(axis=1) for power in range(3)])
            for its in (jumps, jumps * self.hazard.gone)
        )
        hazards = -np.append(0, spared[0])[self._own_crowds]
        failing = self._sums(self._own_crowds, risks, n_crowds + 1, width)[1:]
        risking = np.zeros_like(failing)
        for sign, passed, _, _ in self._ends:
            hazards += sign * running(whole[0])[passed]
            risking += beyond(self._sums(passed, sign * risks, n_crowds + 1, width))
        level, slope, square = whole[:, :, None] * risking - spared[:, :, None] * failing
        crossed[:-1], crossed[-1] = level, slope.sum(axis=0)
        np.fill_diagonal(curvatures, np.append(level[:, 0], square[:, 0].sum()))
        curvatures[-1, :-1] = curvatures[:-1, -1] = slope[:, 0]
        return hazards

    def _sums(self, cells: Places, values: Floats, n_cells: int, width: int) -> Floats:
        if width == 1:
            return np.bincount(cells, values, n_cells)[:, None].astype(float)
        return cell_sums(self._matrix, cells, values, n_cells)


def efron_nodes(n_tied: NDArray[np.int64]) -> Floats:
    """(times, nodes): l/d, with the mean and the variance that it has in Efron's sum."""
    events = n_tied[:, None].astype(float)
    return (events - 1) / (2 * events) + _NODES * np.sqrt(events**2 - 1) / events


def cell_sums(matrix: Matrix, cells: Places, values: Floats, n_cells: int) -> Floats:
    """(cells, 1 + width): the totals of the values, and of the values times each column."""
    from scipy.sparse import csc_array  # slow to import

    members = csc_array((values, cells, np.arange(len(cells) + 1)), (n_cells, len(cells)))
    return np.column_stack([np.bincount(cells, values, n_cells), matrix.sums(members)])


def beyond(by_cell: Floats) -> Floats:
    """For each cell but the last, the total over all later ones."""
    return by_cell[:0:-1].cumsum(axis=0)[::-1]


def running(values: Floats) -> Floats:
    return np.append(0, np.cumsum(values))


def _moments(rises: Floats) -> Floats:
    """(3, rises): the integrals of v**m exp(rise v) from 0 to 1."""
    is_small = np.abs(rises) < 0.01  # where the closed forms cancel
    safe, small = np.where(is_small, 1, rises), rises[is_small]
    moments, last = np.empty((3, len(rises))), np.exp(safe)
    moments[0] = (last - 1) / safe
    for power in (1, 2):
        moments[power] = (last - power * moments[power - 1]) / safe
    for power in range(3):
        terms = 1 / np.cumprod([1, 1, 2, 3, 4, 5]) / (power + 1 + np.arange(6))
        moments[power, is_small] = np.polyval(terms[::-1], small)
    return moments
