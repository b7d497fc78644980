"""Table 1: each column by group, with standardised differences.

The summary of all rows and every cross-tabulation must be taken as known. So categories, flags and
numbers of few values get the very counts of their cross-tabulation with the groups. Any other
figure that is withheld from one group is withheld from a second, or it would follow from the whole.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import fsum, isnan
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.roles import NO_LABEL, Named, Roles, named_roles, without
from hedgerow.data.table import Kind, Table, fold, format_array
from hedgerow.data.values import is_numeral, truth
from hedgerow.data.write import as_frame
from hedgerow.disclosure import tables
from hedgerow.disclosure.bins import listing
from hedgerow.disclosure.cells import union_quantiles
from hedgerow.disclosure.floor import RowCounts, counted_rows, effective_rows, require_rows
from hedgerow.disclosure.groups import require_apart
from hedgerow.disclosure.tables import BLANK, Flags, Levels, Tabulated
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import HiddenAggregator, Layout, Query, Sum
from hedgerow.federation.secure_sum import Reals
from hedgerow.models.design import Floats
from hedgerow.models.trees.binning import Cells, sorted_keys
from hedgerow.protocols.horizontal.setup.columns import kind_of
from hedgerow.statistics.statistic import Statistic, as_text
from hedgerow.statistics.summary import (
    FEW_VALUES,
    FIELDS,
    SHARES,
    has_rare_values,
    long_rows,
    rough_moments,
    value_counts,
)

OVERALL = "(overall)"
_LARGEST = 1e55  # a sum of squares that fits a secure sum
# In floors: the typical rows whose part in a mean is its unit, to hide values or only a count.
_HIDING_VALUES, _HIDING_COUNT = 1 / 2, 1 / 8


class GroupColumn(msgspec.Struct, kw_only=True):
    """One column's figures in one group. What is withheld is None, or left out.

    Attributes
    ----------
    kind : {"number", "boolean", "date", "text", "empty"}
    count : int or None
        The rows that are not blank.
    missing_share : float or None
    mean, std : float or None
        Of the finite values. Dates are in days since 1970.
    quantiles : dict of float to float
        By level: 0.05, 0.25, 0.5, 0.75 and 0.95. A weighted table has none.
    categories : dict of str to int or None
        For text, flags and numbers of few values: the rows of each, as in a cross-tabulation.
    shares : dict of str to float or None
        Each category's share of the group's rows, or of its weight.
    difference : float or None
        The standardised difference of the mean from the first group's.
    differences : dict of str to float or None
        The same for each category's share.
    """

    kind: Kind
    count: int | None = None
    missing_share: float | None = None
    mean: float | None = None
    std: float | None = None
    quantiles: dict[float, float] = {}
    categories: dict[str, int | None] = {}
    shares: dict[str, float | None] = {}
    difference: float | None = None
    differences: dict[str, float | None] = {}


class Group(msgspec.Struct):
    """The `rows` of a group, its `columns`' figures and, with weights, its `effective_rows`."""

    rows: int
    columns: dict[str, GroupColumn]
    effective_rows: float | None = None


class TableOne(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `hedgerow.stats` with `by`. It prints as a paper's first table.

    Attributes
    ----------
    by : str
    groups : dict of str to Group
        In the study's order. Differences are from the first.
    noise : float
        The standard deviation of the noise in each category's count; 0 if counts are exact.
    notes : list of str
        What disclosure control has changed.
    overall : Group or None
        All groups together, as in the summary. A weighted table has none.
    """

    by: str
    groups: dict[str, Group]
    noise: float = 0.0
    notes: list[str] = []
    overall: Group | None = None

    def __post_init__(self) -> None:
        layouts = {
            tuple((name, *c.categories, *c.shares) for name, c in group.columns.items())
            for group in self._shown.values()
        }
        if len(layouts) != 1:
            raise ValueError("The groups do not have the same columns")

    def __repr__(self) -> str:
        return as_text(self.lines(), self.notes)

    @property
    def _shown(self) -> dict[str, Group]:
        title = OVERALL
        while title in self.groups:
            title = f"({title})"
        return self.groups | ({title: self.overall} if self.overall else {})

    def lines(self) -> list[list[str]]:
        """The header and then each row, as text, with a star where a figure is withheld."""
        (first, *others), groups = self.groups, list(self._shown.values())
        titles = ["SMD" if len(others) == 1 else f"SMD {name} - {first}" for name in others]
        lines = [[self.by, *self._shown, *titles], ["rows", *(f"{g.rows:,}" for g in groups)]]
        if groups[0].effective_rows:
            lines.append(["effective rows", *(_figure(g.effective_rows, ",.0f") for g in groups)])
        for name in groups[0].columns:
            lines += _lines(name, [group.columns[name] for group in groups], len(self.groups))
        return [line + [""] * (len(lines[0]) - len(line)) for line in lines]

    def long_form(self) -> dict[str, list[Any]]:
        """A row for each group, column and category, as `--out` writes it."""
        rows = [
            {"group": title, **row}
            for title, group in self._shown.items()
            for row in long_rows(group.rows, group.columns)
        ]
        return {
            field: [row.get(field) for row in rows] for field in ("group", *FIELDS, "difference")
        }

    def to_frame(self) -> Any:
        return as_frame(self.long_form())


def standardised_difference(
    mean: float | None, std: float | None, base_mean: float | None, base_std: float | None
) -> float | None:
    """Over the root of the two variances' mean. A share p has the variance p (1 - p)."""
    if mean is None or std is None or base_mean is None or base_std is None:
        return None
    spread = ((std * std + base_std * base_std) / 2) ** 0.5
    return _digits((mean - base_mean) / spread) if spread else None


class GroupSummaries(Statistic, frozen=True):
    """Table 1 of the `columns`, or of all that the job may see."""

    result_type: ClassVar[type] = TableOne
    by: str
    weight: str | None = None
    columns: tuple[str, ...] = ()
    declared_groups: tuple[str, ...] = ()
    is_subset: bool = False

    def __post_init__(self) -> None:
        if self.weight is not None and fold(self.weight) == fold(self.by):
            raise SettingError("The groups and the weights must be different columns.")

    @property
    def named(self) -> Named:
        return named_roles(groups=self.by, weight=self.weight)

    @property
    def named_columns(self) -> Sequence[str]:
        roles = [name for _, name in self.named]
        return [*roles, *without(self.columns, roles)] if self.columns else ()

    def at_site(self, declared_groups: tuple[str, ...], is_subset: bool) -> Self:
        return msgspec.structs.replace(self, declared_groups=declared_groups, is_subset=is_subset)

    def compute(
        self, table: Table, kinds: Mapping[str, Kind], coordinator: SiteChannel, thin: Sequence[str]
    ) -> TableOne:
        if self.weight:
            weights = Roles(label=NO_LABEL, weight=self.weight).weights(table)
            return self.summarise(table, kinds, coordinator, thin, weights)
        return self.summarise(table, kinds, coordinator, thin, None, has_overall=True)

    def summarise(
        self,
        table: Table,
        kinds: Mapping[str, Kind],
        coordinator: SiteChannel,
        thin: Sequence[str],
        weights: Any,
        has_overall: bool = False,
    ) -> TableOne:
        """With any `weights` for this site's rows, or None."""
        (by, by_kind), floor = kind_of(kinds, self.by), coordinator.floor
        wanted = [kind_of(kinds, name)[0] for name in self.columns] or list(kinds)
        names = without([*dict.fromkeys(wanted)], [name for _, name in self.named])
        if not (groups := tables.find_levels(coordinator, table, {by: by_kind}).get(by)):
            raise tables.too_few_levels(by, floor, "give groups")
        work = _Summariser(coordinator, groups, weights)

        values = {name: work.split(table[name].values) for name in names if kinds[name] != "text"}
        keys = {name: list(map(sorted_keys, parts)) for name, parts in values.items()}
        cells = dict(zip(values, value_counts(coordinator, list(keys.values())), strict=True))
        numbers = [name for name in values if not has_few_values(cells[name], floor.rows)]
        texts = {name: kinds[name] for name in without(names, numbers)}
        levels = tables.find_levels(coordinator, table, texts) if texts else {}
        counted = tables.tabulate(coordinator, table, [(one, groups) for one in levels.values()])
        found = work.categories(list(levels.values()), counted, kinds)

        members = [groups.codes == code for code in range(len(groups.labels))]
        present = [~table[name].missing() for name in numbers]
        are_near = require_apart(coordinator, table, by, self.declared_groups, members, present)
        # Within one group, a subset may differ from the whole by a single row.
        are_thin = [
            is_near or self.is_subset or not without([name], thin)
            for name, is_near in zip(numbers, are_near, strict=True)
        ]
        found |= work.numbers(
            {name: values[name] for name in numbers}, keys, cells, are_thin, kinds
        )

        for columns in found.values():
            _add_differences([columns[at] for at in groups.order])
        work.note(
            "If there are rare values or blanks in {}, too few for a line, they count with "
            "(other), or else with the smallest category.",
            [name for name, one in levels.items() if one.notes],
        )
        work.note(
            f"There are no lines for {{}}, since no two values have {floor.rows} rows.",
            without(list(texts), list(levels)),
        )
        summaries = {
            groups.labels[at]: Group(
                int(work.sizes[at]),
                {name: found[name][at] for name in names if name in found},
                None if weights is None else float(f"{work.effective[at]:.4g}"),
            )
            for at in groups.order
        }
        whole = {name: work.overall[name] for name in names if name in work.overall}
        overall = Group(int(work.sizes.sum()), whole) if has_overall else None
        notes = [*groups.notes, *tables.notes_on(counted, floor), *work.notes]
        return TableOne(
            by=by, groups=summaries, noise=tables.noise_of(floor), notes=notes, overall=overall
        )


def has_few_values(cells: Cells, floor: int) -> bool:
    """Whether a column of numbers is as good as categories, given its `value_counts`."""
    is_common = (cells.sizes >= floor) & (cells.low == cells.high)
    return len(cells.low) <= FEW_VALUES and int(is_common.sum()) >= 2


class GroupMoments(Query[Any, Any]):
    """(columns, groups, 4): of the finite values, the sums of w, w², wx and wx². A site squares
    about its own mean, so that a variance survives a large one."""

    values: Mapping[str, Sequence[Floats]]
    weights: Sequence[Floats | None]

    def layout(self) -> Layout:
        return Reals(4 * len(self.values) * len(self.weights))

    def local(self, rows: Any) -> Iterator[Fraction]:
        for name, groups in self.values.items():
            for values, weights in zip(groups, self.weights, strict=True):
                x, w = values, weights
                if not (kept := np.isfinite(x)).all():
                    x, w = x[kept], None if w is None else w[kept]
                total, squares = (len(x),) * 2 if w is None else (w.sum(), (w * w).sum())
                with np.errstate(all="ignore"):
                    mean = (x if w is None else x * w).sum(dtype=float) / (total or 1)
                    x = np.subtract(x, mean, dtype=float)
                    spread = np.einsum("i,i", x, x if w is None else x * w)
                if not total * mean**2 + spread < _LARGEST:
                    raise DataError(f"Column {name!r} has values too large to square. Drop it.")
                total, squares, mean, spread = map(Fraction, (total, squares, mean, spread))
                yield from (total, squares, total * mean, spread + total * mean**2)

    def decode(self, totals: Any) -> Any:
        return np.array(totals, object).reshape(-1, len(self.weights), 4)


class _Summariser(HiddenAggregator):
    """A site's work on all sites' groups. Each column gets a list, in the order of the codes."""

    def __init__(self, coordinator: SiteChannel, groups: Levels, weights: Floats | None) -> None:
        super().__init__(coordinator)
        self.notes, self._codes, self._weights = list[str](), groups.codes, weights
        self._members = [np.flatnonzero(groups.codes == at) for at in range(len(groups.labels))]
        own = list(map(len, self._members))
        self.sizes, self._judged = self.ask_all(Sum(own), RowCounts(own))
        self.effective, self.overall = self.sizes, dict[str, GroupColumn]()
        if weights is not None:
            self._totals, self.effective = self._weigh(groups.codes, len(own))
            require_rows(self.floor, self.effective, "With its weights, each group")

    def split(self, values: Floats) -> list[Floats]:
        return [values[rows] for rows in self._members]

    def note(self, words: str, names: Sequence[str]) -> None:
        self.notes += [words.format(listing(names))] * bool(names)

    def categories(
        self, levels: Sequence[Levels], counted: Sequence[Tabulated], kinds: Mapping[str, Kind]
    ) -> dict[str, list[GroupColumn]]:
        found, uneven = {}, []
        for one, table in zip(levels, counted, strict=True):
            amounts, totals = np.where(table.is_hidden, np.nan, table.shown), self.sizes
            if self._weights is not None:
                cells = one.codes * len(self.sizes) + self._codes
                weights, effective = (
                    x.reshape(-1, len(totals)) for x in self._weigh(cells, amounts.size)
                )
                # The count's noise carries over, or equal weights would give the exact count.
                amounts, totals = amounts * weights / np.maximum(table.exact, 1), self._totals
                if self.floor.binds and (effective < self.floor.rows)[~table.is_hidden].any():
                    amounts[:] = np.nan
                    uneven.append(one.name)
            shares = amounts / np.where(np.isnan(sums := amounts.sum(axis=0)), totals, sums)
            margin, n = table.exact.sum(axis=1), self.sizes.sum()  # which the summary gives
            self.overall[one.name] = _of_categories(one, kinds[one.name], margin, margin / n, n, n)
            counts = np.where(table.is_hidden, np.nan, table.shown)
            found[one.name] = [
                _of_categories(one, kinds[one.name], *parts)
                for parts in zip(counts.T, shares.T, self.sizes, self.effective, strict=True)
            ]
        self.note(
            "No shares are shown for {}, where the weights leave a cell too few rows.", uneven
        )
        return found

    def numbers(
        self,
        values: Mapping[str, Sequence[Floats]],
        keys: Mapping[str, Sequence[Any]],
        cells: Mapping[str, Cells],
        are_thin: Sequence[bool],
        kinds: Mapping[str, Kind],
    ) -> dict[str, list[GroupColumn]]:
        if not values:
            return {}
        floor, binds, n_groups = self.floor.rows, self.floor.binds, len(self.sizes)
        pieces = [piece for groups in values.values() for piece in groups]
        weights = [None] * n_groups if self._weights is None else self.split(self._weights)
        own = np.reshape([np.count_nonzero(~np.isnan(x)) for x in pieces], (-1, n_groups))
        counts, moments = self.ask_all(Sum(own), GroupMoments(values, weights))
        places = np.full((len(values) * (n_groups + 1), len(SHARES)), np.nan)
        if self._weights is None:
            unions = [union for name in values for union in (*zip(keys[name]), keys[name])]
            places = union_quantiles(self.coordinator, unions, SHARES)

        found, uncounted, withheld, rough = {}, [], [], []
        for name, count, sums, place, is_thin in zip(
            values, counts, moments, np.split(places, len(values)), are_thin, strict=True
        ):
            histogram = cells[name].counts
            n_values = histogram.sum(axis=0)
            fewest = np.minimum(n_values, sizes := effective_rows(sums[:, 0], sums[:, 1]))
            no_count, no_mean, is_rough = np.zeros(n_groups, bool), fewest < max(floor, 2), False
            if binds:
                sides = np.minimum(n_values, self._judged - n_values)
                no_count = _with_complement((sides > 0) & (sides < floor), sides, floor)
                varied = np.minimum(fewest, n_values - histogram.max(axis=0, initial=0))
                no_mean |= _with_complement((varied > 0) & (varied < floor), varied, floor)
                no_mean |= _with_complement(
                    no_mean & (n_values > 0) & (fewest < floor), varied, floor
                )
                # With the whole's, exact means would give the counts of a few values.
                is_rough = is_thin or has_rare_values(cells[name], floor)
                is_rough |= ((histogram > 0).sum(axis=0) <= FEW_VALUES)[varied > 0].any()
            found[name] = [GroupColumn(kind=kinds[name]) for _ in range(n_groups)]
            for at, column in enumerate(found[name]):
                if not no_count[at]:
                    column.count = int(count[at])
                    column.missing_share = float(1 - count[at] / self.sizes[at])
                if not no_mean[at]:
                    column.mean, column.std = _mean_and_std(*sums[at])
                if n_values[at] >= floor:
                    column.quantiles = _by_share(place[at])
            self.overall[name] = whole = GroupColumn(kind=kinds[name])
            if self._weights is None:
                self._fill_overall(whole, cells[name], int(count.sum()), sums, place[-1], is_thin)
            uncounted += [name] * bool(no_count.any())
            withheld += [name] * bool(no_mean.any())
            if self.floor.protects_rows and (is_rough or no_count.any()) and not no_mean.all():
                self._round(found[name], sizes, _HIDING_VALUES if is_rough else _HIDING_COUNT)
                rough.append(name)
        few = f"under {floor} rows"
        self.note(f"Some counts of blanks in {{}} are suppressed (*), to hide {few}.", uncounted)
        self.note(f"Some means of {{}} are withheld (*), since one would rest on {few}.", withheld)
        self.note("The means and deviations of {} are rounded, to hide a few rows.", rough)
        return found

    def _fill_overall(
        self, whole: GroupColumn, cells: Cells, count: int, sums: Any, place: Floats, is_thin: bool
    ) -> None:
        """By the summary's rules, so that it tells nothing new."""
        floor, binds, n_values = self.floor.rows, self.floor.binds, cells.sizes.sum()
        if not (binds and 0 < min(n_values, self._judged.sum() - n_values) < floor):
            whole.count, whole.missing_share = count, float(1 - count / self.sizes.sum())
        if n_values < floor:
            return
        whole.quantiles, sums = _by_share(place), sums.sum(axis=0)
        if sums[0] >= max(floor, 2) and not (binds and n_values - cells.sizes.max() < floor):
            whole.mean, whole.std = mean, std = _mean_and_std(*sums)
            if binds and std and (is_thin or whole.count is None or has_rare_values(cells, floor)):
                size = whole.count or int(self.sizes.sum())
                whole.mean, whole.std = rough_moments(mean, std, size, floor)

    def _round(self, columns: Sequence[GroupColumn], sizes: Floats, share: float) -> None:
        """Each mean and deviation, to the part that some rows have in it: a `share` of the floor's
        typical rows, or the floor's rows that move between groups, which would change a count."""
        shown = [(c.mean, c.std) for c in columns if c.mean is not None and c.std is not None]
        spread = float(np.ptp(shown, axis=0).sum()) if shown else 0.0
        for column, size in zip(columns, sizes, strict=True):
            if column.mean is not None and column.std:
                most = max(column.std * share, spread * (column.count is None)) * self.floor.rows
                column.mean = tables.rounded(column.mean, most / size)
                column.std = tables.rounded(column.std, most / size)

    def _weigh(self, cells: NDArray[np.intp], n_cells: int) -> tuple[Floats, Floats]:
        """Each cell's weight, and its effective rows among those that count towards the floor."""
        assert self._weights is not None
        rows, weights = counted_rows(self.coordinator), self._weights
        own = [np.bincount(cells[rows], weights[rows] ** power, n_cells) for power in (1, 2)]
        totals = self.ask(Sum(np.array([np.bincount(cells, weights, n_cells), *own], float)))
        return totals[0], effective_rows(*totals[1:])


def _of_categories(
    levels: Levels, kind: Kind, counts: Floats, shares: Floats, n_rows: int, n_effective: float
) -> GroupColumn:
    """Of one group. What is withheld is NaN."""
    column, n_rows = GroupColumn(kind=kind), int(n_rows)
    for at in levels.order:
        column.categories[levels.labels[at]] = None if isnan(counts[at]) else int(counts[at])
        column.shares[levels.labels[at]] = None if isnan(shares[at]) else _digits(shares[at])
    if (blanks := column.categories.get(BLANK, 0)) is not None:
        column.count, column.missing_share = n_rows - blanks, blanks / n_rows
    named = [(label, p) for label, p in column.shares.items() if label != BLANK]
    pairs = [(float(x) if is_numeral(x) else truth(x), p) for x, p in named]
    known = [(x, p) for x, p in pairs if x is not None and p is not None]
    if kind in ("number", "boolean") and len(known) == len(pairs):
        total = fsum(p for _, p in known)
        mean, n = fsum(x * p for x, p in known) / total, total * n_effective
        variance = fsum((x - mean) ** 2 * p for x, p in known) / total * n / max(n - 1, 1)
        column.mean, column.std = _digits(mean), _digits(variance**0.5)
    return column


def _by_share(places: Floats) -> dict[float, float]:
    return {share: x for share, x in zip(SHARES, places.tolist(), strict=True) if not isnan(x)}


def _mean_and_std(weight: Any, squares: Any, first: Any, second: Any) -> tuple[float, float]:
    """From `GroupMoments`. The variance is unbiased under reliability weights."""
    variance = max(second - first**2 / weight, 0) / (weight - squares / weight)
    return _digits(float(first / weight)), _digits(float(variance) ** 0.5)


def _with_complement(is_few: Flags, sizes: NDArray[Any], floor: int) -> Flags:
    """Those groups and the smallest that reaches the floor, or else all."""
    if not is_few.any():
        return is_few
    spare = np.where(is_few | (sizes < floor), np.inf, sizes)
    return np.asarray(is_few | (np.arange(len(sizes)) == spare.argmin()) | np.isinf(spare).all())


def _add_differences(columns: Sequence[GroupColumn]) -> None:
    def of_share(share: float | None) -> tuple[float | None, float | None]:
        return share, None if share is None else max(share * (1 - share), 0) ** 0.5

    first, *others = columns
    for column in others:
        column.difference = standardised_difference(column.mean, column.std, first.mean, first.std)
        column.differences = {
            level: standardised_difference(*of_share(share), *of_share(first.shares[level]))
            for level, share in column.shares.items()
        }


def _digits(value: float) -> float:
    """So that the last bit, which may differ between machines, does not part the sites."""
    return float(f"{value:.13g}")


def _figure(value: float | None, form: str = "", kind: Kind = "number") -> str:
    if value is None:
        return "*"
    if kind == "date" and abs(value) < 1e6:
        return format_array(kind, np.array([value // 1]))[0]
    return format(value, form or (",.0f" if 1e4 <= abs(value) < 1e15 else ".4g"))


def _lines(name: str, columns: Sequence[GroupColumn], n_groups: int) -> Iterator[list[str]]:
    first, *others = columns[:n_groups]
    for level in first.categories:
        yield [
            f"{name}: {level}",
            *(
                f"{_figure(c.categories[level], ',')} ({_figure(c.shares[level], '.1%')})"
                for c in columns
            ),
            *(_figure(c.differences.get(level), ".3f") for c in others),
        ]
    if first.categories:
        return
    yield [
        f"{name}: mean (SD)",
        *(f"{_figure(c.mean, kind=c.kind)} ({_figure(c.std)})" for c in columns),
        *(_figure(c.difference, ".3f") for c in others),
    ]
    if any(column.quantiles for column in columns):
        quartiles = (
            [_figure(c.quantiles.get(share), kind=c.kind) for share in (0.5, 0.25, 0.75)]
            for c in columns
        )
        yield [f"{name}: median [quartiles]", *("{} [{}, {}]".format(*q) for q in quartiles)]
    if any(column.missing_share != 0 for column in columns):
        yield [f"{name}: blank", *(_figure(column.missing_share, ".1%") for column in columns)]
