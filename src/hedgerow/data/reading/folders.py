"""A folder of Parquet files that together are one table, as Spark, Dask and pandas write them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from hedgerow.data.reading.database import literal_path, shared_cursor
from hedgerow.errors import DataError

PARQUET_START = b"PAR1"
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_OTHERS = (".csv", ".tsv", ".gz", ".xlsx")
_PARTITIONS = """SELECT COLUMNS(lambda name: list_contains($names, url_decode(name)))
    FROM read_parquet($path, hive_partitioning=true, hive_types_autocast=false) LIMIT 1"""


@dataclass(frozen=True)
class Folder:
    """Some or all of the Parquet files under `root`, in the order of their rows."""

    root: Path
    files: tuple[Path, ...]

    @classmethod
    def at(cls, root: Path) -> "Folder":
        try:
            found = _visible_files(root)
            files = sorted(filter(_is_parquet, found), key=_natural_order)
        except OSError as error:
            raise DataError(
                f"The folder cannot be read: {error.strerror}.", private=f"({error.filename})"
            ) from None
        if (root / "_delta_log").exists() or any(root.glob("metadata/*.metadata.json")):
            raise DataError(
                "The folder is a Delta or Iceberg table, whose files include deleted rows. "
                "Export it as plain Parquet."
            )
        if others := [file for file in set(found) - set(files) if file.suffix.lower() in _OTHERS]:
            raise DataError(
                "The folder has tables that are not Parquet. Name one file, or move them out.",
                private=f"({min(others)})",
            )
        if not files:
            raise DataError("The folder has no Parquet files. Name a file.", private=f"({root})")
        return cls(root, tuple(files))

    def partitions(self, file: Path) -> dict[str, str | None]:
        """The columns that a path such as `year=2024/part.parquet` gives to a file's rows."""
        import duckdb

        # DuckDB would also take the folders above the table's own.
        parts = file.relative_to(self.root).parts[:-1]
        if not (names := [unquote(its.partition("=")[0]) for its in parts if "=" in its[1:]]):
            return {}
        with shared_cursor() as database:
            try:
                database.execute(_PARTITIONS, {"path": literal_path(file), "names": names})
            except duckdb.Error as error:
                problem = "A subfolder's name is not of the form year=2024. Rename it."
                raise DataError(problem, private=f"({file}: {error})") from None
            names = [unquote(its[0]) for its in database.description]
            return dict(zip(names, database.fetchone() or (), strict=False))


def stamp(file: Path) -> tuple[int, int] | None:
    """Changes when the file does."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _visible_files(folder: Path) -> list[Path]:
    """Writers begin the names of their own notes and unfinished work with `_` or `.`."""
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(("_", ".")) or (entry.is_dir() and "=" in entry.name):
                files += _visible_files(Path(entry)) if entry.is_dir() else [Path(entry)]
    return files


def _is_parquet(file: Path) -> bool:
    if (is_named := file.suffix.lower() in _PARQUET_SUFFIXES) or not file.is_file():
        return is_named
    with file.open("rb") as opened:
        return opened.read(4) == PARQUET_START


def _natural_order(file: Path) -> tuple[list[str | int], Path]:
    """`part.2` comes before `part.10`."""
    pieces = re.split(r"([0-9]+)", str(file))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], file
