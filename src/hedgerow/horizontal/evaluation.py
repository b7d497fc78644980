"""A model's metrics over all the sites' rows, from secure sums."""

from collections.abc import Sequence

import msgspec
import numpy as np

from hedgerow.data.roles import NO_LABEL, Fold, Named, Roles
from hedgerow.data.table import Table
from hedgerow.disclosure.draws import split_jointly
from hedgerow.disclosure.floor import counted, require_rows
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.secure_sum import Integers, Reals, exact_square_sum, exact_sum
from hedgerow.horizontal.agreeing.grid import answer_search, search
from hedgerow.horizontal.warp import WARPED_BITS, warped
from hedgerow.models import metrics
from hedgerow.models.binning import sorted_keys
from hedgerow.models.classical.model import ClassicalModel
from hedgerow.models.losses import FailureTime, Logistic, Loss
from hedgerow.models.model import Metrics, Model


class EvaluationJob(Job, kw_only=True):
    model: Model
    test_fold: Fold | None = None  # only these rows
    person: str | None = None

    @property
    def roles(self) -> Roles:
        if (target := self.model.target) is None:
            return Roles(label=NO_LABEL, person=self.person)
        return Roles(label=target.name, event=target.event, person=self.person)

    @property
    def named(self) -> Named:
        return self.roles.named

    @property
    def columns(self) -> list[str]:
        return [*self.roles.special, *self.feature_names]

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.model.features]

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands(
            "evaluate",
            self.columns,
            singles_out_a_site=bool(self.test_fold and self.test_fold.by_site),
        )

    def text_columns(self) -> Sequence[str]:
        return [*self.model.text_columns, *self.roles.text_columns]

    def for_sites(self) -> "EvaluationJob":
        return msgspec.structs.replace(self, model=self.model.for_sites())


class ClassicalEvaluationJob(EvaluationJob, kw_only=True):
    """A job of its own, because models carry no tag by which a message could tell them apart."""

    model: ClassicalModel  # type: ignore[assignment]

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *self.model.head.other_columns]


class Admitted(Message):
    """There are enough rows to evaluate on."""


def evaluation_job(
    model: Model | ClassicalModel, test_fold: Fold | None = None, person: str | None = None
) -> EvaluationJob:
    if isinstance(model, ClassicalModel):
        return ClassicalEvaluationJob(model=model, test_fold=test_fold, person=person)
    return EvaluationJob(model=model, test_fold=test_fold, person=person)


def coordinate(job: EvaluationJob, sites: CoordinatorChannel, hooks: Hooks) -> Metrics:
    sites.conclusion(Admitted)
    return measure(sites, job.model.loss)


def serve(job: EvaluationJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    if job.test_fold:
        table = table.take(split_jointly(table, coordinator, None, 0, job.test_fold).tests)
    (rows,) = coordinator.hidden_total(counted(coordinator, table.n_rows))
    require_rows(coordinator.floor, rows, "A fold" if job.test_fold else "The evaluated set")
    coordinator.conclude(Admitted())
    share_measures(coordinator, job.model, table)


def measure(sites: CoordinatorChannel, loss: Loss) -> Metrics:
    names = list(metrics.row_metrics(loss))
    rows, *sums = sites.total(Reals(1 + len(names)))[0]
    require(rows > 0, "the sites' sums do not add up")
    results = {name: float(total / rows) for name, total in zip(names, sums, strict=True)}
    if "mean_squared_distance" in results:
        results = {"inertia": float(sums[0])} | results
    if "rmse" in results:
        total, squares = sites.total(Reals(2))[0]
        results = metrics.from_means(results, float(squares / rows - (total / rows) ** 2))
    if isinstance(loss, Logistic):
        (cells,) = search(sites, 1, WARPED_BITS, lambda _, c: metrics.blurs_ranking(c.sizes), 2)
        results = metrics.ranking_metrics(cells.counts) | results
    if isinstance(loss, FailureTime | metrics.ProportionalHazards):
        agreeing, pairs = sites.total(Integers((2,)))[0].tolist()
        # Pairs across sites would need every patient's time and risk in one place.
        name = "concordance" if len(sites.names) == 1 else "within_site_concordance"
        results = ({name: agreeing / pairs} if pairs else {}) | results
    return {"rows": int(rows), **results}


def share_measures(coordinator: SiteChannel, model: Model | ClassicalModel, table: Table) -> None:
    labels = model.labels(table) if model.target else np.zeros(table.n_rows)
    scores = model.scores(table).astype(np.float64)
    by_row = metrics.row_metrics(model.loss)
    sums = [exact_sum(of_rows(labels, scores), name) for name, of_rows in by_row.items()]
    coordinator.contribute((Reals(1 + len(sums)), [len(labels), *sums]))
    if "rmse" in by_row:
        moments = [exact_sum(labels, "labels"), exact_square_sum(labels, "labels")]
        coordinator.contribute((Reals(2), moments))
    if isinstance(model.loss, Logistic):
        secret = coordinator.common_key()
        keys = [warped(sorted_keys(scores[0, labels == k]), secret) for k in (0, 1)]
        answer_search(coordinator, [keys], WARPED_BITS)
    if isinstance(model.loss, FailureTime | metrics.ProportionalHazards):
        pairs = metrics.concordant_pairs(*coordinator.together(labels, scores[0]))
        coordinator.contribute((Integers((2,)), pairs))
