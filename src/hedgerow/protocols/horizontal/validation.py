"""Intervals, calibration and curves over all the sites' rows, overall and by group.

The sites work them out from hidden totals, and the coordinator gets only the result.

No cell under the floor follows by subtraction, because all the tables share one nested set of
edges. The AUC's bands are found without labels. The decision curve keeps those of their edges that
leave the floor's cases and non-cases between them, and the calibration curve keeps some of those.
Each group keeps some of the last group's, such that it and all later groups together do likewise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.deriving import subset_columns
from hedgerow.data.fingerprint import mix_each, salt, uniform
from hedgerow.data.roles import Fold, without
from hedgerow.data.table import Table
from hedgerow.disclosure.cells import KEY_BITS, counted_values, counter, search, varies
from hedgerow.disclosure.floor import RowCounts, merge_neighbours, require_rows
from hedgerow.disclosure.groups import require_apart
from hedgerow.disclosure.perturbation import blurred_terms, blurs_metrics, noise_deviations
from hedgerow.disclosure.tables import Levels, find_levels, too_few_levels
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.messages import Message
from hedgerow.federation.query import HiddenAggregator, Sum, hidden_sum, in_lockstep
from hedgerow.federation.secure_sum import Reals
from hedgerow.models import validation
from hedgerow.models.target import Target
from hedgerow.models.trees.binning import Cells, sorted_keys
from hedgerow.models.validation import Floats, Indices, Outcome, Pool, Ranks, Scored
from hedgerow.models.validation_tables import Validation

Keys = NDArray[np.uint64]
MOST_GROUPS, MOST_CLASSES = 32, 20
_EXACTLY_RANKED = 20_000
_MOST_BANDS = 2000  # which keeps KS within about 0.001 in large tables
_LARGEST_SUM = 1e56
_FINELY_BLURRED = 400  # rows; fewer get the same noise on a sum, so more on each term


class Detail(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What an evaluation is to give beyond the plain metrics."""

    by: str | None = None
    curves: bool = False  # and, of many classes, the figures of each
    entry: str | None = None
    # Each site fills these in from its study and its table.
    declared_groups: tuple[str, ...] = ()
    has_people: bool = False
    by_site: bool = False  # if `by` is "site", and there is no such column


class Shown(Message):
    """Whether a site that was left out of training may have figures of its own."""

    is_shown: bool


class Validated(Message):
    result: Validation


class Bands(NamedTuple):
    """Bands of scores that reach the floor, each a run of finer cells. No label goes into them."""

    cells: Cells
    band_of_cell: NDArray[np.intp]
    cell_of_row: NDArray[np.intp]

    @classmethod
    def find(cls, coordinator: SiteChannel, scores: Floats) -> "Bands":
        is_own = _is_own(coordinator)

        def fewest(cells: Cells) -> int:
            n_rows = cells.sizes.sum()
            if is_own and n_rows <= _EXACTLY_RANKED:
                return 1
            return max(coordinator.floor.rows, ceil(n_rows / _MOST_BANDS))

        def is_worth_refining(_number: int, cells: Cells) -> NDArray[np.bool_]:
            return cells.sizes >= max(fewest(cells), 2)

        own = counted_values(coordinator, scores)
        groups = counter([[own, scores[len(own) :]]])
        (cells,) = search(coordinator, 1, groups, is_worth_refining, 0 if is_own else KEY_BITS)
        order = np.argsort(scores.astype(np.float32))  # as the keys are
        cell_of_row = np.empty(len(scores), np.intp)
        cell_of_row[order] = cells.low.searchsorted(sorted_keys(scores), "right") - 1
        return cls(cells, merge_neighbours(cells.counts[:, 0], fewest(cells)), cell_of_row)

    def ranks(self, predict: Callable[[Floats], Floats] = lambda scores: scores) -> Ranks:
        sizes, (least, greatest) = self.cells.sizes, self.cells.value_ranges()
        below, firsts = validation.running(sizes), np.flatnonzero(np.diff(self.band_of_cell)) + 1
        thresholds = predict((greatest[firsts - 1] + least[firsts]) / 2)
        edges = below[[0, *firsts, -1]]
        ranks = Ranks((below[1:] - sizes / 2)[self.cell_of_row], edges, thresholds)
        return ranks.evenly(validation.MOST_BINS) if len(firsts) >= validation.MOST_BINS else ranks


class Groups(NamedTuple):
    names: Sequence[str]  # the largest first
    codes: Indices

    @classmethod
    def agree(
        cls,
        coordinator: SiteChannel,
        table: Table,
        detail: Detail,
        target: Target,
        levels: Levels | None,
    ) -> "Groups":
        """Every row is in one, and each has the floor's rows of each outcome."""
        floor, labels = coordinator.floor, target.labels(table)
        if (by := detail.by) is None or levels is None:
            return cls((), np.zeros(table.n_rows, np.int64))
        n_levels = len(names := levels.labels)
        coordinator.notes += levels.notes
        counts, sizes = HiddenAggregator(coordinator).ask_all(
            RowCounts(_outcome_counts(coordinator, target, labels, levels.codes, n_levels)),
            Sum(np.bincount(levels.codes, minlength=n_levels)),
        )
        # Left out, small groups would be the whole less the others.
        into = np.arange(n_levels)
        if (is_merged := _withheld(counts, floor.rows)).any():
            into[is_merged] = first = int(is_merged.argmax())
            names[first] = " or ".join(names[at] for at in np.flatnonzero(is_merged))
            coordinator.notes.append(
                f"The group {names[first]!r} is merged, to have {floor.rows} rows of each outcome."
            )
        order = np.argsort(-np.bincount(into, sizes, n_levels), kind="stable")
        codes, n_groups = np.argsort(order)[into][levels.codes], len(set(into))
        what, remedy = f"Each outcome in two or more groups of {by!r}", "Use broader groups"
        require_rows(floor, floor.rows * (n_groups > 1), what, remedy)
        members = [codes == at for at in range(n_groups)]
        declared = [*detail.declared_groups, *sorted(subset_columns(table))]
        require_apart(coordinator, table, by, declared, members)
        if floor.binds and not (target.classes or target.event):
            are_varied = varies(coordinator, [labels[rows] for rows in members])
            what = f"In each group of {by!r}, the labels that differ from the commonest"
            require_rows(floor, floor.rows * all(are_varied), what, remedy)
        return cls([names[at] for at in order[:n_groups]], codes)


def find_parts(
    coordinator: SiteChannel, table: Table, by: str | None, names_sites: bool
) -> Levels | None:
    """The groups of `by`, or else the sites if they are to have figures of their own."""
    if by is None:
        own = np.full(table.n_rows, coordinator.names.index(coordinator.name))
        return Levels("site", list(coordinator.names), own, [], []) if names_sites else None
    if not (found := find_levels(coordinator, table, {by: table[by].kind})):
        raise too_few_levels(by, coordinator.floor, "give groups")
    if len(found[by].labels) > MOST_GROUPS:
        raise DataError(f"{by!r} has more than {MOST_GROUPS} groups. Derive broader ones.")
    return found[by]


def is_shown(coordinator: SiteChannel, table: Table, target: Target, fold: Fold | None) -> bool:
    """Whether a fold of sites may have figures: the total less the other folds shows the rest."""
    if not (fold and fold.by_site and coordinator.floor.binds):
        return True
    n_folds, floor = min(fold.count, len(coordinator.names)), coordinator.floor.rows
    codes = np.full(table.n_rows, coordinator.names.index(coordinator.name) % n_folds)
    own = _outcome_counts(coordinator, target, target.labels(table), codes, n_folds)
    counts = HiddenAggregator(coordinator).ask(RowCounts(own))
    return fold.index < n_folds and not _withheld(counts, floor)[fold.index]


def _withheld(counts: Indices, floor: int) -> NDArray[np.bool_]:
    """The lines that have a small count, and the next smallest until together they have none."""
    chosen = counts.min(axis=1) < floor
    for smallest in np.argsort(counts.sum(axis=1), kind="stable"):
        chosen[smallest] |= chosen.any() and counts[chosen].sum(axis=0).min() < floor
    return np.asarray(chosen)


def _outcome_counts(
    coordinator: SiteChannel, target: Target, labels: Floats, codes: Indices, n_codes: int
) -> Indices:
    """(codes, kinds) of what must reach the floor: each class, events, or labels other than 0."""
    kinds: Any = 0
    n_kinds = 1
    if coordinator.floor.binds and target.classes:
        kinds, n_kinds = labels.astype(np.int64), len(target.classes)
    elif coordinator.floor.binds:
        codes = codes[(labels[:, 1] if target.event else labels) != 0]
    return np.bincount(codes * n_kinds + kinds, minlength=n_codes * n_kinds).reshape(n_codes, -1)


class SitesPool(Pool):
    """The sums of one set of rows, as hidden totals."""

    def __init__(
        self, coordinator: SiteChannel, units: Keys, n_rows: int, has_people: bool, is_rough: bool
    ) -> None:
        super().__init__(units if has_people else None)
        self._coordinator, self._n_rows, self._is_rough = coordinator, n_rows, is_rough
        self.is_coarse = blurs_metrics(coordinator.floor)
        # Draws that two sets shared would cancel, since their noise differs in size.
        self._keys = units ^ salt("validation", n_rows)
        self._person_keys = np.unique(self._keys) if has_people else self._keys

    def total(self, own: Any) -> Floats:
        """All are undefined if one is too large, since that is no reason to give no figure."""
        is_wild = not (np.abs(own := np.asarray(own, float)) < _LARGEST_SUM).all()
        values = [is_wild, *(np.zeros_like(own) if is_wild else own).tolist()]
        n_wild, *totals = self._coordinator.hidden_total((Reals(len(values)), values))[0]
        return np.array(totals, float) * (np.nan if n_wild else 1)

    def counts(self, own: Indices) -> Indices:
        return np.asarray(hidden_sum(self._coordinator, own, 32))

    def blurred(self, terms: NDArray[Any], by_person: bool = False) -> NDArray[Any]:
        if not self.is_coarse or terms.dtype == bool:
            return terms
        keys = self._person_keys if by_person else self._keys
        noise = blurred_terms(self._coordinator.floor, terms, keys) - terms
        return np.asarray(terms + noise * max(1, _FINELY_BLURRED / self._n_rows))

    def noise(self, *shape: int) -> Indices:
        """Keyed on the rows' secrets, so that it is the same in every job on these rows."""
        if not self._is_rough:
            return super().noise(*shape)
        key = hidden_sum(self._coordinator, (mix_each(self._keys) >> np.uint64(32)).sum())
        draws = uniform(np.arange(np.prod(shape), dtype=np.uint64), salt(int(key), len(shape)))
        most = _most_noise(self._coordinator)
        return (draws * (2 * most + 1)).astype(np.int64).reshape(shape) - most


class Sets:
    """All the rows, and then each group's. `is_part` says that the sites have other rows too."""

    def __init__(
        self, coordinator: SiteChannel, detail: Detail, groups: Groups, units: Keys, is_part: bool
    ) -> None:
        self._coordinator, self._detail, self._names = coordinator, detail, [None, *groups.names]
        self._codes, self._units, self._chosen = groups.codes, units, list[Any]()
        own = np.bincount(groups.codes, minlength=len(groups.names))[: len(groups.names)]
        self._sizes = hidden_sum(coordinator, np.append(len(units), own)).tolist()
        self._fewest = 0 if _is_own(coordinator) else coordinator.floor.rows
        # Another job, on more rows or on another grouping, may have curves with the same edges.
        has_others = bool(without(detail.declared_groups, [detail.by or ""]))
        are_rivalled = [is_part, *[is_part or has_others] * len(own)]
        self._are_rough = [coordinator.floor.protects_rows and each for each in are_rivalled]
        if detail.curves and any(self._are_rough):
            coordinator.notes.append(
                f"The counts behind the curves{' of the groups' * (not is_part)} are off by a few "
                "rows, or the curves of other sets of rows could be subtracted from them."
            )

    def measure(self, rows: Scored, target: Target, bands: Bands | None) -> Validation:
        """`bands` are those that two classes already have."""
        coordinator, has_curves, loss = self._coordinator, self._detail.curves, rows.loss
        ranks = bands and bands.ranks(lambda scores: loss.predict(scores[None])[:, 1])
        if self._detail.has_people or target.event:  # shards must not cut people or pairs apart
            rows = rows.mapped(coordinator.together)
            self._codes, self._units = coordinator.together(self._codes, self._units)
            ranks = ranks and ranks._replace(midranks=coordinator.together(ranks.midranks)[0])
        members = (np.flatnonzero(self._codes == at) for at in range(len(self._names) - 1))
        self._chosen = [slice(None), *members]

        def means(at: int, pool: Pool) -> Validation:
            return Validation(validation.mean_figures(rows.take(self._chosen[at]), pool))

        parts = self._each(means)
        if outcome := rows.outcome():
            if has_curves and not ranks:
                ranks = Bands.find(coordinator, rows.scores[0]).ranks()
            parts += self._calibrate(outcome, ranks, has_accuracy=bands is not None)
        elif has_curves and len(target.classes) > MOST_CLASSES:
            coordinator.notes.append(f"Over {MOST_CLASSES} classes have no figures of their own.")
        elif has_curves:
            for number, name in enumerate(target.classes):
                outcome = rows.outcome(number)
                assert outcome
                found = self._calibrate(outcome, Bands.find(coordinator, outcome.expected).ranks())
                parts += [_marked(part, outcome=str(name)) for part in found]
        return Validation(*map(_joined, zip(*map(_tables, parts), strict=True)))

    def _each(self, work: Callable[[int, Pool], Validation]) -> list[Validation]:
        """The sets share their round trips."""

        def task(at: int, channel: SiteChannel) -> Validation:
            traits = self._sizes[at], self._detail.has_people, self._are_rough[at]
            pool = SitesPool(channel, self._units[self._chosen[at]], *traits)
            return _marked(work(at, pool), group=self._names[at])

        first, *others = (partial(task, at) for at in range(len(self._names)))
        return (
            in_lockstep(self._coordinator, first, *others) if others else [first(self._coordinator)]
        )

    def _calibrate(
        self, outcome: Outcome, ranks: Ranks | None, has_accuracy: bool = False
    ) -> list[Validation]:
        is_thin = outcome.link == "log" and self._are_few_censored(outcome.observed)
        has_curves = self._detail.curves and not is_thin
        if ranks:
            bins = ranks.bins()
            sizes, wide = self._edges_by_rows(ranks, bins, outcome.expected <= 0.5, has_accuracy)
            if has_curves:
                below, narrow = self._edges_by_outcomes(ranks, bins, outcome.observed, wide)

        def work(at: int, pool: Pool) -> Validation:
            own = outcome.take(chosen := self._chosen[at])
            places = ranks.among(chosen, bins, sizes[at]) if ranks and at else ranks
            figures = validation.outcome_figures(own, places, pool, wide[at] if places else None)
            if is_thin or self._are_rough[at]:
                figures = [figure for figure in figures if figure.metric != "events"]
            if not (places and has_curves):
                return Validation(figures)
            curves = validation.curves(own, places.at(narrow[at]), below[at, narrow[at]], pool)
            return Validation(figures, *curves)

        return self._each(work)

    def _are_few_censored(self, events: NDArray[Any]) -> bool:
        coordinator = self._coordinator
        if events.dtype != bool or not coordinator.floor.binds:
            return False
        own = [np.count_nonzero(~events[chosen]) for chosen in self._chosen]
        censored = HiddenAggregator(coordinator).ask(RowCounts(own))
        if are_few := bool(((censored > 0) & (censored < self._fewest)).any()):
            coordinator.notes.append(
                "Few rows are censored, so no curve or count shows the events."
            )
        return are_few

    def _edges_by_rows(
        self, ranks: Ranks, bins: Indices, is_low: NDArray[np.bool_], has_accuracy: bool
    ) -> tuple[Indices, list[Indices]]:
        """Each set's rows below each edge, and the edges at which sites may count its labels."""
        own = [ranks.own_counts(is_low[chosen], bins[chosen]) for chosen in self._chosen]
        hidden = HiddenAggregator(self._coordinator)
        counts, sizes = hidden.ask_all(RowCounts(np.array(own)), Sum(np.sum(own, axis=2), 32))
        below = validation.running(counts.sum(axis=2).T).T[:, :, None]
        # The accuracy is a count at a risk of one half, so no edge may be a few rows from there.
        gaps = np.abs(_with_rest(below - counts[:, :, 1].sum(axis=1)[:, None, None]))
        is_near: Any = ((gaps > 0) & (gaps < self._fewest)).any(axis=2) & has_accuracy
        allowed = [np.flatnonzero(~near) for near in is_near]
        return validation.running(sizes.T).T, _nested(below, max(self._fewest, 1), allowed)

    def _edges_by_outcomes(
        self, ranks: Ranks, bins: Indices, observed: NDArray[Any], wide: Sequence[Indices]
    ) -> tuple[Indices, list[Indices]]:
        """Each set's running counts, which hold at its `wide` edges, and the edges to show."""
        own = np.zeros((len(wide), len(ranks.edges) - 1, 2), np.int64)
        for counts, chosen, edges in zip(own, self._chosen, wide, strict=True):
            fine = ranks.own_counts(observed[chosen] != 0, bins[chosen])
            counts[edges[:-1]] = np.add.reduceat(fine, edges[:-1])
        totals = HiddenAggregator(self._coordinator).ask_all(Sum(own, 32), RowCounts(own))
        below, counted = (np.array(list(map(validation.running, each))) for each in totals)
        counted = counted if observed.dtype == bool else counted[:, :, 1:]  # amounts other than 0
        margins = 2 * _most_noise(self._coordinator) * np.array(self._are_rough)
        return below, _nested(counted, self._fewest + margins, wide)


def _nested(below: Indices, fewest: Any, allowed: Sequence[Indices]) -> list[Indices]:
    """From (sets, edges, kinds) running counts, the edges that each set keeps."""
    kept, found = np.arange(below.shape[1]), []
    for counts, least, edges in zip(
        _with_rest(below), np.resize(fewest, len(below)), allowed, strict=True
    ):
        edges = np.union1d(np.intersect1d(kept, edges), kept[[0, -1]])
        found.append(kept := validation.merged_edges(counts, least, edges))
    return found


def _with_rest(counts: Indices) -> Indices:
    """Beside each group's counts, those of all later groups together."""
    rest = counts[0] - np.cumsum(counts[1:], axis=0)
    return np.concatenate([counts, np.concatenate([counts[:1], rest])], axis=2)


def _is_own(coordinator: SiteChannel) -> bool:
    """Whether there is nobody to hide the rows from."""
    return len(coordinator.names) == 1 and not coordinator.floor.binds


def _most_noise(coordinator: SiteChannel) -> int:
    return ceil(2 * noise_deviations(coordinator.floor)[0])


def _tables(result: Validation) -> tuple[list[Any], ...]:
    return result.figures, result.calibration_curve, result.decision_curve


def _marked(result: Validation, **place: Any) -> Validation:
    return Validation(*([replace(row, **place) for row in rows] for rows in _tables(result)))


def _joined(tables: Sequence[list[Any]]) -> list[Any]:
    rows = [row for table in tables for row in table]
    return sorted(rows, key=lambda row: (row.group is not None, row.group or ""))
