"""How a model sees a column: as float32, with categories numbered and NaN for missing."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.table import Column, Kind, Table
from hedgerow.data.values import places_of, truth
from hedgerow.errors import DataError

LARGEST = float(np.finfo(np.float32).max)
CROWD = 10  # fewer rows than this are not looked at more closely, nor is their category named
KIND_WORDS: dict[Kind, str] = {
    "number": "numbers",
    "boolean": "true/false values",
    "date": "dates",
    "text": "text",
    "empty": "no values",
}


class Usual(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a column was like in training, so coarsely that each figure rests on the floor."""

    blanks: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0  # at least this share
    sizes: tuple[float, float] | None = None  # powers of two around nearly all numbers but zeros
    signs: tuple[Literal[-1, 0, 1], ...] = ()
    has_few_values: bool = False  # of text: nearly all its rows have a common value
    day_first: bool | None = None
    is_replaced: bool = False  # a study derived it from the column of the same name

    @property
    def is_flag(self) -> bool:
        return self.sizes == (1, 2) and self.signs == (0, 1)


class Feature(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A category's code is its place in `categories`. Any other text has the next code if the
    feature `pools_rare` categories, and otherwise counts as missing."""

    name: str
    kind: Kind
    categories: tuple[str, ...] = ()
    pools_rare: bool = False
    groups: tuple[Annotated[int, msgspec.Meta(ge=0, le=254)], ...] = ()  # if categories share codes
    usual: Usual | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if len(self.groups) not in (0, len(self.categories)):
            raise ValueError("Each category needs a group")

    @property
    def codes(self) -> Sequence[int]:
        """Each category's."""
        return self.groups or range(len(self.categories))

    @property
    def n_named(self) -> int:
        return max(self.groups) + 1 if self.groups else len(self.categories)

    @property
    def n_codes(self) -> int:
        return self.n_named + self.pools_rare

    def encode(self, column: Column) -> NDArray[Any]:
        """Floats, often the column's own array. `as_float32` finishes the job."""
        if self.kind == "text":
            other = self.n_named if self.pools_rare else np.nan
            return look_up(column, self.categories, other, self.codes).astype(np.float32)
        if self.kind == "empty":
            return np.full(len(column.values), np.nan, np.float32)
        is_flag = self.kind == "boolean" or (self.usual and self.usual.is_flag)
        if is_flag and column.kind == "text" and None not in map(truth, column.levels):
            return truths(column)
        if not are_compatible(self.kind, column.kind):
            raise DataError(
                f"Column {self.name!r} holds {KIND_WORDS[column.kind]}, but the model was "
                f"trained on {KIND_WORDS[self.kind]} there. Save it as it was in training."
            )
        return column.values


def are_compatible(one: Kind, other: Kind) -> bool:
    return one == other or "empty" in (one, other) or {one, other} == {"number", "boolean"}


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Contiguous, and `values` itself if it is so already. What is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32)


def finite(values: NDArray[Any]) -> NDArray[np.float32]:
    """To a model, a value beyond float32's range is the largest float32."""
    return np.clip(as_float32(values), -LARGEST, LARGEST)


def look_up(
    column: Column, names: Sequence[str], other: float, codes: Sequence[int] | None = None
) -> NDArray[np.float64]:
    """Each value's place in `names` or its code, however it is spelt; NaN where it is missing."""
    text = column.as_text()
    by_place = np.array([*(range(len(names)) if codes is None else codes), other], np.float64)
    return np.append(by_place[places_of(text.levels, names)], np.nan)[text.values]


def truths(column: Column) -> NDArray[np.float64]:
    """1 for yes, Y, true and 1, and 0 for their opposites. Anything else is NaN."""
    text = column.as_text()
    return np.array([*map(truth, text.levels), None], np.float64)[text.values]


def encode_table(features: Sequence[Feature], table: Table) -> list[NDArray[Any]]:
    return [feature.encode(table[feature.name]) for feature in features]
