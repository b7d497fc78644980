"""A round of boosted trees, grown on rows that are all at hand.

No sum leaves the process, so gradients are rounded finely and rows are counted exactly: a
candidate with too few rows on either side never reaches the grower.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.models.binning import Bins
from hedgerow.models.boosting.shard import Rounding, Shard
from hedgerow.models.boosting.shrinkage import shrunk_values
from hedgerow.models.boosting.thinning import Halving, Thinning
from hedgerow.models.candidates import HESSIAN_BITS, Layout, Splits, unpack
from hedgerow.models.grower import Choice, Rules, Shape, grow
from hedgerow.models.losses import Loss
from hedgerow.models.pruning import Pruner
from hedgerow.models.splitting import Bags
from hedgerow.models.tree import Tree, assemble
from hedgerow.native import in_parallel, kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_NO_LEAVES = np.empty(0, np.float32)
_STEP, _UNIT = 2.0**-28, 2.0**-46  # of the total size: half a word's worth, and most of a word's
_BATCH_WORDS = 1 << 19


class Counting(Loss, frozen=True, tag="counting"):
    """Every Hessian is 1, so that a shard's histograms count its rows."""

    outputs: int

    @property
    def n_outputs(self) -> int:
        return self.outputs

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return np.zeros(scores.shape), np.ones(scores.shape)


class Soloist:
    """`counters` hold the same rows as `shards`, under the loss `Counting` and with no weights
    but 0 and 1."""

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
        rules: Rules,
        rate: float,
        columns: NDArray[np.bool_],
        subsample: float,
        key: np.uint64,
        spared: Sequence[int],
        prune: Callable[[Pruner], None],
    ) -> list[Tree]:
        """A tree for each output, fitted to the shards' present scores, with no statistics."""
        scales = self._scales()
        rounding = Rounding(key, scales.max(axis=0) * _UNIT, scales * _STEP, subsample)
        in_ones = Rounding(key, np.ones(2), np.ones(scales.shape), subsample)
        in_parallel(lambda shard: shard.start(_NO_LEAVES, rounding), self._shards)
        in_parallel(lambda shard: shard.start(_NO_LEAVES, in_ones), self._counters)
        is_rare = self._rare_categories(rules.min_rows)
        order = self._category_order(is_rare)
        thinning = Halving(self._layout, columns, order, spared, key)
        source = _OwnRows(self._shards, self._counters, thinning, rules.min_rows, is_rare)
        growth = grow(source, rules, rounding.steps)

        grown, splits = growth.shape, source.splits()

        def split_like(parts: Indices, nodes: Indices) -> None:
            for shard in self._shards:
                shard.split(parts, splits.take(grown.split_numbers(nodes)))

        prune(pruner := Pruner(grown, split_like))
        growth = growth.pruned(pruner.shape, pruner.origins)
        kept = splits.take(grown.split_numbers(pruner.origins[pruner.shape.parents]))
        by_shard = in_parallel(lambda shard: shard.leaf_sums(pruner.parts), self._shards)
        sums = growth.shape.add_up(pruner.by_leaf(np.sum(by_shard, axis=0)))
        values = shrunk_values(growth, sums, rounding.units, rules, rate)
        trees = assemble(growth, kept, values, sums[:, 2], self._features, self._bins)
        return [tree.without_statistics() for tree in trees]

    def _scales(self) -> Floats:
        """(trees, 2): the power of two above the total size of gradients, and of Hessians."""
        sizes = in_parallel(lambda shard: np.abs(shard.derivatives()).sum(axis=2).T, self._shards)
        return 2.0 ** np.maximum(np.frexp(np.sum(sizes, axis=0))[1], -200)

    def _rare_categories(self, min_rows: int) -> NDArray[np.bool_]:
        """(trees, slots). If such a category chose its own side, that would show its few rows'
        labels. So it goes in the middle of the order, and stays with the next one there."""
        counts, slots = _histograms(self._counters), self._layout.category_slots
        is_rare = np.zeros(counts.shape, bool)
        is_rare[:, slots] = counts[:, slots] < min_rows
        return is_rare

    def _category_order(self, is_rare: NDArray[np.bool_]) -> Indices:
        layout, histograms = self._layout, _histograms(self._shards)
        gradients, hessians = unpack(histograms[:, layout.category_slots])
        totals = _totals(histograms, layout)
        centred = gradients - hessians * (totals[:, :1] / np.maximum(totals[:, 1:], 1))
        centred[is_rare[:, layout.category_slots]] = 0
        return layout.order_categories(centred.astype(np.int64), hessians)


class _OwnRows:
    """The grower's source, for shards whose roots are built."""

    def __init__(
        self,
        shards: Sequence[Shard],
        counters: Sequence[Shard],
        thinning: Thinning,
        min_rows: int,
        is_rare: NDArray[np.bool_],
    ) -> None:
        self._shards, self._counters = shards, counters
        self._thinning, self._min_rows = thinning, min_rows
        slots, listing = thinning.full.slots, thinning.full.listing
        # Thinning keeps every candidate that ends on a category, and in the same order.
        self._ends_on_rare = np.take_along_axis(is_rare, slots[:, listing.on_category], axis=1)
        self._shape = Shape(len(slots))
        self._choices: list[Choice] = []

    def bags(self, nodes: Indices, totals: Indices | None) -> Iterator[Bags]:
        thinning, rows = self._thinning, np.sum([s.sizes(nodes) for s in self._shards], axis=0)
        if totals is not None:
            thinning.thin(thinning.halvings_for(rows.mean()))
            for shards in (self._shards, self._counters):
                in_parallel(lambda shard: shard.descend(nodes, thinning.level.grain), shards)
        candidates = thinning.level.candidates
        histograms, counts = _histograms(self._shards), _histograms(self._counters)
        per_batch = max(1, _BATCH_WORDS // max(len(candidates), 1))
        for first in range(0, len(nodes), per_batch):
            batch, sizes = nodes[first : first + per_batch], rows[first : first + per_batch]
            places, trees = batch - self._shards[0].first_node, self._shape.tree[batch]
            words = np.empty((len(batch), len(candidates)), np.int64)
            _screened_sums(
                histograms, counts, places, trees, candidates.slots, candidates.listing.runs,
                sizes, self._min_rows, words,
            )  # fmt: skip
            words[:, candidates.listing.on_category] *= ~self._ends_on_rare[trees]
            both = _totals(histograms, candidates.layout)[places]
            yield Bags(words, HESSIAN_BITS, candidates.groups, both, sizes)

    def split(self, choices: list[Choice]) -> None:
        firsts = self._thinning.in_full(np.array([min(choice.places) for choice in choices]))
        choices = [c._replace(places=[p]) for c, p in zip(choices, firsts.tolist(), strict=True)]
        parents, splits = np.array([choice.node for choice in choices]), self._splits(choices)
        for shards in (self._shards, self._counters):
            in_parallel(lambda shard: shard.split(parents, splits), shards)
        self._shape.split(parents)
        self._choices += choices

    def splits(self) -> Splits:
        """All so far, in the order made."""
        return self._splits(self._choices)

    def _splits(self, choices: list[Choice]) -> Splits:
        chosen = np.array([choice.places[0] for choice in choices], np.int64)
        trees = self._shape.tree[[choice.node for choice in choices]]
        left_is_larger = np.array([choice.left_is_larger for choice in choices], bool)
        return self._thinning.full.splits(chosen, trees, left_is_larger)


def _histograms(shards: Sequence[Shard]) -> NDArray[Any]:
    return sum((shard.histograms for shard in shards[1:]), shards[0].histograms)


def _totals(histograms: Indices, layout: Layout) -> Indices:
    """(nodes, 2) gradient and Hessian. Every row is in one slot of the first column."""
    return np.column_stack(unpack(histograms[:, : layout.sizes[0]].sum(axis=1)))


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
    words: Indices,
) -> None:
    """Left-hand sums, or 0 where a side has too few rows: the grower never takes a split with
    nothing on its left."""
    for node in range(places.size):
        histogram, its_counts = histograms[places[node]], counts[places[node]]
        its_slots, out, most_rows = slots[trees[node]], words[node], sizes[node] - min_rows
        for run in range(runs.size - 1):
            running = rows = 0
            for c in range(np.uint64(runs[run]), np.uint64(runs[run + 1])):
                running += histogram[its_slots[c]]
                rows += its_counts[its_slots[c]]
                out[c] = running if min_rows <= rows <= most_rows else 0
