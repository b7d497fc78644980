"""Reading delimited text. DuckDB cuts the rows into cells, and casts plain numbers."""

import io
import logging
import re
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from hedgerow.data.reading import layout
from hedgerow.data.reading.arrays import from_column
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.csv_rows import CR, LF, Rows
from hedgerow.data.reading.database import shared_cursor
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.reading.infer import WHICH_MARK, from_written
from hedgerow.data.spellings import MISSING, PLAIN_NUMBER, Mark, decimal_mark
from hedgerow.data.table import Column, Table, Unreadable
from hedgerow.data.text import text_column
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
_WITH_BREAKS = f"replace(replace(@, '{CR}', chr(13)), '{LF}', chr(10))"
# Unless the decimal mark is a point, a point may group thousands, and so must not be cast.
_DIGITS = {".": "@", ",": "replace(replace(@, '.', 'x'), ',', '.')", None: "replace(@, '.', 'x')"}


def read_csv(path: Path, asked: Asked) -> Table:
    rows = Rows(path, asked)
    check_width(len(rows.names))
    usual: dict[str, Mark | None] = {",": ".", ";": "," if asked.alone else None}
    hows = [asked.of(name, usual.get(rows.separator)) for name in rows.names]
    if rows.separator == "," and len(hows) > 1:  # which outweighs the mark that a model has stored
        hows = [replace(how, usual=".") for how in hows]
    first_cells = zip_longest(rows.names, *rows.first_rows[:10], fillvalue="")
    firsts = [set(its[1:]) - MISSING for its in first_cells]
    cell = "replace(@, '_', 'x')" if b"_" in rows.body else "@"  # DuckDB would cast 2024_01
    casts = {at: sql for at, how in enumerate(hows) if (sql := _cast(cell, how, firsts[at]))}
    text = _WITH_BREAKS if CR.encode() in rows.body or LF.encode() in rows.body else "@"
    arrays = _select(rows, {at: casts.get(at, text) for at in range(len(hows))}, asked)
    n_rows, numbers = len(arrays[0]), {place: arrays.pop(place) for place in casts}
    if late := {place: text for place, its in numbers.items() if np.ma.is_masked(its)}:
        arrays |= _select(rows, late, asked)
    if asked.alone and (n_ragged := sum(its != b"\n" for its in io.BytesIO(rows.body)) - n_rows):
        log.warning("%d of the file's rows lack the header's cells, and are left out.", n_ragged)
    columns: list[Column | Unreadable] = []
    written = {
        at: text_column(arrays.pop(at).tolist(), MISSING | hows[at].missing) for at in list(arrays)
    }
    for place, how in enumerate(hows):
        if place not in written:
            columns.append(from_column(Column.of("number", np.asarray(numbers[place])), how))
        elif how.as_number:  # a cell that can be cast is, whatever the others hold
            rest: Any = from_column(written[place], how)
            columns.append(from_column(Column("number", numbers[place].filled(rest.values)), how))
        else:
            columns.append(from_written(written[place], how))
    if not asked.alone:
        layout.refuse_totals(list(written.values()), columns)
    if rows.separator == "," and not asked.options.decimal and not asked.alone:
        _refuse_commas_beside_doubt(written, firsts, columns)
    return assemble(rows.names, columns, n_rows, asked)


def _cast(cell: str, how: How, first_cells: set[str]) -> str | None:
    """SQL for a column that may be all plain numbers, which saves a Python string a cell. It gives
    NaN for a blank, and NULL for any other cell that is not such a number."""
    mark = how.mark or ("." if how.usual == "." else decimal_mark(first_cells))
    are_plain = all(PLAIN_NUMBER.fullmatch(its.replace(mark or ".", ".")) for its in first_cells)
    is_wanted = how.as_number if how.alone else are_plain and not how.as_text
    if mark == "," and not how.mark and "," in "".join(how.missing):
        return None  # a code such as 9,999 must be matched as it is written
    sql = f"try_cast(coalesce({_DIGITS[mark]}, 'nan') AS DOUBLE)".replace("@", cell)
    return sql if is_wanted else None


def _select(rows: Rows, each: dict[int, str], asked: Asked) -> dict[int, Any]:
    width, longest = len(rows.names), max(1 << 19, 2 * max(map(len, io.BytesIO(rows.body))))
    try:
        with shared_cursor() as database:
            table = database.read_csv(
                # In a single column, an empty line would be a missing value.
                io.BytesIO(rows.body if width > 1 else re.sub(rb"(?m)^\n", b"", rows.body)),
                auto_detect=False,
                header=False,
                delimiter=rows.separator,
                columns={f"c{place}": "VARCHAR" for place in range(width)},
                na_values=["", "NA"],
                ignore_errors=asked.alone,
                null_padding=asked.alone and rows.needed < width,
                max_line_size=longest,
                buffer_size=16 * longest,
            )
            selection = ", ".join(sql.replace("@", f"#{at + 1}") for at, sql in each.items())
            database.register("cells", table).execute(f"SELECT {selection} FROM cells")
            return dict(zip(each, database.fetchnumpy().values(), strict=True))
    except duckdb.InvalidInputException as error:
        line = rows.start + int([*re.findall(r"Line: (\d+)", str(error)), 1][0]) - (width > 1)
        raise DataError(
            f"Row {line:,} of the file does not have the header's {width:,} cells. Give each row "
            "one cell a column, put quotes around cells that contain the separator, and remove any "
            "notes below the table."
        ) from None


def _refuse_commas_beside_doubt(
    written: dict[int, Column], firsts: list[set[str]], columns: list[Column | Unreadable]
) -> None:
    """In a comma-separated file 1.234 has a decimal point, which decimal commas put in doubt."""
    places = [at for at, its in enumerate(columns) if getattr(its, "kind", "") == "number"]
    commas = [
        at for at in places if at in written and decimal_mark(written[at].levels[:999]) == ","
    ]
    signed = (firsts[at] for at in places if at not in commas and {*".,"} & {*"".join(firsts[at])})
    if commas and None in map(decimal_mark, signed):
        for place in commas:
            columns[place] = Unreadable(f"has decimal commas, and another column {WHICH_MARK}")
