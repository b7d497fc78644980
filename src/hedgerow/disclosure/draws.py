"""Rule 2: nobody can aim a sample.

Each row has a secret record key, `Table.units`, which a person's rows share. Every sample of rows
comes from those keys and the job's seed. Validation sets and folds are unions of fixed blocks of
keys, so two jobs' sets cannot be made to differ by one person.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.fingerprint import hash_texts, mix_each, salt, uniform
from hedgerow.data.roles import Fold
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.floor import RowCounts
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.query import HiddenAggregator

Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]
SIMULATED_SECRET = b"simulated sites"  # so that a seed repeats a simulation on any machine
N_BLOCKS = 20
_MERGED_COUNTS = (20, 10, 5, 4, 2)  # those that divide N_BLOCKS
_NOTICEABLE = 0.005  # a change in a share
_FINE_BLOCKS = 1000


def with_units(
    table: Table, secret: bytes, site: str, columns: Sequence[str] = (), first_row: int = 0
) -> Table:
    """Units are keyed on `columns`, a person's or an id's, and otherwise on a row's place in the
    site's table. A shard of a table says how many rows come before it."""
    stream = Keystream(derive(secret, "rows", site.encode()))
    stream.skip(8 * first_row)
    units = stream.draw(table.n_rows)
    if columns:
        key, keyed = derive(secret, "people"), np.zeros(table.n_rows, np.uint64)
        is_blank = np.zeros(table.n_rows, bool)
        for name in columns:
            text = table[name].as_text()
            hashes = np.append(hash_texts(map(fold, text.levels), key), np.uint64(0))
            keyed = mix_each(keyed) + hashes[text.values]
            is_blank |= text.missing()
        units = np.where(is_blank, units, keyed)
    return table.with_units(units, site)


@dataclass(frozen=True)
class Split:
    tests: Flags  # the fold that is left out altogether
    validates: Flags
    notes: tuple[str, ...] = ()


def split_rows(
    table: Table,
    floor: Floor,
    *,
    share: float | None = None,
    seed: int = 0,
    test_fold: Fold | None = None,
    site_number: int = 0,
    total: Callable[[Counts], Counts] = lambda counts: counts,
) -> Split:
    """Hold back a fold, and a `share` of the other rows. `total` adds counts over the sites."""
    nobody = np.zeros(table.n_rows, bool)
    tests, by_block = nobody, test_fold if test_fold and not test_fold.by_site else None
    if test_fold and test_fold.by_site:
        tests = np.full(table.n_rows, site_number % test_fold.count == test_fold.index)
    if share is None and by_block is None:
        return Split(tests, nobody)

    if floor.binds:
        sizes = total(np.bincount(_blocks(table, N_BLOCKS), minlength=N_BLOCKS))
        fitting = (n for n in _MERGED_COUNTS if sizes.reshape(n, -1).sum(1).min() >= floor.rows)
        n_blocks = next(fitting, 1)
    else:
        n_blocks = _enough_blocks(share, by_block)
    blocks, free = _blocks(table, n_blocks), np.arange(n_blocks)
    if by_block:
        if by_block.count > n_blocks:
            raise PolicyError(_too_coarse(floor, f"{by_block.count} folds", "Use fewer folds"))
        # A finer grid for the validation rows must not change the folds.
        order = _shuffled(np.arange(_coarsest(n_blocks, by_block, floor)), "fold", by_block.seed)
        chosen = np.array_split(order, by_block.count)[by_block.index]
        is_tested = np.isin(free * len(order) // n_blocks, chosen)
        tests, free = is_tested[blocks], free[~is_tested]
    if share is None:
        return Split(tests, nobody)

    n_held = int(share * len(free) + 0.5)
    if not 0 < n_held < len(free):
        if not floor.binds:
            raise DataError(f"A validation share of {share:g} leaves no rows on one side.")
        nearest = np.clip(n_held, 1, len(free) - 1) / len(free)
        remedy = f"Use a share of {nearest:.2g}" if len(free) > 1 else "Bring more rows"
        raise PolicyError(_too_coarse(floor, f"a validation share of {share:g}", remedy))
    held = _shuffled(free, "validation", seed)[:n_held]
    notes: tuple[str, ...] = ()
    if abs(n_held / len(free) - share) > _NOTICEABLE and floor.binds:
        notes = (
            f"Rows are held back in whole blocks, so the validation share is about "
            f"{n_held / len(free):.2g}, not {share:g}.",
        )
    return Split(tests, np.isin(blocks, held) & ~tests, notes)


def split_jointly(
    table: Table,
    coordinator: SiteChannel,
    share: float | None,
    seed: int,
    test_fold: Fold | None,
) -> Split:
    """`split_rows` over all the sites' rows, while the coordinator awaits a conclusion."""
    split = split_rows(
        table,
        coordinator.floor,
        share=share,
        seed=seed,
        test_fold=test_fold,
        site_number=coordinator.names.index(coordinator.name),
        total=lambda counts: HiddenAggregator(coordinator).ask(RowCounts(counts)),
    )
    coordinator.notes += split.notes
    return split


def _blocks(table: Table, n_blocks: int) -> NDArray[np.intp]:
    """A coarser grid's blocks are unions of a finer one's."""
    return ((table.units >> np.uint64(32)) * np.uint64(n_blocks) >> np.uint64(32)).astype(np.intp)


def _coarsest(n_blocks: int, test_fold: Fold, floor: Floor) -> int:
    return n_blocks if floor.binds else _enough_blocks(None, test_fold)


def _enough_blocks(share: float | None, test_fold: Fold | None) -> int:
    """Where no floor binds, blocks are cut as finely as the job needs."""
    n_blocks = N_BLOCKS if not test_fold or not N_BLOCKS % test_fold.count else test_fold.count
    n_free = n_blocks - (n_blocks // test_fold.count if test_fold else 0)
    if share is None:
        return n_blocks
    held = round(share * n_free) / n_free
    if 0 < held < 1 and abs(held - share) <= _NOTICEABLE:
        return n_blocks
    return n_blocks * min(ceil(max(_FINE_BLOCKS, 10 / share) / n_blocks), 10_000)


def _shuffled(blocks: NDArray[np.intp], purpose: str, seed: int) -> NDArray[np.intp]:
    return blocks[np.argsort(uniform(blocks.astype(np.uint64), salt(purpose, seed)))]


def _too_coarse(floor: Floor, wanted: str, remedy: str) -> str:
    return (
        f"Sites hold rows back in at most {N_BLOCKS} fixed blocks, of {floor.rows} rows or more, "
        f"and these cannot make {wanted}. {remedy}."
    )
