"""Training a vertical regression. `coordinate` and `serve` take the same numbered steps:

1. Match the rows by id.
2. Each site screens its columns, and takes them to a secret basis. All agree on the layout.
3. The sites secret-share their columns, and disclosure control checks them jointly.
4. The coordinator runs Newton's method on the shared loss, in the sites' secret bases.
5. Compute any validation loss.
6. Compute the standard errors, and give each site its own coefficients.

The parties are semi-honest, and the coordinator, who is also the dealer, colludes with no site.
"""

import secrets
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from hedgerow.data.table import Table
from hedgerow.errors import DataError, ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import expect, require
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.contributions import column_means
from hedgerow.models.design import Floats
from hedgerow.models.glm.newton import (
    InvariantSearch,
    Quadratic,
    QuadraticStep,
    Ridge,
    SeparationError,
    newton,
)
from hedgerow.models.glm.predictor import Inference, LinearPredictor
from hedgerow.models.glm.screening import listed
from hedgerow.models.model import Record
from hedgerow.models.vertical.linear import (
    LinearLabel,
    LinearPart,
    LinearStructure,
    LinearSummary,
    LinearTask,
    rounding_multiple,
    score_step,
)
from hedgerow.models.vertical.sealed import part_name
from hedgerow.mpc.engine import DealerEngine, Engine, SiteEngine
from hedgerow.protocols.vertical.alignment import (
    SiteRoles,
    accept_roles,
    assign_roles,
    feature_kinds,
    find_common_rows,
    match_rows,
    remember_rows,
)
from hedgerow.protocols.vertical.labels import power_of_two_above
from hedgerow.protocols.vertical.linear import circuits, design, quota
from hedgerow.protocols.vertical.linear.circuits import SharedLoss
from hedgerow.protocols.vertical.linear.design import Basis
from hedgerow.protocols.vertical.linear.job import (
    MAX_FINE_STEPS,
    USUAL_STEPS,
    AskPenalty,
    Conclude,
    Expand,
    LabelStats,
    Penalty,
    Plan,
    Separation,
    Sizes,
    Solution,
    VerticalLinearJob,
    change_note,
    check_size,
    check_width,
    collinear_error,
    saturated_error,
)
from hedgerow.protocols.vertical.linear.labels import Labels

ALL_ROWS = (
    "The validation loss is that of a fit without the rows held back, but the model is fitted to "
    "all rows: coefficients with and without a block of rows could show one person's values."
)
_SETTLED = 1e-7  # the square of a step that leaves the Hessian right to four digits


@one_blas_thread()
def coordinate(job: VerticalLinearJob, sites: CoordinatorChannel, hooks: Hooks) -> LinearSummary:
    """Nothing is saved to resume from: an interrupted fit takes its few steps again."""
    asked, job, floor = job, job.released(sites.floor), sites.floor
    # 1.
    cast = assign_roles(job, sites)
    holder = cast.label_holder
    check_width(sum(map(len, cast.columns)))
    overlap = match_rows(sites, floor)
    engine, n_rows = DealerEngine(sites), overlap.rows
    # 2.
    if job.hides_rows and job.minimum(floor) > 1:
        circuits.group_weights(engine, holder, np.zeros((0, n_rows), bool))
    sizes = sites.gather(Sizes)
    stats = sites.hear(sites.names[holder], LabelStats)
    require(
        len(stats.subsets) == 1 + (job.roles.validation is not None)
        and sizes[sites.names[holder]].width > job.has_offset_column(stats.task),
        "the label holder's summary does not fit the job",
    )
    plan = make_plan(holder, list(sizes.values()), stats.task, stats.score_unit, job.minimum(floor))
    check_size(n_rows, sum(plan.widths) - 1)
    sites.broadcast(plan)
    # 3.
    loss = SharedLoss(engine, job, plan, n_rows, stats=stats)
    if floor.protects_rows:
        if job.hides_rows:
            circuits.check_leverages(loss)
        engine.exchange()  # the tokens of `quota.count_columns`
    # 4.
    fit = _Fit(job, sites, hooks, loss, stats)
    hooks.progress(fit.steps, fit.steps)
    covariance, is_collinear = fit.covariance, fit.ridge.null_space.size > 0
    name, has_errors = secrets.token_hex(8), covariance is not None and not stats.is_clustered
    end = Conclude(
        name, is_collinear, fit.separation, has_errors, fit.degrees_of_freedom, stats.is_clustered
    )
    sites.broadcast(end)
    # 5.
    record, validated = Record(stats.subsets[0].rows, 0, [], {}), fit
    if asked is not job:
        stats = sites.hear(sites.names[holder], LabelStats)
        require(len(stats.subsets) == 2, "the label holder's summary does not fit the job")
        loss = SharedLoss(engine, asked, plan, n_rows, stats=stats)
        validated = _Fit(asked, sites, hooks, loss, stats)
        sites.broadcast(end)
        sites.notes.append(ALL_ROWS)
    if asked.roles.validation is not None:
        mean, n_held_back = circuits.validation_loss(loss, validated.point), stats.subsets[1].rows
        assert mean is not None
        record = Record(record.rows, n_held_back, [mean], {"rows": n_held_back, "loss": mean})
    # 6.
    errors, intercept_error = np.empty(0), None
    if has_errors:
        undetermined = np.hstack([fit.ridge.null_space, fit.diverging])
        errors = circuits.standard_errors(
            engine, plan, end.has_undetermined, covariance=covariance, undetermined=undetermined
        )
        intercept_error = four_digits(errors[-1] * plan.origin_unit)
    for number, site in enumerate(sites.names):
        sites.tell(site, Solution(fit.point[plan.span(number)], errors[plan.terms(number)]))
    n_features = circuits.all_counts(engine, 0)
    return LinearSummary(
        outline=plan.outline(job, sites.names, name, n_features),
        record=record,
        ids=overlap.ids,
        steps=fit.steps,
        notes=(*end.notes, *(note for site in sizes for note in sizes[site].notes(site))),
        intercept_error=intercept_error,
    )


@one_blas_thread()
def serve(
    job: VerticalLinearJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> LinearStructure:
    coordinator.floor.refuse_higher(job.settings.min_samples_leaf)
    asked, floor = job, coordinator.floor
    # 1.
    cast = accept_roles(job, table, coordinator)
    rows = find_common_rows(coordinator, job.ids(table, coordinator.name), floor)
    own = OwnSide(job, cast, table.take(rows), coordinator, vault)
    job, labels, holder, n_rows = own.job, own.labels, cast.label_holder, len(rows)
    engine = SiteEngine(coordinator)
    # 2.
    own.encode(partial(_group_weights, engine, holder, labels), has_dealer=True)
    basis, plan = own.basis, _agree_on_plan(coordinator, holder, own)
    own.check_rows(plan)
    # 3.
    loss, tokens = SharedLoss(engine, job, plan, n_rows, own=basis.columns, labels=labels), None
    if floor.protects_rows:
        if job.hides_rows:
            circuits.check_leverages(loss)
        tokens = own.count_columns(engine, plan)
    # 4.
    with quota.limit_variants(job, plan, engine.names[holder], tokens, n_rows, vault):
        end = _serve_fit(job, coordinator, loss, basis)
    # 5.
    if asked is not job:
        if own.split:
            coordinator.send(own.split.stats)
        loss = SharedLoss(engine, asked, plan, n_rows, own=basis.columns, labels=own.split)
        _serve_fit(asked, coordinator, loss, basis)
    if asked.roles.validation is not None:
        circuits.validation_loss(loss, None)
    # 6.
    own.require_new(end)
    if end.has_errors:
        terms, origin = own.terms, basis.in_own_units[0]
        circuits.standard_errors(engine, plan, end.has_undetermined, terms=terms, origin=origin)

    def outline(n_own: int) -> LinearStructure:
        return plan.outline(job, coordinator.names, end.name, circuits.all_counts(engine, n_own))

    return own.store(plan, end, *_receive_solution(coordinator, own, end), outline)


class OwnSide:
    """What a site does alone, with or without a third party. `table` has the common rows.

    `job` is the fit that is released, and `labels` are for it. `split` are for the one that was
    asked for. A partner has neither.
    """

    def __init__(
        self,
        asked: VerticalLinearJob,
        roles: SiteRoles,
        table: Table,
        coordinator: SiteChannel,
        vault: Vault,
    ) -> None:
        self._asked, self._roles, self._coordinator, self._vault = asked, roles, coordinator, vault
        self.job, self.table = asked.released(coordinator.floor), table
        remember_rows(self.job, table, vault)
        require(table.n_rows, "there are no common rows")
        check_size(table.n_rows, 0)
        is_holder = coordinator.names[roles.label_holder] == coordinator.name
        self.labels = self.split = Labels(self.job, table, coordinator) if is_holder else None

    def encode(self, group_weights: design.GroupWeights, has_dealer: bool) -> None:
        """With a dealer, offsets are a column, and every row enters the sums."""
        job, table, labels, floor = self.job, self.table, self.labels, self._coordinator.floor
        names = list(feature_kinds(job, table, self._coordinator.name))
        dropped = quota.dropped_columns(self._vault, table, names) if floor.protects_rows else None
        weigh = group_weights if job.hides_rows else None
        basis = design.secret_basis(job, table, names, floor, labels, weigh, dropped, has_dealer)
        if labels:
            basis = basis.with_intercept(labels.offsets if has_dealer else None)
        self.basis = basis
        # A partner's intercept only centres its own terms.
        self.terms = basis.in_own_units[0 if labels else 1 :]
        # A power of 16, which is all that the others learn of this site's means.
        unit = power_of_two_above(max(float(np.linalg.norm(basis.in_own_units[0])), 1) ** 0.25) ** 4
        n_changed = {change: len(columns) for change, columns in basis.changes.items()}
        self.sizes = Sizes(len(basis.columns), len(self.terms), unit, n_changed)

    def check_rows(self, plan: Plan) -> None:
        """The label holder's checks, once it knows the others' widths."""
        floor = self._coordinator.floor
        if self.labels and self._asked is not self.job:
            self.split = Labels(self._asked, self.table, self._coordinator)
        if (split := self.split) and floor.protects_rows:
            widths = [n - (site == plan.label_holder) for site, n in enumerate(plan.n_terms)]
            design.require_rows_for_all(self._asked, split, widths, floor)
            if split is not self.labels:
                design.require_even(split, split.local_fit(self.basis.columns[1:].T)[0], floor)

    def count_columns(self, engine: Engine, plan: Plan) -> object:
        own, vault = self.basis.design, self._vault
        tokens = quota.count_columns(engine, plan, self.table, own, self.labels, vault)
        quota.remember_columns(vault, own)
        return tokens

    def require_new(self, end: Conclude) -> None:
        is_new = self._vault.get(part_name(end.name), LinearPart) is None
        require(is_new, "another model has that name")

    def store(
        self,
        plan: Plan,
        end: Conclude,
        point: Floats,
        errors: Floats,
        outline: Callable[[int], LinearStructure],
    ) -> LinearStructure:
        """`point` is in this site's basis, and `errors` are its terms'. `outline` takes the number
        of its features that move a score."""
        basis, labels, site = self.basis, self.labels, self._coordinator.name
        intercept, *coefficients = (basis.transform @ point).tolist()
        inference = None
        if end.has_errors:
            rounded = (None,) * (not labels) + tuple(map(four_digits, errors))
            inference = Inference((rounded,), end.degrees_of_freedom)
        multiple = 1 if labels else rounding_multiple(point @ basis.columns, plan.unit)
        least = 0 if labels else score_step(plan.unit, len(plan.widths)) * multiple / 4
        changes = (
            change_note(site, change, listed(columns, len(columns)))
            for change, columns in basis.changes.items()
        )
        distinct = basis.varying(self.table, point, least)
        part = LinearPart(
            outline=outline(len(distinct)),
            distinct=distinct,
            means=tuple(column_means(basis.design, self.table).tolist()),
            site=site,
            design=basis.design,
            head=LinearPredictor(
                intercepts=(intercept + (labels.base if labels else 0),),
                coefficients=(tuple(coefficients),),
                offset=(self.job.roles.offset or None) if labels else None,
                inference=inference,
            ),
            coarseness=multiple,
            notes=(*end.notes, *changes),
            label=LinearLabel(labels.target) if labels else None,
            # A coefficient that is cut short varies from fit to fit, which marks its category.
            lineage=UNSET if end.separation == "cut short" else self._roles.lineage(self.job),
        )
        self._vault.put(part_name(end.name), part)
        return part.outline


# Step 2.


def _group_weights(
    engine: SiteEngine, holder: int, labels: Labels | None, groups: NDArray[np.bool_]
) -> Floats:
    """The label holder needs no help with its own groups."""
    if not labels:
        return circuits.group_weights(engine, holder, groups)
    weights = labels.floor_weights(engine.channel.floor)
    circuits.group_weights(engine, holder, groups[:0], weights)
    return np.asarray(groups @ np.column_stack([weights, weights**2]))


def make_plan(holder: int, sizes: list[Sizes], task: LinearTask, unit: float, minimum: int) -> Plan:
    widths, n_terms = [site.width for site in sizes], [site.n_terms for site in sizes]
    check_width(sum(n_terms) - 1)
    if sum(n_terms) < 2:
        raise DataError(f"Every column is constant, or rests on under {minimum} rows.")
    return Plan(holder, widths, n_terms, max(site.origin_unit for site in sizes), task, unit)


def _agree_on_plan(coordinator: SiteChannel, holder: int, own: OwnSide) -> Plan:
    sizes, labels = own.sizes, own.labels
    coordinator.send(sizes)
    if labels:
        coordinator.send(labels.stats)
    plan, number = coordinator.receive(Plan), coordinator.names.index(coordinator.name)
    require(
        len(plan.widths) == len(plan.n_terms) == len(coordinator.names)
        and (plan.widths[number], plan.n_terms[number]) == (sizes.width, sizes.n_terms)
        and plan.origin_unit >= sizes.origin_unit
        and plan.label_holder == holder
        and plan.widths[holder] > 0
        and (not labels or plan.task == labels.stats.task),
        "the plan is not what the sites offered",
    )
    check_size(own.table.n_rows, sum(plan.widths) - 1)
    check_size(0, sum(plan.n_terms) - 1)
    return plan


# Step 4.


class _Fit:
    """The coordinator's side. Making one takes the sites through all of Newton's steps."""

    def __init__(
        self,
        job: VerticalLinearJob,
        sites: CoordinatorChannel,
        hooks: Hooks,
        loss: SharedLoss,
        stats: LabelStats,
    ) -> None:
        self._job, self._sites, self._hooks, self._shared = job, sites, hooks, loss
        self._plan = plan = loss.plan
        self._rows, self._weight = stats.subsets[0].rows, stats.subsets[0].weight
        self._start, self._is_free = np.zeros(sum(plan.widths)), np.ones(sum(plan.widths), bool)
        self._start[plan.intercept] = stats.start
        if job.has_offset_column(plan.task):
            last = plan.span(plan.label_holder).stop - 1
            self._start[last], self._is_free[last] = stats.offset_unit, False
        self.steps, self.diverging = 0, np.empty((len(self._start), 0))
        self.separation: Separation | None = None
        try:
            self._solve(job.strength(stats))
        except SeparationError:
            if not job.settings.may_choose_penalty:
                raise
            self.separation = "ridge"
            self._solve(1)
        if sites.floor.protects_rows and plan.task == "binary":
            self._require_unsaturated()

    @property
    def degrees_of_freedom(self) -> int | None:
        degrees = self._rows - self.ridge.free.shape[1]
        return degrees if self._plan.task == "regression" and degrees > 0 else None

    @property
    def covariance(self) -> Floats | None:
        if self.ridge.matrix.any():
            return None
        dispersion = 1.0
        if self._plan.task == "regression":
            if not self.degrees_of_freedom:
                return None
            dispersion = 2 * max(self._loss.value(self.point), 0) / self.degrees_of_freedom
        return self.ridge.inverse_hessian(self._loss) * dispersion

    def step(self, ridge: Ridge, points: Sequence[Floats], /, fine: bool = False) -> QuadraticStep:
        """As an `Objective`: one pass over the shared rows."""
        (point,) = points
        loss: Quadratic | None
        self._hooks.progress(self.steps, max(self.steps + 1, USUAL_STEPS))
        self.steps += 1
        if point is self._start and self._is_free.all():
            loss = self._shared.expand_at_intercept(point.sum())
        else:
            self._sites.broadcast(Expand(fine))
            loss = self._shared.expand(point, fine)
        assert loss
        return ridge.step(loss, point)

    def _solve(self, strength: float) -> None:
        squared, size, settings = self._shared.squared, len(self._start), self._job.settings
        matrix = self._penalty() * strength if strength else np.zeros((size, size))
        self.ridge = ridge = Ridge.of(matrix, squared.hessian, self._is_free)
        if ridge.null_space.size and not strength and not settings.may_choose_penalty:
            owners = np.repeat(self._sites.names, self._plan.widths)
            involved = dict.fromkeys(owners[np.abs(ridge.null_space).max(axis=1) > 1e-4].tolist())
            raise collinear_error(involved)
        self._loss: Quadratic = squared
        if self._plan.task == "regression":
            self.point, self.steps = ridge.step(squared, self._start).move, 1
            return
        mean_weight, max_steps = self._weight / self._rows, self._job.max_steps
        search = InvariantSearch(ridge, squared.hessian, mean_weight, max_steps)
        first = self.step(ridge, [self._start])
        self.point, self._loss, self.diverging = newton(self, ridge, first, search, max_steps - 1)
        if self.diverging.size:
            if not settings.may_choose_penalty:
                raise SeparationError
            self.separation = "cut short"
            return
        for _ in range(MAX_FINE_STEPS):
            fine = self._shared.largest_score < circuits.MAX_FINE_SCORE
            step = self.step(ridge, [self.point], fine)
            self.point, self._loss = self.point + step.move, step.loss
            # Either bounds how far the scores of a small category have moved.
            moves = (step.move @ loss.hessian @ step.move for loss in (squared, step.loss))
            if min(moves) < _SETTLED * mean_weight:
                break

    def _penalty(self) -> Floats:
        self._sites.broadcast(AskPenalty())
        matrix = np.zeros_like(self._shared.squared.hessian)
        for site, penalty in enumerate(self._sites.gather(Penalty, MAX_MESSAGE_BYTES).values()):
            own = self._plan.span(site)
            matrix[own, own] = expect(penalty.form, np.float64, *matrix[own, own].shape)
        require(np.isfinite(matrix).all(), "a penalty is not finite")
        return matrix

    def _require_unsaturated(self) -> None:
        """Estimates a logistic fit's effective rows. Where scores are spread widely, their
        curvatures average a sixth under their own weights."""
        curvature = self._loss.hessian[self._plan.intercept, self._plan.intercept]
        if 6 * curvature / self._weight * self._rows < self._sites.floor.rows:
            raise saturated_error(self._sites.floor)


def _serve_fit(
    job: VerticalLinearJob, coordinator: SiteChannel, loss: SharedLoss, basis: Basis
) -> Conclude:
    """A site's side. There may be two runs of Newton's method, if the first meets separation."""
    for _ in range(2 * job.max_steps + MAX_FINE_STEPS + 2):
        match coordinator.receive(Expand, AskPenalty, Conclude):
            case Conclude() as end:
                return end
            case AskPenalty():
                require(job.ridge or job.settings.may_choose_penalty, "the job has no penalty")
                coordinator.send(Penalty(basis.penalty))
            case Expand(is_fine):
                require(loss.plan.task != "regression", "least squares takes no steps")
                loss.expand(None, is_fine)
    raise ProtocolError("The coordinator asked for more steps than the job has.")


# Step 6.


def _receive_solution(
    coordinator: SiteChannel, own: OwnSide, end: Conclude
) -> tuple[Floats, Floats]:
    """This site's coefficients in its secret basis, and its terms' standard errors."""
    solution = coordinator.receive_own(Solution, MAX_MESSAGE_BYTES)
    point = expect(solution.coefficients, np.float64, own.sizes.width)
    errors = expect(solution.errors, np.float64, len(own.terms) * end.has_errors)
    is_moderate = (np.abs(point) < 1e100).all() and not ((errors < 0) | (errors > 1e100)).any()
    require(is_moderate, "the solution is out of range")
    return point, errors * np.linalg.norm(own.terms[: len(errors)], axis=1)


def four_digits(error: float) -> float | None:
    return None if np.isnan(error) else float(f"{error:.4g}")
