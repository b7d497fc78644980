"""Turning a file, a data frame or an array into a `Table`. docs/tables.md gives the rules.

A reader's library is imported when a source needs it, since it is slow to load.
"""

import os
import re
from collections.abc import Collection, Mapping
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.data.parsing import Marks
from hedgerow.data.reading import frames
from hedgerow.data.reading.arrays import from_array, from_column, from_objects
from hedgerow.data.reading.inference import ColumnSpec, ReadRequest
from hedgerow.data.reading.layout import convert_all
from hedgerow.data.reading.parquet import PARQUET_START, Folder, read_parquet
from hedgerow.data.schema import Read
from hedgerow.data.source import bare, declared_of, ids_among, options_of, trained_formats
from hedgerow.data.table import Column, Table, Unreadable, fold, readable
from hedgerow.errors import DataError

WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
OTHER_FORMATS = re.compile(
    r"\.(accdb|avro|bz2|(duck|m)?db|h(df)?5|html?|(nd)?jsonl?|np[yz]|orc|pdf|pickle|pkl|rar"
    r"|rd(a|ata|s)|sqlite3?|xml|xz|zst|7z)"
)


class Rereadable(Table):
    """A table that was read before any job was known. `again` rereads its source for a request
    that it cannot serve: by cell, for text that it has typed, or for ids that it has blanked."""

    def __init__(self, table: Table, again: Read) -> None:
        vars(self).update(vars(table))
        self.again = again


class Written(list[Any]):
    """A column's cells, whose text is read as a file's is: "12" is a number, and "NA" a blank."""


def read_table(source: Any, *, as_text: Collection[str] = (), marks: Marks | None = None) -> Table:
    """Read a file, a folder of Parquet, a data frame, a dict of columns, an array or rows.

    A `Source` adds what its owner declares.

    Columns named in `as_text` come as text, with no digit lost; absent names are ignored. A
    fault in one column is raised only when that column is fetched from the table.

    With `marks`, the columns that it lists come as numbers, and no cell or row affects how
    another is read, or is refused. Differential privacy needs that.
    """
    as_text = [as_text] if isinstance(as_text, str) else as_text
    texts, ids = frozenset(map(fold, as_text)), ids_among(as_text)
    request = ReadRequest(texts, marks, options_of(source), trained_formats(source), ids)
    source = bare(source)
    if isinstance(source, Rereadable) and (
        marks is not None
        or (ids and declared_of(source).missing)
        or any(getattr(source.stored(n), "kind", "") != "text" for n in texts if n in source)
    ):
        source = source.again(as_text, marks)
    if isinstance(source, Table):
        return _converted(source, request)
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).expanduser(), request)
    elif isinstance(source, Folder):
        table = read_parquet(source, request)
    elif isinstance(source, Mapping | list | tuple | np.ndarray):
        table = _read_columns(source, request)
    else:
        table = frames.read_frame(source, request) or _read_columns(source, request)
    if not table.n_rows and marks is None:
        raise DataError("The table has no rows of data. Check the export or filter that made it.")
    if not table.names:
        raise DataError("The table has no named columns.")
    return table


def read_column(values: Any) -> Column:
    """Read a 1-D array, a list or a series, such as labels or weights."""
    return readable(_read_values(values, ColumnSpec()), "The column")


def _converted(table: Table, request: ReadRequest) -> Table:
    changed = {
        name: from_column(column, request.of(name))
        for name in table.names
        if (name in request or request.options.missing)
        and isinstance(column := table.stored(name), Column)
    }
    return table.with_columns(changed) if changed else table


def _read_file(path: Path, request: ReadRequest) -> Table:
    try:
        if path.is_dir():
            return read_parquet(Folder.at(path), request)
        if path.exists() and not path.is_file():
            raise DataError("The path is a pipe or a device. Name a file.", private=f"({path})")
        with path.open("rb") as file:
            start, suffix = file.read(4), path.suffix.lower()
    except OSError as error:
        problem = f"The file cannot be opened: {error.strerror}."
        raise DataError(problem, private=f"({path})") from None
    if start == PARQUET_START or suffix == ".parquet":
        return read_parquet(Folder(path.parent, (path,)), request)
    if OTHER_FORMATS.fullmatch(suffix):
        raise DataError(
            f"Hedgerow does not read {suffix} files. Export the table as CSV or Parquet, or read "
            "it in Python and give the frame."
        )
    if (start in WORKBOOK_STARTS and suffix != ".zip") or suffix == ".xlsx":
        from hedgerow.data.reading.excel import read_excel

        return read_excel(path, request)
    if suffix in frames.STATISTICAL:
        return frames.read_statistical(path, request)
    if suffix in (".arrow", ".arrows", ".feather", ".ipc"):
        return frames.read_arrow(path, request, is_stream=start == b"\xff" * 4)
    from hedgerow.data.reading.delimited import read_csv

    return read_csv(path, request)


def _read_columns(source: Any, request: ReadRequest) -> Table:
    if isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    is_named = isinstance(source, Mapping)
    values = list(source.values() if is_named else _transposed(source))
    names = list(map(str, source)) if is_named else [f"x{place}" for place in range(len(values))]
    first = values[0] if values else ()
    n_rows = first.n_rows if isinstance(first, Column) else length_hint(first)  # a scalar has none
    return convert_all(names, values, _read_values, n_rows, request)


def _transposed(rows: Any) -> Any:
    if isinstance(rows, list | tuple):
        if not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
            raise DataError("A table given as a list needs a list of values for each row.")
        if len(set(map(len, rows))) > 1:
            raise DataError("The rows differ in length. Give each one a value for every column.")
        return zip(*rows, strict=True)
    if hasattr(rows, "toarray"):
        raise DataError("A sparse matrix is not supported. Make it dense with .toarray().")
    if not hasattr(rows, "__array__"):
        raise DataError(
            f"A {type(rows).__name__} is not a table. Give a path, a data frame, a dict of "
            "columns or a 2-D array."
        )
    if (array := rows if np.ma.isMaskedArray(rows) else np.asarray(rows)).ndim != 2:
        raise DataError(
            f"A table has 2 dimensions, but this array has {array.ndim}. Reshape your data: "
            "array.reshape(-1, 1) is one column, and array.reshape(1, -1) is one row."
        )
    return array.T


def _read_values(values: Any, spec: ColumnSpec) -> Column | Unreadable:
    if isinstance(values, Column):
        return from_column(values, spec)
    if isinstance(values, list | tuple | range):
        return from_objects(values, spec, is_sheet=isinstance(values, Written))
    if not isinstance(values, np.ndarray):
        if column := frames.read_series(values, spec):
            return column
        values = np.asarray(values)
    if values.ndim != 1:
        raise DataError(f"A column has 1 dimension, but this one has {values.ndim}.")
    return from_array(values, spec)
