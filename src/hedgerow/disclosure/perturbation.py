"""Noise on what joint trees show besides the model: candidates' sums, and each round's loss.

A root's bins rest on the floor, but in a deeper node two candidates may differ by one row. With few
columns, their exact sums would sort back into a histogram that shows that row's label. Noise of a
row or two on every part of every sum hides both the order of such neighbours and their difference.

Its key is a hash of all the rows that only the sites know, and one site adds it. So the model is
still the pooled one. Neither the seed nor the round is in the key, so that growing a tree again
does not average the noise away. It is bounded, and is not differential privacy.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.agreement import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import USUAL_FLOOR, Floor
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Orders = NDArray[np.uint32]
# Deviations at the usual floor: of a sum, in which a row is about two steps, and of a count.
_STEPS, _ROWS = 4.5, 1.0
_NORMAL = np.clip([NormalDist().inv_cdf((n + 0.5) / 256) for n in range(256)], -2, 2)


def most_steps(floor: Floor) -> int:
    """The most noise on a boosted candidate's gradient or Hessian."""
    return int(_values(floor, _STEPS).max())


def deviations(floor: Floor) -> tuple[float, float]:
    """Of the noise on a count, and on a sum in steps, for two classes or an amount."""
    return float(_values(floor, _ROWS).std()), float(_values(floor, _STEPS).std())


def loss_factor(floor: Floor, digest: int, number: int, n_rows: int) -> float:
    """By which every site multiplies a round's validation loss, so that it is off by about one
    row's. Exact losses of many rounds would be equations in the validation rows' labels."""
    (draw,) = Keystream(derive(digest.to_bytes(8), f"loss {number}")).draw(1, np.uint8)
    return 1 + _NORMAL[draw] * _scale(floor) / max(n_rows, floor.rows)


def pair_noise(floor: Floor, draws: NDArray[np.uint64], hessian_bits: int) -> Indices:
    """For packed gradients and Hessians, from a uniform word for each."""
    values = _values(floor, _STEPS)
    return (values[draws >> 56] << hessian_bits) + values[draws >> 48 & 255]


class Perturbation:
    """Each of the methods adds to shuffled sums in place, at the one site that adds the noise."""

    def __init__(self, coordinator: SiteChannel, digest: int) -> None:
        self._floor = coordinator.floor
        self._adds = coordinator.once(coordinator.name == coordinator.names[0])
        self._stream = Keystream(derive(digest.to_bytes(8), "perturbation"))

    def add_to_pairs(self, words: NDArray[Any], orders: Orders, hessian_bits: Indices) -> None:
        """To packed gradients and Hessians. `orders` has each line's candidate."""
        if self._adds:
            draws = self._stream.draw(orders.shape, np.uint16)
            _add_to_pairs(words, orders, hessian_bits, draws, _values(self._floor, _STEPS))

    def add_to_counts(self, sums: NDArray[np.int32], orders: Orders) -> None:
        """To (nodes, lines, a count and its sums). `orders` has each candidate's line."""
        if self._adds:
            n_sums = sums.shape[2] - 1
            by_lane = [_ROWS] + [_STEPS * math.sqrt(2 / n_sums)] * n_sums
            values = np.array([_values(self._floor, deviation) for deviation in by_lane])
            draws = self._stream.draw((*orders.shape, 1 + n_sums), np.uint8)
            _add_to_counts(sums, orders, draws, values)


def _values(floor: Floor, deviation: float) -> Indices:
    """256 equally likely values."""
    return np.rint(_NORMAL * (deviation * _scale(floor))).astype(np.int64)


def _scale(floor: Floor) -> float:
    """Noise grows as the sampling error of a smallest leaf's sum does."""
    return math.sqrt((floor.rows - 1) / (USUAL_FLOOR - 1))


@kernel
def _add_to_pairs(
    words: NDArray[Any], orders: Orders, bits: Indices, draws: NDArray[np.uint16], values: Indices
) -> None:
    for node in range(len(orders)):
        for line in range(orders.shape[1]):
            draw = draws[node, orders[node, line]]
            words[node, line] += (values[draw >> 8] << bits[node]) + values[draw & 255]


@kernel
def _add_to_counts(
    sums: NDArray[np.int32], orders: Orders, draws: NDArray[np.uint8], values: Indices
) -> None:
    for node in range(len(orders)):
        for candidate in range(orders.shape[1]):
            line = orders[node, candidate]
            for lane in range(len(values)):
                sums[node, line, lane] += values[lane, draws[node, candidate, lane]]
