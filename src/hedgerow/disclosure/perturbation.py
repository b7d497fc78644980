"""Noise on what joint trees show besides the model: candidates' sums, leaves' sums and losses.

A root's bins rest on the floor, but in a deeper node two candidates may differ by one row. With few
columns, their exact sums would sort back into a histogram that shows that row's label. Noise of a
row or two on every part of every sum hides both the order of such neighbours and their difference.

Like the rounding, it follows from a hash of all the rows that only the sites know, so the model is
still the pooled one. A node's key is that hash, the tree's stream and the splits above the node. So
growing the node again does not average its noise away, and no other node shows that noise.

Boosting adds a second noise, which is fresh for each tree and reaches the root too. All columns
share a row's rounding, so without it the covariance of two sums over many trees would count their
common rows. Both are bounded, and neither is differential privacy.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import GOLDEN_GAMMA, mix, mix_each, salt, uniform
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import USUAL_FLOOR, Floor
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Keys = NDArray[np.uint64]
Orders = NDArray[np.uint32]
# Standard deviations at the usual floor: of a sum, in which most rows are about two steps; of a
# count; and at the least, in labels of 1. One positive row of a rare class is many steps.
_STEPS, _ROWS, _LABELS = 4.5, 1.0, 0.75
_MOST_STEPS = 1 << 14
FRESH_SHARE = 2 / 3  # the deviation of the fresh noise, against that of a node's own
_LEAF_SPREAD = 0.1  # which is two rows of a smallest leaf
_METRIC_ERROR = 1e-3
_NORMAL = np.clip([NormalDist().inv_cdf((n + 0.5) / 256) for n in range(256)], -2, 2)


class PooledDigest(NamedTuple):
    """What the sites alone know of all the training rows."""

    digest: int  # a hash of their content
    has_integer_labels: bool  # as classes, counts and flags are
    n_equal_pairs: float  # about, among the validation rows; each row is also equal to itself


def noise_deviations(floor: Floor, label_steps: Any = 0.0) -> tuple[float, float, Floats]:
    """The standard deviations of the noise on a count, on a sum of weights, and on a sum of labels.

    `label_steps` is that sum's sensitivity: how many quantisation steps a label that is larger by
    one adds to it.
    """
    scale = _scale(floor)
    return (
        _ROWS * scale,
        _STEPS * scale,
        np.clip(_LABELS * label_steps, _STEPS, _MOST_STEPS) * scale,
    )


def noise_streams(outputs: Any, label_steps: Any, step_exponents: Any) -> Indices:
    """Which trees share their draws: those of one output, with noise of one size in the label's
    units. One draw on two outputs' sums, or at two sizes, would cancel in their difference."""
    is_set_by_label = (_LABELS * label_steps > _STEPS) & (_LABELS * label_steps < _MOST_STEPS)
    return outputs + (np.where(is_set_by_label, 0, 2 * np.int64(step_exponents) + 1) << 32)


def max_noise(deviation: Any) -> Any:
    """The bound on noise of this standard deviation."""
    return np.rint(_NORMAL[-1] * deviation).astype(np.int64)


def max_pair_noise(deviation: Any) -> Any:
    """The bound on boosting's two noises together, if a node's own has this standard deviation."""
    return max_noise(deviation) + max_noise(FRESH_SHARE * deviation)


def leaf_factors(floor: Floor, key: np.uint64, leaves: Keys) -> Floats:
    """Secret factors near 1, for the sums behind the values of the `leaves` with these keys.

    A leaf's exact sum of Hessians or weights would be one more equation in who its rows were. With
    the factor it says no more than the quantised sum, which the coordinator needs for the splits.
    """
    draws = uniform(mix_each(leaves), key)
    return 1 + _LEAF_SPREAD * bool(_scale(floor)) * (2 * draws - 1)


def rounded_losses(floor: Floor, losses: Floats, keys: Keys, n_equal_pairs: float) -> Floats:
    """Each with its mantissa rounded at random, so that their total is off by about one of them.

    Exact losses of many near models would be equations in the rows. A row's draw follows from its
    secret key, so models that hardly change its loss share its error. Rows with equal keys add up
    their errors, and so the rounding is finer for more pairs of those.
    """
    if not (scale := _scale(floor)):
        return losses
    mantissas, exponents = np.frexp(losses)
    levels = 2 * math.ceil(math.sqrt(max(n_equal_pairs, 1)) / (4 * scale))
    return np.ldexp(np.floor(mantissas * levels + uniform(keys, salt("loss"))) / levels, exponents)


def rounded_by_unit(floor: Floor, losses: Floats, units: Keys, n_rows: int) -> Floats:
    """`rounded_losses` keyed on the rows' secret `units`, if the floor binds.

    Keyed on content, many equal rows would make the rounding finer, and their one draw could be
    solved for.
    """
    return rounded_losses(floor, losses, units, n_rows) if floor.binds else losses


def blurs_metrics(floor: Floor) -> bool:
    return floor.binds and _scale(floor) > 0


def blurred_terms(floor: Floor, terms: NDArray[Any], units: Keys) -> NDArray[Any]:
    """Rows' terms of a metric, each off by a secret thousandth at most.

    An exact sum of known scores' losses has bits enough to name some forty labels. This leaves it
    about eleven, for any number of rows. A count has few as it is. Rounding a hidden total would
    show the exact one to the sites.
    """
    if terms.dtype == bool or not blurs_metrics(floor):
        return terms
    leading_bits = np.ascontiguousarray(terms, float).view(np.uint64) >> np.uint64(32)
    draws = uniform(mix_each(units) ^ leading_bits, salt("metric"))
    return terms * (1 + _METRIC_ERROR * (2 * draws - 1))


def pair_noise(floor: Floor, draws: Keys, hessian_bits: int, label_steps: float = 0.0) -> Indices:
    """For packed gradients and Hessians, from a uniform word for each."""
    gradients, hessians = _pair_values(noise_deviations(floor, np.array([label_steps, 0]))[2])
    return (gradients[draws >> 56] << hessian_bits) + hessians[draws & 255]


class Perturbation:
    """The noise on the split sums of trees that grow together.

    Trees of one of the `streams` share the noise of a node that they share. The first site adds it
    to its shuffled sums, in place. `round_key` is a secret that seeds boosting's fresh noise.
    """

    def __init__(
        self, coordinator: SiteChannel, pooled: PooledDigest, streams: Indices, round_key: Any = 0
    ) -> None:
        self._n_roots, self._fresh = len(streams), salt(round_key, "fresh noise")
        self._floor, self._has_integer_labels = coordinator.floor, pooled.has_integer_labels
        self._adds = coordinator.once(coordinator.name == coordinator.names[0])
        self._keys = mix_each(streams.astype(np.uint64) + salt("perturbation", pooled.digest))

    def split(self, parents: Indices, splits: Indices) -> None:
        """`splits` are numbers that tell a node's candidates apart."""
        keys = self._keys[parents] ^ mix_each(splits.astype(np.uint64))
        children = keys[:, None] + np.array([1, 2], np.uint64)
        self._keys = np.append(self._keys, mix_each(children.ravel()))

    def add_to_pairs(
        self,
        words: NDArray[Any],
        nodes: Indices,
        orders: Orders,
        bits: Indices,
        label_steps: Floats,
    ) -> None:
        """To gradients and Hessians of so many `bits`. `orders` has each entry's candidate."""
        if self._adds:
            deviations = noise_deviations(self._floor, label_steps * self._has_integer_labels)[2]
            is_deep = (nodes >= self._n_roots)[:, None]
            values = _pair_values(np.hstack([is_deep * deviations, FRESH_SHARE * deviations]))
            fresh_keys = mix_each(nodes.astype(np.uint64) + self._fresh)
            _add_to_pairs(words, self._keys[nodes], fresh_keys, orders, bits, values)

    def add_to_counts(
        self, sums: NDArray[np.int32], nodes: Indices, orders: Orders, label_steps: Floats | None
    ) -> None:
        """To a forest's (nodes, entries, a count and its sums). `orders` has each candidate's
        entry.

        The sums are of each class or, with `label_steps`, of weights and of labels.
        """
        if self._adds:
            steps = 0.0 if label_steps is None else label_steps * self._has_integer_labels
            of_count, of_sum, of_label = noise_deviations(self._floor, steps)
            by_field = np.full(
                (len(nodes), sums.shape[2]), of_sum * math.sqrt(2 / (sums.shape[2] - 1))
            )
            by_field[:, 0] = of_count
            if label_steps is not None:
                by_field[:, -1] = of_label
            _add_to_counts(sums, self._keys[nodes], orders, by_field, _NORMAL)


def _pair_values(deviations: Floats) -> Indices:
    """256 equally likely values for noise of each of these standard deviations."""
    return np.rint(_NORMAL * deviations[..., None]).astype(np.int64)


def _scale(floor: Floor) -> float:
    """Noise grows as the sampling error of a smallest leaf's sum does."""
    return math.sqrt((floor.rows - 1) / (USUAL_FLOOR - 1))


@kernel
def _add_to_pairs(
    words: NDArray[Any], keys: Keys, fresh: Keys, orders: Orders, bits: Indices, values: Indices
) -> None:
    top = np.uint64(56)
    for node in range(len(orders)):
        own_g, own_h, fresh_g, fresh_h = values[node]
        for entry in range(orders.shape[1]):
            own = mix(keys[node] + GOLDEN_GAMMA * orders[node, entry])
            new = mix(own ^ fresh[node])
            gradient = (own_g[own >> top] + fresh_g[new >> top]) << bits[node]
            words[node, entry] += gradient + own_h[np.uint8(own)] + fresh_h[np.uint8(new)]


@kernel
def _add_to_counts(
    sums: NDArray[np.int32], keys: Keys, orders: Orders, by_field: Floats, normal: Floats
) -> None:
    for node in range(len(orders)):
        state = draw = keys[node]
        for entry in orders[node]:
            for field in range(sums.shape[2]):
                if field % 8 == 0:
                    state += GOLDEN_GAMMA
                    draw = mix(state)
                sums[node, entry, field] += np.int32(
                    np.rint(normal[np.uint8(draw)] * by_field[node, field])
                )
                draw >>= np.uint64(8)
