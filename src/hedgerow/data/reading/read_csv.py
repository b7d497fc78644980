"""Reading delimited text, a batch of rows at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.data.reading import layout
from hedgerow.data.reading.arrays import from_column, numbers_from_text
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.csv_rows import Rows, open_rows
from hedgerow.data.reading.database import BREAK
from hedgerow.data.reading.header import assemble
from hedgerow.data.reading.infer import WHICH_MARK, from_written, without_missing
from hedgerow.data.spellings import MISSING, Mark, decimal_mark
from hedgerow.data.table import Column, Table, Unreadable
from hedgerow.data.text import joined_text, text_column
from hedgerow.errors import DataError

_BATCH_CELLS, _FEWEST_ROWS = 1 << 15, 100  # small enough for the processor's cache
_USUAL_MARKS: dict[str, Mark] = {",": "."}
# What a cell shows, as bits. In 1.234 and 1,234 the sign may also group thousands.
_POINT, _POINT_OR_GROUP, _COMMA, _COMMA_OR_GROUP, _NO_NUMBER = 1, 2, 4, 8, 16
_SURE_MARK = re.compile(r"[.,](?:(?!\d{3}(?!\d))|(?<![1-9].)(?<!\d\d.)|(?<=\d{4}.))")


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
            found |= _fetch(rows, hows, late, tries_numbers=False)[0]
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


def _batches(rows: Rows) -> Iterator[list[list[str]]]:
    """Each column's cells, for some rows at a time."""
    width, remaining = len(rows.names), iter(rows)
    while batch := list(islice(remaining, max(_BATCH_CELLS // width, _FEWEST_ROWS))):
        cells = BREAK.join(batch).split(BREAK)
        yield [cells[place::width] for place in range(width)]


def _cell_by_cell(rows: Rows, hows: list[How]) -> list[Column | Any]:
    parts: list[list[Any]] = [[] for _ in hows]
    for batch in _batches(rows):
        for own, how, its in zip(batch, hows, parts, strict=True):
            its.append(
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
    rows: Rows, hows: list[How], texts: set[int], *, tries_numbers: bool = True
) -> tuple[dict[int, Column], list[int]]:
    """Columns of plain numbers, and those that are text from the first batch on."""
    missing, shown = MISSING | hows[0].missing, [0] * len(hows)
    numeric = set(range(len(hows))) - texts if tries_numbers else set()
    parts: defaultdict[int, list[Any]] = defaultdict(list)
    for number, batch in enumerate(_batches(rows)):
        for place in sorted(numeric):
            values, bits = _plain_numbers(batch[place], missing)
            shown[place] |= bits
            parts[place].append(values)
            if not _is_plain(shown[place], hows[place]):
                numeric.remove(place)
                del parts[place]
                texts = texts if number else texts | {place}
        for place in texts:
            parts[place].append(text_column(batch[place], missing))
    columns = {place: joined_text(parts.pop(place, [])) for place in texts}
    for place in numeric:
        values = np.concatenate([np.empty(0), *parts.pop(place, [])])
        columns[place] = without_missing(Column.of("number", values), hows[place])
    return columns, shown


def _plain_numbers(cells: list[str], missing: frozenset[str]) -> tuple[Any, int]:
    """The values if any point or comma marks decimals, and what the cells show."""
    if not missing.isdisjoint(cells):
        cells = ["nan" if cell in missing else cell for cell in cells]
    text = BREAK.join(cells)
    shown = _POINT * ("." in text) | _COMMA * ("," in text)
    try:
        values = np.array(text.replace(",", ".").split(BREAK) if shown & _COMMA else cells, float)
    except ValueError:
        return None, _NO_NUMBER
    if shown and not _SURE_MARK.search(text):
        shown *= 2
    return values, _NO_NUMBER if "_" in text else shown


def _is_plain(shown: int, how: How) -> bool:
    """Whether the cells are all numbers, and any sign in them is surely the decimal mark."""
    if shown & _POINT_OR_GROUP and (how.mark or how.usual) == ".":
        shown |= _POINT
    if shown & _COMMA_OR_GROUP and how.mark == ",":
        shown |= _COMMA
    points, commas = (_POINT, _POINT | _POINT_OR_GROUP), (_COMMA, _COMMA | _COMMA_OR_GROUP)
    return not shown or shown in {".": points, ",": commas, None: points + commas}[how.mark]


def _refuse_commas_beside_doubt(
    written: list[Column], typed: list[Column | Unreadable], shown: list[int]
) -> None:
    """In a comma-separated file 1.234 has a decimal point, which decimal commas put in doubt."""
    marks: dict[int, Mark | None] = {}
    for place, (text, column, bits) in enumerate(zip(written, typed, shown, strict=True)):
        if not isinstance(column, Column) or column.kind != "number":
            continue
        if signed := [level for level in text.levels[:1000] if "." in level or "," in level]:
            marks[place] = decimal_mark(signed)
        elif bits and not bits & _POINT:
            marks[place] = "," if bits & _COMMA else None
    for place, mark in marks.items():
        if mark == "," and None in marks.values():
            typed[place] = Unreadable(f"has decimal commas, and another column {WHICH_MARK}")
