"""The rows that an evaluation uses, under rule 3. Sites run this alike, on hidden totals.

A formula cannot score a row with a blank, and a subset leaves rows out. If the whole, a group or a
site loses only a few, its figures less those of another job would show them. So it then loses some
more, which are drawn in secret, as for a regression's complete cases in `blanks.py`.
"""

from collections.abc import Sequence

import numpy as np

from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.data.roles import is_complete
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.floor import RowCounts
from hedgerow.disclosure.tables import Levels
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator
from hedgerow.models.fitted import AnyModel
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.protocols.horizontal.blanks import Mask, Standing, draw_rows, padded_size
from hedgerow.protocols.horizontal.parametric import JointSeed

_UNSCORED = (
    "Some rows are left out of the metrics: they have a blank, a level that training did not have, "
    "or an undefined transform."
)


def scored_rows(
    coordinator: SiteChannel,
    model: AnyModel,
    table: Table,
    complete: Sequence[str],
    standing: Standing,
    parts: Levels | None,
    divides_a_subset: bool,
) -> Mask | None:
    """None if no site leaves any out. `parts` are the groups or sites that get figures, and
    `standing` is that of the rows that are `complete` in some columns."""
    floor = coordinator.floor
    divides_a_subset &= floor.protects_rows
    if not (complete or divides_a_subset):
        return None
    kept = is_whole = is_complete(table, complete)
    if isinstance(model, ClassicalModel):
        kept = kept & model.design.scorable(table)
    codes = parts.codes if parts else np.zeros(table.n_rows, np.intp)
    lost, (has_lost, has_undefined), seed = HiddenAggregator(coordinator).ask_all(
        RowCounts(np.bincount(codes[~kept], minlength=len(parts.labels) if parts else 1)),
        AnySite([not kept.all(), (kept < is_whole).any()]),
        JointSeed(mix_each(table.units[kept] ^ salt("complete"))),
    )
    coordinator.notes += [_UNSCORED] * bool(has_lost)
    # Admission compared only blanks with other jobs' rows. And no job on a subset sees the rest.
    is_near = standing == "near" or has_undefined
    wanted = {
        at: floor.rows if divides_a_subset else padded_size(n, floor.rows) - n
        for at, n in enumerate(lost.tolist())
        if divides_a_subset or (floor.protects_rows and n and (n < floor.rows or is_near))
    }
    if not wanted:
        return kept if has_lost else None
    # The whole loses the same rows as in training. A part's draw must not be nearly that one.
    keys = [f"{seed} {fold(parts.name)} {at}" if parts else seed for at in wanted]
    among = [kept & (codes == at) for at in wanted]
    drawn, _ = draw_rows(table, among, keys, list(wanted.values()), coordinator)
    where = f" of {', '.join(repr(parts.labels[at]) for at in wanted)}" if parts else ""
    coordinator.notes.append(
        f"About {floor.rows} rows{where}{' each' * (len(wanted) > 1)} are left out at random, "
        "since these figures less another job's could show a few rows."
    )
    return kept & ~np.any(drawn, axis=0)
