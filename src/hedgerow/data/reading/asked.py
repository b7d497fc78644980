"""How a table's columns are to be read."""

from dataclasses import dataclass

from hedgerow.data.spellings import Mark, Marks
from hedgerow.data.table import fold


@dataclass(frozen=True)
class CellByCell:
    """A column in which no cell affects another, or is refused. It comes as text, unless it is
    asked for `as_number` or its source gives it a type."""

    as_text: bool = False
    as_number: bool = False
    mark: Mark | None = None


How = bool | CellByCell  # for an ordinary read, whether the column comes as text


@dataclass(frozen=True)
class Asked:
    texts: frozenset[str]  # folded
    marks: Marks | None = None

    def of(self, name: str) -> How:
        return fold(name) in self.texts if self.marks is None else self.cell_by_cell(name)

    def cell_by_cell(self, name: str) -> CellByCell:
        name, marks = fold(name), self.marks or {}
        as_text = name in self.texts
        return CellByCell(as_text, name in marks and not as_text, marks.get(name))

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.texts or fold(name) in (self.marks or ())
