"""A site's own changes to its table: columns renamed, then values recoded, then rows filtered."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import KIND_WORDS, look_up
from hedgerow.data.read import read_table
from hedgerow.data.reading.arrays import numbers_of
from hedgerow.data.reading.infer import infer
from hedgerow.data.schema import dates_of
from hedgerow.data.spellings import Mark, Marks
from hedgerow.data.table import Column, Table, Unreadable, fold, spelt
from hedgerow.data.text import text_column
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
Value = str | int | float | bool


class Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Bounds are inclusive. A missing value passes `none_of` and nothing else."""

    min: float | date | None = None
    max: float | date | None = None
    one_of: list[Value] | None = None
    none_of: list[Value] = []
    day_first: bool | None = None  # these two are for reading cell by cell, as in a schema
    decimal: Mark | None = None

    @property
    def has_dates(self) -> bool:
        return isinstance(self.min, date) or isinstance(self.max, date)

    def holds_for_each(self, name: str, text: Column, numbers: Column) -> NDArray[np.bool_]:
        """A cell that is not of the bounds' kind is missing. A listed number matches by value."""

        def is_among(values: list[Value]) -> NDArray[np.bool_]:
            listed = [value for value in values if not isinstance(value, str)]
            return _is_among(text, values) | np.isin(numbers.values, listed)

        passes = ~is_among(self.none_of) & (self.one_of is None or is_among(self.one_of))
        typed = Column("date", dates_of(text, self.day_first)) if self.has_dates else numbers
        if (self.min, self.max) != (None, None) and (typed.missing() & ~text.missing()).any():
            log.warning("`keep` leaves out rows whose %r cannot be read on its own.", name)
        return passes & Condition(self.min, self.max).holds(name, typed)

    def holds(self, name: str, column: Column) -> NDArray[np.bool_]:
        passes = np.ones(len(column.values), bool)
        if self.none_of:
            passes &= ~_is_among(column, self.none_of)
        if self.one_of is not None:
            passes &= _is_among(column, self.one_of)
        for bound, compare in ((self.min, np.greater_equal), (self.max, np.less_equal)):
            if bound is None:
                continue
            if column.kind not in ("date" if isinstance(bound, date) else "number", "empty"):
                raise DataError(f"Column {name!r} holds {KIND_WORDS[column.kind]}: check `keep`.")
            if isinstance(bound, date):
                passes &= compare(np.floor(column.values), (bound - date(1970, 1, 1)).days)
            else:
                passes &= compare(column.values, bound)
        return passes


@dataclass(frozen=True)
class Preparation:
    rename: Mapping[str, str] = field(default_factory=dict)
    recode: Mapping[str, Mapping[str, Value]] = field(default_factory=dict)
    keep: Mapping[str, Condition] = field(default_factory=dict)

    def read(self, source: object, as_text: Collection[str], marks: Marks | None = None) -> Table:
        """As `read_table`. `as_text`, `marks`, `recode` and `keep` all go by the new names."""
        if marks is not None:
            return self._read_cell_by_cell(source, as_text, marks)
        table = self._prepared(source, as_text)
        if not self.keep:
            return table
        # A job must not change which rows are kept by choosing how a column is read.
        is_affected = set(map(fold, as_text)) & set(map(fold, self.keep))
        plain = self._prepared(source, ()) if is_affected else table
        passes = [condition.holds(name, plain[name]) for name, condition in self.keep.items()]
        return table.take(np.all(passes, axis=0))

    def _read_cell_by_cell(self, source: object, as_text: Collection[str], marks: Marks) -> Table:
        old_names = {fold(new): fold(old) for old, new in self.rename.items()}

        def read(texts: Collection[str], numbers: Marks) -> Table:
            old_texts = [old_names.get(fold(name), name) for name in texts]
            old_marks = {old_names.get(name, name): mark for name, mark in numbers.items()}
            return self._renamed(read_table(source, as_text=old_texts, marks=old_marks))

        def recoded(table: Table, texts: Collection[str], numbers: Marks) -> Table:
            for name, mapping in self.recode.items():
                column = new = _recoded_text(written[name], mapping)
                if fold(name) in numbers and fold(name) not in map(fold, texts):
                    is_listed = _is_listed(written[name], mapping)
                    values = np.where(is_listed, numbers_of(new, None), table[name].values)
                    column = Column("number", values)
                table = table.with_column(name, column)
            return table

        table = read(as_text, marks)
        if not self.recode and not self.keep:
            return table
        written = read([*self.recode, *self.keep], {})
        table = recoded(table, as_text, marks)
        if not self.keep:
            return table
        # A job must not change which rows are kept by choosing how a column is read.
        own = {fold(name): condition.decimal for name, condition in self.keep.items()}
        texts, numbers = recoded(written, (), {}), recoded(read((), own), (), own)
        passes = [its.holds_for_each(n, texts[n], numbers[n]) for n, its in self.keep.items()]
        return table.take(np.all(passes, axis=0))

    def _prepared(self, source: object, as_text: Collection[str]) -> Table:
        old_names = {fold(new): old for old, new in self.rename.items()}
        texts = [old_names.get(fold(name), name) for name in (*as_text, *self.recode)]
        table = self._renamed(read_table(source, as_text=texts))
        for name, mapping in self.recode.items():
            stays_text = fold(name) in map(fold, as_text)
            table = table.with_column(name, _recoded(table[name], mapping, stays_text))
        return table

    def _renamed(self, table: Table) -> Table:
        for old in self.rename:
            if old not in table:
                raise DataError(f"There is no column {old!r} to rename.")
        new_names = {fold(old): new for old, new in self.rename.items()}
        columns = {new_names.get(fold(name), name): table.stored(name) for name in table.names}
        if len(columns) < len(table.names):
            raise DataError("Renaming gives two columns the same name.")
        return Table(columns, table.n_rows)


def _is_among(column: Column, values: list[Value]) -> NDArray[np.bool_]:
    return look_up(column, [spelt(value) for value in values], -1) >= 0


def _recoded(column: Column, mapping: Mapping[str, Value], stays_text: bool) -> Column | Unreadable:
    """The column as it would be read if the file held the new values; "" is missing."""
    recoded = _recoded_text(column, mapping)
    return recoded if stays_text else infer(recoded, ".")


def _recoded_text(column: Column, mapping: Mapping[str, Value]) -> Column:
    text, new = column.as_text(), {fold(old): spelt(value) for old, value in mapping.items()}
    levels = text_column([*(new.get(fold(level), level) for level in text.levels), ""])
    return levels.take(text.values)  # a missing value's -1 takes the blank at the end


def _is_listed(text: Column, mapping: Mapping[str, Value]) -> NDArray[np.bool_]:
    listed = set(map(fold, mapping))
    return np.array([*(fold(level) in listed for level in text.levels), False])[text.values]
