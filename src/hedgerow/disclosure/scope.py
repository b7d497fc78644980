"""Rule 1: a site serves a study, not a table.

First the roles that a study permits, judged by names before any row is read. Then the rows and
columns that a site gives a job, and what it must find out to choose them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hedgerow.data.deriving import as_listed, subset_columns, subset_rows
from hedgerow.data.encoding import as_flags
from hedgerow.data.roles import Named, is_complete, without
from hedgerow.data.schema import Domain, Schema
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Table, fold
from hedgerow.disclosure.draws import with_units
from hedgerow.disclosure.sets import Comparisons, Venn

DISTINCT = "text that is nearly all distinct"
_ROLE_WORDS = {
    "label": "a label",
    "id": "an id",
    "person": "the person",
    "event": "an event",
    "entry": "an entry time",
    "validation": "a validation flag",
    "weight": "a weight",
    "offset": "an offset",
    "groups": "a group",
    "treatment": "a treatment, a label or a group",
}
NEARLY_ALL = 0.9  # of a text column's values are distinct, if it holds such things as names
FEWEST_TO_TELL = 20  # values at a site


def undeclared(study: Study, named: Named) -> Iterator[str]:
    """Objections to the roles that a job gives columns, and the study does not."""
    for role, name in named:
        if not study.declares(role, name):
            yield (
                f"It does not declare {name!r} as {_ROLE_WORDS[role]}; naming it under `{role}` "
                "would permit that."
            )


def contradictions(study: Study, schema: Schema, columns: Sequence[str]) -> Iterator[str]:
    """Objections to a private job's schema, where it differs from the study."""
    own, theirs = study.schema.by_folded_name(), schema.by_folded_name()
    for name in columns:
        if fold(name) in own and theirs.get(fold(name), own[fold(name)]) != own[fold(name)]:
            yield f"The job's schema differs from it in column {name!r}: use the study as schema."


def non_features(study: Study, *, in_statistics: bool = False) -> dict[str, str]:
    """By folded name, what each column is that no job may use as a feature."""
    roles = ["id", "person"] + ["label", "event", "entry", "validation"] * (not in_statistics)
    reasons = {}
    for role in (role for role in roles if role not in ("entry", "validation")):
        for name in without(study.sources(study.names(role)), study.also_features):
            reasons[fold(name)] = f"a source of {_ROLE_WORDS[role]}"
    return reasons | {fold(n): _ROLE_WORDS[role] for role in roles for n in study.names(role)}


def unused_roles(study: Study, features: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The declared weights and offsets among a job's features, each with its role in words."""
    for role in ("weight", "offset"):
        for name in without(study.names(role), study.also_features):
            if not without([name], features):
                yield name, _ROLE_WORDS[role]


def refusal_of_feature(name: str, reason: str) -> str:
    remedy = "; naming it under `also_features` would permit that" * ("source" in reason)
    remedy += "; listing its categories would permit that" * (reason == DISTINCT)
    return f"Column {name!r} is {reason}, and so cannot be a feature{remedy}."


@dataclass(frozen=True)
class Scope:
    """The part of a site's table that one job may see."""

    keys: Sequence[str] = ()  # the columns that key the draws of rows
    subset: str | None = None
    left_out: Sequence[str] = ()
    listed: Mapping[str, Domain] = field(default_factory=dict)  # the job's, from the study
    is_private: bool = False
    flags: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # as the sites agreed
    keeps_subsets: bool = False  # the subsets' flags, for a job that compares its groups with them

    @property
    def coded(self) -> dict[str, Domain]:
        return {name: domain for name, domain in self.listed.items() if domain.categories}

    def without(self, names: Sequence[str]) -> "Scope":
        return replace(self, left_out=[*self.left_out, *names])

    def rows(self, table: Table) -> Table:
        """With all the site's own columns."""
        chosen = None if self.subset is None else subset_rows(table, self.subset)
        table = table.without(*subset_columns(table))
        if chosen is None:
            return table
        taken = table.take(chosen)
        if not self.is_private:
            return taken
        # A column's kind and levels are the schema's, and must not follow the chosen cells.
        stored = {name: table.stored(name) for name in table.names}
        return taken.with_columns(
            {
                name: Column(column.kind, column.values[chosen], column.levels)
                for name, column in stored.items()
                if isinstance(column, Column)
            }
        )

    def apply(self, table: Table, secret: bytes, site: str, first_row: int = 0) -> Table:
        """The job's table. A row has the same unit in every subset."""
        chosen = self.view(with_units(table, secret, site, self.keys, first_row))
        if self.keeps_subsets and self.subset is None and (flags := subset_columns(table)):
            return chosen.with_columns({name: table.stored(name) for name in flags})
        return chosen

    def view(self, table: Table) -> Table:
        table = self.rows(table).without(*self.left_out)
        levels = {name: domain.names for name, domain in self.listed.items()}
        if not self.is_private:
            listed = {n: as_listed(d, table[n]) for n, d in self.coded.items() if n in table}
            table = table.with_columns(listed) if listed else table
        if self.flags:
            flags = self.flags.items()
            table = table.with_columns({n: as_flags(n, table[n], words) for n, words in flags})
        return table.with_declared_levels(levels) if levels else table


class TableProfile(NamedTuple):
    """What admission needs to know of a site's table, or of one of its shards."""

    venn: Venn
    has_unlisted: dict[str, bool]
    n_values: dict[str, int]
    levels: dict[str, tuple[str, ...]]

    @classmethod
    def of(
        cls, table: Table, scope: Scope, comparisons: Comparisons, texts: Sequence[str]
    ) -> "TableProfile":
        """`texts` are the columns that may prove to be nearly all distinct."""
        rows = slice(None) if scope.subset is None else subset_rows(table, scope.subset)
        has_unlisted, n_values, levels = {}, {}, {}
        for name, domain in scope.coded.items():
            column = table[name].take(rows)
            has_unlisted[name] = bool(
                (as_listed(domain, column).missing() > column.missing()).any()
            )
        for name in texts:
            column = table[name].take(slice(None))  # which leaves a large file's column there
            n_values[name], levels[name] = int(np.count_nonzero(~column.missing())), column.levels
        return cls(comparisons.venn(table), has_unlisted, n_values, levels)

    @classmethod
    def joined(cls, shards: Sequence["TableProfile"]) -> "TableProfile":
        first = shards[0]
        if len(shards) == 1:
            return first
        return cls(
            Venn.joined([shard.venn for shard in shards]),
            {name: any(s.has_unlisted[name] for s in shards) for name in first.has_unlisted},
            {name: sum(shard.n_values[name] for shard in shards) for name in first.n_values},
            {n: tuple({v for shard in shards for v in shard.levels[n]}) for n in first.levels},
        )

    def is_distinct(self, name: str) -> bool | None:
        """None if there are too few values to tell."""
        n_values = self.n_values[name]
        return (
            None if n_values < FEWEST_TO_TELL else len(self.levels[name]) >= NEARLY_ALL * n_values
        )


def n_incomplete(table: Table, scope: Scope, names: Sequence[str]) -> int:
    table = scope.view(table)
    return int(np.count_nonzero(~is_complete(table, [name for name in names if name in table])))


def listed_venn(table: Table, study: Study, comparisons: Comparisons) -> Venn:
    """For sets of complete cases, in which a value that the study does not list is a blank."""
    readable = {n: c for n in table.names if isinstance(c := table.stored(n), Column)}
    domains = {name: domain for name in readable if (domain := study.domain(name))}
    listed = {n: as_listed(d, readable[n]) for n, d in domains.items() if d.categories}
    return comparisons.venn(table.with_columns(listed))


def has_small_cell(table: Table, name: str, floor: int) -> bool:
    """Whether some value of a column, or its blanks, has fewer rows here than the floor."""
    sizes = np.unique(table[name].take(slice(None)).values, return_counts=True)[1]
    return bool((sizes < floor).any())
