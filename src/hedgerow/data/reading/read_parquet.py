"""Parquet files as one table. A large table's numbers stay in the files until they are needed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.batches import Store, compact, is_large
from hedgerow.data.encoding import KIND_WORDS, are_compatible
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.folders import Folder
from hedgerow.data.reading.header import assemble
from hedgerow.data.reading.infer import from_strings, from_written
from hedgerow.data.reading.parquet_file import Key, ParquetFile
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.text import joined_text, text_column
from hedgerow.errors import DataError

_TEXT_CELLS = 1 << 20  # read at a time, since each is a Python string on the way


def read_parquet(folder: Folder, asked: Asked) -> Table:
    files = [ParquetFile(path, asked) for path in folder.files]
    fields, sizes = files[0].fields, [file.n_rows for file in files]
    for file in files:
        if odd := file.fields.keys() ^ fields.keys():
            raise DataError(
                "The folder's files do not all have the same columns. Move the others out.",
                private=f"({files[0].path} and {file.path} differ in {min(odd)[0]!r}.)",
            )
    n_rows, is_batched = sum(sizes), is_large(sum(sizes), len(fields))
    kinds = {key: {file.fields[key].kind for file in files} for key in fields}
    columns: dict[Key, Column | Unreadable] = {}
    plain = [key for key, its in kinds.items() if len(its) == 1 and its != {"text"}]
    if is_batched and plain and not asked.alone:
        columns.update(zip(plain, _Numbers(files, plain).columns(), strict=True))
    others = [key for key in fields if key not in columns]
    size, step = (max(1, _TEXT_CELLS // n_rows), _TEXT_CELLS) if is_batched else (1 << 30, 1 << 30)
    for group in (others[start : start + size] for start in range(0, len(others), size)):
        parts = [p for at in range(0, n_rows, step) for p in _read(files, group, at, at + step)]
        for place, key in enumerate(group):
            stays_text = any(file.fields[key].stays_text for file in files)
            # Files that differ in a type may not be refused for it if cells are read alone.
            as_text = stays_text or (asked.alone and len(kinds[key]) > 1)
            column = _joined([part[place] for part in parts], as_text)
            if isinstance(column, Column) and column.kind == "text" and not as_text:
                column = from_strings(column, asked.of(key[0]))
            columns[key] = compact(column) if is_batched and isinstance(column, Column) else column
    names, ordered = [its.name for its in fields.values()], [columns[key] for key in fields]
    by_file = list(map(folder.partitions, folder.files))
    for name in dict.fromkeys(n for its in by_file for n in its if (fold(n), 0) not in fields):
        how = asked.of(name)
        text = text_column([its.get(name) for its in by_file], how.missing | {""})
        names.append(name)
        ordered.append(from_written(text, how).take(np.arange(len(sizes)).repeat(sizes)))
    return assemble(names, ordered, n_rows, asked)


def _read(files: list[ParquetFile], keys: Sequence[Key], start: int, stop: int) -> list[Any]:
    """The columns from each file that has some of these rows."""
    offsets = accumulate((file.n_rows for file in files), initial=0)
    return [
        file.read(keys, first, last)
        for file, offset in zip(files, offsets, strict=False)
        if (first := max(start - offset, 0)) < (last := min(stop - offset, file.n_rows))
    ]


class _Numbers(Store):
    """Columns that are numbers, booleans or dates in every file."""

    def __init__(self, files: list[ParquetFile], keys: list[Key]) -> None:
        super().__init__(sum(its.n_rows for its in files), [files[0].fields[k].kind for k in keys])
        self._files, self._keys = files, keys

    def read(self, places: Sequence[int], rows: slice) -> list[NDArray[Any]]:
        parts = _read(self._files, [self._keys[place] for place in places], rows.start, rows.stop)
        return [_end_to_end([part[at].values for part in parts]) for at in range(len(places))]


def _end_to_end(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, np.float32), *arrays])


def _joined(parts: list[Any], as_text: bool) -> Column | Unreadable:
    if faults := [part for part in parts if isinstance(part, Unreadable)]:
        return faults[0]
    kinds = sorted({column.kind for column in parts if not column.missing().all()})
    if as_text or kinds == ["text"]:
        return joined_text([column.as_text() for column in parts])
    if not all(are_compatible(kinds[0], kind) for kind in kinds):
        return Unreadable(
            f"holds {KIND_WORDS[kinds[0]]} in some of the folder's files, and "
            f"{KIND_WORDS[kinds[-1]]} in others. Write them alike, or leave it out."
        )
    values = [Column.of(column.kind, column.values).values for column in parts]
    return Column(kinds[-1] if kinds else "empty", _end_to_end(values))
