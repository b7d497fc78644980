"""How a table's columns are to be read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.reading.dates import LIKE_A_DATE, parse_dates
from hedgerow.data.source import ReadOptions, Settled
from hedgerow.data.spellings import MARKS, Mark, Marks, parse_number
from hedgerow.data.table import fold
from hedgerow.data.text import tidy

_UNPADDED = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?")


@dataclass(frozen=True)
class How:
    """For one column. If it is read `alone`, no cell affects another or is refused, and it comes
    as text unless it is asked for `as_number` or its source gives it a type."""

    as_text: bool = False
    alone: bool = False
    as_number: bool = False
    mark: Mark | None = None  # declared
    usual: Mark | None = "."  # the format's, for cells that either mark would fit
    day_first: bool | None = None
    missing: frozenset[str] = frozenset()  # declared
    settled: Settled | None = None

    @property
    def is_typed(self) -> bool:
        """Whether training found numbers, booleans or dates here."""
        return self.settled is not None and self.settled.kind not in ("text", "empty")

    @cached_property
    def missing_numbers(self) -> list[float]:
        """So that -999 also stands for -999.0."""
        return [its for its in map(self._number, self.missing) if its is not None]

    @cached_property
    def missing_days(self) -> list[float]:
        """In either order of day and month, unless one is declared."""
        if not (dates := list(filter(LIKE_A_DATE.match, self.missing))):
            return []
        readings = parse_dates(dates, self.day_first is False)[:2]
        days = np.ravel(readings if self.day_first is None else readings[self.day_first])
        return days[~np.isnan(days)].tolist()

    def are_missing_days(self, days: NDArray[Any]) -> NDArray[np.bool_]:
        """A date stands for any time on that day."""
        return np.isin(days, self.missing_days) | np.isin(np.floor(days), self.missing_days)

    def missing_among(self, levels: Sequence[str]) -> set[str]:
        """The texts that spell what is declared missing. A padded code, such as 099, is not 99."""
        words = set(map(str.lower, self.missing))
        starts = tuple(f"{its:f}".partition(".")[0] for its in self.missing_numbers)
        found = {its for its in levels if its.lower() in words}
        for level in levels if starts else ():
            is_near = level.startswith(starts) and _UNPADDED.fullmatch(level)
            if is_near and self._number(level) in self.missing_numbers:
                found.add(level)
        if self.missing_days and (dates := list(filter(LIKE_A_DATE.match, levels))):
            days = parse_dates(dates, self.day_first is False)[self.day_first is not False]
            found.update(compress(dates, self.are_missing_days(days)))
        return found

    def _number(self, text: str) -> float | None:
        """By the other mark, if only that makes a number."""
        numbers = (parse_number(text, mark) for mark in (self.mark or ".", *MARKS))
        return next((its for its in numbers if its is not None), None)


@dataclass(frozen=True)
class Asked:
    texts: frozenset[str] = frozenset()  # folded
    marks: Marks | None = None  # given if cells are read alone
    options: ReadOptions = field(default_factory=ReadOptions)
    settled: Mapping[str, Settled] = field(default_factory=dict)
    ids: frozenset[str] = frozenset()  # folded

    @property
    def alone(self) -> bool:
        return self.marks is not None

    def of(self, name: str, usual: Mark | None = ".") -> How:
        name, marks, own = fold(name), self.marks or {}, self.options
        as_text, mark = name in self.texts, own.decimal or marks.get(name)
        missing = frozenset(
            tidy(its) if isinstance(its, str) else str(its).replace(".", mark or ".")
            for its in (() if name in self.ids else own.missing)
        )
        as_number, settled = name in marks and not as_text, self.settled.get(name)
        usual = (settled and settled.decimal) or usual
        return How(as_text, self.alone, as_number, mark, usual, own.day_first, missing, settled)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.texts or fold(name) in (self.marks or ())
