"""Reading the one table in a workbook."""

from pathlib import Path
from typing import Any

import python_calamine as calamine

from hedgerow.data.reading import layout
from hedgerow.data.reading.arrays import INEXACT, from_objects, spell_cell
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.reading.infer import infer
from hedgerow.data.spellings import MISSING, Mark, decimal_mark
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.text import text_column, tidy
from hedgerow.errors import DataError

FIRST_INEXACT = 1e15  # spreadsheets keep 15 digits


def read_excel(path: Path, asked: Asked) -> Table:
    rows = [row for row in _only_sheet(path) if any(map(_is_filled, row))]
    head = [[tidy(spell_cell(cell)) for cell in row] for row in rows[: layout.HEAD_ROWS]]
    if asked.marks is not None:
        return _cell_by_cell(rows, head, asked)
    used = [
        place for place, cells in enumerate(zip(*rows, strict=True)) if any(map(_is_filled, cells))
    ]
    check_width(len(used))
    names, start = layout.split_head([[row[place] for place in used] for row in head])
    body = rows[start:]
    typed = (cell for row in body[:100] for cell in row if isinstance(cell, str))
    # Beside decimal commas, a point may group thousands.
    usual: Mark | None = None if decimal_mark(typed) == "," else "."
    columns = [
        _column([row[place] for row in body], fold(name) in asked.texts, usual)
        for place, name in zip(used, names, strict=True)
    ]
    words = ([row[place] if isinstance(row[place], str) else "" for row in body] for place in used)
    layout.refuse_totals([text_column(cells) for cells in words], columns)
    return assemble(names, columns, len(body), asked)


def _cell_by_cell(rows: list[list[Any]], head: list[list[str]], asked: Asked) -> Table:
    start = layout.header_alone(head, asked)
    named = [(place, name) for place, name in enumerate(head[start]) if name]
    check_width(len(named))
    body = rows[start + 1 :]
    columns = [
        from_objects(_without_missing([row[place] for row in body]), asked.of(name))
        for place, name in named
    ]
    return assemble([name for _, name in named], columns, len(body), asked)


def _without_missing(cells: list[Any]) -> list[Any]:
    return [None if isinstance(cell, str) and cell.strip() in MISSING else cell for cell in cells]


def _only_sheet(path: Path) -> list[list[Any]]:
    """The rows of the one visible sheet that has any. Error cells come as blanks."""
    try:
        # From an open file the format is told by content, and not by the suffix.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
    except calamine.CalamineError as error:
        raise DataError(
            "The file is not a workbook that can be read: it may be damaged, protected by a "
            "password, or a zip archive. Save the table again as xlsx or CSV.",
            private=f"({error})",
        ) from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) > 1:
        raise DataError(
            f"The workbook has {len(sheets)} sheets with data. Hide or delete all but one, or "
            "save that one as CSV.",
            private=f"They are {', '.join(repr(sheet.name) for sheet in sheets)}.",
        )
    return sheets[0].to_python() if sheets else []


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _column(cells: list[Any], as_text: bool, usual: Mark | None) -> Column | Unreadable:
    cells = _without_missing(cells)
    words = [cell for cell in cells if isinstance(cell, str)]
    numbers = [cell for cell in cells if type(cell) in (int, float)]
    if as_text and any(abs(number) >= FIRST_INEXACT for number in numbers):
        return INEXACT
    if not words and not as_text:
        return from_objects(cells, as_text=False)
    # Numbers and dates are often stored as text, so words are judged as they are in a CSV.
    text = text_column([spell_cell(cell) for cell in cells], MISSING)
    if as_text:
        return text
    plain = numbers or not any("," in word for word in words)
    return infer(text, usual if plain else decimal_mark(words[:1000]))
