"""Making a column from a NumPy array, perhaps masked, or from Python objects."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from hedgerow.data import parsing
from hedgerow.data.reading import inference
from hedgerow.data.reading.inference import ColumnSpec, read_by_cell, without_missing
from hedgerow.data.table import (
    MICROSECONDS_A_DAY,
    Column,
    Kind,
    Unreadable,
    factorize,
    format_array,
    text_column,
)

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


def from_array(array: NDArray[Any], spec: ColumnSpec) -> Column | Unreadable:
    """Floats are not copied unless some are masked."""
    code, values = array.dtype.kind, np.asarray(array)
    if code in "OUST":
        return from_objects(array.tolist(), spec)
    if code in "iu" and spec.as_text:
        distinct, places = np.unique(values, return_inverse=True)
        codes = np.where(np.ma.getmaskarray(array), -1, places).astype(np.int32)
        # Unlike `map`, a loop lets a service's other threads run.
        text = Column("text", codes, tuple([str(x) for x in distinct.tolist()]))
        return from_column(text.take(slice(None)), spec)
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
    return from_column(column, spec)


def from_column(column: Column, spec: ColumnSpec) -> Column | Unreadable:
    """Apply a spec to a column that already has a type."""
    if spec.by_cell:
        return read_by_cell(column, spec)
    column = without_missing(column, spec)
    if spec.as_text and column.kind == "number" and _may_be_rounded(column.values):
        return INEXACT
    return column.as_text() if spec.as_text else column


def numbers_of(column: Column, mark: parsing.Mark | None) -> NDArray[Any]:
    """Each cell's number or NaN, independently of the other cells."""
    return read_by_cell(column, ColumnSpec(as_number=True, mark=mark)).values


def _may_be_rounded(values: NDArray[Any]) -> bool:
    """Whether floating point may already have merged different integers."""
    first_inexact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    return bool((np.isfinite(values) & (np.abs(values) >= first_inexact)).any())


def from_objects(
    cells: Sequence[Any], spec: ColumnSpec, *, is_sheet: bool = False
) -> Column | Unreadable:
    """Strings among numbers or dates, and all strings of a sheet, are parsed as in a CSV."""
    if spec.by_cell:
        return read_by_cell(text_column([_cell_text(cell, spec) for cell in cells]), spec)
    types = set(map(type, cells))
    if odd := [cls for cls in types if not _kind_of(cls)]:
        return unsupported(odd[0].__name__)
    if not (types <= {str, type(None)} or types <= {int, float, type(None)}):
        cells = [None if _is_absent(cell) else cell for cell in cells]
    kinds: Any = {_kind_of(cls) for cls in set(map(type, cells))} - {"empty"}
    if spec.as_text and any(
        _may_be_rounded(np.array([cell for cell in cells if type(cell) is float_type]))
        for float_type in types & {float, np.float64, np.float32}
    ):
        return INEXACT
    try:
        if (kinds <= {"number", "boolean"} or kinds == {"date"}) and not spec.as_text:
            numbers = cells if types <= {int, float, type(None)} else [*map(_as_number, cells)]
            column = Column.of(max(kinds, default="empty"), np.array(numbers, float))
            return from_column(column, spec)
        written = cells if types <= {str, type(None)} else [*map(format_cell, cells)]
    except OverflowError:
        return Unreadable("holds an integer too large for floating point. Rescale the column.")
    except UnicodeDecodeError:
        return Unreadable("holds bytes that are not UTF-8 text. Decode them, or leave it out.")
    if not is_sheet and (spec.as_text or len(kinds) == 1):
        return inference.from_strings(text_column(written), spec)
    typed = {s: cell for s, cell in zip(written, cells, strict=True) if isinstance(cell, float)}
    blanks = {text for text, number in typed.items() if number in spec.missing_numbers}
    column = text_column(written, parsing.MISSING | spec.missing | blanks)
    return inference.from_raw_text(column, replace(spec, typed=typed) if typed else spec)


def _cell_text(cell: Any, spec: ColumnSpec) -> str | None:
    """One object as text, for reading by cell. An unsupported type is missing."""
    if type(cell) is str and cell.isascii():
        return cell
    with suppress(ValueError, ArithmeticError):
        if (kind := _kind_of(cell.__class__)) and not _is_absent(cell):
            text = format_cell(cell).encode(errors="replace").decode()
            if spec.as_number and kind == "number" and "." in text:  # with no doubt about its mark
                return text.replace(".", spec.mark or ".") + "e0" * ("e" not in text)
            return text
    return None


def from_categories(cells: list[Any], spec: ColumnSpec) -> Column | Unreadable:
    """A categorical column: text, unless it is requested `as_number`."""
    codes, values = factorize(cells)
    if spec.by_cell:
        return from_objects(values, spec).take(codes)
    named = text_column([None if _is_absent(value) else format_cell(value) for value in values])
    return from_column(without_missing(named, spec).take(codes), spec)


def format_cell(cell: Any) -> str:
    """One value as text, as `Column.as_text` would write it but with integers exact."""
    if cell is None or isinstance(cell, str):
        return str.__str__(cell or "")  # plain, even from a subclass such as NumPy's
    if isinstance(cell, bytes | bytearray):
        return cell.decode()
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, date | np.datetime64):
        return format_array("date", np.array([_as_number(cell)]))[0]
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
    return parsing.in_days(cell) if isinstance(cell, date | time | timedelta) else cell
