"""Reading delimited text.

DuckDB reads the cells. Its guesses at the header and the types are not used, because where they
are wrong it drops rows or turns numbers into text without a word.
"""

import csv
import gzip
import re
import zlib
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.reading import layout
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.database import connect, literal_path
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.reading.infer import infer
from hedgerow.data.reading.read_csv_rows import NOT_UTF8, SEPARATORS
from hedgerow.data.spellings import MISSING, PLAIN_NUMBER, Mark, decimal_mark
from hedgerow.data.table import Column, Table, fold
from hedgerow.data.text import text_column, tidy
from hedgerow.errors import DataError

HEAD_CELLS = 20_000
DIALECT = """$path, compression=$compression, hive_partitioning=false, header=false, comment='',
    quote='"', escape='"'"""
# A cell becomes NaN if it is missing, and NULL if it is anything else but a plain number.
# Unless the decimal mark is a point, a point may group thousands, and so must not be cast.
AS_NUMBER = {
    ".": "try_cast(coalesce({}, 'nan') AS DOUBLE)",
    ",": "try_cast(translate(coalesce({}, 'nan'), ',.', '.x') AS DOUBLE)",
    None: "try_cast(replace(coalesce({}, 'nan'), '.', 'x') AS DOUBLE)",
}


def read_csv(path: Path, as_text: frozenset[str], *, gzipped: bool) -> Table:
    try:
        with connect() as database:
            return _read(CsvFile(database, path, gzipped), as_text)
    except UnicodeError:
        raise DataError(NOT_UTF8) from None
    except (duckdb.Error, csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(
            "The file is damaged or is not CSV: it may be cut short, or have a stray quotation "
            "mark. Export the table again.",
            private=f"({str(error).splitlines()[0]})",
        ) from None


class CsvFile:
    """A file whose separator and header are known. In SQL its columns are c0, c1, ..."""

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path, gzipped: bool) -> None:
        self._database, self._path, self._gzipped = database, path, gzipped
        self._source = {"path": literal_path(path), "compression": "gzip" if gzipped else "none"}
        self.separator = self._find_separator()
        head = self._head(self.separator)
        self.names, self._start = layout.split_head(head)
        self.first_rows = head[self._start :]
        self._rows_above = sum(map(bool, head[: self._start]))  # DuckDB ignores empty lines
        self._strict = True
        # DuckDB can skip too far over several lines whose ends differ.
        if self._start > 1 or any("\n" in name for name in self.names):
            self._become_lenient()

    def select(self, expressions: Sequence[str], nulls: frozenset[str]) -> list[NDArray[Any]]:
        """Evaluate SQL over the rows of data, in which cells spelled as `nulls` are NULL."""
        selection = ", ".join(f"{sql} AS out{place}" for place, sql in enumerate(expressions))
        query = f"""SELECT {selection} FROM read_csv({DIALECT}, auto_detect=false,
            delim=$separator, columns=$columns, nullstr=$nulls, """
        if self._strict:
            query += "skip=1)"
        else:
            query += "strict_mode=false, null_padding=true, parallel=false) "
            query += f"OFFSET {self._rows_above}"
        # With only one column, DuckDB would count empty lines among the rows above the data.
        width = max(len(self.names), 1 if self._strict else 2)
        parameters = self._source | {
            "separator": self.separator,
            "columns": {f"c{place}": "VARCHAR" for place in range(width)},
            "nulls": sorted(nulls),
        }
        try:
            return list(self._database.execute(query, parameters).fetchnumpy().values())
        except duckdb.Error:
            if not self._strict:
                raise
        self._become_lenient()
        return self.select(expressions, nulls)

    def _become_lenient(self) -> None:
        """Forgive mixed line ends and lines of spaces, once the faults that this would also
        hide, ragged rows and unclosed quotes, are ruled out."""
        self._check_every_row()
        self._strict = False

    def _rows(self, separator: str, *, strict: bool = False) -> Generator[list[str], None, None]:
        opener: Any = gzip.open if self._gzipped else open
        with opener(self._path, "rt", encoding="utf-8-sig", newline="") as lines:
            yield from csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    def _head(self, separator: str) -> list[list[str]]:
        head, n_cells = [], 0
        with closing(self._rows(separator)) as rows:
            for row in rows:
                check_width(len(row))
                head.append([tidy(cell) for cell in row])
                n_cells += len(row)
                if n_cells and len(head) >= (5 if n_cells > HEAD_CELLS else layout.HEAD_ROWS):
                    break
        return head

    def _find_separator(self) -> str:
        """The one separator that cuts the header cleanly, or else the one that DuckDB sniffs.

        The sniffer favours whichever gives most cells, so decimal commas and lists mislead it.
        """
        headers = {separator: self._header_if_cut_by(separator) for separator in SEPARATORS}
        rivals = "".join(separator for separator, names in headers.items() if len(names) > 1)
        if not rivals:
            return ","
        leftover = re.compile(rf"[{rivals}]\S")
        clean = [rival for rival in rivals if not any(map(leftover.search, headers[rival]))]
        if len(clean) == 1:
            return clean[0]
        query = f"""SELECT Delimiter FROM sniff_csv({DIALECT}, all_varchar=true, sample_size=100,
            strict_mode=false, ignore_errors=true)"""
        return self._database.execute(query, self._source).fetchall()[0][0]

    def _header_if_cut_by(self, separator: str) -> list[str]:
        """Empty unless the separator also cuts most rows below, as one in a title does not."""
        try:
            head = self._head(separator)
        except csv.Error:  # a long line left uncut is more than `csv` allows in one cell
            return []
        place = layout.find_header(head)
        is_cut = [len(row) > 1 for row in head[place + 1 :] if any(row)]
        return head[place] if 2 * sum(is_cut) >= len(is_cut) else []

    def _check_every_row(self) -> None:
        width = len(self.names)
        needed = max(place for place, name in enumerate(self.names, 1) if name)
        rows = enumerate(self._rows(self.separator, strict=True), 1)
        for number, row in islice(rows, self._start, None):
            if "".join(row[width:] if len(row) >= needed else row).strip():
                raise DataError(
                    f"Row {number:,} of the file does not have the header's {needed:,} cells, but "
                    f"{len(row):,}. Give each row one cell a column, put quotes around cells that "
                    "contain the separator, and remove any notes below the table."
                )


def _read(file: CsvFile, as_text: frozenset[str]) -> Table:
    mark = decimal_mark(cell for row in file.first_rows for cell in row)
    if mark is None and file.separator == ",":
        mark = "."
    elif mark is None and file.separator != ";":
        has_point = any("." in c and PLAIN_NUMBER.fullmatch(c) for r in file.first_rows for c in r)
        mark = "." if has_point else None
    wanted_as_text = [fold(name) in as_text for name in file.names]
    written = _without_blank_rows(file, _fetch_columns(file, wanted_as_text, mark))
    typed = [
        infer(column, mark) if column.kind == "text" and not keep else column
        for column, keep in zip(written, wanted_as_text, strict=True)
    ]
    layout.refuse_totals(written, typed)
    return assemble(file.names, typed, len(written[0].values), Asked(as_text))


def _fetch_columns(file: CsvFile, as_text: Sequence[bool], mark: Mark | None) -> list[Column]:
    """Columns of plain numbers as numbers, without a Python string a cell; the rest as text."""
    expressions = [
        AS_NUMBER[mark].format(f"c{place}")
        if not keep and _starts_with_numbers(file, place, mark)
        else f"c{place}"
        for place, keep in enumerate(as_text)
    ]
    arrays = file.select(expressions, MISSING)
    failed = [
        i for i, array in enumerate(arrays) if array.dtype != object and np.ma.is_masked(array)
    ]
    if failed:
        for place, array in zip(
            failed, file.select([f"c{i}" for i in failed], MISSING), strict=True
        ):
            arrays[place] = array
    return [
        text_column(array.tolist(), MISSING)
        if array.dtype == object
        else Column.of("number", np.asarray(array))
        for array in arrays
    ]


def _starts_with_numbers(file: CsvFile, place: int, mark: Mark | None) -> bool:
    cells = {row[place] for row in file.first_rows if place < len(row)} - MISSING
    plain = (PLAIN_NUMBER.fullmatch(cell.replace(mark or ".", ".")) for cell in cells)
    return bool(cells) and all(plain)


def _without_blank_rows(file: CsvFile, columns: list[Column]) -> list[Column]:
    """Drop rows of bare separators, but keep those that say their values are missing."""
    absent = columns[0].missing()
    for column in columns[1:]:
        if absent.any():
            absent &= column.missing()
    if not absent.any():
        return columns
    [filled] = file.select([r"regexp_matches(concat(*COLUMNS(*)), '\S')"], frozenset([""]))
    return [Column(column.kind, column.values[filled], column.levels) for column in columns]
