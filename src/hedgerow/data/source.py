"""What a table's owner declares about how it is written."""

import io
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any, Literal, NamedTuple

import msgspec

from hedgerow.data.table import Kind, Table, fold
from hedgerow.errors import SettingError


class ReadOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The command line's options for a file, and `[read]` in a policy."""

    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    sheet: str | None = None
    missing: tuple[str | int | float, ...] = ()

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise SettingError(
                f"There is no encoding {self.encoding!r}. Common ones are cp1252 and utf-16."
            ) from None

    def over(self, others: "ReadOptions") -> "ReadOptions":
        own = msgspec.structs.asdict(self).items()
        return msgspec.structs.replace(others, **{k: v for k, v in own if v not in (None, ())})


class Settled(NamedTuple):
    """What training found of a column. It decides only what a later table leaves open."""

    kind: Kind
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None


class IdName(str):
    """In `as_text`, the name of a column of ids, persons or sites. No code is missing there."""

    __slots__ = ()


def ids_among(as_text: Iterable[str]) -> frozenset[str]:
    return frozenset(fold(name) for name in as_text if isinstance(name, IdName))


class Source:
    """A file or a frame, and how it is written. It goes wherever a table does."""

    def __init__(
        self,
        table: Any,
        *,
        encoding: str | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        sheet: str | None = None,
        missing: Any = (),
    ) -> None:
        """`missing` is a value, or a list of them, that stands for a blank except among ids."""
        given = {"encoding": encoding, "decimal": decimal, "day_first": day_first, "sheet": sheet}
        listed = [missing] if isinstance(missing, str | int | float | date) else missing
        listed = [its.isoformat() if isinstance(its, date) else its for its in listed]
        try:
            options = msgspec.convert(given | {"missing": listed}, ReadOptions)
        except msgspec.ValidationError as error:
            raise SettingError(f"The options for reading cannot be used: {error}") from None
        self.table: Any = bare(table)
        self.options: ReadOptions = options.over(options_of(table))
        self.settled: Mapping[str, Settled] = settled_of(table)

    def of(self, table: Any) -> "Source":
        """The same declarations for another table, such as a part of this one."""
        return declared(Source(table), self.options, self.settled)

    def __repr__(self) -> str:
        return f"Source({self.table!r}, {self.options!r})"


def bare(source: Any) -> Any:
    return source.table if isinstance(source, Source) else source


def options_of(source: object) -> ReadOptions:
    return source.options if isinstance(source, Source) else ReadOptions()


def declared_of(source: object) -> ReadOptions:
    """With what was declared when it was first read, if it is a table."""
    earlier = table.known.read if isinstance(table := bare(source), Table) else None
    return options_of(source).over(earlier or ReadOptions())


def settled_of(source: object) -> Mapping[str, Settled]:
    return source.settled if isinstance(source, Source) else {}


def declared(
    source: Any, options: ReadOptions | None = None, settled: Mapping[str, Settled] = {}
) -> Any:
    """The source with these options, wherever it has none of its own."""
    if options in (None, ReadOptions()) and not settled:
        return source
    wrapped = Source(source)
    wrapped.options = wrapped.options.over(options or ReadOptions())
    wrapped.settled = {**wrapped.settled, **{fold(name): its for name, its in settled.items()}}
    return wrapped
