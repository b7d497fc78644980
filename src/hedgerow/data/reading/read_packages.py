"""Reading SPSS, Stata and SAS files with pyreadstat, and Arrow files with PyArrow."""

from importlib import import_module
from pathlib import Path
from typing import Any

from hedgerow.data.reading.arrays import from_categories, from_objects
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.reading.read_frames import read_frame
from hedgerow.data.table import Column, Table, Unreadable
from hedgerow.errors import DataError

STATISTICAL = {
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".dta": ("Stata", "read_dta"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}


def read_statistical(path: Path, asked: Asked) -> Table:
    package, reader = STATISTICAL[path.suffix.lower()]
    library = _library("pyreadstat", package, "readstat")
    encoding = {"encoding": asked.options.encoding} if asked.options.encoding else {}
    try:
        data, notes = getattr(library, reader)(str(path), output_format="dict", **encoding)
    except Exception as error:  # of many kinds, from a damaged file
        raise DataError(
            f"The file cannot be read as {package}'s. It may be damaged, or need --encoding.",
            private=f"({error})",
        ) from None
    check_width(len(data))
    columns = [
        _labelled(list(cells), notes.variable_value_labels.get(name, {}), asked.of(name))
        for name, cells in data.items()
    ]
    return assemble(list(data), columns, max(map(len, data.values()), default=0), asked)


def _labelled(cells: list[Any], labels: dict[Any, str], how: How) -> Column | Unreadable:
    """A column whose values all have labels holds categories. A scale may label only a few."""
    if blanks := how.missing_among(list(labels.values())):
        cells = [None if labels.get(its) in blanks else its for its in cells]
    if labels and not how.as_number and not how.is_typed:
        cells = [None if its != its or its in how.missing_numbers else its for its in cells]
        if how.as_text or how.alone or labels.keys() >= set(cells) - {None}:
            return from_categories([labels.get(its, its) for its in cells], how)
    return from_objects(cells, how)


def read_arrow(path: Path, asked: Asked, *, is_stream: bool) -> Any:
    arrow = _library("pyarrow", "Arrow", "arrow")
    try:
        with path.open("rb") as file:
            if is_stream:
                return read_frame(arrow.ipc.open_stream(file).read_all(), asked)
            return read_frame(import_module("pyarrow.feather").read_table(file), asked)
    except (arrow.ArrowException, OSError) as error:
        raise DataError("The file cannot be read as Arrow.", private=f"({error})") from None


def _library(name: str, package: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise DataError(
            f"Reading {package} files needs {name}: pip install 'hedgerow[{extra}]'."
        ) from None
