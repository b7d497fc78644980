"""The set-up of joint tree models, with each step's two sides together.

`coordinate_coding` and `serve_coding` settle how the label and the features become numbers. For
boosting, `coordinate_objective` and `serve_objective` then settle the loss and the base scores.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import Roles
from hedgerow.data.table import Kind, Table, fold
from hedgerow.disclosure.bins import merging_notes, require_splits
from hedgerow.disclosure.cells import quantiles
from hedgerow.errors import DataError, ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Message, require
from hedgerow.federation.query import Layout, Query, SecureAggregator, answer, hidden_sum
from hedgerow.federation.secure_sum import Reals, exact_square_sum, exact_sum
from hedgerow.models import losses
from hedgerow.models.model import Model
from hedgerow.models.offsets import read_offsets
from hedgerow.models.scorecard import require_bad_outcome
from hedgerow.models.settings import BoostingSettings, TreeSettings
from hedgerow.models.target import Target, class_weights, in_declared_order, is_far_from_zero
from hedgerow.models.trees.binning import Bins
from hedgerow.protocols.horizontal.job import RowsJob, SiteRows
from hedgerow.protocols.horizontal.setup.columns import feature_kinds, kind_of
from hedgerow.protocols.horizontal.setup.features import (
    SortCategories,
    SortedCategories,
    agree_on_bins,
    agree_on_features,
)
from hedgerow.protocols.horizontal.setup.offsets import (
    coordinate_base,
    coordinate_screening,
    serve_base,
    serve_screening,
)
from hedgerow.protocols.horizontal.setup.target import agree_on_target, is_target_of, require_floor

Floats = NDArray[np.float64]


class Labels(NamedTuple):
    """Of a site's training rows."""

    values: Floats
    weights: Floats


class Coding(Message):
    target: Target
    features: tuple[Feature, ...]
    bins: tuple[Bins, ...]
    leaf_rows: int  # that it takes to reach the floor, on average


class ClassTotals(Query[Labels, Any]):
    """The total weight of each class."""

    n_classes: int

    def layout(self) -> Layout:
        return Reals(self.n_classes)

    def local(self, rows: Labels) -> Any:
        return [exact_sum(rows.weights[rows.values == k], "weights") for k in range(self.n_classes)]


def coordinate_coding(
    job: RowsJob, kinds: Mapping[str, Kind], sites: CoordinatorChannel
) -> tuple[Coding, tuple[float, ...]]:
    """Returns what the sites conclude, and the classes' weights."""
    kind_of(kinds, job.roles.label)
    feature_kinds(job.roles, kinds)
    aggregator = SecureAggregator(sites)
    for _ in range(len(kinds)):
        coding = sites.conclusion(Coding, SortCategories)
        if isinstance(coding, Coding):
            break
        sites.broadcast(SortedCategories(aggregator.ask(cast(SortCategories, coding))))
    else:
        raise ProtocolError("The sites have sorted more columns than they have.")
    require(len(coding.bins) == len(coding.features), "each feature needs its bins")
    wanted, classes = cast(TreeSettings, job.settings).class_weight, coding.target.classes
    totals = aggregator.ask(ClassTotals(len(classes))) if wanted == "balanced" and classes else None
    return coding, class_weights(coding.target, wanted, totals)


def serve_coding(
    job: RowsJob,
    kinds: Mapping[str, Kind],
    rows: SiteRows,
    coordinator: SiteChannel,
    start: Model | None = None,
) -> Coding:
    """A model to `start` from keeps its classes and categories."""
    roles, table, settings = job.roles, rows.table, cast(TreeSettings, job.settings)
    if start:
        _check_warm_start(start.target, roles)
    label = kind_of(kinds, roles.label)
    target = start.target if start else agree_on_target(coordinator, table, *label, roles, job.task)
    require_floor(coordinator, target, rows)
    require_bad_outcome(settings, roles, target, table, lambda own: hidden_sum(coordinator, own))
    if start:
        features = start.features
    else:
        sorts_by = None if job.hides_category_totals else target
        features = agree_on_features(coordinator, rows, feature_kinds(roles, kinds), sorts_by)
    _check_features(features, roles, table)
    bins = agree_on_bins(coordinator, rows, features, settings.max_bins)
    require_splits(coordinator.floor, features, bins, job.named_features)
    coordinator.notes += merging_notes(features, bins, coordinator.floor.rows)
    coordinator.conclude(coding := Coding(target, features, bins, rows.leaf_rows))
    if settings.class_weight == "balanced":
        labels = Labels(*rows.labels_and_weights(target))
        answer(coordinator, labels, ClassTotals(len(target.classes)))
    return coding


def check_model(job: RowsJob, table: Table, model: Model) -> None:
    """A site's check of a model that the coordinator sends."""
    _check_features(model.features, job.roles, table)
    is_asked_for = is_target_of(model.target, job.roles) and model.settings == job.settings
    has_offset = fold(model.offset_column or "") == fold(job.roles.offset or "")
    require(is_asked_for and has_offset, "the model does not match the job")


def _check_warm_start(target: Target, roles: Roles) -> None:
    if not is_target_of(target, roles):
        raise DataError(f"The model to go on from predicts {target.name!r}, not this label.")
    if in_declared_order(target.classes, (), roles.positive or None) != target.classes:
        raise DataError("The model to go on from has another positive class.")


def _check_features(agreed: Sequence[Feature], roles: Roles, table: Table) -> None:
    expected = {fold(name) for name in roles.features(table.names)}
    if odd := expected ^ {fold(feature.name) for feature in agreed}:
        raise DataError(f"The model's features and the table's differ in column {min(odd)!r}.")
    require(len(agreed) == len(expected), "a feature is listed twice")


class LabelMoments(Query[Floats, tuple[float, float]]):
    """The unweighted mean and standard deviation of a numeric label."""

    def layout(self) -> Layout:
        return Reals(3)

    def local(self, rows: Floats) -> Any:
        return len(rows), exact_sum(rows, "labels"), exact_square_sum(rows, "labels")

    def decode(self, totals: Any) -> tuple[float, float]:
        count, total, squares = totals
        return float(total / count), float(max(squares / count - (total / count) ** 2, 0)) ** 0.5


class TargetSums(Query[Labels, Any]):
    """The total weight, and the weighted sum of each output's target."""

    loss: losses.AnyLoss

    def layout(self) -> Layout:
        return Reals(1 + self.loss.n_outputs)

    def local(self, rows: Labels) -> Any:
        targets = (1, *self.loss.targets(rows.values))
        return [exact_sum(rows.weights * row, "weighted labels") for row in targets]


class Shift(Message):
    value: float


class Quartiles(Message):
    values: tuple[float, float, float]


class AgreedLoss(Message):
    loss: losses.AnyLoss


def coordinate_objective(
    sites: CoordinatorChannel,
    target: Target,
    settings: BoostingSettings,
    weight_of_class: tuple[float, ...],
    has_offsets: bool,
) -> tuple[losses.AnyLoss, float, tuple[float, ...]]:
    """Returns the loss, what is taken off labels that are far from zero, and the base scores."""
    if has_offsets:
        coordinate_screening(sites)
    aggregator = SecureAggregator(sites)
    mean, deviation = (0.0, 0.0) if target.classes else aggregator.ask(LabelMoments())
    offset = mean if is_far_from_zero(target, mean, deviation) else 0.0
    sites.broadcast(Shift(offset))
    median = spread = np.nan
    if losses.loss_for(target, settings).is_robust:
        low, median, high = sites.conclusion(Quartiles).values
        spread = high - low
    loss = losses.loss_for(target, settings, mean, spread if spread > 0 else deviation or 1.0)
    sites.broadcast(AgreedLoss(loss))

    weight, *totals = np.array(aggregator.ask(TargetSums(loss)), float)
    if weight_of_class:
        by_class = np.array([weight - totals[0], *totals] if len(totals) == 1 else totals)
        by_class *= weight_of_class
        weight, totals = by_class.sum(), by_class[-len(totals) :].tolist()
    if not weight > 0:
        raise DataError("Every training row has a weight of zero.")
    base = loss.start(np.array(totals) / weight) if np.isnan(median) else np.array([median])
    if has_offsets and target.task != "regression":
        base[0] = coordinate_base(sites, float(base[0]), weight_of_class)
    return loss, offset, tuple(base.astype(np.float32).tolist())


def serve_objective(
    coordinator: SiteChannel,
    target: Target,
    settings: BoostingSettings,
    rows: SiteRows,
) -> None:
    labels, weights = rows.labels_and_weights(target)
    wanted = losses.loss_for(target, settings)
    if column := rows.offset_column:
        _, centre = serve_screening(coordinator, rows, column, target, wanted)
        offsets = read_offsets(rows.table, column, target)[rows.training]
        labels = labels - offsets if target.task == "regression" else labels
    if not target.classes:
        answer(coordinator, labels[:, 0] if target.event else labels, LabelMoments())
    labels = labels - coordinator.receive(Shift).value
    if wanted.is_robust:
        low, median, high = quantiles(coordinator, [labels], (0.25, 0.5, 0.75))[0].tolist()
        coordinator.conclude(Quartiles((low, median, high)))
    loss = coordinator.receive(AgreedLoss).loss
    require(loss.n_outputs <= max(1, len(target.classes)), "the loss does not suit the label")
    answer(coordinator, Labels(labels, weights), TargetSums(loss))
    if column and target.task != "regression":
        serve_base(coordinator, target, loss, labels, offsets, weights, centre)
