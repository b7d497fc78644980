"""Horizontal regression: generalised linear models and Cox's, on sites with the same columns.

1. All parties agree on the design matrix.
2. The sites run the solver, all alike, on the sum of their losses. The coordinator only solves
   their Newton systems, in a secret basis (`disclosure/basis.py`).
3. The sites release the coefficients and standard errors (`inference.py`).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from hedgerow.data.table import Table
from hedgerow.disclosure.basis import JointObjective, Reached, Solve, assist, conclude, four_digits
from hedgerow.disclosure.blur import SLACK, GradientNoise
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.design import Finite, Floats
from hedgerow.models.glm.estimation import MAX_CORRECTIONS, Estimation
from hedgerow.models.glm.families import NegativeBinomialLikelihood, first_theta
from hedgerow.models.glm.likelihood import Likelihood
from hedgerow.models.glm.predictor import LinearPredictor, regression_loss
from hedgerow.models.losses import Gamma, Loss, NegativeBinomial, Poisson
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import LinearSettings
from hedgerow.models.target import Target
from hedgerow.protocols.horizontal.cox import CoxSite
from hedgerow.protocols.horizontal.hazards import proportional_hazards
from hedgerow.protocols.horizontal.inference import Errors, Hypotheses, binary_columns
from hedgerow.protocols.horizontal.job import SiteRows, restored
from hedgerow.protocols.horizontal.parametric import (
    Agreement,
    ClassicalJob,
    Finish,
    accept,
    finish,
    require_every_site,
)
from hedgerow.protocols.horizontal.random_intercept import RandomIntercept
from hedgerow.protocols.horizontal.setup.design import agree_on_design, offsets_of, share_design

INFERENCE_OPTIONS = ("errors", "contrasts", "test_terms", "test_hazards", "random_intercept")
_SPARE_ROUNDS = 8  # for each fit: its start, the standard errors and the result
_NOISE = 0.5  # as a share of the change in the gradient; it costs up to half as many rounds again
_GRID = 2.0**-34  # of coefficients, so that the random bases leave no trace in their last digits
_FORMULA_GRID = 2.0**-24  # or two fits could differ by less than the check of leverage resolves
_SEARCH_ROUNDS = 500  # for the variance of a random intercept


class LinearJob(ClassicalJob, kw_only=True):
    settings: LinearSettings
    has_person: bool | UnsetType = UNSET  # each site sets it, from its study

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.has_target:
            raise SettingError("A regression needs a label.")
        if self.settings.stratify and self.task != "survival":
            raise SettingError("Stratifying by site applies only to survival.")
        settings = self.settings
        if settings.distribution and self.task != "poisson":
            raise SettingError(f"The family {settings.distribution!r} is for counts or amounts.")
        if settings.test_hazards and self.task != "survival":
            raise SettingError("The test of proportional hazards applies only to survival.")
        if settings.test_hazards and self.is_weighted and settings.errors != "model":
            raise SettingError(
                "The test of proportional hazards takes a weight as so many rows. If that is "
                "meant, ask for model-based errors (--errors model)."
            )
        if settings.reml is not UNSET and not settings.random_intercept:
            raise SettingError("reml (--reml) applies only with a random intercept.")
        is_exact = not settings.l2_regularization and settings.takes_newton(1)
        if not is_exact and any(getattr(settings, name) for name in INFERENCE_OPTIONS):
            raise SettingError(
                "Standard errors, contrasts, tests and a random intercept need an unpenalised fit "
                "by Newton's method. Leave out the penalty, or the solver."
            )
        if settings.random_intercept and (self.is_weighted or settings.errors == "robust"):
            raise SettingError("A random intercept does not go with weights or robust errors.")
        if (
            settings.random_intercept
            and (self.roles.person or self.has_person)
            and not settings.errors
        ):
            raise SettingError(
                "A random intercept's errors cannot be clustered by person. If each person has one "
                "row, ask for model-based errors (--errors model)."
            )

    def demands(self, columns: Sequence[str]) -> Demands:
        """Among a few sites, a random intercept's variance and mean give each site's own."""
        own = super().demands(columns)
        return replace(own, singles_out_a_site=True) if self.settings.random_intercept else own

    @property
    def is_weighted(self) -> bool:
        return bool(self.roles.weight or self.settings.class_weight)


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
    if _may_resume(job, agreement, sites):
        sites.broadcast(Begin(state.point if state else ()))
    return model_of(job, sites, agreement, follow(job, sites, hooks, agreement))


def follow(job: LinearJob, sites: CoordinatorChannel, hooks: Hooks, agreement: Agreement) -> Fitted:
    """The coordinator's side of `fit`, until the sites conclude."""
    rounds = 0

    def on_round(done: Solve | Reached) -> None:
        nonlocal rounds
        if isinstance(done, Reached) and done.point:
            hooks.save(Progress(agreement, done.point))
        rounds += 1
        hooks.progress(rounds, max(rounds + 1, 8 if isinstance(done, Solve) else 100))

    max_rounds = (3 + MAX_CORRECTIONS) * (job.settings.max_iter + _SPARE_ROUNDS)
    max_rounds += _SEARCH_ROUNDS * bool(job.settings.random_intercept)
    fitted = assist(sites, Fitted, max_rounds, on_round)
    hooks.progress(rounds, rounds)
    return fitted


def model_of(
    job: LinearJob, sites: CoordinatorChannel, agreement: Agreement, fitted: Fitted
) -> ClassicalModel:
    """The coordinator's side of `release`."""
    model = agreement.model(job.settings, fitted.head, fitted.notes)
    return finish(sites, model, agreement, sends=False)


@one_blas_thread()
def serve(job: LinearJob, table: Table, coordinator: SiteChannel, vault: Vault) -> ClassicalModel:
    rows, agreement = share_design(job, table, coordinator, vault)
    resumed: tuple[float, ...] = ()
    if _may_resume(job, agreement, coordinator):
        resumed = coordinator.receive(Begin, limit=MAX_MESSAGE_BYTES).point
    fitted = fit(job, rows, agreement, coordinator, resumed)
    return release(job, rows, agreement, coordinator, fitted)


def fit(
    job: LinearJob,
    rows: SiteRows,
    agreement: Agreement,
    coordinator: SiteChannel,
    resumed: tuple[float, ...] = (),
) -> Fitted:
    """A site's side of the fit. The result has whatever stays at this site."""
    target, design, n_rows = _target(job, agreement), agreement.design, agreement.census.rows
    settings, own = job.settings, _likelihood(job, rows, agreement)
    hypotheses = Hypotheses(settings, agreement)
    agreement, _ = agreement.with_class_weights(settings.class_weight or None)
    cox, counts, mixed, nuisance = None, None, None, np.empty(0)
    if settings.random_intercept:
        mixed = RandomIntercept(coordinator, own, agreement, settings)
    elif target.event:
        cox = CoxSite(coordinator, rows, own, job.roles.entry, settings.stratify)
        nuisance = cox.extra
    elif isinstance(own.loss, NegativeBinomial):
        counts, nuisance = (
            NegativeBinomialLikelihood(own, n_rows),
            np.log([own.loss.theta]).round(6),
        )
    special, extended = cox or counts or mixed, cox or counts
    no_offsets = replace(own, offsets=np.zeros_like(own.offsets)).at
    if extended:
        no_offsets = extended.without_offsets
    is_noisy = coordinator.floor.protects_rows
    noise = _noise(rows, own, agreement, len(coordinator.names)) if is_noisy else None
    objective = JointObjective(
        coordinator, (special or own).at, no_offsets if job.roles.offset or counts else None, noise
    )
    estimation = Estimation(
        objective,
        settings,
        target,
        design,
        _first_intercepts(target, agreement),
        binary_columns(agreement),
        n_rows,
        agreement.weight / n_rows,
        agreement.label_units[1],
        nuisance=nuisance,
        column_means=lambda: objective.total(own.matrix.sums(own.weights[None])[0]) / n_rows,
        correction=lambda point: cox.correction(objective, point) if cox else None,
        search=partial(mixed.search, objective) if mixed else None,
        loss_noise=SLACK * is_noisy,
    )
    best, problem = estimation.run(np.array(resumed) if resumed else None)
    notes, inference = estimation.notes, None

    grid = _FORMULA_GRID if design.formula and is_noisy else _GRID
    (shift, scale), found = agreement.label_units, np.rint(best.point / grid) * grid
    baseline, own_baseline = cox.baselines(found) if cox else (None, None)
    if best.has_errors:
        has_person = bool(job.has_person or job.roles.person)
        inference = Errors(
            coordinator, settings, rows, agreement, hypotheses, objective, own, special, best,
            problem, notes, job.is_weighted, has_person,
        ).inference()  # fmt: skip
    if cox and inference and settings.test_hazards:
        is_fitted = (problem.is_free & ~best.diverges)[1 : 1 + design.width]
        tests = proportional_hazards(cox, objective, best.point, agreement, is_fitted)
        inference = msgspec.structs.replace(inference, hazards=tests)
    if not inference and (hypotheses or mixed or settings.test_hazards):
        raise DataError(
            "Contrasts, tests and a random intercept need a fit that has standard errors. "
            + " ".join(notes)
        )
    point = _for_every_output(found[: len(found) - len(nuisance)] * scale, target, design.width)
    head = LinearPredictor(
        intercepts=tuple((point[:, 0] + shift - agreement.mean_offset).tolist()),
        coefficients=tuple(map(tuple, (point[:, 1:] + 0.0).tolist())),  # no negative zero
        offset=job.roles.offset or None,
        inference=inference,
        baseline=baseline,
        own_baseline=own_baseline or UNSET,
        family=own.loss if isinstance(own.loss, Gamma) else UNSET,
    )
    if counts:
        theta = float(f"{np.exp(found[-1]):.5e}")
        head = msgspec.structs.replace(head, family=NegativeBinomial(theta))
    if mixed and inference:
        variance = four_digits(np.array(mixed.ratio * (inference.dispersion or 1))).item()
        own_intercept = mixed.intercept(found) * scale
        head = msgspec.structs.replace(head, site_variance=variance, own_intercept=own_intercept)
    return Fitted(head, (*notes, *(cox.notes if cox else ())))


def release(
    job: LinearJob, rows: SiteRows, agreement: Agreement, coordinator: SiteChannel, fitted: Fitted
) -> ClassicalModel:
    """End the coordinator's `follow`, and return this site's own copy of the model."""
    conclude(coordinator, Fitted(fitted.head.shared(), fitted.notes))
    last = Finish.of(agreement.model(job.settings, fitted.head, fitted.notes), agreement)
    return msgspec.structs.replace(accept(job, rows, coordinator, last), head=fitted.head.kept())


def own_copy_name(model: ClassicalModel) -> str:
    """In a site's vault, of a model with that site's baseline or intercept."""
    return f"model-{model.digest()[:12]}.json"


def _may_resume(
    job: LinearJob, agreement: Agreement, channel: CoordinatorChannel | SiteChannel
) -> bool:
    """Only L-BFGS does, and not where the floor binds: a chosen point could single out a row."""
    size = regression_loss(_target(job, agreement)).n_outputs * (1 + agreement.design.width)
    return not (channel.floor.binds or job.settings.takes_newton(size))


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
    loss: Loss = Gamma() if job.settings.distribution == "gamma" else regression_loss(target)
    if job.settings.distribution == "negative_binomial":
        loss = NegativeBinomial(first_theta(agreement.label_mean, agreement.label_deviation))
    if isinstance(loss, Gamma) and not labels.all():
        raise DataError("The family 'gamma' needs every label to be above zero.")
    return Likelihood(
        agreement.design.encode(table),
        loss,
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
        curvature=agreement.label_mean if type(own.loss) is Poisson else 1,
    )


def _first_intercepts(target: Target, agreement: Agreement) -> Floats:
    """Rounded, since logarithms differ from machine to machine in their last digit."""
    if target.classes:
        shares = np.array(agreement.class_totals) / agreement.weight
        return regression_loss(target).start(shares if len(shares) > 2 else shares[1:]).round(6)
    return np.log([agreement.label_mean if target.task == "poisson" else 1.0]).round(6)


def _for_every_output(values: Floats, target: Target, width: int) -> Floats:
    """(outputs, 1 + width), with zeros for the reference class if the fit had none."""
    rows = values.reshape(-1, 1 + width)
    return np.pad(rows, [(regression_loss(target).n_outputs - len(rows), 0), (0, 0)])
