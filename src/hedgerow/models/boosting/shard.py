"""A block of rows, and all the work on them that a boosting round needs.

Every result is a sum of integers over rows, so it does not matter how rows are divided among
shards or sites.
"""

import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix, salt, uniform
from hedgerow.errors import DataError
from hedgerow.models.candidates import HESSIAN_BITS, Layout, Splits
from hedgerow.models.losses import Loss
from hedgerow.models.partition import Grain, Histogrammer, Partition
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
MAX_WORDS = 1_000_000_000  # in any one array
_NOTHING = np.empty((0, 0)), np.empty((0, 0))
DIVERGED = "Training has diverged: gradients grew too fast to sum. Lower the learning rate."


@dataclass(frozen=True)
class Rounding:
    """How one round's gradients and Hessians become integers. Pairs are in that order."""

    key: np.uint64
    units: Floats  # (2,): for precise sums
    steps: Floats  # (trees, 2): for coarse sums
    subsample: float


class Shard:
    """`columns` is (features, rows) bins. Rows of weight 0 are scored but never learnt from.

    Gradients are rounded by the rows' `fingerprints`, and subsamples drawn by their secret `units`.
    `steps` are the weights by which effective rows are counted, if any.

    Histograms read whole rows, so the shard keeps a transposed copy unless `columns` is in
    Fortran order. That order halves the memory, and makes splitting slower.
    """

    def __init__(
        self,
        columns: NDArray[np.uint8],
        layout: Layout,
        loss: Loss,
        labels: Floats,
        weights: Floats,
        fingerprints: NDArray[np.uint64],
        units: NDArray[np.uint64],
        steps: Indices | None = None,
    ) -> None:
        if loss.n_outputs * len(labels) > MAX_WORDS:
            raise DataError(
                f"Rows times classes come to more than the limit of {MAX_WORDS:,}. Use a sample "
                "of the rows, fewer classes, or a forest."
            )
        self.loss, self.labels, self.fingerprints = loss, labels, fingerprints
        self.weights = None if (weights == 1).all() else weights
        self.scores = np.zeros((loss.n_outputs, len(labels)), np.float32)
        self._columns, self._row_units, self._steps = columns, units, steps
        self._histogrammer = Histogrammer(np.ascontiguousarray(columns.T), layout.sizes)
        self._learns = weights > 0
        self._rows = _divide(self._learns)
        self._words = np.empty(self.scores.shape, np.int64)
        self._leaves = np.empty(self.scores.shape, np.uint32)

    def derivatives(self) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore", invalid="ignore"):  # `start` reports what is not finite
            gradients, hessians = self.loss.derivatives(self.labels, self.scores)
            if self.weights is not None:
                gradients *= self.weights
                hessians *= self.weights
        return gradients, hessians

    def start(
        self, leaf_values: NDArray[np.float32], rounding: Rounding
    ) -> tuple[Indices, Indices]:
        """Add the values of the leaves that were last summed, if any are given. Then begin a
        round's trees, and build the roots' histograms.

        Returns each tree's total size of gradients and of Hessians in units, and of both in steps.
        """
        if len(leaf_values):
            self.add(leaf_values)
        self._derivatives = _NOTHING  # so that two rounds' are never held at once
        self._rounding, self._derivatives = rounding, self.derivatives()
        n_trees = len(self.scores)
        sizes = np.empty((n_trees, 3), np.int64)
        for tree, (gradients, hessians) in enumerate(zip(*self._derivatives, strict=True)):
            fits = _round_at_random(
                gradients, hessians, self.fingerprints, salt(rounding.key, tree),
                1 / rounding.units, 1 / rounding.steps[tree], self._words[tree], sizes[tree],
            )  # fmt: skip
            if not fits:
                raise DataError(DIVERGED)
        rows = self._rows
        if rounding.subsample < 1:
            # With the share in the key, two nearly equal shares do not differ by one person.
            draws = uniform(self._row_units, salt(rounding.key, "subsample", rounding.subsample))
            rows = _divide(self._learns & (draws < rounding.subsample))
        self._sampled = Partition(rows[0], n_trees)
        self._partitions = [self._sampled] + [Partition(rows[1], n_trees)] * bool(len(rows[1]))
        self.first_node = 0  # the node whose histogram is `histograms[0]`
        self._grain = self._histogrammer.finest
        self.histograms = self._empty(n_trees)
        self._accumulate(np.arange(n_trees))
        return sizes[:, :2], sizes[:, 2]

    def add(self, leaf_values: NDArray[np.float32]) -> None:
        """Add the values of the leaves that were last summed to the scores."""
        _add_by_leaf(np.tile(leaf_values, 2), self._leaves.ravel(), self.scores.ravel())

    def twin(self) -> "Shard":
        """The same rows and the very same scores, to grow other trees on in the same thread."""
        twin = copy.copy(self)
        twin._words, twin._leaves = np.empty_like(self._words), np.empty_like(self._leaves)
        return twin

    def split(self, parents: Indices, splits: Splits) -> None:
        self._parents = parents
        for partition in self._partitions:
            partition.split(self._columns, parents, splits)

    def descend(self, nodes: Indices, grain: Grain | None = None) -> None:
        """Build histograms for these children of the last splits, and for their siblings. A
        `grain` may only drop cuts that the level above had."""
        above, parents = self.histograms, self._parents - self.first_node
        if grain and grain is not self._grain:
            above, parents = grain.merge(self._grain, above, parents), np.arange(len(parents))
            self._grain = grain
        self.first_node = len(self._sampled.spans) - 2 * len(parents)
        self.histograms = self._empty(2 * len(parents))
        sizes = self.sizes(slice(self.first_node, None)).tolist()
        lefts = {(node - self.first_node) & ~1 for node in nodes.tolist()}
        smaller = np.array([left + (sizes[left + 1] < sizes[left]) for left in lefts])
        self._accumulate(smaller + self.first_node)
        _subtract_siblings(above, parents, self.histograms, smaller)

    def sizes(self, nodes: Indices | slice) -> Indices:
        return self._sampled.sizes(nodes)

    def weighed(self, nodes: Indices) -> Indices:
        return self._sampled.weighed(nodes, self._steps)

    def category_totals(self, layout: Layout) -> Indices:
        """(trees, category slots) coarse sums over all the training rows, sampled or not.

        Each column has its own rounding. With one, the covariance of two categories' totals over
        the rounds would count the rows that they share.
        """
        totals, rounding = np.zeros((len(self.scores), layout.n_slots), np.int64), self._rounding
        texts = set(layout.slot_columns[layout.category_slots].tolist())
        columns = [column for column in layout.precedence.tolist() if column in texts]
        for tree, (gradients, hessians) in enumerate(zip(*self._derivatives, strict=True)):
            by_row, per_step = (gradients, hessians, self.fingerprints), 1 / rounding.steps[tree]
            for number, column in enumerate(columns):
                key, sums = salt(rounding.key, tree, number), totals[tree, layout.offsets[column] :]
                _sum_by_bin(*by_row, key, per_step, self._columns[column], sums)
        return totals[:, layout.category_slots]

    def leaf_sums(self, leaves: Indices) -> Indices:
        """(leaves, 3): gradient and Hessian in units, and the number of rows."""
        # Rows outside the sample are numbered after the others, so that their sums can be left.
        for number, partition in enumerate(self._partitions):
            partition.label(leaves, number * len(leaves), self._leaves)
        sums = np.zeros((2 * len(leaves), 2), np.int64)
        _sum_by_leaf(*self._derivatives, 1 / self._rounding.units, self._leaves, sums)
        return np.column_stack([sums[: len(leaves)], self.sizes(leaves)])

    def _empty(self, n_nodes: int) -> Indices:
        """The slot to spare holds the total size of coarse gradients."""
        if n_nodes * self._grain.n_slots > MAX_WORDS:
            raise DataError(
                f"A level of the trees needs more sums than the limit of {MAX_WORDS:,}. Use fewer "
                "columns, bins or classes, or a smaller depth."
            )
        return np.empty((n_nodes, self._grain.n_slots + 1), np.int64)

    def _accumulate(self, nodes: Indices) -> None:
        places, build = nodes - self.first_node, self._histogrammer.build
        build(self._words, self._sampled, nodes, self.histograms, places, self._grain)


def _divide(chosen: NDArray[np.bool_]) -> list[NDArray[np.uint32]]:
    return [np.flatnonzero(side).astype(np.uint32) for side in (chosen, ~chosen)]


@kernel
def _rounded(gradient: float, hessian: float, key: np.uint64) -> tuple[np.int64, np.int64]:
    bits = mix(key)
    return (
        np.int64(np.floor(gradient + np.int64(bits >> np.uint64(32)) * 2.0**-32)),
        np.int64(np.floor(hessian + np.int64(np.uint32(bits)) * 2.0**-32)),
    )


@kernel
def _round_at_random(
    gradients: Floats,
    hessians: Floats,
    fingerprints: NDArray[np.uint64],
    key: np.uint64,
    per_unit: Floats,
    per_step: Floats,
    words: NDArray[np.int64],
    sizes: Indices,
) -> bool:
    """Unbiased rounding to whole steps. False if the precise sums might overflow."""
    g_unit, h_unit, g_step, h_step = per_unit[0], per_unit[1], per_step[0], per_step[1]
    g_units = h_units = steps = bulk = np.int64(0)
    for i in range(words.size):
        g, h = _rounded(gradients[i] * g_step, hessians[i] * h_step, fingerprints[i] ^ key)
        words[i] = (g << HESSIAN_BITS) + h
        steps += abs(g) + h
        g_size, h_size = abs(gradients[i]) * g_unit, hessians[i] * h_unit
        g_units += np.int64(g_size)
        h_units += np.int64(h_size)
        size = g_size + h_size
        bulk += np.int64(size if size < 2.0**61 else 2.0**61) >> 30
    sizes[0], sizes[1], sizes[2] = g_units, h_units, steps
    return bool(bulk < 2**31)


@kernel
def _subtract_siblings(
    above: NDArray[np.int64], parents: Indices, histograms: NDArray[np.int64], built: Indices
) -> None:
    for place in built:
        parent, one, other = above[parents[place // 2]], histograms[place], histograms[place ^ 1]
        for slot in range(parent.size):
            other[slot] = parent[slot] - one[slot]


@kernel
def _sum_by_bin(
    gradients: Floats,
    hessians: Floats,
    fingerprints: NDArray[np.uint64],
    key: np.uint64,
    per_step: Floats,
    bins: NDArray[np.uint8],
    sums: Indices,
) -> None:
    g_step, h_step = per_step[0], per_step[1]
    for i in range(bins.size):
        g, h = _rounded(gradients[i] * g_step, hessians[i] * h_step, fingerprints[i] ^ key)
        sums[bins[i]] += (g << HESSIAN_BITS) + h


@kernel
def _sum_by_leaf(
    gradients: Floats, hessians: Floats, per_unit: Floats, leaves: NDArray[np.uint32], sums: Indices
) -> None:
    g_unit, h_unit = per_unit[0], per_unit[1]
    for tree in range(leaves.shape[0]):
        for i in range(leaves.shape[1]):
            sums[leaves[tree, i], 0] += np.int64(np.rint(gradients[tree, i] * g_unit))
            sums[leaves[tree, i], 1] += np.int64(np.rint(hessians[tree, i] * h_unit))


@kernel
def _add_by_leaf(
    values: NDArray[np.float32], leaves: NDArray[np.uint32], scores: NDArray[np.float32]
) -> None:
    for i in range(scores.size):
        scores[i] += values[leaves[i]]
