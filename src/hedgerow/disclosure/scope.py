"""The rows and columns that a site gives a job, and what it must find out to choose them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hedgerow.data.deriving import as_listed, subset_columns, subset_rows
from hedgerow.data.encoding import as_flags
from hedgerow.data.schema import Domain
from hedgerow.data.table import Column, Table
from hedgerow.disclosure.draws import with_units
from hedgerow.disclosure.sets import Comparisons, Venn

NEARLY_ALL = 0.9  # of a text column's values are distinct, if it holds such things as names
FEWEST_TO_TELL = 20  # values at a site


@dataclass(frozen=True)
class Scope:
    keys: Sequence[str] = ()  # the columns that key the draws of rows
    subset: str | None = None
    left_out: Sequence[str] = ()
    listed: Mapping[str, Domain] = field(
        default_factory=dict
    )  # the job's columns that the study lists
    is_private: bool = False
    flags: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # as the sites agreed

    @property
    def coded(self) -> dict[str, Domain]:
        return {name: its for name, its in self.listed.items() if its.categories}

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
                name: Column(its.kind, its.values[chosen], its.levels)
                for name, its in stored.items()
                if isinstance(its, Column)
            }
        )

    def apply(self, table: Table, secret: bytes, site: str, first_row: int = 0) -> Table:
        """The job's table. A row has the same unit in every subset."""
        return self.view(with_units(table, secret, site, self.keys, first_row))

    def view(self, table: Table) -> Table:
        table = self.rows(table).without(*self.left_out)
        levels = {name: its.names for name, its in self.listed.items()}
        if not self.is_private:
            listed = {n: as_listed(its, table[n]) for n, its in self.coded.items() if n in table}
            table = table.with_columns(listed) if listed else table
        if self.flags:
            flags = self.flags.items()
            table = table.with_columns({n: as_flags(n, table[n], words) for n, words in flags})
        return table.with_declared_levels(levels) if levels else table


class Survey(NamedTuple):
    """Of a site's table, or of one of its shards."""

    venn: Venn
    has_unlisted: dict[str, bool]
    n_values: dict[str, int]
    levels: dict[str, tuple[str, ...]]

    @classmethod
    def of(
        cls, table: Table, scope: Scope, comparisons: Comparisons, texts: Sequence[str]
    ) -> "Survey":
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
    def joined(cls, shards: Sequence["Survey"]) -> "Survey":
        first = shards[0]
        if len(shards) == 1:
            return first
        return cls(
            Venn.joined([its.venn for its in shards]),
            {name: any(its.has_unlisted[name] for its in shards) for name in first.has_unlisted},
            {name: sum(its.n_values[name] for its in shards) for name in first.n_values},
            {n: tuple({v for its in shards for v in its.levels[n]}) for n in first.levels},
        )

    def is_distinct(self, name: str) -> bool | None:
        """None if there are too few values to tell."""
        n_values = self.n_values[name]
        return (
            None if n_values < FEWEST_TO_TELL else len(self.levels[name]) >= NEARLY_ALL * n_values
        )


def has_small_cell(table: Table, name: str, floor: int) -> bool:
    """Whether some value of a column, or its blanks, has fewer rows here than the floor."""
    sizes = np.unique(table[name].take(slice(None)).values, return_counts=True)[1]
    return bool((sizes < floor).any())
