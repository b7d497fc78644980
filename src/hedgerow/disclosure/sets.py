"""Rule 3, for the sets of rows that a study declares: two differ by no rows or by the floor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_rows
from hedgerow.data.encoding import look_up
from hedgerow.data.roles import Named
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Table, fold
from hedgerow.errors import PolicyError
from hedgerow.federation.floor import Floor

Condition = tuple[str, str, bool]  # a subset or a role, its name, and whether it is to hold
Rows = tuple[Condition, ...]  # those that meet all of them


class Comparisons(NamedTuple):
    """Each set that a job uses, with each declared set. They follow from names alone."""

    pairs: list[tuple[Rows, Rows]]

    @classmethod
    def of(cls, study: Study, named: Named, subset: str | None) -> "Comparisons":
        weights: Rows = tuple((r, fold(name), True) for r, name in named if r == "weight")
        flags = [fold(name) for role, name in named if role == "validation"]
        sides: list[Rows] = [(), *_both("validation", flags)]
        parts = [side + its for side in sides for its in dict.fromkeys([(), weights])]
        chosen: Rows = () if subset is None else (("subset", subset, True),)
        subsets: list[Rows] = [(), *_both("subset", sorted(study.subsets))]
        declared = [its + part for its in subsets for part in parts]
        declared += _both("validation", sorted(map(fold, study.validation)))
        declared += _both("weight", sorted(map(fold, study.weight)))
        used = dict.fromkeys([chosen, *(chosen + side + weights for side in sides)])
        return cls([(a, b) for a in used if a for b in dict.fromkeys(declared) if a != b])

    def differences(self, table: Table) -> NDArray[np.int64]:
        """For each pair, how many of these rows are in just one of the two."""
        sets = {rows for pair in self.pairs for rows in pair}
        bits = {its: np.packbits(_holds(table, its)) for its in {c for rows in sets for c in rows}}
        everyone = np.packbits(np.ones(table.n_rows, bool))
        packed = {s: np.bitwise_and.reduce([everyone, *map(bits.__getitem__, s)]) for s in sets}
        counts = [np.bitwise_count(packed[a] ^ packed[b]).sum() for a, b in self.pairs]
        return np.array(counts, np.int64)

    def require_apart(self, differences: NDArray[np.int64], floor: Floor) -> None:
        for (used, other), count in zip(self.pairs, differences, strict=True):
            if floor.binds and 0 < count < floor.rows:
                raise PolicyError(
                    f"The job would use {_words(used)}, and they differ from {_words(other)} by "
                    f"fewer than {floor.rows} rows, which two results would reveal. Make the two "
                    "the same or further apart, or ask the sites for a lower min_leaf."
                )


def require_apart(named: Named, table: Table, floor: Floor) -> None:
    """For a validation column and weights, where one site holds them for all the job's rows."""
    comparisons = Comparisons.of(Study(), named, None)
    comparisons.require_apart(comparisons.differences(table), floor)


def _both(kind: str, names: list[str]) -> Iterator[Rows]:
    return (((kind, name, holds),) for name in names for holds in (True, False))


def _holds(table: Table, condition: Condition) -> NDArray[np.bool_]:
    """A column that is unfit for its role is refused later, by a job that uses it."""
    kind, name, wanted = condition
    if kind == "subset":
        return subset_rows(table, name) == wanted
    column = table.stored(name) if name in table else None
    if not isinstance(column, Column) or (kind == "weight" and column.kind == "text"):
        return np.full(table.n_rows, wanted == (kind == "weight"))
    if kind == "weight":
        return (column.values > 0) == wanted
    return (look_up(column, ["1", "true", "yes"], -1) >= 0) == wanted


def _words(rows: Rows) -> str:
    phrases = {
        "subset": ("outside the subset {!r}", "in the subset {!r}"),
        "validation": ("not flagged by {!r}", "flagged by {!r}"),
        "weight": ("with no weight in {!r}", "with a positive weight in {!r}"),
    }
    said = " and ".join(phrases[kind][holds].format(name) for kind, name, holds in rows)
    return f"the rows {said}" if rows else "the whole table"
