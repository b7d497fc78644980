"""Reading one sheet of a workbook."""

import logging
import re
import zipfile
import zlib
from datetime import date
from functools import reduce
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import python_calamine as calamine

from hedgerow.data.reading import layout
from hedgerow.data.reading.arrays import INEXACT, from_mixed, from_objects, spell_cell
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.spellings import MISSING
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.text import text_column, tidy
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
FIRST_INEXACT = 1e15  # spreadsheets keep 15 digits
_FILLED = re.compile(rb'<(?:\w+:)?c\s(?:[^>]*\s)?r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_FORMULA = re.compile(
    rb'<c r="([A-Z]+)\d+"([^>]*)><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v>([^<]*)|<v ?/>|</c>)'
)
_NEEDS_ORDER = re.compile(r"\s*\d\d?[/.-]\d\d?[/.-]\d{4}")
UNCALCULATED = Unreadable(
    "has formulas that were never calculated. Open the workbook in a spreadsheet, and save it."
)
HALF_CONVERTED = Unreadable(
    "has dates of which some are text. The spreadsheet has probably swapped the day and month of "
    "the others. Read the file that the workbook was made from, with --day-first or --month-first."
)


def read_excel(path: Path, asked: Asked) -> Table:
    cells, uncalculated = _sheet(path, asked.options.sheet)
    filled = [number for number, row in enumerate(cells) if any(map(_is_filled, row))]
    rows = [cells[number] for number in filled]
    head = [[tidy(spell_cell(cell)) for cell in row] for row in rows[: layout.HEAD_ROWS]]
    if asked.marks is not None:
        start = layout.header_alone(head, asked) + 1
        used = [place for place, name in enumerate(head[start - 1]) if name]
        names = [head[start - 1][place] for place in used]
    else:
        used = [at for at, its in enumerate(zip(*rows, strict=True)) if any(map(_is_filled, its))]
        names, start = layout.split_head([[row[place] for place in used] for row in head])
    check_width(len(used))
    body = rows[start:]
    layout.note_blank_rows(filled[-1] - filled[start - 1] - len(body))
    columns = [
        _column([row[place] for row in body], asked.of(name, None), place in uncalculated)
        for place, name in zip(used, names, strict=True)
    ]
    if asked.marks is None:
        words = ([row[at] if isinstance(row[at], str) else "" for row in body] for at in used)
        layout.refuse_totals([text_column(cells) for cells in words], columns)
    return assemble(names, columns, len(body), asked)


def _sheet(path: Path, wanted: str | None) -> tuple[list[list[Any]], set[int]]:
    """Its rows, with error cells as blanks, and the places of columns with no calculated values."""
    try:
        # From an open file the format is told by content, and not by the suffix.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            every = workbook.sheet_names
            names = [
                its.name
                for its in workbook.sheets_metadata
                if its.typ == calamine.SheetTypeEnum.WorkSheet
                and (wanted is not None or its.visible == calamine.SheetVisibleEnum.Visible)
                and (wanted is None or fold(its.name) == fold(wanted))
            ]
            uncalculated = {name: _survey(path, name) for name in names}
            sheets = [workbook.get_sheet_by_name(its, load_merged_cells=False) for its in names]
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, SyntaxError) as error:
        raise DataError(
            "The file is not a workbook that can be read: it may be damaged, or protected by a "
            "password. Save the table again as xlsx or CSV.",
            private=f"({error})",
        ) from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) > 1 or (wanted is not None and not names):
        problem = f"{len(sheets)} sheets with data" if names else "no sheet of that name"
        raise DataError(
            f"The workbook has {problem}. Name one with --sheet (in Python or a policy's [read], "
            "sheet).",
            private=f"Its sheets are {', '.join(map(repr, every))}.",
        )
    if not sheets:
        return [], set()
    left = (sheets[0].start or (0, 0))[1]
    return sheets[0].to_python(), {place - left for place in uncalculated[sheets[0].name]}


def _survey(path: Path, sheet: str) -> set[int]:
    """Calamine tells nothing of formulas, and sets aside memory for every blank between cells."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        try:
            book = archive.read("xl/workbook.xml")
            links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            own = next(e for e in ElementTree.fromstring(book).iter() if e.get("name") == sheet)
            link = next(value for key, value in own.items() if key.endswith("}id"))
            target = next(e.attrib["Target"] for e in links if e.get("Id") == link)
            xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
        except (KeyError, StopIteration):  # ods or xlsb
            return set()
    n_cells, letters, last = 0, set(), 0
    for match in _FILLED.finditer(xml):
        n_cells, last = n_cells + 1, max(last, int(match[2]))
        letters.add(match[1])
    if last * (max(map(_place, letters), default=0) + 1) > 2_000_000 + 100 * n_cells:
        raise DataError(
            "The sheet has a cell far from its table. Delete the rows below the table and the "
            "columns beside it, or choose another --sheet.",
            private=f"({sheet!r} reaches {max(letters, key=_place).decode()}{last}.)",
        )
    results: dict[bytes, set[bytes]] = {}
    for column, attributes, value in (match.groups() for match in _FORMULA.finditer(xml)):
        results.setdefault(column, set()).add(value or (b"text" if b'"str"' in attributes else b""))
    unset = {b"0"} if b'fullCalcOnLoad="1"' in book else None  # as XlsxWriter leaves them
    return {_place(column) for column, its in results.items() if b"" in its or its == unset}


def _place(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - 64, letters, 0) - 1


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _column(cells: list[Any], how: How, is_uncalculated: bool) -> Column | Unreadable:
    missing = MISSING | how.missing
    cells = [None if isinstance(cell, str) and cell.strip() in missing else cell for cell in cells]
    words = [cell for cell in cells if isinstance(cell, str)]
    days = [cell.day for cell in cells if isinstance(cell, date)]
    fault = UNCALCULATED if is_uncalculated else None
    if days and max(days) <= 12 and any(map(_NEEDS_ORDER.match, words)):
        fault = HALF_CONVERTED
    if fault and not how.alone:
        return fault
    if fault:
        log.warning("A column %s", fault.problem)
    if how.alone or not (words or how.as_text):
        return from_objects(cells, how)
    if how.as_text and any(
        type(its) in (int, float) and abs(its) >= FIRST_INEXACT for its in cells
    ):
        return INEXACT
    return from_mixed(cells, how)
