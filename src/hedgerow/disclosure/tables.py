"""Rule 3 for tables of counts: the rows that have each pair of two columns' values.

Anyone may also run `stats`, or other tables, so the margins must be taken as known. Exact tables
get three protections from the Handbook on Statistical Disclosure Control (chapters 4 and 5):

1. Recoding. A value with too few rows has no line of its own.
2. Suppression of small cells, and of enough others that the margins do not give them back.
3. Cell key perturbation, against differencing with a table on a subset or on a related column.

Every job that counts one column by another gets its table here, so two jobs show the same one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import keyed_words
from hedgerow.data.encoding import look_up
from hedgerow.data.fingerprint import mix_each
from hedgerow.data.table import Column, Kind, Table, fold
from hedgerow.data.values import is_numeral, places_of
from hedgerow.disclosure.categories import common_categories
from hedgerow.disclosure.floor import RowCounts, counted_rows
from hedgerow.errors import DataError, HedgerowError, PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.federation.secure_sum import Residues

Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]
OTHER, BLANK = "(other)", "(blank)"
MAX_LEVELS = 100  # values that are named in each column
_NOISE_SHARE = 1 / 8  # the perturbation's standard deviation, as a share of the floor


class Levels(NamedTuple):
    """A column's lines in a table, which each reach the floor."""

    name: str
    labels: list[str]
    codes: NDArray[np.intp]  # each of this site's rows' place among the labels
    notes: list[str]
    order: list[int]  # in which to show the labels: the study's, and then the rest


class Tabulated(NamedTuple):
    """A table of counts over all the sites. Only what is `shown` may reach the coordinator."""

    exact: Counts
    judged: Counts  # of the rows that count towards the floor
    is_small: Flags
    is_hidden: Flags
    shown: Counts  # with noise, and 0 where it is hidden


def find_levels(
    coordinator: SiteChannel, table: Table, kinds: Mapping[str, Kind]
) -> dict[str, Levels]:
    """For each of the columns in `kinds` that has two levels or more."""
    columns = [
        (Column("number", table[name].values) if kind == "number" else table[name]).as_text()
        for name, kind in kinds.items()
    ]
    judged = (c.take(counted_rows(coordinator)) if coordinator.coordinates else c for c in columns)
    values = [
        sorted((category.name for category in categories), key=_canonical_order)
        for categories, _ in common_categories(coordinator, judged, MAX_LEVELS)
    ]
    codes = [_codes(column, named) for column, named in zip(columns, values, strict=True)]
    own = [np.bincount(c, minlength=len(v) + 2) for c, v in zip(codes, values, strict=True)]
    found = zip(kinds, values, codes, *_totals(coordinator, own), strict=True)
    levels = (_recoded(*one, coordinator.floor, table.declared_levels(one[0])) for one in found)
    return {column.name: column for column in levels if column}


def too_few_levels(name: str, floor: Floor, purpose: str) -> HedgerowError:
    return (PolicyError if floor.binds else DataError)(
        f"To {purpose}, column {name!r} needs two values with {floor.rows} rows or more. If it "
        "holds amounts, derive bands from it in the study."
    )


def tabulate(
    coordinator: SiteChannel, table: Table, pairs: Sequence[tuple[Levels, Levels]]
) -> list[Tabulated]:
    """For each pair, the first's labels by the second's, not yet in their `order`."""
    if not pairs:
        return []
    floor, noise = coordinator.floor.rows, noise_of(coordinator.floor)
    # A table and its transpose must hide the same cells, or together they would show more.
    ordered = [sorted(pair, key=lambda levels: fold(levels.name)) for pair in pairs]
    units = np.column_stack([table.units, np.zeros_like(table.units)])
    record_keys = keyed_words(derive(b"statistics", "record keys"), units) if noise else None
    own, keys = [], []
    for down, across in ordered:
        shape = len(down.labels), len(across.labels)
        cells = down.codes * shape[1] + across.codes
        own.append(np.bincount(cells, minlength=math.prod(shape)).reshape(shape))
        keys.append(np.zeros(shape, np.uint64))
        if record_keys is not None:
            np.add.at(keys[-1].reshape(-1), cells, record_keys)
    exact, judged = _totals(coordinator, own)
    are_small = [(counts < floor) & (floor > 1) for counts in judged]
    are_hidden = list(map(suppressed, are_small, judged))
    shown = exact
    if noise:
        shown = [
            np.maximum(counts + np.rint(noise * normals).astype(np.int64), floor)
            for counts, normals in zip(
                exact, _cell_key_normals(coordinator, keys, are_hidden), strict=True
            )
        ]
    shown = [counts * ~is_hidden for counts, is_hidden in zip(shown, are_hidden, strict=True)]
    tables = map(Tabulated, exact, judged, are_small, are_hidden, shown)
    return [
        found if pair[0] is down else Tabulated._make(part.T for part in found)
        for pair, (down, _), found in zip(pairs, ordered, tables, strict=True)
    ]


def noise_of(floor: Floor) -> float:
    """The standard deviation of the noise in each count."""
    return _NOISE_SHARE * floor.rows * floor.protects_rows


def notes_on(tables: Sequence[Tabulated], floor: Floor) -> list[str]:
    notes = []
    if any(table.is_hidden.any() for table in tables):
        notes.append(
            f"Cells of under {floor.rows} rows, or none, are suppressed (*), with enough "
            "others that they do not follow from the totals."
        )
    if noise_of(floor) and not all(table.is_hidden.all() for table in tables):
        notes.append(
            f"Counts have noise with a standard deviation of {noise_of(floor):g}, so that two "
            "tables cannot be subtracted exactly. The same table always has the same noise."
        )
    return notes


def round_unit(most: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is no more, and at least 1e-12."""
    power = 10.0 ** math.floor(math.log10(most := max(most, 1.5e-12)))
    return next(power * factor for factor in (5, 2, 1, 0.5) if power * factor <= most)


def rounded(value: float, most: float) -> float:
    """To a multiple of the `round_unit`."""
    unit = round_unit(most)
    return float(f"{round(value / unit) * unit:.14g}")


def _totals(coordinator: SiteChannel, own: Sequence[Counts]) -> tuple[list[Counts], list[Counts]]:
    """Of all rows, and of those that count towards the floor."""
    totals = HiddenAggregator(coordinator).ask_all(*map(Sum, own), *map(RowCounts, own))
    return list(totals[: len(own)]), list(totals[len(own) :])


def _codes(text: Column, named: Sequence[str]) -> NDArray[np.intp]:
    each_once = Column("text", np.arange(len(text.levels)), text.levels, None, text.had_t_and_f)
    by_level = np.append(look_up(each_once, named, len(named)), len(named) + 1)
    return by_level.astype(np.intp)[text.values]


def with_other_and_blank(values: Sequence[str]) -> list[str]:
    """A spreadsheet's pivot table writes "(blank)" too, so ours may need more brackets."""
    rest = [OTHER, BLANK]
    while set(rest) & set(values):
        rest = [f"({label})" for label in rest]
    return [*values, *rest]


def _canonical_order(value: str) -> tuple[float, str]:
    """The same whether a column is read as numbers or as text, and so is what is suppressed."""
    return float(value) if is_numeral(value) else np.inf, fold(value)


def host_of_few(values: Sequence[str], sizes: Counts, judged: Counts, floor: Floor) -> int:
    """The level that takes in those of too few rows, among the named `values` and then the others.

    Left out, a few rows would be the difference from a margin. So they join a level whose own count
    `stats` withholds: the other values, or else the smallest named one.
    """
    if judged[len(values)] >= floor.rows:
        return len(values)
    kept = np.flatnonzero(judged[: len(values)] >= floor.rows).tolist()
    return int(max(kept, key=lambda at: (-sizes[at], fold(values[at]))))


def _recoded(
    name: str,
    values: list[str],
    codes: NDArray[np.intp],
    sizes: Counts,
    judged: Counts,
    floor: Floor,
    declared: Sequence[str],
) -> Levels | None:
    """`codes` number the named `values`, then all other values, then blanks."""
    other, blank, labels = len(values), len(values) + 1, with_other_and_blank(values)
    is_kept = judged >= floor.rows
    if not is_kept[:other].any() or is_kept.sum() < 2:
        return None
    host = host_of_few(values, sizes, judged, floor)
    places = np.cumsum(is_kept) - 1
    places[~is_kept] = places[host]

    notes = []
    # Where the floor binds, none and too few get the same note.
    is_merged = ~is_kept & (floor.protects_rows | (sizes > 0))
    if few := [word for at, word in [(other, "rare values"), (blank, "blanks")] if is_merged[at]]:
        notes.append(
            f"If {name!r} has {' or '.join(few)}, they are under {floor.rows} rows, and are "
            f"counted with {labels[host]!r}."
        )
    if is_kept[other]:
        beyond = f", or beyond the {MAX_LEVELS} commonest" * (other == MAX_LEVELS)
        notes.append(
            f"In {name!r}, {labels[other]} holds the values of under {floor.rows} rows{beyond}."
        )
    kept = [labels[at] for at in np.flatnonzero(is_kept)]
    listed = [at if at >= 0 else len(declared) for at in places_of(kept, declared)]
    return Levels(name, kept, places[codes], notes, np.argsort(listed, kind="stable").tolist())


def suppressed(is_small: Flags, counts: Counts) -> Flags:
    """The small cells, and their complementary suppressions. Every margin must reach the floor.

    Counts can move around a cycle of suppressed cells without changing a margin. Each small cell
    gets one cycle that can raise it to the floor and one that can empty it, so the margins and the
    published cells leave it anywhere in between. This is the hypercube method, with the cheapest
    rectangle chosen greedily. The pattern depends only on which cells are small and on the margins,
    and so an empty cell and a small one look alike.
    """
    is_large, is_hidden = ~is_small, is_small.copy()
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0))
    cost = 1000 + expected // (expected.max() // 1000 + 1)  # few cells first, and then small ones

    def cheapest(prices: Any, is_allowed: Any) -> Any:
        prices = np.where(is_allowed, prices, np.iinfo(np.int64).max)
        return np.unravel_index(prices.argmin(), prices.shape)

    def hide_rectangle(i: int, j: int, corners: Flags) -> None:
        price = cost * ~is_hidden
        k, m = cheapest(price + price[i] + price[:, [j]], corners)
        is_hidden[[i, k, k], [m, j, m]] = True

    for i, j in np.argwhere(is_small):
        opposite = is_large.copy()
        opposite[i] = opposite[:, j] = False
        if not opposite.any():
            return np.ones_like(is_hidden)
        # To raise it, take from a large cell of its row and one of its column. A line with no large
        # cell gives from all its cells, which needs a whole parallel line to balance it.
        in_row, in_column, price = is_large[i], is_large[:, j], cost * ~is_hidden
        if in_row.any() and in_column.any():
            hide_rectangle(i, j, np.outer(in_column, in_row))
        elif in_column.any():
            is_hidden[cheapest(price.sum(axis=1), in_column)[0]] = True
        elif in_row.any():
            is_hidden[:, cheapest(price.sum(axis=0), in_row)[0]] = True
        else:
            k, m = cheapest(price.sum(axis=1)[:, None] + price.sum(axis=0) - price, is_large)
            is_hidden[k] = is_hidden[:, m] = True
        hide_rectangle(i, j, opposite)  # to empty it, take from a large cell opposite
    return is_hidden


def _cell_key_normals(
    coordinator: SiteChannel, own_keys: Sequence[NDArray[np.uint64]], are_hidden: Sequence[Flags]
) -> list[NDArray[np.float64]]:
    """A standard normal for each published cell, by the cell key method.

    A cell's key is the sum of its rows' secret record keys, so repeating a table cannot average the
    noise away. Each is then salted with a hash of the whole table. Otherwise a cell that two tables
    share would show as exactly equal, and any difference would prove that someone is in only one.
    Small cells' keys are never summed alone, since the key of a cell of one row would follow that
    row from table to table.
    """
    from scipy.special import ndtri  # slow to import

    summed = [
        np.append(own[~is_hidden], own.sum()).astype(np.uint32)
        for own, is_hidden in zip(own_keys, are_hidden, strict=True)
    ]
    totals = coordinator.hidden_total(*((Residues(own.shape, 32), own) for own in summed))
    normals = [np.zeros(is_hidden.shape) for is_hidden in are_hidden]
    for out, total, is_hidden in zip(normals, totals, are_hidden, strict=True):
        keys = (total % 2**32).astype(np.uint64)
        salted = mix_each(keys[:-1] + mix_each(keys).sum()) >> np.uint64(32)
        out[~is_hidden] = ndtri((salted + 0.5) / 2**32)
    return normals
