"""Federated quantiles and value counts, by an adaptive radix histogram over hidden totals.

A key is a float32's bit pattern, mapped so that keys sort as the values do. The search starts with
one cell of all keys. Each round trip cuts chosen cells into sixteen, but only cells that have the
floor's rows. Every site runs this alike, while the coordinator awaits a conclusion.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.disclosure.floor import counted_rows, merge_neighbours
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.messages import require
from hedgerow.federation.query import hidden_sum
from hedgerow.models.trees.binning import Cells, sorted_keys
from hedgerow.native import kernel

KEY_BITS, RADIX_BITS = 32, 4
RADIX = 1 << RADIX_BITS
_MAX_CELLS = 1 << 21  # refined in one exchange
_QUANTILE_BITS = 16  # a float's sign, its exponent and seven bits more: within 1%
_MANY_BANDS = 50
Lows = NDArray[np.uint64]
# From the cells to cut in each search that has any, and their parts' width in bits: this site's
# (parts, groups) counts for each.
Counter = Callable[[dict[int, Lows], int], list[NDArray[np.intp]]]
Criterion = Callable[[int, Cells], Any]  # which of a numbered search's cells are worth cutting


def search(
    coordinator: SiteChannel,
    n_searches: int,
    count: Counter,
    is_worth_refining: Criterion,
    coarsest: int = KEY_BITS,
) -> list[Cells]:
    """Run several searches in the same round trips. A cell of more than `coarsest` bits may be cut
    even if it has few rows, to find one quantile."""
    found: dict[int, Cells] = {}
    picked = dict.fromkeys(range(n_searches), np.zeros(1, np.uint64))
    for shift in range(KEY_BITS - RADIX_BITS, -1, -RADIX_BITS):
        if not picked:
            break
        ends = np.cumsum([len(lows) for lows in picked.values()])
        require_few_cells(ends[-1])
        own = np.concatenate(count(picked, shift))
        counts = hidden_sum(coordinator, own, 32)
        asked, picked = picked.items(), {}
        for (number, lows), parts in zip(asked, np.split(counts, ends[:-1] * RADIX), strict=True):
            cells = found[number] = _subdivide(found.get(number), lows, shift, parts)
            fewest = coordinator.floor.rows if shift <= coarsest else 0
            may_cut = (cells.high - cells.low < 1 << shift) & (cells.sizes >= fewest)
            if len(lows := cells.low[may_cut & is_worth_refining(number, cells)]):
                picked[number] = lows
    return [found[number] for number in range(n_searches)]


def require_few_cells(n_cells: int) -> None:
    if n_cells > _MAX_CELLS:
        raise DataError("The table has too many columns or categories to agree on. Drop some.")


def counter(columns: Sequence[Sequence[NDArray[Any]]]) -> Counter:
    """For values in memory, as `columns[search][group]`. NaN is not counted."""
    return key_counter([list(map(sorted_keys, groups)) for groups in columns])


def key_counter(keys: Sequence[Sequence[NDArray[Any]]]) -> Counter:
    """The same, from their `sorted_keys`."""
    return lambda asked, shift: [
        np.column_stack([count_parts(group, lows, shift) for group in keys[number]])
        for number, lows in asked.items()
    ]


def counted_values(coordinator: SiteChannel, values: NDArray[Any]) -> NDArray[Any]:
    """Those that count towards the floor, which a coordinating site's do not."""
    return values[counted_rows(coordinator)]


def bands(cells: Cells, fewest: float) -> Cells:
    """Neighbouring cells merged, so that each has `fewest` rows unless all together have not."""
    if cells.sizes.min(initial=fewest) >= fewest:
        return cells
    # What is left over widens a band: in the middle if there are many, since the tails then matter
    # more, and otherwise the last.
    sizes, below = cells.sizes, np.cumsum(cells.sizes)
    middle = int(np.searchsorted(below, below[-1] / 2))
    if below[-1] < _MANY_BANDS * fewest or below[-1] - below[middle] < fewest:
        middle = len(sizes) - 1
    low, high = (merge_neighbours(run, fewest) for run in (sizes[: middle + 1], sizes[:middle:-1]))
    starts = np.flatnonzero(np.diff(np.append(low, -1 - high[::-1]), prepend=1))
    ends = np.append(starts[1:], len(cells.low)) - 1
    return Cells(cells.low[starts], cells.high[ends], np.add.reduceat(cells.counts, starts))


def quantiles(
    coordinator: SiteChannel, columns: Sequence[NDArray[Any]], shares: Sequence[float]
) -> NDArray[np.float64]:
    """(columns, shares) quantiles; NaN without the floor's rows on either side."""
    return union_quantiles(coordinator, [[sorted_keys(column)] for column in columns], shares)


def union_quantiles(
    coordinator: SiteChannel, columns: Sequence[Sequence[NDArray[Any]]], shares: Sequence[float]
) -> NDArray[np.float64]:
    """The same for columns that are each given in parts, as `sorted_keys`."""

    def count(asked: dict[int, Lows], shift: int) -> list[NDArray[np.intp]]:
        return [
            np.sum([count_parts(keys, lows, shift) for keys in columns[number]], axis=0)[:, None]
            for number, lows in asked.items()
        ]

    def holders(cells: Cells) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        ranks = np.multiply(shares, cells.sizes.sum())
        is_safe = np.minimum(ranks, cells.sizes.sum() - ranks) >= coordinator.floor.rows
        return np.searchsorted(np.cumsum(cells.sizes), ranks[is_safe]), is_safe

    values = np.full((len(columns), len(shares)), np.nan)
    found = search(
        coordinator,
        len(columns),
        count,
        lambda _, cells: np.bincount(holders(cells)[0], minlength=len(cells.low)) > 0,
        coarsest=KEY_BITS - _QUANTILE_BITS,
    )
    for out, cells in zip(values, found, strict=True):
        places, is_safe = holders(cells)
        least, greatest = (edge[places] for edge in cells.value_ranges())
        out[is_safe] = np.where(least >= 0, least, greatest)  # the edge that is a round number
    return values


def varies(coordinator: SiteChannel, columns: Sequence[NDArray[Any]]) -> list[bool]:
    """For each column, whether the floor's rows differ from its commonest value. If fewer do, its
    mean is a figure about those few."""
    return [n >= coordinator.floor.rows for n in n_unusual(coordinator, columns)]


def n_unusual(coordinator: SiteChannel, columns: Sequence[NDArray[Any]]) -> list[int]:
    """For each column, the rows without its commonest value: exactly, if under the floor."""
    floor = coordinator.floor.rows

    def holds_nearly_all(_number: int, cells: Cells) -> NDArray[np.bool_]:
        return cells.sizes > cells.sizes.sum() - floor

    count = counter([[counted_values(coordinator, column)] for column in columns])
    return [
        int(cells.sizes.sum() - cells.sizes.max(initial=0))
        for cells in search(coordinator, len(columns), count, holds_nearly_all)
    ]


def parts_of(lows: NDArray[np.uint64], shift: int) -> NDArray[np.uint64]:
    return lows[:, None] + (np.arange(RADIX, dtype=np.uint64) << np.uint64(shift))


def count_parts(
    keys: NDArray[Any], lows: NDArray[np.uint64], shift: int, ranks: NDArray[Any] | None = None
) -> NDArray[np.intp]:
    """The rows in each part of each cell. If the sorted `keys` stand for several rows each,
    `ranks` has the rows before each, and then the total."""
    edges = np.empty((len(lows), RADIX + 1), np.intp)
    _find_edges(keys, lows, np.uint64(shift), edges)
    if ranks is not None:
        edges[:] = ranks[edges]
    return (edges[:, 1:] - edges[:, :-1]).ravel()


@kernel
def _find_edges(
    keys: NDArray[Any], lows: NDArray[np.uint64], shift: np.uint64, edges: NDArray[np.intp]
) -> None:
    """Where each part of each cell begins among the keys, and where the last ends. Each search
    is exponential from the one before, since most parts hold few keys."""

    def is_before(key: Any, first: np.uint64, part: int) -> Any:
        own = np.uint64(key) >> shift
        return own < first or own - first < np.uint64(part)  # their sum might overflow

    at = 0
    for cell in range(lows.size):
        first = lows[cell] >> shift
        at = at if at and is_before(keys[at - 1], first, 0) else 0
        for part in range(RADIX + 1):
            step = 1
            while step:
                ahead = at + step
                if ahead <= keys.size and is_before(keys[ahead - 1], first, part):
                    at, step = ahead, 2 * step
                else:
                    step //= 2
            edges[cell, part] = at


def _subdivide(cells: Cells | None, picked: Lows, shift: int, counts: NDArray[np.int64]) -> Cells:
    require(counts.min() >= 0, "the sites' sums do not add up")
    occupied = counts.any(axis=1)
    low = parts_of(picked, shift).ravel()[occupied]
    parts = Cells(low, low + np.uint64((1 << shift) - 1), counts[occupied])
    if cells is None:
        return parts
    kept, places = np.ones(len(cells.low), bool), np.searchsorted(cells.low, picked)
    kept[places] = False
    wholes = counts.reshape(len(picked), RADIX, -1).sum(axis=1)
    require(np.array_equal(wholes, cells.counts[places]), "the sites' sums do not add up")
    low = np.concatenate([cells.low[kept], parts.low])
    order = np.argsort(low, kind="stable")
    high = np.concatenate([cells.high[kept], parts.high])
    return Cells(low[order], high[order], np.concatenate([cells.counts[kept], parts.counts])[order])
