"""One Parquet file, read with DuckDB in forms that need neither pandas nor PyArrow."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb

from hedgerow.data.reading.arrays import from_array, unsupported
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.database import literal_path, shared_cursor
from hedgerow.data.reading.folders import stamp
from hedgerow.data.reading.header import check_width, is_row_index
from hedgerow.data.table import Column, Kind, Unreadable, fold
from hedgerow.errors import DataError

Key = tuple[str, int]  # a column's folded name, and which use of that name it is
# For each type: its kind, SQL that fetches it, and the NumPy type to see the result as.
_PLANS: dict[str, tuple[Kind, str, str]] = {
    "FLOAT|DOUBLE|U?(TINYINT|SMALLINT|INTEGER|BIGINT)": ("number", "@", ""),
    "BOOLEAN": ("boolean", "@", ""),
    'VARCHAR|BLOB|"NULL"': ("text", "@", ""),
    r"UUID|ENUM.*\)": ("text", "@::VARCHAR", ""),
    r"DECIMAL.*\)": ("number", "@::VARCHAR::DOUBLE", ""),  # a direct cast may round wrongly
    "TIMESTAMPTZ_NS": ("date", "try(epoch_us(@::TIMESTAMPTZ))", "datetime64[us]"),
    r"DATE|TIMESTAMP[\w ]*": ("date", "try(epoch_us(@))", "datetime64[us]"),
    r"TIME[\w ]*|INTERVAL": ("number", "try(epoch_us(@))", "timedelta64[us]"),
}
_DECIMAL_AS_TEXT = r"regexp_replace(@::VARCHAR, '(\.\d*[1-9])0*$|\.0*$', '\1')"
_DAMAGED = "The file is damaged, encrypted or not Parquet. Export or copy it again."
_UNDECODABLE = (
    "The file is Parquet, but DuckDB cannot decode it: it has text that is not UTF-8, an encoding "
    "or a compression that DuckDB lacks, or corrupt pages. Write it again with the writer's "
    "defaults, or read it in Python and give the frame."
)


class Field:
    """How to fetch a column. Strings stay text, since only all of them show if they are dates."""

    def __init__(self, name: str, place: int, sql_type: str, pandas_type: str, how: How) -> None:
        plans = (its for types, its in _PLANS.items() if re.fullmatch(types, sql_type))
        kind, sql, self.view = next(plans, ("text", "false", ""))
        self.name, self.fault = name, unsupported(sql_type) if sql == "false" else None
        self.stays_text = how.as_text or (pandas_type == "categorical" and not how.as_number)
        if sql_type == "BIGINT" and re.fullmatch(r"timedelta64\[[mun]?s\]", pandas_type):
            self.view = pandas_type
        if how.as_text and sql_type.startswith("DECIMAL") and not self.fault:
            sql = _DECIMAL_AS_TEXT
        self.sql = sql.replace("@", f"#{place + 1}")
        self.kind: Kind = "number" if how.as_number else "text" if self.stays_text else kind
        is_text = self.kind == "text" and not how.alone
        self.how = replace(how, as_text=True, mark=None, settled=None) if is_text else how

    def column(self, array: Any) -> Column | Unreadable:
        return self.fault or from_array(array.view(self.view) if self.view else array, self.how)


class ParquetFile:
    def __init__(self, path: Path, asked: Asked) -> None:
        self.path, self._stamp = path.absolute(), stamp(path)
        lenient = ", utf8_validation='replace'" * asked.alone
        self._source = f"read_parquet($path, hive_partitioning=false{lenient})"
        (self.n_rows,) = self._ask("SELECT num_rows FROM parquet_file_metadata($path)", _DAMAGED)[0]
        names, pandas_types, uses = self._column_names(), self._pandas_types(), Counter[str]()
        check_width(len(names))
        self.fields: dict[Key, Field] = {}
        for place, (_, sql_type, *_) in enumerate(self._ask(f"DESCRIBE FROM {self._source}")):
            name = names[place]
            if not (name.startswith("__") and is_row_index(name, place)):  # not in all files
                field = Field(name, place, sql_type, pandas_types.get(name, ""), asked.of(name))
                self.fields[fold(name), uses[fold(name)]] = field
                uses[fold(name)] += 1

    def read(self, keys: Sequence[Key], first: int, stop: int) -> list[Column | Unreadable]:
        selection = ", ".join(f"{self.fields[key].sql} AS out{at}" for at, key in enumerate(keys))
        query = f"SELECT {selection} FROM {self._source}"
        if ("file_row_number", 0) in self.fields:  # which hides DuckDB's own
            query += f" LIMIT {stop - first:d} OFFSET {first:d}"
        elif stop - first < self.n_rows:
            query += f" WHERE file_row_number >= {first:d} AND file_row_number < {stop:d}"
        arrays = self._ask(query, as_arrays=True)
        # Each array is freed once it is converted.
        return [self.fields[key].column(arrays.pop(f"out{at}")) for at, key in enumerate(keys)]

    def _ask(self, query: str, problem: str = _UNDECODABLE, *, as_arrays: bool = False) -> Any:
        try:
            with shared_cursor() as database:
                result = database.execute(query, {"path": literal_path(self.path)})
                return result.fetchnumpy() if as_arrays else result.fetchall()
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            raise DataError(problem, private=f"({self.path}: {cause})") from None
        finally:
            if stamp(self.path) != self._stamp:
                problem = "The file changed while it was in use. Run the job again."
                raise DataError(problem, private=f"({self.path})")

    def _column_names(self) -> list[str]:
        """The names as they are stored. A query would quietly rename the duplicates."""
        names, n_nested = [], 0
        for name, n_children in self._ask("SELECT name, num_children FROM parquet_schema($path)")[
            1:
        ]:
            if not n_nested:
                names.append(name)
            n_nested = max(n_nested - 1, 0) + (n_children or 0)
        return names

    def _pandas_types(self) -> dict[str, str]:
        """What pandas noted of categoricals and durations, which Parquet has no types for."""
        for (note,) in self._ask(
            "SELECT value FROM parquet_kv_metadata($path) WHERE key = 'pandas'"
        ):
            with suppress(ValueError, KeyError, TypeError):
                return {
                    entry["name"]: "categorical"
                    if entry["pandas_type"] == "categorical"
                    else str(entry["numpy_type"])
                    for entry in json.loads(note)["columns"]
                }
        return {}
