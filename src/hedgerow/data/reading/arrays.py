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
from hedgerow.data.reading.asked import How
from hedgerow.data.reading.dates import parse_dates
from hedgerow.data.reading.infer import (
    WHICH_MARK,
    from_written,
    infer,
    infer_dates,
    without_missing,
)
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
    if code in "iu" and how.as_text:
        return from_column(_integers_as_text(array), how)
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
    if how.as_number:
        return Column("number", _numbers_of(column, how))
    column = without_missing(column, how)
    if not how.alone:
        return exact_text(column) if how.as_text else column
    if column.kind == "text" and how.day_first is not None:
        return _dates_in_order(column, how.day_first)
    return column.as_text() if how.as_text else column


def _dates_in_order(text: Column, day_first: bool) -> Column:
    """Cells such as 01/02/2024 as ISO 8601, so that a job's own order does not apply to them."""
    *readings, needs_order = parse_dates(text.levels)
    days, levels = readings[day_first], np.array([*text.levels, ""], object)
    levels[:-1][needs_order] = ""
    is_date = needs_order & ~np.isnan(days)
    levels[:-1][is_date] = spell("date", days[is_date])
    spelt = text_column(levels.tolist())
    return Column("text", spelt.values[text.values], spelt.levels)


def numbers_of(column: Column, mark: spellings.Mark | None) -> NDArray[Any]:
    """Each cell's number or NaN, whatever the other cells hold."""
    return _numbers_of(column, How(mark=mark))


def _numbers_of(column: Column, how: How) -> NDArray[Any]:
    if column.kind == "text":
        return np.append(numbers_from_text(column.levels, how), np.nan)[column.values]
    if column.kind == "date":
        return np.full(column.n_rows, np.nan)
    return without_missing(column, how).values


def numbers_from_text(
    cells: Sequence[str], how: How, *, prefers_comma: bool = False
) -> NDArray[Any]:
    mark, missing = how.mark, spellings.MISSING | how.missing
    if not mark and not prefers_comma and spellings.decimal_mark(_signed(cells, ",")) == ",":
        log.warning("A column has decimal commas. Without --decimal , 1,234 is read as 1234.")
    signed = _signed(cells, ".,") if not (mark or how.usual) else []
    if any(map(spellings.is_number, signed)) and spellings.decimal_mark(signed) is None:
        log.warning("A column %s Without it, they may be wrong by a factor of 1,000.", WHICH_MARK)
    numbers = None
    if mark != ",":
        with suppress(ValueError):  # what `number_alone` tries first, on all cells at once
            numbers = np.array([float("nan" if its in missing else its) for its in cells])
    if numbers is None:
        codes, levels = factorize(["" if its.strip() in missing else its for its in cells])
        found = [spellings.number_alone(its, mark, prefers_comma=prefers_comma) for its in levels]
        if any(n is None and _is_word(its) for its, n in zip(levels, found, strict=True)):
            log.warning("A column of numbers has cells that are not, which count as missing.")
        numbers = np.array(found, np.float64)[codes]
    return without_missing(Column("number", numbers), how).values


def _signed(cells: Sequence[str], signs: str) -> list[str]:
    """A sample for warnings, which go to the owner alone."""
    return [its.strip() for its in cells[:200] if any(sign in its for sign in signs)]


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


def from_objects(cells: Sequence[Any], how: How) -> Column | Unreadable:
    if how.alone:
        return _cell_by_cell(cells, how)
    types, as_text = set(map(type, cells)), how.as_text
    if types <= {str, type(None)}:
        return from_strings(text_column(cells), how)
    if types <= {float, int, type(None)} and not as_text:
        return _from_numbers("number", cells, how)
    for cell_type in types:
        if cell_type.__name__ not in ABSENT_TYPES and _kind_of(cell_type) == "empty":
            return unsupported(cell_type.__name__)

    cells = [None if _is_absent(cell) else cell for cell in cells]
    kinds = {_kind_of(cell_type) for cell_type in set(map(type, cells))} - {"empty"}
    if kinds == {"number", "boolean"}:
        kinds = {"number"}
    if len(kinds) == 1 and kinds != {"text"} and not as_text:
        return _from_numbers(kinds.pop(), [_as_number(cell) for cell in cells], how)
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
        return from_objects(written, how)
    return from_mixed(cells, how)


def from_strings(text: Column, how: How) -> Column | Unreadable:
    """From a source with types, in which "12" is text unless a decimal mark is declared."""
    text = without_missing(text, how)
    if how.mark or how.is_typed:
        return from_written(text, how)
    if how.as_text:
        return text
    return infer_dates(text, how) if text.levels else infer(text)


def from_mixed(cells: Sequence[Any], how: How) -> Column | Unreadable:
    """Words among numbers or dates, as a spreadsheet leaves them, are judged as in a CSV."""
    blanks = set(how.missing_numbers)
    written = [
        spell_cell(None if isinstance(cell, Real) and cell in blanks else cell) for cell in cells
    ]
    pairs = zip(written, cells, strict=True)
    typed = {text: cell for text, cell in pairs if isinstance(cell, float)}
    return from_written(text_column(written, spellings.MISSING | how.missing), how, typed)


def _cell_by_cell(cells: Sequence[Any], how: How) -> Column | Unreadable:
    """A cell of an unsupported type is missing."""
    if not how.as_number:
        return from_column(text_column([_spelt_alone(cell) for cell in cells]), how)
    words = numbers_from_text([cell if isinstance(cell, str) else "" for cell in cells], how)
    typed = np.array([_typed_number(cell) for cell in cells], np.float64)
    return from_column(Column("number", np.where(np.isnan(words), typed, words)), how)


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


def from_categories(
    codes: NDArray[Any], categories: Sequence[Any], how: How
) -> Column | Unreadable:
    """`codes` are places in `categories`, or -1 for missing. They give text, as a rule."""
    if how.alone:
        return _cell_by_cell([*categories, None], how).take(codes)
    order, used = factorize(codes.tolist())
    cells = [None if code < 0 else spell_cell(categories[code]) for code in used]
    named = text_column(cells, how.missing | {""})
    column = Column.of("text", named.values[order], named.levels)
    return column.as_text() if how.as_text else column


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


def _from_numbers(kind: Kind, cells: Sequence[Any], how: How) -> Column | Unreadable:
    try:
        return without_missing(Column.of(kind, np.array(cells, np.float64)), how)  # None is NaN
    except OverflowError:
        return Unreadable("holds an integer too large for floating point. Rescale the column.")
