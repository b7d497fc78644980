"""The stored step that imputes, scales and encodes a table's columns."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.table import Column, Table
from hedgerow.errors import DataError
from hedgerow.models.binning import MAX_CODES
from hedgerow.models.classical.matrix import Floats, Matrix, row_blocks

LARGEST_VALUE = 1e25
Finite = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]


class Term(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What becomes of one feature. The default is no column at all.

    A number with a `scale` has the column (value - centre) / scale, after a blank has become
    `fill` and the value has been clipped. Each of `levels` has a 0/1 column. A level is a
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
        """For each level, its column among this term's 0/1 columns, or -1."""
        usual = self.levels.index(self.usual) if self.usual in self.levels else -1
        places = np.full(feature.n_codes + 2, usual, np.int32)  # the last is for a number
        places[list(self.levels)] = np.arange(len(self.levels))
        return places


class Design(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """The columns are the scaled numbers, then the 0/1 columns, each in the features' order."""

    features: tuple[Feature, ...]
    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        if len(self.terms) != len(self.features) or not all(
            map(Term.suits, self.terms, self.features)
        ):
            raise ValueError("The terms do not suit the features")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a default is no longer omitted, so a pickle would change the encoding."""
        return _from_json, (msgspec.json.encode(self),)

    @cached_property
    def scaled(self) -> list[tuple[Feature, Term]]:
        return [(f, term) for f, term in zip(self.features, self.terms, strict=True) if term.scale]

    @cached_property
    def coded(self) -> list[tuple[Feature, Term]]:
        return [(f, term) for f, term in zip(self.features, self.terms, strict=True) if term.levels]

    @cached_property
    def columns(self) -> list[tuple[Feature, int | None]]:
        """Each column's feature, and its level if it is a 0/1 column."""
        numbers: list[tuple[Feature, int | None]] = [(feature, None) for feature, _ in self.scaled]
        return numbers + [(feature, level) for feature, term in self.coded for level in term.levels]

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def names(self) -> list[str]:
        return [column_name(feature, level) for feature, level in self.columns]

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
        """What an estimator's coefficients multiply: every number, even one that has no column,
        and then the 0/1 columns."""
        return [f.name for f in self.features if f.kind != "text"] + self.names[len(self.scaled) :]

    def by_slot(self, weights: Floats) -> Floats:
        """From (outputs, width) weights, those for `slots` in the table's own units."""
        terms = zip(self.features, self.terms, strict=True)
        is_used = [term.scale is not None for feature, term in terms if feature.kind != "text"]
        is_used += [True] * (self.width - len(self.scaled))
        spread = np.zeros((len(weights), len(is_used)))
        spread[:, is_used] = weights / self.scales
        return spread

    def encode(self, table: Table) -> Matrix:
        """The rows in a form whose size does not grow with the number of categories."""
        return Matrix(self._numbers(table), *self.indicators(table))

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
        """Spans of rows, each with its part of `matrix`, which is small enough for the cache."""
        return self.encode(table).blocks()

    def _numbers(self, table: Table) -> Floats:
        columns = [feature.encode(table[feature.name]) for feature, _ in self.scaled]
        numbers = _stacked(columns, table.n_rows, np.float64)
        for out, (feature, term) in zip(numbers, self.scaled, strict=True):
            if term.clip or not is_moderate(out):
                out[np.isnan(out)] = term.fill
                if term.clip:
                    np.clip(out, *term.clip, out=out)
                require_moderate(feature.name, out)
            out -= term.centre
            out /= term.scale
        return numbers


def _from_json(data: bytes) -> Design:
    return msgspec.json.decode(data, type=Design)


def packed(table: Table, names: Sequence[str]) -> Table:
    """The table with these columns each in one piece of memory, for work that reads them often."""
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


def is_moderate(values: NDArray[Any]) -> bool:
    """False for a blank, too."""
    return bool(values.min(initial=0) > -LARGEST_VALUE and values.max(initial=0) < LARGEST_VALUE)


def require_moderate(name: str, values: NDArray[Any]) -> None:
    if not is_moderate(values):
        raise DataError(
            f"Column {name!r} holds infinity, or a value beyond 1e25, which only trees can use. "
            "Make those cells blank, or drop the column."
        )
