"""Sealed horizontal trees: joint boosting and joint forests, with splits chosen on secret shares.

The set-up, the rounds, the leaves and the checkpoints are those of the joint jobs. Only the source
of the splits differs (see `sealed_splits`), and no totals by category are taken.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import salt
from hedgerow.data.table import Table
from hedgerow.disclosure.floor import effective_rows
from hedgerow.disclosure.perturbation import PooledDigest
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import expect, require
from hedgerow.federation.secure_sum import Form, Integers
from hedgerow.models.model import Model
from hedgerow.models.trees.candidates import HESSIAN_BITS, Splits
from hedgerow.models.trees.forest import TreeBatch
from hedgerow.models.trees.grower import PrunedTrees, Pruner, TreeShape
from hedgerow.models.trees.histogram import NodeRows
from hedgerow.models.trees.newton import DIVERGED, Choice, GrownTrees, GrowthParams, SplitSums, grow
from hedgerow.models.trees.thresholds import BinRanks, Cuts, ForestContext, NodeBatch
from hedgerow.native import in_parallel
from hedgerow.protocols.horizontal.job import Census, SiteRows
from hedgerow.protocols.horizontal.trees import joint_forest
from hedgerow.protocols.horizontal.trees.boosting import (
    BoostingJob,
    Plan,
    coordinate_rounds,
    serve_rounds,
)
from hedgerow.protocols.horizontal.trees.joint_boosting import JointCoordinator, JointSite, Round
from hedgerow.protocols.horizontal.trees.joint_forest import ForestJob, ForestPlan
from hedgerow.protocols.horizontal.trees.sealed_splits import (
    Grown,
    Scoring,
    SealedServer,
    SealedSource,
    SplitFinder,
    require_own_rows,
)
from hedgerow.protocols.horizontal.trees.splits import Parts

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_LEVEL_CANDIDATES = 2048  # of a boosted tree; so many cost about as much as the level's flights
_FEWEST_CUTS, _MOST_CUTS, _FOREST_CUTS = 8, 64, 16  # of a column, in one node
_SIGNS = (0, 1, -1)


def _check_own_rows(_job: Job, weights: Floats, coordinator: SiteChannel) -> None:
    size = effective_rows(weights.sum(), (weights**2).sum())
    require_own_rows(coordinator, size, "The training set", n_leaves=2)


class SealedBoostingJob(BoostingJob, kw_only=True):
    hides_category_totals: ClassVar[bool] = True
    check_own_rows = _check_own_rows

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.settings.l1_regularization:
            # A winner that the penalty rules out would win, and be declined, in every round.
            raise SettingError(
                "On sites with the same columns, sealed splits cannot be ranked under an L1 "
                "penalty. Use l2_regularization (--l2) instead."
            )

    def demands(self, columns: Sequence[str]) -> Demands:
        return replace(super().demands(columns), is_sealed=True)


class SealedForestJob(ForestJob, kw_only=True):
    hides_category_totals: ClassVar[bool] = True
    check_own_rows = _check_own_rows

    def __post_init__(self) -> None:
        super().__post_init__()
        if (criterion := self.settings.criterion) in ("entropy", "poisson"):
            raise SettingError(
                f"Sealed trees are split by Gini or squared error, not {criterion!r}. "
                "Squared error serves for counts too, as with --task poisson and no criterion."
            )
        if self.task == "poisson" and not criterion:
            # The task's usual criterion would decline any winner that has no event on one side.
            settings = msgspec.structs.replace(self.settings, criterion="squared_error")
            msgspec.structs.force_setattr(self, "settings", settings)

    def demands(self, columns: Sequence[str]) -> Demands:
        return replace(super().demands(columns), is_sealed=True)


# Boosting


def coordinate_boosting(job: SealedBoostingJob, sites: CoordinatorChannel, hooks: Hooks) -> Model:
    return _marked(coordinate_rounds(job, sites, hooks, SealedCoordinator))


def serve_boosting(
    job: SealedBoostingJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> Model:
    return _marked(serve_rounds(job, table, coordinator, SealedSite))


class SealedCoordinator(JointCoordinator):
    sums_categories = False

    def __init__(self, sites: CoordinatorChannel, plan: Plan, census: Census) -> None:
        super().__init__(sites, plan, census)
        self._finder = SplitFinder(sites, Scoring(self._layout, is_boosting=True))
        self._effects = np.zeros((self._n_outputs, self._layout.n_slots + 256))
        self._seed = 0

    def _grow(
        self, begun: Round, params: GrowthParams, forms: list[Form]
    ) -> tuple[GrownTrees, Indices, Splits, list[Any]]:
        layout, settings, n_parallel = self._layout, self._settings, self._settings.trees_per_round
        first, steps = begun.number * n_parallel, np.tile(begun.steps, (n_parallel, 1))
        samples = [layout.sample_columns(settings, first + i) for i in range(n_parallel)]
        columns = np.repeat(samples, self._n_outputs, axis=0)
        self._seed = int(salt("cuts", settings.random_state, begun.number))
        params = replace(params, min_rows=1)  # rows are counted, and need not be judged by Hessians
        source = _GradientSource(self._finder, self._seed, columns, params, steps)
        grown = grow(source, params, steps)
        self._sites.broadcast(Grown())
        shape, ranks = grown.shape, BinRanks(layout, begun.category_order)
        leaf_sums, *statistics = self._sites.total(Integers((len(shape.leaves), 3)), *forms)
        splits = ranks.splits(Cuts.unpacked(source.made), shape.tree[shape.parents])
        self._note_effects(grown, splits)
        return grown, leaf_sums, splits, statistics

    def _note_effects(self, grown: GrownTrees, splits: Splits) -> None:
        """Credit the bins on each split's left with the gradient that this side had in excess."""
        shape, layout, parents = grown.shape, self._layout, grown.shape.parents
        (g, h), (g_left, h_left) = grown.sums[parents].T, grown.sums[shape.left[parents]].T
        bins, outputs = np.arange(256), shape.tree[parents, None] % self._n_outputs
        is_left = splits.goes_left & (bins < layout.sizes[splits.column, None])
        excess = (g_left - g * h_left / h) / np.maximum(is_left.sum(axis=1), 1)
        slots = layout.offsets[splits.column, None] + bins
        np.add.at(self._effects, (outputs, slots), is_left * excess[:, None])

    def _category_order(self, totals: Indices) -> Indices:
        """By their effects in the trees so far, which rest on node totals alone."""
        effects = self._effects[:, self._layout.category_slots]
        return self._layout.random_orders(self._n_outputs, self._seed, effects)


class _GradientSource(SealedSource):
    """`columns` and `steps` have a row for each tree."""

    def __init__(
        self,
        finder: SplitFinder,
        seed: int,
        columns: NDArray[np.bool_],
        params: GrowthParams,
        steps: Floats,
    ) -> None:
        super().__init__(finder, len(steps), seed)
        self._columns, self._params, self._steps = columns, params, steps
        self._too_small: set[int] = set()  # to split, in the newest level

    def split_sums(self, nodes: Indices, _totals: Indices | None) -> Iterator[SplitSums]:
        winners, left, totals = (np.zeros((len(nodes), *n), np.int64) for n in [(), (3,), (4,)])
        if (tried := np.array([node not in self._too_small for node in nodes.tolist()])).any():
            columns = self._columns[self._shape.tree[nodes[tried]]]
            n_cuts = _LEVEL_CANDIDATES * len(self._columns) // columns.sum()
            n_cuts = np.clip(n_cuts, _FEWEST_CUTS, _MOST_CUTS)
            cuts = self._sampler.draw(nodes[tried], columns, n_cuts)
            winners[tried], left[tried], totals[tried] = self._try(nodes[tried], cuts, self._limits)
        sides = np.column_stack([left[:, 0], totals[:, 0] - left[:, 0]])
        self._sides = dict(zip(nodes.tolist(), sides, strict=True))  # the rows of each
        # The winner stands in the group of its monotone constraint, and the others are empty.
        is_group = self._layout.signs[Cuts.unpacked(winners).column, None] == _SIGNS
        pairs = is_group * ((left[:, 2:] << HESSIAN_BITS) + left[:, 1:2])
        groups = [(1, sign) for sign in _SIGNS]
        yield SplitSums(pairs, HESSIAN_BITS, groups, totals[:, [2, 1]], totals[:, 0])

    def split(self, choices: list[Choice]) -> None:
        nodes, _, left_is_larger = zip(*choices, strict=True)
        rows = np.concatenate([self._sides[node] for node in nodes])
        is_small = rows < 2 * self._finder.terms.min_rows
        self._too_small = set((len(self._shape) + np.flatnonzero(is_small)).tolist())
        self._divide(np.array(nodes), np.array(left_is_larger))

    def _limits(self, nodes: Indices, totals: Indices) -> tuple[Floats, Floats]:
        rows, hessians, _, magnitudes = totals.T
        if not 0 <= min(hessians.min(), magnitudes.min()) <= (hessians + magnitudes).max() < 2**31:
            raise DataError(DIVERGED)
        steps = self._steps[self._shape.tree[nodes], 1]
        return self._params.least_hessian(hessians, rows, steps), self._params.penalty.l2 / steps


class SealedSite(JointSite):
    sums_categories = False

    def __init__(self, coordinator: SiteChannel, plan: Plan, rows: SiteRows) -> None:
        super().__init__(coordinator, plan, rows)
        scoring, min_leaf = Scoring(self._layout, is_boosting=True), self._settings.min_samples_leaf
        self._server = SealedServer(coordinator, scoring, rows, min_leaf)

    def _grow(self, message: Round, in_steps: Indices, statistics: Parts) -> Pruner:
        shards, shape = self._growing, TreeShape(len(in_steps))
        ranks = BinRanks(self._layout, message.category_order)
        if in_steps.max() >= 2**31:
            raise DataError(DIVERGED)

        def gather(nodes: Indices, _rounding: Floats) -> Iterator[NodeRows]:
            return (rows for shard in shards for rows in shard.gather(nodes))

        def split(parents: Indices, cuts: Cuts) -> None:
            splits = ranks.splits(cuts, shape.tree[parents])
            in_parallel(lambda shard: shard.split(parents, splits), shards)
            shape.split(parents)

        self._server.serve(range(shape.n_trees), ranks, self._settings.max_depth, gather, split)
        pruner = Pruner(shape, lambda *_: None)  # every leaf has the floor already
        sums = self._leaf_sums(pruner)
        self._coordinator.contribute((Integers(sums.shape), sums), *statistics)
        return pruner


# Forests and single trees


def coordinate_forest(job: SealedForestJob, sites: CoordinatorChannel, hooks: Hooks) -> Model:
    def sources(sites: CoordinatorChannel, plan: ForestPlan) -> joint_forest.Sources:
        return partial(_ForestSource, SplitFinder(sites, _scoring(plan)), plan.context())

    return _marked(joint_forest.coordinate(job, sites, hooks, sources))


def serve_forest(
    job: SealedForestJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> Model:
    return _marked(joint_forest.serve(job, table, coordinator, vault, _forest_server))


def _marked(model: Model) -> Model:
    """So that a model that is loaded and fitted again stays sealed."""
    return msgspec.structs.replace(model, protocol="sealed")


class _ForestSource(SealedSource):
    def __init__(self, finder: SplitFinder, context: ForestContext, trees: range) -> None:
        seed = salt("cuts", context.settings.random_state, trees.start)
        super().__init__(finder, len(trees), int(seed))
        self._context = context
        self._batches: list[NodeBatch] = []

    def split_sums(self, nodes: Indices, batches: list[NodeBatch]) -> Iterator[Indices]:
        context, self._batches = self._context, batches
        most_cuts = _MOST_CUTS if context.settings.model == "tree" else _FOREST_CUTS
        for batch in batches:
            columns = self._sampler.columns(batch.nodes, context.n_columns)
            cuts = self._sampler.draw(batch.nodes, columns, min(batch.n_cuts, most_cuts))
            _, left, totals = self._try(batch.nodes, cuts, _no_limits, batch.rounding)
            magnitudes = np.broadcast_to(totals[:, -1:], left.shape)
            yield np.stack([left, totals[:, :-1], magnitudes], axis=1)

    def split(self, choices: list[Indices]) -> None:
        chosen = [batch.nodes[places] for batch, places in zip(self._batches, choices, strict=True)]
        parents = np.sort(np.concatenate(chosen))
        self._divide(parents, np.zeros(len(parents), bool))  # `fit_batch` finds the larger sides

    def max_noise(self, label_steps: Floats) -> Indices:
        return np.zeros(len(label_steps), np.int64)

    def finish(self, grown: TreeShape) -> PrunedTrees:
        self._finder.sites.broadcast(Grown())
        (sums,) = self._finder.sites.total(Integers((len(grown.leaves), self._context.n_sums + 1)))
        return PrunedTrees(grown, np.arange(len(grown)), sums, self.made)


def _forest_server(
    coordinator: SiteChannel, plan: ForestPlan, rows: SiteRows, _pooled: PooledDigest
) -> joint_forest.Server:
    context, ranks = plan.context(), plan.ranks()
    server = SealedServer(coordinator, _scoring(plan), rows, context.min_rows)

    def serve_batch(trees: range, batch: TreeBatch) -> None:
        def gather(nodes: Indices, rounding: Floats) -> Iterator[NodeRows]:
            expect(rounding, float, 0 if context.n_classes else len(nodes), 2)
            can_round = np.isfinite(rounding).all() and (rounding[:, 1] > 0).all()
            require(can_round, "labels cannot be rounded so")
            return batch.gather(nodes, rounding)

        server.serve(trees, ranks, context.settings.max_depth, gather, batch.split_at)
        sums = batch.leaf_sums(batch.pruner())[0]
        coordinator.contribute((Integers(sums.shape), sums))

    return serve_batch


def _scoring(plan: ForestPlan) -> Scoring:
    context, weights = plan.context(), plan.class_weights
    is_proper = len(weights) == context.n_classes and 0 <= min(weights, default=0) < np.inf
    require(not weights or (is_proper and 0 < max(weights) < np.inf), "bad class weights")
    return Scoring(context.layout, weights or (1.0,) * context.n_classes)


def _no_limits(nodes: Indices, _totals: Indices) -> tuple[Floats, float]:
    return np.ones(len(nodes)), 0.0
