"""Random forests, extra trees and single trees: one site's rows, and fitting a batch of trees.

Every result is a sum of integers over rows. A bootstrap is drawn by the rows' secret units. Without
one, rounding follows a row's content, and it does not matter how rows are divided among sites.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.fingerprint import digest, mix, mix_each, salt, uniform, with_labels
from hedgerow.models.losses import least_rate
from hedgerow.models.settings import ForestSettings
from hedgerow.models.target import Target
from hedgerow.models.trees.binning import Bins
from hedgerow.models.trees.grower import PrunedTrees, Pruner, SplitSource, TreeShape, grow_levels
from hedgerow.models.trees.histogram import NodeRows, Partition, RowNumbers
from hedgerow.models.trees.impurity import ImpurityCriterion
from hedgerow.models.trees.thresholds import (
    STEPS,
    BinRanks,
    Cuts,
    ForestContext,
    Frontier,
    Grids,
    Keys,
    LabelScale,
    NodeBatch,
    Orders,
    sum_candidates,
    times_drawn,
)
from hedgerow.models.trees.tree import Tree, assemble, making_many_trees
from hedgerow.native import in_parallel, kernel, spans

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_UNITS = 2.0**30  # in the mean weight, and in the labels' spread, for the leaves' precise sums
# How often a row is drawn, by 12 bits of its hash: the Poisson bootstrap (Oza and Russell, 2001).
_BOOTSTRAP = np.repeat(np.arange(7, dtype=np.uint8), [1507, 1507, 753, 251, 63, 13, 2])


class TrainingRows:
    """One site's rows, ready for any batch of trees.

    Args:
        context: The forest's settings, columns and scale.
        columns: (features, rows) bins.
        labels: A class's label is its number.
        weights: All positive.
        hashes: Of each row's features, which drive its stochastic rounding.
        units: The rows' secret keys, by which bootstraps are drawn.
        floor_weights: The integer weights by which effective rows are counted, if any.
    """

    def __init__(
        self,
        context: ForestContext,
        columns: NDArray[np.uint8],
        labels: Floats,
        weights: Floats,
        hashes: Keys,
        units: Keys,
        floor_weights: Indices | None = None,
    ) -> None:
        self.context, self.columns, self.units, scale = context, columns, units, context.scale
        self.floor_weights = floor_weights
        # Rows that differ only in their labels must not be rounded alike.
        self.hashes = with_labels(hashes, labels)
        self.scaled = np.column_stack(
            [weights / scale.mean_weight, (labels - scale.mean) / scale.spread]
        )

    def category_totals(self) -> Indices:
        """(sums, category slots), in quantisation steps."""
        context, layout, (weights, labels) = self.context, self.context.layout, self.scaled.T
        totals = np.zeros((context.n_sums, layout.n_slots), np.int64)
        columns = np.unique(layout.slot_columns[layout.category_slots])
        for field in range(context.n_sums if len(columns) else 0):
            shares = labels == field if context.n_classes else labels**field
            dither = uniform(self.hashes, salt("categories", context.settings.random_state, field))
            quantised = np.floor(STEPS * weights * shares + dither)
            for column in columns:
                sums = np.bincount(self.columns[column], quantised)
                totals[field, layout.offsets[column] :][: len(sums)] = sums
        return totals[:, layout.category_slots]


class TreeBatch:
    """One site's rows in some of a forest's trees, which grow together.

    Args:
        rows: Each tree takes its own bootstrap sample of these, if the settings say so.
        ranks: The order of each column's bins.
        trees: The trees' numbers in the forest.
        digest: A hash of all the sites' rows, which with the seed draws the nodes' columns. A
            coordinator that could repeat those draws would know what the split sums are.
        factors: The secret factors of leaves' precise sums, from keys that follow their paths.
    """

    def __init__(
        self,
        rows: TrainingRows,
        ranks: BinRanks,
        trees: range,
        digest: int,
        factors: Callable[[Keys], Floats] | None = None,
    ) -> None:
        self._rows, self._ranks, self._context, self._factors = rows, ranks, rows.context, factors
        settings = rows.context.settings
        self._trees = np.array(trees)
        self._keys = np.array([salt("tree", settings.random_state, digest, tree) for tree in trees])
        # A bootstrap leaves out a third of the rows, which must not leave a root too few.
        resamples = settings.resamples and rows.context.scale.rows >= 3 * settings.min_samples_leaf
        self._draws = _BOOTSTRAP if resamples else np.ones_like(_BOOTSTRAP)
        self._hashes = rows.units if resamples else rows.hashes
        scratch = np.empty(len(rows.hashes), np.uint32)
        self._partition = Partition.of_samples(
            [scratch[: _drawn(self._hashes, k, self._draws, scratch)].copy() for k in self._keys]
        )
        self._frontier = Frontier(rows.context.layout, self._keys)
        self._offered: list[tuple[NodeBatch, Grids, Orders]] = []
        self._shape, self._made = TreeShape(len(trees)), [np.empty(0, np.int64)]

    @property
    def level(self) -> range:
        """The newest nodes."""
        return range(self._frontier.first, len(self._partition.spans))

    def split_sums(self, batch: NodeBatch, orders: Orders) -> NDArray[np.int32]:
        """Each node's left-hand sums, with its candidates in its own order, then its totals."""
        context, rows, frontier = self._context, self._rows, self._frontier
        grids = frontier.grids(batch.nodes, context.n_columns, batch.n_cuts)
        self._offered.append((batch, grids, orders))
        sums = np.empty((len(batch.nodes), *context.sums_shape(batch.n_cuts)), np.int32)
        extents = self._partition.spans.take(batch.nodes, axis=0)
        node_keys = frontier.keys[batch.nodes - frontier.first]
        table = self._ranks.table

        def fill(these: slice) -> None:
            sum_candidates(
                rows.columns, rows.scaled, self._hashes, self._draws, self._partition.rows,
                self._keys, self._trees % len(table), table, context.layout.has_missing,
                extents[these], node_keys[these], batch.rounding[these], grids[these],
                orders[these], sums[these],
            )  # fmt: skip

        work = int((extents[:, 2] - extents[:, 1]).sum()) * context.n_columns + sums.size
        in_parallel(fill, spans(len(sums), at_least=max(1, len(sums) * (1 << 20) // work)))
        return sums

    def split(self, choices: Sequence[Indices]) -> tuple[Indices, Indices]:
        """Make the chosen splits, and return their nodes and packed `Cuts`.

        For each batch since the last splits, `choices` has places in its flat (nodes, candidates)
        entries. Of a node's places, which have equal sums, the first in canonical order is taken.
        """
        nodes, packed = [], []
        for (batch, grids, orders), places in zip(self._offered, choices, strict=True):
            owners, chosen = _first_chosen(orders, places)
            nodes.append(batch.nodes[owners])
            packed.append(self._frontier.cuts(grids, batch.n_cuts, owners, chosen).packed())
        self._offered = []
        parents = np.concatenate(nodes)
        rising = np.argsort(parents, kind="stable")
        parents, cuts = parents[rising], Cuts.unpacked(np.concatenate(packed)[rising])
        self.split_at(parents, cuts)
        self._frontier.descend(parents, cuts)
        return parents, self._made[-1]

    def split_at(self, parents: Indices, cuts: Cuts) -> None:
        self._made.append(cuts.packed())
        self._divide(parents, cuts)
        self._shape.split(parents)

    def gather(self, nodes: Indices, rounding: Floats) -> Iterator[NodeRows]:
        """These nodes' rows, with the quantised values that `split_sums` would add up."""
        own, sizes = self._rows, self._partition.sizes(nodes)
        rows, trees = self._partition.gather(nodes)
        bits, (weights, labels) = (
            mix_each(self._hashes[rows] ^ self._keys[trees]),
            own.scaled[rows].T,
        )
        weights = weights * self._draws[bits >> np.uint64(52)]
        fields = [np.floor(STEPS * weights + uniform(bits, salt("weight"))).astype(np.int64)]
        if n_classes := self._context.n_classes:
            fields = [fields[0] * (labels == k) for k in range(n_classes)]
        else:
            centres, steps = rounding.repeat(sizes, axis=0).T
            dither = uniform(bits + nodes.repeat(sizes).astype(np.uint64), salt("label"))
            fields.append(np.floor(weights * (labels - centres) / steps + dither).astype(np.int64))
        yield NodeRows(np.arange(len(nodes)), rows, sizes, fields, own.columns, own.floor_weights)

    def pruner(self) -> Pruner:
        """For the trees once they are grown."""
        made, numbers = np.concatenate(self._made), self._shape.split_numbers
        return Pruner(
            self._shape,
            lambda parts, nodes: self._divide(parts, Cuts.unpacked(made[numbers(nodes)])),
        )

    def weight_totals(self, nodes: Indices) -> Indices:
        return self._partition.weight_totals(nodes, self._rows.floor_weights)

    def leaf_sums(self, pruner: Pruner) -> tuple[Indices, Indices]:
        """Each pruned leaf's precise sums and rows, and each remaining split's packed `Cuts`."""
        rows, extents = self._rows, self._partition.spans[pruner.parts]
        per_unit = np.full(len(extents), _UNITS)
        if self._factors:  # in whole units, so that whole weights keep their exact ratio
            keys = self._path_keys()[pruner.origins[pruner.shape.leaves]]
            per_unit = np.rint(per_unit * pruner.by_part(self._factors(keys)))
        sums = np.zeros((len(extents), self._context.n_sums), np.int64)
        _sum_leaves(
            rows.scaled, self._hashes, self._draws, self._partition.rows, self._keys,
            bool(self._context.n_classes), extents, per_unit, sums,
        )  # fmt: skip
        sums = np.column_stack([sums, self._partition.sizes(pruner.parts)])
        kept = self._shape.kept_splits(pruner.shape, pruner.origins)
        return pruner.by_leaf(sums), np.concatenate(self._made)[kept]

    def _path_keys(self) -> Keys:
        """By node. A leaf that another job grows again has its key, and no other leaf has."""
        keys = self._keys
        for parents, made in zip(self._shape.levels, self._made[1:], strict=True):
            of_splits = mix_each(keys[parents] ^ mix_each(made.astype(np.uint64)))
            keys = np.append(keys, of_splits[:, None] + np.array([1, 2], np.uint64))
        return keys

    def _divide(self, nodes: Indices, cuts: Cuts) -> None:
        splits = self._ranks.splits(cuts, self._trees[self._partition.spans[nodes, 0]])
        self._partition.split(self._rows.columns, nodes, splits)


class ForestSource(SplitSource[list[NodeBatch], NDArray[Any], Indices], Protocol):
    """The rows of a batch of trees, wherever they are."""

    def max_noise(self, label_steps: Floats) -> Indices:
        """On sums of labels below the root, where a label of 1 is so many steps."""

    def finish(self, grown: TreeShape) -> PrunedTrees:
        """Prune the trees, and sum their leaves. A split is known by its packed `Cuts`."""


def fit_batch(
    source: ForestSource,
    context: ForestContext,
    ranks: BinRanks,
    trees: range,
    class_weights: Sequence[float],
) -> list[Tree]:
    """Grow these trees of a forest together.

    A leaf holds its mean label, the share of the second of two classes, or a vector of the shares
    of more.
    """
    criterion = ImpurityCriterion(context, class_weights, len(trees), source.max_noise)
    grown, gains = grow_levels(source, criterion, len(trees), context.settings.max_depth)
    shape, origins, leaf_sums, packed = source.finish(grown)
    rows = shape.add_up(leaf_sums[:, -1])
    of_leaves = _leaf_values(context, leaf_sums[:, : context.n_sums], class_weights)
    values = np.zeros((len(shape), *of_leaves.shape[1:]), np.float32)
    values[shape.leaves] = of_leaves

    parents, cuts = shape.parents, Cuts.unpacked(packed)
    # Where training met no missing value, one that comes later follows the larger side.
    left_is_larger = 2 * rows[shape.left[parents]] >= rows[parents]
    has_missing = context.layout.has_missing[cuts.column]
    cuts = cuts._replace(missing_left=np.where(has_missing, cuts.missing_left, left_is_larger))
    splits = ranks.splits(cuts, trees.start + shape.tree[parents])
    gains = gains[origins] * (shape.left >= 0)
    with making_many_trees():
        return assemble(shape, gains, splits, values, rows, context.features, context.bins)


def grow_forest(
    settings: ForestSettings,
    target: Target,
    features: Sequence[Feature],
    bins: Sequence[Bins],
    columns: NDArray[np.uint8],
    labels: Floats,
    weights: Floats,
    hashes: Keys,
    units: Keys,
    class_weights: Sequence[float] = (),
    floor_weights: Indices | None = None,
    leaf_rows: int = 1,
    prune: Callable[[TreeBatch, Pruner], None] = lambda _batch, _pruner: None,
) -> list[Tree]:
    """A forest on these rows alone. Every leaf but a lone root has `min_samples_leaf` of them.

    The rows are as for `TrainingRows`. `leaf_rows` is as in `LabelScale`, and `prune` removes any
    splits that the caller does not allow.
    """
    weight = math.fsum(weights)
    scale = LabelScale(len(labels), weight / len(labels))
    if not target.classes:
        mean = math.fsum(weights * labels) / weight
        spread = math.fsum(weights * np.abs(labels - mean)) / weight
        scale = LabelScale(scale.rows, scale.mean_weight, mean, spread or 1.0)
    context = ForestContext(settings, target, features, bins, replace(scale, leaf_rows=leaf_rows))
    rows = TrainingRows(
        context, np.ascontiguousarray(columns), labels, weights, hashes, units, floor_weights
    )
    ranks = BinRanks(context.layout, order_categories(context, rows.category_totals()))
    grown, key = [], digest(rows.hashes)
    for trees in context.tree_batches():
        source = _LocalSource(TreeBatch(rows, ranks, trees, key), context, prune)
        grown += fit_batch(source, context, ranks, trees, class_weights)
    return grown


class _LocalSource:
    """A `ForestSource` with nothing to hide, whose candidates stay in canonical order."""

    def __init__(
        self, trees: TreeBatch, context: ForestContext, prune: Callable[[TreeBatch, Pruner], None]
    ) -> None:
        self._trees, self._n_columns, self._prune = trees, context.n_columns, prune

    def split_sums(self, nodes: Indices, batches: list[NodeBatch]) -> Iterator[NDArray[np.int32]]:
        for batch in batches:
            order = np.arange(self._n_columns * batch.n_cuts, dtype=np.uint32)
            yield self._trees.split_sums(batch, np.tile(order, (len(batch.nodes), 1)))

    def split(self, choices: list[Indices]) -> None:
        self._trees.split(choices)

    def max_noise(self, label_steps: Floats) -> Indices:
        return np.zeros(len(label_steps), np.int64)

    def finish(self, grown: TreeShape) -> PrunedTrees:
        self._prune(self._trees, pruner := self._trees.pruner())
        return PrunedTrees(pruner.shape, pruner.origins, *self._trees.leaf_sums(pruner))


def order_categories(context: ForestContext, totals: Indices) -> Indices:
    """Sort by mean label, from the sum of every site's `TrainingRows.category_totals`."""
    weights = totals.sum(axis=0) if context.n_classes else totals[0]
    labels = totals[-context.n_orders :]
    # Centred, because the layout draws small categories towards zero.
    centres = labels.sum(axis=1, keepdims=True) / max(1, weights.sum())
    return context.layout.order_categories(labels - centres * weights, weights)


def _leaf_values(context: ForestContext, sums: Indices, class_weights: Sequence[float]) -> Floats:
    """A leaf with no weight takes the mean label, or equal shares."""
    if not context.n_classes:
        means = context.scale.mean + context.scale.spread * sums[:, 1] / np.maximum(sums[:, 0], 1)
        if context.target.task == "poisson":
            return np.maximum(means, least_rate(context.scale.mean))
        return means
    shares = sums * np.array(class_weights or [1.0])
    shares[~shares.any(axis=1)] = 1
    shares /= shares.sum(axis=1, keepdims=True)
    return shares if context.n_classes > 2 else shares[:, 1]


def _first_chosen(orders: Orders, places: Indices) -> tuple[Indices, Indices]:
    """The nodes that are to split, and the first candidate of each that is in a chosen entry."""
    is_chosen = np.zeros(orders.shape, bool)
    is_chosen.put(places, True)
    owners, chosen = np.flatnonzero(is_chosen.any(axis=1)), np.empty(len(orders), np.int64)
    _find_first(orders, is_chosen, owners, chosen)
    return owners, chosen[owners]


@kernel
def _find_first(orders: Orders, is_chosen: NDArray[np.bool_], nodes: Indices, out: Indices) -> None:
    for node in nodes:
        candidate = 0
        while not is_chosen[node, orders[node, candidate]]:
            candidate += 1
        out[node] = candidate


@kernel
def _drawn(hashes: Keys, key: np.uint64, draws: NDArray[np.uint8], rows: RowNumbers) -> int:
    count = 0
    for row in range(hashes.size):
        rows[count] = row
        count += times_drawn(mix(hashes[row] ^ key), draws) > 0
    return count


@kernel
def _sum_leaves(
    scaled: Floats,
    hashes: Keys,
    draws: NDArray[np.uint8],
    rows: RowNumbers,
    tree_keys: Keys,
    has_classes: bool,
    extents: Indices,
    per_unit: Floats,
    sums: Indices,
) -> None:
    for leaf in range(len(extents)):
        key = tree_keys[extents[leaf, 0]]
        for k in range(extents[leaf, 1], extents[leaf, 2]):
            row = rows[k]
            units = scaled[row, 0] * times_drawn(mix(hashes[row] ^ key), draws) * per_unit[leaf]
            sums[leaf, np.int64(scaled[row, 1]) if has_classes else 0] += np.int64(np.rint(units))
            if not has_classes:
                sums[leaf, 1] += np.int64(np.rint(units * scaled[row, 1]))
