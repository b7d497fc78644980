"""Rule 3 against differencing: no sum or difference of a study's sets of rows isolates a few.

Totals over sets add and subtract as the sets' indicators do. So take the cells of their Venn
diagram, and set the small ones aside. If the sets then have a lower rank, some combination of them
is zero everywhere but in small cells, and would give those rows' totals.

Many overlapping sets have only small cells, though no combination isolates any. But under any
weights, the rows on which a combination is not zero have a total leverage of at least 1. So rows
lose weight until no leverage is above 1 / floor, and only those that lose it all are set aside.
Among the rows that stay, every combination that is not zero rests on the floor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_rows
from hedgerow.data.encoding import finite, truths
from hedgerow.data.fingerprint import mix_each
from hedgerow.data.roles import Named, is_complete
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Table, fold
from hedgerow.disclosure.cells import n_unusual
from hedgerow.disclosure.floor import RowCounts, require_rows, require_training, require_validation
from hedgerow.errors import PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.query import AnySite, HiddenAggregator, in_lockstep

Condition = tuple[str, str, bool]  # a subset, a role or "complete"; names; whether it holds
Rows = tuple[Condition, ...]  # those that meet all of them
Floats = NDArray[np.float64]
_EPSILON = 2.0**-50  # a few of a double's last places
_NEGLIGIBLE = 1e-7  # in a projection
_FULL_WEIGHT = 256.0
_SLACK = 0.9  # a row's weight falls to this share of its limit, so that the search ends soon
_ADJUSTMENTS = {"weight": "weight", "offset": "offset", "entry": "entry column"}


class Venn(NamedTuple):
    """The cells that have rows. A cell may be listed once for each of a table's shards."""

    sizes: NDArray[np.int64]
    in_used: NDArray[np.bool_]  # (cells, sets)
    in_declared: NDArray[np.bool_]
    n_values: NDArray[np.int64]  # (cells, summarised columns)
    adjustments: list[NDArray[np.float32]]  # enough of each one's values to tell if few are unusual

    @classmethod
    def joined(cls, shards: Sequence["Venn"]) -> "Venn":
        *arrays, adjustments = zip(*shards, strict=True)
        sizes, in_used, in_declared, n_values = map(np.concatenate, arrays)
        columns = [np.concatenate(pieces) for pieces in zip(*adjustments, strict=True)]
        return cls(sizes, in_used, in_declared, n_values, columns)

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
    training: Rows = ()
    adjustments: Rows = ()  # the job's weight, offset and entry column
    summarised: Sequence[str] = ()  # columns whose blanks make other sets of the declared ones

    @classmethod
    def of(
        cls,
        study: Study,
        named: Named,
        subset: str | None,
        floor: Floor,
        complete: Sequence[str] = (),
        earlier: Sequence[Rows] = (),
    ) -> "Comparisons":
        """A job on the rows that are `complete` in some columns is also compared with the sets of
        `earlier` such jobs, which no study could list."""
        weights: Rows = tuple((r, fold(name), True) for r, name in named if r == "weight")
        flags = [fold(name) for role, name in named if role == "validation"]
        sides: list[Rows] = [(), *_each("validation", flags), *_each("validation", flags, False)]
        chosen: Rows = () if subset is None else (("subset", subset, True),)
        if complete:
            chosen += (("complete", "\0".join(sorted(set(map(fold, complete)))), True),)
        used = [
            *filter(None, dict.fromkeys([chosen, *(chosen + side + weights for side in sides)]))
        ]
        adjustments = tuple((r, fold(name), True) for r, name in named if r in _ADJUSTMENTS)
        if not used:
            return cls(floor, adjustments=adjustments)
        parts = [side + w for side in sides[: 1 + len(flags)] for w in [(), weights]]
        subsets = _each("subset", sorted(study.subsets)) + [chosen] * bool(complete)
        # A subset's parts are released only by jobs on a subset, so it is enough to refuse those.
        declared = parts + [rows + part for rows in subsets for part in (parts if chosen else [()])]
        all_flags = _each("validation", sorted(map(fold, study.validation)))
        all_weights = _each("weight", sorted(map(fold, study.weight)))
        declared += all_flags + all_weights
        declared += [
            r for r in earlier if all(k != "subset" or n in study.subsets for k, n, _ in r)
        ]
        if flags or weights:  # the same job could name any other
            declared += [chosen + a + b for a in [(), *all_flags] for b in [(), *all_weights]]
        return cls(floor, used, [*dict.fromkeys(declared)], used[-1], adjustments)

    def venn(self, table: Table) -> Venn:
        conditions = {c for rows in (*self.used, *self.declared) for c in rows}
        holds = {condition: _holds(table, condition) for condition in conditions}
        firsts, sizes = np.zeros(1, np.intp), np.array([table.n_rows])
        keys = cells = np.zeros(table.n_rows, np.uint64)
        if holds:
            for flags in holds.values():
                keys = mix_each(keys + flags + np.uint64(1))
            cells, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)

        def members(sets: Sequence[Rows]) -> NDArray[np.bool_]:
            found = np.ones((len(firsts), len(sets)), bool)
            for column, rows in zip(found.T, sets, strict=True):
                for condition in rows:
                    column &= holds[condition][firsts]
            return found

        def some_values(column: Column | None) -> NDArray[np.float32]:
            if column is None or not self.floor.binds:
                return np.empty(0, np.float32)
            trains = np.logical_and.reduce(
                [~column.missing(), *map(holds.__getitem__, self.training)]
            )
            values, counts = np.unique(finite(column.values[trains]), return_counts=True)
            enough = 2 * self.floor.rows
            return values[:enough].repeat(np.minimum(counts[:enough], enough))

        n_values = np.zeros((len(sizes), len(self.summarised)), np.int64)
        places = np.searchsorted(cells, keys) if self.summarised else firsts
        for counts, name in zip(n_values.T, self.summarised, strict=True):
            if name in table:
                counts += np.bincount(places[~table[name].missing()], minlength=len(sizes))
        adjustments = [some_values(_column(table, role)) for role in self.adjustments]
        return Venn(sizes, members(self.used), members(self.declared), n_values, adjustments)

    def require_sizes(self, counts: NDArray[np.int64]) -> None:
        """These come first, so that a set with no rows and one with few are refused alike."""
        for rows, count in zip(self.used, counts, strict=True):
            if self.floor.binds:
                _require_size(rows, count, self.floor)

    def require_apart(self, venn: Venn, coordinator: SiteChannel | None = None) -> None:
        """At this site, or over all of them while a `coordinator` awaits a conclusion."""
        if not self.floor.binds:
            return
        counts = [len(v) - np.unique_counts(v).counts.max(initial=0) for v in venn.adjustments]

        def compare(channel: SiteChannel | None) -> None:
            if self.declared:
                (whole,), (kept,) = self._gram_matrices(venn, venn.sizes[None], channel)
                if sets := self._too_near(whole, kept):
                    raise self._refusal(sets, is_crowded=not kept.any())

        def count(channel: SiteChannel) -> list[int]:
            """One site's own rows mostly settle it, which saves the search's round trips."""
            are_enough = [n >= self.floor.rows and not channel.coordinates for n in counts]
            if HiddenAggregator(channel).ask(AnySite(are_enough)).all():
                return [self.floor.rows] * len(counts)
            return n_unusual(channel, venn.adjustments)

        if coordinator and self.adjustments:
            _, counts = in_lockstep(coordinator, compare, count)
        else:
            compare(coordinator)
        for (role, name, _), count in zip(self.adjustments, counts, strict=True):
            if 0 < count < self.floor.rows:
                raise PolicyError(
                    f"The {_ADJUSTMENTS[role]} {name!r} differs from its commonest value in fewer "
                    f"than {self.floor.rows} rows, which results with and without it would reveal. "
                    "Give them that value, or ask the sites for a lower min_leaf."
                )

    def are_apart(self, venn: Venn, coordinator: SiteChannel) -> bool:
        """Over all the sites, as `require_apart` judges the sets."""
        (whole,), (kept,) = self._gram_matrices(venn, venn.sizes[None], coordinator)
        return not self._too_near(whole, kept)

    def thin_columns(self, venn: Venn, coordinator: SiteChannel) -> list[str]:
        """The summarised columns in which a sum or difference of the sets has only a few values."""
        if not self.summarised:
            return []
        grams = self._gram_matrices(venn, venn.n_values.T, coordinator)
        return [
            name
            for name, *pair in zip(self.summarised, *grams, strict=True)
            if self._too_near(*pair)
        ]

    def _gram_matrices(
        self, venn: Venn, sizes: NDArray[np.int64], coordinator: SiteChannel | None
    ) -> tuple[Floats, Floats]:
        """For each line of `sizes`, the weight of the rows that each two declared sets share: at
        first, and once no leverage is too high."""
        members = venn.in_declared.astype(float)

        def total(weights: Floats) -> Floats:
            own = np.array([members.T * row @ members for row in sizes * weights])
            if coordinator:
                counts = RowCounts(own.astype(np.int64), bits=64)
                own = HiddenAggregator(coordinator).ask(counts).astype(float)
            return own

        whole = kept = total(weights := np.full(sizes.shape, _FULL_WEIGHT))
        while True:
            inverses = np.linalg.pinv(kept, len(self.declared) * _EPSILON, hermitian=True)
            leverages = np.array([(members @ inv * members).sum(axis=1) for inv in inverses])
            excess = np.maximum(weights * leverages * (self.floor.rows - 0.5), _SLACK)
            weights = np.where(excess < 1, weights, np.floor(weights * _SLACK / excess))
            last, kept = kept, total(weights)
            if np.array_equal(kept, last):
                return whole, kept

    def _too_near(self, whole: Floats, kept: Floats) -> list[int]:
        """The fewest declared sets that may combine to a few rows, if any do. Sets that the job's
        own have no relation with are left to the jobs that use them."""

        def isolates(sets: list[int]) -> bool:
            before, after = (_null_space(gram[np.ix_(sets, sets)]) for gram in (whole, kept))
            return after.shape[1] > before.shape[1]

        relations = _null_space(kept)[1:]  # the whole table would relate any two
        are_related = np.abs(relations @ np.linalg.pinv(relations, _NEGLIGIBLE)) > _NEGLIGIBLE
        reached = is_used = np.array([rows in self.used for rows in self.declared[1:]])
        for _ in self.declared:
            reached = reached | are_related[reached].any(axis=0)
        sets = [*(1 + np.flatnonzero(reached & ~is_used))[::-1], 0, *1 + np.flatnonzero(is_used)]
        if not isolates(sets):
            return []
        for number in sets.copy():
            if isolates(fewer := [other for other in sets if other != number]):
                sets = fewer
        return sets

    def _refusal(self, sets: list[int], is_crowded: bool) -> PolicyError:
        if is_crowded:
            return PolicyError(
                f"There are too few rows for the declared subsets, validation columns and weights, "
                f"whose sums and differences must each rest on {self.floor.rows}. Declare fewer, "
                "or ask the sites for a lower min_leaf."
            )
        *others, last = sets
        used = self.declared[last] if self.declared[last] in self.used else self.used[0]
        subject = "they" if used == self.declared[last] else _words(self.declared[last])
        names = [_words(self.declared[number]) for number in sorted(others)] or ["the empty set"]
        return PolicyError(
            f"The job would use {_words(used)}, and {subject} differ from "
            f"{'a sum or difference of ' * (len(names) > 1)}{', and '.join(names)} by fewer than "
            f"{self.floor.rows} rows, which their results would reveal. Make them the same or "
            "further apart, or ask the sites for a lower min_leaf."
        )


def require_apart(named: Named, table: Table, floor: Floor) -> None:
    """For a vertical job's validation column and weights, which one site holds for all its rows.
    Its protocols have their own guards on the weights' values."""
    comparisons = Comparisons.of(Study(), named, None, floor)._replace(adjustments=())
    venn = comparisons.venn(table)
    comparisons.require_sizes(venn.counts)
    comparisons.require_apart(venn)


def _null_space(gram: Floats) -> Floats:
    values, vectors = np.linalg.eigh(gram)
    return vectors[:, values <= values.max(initial=0) * len(gram) * _EPSILON]


def _each(kind: str, names: list[str], holds: bool = True) -> list[Rows]:
    return [((kind, name, holds),) for name in names]


def _column(table: Table, condition: Condition) -> Column | None:
    """A column that is unfit for its role is refused later, by a job that uses it."""
    kind, name, _ = condition
    column = table.stored(name) if name in table else None
    if isinstance(column, Column) and not (kind in _ADJUSTMENTS and column.kind == "text"):
        return column
    return None


def _holds(table: Table, condition: Condition) -> NDArray[np.bool_]:
    kind, name, wanted = condition
    if kind == "subset":
        return subset_rows(table, name) == wanted
    if kind == "complete":
        known = [n for n in name.split("\0") if _column(table, (kind, n, wanted)) is not None]
        return is_complete(table, known) == wanted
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
        require_training(floor, count, is_weighted=any(kind == "weight" for kind, *_ in rows))


def _words(rows: Rows) -> str:
    phrases = {
        "subset": ("outside the subset {!r}", "in the subset {!r}"),
        "validation": ("not flagged by {!r}", "flagged by {!r}"),
        "weight": ("with no weight in {!r}", "with a positive weight in {!r}"),
    }
    said = " and ".join(phrases[kind][holds].format(name) for kind, name, holds in rows)
    return f"the rows {said}" if rows else "the whole table"
