"""The ways in which people write one number, time or missing value."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal

Mark = Literal[".", ","]
Marks = Mapping[str, Mark | None]  # columns of numbers by folded name, and any declared mark
MARKS: tuple[Mark, Mark] = (".", ",")

MISSING = frozenset(
    ["", "?", "NA", "na", "N/A", "n/a", "N/a", "<NA>", "NaN", "nan", "NAN", "-nan", "NaT"]
) | {"NULL", "null", "Null", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"}
MISSING |= {"#NULL!", "#SPILL!", "#CALC!"}
STROKES = frozenset([".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"])
# These are missing among numbers, dates and booleans, but may be a category among words.
PLACEHOLDERS = STROKES | {"none", "missing", "n.a."}
BOOLEANS = {"true": 1.0, "false": 0.0}
_FLAGS = BOOLEANS | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}

DAY = timedelta(days=1)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

PLAIN_NUMBER = re.compile(
    r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.I | re.A
)
GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(([, '\u2019]\d{3})+|(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\u2019]\d{3})+(,\d*)?"),
}
CURRENCY = re.compile(r" ?[$€£¥₹] ?")
CLOCK = re.compile(
    r"(?:(-?\d+) days?,? \+?)?(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s?([AaPp])[Mm])?"
)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")


def parse_number(text: str, mark: Mark) -> float | None:
    """The number that `text` spells if `mark` is the decimal mark. 5% is 0.05."""
    if mark == "." and PLAIN_NUMBER.fullmatch(text):
        return float(text)
    text = CURRENCY.sub("", unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    elif text.endswith("%"):
        text = text[:-1].rstrip()
        return None if (share := parse_digits(text, mark)) is None else share / 100
    return parse_digits(text, mark)


def parse_digits(text: str, mark: Mark) -> float | None:
    if GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^\d+\-{mark}]", "", text)
    elif mark == "," and "." in text:
        return None
    text = text.replace(mark, ".")
    return float(text) if PLAIN_NUMBER.fullmatch(text) else None


def is_number(text: str) -> bool:
    return any(parse_number(text, mark) is not None for mark in MARKS)


def decimal_mark(cells: Iterable[str]) -> Mark | None:
    """The mark that most of the cells which can be read in only one way call for."""
    lead = sum(
        (parse_number(cell, ".") is not None) - (parse_number(cell, ",") is not None)
        for cell in cells
        if "." in cell or "," in cell
    )
    return None if lead == 0 else "." if lead > 0 else ","


def number_alone(text: str, mark: Mark | None, *, prefers_comma: bool = False) -> float | None:
    """One cell's number, with no regard to others. With no `mark`, a point comes first."""
    if mark != ",":
        with suppress(ValueError):
            return float(text)
    text = text.strip()
    order: list[Mark] = [mark] if mark else [",", "."] if prefers_comma else [".", ","]
    with suppress(ValueError):
        for its in order:
            if (number := parse_number(text, its)) is not None:
                return number
    return _FLAGS.get(text.lower(), parse_clock(text))


def parse_clock(text: str) -> float | None:
    """A time of day or a duration, such as 18:30 or "2 days 06:00:00", in days."""
    if not (match := CLOCK.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups()[:4])
    if match[5]:
        hours = hours % 12 + 12 * (match[5] in "Pp")
    try:
        return timedelta(days, hours=hours, minutes=minutes, seconds=seconds) / DAY
    except OverflowError:
        return None


def in_days(value: date | time | timedelta) -> float:
    """Days since 1970 or since midnight, or a duration in days. No time zone means UTC."""
    if isinstance(value, timedelta):
        return value / DAY
    if isinstance(value, time):
        value = datetime.combine(EPOCH, value, UTC)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return ((value if value.tzinfo else value.replace(tzinfo=UTC)) - EPOCH) / DAY


def parse_iso_date(text: str) -> float | None:
    if not ISO_DATE.fullmatch(text):
        return None
    try:
        return in_days(datetime.fromisoformat(text.removesuffix(" UTC")))
    except ValueError:
        return None
