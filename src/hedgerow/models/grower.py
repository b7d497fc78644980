"""The one tree grower. It asks a source for candidate sums and tells it the splits.

Several trees grow together, a level at a time. Their nodes share one numbering: the roots, then
each split's left and right child, in the order that the splits were made.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.losses import Loss
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.splitting import Bags, Best, Penalty, find_best

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rules:
    max_depth: int
    min_rows: int
    penalty: Penalty
    max_step: float
    min_hessian: float

    @classmethod
    def of(cls, settings: BoostingSettings, loss: Loss, mean_weight: float) -> "Rules":
        penalty = Penalty(settings.l1_regularization, settings.l2_regularization)
        # Among rows that are fitted well, one that is not has the Hessian of twenty. Without this
        # bound, many splits would be spent on such rows, only to be pruned.
        floor = settings.min_samples_leaf // 5 * (loss.max_hessian or 0) * mean_weight
        return cls(settings.max_depth, settings.min_samples_leaf, penalty, loss.max_step, floor)


class Choice(NamedTuple):
    """A split, as places in its node's bag. They have equal sums, and the source picks one."""

    node: int
    places: list[int]
    left_is_larger: bool


class Source(Protocol):
    def bags(self, nodes: Indices, totals: Indices | None, /) -> Iterable[Bags]:
        """These nodes' bags, in order, in any number of batches. Past the roots, the largest
        come first, and the grower already knows each node's (gradient, Hessian) totals."""

    def split(self, choices: list[Choice]) -> None: ...


class Shape:
    """Which node of which tree is whose child. Anyone who hears the splits can keep one."""

    def __init__(self, n_trees: int) -> None:
        self.n_trees = n_trees
        self.tree = np.arange(n_trees)  # by node
        self.levels: list[Indices] = []  # the nodes that were split
        self.left = np.full(n_trees, -1)  # each node's left child, or -1; the right is the next

    @classmethod
    def of(cls, n_trees: int, is_split: NDArray[np.bool_]) -> "Shape":
        shape, level = cls(n_trees), np.arange(n_trees)
        while is_split[level].any():
            level = shape.split(level[is_split[level]])
        return shape

    def __len__(self) -> int:
        return len(self.tree)

    def split_numbers(self, nodes: Indices) -> Indices:
        """These nodes' places among the `parents`."""
        return (self.left[nodes] - self.n_trees) // 2

    def split(self, nodes: Indices) -> Indices:
        """Add children, and return their numbers."""
        children = np.arange(len(self), len(self) + 2 * len(nodes))
        self.left[nodes] = children[::2]
        self.left = np.concatenate([self.left, np.full(len(children), -1)])
        self.tree = np.concatenate([self.tree, self.tree[nodes].repeat(2)])
        self.levels.append(nodes)
        return children

    @property
    def parents(self) -> Indices:
        return np.concatenate([np.empty(0, np.int64), *self.levels])

    @property
    def leaves(self) -> Indices:
        return np.flatnonzero(self.left < 0)

    def by_tree(self) -> list[Indices]:
        """Each tree's nodes, in order."""
        if self.n_trees == 1:
            return [np.arange(len(self))]
        nodes = np.argsort(self.tree, kind="stable")
        return np.split(nodes, np.cumsum(np.bincount(self.tree))[:-1])

    def add_up(self, of_leaves: Indices) -> Floats:
        """Every node's sums, from a row for each leaf."""
        sums, left = np.zeros((len(self), *of_leaves.shape[1:])), self.left
        sums[self.leaves] = of_leaves
        for nodes in reversed(self.levels):
            sums[nodes] = sums[left[nodes]] + sums[left[nodes] + 1]
        return sums


@dataclass(frozen=True)
class Growth:
    shape: Shape
    signs: list[Indices]  # for each level, each split's monotone constraint
    gains: Floats  # by node
    sums: Floats  # (nodes, 2): coarse gradient and Hessian

    def pruned(self, shape: Shape, origins: Indices) -> "Growth":
        """`origins` has the number here of each node of `shape`."""
        if shape is self.shape:
            return self
        signs = np.concatenate(self.signs)
        by_level = [signs[self.shape.split_numbers(origins[level])] for level in shape.levels]
        return Growth(shape, by_level, self.gains[origins] * (shape.left >= 0), self.sums[origins])


class Search(Protocol):
    """How a kind of model scores splits, and which nodes it finds worth a look."""

    def split(self, shape: Shape, nodes: Indices) -> tuple[Indices, Floats]:
        """Split those of `nodes` that gain by it. Returns them in rising order, and their gains."""

    def promising(self, shape: Shape, children: Indices) -> Indices:
        """Those children of the last splits that might split in turn."""


def grow_levels(search: Search, n_trees: int, max_depth: int) -> tuple[Shape, Floats]:
    """The trees' shape, and each node's gain."""
    shape, nodes = Shape(n_trees), np.arange(n_trees)
    gains = [np.empty(0)]
    for _ in range(max_depth):
        parents, level_gains = search.split(shape, nodes)
        if not len(parents):
            break
        gains.append(level_gains)
        nodes = search.promising(shape, shape.split(parents))
        if not len(nodes):
            break
    by_node = np.zeros(len(shape))
    by_node[shape.parents] = np.concatenate(gains)
    return shape, by_node


def grow(source: Source, rules: Rules, steps: Floats) -> Growth:
    """Grow one tree for each row of `steps`: the sizes of a gradient step and a Hessian step."""
    search = _NewtonSearch(source, rules, steps)
    shape, gains = grow_levels(search, len(steps), rules.max_depth)
    return Growth(shape, search.signs, gains, np.concatenate(search.sums))


class _NewtonSearch:
    """Scores splits by gradients and Hessians, within monotone constraints."""

    def __init__(self, source: Source, rules: Rules, steps: Floats) -> None:
        self._source, self._rules, self._steps = source, rules, steps
        self._bounds = _free_bounds(len(steps), rules)
        self._known: Indices | None = None  # the totals of the nodes to look at next
        self.signs: list[Indices] = []
        self.sums: list[Floats] = []

    def split(self, shape: Shape, nodes: Indices) -> tuple[Indices, Floats]:
        batches, steps = self._source.bags(nodes, self._known), self._steps[shape.tree[nodes]]
        best, totals, least = _examine(batches, steps, self._bounds[nodes], self._rules)
        if self._known is None:
            self.sums.append(totals * steps)
        splitting = [place for place in np.argsort(nodes).tolist() if best[place].gain > 0]
        if not splitting:
            return nodes[:0], np.empty(0)
        parents = nodes[splitting]
        gains, self._signs, left, places = zip(*(best[i] for i in splitting), strict=True)
        self._totals = totals = np.hstack([left, totals[splitting] - left]).reshape(-1, 2)
        self._least = least[splitting]
        left_is_larger = (totals[0::2, 1] >= totals[1::2, 1]).tolist()
        self._source.split(list(map(Choice, parents.tolist(), places, left_is_larger)))
        return parents, np.array(gains)

    def promising(self, shape: Shape, children: Indices) -> Indices:
        totals = self._totals
        self.signs.append(np.array(self._signs))
        self.sums.append(totals * self._steps[shape.tree[children]])
        limits = self._bounds[shape.levels[-1]].repeat(2, axis=0)
        if any(self._signs):
            values = self._rules.penalty.value(*self.sums[-1].T, *limits.T)
            _constrain(values, limits, self.signs[-1])
        self._bounds = np.concatenate([self._bounds, limits])
        may_split = np.flatnonzero(totals[:, 1] >= 2 * self._least.repeat(2))
        may_split = may_split[np.argsort(-totals[may_split, 1])]
        self._known = totals[may_split]
        return children[may_split]


def node_values(growth: Growth, sums: Floats, rows: Floats, rules: Rules) -> Floats:
    """Newton steps from every node's (gradient, Hessian) `sums`.

    A node of too few rows takes its nearest large ancestor's value instead of its own.
    """
    shape, left = growth.shape, growth.shape.left
    bounds = _free_bounds(len(shape), rules)
    is_small, is_constrained = rows < rules.min_rows, any(map(np.any, growth.signs))
    values = np.where(is_small, 0, rules.penalty.value(*sums.T, *bounds.T))
    for parents, signs in zip(shape.levels, growth.signs, strict=True):
        children = slice(left[parents[0]], left[parents[-1]] + 2)
        np.copyto(values[children], values[parents].repeat(2), where=is_small[children])
        if is_constrained:
            bounds[children] = bounds[parents].repeat(2, axis=0)
            _constrain(values[children], bounds[children], signs)
    return values


def _examine(
    batches: Iterable[Bags], steps: Floats, bounds: Floats, rules: Rules
) -> tuple[list[Best], Indices, Floats]:
    """Each node's best split, its totals, and the least Hessian that a child of it needs."""
    best: list[Best] = []
    totals, leasts = [], []
    for bags in batches:
        these = slice(len(best), len(best) + len(bags.words))
        # Candidates carry no row counts, so a child's size is judged by its Hessian.
        least = (rules.min_rows - 0.5) * bags.totals[:, 1] / np.maximum(bags.rows, 1)
        least = np.maximum(least, np.maximum(rules.min_hessian / steps[these, 1], 1))
        least[bags.rows < 2 * rules.min_rows] = np.inf
        best += find_best(bags, steps[these], bounds[these], least, rules.penalty)
        totals.append(bags.totals)
        leasts.append(least)
    return best, np.concatenate(totals), np.concatenate(leasts)


def _free_bounds(n_nodes: int, rules: Rules) -> Floats:
    return np.full((n_nodes, 2), (-rules.max_step, rules.max_step))


def _constrain(values: Floats, bounds: Floats, signs: Indices) -> None:
    """Narrow pairs of children's inherited bounds, and keep their values inside, in place.

    Under a monotone split, all that grows from a child stays on its side of the middle.
    """
    np.clip(values, *bounds.T, out=values)
    middle = (values[0::2] + values[1::2]) / 2
    left, right = bounds[0::2], bounds[1::2]
    left[signs > 0, 1] = right[signs > 0, 0] = middle[signs > 0]
    left[signs < 0, 0] = right[signs < 0, 1] = middle[signs < 0]
    np.clip(values, *bounds.T, out=values)
