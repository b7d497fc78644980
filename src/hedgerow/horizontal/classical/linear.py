"""Linear, logistic, Poisson and Cox regression: every site adds its rows' derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from hedgerow.data.table import Table
from hedgerow.errors import ProtocolError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import require
from hedgerow.federation.pipe import MAX_MESSAGE_BYTES
from hedgerow.horizontal.classical.cox import AskRisks, CoxRows, CoxSite
from hedgerow.horizontal.classical.derivatives import (
    AskMeans,
    Query,
    SummedRows,
    as_row,
    contribute_each,
)
from hedgerow.horizontal.classical.design import agree_on_design, share_design
from hedgerow.horizontal.classical.job import (
    Agreement,
    ClassicalJob,
    Finish,
    accept,
    finish,
    require_every_site,
)
from hedgerow.horizontal.classical.label_sums import offsets_of
from hedgerow.horizontal.classical.sums import float_part
from hedgerow.horizontal.job import SiteRows, restored
from hedgerow.models.classical.blas import one_blas_thread
from hedgerow.models.classical.estimation import Estimation
from hedgerow.models.classical.likelihood import Likelihood, Sums
from hedgerow.models.classical.linear import Inference, LinearHead, LinearSettings, loss_for
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.model import ClassicalModel
from hedgerow.models.classical.solvers import Fit, Problem
from hedgerow.models.target import Target

_SPARE_QUERIES = 6  # besides those of two fits: their starts, the means, the baseline, the finish


class LinearJob(ClassicalJob, kw_only=True):
    settings: LinearSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.has_target:
            raise SettingError("A regression needs a label.")
        if self.settings.stratify and self.task != "survival":
            raise SettingError("Stratifying by site applies only to survival.")


class Progress(msgspec.Struct, frozen=True):
    """Newton's few steps are simply taken again, and give the same model."""

    agreement: Agreement
    point: tuple[float, ...] = ()  # where L-BFGS had got to


@dataclass
class _Watched:
    """Reports and saves the progress of a fit."""

    rows: SummedRows
    hooks: Hooks
    agreement: Agreement
    rounds: int = 0

    def evaluate(self, points: Sequence[Floats], with_hessian: bool, is_coarse: bool) -> list[Sums]:
        results = self.rows.evaluate(points, with_hessian, is_coarse)
        if not with_hessian and np.isfinite(results[0].loss):
            self.hooks.save(Progress(self.agreement, tuple(points[0].ravel().tolist())))
        self.rounds += 1
        self.hooks.progress(self.rounds, max(self.rounds + 1, 8 if with_hessian else 100))
        return results

    def column_means(self) -> Floats:
        return self.rows.column_means()


@one_blas_thread()
def coordinate(job: LinearJob, sites: CoordinatorChannel, hooks: Hooks) -> ClassicalModel:
    state = restored(job, sites, hooks, Progress)
    if state:
        require_every_site(hooks, "A regression")
    earlier = state.agreement if state else None
    agreement = agree_on_design(job, sites, hooks, earlier, reference=True)
    hooks.save(state or Progress(agreement))
    agreement, _ = agreement.with_class_weights(job.settings.class_weight or None)
    if 0 in agreement.class_totals:
        raise SettingError("A regression cannot give a class no weight. Remove its rows instead.")
    target, design, n_rows = _target(job, agreement), agreement.design, agreement.census.rows
    rows = (
        CoxRows(sites, agreement, job.settings)
        if target.event
        else SummedRows(sites, design.width, n_rows)
    )
    watched = _Watched(rows, hooks, agreement)
    estimation = Estimation(
        watched,
        job.settings,
        target,
        design,
        _first_intercepts(target, agreement),
        np.array([x is not None or f.name in agreement.flags for f, x in design.columns], bool),
        n_rows,
        agreement.weight / n_rows,
        agreement.label_units[1],
        _hides_curvatures(job, target, agreement),
    )
    fit, problem = estimation.run(np.array(state.point) if state else None)
    hooks.progress(watched.rounds, watched.rounds)

    shift, scale = agreement.label_units
    point = _for_every_output(fit.point * scale, target, design.width, 0.0)
    head = LinearHead(
        intercepts=tuple((point[:, 0] + shift - agreement.mean_offset).tolist()),
        coefficients=tuple(map(tuple, point[:, 1:].tolist())),
        offset=job.roles.offset or None,
        inference=_inference(fit, problem, target, agreement),
        baseline=rows.baseline(fit.point) if isinstance(rows, CoxRows) else None,
    )
    notes = (*estimation.notes, *rows.notes)
    model = ClassicalModel(
        target=target, design=design, settings=job.settings, head=head, notes=notes
    )
    return finish(sites, model, agreement)


@one_blas_thread()
def serve(job: LinearJob, table: Table, coordinator: SiteChannel, vault: Vault) -> ClassicalModel:
    rows, agreement = share_design(job, table, coordinator)
    own = _likelihood(job, rows, agreement)
    cox = CoxSite(coordinator, agreement, job.settings, own) if job.roles.event else None
    for _ in range(2 * job.settings.max_iter + _SPARE_QUERIES):
        match coordinator.receive(Query, AskMeans, AskRisks, Finish, limit=MAX_MESSAGE_BYTES):
            case Finish() as last:
                return accept(job, rows, coordinator, last)
            case AskMeans():
                coordinator.contribute(float_part(own.matrix.sums(own.weights[None])[0]))
            case AskRisks() as asked if cox:
                cox.share_risks(asked)
            case Query() as query if cox:
                cox.answer(query)
            case Query() as query:
                _answer(coordinator, own, query)
            case _:
                require(False, "risks are for survival")
    raise ProtocolError("The coordinator asked for more rounds than the job has.")


def _answer(coordinator: SiteChannel, own: Likelihood, query: Query) -> None:
    n_outputs = own.loss.n_outputs
    points = query.checked_points([n_outputs, max(n_outputs - 1, 1)], own.matrix.width)
    contribute_each(
        coordinator,
        lambda k: as_row(own.at(points[k], query.with_hessian, query.is_coarse)),
        len(points),
    )


def _target(job: LinearJob, agreement: Agreement) -> Target:
    assert agreement.target
    if job.roles.offset and agreement.target.task == "multiclass":
        raise SettingError("An offset does not apply to more than two classes.")
    return agreement.target


def _hides_curvatures(job: LinearJob, target: Target, agreement: Agreement) -> bool:
    """Where two levels meet in one row, their entry of the Hessian is that row's curvature, and
    each point would give an equation in its columns. In least squares the curvature is constant."""
    if target.task in ("regression", "survival") or job.settings.min_samples_leaf == 1:
        return False
    return agreement.has_thin_pair is not False  # a checkpoint may not say


def _likelihood(job: LinearJob, rows: SiteRows, agreement: Agreement) -> Likelihood:
    target, table = _target(job, agreement), rows.training_table
    require(agreement.weight > 0, "the rows have no weight")
    require(job.task in (None, "classification", target.task), "the task is not the job's")
    agreement, by_class = agreement.with_class_weights(job.settings.class_weight or None)
    (shift, scale), labels = agreement.label_units, target.labels(table)
    weights = rows.weights[rows.training] * (by_class[labels.astype(int)] if len(by_class) else 1)
    return Likelihood(
        agreement.design.encode(table),
        loss_for(target),
        (labels - shift) / scale,
        weights * (agreement.census.rows / agreement.weight),
        (offsets_of(job, table) - agreement.mean_offset) / scale,
    )


def _first_intercepts(target: Target, agreement: Agreement) -> Floats:
    if target.classes:
        shares = np.array(agreement.class_totals) / agreement.weight
        return loss_for(target).start(shares if len(shares) > 2 else shares[1:])
    return np.log([agreement.label_mean if target.task == "poisson" else 1.0])


def _for_every_output(values: Floats, target: Target, width: int, reference: float) -> Floats:
    """(outputs, 1 + width), with a row for the reference class if the fit had none."""
    rows = values.reshape(-1, 1 + width)
    return np.vstack(
        [np.full((loss_for(target).n_outputs - len(rows), 1 + width), reference), rows]
    )


def _inference(
    fit: Fit, problem: Problem, target: Target, agreement: Agreement
) -> Inference | None:
    if fit.covariance is None:
        return None
    design, n_rows = agreement.design, agreement.census.rows
    degrees, dispersion = None, n_rows / agreement.weight  # a weight counts as so many rows
    if target.task == "regression":
        if (degrees := n_rows - int(problem.is_free.sum())) < 1:
            return None
        dispersion = 2 * max(fit.loss, 0) * agreement.label_units[1] ** 2 / degrees
    size = 1 + design.width
    variances = np.diag(fit.covariance).reshape(-1, size) / np.append(1, design.scales) ** 2
    at_zero = np.append(1, -design.centres / design.scales)  # the row whose score is the intercept
    for output, start in enumerate(range(0, len(fit.point), size)):
        block = fit.covariance[start : start + size, start : start + size]
        variances[output, 0] = at_zero @ block @ at_zero
    errors = np.sqrt(np.abs(variances.ravel()) * dispersion)
    errors[fit.diverges | ~problem.is_free] = np.nan
    rows = _for_every_output(errors, target, design.width, np.nan).tolist()
    return Inference(tuple(tuple(None if np.isnan(x) else x for x in row) for row in rows), degrees)
