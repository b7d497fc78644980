"""Membership inference, from the finished model and from the leaves' sums.

It solves the model's equations for who took part, and also compares each row's fit with that of
shadow models (Shokri et al., 2017), by a likelihood ratio (Carlini et al., 2022).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np

from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import View
from hedgerow.models import metrics
from hedgerow.studies.audit import result, scoring
from hedgerow.studies.audit.deployment import Flags, Floats, Sample
from hedgerow.studies.audit.equations import (
    SMALL_GROUPS,
    Conditions,
    Equations,
    LeafConditions,
    orthogonalised,
    small_groups,
    solve,
)
from hedgerow.studies.audit.result import AUC, Finding
from hedgerow.studies.audit.split_sums import boosted_rounds, in_batch_order

MEMBERSHIP = scoring.Inference(
    result.MEMBERSHIP,
    "model",
    AUC,
    "tells members from outsiders, given their rows, with {}",
    SMALL_GROUPS,
)
FROM_SUMS = replace(
    MEMBERSHIP,
    name="Membership from the leaves' sums",
    source="messages",
    guess=scoring.MODEL_ALONE,
)
_SHADOW_PAIRS = 2
_BEYOND_SHADOWS = 0.8  # an AUC, at which training more models is not worth its time
_FALSE_ALARMS = 0.01
_TRUSTS = 1.0, 0.03


@dataclass
class Membership:
    """`train` makes such a model from other rows, as an observer can for itself."""

    model: Any
    sample: Sample
    conditions: Callable[[], Conditions]
    train: Callable[[Flags], Any] | None = None

    def from_model(self, observer: str, inference: scoring.Inference = MEMBERSHIP) -> Finding:
        nothing = np.zeros(len(self.sample.inside))
        return self._finding(inference, observer, self._from_model, nothing)

    def from_sums(self, view: View) -> Finding:
        """The coordinator of boosting also has each leaf's sum of Hessians, under a secret factor.
        It tries several levels of trust in those."""
        leaves, size = cast(LeafConditions, self._conditions), self.model.round_size
        totals, terms = np.zeros(len(leaves.values)), np.zeros(leaves.leaves.shape)
        firsts = np.cumsum(leaves.router.sizes) - leaves.router.sizes
        is_seen = np.zeros(len(leaves.trees), bool)
        for number, seen in enumerate(boosted_rounds(view)[: len(leaves.trees) // size]):
            if not seen.closing:
                break
            trees = leaves.trees[number * size :][:size]
            ranks = [np.cumsum(np.array(tree.feature) < 0) - 1 for tree in trees]
            places = [
                firsts[number * size + tree] + ranks[tree][node]
                for tree, node in in_batch_order(trees)
                if trees[tree].feature[node] < 0
            ]
            totals[places] = seen.closing[0][:, 1] * seen.order.units[1]
            is_seen[number * size :][:size] = True
        for output in self._outputs:
            for tree, _, hessians in leaves.derivatives(self._labels, output):
                terms[tree] = hessians * is_seen[tree]
        sums = Equations.normalised(leaves.by_leaf(terms), totals / self.model.settings.subsample)
        attempts = (self._solved([*self._equations, sums], trust) for trust in _TRUSTS)
        best = max(chain.from_iterable(attempts), key=self._score)
        return self._finding(FROM_SUMS, "the coordinator", best, self._from_model)

    def _finding(
        self, inference: scoring.Inference, observer: str, scores: Floats, guesses: Floats
    ) -> Finding:
        scores = max(scores, guesses, key=self._score)
        bar = np.quantile(scores[~self.sample.inside], 1 - _FALSE_ALARMS)
        found = (scores[self.sample.trained] > bar).mean()
        remark = (
            f"If it may accuse {_FALSE_ALARMS:.0%} of outsiders, it finds {found:.1%} of members."
        )
        results = self._score(scores), self._score(guesses), self._control
        return inference.finding(observer, *results, remark)

    @cached_property
    def _control(self) -> scoring.Score:
        return max(
            map(self._score, self._solved([small_groups(self.sample.trained.astype(float))]))
        )

    @cached_property
    def _conditions(self) -> Conditions:
        return self.conditions()

    @cached_property
    def _labels(self) -> Floats:
        return self.sample.labels(self.model) if self.model.target else np.empty(0)

    @property
    def _outputs(self) -> range:
        return range(min(self.model.loss.n_outputs, 10) if self.model.target else 1)

    @cached_property
    def _equations(self) -> list[Equations]:
        conditions = self._conditions
        return [
            *conditions.counts(),
            *(conditions.equations(*conditions.sums(self._labels, k)) for k in self._outputs),
        ]

    @cached_property
    def _from_model(self) -> Floats:
        """The best of solving the model's equations together, and of how well it fits each row."""
        attempts = [np.zeros(len(self.sample.inside))]
        with suppress(scoring.NothingToTryError):
            attempts += self._solved(self._equations)
        with suppress(scoring.NothingToTryError):
            solved = max(attempts, key=self._score)
            attempts.append(by_fit := self._from_fit(self._score(solved).value < _BEYOND_SHADOWS))
            attempts.append(solved / (solved.std() or 1) + by_fit / (by_fit.std() or 1))
        return max(attempts, key=self._score)

    def _solved(self, systems: Sequence[Equations], trust: float = 1.0) -> Iterator[Floats]:
        """With so much `trust` in the last system. Many unknowns end at a bound, and the way there
        breaks their ties."""
        n_rows, share = len(self.sample.inside), self.sample.trained.mean()
        everyone = Equations.whitened(
            np.ones((1, n_rows)), np.array([share * n_rows]), np.arange(n_rows), n_rows
        )
        earlier = np.zeros(n_rows)
        *others, last = orthogonalised(systems)
        last = Equations(last.terms * trust, last.totals * trust)
        for found in solve(Equations.stacked([*others, last, everyone]), np.full(n_rows, share)):
            earlier = earlier / 2 + found
            yield found + earlier / 100

    def _from_fit(self, uses_shadows: bool) -> Floats:
        sample, rng, fit = self.sample, np.random.default_rng(1), _fit(self.model, self.sample)
        if self.train and uses_shadows:
            halves = np.array([half for _ in range(_SHADOW_PAIRS) for half in sample.halves(rng)])
            with suppress(HedgerowError):  # other rows may lack a class
                shadows = np.array([_fit(self.train(half), sample) for half in halves])
                return max(_attempts(fit, shadows, halves), key=self._score)
        return fit

    def _score(self, scores: Floats) -> scoring.Score:
        counted = self.sample.trained | ~self.sample.inside
        return scoring.auc(self.sample.inside[counted], scores[counted])


def _fit(model: Any, sample: Sample) -> Floats:
    """How well the model suits each row, on a scale that is roughly normal."""
    scores = sample.scores(model)
    labels = sample.labels(model) if model.target else np.zeros(scores.shape[1])
    if model.target and model.target.classes:
        scores = np.vstack([1 - scores, scores]) if len(scores) == 1 else scores
        is_own = np.arange(len(scores))[:, None] == labels
        return scores.sum(axis=0, where=is_own) - scores.max(axis=0, where=~is_own, initial=-np.inf)
    losses = [
        of
        for name, of in metrics.row_metrics(model.loss).items()
        if name in metrics.LOWER_IS_BETTER
    ]
    if not losses:
        raise scoring.NothingToTryError("this model has no loss for a single row")
    return -np.cbrt(losses[0](labels, scores))


def _attempts(fit: Floats, shadows: Floats, had_row: Flags) -> Iterator[Floats]:
    """The plain fit; how far it exceeds that of models without the row; and the likelihood ratio
    between models with the row and without."""
    inside, outside = (
        (shadows * side).sum(axis=0) / np.maximum(side.sum(axis=0), 1)
        for side in (had_row, ~had_row)
    )
    outside = np.where(had_row.all(axis=0), inside, outside)
    variances = ((shadows - np.where(had_row, inside, outside)) ** 2).mean(axis=0)
    variances += variances.mean() / 2 + 1e-12  # a few shadows cannot be trusted alone
    yield fit
    yield (fit - outside) / np.sqrt(variances)
    yield (fit - (inside + outside) / 2) * (inside - outside) / variances
