"""Path-dependent TreeSHAP, for players that are columns or groups of columns.

Each leaf is a game of its own. For a player `j` with splits on the leaf's path, let `o[j]` say
whether the row follows them all, and `z[j]` be the product of the shares of training rows that did.
A coalition is worth the leaf's value, times `o[j]` for each member and `z[j]` for each other
player. The Shapley value of `j` is then the leaf's value times

    (o[j] - z[j]) * integral from 0 to 1 of: product over k != j of (z[k] + t * (o[k] - z[k])) dt

The integrand is a polynomial, so Gauss-Legendre quadrature is exact.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import finite
from hedgerow.models.trees.tree import Tree
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
_BLOCK_ROWS = 256
_BATCH_CELLS = 1 << 23  # nodes times rows


class Games(NamedTuple):
    """Game `g` is played at `leaves[g]`. For each `i` from `starts[g]` to `starts[g + 1]`, its
    Shapley values times `factors[i]` are added to the total `totals[i]`.

    If some players' `o` are hidden, the Shapley values are polynomials in those. A game then gives
    one monomial's coefficient, and `monomials` has a bit for each hidden player on the leaf's path,
    from the leaf upwards.
    """

    leaves: Indices
    monomials: Indices
    starts: Indices
    totals: Indices
    factors: Floats


class Paths:
    """All the nodes of some trees, in one sequence. A node also stands for the edge into it.

    A split on a feature that is not among the first `n_features` is another site's, and lets every
    row go both ways. `players` has each node's, by default its feature.

    Attributes:
        players: That of the split above each node.
        earlier: The nearest node above with the same player, or else the root.
    """

    def __init__(
        self, trees: Sequence[Tree], n_features: int, players: Indices | None = None
    ) -> None:
        lengths = np.array([len(tree.feature) for tree in trees], np.int64)
        feature = joined([tree.feature for tree in trees], np.int64)
        self.roots, self.tree_of = (
            np.cumsum(lengths) - lengths,
            np.arange(len(trees)).repeat(lengths),
        )
        self.leaves, splits = np.flatnonzero(feature < 0), np.flatnonzero(feature >= 0)
        self.left = np.full(len(feature), -1)
        self.left[splits] = 2 * np.arange(len(splits)) + 1 + self.tree_of[splits]
        self.parents = np.full(len(feature), -1)
        self.parents[self.left[splits]] = self.parents[self.left[splits] + 1] = splits
        by_split = feature if players is None else players
        self.players = np.where(self.parents < 0, -1, by_split[self.parents])
        self.earlier = _earlier(self.parents, self.players)
        self.batch_rows = max(1, _BATCH_CELLS // max(1, len(feature)))

        self._features = np.where(feature < n_features, feature, -1)
        self._thresholds = joined([tree.value for tree in trees], np.float32)
        self._missing_left = joined([tree.missing_left for tree in trees], bool)
        texts = joined([tree.left_categories for tree in trees], np.int64)
        texts += self.roots.repeat([len(tree.left_categories) for tree in trees])
        self._subsets = np.full(len(feature), -1)
        self._subsets[texts] = np.arange(len(texts))
        self._left_codes = np.zeros((len(texts), 256), bool)
        codes = [codes for tree in trees for codes in tree.left_categories.values()]
        self._left_codes[
            np.arange(len(texts)).repeat(list(map(len, codes))), joined(codes, int)
        ] = 1

        depth = max((tree.depth() for tree in trees), default=0)
        self._rules = np.zeros((depth // 2 + 2, 2, depth // 2 + 1))  # by their number of points
        for n in range(1, len(self._rules)):
            points, weights = np.polynomial.legendre.leggauss(n)
            self._rules[n, :, :n] = (points + 1) / 2, weights / 2

    def follows(self, columns: Sequence[NDArray[Any]], rows: slice) -> Flags:
        """(nodes, rows) `o`: whether a row follows all the splits above of the node's player."""
        return self._follow(columns, rows, self.earlier)

    def count(self, columns: Sequence[NDArray[Any]], rows: slice) -> Indices:
        """How many of the rows reach each node."""
        return np.count_nonzero(self._follow(columns, rows, self.parents), axis=1)

    def shares(self, sizes: NDArray[Any]) -> Floats:
        """Each node's `z`, from the nodes' sizes. Two empty children count as equal."""
        return _shares(self.left, self.earlier, sizes.astype(np.float64))

    def chances(self, sizes: NDArray[Any]) -> Floats:
        """Of reaching each node."""
        return _shares(self.left, self.parents, sizes.astype(np.float64))

    def shapley(
        self, games: Games, shares: Floats, follows: Flags, n_known: int, out: Floats
    ) -> None:
        """Add to (totals, players, rows) `out`. Players from `n_known` on are hidden."""
        _play(*games, self.parents, self.players, shares, follows, n_known, self._rules, out)

    def _follow(self, columns: Sequence[NDArray[Any]], rows: slice, above: Indices) -> Flags:
        values = np.empty((len(columns), rows.stop - rows.start), np.float32)
        for out, column in zip(values, columns, strict=True):
            out[:] = finite(column[rows])
        follows = np.ones((len(above), values.shape[1]), bool)
        _follow(
            values, self.left, above, self._features, self._thresholds, self._missing_left,
            self._subsets, self._left_codes, follows,
        )  # fmt: skip
        return follows


def joined(lists: Sequence[Any], dtype: Any) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(lists), dtype)


@kernel
def _earlier(parents: Indices, players: Indices) -> Indices:
    earlier = np.arange(len(parents))
    for node in range(len(parents)):
        while parents[earlier[node]] >= 0:
            earlier[node] = parents[earlier[node]]
            if players[earlier[node]] == players[node]:
                break
    return earlier


@kernel
def _shares(left: Indices, above: Indices, sizes: Floats) -> Floats:
    shares = np.ones(len(left))
    for first in left:
        if first >= 0:
            both = sizes[first] + sizes[first + 1]
            for child in (first, first + 1):
                shares[child] = shares[above[child]] * (sizes[child] / both if both else 0.5)
    return shares


@kernel
def _follow(
    values: NDArray[np.float32], left: Indices, above: Indices, features: Indices,
    thresholds: NDArray[np.float32], missing_left: Flags, subsets: Indices, left_codes: Flags,
    follows: Flags,
) -> None:  # fmt: skip
    for node in range(len(left)):
        if left[node] < 0:
            continue
        before, on_left, on_right = (
            follows[above[left[node]]], follows[left[node]], follows[left[node] + 1]
        )  # fmt: skip
        if features[node] < 0:
            for row in range(len(before)):
                on_left[row] = on_right[row] = before[row]
            continue
        column, subset = values[features[node]], subsets[node]
        for row in range(len(before)):
            value, goes_left = column[row], missing_left[node]
            if subset < 0 and not np.isnan(value):
                goes_left = value < thresholds[node]
            elif subset >= 0 and 0 <= value < 255:
                goes_left = left_codes[subset, int(value)]
            on_left[row], on_right[row] = before[row] & goes_left, before[row] & ~goes_left


@kernel
def _play(
    leaves: Indices, monomials: Indices, starts: Indices, totals: Indices, factors: Floats,
    parents: Indices, players: Indices, shares: Floats, follows: Flags, n_known: int,
    rules: Floats, out: Floats,
) -> None:  # fmt: skip
    longest, width = 2 * len(rules), min(_BLOCK_ROWS, out.shape[2])
    on_path, z = np.empty(longest, np.int64), np.empty(longest)
    o, values = np.empty((longest, width)), np.empty((longest, width))
    product = np.empty(width)
    for first in range(0, out.shape[2], _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, out.shape[2] - first)
        seen = np.full(out.shape[1], -1)
        for game in range(len(leaves)):
            node, monomial, n = leaves[game], monomials[game], 0
            while parents[node] >= 0:
                if seen[players[node]] != game:  # its lowest edge, which has the others' too
                    seen[players[node]], on_path[n], z[n] = game, players[node], shares[node]
                    if players[node] < n_known:
                        for row in range(n_rows):
                            o[n, row], values[n, row] = follows[node, first + row], 0
                    else:  # in a factor, the coefficient of `o` is its value at z = 0 and o = 1
                        for row in range(n_rows):
                            o[n, row], values[n, row] = monomial & 1, 0
                        z[n] *= 1 - (monomial & 1)
                        monomial >>= 1
                    n += 1
                node = parents[node]
            n_points = (n + 1) // 2
            for point in range(n_points):
                t = rules[n_points, 0, point]
                for row in range(n_rows):
                    product[row] = rules[n_points, 1, point]
                for j in range(n):
                    rest = z[j] * (1 - t)
                    for row in range(n_rows):
                        product[row] *= rest + t * o[j, row]
                for j in range(n):  # (o - z) over the player's own factor
                    if_not = -1 / (1 - t)
                    gap = (1 - z[j]) / (z[j] * (1 - t) + t) - if_not
                    for row in range(n_rows):
                        values[j, row] += product[row] * (if_not + gap * o[j, row])
            for at in range(starts[game], starts[game + 1]):
                for j in range(n):
                    total, factor = out[totals[at], on_path[j], first:], factors[at]
                    for row in range(n_rows):
                        total[row] += factor * values[j, row]
