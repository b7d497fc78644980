"""New leaf values for a boosted tree whose splits were chosen on other rows."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.errors import DataError
from hedgerow.models.boosting.shard import DIVERGED
from hedgerow.models.boosting.shrinkage import shrunk_values
from hedgerow.models.grower import Growth, Rules, Shape
from hedgerow.models.tree import Tree

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


def shape_of(tree: Tree) -> Shape:
    return Shape.of(1, np.array(tree.feature) >= 0)


def n_leaves(tree: Tree) -> int:
    return len(tree.feature) // 2 + 1


def numbered(tree: Tree) -> Tree:
    """The same splits, with each leaf's number for its value."""
    values = np.array(tree.value, float)
    values[np.array(tree.feature) < 0] = np.arange(n_leaves(tree))
    return replace(tree, value=values.tolist())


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
    tree: Tree, leaf_sums: Indices, units: Floats, signs: Indices, rules: Rules, rate: float
) -> Tree:
    """`signs` is each feature's monotone constraint. Node sizes and gains come with the sums."""
    shape, feature = shape_of(tree), np.array(tree.feature)
    sums = shape.add_up(leaf_sums)
    gradients, hessians = (sums[:, :2] * units).T
    steps = rules.penalty.value(gradients, hessians, -np.inf, np.inf)
    worth = steps**2 * (hessians + rules.penalty.l2)
    gains, left = np.zeros(len(shape)), shape.left[shape.parents]
    gains[shape.parents] = np.maximum(worth[left] + worth[left + 1] - worth[shape.parents], 0)
    growth = Growth(shape, [signs[feature[level]] for level in shape.levels], gains, sums[:, :2])
    values = np.where(feature < 0, shrunk_values(growth, sums, units, rules, rate), tree.value)
    rows = sums[:, 2].astype(int)
    return replace(tree, value=values.tolist(), rows=rows.tolist(), gain=gains.tolist())
