"""Balance under propensity weights: Table 1 by treatment, before and after, and the overlap."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from hedgerow.data.roles import without
from hedgerow.data.table import Table, format_value
from hedgerow.data.write import as_frame
from hedgerow.disclosure import tables
from hedgerow.disclosure.floor import RowCounts
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message
from hedgerow.federation.query import HiddenAggregator, in_lockstep
from hedgerow.models.glm.cases import KNOWN_WEIGHTS, Cases
from hedgerow.protocols.horizontal.blanks import Standing, complete_cases
from hedgerow.protocols.horizontal.setup.columns import agree_on_columns, share_columns
from hedgerow.protocols.horizontal.weighting import Weighted, WeightedJob, Weighting
from hedgerow.statistics.statistic import as_text
from hedgerow.statistics.table_one import GroupSummaries, TableOne

_BINS = 20  # of propensities
_FIGURES = [
    f"{figure}_{when}"
    for when in ("before", "after")
    for figure in ("control", "treated", "difference")
]


class Band(msgspec.Struct, frozen=True):
    """The rows of each arm whose propensity lies from `low` to `high`."""

    low: float
    high: float
    control: int
    treated: int


class Balance(Message):
    """The result of `hedgerow.balance`. It prints as a table.

    Attributes
    ----------
    before, after : TableOne
        Each column in the controls and then in the treated, without and with the weights.
    overlap : list of Band
        Each arm's histogram of propensities, in bands that have the floor's rows of both.
    cases : Cases
        The rows that were excluded for blanks, and which weights these are.
    """

    before: TableOne
    after: TableOne
    overlap: list[Band]
    cases: Cases

    def __post_init__(self) -> None:
        before, after = (
            [[(n, *c.shares) for n, c in arm.columns.items()] for arm in table.groups.values()]
            for table in (self.before, self.after)
        )
        if before != after or len(before) != 2:
            raise ValueError("The tables do not have the same two arms and the same lines")

    def __repr__(self) -> str:
        return as_text(self.lines(), [as_text(self.overlap_lines(), self.notes)])

    @property
    def effective_rows(self) -> dict[str, float | None]:
        """Each arm's effective sample size under the weights."""
        return {name: arm.effective_rows for name, arm in self.after.groups.items()}

    @property
    def notes(self) -> list[str]:
        own = [note for note in self.cases.remarks if note != KNOWN_WEIGHTS]  # it has no intervals
        return [*own, *dict.fromkeys([*self.before.notes, *self.after.notes])]

    def long_form(self) -> dict[str, list[Any]]:
        """A row for each number or category: its mean or share in each arm, and the standardised
        difference. What is withheld is None."""
        rows = [(*old, *new[2:]) for old, new in zip(*map(_rows, self._tables), strict=True)]
        fields = ["column", "level", *_FIGURES]
        return {field: [row[at] for row in rows] for at, field in enumerate(fields)}

    def to_frame(self) -> Any:
        return as_frame(self.long_form())

    def lines(self) -> list[list[str]]:
        """The header and then each row, as text, with a star where a figure is withheld."""
        arms, groups = list(self.after.groups), self.after.groups.values()
        lines = [
            [self.after.by, *arms, "difference", *(f"{a}, weighted" for a in arms), "difference"]
        ]
        effective = (f"{arm.effective_rows or 0:,.0f}" for arm in groups)
        lines.append(["(effective) rows", *(f"{arm.rows:,}" for arm in groups), "", *effective, ""])
        for name, level, *figures in zip(*self.long_form().values(), strict=True):
            forms = [".4g" if level is None else ".1%"] * 2 + [".3f"]
            cells = (
                "*" if x is None else format(x, f) for x, f in zip(figures, forms * 2, strict=True)
            )
            lines.append([name if level is None else f"{name}: {level}", *cells])
        return lines

    def overlap_lines(self) -> list[list[str]]:
        bands = (
            [f"{b.low:g} to {b.high:g}", f"{b.control:,}", f"{b.treated:,}"] for b in self.overlap
        )
        return [["propensity", *self.after.groups], *bands]

    @property
    def _tables(self) -> tuple[TableOne, TableOne]:
        return self.before, self.after


def _rows(table: TableOne) -> Iterator[tuple[Any, ...]]:
    controls, treated = (arm.columns for arm in table.groups.values())
    for (name, base), column in zip(controls.items(), treated.values(), strict=True):
        for level, share in column.shares.items():
            yield name, level, base.shares[level], share, column.differences.get(level)
        if not column.shares:
            yield name, None, base.mean, column.mean, column.difference


class _ColumnsJob(Job, kw_only=True):
    columns: tuple[str, ...] = ()  # besides the propensity model's

    @property
    def named_features(self) -> Sequence[str]:
        return self.columns

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands("stats", self.columns)


class BalanceJob(WeightedJob, _ColumnsJob, kw_only=True):
    weighting: Weighting
    # Each site sets these, as it admits the job.
    standing: Standing = "near"
    declared_groups: tuple[str, ...] = ()


def coordinate(job: BalanceJob, sites: CoordinatorChannel, hooks: Hooks) -> Balance:
    agree_on_columns(sites, ())
    return sites.conclusion(Balance)


def serve(job: BalanceJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    weighting, names = job.weighting, [*job.weighting.columns, *job.columns]
    kinds = share_columns(coordinator, table.without(*without(table.names, names)), ())
    complete = job.complete_columns(table.names)
    table, cases = complete_cases(table, complete, weighting.blanks, job.standing, coordinator)
    weighted, treatment = weighting.weigh(table, coordinator), weighting.treatment
    arms = {treatment.name: tuple(map(format_value, treatment.classes))}
    table = table.with_declared_levels({**table.metadata.levels, **arms})
    summaries = GroupSummaries(treatment.name, None, tuple(names)).at_site(
        job.declared_groups, is_subset=bool(job.subset or cases.excluded)
    )
    before, after, overlap = in_lockstep(
        coordinator,
        lambda channel: summaries.summarise(table, kinds, channel, (), None),
        lambda channel: summaries.summarise(table, kinds, channel, (), weighted.weights),
        lambda channel: _overlap(table, weighted, channel),
    )
    cases = msgspec.structs.replace(cases, weights=weighted.description)
    coordinator.conclude(Balance(before, after, overlap, cases))


def _overlap(table: Table, weighted: Weighted, coordinator: SiteChannel) -> list[Band]:
    """Its counts have a cross-tabulation's noise, since two models' bands may differ by a row."""
    bins, arms = (
        (weighted.propensities * _BINS).astype(np.intp),
        weighted.is_treated.astype(np.intp),
    )
    own = np.bincount(2 * bins + arms, minlength=2 * _BINS).reshape(-1, 2)
    below = HiddenAggregator(coordinator).ask(RowCounts(own)).cumsum(axis=0)
    edges, taken = [0], 0
    for edge, sizes in enumerate(below, 1):
        if min(*sizes - taken, *below[-1] - sizes) >= coordinator.floor.rows:
            edges, taken = [*edges, edge], sizes
    bands = tables.Levels("a", [""] * len(edges), np.searchsorted(edges[1:], bins, "right"), [], [])
    (counts,) = tables.tabulate(
        coordinator, table, [(bands, tables.Levels("b", ["", ""], arms, [], []))]
    )
    return [
        Band(low / _BINS, high / _BINS, *sizes)
        for low, high, sizes in zip(edges, [*edges[1:], _BINS], counts.shown.tolist(), strict=True)
    ]
