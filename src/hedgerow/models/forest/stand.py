"""A site's rows in a stand: some of a forest's trees, which grow together.

Every result is a sum of integers over rows. A bootstrap is drawn by the rows' secret units. Without
one, rounding follows a row's content, and it does not matter how rows are divided among sites.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix, salt, uniform, with_labels
from hedgerow.models.forest.ladder_sums import STEPS, Orders, fill_bags, times_drawn
from hedgerow.models.forest.ladders import Cuts, Frontier, Keys, Ladders, Ranking
from hedgerow.models.forest.plot import Plot
from hedgerow.models.grower import Shape
from hedgerow.models.partition import Partition, RowNumbers
from hedgerow.models.pruning import Pruner
from hedgerow.native import in_parallel, kernel, spans

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_UNITS = 2.0**30  # in the mean weight, and in the labels' spread, for the leaves' precise sums
# How often a row is drawn, by 12 bits of its hash: Poisson's law, with a mean of 1.
_BOOTSTRAP = np.repeat(np.arange(7, dtype=np.uint8), [1507, 1507, 753, 251, 63, 13, 2])


class Batch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nodes of one level whose bags have one shape."""

    nodes: np.ndarray
    n_cuts: Annotated[int, msgspec.Meta(ge=2)]
    bits: Literal[16, 32]  # enough for any of the sums
    rounding: np.ndarray  # (nodes, 2): the labels' centre and step; no rows for a classifier


class Sample:
    """Training rows. `columns` is (features, rows) bins, and a class's label is its number."""

    def __init__(
        self,
        plot: Plot,
        columns: NDArray[np.uint8],
        labels: Floats,
        weights: Floats,
        hashes: Keys,
        units: Keys,
    ) -> None:
        self.plot, self.columns, self.units, scale = plot, columns, units, plot.scale
        # Rows that differ only in their labels must not be rounded alike.
        self.hashes = with_labels(hashes, labels)
        self.cases = np.column_stack(
            [weights / scale.mean_weight, (labels - scale.mean) / scale.spread]
        )

    def category_totals(self) -> Indices:
        """(sums, category slots), in coarse steps."""
        plot, layout, (weights, labels) = self.plot, self.plot.layout, self.cases.T
        totals = np.zeros((plot.n_sums, layout.n_slots), np.int64)
        columns = np.unique(layout.slot_columns[layout.category_slots])
        for lane in range(plot.n_sums if len(columns) else 0):
            shares = labels == lane if plot.n_classes else labels**lane
            dither = uniform(self.hashes, salt("categories", plot.settings.random_state, lane))
            coarse = np.floor(STEPS * weights * shares + dither)
            for column in columns:
                sums = np.bincount(self.columns[column], coarse)
                totals[lane, layout.offsets[column] :][: len(sums)] = sums
        return totals[:, layout.category_slots]


class Stand:
    def __init__(self, sample: Sample, ranking: Ranking, trees: range, digest: int) -> None:
        """Nodes' columns follow from the seed and the `digest` of all the rows. A coordinator that
        could repeat those draws would know what a bag holds."""
        self._sample, self._ranking, self._plot = sample, ranking, sample.plot
        settings = sample.plot.settings
        self._trees = np.array(trees)
        self._keys = np.array([salt("tree", settings.random_state, digest, tree) for tree in trees])
        # A bootstrap leaves out a third of the rows, which must not leave a root too few.
        resamples = settings.resamples and sample.plot.scale.rows >= 3 * settings.min_samples_leaf
        self._draws = _BOOTSTRAP if resamples else np.ones_like(_BOOTSTRAP)
        self._hashes = sample.units if resamples else sample.hashes
        scratch = np.empty(len(sample.hashes), np.uint32)
        self._partition = Partition.of_samples(
            [scratch[: _drawn(self._hashes, k, self._draws, scratch)].copy() for k in self._keys]
        )
        self._frontier = Frontier(sample.plot.layout, self._keys)
        self._offered: list[tuple[Batch, Ladders, Orders]] = []
        self._shape, self._made = Shape(len(trees)), [np.empty(0, np.int64)]

    @property
    def level(self) -> range:
        """The newest nodes."""
        return range(self._frontier.first, len(self._partition.spans))

    @property
    def last_splits(self) -> tuple[Indices, Indices]:
        """Their nodes, and their packed cuts."""
        return self._shape.levels[-1], self._made[-1]

    def bags(self, batch: Batch, orders: Orders) -> NDArray[np.int32]:
        """Each node's left-hand sums, with its candidates in its own order, then its tallies."""
        plot, sample, frontier = self._plot, self._sample, self._frontier
        ladders = frontier.ladders(batch.nodes, plot.n_columns, batch.n_cuts)
        self._offered.append((batch, ladders, orders))
        bags = np.empty((len(batch.nodes), *plot.bag_shape(batch.n_cuts)), np.int32)
        extents = self._partition.spans.take(batch.nodes, axis=0)
        node_keys = frontier.keys[batch.nodes - frontier.first]
        table = self._ranking.table

        def fill(these: slice) -> None:
            fill_bags(
                sample.columns, sample.cases, self._hashes, self._draws, self._partition.rows,
                self._keys, self._trees % len(table), table, plot.layout.has_missing,
                extents[these], node_keys[these], batch.rounding[these], ladders[these],
                orders[these], bags[these],
            )  # fmt: skip

        work = int((extents[:, 2] - extents[:, 1]).sum()) * plot.n_columns + bags.size
        in_parallel(fill, spans(len(bags), at_least=max(1, len(bags) * (1 << 20) // work)))
        return bags

    def split(self, picks: Sequence[Indices]) -> None:
        """For each batch since the last splits, places in its flat (nodes, candidates) bags.

        Of a node's places, which have equal sums, the first in canonical order is taken.
        """
        nodes, words = [], []
        for (batch, ladders, orders), places in zip(self._offered, picks, strict=True):
            owners, chosen = _first_picked(orders, places)
            nodes.append(batch.nodes[owners])
            words.append(self._frontier.cuts(ladders, batch.n_cuts, owners, chosen).packed())
        self._offered = []
        parents = np.concatenate(nodes)
        rising = np.argsort(parents, kind="stable")
        self._made.append(np.concatenate(words)[rising])
        parents, cuts = parents[rising], Cuts.unpacked(self._made[-1])
        self._divide(parents, cuts)
        self._frontier.descend(parents, cuts)
        self._shape.split(parents)

    def pruner(self) -> Pruner:
        """For the trees once they are grown."""
        made, numbers = np.concatenate(self._made), self._shape.split_numbers
        return Pruner(
            self._shape,
            lambda parts, nodes: self._divide(parts, Cuts.unpacked(made[numbers(nodes)])),
        )

    def weighed(self, nodes: Indices, steps: Indices | None) -> Indices:
        return self._partition.weighed(nodes, steps)

    def harvest(self, pruner: Pruner) -> tuple[Indices, Indices]:
        """Each leaf's precise sums and rows, and each split's cut."""
        sample, extents = self._sample, self._partition.spans[pruner.parts]
        sums = np.zeros((len(extents), self._plot.n_sums), np.int64)
        _sum_leaves(
            sample.cases, self._hashes, self._draws, self._partition.rows, self._keys,
            bool(self._plot.n_classes), extents, sums,
        )  # fmt: skip
        sums = np.column_stack([sums, self._partition.sizes(pruner.parts)])
        kept = self._shape.split_numbers(pruner.origins[pruner.shape.parents])
        return pruner.by_leaf(sums), np.concatenate(self._made)[kept]

    def _divide(self, nodes: Indices, cuts: Cuts) -> None:
        splits = self._ranking.splits(cuts, self._trees[self._partition.spans[nodes, 0]])
        self._partition.split(self._sample.columns, nodes, splits)


def _first_picked(orders: Orders, places: Indices) -> tuple[Indices, Indices]:
    """The nodes that have a pick, and the first candidate of each that is in a picked line."""
    is_picked = np.zeros(orders.shape, bool)
    is_picked.put(places, True)
    owners, chosen = np.flatnonzero(is_picked.any(axis=1)), np.empty(len(orders), np.int64)
    _find_first(orders, is_picked, owners, chosen)
    return owners, chosen[owners]


@kernel
def _find_first(orders: Orders, is_picked: NDArray[np.bool_], nodes: Indices, out: Indices) -> None:
    for node in nodes:
        candidate = 0
        while not is_picked[node, orders[node, candidate]]:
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
    cases: Floats,
    hashes: Keys,
    draws: NDArray[np.uint8],
    rows: RowNumbers,
    tree_keys: Keys,
    has_classes: bool,
    extents: Indices,
    sums: Indices,
) -> None:
    for leaf in range(len(extents)):
        key = tree_keys[extents[leaf, 0]]
        for k in range(extents[leaf, 1], extents[leaf, 2]):
            row = rows[k]
            units = cases[row, 0] * times_drawn(mix(hashes[row] ^ key), draws) * _UNITS
            sums[leaf, np.int64(cases[row, 1]) if has_classes else 0] += np.int64(np.rint(units))
            if not has_classes:
                sums[leaf, 1] += np.int64(np.rint(units * cases[row, 1]))
