"""Removing the splits of grown trees that leave too few rows on one side.

The larger side takes the split's place, and the few rows go down it like any others.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.grower import Shape
from hedgerow.native import kernel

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
        kept, is_split, destinations = _pruned(self.shape.left, self.shape.n_trees, is_large)
        self.shape = Shape.of(self.shape.n_trees, is_split)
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


@kernel
def _pruned(left: Indices, n_trees: int, is_large: Flags) -> tuple[Indices, Flags, Indices]:
    """Each new node's old one, whether it is split, and the new node that each old one's rows
    reach. `left` is each old node's left child."""
    origins, destinations = np.arange(left.size), np.full(left.size, -1)
    is_split, n_nodes, new = np.zeros(left.size, np.bool_), n_trees, 0
    while new < n_nodes:
        old = origins[new]
        destinations[old] = new
        while left[old] >= 0 and is_large[left[old]] != is_large[left[old] + 1]:
            old = left[old] + is_large[left[old] + 1]
        origins[new] = old
        if left[old] >= 0 and is_large[left[old]]:
            is_split[new], origins[n_nodes], origins[n_nodes + 1] = True, left[old], left[old] + 1
            n_nodes += 2
        new += 1
    for old in range(left.size):  # parents come before their children
        for child in range(left[old], left[old] + 2 * (left[old] >= 0)):
            if destinations[child] < 0:
                destinations[child] = destinations[old]
    return origins[:n_nodes], is_split[:n_nodes], destinations
