"""Rule 3 against differencing two groupings: a group, less a declared subset or some groups of
other declared columns, must leave no rows or the floor's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_columns
from hedgerow.data.fingerprint import mix_each
from hedgerow.data.roles import without
from hedgerow.data.table import Column, Table, fold
from hedgerow.disclosure.floor import RowCounts, counted_rows
from hedgerow.disclosure.tables import find_levels
from hedgerow.errors import PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator

Mask = NDArray[np.bool_]


def _gaps_to_unions(
    table: Table,
    by: str,
    declared: Sequence[str],
    members: Sequence[Mask],
    among: Sequence[Mask | slice],
) -> NDArray[np.int64]:
    """(groups, sets `among` which to count x other `declared` groupings x 3): this site's rows by
    which each group of `by` differs from the nearest union of the other's groups.

    A job on a subset makes no such comparison. So the last two are the rows by which the subset,
    and the rest, differ from the nearest union of these groups.
    """
    others = [name for name in declared if fold(name) != fold(by)]
    gaps = np.zeros((len(members), len(among), len(others), 3), np.int64)
    for place, name in enumerate(others):
        if name not in table:
            continue
        is_subset = name in subset_columns(table)
        text = None if is_subset else table[name].as_text()
        levels = (text.values + 1 if text else table[name].values == 1).astype(np.intp)
        for at, rows in enumerate(among):
            sizes = np.bincount(chosen := levels[rows], minlength=2)
            inside = np.array([np.bincount(chosen[m[rows]], None, len(sizes)) for m in members])
            gaps[:, at, place, 0] = np.minimum(inside, sizes - inside).sum(axis=1)
            if is_subset:
                gaps[:, at, place, 1:] = inside.min(axis=1).sum() + sizes - inside.sum(axis=0)
    return gaps.reshape(len(members), -1)


def require_apart(
    coordinator: SiteChannel,
    table: Table,
    by: str,
    declared: Sequence[str],
    members: Sequence[Mask],
    among: Sequence[Mask] = (),
) -> list[bool]:
    """Refuse groups that nearly equal another declared column's. Also whether they do so `among`
    each of some sets of rows, such as those that have a value in some column."""
    floor = coordinator.floor.rows
    if not coordinator.floor.binds or all(fold(name) == fold(by) for name in declared):
        return [False] * len(among)
    own = _gaps_to_unions(table, by, declared, members, [slice(None), *among])
    gaps = HiddenAggregator(coordinator).ask(RowCounts(own.reshape(len(own), 1 + len(among), -1)))
    is_near, *are_near = ((gaps > 0) & (gaps < floor)).any(axis=(0, 2)).tolist()
    if is_near or _combine_to_few(coordinator, table, without(declared, [by]), members):
        raise PolicyError(
            f"The groups {by!r} differ from another declared column's, from a combination of "
            f"several, or from a subset, by fewer than {floor} rows, which their results would "
            "reveal. Make them the same or further apart, or ask the sites for a lower min_leaf."
        )
    return list(are_near)


def _combine_to_few(
    coordinator: SiteChannel, table: Table, others: Sequence[str], members: Sequence[Mask]
) -> bool:
    """Whether sums and differences of these groups and several `others` leave a few rows, as "any
    diabetes" less types 1 and 2 may. The groups then add about 1/k to the leverage of k such rows,
    in a regression on the others' indicators."""
    if len(others) < 2:
        return False
    for name in without(others, table.names):
        table = table.with_column(name, Column("number", np.full(table.n_rows, np.nan)))
    levels = find_levels(coordinator, table, dict.fromkeys(others, "text")).values()
    if len(levels) < 2:
        return False
    codes = [one.codes for one in levels] + [np.select(members, range(len(members)), len(members))]
    starts = np.cumsum([0, *(len(one.labels) for one in levels), len(members) + 1])
    keys = np.zeros(table.n_rows, np.uint64)
    for column in codes:
        keys = mix_each(keys + column.astype(np.uint64) + np.uint64(1))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    patterns = np.array([column[firsts] for column in codes]) + starts[:-1, None]
    own, hidden = np.zeros((starts[-1],) * 2, np.int64), HiddenAggregator(coordinator)
    for line in patterns:
        np.add.at(own, (line, patterns), counts)
    gram = hidden.ask(RowCounts(own))

    def leverages(n_columns: int) -> NDArray[np.float64]:
        size, places = starts[n_columns], patterns[:n_columns]
        inverse = np.linalg.pinv(gram[:size, :size].astype(float), 1e-11, hermitian=True)
        return np.sum([inverse[line, places].sum(axis=0) for line in places], axis=0)

    # An unrelated group adds about one over its size.
    sizes = np.maximum(gram.diagonal()[patterns[-1]], 1)
    most = np.maximum(1 / coordinator.floor.rows, 2 / sizes) + 1e-6
    are_few = leverages(len(codes)) - leverages(len(codes) - 1) > most
    return bool(hidden.ask(AnySite([are_few[counted_rows(coordinator)].any()])).any())
