"""Pearson's and Spearman's correlations, of the rows that have both columns.

With the means and deviations that `stats` gives, a correlation is a sum of products. It is withheld
if that sum would rest on a few rows, and rounded so that it gives no cell of a cross-tabulation.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import erfc, tanh
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import finite
from hedgerow.data.table import Kind, Table, fold
from hedgerow.data.write import as_frame
from hedgerow.disclosure.bins import listing
from hedgerow.disclosure.cells import counter, search
from hedgerow.disclosure.floor import RowCounts
from hedgerow.disclosure.tables import round_unit, rounded
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum
from hedgerow.models.design import Floats
from hedgerow.models.trees.binning import Cells, sorted_keys
from hedgerow.protocols.horizontal.setup.columns import kind_of
from hedgerow.statistics.statistic import Statistic, as_text
from hedgerow.statistics.summary import MODE_SHARE, value_counts
from hedgerow.statistics.table_one import GroupMoments, has_few_values

Method = Literal["pearson", "spearman"]
Mask = NDArray[np.bool_]
MAX_COLUMNS = 200
_BLOCK_CELLS = 1 << 16
_SAMPLE = 4096
_RANK_CELLS = 256  # at least, if the floor allows
_FEWEST_SQUARES = 3  # effective rows in a column's sum of squares
_ROUNDING_ERRORS = 0.015  # the unit of a correlation, in standard errors
_ROUNDING_ROWS = 1 / 2  # in floors: the rows that can move within a coarse unit
_Z = 1.959963984540054


class Correlation(msgspec.Struct, frozen=True):
    """Of the columns `first` and `second`, in the `rows` that have both. `low` and `high` are
    Fisher's 95% interval, and `p_value` its test of no correlation; both allow for any coarse
    rounding. None where it is withheld."""

    first: str
    second: str
    rows: int | None = None
    correlation: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None


class Correlations(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `hedgerow.correlations`. Index it by two columns' names.

    Attributes
    ----------
    method : {"pearson", "spearman"}
    columns : list of str
    pairs : list of Correlation
        One for each two columns.
    notes : list of str
        What disclosure control has changed.
    """

    method: Method
    columns: list[str]
    pairs: list[Correlation]
    notes: list[str] = []

    def __post_init__(self) -> None:
        if [(pair.first, pair.second) for pair in self.pairs] != [*combinations(self.columns, 2)]:
            raise ValueError("The pairs do not fit the columns")

    def __getitem__(self, names: tuple[str, str]) -> Correlation:
        for pair in self.pairs:
            if {pair.first, pair.second} == set(names):
                return pair
        raise KeyError(names)

    def __repr__(self) -> str:
        return as_text(self.lines(), self.notes)

    def matrix(self) -> Floats:
        """With NaN where a correlation is withheld."""
        matrix, upper = np.eye(len(self.columns)), np.triu_indices(len(self.columns), 1)
        matrix[upper] = matrix.T[upper] = np.array([p.correlation for p in self.pairs], float)
        return matrix

    def lines(self) -> list[list[str]]:
        """The header and then each row, as text, with a star where a correlation is withheld."""
        return [[self.method, *self.columns]] + [
            [name, *("*" if np.isnan(r) else f"{r:.3f}" for r in line)]
            for name, line in zip(self.columns, self.matrix(), strict=True)
        ]

    def long_form(self) -> dict[str, list[Any]]:
        """A row for each pair, as `--out` writes it."""
        return {f: [getattr(pair, f) for pair in self.pairs] for f in Correlation.__struct_fields__}

    def to_frame(self) -> Any:
        """The matrix, as `DataFrame.corr` lays it out."""
        return as_frame(dict(zip(self.columns, self.matrix(), strict=True))).set_axis(self.columns)


class PairwiseCorrelations(Statistic, frozen=True):
    """Of the `columns`, or of all that are not text."""

    result_type: ClassVar[type] = Correlations
    method: Method = "pearson"
    columns: tuple[str, ...] = ()

    @property
    def named_columns(self) -> Sequence[str]:
        return self.columns

    def compute(
        self, table: Table, kinds: Mapping[str, Kind], coordinator: SiteChannel, thin: Sequence[str]
    ) -> Correlations:
        chosen = dict(kind_of(kinds, name) for name in self.columns or kinds)
        names = [name for name, kind in chosen.items() if kind != "text"]
        if texts := [name for name in chosen if name not in names and self.columns]:
            raise DataError(f"Column {texts[0]!r} is text. Cross-tabulate it, or derive a number.")
        if not 2 <= len(names) <= MAX_COLUMNS:
            raise DataError(f"Correlations need from 2 to {MAX_COLUMNS} columns of numbers.")
        floor, hidden = coordinator.floor, HiddenAggregator(coordinator)
        values = [table[name].values for name in names]
        present = [np.isfinite(column) for column in values]

        is_safe, steps = np.ones((len(names),) * 2, bool), np.zeros(len(names))
        if floor.protects_rows:
            is_safe, steps = _screen(hidden, values, present, self.method)
        if self.method == "spearman":
            own = _rank_sums(hidden, values, present)
        else:
            units = _units(hidden, dict(zip(names, values, strict=True)))
            own = _sums(values, present, *units)
        (n, first, second, fourth, products), judged = hidden.ask_all(
            Sum(own), RowCounts(own[0].astype(np.int64))
        )
        with np.errstate(all="ignore"):
            squares = second - first**2 / n
            found = (products - first * first.T / n) / np.sqrt(squares * squares.T)
            is_spread = squares > 1e-10 * second
            if floor.protects_rows:  # else the correlation is one extreme row's other value
                is_spread &= second**2 >= _FEWEST_SQUARES * fourth
        is_safe &= is_spread & is_spread.T & (judged >= max(floor.rows, 4))

        pairs, coarse = [], list[str]()
        for i, j in combinations(range(len(names)), 2):
            if not is_safe[i, j]:
                pairs.append(Correlation(names[i], names[j]))
                continue
            r, rows, slack = float(np.clip(found[i, j], -1, 1)), int(n[i, j]), 0.0
            if floor.protects_rows:
                step = steps[i] * steps[j]
                if {fold(names[i]), fold(names[j])} & set(thin):
                    step = max(step, 1)
                fine = _ROUNDING_ERRORS * (1 - r * r) / rows**0.5
                r = rounded(r, max(fine, 1e-6, wide := step * _ROUNDING_ROWS * floor.rows / rows))
                if wide > fine:
                    coarse, slack = [*coarse, names[i], names[j]], round_unit(wide) / 2
                rows -= rows % floor.rows  # or the counts of blanks would show a small overlap
            pairs.append(self._pair(names[i], names[j], rows, min(max(round(r, 12), -1), 1), slack))

        notes = []
        if any(pair.correlation is None for pair in pairs):
            notes.append(
                "A correlation is withheld (*) if a column does not vary, or if it would rest on "
                f"under {floor.rows} rows or on a few extreme values, which Spearman's does not."
            )
        if floor.protects_rows:
            notes.append(f"Numbers of rows are rounded down to multiples of {floor.rows}.")
        if coarse:
            notes.append(
                f"Correlations among {listing(dict.fromkeys(coarse))} are rounded, so that they "
                "give no count of a cross-tabulation. Their intervals and p-values allow for that."
            )
        return Correlations(method=self.method, columns=names, pairs=pairs, notes=notes)

    def _pair(self, first: str, second: str, rows: int, r: float, slack: float) -> Correlation:
        """The exact correlation is within `slack` of `r`. For Spearman's, the variance of Fisher's
        z grows with the correlation."""
        with np.errstate(divide="ignore"):
            least, most = np.arctanh(np.clip([r - slack, r + slack], -1, 1)).tolist()
        z, error = max(least, -most, 0), max(rows - 3, 1) ** -0.5
        reach = _Z * error * (1 + r * r / 2 * (self.method == "spearman")) ** 0.5
        figures = tanh(least - reach), tanh(most + reach), erfc(z / error / 2**0.5)
        low, high, p_value = (float(f"{figure:.8g}") for figure in figures)
        return Correlation(first, second, rows, r, low, high, p_value)


def _screen(
    hidden: HiddenAggregator, values: Sequence[Floats], present: Sequence[Mask], method: Method
) -> tuple[Mask, Floats]:
    """Which pairs' products rest on the floor. And for each column of few values, the usual step
    between them, in standard deviations.

    Count each column from its commonest value. The products then rest on the rows that have
    neither. If a column has few values, its total shows the sum over the remaining rows too.
    """
    floor, p = hidden.floor.rows, len(values)
    suspects = np.flatnonzero(hidden.ask(AnySite(list(map(_may_have_mode, values))))).tolist()
    found = value_counts(hidden.coordinator, [[sorted_keys(values[at])] for at in suspects])
    steps, unusual = np.zeros(p), list(present)
    for at, cells in zip(suspects, found, strict=True):
        sizes, levels = cells.sizes * (cells.low == cells.high), cells.value_ranges()[0]
        if sizes.any():
            unusual[at] = present[at] & (finite(values[at]) != levels[sizes.argmax()])
        if has_few_values(cells, floor):
            levels = cells.sizes.cumsum() - cells.sizes / 2 if method == "spearman" else levels
            gaps = levels - np.average(levels, weights=cells.sizes)
            steps[at] = (
                np.ptp(gaps) / (len(gaps) - 1) / np.average(gaps**2, weights=cells.sizes) ** 0.5
            )
    flags = [*unusual, *(kept & ~rows for kept, rows in zip(present, unusual, strict=True))]
    words = [np.packbits(np.append(rows, np.zeros(-len(rows) % 64, bool))) for rows in flags]
    bits = np.array(words).view(np.uint64)
    own = np.array([np.bitwise_count(line & bits).sum(axis=1, dtype=np.int64) for line in bits])
    is_needed = np.append(np.ones(p, bool), steps > 0)
    is_few = (hidden.ask(RowCounts(own)) < floor) & np.outer(is_needed, is_needed)
    return ~is_few.reshape(2, p, 2, p).any(axis=(0, 2)), steps


def _may_have_mode(values: Floats) -> bool:
    """Whether one value may be common here. A sample saves sorting the columns of amounts."""
    if len(values) <= _SAMPLE:
        return True
    sample = finite(values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)])
    counts = np.unique_counts(sample[~np.isnan(sample)]).counts
    return bool(counts.sum() < _SAMPLE / 2 or counts.max() > counts.sum() * MODE_SHARE / 2)


def _units(hidden: HiddenAggregator, values: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    """Each column's mean, and the reciprocal of its deviation."""
    moments = hidden.ask(GroupMoments({name: [column] for name, column in values.items()}, [None]))
    n, _, first, second = moments[:, 0].T
    means = first / (n := np.maximum(n, 1))
    variances = (second / n - means**2).astype(float)
    return means.astype(float), np.where(variances > 0, variances, 1) ** -0.5


def _sums(
    columns: Sequence[Floats], present: Sequence[Mask], centres: Floats, scales: Floats
) -> Floats:
    """(5, i, j): over the rows that have both, the sums of 1, x_i, x_i², x_i⁴ and x_i x_j, once
    the columns are centred and scaled."""
    p, n_rows = len(columns), len(columns[0])
    partial = [at for at, kept in enumerate(present) if not kept.all()]
    size = max(_BLOCK_CELLS // p, 1024)
    by_pattern, products = np.zeros((4, p, 1 + len(partial))), np.zeros((p, p))
    for rows in (slice(start, start + size) for start in range(0, n_rows, size)):
        x = np.array([column[rows] for column in columns], float)
        x -= centres[:, None]
        x *= scales[:, None]
        patterns = np.array([np.ones(x.shape[1]), *(present[at][rows] for at in partial)])
        for at in partial:
            x[at, ~present[at][rows]] = 0
        products += x @ x.T
        by_pattern[0, : len(patterns) - 1] += patterns[1:] @ patterns.T
        for out in by_pattern[1:]:
            out += x @ patterns.T
            x *= x
    places = np.zeros(p, np.intp)
    places[partial] = np.arange(1, 1 + len(partial))
    counts = by_pattern[0, : len(partial)]
    by_pattern[0] = np.vstack([np.append(n_rows, counts[:, 0]), counts])[places]
    return np.concatenate([by_pattern[:, :, places], products[None]])


def _rank_sums(
    hidden: HiddenAggregator, values: Sequence[Floats], present: Sequence[Mask]
) -> Floats:
    """The `_sums` of ranks among the rows that have both columns. A rank is interpolated within a
    cell of the column's histogram, in which a value that the floor's rows share has its own."""

    def is_worth_refining(_number: int, cells: Cells) -> Any:
        return cells.sizes * _RANK_CELLS > cells.sizes.sum()

    count = counter([[column] for column in values])
    found = search(hidden.coordinator, len(values), count, is_worth_refining)
    places = [_Places(cells, column) for cells, column in zip(found, values, strict=True)]
    whole = [one.ranks(cells.sizes) for one, cells in zip(places, found, strict=True)]
    sums = _sums(whole, present, np.zeros(len(whole)), np.ones(len(whole)))

    has_blanks = hidden.ask(Sum([np.count_nonzero(~kept) for kept in present])) > 0
    partial = [pair for pair in combinations(range(len(values)), 2) if has_blanks[[*pair]].any()]
    own = [
        Sum(
            np.bincount(places[at].cells[present[i] & present[j]], minlength=places[at].n_cells), 32
        )
        for i, j in partial
        for at in (i, j)
    ]
    sizes = iter(hidden.ask_all(*own) if own else ())
    for i, j in partial:
        rows = np.flatnonzero(present[i] & present[j])
        x, y = (places[at].ranks(next(sizes), rows) for at in (i, j))
        for ranks, place in ((x, (i, j)), (y, (j, i))):
            squares = ranks * ranks
            sums[1:, *place] = ranks.sum(), squares.sum(), squares @ squares, x @ y
    return sums


class _Places:
    """Each row's cell in a histogram, and how far along it the row lies."""

    def __init__(self, cells: Cells, values: Floats) -> None:
        lows, highs = cells.value_ranges() if len(cells.low) else np.zeros((2, 1))
        clipped, self.n_cells = finite(values), len(lows)
        self.cells = np.searchsorted(lows[1:].astype(np.float32), clipped, "right")
        slopes = 1 / np.where(highs > lows, highs - lows, np.inf)
        self._along = (clipped - ((lows + highs) / 2)[self.cells]) * slopes[self.cells]

    def ranks(self, sizes: NDArray[np.int64], rows: Any = slice(None)) -> Floats:
        """From -1/2 to 1/2, given the cells' sizes over all sites."""
        shares, cells = np.resize(sizes, self.n_cells) / max(sizes.sum(), 1), self.cells[rows]
        # A cell's only row has one rank, wherever it lies.
        widths = np.maximum(shares - 1 / max(sizes.sum(), 1), 0)
        return np.asarray(
            (shares.cumsum() - shares / 2 - 0.5)[cells] + widths[cells] * self._along[rows]
        )
