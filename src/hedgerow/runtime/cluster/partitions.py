"""Dividing a Dask frame or a folder of Parquet into groups of partitions, and reading one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.folders import PARQUET_START, Folder, stamp
from hedgerow.data.reading.read_frames import with_own_types
from hedgerow.data.source import bare
from hedgerow.data.table import Table
from hedgerow.errors import DataError, SettingError
from hedgerow.runtime.cluster.connection import is_dask


@dataclass(frozen=True)
class Group:
    """Neighbouring partitions: some of a folder's files, or a frame's delayed pieces."""

    parts: Folder | list[Any]
    description: str


def divide(source: Any, most: int | None = None) -> list[Group]:
    """Into at most so many groups of about equal size or, by default, a group a partition."""
    if is_dask(source := bare(source)):
        pieces = source.to_delayed()
        return [
            Group(pieces[run], _named("partition", range(len(pieces))[run]))
            for run in _runs([1] * len(pieces), most)
        ]
    folder = _folder_of(source)
    sizes = [(stamp(file) or (0, 0))[1] for file in folder.files]
    return [
        Group(Folder(folder.root, folder.files[run]), _named("file", folder.files[run]))
        for run in _runs(sizes, most)
    ]


def _folder_of(source: Any) -> Folder:
    """Paths are absolute, since a worker has its own working directory."""
    if not isinstance(source, str | Path):
        raise SettingError("On Dask, a table is a Dask data frame or a folder of Parquet files.")
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return Folder.at(path)
    if not path.is_file():
        raise DataError("There is no such folder or file.", private=f"({path})")
    with path.open("rb") as file:
        start = file.read(len(PARQUET_START))
    if start != PARQUET_START:
        raise SettingError(
            "On Dask, a table's files must be Parquet. Convert it, or read it without Dask.",
            private=f"({path})",
        )
    return Folder(path.parent, (path,))


def inputs(client: Any, groups: Sequence[Group], **placing: Any) -> list[Folder | list[Any]]:
    """For each group, the argument of a task that calls `read_group`."""
    pieces = [piece for its in groups if isinstance(its.parts, list) for piece in its.parts]
    futures = iter(client.compute(pieces, **placing) if pieces else ())
    return [
        its.parts if isinstance(its.parts, Folder) else [next(futures) for _ in its.parts]
        for its in groups
    ]


def read_group(parts: Folder | list[Any], read: Callable[[Any], Table]) -> Table | None:
    """On a worker. None if there are no rows, which is a fault only in a whole table."""
    if not isinstance(parts, Folder):
        from dask.dataframe.dispatch import concat  # which unites the partitions' categories

        frames = [frame for frame in parts if len(frame)]
        return read(with_own_types(concat(frames))) if frames else None
    if absent := [file for file in parts.files if stamp(file) is None]:
        raise DataError(
            "A Dask worker cannot see the table's files. Each needs them at the site's own path.",
            private=f"({absent[0]})",
        )
    try:
        return read(parts)
    except DataError:
        from hedgerow.data.reading.read_parquet import read_parquet

        if read_parquet(parts, Asked()).n_rows:
            raise
        return None


def _runs(sizes: Sequence[int], most: int | None) -> list[slice]:
    if most is None or most >= len(sizes):
        return [slice(place, place + 1) for place in range(len(sizes))]
    ends = np.cumsum(sizes)
    cuts = np.searchsorted(ends - np.divide(sizes, 2), ends[-1] * np.arange(1, most) / most)
    return [slice(*pair) for pair in pairwise(sorted({0, *cuts.tolist(), len(sizes)}))]


def _named(noun: str, items: Sequence[object]) -> str:
    return f"{noun} {items[0]}" if len(items) == 1 else f"{noun}s {items[0]} to {items[-1]}"
