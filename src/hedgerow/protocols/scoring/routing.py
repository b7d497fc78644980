"""A site's factors of the terms of a tree model's score, for a few rows at little cost.

The terms are those of `label_led`: one for each split that the owner of the leaves does not own.
Leaves that are shared between two sites give two such sums.
"""

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.vertical.sealed import Part
from hedgerow.mpc.rings import Words
from hedgerow.native import kernel
from hedgerow.protocols.scoring.sealed import FlatTrees

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]
Values = NDArray[np.float32]


class Routing:
    """`leaves` has the site's share of each node's value."""

    def __init__(self, part: Part) -> None:
        trees, n_outputs = FlatTrees(part.outline), part.outline.n_outputs
        self.owners, self.leaves = trees.owners, trees.leaves(part)
        self._left = np.where(trees.owners < 0, -1, trees.left)
        sizes = np.diff([*trees.roots, len(trees.owners)])
        self._outputs, self._n_outputs = np.arange(len(sizes)).repeat(sizes) % n_outputs, n_outputs
        self._roots = trees.roots.reshape(-1, n_outputs)
        self._features, self._sets = np.full((2, len(trees.owners)), -1)
        self._thresholds = np.zeros(len(trees.owners), np.float32)
        self._missing_left = np.zeros(len(trees.owners), bool)
        sets: list[Flags] = []
        for node, split in trees.splits(part).items():
            self._features[node], self._thresholds[node] = split.feature, split.threshold
            self._missing_left[node] = split.missing_left
            if split.left_categories is not None:
                self._sets[node] = len(sets)
                sets.append(np.isin(np.arange(256), split.left_categories))
        self._categories = np.array(sets, bool).reshape(-1, 256)

    def terms(self, site: int) -> list[Indices]:
        """For each output, the nodes of the terms whose words that site has."""
        is_term = (self.owners >= 0) & (self.owners != site)
        return [np.flatnonzero(is_term & (self._outputs == k)) for k in range(self._n_outputs)]

    def __call__(self, encoded: Values) -> tuple[Flags, Words, Words]:
        """From finite (features, rows): (rows, nodes) bits and words, and (rows, outputs) sums of
        the roots' defaults."""
        shape = encoded.shape[1], len(self.owners)
        bits, words = np.zeros(shape, bool), np.zeros(shape, np.uint64)
        defaults = np.repeat(self.leaves[None], shape[0], axis=0)
        splits = self._features, self._thresholds, self._missing_left, self._sets, self._categories
        _route(np.ascontiguousarray(encoded.T), self._left, *splits, bits, words, defaults)
        return bits, words, defaults[:, self._roots].sum(axis=1)


@kernel
def _route(
    rows: Values,
    left: Indices,
    features: Indices,
    thresholds: Values,
    missing_left: Flags,
    sets: Indices,
    categories: Flags,
    bits: Flags,
    words: Words,
    defaults: Words,
) -> None:
    """Children follow their parents, so one pass goes down every tree, and one comes back up."""
    reaches, goes_left = np.ones(len(left), np.bool_), np.zeros(len(left), np.bool_)
    for row in range(len(rows)):
        for node in range(len(left)):
            child, is_own = left[node], features[node] >= 0
            if is_own:
                value = rows[row, features[node]]
                if np.isnan(value):
                    goes_left[node] = missing_left[node]
                elif sets[node] >= 0:
                    goes_left[node] = 0 <= value < 256 and categories[sets[node], int(value)]
                else:
                    goes_left[node] = value < thresholds[node]
            if child >= 0:
                bits[row, node] = reaches[child] = reaches[node] & (goes_left[node] | ~is_own)
                reaches[child + 1] = reaches[node] & ~goes_left[node]
        for node in range(len(left) - 1, -1, -1):
            child = left[node]
            if child >= 0:
                on_left, on_right = defaults[row, child], defaults[row, child + 1]
                defaults[row, node] = on_left if goes_left[node] else on_right
                if reaches[node]:
                    words[row, node] = on_left - on_right
