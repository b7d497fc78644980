"""Growing a forest's trees from a source of sums, and from one table with no parties at all."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.fingerprint import digest
from hedgerow.models import losses
from hedgerow.models.binning import Bins
from hedgerow.models.forest.impurity import ImpuritySearch, StandSource
from hedgerow.models.forest.ladders import Cuts, Keys, Ranking
from hedgerow.models.forest.plot import Plot, Scale
from hedgerow.models.forest.stand import Batch, Sample, Stand
from hedgerow.models.grower import Growth, Shape, grow_levels
from hedgerow.models.pruning import Pruner
from hedgerow.models.settings import ForestSettings
from hedgerow.models.target import Target
from hedgerow.models.tree import Tree, assemble, making_many_trees

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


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
    leaf_rows: int = 1,
    prune: Callable[[Stand, Pruner], None] = lambda _stand, _pruner: None,
) -> list[Tree]:
    """Trees on these rows alone, whose weights must be positive. `columns` is (features, rows)
    bins. Every leaf but a lone root has at least `min_samples_leaf` of the rows."""
    weight = math.fsum(weights)
    scale = Scale(len(labels), weight / len(labels))
    if not target.classes:
        mean = math.fsum(weights * labels) / weight
        spread = math.fsum(weights * np.abs(labels - mean)) / weight
        scale = Scale(scale.rows, scale.mean_weight, mean, spread or 1.0)
    plot = Plot(settings, target, features, bins, replace(scale, leaf_rows=leaf_rows))
    sample = Sample(plot, np.ascontiguousarray(columns), labels, weights, hashes, units)
    ranking = Ranking(plot.layout, order_categories(plot, sample.category_totals()))
    grown, key = [], digest(sample.hashes)
    for trees in plot.stands():
        source = _OwnRows(Stand(sample, ranking, trees, key), plot, prune)
        grown += plant(source, plot, ranking, trees, class_weights)
    return grown


def plant(
    source: StandSource, plot: Plot, ranking: Ranking, trees: range, class_weights: Sequence[float]
) -> list[Tree]:
    """Grow one stand. A leaf holds its mean label, the share of the second of two classes, or a
    vector of the shares of more."""
    search = ImpuritySearch(source, plot, class_weights, len(trees))
    grown, gains = grow_levels(search, len(trees), plot.settings.max_depth)
    shape, origins, leaf_sums, packed = source.harvest(grown)
    rows = shape.add_up(leaf_sums[:, -1])
    of_leaves = _leaf_values(plot, leaf_sums[:, : plot.n_sums], class_weights)
    values = np.zeros((len(shape), *of_leaves.shape[1:]), np.float32)
    values[shape.leaves] = of_leaves

    parents, cuts = shape.parents, Cuts.unpacked(packed)
    # Where training met no missing value, one that comes later follows the larger side.
    left_is_larger = 2 * rows[shape.left[parents]] >= rows[parents]
    missing_left = np.where(plot.layout.has_missing[cuts.column], cuts.missing_left, left_is_larger)
    cuts = cuts._replace(missing_left=missing_left)
    splits = ranking.splits(cuts, trees.start + shape.tree[parents])
    growth = Growth(shape, [], gains[origins] * (shape.left >= 0), np.empty((0, 2)))
    with making_many_trees():
        return assemble(growth, splits, values, rows, plot.features, plot.bins)


def order_categories(plot: Plot, totals: Indices) -> Indices:
    """From the sum of every site's `Sample.category_totals`."""
    weights = totals.sum(axis=0) if plot.n_classes else totals[0]
    amounts = totals[-plot.n_orders :]
    # Centred, because the layout draws small categories towards zero.
    centres = amounts.sum(axis=1, keepdims=True) / max(1, weights.sum())
    return plot.layout.order_categories(amounts - centres * weights, weights)


def forest_loss(target: Target) -> losses.AnyLoss:
    if target.task == "multiclass":
        return losses.Vote(len(target.classes))
    if target.task == "binary":
        return losses.BinaryVote()
    return losses.MeanCount() if target.task == "poisson" else losses.Squared()


def _leaf_values(plot: Plot, sums: Indices, class_weights: Sequence[float]) -> Floats:
    """A leaf with no weight takes the mean label, or equal shares."""
    if not plot.n_classes:
        means = plot.scale.mean + plot.scale.spread * sums[:, 1] / np.maximum(sums[:, 0], 1)
        if plot.target.task == "poisson":
            return np.maximum(means, losses.least_rate(plot.scale.mean))
        return means
    shares = sums * np.array(class_weights or [1.0])
    shares[~shares.any(axis=1)] = 1
    shares /= shares.sum(axis=1, keepdims=True)
    return shares if plot.n_classes > 2 else shares[:, 1]


class _OwnRows:
    """A source with nothing to hide, whose candidates stay in canonical order."""

    def __init__(self, stand: Stand, plot: Plot, prune: Callable[[Stand, Pruner], None]) -> None:
        self._stand, self._n_columns, self._prune = stand, plot.n_columns, prune
        self.split = stand.split

    def bags(self, batches: list[Batch]) -> Iterator[NDArray[np.int32]]:
        for batch in batches:
            order = np.arange(self._n_columns * batch.n_cuts, dtype=np.uint32)
            yield self._stand.bags(batch, np.tile(order, (len(batch.nodes), 1)))

    def most_noise(self, case_steps: Floats) -> Indices:
        return np.zeros(len(case_steps), np.int64)

    def harvest(self, grown: Shape) -> tuple[Shape, Indices, Indices, Indices]:
        self._prune(self._stand, pruner := self._stand.pruner())
        return pruner.shape, pruner.origins, *self._stand.harvest(pruner)
