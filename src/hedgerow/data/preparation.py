"""A site's own changes to its table: columns renamed, then values recoded, then rows filtered."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import KIND_WORDS
from hedgerow.data.ids import IdKind
from hedgerow.data.read import read_table
from hedgerow.data.reading.arrays import numbers_of
from hedgerow.data.reading.dates import dates_alone
from hedgerow.data.reading.infer import retyped
from hedgerow.data.schema import dates_of
from hedgerow.data.source import Source, options_of
from hedgerow.data.spellings import MISSING, PLACEHOLDERS, Mark, Marks, number_alone
from hedgerow.data.table import Column, Table, Unreadable, fold, spelt
from hedgerow.data.text import text_column
from hedgerow.data.values import (
    are_flags,
    doubtful_flag,
    is_numeral,
    may_be_flags,
    rule_places,
    truth,
    unpadded,
)
from hedgerow.errors import DataError

log = logging.getLogger(__name__)
Value = str | int | float | bool
_BOOLEANS = ("true", "false")
_ROUNDED_ID = re.compile(
    r"[1-9]([.,][0-9]{1,5})?E\+1[1-9]"
)  # as a spreadsheet saves 12 digits or more


class Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Bounds are inclusive. A missing value passes only a `none_of` that does not list it."""

    min: float | date | None = None
    max: float | date | None = None
    one_of: list[Value] | None = None
    none_of: list[Value] = []
    day_first: bool | None = None  # these two are for reading cell by cell, as in a schema
    decimal: Mark | None = None

    @property
    def has_dates(self) -> bool:
        return isinstance(self.min, date) or isinstance(self.max, date)

    def holds_for_each(
        self, name: str, text: Column, numbers: Column, id_kind: IdKind | None = None
    ) -> NDArray[np.bool_]:
        """A cell that is not of the bounds' kind is missing, and no cell affects another."""
        typed = Column("date", dates_of(text, self.day_first)) if self.has_dates else numbers
        if (self.min, self.max) != (None, None) and (typed.missing() & ~text.missing()).any():
            log.warning("`keep` leaves out rows whose %r cannot be read on its own.", name)
        return self._is_listed(text, numbers, None, id_kind) & self._is_within(name, typed)

    def holds(
        self, name: str, text: Column, typed: Column | Unreadable, id_kind: IdKind | None = None
    ) -> NDArray[np.bool_]:
        """`text` is the column as it is written, and `typed` as it is otherwise read."""
        if isinstance(typed, Unreadable):
            if (self.min, self.max) != (None, None):
                raise typed.error(f"Column {name!r}")
            typed = text
        for listed in (self.one_of, self.none_of) if id_kind is None else ():
            names = list(map(spelt, listed or ()))
            _require_fit("keep", name, names, text, typed)
            _require_clear("keep", name, names, _meanings(text, typed))
        if self.none_of and any(map(_ROUNDED_ID.fullmatch, text.levels)):
            raise DataError(
                f"Column {name!r} has numbers that a spreadsheet has rounded, so `keep` cannot "
                "find those that it lists. Export them again with all their digits."
            )
        has_flags = _has_flags(text, typed)
        return self._is_listed(text, typed, has_flags, id_kind) & self._is_within(name, typed)

    def _is_listed(
        self, text: Column, typed: Column, has_flags: bool | None, id_kind: IdKind | None
    ) -> NDArray[np.bool_]:
        def is_among(
            values: list[Value], has_flags: bool | None, is_strict: bool
        ) -> NDArray[np.bool_]:
            names, written = list(map(spelt, values)), text.as_text()
            levels: Sequence[str] = written.levels
            if id_kind:
                names, levels = id_kind.forms(names), id_kind.forms(levels)
            found = _places(levels, names, has_flags, is_strict=is_strict)[written.values] >= 0
            if typed.kind == "number":  # which may be written as 1,500
                meant = (_number(its, bool(has_flags), is_strict) for its in values)
                numbers = [its for its in meant if abs(its) < 2**53]
                found |= np.isin(typed.values, np.array(numbers, typed.values.dtype))
            elif typed.kind == "date":
                found |= np.isin(typed.values, dates_alone(names, self.day_first))
            return found | (text.missing() & (not MISSING.isdisjoint(names)))

        # Someone who has opted out is left out under any spelling of their id or of yes.
        passes = np.ones(text.n_rows, bool)
        if self.none_of:
            passes &= ~is_among(self.none_of, has_flags is not False, is_strict=False)
        if self.one_of is not None:
            passes &= is_among(self.one_of, has_flags, is_strict=has_flags is not None)
        return passes

    def _is_within(self, name: str, column: Column) -> NDArray[np.bool_]:
        passes = np.ones(len(column.values), bool)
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
    id_kinds: Mapping[str, IdKind] = field(default_factory=dict)  # the study's, by folded name

    def read(self, source: object, as_text: Collection[str], marks: Marks | None = None) -> Table:
        """As `read_table`. `as_text`, `marks`, `recode` and `keep` all go by the new names."""
        for name, mapping in self.recode.items():
            if _sparing(source, [old for old, new in mapping.items() if new != ""]) is not source:
                raise DataError(
                    f"`recode` gives a new value to a code of column {name!r} that is declared "
                    "missing. Remove it from one or the other."
                )
        if marks is not None:
            return self._read_cell_by_cell(source, as_text, marks)
        table = self._prepared(source, as_text)
        if not self.keep:
            return table
        # A job must not change which rows are kept by choosing how a column is read.
        is_affected = set(map(fold, as_text)) & set(map(fold, self.keep))
        plain = self._prepared(source, ()) if is_affected else table
        listed = [name for name, its in self.keep.items() if its.one_of or its.none_of]
        written = self._prepared(self._as_kept(source), listed) if listed else plain
        passes = [
            its.holds(name, written[name], plain.stored(name), self.id_kinds.get(fold(name)))
            for name, its in self.keep.items()
        ]
        return table.take(np.all(passes, axis=0))

    def _as_kept(self, source: object) -> object:
        """`keep` sees the codes that it lists, even if they are declared missing."""
        lists = ([*(its.one_of or ()), *its.none_of] for its in self.keep.values())
        return _sparing(source, [value for its in lists for value in its])

    def _read_cell_by_cell(self, source: object, as_text: Collection[str], marks: Marks) -> Table:
        old_names = {fold(new): fold(old) for old, new in self.rename.items()}

        def read(texts: Collection[str], numbers: Marks, source: object = source) -> Table:
            old_texts = [old_names.get(fold(name), name) for name in texts]
            old_marks = {old_names.get(name, name): mark for name, mark in numbers.items()}
            return self._renamed(read_table(source, as_text=old_texts, marks=old_marks))

        def recoded(table: Table, written: Table, texts: Collection[str], numbers: Marks) -> Table:
            for name, mapping in self.recode.items():
                column = new = _recoded_text(written[name], mapping, None)
                if fold(name) in numbers and fold(name) not in map(fold, texts):
                    text = written[name].as_text()
                    is_listed = _places(text.levels, list(mapping), None)[text.values] >= 0
                    values = np.where(is_listed, numbers_of(new, None), table[name].values)
                    column = Column("number", values)
                table = table.with_column(name, column)
            return table

        table = read(as_text, marks)
        if not self.recode and not self.keep:
            return table
        written = read([*self.recode, *self.keep], {})
        table = recoded(table, written, as_text, marks)
        if not self.keep:
            return table
        # A job must not change which rows are kept by choosing how a column is read.
        own = {fold(name): condition.decimal for name, condition in self.keep.items()}
        numbers = recoded(read((), own), written, (), own)
        if (spared := self._as_kept(source)) is not source:
            written = read([*self.recode, *self.keep], {}, spared)
        texts = recoded(written, written, (), {})
        passes = [
            its.holds_for_each(n, texts[n], numbers[n], self.id_kinds.get(fold(n)))
            for n, its in self.keep.items()
        ]
        return table.take(np.all(passes, axis=0))

    def _prepared(self, source: object, as_text: Collection[str]) -> Table:
        old_names = {fold(new): old for old, new in self.rename.items()}
        texts = [old_names.get(fold(name), name) for name in (*as_text, *self.recode)]
        table = self._renamed(read_table(source, as_text=texts))
        for name, mapping in self.recode.items():
            _check_recode(name, mapping, table[name])
            stays_text = fold(name) in map(fold, as_text)
            table = table.with_column(name, _recoded(table[name], mapping, stays_text))
        return table

    def _renamed(self, table: Table) -> Table:
        if not self.rename:
            return table
        for old in self.rename:
            if old not in table:
                raise DataError(f"There is no column {old!r} to rename.")
        new_names = {fold(old): new for old, new in self.rename.items()}
        columns = {new_names.get(fold(name), name): table.stored(name) for name in table.names}
        if len(columns) < len(table.names):
            raise DataError("Renaming gives two columns the same name.")
        return Table(columns, table.n_rows)


def _sparing(source: object, values: Sequence[Value]) -> object:
    """The source with none of these values declared missing: itself, if none was."""
    options = options_of(source)
    places = rule_places(list(map(spelt, options.missing)), list(map(spelt, values)), False)
    codes = tuple(code for code, place in zip(options.missing, places, strict=True) if place < 0)
    if codes == options.missing:
        return source
    spared = Source(source)
    spared.options = msgspec.structs.replace(options, missing=codes)
    return spared


def _number(value: Value, has_flags: bool, is_strict: bool) -> float:
    """What a listed value is in a column of numbers, or NaN."""
    if not isinstance(value, str):
        return value
    if has_flags and (flag := truth(value)) is not None:
        return flag
    return float(unpadded(value)) if is_numeral(value) and not is_strict else np.nan


def _meanings(text: Column, typed: Column | None = None) -> Sequence[str]:
    return (typed if typed and typed.kind == "number" else text).as_text().levels


def _has_flags(text: Column, typed: Column | None = None) -> bool:
    return may_be_flags(_meanings(text, typed))


def _places(
    levels: Sequence[str], names: Sequence[str], has_flags: bool | None, *, is_strict: bool = False
) -> NDArray[np.intp]:
    """With a last -1, for a missing value."""
    return np.array([*rule_places(levels, names, has_flags, is_strict=is_strict), -1], np.intp)


def _require_clear(rule: str, name: str, listed: Sequence[str], levels: Sequence[str]) -> None:
    if flag := doubtful_flag(levels, listed):
        raise DataError(
            f"Column {name!r} holds other codes than yes and no, so it is unclear which of them "
            f"`{rule}` means. Write the rule's values as the table has them, in every spelling.",
            private=f"It lists {flag!r}.",
        )


def _require_fit(rule: str, name: str, listed: Sequence[str], text: Column, typed: Column) -> None:
    """Refuse a rule that could match no cell of such a column. Its values may all be absent."""
    levels, meanings = text.as_text().levels, _meanings(text, typed)
    if not listed or not levels or _places(levels, listed, _has_flags(text, typed)).max() >= 0:
        return
    holds = KIND_WORDS[typed.kind]
    has_flags = may_be_flags(meanings) and any(truth(its) is not None for its in meanings)
    if any(its in MISSING or (has_flags and truth(its) is not None) for its in listed):
        return
    if typed.kind == "number":
        fits = [
            number_alone(value, None) is not None and value not in _BOOLEANS for value in listed
        ]
    elif typed.kind == "date":
        fits = (~np.isnan(np.fmin(dates_alone(listed, True), dates_alone(listed, False)))).tolist()
    elif typed.kind == "boolean" or (are_flags(levels) and None not in map(truth, levels)):
        fits, holds = [False], "flags, such as yes and no"
    else:
        has_numerals = any(map(is_numeral, levels))
        fits = [has_numerals if is_numeral(its) else its not in _BOOLEANS for its in listed]
    if not any(fits):
        raise DataError(
            f"Column {name!r} holds {holds}, so nothing that `{rule}` lists for it can match. "
            "Write the rule's values as the table has them.",
            private=f"It lists {listed[0][:60]!r}, and the table has {levels[0][:60]!r}.",
        )


def _check_recode(name: str, mapping: Mapping[str, Value], column: Column) -> None:
    text = column.as_text()
    if _places(text.levels, list(mapping), _has_flags(text)).max() >= 0:
        _require_clear("recode", name, list(mapping), text.levels)
        return
    listed = [old for old in mapping if old not in MISSING and fold(old) not in PLACEHOLDERS]
    if isinstance(typed := retyped(text, column, ()), Column):
        _require_fit("recode", name, listed, text, typed)
    _require_clear("recode", name, listed, text.levels)
    log.warning("`recode` matches no value of column %r.", name)


def _recoded(column: Column, mapping: Mapping[str, Value], stays_text: bool) -> Column | Unreadable:
    """The column as it would be read if the file held the new values; "" is missing."""
    recoded = _recoded_text(column, mapping, _has_flags(column))
    return recoded if stays_text else retyped(recoded, column, [*map(spelt, mapping.values())])


def _recoded_text(column: Column, mapping: Mapping[str, Value], has_flags: bool | None) -> Column:
    text, new = column.as_text(), list(map(spelt, mapping.values()))
    places = _places(text.levels, list(mapping), has_flags, is_strict=has_flags is not None)
    pairs = zip(text.levels, places.tolist(), strict=False)
    levels = text_column([*(level if place < 0 else new[place] for level, place in pairs), ""])
    return levels.take(text.values).as_text()  # a missing value's -1 takes the blank at the end
