"""Preparing delimited text for DuckDB, which needs UTF-8 and a known separator and header.

DuckDB takes a faulty quotation mark for the start of a long cell, and so loses rows without a
word. It is therefore given one row a line, with every mark checked.
"""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from hedgerow.data.reading import layout
from hedgerow.data.reading.asked import Asked
from hedgerow.data.text import tidy
from hedgerow.errors import DataError

CR, LF = "\x1d", "\x1e"  # stand for the line breaks within a cell
_HEAD_LETTERS = 100_000
_WRONG_ENCODING = (
    "The file is not {} text. Give its --encoding (in Python or a policy's [read], encoding): "
    'cp1252 for Excel\'s "CSV" in western Europe and the Americas, utf-16 for its "Unicode Text".'
)
_DITTO_MARKS = (
    "The file has quotation marks around what may be several rows, as two ditto marks would be. "
    "Replace them or, if they do enclose one cell, save the table as Parquet or xlsx."
)
_STRAY_MARK = (
    "Row {:,} of the file has a stray or unclosed quotation mark, or the file is cut short. Within "
    'a quoted cell, write each as "": escapes such as \\" are not read (in Spark, set escape).'
)
csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))


class Rows:
    """`body` has line `start` of the file, emptied, and the rows below it, each of which needs
    `needed` cells. If cells are read alone, no row affects the layout."""

    def __init__(self, path: Path, asked: Asked) -> None:
        with _as_text(path, asked) as file:
            head = [file.readline().removeprefix("\ufeff"), *islice(file, layout.HEAD_ROWS)]
            self._find_layout(head, asked)
            if re.search("[\0\ufffd]" if asked.alone else "\0", "".join(self.names)):
                raise UnicodeError
            rest = iter(lambda: file.read(1 << 16), "")
            body = _joined(map(str.encode, chain("\n", head[self.start :], rest, "\n")))
        self.needed = max(place for place, name in enumerate(["-", *self.names]) if name) or 1
        body = body.replace(CR.encode(), b" ").replace(LF.encode(), b" ")
        if b'"' in body:
            body = _joined(self._with_checked_quotes(body, asked.alone))
        if b"\r" in body:
            body = body.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        blank = rf'\n(?:[ \t{self.separator}]|""(?!"))++(?=\n)'
        self.body, n_blank = re.subn(blank.encode(), b"\n", body)
        layout.note_blank_rows(
            (n_blank > 0 or len(self.names) == 1) and b"\n\n" in self.body.rstrip(b"\n")
        )

    def _find_layout(self, head: list[str], asked: Asked) -> None:
        self.first_rows: list[list[str]] = []
        if asked.alone:
            cuts = [_cut([line]) for line in head]
            place = layout.header_alone([rows[0] for _, rows in cuts], asked)
            (self.separator, (self.names,)), self.start = cuts[place], place + 1
            return
        # A wide table needs few rows.
        self.separator, rows = _cut(head[: 4 + _HEAD_LETTERS // max(1, *map(len, head))])
        self.names, n_above = layout.split_head(rows)
        self.first_rows = [row for row in rows[n_above:] if any(row)]
        above = csv.reader(head, delimiter=self.separator, skipinitialspace=True)
        self.start = max(above.line_num for _ in islice(above, n_above))
        while not self.names[-1] and all(len(row) < len(self.names) for row in self.first_rows):
            self.names.pop()
        are_quoted = "".join(head[self.start :]).startswith('"')
        may_be_r = self.separator != "," or are_quoted
        if may_be_r and layout.has_row_numbers(self.names, self.first_rows, are_quoted=are_quoted):
            self.names.insert(0, "")

    def _with_checked_quotes(self, body: bytes, is_alone: bool) -> Iterator[bytes]:
        """A lone mark that opens no cell is a ditto mark. Marks around rows could mean either."""
        ends = self._ends = f"[{self.separator}\r\n]".encode()
        proper = re.compile(rb'(?:[^"]*+(?<=%b)(?:"[^"\r\n]*+")++(?=%b))*+[^"]*+' % (ends, ends))
        quoted = re.compile(rb'((?:"[^"]*+")++) *(?=%b)' % ends)
        ditto = re.compile(rb'" *(?=%b)' % ends)
        done = 0
        while (mark := proper.match(body, done).end()) < len(body):  # type: ignore[union-attr]
            before, cell = body[done:mark].rstrip(b" "), quoted.match(body, mark)
            if not re.match(ends, before[-1:]):  # within a cell, as in 5"
                yield body[done : (done := mark + 1)]
            elif cell:
                self._refuse_swallowed_rows(body, cell, is_alone)
                yield before + cell[1].replace(b"\r", CR.encode()).replace(b"\n", LF.encode())
                done = cell.end()
            elif (cell := ditto.match(body, mark)) or is_alone:
                yield before + (b'""""' if cell else b"'")
                done = cell.end() if cell else mark + 1
            else:
                raise DataError(_STRAY_MARK.format(self._line(body, mark)))
        yield body[done:]

    def _refuse_swallowed_rows(self, body: bytes, cell: re.Match[bytes], is_alone: bool) -> None:
        """A private job cannot risk losing a row, nor taking one person's lines for several."""
        if (end := b"\n" if b"\n" in cell[0] else b"\r") not in cell[0]:
            return
        span = body[body.rfind(end, 0, cell.start()) + 1 : body.find(end, cell.end())]
        lines = filter(bytes.strip, span.splitlines())
        fit = [line.count(self.separator.encode()) + 1 >= self.needed for line in lines]
        is_lone = re.search(rb'\A" *%b|%b *"\Z' % (self._ends, self._ends), cell[1])
        if (any(fit[1:-1]) or all(fit)) if is_alone else (all(fit) and (is_lone or len(fit) > 2)):
            raise DataError(_DITTO_MARKS, private=f"(Row {self._line(body, cell.start()):,}.)")

    def _line(self, body: bytes, place: int) -> int:
        return self.start + len(body[1 : place + 1].splitlines())


def _joined(pieces: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, it does not hold all the pieces at once."""
    (whole := io.BytesIO()).writelines(pieces)
    return whole.getvalue()


@contextmanager
def _as_text(path: Path, asked: Asked) -> Iterator[IO[str]]:
    encoding, errors = asked.options.encoding or "UTF-8", "replace" if asked.alone else "strict"
    try:
        with path.open("rb") as file:
            binary: Any = (
                gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            )
            if path.suffix.lower() == ".zip":
                binary = _only_member(zipfile.ZipFile(file))
            with io.TextIOWrapper(binary, encoding, errors, newline="") as text:
                yield text
    except UnicodeError:
        raise DataError(_WRONG_ENCODING.format(encoding)) from None
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, RuntimeError):
        raise DataError("The file is damaged, cut short or encrypted. Export it again.") from None


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    members = [its for its in archive.namelist() if not re.search(r"/$|^__MACOSX/", its)]
    if len(members) != 1 or not members[0].lower().endswith((".csv", ".tsv", ".txt")):
        raise DataError("A zip archive must hold one CSV file. Unpack it.")
    return archive.open(members[0])


def _cut(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The separator that cuts the header cleanly, and most rows below it too; and those rows."""
    cuts, headers, fits = {}, {}, {}
    for its in filter(",".join(["", *lines]).__contains__, ",;\t|"):
        parsed = csv.reader(lines, delimiter=its, skipinitialspace=True)
        rows = cuts[its] = [[tidy(cell) for cell in row] for row in parsed]
        place = layout.find_header(rows) if any(map(any, rows)) else 0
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
