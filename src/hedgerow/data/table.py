"""The columnar table that the rest of Hedgerow reads."""

import difflib
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, count
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from hedgerow.errors import DataError, MissingColumnError

if TYPE_CHECKING:
    from hedgerow.data.batches import Store
    from hedgerow.data.encoding import ColumnProfile
    from hedgerow.data.ids import IdKind
    from hedgerow.data.source import ReadOptions

Kind = Literal["number", "boolean", "date", "text", "empty"]
Rows = NDArray[np.bool_] | NDArray[np.integer[Any]] | slice

MICROSECONDS_A_DAY = 86_400_000_000

BLANK = frozenset([""])


def fold(text: str) -> str:
    """Normalise and lower-case a column name or a category, for comparison."""
    return unicodedata.normalize("NFC", text).strip().lower()


def is_named(name: str, names: Iterable[str]) -> bool:
    return fold(name) in map(fold, names)


@dataclass(frozen=True)
class Column:
    """One column.

    Numbers, booleans (0 or 1) and dates (days since 1970, UTC) are float32 or float64, with NaN
    for missing. Text is int32 positions in `levels`, with -1 for missing. A column with no value
    at all is "empty", and holds NaN. `values` may be a strided view of the caller's own data, so
    it is never written to.
    """

    kind: Kind
    values: NDArray[Any]
    levels: tuple[str, ...] = ()
    day_first: bool | None = None  # of dates that were written as 31/01/2024 or as 01/31/2024
    had_t_and_f: bool = False  # before some rows were taken, so that a lone F is still a flag

    @staticmethod
    def of(kind: Kind, values: NDArray[Any], levels: tuple[str, ...] = ()) -> "Column":
        """A column of this kind, or an empty one if every value is missing."""
        column = Column(kind, values, levels)
        # The first few rows nearly always settle it, which saves a pass over the rest.
        if Column(kind, values[:64]).missing().all() and column.missing().all():
            return Column("empty", np.full(len(values), np.nan, np.float32))
        return column

    @property
    def n_rows(self) -> int:
        return len(self.values)

    def missing(self) -> NDArray[np.bool_]:
        return self.values < 0 if self.kind == "text" else np.isnan(self.values)

    def take(self, rows: Rows) -> "Column":
        """The chosen rows. Unused levels are dropped, so that nothing of other rows remains."""
        values = self.values[rows]
        if self.kind != "text":
            taken = Column.of(self.kind, values)
            return taken if self.day_first is None else replace(taken, day_first=self.day_first)
        used = np.zeros(len(self.levels) + 1, np.bool_)
        used[values] = True
        kept = np.flatnonzero(used[:-1])
        levels = self.levels
        if len(kept) < len(levels):
            renumbered = np.full(len(used), -1, np.int32)
            renumbered[kept] = np.arange(len(kept))
            values, levels = renumbered[values], tuple(levels[i] for i in kept.tolist())
        taken = Column.of("text", values, levels)
        letters = {fold(level) for level in self.levels[:16] if len(level) == 1 and level.isalpha()}
        has_both = self.had_t_and_f or letters - set("uxyn") == {"t", "f"}
        return replace(taken, had_t_and_f=True) if has_both else taken

    def as_text(self) -> "Column":
        """The same values as text: 1.0 is "1", 0.5 is "0.5", booleans are "true" and "false",
        dates are ISO 8601. Text is returned as it is; an empty column has no levels."""
        if self.kind == "text":
            return self
        present = ~self.missing()
        distinct, places = np.unique(self.values[present], return_inverse=True)
        codes = np.full(len(self.values), -1, np.int32)
        codes[present] = places
        return Column("text", codes, tuple(format_array(self.kind, distinct)))


class Deferred(Column):
    """A lazily loaded column. `values` loads and caches it; `batches` streams it."""

    def __init__(self, kind: Kind, store: "Store", place: int, levels: tuple[str, ...] = ()):
        vars(self).update(kind=kind, levels=levels)
        self.store, self.place = store, place

    @property
    def values(self) -> NDArray[Any]:
        return self.store.hold(self.place)

    @property
    def n_rows(self) -> int:
        return self.store.n_rows

    def take(self, rows: Rows) -> Column:
        values = self.store.held.get(self.place)
        if values is None:
            (values,) = self.store.read([self.place], slice(0, self.n_rows))
        return Column(self.kind, values, self.levels).take(rows)


def format_value(value: object) -> str:
    """Format one value from a setting as `Column.as_text` would."""
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def format_array(kind: Kind, values: NDArray[Any]) -> list[str]:
    """Format numbers, booleans or dates, none of them missing."""
    if kind == "boolean":
        return ["true" if value else "false" for value in values.tolist()]
    if kind == "date":
        # Days in a float64 resolve about a microsecond, so the last digit would be noise.
        ticks = np.rint(values.astype(np.float64) * (MICROSECONDS_A_DAY // 1000))
        moments = np.datetime_as_string(ticks.astype("datetime64[ms]")).tolist()
        return [text.removesuffix(".000").removesuffix("T00:00:00") for text in moments]
    whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
    texts = np.empty(len(values), object)
    texts[whole] = list(map(str, values[whole].astype(np.int64).tolist()))
    texts[~whole] = values[~whole].astype(str)  # the shortest digits for the array's precision
    return texts.tolist()


@dataclass(frozen=True)
class Unreadable:
    """A column that could not be read. The error is deferred until the column is used.

    `problem` continues a sentence that starts with the column's name.
    """

    problem: str
    private: str = ""

    def take(self, rows: Rows) -> "Unreadable":
        return self

    def error(self, subject: str) -> DataError:
        return DataError(f"{subject} {self.problem}", private=self.private)


def readable(column: Column | Unreadable, subject: str) -> Column:
    """Raises DataError, in a sentence that starts with `subject`, if the column is unreadable."""
    if isinstance(column, Unreadable):
        raise column.error(subject)
    return column


@dataclass(frozen=True)
class TableMetadata:
    """A site's metadata on its columns, by folded name."""

    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # as its study lists them
    id_kinds: Mapping[str, "IdKind"] = field(default_factory=dict)
    replaced: Mapping[str, str] = field(default_factory=dict)  # by the study's expressions
    usual: Mapping[str, "ColumnProfile"] = field(default_factory=dict)  # for a model's part
    read: "ReadOptions | None" = None  # the options with which it was read
    site: str | None = None  # the name of the site, in a job


class Table:
    """Named columns of one length. Names are looked up without regard to case or outer space."""

    names: list[str]
    n_rows: int

    def __init__(
        self, columns: Mapping[str, Column | Unreadable], n_rows: int | None = None
    ) -> None:
        """`n_rows` is needed only if there is no readable column to measure."""
        lengths = {c.n_rows for c in columns.values() if isinstance(c, Column)}
        if n_rows is not None:
            lengths.add(n_rows)
        if len(lengths) > 1:
            raise DataError("The columns differ in length. Give each one a value for every row.")
        self.names = list(columns)
        self.n_rows = lengths.pop() if lengths else 0
        self._columns = dict(columns)
        self._units: NDArray[np.uint64] | None = None
        self.metadata = TableMetadata()
        self._spellings = {fold(name): name for name in columns}
        if len(self._spellings) < len(columns):
            name = next(name for name in columns if self._spellings[fold(name)] != name)
            raise DataError(f"More than one column is named {name!r}. Rename all but one.")

    def __repr__(self) -> str:
        return f"<Table of {self.n_rows:,} rows and {len(self.names):,} columns>"

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._spellings

    def __getitem__(self, name: str) -> Column:
        """Raises DataError, naming the column and its nearest spellings, if there is none."""
        if name not in self:
            raise self._absence(name)
        return readable(self.stored(name), f"Column {self._spellings[fold(name)]!r}")

    @property
    def units(self) -> NDArray[np.uint64]:
        """Each row's secret 64-bit key for random draws, added when the site admits a job."""
        assert self._units is not None, "the table has not been through `draws.with_units`"
        return self._units

    def with_units(self, units: NDArray[np.uint64], site: str | None = None) -> "Table":
        table = self._like(self._columns, self.n_rows)
        table.metadata = replace(self.metadata, site=site or self.metadata.site)
        table._units = units
        return table

    def declared_levels(self, name: str) -> tuple[str, ...]:
        """The categories that the site's study lists for a column, if any, in its order."""
        return self.metadata.levels.get(fold(name), ())

    def with_declared_levels(self, levels: Mapping[str, tuple[str, ...]]) -> "Table":
        return self.with_metadata(levels=levels)

    def with_metadata(self, **facts: Mapping[str, Any]) -> "Table":
        """A copy with these fields of `TableMetadata` replaced."""
        table = self._like(self._columns, self.n_rows)
        folded: dict[str, Any] = {
            key: {fold(n): value for n, value in fact.items()} for key, fact in facts.items()
        }
        table.metadata = replace(self.metadata, **folded)
        return table

    def stored(self, name: str) -> Column | Unreadable:
        """Look up an existing column without raising if it is unreadable."""
        return self._columns[self._spellings[fold(name)]]

    def take(self, rows: Rows) -> "Table":
        if not isinstance(rows, slice):
            rows = np.arange(self.n_rows)[rows]  # a mask is searched once, not once a column
        n_rows = len(range(self.n_rows)[rows] if isinstance(rows, slice) else rows)
        in_files: dict[Store, dict[str, int]] = {}
        for name, column in self._columns.items():
            if isinstance(column, Deferred) and column.kind != "text":
                in_files.setdefault(column.store, {})[name] = column.place
        taken: dict[str, Column] = {}
        for store, places in in_files.items():
            numbers = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows
            taken.update(zip(places, store.take(list(places.values()), numbers), strict=True))
        columns = {n: taken.get(n) or c.take(rows) for n, c in self._columns.items()}
        table = self._like(columns, n_rows)
        table._units = None if self._units is None else self._units[rows]
        return table

    def without(self, *names: str) -> "Table":
        """Names that the table does not have are ignored."""
        dropped = set(map(fold, names))
        kept = {name: c for name, c in self._columns.items() if fold(name) not in dropped}
        return self._like(kept, self.n_rows)

    def with_column(self, name: str, column: Column | Unreadable) -> "Table":
        """Add a column at the end, or replace the one of that name in place."""
        return self.with_columns({name: column})

    def with_columns(self, columns: Mapping[str, Column | Unreadable]) -> "Table":
        named = {self._spellings.get(fold(name), name): col for name, col in columns.items()}
        return self._like(self._columns | named, self.n_rows if self.names else None)

    def _like(self, columns: Mapping[str, Column | Unreadable], n_rows: int | None) -> "Table":
        table = Table(columns, n_rows)
        table._units, table.metadata = self._units, self.metadata
        return table

    def _absence(self, name: str) -> DataError:
        nearest = difflib.get_close_matches(fold(name), self._spellings, n=3)
        if suggestions := [repr(self._spellings[match]) for match in nearest]:
            hint = f"Did you mean {' or '.join(suggestions)}?"
        else:
            more = ", ..." if len(self.names) > 12 else "."
            hint = f"The columns are {', '.join(map(repr, self.names[:12])) or 'none'}{more}"
        # Other names stay here: a job has not asked for them, and a bad header may hold cells.
        return MissingColumnError(f"There is no column {name!r}.", private=hint, column=name)


def tidy(text: str) -> str:
    """Trim and normalise to NFC. Fixed-width exports pad with NUL."""
    return unicodedata.normalize("NFC", text.strip().strip("\0").strip())


def factorize(cells: Sequence[Hashable]) -> tuple[NDArray[np.int32], list[Any]]:
    """Each cell's code, and the distinct cells in order of first appearance."""
    distinct = list(dict.fromkeys(cells))
    if len(distinct) == len(cells):
        return np.arange(len(cells), dtype=np.int32), distinct
    places = dict(zip(distinct, count()))
    return np.fromiter(map(places.__getitem__, cells), np.int32, len(cells)), distinct


def text_column(cells: Sequence[str | None], missing: frozenset[str] = BLANK) -> Column:
    """Dictionary-encode strings. The kind is "text" even if no level is left."""
    codes, written = factorize(cells)
    letters = "".join(filter(None, written))  # a million ids are looked over in one go
    is_tidy = letters.isascii() and letters.isprintable() and " " not in letters
    levels = written if is_tidy else [cell and tidy(cell) for cell in written]
    if not is_tidy and levels != written:  # tidying may have made some alike
        merged, levels = factorize(levels)
        codes = merged[codes]
    kept = ~np.fromiter(map((missing | {None}).__contains__, levels), bool, len(levels))
    renumbered = np.where(kept, np.cumsum(kept, dtype=np.int32) - 1, np.int32(-1))
    return Column("text", renumbered[codes], tuple(compress(levels, kept.tolist())))


def joined_text(parts: Sequence[Column]) -> Column:
    """Concatenate text columns, merging their levels."""
    if len(parts) == 1:
        return parts[0]
    merged = text_column([level for part in parts for level in part.levels])
    lookups = np.split(merged.values, list(accumulate(len(part.levels) for part in parts)))
    pairs = zip(lookups, parts, strict=False)
    codes = [np.append(lookup, np.int32(-1))[part.values] for lookup, part in pairs]
    return Column("text", np.concatenate([merged.values[:0], *codes]), merged.levels)
