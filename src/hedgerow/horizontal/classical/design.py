"""Agreeing on the target and the design, in three exchanges.

The first two are the survey. In the third, sites count how the drafted columns divide their rows,
so that any which would single out a few can go before anything is multiplied by them. Only a
lopsided number needs more.
"""

from collections.abc import Mapping
from math import isclose, log

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.data.table import Table
from hedgerow.errors import DataError, ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks
from hedgerow.federation.messages import Array, Message, require
from hedgerow.federation.pipe import MAX_MESSAGE_BYTES
from hedgerow.federation.secure_sum import Form, Integers, Reals
from hedgerow.horizontal.agreeing.columns import Columns, agreed_kinds, describe, kind_of
from hedgerow.horizontal.classical.job import REMEDY, Agreement, ClassicalJob
from hedgerow.horizontal.classical.label_sums import label_sums, require_crowds
from hedgerow.horizontal.classical.survey import Enquiry, Respondent, Search, draft_design
from hedgerow.horizontal.classical.tails import AskClipped, SearchTails, answer_tails, tame
from hedgerow.horizontal.job import CHANGED_TABLE, Census, SiteRows, take_census
from hedgerow.models.classical import screening
from hedgerow.models.classical.design import Design, packed
from hedgerow.models.classical.drafting import Moments
from hedgerow.models.classical.matrix import Matrix
from hedgerow.models.classical.screening import MAX_GRAM_WIDTH
from hedgerow.models.target import Target

_MOST_QUESTIONS = 7  # a search, two enquiries, the draft, two about tails, and the agreement


class Start(Message):
    resumes: bool


class Draft(Message):
    target: Target | None
    design: Design
    flags: tuple[int, ...]  # scaled columns of 0s and 1s
    counts_pairs: bool

    @property
    def n_paired(self) -> int:
        return len(self.paired) if self.counts_pairs else 0

    @property
    def paired(self) -> list[int]:
        """The 0/1 columns."""
        return [*self.flags, *range(len(self.design.scaled), self.design.width)]

    @property
    def forms(self) -> list[Form]:
        n_classes = len(self.target.classes) if self.target else 0
        return [
            Integers((len(self.design.scaled), 2)),  # rows on each side of the mean
            Integers((self.n_paired, self.n_paired), 32),
            Integers((n_classes or 1,)),  # each class's rows, or the events, or labels besides 0
            Reals(4 + n_classes),  # the label's moments, the offsets, and each class's weight
        ]


def agree_on_design(
    job: ClassicalJob,
    sites: CoordinatorChannel,
    hooks: Hooks,
    earlier: Agreement | None = None,
    *,
    reference: bool = False,
) -> Agreement:
    """A resumed job keeps its `earlier` agreement. With `reference`, the design is made fit for
    a Gram matrix: each text column has a reference level, and no 0/1 column nearly repeats."""
    sites.broadcast(Start(resumes=earlier is not None))
    kinds = agreed_kinds(sites.gather(Columns), job.roles.drop)
    for name in job.roles.categorical:
        kind_of(kinds, name)
    if not job.roles.features(list(kinds)):
        raise DataError("No columns are left to learn from.")
    census = take_census(sites)
    if census.rows < (minimum := job.settings.min_samples_leaf):
        raise DataError(f"There are fewer than {minimum} rows to train on. {REMEDY}")
    if earlier is None:
        target, design, moments, merged = draft_design(job, sites, kinds, census.rows, reference)
        pairs = reference and design.width <= MAX_GRAM_WIDTH and minimum > 1
        draft = Draft(target, design, _flags(design, moments), pairs)
        agreement = _settle(sites, draft, census, minimum)
        notes = _notes(design, agreement.design, merged if reference else [], minimum)
        agreement = replace(agreement, notes=notes)
    elif census == earlier.census or hooks.roster_shrank:
        agreement = replace(earlier, census=census)
    else:
        raise DataError(CHANGED_TABLE)
    sites.broadcast(agreement)
    return agreement


def share_design(
    job: ClassicalJob, table: Table, coordinator: SiteChannel
) -> tuple[SiteRows, Agreement]:
    resumes = coordinator.receive(Start).resumes
    coordinator.send(describe(table, job.roles.drop))
    table = packed(table, job.roles.features(table.names))
    rows = SiteRows.agree(job, table, coordinator)
    respondent = None if resumes else Respondent.begin(job, rows, coordinator)
    numbers: set[str] = set()
    for _ in range(_MOST_QUESTIONS):
        asked = coordinator.receive(
            Search, Enquiry, Draft, SearchTails, AskClipped, Agreement, limit=MAX_MESSAGE_BYTES
        )
        if isinstance(asked, Draft | Agreement):
            job.check(table, asked.target, asked.design.features)
        if isinstance(asked, Agreement):
            return rows, asked
        if isinstance(asked, Draft):
            _answer_draft(job, rows, asked, coordinator)
            numbers = {feature.name for feature, _ in asked.design.scaled}
        elif isinstance(asked, SearchTails | AskClipped):
            answer_tails(asked, rows, numbers, coordinator)
        elif respondent and isinstance(asked, Search | Enquiry):
            respondent.answer(asked)
    raise ProtocolError("The coordinator asked more about the columns than a design needs.")


def _flags(design: Design, moments: Mapping[str, Moments]) -> tuple[int, ...]:
    sums = [moments[feature.name] for feature, _ in design.scaled]
    return tuple(at for at, its in enumerate(sums) if isclose(its.total, its.squares))


def _settle(sites: CoordinatorChannel, draft: Draft, census: Census, minimum: int) -> Agreement:
    sites.broadcast(draft)
    sides, together, label_rows, sums = sites.total(*draft.forms)
    label, (offsets, *class_totals) = Moments(*sums[:3]), map(float, sums[3:])
    require(label.weight > 0, "the sites' sums do not add up")
    if draft.target:
        require_crowds(draft.target, label_rows, minimum)
    design = _screened(sites, draft, sides, together, census.rows, minimum)
    if not design.width and minimum > 1:
        raise DataError(f"Every column is constant, or rests on under {minimum} rows. {REMEDY}")
    offset = offsets / float(label.weight)
    is_count = bool(draft.target and draft.target.task == "poisson")
    return Agreement(
        census=census,
        target=draft.target,
        design=design,
        notes=(),
        flags=tuple(draft.design.scaled[at][0].name for at in draft.flags),
        weight=float(label.weight),
        class_totals=tuple(class_totals),
        label_mean=label.mean,
        label_deviation=label.deviation,
        mean_offset=log(max(offset, 1e-300)) if is_count else offset,
        has_thin_pair=(
            _has_thin_pair(draft, design, together, census.rows, minimum)
            if draft.counts_pairs
            else UNSET
        ),
    )


def _screened(
    sites: CoordinatorChannel,
    draft: Draft,
    sides: Array,
    together: Array,
    n_rows: int,
    minimum: int,
) -> Design:
    unwanted = np.zeros(draft.design.width, bool)
    unwanted[: len(sides)] = [min(its) < screening.crowd(minimum, sum(its)) for its in sides]
    lopsided = sorted(set(np.flatnonzero(unwanted).tolist()) - set(draft.flags))
    design, constant = tame(sites, draft.design, lopsided, minimum)
    unwanted[lopsided] = np.isin(lopsided, constant)
    if draft.counts_pairs:
        unwanted[draft.paired] |= screening.near_copies(together, n_rows, minimum)
    return screening.without_columns(design, unwanted)


def _has_thin_pair(
    draft: Draft, design: Design, together: Array, n_rows: int, minimum: int
) -> bool:
    columns, wanted = [draft.design.columns[at] for at in draft.paired], set(design.columns)
    kept = [at for at, column in enumerate(columns) if column in wanted]
    owners = [columns[at][0].name for at in kept]
    return screening.has_thin_pair(together[kept][:, kept], owners, n_rows, minimum)


def _notes(draft: Design, design: Design, merged: list[str], minimum: int) -> tuple[str, ...]:
    changes = {
        "Left out, as constant or resting on too few rows": screening.left_out(draft, design),
        "Clipped, since a few extreme values would expose their rows": [
            feature.name for feature, term in design.scaled if term.clip
        ],
        "Blanks or rare levels are too few for a column, and count as the mean or the commonest "
        "level, in": merged,
    }
    remedy = f" The minimum is {minimum} rows: see min_samples_leaf (--min-leaf)." * (minimum > 1)
    return tuple(
        f"{what}: {screening.listed(its)}.{remedy}" for what, its in changes.items() if its
    )


def _answer_draft(
    job: ClassicalJob, rows: SiteRows, draft: Draft, coordinator: SiteChannel
) -> None:
    table, design, weights = rows.training_table, draft.design, rows.weights[rows.training]
    columns = [feature.encode(table[feature.name]) for feature, _ in design.scaled]
    centres = [np.float64(term.centre) for _, term in design.scaled]
    sides = [
        (np.count_nonzero(values < centre), np.count_nonzero(values > centre))
        for values, centre in zip(columns, centres, strict=True)
    ]
    together = np.empty((0, 0))
    if draft.counts_pairs:
        is_sound = all(0 <= at < len(columns) for at in draft.flags)
        require(is_sound and draft.n_paired <= MAX_GRAM_WIDTH, "there are no such columns")
        flags = np.array([columns[at] == 1 for at in draft.flags], float)
        flags = flags.reshape(len(draft.flags), table.n_rows)
        together = Matrix(flags, *design.indicators(table)).gram(np.ones(table.n_rows))
    values = [sides, together, *label_sums(job, draft.target, table, weights)]
    coordinator.contribute(*zip(draft.forms, values, strict=True))
