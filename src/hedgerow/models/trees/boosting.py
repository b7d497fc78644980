"""Boosted trees on rows that are all in one process: growing them, and refitting their leaves.

The strategies in which sites share whole trees use these. Pooled training does not: it is joint
training with one site.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.errors import DataError
from hedgerow.models.losses import Loss
from hedgerow.models.trees.binning import Bins
from hedgerow.models.trees.candidates import HESSIAN_BITS, Layout, unpack
from hedgerow.models.trees.coarsening import BinCoarsening
from hedgerow.models.trees.gradients import (
    NO_LEAVES,
    HistogramTrees,
    Rounding,
    Shard,
    leaf_sums,
    node_totals,
    sum_histograms,
)
from hedgerow.models.trees.grower import Pruner
from hedgerow.models.trees.newton import (
    DIVERGED,
    Choice,
    GrownTrees,
    GrowthParams,
    SplitSums,
    grow,
    shrunk_values,
)
from hedgerow.models.trees.tree import Tree, assemble, shape_of
from hedgerow.native import in_parallel, kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# Shares of the gradients' total size: that many steps fill half a word, and units most of one.
_STEP, _UNIT = 2.0**-28, 2.0**-46
_BATCH_WORDS = 1 << 19


class Counting(Loss, frozen=True, tag="counting"):
    """Every Hessian is 1, so that a shard's histograms count its rows."""

    outputs: int

    @property
    def n_outputs(self) -> int:
        return self.outputs

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return np.zeros(scores.shape), np.ones(scores.shape)


class LocalBuilder:
    """Grows rounds of trees on one site's rows.

    No sum leaves the process, so gradients are quantised finely and rows are counted exactly: a
    candidate with too few rows on either side never reaches the criterion.

    Args:
        shards: The rows, with their present scores.
        counters: The same rows, under the loss `Counting` and with no weights but 0 and 1.
        layout: Of the histograms.
        features: The model's columns.
        bins: The bins of each.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        counters: Sequence[Shard],
        layout: Layout,
        features: Sequence[Feature],
        bins: Sequence[Bins],
    ) -> None:
        self._shards, self._counters = shards, counters
        self._layout, self._features, self._bins = layout, features, bins

    def grow(
        self,
        params: GrowthParams,
        rate: float,
        columns: Flags,
        subsample: float,
        key: np.uint64,
        spared: Sequence[int],
        prune: Callable[[HistogramTrees, Pruner], None],
    ) -> list[Tree]:
        """A tree for each output, with no statistics.

        Args:
            params: The trees' limits.
            rate: The learning rate.
            columns: Which columns the trees may use.
            subsample: The share of the rows that they learn from.
            key: Seeds the rounding, the subsample and the coarsening.
            spared: The columns that are never coarsened.
            prune: Removes any splits that the caller does not allow.
        """
        scales = self._scales()
        rounding = Rounding(key, scales.max(axis=0) * _UNIT, scales * _STEP, subsample)
        in_ones = Rounding(key, np.ones(2), np.ones(scales.shape), subsample)
        in_parallel(lambda shard: shard.start(NO_LEAVES, rounding), self._shards)
        in_parallel(lambda shard: shard.start(NO_LEAVES, in_ones), self._counters)
        is_rare = self._rare_categories(params.min_rows)
        order = self._category_order(is_rare)
        rows = HistogramTrees(
            self._shards, BinCoarsening(self._layout, columns, order, spared, key)
        )
        source = _LocalSource(rows, self._shards, self._counters, params.min_rows, is_rare)
        grown = grow(source, params, rounding.steps)

        prune(rows, pruner := rows.pruner())
        if pruner.has_pruned:
            grown = grown.pruned(pruner.shape, pruner.origins)
        splits = rows.splits_at(pruner.origins[pruner.shape.parents])
        sums = grown.shape.add_up(leaf_sums(self._shards, pruner))
        values = shrunk_values(grown, sums, rounding.units, params, rate)
        trees = assemble(
            grown.shape, grown.gains, splits, values, sums[:, 2], self._features, self._bins
        )
        return [tree.without_statistics() for tree in trees]

    def _scales(self) -> Floats:
        """(trees, 2): the power of two above the sum of absolute gradients, and of Hessians."""
        sizes = in_parallel(lambda shard: np.abs(shard.derivatives()).sum(axis=2).T, self._shards)
        return 2.0 ** np.maximum(np.frexp(np.sum(sizes, axis=0))[1], -200)

    def _rare_categories(self, min_rows: int) -> Flags:
        """(trees, slots). If such a category chose its own side, that would show its few rows'
        labels. So it goes in the middle of the order, and stays with the next one there."""
        counts, slots = sum_histograms(self._counters), self._layout.category_slots
        is_rare = np.zeros(counts.shape, bool)
        is_rare[:, slots] = counts[:, slots] < min_rows
        return is_rare

    def _category_order(self, is_rare: Flags) -> Indices:
        layout, histograms = self._layout, sum_histograms(self._shards)
        gradients, hessians = unpack(histograms[:, layout.category_slots])
        all_gradients, all_hessians = node_totals(histograms, np.arange(len(histograms)), layout)
        centred = gradients - hessians * (all_gradients / np.maximum(all_hessians, 1))[:, None]
        centred[is_rare[:, layout.category_slots]] = 0
        return layout.order_categories(centred.astype(np.int64), hessians)


class _LocalSource:
    """A `SplitSource` with nothing to hide, whose candidates stay in canonical order."""

    def __init__(
        self,
        rows: HistogramTrees,
        shards: Sequence[Shard],
        counters: Sequence[Shard],
        min_rows: int,
        is_rare: Flags,
    ) -> None:
        self._rows, self._shards, self._counters, self._min_rows = rows, shards, counters, min_rows
        slots, listing = rows.candidates.full.slots, rows.candidates.full.listing
        # Coarsening keeps every candidate that ends on a category, and in the same order.
        self._ends_on_rare = np.take_along_axis(is_rare, slots[:, listing.on_category], axis=1)

    def split_sums(self, nodes: Indices, totals: Indices | None) -> Iterator[SplitSums]:
        levels, sizes = self._rows.candidates, self._rows.sizes(nodes)
        if totals is not None:
            levels.coarsen(levels.halvings_for(sizes.mean()))
            for shards in (self._shards, self._counters):
                in_parallel(lambda shard: shard.descend(nodes, levels.level.bins), shards)
        candidates, counts = levels.level.candidates, sum_histograms(self._counters)
        (histograms, places), trees = self._rows.histograms(nodes), self._rows.shape.tree[nodes]
        per_batch = max(1, _BATCH_WORDS // max(len(candidates), 1))
        for first in range(0, len(nodes), per_batch):
            these = slice(first, first + per_batch)
            pairs = np.empty((len(nodes[these]), len(candidates)), np.int64)
            _screened_sums(
                histograms, counts, places[these], trees[these], candidates.slots,
                candidates.listing.runs, sizes[these], self._min_rows, pairs,
            )  # fmt: skip
            pairs[:, candidates.listing.on_category] *= ~self._ends_on_rare[trees[these]]
            both = np.column_stack(node_totals(histograms, places[these], candidates.layout))
            yield SplitSums(pairs, HESSIAN_BITS, candidates.groups, both, sizes[these])

    def split(self, choices: list[Choice]) -> None:
        nodes, places, left_is_larger = zip(*choices, strict=True)
        parents, chosen = np.array(nodes), np.array(list(map(min, places)))
        chosen = self._rows.candidates.in_full(chosen)
        splits = self._rows.split(parents, chosen, np.array(left_is_larger), None)
        in_parallel(lambda shard: shard.split(parents, splits), self._counters)


def sum_by_leaf(leaves: Indices, size: int, derivatives: Floats, units: Floats) -> Indices:
    """(size, 3) gradient and Hessian in units, and rows, from (2, rows) `derivatives`."""
    whole = np.rint(derivatives / units[:, None])
    if not np.abs(whole).sum() < 2.0**61:
        raise DataError(DIVERGED)
    sums = np.zeros((3, size), np.int64)
    for total, terms in zip(sums, (*whole.astype(np.int64), 1), strict=True):
        np.add.at(total, leaves, terms)
    return sums.T


def refit(
    tree: Tree, by_leaf: Indices, units: Floats, signs: Indices, params: GrowthParams, rate: float
) -> Tree:
    """The tree with new leaf values, from rows that did not all choose its splits.

    `by_leaf` has the sums of `sum_by_leaf`, which also give the nodes' sizes and gains. `signs` is
    each feature's monotone constraint.
    """
    shape, feature = shape_of(tree), np.array(tree.feature)
    sums = shape.add_up(by_leaf)
    gradients, hessians = (sums[:, :2] * units).T
    steps = params.penalty.value(gradients, hessians, -np.inf, np.inf)
    scores = steps**2 * (hessians + params.penalty.l2)
    gains, left = np.zeros(len(shape)), shape.left[shape.parents]
    gains[shape.parents] = np.maximum(scores[left] + scores[left + 1] - scores[shape.parents], 0)
    grown = GrownTrees(shape, [signs[feature[level]] for level in shape.levels], gains, sums[:, :2])
    values = np.where(feature < 0, shrunk_values(grown, sums, units, params, rate), tree.value)
    rows = sums[:, 2].astype(int)
    return replace(tree, value=values.tolist(), rows=rows.tolist(), gain=gains.tolist())


@kernel
def _screened_sums(
    histograms: Indices,
    counts: Indices,
    places: Indices,
    trees: Indices,
    slots: NDArray[np.uint32],
    runs: Indices,
    sizes: Indices,
    min_rows: int,
    pairs: Indices,
) -> None:
    """Left-hand sums, or 0 where a side has too few rows: the criterion never takes a split with
    nothing on its left."""
    for node in range(places.size):
        histogram, node_counts = histograms[places[node]], counts[places[node]]
        tree_slots, out, most_rows = slots[trees[node]], pairs[node], sizes[node] - min_rows
        for run in range(runs.size - 1):
            running = rows = 0
            for c in range(np.uint64(runs[run]), np.uint64(runs[run + 1])):
                running += histogram[tree_slots[c]]
                rows += node_counts[tree_slots[c]]
                out[c] = running if min_rows <= rows <= most_rows else 0
