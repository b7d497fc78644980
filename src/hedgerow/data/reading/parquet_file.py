"""One Parquet file, read with DuckDB in forms that need neither pandas nor PyArrow."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection as Database

from hedgerow.data.reading.arrays import from_array, unsupported
from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.database import literal_path
from hedgerow.data.reading.folders import stamp
from hedgerow.data.reading.header import check_width
from hedgerow.data.table import Column, Kind, Unreadable, fold
from hedgerow.errors import DataError

SOURCE = "read_parquet($path, hive_partitioning=false)"
NUMBER = re.compile(r"FLOAT|DOUBLE|U?(TINYINT|SMALLINT|INTEGER|BIGINT)")


class Plan(NamedTuple):
    """How to fetch a column."""

    sql: str
    kind: Kind
    view: str = ""  # the NumPy type, if any, to see the result as


class ParquetFile:
    def __init__(self, database: Database, path: Path, asked: Asked) -> None:
        self.path, self._stamp = path.absolute(), stamp(path)
        self.names = self._column_names(database)
        check_width(len(self.names))
        self._hides_row_numbers = "file_row_number" in map(fold, self.names)
        (self.n_rows,) = self._ask(database, "SELECT num_rows FROM parquet_file_metadata($path)")[0]
        types = [row[1] for row in self._ask(database, f"DESCRIBE FROM {SOURCE}")]
        pandas_types = self._pandas_types(database)
        as_text, self._hows = asked.texts, [asked.of(name) for name in self.names]
        self.stays_text = [
            fold(name) in as_text or pandas_types.get(name) == "categorical" for name in self.names
        ]
        self._plans = [
            _plan(f"#{place}", sql_type, pandas_types.get(name, ""), fold(name) in as_text)
            or unsupported(sql_type)
            for place, (name, sql_type) in enumerate(zip(self.names, types, strict=True), 1)
        ]

    def kind(self, place: int) -> Kind:
        """Going by the column's type alone."""
        plan, how = self._plans[place], self._hows[place]
        if how.as_number:
            return "number"
        return "text" if self.stays_text[place] or isinstance(plan, Unreadable) else plan.kind

    def read(
        self, database: Database, places: Sequence[int], rows: slice
    ) -> list[Column | Unreadable]:
        """Strings stay text, since only a whole column shows whether they are all dates."""
        plans = [self._plans[place] for place in places]
        selection = ", ".join(
            f"{plan.sql if isinstance(plan, Plan) else 'false'} AS out{number}"
            for number, plan in enumerate(plans)
        )
        query = f"SELECT {selection} FROM {SOURCE}"
        if rows != slice(0, self.n_rows):
            query += self._only(rows)
        arrays = self._ask(database, query, as_arrays=True)
        columns: list[Column | Unreadable] = []
        for number, (place, plan) in enumerate(zip(places, plans, strict=True)):
            array = arrays.pop(f"out{number}")  # so that each is freed once converted
            if isinstance(plan, Unreadable):
                columns.append(plan)
            else:
                how = self._hows[place]
                if not how.alone and (self.stays_text[place] or array.dtype == object):
                    how = replace(how, as_text=True, mark=None)
                columns.append(from_array(array.view(plan.view) if plan.view else array, how))
        return columns

    def _only(self, rows: slice) -> str:
        if self._hides_row_numbers:  # slower
            return f" LIMIT {rows.stop - rows.start:d} OFFSET {rows.start:d}"
        return f" WHERE file_row_number >= {rows.start:d} AND file_row_number < {rows.stop:d}"

    def _ask(self, database: Database, query: str, *, as_arrays: bool = False) -> Any:
        try:
            result = database.execute(query, {"path": literal_path(self.path)})
            return result.fetchnumpy() if as_arrays else result.fetchall()
        except duckdb.Error as error:
            raise DataError(
                "The file is damaged or is not Parquet. Export or copy it again."
                if not as_arrays and not _has_both_ends(self.path)
                else "The file is Parquet, but DuckDB cannot decode it: it is encrypted, has an "
                "encoding or a compression that DuckDB lacks, or has corrupt pages. Write it "
                "again with the writer's defaults, or read it in Python and give the frame.",
                private=f"({self.path}: {str(error).splitlines()[0]})",
            ) from None
        finally:
            if stamp(self.path) != self._stamp:
                raise DataError(
                    "The file changed while it was in use. Run the job again.",
                    private=f"({self.path})",
                )

    def _column_names(self, database: Database) -> list[str]:
        """The names as they are stored. A query would quietly rename the duplicates."""
        query = "SELECT name, coalesce(num_children, 0) FROM parquet_schema($path)"
        names, n_nested = [], 0
        for name, n_children in self._ask(database, query)[1:]:
            if n_nested:
                n_nested -= 1
            else:
                names.append(name)
            n_nested += n_children
        return names

    def _pandas_types(self, database: Database) -> dict[str, str]:
        """What pandas noted of categoricals and durations, which Parquet has no types for."""
        query = "SELECT value FROM parquet_kv_metadata($path) WHERE key = 'pandas'"
        for (note,) in self._ask(database, query):
            with suppress(ValueError, KeyError, TypeError):
                return {
                    entry["name"]: "categorical"
                    if entry["pandas_type"] == "categorical"
                    else str(entry["numpy_type"])
                    for entry in json.loads(note)["columns"]
                }
        return {}


def _has_both_ends(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4)
        file.seek(-4, 2)
        return start.startswith(b"PAR") and file.read() == start
    return False


def _plan(column: str, sql_type: str, pandas_type: str, as_text: bool) -> Plan | None:
    if sql_type == "BIGINT" and re.fullmatch(r"timedelta64\[[mun]?s\]", pandas_type):
        return Plan(column, "number", pandas_type)
    if NUMBER.fullmatch(sql_type):
        return Plan(column, "number")
    if sql_type == "BOOLEAN":
        return Plan(column, "boolean")
    if sql_type in ("VARCHAR", "BLOB", '"NULL"'):
        return Plan(column, "text")
    if sql_type.endswith("]"):
        return None
    if sql_type.startswith("DECIMAL"):
        digits = f"{column}::VARCHAR"  # a direct cast to DOUBLE does not always round correctly
        trimmed = rf"regexp_replace({digits}, '(\.\d*[1-9])0*$|\.0*$', '\1')"
        return Plan(trimmed, "text") if as_text else Plan(f"{digits}::DOUBLE", "number")
    if sql_type == "TIMESTAMPTZ_NS":
        column += "::TIMESTAMPTZ"
    if sql_type.startswith(("DATE", "TIMESTAMP")):
        return Plan(f"epoch_us({column})", "date", "datetime64[us]")
    if sql_type.startswith(("TIME", "INTERVAL")):
        return Plan(f"epoch_us({column})", "number", "timedelta64[us]")
    return Plan(f"{column}::VARCHAR", "text") if sql_type.startswith(("UUID", "ENUM")) else None
