"""Joint boosting, the default strategy: every split rests on all the sites' rows. The model equals
Hedgerow's on the pooled rows, which has the same quantisation and the same noise on its splits.

A round takes one exchange for each level of its trees, one in which the sites count the leaves'
rows, and one for the leaves' precise sums (see `splits`). The statistics that the next round needs
travel with that last one, and the leaves' values with the next round's first message. Those
statistics are the sums of |g| and of h, the validation loss, and each category's G and H.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.data.table import Table
from hedgerow.disclosure.floor import effective_rows, require_rows
from hedgerow.disclosure.perturbation import (
    Perturbation,
    leaf_factors,
    noise_streams,
    rounded_losses,
)
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.query import hidden_sum
from hedgerow.federation.secure_sum import Form, Integers, Residues
from hedgerow.models.model import Model
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.trees.candidates import Layout, Splits, unpack
from hedgerow.models.trees.coarsening import ColumnUsage, round_candidates
from hedgerow.models.trees.gradients import (
    NO_LEAVES,
    HistogramTrees,
    Rounding,
    leaf_sums,
    with_parallel_trees,
)
from hedgerow.models.trees.grower import Pruner
from hedgerow.models.trees.newton import GrownTrees, GrowthParams, grow, shrunk_values
from hedgerow.models.trees.tree import Tree, assemble
from hedgerow.native import in_parallel
from hedgerow.protocols.horizontal.job import Census, SiteRows, pool_digest
from hedgerow.protocols.horizontal.trees.boosting import (
    BoostingJob,
    CoordinatorRounds,
    Plan,
    QuantisationScales,
    RoundResult,
    SiteRounds,
    ValidationLoss,
    coordinate_rounds,
    serve_rounds,
)
from hedgerow.protocols.horizontal.trees.splits import HistogramServer, HistogramSource, Parts

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
# Quantisation steps, as fractions of the mean |g| and the mean Hessian. Equal Hessians
# must not be a whole number of steps, or their sums would count rows exactly.
_STEP_FRACTIONS = np.array([0.5, 0.4])
_AMPLE = 1000  # times the floor
_MOST_UNITS = 2.0**60


class Round(Message):
    """Begin a round. The fields that `QuantisationScales` has too are described there."""

    leaf_values: Array  # of the round before, if it grew
    number: int  # seeds the rounding and the subsamples
    history: int  # a hash of the loss and the trees so far, which seeds them too
    mean_weight: float
    units: Array
    steps: Array
    category_order: Array
    spared: list[int]  # the columns whose bins are never coarsened
    grows: bool
    reports: bool  # whether to send the round's statistics

    def rounding(self, settings: BoostingSettings, digest: int) -> Rounding:
        """`digest` is the sites' `pool_digest`, which the coordinator does not know."""
        key = salt("round", settings.random_state, digest, self.number, self.history)
        light = _STEP_FRACTIONS[1] * self.mean_weight
        return Rounding(key, self.units, self.steps, settings.subsample, light)


def coordinate(job: BoostingJob, sites: CoordinatorChannel, hooks: Hooks) -> Model:
    return coordinate_rounds(job, sites, hooks, JointCoordinator)


def serve(job: BoostingJob, table: Table, coordinator: SiteChannel, vault: Vault) -> Model:
    return serve_rounds(job, table, coordinator, JointSite)


class JointCoordinator(CoordinatorRounds):
    sums_categories = True

    def __init__(self, sites: CoordinatorChannel, plan: Plan, census: Census) -> None:
        super().__init__(sites, plan, census)
        self._usage, self._unsent = ColumnUsage(self._layout, plan.model.trees), NO_LEAVES
        self._sensitivity = plan.label_sensitivity()
        model, size = plan.model, plan.model.round_size
        self._histories = [int(salt(msgspec.json.encode(model.loss)))]  # before each round
        for first in range(0, len(model.trees), size):
            self._remember(model.trees[first : first + size])
        sites.carry_hidden_total()  # the sites' `pool_digest`

    def run(
        self, number: int, scales: QuantisationScales, *, grows: bool = True, reports: bool = True
    ) -> RoundResult:
        sites, settings, plan = self._sites, self._settings, self._plan

        # 1. Send the last leaf values, and say how to quantise the new gradients.
        units, steps = np.array(scales.units), np.array(scales.steps)
        order, spared = np.array(scales.category_order, np.int64), self._usage.most_used()
        history, weight = self._histories[min(number, len(self._histories) - 1)], scales.mean_weight
        begun = Round(
            self._unsent, number, history, weight, units, steps, order, spared, grows, reports
        )
        sites.broadcast(begun)
        self._unsent = NO_LEAVES
        forms = (
            _statistics_forms(self._n_outputs, self._layout, self.sums_categories)
            if reports
            else []
        )
        if not grows:
            return RoundResult([], *self._read_statistics(scales, sites.total(*forms)))
        if _counts_samples(settings, sites.floor, self._census.rows):
            sites.carry_hidden_total()

        # 2. Grow the trees, then hear their leaves' sums.
        params = GrowthParams.of(settings, plan.model.loss, scales.mean_weight)
        grown, by_leaf, splits, statistics = self._grow(begun, params, forms)

        # 3. Give each leaf its Newton step. Parallel trees are averaged.
        shape, sums = grown.shape, grown.shape.add_up(by_leaf)
        rate = settings.learning_rate / settings.trees_per_round
        values = shrunk_values(grown, sums, units, params, rate)
        self._unsent = values[shape.leaves]
        features = plan.model.features
        trees = assemble(shape, grown.gains, splits, values, sums[:, 2], features, plan.bins)
        self._usage.add(trees)
        self._remember(trees)
        return RoundResult(trees, *self._read_statistics(scales, statistics))

    def _remember(self, trees: Sequence[Tree]) -> None:
        """Jobs with other gradients must not share their draws. If the gradients were nearly equal,
        the noise would cancel and the sums differ by one row's rounding. If one job's Hessians were
        known, it would show the other's leaf factors."""
        values = np.concatenate([tree.value for tree in trees], dtype=np.float32)
        self._histories.append(int(salt(self._histories[-1], values.tobytes().hex())))

    def _grow(
        self, begun: Round, params: GrowthParams, forms: list[Form]
    ) -> tuple[GrownTrees, Indices, Splits, list[Any]]:
        """The trees from shuffled split sums, their leaves' sums, their splits, and the totals of
        the statistics in `forms`."""
        settings, steps = self._settings, begun.steps
        candidates = round_candidates(
            self._layout, settings, begun.number, begun.category_order, begun.spared
        )
        source = HistogramSource(self._sites, candidates, self._sensitivity / steps)
        grown = grow(source, params, np.tile(steps, (settings.trees_per_round, 1)))
        (shape, origins, by_leaf, _), splits, statistics = source.finish(grown.shape, forms)
        return grown.pruned(shape, origins), by_leaf, splits, statistics

    def _category_order(self, totals: Indices) -> Indices:
        return self._layout.order_categories(*unpack(totals))

    def _read_statistics(
        self, last: QuantisationScales, statistics: list[Any]
    ) -> tuple[QuantisationScales, float | None]:
        """The next round's scales, and the validation loss."""
        if not statistics:
            return last, None
        sizes, category_totals, loss = statistics
        totals_of_steps = np.maximum(sizes * _STEP_FRACTIONS, 1)
        # Gradients' steps only halve or double, so that few rounds differ in their noise's size.
        totals_of_steps[:, 0] = np.exp2(np.rint(np.log2(totals_of_steps[:, 0])))
        steps = np.maximum(totals_of_steps / self._census.rows, 1) * last.units
        order = self._category_order(category_totals)
        scales = replace(last, steps=steps.tolist(), category_order=order.tolist())
        return scales, ValidationLoss().decode(loss)


class JointSite(SiteRounds[Round]):
    round_kind = Round
    sums_categories = True

    def __init__(self, coordinator: SiteChannel, plan: Plan, rows: SiteRows) -> None:
        super().__init__(coordinator, plan, rows)
        n_parallel = plan.settings.trees_per_round
        self._growing = [with_parallel_trees(shard, n_parallel) for shard in self.shards]
        self._pruner: Pruner | None = None  # of the trees whose leaf values are yet to come
        # The digest keys the rounding. A coordinator that could repeat that would know each
        # candidate by its Hessian.
        labels, weights = self._labels[rows.training], self._training_weights[rows.training]
        self._pooled = pool_digest(coordinator, rows, labels, weights)
        self._sensitivity = plan.label_sensitivity()

    def run(self, message: Round) -> None:
        coordinator, settings, shards = self._coordinator, self._settings, self._growing

        # 1. Add the last leaf values to the scores, and quantise the new gradients.
        self._rounding = rounding = self._checked_rounding(message)
        last, self._pruner = self._pruner, None
        values = expect(message.leaf_values, np.float32, len(last.shape.leaves) if last else 0)
        values = last.by_part(values) if last else values
        started = in_parallel(lambda shard: shard.start(values, rounding), shards)
        in_units, in_steps = (np.sum(sizes, axis=0) for sizes in zip(*started, strict=True))
        statistics = self._statistics(in_units) if message.reports else []
        if not message.grows:
            coordinator.contribute(*statistics)
            return
        if _counts_samples(settings, coordinator.floor, self._rows.n_trained):
            self._require_samples()

        # 2. Answer for the trees, level by level, and then for their leaves.
        self._pruner = self._grow(message, in_steps, statistics)

    def _grow(self, message: Round, in_steps: Indices, statistics: Parts) -> Pruner:
        """By shuffled split sums. `in_steps` is each tree's sum of absolute gradient pairs."""
        coordinator, settings, steps = self._coordinator, self._settings, message.steps
        candidates = round_candidates(
            self._layout, settings, message.number, message.category_order, message.spared
        )
        trees = HistogramTrees(self._growing, candidates)
        outputs = np.arange(trees.shape.n_trees) % self._n_outputs
        label_steps = (self._sensitivity / steps)[outputs]
        exponents = np.frexp(steps[outputs, 0])[1]
        has_integer_labels = self._pooled.has_integer_labels
        streams = noise_streams(outputs, label_steps[:, 0] * has_integer_labels, exponents)
        noise = Perturbation(coordinator, self._pooled, streams, self._rounding.key)
        server = HistogramServer(coordinator, trees, noise, in_steps, label_steps, self._leaf_sums)
        return server.serve(
            settings.max_depth, settings.min_samples_leaf, self._rows.has_uneven_rows, statistics
        )

    def _leaf_sums(self, pruner: Pruner) -> Indices:
        """Each leaf's G and H + l2 share a secret factor, and so tell no more than their ratio."""
        coordinator, settings, rounding = self._coordinator, self._settings, self._rounding
        # Nearly equal jobs that shared their factors would show them.
        rates = settings.learning_rate, settings.l1_regularization, settings.l2_regularization
        key = salt(rounding.key, *map(float, rates))
        leaves = np.arange(len(pruner.shape.leaves), dtype=np.uint64)
        factors = leaf_factors(coordinator.floor, key, leaves)
        sums = leaf_sums(self._growing, pruner, factors)
        if coordinator.once(coordinator.name == coordinator.names[0]):
            l2 = min(settings.l2_regularization / rounding.units[1], _MOST_UNITS)
            sums[:, 1] += np.rint((factors - 1) * l2).astype(np.int64)
        return sums

    def validation_losses(self) -> Floats:
        rows, losses = self._rows, super().validation_losses()
        if rows.floor.binds:
            return losses
        # Keyed on content, so that the job stops where pooled training does.
        hashes = mix_each(rows.hashes[rows.validates] ^ salt("loss", self._pooled.digest))
        return rounded_losses(rows.floor, losses, hashes, self._pooled.n_equal_pairs)

    def _checked_rounding(self, message: Round) -> Rounding:
        n_trees, settings, layout = self._n_outputs, self._settings, self._layout
        units, steps = expect(message.units, float, 2), expect(message.steps, float, n_trees, 2)
        expect(message.category_order, np.int64, n_trees, len(layout.category_slots))
        require(layout.is_category_order(message.category_order), "a bad order of categories")
        require(all(0 <= n < len(layout.sizes) for n in message.spared), "no such column")
        require((units > 0).all() and (steps >= units).all(), "gradients cannot be rounded so")
        return message.rounding(settings, self._pooled.digest)

    def _statistics(self, gradient_sizes: Indices) -> Parts:
        totals = np.zeros((self._n_outputs, 0), np.int64)
        if self.sums_categories:
            by_shard = in_parallel(lambda shard: shard.category_totals(self._layout), self._growing)
            totals = np.sum(by_shard, axis=0)
        forms = _statistics_forms(self._n_outputs, self._layout, self.sums_categories)
        return list(zip(forms, (gradient_sizes, totals, ValidationLoss().local(self)), strict=True))

    def _require_samples(self) -> None:
        roots = np.arange(self._n_outputs * self._settings.trees_per_round)
        own = np.sum([shard.weight_totals(roots) for shard in self._growing], axis=0)[:, 1:]
        own *= not self._coordinator.coordinates
        sizes = effective_rows(*hidden_sum(self._coordinator, own).T)
        require_rows(self._coordinator.floor, sizes, "Each round's sample", "Raise the subsample")


def _counts_samples(settings: BoostingSettings, floor: Floor, n_rows: int) -> bool:
    """Whether a round's sample could fall below the floor, and is worth an exchange to count."""
    is_small = settings.subsample * n_rows < _AMPLE * floor.rows
    return floor.binds and settings.subsample < 1 and is_small


def _statistics_forms(n_outputs: int, layout: Layout, sums_categories: bool) -> list[Form]:
    """The sums of absolute gradients and of Hessians, the categories' totals, and the loss."""
    categories = Residues((n_outputs, len(layout.category_slots) * sums_categories))
    return [Integers((n_outputs, 2)), categories, ValidationLoss().layout()]
