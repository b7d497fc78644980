"""A model's metrics over all the sites' rows, by secure aggregation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import NO_LABEL, Fold, Named, Roles, named_roles, without
from hedgerow.data.study import Study
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.basis import four_digits
from hedgerow.disclosure.draws import split_jointly
from hedgerow.disclosure.floor import RequireRows, RowCounts
from hedgerow.disclosure.perturbation import blurred_terms, blurs_metrics, rounded_by_unit
from hedgerow.errors import SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.query import (
    HiddenAggregator,
    Layout,
    Query,
    SecureAggregator,
    answer,
)
from hedgerow.federation.secure_sum import Integers, Reals, exact_square_sum, exact_sum
from hedgerow.models import metrics
from hedgerow.models.glm.cases import Count
from hedgerow.models.losses import FailureTime, Logistic, Loss
from hedgerow.models.model import Metrics, Model
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import checked
from hedgerow.models.validation import Scored
from hedgerow.models.validation_tables import Figure, Validation
from hedgerow.protocols.horizontal import validation
from hedgerow.protocols.horizontal.job import MAX_ROWS, SiteRows
from hedgerow.protocols.horizontal.setup.target import require_floor
from hedgerow.protocols.horizontal.validation import Bands, Detail

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


class EvaluationJob(Job, kw_only=True):
    model: Model
    test_fold: Fold | None = None  # only these rows
    person: str | None = None
    detail: Detail | UnsetType = UNSET  # if it is set, the result is a `Validation`
    standing: Count | Literal["near"] = "near"  # each site sets it, as it admits the job

    def __post_init__(self) -> None:
        if self.detail and not (target := self.model.target):
            raise SettingError("Clusters have no label to be validated against.")
        if self.detail and self.detail.entry and not (target and target.event):
            raise SettingError("An entry time applies only to survival.")
        if self.by and not without([self.by], self.roles.special):
            raise SettingError(f"{self.by!r} cannot be the groups, since it has another role.")

    @property
    def by(self) -> str | None:
        """The column of groups."""
        return self.detail.by if self.detail and not self.detail.by_site else None

    @property
    def roles(self) -> Roles:
        if (target := self.model.target) is None:
            return Roles(label=NO_LABEL, person=self.person)
        entry = (self.detail and self.detail.entry) or UNSET
        return Roles(label=target.name, event=target.event, person=self.person, entry=entry)

    @property
    def named(self) -> Named:
        return self.roles.named + named_roles(groups=self.by)

    @property
    def columns(self) -> list[str]:
        return [*(name for _, name in self.named), *self.feature_names, *self.other_columns]

    @property
    def declared_groups(self) -> tuple[str, ...]:
        """A job that has these is given the flags of the study's subsets too."""
        return self.detail.declared_groups if self.detail else ()

    def complete_columns(self, columns: Sequence[str]) -> list[str]:
        """Those in which a blank excludes a row."""
        if not (isinstance(self.model, ClassicalModel) and self.model.design.formula):
            return []
        roles = [name for role, name in self.roles.named if role != "person"]
        names = [*roles, *self.feature_names, *self.other_columns]
        return without(names, without(names, columns))  # a term for the site is no column

    def under(self, study: Study | None, columns: Sequence[str]) -> Self:
        """With what a site's own study and columns say, whatever the coordinator has sent."""
        if not (detail := self.detail):
            return self
        study = study or Study.declaring(self.named)
        is_cox = isinstance(self.model.loss, metrics.ProportionalHazards)
        detail = replace(
            detail,
            entry=detail.entry or (study.only("entry") if is_cox else None),
            declared_groups=tuple(sorted(study.names("groups", "treatment"), key=fold)),
            has_people=bool(study.person),
            by_site=fold(detail.by or "") == "site" and "site" not in map(fold, columns),
        )
        return replace(self, detail=detail)

    @property
    def other_columns(self) -> list[str]:
        return self.model.other_columns

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.model.features]

    @property
    def model_features(self) -> Sequence[Feature]:
        return self.model.features

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands(
            "evaluate",
            self.columns,
            singles_out_a_site=any(part and part.by_site for part in (self.test_fold, self.detail)),
        )

    def text_columns(self) -> Sequence[str]:
        # A feature is read as the model needs it, even if it is the groups too.
        groups = without([self.by], self.feature_names) if self.by else []
        return [*self.model.text_columns, *self.roles.text_columns, *groups]

    def for_sites(self) -> "EvaluationJob":
        return replace(self, model=self.model.for_sites())


class ClassicalEvaluationJob(EvaluationJob, kw_only=True):
    """A job of its own, because models carry no tag by which a message could tell them apart."""

    model: ClassicalModel  # type: ignore[assignment]

    @property
    def other_columns(self) -> list[str]:
        return self.model.head.other_columns


class Ranked(Message):
    n_bands: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]  # of scores, for two classes


def evaluation_job(
    model: Model | ClassicalModel,
    test_fold: Fold | None = None,
    person: str | None = None,
    **detail: Any,
) -> EvaluationJob:
    """With any field of `Detail`, it is a validation."""
    values: dict[str, Any] = {"model": model, "test_fold": test_fold, "person": person}
    if detail:
        detail["entry"] = detail.get("entry") or (model.target and model.target.entry)
        values["detail"] = checked(Detail, detail | {"has_people": person is not None})
    return (ClassicalEvaluationJob if isinstance(model, ClassicalModel) else EvaluationJob)(
        **values
    )


def coordinate(job: EvaluationJob, sites: CoordinatorChannel, hooks: Hooks) -> Metrics | Validation:
    if not job.detail:
        return coordinate_metrics(sites, job.model.loss)
    if not sites.conclusion(validation.Shown).is_shown:
        return Validation()
    plain, figures = coordinate_metrics(sites, job.model.loss), []
    result = sites.conclusion(validation.Validated).result
    for figure in result.figures:
        if figure.metric == "concordance" and len(sites.names) > 1:
            figure = replace(figure, metric="within_site_concordance")
        if (figure.group, figure.outcome) == (None, None) and figure.metric in plain:
            figure = replace(figure, estimate=plain[figure.metric])
        figures.append(figure)
    # The plain metrics come first, and stand even if their intervals cannot be had.
    whole = {name: Figure(metric=name, estimate=value) for name, value in plain.items()}
    whole |= {f.metric: f for f in figures if (f.group, f.outcome) == (None, None)}
    parts = [f for f in figures if (f.group, f.outcome) != (None, None)]
    return replace(result, figures=[*whole.values(), *parts])


def serve(job: EvaluationJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    # It builds on the fits, which end with this module's metrics.
    from hedgerow.protocols.horizontal.scored_rows import scored_rows

    model, target, detail = job.model, job.model.target, job.detail
    parts = validation.find_parts(coordinator, table, job.by, job.demands(()).singles_out_a_site)
    complete, divides_a_subset = job.complete_columns(table.names), bool(job.subset and job.by)
    kept = scored_rows(coordinator, model, table, complete, job.standing, parts, divides_a_subset)
    if kept is not None:
        table, parts = table.take(kept), parts and parts._replace(codes=parts.codes[kept])
    is_part = bool(job.subset or kept is not None or (job.test_fold and detail and detail.curves))
    if detail and target:
        is_shown = validation.is_shown(coordinator, table, target, job.test_fold)
        coordinator.conclude(validation.Shown(is_shown))
        if not is_shown:
            return
    if job.test_fold:
        tests = split_jointly(table, coordinator, None, 0, job.test_fold).tests
        table, parts = table.take(tests), parts and parts._replace(codes=parts.codes[tests])
    if coordinator.floor.binds and target and (detail or not job.test_fold):
        # Everyone knows whose rows these are, so an exact loss would name a few odd ones out.
        require_floor(coordinator, target, SiteRows.whole(table, coordinator.floor))
    if not (detail and target):
        serve_metrics(coordinator, model, table)
        return
    groups = validation.Groups.agree(coordinator, table, detail, target, parts)
    scores, bands = serve_metrics(coordinator, model, table)
    sets = validation.Sets(coordinator, detail, groups, table.units, is_part)
    result = sets.measure(Scored.of(model, table, scores, detail.entry), target, bands)
    coordinator.conclude(validation.Validated(result))


def coordinate_metrics(sites: CoordinatorChannel, loss: Loss) -> Metrics:
    """The coordinator's side of an evaluation, or of the validation that ends a fit."""
    aggregator, n_bands = SecureAggregator(sites), sites.conclusion(Ranked).n_bands
    n_rows, results = aggregator.ask(MeanMetrics(loss))
    if "rmse" in results:
        results = metrics.from_means(results, aggregator.ask(LabelVariance(n_rows)))
    if isinstance(loss, Logistic):
        results = aggregator.ask(RankingMetrics(n_bands)) | results
    if isinstance(loss, FailureTime | metrics.ProportionalHazards):
        results = aggregator.ask(Concordance(len(sites.names))) | results
    if blurs_metrics(sites.floor):  # further digits are noise
        results = {name: four_digits(np.array(value)).item() for name, value in results.items()}
    return {"rows": n_rows, **results}


def serve_metrics(
    coordinator: SiteChannel, model: Model | ClassicalModel, table: Table
) -> tuple[Floats, Bands | None]:
    """A site's side of `coordinate_metrics`, on the rows to be evaluated. Returns their scores."""
    labels = model.labels(table) if model.target else np.zeros(table.n_rows)
    loss, scores = model.loss, model.scores(table).astype(np.float64)
    n_rows = int(HiddenAggregator(coordinator).ask(RequireRows(table.n_rows, "The evaluated set")))
    if not model.target:  # k-means scores a cluster, and the squared distance from its centre
        # An exact inertia is an equation in the clusters' exact sums, and would undo their jitter.
        scores[1] = rounded_by_unit(coordinator.floor, scores[1], table.units, n_rows)
    bands = Bands.find(coordinator, scores[0]) if isinstance(loss, Logistic) else None
    counts = bands and _band_counts(coordinator, bands, labels == 1)
    coordinator.conclude(Ranked(len(counts[0]) if counts else 0))
    answer(coordinator, Terms(labels, scores, table.units, coordinator.floor), MeanMetrics(loss))
    if "rmse" in metrics.row_metrics(loss):
        answer(coordinator, labels, LabelVariance(n_rows))
    if counts:
        answer(coordinator, counts, RankingMetrics(len(counts[0])))
    if isinstance(loss, FailureTime | metrics.ProportionalHazards):
        rows = coordinator.together(labels, scores[0])
        answer(coordinator, rows, Concordance(len(coordinator.names)))
    return scores, bands


class Terms(NamedTuple):
    labels: Floats
    scores: Floats
    units: NDArray[np.uint64]  # which key each row's noise
    floor: Floor


class MeanMetrics(Query[Terms, tuple[int, Metrics]]):
    """The number of rows, and the metrics that are means over them."""

    loss: Loss

    def layout(self) -> Layout:
        return Reals(1 + len(metrics.row_metrics(self.loss)))

    def local(self, rows: Terms) -> Any:
        return [len(rows.labels)] + [
            exact_sum(blurred_terms(rows.floor, metric(rows.labels, rows.scores), rows.units), name)
            for name, metric in metrics.row_metrics(self.loss).items()
        ]

    def decode(self, totals: Any) -> tuple[int, Metrics]:
        n_rows, *sums = totals
        require(n_rows >= 1, "the sites' sums do not add up")
        named = zip(metrics.row_metrics(self.loss), sums, strict=True)
        means = {name: float(total / n_rows) for name, total in named}
        inertia = {"inertia": float(sums[0])} if "mean_squared_distance" in means else {}
        return int(n_rows), inertia | means


class LabelVariance(Query[Floats, float]):
    """The denominator of R squared."""

    n_rows: int

    def layout(self) -> Layout:
        return Reals(2)

    def local(self, rows: Floats) -> Any:
        return exact_sum(rows, "labels"), exact_square_sum(rows, "labels")

    def decode(self, totals: Any) -> float:
        return float(totals[1] / self.n_rows - (totals[0] / self.n_rows) ** 2)


class RankingMetrics(Query[tuple[Indices, int], Metrics]):
    """AUC and the Kolmogorov-Smirnov statistic, from each site's `_band_counts`."""

    n_bands: int

    def layout(self) -> Layout:
        return Integers((self.n_bands, 2)), Integers(())

    def local(self, rows: tuple[Indices, int]) -> Any:
        return rows

    def decode(self, totals: Any) -> Metrics:
        return metrics.ranking_metrics(totals[0], int(totals[1]))


class Concordance(Query[tuple[Floats, ...], Metrics]):
    """Harrell's C, from labels and risks, over pairs of rows at the same site. Pairs across sites
    would need every patient's time and risk in one place."""

    n_sites: int

    def layout(self) -> Layout:
        return Integers((2,))

    def local(self, rows: tuple[Floats, ...]) -> Any:
        return metrics.concordant_pairs(*rows)

    def decode(self, totals: Any) -> Metrics:
        agreeing, pairs = totals.tolist()
        name = "concordance" if self.n_sites == 1 else "within_site_concordance"
        return {name: agreeing / pairs} if pairs else {}


def _band_counts(
    coordinator: SiteChannel, bands: Bands, is_positive: NDArray[np.bool_]
) -> tuple[Indices, int]:
    """This site's (bands, 2) counts of each class, and its part of one correction for the order
    within all the bands."""
    floor, (cells, band_of_cell, cell_of_row) = coordinator.floor, bands
    counts = np.bincount(
        2 * band_of_cell[cell_of_row] + is_positive, None, 2 * band_of_cell[-1] + 2
    )
    counts = counts.reshape(-1, 2)

    # With few rows in a class, the correction would place them more finely than the bands do.
    if floor.binds:
        classes = HiddenAggregator(coordinator).ask(RowCounts(counts.sum(axis=0)))
        if classes.min() < floor.rows:
            return counts, 0
    band_sizes = np.bincount(band_of_cell, cells.sizes).astype(np.int64)
    shifts = _twice_midranks(cells.sizes) - _twice_midranks(band_sizes)[band_of_cell]
    return counts, int(shifts[cell_of_row[is_positive]].sum())


def _twice_midranks(sizes: Indices) -> Indices:
    return 2 * np.cumsum(sizes) - sizes
