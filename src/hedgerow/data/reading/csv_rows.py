"""Cutting delimited text into a header and rows, with Python's codecs and `csv`."""

import csv
import gzip
import io
import logging
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from hedgerow.data.reading import layout
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.database import BREAK
from hedgerow.data.reading.header import check_width
from hedgerow.data.text import tidy
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
GZIP_START, ZIP_START = b"\x1f\x8b", b"PK\x03\x04"
SEPARATORS = ",;\t|"
_HEAD_LETTERS = 200_000
_LINES_IN_A_ROW = 10_000
_WRONG_ENCODING = (
    "The file is not {} text. Give its --encoding (in Python or a policy's [read], encoding): "
    'cp1252 for Excel\'s "CSV" in western Europe and the Americas, utf-16 for its "Unicode Text".'
)
csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))


@contextmanager
def open_rows(path: Path, asked: Asked) -> Iterator["Rows"]:
    encoding, errors = asked.options.encoding, "strict" if asked.marks is None else "replace"
    try:
        with ExitStack() as stack:
            binary = _unpacked(stack.enter_context(path.open("rb")))
            text = io.TextIOWrapper(binary, encoding or "utf-8", errors, newline="")
            yield Rows(stack.enter_context(text), asked)
    except UnicodeError:
        raise DataError(_WRONG_ENCODING.format(encoding or "UTF-8")) from None
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        raise DataError("The file is damaged or cut short. Export the table again.") from None


def _unpacked(file: io.BufferedReader) -> Any:
    if not file.peek(4).startswith(ZIP_START):
        return gzip.open(file) if file.peek(4).startswith(GZIP_START) else file
    archive = zipfile.ZipFile(file)
    members = [its for its in archive.namelist() if not re.search(r"/$|^__MACOSX/", its)]
    if len(members) == 1 and members[0].lower().endswith((".csv", ".tsv", ".txt")):
        try:
            return archive.open(members[0])
        except RuntimeError:  # a password, or a method that Python lacks
            pass
    raise DataError("A zip archive must hold one CSV file, with no password. Unpack it.")


class Rows:
    """Iterating gives each row of data as its cells, joined by `BREAK`.

    If cells are read alone, nothing below the header affects the layout, and a faulty row is left
    out. Otherwise it is refused.
    """

    def __init__(self, file: IO[str], asked: Asked) -> None:
        self._file, self._alone, self._number = file, asked.marks is not None, 0
        self.is_repeat = False  # its notes have been given
        head = [file.readline().removeprefix("\ufeff")]
        # A wide table needs few rows. If cells are read alone, no row may shorten the head.
        while head[-1] and len(head) < layout.HEAD_ROWS:
            if not self._alone and len(head) > 5 and sum(map(len, head)) > _HEAD_LETTERS:
                break
            head.append(file.readline())
        self._ahead, self._taken = deque(filter(None, head)), list[str]()
        if self._alone:
            cuts = [_cut([line], alone=True) for line in head]
            self._number = layout.header_alone([rows[0] for _, rows in cuts], asked)
            self.separator = cuts[self._number][0]
            self._start(self._number)
            self.names = [tidy(its) for its in self._cells(self._ahead.popleft(), range(1 << 30))]
        else:
            self.separator, rows = _cut(head, alone=False)
            if "\0" in head[0].strip().strip("\0"):
                raise UnicodeError
            self.names, self._number = layout.split_head(rows)
            above = csv.reader(head, delimiter=self.separator, skipinitialspace=True)
            deque(islice(above, self._number), 0)
            self._start(min(above.line_num, len(self._ahead)))
            # R's write.table puts no name above its row numbers.
            may_be_r = self.separator != "," or (self._ahead and self._ahead[0].startswith('"'))
            if may_be_r and layout.has_row_numbers(self.names, rows[self._number :]):
                self.names.insert(0, "")
        if self._alone and re.search("[\0\ufffd]", "".join(self.names)):
            raise UnicodeError
        check_width(len(self.names))

    def _start(self, n_lines: int) -> None:
        for _ in range(n_lines):
            self._ahead.popleft()
        self._padding = re.compile(rf'(?<!")" +(?=[{self.separator}\r\n]|$)')
        lines = iter(self._take, None)
        self._parser = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=True, strict=True
        )

    def _next(self) -> str:
        return self._ahead.popleft() if self._ahead else self._file.readline()

    def _take(self) -> str:
        """Feeds the parser, and keeps what may have to be put back."""
        if len(self._taken) == _LINES_IN_A_ROW or not (line := self._next()):
            raise csv.Error
        self._taken.append(line)
        return self._padding.sub('"', line) if '" ' in line else line

    def _cells(self, line: str, widths: range) -> list[str]:
        """A quoted cell runs on to later lines only if that makes a proper row."""
        self._ahead.appendleft(line)
        self._taken.clear()
        try:
            row = next(self._parser)
        except csv.Error:
            row = None
        if row is not None and len(self._taken) == 1:
            return row
        plain = [its.rstrip("\r\n").split(self.separator) for its in self._taken]
        are_rows = all(len(cells) in widths for cells in (plain[:1] if row is None else plain))
        ends = plain[0] if row is None else plain[0] + plain[-1]
        is_ditto = are_rows and all(its.strip() == '"' for its in ends if '"' in its)
        # A person could write such lines in one cell, and so count as several rows.
        is_ditto &= row is None or not self._alone
        if row is not None and not is_ditto and (len(row) in widths or not self._alone):
            if are_rows and len(row) > 1 and widths.start and not self.is_repeat:
                log.warning("Row %d has a quoted cell that spans what may be rows.", self._number)
            return row
        self._ahead.extendleft(reversed(self._taken[1:]))
        if is_ditto:
            return plain[0]
        if self._alone:
            return next(csv.reader([line.rstrip("\r\n")], self._parser.dialect, strict=False), [])
        raise DataError(
            f'Row {self._number:,} of the file escapes quotation marks as \\". Write them as "": '
            "in Spark, set the option escape to '\"'."
            if '\\"' in line
            else f"Row {self._number:,} of the file has a stray or unclosed quotation mark, or "
            'the file is cut short. Within a quoted cell, write each as "".'
        )

    def __iter__(self) -> Iterator[str]:
        width, separator = len(self.names), self.separator
        needed = max((place for place, name in enumerate(self.names, 1) if name), default=width)
        n_ragged = n_blank = n_blank_within = 0
        while line := self._next():
            self._number += 1
            if '"' in line:
                cells = self._cells(line, range(needed, width + 1))
                row = BREAK.join(cells)
                if row.count(BREAK) >= len(cells):
                    row = BREAK.join(cell.replace(BREAK, " ") for cell in cells)
            else:
                row = line.rstrip("\r\n").replace(BREAK, " ").replace(separator, BREAK)
            if not row or row.isspace():  # which BREAK is
                n_blank += width == 1 or BREAK in row
                continue
            n_blank_within = n_blank
            if (n_cells := row.count(BREAK) + 1) == width:
                yield row
            elif n_cells >= needed and not "".join((cells := row.split(BREAK))[width:]).strip():
                yield BREAK.join(cells[:width] + [""] * (width - n_cells))
            elif self._alone:
                n_ragged += 1
            else:
                raise DataError(
                    f"Row {self._number:,} of the file does not have the header's {needed:,} "
                    f"cells, but {n_cells:,}. Give each row one cell a column, put quotes around "
                    "cells that contain the separator, and remove any notes below the table."
                )
        layout.note_blank_rows(0 if self.is_repeat else n_blank_within)
        if n_ragged:
            log.warning(
                "%d of the file's rows lack the header's cells, and are left out.", n_ragged
            )


def _cut(lines: list[str], *, alone: bool) -> tuple[str, list[list[str]]]:
    """The separator that cuts the header cleanly, and most rows below it too; and those rows."""
    cuts, headers, fits = {}, {}, {}
    for its in SEPARATORS:
        parsed = csv.reader(lines, delimiter=its, skipinitialspace=True)
        rows = cuts[its] = [[tidy(cell) for cell in row] for row in parsed]
        place = 0 if alone or not any(map(any, rows)) else layout.find_header(rows)
        below = [len(row) for row in rows[place + 1 :] if any(row)]
        if len(rows[place]) > 1 and 2 * sum(n > 1 for n in below) >= len(below):
            headers[its], fits[its] = rows[place], below.count(len(rows[place]))
    leftover = re.compile(rf"[{''.join(headers) or ','}]\S")
    best = max(
        headers,
        key=lambda its: (not any(map(leftover.search, headers[its])), fits[its], len(headers[its])),
        default=",",
    )
    return best, cuts[best]
