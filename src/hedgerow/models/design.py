"""The design matrix: the stored preprocessing that imputes, standardises and one-hot encodes.

A `Design` turns a table into a `Matrix`. It is fitted from additive statistics, so the same
functions serve one table (`fit_design`) and sums over many sites.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import compress
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.checks import with_profiles
from hedgerow.data.encoding import Feature
from hedgerow.data.roles import numbers as numbers_in
from hedgerow.data.table import Column, Table, fold
from hedgerow.errors import DataError, SettingError
from hedgerow.models.formula.terms import Formula, are_known
from hedgerow.models.trees.binning import MAX_CODES, own_categories

Floats = NDArray[np.float64]
LARGEST_VALUE = 1e25
Finite = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
_BLOCK_CELLS = 1 << 16  # half a megabyte
_FEWEST_BLOCK_ROWS = 256


def row_blocks(n_rows: int, width: int) -> list[slice]:
    step = max(_BLOCK_CELLS // max(width, 1), _FEWEST_BLOCK_ROWS)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


@dataclass(frozen=True)
class Matrix:
    """A design matrix X: dense numeric columns, then one-hot columns that are kept sparse."""

    numbers: Floats  # (scaled columns, rows)
    places: NDArray[np.int32]  # (one-hot features, rows): the column that is 1, or -1
    n_indicators: int

    @property
    def n_rows(self) -> int:
        return self.numbers.shape[1]

    @property
    def width(self) -> int:
        return len(self.numbers) + self.n_indicators

    def take(self, rows: slice | NDArray[Any]) -> "Matrix":
        return Matrix(self.numbers[:, rows], self.places[:, rows], self.n_indicators)

    def dense(self) -> Floats:
        """X as a (rows, width) array."""
        dense = np.zeros((self.n_rows, self.width))
        dense[:, : len(self.numbers)] = self.numbers.T
        features, rows = np.nonzero(self.places >= 0)
        dense[rows, len(self.numbers) + self.places[features, rows]] = 1
        return dense

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Dense blocks of rows that fit the CPU cache, each with its slice."""
        for rows in row_blocks(self.n_rows, self.width):
            yield rows, self.take(rows).dense()

    def times(self, coefficients: Floats) -> Floats:
        """`coefficients @ X.T`: (outputs, rows), from (outputs, width)."""
        products = coefficients[:, : len(self.numbers)] @ self.numbers
        if self.n_indicators:
            products += (self._indicators @ coefficients[:, len(self.numbers) :].T).T
        return products

    def sums(self, weights: Any) -> Floats:
        """`weights @ X`: (outputs, width), from dense or sparse (outputs, rows)."""
        sums = weights @ self.numbers.T
        if not self.n_indicators:
            return sums
        counts = weights @ self._indicators
        return np.hstack([sums, counts if isinstance(counts, np.ndarray) else counts.toarray()])

    def gram(self, weights: Floats) -> Floats:
        """X' diag(weights) X, for weights that are not negative."""
        n = len(self.numbers)
        gram, roots = np.zeros((self.width, self.width)), np.sqrt(weights)
        for rows in row_blocks(self.n_rows, n):
            block = self.numbers[:, rows] * roots[rows]
            gram[:n, :n] += block @ block.T
        if self.n_indicators:
            weighted = self._indicators.copy()
            weighted.data = weights.repeat(np.diff(weighted.indptr))
            gram[n:] = self.sums(weighted.T)
            gram[:n, n:] = gram[n:, :n].T
        return gram

    @cached_property
    def _indicators(self) -> Any:
        from scipy.sparse import csr_array  # slow to import

        is_set = self.places.T >= 0
        columns, starts = self.places.T[is_set], np.append(0, np.cumsum(is_set.sum(axis=1)))
        return csr_array((np.ones(len(columns)), columns, starts), (self.n_rows, self.n_indicators))


class Term(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How one feature is encoded. The default drops it.

    A number with a `scale` has the column (value - centre) / scale, after a blank has become
    `fill` and the value has been clipped. Each of `levels` has a one-hot column. A level is a
    category's code, or the feature's `n_codes` for a blank, which is a number's only level.
    Text of any other level counts as the level `usual`: the reference, if it has no column.
    """

    fill: Finite = 0.0
    centre: Finite = 0.0
    scale: Annotated[float, msgspec.Meta(gt=0, le=1e300)] | None = None
    clip: tuple[Finite, Finite] | None = None
    levels: tuple[int, ...] = ()
    usual: int | None = None

    def suits(self, feature: Feature) -> bool:
        named = {*self.levels, self.usual or 0}
        return (
            feature.n_codes <= MAX_CODES
            and len(set(self.levels)) == len(self.levels)
            and all(0 <= level <= feature.n_codes for level in named)
            and (self.scale is None if feature.kind == "text" else self.usual is None)
            and (self.clip is None or self.clip[0] <= self.clip[1])
        )

    def places(self, feature: Feature) -> NDArray[np.int32]:
        """For each level, its column among this term's one-hot columns, or -1."""
        usual = self.levels.index(self.usual) if self.usual in self.levels else -1
        places = np.full(feature.n_codes + 2, usual, np.int32)  # the last is for a number
        places[list(self.levels)] = np.arange(len(self.levels))
        return places


class Design(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """The columns are the standardised numbers, then the one-hot columns, in feature order.

    With a `formula`, the features are what it reads, and each of its columns has a scaled term.
    """

    features: tuple[Feature, ...]
    terms: tuple[Term, ...]
    formula: Formula | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.formula and not (
            self.formula.suits(self.features) and all(t.scale and not t.levels for t in self.terms)
        ):
            raise ValueError("The formula does not suit the features")
        if len(self.terms) != len(self._encoded) or not all(
            map(Term.suits, self.terms, self._encoded)
        ):
            raise ValueError("The terms do not suit the features")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a default is no longer omitted, so a pickle would change the encoding."""
        return _from_json, (msgspec.json.encode(self),)

    @cached_property
    def _encoded(self) -> Sequence[Feature]:
        """What each term encodes."""
        if not self.formula:
            return self.features
        return [Feature(name, "number") for names in self.formula.names for name in names]

    @cached_property
    def scaled(self) -> list[tuple[Feature, Term]]:
        return [(f, term) for f, term in zip(self._encoded, self.terms, strict=True) if term.scale]

    @cached_property
    def coded(self) -> list[tuple[Feature, Term]]:
        return [(f, term) for f, term in zip(self._encoded, self.terms, strict=True) if term.levels]

    @cached_property
    def columns(self) -> list[tuple[Feature, int | None]]:
        """Each column's feature, and its level if it is one-hot."""
        numbers: list[tuple[Feature, int | None]] = [(feature, None) for feature, _ in self.scaled]
        return numbers + [(feature, level) for feature, term in self.coded for level in term.levels]

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def names(self) -> list[str]:
        return [column_name(feature, level) for feature, level in self.columns]

    @property
    def terms_of_columns(self) -> list[str]:
        """For each column, the formula's term that it belongs to, or else its feature."""
        if not (formula := self.formula):
            return [feature.name for feature, _ in self.columns]
        pairs = zip(formula.terms, formula.names, strict=True)
        return [formula.name_of(term) for term, names in pairs for _ in names]

    @property
    def order(self) -> list[int]:
        """The columns as a table of coefficients lists them."""
        places = {feature: place for place, feature in enumerate(self._encoded)}
        return sorted(range(self.width), key=lambda at: places[self.columns[at][0]])

    @property
    def has_intercept(self) -> bool:
        return not self.formula or self.formula.has_intercept

    @property
    def remarks(self) -> list[str]:
        """A formula's reference levels and knots."""
        return self.formula.remarks if self.formula else []

    @property
    def centres(self) -> Floats:
        """For every column, so that `matrix * scales + centres` is in the table's own units."""
        centres = [term.centre for _, term in self.scaled]
        return np.array(centres + [0.0] * (self.width - len(centres)))

    @property
    def scales(self) -> Floats:
        scales = [term.scale for _, term in self.scaled]
        return np.array(scales + [1.0] * (self.width - len(scales)))

    @property
    def text_columns(self) -> list[str]:
        return [feature.name for feature in self.features if feature.kind == "text"]

    @property
    def slots(self) -> list[str]:
        """The names for an estimator's `coef_`: every numeric feature, even a dropped one, and then
        the one-hot columns."""
        return [f.name for f in self._encoded if f.kind != "text"] + self.names[len(self.scaled) :]

    def by_slot(self, weights: Floats) -> Floats:
        """An estimator's `coef_`, in the table's own units, from (outputs, width) weights."""
        terms = zip(self._encoded, self.terms, strict=True)
        is_used = [term.scale is not None for feature, term in terms if feature.kind != "text"]
        is_used += [True] * (self.width - len(self.scaled))
        spread = np.zeros((len(weights), len(is_used)))
        spread[:, is_used] = weights / self.scales
        return spread

    def encode(self, table: Table) -> Matrix:
        """The rows in a form whose size does not grow with the number of categories."""
        return Matrix(self._numbers(table), *self.indicators(table))

    def refuse_formula(self, what: str) -> None:
        if self.formula:
            raise SettingError(
                f"{what} does not take a model with a formula. Define its terms as columns, under "
                "[derive] in the study, and train on those."
            )

    def scorable(self, table: Table) -> NDArray[np.bool_]:
        """A formula gives no score to a row with a blank, a new level or an undefined transform."""
        values = self.formula.values(self.features, table) if self.formula else []
        return are_known(values, table.n_rows)

    def offsets(self, table: Table, column: str) -> Floats:
        raw = numbers_in(table, column, "offset")
        return self.formula.offsets(raw) if self.formula else raw

    def indicators(self, table: Table) -> tuple[NDArray[np.int32], int]:
        """A matrix's `places` and `n_indicators`."""
        places = np.empty((len(self.coded), table.n_rows), np.int32)
        first = 0
        for out, (feature, term) in zip(places, self.coded, strict=True):
            own = term.places(feature)
            out[:] = np.where(own < 0, -1, own + first)[levels_of(feature, table)]
            first += len(term.levels)
        return places, first

    def matrix(self, table: Table) -> Floats:
        """Dense, as (rows, width)."""
        return self.encode(table).dense()

    def blocks(self, table: Table) -> Iterator[tuple[slice, Floats]]:
        """`matrix` in blocks of rows that fit the CPU cache, each with its slice."""
        return self.encode(table).blocks()

    def _numbers(self, table: Table) -> Floats:
        if self.formula:
            numbers = self.formula.matrix(self.formula.values(self.features, table), table.n_rows)
            numbers -= self.centres[:, None]
            numbers /= self.scales[:, None]
            return numbers
        columns = [feature.encode(table[feature.name]) for feature, _ in self.scaled]
        numbers = _stacked(columns, table.n_rows, np.float64)
        for out, (feature, term) in zip(numbers, self.scaled, strict=True):
            if term.clip or not is_in_range(out):
                out[np.isnan(out)] = term.fill
                if term.clip:
                    np.clip(out, *term.clip, out=out)
                require_in_range(feature.name, out)
            out -= term.centre
            out /= term.scale
        return numbers


def _from_json(data: bytes) -> Design:
    return msgspec.json.decode(data, type=Design)


def with_contiguous_columns(table: Table, names: Sequence[str]) -> Table:
    """Copy the named columns if they are strided, for work that reads them often."""
    columns = {}
    for dtype in (np.float32, np.float64):
        strided = {
            name: values
            for name in names
            if (values := table[name].values).dtype == dtype and not values.flags.contiguous
        }
        stacked = _stacked(list(strided.values()), table.n_rows, dtype)
        for name, values in zip(strided, stacked, strict=True):
            columns[name] = Column(table[name].kind, values)
    return table.with_columns(columns)


def _stacked(columns: Sequence[NDArray[Any]], n_rows: int, dtype: type) -> NDArray[Any]:
    """Copied by blocks, because the columns may be strided views of one array of rows."""
    stacked: NDArray[Any] = np.empty((len(columns), n_rows), dtype)
    for rows in row_blocks(n_rows, min(len(columns), 32)):
        for out, values in zip(stacked, columns, strict=True):
            out[rows] = values[rows]
    return stacked


def levels_of(feature: Feature, table: Table) -> NDArray[np.intp]:
    """Each row's level. A number that is not blank has none, which is -1."""
    values = feature.encode(table[feature.name])
    known = values if feature.kind == "text" else -1
    return np.where(np.isnan(values), feature.n_codes, known).astype(np.intp)


def column_name(feature: Feature, level: int | None) -> str:
    if level is None:
        return feature.name
    labels = [*feature.categories, *["(other)"] * feature.pools_rare, "(blank)"]
    return f"{feature.name}={labels[level]}"


def is_in_range(values: NDArray[Any]) -> bool:
    """Whether all values lie within `LARGEST_VALUE`. False if any is NaN."""
    return bool(values.min(initial=0) > -LARGEST_VALUE and values.max(initial=0) < LARGEST_VALUE)


def require_in_range(name: str, values: NDArray[Any]) -> None:
    if not is_in_range(values):
        raise DataError(
            f"Column {name!r} holds infinity, or a value beyond 1e25, which only trees can use. "
            "Make those cells blank, or drop the column."
        )


class Moments(NamedTuple):
    """Weighted sums of 1, x and x**2 over the values that are not blank. They add across sites."""

    weight: Fraction
    total: Fraction
    squares: Fraction

    @classmethod
    def of(cls, name: str, values: NDArray[Any], weights: Floats) -> "Moments":
        values = values.astype(np.float64)
        if not is_in_range(values):
            present = ~np.isnan(values)
            values, weights = values[present], weights[present]
            require_in_range(name, values)
        # Rounding only what is left after a shift lets a variance survive a large mean.
        shift = float(values[0]) if len(values) else 0.0
        values -= shift
        weighted = values * weights
        weight, total, squares = weights.sum(), weighted.sum(), np.einsum("i,i", weighted, values)
        return cls(
            Fraction(weight),
            _exact_sum_of_products([total], [weight, shift]),
            _exact_sum_of_products([squares], [2 * shift, total], [weight, shift, shift]),
        )

    @property
    def mean(self) -> float:
        return float(self.total / self.weight) if self.weight else 0.0

    @property
    def deviation(self) -> float:
        if not self.weight:
            return 0.0
        variance = float(self.squares / self.weight - (self.total / self.weight) ** 2)
        return max(variance, 0.0) ** 0.5


def _exact_sum_of_products(*products: Sequence[float]) -> Fraction:
    """Quicker than adding fractions, because every denominator is a power of two."""
    numerator, denominator = 0, 1
    for factors in products:
        above = below = 1
        for over, under in map(float.as_integer_ratio, factors):
            above, below = above * over, below * under
        common = max(denominator, below)
        numerator = numerator * (common // denominator) + above * (common // below)
        denominator = common
    return Fraction(numerator, denominator)


def numeric_term(moments: Moments | None, flags_blanks: bool) -> Term:
    """Mean imputation and standardisation. `moments` is None if there are too few values."""
    levels = (0,) * bool(flags_blanks)
    if moments is None or not (deviation := moments.deviation):
        return constant_term(moments.mean if moments else 0, levels)
    return Term(moments.mean, moments.mean, deviation, levels=levels)


def constant_term(value: float, levels: tuple[int, ...]) -> Term:
    """A dropped number. It keeps a float32's digits, so a nearly constant one looks constant."""
    return Term(float(str(np.float32(value))), levels=levels)


def categorical_term(
    named: Feature, sums: NDArray[Any], minimum: int, reference: bool, declared: Sequence[str] = ()
) -> tuple[Feature, Term]:
    """One-hot encoding, from (2, levels) `sums` of the weights and of their squares.

    The levels are the categories of `named`, then all the others, then the blanks.
    Categories of fewer than `minimum` effective rows are pooled, as are single rows. A level that
    is still so small counts as the commonest one or, with dummy coding, as the `reference`: the
    first that is `declared`, or else the first in alphabetical order, as in R.
    """

    def effective_rows(sums: NDArray[Any]) -> Floats:
        return np.asarray(sums[0] / np.maximum(sums[1], 1) * sums[0] * (1 + 1e-9))

    is_kept = effective_rows(sums[:, :-2]) >= max(minimum, 2)
    rare, blanks = sums[:, :-1].sum(axis=1) - sums[:, :-2][:, is_kept].sum(axis=1), sums[:, -1]
    categories = tuple(compress(named.categories, is_kept))
    feature = Feature(named.name, "text", categories, bool(effective_rows(rare) >= minimum))
    rest = [rare, blanks] if feature.pools_rare else [rare + blanks]
    by_level = effective_rows(np.column_stack([sums[:, :-2][:, is_kept], *rest]))
    common = np.flatnonzero(by_level >= minimum).tolist()
    if len(common) < 2:
        return feature, Term()
    codes = {fold(name): code for code, name in enumerate(categories)}
    listed = (codes[name] for name in map(fold, declared) if name in codes)
    usual = next(listed, common[0]) if reference else int(np.argmax(by_level))
    levels = tuple(level for level in common if level != usual or not reference)
    return feature, Term(levels=levels, usual=usual)


def fit_design(
    table: Table,
    names: Sequence[str],
    weights: Floats | None = None,
    *,
    minimum: int = 1,
    reference: bool = False,
) -> Design:
    """The design for columns whose rows are all in this table."""
    weights = np.ones(table.n_rows) if weights is None else weights
    features, terms = [], []
    for name in names:
        column = table[name]
        n_blanks = int(column.missing().sum())
        n_values = table.n_rows - n_blanks
        if column.kind == "text":
            named = replace(own_categories(name, column, MAX_CODES - 1, minimum), pools_rare=True)
            counts = np.bincount(levels_of(named, table), minlength=named.n_codes + 1)
            declared = table.declared_levels(name)
            feature, term = categorical_term(
                named, np.array([counts] * 2), minimum, reference, declared
            )
        else:
            moments = Moments.of(name, column.values, weights)
            feature = Feature(name, column.kind)
            term = numeric_term(
                moments if n_values >= minimum else None, min(n_values, n_blanks) >= minimum
            )
        features.append(feature)
        terms.append(term)
    return Design(with_profiles(features, table.metadata.usual), tuple(terms))
