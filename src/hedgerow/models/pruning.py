"""Removing the splits of grown trees that leave too few rows on one side.

The larger side takes the split's place, and the few rows go down it like any others.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.grower import Shape

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Pruner:
    """Prunes a `shape` whose rows are already partitioned, without partitioning them all again.

    A pruned leaf is made of `parts`: nodes of the partition. `split` is to divide some of those as
    some nodes of the grown trees were divided. `origins` has each pruned node's grown one.
    """

    def __init__(self, shape: Shape, split: Callable[[Indices, Indices], None]) -> None:
        self.shape, self.origins = shape, np.arange(len(shape))
        self.parts = self._owners = shape.leaves
        self._split, self._n_nodes = split, len(shape)
        self.has_pruned = False

    def by_leaf(self, of_parts: NDArray[Any]) -> NDArray[Any]:
        if not self.has_pruned:
            return of_parts
        sums = np.zeros((len(self.shape), *of_parts.shape[1:]), of_parts.dtype)
        np.add.at(sums, self._owners, of_parts)
        return sums[self.shape.leaves]

    def by_part(self, of_leaves: NDArray[Any]) -> NDArray[Any]:
        if not self.has_pruned:
            return of_leaves
        return of_leaves[self.shape.leaves.searchsorted(self._owners)]

    def prune(self, is_large: Flags) -> bool:
        """`is_large` is by node. Returns whether any split was removed."""
        if is_large[self.shape.n_trees :].all():
            return False
        self.shape, kept, destinations = _pruned(self.shape, is_large)
        self.origins, self.has_pruned = self.origins[kept], True
        parts, owners = self.parts, destinations[self._owners]
        while (go_on := self.shape.left[owners] >= 0).any():
            self._split(parts[go_on], self.origins[owners[go_on]])
            children = (self.shape.left[owners[go_on], None] + (0, 1)).ravel()
            parts = np.append(parts[~go_on], self._n_nodes + np.arange(len(children)))
            owners = np.append(owners[~go_on], children)
            self._n_nodes += len(children)
        self.parts, self._owners = parts, owners
        return True


def _pruned(shape: Shape, is_large: Flags) -> tuple[Shape, Indices, Indices]:
    """The new shape, each new node's old one, and the new node that each old one's rows reach."""
    left, successors = shape.left, np.arange(len(shape))
    for parents in reversed(shape.levels):
        large_left, large_right = is_large[left[parents]], is_large[left[parents] + 1]
        larger = successors[left[parents] + large_right]
        successors[parents] = np.where(large_left != large_right, larger, parents)
    is_kept = np.zeros(len(shape), bool)
    is_kept[shape.parents] = is_large[left[shape.parents]] & is_large[left[shape.parents] + 1]

    levels = [successors[: shape.n_trees]]
    while len(parents := levels[-1][is_kept[levels[-1]]]):
        levels.append(successors[(left[parents, None] + (0, 1)).ravel()])
    origins = np.concatenate(levels)
    pruned = Shape.of(shape.n_trees, is_kept[origins])

    splits = np.zeros(len(shape), bool)
    splits[origins] = is_kept[origins]
    destinations = np.arange(len(shape))
    for parents in shape.levels:
        above = destinations[parents]
        for side in (0, 1):
            below = pruned.left[above] + side
            destinations[left[parents] + side] = np.where(splits[parents], below, above)
    return pruned, origins, destinations
