"""Ways to divide one table among made-up sites, for a study of what joining would bring."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.batches import in_memory
from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.roles import Roles, require_complete
from hedgerow.data.table import Column, Table, fold
from hedgerow.errors import DataError, SettingError
from hedgerow.runtime.sources import check_site_count

Division = Literal["even", "label", "size", "vertical"]
Indices = NDArray[np.intp]
USUAL_CONCENTRATION = 0.5
_FEWEST_UNITS = 20  # at a site, if the table has twice that for each
_MOST_CLASSES = 20  # a numeric label with more values is skewed by its quantiles
_N_QUANTILES = 5


def divide_rows(
    table: Table,
    n_sites: int,
    how: Division = "even",
    *,
    label: str | None = None,
    person: str | None = None,
    concentration: float = USUAL_CONCENTRATION,
    seed: int = 0,
) -> dict[str, Table]:
    """Sites with the same columns. A person's rows stay at one site.

    "label" draws each class's shares of the sites from a Dirichlet distribution, and "size" draws
    the sites' sizes from it. The smaller its `concentration`, the more the sites differ.
    """
    names = _site_names(n_sites)
    if how not in get_args(Division)[:3]:
        raise SettingError(f"Rows are divided as even, label or size, not as {how!r}.")
    if not 1e-3 <= concentration <= 1e6:
        raise SettingError("The concentration must be between 0.001 and 1,000,000.")
    if how == "label" and not label:
        raise SettingError("Sites that differ by label need a label.")
    table, rng = in_memory(table), np.random.default_rng(seed)
    unit_of_row = people(table, person)
    firsts = np.unique(unit_of_row, return_index=True)[1]
    if len(firsts) < n_sites:
        unit = "people" if person else "rows"
        raise DataError(f"{len(firsts):,} {unit} cannot fill {n_sites:,} sites. Ask for fewer.")

    order = rng.permutation(len(firsts))
    site_of_unit = np.empty(len(firsts), np.intp)
    site_of_unit[order] = np.arange(len(order)) % n_sites
    if how != "even":
        # The first few stay where they were dealt, so that no site is empty.
        rest = order[n_sites * min(_FEWEST_UNITS, max(1, len(order) // (2 * n_sites))) :]
        stratum = strata(table, label if how == "label" else None)[firsts[rest]]
        for members in (rest[stratum == value] for value in np.unique(stratum)):
            edges = np.cumsum(rng.dirichlet(np.full(n_sites, concentration)))[:-1] * len(members)
            site_of_unit[members] = np.searchsorted(edges, np.arange(len(members)) + 0.5)
    site_of_row = site_of_unit[unit_of_row]
    return {name: table.take(site_of_row == number) for number, name in enumerate(names)}


def divide_columns(
    table: Table, n_sites: int, roles: Roles, *, id_column: str = "row_id", seed: int = 0
) -> dict[str, Table]:
    """Sites with the same rows, numbered in a new `id_column`. The features are dealt at random.
    The first site is the label holder, and has every column that is not a feature."""
    names, features = _site_names(n_sites), roles.features(table.names)
    if id_column in table:
        raise SettingError(f"The table already has a column {id_column!r}. Rename it.")
    if not 2 <= n_sites <= len(features):
        raise SettingError(
            f"Dividing by columns needs at least 2 sites and a feature for each, but there are "
            f"{n_sites:,} sites and {len(features):,} features."
        )
    ids = Column("text", np.arange(table.n_rows, dtype=np.int32), _numerals(table.n_rows))
    table = in_memory(table).with_column(id_column, ids)
    dealt = [features[place] for place in np.random.default_rng(seed).permutation(len(features))]
    hands = [dealt[number::n_sites] for number in range(n_sites)]
    hands[0] = [*hands[0], *(name for name in table.names if name not in features)]
    return {name: only(table, [*hand, id_column]) for name, hand in zip(names, hands, strict=True)}


def people(table: Table, person: str | None) -> Indices:
    """For each row, its person's number, from 0. A row that names nobody is a person by itself."""
    rows = np.arange(table.n_rows)
    if person is None:
        return rows
    text = table[person].as_text()
    hashes = np.append(hash_texts(map(fold, text.levels)), np.uint64(0))
    units = np.where(text.missing(), rows.astype(np.uint64), hashes[text.values])
    return np.unique(units, return_inverse=True)[1]


def strata(table: Table, label: str | None) -> Indices:
    """For each row, its class, or which fifth of the amounts its label is in."""
    if not label:
        return np.zeros(table.n_rows, np.intp)
    require_complete(table, label, "label")
    column = table[label]
    distinct, places = np.unique(column.values, return_inverse=True)
    if column.kind == "text" or len(distinct) <= _MOST_CLASSES:
        return places
    edges = np.quantile(column.values, np.arange(1, _N_QUANTILES) / _N_QUANTILES)
    return np.searchsorted(edges, column.values)


def only(table: Table, names: Sequence[str]) -> Table:
    kept = set(names)
    return table.without(*(name for name in table.names if name not in kept))


def _site_names(n_sites: int) -> list[str]:
    check_site_count(range(n_sites))  # type: ignore[arg-type]
    return [f"site{number:0{len(str(n_sites))}}" for number in range(1, n_sites + 1)]


def _numerals(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
