"""The rows of a study: one table divided among made-up sites, their pool, and the test rows."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.batches import in_memory
from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.ids import canonical_ids
from hedgerow.data.roles import Roles, is_complete, require_complete, without
from hedgerow.data.table import Column, Kind, Table, fold
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import DataError, SettingError
from hedgerow.protocols.horizontal.setup.columns import (
    Columns,
    agreed_flags,
    agreed_kinds,
    describe,
    flags_among,
)
from hedgerow.protocols.vertical.job import OwnNames
from hedgerow.runtime.sources import check_site_count

Division = Literal["even", "label", "size", "vertical"]
Indices = NDArray[np.intp]
USUAL_CONCENTRATION = 0.5
_MIN_UNITS = 20  # at a site, if the table has twice that for each
_MAX_CLASSES = 20  # a numeric label with more values is skewed by its quantiles
_N_QUANTILES = 5
_MIN_TEST_UNITS = 10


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
        rest = order[n_sites * min(_MIN_UNITS, max(1, len(order) // (2 * n_sites))) :]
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
    by_site = [dealt[number::n_sites] for number in range(n_sites)]
    by_site[0] = [*by_site[0], *(name for name in table.names if name not in features)]
    return {name: only(table, [*own, id_column]) for name, own in zip(names, by_site, strict=True)}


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
    if column.kind == "text" or len(distinct) <= _MAX_CLASSES:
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


@dataclasses.dataclass(frozen=True)
class Sample:
    roles: Roles  # columns to drop are gone by now, and codes are text
    sites: dict[str, Table]  # no table here or in `pooled` has a test row, or a test person
    pooled: Table
    test: Table
    test_rows: dict[str, Indices]  # of `test`, for each site that has labels
    id_columns: tuple[str, ...] = ()

    def with_complete_test(self, names: Sequence[str]) -> "Sample":
        """Without the test rows that have a blank in these columns."""
        kept = is_complete(self.test, names)
        places = np.cumsum(kept) - 1
        by_site = {site: places[rows[kept[rows]]] for site, rows in self.test_rows.items()}
        return dataclasses.replace(self, test=self.test.take(kept), test_rows=by_site)

    @property
    def label_holder(self) -> str | None:
        return next(iter(self.test_rows)) if self.id_columns else None

    def alone(self, site: str) -> Table:
        return self.sites[site].without(*without(self.id_columns, self.roles.special))

    def without_validation(self) -> "Sample":
        column = self.roles.validation
        drop = (column,) if isinstance(column, str) else ()
        return dataclasses.replace(self, roles=replace(self.roles, validation=None, drop=drop))


def horizontal_sample(
    tables: Mapping[str, Table], roles: Roles, test_share: float, seed: int
) -> Sample:
    described = {name: _described(table, roles.drop) for name, table in tables.items()}
    kinds, scope = agreed_kinds(described, roles.drop), Scope(flags=agreed_flags(described))
    tables = {name: scope.view(table) for name, table in tables.items()}
    whole = Table({n: _stacked([t[n] for t in tables.values()], k) for n, k in kinds.items()})
    _require_columns([whole], without(roles.categorical, roles.drop))
    site_of_row = np.repeat(np.arange(len(tables)), [table.n_rows for table in tables.values()])
    is_test = hold_out(whole, roles, site_of_row, test_share, seed)
    return Sample(
        replace(roles, drop=(), categorical=()),
        {name: whole.take(~is_test & (site_of_row == at)) for at, name in enumerate(tables)},
        whole.take(~is_test),
        whole.take(is_test),
        {name: np.flatnonzero(site_of_row[is_test] == at) for at, name in enumerate(tables)},
    )


def vertical_sample(
    tables: Mapping[str, Table],
    roles: Roles,
    id_columns: tuple[str, ...],
    label_site: str | None,
    test_share: float,
    seed: int,
) -> Sample:
    """Test rows are among those that all sites have. The label holder keeps its other rows, which
    it could train on alone."""
    holder = label_holder(tables, roles.label, label_site)
    if roles.test:
        raise SettingError("This holds out test rows of its own. Drop the test column instead.")
    at = {name: OwnNames.of(name, table.names, None).column for name, table in tables.items()}
    by_site = [n for n in roles.drop if any(column(n) != n for column in at.values())]
    _require_columns(list(tables.values()), [*without(roles.drop, by_site), *roles.categorical])
    dropped = without(roles.drop, id_columns)
    tables = {name: table.without(*map(at[name], dropped)) for name, table in tables.items()}
    tables = _with_distinct_names(tables, holder, id_columns, roles.special)
    common = common_rows(tables, holder, id_columns)
    ids = without(id_columns, roles.special)
    pieces = [table.take(common[name]).without(*ids) for name, table in tables.items()]
    whole = Table({name: piece.stored(name) for piece in pieces for name in piece.names})
    is_test = hold_out(whole, roles, np.zeros(whole.n_rows, np.intp), test_share, seed)

    sites = {}
    for name, table in tables.items():
        units = people(table, roles.person if name == holder else None)
        sites[name] = table.take(~np.isin(units, units[common[name][is_test]]))
    return Sample(
        replace(roles, drop=(), categorical=()),
        sites,
        whole.take(~is_test),
        whole.take(is_test),
        {holder: np.arange(is_test.sum())},
        id_columns,
    )


def hold_out(
    table: Table, roles: Roles, site_of_row: Indices, share: float, seed: int
) -> NDArray[np.bool_]:
    """About `share` of the people at each site and in each class, each with all their rows."""
    if not 0.01 <= share <= 0.9:
        raise SettingError("The share of test rows must be between 0.01 and 0.9.")
    unit_of_row = people(table, roles.person)
    firsts = np.unique(unit_of_row, return_index=True)[1]
    stratum_of_row = strata(table, roles.event or roles.label)
    stratum = stratum_of_row[firsts]
    draws = np.random.default_rng([seed, 1]).random(len(firsts))
    order = np.lexsort((draws, site_of_row[firsts], stratum))
    # Each class counts from 0, so its first person always stays to be trained on.
    place = np.arange(len(order)) - np.searchsorted(stratum[order], stratum[order])
    is_test = np.empty(len(order), bool)
    is_test[order] = np.floor((place + 1) * share) > np.floor(place * share)
    # People are sorted by their first rows, and a rare class may be only in later ones.
    for unseen in np.setdiff1d(stratum_of_row, stratum_of_row[~is_test[unit_of_row]]):
        is_test[unit_of_row[np.argmax(stratum_of_row == unseen)]] = False
    if is_test.sum() < _MIN_TEST_UNITS:
        raise DataError(
            f"Only {is_test.sum()} {'people' if roles.person else 'rows'} would be tested on, and "
            f"an interval needs {_MIN_TEST_UNITS}. Give more data, or test on a larger share."
        )
    return is_test[unit_of_row]


def _described(table: Table, drop: Sequence[str]) -> Columns:
    own = describe(table, drop)
    return replace(own, flags=flags_among({name: table[name].levels for name in own.kinds}))


def _stacked(columns: Sequence[Column], kind: Kind) -> Column:
    if kind != "text":
        return Column(kind, np.concatenate([column.values for column in columns]))
    places: dict[str, int] = {}
    codes = []
    for text in map(Column.as_text, columns):
        by_level = [places.setdefault(level, len(places)) for level in text.levels]
        codes.append(np.array([*by_level, -1], np.int32)[text.values])
    return Column("text", np.concatenate(codes), tuple(places))


def _require_columns(tables: Sequence[Table], names: Sequence[str]) -> None:
    if absent := without(names, [name for table in tables for name in table.names]):
        raise DataError(f"No site has a column {absent[0]!r}. Check its spelling.")


def label_holder(tables: Mapping[str, Table], label: str, wanted: str | None) -> str:
    holders = [name for name, table in tables.items() if label in table and wanted in (None, name)]
    if not holders:
        where = f"No site named {wanted!r} has" if wanted else "No site has"
        raise DataError(f"{where} a label column {label!r}.")
    if len(holders) > 1:
        raise SettingError(
            f"Several sites have a column {label!r}. Name the one that holds the label, with "
            "--label-site (in Python, label_site=)."
        )
    return holders[0]


def _with_distinct_names(
    tables: Mapping[str, Table], holder: str, id_columns: Sequence[str], special: Sequence[str]
) -> dict[str, Table]:
    """A feature's name that is used twice becomes `site.name`, as in an opened model."""
    uses = Counter(fold(name) for table in tables.values() for name in table.names)
    renamed = {}
    for site, table in tables.items():
        features = without(table.names, [*id_columns, *(special if site == holder else ())])
        names = {name: f"{site}.{name}" for name in features if uses[fold(name)] > 1}
        renamed[site] = Table({names.get(name, name): table.stored(name) for name in table.names})
    return renamed


def common_rows(
    tables: Mapping[str, Table], holder: str, id_columns: Sequence[str]
) -> dict[str, Indices]:
    """Each site's rows of the ids that all have, in the label holder's order."""
    rows = {}
    for name, table in tables.items():
        try:
            ids = canonical_ids(table, id_columns)
            if name == holder and ids.is_repeat.any():
                raise DataError("Ids must not repeat in a comparison or an audit.")
            ids.refuse_repeats()
        except DataError as error:
            raise DataError(f"Site {name!r}: {error}") from None
        rows[name] = {text: row for row, text in enumerate(ids.text()) if text}
    common = [text for text in rows[holder] if all(text in by_id for by_id in rows.values())]
    if not common:
        raise DataError("The sites have no id in common. Check that they write ids alike.")
    return {name: np.array([by_id[text] for text in common]) for name, by_id in rows.items()}
