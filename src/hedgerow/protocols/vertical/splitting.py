"""The label holder's test rows, and its customers with several rows.

Test rows leave its table before ids are matched, so no protocol can train or stop early on them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.data.roles import flags
from hedgerow.data.table import Table
from hedgerow.disclosure.draws import split_rows
from hedgerow.disclosure.floor import require_rows, require_training
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.protocols.vertical.job import VerticalJob

Flags = NDArray[np.bool_]


def training_rows(job: VerticalJob, table: Table, coordinator: SiteChannel) -> Table:
    """A site's table, as training sees it."""
    if not job.holds_label(table, coordinator.name):
        return table
    return divide(job, table, coordinator)[0]


def divide(job: VerticalJob, table: Table, coordinator: SiteChannel) -> tuple[Table, Table | None]:
    """The label holder's training rows and any test rows. No customer is in both."""
    floor, fold = coordinator.floor, job.test_fold
    if job.repeats_ids:  # one id may be spelt in several ways
        table = table.with_units(table.units[job.ids(table, coordinator.name).firsts])
    if fold and job.roles.test:  # a search must not see the rows that will test its winner
        table = table.take(~whole_customers(job, table, flags(table, job.roles.test, "test")))
    if fold:
        tests = split_rows(table, floor, test_fold=fold).tests
        # A fold takes whole blocks, so validation rows are drawn from new ones.
        table = table.with_units(mix_each(table.units ^ salt("fold", fold.seed, fold.count)))
    elif job.roles.test:
        tests = flags(table, job.roles.test, "test")
    else:
        return table, None
    trains = ~whole_customers(job, table, tests)
    if (~trains & ~tests).any():
        coordinator.notes.append(
            f"{job.roles.test!r} flags only some rows of an id. Its others are left out of both "
            "training and the test."
        )
    require_training(floor, np.count_nonzero(trains), is_weighted=False)
    require_rows(floor, np.count_nonzero(tests), "The test set", "Flag more rows")
    return table.take(np.flatnonzero(trains)), table.take(np.flatnonzero(tests))


def whole_customers(job: VerticalJob, table: Table, chosen: Flags) -> Flags:
    """The chosen rows, and the others of their ids."""
    return np.isin(table.units, table.units[chosen]) if job.repeats_ids else chosen


def run_lengths(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Matching puts the rows of an id together, so their keys make one run."""
    return np.diff(np.flatnonzero(np.r_[True, np.diff(keys) != 0, True]))


def counted_rows(job: VerticalJob, matched: Table, floor: Floor) -> Flags:
    """Those that count towards the floor: one of each id's, so a cell that has the floor's number
    of them has as many customers. It is drawn in secret, or a cell of later loans would have none.
    """
    if not (job.repeats_ids and floor.binds):
        return np.ones(matched.n_rows, bool)
    sizes, counted = run_lengths(matched.units), np.zeros(matched.n_rows, bool)
    firsts = np.cumsum(sizes) - sizes
    draws = mix_each(matched.units[firsts] ^ salt("counted")) % sizes.astype(np.uint64)
    counted[firsts + draws.astype(np.intp)] = True
    return counted


def partner_weights(job: VerticalJob, matched: Table, floor: Floor) -> NDArray[np.float64] | None:
    """`counted_rows`, as the weights with which a partner bins its columns."""
    counted = counted_rows(job, matched, floor)
    return None if counted.all() else counted.astype(float)
