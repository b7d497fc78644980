"""A summary of every column: counts, missing shares, moments, quantiles and categories."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import isnan
from typing import Any, ClassVar

import msgspec
import numpy as np

from hedgerow.data.encoding import Feature, look_up
from hedgerow.data.roles import without
from hedgerow.data.schema import Schema
from hedgerow.data.table import Kind, Table
from hedgerow.data.write import as_frame
from hedgerow.disclosure.bins import listing
from hedgerow.disclosure.categories import common_categories
from hedgerow.disclosure.cells import counted_values, key_counter, quantiles, search, varies
from hedgerow.disclosure.floor import RowCounts, counted_rows, require_rows
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.messages import Message
from hedgerow.federation.query import HiddenAggregator, Layout, Query, Sum
from hedgerow.federation.secure_sum import Reals, exact_square_sum, exact_sum
from hedgerow.models.dp.binning import grid_partition
from hedgerow.models.dp.marginals import Distribution, Winsorised, estimate_marginals
from hedgerow.models.dp.source import Z_SIGNIFICANT, Floats, SumRequest
from hedgerow.models.trees.binning import MAX_CODES, Cells, sorted_keys
from hedgerow.privacy.accountant import Guarantee
from hedgerow.protocols.horizontal.dp.aggregator import GaussianMechanism, NoisyAggregator
from hedgerow.protocols.horizontal.dp.queries import (
    N_MOMENTS,
    RemoteSource,
    SiteSource,
    coordinate_moments,
    serve_moments,
)
from hedgerow.statistics.statistic import Statistic

SHARES = (0.05, 0.25, 0.5, 0.75, 0.95)  # the quantiles' levels
_QUANTILES = {f"quantile_{round(100 * share)}": share for share in SHARES}
FIELDS = ("column", "level", "count", "share", "mean", "std", *_QUANTILES)  # of the long form
FEW_VALUES = 6
MODE_SHARE = 1 / 8  # of the rows: `value_counts` finds any value that has as many
_ROWS_SHARE, _MOMENTS_SHARE = 0.05, 0.35
_TAIL_STDS, _MAX_TAIL = 4, 0.02
_VARIANCE_NOISE = 0.001  # in squared widths of the trimmed range: the most that widening may bring


class ColumnSummary(msgspec.Struct):
    """One column's figures. Dates are in days since 1970. What rests on too few rows is None or
    left out.

    Attributes
    ----------
    kind : {"number", "boolean", "date", "text", "empty"}
    count : int
        The rows that are not blank.
    missing_share : float
    mean, std : float or None
        Of the finite values. `std` is the sample's standard deviation.
    quantiles : dict of float to float
        By level: 0.05, 0.25, 0.5, 0.75 and 0.95.
    categories : dict of str to int
        For text: the rows of each named value, commonest first.
    """

    kind: Kind
    count: int
    missing_share: float
    mean: float | None = None
    std: float | None = None
    quantiles: dict[float, float] = {}
    categories: dict[str, int] = {}


class Summary(msgspec.Struct):
    """The result of `hedgerow.stats`: the number of `rows`, and the figures of the `columns`."""

    rows: int
    columns: dict[str, ColumnSummary]

    def long_form(self) -> dict[str, list[Any]]:
        """A row for each column and category, as `--out` writes it."""
        rows = list(long_rows(self.rows, self.columns))
        return {field: [row.get(field) for row in rows] for field in FIELDS}

    def to_frame(self) -> Any:
        return as_frame(self.long_form())


def long_rows(n_rows: int, columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Of a group or of the whole: its size, and each column's values and then its categories."""
    yield {"count": n_rows}
    for name, column in columns.items():
        found: dict[str, Any] = msgspec.structs.asdict(column) | {"column": name}
        share = None if column.missing_share is None else 1 - column.missing_share
        yield found | {"share": share} | {k: column.quantiles.get(q) for k, q in _QUANTILES.items()}
        for level, count in column.categories.items():
            share = found["shares"][level] if "shares" in found else count / n_rows
            row = {"column": name, "level": level, "count": count, "share": share}
            yield row | {"difference": found.get("differences", {}).get(level)}


Summaries = dict[str, ColumnSummary]


class PrivateColumnSummary(ColumnSummary):
    """The mean and `std` are those of the values once `clipped_to` these bounds."""

    clipped_to: tuple[float, float] | None = None
    mean_noise: float | None = None  # its standard deviation


class PrivateSummary(Summary):
    privacy: Guarantee
    count_noise: float  # the standard deviation, for a category

    @property
    def caveat(self) -> str:
        return (
            f"Differentially private, with {self.privacy}. Counts are out by about "
            f"{self.count_noise:,.0f}. Means are of clipped values: --json gives the bounds."
        )


class Summarised(Message):
    """The coordinator needs no more noisy sums."""


class ColumnSummaries(Statistic, frozen=True):
    """The summary of every column that the job may see."""

    result_type: ClassVar[type] = Summary

    def compute(
        self, table: Table, kinds: Mapping[str, Kind], coordinator: SiteChannel, thin: Sequence[str]
    ) -> Summary:
        floor = coordinator.floor
        own = [table.n_rows, *(int((~table[name].missing()).sum()) for name in kinds)]
        totals, judged = HiddenAggregator(coordinator).ask_all(Sum(own), RowCounts(own))
        require_rows(floor, judged[0], "The table")
        n_rows, hidden = int(totals[0]), []
        columns: Summaries = {}
        texts: Summaries = {}
        numbers: Summaries = {}
        for (name, kind), count, n_values in zip(
            kinds.items(), totals[1:], judged[1:], strict=True
        ):
            if floor.binds and 0 < min(n_values, judged[0] - n_values) < floor.rows:
                count = n_rows * (n_values >= floor.rows)
                hidden.append(name)
            columns[name] = ColumnSummary(kind, int(count), float(1 - count / n_rows))
            if n_values >= floor.rows:
                (texts if kind == "text" else numbers)[name] = columns[name]
        if hidden:
            coordinator.notes.append(
                f"Under {floor.rows} blanks or values are shown as none, in {listing(hidden)}."
            )
        _add_categories(coordinator, table, texts)
        _add_moments(coordinator, table, numbers)
        if floor.binds:
            _round_moments(coordinator, table, numbers, [*hidden, *thin])
        return Summary(n_rows, columns)

    def check_schema(self, schema: Schema) -> None:
        """Any schema will do."""

    def coordinate_private(self, aggregator: NoisyAggregator) -> PrivateSummary:
        """From noisy marginals and clipped moments."""
        source, domains = RemoteSource(aggregator), aggregator.domains
        everything = source.add(grid_partition([]))
        (count,), _ = source.sums(SumRequest("counts", _ROWS_SHARE, (everything,)))
        rows = source.n_rows = max(round(count.item()), 1)

        moments_share = _MOMENTS_SHARE * any(domain.range for domain in domains)
        share = 1 - _ROWS_SHARE - moments_share
        marginals = estimate_marginals(source, dict(enumerate(domains)), share, shrinks=False)
        count_std = marginals.noise_std
        columns = [
            _count_summary(feature, counts, rows, count_std)
            for feature, counts in zip(aggregator.features, marginals.counts, strict=True)
        ]
        distributions, numbers = marginals.numeric(domains), {}
        for column, distribution in distributions.items():
            if distribution.rows <= Z_SIGNIFICANT * count_std:
                continue
            columns[column].quantiles = {q: distribution.quantile(q) for q in SHARES}
            if distribution.low == distribution.high:
                columns[column].mean, columns[column].std = distribution.low, 0.0
            else:
                moment_std = (
                    source.noise_std(moments_share) * (N_MOMENTS * len(distributions)) ** 0.5
                )
                numbers[column] = _widest_bounds(distribution, count_std, moment_std)

        moments, moment_std = coordinate_moments(source, numbers, moments_share)
        for column, number in numbers.items():
            summary, (low, high, mean, std) = columns[column], number.measured(moments[column])
            summary.mean, summary.std, summary.clipped_to = mean, std, (low, high)
            # By the delta method, a mean that is off centre also carries the count's noise.
            off_centre = (2 * mean - low - high) / (high - low)
            summary.mean_noise = (
                moment_std / summary.count * (high - low) / 2 * float(np.hypot(1, off_centre))
            )
        source.broadcast(Summarised())
        named = zip((feature.name for feature in aggregator.features), columns, strict=True)
        return PrivateSummary(rows, dict(named), aggregator.guarantee(), count_std)

    def serve_private(self, mechanism: GaussianMechanism) -> None:
        serve_moments(SiteSource(mechanism), Summarised)


class Moments(Query[Table, Any]):
    """(columns, 3): each one's number of finite values, their sum and their sum of squares."""

    names: Sequence[str]

    def layout(self) -> Layout:
        return Reals(3 * len(self.names))

    def local(self, rows: Table) -> list[Fraction]:
        sums = []
        for name in self.names:
            values, what = rows[name].values, f"column {name!r}"
            finite = values[np.isfinite(values)].astype(np.float64)
            sums += [Fraction(len(finite)), exact_sum(finite, what), exact_square_sum(finite, what)]
        return sums

    def decode(self, totals: Any) -> Any:
        return np.array(totals, object).reshape(-1, 3)


def value_counts(coordinator: SiteChannel, columns: Sequence[Sequence[Any]]) -> list[Cells]:
    """Histograms of the `sorted_keys` in `columns[column][group]`, of the rows that count towards
    the floor. They tell a column's or a group's values apart if there are few, and find any that
    is very common."""
    floor = coordinator.floor.rows

    def is_worth_refining(_number: int, cells: Cells) -> Any:
        is_held = cells.counts > 0
        is_wanted = cells.counts > cells.counts.sum(axis=0) - floor
        is_wanted |= is_held.sum(axis=0) <= FEW_VALUES
        is_wanted |= MODE_SHARE * cells.sizes.sum() <= cells.sizes[:, None]
        return (is_held & is_wanted).any(axis=1) | _has_few_unknowns(cells, floor)

    counted = [[counted_values(coordinator, group) for group in groups] for groups in columns]
    return search(coordinator, len(columns), key_counter(counted), is_worth_refining)


def has_rare_values(cells: Cells, floor: int) -> bool:
    """Whether there are so few that the mean and the deviation would give their counts."""
    return _has_few_unknowns(cells, floor) and bool((cells.sizes < floor).any())


def _has_few_unknowns(cells: Cells, floor: int) -> bool:
    n_rare = int((cells.sizes < floor).sum())
    return n_rare <= FEW_VALUES and len(cells.low) - n_rare <= MAX_CODES


def _add_categories(coordinator: SiteChannel, table: Table, columns: Summaries) -> None:
    """Those that reach the floor, commonest first, with complementary suppression."""
    floor, judged = coordinator.floor, counted_rows(coordinator)
    found = common_categories(coordinator, (table[name].take(judged) for name in columns))
    own = [  # a coordinating site's rows had no say in which are named, but they count
        np.bincount(codes[codes >= 0].astype(np.intp), minlength=len(named))
        for name, (named, _) in zip(columns, found, strict=True)
        for codes in [look_up(table[name], [category.name for category in named], -1)]
    ]
    totals = HiddenAggregator(coordinator).ask_all(*map(Sum, own))
    withheld = []
    for (name, summary), (named, rare), rows in zip(columns.items(), found, totals, strict=True):
        order = np.argsort(-rows, kind="stable").tolist()
        # The rest follow from the margin, so if they are few the smallest category joins them.
        if floor.binds and (0 < rare < floor.rows or 0 < summary.count - rows.sum() < floor.rows):
            order = order[:-1]
            withheld.append(name)
        summary.categories = {named[at].name: int(rows[at]) for at in order}
    if withheld:
        coordinator.notes.append(
            f"One more category is left out of {listing(withheld)}, so that the count of those "
            f"with under {floor.rows} rows does not follow from the total."
        )


def _add_moments(coordinator: SiteChannel, table: Table, columns: Summaries) -> None:
    values, floor = [table[name].values for name in columns], coordinator.floor
    for summary, found in zip(
        columns.values(), quantiles(coordinator, values, SHARES), strict=True
    ):
        summary.quantiles = {
            s: v for s, v in zip(SHARES, found.tolist(), strict=True) if not isnan(v)
        }
    are_safe = varies(coordinator, values) if floor.binds else [True] * len(values)
    names = [name for name, is_safe in zip(columns, are_safe, strict=True) if is_safe]
    if withheld := without(list(columns), names):
        coordinator.notes.append(
            f"No mean is shown for {listing(withheld)}, where under {floor.rows} rows differ from "
            "the rest."
        )
    moments = HiddenAggregator(coordinator, table).ask(Moments(names))
    for name, (finite, total, squares) in zip(names, moments, strict=True):
        if finite >= max(floor.rows, 2):
            columns[name].mean = float(total / finite)
            columns[name].std = float(max(squares - total**2 / finite, 0) / (finite - 1)) ** 0.5


def _round_moments(
    coordinator: SiteChannel, table: Table, columns: Summaries, hidden: Sequence[str]
) -> None:
    """An exact mean shows a `hidden` count of blanks, or the few values by which a subset differs
    from other sets. With the deviation, it also gives the counts of a few rare values, since the
    common ones' are known from a summary that reads the column as categories."""
    floor, rounded = coordinator.floor.rows, []
    found = value_counts(coordinator, [[sorted_keys(table[name].values)] for name in columns])
    for (name, summary), cells in zip(columns.items(), found, strict=True):
        has_rare = has_rare_values(cells, floor)
        if summary.mean is not None and summary.std and (has_rare or not without([name], hidden)):
            summary.mean, summary.std = rough_moments(
                summary.mean, summary.std, summary.count, floor
            )
            rounded.append(name)
    if rounded:
        coordinator.notes.append(
            f"The mean and deviation of {listing(rounded)} are rounded, to hide a few rows."
        )


def rough_moments(mean: float, std: float, count: int, floor: int) -> tuple[float, float]:
    digits = -int(np.floor(np.log10(std * floor / count)))
    return round(mean, digits), round(std, digits)


def _count_summary(
    feature: Feature, counts: Floats, rows: int, noise_std: float
) -> PrivateColumnSummary:
    """Missing values that the noise could explain are taken for none."""
    missing = round(counts[0]) if counts[0] > Z_SIGNIFICANT * noise_std else 0
    summary = PrivateColumnSummary(feature.kind, rows - missing, missing / rows)
    if feature.kind == "text":
        named = zip(feature.categories, map(round, counts[1:].tolist()), strict=True)
        summary.categories = dict(sorted(named, key=lambda pair: -pair[1]))
    return summary


def _widest_bounds(distribution: Distribution, count_std: float, moment_std: float) -> Winsorised:
    """The bins that clearly hold rows, and as much of the range beyond as the noise allows."""
    rows = distribution.rows
    low, high = distribution.trimmed_range(min(_TAIL_STDS * count_std, _MAX_TAIL * rows))
    margin = (high - low) * max((_VARIANCE_NOISE * 8 * rows / moment_std) ** 0.5 - 1, 0) / 2
    return distribution.winsorised(low - margin, high + margin)
