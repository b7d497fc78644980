"""Written dates, which DuckDB parses a column at a time. Each cell is read on its own."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.reading.database import BREAK, shared_cursor

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d[\d:.]+( ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?)?"
_JOINED = r"^(\d\d?)([a-z]{3})(\d{4})"  # SAS writes 17FEB2023
_PARTS = (
    rf"^{_WEEKDAY}(\d{{1,4}}|{_MONTH})(?:st|nd|rd|th)?([-/. ]) *(\d\d?|{_MONTH})(?:st|nd|rd|th)?"
    r"[-/., ] *(\d{1,4})(?:,?(?: +|[:t])(\d\d?:[\d:.]+ ?(?:[ap]m)?))?$"
)
LIKE_A_DATE = re.compile(rf"(?=.*\d{{4}})(?:{_ISO}$|{_JOINED}|{_PARTS})", re.I)
OTHER_DATE = re.compile(  # the start of one, in whatever form it goes on
    rf"{_WEEKDAY}(?:\d{{4}}[-/.年]\d\d?[-/.月]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
    rf"|\d\d?[-/. ]*{_MONTH}[-/., ]*\d\d(?:\d\d)?|{_MONTH}\.? +\d\d?,? +\d\d(?:\d\d)?"
    r"|\d\d?\.? [^\W\d]{3,9}\.? \d{4}|\d{8}[T ]\d\d:?\d\d(?:\d\d)?)(?![-/.]?\d{3}|\d|\.\d+$)",
    re.I,
)
_QUERY = f"""
WITH cells AS (SELECT unnest(string_split($cells, $break)) AS cell),
forms AS (SELECT cell, regexp_full_match(cell, '{_ISO}') AS is_iso FROM cells),
split AS (
    SELECT *, CASE WHEN NOT is_iso THEN regexp_extract(
        regexp_replace(lower(cell), '{_JOINED}', '\\1 \\2 \\3'),
        '{_PARTS}', ['a', 'sign', 'b', 'c', 'clock']) END AS p
    FROM forms),
plain AS (
    SELECT *, regexp_replace(p.a || ' ' || p.b || ' ' || p.c, '([a-z]{{3}})[a-z]+', '\\1') AS day,
        CASE WHEN p.clock = '' THEN 0 ELSE epoch_us(try_strptime(replace(p.clock, ' ', ''),
            ['%H:%M', '%H:%M:%S', '%H:%M:%S.%f', '%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p']))
            - epoch_us(TIMESTAMP '1900-01-01') END AS clock,
        length(p.c) = 4 AND (p.sign != '.' OR $dotted) AND p.a < 'a' AND p.b < 'a' AS needs_order
    FROM split),
either AS (
    SELECT *, CASE
        WHEN is_iso AND regexp_matches(cell[11:], '[-+]') THEN epoch_us(
            try_cast(regexp_replace(cell, ' ([-+])', '\\1') AS TIMESTAMPTZ))
        WHEN is_iso THEN epoch_us(try_cast(cell AS TIMESTAMP))
        WHEN length(p.c) = 4
            THEN epoch_us(try_strptime(day, ['%d %m %Y', '%d %b %Y', '%b %d %Y'])) + clock
        WHEN length(p.a) = 4 AND p.a < 'a'
            THEN epoch_us(try_strptime(day, ['%Y %m %d', '%Y %b %d'])) + clock
        END AS day_first
    FROM plain)
SELECT coalesce(CASE WHEN needs_order THEN epoch_us(try_strptime(day, '%m %d %Y')) + clock
    ELSE day_first END / 86400e6, 'nan') AS month_first,
    coalesce(day_first / 86400e6, 'nan') AS day_first, coalesce(needs_order, false) AS needs_order
FROM either"""


def parse_dates(cells: Sequence[str], dotted: bool = False) -> list[NDArray[Any]]:
    """Days since 1970 or NaN, with the month first and with the day first; and which cells are
    of a form, such as 01/02/2024, that has such an order. 01.02.2024 has the day first, unless
    `dotted` dates are to have an order too."""
    text = BREAK.join(cell.replace(BREAK, " ") if cell.isascii() else "" for cell in cells)
    given = {"cells": text, "break": BREAK, "dotted": dotted}
    with shared_cursor() as database:
        found = database.execute(_QUERY, given).fetchnumpy()
    return [np.asarray(its)[: len(cells)] for its in found.values()]


def dates_alone(cells: Sequence[str], day_first: bool | None) -> NDArray[np.float64]:
    """With no declared order of day and month, a date that could be either is missing."""
    readings = parse_dates(cells, day_first is False)
    if day_first is not None:
        return readings[day_first]
    earlier, later = np.fmin(*readings[:2]), np.fmax(*readings[:2])
    return np.where(earlier == later, earlier, np.nan)
