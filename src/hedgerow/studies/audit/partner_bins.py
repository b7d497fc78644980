"""What the label holder can tell of its partners' columns.

A candidate split is a set of rows, and the label holder knows every row's gradient. So each sum
that it decrypts is a linear equation in who is on the left. Candidates are shuffled for each tree,
so the observer follows one from tree to tree by the sums that its estimate so far predicts.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor

from hedgerow.models.model import Model
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.routing import Router
from hedgerow.studies.audit.sample import Flags, Floats, Sample
from hedgerow.studies.audit.vertical_views import SiteView, TreeSums

_CLAIM = "tells who is in the upper half of a partner's column with {}, on average over the columns"
FROM_SCORES = scoring.Inference(
    "A partner's columns from the model's scores",
    "model",
    scoring.AUC,
    _CLAIM,
    "exact sums in plain order",
    "its own columns and the label",
)
PARTNER_BINS = replace(
    FROM_SCORES,
    name="A partner's bins from decrypted sums",
    source="messages",
    guess="its own table and the model's scores",
)
_MOST_TRACKS = 256
_MOST_COLUMNS = 40
_PASSES = 8


class LabelHolder:
    """It learns from the outsiders how the partners' columns go with what it has."""

    def __init__(self, opened: Any, sample: Sample, is_own: Flags) -> None:
        self._model, self._sample = opened, sample
        cells = sample.cells(opened)
        places = scoring.Ruler(opened.features, cells).all_places(cells)
        halves = np.array([scoring.upper_half(column) for column in places[~is_own]])
        self._halves = [its for its in halves if 0 < its[sample.inside].mean() < 1][:_MOST_COLUMNS]
        self._own = np.vstack([places[is_own], sample.labels(opened)])

    def from_scores(self) -> Finding:
        alone = self._learnt(self._own)
        if isinstance(self._model, Model):
            return self._finding(FROM_SCORES, self._with_scores, alone, self._from_plain_sums)
        inference = replace(FROM_SCORES, control="the columns themselves")
        return self._finding(inference, self._with_scores, alone, self._truths.astype(float))

    def from_view(self, view: SiteView) -> Finding:
        tracks = view.in_own_order(view.vectors)
        for trees in view.sums:
            tracks = np.vstack([tracks, view.in_own_order(follow([t for t in trees if t.sums]).T)])
        remark = "It is not told which column is which."
        return self._finding(PARTNER_BINS, tracks, self._with_scores, self._from_plain_sums, remark)

    def _finding(
        self,
        inference: scoring.Inference,
        seen: Floats,
        unseen: Floats,
        plain: Floats,
        remark: str = "",
    ) -> Finding:
        marks = [
            _best_for_each(self._truths, np.vstack([unseen, its])) for its in (seen, unseen, plain)
        ]
        best = max(range(len(self._truths)), key=lambda at: marks[0][at].value - marks[1][at].value)
        remark = (
            f"For the column where it gains most, that is {marks[0][best].value:.2f} against "
            f"{marks[1][best].value:.2f}. {remark}"
        )
        result, guess, control = map(scoring.average, marks)
        return inference.finding("the label holder", result, guess, control, remark)

    @cached_property
    def _truths(self) -> Flags:
        if not self._halves:
            raise scoring.NothingToTryError("the partners' columns are constant")
        return np.array(self._halves)[:, self._sample.inside]

    @cached_property
    def _with_scores(self) -> Floats:
        """Whole, and less what its own columns explain of them."""
        scores = self._sample.scores(self._model)
        own = np.vstack([self._own[:-1], np.ones(scores.shape[1])]).T
        learner = ExtraTreesRegressor(20, min_samples_leaf=5, max_features=0.5, random_state=0)
        rest = scores - learner.fit(own, np.squeeze(scores.T)).predict(own).T
        known = np.vstack([self._own, scores, rest])
        return np.vstack([self._learnt(self._own), self._learnt(known)])

    @cached_property
    def _from_plain_sums(self) -> Floats:
        model, inside = self._model, self._sample.inside
        cells, labels = self._sample.cells(model)[:, inside], self._sample.labels(model)[inside]
        return follow(_plain_sums(model, cells, labels, self._truths), is_shuffled=False).T

    def _learnt(self, known: Floats) -> Floats:
        inside, n_rows = self._sample.inside, self._truths.shape[1]
        learner = ExtraTreesRegressor(20, min_samples_leaf=5, random_state=0)
        learner.fit(known.T[~inside], np.squeeze(np.array(self._halves, float).T[~inside]))
        return learner.predict(known.T[inside]).reshape(n_rows, -1).T


def follow(trees: Sequence[TreeSums], *, is_shuffled: bool = True) -> Floats:
    """(rows, tracks): for some candidates, how likely each row is to be on their left."""
    systems = [_orthonormal(tree) for tree in trees]
    first, targets = systems[0]
    tracks = np.arange(targets.shape[1])[:: -(-targets.shape[1] // _MOST_TRACKS)]
    ones = first @ np.ones(first.shape[1], np.float32)
    estimates = np.tile(ones @ targets[:, tracks] / (ones @ ones), (first.shape[1], 1))
    for turn in range(_PASSES * len(systems)):
        equations, targets = systems[turn % len(systems)]
        predicted, chosen = equations @ estimates, tracks
        if is_shuffled and turn:
            chosen = ((targets**2).sum(axis=0) - 2 * predicted.T @ targets).argmin(axis=1)
        estimates += equations.T @ (targets[:, chosen] - predicted)  # Kaczmarz's step
        np.clip(estimates, 0, 1, out=estimates)
    return estimates


def _orthonormal(tree: TreeSums) -> tuple[sparse.csr_array, Floats]:
    """Two equations for each node, and their (equations, candidates) right-hand sides."""
    rows, weights, targets = [], [], []
    for node, sums in tree.sums.items():
        members = np.flatnonzero(tree.nodes == node)
        turn, sizes, basis = np.linalg.svd(tree.terms[:, members], full_matrices=False)
        for lane in np.flatnonzero(sizes > 1e-6 * sizes.max(initial=0)):
            rows.append(members)
            weights.append(basis[lane])
            targets.append(turn[:, lane] @ sums / sizes[lane])
    starts = np.cumsum([0, *map(len, rows)])
    parts = np.concatenate(weights, dtype=np.float32), np.concatenate(rows), starts
    return sparse.csr_array(parts, (len(rows), len(tree.nodes))), np.array(targets, np.float32)


def _plain_sums(model: Model, cells: Floats, labels: Floats, sides: Flags) -> list[TreeSums]:
    """What plain histograms of exact gradients would show, for these splits."""
    router = Router(model.trees[:100])
    leaves, values = router.leaves(cells), router.values()[:, 0]
    scores = np.repeat(np.array(model.base, np.float32)[:, None], len(labels), axis=1)
    trees = []
    for number, nodes in enumerate(leaves):
        output = number % len(scores)
        terms = np.array(model.loss.derivatives(labels, scores), float)[:, output]
        sums = {n: terms[:, nodes == n] @ sides[:, nodes == n].T for n in np.unique(nodes).tolist()}
        trees.append(TreeSums(nodes, terms, sums))
        scores[output] += values[nodes] * (model.weights[number] if model.weights else 1)
    return trees


def _best_for_each(truths: Flags, estimates: Floats) -> list[scoring.Mark]:
    """Whichever way round an estimate is."""
    ranks = rankdata(estimates, axis=1)
    agreement = truths @ (ranks - ranks.mean()).T
    return [
        scoring.auc(truth, estimates[best] * np.sign(its[best]))
        for truth, its, best in zip(truths, agreement, np.abs(agreement).argmax(1), strict=True)
    ]
