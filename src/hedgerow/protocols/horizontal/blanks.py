"""Complete cases, under rule 3. Sites run this alike, on hidden totals.

Results with and without a few incomplete rows would differ by those rows. Refusing the job would
let three blanks forbid a column. So the sites then exclude some complete rows too, which they draw
in secret. Those are missing completely at random: the analysis stays valid, on slightly fewer rows.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix_each, salt, uniform
from hedgerow.data.roles import is_complete
from hedgerow.data.table import Table
from hedgerow.disclosure.floor import RowCounts
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.models.glm.cases import Blanks, Cases, Count
from hedgerow.protocols.horizontal.parametric import JointSeed

Mask = NDArray[np.bool_]
# What the sites found on admitting the job: how many rows are incomplete, if those may simply be
# left out; or that the rest are too near the rows behind other results.
Standing = Count | Literal["near"]
_BINS, _BINS_A_FACTOR = 5000, 256  # of draws, on a logarithmic scale, down to 3e-9


def complete_cases(
    table: Table, names: Sequence[str], blanks: Blanks, standing: Standing, coordinator: SiteChannel
) -> tuple[Table, Cases]:
    """The rows that have no blank in these columns, and an account of the others."""
    if not names:
        return table, Cases(blanks)
    floor, kept = coordinator.floor, is_complete(table, names)
    if floor.binds and isinstance(standing, int):
        return table if kept.all() else table.take(kept), Cases(blanks, standing)
    own = [np.count_nonzero(~kept), np.count_nonzero(kept)]
    (excluded, n_kept), (counted,), seed = HiddenAggregator(coordinator).ask_all(
        Sum(own), RowCounts(own[:1]), JointSeed(mix_each(table.units[kept] ^ salt("complete")))
    )
    if is_padded := bool(
        floor.protects_rows and counted and (counted < floor.rows or standing == "near")
    ):
        wanted = padded_size(int(counted), floor.rows) - counted
        (extra,), (n_extra,) = draw_rows(table, [kept], [seed], [wanted], coordinator)
        kept, excluded = kept & ~extra, excluded + n_extra
        # From released figures alone, since the number drawn would count the blanks.
        shift = np.sqrt(min(excluded, 1.5 * floor.rows) / max(n_kept - n_extra, 1))
        coordinator.notes.append(
            f"The complete cases are within {floor.rows} rows of those behind other results, and "
            "the difference would show those rows. So the sites excluded some complete rows too, "
            f"at random, which typically moves an estimate by {shift:.1g} standard errors. "
            "Multiple imputation (--blanks impute) keeps rows whose features are blank."
        )
    return table if kept.all() else table.take(kept), Cases(blanks, int(excluded), is_padded)


def padded_size(incomplete: int, floor: int) -> int:
    """So many rows are excluded in all. It is round, so that it does not count the incomplete ones.

    The drawn rows differ from one set of complete cases to the next, and so keep any two apart.
    Half the floor does that for sets that are next to the whole table. Others need all of it.
    """
    half = max(floor // 2, 1)
    return floor if incomplete <= half else floor + -(-incomplete // half) * half


def draw_rows(
    table: Table,
    among: Sequence[Mask],
    keys: Sequence[object],
    wanted: Sequence[int],
    coordinator: SiteChannel,
) -> tuple[list[Mask], list[int]]:
    """From each set, a secret sample of about the wanted size over all the sites, and no smaller
    unless it is the whole set. Also its size. The same key gives the same rows.

    A site that coordinates draws none, since it knows its own.
    """
    bins = []
    for rows, key in zip(among, keys, strict=True):
        depths = -np.log(1 - uniform(table.units, salt("drawn", key))) * _BINS_A_FACTOR
        places = _BINS - 1 - np.minimum(depths, _BINS - 1).astype(np.intp)
        bins.append(np.where(rows & (not coordinator.coordinates), places, _BINS))
    own = [np.bincount(places, minlength=_BINS + 1)[:_BINS] for places in bins]
    sizes = HiddenAggregator(coordinator).ask(RowCounts(np.array(own))).cumsum(axis=1)
    lasts = np.minimum((sizes < np.array(wanted)[:, None]).sum(axis=1), _BINS - 1)
    return (
        [places <= last for places, last in zip(bins, lasts, strict=True)],
        sizes[np.arange(len(lasts)), lasts].tolist(),
    )
