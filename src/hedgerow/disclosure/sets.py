"""Rule 3, for the sets of rows that a study declares: two differ by no rows or by the floor."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_rows
from hedgerow.data.encoding import truths
from hedgerow.data.roles import Named
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Table, fold
from hedgerow.disclosure.floor import require_rows, require_training, require_validation
from hedgerow.errors import PolicyError
from hedgerow.federation.floor import Floor

Condition = tuple[str, str, bool]  # a subset or a role, its name, and whether it is to hold
Rows = tuple[Condition, ...]  # those that meet all of them


class Comparisons(NamedTuple):
    """Each set that a job uses, with each declared set. They follow from names alone."""

    used: Sequence[Rows] = ()
    pairs: Sequence[tuple[Rows, Rows]] = ()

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
        used = [*filter(None, dict.fromkeys([chosen, *(chosen + its + weights for its in sides)]))]
        return cls(used, [(a, b) for a in used for b in dict.fromkeys(declared) if a != b])

    def counts(self, table: Table) -> NDArray[np.int64]:
        """The rows of each used set, and then for each pair, the rows in just one of the two."""
        sets = {*self.used, *(rows for pair in self.pairs for rows in pair)}
        bits = {its: np.packbits(_holds(table, its)) for its in {c for rows in sets for c in rows}}
        everyone = np.packbits(np.ones(table.n_rows, bool))
        packed = {s: np.bitwise_and.reduce([everyone, *map(bits.__getitem__, s)]) for s in sets}
        members = chain(
            map(packed.__getitem__, self.used), (packed[a] ^ packed[b] for a, b in self.pairs)
        )
        return np.array([np.bitwise_count(its).sum() for its in members], np.int64)

    def require(self, counts: NDArray[np.int64], floor: Floor) -> None:
        """Sizes come first, so that a set with no rows and one with few are refused alike."""
        for rows, count in zip(self.used, counts, strict=False):
            if floor.binds:
                _require_size(rows, count, floor)
        self.require_apart(counts, floor)

    def require_apart(self, counts: NDArray[np.int64], floor: Floor) -> None:
        for (used, other), count in zip(self.pairs, counts[len(self.used) :], strict=True):
            if floor.binds and 0 < count < floor.rows:
                raise PolicyError(
                    f"The job would use {_words(used)}, and they differ from {_words(other)} by "
                    f"fewer than {floor.rows} rows, which two results would reveal. Make the two "
                    "the same or further apart, or ask the sites for a lower min_leaf."
                )


def require_apart(named: Named, table: Table, floor: Floor) -> None:
    """For a validation column and weights, where one site holds them for all the job's rows."""
    comparisons = Comparisons.of(Study(), named, None)
    comparisons.require(comparisons.counts(table), floor)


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
    return (truths(column) == 1) == wanted


def _require_size(rows: Rows, count: int, floor: Floor) -> None:
    if any(kind == "validation" and holds for kind, _, holds in rows):
        require_validation(floor, count)
    elif len(rows) == 1 and rows[0][0] == "subset":
        require_rows(floor, count, f"The subset {rows[0][1]!r}", "Widen it")
    else:
        require_training(floor, count, is_weighted=any(its[0] == "weight" for its in rows))


def _words(rows: Rows) -> str:
    phrases = {
        "subset": ("outside the subset {!r}", "in the subset {!r}"),
        "validation": ("not flagged by {!r}", "flagged by {!r}"),
        "weight": ("with no weight in {!r}", "with a positive weight in {!r}"),
    }
    said = " and ".join(phrases[kind][holds].format(name) for kind, name, holds in rows)
    return f"the rows {said}" if rows else "the whole table"
