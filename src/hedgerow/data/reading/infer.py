"""Deciding what a column of written cells holds, and refusing to guess when that is unclear.

Only a column's own cells, and what was declared, decide its values.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from hedgerow.data import spellings
from hedgerow.data.reading.asked import How
from hedgerow.data.reading.dates import LIKE_A_DATE, OTHER_DATE, parse_dates
from hedgerow.data.table import Column, Kind, Rows, Unreadable, spell
from hedgerow.data.text import text_column

log = logging.getLogger(__name__)
Values = NDArray[np.float64]

BAND = re.compile(r"\d+(\+|-\d+)")  # the last of "1", "2", "3+" makes them all categories
DIGITS = re.compile(r"\d[\d.,]*")
# "72 kg" or "EUR 72", once its digits are replaced
MEASURE = re.compile(
    r"-?0(?: ?(?:[^\W\d_]|°)\D{0,9}| [^\W\d_]\S{0,11})|-?(?:[A-Z]{0,3}[$€£¥₹₩₽₺₪₦]"
    r"|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|ZAR|KES|NGN|R[sp]\.?|kr\.?) ?-?0"
)
MANY = 20  # different values, beyond which such text is unlikely to be meant as categories
SHORT_YEAR = re.compile(
    r"(\d\d?([/-])(\d\d?|[A-Za-z]{3})\2\d\d|\d\d\.[01]\d\.\d\d"
    r"|\d\d(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)\d\d)( \d\d?:\d\d.*)?"
)
WHICH_MARK = (
    "has numbers whose point or comma could mark either decimals or thousands. Give --decimal . "
    'or --decimal , (in Python or a policy\'s [read], decimal = ",").'
)
WHICH_ORDER = (
    "has dates that could be day first or month first. Give --day-first or --month-first (in "
    "Python or a policy's [read], day_first), or write them as YYYY-MM-DD."
)
_IF_CATEGORIES = "If it holds categories, give --categorical."


@dataclass(frozen=True)
class Written(Column):
    """A file's text, which remembers how to read it. `typed` are the cells that were numbers."""

    how: How = field(default_factory=How)
    typed: Mapping[str, float] = field(default_factory=dict)

    def take(self, rows: Rows) -> Column:
        taken = super().take(rows)
        return replace(self, **vars(taken)) if taken.kind == "text" else taken


def from_written(text: Column, how: How, typed: Mapping[str, float] = {}) -> Column | Unreadable:
    if how.alone:
        return read_alone(text, how)
    text = without_missing(text, how)
    if how.as_text:
        return Written("text", text.values, text.levels, how=how, typed=typed)
    return infer(text, how, typed)


def from_strings(text: Column, how: How) -> Column | Unreadable:
    """From a source with types, in which "12" is text unless a decimal mark is declared."""
    text = without_missing(text, how)
    if how.mark or how.is_typed or how.alone or not text.levels:
        return from_written(text, how)
    if how.as_text:
        return text
    sample = text.levels[:: len(text.levels) // 200 + 1]
    amounts = [its for its in sample if not its.isdecimal() and spellings.is_number(its)]
    if len(text.levels) > max(MANY, text.n_rows / MANY) and 2 * len(amounts) > len(sample):
        problem = f"has numbers that are stored as text. Convert them. {_IF_CATEGORIES}"
        return Unreadable(problem, f"One is {amounts[0][:60]!r}.")
    return infer_dates(text, how)


def read_alone(column: Column, how: How) -> Column:
    """No cell affects another. Warnings go to the table's owner."""
    column = without_missing(column, how)
    if how.as_number and column.kind == "text":
        levels = column.levels
        numbers = [
            spellings.number_alone(n, how.mark, prefers_comma=how.usual == ",") for n in levels
        ]
        if any(n is None and not _is_placeholder(levels[at]) for at, n in enumerate(numbers)):
            log.warning("A column of numbers has cells that are not, which count as missing.")
        signed = [its for its in levels[:200] if {*".,"} & {*its} and spellings.is_number(its)]
        shown = spellings.decimal_mark(signed)
        if signed and not how.mark and shown != "." and how.usual != ("," if shown else "."):
            log.warning(
                "A column %s Without it, they may be wrong by a factor of 1,000.", WHICH_MARK
            )
        column = without_missing(_by_level("number", column, np.array(numbers, float)), how)
    if how.as_number:
        is_date = column.kind == "date"
        return Column("number", np.full(column.n_rows, np.nan) if is_date else column.values)
    if column.kind == "text" and how.day_first is not None:  # a job's order must not apply
        *readings, needs_order = parse_dates(column.levels, not how.day_first)
        days, spelt = readings[how.day_first], np.array([*column.levels, ""], object)
        spelt[:-1][needs_order] = ""
        needs_order &= ~np.isnan(days)
        spelt[:-1][needs_order] = spell("date", days[needs_order])
        return text_column(spelt.tolist()).take(column.values).as_text()
    return column.as_text() if how.as_text else column


def retyped(text: Column, original: Column, new: Collection[str]) -> Column | Unreadable:
    """As if the source of `original` held `text`. Numbers among the `new` values have points."""
    how, typed = (original.how, original.typed) if isinstance(original, Written) else (How(), {})
    numbers = {its: float(its) for its in new if spellings.PLAIN_NUMBER.fullmatch(its)}
    return infer(text, how, {**typed, **numbers})


def infer(
    text: Column, how: How | None = None, typed: Mapping[str, float] = {}
) -> Column | Unreadable:
    how, levels = how or How(), text.levels
    if spellings.STROKES.issuperset(levels) or (how.is_typed and all(map(_is_placeholder, levels))):
        return Column.of("number", np.full(text.n_rows, np.nan))
    sample = levels[:: len(levels) // 200 + 1]
    if any(map(spellings.is_number, sample)) and (column := _numbers(text, how, typed)):
        return column
    if (column := infer_dates(text, how)) is not text:
        return column
    if all(level.lower() in spellings.BOOLEANS or _is_placeholder(level) for level in levels):
        truths = np.array([spellings.BOOLEANS.get(level.lower()) for level in levels], float)
        return text if np.isnan(truths).all() else _by_level("boolean", text, truths)
    if any(map(spellings.CLOCK.fullmatch, sample)):
        times = np.array(list(map(spellings.parse_clock, levels)), np.float64)
        return _chosen("times", text, [times], None) or text
    shapes = Counter(DIGITS.sub("0", level).replace("-0", "0", 1) for level in sample)
    ((shape, n_alike),) = shapes.most_common(1)
    if len(levels) > MANY and n_alike >= 0.8 * len(sample) and MEASURE.fullmatch(shape):
        problem = f"has numbers with a unit or a currency. Remove that. {_IF_CATEGORIES}"
        return Unreadable(problem, f"One is {levels[0][:60]!r}.")
    return text


def infer_dates(text: Column, how: How) -> Column | Unreadable:
    """All that is inferred for strings from a source that has types of its own."""
    levels = text.levels
    sample = levels[:: len(levels) // 200 + 1]
    if not any(map(LIKE_A_DATE.match, sample)):
        dated = (level for level in levels if not _is_placeholder(level))
        if any(map(SHORT_YEAR.fullmatch, levels[:9])) and all(map(SHORT_YEAR.fullmatch, dated)):
            problem = "has dates with two-digit years, which are ambiguous. Write all four digits."
            return Unreadable(problem, f"One is {levels[0]!r}.")
        return _unless_dates(text, sample)
    order, stored = how.day_first, how.settled.day_first if how.settled else None
    *readings, needs_order = parse_dates(levels, order is False or (order, stored) == (None, False))
    fits = [not np.isnan(its[needs_order]).any() for its in readings]
    # Points suggest that the day is first, so they put a stored month first in doubt.
    if order is None and all(fits) and (stored or not any("." in its[:3] for its in levels)):
        order = stored
    column = _chosen("dates", text, readings, order)
    if isinstance(column, Column):
        order = order if all(fits) else fits[1]
        return replace(column, day_first=order if needs_order.any() else None)
    return column or _unless_dates(text, sample)


def _unless_dates(text: Column, sample: Sequence[str]) -> Column | Unreadable:
    dated = list(filter(OTHER_DATE.match, sample))
    if len(text.levels) <= MANY or len(dated) < 0.8 * len(sample):
        return text
    problem = "has dates in a form that is not read. Write them as 2024-01-31 or 2024-01-31 18:30."
    return Unreadable(f"{problem} {_IF_CATEGORIES}", f"One is {dated[0][:60]!r}.")


def _numbers(text: Column, how: How, typed: Mapping[str, float]) -> Column | Unreadable | None:
    readings, usual = [], how.usual
    if how.settled and how.settled.decimal == "," and usual == "." and "," in "".join(text.levels):
        usual = None  # the file suggests a point, and training had commas
    for mark in spellings.MARKS:
        numbers = [typed.get(its, spellings.parse_number(its, mark)) for its in text.levels]
        readings.append(np.array(numbers, np.float64))  # None becomes NaN
        if mark == (how.mark or usual) and not _strays(text, readings[-1]).any():
            readings = readings[-1:]
            break
    choice = spellings.MARKS.index(how.mark) if how.mark and len(readings) > 1 else None
    column = _chosen("numbers", text, readings, choice)
    return without_missing(column, how) if isinstance(column, Column) else column


def without_missing(column: Column, how: How) -> Column:
    """Blank the cells that are declared missing."""
    if column.kind == "number" and how.missing_numbers:
        is_missing = np.isin(column.values, np.array(how.missing_numbers, column.values.dtype))
        return Column.of("number", np.where(is_missing, np.nan, column.values))
    if column.kind == "date" and how.missing_days:
        days = np.where(how.are_missing_days(column.values), np.nan, column.values)
        return replace(Column.of("date", days), day_first=column.day_first)
    if column.kind != "text" or not how.missing or not (found := how.missing_among(column.levels)):
        return column
    kept = text_column([*column.levels, ""], frozenset([*found, ""]))
    return Column("text", kept.values[column.values], kept.levels)


def _chosen(
    noun: str, text: Column, readings: list[Values], declared: int | None
) -> Column | Unreadable | None:
    """From rival readings of the levels. None if the column is not of this kind."""
    complete = [its for its in readings if not _strays(text, its).any()]
    if not complete:
        return _mixed(noun, text, min(readings, key=lambda its: np.isnan(its).sum()))
    if declared is not None:
        complete = [readings[declared]]
        if (misfits := _strays(text, complete[0])).any():
            option = "order of day and month" if noun == "dates" else "decimal mark"
            problem = f"has {noun} that do not fit the declared {option}. {_IF_CATEGORIES}"
            return Unreadable(problem, f"One is {text.levels[misfits.argmax()]!r}.")
    if (disputed := (complete[0] != complete[-1]) & ~np.isnan(complete[0])).any():
        doubt = WHICH_ORDER if noun == "dates" else WHICH_MARK
        return Unreadable(doubt, f"One is {text.levels[disputed.argmax()]!r}.")
    return _by_level("date" if noun == "dates" else "number", text, complete[0])


def _is_placeholder(level: str) -> bool:
    return level.lower() in spellings.PLACEHOLDERS or level in spellings.MISSING


def _strays(text: Column, reading: Values) -> NDArray[np.bool_]:
    strays = np.isnan(reading)
    strays[strays] = [not _is_placeholder(text.levels[at]) for at in np.flatnonzero(strays)]
    return strays


def _mixed(noun: str, text: Column, reading: Values) -> Unreadable | None:
    """Tell values with faults among them from categories that include some values."""
    valid, stray = np.isfinite(reading), _strays(text, reading)
    words = [text.levels[place] for place in np.flatnonzero(stray)]
    if len(text.levels) <= 20 and all(map(BAND.fullmatch, words)):
        return None
    counts = np.bincount(text.values + 1, minlength=len(valid) + 1)[1:]
    n_valid, n_stray = counts[valid].sum(), counts[stray].sum()
    n_shapes = len({DIGITS.sub("0", word) for word in words})  # "<1" and "<0.5" are alike
    are_few = len(words) <= min(3, valid.sum()) or n_shapes <= min(20, valid.sum() / 4)
    if n_valid < 9 * n_stray and not are_few:
        return None
    row = np.argmax(text.values == np.argmax(stray)) + 1
    return Unreadable(
        f"mixes {noun} with other text, or with {noun} written in another way. Correct those "
        "cells, declare them with --missing, remove any row of totals or units, or leave the "
        f"column out. {_IF_CATEGORIES}",
        f"The first of {n_stray:,} is {words[0][:60]!r}, in data row {row:,}.",
    )


def _by_level(kind: Kind, text: Column, values: Values) -> Column:
    return Column.of(kind, np.append(values, np.nan)[text.values])
