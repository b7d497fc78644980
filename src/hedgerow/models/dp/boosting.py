"""Gradient boosting from noisy gradient sums. No split is chosen from the rows.

By default the model is additive, with a term for each column and for the pairs of columns that earn
one, and is fitted by cyclic boosting as in DP-EBM (Nori et al., 2021). Deeper models have trees
whose splits are drawn at random (Maddock et al., 2022). Either way a cell's update is the Newton
step -G / H of its noisy sums (Chen and Guestrin, 2016, equation 5).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations, count
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType

from hedgerow.data.encoding import Feature, finite
from hedgerow.data.schema import Domain
from hedgerow.models.dp.binning import (
    Binning,
    Box,
    Split,
    build_partition,
    grid_partition,
    with_leaf_values,
)
from hedgerow.models.dp.gradients import ClippedObjective
from hedgerow.models.dp.marginals import estimate_marginals
from hedgerow.models.dp.source import Floats, Progress, Source, signal_to_noise
from hedgerow.models.losses import AnyLoss
from hedgerow.models.model import Model
from hedgerow.models.rounds import fit_rounds
from hedgerow.models.settings import BoostingSettings, Points
from hedgerow.models.target import Target, is_far_from_zero
from hedgerow.models.trees.tree import Tree

MAX_DEPTH = 10
_BASE_SHARE, _MARGINALS_SHARE, _CLIPPING_SHARE = 0.01, 0.1, 0.02


class PrivateBoosting(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None is chosen from the epsilon and the table's size. A depth of 1 or 2 is how many columns
    a term may have. More, or a number of trees or a rate, asks for trees of random structure."""

    loss: str | None = None  # None: the task's default
    max_depth: Annotated[int, Meta(ge=1, le=MAX_DEPTH)] | None = None
    n_estimators: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=10)] | None = None
    max_bins: Annotated[int, Meta(ge=3, le=256)] = 64
    random_state: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = 0
    points: Points | UnsetType = UNSET  # if it is a scorecard

    @property
    def is_additive(self) -> bool:
        return (self.max_depth or 1) <= 2 and not (self.n_estimators or self.learning_rate)


class _Stage(NamedTuple):
    """One round of the finished model: a tree for each output, all with the same splits."""

    partition: Tree
    values: Floats  # (outputs, cells)
    rows: Floats  # in each cell, roughly


def fit_boosting(
    source: Source,
    settings: PrivateBoosting,
    target: Target,
    loss: AnyLoss,
    features: tuple[Feature, ...],
    domains: Sequence[Domain],
    budget: float,
    progress: Progress,
) -> tuple[Model, float]:
    """The model, and an error that hardly any row exceeds. `domains` are the features', then the
    label's. Spends at most the share `budget`."""
    *ranges, label = domains
    objective = ClippedObjective(source, loss, label, len(ranges), _BASE_SHARE * budget)
    marginals = estimate_marginals(source, dict(enumerate(ranges)), _MARGINALS_SHARE * budget)
    columns = marginals.merged(settings.max_bins)
    budget *= 1 - _BASE_SHARE - _MARGINALS_SHARE
    rate, stages = 1.0, []
    if columns:
        kind = _AdditiveBooster if settings.is_additive else _RandomTreeBooster
        booster = kind(objective, columns, budget, settings)
        fit_rounds(booster.fit_round, booster.n_rounds, progress=progress)
        rate, stages = booster.learning_rate, booster.stages
    base = objective.base
    offset = float(base[0]) if is_far_from_zero(target, base[0], objective.score_scale) else 0.0
    model = Model(
        target=target,
        features=features,
        settings=BoostingSettings(
            n_estimators=max(len(stages), 1),
            max_depth=max([1, *(stage.partition.depth() for stage in stages)]),
            points=settings.points,
            max_bins=settings.max_bins,
            learning_rate=rate,
            min_samples_leaf=1,
            random_state=settings.random_state,
        ),
        loss=loss,
        offset=offset,
        base=tuple(finite(base - offset).tolist()),
        trees=tuple(
            with_leaf_values(stage.partition, values, stage.rows)
            for stage in stages
            for values in stage.values
        ),
    )
    return model, objective.max_error


# Trees of random structure

_DEFAULT_DEPTH, _DEFAULT_RATE = 4, 0.3
_CLIP_UPDATES = 5
_RIDGE = 4.0  # in standard deviations of the noise


class _RandomTreeBooster:
    """Splits are drawn from the job's seed, and so cost nothing. Only the leaves read the rows."""

    def __init__(
        self,
        objective: ClippedObjective,
        columns: Sequence[tuple[Binning, Floats]],
        budget: float,
        settings: PrivateBoosting,
    ) -> None:
        snr = signal_to_noise(objective.source, budget)
        self.n_rounds = settings.n_estimators or int(np.clip(1.5 * snr**0.5, 10, 200))
        self.learning_rate = settings.learning_rate or _DEFAULT_RATE
        self.stages: list[_Stage] = []
        self._objective, self._binnings = objective, [binning for binning, _ in columns]
        self._depth = settings.max_depth or _DEFAULT_DEPTH
        self._random = np.random.default_rng(settings.random_state)
        self._clipping_share = _CLIPPING_SHARE * budget * (not objective.is_classifier)
        self._round_share = (budget - self._clipping_share) / self.n_rounds

    def fit_round(self, done: int) -> None:
        objective, source = self._objective, self._objective.source
        if self._clipping_share and done % -(-self.n_rounds // _CLIP_UPDATES) == 0:
            objective.adapt_clip(self._clipping_share / _CLIP_UPDATES, self._round_share)
        partition = self._random_partition()
        number = source.add(partition)
        sums, scale = objective.sums(number, self._round_share), objective.score_scale
        hessians = np.maximum(sums.hessians, 0)
        ridge = 1 + _RIDGE * max(sums.gradient_std / scale, sums.hessian_std / 2)
        newton_steps = (-sums.gradients / (hessians + ridge)).clip(-2 * scale, 2 * scale)
        steps = self.learning_rate * newton_steps
        source.update_scores(number, steps)
        source.discard(number)
        sizes = hessians.sum(axis=0)
        self.stages.append(_Stage(partition, steps, sizes * source.n_rows / (sizes.sum() or 1)))

    def _random_partition(self) -> Tree:
        def random_split(box: Box, depth: int) -> Split | None:
            wide = [axis for axis, (start, stop) in enumerate(box) if stop - start > 1]
            if depth == self._depth or not wide:
                return None
            axis = wide[self._random.integers(len(wide))]
            return axis, int(self._random.integers(box[axis][0] + 1, box[axis][1]))

        cells = count()
        binnings = [self._shuffled(binning) for binning in self._binnings]
        return build_partition(binnings, random_split, lambda _: next(cells))

    def _shuffled(self, binning: Binning) -> Binning:
        """Categories in a new order, after the bin that takes missing values."""
        if not binning.groups:
            return binning
        order = self._random.permutation(binning.size).tolist()
        order = [binning.missing, *(i for i in order if i != binning.missing)]
        return replace(binning, groups=tuple(binning.groups[i] for i in order), missing=0)


# The additive model

_DECAY = 0.85  # of earlier estimates' weight, since other terms' updates have made them stale
_FIRST_RATE = 0.6  # so that the first columns leave something for those correlated with them
_MAX_STEP = 1.5
_MIN_PRIORITY = 0.3
_MAX_ACTIVE = 40
_MIN_DOF = 0.3  # below which a term that has been estimated twice is left as it is
_SCREENING_SHARE = 0.1
_N_LEADERS, _N_PARTNERS, _MAX_PAIRS = 4, 12, 8
_MAX_PAIR_CELLS = 200
_FEW_COLUMNS = 6  # of which every pair is tried
_PAIR_EVIDENCE = 4.0


class _AdditiveBooster:
    """A round is one pass over the active terms. The budget goes to those that show a signal."""

    learning_rate = 1.0

    def __init__(
        self,
        objective: ClippedObjective,
        columns: Sequence[tuple[Binning, Floats]],
        budget: float,
        settings: PrivateBoosting,
    ) -> None:
        self._objective = objective
        self._terms = self._active = [_Term(objective, [column]) for column in columns]
        self._snr = signal_to_noise(objective.source, budget / len(columns))
        self.n_rounds, wants_pairs = _schedule(self._snr, objective.is_classifier)
        has_pairs = settings.max_depth != 1 and wants_pairs and len(columns) > 1
        self._screening_share = _SCREENING_SHARE * budget * has_pairs
        self._clipping_share = _CLIPPING_SHARE * budget * (not objective.is_classifier)
        shares = np.arange(1.0, self.n_rounds + 1)  # later passes count for more
        shares *= (budget - self._screening_share - self._clipping_share) / shares.sum()
        self._shares = shares.tolist()

    @property
    def stages(self) -> list[_Stage]:
        return [term.stage() for term in self._terms]

    def fit_round(self, done: int) -> None:
        share = self._shares[done]
        if self._clipping_share:
            step_share = share / len(self._active)
            self._objective.adapt_clip(self._clipping_share / self.n_rounds, step_share)
        if done in (1, 2):
            self._terms = sorted(self._terms, key=lambda term: -term.fit.evidence)
            self._active = self._terms[: _MAX_ACTIVE * (3 - done)]
        if done == 2:
            pairs = self._screen_pairs() if self._screening_share else []
            useful = [term for term in self._active if term.fit.dof > _MIN_DOF]
            self._terms, self._active = self._terms + pairs, (useful or self._active) + pairs
        priorities = np.array([_MIN_PRIORITY + term.fit.dof**0.5 for term in self._active])
        for term, part in zip(self._active, (priorities / priorities.sum()).tolist(), strict=True):
            term.estimate(share * part)
            term.update(1.0 if done else _FIRST_RATE)

    def _screen_pairs(self) -> list["_Term"]:
        """Try the leading columns with each other, and the first with many. Keep what is clear."""
        ranked, n_cells = self._terms, min(int(1.9 * self._snr**0.5), _MAX_PAIR_CELLS)
        n_leaders = _FEW_COLUMNS if len(ranked) <= _FEW_COLUMNS else _N_LEADERS
        candidates = [*combinations(ranked[:n_leaders], 2)]
        candidates += [(ranked[0], other) for other in ranked[n_leaders:_N_PARTNERS]]
        pairs = []
        for candidate in candidates:
            short, long = sorted(candidate, key=lambda term: term.binnings[0].size)
            first = short.binnings[0].merged(short.counts[0], 1, int(n_cells**0.5))
            second = long.binnings[0].merged(long.counts[0], 1, n_cells // first[0].size)
            pairs.append(pair := _Term(self._objective, [first, second]))
            pair.estimate(self._screening_share / len(candidates))
            pair.weight = 0.0  # the estimate that selects a pair has selection bias
        pairs.sort(key=lambda term: -term.fit.evidence)
        kept = [pair for pair in pairs[:_MAX_PAIRS] if pair.fit.evidence > _PAIR_EVIDENCE]
        for pair in pairs[len(kept) :]:
            self._objective.source.discard(pair.number)
        return kept


def _schedule(snr: float, is_classifier: bool) -> tuple[int, bool]:
    """How many passes, and whether to look for pairs, from the signal-to-noise ratio that a single
    pass would have. A numeric label says more than a class does."""
    if snr < 100:  # the noise hides whatever a further pass would put right
        return 1 if is_classifier else 3, False
    if not is_classifier:
        return 6, snr > 300
    return (3 if snr < 1500 else 4 if snr < 4000 else 6), snr > 600


class _Term:
    """A function of one binned column, or of two.

    Each pass estimates every cell's best value, as its present value plus the Newton step. The
    estimates are averaged over passes, so that no noisy sum is wasted, and then smoothed.
    """

    def __init__(
        self, objective: ClippedObjective, columns: Sequence[tuple[Binning, Floats]]
    ) -> None:
        self.binnings = [binning for binning, _ in columns]
        self.counts = [np.maximum(counts, 1) for _, counts in columns]
        self._objective, self._partition = objective, grid_partition(self.binnings)
        self.number = objective.source.add(self._partition)
        self._frequencies = reduce(np.kron, [counts / counts.sum() for counts in self.counts])
        self._kernels = _prior_kernels(self.binnings, self.counts)
        shape = objective.loss.n_outputs, len(self._frequencies)
        self._values, self._estimates, self._noise, self._mean_hessians = np.zeros((4, *shape))
        self._intercept = np.zeros((shape[0], 1))  # the part of a step that belongs to the base
        self.weight = self._hessian_precision = 0.0  # of the averages so far
        self._hessians, self._n_passes = self._mean_hessians, 0
        self.fit = _Posterior(self._values, 0.0, 0.0)

    def estimate(self, share: float) -> None:
        objective, scale = self._objective, self._objective.score_scale
        # Drawing noise takes time, and a regression's Hessians hardly change.
        with_hessians = objective.is_classifier or self._n_passes in (0, 3)
        sums = objective.sums(self.number, share, with_hessians)
        if with_hessians:
            self._hessians = self._shrunk_hessians(sums.hessians, sums.hessian_std)
        self._n_passes += 1
        steps, noise = -sums.gradients / self._hessians, (sums.gradient_std / self._hessians) ** 2
        sampling = objective.dispersion / self._hessians  # like `noise`, a variance
        intercept = np.average(steps, axis=1, weights=1 / (noise + sampling), keepdims=True)
        self._intercept = intercept.clip(-scale, scale)
        self.weight = _DECAY * self.weight + share
        new = share / self.weight
        self._estimates += new * (self._values + steps - intercept - self._estimates)
        self._noise = (1 - new) ** 2 * self._noise + new**2 * noise
        variances = (self._noise + sampling) / scale**2
        self.fit = _smooth(self._estimates / scale, variances, self._kernels)

    def update(self, rate: float) -> None:
        """Move the values, and the rows' scores, towards the smoothed estimates."""
        objective, scale = self._objective, self._objective.score_scale
        largest = _MAX_STEP * scale
        steps = rate * (self.fit.values * scale - self._values).clip(-largest, largest)
        self._values += steps
        objective.base += rate * self._intercept[:, 0]
        objective.source.update_scores(self.number, steps + rate * self._intercept)

    def stage(self) -> _Stage:
        rows = self._frequencies * self._objective.source.n_rows
        return _Stage(self._partition, self._values, rows)

    def _shrunk_hessians(self, hessians: Floats, noise_std: float) -> Floats:
        """Weigh these sums against earlier ones, and against what the counts suggest."""
        precision = self._hessian_precision = self._hessian_precision / 2 + noise_std**-2
        self._mean_hessians += (hessians - self._mean_hessians) * noise_std**-2 / precision
        floor, mean = max(precision**-0.5, 0.1), self._mean_hessians
        expected = np.maximum(mean.sum(axis=1, keepdims=True), floor) * self._frequencies
        weight = 1 / (1 + (floor / (expected * len(self.binnings))) ** 2)
        return np.maximum(weight * mean + (1 - weight) * expected, floor)


# Smoothing a term by Gaussian process regression

# Most columns matter a little, so it takes clear evidence to believe in the smallest variances.
_PRIOR_VARIANCES = np.array([0, 1e-4, 7e-4, *np.geomspace(3e-3, 6, 22)])


class _Posterior(NamedTuple):
    values: Floats  # (outputs, cells) means
    dof: float  # effective degrees of freedom: the trace of the smoother
    evidence: float  # the log Bayes factor of the best prior, against values that are all 0


def _smooth(estimates: Floats, variances: Floats, kernels: Floats) -> _Posterior:
    """The posterior for (outputs, cells) `estimates` y with independent errors of `variances` D.

        mean = K (K + D)^-1 y,    log p(y) = -(y' (K + D)^-1 y + log |K + D|) / 2 + constant

    (Rasmussen and Williams, 2006, equations 2.23 and 2.30). The prior K is a kernel times a
    variance, and the means are averaged over all such K by their p(y). So a column that shows
    nothing but noise is flattened. One eigendecomposition of each kernel serves every variance.
    """
    stds = np.sqrt(variances)
    whitened = kernels[:, None] / (stds[:, :, None] * stds[:, None, :])
    eigenvalues, eigenvectors = np.linalg.eigh(whitened)
    # Subscripts: variance, prior kernel, output, cell, direction.
    projected = np.einsum("pocd,oc->pod", eigenvectors, estimates / stds)
    signal = _PRIOR_VARIANCES[:, None, None, None] * np.maximum(eigenvalues, 0)
    shrinkage = signal / (1 + signal)
    evidence = (shrinkage * projected**2 - np.log1p(signal)).sum(axis=(2, 3)) / 2
    likelihoods = np.exp(evidence - evidence.max())
    shrinkage = np.einsum("vp,vpod->pod", likelihoods / likelihoods.sum(), shrinkage)
    values = np.einsum("pocd,pod->oc", eigenvectors, shrinkage * projected) * stds
    return _Posterior(values, float(shrinkage.sum()), float(evidence.max()))


def _prior_kernels(binnings: Sequence[Binning], counts: Sequence[Floats]) -> Floats:
    """(kernels, cells, cells) correlations. A pair has the product of its columns' middle ones."""
    by_column = [_column_kernels(*column) for column in zip(binnings, counts, strict=True)]
    if len(by_column) == 1:
        return by_column[0]
    return reduce(np.kron, [kernels[len(kernels) // 2] for kernels in by_column])[None]


def _column_kernels(binning: Binning, counts: Floats) -> Floats:
    """Categories and missing values are independent. Intervals have a Matérn 3/2 kernel, and two
    exponential ones, the second rougher."""
    first, kernels = binning.first_ordered, np.eye(binning.size)[None]
    if first >= binning.size - 1:
        return kernels
    widths = np.sqrt(np.maximum(counts[first:], 1))
    positions = (np.cumsum(widths) - widths / 2) / widths.sum()
    r = np.abs(positions[:, None] - positions)
    kernels = kernels.repeat(3, axis=0)
    kernels[:, first:, first:] = (1 + 3 * r) * np.exp(-3 * r), np.exp(-2 * r), np.exp(-10 * r)
    return kernels
