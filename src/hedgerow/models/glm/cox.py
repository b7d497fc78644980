"""Two likelihoods for Cox's proportional-hazards model, both with Efron's (1977) rule for ties.

`PartialLikelihood` is exact, but needs whole risk sets at one site. `HazardLikelihood` is the full
likelihood under a flexible parametric baseline. It is a sum over rows, so it adds across sites.

In that baseline, the log-hazard is piecewise linear in the logarithm of a `TimeTransform`. A tie
time, at which many rows fail, is a point mass with a parameter of its own. Efron's rule has the
l-th of d tied events face the risk set less l/d of those that fail; there, Gauss-Legendre
quadrature over l stands for that sum.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.design import Floats, Matrix
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.native import kernel

Indices = NDArray[np.intp]
_NODES, NODE_WEIGHTS = (values / 2 for values in np.polynomial.legendre.leggauss(4))
_NO_PIECES = np.empty(0, np.intp), np.empty(0)
_TIME_SHIFT = 1 / 16  # log time is counted from this share of the first piece before its start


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


class PartialLikelihood:
    """The negative log partial likelihood (Cox, 1972) of rows that share risk sets with no others.
    A point has the coefficients after an intercept, which is not used."""

    def __init__(self, rows: FollowUp, matrix: Matrix, weights: Floats, offsets: Floats) -> None:
        self._matrix, self._weights, self._offsets = matrix, weights, offsets
        self.times, counts = np.unique(rows.exits[rows.failed], return_counts=True)
        # Each row's place is the number of event times until it leaves, enters or fails.
        self._exits = np.searchsorted(self.times, rows.exits, "right")
        self._entries = (
            None if rows.entries is None else np.searchsorted(self.times, rows.entries, "right")
        )
        self._failures, events = self._exits * rows.failed, weights * rows.failed
        self._event_weights = np.bincount(self._failures, events, len(counts) + 1)[1:]
        self._totals = np.append(events @ offsets, matrix.sums(events[None]))
        self._ties = ties = np.arange(len(counts)).repeat(counts)  # for each event, its time
        self._tie_fractions = (np.arange(len(ties)) - (counts.cumsum() - counts)[ties]) / counts[
            ties
        ]
        self._tie_weights = (self._event_weights / counts)[ties]

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
        risks = self._risks(point)
        at_risk, failing = self._risk_sets(risks), self._sums(self._failures, risks)[1:]
        sizes = at_risk[self._ties, 0] - self._tie_fractions * failing[self._ties, 0]
        at_risk, failing, totals = at_risk[:, 1:], failing[:, 1:], self._totals
        loss = float(self._tie_weights @ np.log(sizes) - totals[0] - totals[1:] @ point[1:])
        whole, less = self._by_powers(self._tie_weights / sizes, 2)
        gradient = np.append(0.0, whole @ at_risk - less @ failing - totals[1:])
        if not with_hessian:
            return Derivatives(loss, gradient, None)
        hazards = prefix_sums(whole)[self._exits] - np.append(0, less)[self._failures]
        if self._entries is not None:
            hazards -= prefix_sums(whole)[self._entries]
        a, b, c = self._by_powers(self._tie_weights / sizes**2, 3)[:, :, None]
        means = at_risk.T @ (a * at_risk - b * failing) - failing.T @ (b * at_risk - c * failing)
        hessian = np.zeros((len(point), len(point)))
        hessian[0, 0] = self._tie_weights.sum()  # a scale to judge the rest by
        hessian[1:, 1:] = self._matrix.gram(risks * np.maximum(hazards, 0)) - means
        return Derivatives(loss, gradient, hessian)

    def weighted(self, by_time: Floats) -> "PartialLikelihood":
        """With the terms of the events at each of `times` multiplied by a weight."""
        other, events = copy(self), self._weights * np.append(0, by_time)[self._failures]
        other._tie_weights = self._tie_weights * by_time[self._ties]
        other._totals = np.append(events @ self._offsets, self._matrix.sums(events[None]))
        return other

    def row_gradients(self, point: Floats) -> Callable[[Any], Floats]:
        """A function from some rows to minus their martingale residuals and score residuals."""
        risks, events = self._risks(point), self._weights * (self._failures > 0)
        at_risk, failing = self._risk_sets(risks), self._sums(self._failures, risks)[1:]
        sizes = at_risk[self._ties, 0] - self._tie_fractions * failing[self._ties, 0]
        a, b, c = self._by_powers(self._tie_weights / sizes**2, 3)[:, :, None]
        whole, less = self._by_powers(self._tie_weights / sizes, 2)[:, :, None]
        # For each time: the hazard times 1 and the columns' means, and those means themselves.
        passed, spared, means = (
            np.pad(values, [(1, 0), (0, 0)])
            for values in (
                (a * at_risk - b * failing).cumsum(axis=0),
                b * at_risk - c * failing,
                (whole * at_risk - less * failing) / self._event_weights[:, None],
            )
        )

        def of(rows: Any) -> Floats:
            met = passed[self._exits[rows]] - spared[self._failures[rows]]
            if self._entries is not None:
                met -= passed[self._entries[rows]]
            sums = risks[rows, None] * met - events[rows, None] * means[self._failures[rows]]
            sums[:, 1:] = sums[:, :1] * self._matrix.take(rows).dense() - sums[:, 1:]
            return sums

        return of

    def breslow(self, point: Floats) -> Floats:
        """Breslow's estimate of the cumulative baseline hazard, at each of `times`."""
        sizes = self._risk_sets(self._risks(point))[:, 0]
        return np.cumsum(self._event_weights / np.maximum(sizes, 1e-20))

    def _risks(self, point: Floats) -> Floats:
        return self._weights * np.exp(self._matrix.times(point[None, 1:])[0] + self._offsets)

    def _risk_sets(self, risks: Floats) -> Floats:
        leaving = self._sums(self._exits, risks)
        if self._entries is not None:
            leaving -= self._sums(self._entries, risks)
        return suffix_sums(leaving)

    def _sums(self, cells: Indices, risks: Floats) -> Floats:
        return cell_sums(self._matrix, cells, risks, len(self.times) + 1)

    def _by_powers(self, values: Floats, n_powers: int) -> Floats:
        terms = (values * self._tie_fractions**power for power in range(n_powers))
        return np.array([np.bincount(self._ties, term, len(self.times)) for term in terms], float)


@dataclass(frozen=True)
class TimeTransform:
    """Maps time to the marginal cumulative hazard, without the tie times' masses. It is linear in
    each cell that has events, and constant in between. So the knots need only follow the average
    risk of those at risk, which changes slowly, whatever the hazard's shape or origin."""

    low: Floats  # of each cell, in order
    high: Floats
    rises: Floats
    delays: Floats  # how long before its time an event counts, for the sake of those tied with it

    @cached_property
    def cumulative(self) -> Floats:
        """At each cell's start, and at the end."""
        return prefix_sums(self.rises)

    def at(self, times: Floats, failed: NDArray[np.bool_] | bool = False) -> Floats:
        cells = np.searchsorted(self.high[:-1], times)
        inside = times - self.low[cells] - failed * self.delays[cells]
        shares = np.clip(inside / (self.high - self.low)[cells], 0, 1)
        return self.cumulative[cells] + self.rises[cells] * shares


@dataclass(frozen=True)
class BaselineHazard:
    """The parametric family of a baseline. Its parameters are the log-hazard at each knot, the log
    mass at each tie time, and one for how much faster the risk sets shrink within ties than their
    counts would suggest."""

    transform: TimeTransform
    knots: Floats  # in transformed time, from its start to its end; none if all events are tied
    tie_times: Floats
    events: NDArray[np.int64]  # at each tie time
    at_risk: NDArray[np.int64]
    fewest: int  # the last parameter heeds only tie times with so many survivors

    @property
    def size(self) -> int:
        return len(self.knots) + len(self.tie_times) + 1

    @cached_property
    def log_knots(self) -> Floats:
        return self._log_times(self.knots) if len(self.knots) else self.knots

    @cached_property
    def tie_fractions(self) -> Floats:
        return efron_nodes(self.events)

    @cached_property
    def efron_terms(self) -> tuple[Floats, Floats]:
        """(tie times, nodes): the log-hazard's rise over the tied events if all risks were equal,
        and what a unit of the last parameter adds to it."""
        rises = -np.log1p(-self.tie_fractions * (self.events / self.at_risk)[:, None])
        rises -= (rises @ NODE_WEIGHTS)[:, None]
        free = rises * (self.at_risk - self.events >= self.fewest)[:, None]
        largest = np.abs(free).max(initial=0)
        return rises, free / largest if largest > 1e-9 else 0 * free

    def for_equal_risks(self) -> Floats:
        """The parameters that the counts alone would give."""
        left = self.at_risk[:, None] - self.tie_fractions * self.events[:, None]
        masses = np.log(self.events / ((np.exp(self.efron_terms[0]) * left) @ NODE_WEIGHTS))
        return np.concatenate([self.log_knots + np.log(self.knots[1:2]), masses, [0]])

    def locate(self, transformed: Floats) -> tuple[Indices, Floats]:
        """The piece of each transformed time, and how far along the piece it lies, from 0 to 1."""
        knots, logs = self.log_knots, self._log_times(transformed)
        pieces = np.searchsorted(knots[1:-1], logs)
        return pieces, (logs - knots[pieces]) / np.diff(knots)[pieces]

    def integrals(self, parameters: Floats, pieces: Indices, reached: Floats) -> Floats:
        """(3, times): the hazard from each piece's start, times the powers of the way along it."""
        logs, integrals = parameters[: len(self.knots)], np.empty((3, len(pieces)))
        firsts = np.diff(self.log_knots) * np.exp(logs[:-1])
        _integrate(firsts, np.diff(logs), pieces, reached, integrals)
        return integrals

    def piece_integrals(self, parameters: Floats) -> Floats:
        """The `integrals` of whole pieces."""
        n_pieces = len(self.knots) - 1
        return self.integrals(parameters, np.arange(n_pieces), np.ones(n_pieces))

    def smooth(self, parameters: Floats, times: Floats) -> Floats:
        """The cumulative hazard without the tie times' masses."""
        if not len(self.knots):
            return np.zeros(len(times))
        pieces, reached = self.locate(self.transform.at(times))
        before = prefix_sums(self.piece_integrals(parameters)[0])
        return before[pieces] + self.integrals(parameters, pieces, reached)[0]

    def jumps(self, parameters: Floats) -> Floats:
        """(tie times, nodes): the hazard that a survivor meets."""
        rises, free = self.efron_terms
        logs = parameters[len(self.knots) : -1, None] + rises + parameters[-1] * free
        return NODE_WEIGHTS * np.exp(logs)

    def _log_times(self, transformed: Floats) -> Floats:
        return np.log(transformed / self.knots[1] + _TIME_SHIFT)


class _End(NamedTuple):
    """Rows' exits, or their entries, whose hazard is taken away again."""

    sign: int
    n_ties: Indices  # up to that time
    pieces: Indices
    reached: Floats


class HazardLikelihood:
    """The negative log-likelihood of some rows under a `BaselineHazard`.

    A point has an intercept, the coefficients, and the hazard's parameters.
    """

    def __init__(
        self,
        hazard: BaselineHazard,
        rows: FollowUp,
        matrix: Matrix,
        weights: Floats,
        offsets: Floats,
    ) -> None:
        self.hazard, self._matrix, self._weights, self._offsets = hazard, matrix, weights, offsets
        n_knots, n_ties = len(hazard.knots), len(hazard.tie_times)
        is_tied = rows.failed & np.isin(rows.exits, hazard.tie_times)
        is_untied = rows.failed & ~is_tied
        ends: list[tuple[int, Floats, Any]] = [(1, rows.exits, is_untied)]
        ends += [] if rows.entries is None else [(-1, rows.entries, False)]
        self._ends = [
            _End(
                sign,
                np.searchsorted(hazard.tie_times, times, "right"),
                *hazard.locate(hazard.transform.at(times, failed)) if n_knots else _NO_PIECES,
            )
            for sign, times, failed in ends
        ]
        last, events = self._ends[0], weights * rows.failed
        self._is_untied = is_untied
        self._own_ties = last.n_ties * is_tied  # counted from 1
        self.observed = np.zeros(hazard.size)  # the events' weight, shared among the parameters
        self.observed[n_knots:-1] = np.bincount(self._own_ties, events, n_ties + 1)[1:]
        if n_knots:
            for place, share in enumerate([1 - last.reached, last.reached]):
                shared = events * is_untied * share
                self.observed[:n_knots] += np.bincount(last.pieces + place, shared, n_knots)
        self._totals = np.concatenate([[events.sum()], matrix.sums(events[None])[0], self.observed])
        self._total_offset = events @ offsets

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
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
        if len(self.hazard.tie_times):
            own = slice(n_knots, None)
            expected += self._tied(parameters, risks, crossed[own], curvatures[own, own])
        expected = np.maximum(expected, 0) * risks
        first = np.concatenate([[expected.sum()], self._matrix.sums(expected[None])[0]])
        loss = float(first[0] - self._totals @ point - self._total_offset)
        gradient = np.append(first, crossed[:, 0]) - self._totals
        if not with_hessian:
            return Derivatives(loss, gradient, None)
        gram = np.block([[first], [first[1:, None], self._matrix.gram(expected)]])
        return Derivatives(loss, gradient, np.block([[gram, crossed.T], [crossed, curvatures]]))

    def row_gradients(self, point: Floats) -> Callable[[Any], Floats]:
        """A function from some rows to their (rows, parameters) terms in the gradient."""
        hazard, size, n_knots = self.hazard, 1 + self._matrix.width, len(self.hazard.knots)
        parameters, n_ties = point[size:], len(hazard.tie_times)
        scores = self._matrix.times(point[None, 1:size])[0] + point[0] + self._offsets
        jumps, free = hazard.jumps(parameters), hazard.efron_terms[1]
        # The derivatives of the hazard at each tie time, and over each piece, after a row of 0.
        ties, spared, pieces = (np.zeros((1 + n, hazard.size)) for n in (n_ties, n_ties, n_knots))
        for table, mass in [(ties, jumps), (spared, jumps * hazard.tie_fractions)]:
            table[1:, n_knots:] = np.column_stack([np.diag(mass.sum(1)), (mass * free).sum(1)])
        if n_knots:
            (level, slope, _), left = hazard.piece_integrals(parameters), np.arange(n_knots - 1)
            pieces[left + 1, left], pieces[left + 1, left + 1] = level - slope, slope
        ties, pieces = ties.cumsum(axis=0), pieces.cumsum(axis=0)

        def of(rows: Any) -> Floats:
            own, risks = self._own_ties[rows], np.exp(scores[rows])
            each, sums = np.arange(len(own)), -spared[own] * risks[:, None]
            sums[each, n_knots + own - 1] -= own > 0
            for sign, passed, piece, reached in self._ends:
                sums += ties[passed[rows]] * (sign * risks[:, None])
                if n_knots:
                    at, along = piece[rows], reached[rows]
                    level, slope, _ = hazard.integrals(parameters, at, along) * sign * risks
                    seen = self._is_untied[rows] * (sign > 0)
                    sums += pieces[at] * (sign * risks[:, None])
                    sums[each, at] += level - slope - seen * (1 - along)
                    sums[each, at + 1] += slope - seen * along
            residuals = sums[:, :-1].sum(axis=1, keepdims=True)  # an intercept adds to all those
            columns = residuals * self._matrix.take(rows).dense()
            return np.hstack([residuals, columns, sums]) * self._weights[rows, None]

        return of

    def _smooth(
        self, parameters: Floats, risks: Floats, crossed: Floats, curvatures: Floats
    ) -> Floats:
        """Each row's cumulative hazard. Its derivatives are added to the last two arguments."""
        piece_integrals, hazards = self.hazard.piece_integrals(parameters), np.zeros(len(risks))
        n_pieces, width = piece_integrals.shape[1], crossed.shape[1]
        for sign, _, pieces, reached in self._ends:
            parts, signed = self.hazard.integrals(parameters, pieces, reached), sign * risks
            hazards += sign * (prefix_sums(piece_integrals[0])[pieces] + parts[0])
            later = suffix_sums(self._sums(pieces, signed, n_pieces + 1, width))
            level, slope, square = (
                whole[:, None] * later[:, :n] + self._sums(pieces, signed * part, n_pieces, n)
                for whole, part, n in zip(piece_integrals, parts, (width, width, 1), strict=True)
            )
            crossed[:-1] += level - slope
            crossed[1:] += slope
            level, slope, square, left = level[:, 0], slope[:, 0], square[:, 0], np.arange(n_pieces)
            curvatures[left, left] += level - 2 * slope + square
            curvatures[left + 1, left + 1] += square
            curvatures[left, left + 1] += slope - square
            curvatures[left + 1, left] += slope - square
        return hazards

    def _tied(
        self, parameters: Floats, risks: Floats, crossed: Floats, curvatures: Floats
    ) -> Floats:
        """Like `_smooth`."""
        jumps, free = self.hazard.jumps(parameters), self.hazard.efron_terms[1]
        n_ties, width = len(jumps), crossed.shape[1]
        whole, removed = (
            np.array([(mass * free**power).sum(axis=1) for power in range(3)])
            for mass in (jumps, jumps * self.hazard.tie_fractions)
        )
        hazards = -np.append(0, removed[0])[self._own_ties]
        failing = self._sums(self._own_ties, risks, n_ties + 1, width)[1:]
        at_risk = np.zeros_like(failing)
        for sign, passed, _, _ in self._ends:
            hazards += sign * prefix_sums(whole[0])[passed]
            at_risk += suffix_sums(self._sums(passed, sign * risks, n_ties + 1, width))
        level, slope, square = whole[:, :, None] * at_risk - removed[:, :, None] * failing
        crossed[:-1], crossed[-1] = level, slope.sum(axis=0)
        np.fill_diagonal(curvatures, np.append(level[:, 0], square[:, 0].sum()))
        curvatures[-1, :-1] = curvatures[:-1, -1] = slope[:, 0]
        return hazards

    def _sums(self, cells: Indices, values: Floats, n_cells: int, width: int) -> Floats:
        if width == 1:
            return np.bincount(cells, values, n_cells)[:, None].astype(float)
        return cell_sums(self._matrix, cells, values, n_cells)


def efron_nodes(n_tied: NDArray[np.int64]) -> Floats:
    """(times, nodes): l/d, with the mean and the variance that it has in Efron's sum."""
    events = n_tied[:, None].astype(float)
    return (events - 1) / (2 * events) + _NODES * np.sqrt(events**2 - 1) / events


def cell_sums(matrix: Matrix, cells: Indices, values: Floats, n_cells: int) -> Floats:
    """(cells, 1 + width): the totals of the values, and of the values times each column."""
    from scipy.sparse import csc_array  # slow to import

    if not matrix.n_indicators:
        _add_by_cell(matrix.numbers, cells, values, sums := np.zeros((n_cells, 1 + matrix.width)))
        return sums
    members = csc_array((values, cells, np.arange(len(cells) + 1)), (n_cells, len(cells)))
    return np.column_stack([np.bincount(cells, values, n_cells), matrix.sums(members)])


def suffix_sums(by_cell: Floats) -> Floats:
    """For each cell but the last, the total over all later ones."""
    return by_cell[:0:-1].cumsum(axis=0)[::-1]


def prefix_sums(values: Floats) -> Floats:
    return np.append(0, np.cumsum(values))


@kernel
def _add_by_cell(numbers: Floats, cells: Indices, values: Floats, sums: Floats) -> None:
    for row in range(len(cells)):
        cell, value = cells[row], values[row]
        sums[cell, 0] += value
        for column in range(len(numbers)):
            sums[cell, 1 + column] += value * numbers[column, row]


@kernel
def _integrate(
    firsts: Floats, slopes: Floats, pieces: Indices, reached: Floats, out: Floats
) -> None:
    """The integrals of v**m first exp(slope v) from 0 to `reached`, for m up to 2."""
    for row in range(len(pieces)):
        end = reached[row]
        rise, factor = slopes[pieces[row]] * end, firsts[pieces[row]] * end
        if abs(rise) < 0.01:  # where the closed forms cancel
            level = slope = square = 0.0
            term = 1.0
            for k in range(6):
                level += term * (1 / (k + 1))
                slope += term * (1 / (k + 2))
                square += term * (1 / (k + 3))
                term *= rise * (1 / (k + 1))
        else:
            last, inverse = np.exp(rise), 1 / rise
            level = (last - 1) * inverse
            slope = (last - level) * inverse
            square = (last - 2 * slope) * inverse
        out[0, row], out[1, row] = level * factor, slope * factor * end
        out[2, row] = square * factor * end * end
