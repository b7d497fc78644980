"""Two parties count rows in bands of a shared score, and neither learns a row's band.

The leader has the rows' flags, and learns their sums only in bands that reach the floor.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hedgerow.mpc import ot_gates as gates
from hedgerow.mpc.ot_gates import Scaling
from hedgerow.mpc.rings import Words, batches, words
from hedgerow.mpc.two_party import LEADER, TwoPartyEngine

Indices = NDArray[np.int64]
BAND_BITS = 7
N_BANDS = 1 << BAND_BITS
_ENTRIES_AT_ONCE = 1 << 22  # of tables
_ROWS_AT_ONCE = 1 << 13
_RECIPROCAL_BITS = 36
_SCORE_BITS, _RING = 10, 48  # after the point of a score that is banded, and in all
_MEAN_BITS, _VARIANCE_BITS, _FACTOR_BITS = 8, 14, 12  # after the point
_STEPS, _REACH = 32, 16  # of the grid: in a deviation, and in deviations from the mean
_STRETCH = 0.8  # deviations, within which bands are about equally wide
_BANDS_A_UNIT = N_BANDS / 2 / np.arcsinh(_REACH / _STRETCH)


def truncated(engine: TwoPartyEngine, x: Words, n_bits: int) -> Words:
    """Shares of exactly `x >> n_bits`, in a ring that is so much narrower."""
    carries = gates.is_negative(engine, gates.low(x, n_bits), n_bits + 1)
    ones = engine.constant(np.ones((*x.shape, 1), np.uint64))
    return (x >> np.uint64(n_bits)) + gates.select(engine, carries, ones, 64 - n_bits)[..., 0]


def entries_at(engine: TwoPartyEngine, x: Words, table: NDArray[Any], width: int) -> Words:
    """XOR shares of the leader's `table` at shared places, modulo its length: a power of two."""
    n_bits = (len(table) - 1).bit_length()
    places, turned = gates.low(x, n_bits), sliding_window_view(np.tile(table, 2), len(table))
    parts = (places[part] for part in batches(len(x), _ENTRIES_AT_ONCE >> n_bits))
    own = (turned[part] if engine.is_leader else part for part in parts)
    return np.concatenate([gates.lookup(engine, part, n_bits, width) for part in own])


class Bands:
    """Each row's band, as XOR shares in `numbers`. Bands are a twentieth of the scores' standard
    deviation wide at their mean, and widen away from it. The leader learns those two, roughly."""

    def __init__(self, engine: TwoPartyEngine, scores: Words, n_bits: int) -> None:
        """`n_bits` are after the point."""

        def mean(total: Words, bits: int, kept: int, what: str) -> float:
            dropped = bits - kept + len(scores).bit_length() - 1
            shown = truncated(engine, total, dropped), _RING - dropped, LEADER, what
            return float(gates.signed(engine.reveal_each(shown)[0], shown[1])[0] + 0.5) * (
                2 ** (dropped - bits) / len(scores)
            )

        x = truncated(engine, scores, n_bits - _SCORE_BITS)
        centre = mean(x.sum(keepdims=True), _SCORE_BITS, _MEAN_BITS, "mean score")
        self._centre = round(centre * 2**_SCORE_BITS)
        x -= engine.constant(words([self._centre]))
        variance = mean(
            sum_of_squares(engine, x), 2 * _SCORE_BITS, _VARIANCE_BITS, "their variance"
        )
        self._factor = max(1, round((_STEPS << _FACTOR_BITS - _SCORE_BITS) / abs(variance) ** 0.5))
        (x,) = gates.scale(engine, Scaling(x[:, None], np.full(len(x), self._factor), 17, _RING))
        x, last = truncated(engine, x, _FACTOR_BITS), _STEPS * _REACH
        for sign, bound in [(1, -last), (-1, last - 1)]:
            gaps = engine.constant(words([bound])) - x
            is_beyond = gates.is_negative(engine, gaps * words(-sign), _RING - _FACTOR_BITS)
            x += gates.select(engine, is_beyond[:, 0], gaps, _RING - _FACTOR_BITS)
        grid = (np.roll(np.arange(-last, last), last) + 0.5) / _STEPS  # in two's complement
        table = np.floor(np.arcsinh(grid / _STRETCH) * _BANDS_A_UNIT) + N_BANDS // 2
        self.numbers = entries_at(engine, x[:, 0], table.astype(np.uint8), BAND_BITS)

    def scores(self, bands: NDArray[np.float64]) -> NDArray[np.float64]:
        """At the leader: the score in the middle of each."""
        steps = np.sinh((bands + 0.5 - N_BANDS // 2) / _BANDS_A_UNIT) * _STRETCH * _STEPS
        return (self._centre + 0.5 + steps * 2**_FACTOR_BITS / self._factor) / 2**_SCORE_BITS


def band_sums(engine: TwoPartyEngine, bands: Words, flags: NDArray[np.bool_]) -> Words:
    """(bands, lanes) shares of the sums of the leader's (rows, lanes) `flags`.

    Each bit of a row's XOR-shared band in turn sends its flags to one half of the bands.
    """
    width, sums = len(bands).bit_length() + 1, np.zeros((N_BANDS, flags.shape[1]), np.uint64)
    for rows in batches(len(bands), _ROWS_AT_ONCE):
        spread = engine.constant(words(flags[rows]))
        for bit in range(BAND_BITS):
            upper = gates.select(engine, (bands[rows] >> bit & 1).astype(np.uint8), spread, width)
            spread = np.hstack([spread - upper, upper])
        sums += spread.sum(axis=0).reshape(sums.shape)
    return gates.split_fields(engine, sums.ravel(), [width], [64])[0].reshape(sums.shape)


def open_merged(
    engine: TwoPartyEngine, sums: Words, floor: int, n_rows: int
) -> tuple[Indices, NDArray[np.float64]]:
    """Merge runs of bands until the first lane of each has the `floor`, all on shares.

    The other lanes must divide the rows. The leader gets their sums at each run's last band, with
    zeros elsewhere, and the run's mean band to a quarter: an exact mean would undo the merging.
    """
    places = np.arange(N_BANDS, dtype=np.uint64)
    runs = np.column_stack([sums, sums[:, 1:].sum(axis=1) * places])
    if floor > 1:
        width, least = max(n_rows, floor).bit_length() + 2, engine.constant(np.uint64(floor))
        to_come = sums[:, 0].sum() - np.cumsum(sums[:, 0])
        is_late = gates.is_negative(engine, to_come - least, width)
        too_many = engine.constant(np.full((N_BANDS, 1), n_rows + 1, np.uint64))
        needed = gates.select(engine, is_late, too_many, width) + least
        for band in range(N_BANDS - 1):
            is_short = gates.is_negative(engine, runs[band, :1] - needed[band], width)
            carried = gates.select(engine, is_short, runs[band][None], 64)[0]
            runs[band] -= carried
            runs[band + 1] += carried
    (counts,) = engine.reveal_each((runs[:, 1:-1], 32, LEADER, "counts in bands"))
    factors = (4 << _RECIPROCAL_BITS) // np.maximum(counts.sum(axis=1), 1)
    (means,) = gates.scale(engine, Scaling(runs[:, -1:], factors, _RECIPROCAL_BITS + 4, 64))
    means = means[:, 0] + engine.constant(np.uint64(1 << _RECIPROCAL_BITS - 1))
    quarters = truncated(engine, means, _RECIPROCAL_BITS)
    return counts, engine.reveal_each((quarters, BAND_BITS + 3, LEADER, "means of bands"))[0] / 4


def terms_in_bands(engine: TwoPartyEngine, bands: Words, tables: Indices, kinds: Indices) -> Words:
    """Shares of `tables[kind, band]` for each row. The leader has the tables and the `kinds`."""
    terms, places = np.empty(len(bands), np.uint64), np.arange(N_BANDS, dtype=np.uint64)
    for rows in batches(len(bands), _ROWS_AT_ONCE):
        own, masks = bands[rows], engine.constant(engine.private.draw(len(bands[rows])))
        if engine.is_leader:
            own = words(tables)[kinds[rows, None], own[:, None] ^ places] - masks[:, None]
        terms[rows] = gates.transfer(engine, own, BAND_BITS, 64) + masks
    return terms


def sum_of_squares(engine: TwoPartyEngine, x: Words) -> Words:
    """With shares `a` and `b`:  (a + b)**2 = a**2 + (2 a) b + b**2"""
    total = (x * x).sum(keepdims=True)
    for own in (x[rows] for rows in batches(len(x), _ROWS_AT_ONCE)):
        theirs = own[:, None] * (not engine.is_leader)
        total += gates.scale(engine, Scaling(theirs, (2 * own).view(np.int64), 64, 64))[0].sum(0)
    return total
