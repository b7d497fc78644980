"""Parquet files as one table. A large table's numbers stay in the files until they are needed."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.batches import Store, compact, is_large
from hedgerow.data.encoding import KIND_WORDS, are_compatible
from hedgerow.data.reading.arrays import from_column, from_strings
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.database import shared_cursor
from hedgerow.data.reading.folders import Folder
from hedgerow.data.reading.header import assemble, is_row_index
from hedgerow.data.reading.infer import from_written
from hedgerow.data.reading.parquet_file import ParquetFile
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.text import joined_text, text_column
from hedgerow.errors import DataError

_TEXT_CELLS = 1 << 20  # read at a time, since each is a Python string on the way


def read_parquet(folder: Folder, asked: Asked) -> Table:
    with shared_cursor() as database:
        files = _Files([ParquetFile(database, path, asked) for path in folder.files], asked)
    names, n_rows = files.names, files.n_rows
    columns: dict[int, Column | Unreadable] = {}
    if asked.marks is not None:
        columns.update((place, files.cell_by_cell(place)) for place in range(len(names)))
    elif is_large(n_rows, len(names)):
        store = _Numbers(files)
        columns.update(zip(store.places, store.columns() if store.places else [], strict=True))
        others = [place for place in range(len(names)) if place not in columns]
        size = max(1, _TEXT_CELLS // n_rows)
        for group in (others[start : start + size] for start in range(0, len(others), size)):
            for place, column in zip(group, files.whole(group, _TEXT_CELLS), strict=True):
                columns[place] = compact(column) if isinstance(column, Column) else column
    else:
        columns.update(enumerate(files.whole(range(len(names)), max(n_rows, 1))))
    of_paths = _partition_columns(folder, files, asked)
    ordered = [columns[place] for place in range(len(names))]
    return assemble([*names, *of_paths], [*ordered, *of_paths.values()], n_rows, asked)


class _Files:
    """Files end to end. Columns have their places in the first."""

    def __init__(self, files: list[ParquetFile], asked: Asked) -> None:
        self.files, self._asked = files, asked
        *self._starts, self.n_rows = accumulate((file.n_rows for file in files), initial=0)
        labelled = [_named_places(file) for file in files]
        self.names = [files[0].names[place] for place in labelled[0].values()]
        for file, its in zip(files, labelled, strict=True):
            if odd := its.keys() ^ labelled[0].keys():
                raise DataError(
                    "The folder's files do not all have the same columns. Move the others out.",
                    private=f"({files[0].path} and {file.path} differ in {min(odd)[0]!r}.)",
                )
        self._places = [[its[key] for key in labelled[0]] for its in labelled]

    def each(self, place: int) -> Iterator[tuple[ParquetFile, int]]:
        """Every file, and where it has this column."""
        return ((file, its[place]) for file, its in zip(self.files, self._places, strict=True))

    def read(self, places: Sequence[int], rows: slice) -> list[list[Column | Unreadable]]:
        """The columns from each file that has some of these rows."""
        with shared_cursor() as database:
            return [
                file.read(database, [its[place] for place in places], slice(first, stop))
                for file, its, start in zip(self.files, self._places, self._starts, strict=True)
                if (first := max(rows.start - start, 0))
                < (stop := min(rows.stop - start, file.n_rows))
            ]

    def whole(self, places: Sequence[int], batch_rows: int) -> list[Column | Unreadable]:
        starts = range(0, self.n_rows if places else 0, batch_rows)
        parts = [its for at in starts for its in self.read(places, slice(at, at + batch_rows))]
        columns = []
        for number, place in enumerate(places):
            stays_text = any(file.stays_text[own] for file, own in self.each(place))
            column = _joined([part[number] for part in parts], stays_text)
            if isinstance(column, Column) and column.kind == "text" and not stays_text:
                column = from_strings(column, self._asked.of(self.names[place]))
            columns.append(column)
        return columns

    def cell_by_cell(self, place: int) -> Column | Unreadable:
        """Files that give the column different types are joined as text."""
        parts = [its for (its,) in self.read([place], slice(0, self.n_rows))]
        kinds = {file.kind(own) for file, own in self.each(place)}
        return _joined(parts, kinds == {"text"} or len(kinds) > 1) if parts else text_column([])


class _Numbers(Store):
    """The columns that are numbers, booleans or dates in every file."""

    def __init__(self, files: _Files) -> None:
        kinds = [{f.kind(own) for f, own in files.each(p)} for p in range(len(files.names))]
        self.places = [p for p, its in enumerate(kinds) if len(its) == 1 and its != {"text"}]
        super().__init__(files.n_rows, [kinds[place].pop() for place in self.places])
        self._files = files

    def read(self, places: Sequence[int], rows: slice) -> list[NDArray[Any]]:
        parts: list[Any] = self._files.read([self.places[place] for place in places], rows)
        if len(parts) == 1:
            return [column.values for column in parts[0]]
        none = np.empty(0, np.float32)
        return [np.concatenate([none, *(p[i].values for p in parts)]) for i in range(len(places))]


def _named_places(file: ParquetFile) -> dict[tuple[str, int], int]:
    """By name, and by which use of that name it is. pandas gives only some files row labels."""
    places: dict[tuple[str, int], int] = {}
    for place, name in enumerate(file.names):
        if not (name.startswith("__") and is_row_index(name, place)):
            use = next(use for use in range(place + 1) if (fold(name), use) not in places)
            places[fold(name), use] = place
    return places


def _joined(parts: Sequence[Column | Unreadable], as_text: bool) -> Column | Unreadable:
    columns = [part for part in parts if isinstance(part, Column)]
    if len(parts) == 1 or len(columns) < len(parts):
        return next((part for part in parts if isinstance(part, Unreadable)), parts[0])
    kinds = sorted({column.kind for column in columns if not column.missing().all()})
    if as_text or kinds == ["text"]:
        return joined_text([column.as_text() for column in columns])
    if kinds and not all(are_compatible(kinds[0], kind) for kind in kinds):
        return Unreadable(
            f"holds {KIND_WORDS[kinds[0]]} in some of the folder's files, and "
            f"{KIND_WORDS[kinds[-1]]} in others. Write them alike, or leave it out."
        )
    values = [
        np.full(c.n_rows, np.nan, np.float32) if c.kind == "text" else c.values for c in columns
    ]
    return Column.of(
        kinds[-1] if kinds else "empty", np.concatenate([np.empty(0, np.float32), *values])
    )


def _partition_columns(
    folder: Folder, files: _Files, asked: Asked
) -> dict[str, Column | Unreadable]:
    by_file = folder.partitions()
    stored, sizes = set(map(fold, files.names)), [file.n_rows for file in files.files]
    columns: dict[str, Column | Unreadable] = {}
    for name in dict.fromkeys(name for its in by_file for name in its if fold(name) not in stored):
        how = asked.of(name)
        text = text_column([its.get(name) for its in by_file], how.missing | {""})
        typed = from_column(text, how) if how.alone else from_written(text, how)
        columns[name] = typed.take(np.arange(len(sizes)).repeat(sizes))
    return columns
