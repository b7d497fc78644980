"""Reading delimited text, a batch of rows at a time."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.reading import layout
from hedgerow.data.reading.arrays import from_column, numbers_from_text
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.csv_rows import Rows, open_rows
from hedgerow.data.reading.database import BREAK, shared_cursor
from hedgerow.data.reading.header import assemble
from hedgerow.data.reading.infer import WHICH_MARK, from_written, without_missing
from hedgerow.data.spellings import MISSING, Mark, decimal_mark
from hedgerow.data.table import Column, Table, Unreadable
from hedgerow.data.text import joined_text, text_column
from hedgerow.errors import DataError

_BATCH_LETTERS = 1 << 22
_USUAL_MARKS: dict[str, Mark] = {",": "."}
# What a cell shows, as bits. In 1.234 and 1,234 the sign may also group thousands.
_POINT, _POINT_OR_GROUP, _COMMA, _COMMA_OR_GROUP, _NO_NUMBER = 1, 2, 4, 8, 16
_NUMBERS = f"""
WITH cells AS (SELECT unnest(string_split($cells, $break)) AS cell),
numbers AS (SELECT cell, try_cast(replace(cell, ',', '.') AS DOUBLE) AS number FROM cells)
SELECT coalesce(number, 'nan') AS number, (CASE
    WHEN number IS NULL THEN CASE WHEN list_contains(string_split($missing, $break), trim(cell))
        THEN 0 ELSE {_NO_NUMBER} END
    WHEN contains(cell, '_') THEN {_NO_NUMBER}
    WHEN abs(number) BETWEEN 1 AND 1000 AND (strlen(cell) < 9 OR contains(cell, ' '))
        AND regexp_matches(cell, '[.,][0-9]{{3}} *$')
        THEN CASE WHEN contains(cell, '.') THEN {_POINT_OR_GROUP} ELSE {_COMMA_OR_GROUP} END
    WHEN contains(cell, '.') THEN {_POINT} WHEN contains(cell, ',') THEN {_COMMA} ELSE 0
    END)::UTINYINT AS shown
FROM numbers"""


def read_csv(path: Path, asked: Asked) -> Table:
    with open_rows(path, asked) as rows:
        names = rows.names
        hows = [asked.of(name, _USUAL_MARKS.get(rows.separator)) for name in names]
        if asked.marks is not None:
            alone = _cell_by_cell(rows, hows)
            return assemble(names, alone, alone[0].n_rows, asked)
        found, shown = _fetch(rows, hows, {at for at, how in enumerate(hows) if how.as_text})
    if late := set(range(len(names))) - set(found):  # their first rows had looked like numbers
        with open_rows(path, asked) as rows:
            rows.is_repeat = True
            found |= _fetch(rows, hows, late, only_text=True)[0]
    written = [found[place] for place in range(len(names))]
    if len({column.n_rows for column in written}) > 1:
        raise DataError("The file changed while it was in use. Run the job again.")
    typed = [
        from_written(column, how) if column.kind == "text" else column
        for column, how in zip(written, hows, strict=True)
    ]
    if rows.separator == "," and not asked.options.decimal:
        _refuse_commas_beside_doubt(written, typed, shown)
    layout.refuse_totals(written, typed)
    return assemble(names, typed, written[0].n_rows, asked)


def _batches(rows: Rows) -> Iterator[str]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + len(row)) > _BATCH_LETTERS:
            yield BREAK.join(batch)
            batch, size = [], 0
    if batch:
        yield BREAK.join(batch)


def _cell_by_cell(rows: Rows, hows: list[How]) -> list[Column | Any]:
    parts: list[list[Any]] = [[] for _ in hows]
    for batch in _batches(rows):
        cells = batch.split(BREAK)
        for place, how in enumerate(hows):
            own = cells[place :: len(hows)]
            parts[place].append(
                numbers_from_text(own, how, prefers_comma=rows.separator == ";")
                if how.as_number
                else text_column(own, MISSING)
            )
    return [
        Column("number", np.concatenate([np.empty(0), *its]))
        if how.as_number
        else from_column(joined_text(its), how)
        for how, its in zip(hows, parts, strict=True)
    ]


def _fetch(
    rows: Rows, hows: list[How], texts: set[int], *, only_text: bool = False
) -> tuple[dict[int, Column], NDArray[np.uint8]]:
    """Columns of plain numbers, without a Python string a cell, and those that are text from the
    first batch on. Any other is left out."""
    width, missing = len(hows), MISSING | hows[0].missing
    parts: defaultdict[int, list[Any]] = defaultdict(list)
    shown = np.zeros(width, np.uint8)
    for batch in _batches(rows):
        if not only_text:
            given = {"cells": batch, "break": BREAK, "missing": BREAK.join(missing)}
            with shared_cursor() as database:
                found = database.execute(_NUMBERS, given).fetchnumpy()
            numbers, bits = (np.asarray(its).reshape(-1, width) for its in found.values())
            shown |= np.bitwise_or.reduce(bits)
            if not parts:
                texts = texts | {at for at in range(width) if not _is_plain(shown[at], hows[at])}
            for place in set(range(width)) - texts:
                parts[place].append(numbers[:, place].copy())
        cells = batch.split(BREAK) if texts else []
        for place in texts:
            parts[place].append(text_column(cells[place::width], missing))
    columns = {place: joined_text(parts.pop(place, [])) for place in texts}
    for place, how in enumerate([] if only_text else hows):
        if place not in texts and _is_plain(shown[place], how):
            values = np.concatenate([np.empty(0), *parts.pop(place, [])])
            columns[place] = without_missing(Column.of("number", values), how)
    return columns, shown


def _is_plain(shown: int, how: How) -> bool:
    """Whether the cells are all numbers, and any sign in them is surely the decimal mark."""
    if shown & _POINT_OR_GROUP and (how.mark or how.usual) == ".":
        shown |= _POINT
    if shown & _COMMA_OR_GROUP and how.mark == ",":
        shown |= _COMMA
    points, commas = (_POINT, _POINT | _POINT_OR_GROUP), (_COMMA, _COMMA | _COMMA_OR_GROUP)
    return not shown or shown in {".": points, ",": commas, None: points + commas}[how.mark]


def _refuse_commas_beside_doubt(
    written: list[Column], typed: list[Column | Unreadable], shown: NDArray[np.uint8]
) -> None:
    """In a comma-separated file 1.234 has a decimal point, which decimal commas put in doubt."""
    marks: dict[int, Mark | None] = {}
    for place, (text, column, bits) in enumerate(zip(written, typed, shown, strict=True)):
        if isinstance(column, Column) and column.kind == "number" and not bits & _POINT:
            mark = "," if bits & _COMMA else decimal_mark(text.levels[:1000])
            if mark == "," or (not mark and bits & (_POINT_OR_GROUP | _COMMA_OR_GROUP)):
                marks[place] = mark
    for place, mark in marks.items():
        if mark and None in marks.values():
            typed[place] = Unreadable(f"has decimal commas, and another column {WHICH_MARK}")
