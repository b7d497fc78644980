"""Making a column from a NumPy array, perhaps masked, or from Python objects."""

import logging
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
from hedgerow.data.reading.asked import CellByCell, How
from hedgerow.data.reading.infer import infer, infer_iso_dates
from hedgerow.data.table import MICROSECONDS_A_DAY, Column, Kind, Unreadable, spell
from hedgerow.data.text import factorize, text_column

log = logging.getLogger(__name__)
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
    code = array.dtype.kind
    if code in "OUST":
        return from_objects(array.tolist(), how)
    if code in "iu" and (how.as_text if isinstance(how, CellByCell) else how):
        return _integers_as_text(array)
    if code not in "biufmM":
        return unsupported(array.dtype.name)
    values = np.asarray(array)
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
    if not isinstance(how, CellByCell):
        return exact_text(column) if how else column
    if how.as_number:
        return Column("number", numbers_of(column, how.mark))
    return column.as_text() if how.as_text else column


def numbers_of(column: Column, mark: spellings.Mark | None) -> NDArray[Any]:
    """Each cell's number or NaN, whatever the other cells hold."""
    if column.kind == "text":
        return np.append(numbers_from_text(column.levels, mark), np.nan)[column.values]
    return np.full(column.n_rows, np.nan) if column.kind == "date" else column.values


def numbers_from_text(
    cells: Sequence[str], mark: spellings.Mark | None, *, prefers_comma: bool = False
) -> NDArray[np.float64]:
    if mark != ",":
        with suppress(ValueError):  # what `number_alone` tries first, on all cells at once
            return np.array([float("nan" if its in spellings.MISSING else its) for its in cells])
    codes, levels = factorize(cells)
    numbers = [spellings.number_alone(its, mark, prefers_comma=prefers_comma) for its in levels]
    if any(n is None and _is_word(its) for its, n in zip(levels, numbers, strict=True)):
        log.warning("A column of numbers has cells that are not, which count as missing.")
    commas = (its for its in levels if "," in its)
    if not mark and not prefers_comma and spellings.decimal_mark(commas) == ",":
        log.warning('A column has decimal commas. Without decimal = ",", 1,234 is read as 1234.')
    return np.array(numbers, np.float64)[codes]


def _is_word(cell: str) -> bool:
    return cell.strip() not in spellings.MISSING | spellings.PLACEHOLDERS


def exact_text(column: Column) -> Column | Unreadable:
    """`column.as_text()`, unless floating point may already have merged different integers."""
    if column.kind == "number" and _may_be_rounded(column.values).any():
        return INEXACT
    return column.as_text()


def _may_be_rounded(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isfinite(values) & (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))


def _integers_as_text(array: NDArray[Any]) -> Column:
    present = ~np.ma.getmaskarray(array)
    distinct, places = np.unique(np.asarray(array)[present], return_inverse=True)
    codes = np.full(len(array), -1, np.int32)
    codes[present] = places
    return Column("text", codes, tuple(map(str, distinct.tolist())))


def from_objects(cells: Sequence[Any], as_text: How) -> Column | Unreadable:
    if isinstance(as_text, CellByCell):
        return _cell_by_cell(cells, as_text)
    types = set(map(type, cells))
    if types <= {str, type(None)}:
        text = text_column(cells)
        return text if as_text else infer_iso_dates(text)
    if types <= {float, int, type(None)} and not as_text:
        return _from_numbers("number", cells)
    for cell_type in types:
        if cell_type.__name__ not in ABSENT_TYPES and _kind_of(cell_type) == "empty":
            return unsupported(cell_type.__name__)

    cells = [None if _is_absent(cell) else cell for cell in cells]
    kinds = {_kind_of(cell_type) for cell_type in set(map(type, cells))} - {"empty"}
    if kinds == {"number", "boolean"}:
        kinds = {"number"}
    if len(kinds) == 1 and kinds != {"text"} and not as_text:
        return _from_numbers(kinds.pop(), [_as_number(cell) for cell in cells])
    if as_text and any(
        _may_be_rounded(np.array([cell for cell in cells if type(cell) is float_type])).any()
        for float_type in types & {float, np.float64, np.float32}
    ):
        return INEXACT
    try:
        written = [spell_cell(cell) for cell in cells]
    except UnicodeDecodeError:
        return Unreadable("holds bytes that are not UTF-8 text. Decode them, or leave it out.")
    if as_text or len(kinds) <= 1:
        return from_objects(written, as_text)
    # Words among numbers or dates are what a spreadsheet leaves, and are judged in the same way.
    return infer(text_column(written, spellings.MISSING), ".")


def _cell_by_cell(cells: Sequence[Any], how: CellByCell) -> Column:
    """A cell of an unsupported type is missing."""
    if not how.as_number:
        return text_column([_spelt_alone(cell) for cell in cells])
    words = numbers_from_text([cell if isinstance(cell, str) else "" for cell in cells], how.mark)
    typed = np.array([_typed_number(cell) for cell in cells], np.float64)
    return Column("number", np.where(np.isnan(words), typed, words))


def _spelt_alone(cell: Any) -> str | None:
    if type(cell) is str and cell.isascii():
        return cell
    with suppress(ValueError, ArithmeticError):
        if _kind_of(cell.__class__) != "empty" and not _is_absent(cell):
            return spell_cell(cell).encode(errors="replace").decode()
    return None


def _typed_number(cell: Any) -> float | None:
    with suppress(ValueError, TypeError, ArithmeticError):
        if _kind_of(cell.__class__) in ("number", "boolean") and not _is_absent(cell):
            return float(_as_number(cell))
    return None


def from_categories(codes: NDArray[Any], categories: Sequence[Any], as_text: How) -> Column:
    """`codes` are places in `categories`, or -1 for missing. They give text, as a rule."""
    if isinstance(as_text, CellByCell):
        return _cell_by_cell([*categories, None], as_text).take(codes)
    order, used = factorize(codes.tolist())
    named = text_column([None if code < 0 else spell_cell(categories[code]) for code in used])
    column = Column.of("text", named.values[order], named.levels)
    return column.as_text() if as_text else column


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
    if isinstance(cell, time | timedelta | np.timedelta64):
        cell = _as_number(cell)
    if isinstance(cell, Decimal):
        digits = format(cell, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(cell, float | np.floating) and cell.is_integer() and abs(float(cell)) < 2.0**63:
        return str(int(cell))
    return str(int(cell) if isinstance(cell, Integral) else cell)


@cache
def _kind_of(cell_type: type) -> Kind:
    return next((kind for types, kind in KINDS if issubclass(cell_type, types)), "empty")


def _is_absent(cell: Any) -> bool:
    return type(cell).__name__ in ABSENT_TYPES or cell != cell


def _as_number(cell: Any) -> Any:
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").astype(np.int64) / MICROSECONDS_A_DAY
    return spellings.in_days(cell) if isinstance(cell, date | time | timedelta) else cell


def _from_numbers(kind: Kind, cells: Sequence[Any]) -> Column | Unreadable:
    try:
        return Column.of(kind, np.array(cells, np.float64))  # None becomes NaN
    except OverflowError:
        return Unreadable("holds an integer too large for floating point. Rescale the column.")
