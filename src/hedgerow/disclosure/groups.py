"""Rule 3 against differencing two groupings: a group, less a declared subset or some groups of
another declared column, must leave no rows or the floor's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_columns
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.floor import RowCounts
from hedgerow.errors import PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import HiddenAggregator

Mask = NDArray[np.bool_]


def gaps_to_unions(
    table: Table,
    by: str | None,
    declared: Sequence[str],
    members: Sequence[Mask],
    among: Sequence[Mask | slice] = (slice(None),),
) -> NDArray[np.int64]:
    """(groups, sets `among` which to count x other `declared` groupings x 3): this site's rows by
    which each group of `by` differs from the nearest union of the other's groups.

    A job on a subset makes no such comparison. So the last two are the rows by which the subset,
    and the rest, differ from the nearest union of these groups.
    """
    others = [name for name in declared if by and fold(name) != fold(by)]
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
    own = gaps_to_unions(table, by, declared, members, [slice(None), *among])
    gaps = HiddenAggregator(coordinator).ask(RowCounts(own.reshape(len(own), 1 + len(among), -1)))
    is_near, *are_near = ((gaps > 0) & (gaps < floor)).any(axis=(0, 2)).tolist()
    if is_near:
        raise PolicyError(
            f"The groups {by!r} differ from another declared column's, or from a subset, by "
            f"fewer than {floor} rows, which their results would reveal. Make them the same or "
            "further apart, or ask the sites for a lower min_leaf."
        )
    return list(are_near)
