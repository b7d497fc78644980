"""Handing tables out: as CSV, as Parquet, or as a data frame."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.database import connect
from hedgerow.data.parsing import PLAIN_NUMBER
from hedgerow.data.table import factorize
from hedgerow.errors import DataError
from hedgerow.files import PathLike, replacing

FORMULA = re.compile(r"\s*(=|[+\-@]\s*\S)|[\t\r]")


def write_table(path: PathLike, columns: Mapping[str, NDArray[Any]]) -> None:
    """Write the whole file or none of it, as Parquet if the suffix says so and otherwise as CSV.

    NaN and None become empty cells. In a CSV, text that a spreadsheet would run as a formula
    gets an apostrophe in front.
    """
    import duckdb

    if len({len(values) for values in columns.values()}) != 1:
        raise DataError("A table to write needs at least one column, and all of one length.")
    if len({header.lower() for header in columns}) < len(columns):
        raise DataError("Columns to write need names that differ in more than letter case.")
    name = Path(path).name.lower()
    is_csv = not name.endswith(".parquet")
    options = "FORMAT parquet"
    if is_csv:
        separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
        compression = "gzip" if name.endswith(".gz") else "none"
        options = f"FORMAT csv, HEADER, DELIMITER '{separator}', COMPRESSION {compression}"

    arrays, selection = {}, []
    for place, (header, values) in enumerate(columns.items()):
        arrays[f"c{place}"] = _prepared(np.asarray(values), is_csv)
        quoted = (_escape_formula(header) if is_csv else header).replace('"', '""')
        selection.append(f'c{place} AS "{quoted}"')
    query = (
        f"COPY (SELECT {', '.join(selection)} FROM arrays) TO $path ({options}, USE_TMP_FILE false)"
    )
    with replacing(path) as scratch, connect() as database:
        database.register("arrays", arrays)
        try:
            database.execute(query, {"path": str(scratch.absolute())})
        except duckdb.IOException as error:
            if cause := re.search(r'"errno":"(\d+)"', str(error)):
                raise OSError(int(cause[1]), os.strerror(int(cause[1]))) from None
            raise OSError(f"Cannot write {path}: {error}") from None


def _prepared(values: NDArray[Any], is_csv: bool) -> NDArray[Any]:
    """An array that DuckDB reads as it is. It takes NaN and None for NULL."""
    if values.dtype.kind not in "OUT":
        return np.ascontiguousarray(values)
    codes, distinct = factorize(values.tolist())
    cells = [None if cell != cell else cell for cell in distinct]
    if is_csv or len(set(map(type, cells)) - {type(None)}) > 1:
        cells = [None if cell is None else str(cell) for cell in cells]
    if is_csv:
        cells = [_escape_formula(cell) if cell else None for cell in cells]
    return np.array(cells, object)[codes]


def _escape_formula(text: str) -> str:
    """Guard against CSV formula injection."""
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def as_frame(columns: Mapping[str, Any]) -> Any:
    import pandas as pd  # type: ignore[import-untyped]  # slow to import

    return pd.DataFrame(columns)
