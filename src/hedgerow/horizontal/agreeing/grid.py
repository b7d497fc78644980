"""Finding where keys lie, from summed counts over a public grid that is refined step by step.

A key is an unsigned integer: a float's ordered bit pattern, or a category's keyed hash. Each
exchange cuts the cells that the coordinator picks into sixteen. No site ever sends a key.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import CROWD
from hedgerow.disclosure.cells import count_parts as count_parts
from hedgerow.disclosure.cells import parts_of
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.secure_sum import Integers
from hedgerow.models.binning import Cells

RADIX_BITS = 4
_RADIX = 1 << RADIX_BITS
_MAX_CELLS = 1 << 21  # refined in one exchange
_QUANTILE_BITS = 16  # a float's sign, its exponent and seven bits more: within 1%


class Refine(Message):
    n_cells: Array  # for each search
    lows: Array  # each cell's first key


def search(
    sites: CoordinatorChannel,
    n_searches: int,
    key_bits: int,
    is_worth_refining: Callable[[int, Cells], NDArray[np.bool_]],
    n_groups: int = 1,
) -> list[Cells]:
    """Run several searches side by side. The callback gets a search's number and its cells."""
    none = np.empty(0, np.uint64)
    found = [Cells(none, none, np.empty((0, n_groups), np.int64))] * n_searches
    picked = [np.zeros(1, np.uint64)] * n_searches
    for shift in range(key_bits - RADIX_BITS, -1, -RADIX_BITS):
        n_cells = np.array([len(lows) for lows in picked], np.int64)
        if n_cells.sum() > _MAX_CELLS:
            raise DataError("The table has too many columns or categories to agree on. Drop some.")
        sites.broadcast(Refine(n_cells, np.concatenate([none, *picked])))
        if not n_cells.any():
            break
        (counts,) = sites.total(Integers((int(n_cells.sum()) * _RADIX, n_groups), 32))
        pieces = np.split(counts, np.cumsum(n_cells)[:-1] * _RADIX)
        for number in np.flatnonzero(n_cells).tolist():
            cells = found[number] = _subdivide(found[number], picked[number], shift, pieces[number])
            is_new = cells.high - cells.low < 1 << shift
            picked[number] = cells.low[is_new & is_worth_refining(number, cells)]
    return found


def answer_search(
    coordinator: SiteChannel, keys: Sequence[Sequence[NDArray[Any]]], key_bits: int
) -> None:
    """`keys[search][group]` is a sorted array."""

    def count(asked: dict[int, NDArray[np.uint64]], shift: int) -> list[NDArray[np.intp]]:
        return [
            np.column_stack([count_parts(group, lows, shift) for group in keys[number]])
            for number, lows in asked.items()
        ]

    answer_with(coordinator, len(keys), key_bits, count)


def answer_with(
    coordinator: SiteChannel,
    n_searches: int,
    key_bits: int,
    count: Callable[[dict[int, NDArray[np.uint64]], int], list[NDArray[np.intp]]],
) -> None:
    """`count` gets the cells of each search that has any, and gives (parts, groups) for each."""
    most_cells = n_searches
    for shift in range(key_bits - RADIX_BITS, -1, -RADIX_BITS):
        asked = coordinator.receive(Refine)
        n_cells = expect(asked.n_cells, np.int64, n_searches)
        require((n_cells >= 0).all(), "a search has fewer than no cells")
        lows = expect(asked.lows, np.uint64, sum(n_cells.tolist()))
        require(len(lows) <= most_cells, "a search has more cells than the last step made")
        most_cells = min(_RADIX * len(lows), _MAX_CELLS)
        if not len(lows):
            break
        by_search = enumerate(np.split(lows, np.cumsum(n_cells)[:-1]))
        stacked = np.concatenate(count({n: its for n, its in by_search if len(its)}, shift))
        coordinator.contribute((Integers(stacked.shape, 32), stacked))


def quantiles(
    sites: CoordinatorChannel, n_columns: int, shares: Sequence[float]
) -> NDArray[np.float64]:
    """(columns, shares) quantiles of float keys; NaN without a crowd of rows on either side."""

    def holders(cells: Cells) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        below = np.cumsum(cells.sizes)
        ranks = np.multiply(shares, cells.sizes.sum())
        is_safe = np.minimum(ranks, cells.sizes.sum() - ranks) >= CROWD
        return np.searchsorted(below, ranks[is_safe]), is_safe

    def is_worth_refining(_number: int, cells: Cells) -> NDArray[np.bool_]:
        is_holder = np.isin(np.arange(len(cells.low)), holders(cells)[0])
        is_wide = cells.high - cells.low >= 1 << (32 - _QUANTILE_BITS)
        return is_holder & (is_wide | (cells.sizes >= CROWD))

    values = np.full((n_columns, len(shares)), np.nan)
    for out, cells in zip(values, search(sites, n_columns, 32, is_worth_refining), strict=True):
        places, is_safe = holders(cells)
        least, greatest = (edge[places] for edge in cells.value_ranges())
        out[is_safe] = np.where(least >= 0, least, greatest)  # the edge that is a round number
    return values


def _subdivide(
    cells: Cells, picked: NDArray[np.uint64], shift: int, counts: NDArray[np.int64]
) -> Cells:
    kept = np.ones(len(cells.low), bool)
    adds_up = counts.min() >= 0
    if len(kept):
        places = np.searchsorted(cells.low, picked)
        kept[places] = False
        adds_up &= np.array_equal(
            counts.reshape(len(picked), _RADIX, -1).sum(1), cells.counts[places]
        )
    require(adds_up, "the sites' sums do not add up")
    occupied = counts.any(axis=1)
    lows = parts_of(picked, shift).ravel()[occupied]
    low = np.concatenate([cells.low[kept], lows])
    high = np.concatenate([cells.high[kept], lows + np.uint64((1 << shift) - 1)])
    order = np.argsort(low, kind="stable")
    counts = np.concatenate([cells.counts[kept], counts[occupied]])
    return Cells(low[order], high[order], counts[order])
