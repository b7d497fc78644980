"""Making a column from a NumPy array, perhaps masked, or from Python objects."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from hedgerow.data import spellings
from hedgerow.data.reading.asked import How
from hedgerow.data.reading.infer import from_strings, from_written, read_alone, without_missing
from hedgerow.data.table import MICROSECONDS_A_DAY, Column, Kind, Unreadable, spell
from hedgerow.data.text import factorize, text_column

INEXACT = Unreadable(
    "holds whole numbers that are too large for floating point to keep exactly, so they cannot "
    "serve as ids or categories. Export them again from their source as text or integers."
)
# pandas' own missing values are known by name, so that pandas need not be imported.
ABSENT_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
KINDS: list[tuple[tuple[type, ...], Kind]] = [
    ((str, bytes, bytearray, UUID), "text"),
    ((bool, np.bool_), "boolean"),
    ((date, np.datetime64), "date"),
    ((Real, Decimal, time, timedelta), "number"),
]


def unsupported(type_name: str) -> Unreadable:
    # A nested type's full name lists its fields, which may have come from cells.
    name = re.split(r"[(<]", type_name)[0]
    return Unreadable(
        f"holds values of type {name}, which are not supported. Convert them to numbers or "
        "text, or leave the column out."
    )


def from_array(array: NDArray[Any], how: How) -> Column | Unreadable:
    """Floats are not copied unless some are masked."""
    code, values = array.dtype.kind, np.asarray(array)
    if code in "OUST":
        return from_objects(array.tolist(), how)
    if code in "iu" and how.as_text:
        distinct, places = np.unique(values, return_inverse=True)
        codes = np.where(np.ma.getmaskarray(array), -1, places).astype(np.int32)
        text = Column("text", codes, tuple(map(str, distinct.tolist())))
        return from_column(text.take(slice(None)), how)
    if code not in "biufmM":
        return unsupported(array.dtype.name)
    if code in "mM":
        ticks = values.astype(f"{code}8[us]")
        values = np.where(np.isnat(ticks), np.nan, ticks.view(np.int64) / MICROSECONDS_A_DAY)
    else:
        fits_float32 = values.itemsize <= (4 if code == "f" else 2)
        values = values.astype(np.float32 if fits_float32 else np.float64, copy=False)
    if np.ma.is_masked(array):
        values = np.where(np.ma.getmaskarray(array), np.nan, values)
    column = Column.of("boolean" if code == "b" else "date" if code == "M" else "number", values)
    return from_column(column, how)


def from_column(column: Column, how: How) -> Column | Unreadable:
    if how.alone:
        return read_alone(column, how)
    column = without_missing(column, how)
    if how.as_text and column.kind == "number" and _may_be_rounded(column.values):
        return INEXACT
    return column.as_text() if how.as_text else column


def numbers_of(column: Column, mark: spellings.Mark | None) -> NDArray[Any]:
    """Each cell's number or NaN, whatever the other cells hold."""
    return read_alone(column, How(as_number=True, mark=mark)).values


def _may_be_rounded(values: NDArray[Any]) -> bool:
    """Whether floating point may already have merged different integers."""
    first_inexact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    return bool((np.isfinite(values) & (np.abs(values) >= first_inexact)).any())


def from_objects(cells: Sequence[Any], how: How, *, is_sheet: bool = False) -> Column | Unreadable:
    """Words among numbers or dates are judged as in a CSV, and so is any word of a sheet."""
    if how.alone:
        return read_alone(text_column([_spelt_alone(cell, how) for cell in cells]), how)
    types = set(map(type, cells))
    if odd := [its for its in types if not _kind_of(its)]:
        return unsupported(odd[0].__name__)
    if not (types <= {str, type(None)} or types <= {int, float, type(None)}):
        cells = [None if _is_absent(cell) else cell for cell in cells]
    kinds: Any = {_kind_of(its) for its in set(map(type, cells))} - {"empty"}
    if how.as_text and any(
        _may_be_rounded(np.array([cell for cell in cells if type(cell) is float_type]))
        for float_type in types & {float, np.float64, np.float32}
    ):
        return INEXACT
    try:
        if (kinds <= {"number", "boolean"} or kinds == {"date"}) and not how.as_text:
            numbers = cells if types <= {int, float, type(None)} else [*map(_as_number, cells)]
            return from_column(
                Column.of(max(kinds, default="empty"), np.array(numbers, float)), how
            )
        written = cells if types <= {str, type(None)} else [*map(spell_cell, cells)]
    except OverflowError:
        return Unreadable("holds an integer too large for floating point. Rescale the column.")
    except UnicodeDecodeError:
        return Unreadable("holds bytes that are not UTF-8 text. Decode them, or leave it out.")
    if not is_sheet and (how.as_text or len(kinds) == 1):
        return from_strings(text_column(written), how)
    typed = {its: cell for its, cell in zip(written, cells, strict=True) if isinstance(cell, float)}
    blanks = {its for its, number in typed.items() if number in how.missing_numbers}
    return from_written(text_column(written, spellings.MISSING | how.missing | blanks), how, typed)


def _spelt_alone(cell: Any, how: How) -> str | None:
    """A cell of an unsupported type is missing."""
    if type(cell) is str and cell.isascii():
        return cell
    with suppress(ValueError, ArithmeticError):
        if (kind := _kind_of(cell.__class__)) and not _is_absent(cell):
            text = spell_cell(cell).encode(errors="replace").decode()
            if how.as_number and kind == "number" and "." in text:  # with no doubt about its mark
                return text.replace(".", how.mark or ".") + "e0" * ("e" not in text)
            return text
    return None


def from_categories(cells: list[Any], how: How) -> Column | Unreadable:
    """They give text, as a rule."""
    codes, values = factorize(cells)
    if how.alone:
        return from_objects(values, how).take(codes)
    named = text_column([None if _is_absent(its) else spell_cell(its) for its in values])
    return from_column(without_missing(named, how).take(codes), how)


def spell_cell(cell: Any) -> str:
    """One value as text, as `Column.as_text` would write it but with integers exact."""
    if cell is None or isinstance(cell, str):
        return str.__str__(cell or "")  # plain, even from a subclass such as NumPy's
    if isinstance(cell, bytes | bytearray):
        return cell.decode()
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, date | np.datetime64):
        return spell("date", np.array([_as_number(cell)]))[0]
    if isinstance(cell := _as_number(cell), Decimal):
        digits = format(cell, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(cell, float | np.floating) and cell.is_integer() and abs(float(cell)) < 2.0**63:
        return str(int(cell))
    return str(int(cell) if isinstance(cell, Integral) else cell)


@cache
def _kind_of(cell_type: type) -> Kind | None:
    if cell_type.__name__ in ABSENT_TYPES:
        return "empty"
    return next((kind for types, kind in KINDS if issubclass(cell_type, types)), None)


def _is_absent(cell: Any) -> bool:
    return type(cell).__name__ in ABSENT_TYPES or cell != cell


def _as_number(cell: Any) -> Any:
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").astype(np.int64) / MICROSECONDS_A_DAY
    return spellings.in_days(cell) if isinstance(cell, date | time | timedelta) else cell
