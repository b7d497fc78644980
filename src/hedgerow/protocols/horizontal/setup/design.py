"""The set-up of a regression, k-means, an SVM or a perceptron: its target and its design.

The census, the columns' kinds and the target are agreed as for trees. The sites work the rest out
from hidden totals, and the coordinator learns only the `Agreement`, in which no column rests on
fewer rows than the floor.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from math import frexp, ldexp, log
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from hedgerow.data.fingerprint import mix_each, salt, uniform
from hedgerow.data.roles import numbers
from hedgerow.data.table import Kind, Table, fold
from hedgerow.disclosure import basis
from hedgerow.disclosure.floor import EffectiveRows, effective_rows, require_rows
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import USUAL_FLOOR, Floor
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.query import HiddenAggregator, in_lockstep
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.design import Design, Floats, Moments, with_contiguous_columns
from hedgerow.models.glm.screening import left_out, listed, min_varying_rows
from hedgerow.models.losses import loss_for
from hedgerow.models.settings import LinearSettings, SVMSettings
from hedgerow.models.target import Target
from hedgerow.protocols.horizontal.cox import Timing
from hedgerow.protocols.horizontal.event_times import follow_up
from hedgerow.protocols.horizontal.job import CHANGED_TABLE, Census, SiteRows, take_census
from hedgerow.protocols.horizontal.parametric import Agreement, ClassicalJob, ExactSums, JointSeed
from hedgerow.protocols.horizontal.setup import leverage
from hedgerow.protocols.horizontal.setup.columns import (
    Columns,
    agreed_kinds,
    checked_kinds,
    describe,
    feature_kinds,
    kind_of,
)
from hedgerow.protocols.horizontal.setup.formula import FormulaFit
from hedgerow.protocols.horizontal.setup.history import History
from hedgerow.protocols.horizontal.setup.screening import (
    MOST_ROUNDS,
    PooledDesign,
    PooledRows,
    fit_pooled_design,
    without_high_leverage,
    without_near_collinear,
)
from hedgerow.protocols.horizontal.setup.target import (
    agree_on_target,
    require_floor,
    require_validation_floor,
)

ROWS_PER_COLUMN = 5
_ROWS_IN_LBFGS = 10
_WEIGHTED_IN_NEWTON, _WEIGHTED_IN_LBFGS = 4, 30  # rows of the smallest class, for each column
_WEIGHT_NOISE = 0.25  # two uniform draws of this width have a deviation of a tenth
_REMEDY = "Bring more rows, or lower min_samples_leaf (--min-leaf) if the sites' policies allow."
_NOISY_WEIGHTS = (
    "Rows are held back in blocks, so the others train under secretly jittered weights: exact fits "
    "with and without a block could differ by one row. Estimates move by about a tenth of their "
    "standard errors. A fit that holds no block back is exact."
)


class Start(Message):
    kinds: dict[str, Kind]
    earlier: Agreement | None  # of a job that resumes


def agree_on_design(
    job: ClassicalJob,
    sites: CoordinatorChannel,
    hooks: Hooks,
    earlier: Agreement | None = None,
) -> Agreement:
    """The coordinator's side. A resumed job keeps its `earlier` agreement, except where the floor
    binds: a checkpoint is not trusted with the design, so the same sites work it out again."""
    kinds = agreed_kinds(sites.gather(Columns), job.roles.drop)
    if not job.formula:
        feature_kinds(job.roles, kinds)
    kept = None if sites.floor.binds and not hooks.roster_shrank else earlier
    for _ in range(1 + (sites.floor.binds and job.holds_blocks_back)):  # those of `SiteRows.agree`
        sites.carry_hidden_total()
    sites.broadcast(Start(kinds, kept))  # beside the census's total, to save round trips
    census = take_census(sites)
    if earlier and census != earlier.census and not hooks.roster_shrank:
        raise DataError(CHANGED_TABLE)
    if kept:
        return replace(kept, census=census)
    if not job.formula:
        agreement = basis.assist(sites, Agreement, MOST_ROUNDS, lambda _: None)
    else:
        agreement = leverage.assist(sites, Agreement)
    require(agreement.census == census and agreement.weight > 0, "the sums do not add up")
    return agreement


def share_design(
    job: ClassicalJob, table: Table, coordinator: SiteChannel, vault: Vault | None = None
) -> tuple[SiteRows, Agreement]:
    """A site's side. A formula's terms are recorded in its `vault`."""
    coordinator.send(own := describe(job.used_part(table), job.roles.drop))
    table = with_contiguous_columns(table, job.roles.features(table.names))
    rows = SiteRows.agree(job, table, coordinator)
    start = coordinator.receive(Start, limit=MAX_MESSAGE_BYTES)
    kinds, census = checked_kinds(start.kinds, own), rows.census
    assert census
    if start.earlier:
        job.check(table, start.earlier.target, start.earlier.design.features)
        return rows, replace(start.earlier, census=census)
    rows = _with_noisy_weights(job, rows, coordinator)
    pooled = PooledRows(coordinator, rows, _floor_for_columns(job, rows, coordinator.floor))
    history = None
    if job.formula and vault and coordinator.floor.protects_rows:
        outcome = [fold(job.roles.label), job.subset or ""]
        history = History(vault.releases, outcome, coordinator.names)
    agreement, timing = _agreement(job, kinds, census, pooled, history)
    if job.formula:
        coordinator.conclude(agreement)
    else:
        basis.conclude(coordinator, agreement)
    return dataclasses.replace(rows, timing=timing), agreement


def _with_noisy_weights(job: ClassicalJob, rows: SiteRows, coordinator: SiteChannel) -> SiteRows:
    """Secret multiplicative noise on the weights, for a fit that holds blocks of rows back.

    A small category may have one row in a block. Exact fits with and without that block would
    differ by the row's residual, whose size says whose it is. One draw is a row's for good, so that
    no number of jobs averages it out. The other follows the set of training rows, and not the seed,
    so that two fits share their noise only if they share their rows.
    """
    if not (job.holds_blocks_back and coordinator.floor.protects_rows):
        return rows
    units = rows.table.units
    words = mix_each(units[rows.trains] ^ salt("training rows"))
    seed = HiddenAggregator(coordinator).ask(JointSeed(words))
    draws = uniform(units, salt("weight")) + uniform(units, salt("weight", seed))
    coordinator.notes.append(_NOISY_WEIGHTS)
    factors = 1 + _WEIGHT_NOISE * (draws - 1) * rows.trains
    return dataclasses.replace(rows, weights=rows.weights * factors)


def _floor_for_columns(job: ClassicalJob, rows: SiteRows, floor: Floor) -> Floor:
    """A floor that does not bind yields to a job that asks for more, and to a small table."""
    asked = job.settings.min_samples_leaf
    if job.settings.model not in ("kmeans", "mlp"):  # there it also bounds clusters and units
        floor.refuse_higher(asked)
    if floor.binds:
        return floor
    return Floor(
        min_varying_rows(max(floor.rows, asked if asked > USUAL_FLOOR else 1), rows.n_trained)
    )


def _agreement(
    job: ClassicalJob,
    kinds: Mapping[str, Kind],
    census: Census,
    pooled: PooledRows,
    history: History | None,
) -> tuple[Agreement, Timing | None]:
    rows, roles, settings, floor = pooled.rows, job.roles, job.settings, pooled.floor
    is_glm = isinstance(settings, LinearSettings)

    def profile_label(channel: SiteChannel) -> tuple[Target | None, _LabelProfile]:
        target = None
        if job.has_target:
            label = kind_of(kinds, roles.label)
            target = agree_on_target(channel, rows.table, *label, roles, job.task, is_glm)
            if job.formula:
                target = replace(target, function=job.formula.label_function)
        return target, _profile_label(job, target, pooled.on(channel))

    def profile_features(channel: SiteChannel) -> PooledDesign:
        return fit_pooled_design(pooled.on(channel), feature_kinds(roles, kinds), reference=is_glm)

    def profile_times(channel: SiteChannel) -> Timing | None:
        if not roles.event:
            return None
        labels = Target(roles.label, "survival", event=roles.event).labels(pooled.table)
        times, is_at_risk = follow_up(labels, pooled.table, roles.entry)
        return Timing.agree(channel, times.take(is_at_risk))

    def require_rows_for(design: Design) -> None:
        if floor.binds:
            _require_rows_for_model(1 + design.width, rows.n_effective, label.fewest)
        if floor.protects_rows:
            _require_rows_for_rounds(job, target, 1 + design.width, rows.n_effective, label.fewest)

    notes: tuple[str, ...] = ()
    timing = None
    if job.formula:
        assert isinstance(settings, LinearSettings)
        is_penalised = bool(settings.l2_regularization) or not settings.takes_newton(1)
        features = {name: kinds[name] for name in roles.features(list(kinds))}
        fit = FormulaFit(pooled, job.formula, features, history)
        (target, label), (design, matrix), timing = in_lockstep(
            pooled.coordinator, profile_label, partial(fit.design, is_penalised), profile_times
        )
        require_rows_for(design)
        flags = fit.screen(design, matrix)
    else:
        (target, label), first = in_lockstep(pooled.coordinator, profile_label, profile_features)
        design, flags = first.design, first.flags
        design = without_near_collinear(pooled, design, flags) if is_glm else design
        if floor.binds:
            if is_glm or (isinstance(settings, SVMSettings) and settings.kernel == "linear"):
                require_rows_for(design)
                design = without_high_leverage(pooled, design, flags)
            _require_named_columns(job, design, floor.rows)
        if not design.width and floor.rows > 1:
            raise DataError(
                f"Every column is constant, or rests on under {floor.rows} rows. {_REMEDY}"
            )
        notes = _notes(first, design, floor.rows)
    agreement = Agreement(
        census=census,
        target=target,
        design=design,
        notes=notes,
        flags=flags,
        weight=float(label.moments.weight),
        class_totals=label.class_totals,
        label_mean=label.moments.mean,
        label_deviation=label.moments.deviation,
        mean_offset=label.mean_offset if design.has_intercept else 0.0,
    )
    return agreement, timing


def _notes(first: PooledDesign, design: Design, fewest: int) -> tuple[str, ...]:
    used = {feature.name for feature, _ in design.columns}
    changes = {
        "Left out, as constant, nearly a copy or resting on too few rows": left_out(
            first.design, design
        ),
        "Clipped, since a few extreme values would expose their rows": [
            feature.name for feature, term in design.scaled if term.clip
        ],
        "Rare categories are merged into one level, in": [
            name for name in first.merged if name in used
        ],
        "Blanks or rare levels are too few for a column, and count as the mean or as the "
        "commonest or reference level, in": [name for name in first.imputed if name in used],
    }
    remedy = f" The minimum is {fewest} rows: see min_samples_leaf (--min-leaf)." * (fewest > 1)
    return tuple(f"{what}: {listed(names)}.{remedy}" for what, names in changes.items() if names)


# The label and the offset


class _LabelProfile(NamedTuple):
    moments: Moments
    class_totals: tuple[float, ...]
    mean_offset: float  # roughly: it only centres the offsets
    fewest: float  # effective rows of the smallest class, the events or the labels besides 0


class _ExactSumsForFloor(ExactSums):
    is_for_floor: ClassVar[bool] = True


def offsets_of(job: ClassicalJob, table: Table) -> Floats:
    if not isinstance(name := job.roles.offset, str):
        return np.zeros(table.n_rows)
    raw = numbers(table, name, "offset")
    return job.formula.offsets(raw) if job.formula else raw


def _profile_label(job: ClassicalJob, target: Target | None, pooled: PooledRows) -> _LabelProfile:
    table, weights = pooled.table, pooled.weights
    labels = target.labels(table) if target else np.zeros(table.n_rows)
    classes = [labels == k for k in range(len(target.classes) if target else 0)]
    outcomes = classes or [(labels[:, 1] if labels.ndim > 1 else labels) != 0]

    offsets = offsets_of(job, table)
    is_count = bool(target and target.task == "poisson")
    if is_count and (np.abs(offsets) > 40).any():
        raise DataError(
            f"The offset {job.roles.offset!r} has values beyond 40. For counts, an offset is "
            "the logarithm of the exposure, not the exposure itself."
        )
    own = [
        *Moments.of(job.roles.label, labels[:, 0] if labels.ndim > 1 else labels, weights),
        (weights * (np.exp(offsets) if is_count else offsets)).sum(),
        *(weights[members].sum() for members in classes),
    ]
    sizes = EffectiveRows(pooled.sizes(*outcomes))
    guards_offsets = bool(target and job.roles.offset and pooled.floor.binds)

    def require_varied(channel: SiteChannel) -> None:
        if target and not target.event:
            require_floor(channel, target, pooled.rows)

    def require_even(centre: float, channel: SiteChannel) -> None:
        if target and guards_offsets:
            _require_even_offsets(job, target, pooled.on(channel), offsets - centre)

    if classes:  # whose rows the sites have counted already, so the sums need not wait
        n_rows, sums = pooled.ask_all(sizes, ExactSums(own))
    else:  # for counts, the offsets' centre cancels
        checks = (require_varied, partial(require_even, 0))[: 1 + is_count]
        n_rows, *_ = in_lockstep(pooled.coordinator, lambda c: pooled.on(c).ask(sizes), *checks)
    fewest = float(n_rows.min())
    if target:
        _require_outcomes(target, pooled, fewest)
    if not classes:
        sums = pooled.ask(ExactSums(own))
    moments, mean = Moments(*sums[:3]), float(sums[3] / sums[0])
    is_amount = bool(target and target.task == "regression")
    step = ldexp(1, frexp(moments.deviation if is_amount else 1)[1] - 3)
    mean = round((log(max(mean, 1e-300)) if is_count else mean) / step) * step
    if not (is_amount or is_count):
        require_even(mean, pooled.coordinator)
    return _LabelProfile(moments, tuple(map(float, sums[4:])), mean, fewest)


# Refusals


def _require_outcomes(target: Target, pooled: PooledRows, fewest: float) -> None:
    """The part of `require_floor` that needs no exchange, since the outcomes are counted."""
    if target.classes:
        what = f"Each class of {target.name!r}"
    elif target.event:
        what = f"The event {target.event!r}"
    else:
        what = f"The part of the label {target.name!r} that is not 0"
    if pooled.floor.binds or target.task != "regression":
        require_rows(pooled.floor, fewest, what)
    if target.classes or target.event:
        require_validation_floor(pooled.coordinator, target, pooled.rows)


def _require_even_offsets(
    job: ClassicalJob, target: Target, pooled: PooledRows, offsets: Floats
) -> None:
    """An offset changes its row's IRLS weight, so wide offsets leave the fit to a few rows."""
    odds = np.exp(-np.abs(offsets) if target.classes else np.minimum(offsets, 40))
    curvatures = odds / (1 + odds) ** 2 if target.classes else odds
    own = curvatures * pooled.weights / (pooled.rows.mean_weight or 1)
    sums = pooled.ask(_ExactSumsForFloor([own.sum(), (own * own).sum()]))
    what = f"The part of the table that the offset {job.roles.offset!r} leaves a say in the fit"
    remedy = "Give the offset on the scale of the score, such as a logarithm"
    require_rows(pooled.floor, effective_rows(*sums), what, remedy)


def _require_rows_for_model(n_columns: int, n_rows: float, n_rarest: float) -> None:
    """Each column is an exact equation in the labels, for someone who knows the columns. Linear
    programming solves them from a column for every two rows, or four for each of a rare class."""
    if n_columns > min(n_rows / ROWS_PER_COLUMN, n_rarest):
        raise PolicyError(
            f"The labels would follow from a linear model of {n_columns} encoded columns. Each "
            f"needs {ROWS_PER_COLUMN} training rows, and one row of the smallest class (or one "
            "event, or one label besides 0). Drop columns, merge categories or bring more rows."
        )


def _require_rows_for_rounds(
    job: ClassicalJob, target: Target | None, n_columns: int, n_rows: float, n_rarest: float
) -> None:
    """Noise hides a row in a fit's rounds only among enough others. Under a regression's class
    weights, each round is also a new set of equations in the labels."""
    assert target
    settings, is_newton, is_weighted, other_solver = job.settings, False, False, ""
    if isinstance(settings, LinearSettings):
        is_newton = settings.takes_newton(n_columns * loss_for(target).n_outputs)
        is_weighted = bool(settings.class_weight and target.classes)
        other_solver = " The solver 'newton', with no L1 penalty, needs fewer." * (not is_newton)
    if not is_newton and n_columns * _ROWS_IN_LBFGS > n_rows:
        raise PolicyError(
            f"The rounds of L-BFGS on {n_columns} encoded columns would show the sites who took "
            f"part. Each needs {_ROWS_IN_LBFGS} training rows. Drop columns, merge categories or "
            f"bring more rows.{other_solver}"
        )
    needed = _WEIGHTED_IN_NEWTON if is_newton else _WEIGHTED_IN_LBFGS
    if is_weighted and n_columns * needed > n_rarest:
        raise PolicyError(
            f"With class weights, the rounds on {n_columns} encoded columns would show the sites "
            f"each other's labels. Each needs {needed} rows of the smallest class. Drop columns, "
            "or leave out class_weight (--balance-classes) and choose a threshold for the "
            f"probabilities.{other_solver}"
        )


def _require_named_columns(job: ClassicalJob, design: Design, fewest: int) -> None:
    """Rule 6: a column that the job names is not left out."""
    kept = {fold(feature.name) for feature, _ in design.columns}
    for name in job.roles.features(job.roles.categorical):
        if fold(name) not in kept:
            raise PolicyError(
                f"Column {name!r} would be left out, since what it adds to the others rests on "
                f"under {fewest} rows. Drop it, derive coarser categories in the study, bring "
                "more rows, or ask the sites for a lower min_leaf."
            )
