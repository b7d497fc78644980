"""Rule 3, for the sets of rows that a study declares: no sum or difference of them leaves a few.

Totals over sets add and subtract as the sets' indicators do. So take the cells of their Venn
diagram, and set the small ones aside. If the sets then have a lower rank, some combination of them
is zero everywhere but in small cells, and would give those rows' totals.

Many overlapping sets have only small cells, though no combination isolates any. So a cell is set
aside only while its rows' leverage is above 1 / floor, which a cell of the floor's rows never has.
Among the rows that stay, every combination that is not zero rests on the floor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_rows
from hedgerow.data.encoding import finite, truths
from hedgerow.data.fingerprint import mix_each
from hedgerow.data.roles import Named
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Table, fold
from hedgerow.disclosure.cells import n_unusual
from hedgerow.disclosure.floor import counted, require_rows, require_training, require_validation
from hedgerow.errors import PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor

Condition = tuple[str, str, bool]  # a subset or a role, its name, and whether it is to hold
Rows = tuple[Condition, ...]  # those that meet all of them
Floats = NDArray[np.float64]
_EPSILON = 2.0**-50  # a few of a double's last places
_NEGLIGIBLE = 1e-7  # in a projection


class Venn(NamedTuple):
    """The cells that have rows. A cell may be listed once for each of a table's shards."""

    sizes: NDArray[np.int64]
    in_used: NDArray[np.bool_]  # (cells, sets)
    in_declared: NDArray[np.bool_]
    weights: NDArray[np.float32]  # enough of the training rows' to tell if few are unusual

    @classmethod
    def joined(cls, shards: Sequence["Venn"]) -> "Venn":
        return cls(*map(np.concatenate, zip(*shards, strict=True)))

    @property
    def counts(self) -> NDArray[np.int64]:
        """The rows of each used set."""
        return self.sizes @ self.in_used


class Comparisons(NamedTuple):
    """The sets that a job uses, and those that it could be compared with. They follow from names
    alone. The declared ones start with the whole table, so complements need not be listed."""

    floor: Floor = Floor()
    used: Sequence[Rows] = ()
    declared: Sequence[Rows] = ()
    weighted: Rows = ()  # the training rows, if they have weights

    @classmethod
    def of(cls, study: Study, named: Named, subset: str | None, floor: Floor) -> "Comparisons":
        weights: Rows = tuple((r, fold(name), True) for r, name in named if r == "weight")
        flags = [fold(name) for role, name in named if role == "validation"]
        sides: list[Rows] = [(), *_each("validation", flags), *_each("validation", flags, False)]
        chosen: Rows = () if subset is None else (("subset", subset, True),)
        used = [*filter(None, dict.fromkeys([chosen, *(chosen + its + weights for its in sides)]))]
        if not used:
            return cls(floor)
        parts = [side + its for side in sides[: 1 + len(flags)] for its in [(), weights]]
        subsets = _each("subset", sorted(study.subsets))
        # A subset's parts are released only by jobs on a subset, so it is enough to refuse those.
        declared = parts + [its + part for its in subsets for part in (parts if chosen else [()])]
        declared += _each("validation", sorted(map(fold, study.validation)))
        declared += _each("weight", sorted(map(fold, study.weight)))
        return cls(floor, used, [*dict.fromkeys(declared)], used[-1] if weights else ())

    def venn(self, table: Table) -> Venn:
        conditions = {its for rows in (*self.used, *self.declared) for its in rows}
        holds = {its: _holds(table, its) for its in conditions}
        firsts, sizes = np.zeros(1, np.intp), np.array([table.n_rows])
        if holds:
            keys = np.zeros(table.n_rows, np.uint64)
            for its in holds.values():
                keys = mix_each(keys + its + np.uint64(1))
            _, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)

        def members(sets: Sequence[Rows]) -> NDArray[np.bool_]:
            found = np.ones((len(firsts), len(sets)), bool)
            for column, rows in zip(found.T, sets, strict=True):
                for its in rows:
                    column &= holds[its][firsts]
            return found

        weights = np.empty(0, np.float32)
        if self.weighted and (column := _column(table, self.weighted[-1])) is not None:
            trains = np.logical_and.reduce([holds[its] for its in self.weighted])
            values, counts = np.unique(finite(column.values[trains]), return_counts=True)
            enough = self.floor.rows + 1
            weights = values[:enough].repeat(np.minimum(counts[:enough], enough))
        return Venn(sizes, members(self.used), members(self.declared), weights)

    def require_sizes(self, counts: NDArray[np.int64]) -> None:
        """These come first, so that a set with no rows and one with few are refused alike."""
        for rows, count in zip(self.used, counts, strict=True):
            if self.floor.binds:
                _require_size(rows, count, self.floor)

    def require_apart(self, venn: Venn, coordinator: SiteChannel | None = None) -> None:
        """At this site, or over all of them while a `coordinator` awaits a conclusion."""
        if not (self.floor.binds and self.declared):
            return

        def total(own: Floats) -> Any:
            return coordinator.hidden_total(counted(coordinator, own))[0] if coordinator else own

        self._require_rank(*_gram_matrices(venn, self.floor.rows, total))
        if not self.weighted:
            return
        if coordinator:
            (n_rows,) = n_unusual(coordinator, [venn.weights])
        else:
            n_rows = len(venn.weights) - np.unique_counts(venn.weights).counts.max(initial=0)
        if 0 < n_rows < self.floor.rows:
            raise PolicyError(
                f"The weight {self.weighted[-1][1]!r} differs from its commonest value in fewer "
                f"than {self.floor.rows} rows, which results with and without it would reveal. "
                "Give them that value, or ask the sites for a lower min_leaf."
            )

    def _require_rank(self, whole: Floats, kept: Floats) -> None:
        """Sets that the job's own have no relation with are left to the jobs that use them."""

        def isolates(sets: list[int]) -> bool:
            before, after = (_null_space(its[np.ix_(sets, sets)]) for its in (whole, kept))
            return after.shape[1] > before.shape[1]

        relations = _null_space(kept)[1:]  # the whole table would relate any two
        are_related = np.abs(relations @ np.linalg.pinv(relations, _NEGLIGIBLE)) > _NEGLIGIBLE
        reached = is_used = np.array([its in self.used for its in self.declared[1:]])
        for _ in self.declared:
            reached = reached | are_related[reached].any(axis=0)
        sets = [*(1 + np.flatnonzero(reached & ~is_used))[::-1], 0, *1 + np.flatnonzero(is_used)]
        if not isolates(sets):
            return
        for number in sets.copy():  # to name no more than it takes
            if isolates(fewer := [its for its in sets if its != number]):
                sets = fewer
        *others, last = sets
        used = self.declared[last] if self.declared[last] in self.used else self.used[0]
        subject = "they" if used == self.declared[last] else _words(self.declared[last])
        names = [_words(self.declared[its]) for its in sorted(others)] or ["the empty set"]
        raise PolicyError(
            f"The job would use {_words(used)}, and {subject} differ from "
            f"{'a sum or difference of ' * (len(names) > 1)}{', and '.join(names)} by fewer than "
            f"{self.floor.rows} rows, which their results would reveal. Make them the same or "
            "further apart, or ask the sites for a lower min_leaf."
        )


def require_apart(named: Named, table: Table, floor: Floor) -> None:
    """For a vertical job's validation column and weights, which one site holds for all its rows.
    Its protocols have their own guards on the weights' values."""
    comparisons = Comparisons.of(Study(), named, None, floor)._replace(weighted=())
    venn = comparisons.venn(table)
    comparisons.require_sizes(venn.counts)
    comparisons.require_apart(venn)


def _gram_matrices(
    venn: Venn, fewest: int, total: Callable[[Floats], Any]
) -> tuple[Floats, Floats]:
    """The rows that each two declared sets share: of all, and of those that are not set aside."""
    members, sizes = venn.in_declared.astype(float), venn.sizes
    whole = kept = total(members.T * sizes @ members).astype(float)
    while True:
        inverse = np.linalg.pinv(kept, len(kept) * _EPSILON, hermitian=True)
        sizes = sizes * ((members @ inverse * members).sum(axis=1) * (fewest - 0.5) < 1)
        last, kept = kept, total(members.T * sizes @ members).astype(float)
        if kept[0, 0] >= last[0, 0]:
            return whole, kept


def _null_space(gram: Floats) -> Floats:
    values, vectors = np.linalg.eigh(gram)
    return vectors[:, values <= values.max(initial=0) * len(gram) * _EPSILON]


def _each(kind: str, names: list[str], holds: bool = True) -> list[Rows]:
    return [((kind, name, holds),) for name in names]


def _column(table: Table, condition: Condition) -> Column | None:
    """A column that is unfit for its role is refused later, by a job that uses it."""
    kind, name, _ = condition
    column = table.stored(name) if name in table else None
    if isinstance(column, Column) and (kind, column.kind) != ("weight", "text"):
        return column
    return None


def _holds(table: Table, condition: Condition) -> NDArray[np.bool_]:
    kind, name, wanted = condition
    if kind == "subset":
        return subset_rows(table, name) == wanted
    if (column := _column(table, condition)) is None:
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
