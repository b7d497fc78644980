"""Reading delimited text one row at a time, so that no row affects another or is refused."""

import csv
import gzip
import logging
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.data.reading.arrays import numbers_from_text
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.reading.layout import HEAD_ROWS, header_alone
from hedgerow.data.spellings import MISSING
from hedgerow.data.table import Column, Table
from hedgerow.data.text import joined_text, text_column, tidy
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
SEPARATORS = ",;\t|"
NOT_UTF8 = 'The file is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'
_BATCH_CELLS = 1 << 18


def read_csv_rows(path: Path, asked: Asked, *, gzipped: bool) -> Table:
    opener: Any = gzip.open if gzipped else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
            return _read(_Lines(file), asked)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise DataError("The file is damaged or cut short. Export the table again.") from None


class _Lines:
    def __init__(self, file: Iterable[str]) -> None:
        self._file, self._ahead = iter(file), deque[str]()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        return self._ahead.popleft() if self._ahead else next(self._file)

    def put_back(self, lines: list[str]) -> None:
        self._ahead.extendleft(reversed(lines))

    def cells(self, line: str, separator: str, widths: range) -> list[str]:
        """A quoted cell runs on to later lines only if that makes a proper row."""
        if '"' not in line:
            return line.rstrip("\r\n").split(separator)
        later: list[str] = []

        def lines() -> Iterator[str]:
            yield line
            for its in self:
                later.append(its)
                yield its

        row = _parsed(lines(), separator, strict=True)
        if row and (not later or len(row) in widths):
            return row
        self.put_back(later)
        return _parsed([line.rstrip("\r\n")], separator)


def _parsed(lines: Iterable[str], separator: str, *, strict: bool = False) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))
    except (csv.Error, StopIteration):
        return []


def _read(lines: _Lines, asked: Asked) -> Table:
    head = list(islice(lines, HEAD_ROWS))
    cut = [_cut(line) for line in head]
    place = header_alone([cells for _, cells in cut], asked)
    lines.put_back(head[place + 1 :])
    separator = cut[place][0]
    names = [tidy(name) for name in lines.cells(head[place], separator, range(1 << 30))]
    if "\N{REPLACEMENT CHARACTER}" in "".join(names):
        raise DataError(NOT_UTF8)
    check_width(len(names))

    hows, n_rows = [asked.cell_by_cell(name) for name in names], 0
    parts: list[list[Any]] = [[] for _ in names]
    rows = _rows(lines, separator, names)
    while batch := list(islice(rows, _BATCH_CELLS // len(names) + 1)):
        n_rows += len(batch)
        for how, its, cells in zip(hows, parts, zip(*batch, strict=True), strict=True):
            its.append(
                numbers_from_text(cells, how.mark, prefers_comma=separator == ";")
                if how.as_number
                else text_column(cells, MISSING)
            )
    columns = [
        Column("number", np.concatenate([np.empty(0), *its])) if how.as_number else joined_text(its)
        for how, its in zip(hows, parts, strict=True)
    ]
    return assemble(names, columns, n_rows, asked)


def _cut(line: str) -> tuple[str, list[str]]:
    """The separator that cuts this line cleanly, or else into most cells; and those cells."""
    cuts = {its: [tidy(cell) for cell in _parsed([line], its)] for its in SEPARATORS}
    rivals = "".join(its for its, cells in cuts.items() if len(cells) > 1) or ","
    leftover = re.compile(rf"[{rivals}]\S")
    best = max(rivals, key=lambda its: (not any(map(leftover.search, cuts[its])), len(cuts[its])))
    return best, cuts[best]


def _rows(lines: _Lines, separator: str, names: list[str]) -> Iterator[list[str]]:
    width, n_ragged = len(names), 0
    needed = max((place for place, name in enumerate(names, 1) if name), default=width)
    widths = range(needed, width + 1)
    for line in lines:
        row = lines.cells(line, separator, widths)
        if not any(map(str.strip, row)):
            continue
        if len(row) == width:
            yield row
        elif len(row) < needed or "".join(row[width:]).strip():
            n_ragged += 1
        else:
            yield row[:width] + [""] * (width - len(row))
    if n_ragged:
        log.warning("%d of the file's rows lack the header's cells, and are left out.", n_ragged)
