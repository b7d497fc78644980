"""The secret-shared scores, and each row's gradient and Hessian from them.

A row's two are rounded at random to whole steps, and packed in one *pair* with room to be summed.
Only the label holder, who is the engine's leader, knows the labels, the weights and the steps.
"""

import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.federation.messages import Message
from hedgerow.models import losses
from hedgerow.models.settings import AnySettings, BoostingSettings
from hedgerow.models.vertical.label_led import SCORE_BITS
from hedgerow.mpc import ot_gates as gates
from hedgerow.mpc.histogram import PairLayout
from hedgerow.mpc.ot_gates import Scaling
from hedgerow.mpc.rings import Words, batches, words
from hedgerow.mpc.two_party import LEADER, TwoPartyEngine
from hedgerow.native import kernel
from hedgerow.protocols.vertical.labels import Labels, RowSampling

Floats = NDArray[np.float64]
_LOOKUP_ROWS = 1 << 18  # in one message
_CHANCE_BITS = 8  # a sample's chances are multiples of 2**-8


class Plan(Message):
    """What the partner is told of the label: just what settles the sizes of messages."""

    n_outputs: Annotated[int, Meta(ge=1, le=256)]
    is_classifier: bool
    has_link: bool  # if not, trees are fitted under squared error
    is_weighted: bool  # the training rows' weights differ
    has_all_rows: bool  # none is held back, or of weight zero
    validates: bool

    @classmethod
    def of(cls, labels: Labels) -> "Plan":
        problem, weights = labels.magnitudes.problem, labels.weights
        return cls(
            problem.n_outputs,
            bool(labels.label.target.classes),
            problem.has_link,
            bool(np.ptp(weights[weights > 0])),
            bool(weights.all()),
            problem.validates,
        )


class Gradients(NamedTuple):
    """Shares for each row, in 64 bits where `PairLayout.pack` needs fewer."""

    g: Words
    h: Words
    counts: Words  # 1 if the row trains, and counts towards the floor


class SharedScores(ABC):
    """(outputs, rows) shares of the sums of leaves, in a ring of `width` bits.

    Attributes:
        steps: At the label holder, each output's quantisation steps, of gradients and Hessians.
        max_step: The largest leaf before shrinkage.
    """

    width: int
    fraction_bits: int
    layout: PairLayout
    steps: Floats
    max_step = np.inf

    def __init__(
        self, engine: TwoPartyEngine, plan: Plan, n_rows: int, labels: Labels | None
    ) -> None:
        self._engine, self._plan, self._labels = engine, plan, labels
        self._shares = np.zeros((plan.n_outputs, n_rows), np.uint64)
        self._counts = words(labels.counted) if labels else np.zeros(n_rows, np.uint64)
        self.steps = np.ones((plan.n_outputs, 2))

    @abstractmethod
    def gradients(self, output: int) -> Gradients: ...

    @abstractmethod
    def validation_loss(self) -> float:
        """The weighted mean, added up over the outputs. It is revealed to the label holder."""

    def add(self, output: int, leaves: Words) -> None:
        """Add shares of each row's leaf, which has `fraction_bits` after the point."""
        self._shares[output] += leaves

    def end_round(self, done: int) -> None:
        return None

    def _fresh(self, shares: Words) -> Words:
        """The same values, in uniform shares. Only those round without bias."""
        pad = self._engine.common_stream().draw(shares.shape)
        return shares + pad if self._engine.is_leader else shares - pad

    def _rounded(self, values: Floats) -> NDArray[np.int64]:
        """At random, and without bias."""
        return np.ceil(values - self._engine.private.uniform(len(values))).astype(np.int64)


class SquaredErrorScores(SharedScores):
    """The gradient is the weight times the residual, which is linear in the shares. Labels are in
    units of a `scale` that is at least their root mean square, as `Labels` gives them."""

    fraction_bits = SCORE_BITS
    _STEP_BITS = 6  # a residual's step is 2**-6 of the scale, or more if the sums need it
    _MEAN_WEIGHT, _WEIGHT_BITS = 16, 14  # in steps
    _LOSS_BITS = 8  # after the point of a residual that is to be squared

    def __init__(
        self,
        engine: TwoPartyEngine,
        plan: Plan,
        n_rows: int,
        labels: Labels | None,
        settings: AnySettings,
    ) -> None:
        super().__init__(engine, plan, n_rows, labels)
        # By Cauchy-Schwarz, weighted residuals add up to at most the weights times their first root
        # mean square. The margins cover samples and random rounding.
        weight, margin = self._MEAN_WEIGHT if plan.is_weighted else 1, 1 + 8 / n_rows**0.5
        heavy = 2 * margin if plan.is_weighted else margin  # a bootstrap may repeat a heavy row
        most = 2 * weight << self._STEP_BITS, heavy * weight
        self.layout = PairLayout.fitting(n_rows, settings.max_depth, *most, least_h=heavy)
        gradient, hessian = self.layout.widths
        self._mean_weight = min(weight, 2**hessian / (heavy * n_rows))  # in steps, and at least 1
        fits = math.floor(math.log2(2 ** (gradient - 1) / (2 * self._mean_weight * n_rows)))
        self._shift = SCORE_BITS - min(fits, self._STEP_BITS)
        self._loss_ring = n_rows.bit_length() + 2 * self._LOSS_BITS + 12
        self.width = max(
            gradient + 1 + self._shift,
            (self._loss_ring + SCORE_BITS - self._LOSS_BITS) * plan.validates,
        )
        self._weights = np.zeros(n_rows)
        if labels:
            self._shares -= words(np.rint(labels.values * 2.0**SCORE_BITS))
            unit = labels.magnitudes.mean_weight / self._mean_weight
            unit = max(unit, labels.weights.max() / (2 ** (self._WEIGHT_BITS - 1) - 2))
            self._weights = labels.weights / unit
            self.steps[:] = unit * 2.0 ** (self._shift - SCORE_BITS), unit
        # A forest's trees all start from the base score.
        self._residuals = (
            self._shares if isinstance(settings, BoostingSettings) else self._shares.copy()
        )

    def gradients(self, output: int) -> Gradients:
        plan, shift = self._plan, self._shift
        residuals, h = self._fresh(self._residuals[output]), self._rounded(self._weights)
        if plan.has_all_rows and not plan.is_weighted:
            g = residuals + np.uint64(1 << shift - 1) >> np.uint64(shift)
            return Gradients(g, words(h), self._counts)
        n_bits = self._WEIGHT_BITS if plan.is_weighted else 2
        scaling = Scaling(residuals[:, None], h, n_bits, self.layout.widths.gradient + 1, shift)
        return Gradients(
            gates.scale(self._engine, scaling)[0][:, 0], words(h), self._counts * (h > 0)
        )

    def validation_loss(self) -> float:
        """With shares `a` and `b` of a residual:  v (a + b)**2 = v a**2 + (2 v a) b + v b**2"""
        engine, labels, ring = self._engine, self._labels, self._loss_ring
        shift, weights = SCORE_BITS - self._LOSS_BITS, np.zeros(self._shares.shape[1])
        if labels:
            weights = labels.validation_weights / labels.validation_weights.max() * 255
        v, total = np.rint(weights).astype(np.int64), np.zeros(1, np.uint64)
        for shares in self._fresh(self._shares):
            own = (shares + (1 << shift - 1) >> shift)[:, None]
            theirs = own * (not engine.is_leader)
            cross, square = gates.scale(
                engine,
                Scaling(theirs, 2 * v * own[:, 0].view(np.int64), ring, ring),
                Scaling(theirs * theirs, v, 9, ring),
            )
            total += (words(v)[:, None] * own * own + cross + square).sum()
        (opened,) = engine.reveal_each((total, ring, LEADER, "validation loss"))
        scale = labels.label.scale if labels else 1.0
        return float(opened[0] / max(v.sum(), 1) * (scale * 2.0**-self._LOSS_BITS) ** 2 / 2)


class LinkedScores(SharedScores):
    """Under a link, the label holder writes a table for each row: its derivatives at every value
    that the top bits of the partner's share could have. Those bits pick one entry, by OT.

    The loss must be affine in the label, as a GLM's is. Scores lie within 16 of the base score.
    """

    _WHOLE_BITS = 5
    _GRID_BITS = 7  # after the point of the scores at which the loss is evaluated
    _KEPT_WITHIN, _MOST_DRIFT = 9, 4  # see `end_round`

    def __init__(
        self,
        engine: TwoPartyEngine,
        plan: Plan,
        n_rows: int,
        labels: Labels | None,
        settings: BoostingSettings,
    ) -> None:
        super().__init__(engine, plan, n_rows, labels)
        # A leaf is then kept to within 1/256 before shrinkage.
        shrinkage = settings.learning_rate / settings.trees_per_round
        self.fraction_bits = min(max(7 + math.ceil(-math.log2(shrinkage)), 11), SCORE_BITS)
        self.width = self._WHOLE_BITS + self.fraction_bits
        # A class's derivatives are bounded and smooth, so without weights small tables do.
        self._index_bits = 6 if plan.is_classifier else 7
        is_narrow = plan.is_classifier and not plan.is_weighted
        self._g_bits, self._h_bits = (6, 5) if is_narrow else (14, 14)  # each with a clear top bit
        self._most_g, self._most_h = (1 << self._g_bits - 2) - 1, (1 << self._h_bits - 1) - 1
        usual = min(self._most_g, 128), min(self._most_h, 128)
        self.layout = PairLayout.fitting(n_rows, settings.max_depth, *usual)
        self.max_step = self._MOST_DRIFT
        self._rounds_to_drift = max(1, int(1 / settings.learning_rate))
        if labels:
            loss = losses.Logistic() if plan.is_classifier else labels.label.loss
            self.max_step = min(self.max_step, loss.max_step)
            self._loss, self._targets = loss, labels.values * labels.magnitudes.scale
            grid = np.rint(labels.offsets * 2**self._GRID_BITS).astype(np.int64)
            self._grid_offsets, self._first_offset = grid - grid.min(), int(grid.min())
            self._tabulated = [self._tabulate_derivatives(k) for k in range(plan.n_outputs)]
            self.steps[:] = [self._choose_steps(k) for k in range(plan.n_outputs)]

    def gradients(self, output: int) -> Gradients:
        fields, middle = [], self._most_g + 1
        if labels := self._labels:
            (g, h), (g_step, h_step) = self._tabulated[output], self.steps[output]
            zeros = np.zeros(len(labels.weights))
            fields = [
                _Field(h, labels.weights / h_step, zeros, self._most_h, 0),
                _Field(g, labels.weights / g_step, zeros + middle, 2 * middle - 1, self._h_bits),
            ]
        widths, ring = [self._h_bits, self._g_bits], self.layout.bits
        entries = self._look_up(output, self._index_bits, sum(widths), fields)
        out_widths = [ring, self.layout.widths.gradient + 1]
        h_shares, g_shares = gates.split_fields(self._engine, entries, widths, out_widths)
        return Gradients(
            g_shares - self._engine.constant(np.uint64(middle)), h_shares, self._counts
        )

    def validation_loss(self) -> float:
        engine, outputs = self._engine, range(self._plan.n_outputs)
        n_bits = self._g_bits + self._h_bits if self._h_bits < 8 else 24  # with a clear top bit
        fields, step = self._loss_fields((1 << n_bits - 1) - 1) if self._labels else ([], 0.0)
        entries = np.stack([self._look_up(k, 8, n_bits, fields[k : k + 1]) for k in outputs])
        ring = n_bits + entries.size.bit_length()
        (shares,) = gates.split_fields(engine, entries.ravel(), [n_bits], [ring])
        (total,) = engine.reveal_each((shares.sum(keepdims=True), ring, LEADER, "validation loss"))
        return float(total[0] * step)

    def end_round(self, done: int) -> None:
        """Keep scores from wrapping. Before new leaves can add up to more than 4, a lookup on the
        top four bits, which is right to within 1.5, pulls each score back to about 10 or less."""
        if done % self._rounds_to_drift:
            return
        engine, shares = self._engine, self._shares.reshape(-1)
        unit, masks = np.uint64(self.fraction_bits), engine.private.draw(len(shares), np.uint8)
        own = gates.low(shares >> unit + 1, 4).astype(np.uint8)
        if engine.is_leader:
            # By the leader's whole part and the partner's index: the score, from -16 to 15.
            scores = (np.arange(32)[:, None] + 2 * np.arange(16) + 1 + 16) % 32 - 16
            pulls_by_score = (np.clip(scores, -self._KEPT_WITHIN, self._KEPT_WITHIN) - scores) % 32
            own = pulls_by_score.astype(np.uint8)[gates.low(shares >> unit, 5)] - masks[:, None]
        pulls = gates.transfer(engine, own, 4, self._WHOLE_BITS)
        shares += pulls + engine.constant(masks) << unit

    def _look_up(self, output: int, index_bits: int, width: int, fields: list["_Field"]) -> Words:
        """Additive shares of each row's packed fields."""
        engine, shares = self._engine, gates.low(self._fresh(self._shares[output]), self.width)
        entries = np.empty_like(shares)
        for rows in batches(len(shares), _LOOKUP_ROWS):
            own: NDArray[Any]
            own, masks = shares[rows] >> self.width - index_bits, np.zeros(1, np.uint32)
            if engine.is_leader:
                masks = engine.private.draw(len(own), np.uint16 if width <= 16 else np.uint32)
                own = (-masks)[:, None].repeat(1 << index_bits, axis=1)
                self._write_tables(own, shares[rows], rows, self._targets[output], fields)
            entries[rows] = gates.transfer(engine, own, index_bits, width) + masks
        return entries

    def _write_tables(
        self,
        tables: NDArray[Any],
        shares: Words,
        rows: slice,
        labels: Floats,
        fields: list["_Field"],
    ) -> None:
        # The partner's other bits are taken as half an entry. The grid starts at the lowest score.
        middle = (1 << self.width - 1) + (1 << self.width - 1) // tables.shape[1]
        firsts = (shares + middle >> self.fraction_bits - self._GRID_BITS).astype(np.int64)
        for terms, factors, constants, most, shift in fields:
            dithered = constants[rows] + 1 - self._engine.private.uniform(len(shares))
            _add_field(
                tables, firsts, 1 << self._WHOLE_BITS + self._GRID_BITS, self._grid_offsets[rows],
                terms, labels[rows], factors[rows], dithered, most, shift,
            )  # fmt: skip

    def _grid(self, output: int) -> Floats:
        """The scores that a row can have, under any offset."""
        assert self._labels
        points = np.arange((1 << self._WHOLE_BITS + self._GRID_BITS) + self._grid_offsets.max())
        lowest = self._labels.label.base[output] - 2 ** (self._WHOLE_BITS - 1)
        return lowest + (points + self._first_offset + 0.5) / 2**self._GRID_BITS

    def _tabulate_derivatives(self, output: int) -> Floats:
        """(gradient and Hessian, grid, 2): each derivative is `a + label * b`.

        A lookup is off by a uniform part of an entry, which smooths the function. Taking off a 24th
        of the second difference undoes that.
        """
        entry, grid = 2.0 ** (self._WHOLE_BITS - self._index_bits), self._grid(output)
        ones, scores = np.ones(len(grid)), grid + entry * np.array([[[-1]], [[0]], [[1]]])
        at = np.array([[self._loss.derivatives(y * ones, s) for s in scores] for y in (1, 2)])
        one, two = (26 * at[:, 1] - at[:, 0] - at[:, 2])[:, :, 0] / 24
        return np.stack([2 * one - two, two - one], axis=-1)

    def _choose_steps(self, output: int) -> tuple[float, float]:
        """The finest steps at which entries and their sums fit their fields.

        A class's Hessians add up to at most a quarter of the weights. Others' stay near their first
        total, and get room for 8 times that; the tree checks it. Each of the gradient's two terms
        is bounded by its largest value, or else by a multiple of its own derivative.
        """
        assert self._labels
        weights, y = self._labels.weights, self._targets[output]
        (g, h), widths = self._tabulated[output], self.layout.widths
        start = self._grid_offsets + (1 << self._WHOLE_BITS + self._GRID_BITS - 1)
        first_g, first_h = (weights * (f[start, 0] + y * f[start, 1]) for f in (g, h))
        if most_hessian := self._loss.max_hessian:
            largest, total_h = (
                weights.max() * np.array([1, most_hessian]),
                weights.sum() * most_hessian,
            )
            total_g = max(weights @ y, weights @ (1 - y))
        else:
            largest, total_h = (
                8 * np.array([np.abs(first_g).max(), 4 * first_h.max()]),
                8 * first_h.sum(),
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                ratios = np.nan_to_num(np.abs(g / h), nan=0, posinf=np.inf).max(axis=0)
            by_value = np.abs(g).max(axis=0) * (weights.sum(), weights @ y)
            total_g = np.minimum(by_value, ratios * total_h).max()
        slack = 1.02  # for random rounding
        return (
            max(largest[0] / self._most_g, slack * total_g / 2 ** (widths.gradient - 1)),
            max(largest[1] / self._most_h, slack * total_h / 2**widths.hessian),
        )

    def _loss_fields(self, most: int) -> tuple[list["_Field"], float]:
        """By output, with their one step. A loss is `a + label * b`, and a term in the label."""
        assert self._labels
        weights, parts = self._labels.validation_weights / self._labels.validation_weights.sum(), []
        start = self._grid_offsets + (1 << self._WHOLE_BITS + self._GRID_BITS - 1)
        largest = 16 * weights.max() * self._plan.is_classifier
        for output, targets in enumerate(self._targets):
            grid, y = self._grid(output), np.where(weights > 0, targets, 1)
            one, two = (self._loss.value(np.full(len(grid), at), grid[None]) for at in (1.0, 2.0))
            terms, first = (
                np.stack([2 * one - two, two - one], axis=-1),
                self._loss.value(y, grid[None, start]),
            )
            largest = max(largest, 2 * (weights * first).max())
            parts.append((terms, first - terms[start, 0] - y * terms[start, 1]))
        factors = weights * most / largest
        return [
            _Field(terms, factors, factors * rest, most, 0) for terms, rest in parts
        ], largest / most


class _Field(NamedTuple):
    """Of a table's entries: `factor * (a + label * b) + constant`, from 0 to `most`, at `shift`."""

    terms: Floats  # (grid, 2): a and b
    factors: Floats  # by row
    constants: Floats
    most: int
    shift: int


def shared_scores(
    engine: TwoPartyEngine, plan: Plan, n_rows: int, labels: Labels | None, settings: AnySettings
) -> SharedScores:
    if plan.has_link and isinstance(settings, BoostingSettings):
        return LinkedScores(engine, plan, n_rows, labels, settings)
    return SquaredErrorScores(engine, plan, n_rows, labels, settings)


class HiddenSample:
    """A subsample or a bootstrap that neither party knows: each row's count is looked up at the sum
    of a random number from each."""

    def __init__(self, engine: TwoPartyEngine, sampling: RowSampling, n_rows: int) -> None:
        self._engine, size = engine, 1 << _CHANCE_BITS
        draws = (np.arange(size) + 0.5) / size
        counts = np.rint(sampling.weights(np.ones(size), draws)).astype(np.uint8)
        counts[0] |= not counts.any()
        self._n_bits = int(counts.max()).bit_length()
        table = counts | (counts > 0).astype(np.uint8) << self._n_bits  # with a bit for "drawn"
        own = engine.private.draw(n_rows, np.uint8)
        if engine.is_leader:
            own = np.lib.stride_tricks.sliding_window_view(np.tile(table, 2), size)[own]
        self._entries = gates.lookup(engine, own, _CHANCE_BITS, self._n_bits + 1)

    def apply(self, rows: Words, widths: list[int]) -> Words:
        """To (rows, 2) shares: a pair counts as often as it is drawn, and a row once."""
        powers = np.arange(self._n_bits + 1, dtype=np.uint64)
        bits = (self._entries[:, None] >> powers & 1).astype(np.uint8)
        terms = np.column_stack([rows[:, :1] << powers[:-1], rows[:, 1]])[..., None]
        by_bit = [[widths[0]]] * self._n_bits + [[widths[1]]]
        terms = gates.select(self._engine, bits, terms, by_bit)[..., 0]
        return np.column_stack([terms[:, :-1].sum(axis=1), terms[:, -1]])


@kernel
def _add_field(
    tables: NDArray[Any], firsts: NDArray[np.int64], n_points: int, offsets: NDArray[np.int64],
    terms: Floats, labels: Floats, factors: Floats, constants: Floats, most: int, shift: int,
) -> None:  # fmt: skip
    stride = n_points // tables.shape[1]
    for row in range(len(tables)):
        own, a, b = terms[offsets[row] :], factors[row], factors[row] * labels[row]
        first, constant = firsts[row], constants[row]
        for entry in range(tables.shape[1]):
            point = np.uint64(first + entry * stride & n_points - 1)
            value = min(max(a * own[point, 0] + b * own[point, 1] + constant, 0.0), most)
            tables[row, entry] += np.uint32(value) << shift
