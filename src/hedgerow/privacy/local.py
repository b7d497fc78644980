"""Local differential privacy for values that are one of `k`: each is disturbed before it is sent.

Under either mechanism, no output is more than exp(epsilon) times as likely for one true value as
for another.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.errors import SettingError

Codes = NDArray[np.int64]
MAX_EPSILON = 100.0
_CHANCE_BITS = 53


def redraw_chance(k: int, epsilon: float) -> float:
    """How often randomised response gives a uniform draw from all `k` values in place of the truth.

    So a value whose true share is `s` is reported with chance `(1 - redraw) * s + redraw / k`.
    """
    _check(k, epsilon)
    return k / (math.expm1(epsilon) + k)


def randomised_response(values: NDArray[Any], k: int, epsilon: float) -> Codes:
    """The truth is exp(epsilon) times as likely as each other value. Values are in `range(k)`."""
    stream, reported = Keystream(), _codes(values, k)
    draws = stream.draw(reported.shape) >> np.uint64(64 - _CHANCE_BITS)
    redrawn = draws < math.ceil(redraw_chance(k, epsilon) * 2**_CHANCE_BITS)  # towards more noise
    reported[redrawn] = stream.draw(int(redrawn.sum())) % np.uint64(k)
    return reported


def response_chances(k: int, epsilon: float, *, is_nearby: bool = False) -> NDArray[np.float64]:
    """(true, reported), under randomised response or else by distance.

    The second is for ordered values: two-sided geometric noise, stopped at the ends. Values that
    are `d` apart are told apart by at most `epsilon * d / (k - 1)`. So neighbours are hidden better
    than by randomised response, and the two ends as well.
    """
    redraw, values = redraw_chance(k, epsilon), np.arange(k)
    if not is_nearby:
        return (1 - redraw) * np.eye(k) + redraw / k
    decay = math.exp(-epsilon / (k - 1))
    chances = decay ** np.abs(values - values[:, None]) / (1 + decay)
    chances[:, 1:-1] *= 1 - decay
    return chances


def respond(values: NDArray[Any], chances: NDArray[np.float64], draws: NDArray[np.uint64]) -> Codes:
    """Each value's report, which follows from its own uniform word. The chance of each false
    report is rounded up, so that none becomes impossible."""
    values, steps = _codes(values, len(chances)), np.ceil(chances * 2**_CHANCE_BITS).astype(int)
    steps[np.diag_indices(len(steps))] -= steps.sum(axis=1) - 2**_CHANCE_BITS
    # The values' ranges lie end to end, so that one search serves them all.
    places = (values << _CHANCE_BITS) + (draws >> np.uint64(64 - _CHANCE_BITS)).astype(np.int64)
    return np.searchsorted(np.cumsum(steps), places, side="right") % len(steps)


def ledger_cost(epsilon: float) -> float:
    """Pure epsilon-DP implies Gaussian DP with some mu squared, which is what the ledger adds."""
    return (2 * NormalDist().inv_cdf(1 / (1 + math.exp(epsilon)))) ** 2


def _codes(values: NDArray[Any], k: int) -> Codes:
    codes = np.array(values, np.int64, order="C")
    if codes.size and not 0 <= codes.min() <= codes.max() < k:
        raise ValueError("A value outside range(k) would not be hidden.")
    return codes


def _check(k: int, epsilon: float) -> None:
    if k < 1:
        raise ValueError("There must be a value to report.")
    if not 0 < epsilon <= MAX_EPSILON:
        raise SettingError(f"Epsilon must be above 0 and at most {MAX_EPSILON:g}.")
