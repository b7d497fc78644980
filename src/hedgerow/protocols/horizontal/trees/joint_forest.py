"""Joint forests and single trees: all the sites' rows choose every split, as in pooled training.

Trees grow in batches, each by the protocol in `splits`, so the number of exchanges depends on the
depth and hardly on the number of trees.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import ClassVar, cast

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.fingerprint import salt
from hedgerow.data.table import Kind, Table
from hedgerow.disclosure.perturbation import Perturbation, PooledDigest, leaf_factors
from hedgerow.errors import DataError, ProtocolError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.federation.query import Query, SecureAggregator, answer
from hedgerow.federation.secure_sum import Integers, Reals, exact_sum
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.losses import forest_loss
from hedgerow.models.model import Model, Record
from hedgerow.models.settings import ForestSettings, Strategy
from hedgerow.models.target import Target, is_far_from_zero
from hedgerow.models.trees.binning import MAX_CODES, Bins, bin_table
from hedgerow.models.trees.forest import (
    ForestSource,
    TrainingRows,
    TreeBatch,
    fit_batch,
    order_categories,
)
from hedgerow.models.trees.impurity import criterion_of
from hedgerow.models.trees.thresholds import BinRanks, ForestContext, LabelScale
from hedgerow.models.trees.tree import Tree, making_many_trees
from hedgerow.protocols.horizontal.evaluation import coordinate_metrics, serve_metrics
from hedgerow.protocols.horizontal.job import (
    CHANGED_TABLE,
    MAX_ROWS,
    Census,
    RowsJob,
    SiteRows,
    pool_digest,
    restored,
    take_census,
)
from hedgerow.protocols.horizontal.setup.columns import agree_on_columns, share_columns
from hedgerow.protocols.horizontal.setup.trees import check_model, coordinate_coding, serve_coding
from hedgerow.protocols.horizontal.trees.splits import ThresholdServer, ThresholdSource

Labelled = tuple[NDArray[np.float64], NDArray[np.float64]]  # the training labels and weights
_MESSAGE_NODES = 1 << 17  # unless a single tree has more
_RANDOM_ORDERS = 64


class ForestJob(RowsJob, kw_only=True):
    """A random forest, extra trees or a single tree, by the strategy "joint"."""

    settings: ForestSettings
    strategy: ClassVar[Strategy] = "joint"

    def __post_init__(self) -> None:
        if self.task == "survival" or self.roles.event is not None:
            raise SettingError("Forests and single trees do not model survival. Use boosting.")
        super().__post_init__()


class ForestPlan(Message):
    """What is settled before the first tree."""

    model: Model  # with no trees
    bins: tuple[Bins, ...]
    class_weights: tuple[float, ...]
    scale: LabelScale
    category_order: tuple[list[int], ...] = ()

    def context(self) -> ForestContext:
        model = self.model
        settings = cast(ForestSettings, model.settings)
        return ForestContext(settings, model.target, model.features, self.bins, self.scale)

    def ranks(self) -> BinRanks:
        return BinRanks(self.context().layout, np.array(self.category_order, np.int64))


class Begin(Message):
    resumes: bool
    n_grown: int


class LabelKind(Message):
    """What the coordinator needs to know to bound the noise on sums of labels."""

    has_integer_labels: bool


class Trees(Message):
    """The next of the finished trees. The last of these says whether to measure the model."""

    trees: list[Tree]
    measures: bool


class Checkpoint(msgspec.Struct, frozen=True):
    """All that is needed to go on, and nothing secret: keys are made anew."""

    plan: ForestPlan
    census: Census
    trees: tuple[Tree, ...] = ()

    def check(self) -> None:
        """Raises ValueError if the trees do not fit the plan."""
        _averaging(self.plan.model, self.trees).__post_init__()


class LabelSums(Query[Labelled, list[Fraction]]):
    """The total weight and, for regression, the weighted sum of the labels."""

    is_regression: bool

    def layout(self) -> Reals:
        return Reals(2)

    def local(self, rows: Labelled) -> list[Fraction]:
        labels, weights = rows
        total = exact_sum(weights * labels, "weighted labels") if self.is_regression else Fraction()
        return [exact_sum(weights, "weights"), total]


class Deviation(Query[Labelled, list[Fraction]]):
    """The weighted sum of the labels' absolute deviations from their mean."""

    mean: float

    def layout(self) -> Reals:
        return Reals(1)

    def local(self, rows: Labelled) -> list[Fraction]:
        labels, weights = rows
        return [exact_sum(weights * np.abs(labels - self.mean), "weighted labels")]


class CategoryTotals(Query[TrainingRows, NDArray[np.int64]]):
    """The quantised sums by which categories are ordered."""

    context: ForestContext

    def layout(self) -> Integers:
        return Integers((self.context.n_sums, len(self.context.layout.category_slots)))

    def local(self, rows: TrainingRows) -> NDArray[np.int64]:
        return rows.category_totals()


# How a job's batches of trees grow. Given the trees' numbers, the coordinator's side makes their
# source, and a site's answers for them.
Sources = Callable[[range], ForestSource]
Server = Callable[[range, TreeBatch], object]


def _sources(sites: CoordinatorChannel, plan: ForestPlan) -> Sources:
    has_integer_labels, context = sites.conclusion(LabelKind).has_integer_labels, plan.context()
    return lambda _trees: ThresholdSource(sites, context, has_integer_labels)


def _server(
    coordinator: SiteChannel, plan: ForestPlan, rows: SiteRows, pooled: PooledDigest
) -> Server:
    coordinator.conclude(LabelKind(pooled.has_integer_labels))
    context = plan.context()

    def serve_batch(trees: range, batch: TreeBatch) -> None:
        noise = Perturbation(coordinator, pooled, np.zeros(len(trees), np.int64))
        server, settings = ThresholdServer(coordinator, batch, noise, context), context.settings
        server.serve(settings.max_depth, settings.min_samples_leaf, rows.has_uneven_rows)

    return serve_batch


def coordinate(
    job: ForestJob,
    sites: CoordinatorChannel,
    hooks: Hooks,
    growth: Callable[[CoordinatorChannel, ForestPlan], Sources] = _sources,
) -> Model:
    # 1. Agree on a plan, or take it from a checkpoint.
    state = restored(job, sites, hooks, Checkpoint)
    if state and hooks.roster_shrank:
        raise DataError(
            "A joint forest cannot go on without a site, since its sums with and without the "
            "site would give that site's away. Wait for the site, or use the strategy 'local'."
        )
    kinds = agree_on_columns(sites, job.roles.drop)
    sites.broadcast(Begin(state is not None, len(state.trees) if state else 0))
    census = take_census(sites)
    state = state or Checkpoint(_agree_on_plan(job, kinds, census.rows, sites), census)
    if census != state.census:
        raise DataError(CHANGED_TABLE)
    plan, n_trees = state.plan, job.settings.n_estimators
    sites.broadcast(plan)
    hooks.save(state)

    # 2. Grow the trees, a batch at a time.
    source_of, context, ranks = growth(sites, plan), plan.context(), plan.ranks()
    for trees in context.tree_batches(len(state.trees)):
        hooks.progress(trees.start, n_trees)
        grown = fit_batch(source_of(trees), context, ranks, trees, plan.class_weights)
        state = replace(state, trees=(*state.trees, *grown))
        hooks.save(state)
    hooks.progress(n_trees, n_trees)

    # 3. Hand out the finished trees, and evaluate them.
    measures = census.validation_rows > 0
    for some in _messages_of(state.trees):
        sites.broadcast(Trees(some, measures))
    metrics = coordinate_metrics(sites, plan.model.loss) if measures else {}
    record = Record(census.rows, census.validation_rows, [], metrics)
    return replace(_averaging(plan.model, state.trees), record=record)


def serve(
    job: ForestJob,
    table: Table,
    coordinator: SiteChannel,
    vault: Vault,
    growth: Callable[[SiteChannel, ForestPlan, SiteRows, PooledDigest], Server] = _server,
) -> Model:
    # 1. Agree on a plan, unless the coordinator has one from a checkpoint.
    kinds = share_columns(coordinator, table, job.roles.drop)
    begin, n_trees = coordinator.receive(Begin), job.settings.n_estimators
    require(0 <= begin.n_grown <= n_trees, "the job has not so many trees")
    rows = SiteRows.agree(job, table, coordinator)
    if not begin.resumes:
        _help_with_plan(job, kinds, rows, coordinator)
    plan, training_rows = _receive_plan(job, rows, coordinator)

    # 2. Answer for the trees, a batch at a time.
    labels = plan.model.labels(table)[rows.training]
    weights = rows.weights[rows.training] / plan.scale.mean_weight
    ranks, pooled = plan.ranks(), pool_digest(coordinator, rows, labels, weights)
    serve_batch = growth(coordinator, plan, rows, pooled)
    # In a leaf with one case, that class's exact sum would be the person's weight.
    factors = partial(leaf_factors, coordinator.floor, salt("leaf")) if job.roles.weight else None
    for numbers in training_rows.context.tree_batches(begin.n_grown):
        serve_batch(numbers, TreeBatch(training_rows, ranks, numbers, pooled.digest, factors))

    # 3. Take the finished trees, and evaluate them.
    trees: list[Tree] = []
    with making_many_trees():
        while len(trees) < n_trees:
            grown = coordinator.receive(Trees, limit=MAX_MESSAGE_BYTES)
            require(0 < len(grown.trees) <= n_trees - len(trees), "the job has not so many trees")
            trees += grown.trees
    try:
        model = _averaging(plan.model, trees)
    except ValueError:
        raise ProtocolError("The coordinator sent trees that do not fit the plan.") from None
    if grown.measures:
        serve_metrics(coordinator, model, table.take(rows.validates))
    return model


def _agree_on_plan(
    job: RowsJob, kinds: Mapping[str, Kind], n_rows: int, sites: CoordinatorChannel
) -> ForestPlan:
    coding, class_weights = coordinate_coding(job, kinds, sites)
    target, settings = coding.target, cast(ForestSettings, job.settings)
    criterion_of(settings, target)
    scale = _agree_on_scale(sites, target, n_rows)
    offset = scale.mean if is_far_from_zero(target, scale.mean, scale.spread) else 0.0
    loss = forest_loss(target)
    base = (0.0,) * loss.n_outputs
    model = Model(
        target=target,
        features=coding.features,
        settings=settings,
        loss=loss,
        offset=offset,
        base=base,
    )
    scale = replace(scale, mean=scale.mean - offset, leaf_rows=coding.leaf_rows)
    plan = ForestPlan(model, coding.bins, class_weights, scale)
    query = CategoryTotals(context := plan.context())
    if job.hides_category_totals:
        orders = context.layout.random_orders(_n_orders(job, context), settings.random_state)
        return replace(plan, category_order=tuple(orders.tolist()))
    totals = query.layout().zeros()
    if totals.size:
        sites.broadcast(plan)
        totals = SecureAggregator(sites).ask(query)
    return replace(plan, category_order=tuple(order_categories(context, totals).tolist()))


def _help_with_plan(
    job: RowsJob, kinds: Mapping[str, Kind], rows: SiteRows, coordinator: SiteChannel
) -> None:
    coding = serve_coding(job, kinds, rows, coordinator)
    target = coding.target
    labelled = rows.labels_and_weights(target)
    answer(coordinator, labelled, LabelSums(not target.classes))
    if not target.classes:
        answer(coordinator, labelled, Deviation)
    if not job.hides_category_totals and any(f.kind == "text" for f in coding.features):
        _, training_rows = _receive_rows(job, rows, coordinator)
        answer(coordinator, training_rows, CategoryTotals(training_rows.context))


def _receive_plan(
    job: RowsJob, rows: SiteRows, coordinator: SiteChannel
) -> tuple[ForestPlan, TrainingRows]:
    """The plan, once it is known to ask for no more than the job did, and the rows for it."""
    plan, training_rows = _receive_rows(job, rows, coordinator)
    layout, orders = training_rows.context.layout, plan.category_order
    slots = layout.category_slots.tolist()
    require(
        len(orders) == _n_orders(job, training_rows.context)
        and all(sorted(order) == slots for order in orders)
        and layout.is_category_order(np.array(orders, np.int64)),
        "a bad order of categories",
    )
    return plan, training_rows


def _n_orders(job: RowsJob, context: ForestContext) -> int:
    """Without totals to sort categories by, the trees take turns among random orders."""
    if job.hides_category_totals:
        return min(context.settings.n_estimators, _RANDOM_ORDERS)
    return context.n_orders


def _receive_rows(
    job: RowsJob, rows: SiteRows, coordinator: SiteChannel
) -> tuple[ForestPlan, TrainingRows]:
    plan, table, training = coordinator.receive(ForestPlan), rows.table, rows.training
    model, scale = plan.model, plan.scale
    check_model(job, table, model)
    require(
        len(plan.bins) == len(model.features)
        and all(bins.n_codes <= MAX_CODES for bins in plan.bins)
        and model.loss == forest_loss(model.target)
        and max(1, rows.trains.sum()) <= scale.rows <= MAX_ROWS
        and all(0 < size < math.inf for size in (scale.mean_weight, scale.spread))
        and math.isfinite(scale.mean)
        # Classes' numbers are indices in the kernels, and must reach them unchanged.
        and (not model.target.classes or (model.offset, scale.mean, scale.spread) == (0, 0, 1)),
        "the plan does not match the job",
    )
    labels, weights = model.labels(table)[training], rows.weights[training]
    binned = bin_table(table, model.features, plan.bins, training)
    keys = rows.hashes[training], table.units[training]
    return plan, TrainingRows(plan.context(), binned, labels, weights, *keys, rows.training_steps)


def _agree_on_scale(sites: CoordinatorChannel, target: Target, n_rows: int) -> LabelScale:
    aggregator = SecureAggregator(sites)
    weight, total = aggregator.ask(LabelSums(not target.classes))
    if not weight > 0:
        raise DataError("Every training row has a weight of zero.")
    if target.classes:
        return LabelScale(n_rows, float(weight / n_rows))
    mean = float(total / weight)
    (deviation,) = aggregator.request(Deviation(mean))
    return LabelScale(n_rows, float(weight / n_rows), mean, float(deviation / weight) or 1.0)


def _averaging(model: Model, trees: Sequence[Tree]) -> Model:
    """The model whose score is the mean of these trees."""
    weights = (1 / len(trees),) * len(trees) if len(trees) > 1 else ()
    return replace(model, trees=tuple(trees), weights=weights)


def _messages_of(trees: Sequence[Tree]) -> Iterator[list[Tree]]:
    size = max(1, _MESSAGE_NODES // max(len(tree.feature) for tree in trees))
    for start in range(0, len(trees), size):
        yield [tree.without_statistics() for tree in trees[start : start + size]]
