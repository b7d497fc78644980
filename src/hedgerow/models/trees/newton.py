"""The split criterion and the leaf values of second-order boosting (Chen and Guestrin, 2016).

For a node whose gradients sum to G and Hessians to H, the loss after a step w is about

    G w + (H + l2) w² / 2 + l1 |w|.

A leaf takes the w that minimises this, within any monotone constraints (their equation 5). A
split's gain is twice the fall in that minimum (their equation 7).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.errors import DataError
from hedgerow.models.losses import Loss
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.trees.candidates import Groups
from hedgerow.models.trees.grower import SplitSource, TreeShape, grow_levels
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
LARGEST_LEAF = 1e30
_SCORECARD_STEP = 2.0  # at its high rate, a rare class's Newton step would overshoot
DIVERGED = "Training has diverged: gradients grew too fast to sum. Lower the learning rate."


@dataclass(frozen=True)
class Penalty:
    """The L1 and L2 regularisation of leaf values."""

    l1: float
    l2: float

    def value(self, gradient: Any, hessian: Any, lower: Any, upper: Any) -> Floats:
        """The Newton step for these sums, kept within bounds."""
        return _step.py_func(gradient, hessian, lower, upper, self.l1, self.l2)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class GrowthParams:
    """The limits and regularisation of a boosted tree.

    Attributes:
        max_depth: The most splits from the root to a leaf.
        min_rows: The fewest rows in a leaf.
        penalty: On leaf values.
        max_step: The largest absolute leaf value before shrinkage, like XGBoost's `max_delta_step`.
        min_hessian: The least Hessian in a leaf, like XGBoost's `min_child_weight`.
    """

    max_depth: int
    min_rows: int
    penalty: Penalty
    max_step: float
    min_hessian: float

    @classmethod
    def of(cls, settings: BoostingSettings, loss: Loss, mean_weight: float) -> "GrowthParams":
        penalty = Penalty(settings.l1_regularization, settings.l2_regularization)
        # One badly fitted row can have the Hessian of twenty that are fitted well. Without this
        # bound, many splits would be spent on such rows, only to be pruned.
        least = settings.min_samples_leaf // 5 * (loss.max_hessian or 0) * mean_weight
        # A stump has one split to spend, and a small group of high risk may well deserve it.
        max_step, least = (_SCORECARD_STEP, 0) if settings.points else (loss.max_step, least)
        return cls(settings.max_depth, settings.min_samples_leaf, penalty, max_step, least)

    def least_hessian(self, hessians: Indices, rows: NDArray[Any], steps: Floats) -> Floats:
        """What a child of each of some nodes needs, in `steps` like their `hessians`."""
        # Candidates carry no row counts, so a child's size is judged by its Hessian.
        least = (self.min_rows - 0.5) * hessians / np.maximum(rows, 1)
        least = np.maximum(least, np.maximum(self.min_hessian / steps, 1))
        return np.where(rows < 2 * self.min_rows, np.inf, least)


@dataclass(frozen=True)
class SplitSums:
    """Some nodes' candidate splits, each known only by the sums on its left.

    Attributes:
        pairs: A row for each node, which begins with its candidates, in any order within their
            groups. Each is (gradient << hessian_bits) + Hessian, in quantisation steps.
        hessian_bits: For each node, or one for all.
        groups: The size and the monotone constraint of each group of candidates.
        totals: (nodes, 2) gradient and Hessian of all the node's rows.
        rows: How many rows each node has, or an estimate.
    """

    pairs: NDArray[np.int64]
    hessian_bits: NDArray[np.int64] | int
    groups: Groups
    totals: NDArray[np.int64]
    rows: NDArray[Any]


class Choice(NamedTuple):
    """A split, as places in its node's split sums. They tie exactly, and the source picks one."""

    node: int
    places: list[int]
    left_is_larger: bool


class BestSplit(NamedTuple):
    """One node's best split."""

    gain: float  # 0 if no split helps
    sign: int
    left: tuple[int, int]  # gradient and Hessian
    places: list[int]  # all the candidates that have the very same sums


@dataclass(frozen=True)
class GrownTrees:
    """What the criterion knows of trees that grew together. It does not know their splits."""

    shape: TreeShape
    signs: list[Indices]  # for each level, each split's monotone constraint
    gains: Floats  # by node
    sums: Floats  # (nodes, 2): quantised gradient and Hessian, times their steps

    def pruned(self, shape: TreeShape, origins: Indices) -> "GrownTrees":
        """`origins` has the number here of each node of `shape`."""
        if shape is self.shape:
            return self
        signs = np.concatenate(self.signs)
        by_level = [signs[self.shape.split_numbers(origins[level])] for level in shape.levels]
        return GrownTrees(
            shape, by_level, self.gains[origins] * (shape.left >= 0), self.sums[origins]
        )


# A request is the nodes' known (gradient, Hessian) totals, or None for the roots. Below the roots,
# the largest nodes come first, and sums must come back in that order.
GradientSource = SplitSource[Indices | None, SplitSums, Choice]


def grow(source: GradientSource, params: GrowthParams, steps: Floats) -> GrownTrees:
    """Grow a tree for each row of `steps`: the quantisation steps of its gradients and Hessians."""
    criterion = NewtonCriterion(params, steps)
    shape, gains = grow_levels(source, criterion, len(steps), params.max_depth)
    return GrownTrees(shape, criterion.signs, gains, np.concatenate(criterion.sums))


class NewtonCriterion:
    """The `Criterion` of boosting. `signs` and `sums` collect those of `GrownTrees`, by level."""

    def __init__(self, params: GrowthParams, steps: Floats) -> None:
        self._params, self._steps = params, steps
        self._bounds = _free_bounds(len(steps), params)  # on each node's value
        self._known: Indices | None = None  # the totals of the nodes to try next
        self.signs: list[Indices] = []
        self.sums: list[Floats] = []

    def request(self, nodes: Indices) -> Indices | None:
        return self._known

    def choose(
        self, shape: TreeShape, nodes: Indices, batches: Iterable[SplitSums]
    ) -> tuple[Indices, Floats, list[Choice]]:
        steps = self._steps[shape.tree[nodes]]
        best, totals, least = self._score(batches, steps, self._bounds[nodes])
        if self._known is None:
            self.sums.append(totals * steps)
        splitting = [place for place in np.argsort(nodes).tolist() if best[place].gain > 0]
        if not splitting:
            return nodes[:0], np.empty(0), []
        parents = nodes[splitting]
        gains, signs, left, places = zip(*(best[i] for i in splitting), strict=True)
        self.signs.append(np.array(signs))
        self._child_totals = totals = np.hstack([left, totals[splitting] - left]).reshape(-1, 2)
        self._least_hessians = least[splitting]
        left_is_larger = (totals[0::2, 1] >= totals[1::2, 1]).tolist()
        return parents, np.array(gains), list(map(Choice, parents.tolist(), places, left_is_larger))

    def splittable(self, shape: TreeShape, children: Indices) -> Indices:
        totals = self._child_totals
        self.sums.append(totals * self._steps[shape.tree[children]])
        bounds = self._bounds[shape.levels[-1]].repeat(2, axis=0)
        if self.signs[-1].any():
            values = self._params.penalty.value(*self.sums[-1].T, *bounds.T)
            _constrain(values, bounds, self.signs[-1])
        self._bounds = np.concatenate([self._bounds, bounds])
        may_split = np.flatnonzero(totals[:, 1] >= 2 * self._least_hessians.repeat(2))
        may_split = may_split[np.argsort(-totals[may_split, 1])]
        self._known = totals[may_split]
        return children[may_split]

    def _score(
        self, batches: Iterable[SplitSums], steps: Floats, bounds: Floats
    ) -> tuple[list[BestSplit], Indices, Floats]:
        """Each node's best split, its totals, and the least Hessian that a child of it needs."""
        best: list[BestSplit] = []
        params, totals, leasts = self._params, [], []
        for sums in batches:
            these = slice(len(best), len(best) + len(sums.pairs))
            least = params.least_hessian(sums.totals[:, 1], sums.rows, steps[these, 1])
            best += find_best(sums, steps[these], bounds[these], least, params.penalty)
            totals.append(sums.totals)
            leasts.append(least)
        return best, np.concatenate(totals), np.concatenate(leasts)


def find_best(
    sums: SplitSums, steps: Floats, bounds: Floats, least_hessian: Floats, penalty: Penalty
) -> list[BestSplit]:
    """Each node's split of highest gain. The answer does not depend on the candidates' order.

    Args:
        sums: The nodes' candidates.
        steps: (nodes, 2) quantisation steps of the gradients and the Hessians.
        bounds: (nodes, 2) least and greatest value of a child.
        least_hessian: For each node, what either child needs, in steps.
        penalty: On the children's values.
    """
    n_nodes = len(sums.pairs)
    nodes = np.empty((n_nodes, 8))
    nodes[:, :2], nodes[:, 2:4], nodes[:, 4:6] = sums.totals, steps, bounds
    nodes[:, 6], nodes[:, 7] = least_hessian, sums.hessian_bits
    best = [BestSplit(0.0, 0, (0, 0), [])] * n_nodes
    start = 0
    for size, sign in sums.groups:
        scores, gains = np.empty(size), np.empty(n_nodes)
        places, n_tied = np.empty((n_nodes, size), np.uint32), np.empty(n_nodes, np.int64)
        _best_in_group(
            sums.pairs, start, nodes, sign, penalty.l1, penalty.l2,
            scores, scores.view(np.int64), gains, places, n_tied,
        )  # fmt: skip
        for node, gain in enumerate(gains.tolist()):
            if gain > best[node].gain:
                tied = places[node, : n_tied[node]].tolist()
                left = divmod(int(sums.pairs[node, tied[0]]), 1 << int(nodes[node, 7]))
                best[node] = BestSplit(gain, sign, left, tied)
        start += size
    return best


def node_values(grown: GrownTrees, sums: Floats, rows: Floats, params: GrowthParams) -> Floats:
    """Newton steps from every node's (gradient, Hessian) `sums`.

    A node of too few rows takes its nearest large ancestor's value instead of its own.
    """
    shape, left = grown.shape, grown.shape.left
    bounds = _free_bounds(len(shape), params)
    is_small, is_constrained = rows < params.min_rows, any(map(np.any, grown.signs))
    values = np.where(is_small, 0, params.penalty.value(*sums.T, *bounds.T))
    for parents, signs in zip(shape.levels, grown.signs, strict=True):
        children = slice(left[parents[0]], left[parents[-1]] + 2)
        np.copyto(values[children], values[parents].repeat(2), where=is_small[children])
        if is_constrained:
            bounds[children] = bounds[parents].repeat(2, axis=0)
            _constrain(values[children], bounds[children], signs)
    return values


def shrunk_values(
    grown: GrownTrees, sums: Floats, units: Floats, params: GrowthParams, rate: float
) -> NDArray[np.float32]:
    """The values that a tree stores: `node_values` times the learning `rate`.

    `sums` is (nodes, 3): gradient and Hessian in `units`, and the number of rows.

    Raises:
        DataError: If training has diverged.
    """
    values = node_values(grown, sums[:, :2] * units, sums[:, 2], params) * rate
    if not (np.abs(values) < LARGEST_LEAF).all():
        raise DataError(DIVERGED)
    return values.astype(np.float32)


def _free_bounds(n_nodes: int, params: GrowthParams) -> Floats:
    return np.full((n_nodes, 2), (-params.max_step, params.max_step))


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


@kernel
def _step(gradient: Any, hessian: Any, lower: Any, upper: Any, l1: float, l2: float) -> Any:
    shrunk = gradient - np.minimum(np.maximum(gradient, -l1), l1)
    return np.minimum(np.maximum(-shrunk / (hessian + l2 + 1e-300), lower), upper)


@kernel
def _improvement(step: float, gradient: float, hessian: float, l1: float, l2: float) -> float:
    return -(2 * gradient * step + (hessian + l2) * step * step + 2 * l1 * abs(step))


@kernel
def _best_in_group(
    pairs: NDArray[np.int64],
    start: int,
    nodes: Floats,
    sign: int,
    l1: float,
    l2: float,
    scores: Floats,
    score_bits: NDArray[np.int64],
    gains: Floats,
    places: NDArray[np.uint32],
    n_tied: NDArray[np.int64],
) -> None:
    """`score_bits` is `scores` seen as integers, which order alike and compare in vectors."""
    for node in range(len(nodes)):
        g_all, h_all, g_step, h_step, lower, upper, least, shift = nodes[node]
        lefts, hessian_bits = pairs[node][start:], int(shift)
        g, h = g_all * g_step, h_all * h_step
        unsplit = _improvement(_step(g, h, lower, upper, l1, l2), g, h, l1, l2)
        for c in range(scores.size):
            g, h = float(lefts[c] >> hessian_bits), float(lefts[c] & ((1 << hessian_bits) - 1))
            g_left, h_left = g * g_step, h * h_step
            g_right, h_right = (g_all - g) * g_step, (h_all - h) * h_step
            left = _step(g_left, h_left, lower, upper, l1, l2)
            right = _step(g_right, h_right, lower, upper, l1, l2)
            gain = _improvement(left, g_left, h_left, l1, l2) - unsplit
            gain += _improvement(right, g_right, h_right, l1, l2)
            allowed = (h >= least) & (h_all - h >= least) & (sign * (right - left) >= 0)
            scores[c] = gain if allowed & (gain > 1e-9 * abs(unsplit)) else 0.0
        top = 0
        for c in range(scores.size):
            top = max(top, score_bits[c])
        gains[node], count, winner = 0.0, 0, 0
        for c in range(scores.size if top else 0):
            # Equal gains from different sums go to the smaller pair, whatever the order.
            if score_bits[c] == top and (count == 0 or lefts[c] <= winner):
                count = count + 1 if lefts[c] == winner else 1
                gains[node], winner, places[node, count - 1] = scores[c], lefts[c], start + c
        n_tied[node] = count
