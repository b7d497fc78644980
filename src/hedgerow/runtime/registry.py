"""The registry of jobs: all that a site can be asked to do, and what combines with what.

To add a protocol, write a `Job` and its two functions, and list them here. Anything that is not
listed is refused, by the coordinator when it makes the job and again by each site.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, get_type_hints

from hedgerow.errors import SettingError
from hedgerow.federation.job import Job
from hedgerow.models.losses import LOSSES
from hedgerow.protocols.horizontal import (
    analysis,
    evaluation,
    incidence,
    kaplan_meier,
    kmeans,
    mlp,
    regression,
    svm,
    weighted_curves,
)
from hedgerow.protocols.horizontal.dp import boosting as dp_boosting
from hedgerow.protocols.horizontal.dp import forest as dp_forest
from hedgerow.protocols.horizontal.dp import kmeans as dp_kmeans
from hedgerow.protocols.horizontal.dp import linear as dp_linear
from hedgerow.protocols.horizontal.dp.job import PrivateJob
from hedgerow.protocols.horizontal.job import RowsJob
from hedgerow.protocols.horizontal.trees import (
    joint_boosting,
    joint_forest,
    local_boosting,
    local_forest,
)
from hedgerow.protocols.horizontal.trees import sealed as sealed_trees
from hedgerow.protocols.horizontal.trees.boosting import BoostingJob
from hedgerow.protocols.scoring import held_out, linked, online
from hedgerow.protocols.scoring import label_led as label_led_scoring
from hedgerow.protocols.scoring import regression as regression_scoring
from hedgerow.protocols.scoring import sealed as sealed_scoring
from hedgerow.protocols.vertical import overlap, screening
from hedgerow.protocols.vertical.job import SealedJob, VerticalJob
from hedgerow.protocols.vertical.label_led import protocol as label_led
from hedgerow.protocols.vertical.label_led.job import LabelLedJob
from hedgerow.protocols.vertical.linear import protocol as vertical_regression
from hedgerow.protocols.vertical.linear import two_party as two_party_regression
from hedgerow.protocols.vertical.linear.job import VerticalLinearJob
from hedgerow.protocols.vertical.points import with_points
from hedgerow.protocols.vertical.sealed import protocol as sealed
from hedgerow.protocols.vertical.two_party import protocol as two_party
from hedgerow.runtime.own_model import with_own_model
from hedgerow.statistics import balance
from hedgerow.statistics import job as statistics

Partition = Literal["horizontal", "vertical"]


@dataclass(frozen=True)
class JobSpec:
    job: type[Job]
    coordinate: Callable[..., Any]  # (job, channel, hooks) -> the job's result
    serve: Callable[..., Any]  # (job, table, channel, vault) -> the model as this site knows it
    models: tuple[str, ...] = ()  # that it trains
    methods: tuple[str, ...] = ("joint",)  # a user's `strategy` or `protocol`, or "private"
    partition: Partition = "horizontal"
    losses: tuple[str, ...] | None = None  # besides classifiers'; None: any with `derivatives`
    on_dask: bool = False  # only if a site says nothing but sums over its rows
    has_site_checkpoints: bool = False

    @property
    def settings(self) -> Any:
        """The type of the job's settings."""
        return get_type_hints(self.job)["settings"]

    def require_loss(self, job: Any) -> None:
        """Refuse a loss, or a task, that the protocol has no derivatives for."""
        if self.losses is None:
            return
        tasks = {None, "classification", "binary", "multiclass"}
        tasks |= {LOSSES[name].task for name in self.losses}
        loss, task = getattr(job.settings, "loss", None), job.task
        task = "survival" if "event" in dict(job.named) else task
        if loss not in (None, *self.losses) or task not in tasks:
            method = getattr(getattr(job, "protocol", None), "name", self.methods[0])
            raise SettingError(
                f"{method.capitalize()} training does not take "
                f"{f'the loss {loss!r}' if loss else f'a {task} task'}. It takes classes, and the "
                f"losses {' and '.join(self.losses)}."
            )


def _spec(job: type[Job], sides: Any, *models: str, **traits: Any) -> JobSpec:
    """For a module whose two sides are called `coordinate` and `serve`."""
    return JobSpec(job, sides.coordinate, sides.serve, models, **traits)


_FORESTS = ("forest", "extra-trees", "tree")
_LOCAL_BOOSTING = ("bagging", "cyclic", "worst-first", "shared-leaves")
_CANONICAL = ("squared_error", "poisson")
_AFFINE = tuple(name for name, loss in LOSSES.items() if loss.is_affine)
_private = partial(_spec, methods=("private",), losses=_CANONICAL)


def _vertical(job: type[Job], sides: Any, *models: str, **traits: Any) -> JobSpec:
    coordinate, serve = sides.coordinate, sides.serve
    if models:
        coordinate, serve = with_points(coordinate, serve)
        serve = with_own_model(serve)
    traits = {"partition": "vertical", "methods": ("sealed",)} | traits
    return JobSpec(job, coordinate, serve, models, **traits)


_SPECS = [
    _spec(BoostingJob, joint_boosting, "boosting", on_dask=True),
    _spec(joint_forest.ForestJob, joint_forest, *_FORESTS, on_dask=True),
    _spec(local_boosting.LocalBoostingJob, local_boosting, "boosting", methods=_LOCAL_BOOSTING),
    _spec(local_forest.LocalForestJob, local_forest, *_FORESTS, methods=("local",)),
    JobSpec(
        sealed_trees.SealedBoostingJob,
        sealed_trees.coordinate_boosting,
        sealed_trees.serve_boosting,
        ("boosting",),
        ("sealed",),
    ),
    JobSpec(
        sealed_trees.SealedForestJob,
        sealed_trees.coordinate_forest,
        sealed_trees.serve_forest,
        _FORESTS,
        ("sealed",),
    ),
    _spec(regression.LinearJob, regression, "linear", on_dask=True),
    _spec(analysis.AnalysisJob, analysis, on_dask=True),
    _spec(kmeans.KMeansJob, kmeans, "kmeans", on_dask=True),
    _spec(svm.SVMJob, svm, "svm"),
    _spec(mlp.MLPJob, mlp, "mlp"),
    _spec(kaplan_meier.KaplanMeierJob, kaplan_meier, on_dask=True),
    _spec(incidence.IncidenceJob, incidence, on_dask=True),
    _spec(evaluation.EvaluationJob, evaluation, on_dask=True),
    _spec(evaluation.ClassicalEvaluationJob, evaluation, on_dask=True),
    JobSpec(
        weighted_curves.WeightedCurvesJob,
        kaplan_meier.coordinate,
        weighted_curves.serve,
        on_dask=True,
    ),
    _spec(balance.BalanceJob, balance, on_dask=True),
    _spec(statistics.StatisticsJob, statistics, on_dask=True),
    JobSpec(
        statistics.PrivateStatisticsJob, statistics.coordinate_private, statistics.serve_private
    ),
    _private(dp_boosting.PrivateBoostingJob, dp_boosting, "boosting"),
    _private(dp_forest.PrivateForestJob, dp_forest, *_FORESTS),
    _private(dp_linear.PrivateLinearJob, dp_linear, "linear"),
    _private(dp_kmeans.PrivateKMeansJob, dp_kmeans, "kmeans", losses=None),
    _vertical(
        SealedJob,
        sealed,
        "boosting",
        *_FORESTS,
        losses=_AFFINE,
        has_site_checkpoints=True,
    ),
    _vertical(VerticalLinearJob, vertical_regression, "linear", losses=_CANONICAL),
    _vertical(
        two_party_regression.TwoPartyLinearJob,
        two_party_regression,
        "linear",
        methods=("two-party",),
        losses=_CANONICAL,
    ),
    _vertical(
        two_party.TwoPartyJob,
        two_party,
        "boosting",
        *_FORESTS,
        methods=("two-party",),
        losses=_AFFINE,
        has_site_checkpoints=True,
    ),
    _vertical(
        LabelLedJob,
        label_led,
        "boosting",
        methods=("secureboost", "buckets"),
        has_site_checkpoints=True,
    ),
    _vertical(overlap.OverlapJob, overlap),
    _vertical(screening.ScreeningJob, screening),
    _vertical(held_out.HeldOutJob, held_out),
    _vertical(sealed_scoring.SealedScoringJob, sealed_scoring),
    _vertical(regression_scoring.LinearScoringJob, regression_scoring),
    _vertical(label_led_scoring.LabelLedScoringJob, label_led_scoring),
    _vertical(linked.LinkedSealedJob, linked),
    _vertical(linked.LinkedLinearJob, linked),
    _vertical(online.ServingJob, online),  # a site runs its side in `runtime/serving`
]
JOBS = {spec.job: spec for spec in _SPECS}

TrainingJob = RowsJob | VerticalJob | PrivateJob
if TYPE_CHECKING:
    AnyJob = Job
else:  # so that a site can decode these jobs, and no others
    AnyJob = functools.reduce(operator.or_, JOBS)


def spec_of(job: Job) -> JobSpec:
    return JOBS[type(job)]


def methods_for(model: str, partition: Partition) -> dict[str, JobSpec]:
    """The ways to train a model on such sites. The first is the default."""
    family = "boosting" if model == "scorecard" else model
    return {
        method: spec
        for spec in _SPECS
        if family in spec.models and spec.partition == partition
        for method in spec.methods
    }
