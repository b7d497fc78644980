"""Information values, in the clear and from two parties' shares of the counts in bins.

With `p` and `q` for a bin's shares of the positives and of the negatives, a column's information
value is the sum of `(p - q) ln(p / q)`. Under the logarithm, a count of 0 is taken as a half. The
differences add up to 0, so the logarithm may be of the counts themselves.
"""

import numpy as np
from numpy.typing import NDArray

from hedgerow.mpc import ot_gates as gates
from hedgerow.mpc.bands import entries_at, truncated
from hedgerow.mpc.ot_gates import Scaling
from hedgerow.mpc.rings import Words
from hedgerow.mpc.two_party import LEADER, TwoPartyEngine

Floats = NDArray[np.float64]
_SHARE_BITS, _LOG_BITS, _RESULT_BITS = 38, 15, 14  # after the point
_WHOLE_BITS = 5  # of the logarithm of a number below 2**32
_INDEX_BITS = 12
_MANTISSAS = 1 + (np.arange(1 << _INDEX_BITS) + 0.5) / (1 << _INDEX_BITS)
_LOGS = (np.log2(_MANTISSAS) * (1 << _LOG_BITS)).astype(np.uint16)


def information_values(counts: NDArray[np.int64]) -> Floats:
    """From (2, columns, bins) counts of negatives and positives."""
    (q, p), (log_q, log_p) = counts / counts.sum(2, keepdims=True), np.log(np.maximum(counts, 0.5))
    return np.asarray(((p - q) * (log_p - log_q)).sum(axis=1))


def shared_information_values(engine: TwoPartyEngine, counts: Words, totals: list[int]) -> Floats:
    """The same from shares, for the leader alone. Only its `totals` of the classes are read."""
    by_class = counts.reshape(2, -1, 1)
    factors = [np.full(by_class.shape[1], (1 << _SHARE_BITS) // total) for total in totals]
    q, p = gates.scale(
        engine,
        *(Scaling(x, f, _SHARE_BITS + 2, 64) for x, f in zip(by_class, factors, strict=True)),
    )
    logs, gaps = _log2(engine, counts.ravel()), np.concatenate([q - p, p - q])[:, 0]
    terms = gates.multiply_by_bits(engine, logs, _WHOLE_BITS + _LOG_BITS, gaps, 64)
    dropped = _SHARE_BITS + _LOG_BITS - _RESULT_BITS
    sums = terms.reshape(counts.shape).sum(axis=(0, 2)) + engine.constant(
        np.uint64(1 << dropped - 1)
    )
    rounded = truncated(engine, sums, dropped), 64 - dropped, LEADER, "information values"
    steps = gates.signed(engine.reveal_each(rounded)[0], 64 - dropped)
    return np.asarray(np.maximum(steps, 0) * np.log(2) / (1 << _RESULT_BITS))


def _log2(engine: TwoPartyEngine, counts: Words) -> Words:
    """XOR shares of log2(max(2 x, 1)). Shifts bring the leading bit to the top of 32, and then
    the next bits pick the fraction from a table."""

    def raised(x: Words, below: int, step: Words) -> tuple[Words, Words]:
        is_below = gates.is_negative(engine, x - engine.constant(np.uint64(below)), 33)
        return x + gates.select(engine, is_below, step[:, None], 33)[:, 0], is_below.astype(x.dtype)

    x = raised(2 * counts, 1, engine.constant(np.ones_like(counts)))[0]
    whole = engine.constant(np.full_like(x, 31))
    for shift in (16, 8, 4, 2, 1):
        x, is_shifted = raised(x, 1 << 32 - shift, (x << shift) - x)
        whole ^= is_shifted * shift
    fractions = entries_at(engine, truncated(engine, x, 31 - _INDEX_BITS), _LOGS, _LOG_BITS)
    return whole << _LOG_BITS | fractions
