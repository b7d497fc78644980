"""Private boosting. The coordinator runs `fit_boosting`, and the sites answer its sums."""

from msgspec.structs import replace

from hedgerow.data.table import Table
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.dp.boosting import PrivateBoosting, fit_boosting
from hedgerow.models.losses import AnyLoss, loss_for
from hedgerow.models.model import Model
from hedgerow.models.settings import BoostingSettings
from hedgerow.protocols.horizontal.dp.aggregator import GaussianMechanism, NoisyAggregator
from hedgerow.protocols.horizontal.dp.job import SupervisedJob
from hedgerow.protocols.horizontal.dp.queries import (
    FittedTrees,
    RemoteSource,
    SiteSource,
    coordinate_metrics,
    serve_metrics,
)


class PrivateBoostingJob(SupervisedJob, kw_only=True):
    settings: PrivateBoosting

    @property
    def model_name(self) -> str:
        return "scorecard" if self.settings.points else "boosting"

    def loss(self) -> AnyLoss:
        return loss_for(self.target(), BoostingSettings(loss=self.settings.loss))


@one_blas_thread()
def coordinate(job: PrivateBoostingJob, sites: CoordinatorChannel, hooks: Hooks) -> Model:
    target, loss = job.target(), job.loss()
    aggregator = NoisyAggregator(job, sites, hooks)
    source = RemoteSource(aggregator, loss.n_outputs)
    model, max_error = fit_boosting(
        source,
        job.settings,
        target,
        loss,
        aggregator.features,
        [*aggregator.domains, job.privacy.schema[target.name]],
        job.training_share,
        hooks.progress,
    )
    source.broadcast(FittedTrees(model.for_sites(), max_error))
    metrics = {} if job.validation is None else coordinate_metrics(aggregator, loss, max_error)
    return replace(model, record=aggregator.record(metrics))


def serve(job: PrivateBoostingJob, table: Table, coordinator: SiteChannel, vault: Vault) -> Model:
    target, loss = job.target(), job.loss()
    mechanism = GaussianMechanism(job, table, coordinator, vault)
    source = SiteSource(mechanism, loss)
    fitted = source.answer_until(FittedTrees)
    model = fitted.checked(target, mechanism.features, loss)
    if job.validation is not None:
        serve_metrics(mechanism, loss, source.scores, fitted.max_error)
    return model
