"""Scoring a forest's splits: Gini, entropy, squared error and Poisson deviance."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.forest.ladder_sums import STEPS
from hedgerow.models.forest.plot import N_TALLIES, Plot, criterion_of
from hedgerow.models.forest.stand import Batch
from hedgerow.models.grower import Shape
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_CRITERIA = ["gini", "entropy", "squared_error", "poisson"]
_GINI, _ENTROPY, _SQUARED, _POISSON = range(4)
_NARROW = 1 << 14  # sums below it fit in 16 bits, with any noise
_FINEST_STEP = 2.0**-30  # of the labels' spread


class StandSource(Protocol):
    """The sums over all the rows of a stand, wherever those are. `Stand` explains the methods."""

    def bags(self, batches: list[Batch]) -> Iterable[NDArray[Any]]: ...

    def most_noise(self, case_steps: Floats) -> Indices:
        """On the amounts in bags below the root, where a label of 1 is so many steps."""

    def split(self, picks: list[Indices]) -> None: ...

    def harvest(self, grown: Shape) -> tuple[Shape, Indices, Indices, Indices]:
        """The pruned shape and its nodes' numbers in the grown one, then `Stand.harvest`."""


class ImpuritySearch:
    """A split must count `min_samples_leaf` rows a side. A source whose counts have noise prunes.

    Amounts are rounded afresh in each node, about its own mean, in steps that shrink with the
    spread that is left. The steps that suit a root would drown the differences in a deep node.
    """

    def __init__(
        self, source: StandSource, plot: Plot, class_weights: Sequence[float], n_trees: int
    ) -> None:
        self._source, self._plot = source, plot
        self._criterion = _CRITERIA.index(criterion_of(plot.settings, plot.target))
        self._class_weights = np.array(class_weights or [1.0] * plot.n_sums, float)
        # Of the newest level, whose nodes are numbered from `_first`. The roots' are guesses.
        self._first = 0
        self._totals = np.full((n_trees, 1 + plot.n_sums), plot.scale.rows)
        self._rounding = np.tile([0, 1 / STEPS], (n_trees, 1))

    def split(self, shape: Shape, nodes: Indices) -> tuple[Indices, Floats]:
        batches, picks = self._batches(nodes), []
        gains, sizes = np.zeros(len(self._totals)), np.zeros(len(self._totals))
        left = np.empty_like(self._totals)
        for batch, bags in zip(batches, self._source.bags(batches), strict=True):
            at = batch.nodes - self._first
            self._totals[at], sizes[at] = bags[:, -N_TALLIES], bags[:, -1, 0]
            gains[at], left[at], places = self._best(bags, self._rounding[at])
            picks.append(places)
        splitting = np.flatnonzero(gains > 0)
        parents = splitting + self._first
        if len(parents):
            self._source.split(picks)
            self._descend(splitting, left[splitting], sizes[splitting])
        return parents, gains[splitting]

    def promising(self, shape: Shape, children: Indices) -> Indices:
        return children[self._may_split(self._totals)]

    def _may_split(self, totals: Indices) -> NDArray[np.bool_]:
        rows, least = totals[:, 0], self._plot.min_rows
        may_split = rows >= 2 * least
        if self._plot.n_classes and self._first:
            # A split would show where the odd rows out lie, if they were only a few.
            weight = totals[:, 1:].sum(axis=1)
            odd = weight - totals[:, 1:].max(axis=1)
            may_split &= (odd > 0) & (odd * rows >= least // 5 * weight)
        return may_split

    def _batches(self, nodes: Indices) -> list[Batch]:
        plot, totals = self._plot, self._totals[nodes - self._first]
        is_known = bool(plot.n_classes and self._first)
        is_wide = totals.max(axis=1) >= _NARROW if is_known else True
        kinds = 2 * plot.n_cuts(totals[:, 0]) + is_wide
        batches = []
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            alike, n_cuts = nodes[kinds == kind], kind // 2
            edges = [*range(0, len(alike), plot.batch_size(n_cuts)), len(alike)]
            for start, stop in pairwise(edges):
                these = alike[start:stop]
                rounding = self._rounding[these[: 0 if plot.n_classes else None] - self._first]
                batches.append(Batch(these, n_cuts, 32 if kind % 2 else 16, rounding))
        return batches

    def _best(self, bags: NDArray[Any], rounding: Floats) -> tuple[Floats, Indices, Indices]:
        """Each node's gain and left-hand sums, and all the places that hold those sums."""
        scale, bags = self._plot.scale, bags.astype(np.int64, copy=False)
        gains, lines = np.empty(len(bags)), np.empty(len(bags), np.int64)
        places = np.empty(bags.shape[0] * bags.shape[1], np.int64)
        is_open = self._may_split(bags[:, -N_TALLIES])  # by its exact totals, this time
        noise = self._source.most_noise(1 / (scale.spread * rounding[:, 1])) * bool(self._first)
        n_places = _find_best(
            bags, is_open, rounding, noise, scale.mean / scale.spread, 0.5 / scale.spread,
            self._criterion, self._class_weights, self._plot.min_rows, gains, lines, places,
        )  # fmt: skip
        return gains, bags[np.arange(len(bags)), lines], places[:n_places].copy()

    def _descend(self, splitting: Indices, left: Indices, sizes: Floats) -> None:
        totals, rounding = self._totals[splitting], self._rounding[splitting].repeat(2, axis=0)
        self._first += len(self._totals)
        self._totals = np.hstack([left, totals - left]).reshape(len(rounding), -1)
        if not self._plot.n_classes:
            _, weights, amounts = self._totals.T
            rounding[:, 0] += amounts * rounding[:, 1] * STEPS / weights
            # A step shrinks at most fourfold, which keeps the next sums within 32 bits.
            rounding[:, 1] *= np.maximum(sizes / totals[:, 0] / STEPS, 0.25).repeat(2)
            rounding[:, 1] = np.maximum(rounding[:, 1], _FINEST_STEP)
        self._rounding = rounding


@kernel
def _find_best(
    bags: Indices,
    is_open: NDArray[np.bool_],
    rounding: Floats,
    noise: Indices,
    origin: float,
    half_event: float,
    criterion: int,
    class_weights: Floats,
    min_rows: int,
    gains: Floats,
    lines: Indices,
    places: Indices,
) -> int:
    """Equal gains from different sums go to the smaller sums, whatever the bag's order."""
    n_places, n_lines, n_lanes = 0, bags.shape[1] - N_TALLIES, bags.shape[2]

    def side(node: int, line: int, lane: int, is_right: bool) -> Any:
        return (
            bags[node, n_lines, lane] - bags[node, line, lane]
            if is_right
            else bags[node, line, lane]
        )

    def purity(node: int, line: int, is_right: bool) -> Any:
        """Minus the loss of one side, but for a term that no split changes. NaN without weight."""
        if criterion >= _SQUARED:
            weight = side(node, line, 1, is_right) / STEPS or np.nan
            amount = side(node, line, 2, is_right) * rounding[node, 1]
            if criterion == _SQUARED:
                return amount * amount / weight
            amount += (origin + rounding[node, 0]) * weight
            # As in scikit-learn, each side needs an event: more than rounding and noise can make.
            rounded = 2 * np.sqrt(side(node, line, 0, is_right)) * rounding[node, 1]
            if amount <= min(half_event, rounded) + noise[node] * rounding[node, 1]:
                return np.nan
            return amount * np.log(amount / weight)
        weight = merit = 0.0
        for lane in range(1, n_lanes):
            share = side(node, line, lane, is_right) * class_weights[lane - 1]
            weight += share
            merit += share * share if criterion == _GINI else share * np.log(share + 1e-300)
        return merit / weight if criterion == _GINI else merit - weight * np.log(weight)

    for node in range(len(bags)):
        bag, unsplit = bags[node], purity(node, n_lines, False)
        top, best, first = 1e-9 * abs(unsplit), -1, n_places
        for line in range(n_lines if is_open[node] else 0):
            if not min_rows <= bag[line, 0] <= bag[n_lines, 0] - min_rows:
                continue
            for lane in range(1, n_lanes - (criterion >= _SQUARED)):  # noise may pass either end
                bag[line, lane] = min(max(bag[line, lane], 0), bag[n_lines, lane])
            gain = purity(node, line, False) + purity(node, line, True) - unsplit
            order = -1 if gain > top else 1
            if gain == top and best >= 0:
                order = 0
                for lane in range(n_lanes):
                    order = order or bag[line, lane] - bag[best, lane]
            if order < 0:
                top, best, n_places = gain, line, first
            if order <= 0:
                places[n_places] = node * n_lines + line
                n_places += 1
        gains[node], lines[node] = top if best >= 0 else 0.0, best
    return n_places
