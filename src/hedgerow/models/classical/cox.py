"""Cox's partial likelihood with Efron's ties, for rows that share risk sets with no others."""

import numpy as np

from hedgerow.models.classical.hazard import FollowUp, Places, beyond, cell_sums, running
from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.matrix import Floats, Matrix


class PartialLikelihood:
    """A point has the coefficients after an intercept, which is not used.

    Of d tied events, the l-th faces the risk set less l/d of those that fail with it.
    """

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
        self._gone = (np.arange(len(ties)) - (counts.cumsum() - counts)[ties]) / counts[ties]
        self._tie_weights = (self._event_weights / counts)[ties]

    def at(self, point: Floats, with_hessian: bool) -> Sums:
        risks = self._risks(point)
        risking, failing = self._risk_sets(risks), self._sums(self._failures, risks)[1:]
        sizes = risking[self._ties, 0] - self._gone * failing[self._ties, 0]
        risking, failing, totals = risking[:, 1:], failing[:, 1:], self._totals
        loss = float(self._tie_weights @ np.log(sizes) - totals[0] - totals[1:] @ point[1:])
        whole, less = self._by_powers(self._tie_weights / sizes, 2)
        gradient = np.append(0.0, whole @ risking - less @ failing - totals[1:])
        if not with_hessian:
            return Sums(loss, gradient, None)
        hazards = running(whole)[self._exits] - np.append(0, less)[self._failures]
        if self._entries is not None:
            hazards -= running(whole)[self._entries]
        a, b, c = self._by_powers(self._tie_weights / sizes**2, 3)[:, :, None]
        means = risking.T @ (a * risking - b * failing) - failing.T @ (b * risking - c * failing)
        hessian = np.zeros((len(point), len(point)))
        hessian[0, 0] = self._tie_weights.sum()  # a scale to judge the rest by
        hessian[1:, 1:] = self._matrix.gram(risks * np.maximum(hazards, 0)) - means
        return Sums(loss, gradient, hessian)

    def breslow(self, point: Floats) -> Floats:
        """The cumulative hazard for a score of 0, at each of `times`."""
        sizes = self._risk_sets(self._risks(point))[:, 0]
        return np.cumsum(self._event_weights / np.maximum(sizes, 1e-20))

    def _risks(self, point: Floats) -> Floats:
        return self._weights * np.exp(self._matrix.times(point[None, 1:])[0] + self._offsets)

    def _risk_sets(self, risks: Floats) -> Floats:
        leaving = self._sums(self._exits, risks)
        if self._entries is not None:
            leaving -= self._sums(self._entries, risks)
        return beyond(leaving)

    def _sums(self, places: Places, risks: Floats) -> Floats:
        return cell_sums(self._matrix, places, risks, len(self.times) + 1)

    def _by_powers(self, values: Floats, n_powers: int) -> Floats:
        terms = (values * self._gone**power for power in range(n_powers))
        return np.array([np.bincount(self._ties, its, len(self.times)) for its in terms], float)
