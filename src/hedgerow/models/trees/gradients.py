"""Boosting's work on rows: quantised gradient pairs, their histograms, and precise leaf sums.

Splits are chosen from gradients and Hessians that are stochastically rounded to a few steps and
packed into one 64-bit word. Leaf values come from a second, precise sum, in much finer units. This
is quantised training (Shi et al., 2022). Every result is a sum of integers over rows, so it does
not matter how the rows are divided among threads or sites.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix, salt, uniform
from hedgerow.errors import DataError
from hedgerow.models.losses import Loss
from hedgerow.models.trees.candidates import HESSIAN_BITS, Layout, Splits, grouped, unpack
from hedgerow.models.trees.coarsening import RoundCandidates
from hedgerow.models.trees.grower import Pruner, TreeShape
from hedgerow.models.trees.histogram import CoarseBins, HistogramBuilder, NodeRows, Partition
from hedgerow.models.trees.newton import DIVERGED
from hedgerow.native import in_parallel, kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
MAX_WORDS = 1_000_000_000  # in any one array
NO_LEAVES = np.empty(0, np.float32)
_NOTHING = np.empty((0, 0)), np.empty((0, 0))


@dataclass(frozen=True)
class Rounding:
    """How one round's gradients and Hessians become integers. Pairs are in that order.

    Attributes:
        key: Seeds the stochastic rounding and the subsample.
        units: (2,) for the leaves' precise sums.
        steps: (trees, 2) for the quantised sums in histograms.
        subsample: The share of the rows that the round learns from.
        light: A row of less weight has a quantised Hessian of at least one step. Equal rows round
            alike, so many light ones could otherwise all vanish, and never be split off.
    """

    key: np.uint64
    units: Floats
    steps: Floats
    subsample: float
    light: float = 0.0

    def is_sampled(self, row_units: NDArray[np.uint64]) -> Flags:
        # With the share in the key, two nearly equal shares do not differ by one person.
        return uniform(row_units, salt(self.key, "subsample", self.subsample)) < self.subsample

    def category_key(self, tree: int, number: int) -> np.uint64:
        """Seeds the rounding of the totals of the `number`th text column."""
        return salt(self.key, tree, number)

    def category_pairs(
        self, derivatives: Sequence[Floats], hashes: NDArray[np.uint64], tree: int, number: int
    ) -> Indices:
        """Each row's packed term in those totals."""
        pairs, key = np.empty(len(hashes), np.int64), self.category_key(tree, number)
        scales, sizes = (1 / self.units, 1 / self.steps[tree]), np.empty(3, np.int64)
        _quantise(derivatives[0], derivatives[1], hashes, key, *scales, pairs, sizes)
        return pairs


class Shard:
    """A block of rows that one thread works on, with their scores so far.

    A round calls `start`, then `split` and `descend` for each level, then `leaf_sums`.

    Args:
        columns: (features, rows) bins. Histograms read whole rows, so the shard keeps a
            transposed copy unless these are in Fortran order. That order halves the memory, and
            makes splitting slower.
        layout: Of the histograms.
        loss: Gives the gradients and Hessians. A round has a tree for each of its outputs.
        labels: As the loss takes them.
        weights: Rows of weight 0 are scored but never learnt from.
        fingerprints: Hashes of the rows' content, which drive their stochastic rounding.
        units: The rows' secret keys, by which subsamples are drawn.
        floor_weights: The integer weights by which effective rows are counted, if any.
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
        floor_weights: Indices | None = None,
    ) -> None:
        if loss.n_outputs * len(labels) > MAX_WORDS:
            raise DataError(
                f"Rows times classes come to more than the limit of {MAX_WORDS:,}. Use a sample "
                "of the rows, fewer classes, or a forest."
            )
        self.loss, self.labels, self.fingerprints = loss, labels, fingerprints
        self.weights = None if (weights == 1).all() else weights
        self.scores = np.zeros((loss.n_outputs, len(labels)), np.float32)
        self._columns, self._row_units, self._floor_weights = columns, units, floor_weights
        self._builder = HistogramBuilder(np.ascontiguousarray(columns.T), layout.sizes)
        self._learns = weights > 0
        self._rows = _divide(self._learns)
        self._pairs = np.empty(self.scores.shape, np.int64)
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
        """Quantise a new round's gradient pairs, and build its roots' histograms.

        First adds any `leaf_values` of the round before to the scores.

        Returns:
            For each tree, the (trees, 2) sums of absolute gradients and of Hessians in units, and
            the sum of both in steps.
        """
        if len(leaf_values):
            self.add(leaf_values)
        self._derivatives = _NOTHING  # so that two rounds' are never held at once
        self._rounding, self._derivatives = rounding, self.derivatives()
        n_trees = len(self.scores)
        sizes = np.empty((n_trees, 3), np.int64)
        for tree, (gradients, hessians) in enumerate(zip(*self._derivatives, strict=True)):
            fits = _quantise(
                gradients, hessians, self.fingerprints, salt(rounding.key, tree),
                1 / rounding.units, 1 / rounding.steps[tree], self._pairs[tree], sizes[tree],
            )  # fmt: skip
            if not fits:
                raise DataError(DIVERGED)
        if self.weights is not None and rounding.light:
            _raise_light_hessians(self._pairs, self.weights, rounding.light)
        rows = self._rows
        if rounding.subsample < 1:
            rows = _divide(self._learns & rounding.is_sampled(self._row_units))
        self._sampled = Partition(rows[0], n_trees)
        self._partitions = [self._sampled] + [Partition(rows[1], n_trees)] * bool(len(rows[1]))
        self.first_node = 0  # the node whose histogram is `histograms[0]`
        self._bins = self._builder.finest
        self.histograms = self._empty(n_trees)
        self._accumulate(np.arange(n_trees))
        return sizes[:, :2], sizes[:, 2]

    def add(self, leaf_values: NDArray[np.float32]) -> None:
        """Add the values of the leaves that were last summed to the scores."""
        _add_by_leaf(np.tile(leaf_values, 2), self._leaves.ravel(), self.scores.ravel())

    def replica(self) -> "Shard":
        """The same rows and the very same scores, to grow other trees on in the same thread."""
        replica = copy.copy(self)
        replica._pairs, replica._leaves = np.empty_like(self._pairs), np.empty_like(self._leaves)
        return replica

    def split(self, parents: Indices, splits: Splits) -> None:
        self._parents = parents
        for partition in self._partitions:
            partition.split(self._columns, parents, splits)

    def descend(self, nodes: Indices, bins: CoarseBins | None = None) -> None:
        """Build histograms for these children of the last splits, and for their siblings.

        Only the smaller sibling's rows are read: the other is the parent less that. The `bins` may
        only drop cuts that the level above had.
        """
        above, parents = self.histograms, self._parents - self.first_node
        if bins and bins is not self._bins:
            above, parents = bins.merge(self._bins, above, parents), np.arange(len(parents))
            self._bins = bins
        self.first_node = len(self._sampled.spans) - 2 * len(parents)
        self.histograms = self._empty(2 * len(parents))
        sizes = self.sizes(slice(self.first_node, None)).tolist()
        lefts = {(node - self.first_node) & ~1 for node in nodes.tolist()}
        smaller = np.array([left + (sizes[left + 1] < sizes[left]) for left in lefts])
        self._accumulate(smaller + self.first_node)
        _subtract_siblings(above, parents, self.histograms, smaller)

    def sizes(self, nodes: Indices | slice) -> Indices:
        return self._sampled.sizes(nodes)

    def weight_totals(self, nodes: Indices) -> Indices:
        return self._sampled.weight_totals(nodes, self._floor_weights)

    def gather(self, nodes: Indices) -> Iterator[NodeRows]:
        """These nodes' rows, with their quantised Hessians and gradients."""
        (rows, trees), places = self._sampled.gather(nodes), np.arange(len(nodes))
        fields = unpack(self._pairs[trees, rows])[::-1]
        yield NodeRows(places, rows, self.sizes(nodes), fields, self._columns, self._floor_weights)

    def category_totals(self, layout: Layout) -> Indices:
        """(trees, category slots) packed pairs over all the training rows, sampled or not.

        Each column has its own rounding. With one, the covariance of two categories' totals over
        the rounds would count the rows that they share.
        """
        totals, rounding = np.zeros((len(self.scores), layout.n_slots), np.int64), self._rounding
        texts = set(layout.slot_columns[layout.category_slots].tolist())
        columns = [column for column in layout.precedence.tolist() if column in texts]
        for tree, (gradients, hessians) in enumerate(zip(*self._derivatives, strict=True)):
            by_row, per_step = (gradients, hessians, self.fingerprints), 1 / rounding.steps[tree]
            for number, column in enumerate(columns):
                key = rounding.category_key(tree, number)
                sums = totals[tree, layout.offsets[column] :]
                _sum_by_bin(*by_row, key, per_step, self._columns[column], sums)
        return totals[:, layout.category_slots]

    def leaf_sums(self, leaves: Indices, factors: Floats) -> Indices:
        """(leaves, 3): gradient and Hessian in units, times each leaf's factor, and its rows."""
        # Rows outside the sample are numbered after the others, so that their sums can be left.
        for number, partition in enumerate(self._partitions):
            partition.label(leaves, number * len(leaves), self._leaves)
        sums = np.zeros((2 * len(leaves), 2), np.int64)
        per_unit = np.tile(factors, 2)[:, None] / self._rounding.units
        _sum_by_leaf(*self._derivatives, per_unit, self._leaves, sums)
        return np.column_stack([sums[: len(leaves)], self.sizes(leaves)])

    def _empty(self, n_nodes: int) -> Indices:
        """Histograms with an extra slot, for the sum of the absolute quantised gradients."""
        if n_nodes * self._bins.n_slots > MAX_WORDS:
            raise DataError(
                f"A level of the trees needs more sums than the limit of {MAX_WORDS:,}. Use fewer "
                "columns, bins or classes, or a smaller depth."
            )
        return np.empty((n_nodes, self._bins.n_slots + 1), np.int64)

    def _accumulate(self, nodes: Indices) -> None:
        places, build = nodes - self.first_node, self._builder.build
        build(self._pairs, self._sampled, nodes, self.histograms, places, self._bins)


class ParallelShard:
    """A `Shard` that grows several trees for each output, like XGBoost's `num_parallel_tree`.

    A replica is one tree for each output, on its own sample of rows, so tree `t` is output `t %
    outputs` of replica `t // outputs`. Nodes are numbered as in one `TreeShape` of all the trees,
    which therefore grow in the same round trips. Each replica keeps its own numbers too.
    """

    def __init__(self, shard: Shard, n_parallel: int) -> None:
        self._replicas = [shard.replica() for _ in range(n_parallel)]
        self._n_outputs = len(shard.scores)
        self._leaves = np.empty(0, np.int64)

    def start(
        self, leaf_values: NDArray[np.float32], rounding: Rounding
    ) -> tuple[Indices, Indices]:
        """Replicas share their gradients, so the sums in units come once, for each output."""
        if len(leaf_values):
            for replica, these, _ in self._by_replica(self._leaves):
                replica.add(leaf_values[these])
        started = [
            replica.start(
                leaf_values[:0], replace(rounding, key=salt(rounding.key, "lane", number))
            )
            for number, replica in enumerate(self._replicas)
        ]
        roots = np.arange(len(self._replicas) * self._n_outputs)
        self._replica_of, self._own_number = np.divmod(roots, self._n_outputs)
        self.first_node = 0
        self.histograms = np.concatenate([replica.histograms for replica in self._replicas])
        return started[0][0], np.concatenate([in_steps for _, in_steps in started])

    def split(self, parents: Indices, splits: Splits) -> None:
        children = np.empty((len(parents), 2), np.int64)
        for replica, these, own in self._by_replica(parents):
            replica.split(own, splits.take(these))
            n_nodes = np.count_nonzero(self._replica_of == self._replica_of[parents[these[0]]])
            children[these] = n_nodes + np.arange(2 * len(these)).reshape(-1, 2)
        self.first_node = len(self._replica_of)
        self._replica_of = np.append(self._replica_of, self._replica_of[parents].repeat(2))
        self._own_number = np.append(self._own_number, children)

    def descend(self, nodes: Indices, bins: None = None) -> None:
        shape = len(self._replica_of) - self.first_node, self.histograms.shape[1]
        self.histograms = np.empty(shape, np.int64)
        for replica, these, own in self._by_replica(nodes):
            replica.descend(own)
            self.histograms[nodes[these] - self.first_node] = replica.histograms[
                own - replica.first_node
            ]

    def sizes(self, nodes: Indices) -> Indices:
        sizes = np.empty(len(nodes), np.int64)
        for replica, these, own in self._by_replica(nodes):
            sizes[these] = replica.sizes(own)
        return sizes

    def weight_totals(self, nodes: Indices) -> Indices:
        sums = np.empty((len(nodes), 3), np.int64)
        for replica, these, own in self._by_replica(nodes):
            sums[these] = replica.weight_totals(own)
        return sums

    def gather(self, nodes: Indices) -> Iterator[NodeRows]:
        for replica, these, own in self._by_replica(nodes):
            yield from (rows._replace(places=these) for rows in replica.gather(own))

    def category_totals(self, layout: Layout) -> Indices:
        return self._replicas[0].category_totals(layout)

    def leaf_sums(self, leaves: Indices, factors: Floats) -> Indices:
        self._leaves, sums = leaves, np.empty((len(leaves), 3), np.int64)
        for replica, these, own in self._by_replica(leaves):
            sums[these] = replica.leaf_sums(own, factors[these])
        return sums

    def _by_replica(self, nodes: Indices) -> Iterator[tuple[Shard, Indices, Indices]]:
        """Each replica that has any of `nodes`, their places in that list, and its own numbers."""
        for number, these in grouped(self._replica_of[nodes]):
            yield self._replicas[number], these, self._own_number[nodes[these]]


def with_parallel_trees(shard: Shard, n_parallel: int) -> Shard:
    """What grows a round's trees on the shard, and adds them to its scores."""
    return shard if n_parallel == 1 else cast(Shard, ParallelShard(shard, n_parallel))


class HistogramTrees:
    """One round's trees on all the shards of a site, which have been started.

    A split is known by the number of its candidate in `candidates.full`.
    """

    def __init__(self, shards: Sequence[Shard], candidates: RoundCandidates) -> None:
        self._shards, self.candidates = shards, candidates
        self.shape = TreeShape(len(candidates.full.slots))
        self._chosen: list[int] = []  # by split
        self._left_is_larger: list[bool] = []

    def histograms(self, nodes: Indices) -> tuple[Indices, Indices]:
        """The newest level's histograms, and the place of each of these nodes among them."""
        return sum_histograms(self._shards), nodes - self._shards[0].first_node

    def sizes(self, nodes: Indices) -> Indices:
        first, *others = self._shards
        return sum((shard.sizes(nodes) for shard in others), first.sizes(nodes))

    def weight_totals(self, nodes: Indices) -> Indices:
        return np.sum([shard.weight_totals(nodes) for shard in self._shards], axis=0)

    def split(
        self, parents: Indices, chosen: Indices, left_is_larger: Flags, wanted: Indices | None
    ) -> Splits:
        """Divide these nodes' rows, and build histograms for any `wanted` children."""
        splits = self.candidates.full.splits(chosen, self.shape.tree[parents], left_is_larger)
        self._chosen += chosen.tolist()
        self._left_is_larger += left_is_larger.tolist()
        self.shape.split(parents)

        def advance(shard: Shard) -> None:
            shard.split(parents, splits)
            if wanted is not None:
                shard.descend(wanted, self.candidates.level.bins)

        in_parallel(advance, self._shards)
        return splits

    def splits_at(self, nodes: Indices) -> Splits:
        """The splits that were made at these nodes."""
        numbers = self.shape.split_numbers(nodes)
        chosen = np.array(self._chosen, np.int64)[numbers]
        left_is_larger = np.array(self._left_is_larger, bool)[numbers]
        return self.candidates.full.splits(chosen, self.shape.tree[nodes], left_is_larger)

    def pruner(self) -> Pruner:
        """For the trees once they are grown."""

        def split_like(parts: Indices, nodes: Indices) -> None:
            splits = self.splits_at(nodes)
            for shard in self._shards:
                shard.split(parts, splits)

        return Pruner(self.shape, split_like)

    def kept_splits(self, pruner: Pruner) -> Indices:
        """The candidate of each split that is left after pruning."""
        kept = self.shape.kept_splits(pruner.shape, pruner.origins)
        return np.array(self._chosen, np.int64)[kept]


def leaf_sums(shards: Sequence[Shard], pruner: Pruner, factors: Floats | float = 1.0) -> Indices:
    """`Shard.leaf_sums` of the pruned leaves, over all the shards."""
    by_part = pruner.by_part(np.broadcast_to(factors, len(pruner.shape.leaves)))
    by_shard = in_parallel(lambda shard: shard.leaf_sums(pruner.parts, by_part), shards)
    return pruner.by_leaf(np.sum(by_shard, axis=0))


def sum_histograms(shards: Sequence[Shard]) -> Indices:
    return sum((shard.histograms for shard in shards[1:]), shards[0].histograms)


def node_totals(histograms: Indices, places: Indices, layout: Layout) -> tuple[Indices, Indices]:
    """Some nodes' gradients and Hessians. Every row is in one slot of the first column."""
    return unpack(histograms[places, : layout.sizes[0]].sum(axis=1))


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
def _quantise(
    gradients: Floats,
    hessians: Floats,
    fingerprints: NDArray[np.uint64],
    key: np.uint64,
    per_unit: Floats,
    per_step: Floats,
    pairs: NDArray[np.int64],
    sizes: Indices,
) -> bool:
    """Stochastic rounding to whole steps. Returns False if the precise sums might overflow."""
    g_unit, h_unit, g_step, h_step = per_unit[0], per_unit[1], per_step[0], per_step[1]
    g_units = h_units = steps = bulk = np.int64(0)
    for i in range(pairs.size):
        g, h = _rounded(gradients[i] * g_step, hessians[i] * h_step, fingerprints[i] ^ key)
        pairs[i] = (g << HESSIAN_BITS) + h
        steps += abs(g) + h
        g_size, h_size = abs(gradients[i]) * g_unit, hessians[i] * h_unit
        g_units += np.int64(g_size)
        h_units += np.int64(h_size)
        size = g_size + h_size
        bulk += np.int64(size if size < 2.0**61 else 2.0**61) >> 30
    sizes[0], sizes[1], sizes[2] = g_units, h_units, steps
    return bool(bulk < 2**31)


@kernel
def _raise_light_hessians(pairs: Indices, weights: Floats, light: float) -> None:
    for of_tree in pairs:
        for i in range(weights.size):
            of_tree[i] += (weights[i] < light) & (of_tree[i] & ((1 << HESSIAN_BITS) - 1) == 0)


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
    for tree in range(leaves.shape[0]):
        for i in range(leaves.shape[1]):
            leaf = leaves[tree, i]
            sums[leaf, 0] += np.int64(np.rint(gradients[tree, i] * per_unit[leaf, 0]))
            sums[leaf, 1] += np.int64(np.rint(hessians[tree, i] * per_unit[leaf, 1]))


@kernel
def _add_by_leaf(
    values: NDArray[np.float32], leaves: NDArray[np.uint32], scores: NDArray[np.float32]
) -> None:
    for i in range(scores.size):
        scores[i] += values[leaves[i]]
