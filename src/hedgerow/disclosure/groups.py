"""Rule 3 against differencing two groupings: a group, less some groups of another declared
column, must leave no rows or the floor's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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
    """(groups, sets `among` which to count x other declared columns): this site's rows by which
    each group of `by` differs from the nearest union of the other column's groups."""
    others = [name for name in declared if by and fold(name) != fold(by)]
    gaps = np.zeros((len(members), len(among), len(others)), np.int64)
    for place, name in enumerate(others):
        if name in table:
            text = table[name].as_text()
            levels, n_levels = text.values + 1, len(text.levels) + 1
            for at, rows in enumerate(among):
                sizes = np.bincount(chosen := levels[rows], minlength=n_levels)
                for out, mask in zip(gaps, members, strict=True):
                    inside = np.bincount(chosen[mask[rows]], minlength=n_levels)
                    out[at, place] = np.minimum(inside, sizes - inside).sum()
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
            f"The groups {by!r} differ from those of another declared column by fewer than {floor} "
            "rows, which their results would reveal. Make them the same or further apart, or ask "
            "the sites for a lower min_leaf."
        )
    return list(are_near)
