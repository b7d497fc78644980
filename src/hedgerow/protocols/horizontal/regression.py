"""Horizontal regression: generalised linear models and Cox's, on sites with the same columns.

1. All parties agree on the design matrix.
2. The sites run the solver, all alike, on the sum of their losses. The coordinator only solves
   their Newton systems, in a secret basis (`disclosure/basis.py`).
3. The sites release the coefficients and standard errors.
"""

from dataclasses import replace

import msgspec
import numpy as np

from hedgerow.data.table import Table
from hedgerow.disclosure.basis import JointObjective, Reached, Solve, assist, conclude, four_digits
from hedgerow.disclosure.blur import SLACK, GradientNoise
from hedgerow.errors import SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.design import Finite, Floats
from hedgerow.models.glm.estimation import MAX_CORRECTIONS, Estimation
from hedgerow.models.glm.likelihood import Likelihood
from hedgerow.models.glm.newton import Fit, Problem
from hedgerow.models.glm.predictor import Inference, LinearPredictor, regression_loss
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import LinearSettings
from hedgerow.models.target import Target
from hedgerow.protocols.horizontal.cox import CoxSite
from hedgerow.protocols.horizontal.job import SiteRows, restored
from hedgerow.protocols.horizontal.parametric import (
    Agreement,
    ClassicalJob,
    Finish,
    accept,
    finish,
    require_every_site,
)
from hedgerow.protocols.horizontal.setup.design import agree_on_design, offsets_of, share_design

_SPARE_ROUNDS = 8  # for each fit: its start, the standard errors and the result
_NOISE = 0.5  # as a share of the change in the gradient; it costs up to half as many rounds again
_GRID = 2.0**-34  # of coefficients, so that the random bases leave no trace in their last digits
_LEAST_CURVATURE = 1e-4  # in the inverse of a Hessian that separation has made singular


class LinearJob(ClassicalJob, kw_only=True):
    settings: LinearSettings
    has_person: bool | msgspec.UnsetType = msgspec.UNSET  # each site sets it, from its study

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


class Begin(Message):
    point: tuple[Finite, ...]  # to resume from


class Fitted(Message):
    head: LinearPredictor
    notes: tuple[str, ...]


@one_blas_thread()
def coordinate(job: LinearJob, sites: CoordinatorChannel, hooks: Hooks) -> ClassicalModel:
    if hooks.is_from_version_1 and job.roles.event:
        hooks.start_again("It fitted a Cox model on a grid of times.")
    state = restored(job, sites, hooks, Progress)
    if state:
        require_every_site(hooks, "A regression")
    earlier = state.agreement if state else None
    agreement = agree_on_design(job, sites, hooks, earlier)
    hooks.save(state or Progress(agreement))
    target, rounds = _target(job, agreement), 0

    def on_round(done: Solve | Reached) -> None:
        nonlocal rounds
        if isinstance(done, Reached) and done.point:
            hooks.save(Progress(agreement, done.point))
        rounds += 1
        hooks.progress(rounds, max(rounds + 1, 8 if isinstance(done, Solve) else 100))

    sites.broadcast(Begin(state.point if state else ()))
    max_rounds = (3 + MAX_CORRECTIONS) * (job.settings.max_iter + _SPARE_ROUNDS)
    fitted = assist(sites, Fitted, max_rounds, on_round)
    hooks.progress(rounds, rounds)
    require(fitted.head.suits(target, agreement.design), "the model does not match the job")
    model = ClassicalModel(
        target=target,
        design=agreement.design,
        settings=job.settings,
        head=fitted.head,
        notes=fitted.notes,
    )
    return finish(sites, model, agreement)


@one_blas_thread()
def serve(job: LinearJob, table: Table, coordinator: SiteChannel, vault: Vault) -> ClassicalModel:
    # 1.
    rows, agreement = share_design(job, table, coordinator)
    resumed = coordinator.receive(Begin, limit=MAX_MESSAGE_BYTES).point
    resumed = () if coordinator.floor.binds else resumed  # a chosen point could single out a row
    target, design, n_rows = _target(job, agreement), agreement.design, agreement.census.rows
    own = _likelihood(job, rows, agreement)
    agreement, _ = agreement.with_class_weights(job.settings.class_weight or None)
    # 2.
    cox = None
    if target.event:
        cox = CoxSite(coordinator, rows, own, job.roles.entry, job.settings.stratify)
    no_offsets = cox.without_offsets if cox else replace(own, offsets=np.zeros_like(own.offsets)).at
    is_noisy = coordinator.floor.protects_rows
    noise = _noise(rows, own, agreement, len(coordinator.names)) if is_noisy else None
    objective = JointObjective(
        coordinator, (cox or own).at, no_offsets if job.roles.offset else None, noise
    )
    estimation = Estimation(
        objective,
        job.settings,
        target,
        design,
        _first_intercepts(target, agreement),
        np.array([x is not None or f.name in agreement.flags for f, x in design.columns], bool),
        n_rows,
        agreement.weight / n_rows,
        agreement.label_units[1],
        nuisance=cox.extra if cox else np.empty(0),
        column_means=lambda: objective.total(own.matrix.sums(own.weights[None])[0]) / n_rows,
        correction=lambda point: cox.correction(objective, point) if cox else None,
        loss_noise=SLACK * is_noisy,
    )
    fit, problem = estimation.run(np.array(resumed) if resumed else None)
    # 3.
    shift, scale = agreement.label_units
    found = np.rint(fit.point / _GRID) * _GRID
    baseline, own_baseline = cox.baselines(found) if cox else (None, None)
    size = len(found) - len(estimation.nuisance)
    point = _for_every_output(found[:size] * scale, target, design.width, 0.0)
    head = LinearPredictor(
        intercepts=tuple((point[:, 0] + shift - agreement.mean_offset).tolist()),
        coefficients=tuple(map(tuple, (point[:, 1:] + 0.0).tolist())),  # no negative zero
        offset=job.roles.offset or None,
        inference=_inference(objective, fit, problem, size, agreement) if fit.has_errors else None,
        baseline=baseline,
    )
    conclude(coordinator, Fitted(head, (*estimation.notes, *(cox.notes if cox else ()))))
    last = coordinator.receive(Finish, limit=MAX_MESSAGE_BYTES)
    require((last.model.head, last.model.design) == (head, design), "that is not the fitted model")
    model = accept(job, rows, coordinator, last)
    if own_baseline:
        head = msgspec.structs.replace(head, own_baseline=own_baseline)
        model = msgspec.structs.replace(model, head=head)
    return model


def own_copy_name(model: ClassicalModel) -> str:
    """In a site's vault, of a stratified model with that site's baseline."""
    return f"model-{model.digest()[:12]}.json"


def _target(job: LinearJob, agreement: Agreement) -> Target:
    assert agreement.target
    if job.roles.offset and agreement.target.task == "multiclass":
        raise SettingError("An offset does not apply to more than two classes.")
    return agreement.target


def _likelihood(job: LinearJob, rows: SiteRows, agreement: Agreement) -> Likelihood:
    target, table = _target(job, agreement), rows.training_table
    require(agreement.weight > 0, "the rows have no weight")
    require(job.task in (None, "classification", target.task), "the task is not the job's")
    agreement, by_class = agreement.with_class_weights(job.settings.class_weight or None)
    (shift, scale), labels = agreement.label_units, target.labels(table)
    if 0 in agreement.class_totals:
        raise SettingError("A regression cannot give a class no weight. Remove its rows instead.")
    weights = rows.weights[rows.training] * (by_class[labels.astype(int)] if len(by_class) else 1)
    return Likelihood(
        agreement.design.encode(table),
        regression_loss(target),
        (labels - shift) / scale,
        weights * (agreement.census.rows / agreement.weight),
        (offsets_of(job, table) - agreement.mean_offset) / scale,
    )


def _noise(rows: SiteRows, own: Likelihood, agreement: Agreement, n_sites: int) -> GradientNoise:
    task = agreement.target.task if agreement.target else None

    def gradients(_: slice, scores: Floats) -> Floats:
        if task == "survival":  # roughly, since a row's curvature is its expected events
            return np.asarray(scores * own.labels[:, 1])
        return own.loss.derivatives(own.labels, scores + own.offsets)[0]

    return GradientNoise(
        rows.table.units,
        lambda: [(slice(None), own.matrix)],
        gradients,
        own.weights,
        agreement.census.rows,
        n_sites,
        (own.loss.n_outputs, 1 + own.matrix.width),
        strength=_NOISE,
        curvature=agreement.label_mean if task == "poisson" else 1,
    )


def _first_intercepts(target: Target, agreement: Agreement) -> Floats:
    """Rounded, since logarithms differ from machine to machine in their last digit."""
    if target.classes:
        shares = np.array(agreement.class_totals) / agreement.weight
        return regression_loss(target).start(shares if len(shares) > 2 else shares[1:]).round(6)
    return np.log([agreement.label_mean if target.task == "poisson" else 1.0]).round(6)


def _for_every_output(values: Floats, target: Target, width: int, reference: float) -> Floats:
    """(outputs, 1 + width), with a row for the reference class if the fit had none."""
    rows = values.reshape(-1, 1 + width)
    return np.vstack(
        [np.full((regression_loss(target).n_outputs - len(rows), 1 + width), reference), rows]
    )


def _inference(
    objective: JointObjective, fit: Fit, problem: Problem, size: int, agreement: Agreement
) -> Inference | None:
    """Standard errors of the first `size` parameters, from the inverse of the observed information.
    Any other parameters are a baseline's."""
    design, target, n_rows = agreement.design, agreement.target, agreement.census.rows
    assert target
    degrees, dispersion = None, n_rows / agreement.weight  # a weight counts as so many rows
    if target.task == "regression":
        if (degrees := n_rows - int(problem.is_free.sum())) < 1:
            return None
        dispersion = 2 * max(fit.loss, 0) * agreement.label_units[1] ** 2 / degrees
    least = _LEAST_CURVATURE * bool(fit.diverges.any())
    at_zero = np.append(1, -design.centres / design.scales)  # the row whose score is the intercept
    contrasts = np.kron(np.eye(size // len(at_zero)), at_zero)
    found = objective.variances(np.pad(contrasts, [(0, 0), (0, len(fit.point) - size)]), least)
    variances = found[:size].reshape(-1, len(at_zero)) / np.append(1, design.scales) ** 2
    variances[:, 0] = found[len(fit.point) :]
    errors = four_digits(np.sqrt(np.abs(variances.ravel()) * dispersion))
    errors[(fit.diverges | ~problem.is_free)[:size] | (found[:size] * least > 0.01)] = np.nan
    rows = _for_every_output(errors, target, design.width, np.nan).tolist()
    return Inference(tuple(tuple(None if np.isnan(x) else x for x in row) for row in rows), degrees)
