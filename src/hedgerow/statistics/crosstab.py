"""A cross-tabulation, with Pearson's test. `disclosure/tables.py` protects its counts."""

from collections.abc import Mapping, Sequence
from math import ceil, fsum, prod
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.schema import Domain, Schema
from hedgerow.data.table import Kind, Table, fold
from hedgerow.disclosure import tables
from hedgerow.disclosure.tables import BLANK, MAX_LEVELS, OTHER, Tabulated, with_other_and_blank
from hedgerow.errors import SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.dp.source import Z_SIGNIFICANT, Noisy
from hedgerow.privacy.accountant import Guarantee
from hedgerow.protocols.horizontal.dp.aggregator import (
    GaussianMechanism,
    Histograms,
    NoisyAggregator,
    PrivateQuery,
)
from hedgerow.protocols.horizontal.dp.job import PrivateRows
from hedgerow.protocols.horizontal.setup.columns import kind_of
from hedgerow.statistics.statistic import Statistic, as_text

_FEWEST_EXPECTED = 5
# In floors: the rows that can move within a band of the statistic, and the fewest values that a
# band leaves a small cell.
_BAND_ROWS, _FEWEST_VALUES = 1 / 2, 1 / 4
_LARGEST_WHOLE = 2**24  # that a float32 holds exactly


class CrossTable(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `hedgerow.crosstab`.

    Attributes
    ----------
    by : tuple of str
        The column whose values label the rows, and the one whose values label the columns.
    index, columns : list of str
        Those labels: values as text, and then "(other)" and "(blank)" if there are enough.
    counts : list of list of int or None
        The number of rows in each cell, or None where it is suppressed.
    noise : float
        The standard deviation of the noise in each count; 0 if counts are exact.
    notes : list of str
        What disclosure control has changed.
    privacy : Guarantee or None
        The differential privacy of a table with an epsilon.
    test : ChiSquared or None
        Pearson's test that the rows and the columns shown are independent, from the true counts
        and with no continuity correction. A table with an epsilon has none.
    """

    by: tuple[str, str]
    index: list[str]
    columns: list[str]
    counts: list[list[int | None]]
    noise: float = 0.0
    notes: list[str] = []
    privacy: Guarantee | None = None
    test: ChiSquared | None = None

    def __post_init__(self) -> None:
        if [len(line) for line in self.counts] != [len(self.columns)] * len(self.index):
            raise ValueError("The counts do not fit the labels")

    def __repr__(self) -> str:
        return as_text(self.lines(), self.remarks)

    @property
    def remarks(self) -> list[str]:
        return [f"Pearson's test: {self.test}."] * bool(self.test) + self.notes

    def lines(self) -> list[list[str]]:
        """The header and then each row, as text, with a star where a count is suppressed."""
        return [[" \\ ".join(self.by), *self.columns]] + [
            [label, *("*" if count is None else f"{count:,}" for count in line)]
            for label, line in zip(self.index, self.counts, strict=True)
        ]

    def long_form(self) -> dict[str, list[Any]]:
        """A row for each cell, as `--out` writes it."""
        return {
            "row_value": [label for label in self.index for _ in self.columns],
            "column_value": self.columns * len(self.index),
            "count": [count for line in self.counts for count in line],
        }

    def to_frame(self) -> Any:
        """The counts as `pandas.crosstab` lays them out, with `pandas.NA` where suppressed."""
        import pandas as pd  # type: ignore[import-untyped]

        index = pd.Index(self.index, name=self.by[0])
        return pd.DataFrame(self.counts, index, pd.Index(self.columns, name=self.by[1]), "Int64")


class CrossTabulation(Statistic, frozen=True):
    """Counts of the column `index` by the column `columns`."""

    result_type: ClassVar[type] = CrossTable
    index: str
    columns: str

    def __post_init__(self) -> None:
        if fold(self.index) == fold(self.columns):
            raise SettingError("A cross-tabulation needs two different columns.")

    @property
    def named_columns(self) -> Sequence[str]:
        return self.index, self.columns

    def compute(
        self, table: Table, kinds: Mapping[str, Kind], coordinator: SiteChannel, thin: Sequence[str]
    ) -> CrossTable:
        named, floor = dict(kind_of(kinds, name) for name in self.named_columns), coordinator.floor
        levels = tables.find_levels(coordinator, table, named)
        if lacking := [name for name in named if name not in levels]:
            raise tables.too_few_levels(lacking[0], floor, "be cross-tabulated")
        down, across = levels.values()
        (found,) = tables.tabulate(coordinator, table, [(down, across)])
        shown = found.shown.astype(object)
        shown[found.is_hidden] = None
        notes = [*down.notes, *across.notes, *tables.notes_on([found], floor)]
        if _expected(found.exact).min() < _FEWEST_EXPECTED:
            notes.append(
                f"Some cells expect under {_FEWEST_EXPECTED} rows, so the chi-squared test's "
                "p-value may be inaccurate. Derive wider categories in the study."
            )
        return CrossTable(
            by=(down.name, across.name),
            index=[down.labels[at] for at in down.order],
            columns=[across.labels[at] for at in across.order],
            counts=shown[np.ix_(down.order, across.order)].tolist(),
            noise=tables.noise_of(floor),
            notes=notes,
            test=pearson_test(found, floor),
        )

    def check_schema(self, schema: Schema) -> None:
        for name in self.named_columns:
            _public_labels(name, schema[name])

    def coordinate_private(self, aggregator: NoisyAggregator) -> CrossTable:
        """Noise stands in for suppression, whose pattern would depend on the rows."""
        query = _NoisyCounts.of(self.named_columns, aggregator)
        (counts, std), guarantee = aggregator.ask(query), aggregator.guarantee()
        (down, across), (first, second) = query.labels, query.places
        rows, columns = _worth_showing(counts, std), _worth_showing(counts.T, std)
        return CrossTable(
            by=(aggregator.features[first].name, aggregator.features[second].name),
            index=[down[at] for at in rows],
            columns=[across[at] for at in columns],
            counts=np.rint(counts[np.ix_(rows, columns)]).clip(0).astype(int).tolist(),
            noise=std,
            notes=[
                f"Differentially private, with {guarantee}. Counts have noise with a standard "
                f"deviation of {std:,.1f}, and negative ones are shown as 0. Blanks and other "
                "values are left out if the noise could explain them."
            ],
            privacy=guarantee,
        )

    def serve_private(self, mechanism: GaussianMechanism) -> None:
        mechanism.answer(mechanism.rows, _NoisyCounts.of(self.named_columns, mechanism))


def pearson_test(table: Tabulated, floor: Floor) -> ChiSquared:
    """With the margins, an exact statistic is an equation in the cells. So unless all are shown
    exactly, its root is rounded down to a band. One edge is at p = 0.05, so that the test's verdict
    there is the exact one, unless that edge would tell too much of a small cell."""
    from scipy.special import chdtri  # slow to import

    expected = _expected(table.exact)
    residuals, degrees = table.exact - expected, prod(n - 1 for n in expected.shape)
    statistic = fsum((residuals**2 / expected).flat)
    if not (floor.protects_rows or table.is_hidden.any()):
        return ChiSquared.of(statistic, degrees, digits=10)
    # The root is a norm. One row that moves around a rectangle changes it by this much at most.
    lines = (np.argsort(expected.sum(axis=axis), kind="stable")[:2] for axis in (1, 0))
    width = _BAND_ROWS * floor.rows * fsum((1 / expected[np.ix_(*lines)]).flat) ** 0.5
    critical = ceil(chdtri(degrees, 0.05) ** 0.5 * 1e6) / 1e6
    roots = _along_small_cells(table, expected, statistic, floor.rows) ** 0.5

    def edge(step: int, direction: int) -> float:
        while (root := critical + step * width) > width / 2 or (step == 0):
            sides = np.minimum((roots < root).sum(axis=1), (roots >= root).sum(axis=1))
            if not ((sides > 0) & (sides < _FEWEST_VALUES * floor.rows)).any():
                return float(root)
            step += direction
        return 0.0 if direction < 0 else edge(step + 1, direction)

    step = int((statistic**0.5 - critical) // width)
    low, high = (ChiSquared.of(root**2, degrees, 8) for root in (edge(step, -1), edge(step + 1, 1)))
    return msgspec.structs.replace(low, p_low=high.p_value)


def _expected(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.outer(counts.sum(axis=1), counts.sum(axis=0).astype(float)) / counts.sum()


def _along_small_cells(
    table: Tabulated, expected: NDArray[np.float64], statistic: float, floor: int
) -> NDArray[np.float64]:
    """(small cells, floor): the statistic if each had any other small count, and the corners of a
    suppressed rectangle made up the margins. NaN where the table would then look different."""
    found, is_hidden = np.empty((table.is_small.sum(), floor)), table.is_hidden
    signs = np.array([1, -1, -1, 1])
    for out, (i, j) in zip(found, np.argwhere(table.is_small), strict=True):
        corners = expected * (is_hidden & is_hidden[i] & is_hidden[:, [j]])
        corners[i] = corners[:, j] = -1
        k, m = np.unravel_index(corners.argmax(), corners.shape)
        cells = np.array([i, i, k, k]), np.array([j, m, j, m])
        moves = np.outer(np.arange(floor) - table.judged[i, j], signs)
        residuals, judged = table.exact[cells] - expected[cells], table.judged[cells] + moves
        out[:] = statistic + (moves * (2 * residuals + moves) / expected[cells]).sum(axis=1)
        out[((judged < 0) | ((judged < floor) != table.is_small[cells])).any(axis=1)] = np.nan
    return found.clip(0)


class _NoisyCounts(PrivateQuery[PrivateRows, tuple[NDArray[np.float64], float]]):
    """One histogram over the schema's pairs of values, with the whole budget. The answer is the
    counts and the standard deviation of their noise."""

    places: list[int]  # of the two columns, among the job's features
    labels: list[list[str]]
    lowest: list[float]  # the encoded value of each column's first label

    @classmethod
    def of(cls, names: Sequence[str], party: NoisyAggregator | GaussianMechanism) -> "_NoisyCounts":
        folded = [fold(feature.name) for feature in party.features]
        places = [folded.index(fold(name)) for name in names]
        domains = [party.domains[at] for at in places]
        return cls(
            places, list(map(_public_labels, names, domains)), [d.bounds[0] for d in domains]
        )

    def histograms(self) -> Histograms:
        return Histograms(1.0, (prod(map(len, self.labels)),))

    def contributions(self, rows: PrivateRows) -> Any:
        cells: Any = 0
        for at, labels, lowest in zip(self.places, self.labels, self.lowest, strict=True):
            values, size = rows.columns[at], len(labels)
            codes = np.where(values == np.rint(values), values - lowest, size - 2)
            cells = cells * size + np.where(np.isnan(values), size - 1, codes).astype(np.intp)
        return [cells], None

    def decode(self, totals: Noisy) -> tuple[NDArray[np.float64], float]:
        return totals.totals[0].reshape(len(self.labels[0]), -1), totals.noise_std


def _public_labels(name: str, domain: Domain) -> list[str]:
    """The schema's categories, or the whole numbers in a narrow range; then others and blanks."""
    if domain.categories:
        return with_other_and_blank(domain.names)
    low, high = domain.bounds
    is_whole = not (low % 1 or high % 1 or domain.dates) and max(-low, high) < _LARGEST_WHOLE
    if not is_whole or high - low >= MAX_LEVELS:
        raise SettingError(
            f"To cross-tabulate {name!r} under an epsilon, list its categories in the schema, or "
            f"give it a range of at most {MAX_LEVELS} whole numbers."
        )
    return [*map(str, range(int(low), int(high) + 1)), OTHER, BLANK]


def _worth_showing(counts: NDArray[np.float64], std: float) -> list[int]:
    """The lines of named values, and those of the last two that stand clear of the noise."""
    is_clear = counts.sum(axis=1) > Z_SIGNIFICANT * std * counts.shape[1] ** 0.5
    return [at for at in range(len(counts)) if at < len(counts) - 2 or is_clear[at]]
