"""How a table's columns are to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hedgerow.data.source import ReadOptions, Settled
from hedgerow.data.spellings import Mark, Marks, parse_number
from hedgerow.data.table import fold
from hedgerow.data.text import tidy


@dataclass(frozen=True)
class How:
    """For one column. If it is read `alone`, no cell affects another or is refused, and it comes
    as text unless it is asked for `as_number` or its source gives it a type."""

    as_text: bool = False
    alone: bool = False
    as_number: bool = False
    mark: Mark | None = None  # declared
    usual: Mark | None = "."  # the format's, for cells that either mark would fit
    day_first: bool | None = None
    missing: frozenset[str] = frozenset()  # declared
    settled: Settled | None = None

    @property
    def is_typed(self) -> bool:
        """Whether training found numbers, booleans or dates here."""
        return self.settled is not None and self.settled.kind not in ("text", "empty")

    @cached_property
    def missing_numbers(self) -> list[float]:
        """So that -999 also stands for -999.0."""
        numbers = (parse_number(its, self.mark or ".") for its in self.missing)
        return [its for its in numbers if its is not None]


@dataclass(frozen=True)
class Asked:
    texts: frozenset[str] = frozenset()  # folded
    marks: Marks | None = None  # given if cells are read alone
    options: ReadOptions = field(default_factory=ReadOptions)
    settled: Mapping[str, Settled] = field(default_factory=dict)

    @property
    def alone(self) -> bool:
        return self.marks is not None

    def of(self, name: str, usual: Mark | None = ".") -> How:
        name, marks, own = fold(name), self.marks or {}, self.options
        as_text, mark = name in self.texts, own.decimal or marks.get(name)
        missing = frozenset(
            tidy(its) if isinstance(its, str) else str(its).replace(".", mark or ".")
            for its in own.missing
        )
        as_number, settled = name in marks and not as_text, self.settled.get(name)
        usual = (settled and settled.decimal) or usual
        return How(as_text, self.alone, as_number, mark, usual, own.day_first, missing, settled)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.texts or fold(name) in (self.marks or ())
