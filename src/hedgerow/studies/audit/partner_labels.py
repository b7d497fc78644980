"""What a partner can tell of the labels. It is granted a few of them, as a real one would have."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import ExtraTreesRegressor, RandomTreesEmbedding
from sklearn.utils.extmath import randomized_svd

from hedgerow.models.model import Model
from hedgerow.models.vertical.sealed import Part, shape_of
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.routing import Router
from hedgerow.studies.audit.sample import Flags, Floats, Indices
from hedgerow.studies.audit.vertical_views import SiteView

_CLAIM = "guesses the labels with {}"
NODES = scoring.Inference(
    "Labels from node membership",
    "messages",
    scoring.AUC,
    _CLAIM,
    "every row's leaves",
    "its part of the model",
)
OWN_SPLITS = scoring.Inference(
    "Labels from its own splits",
    "model",
    scoring.AUC,
    _CLAIM,
    "plain sums of labels over its columns",
    "its columns",
)
_KNOWN_LABELS = 50
_DRAWS = 3  # of those labels, over which a mark is averaged
_MOST_SPLITS = 500
_DIRECTIONS = 8
_FADING = (0.6, 0.95)  # of a tree's weight: the first trees divide the labels most plainly


class Partner:
    """`cells` is its own (features, rows) columns."""

    def __init__(self, part: Part, cells: Floats, secret: Flags) -> None:
        self._part, self._cells, self._secret = part, cells, secret
        self._observer = f"the partner {part.site!r}"
        order = np.random.default_rng(0).permutation(len(secret))
        n_known = min(_KNOWN_LABELS, len(secret) // (2 * _DRAWS))
        *self._known, self._unknown = np.split(order, n_known * np.arange(1, _DRAWS + 1))
        self._remark = f"It is given {n_known} labels to start from."
        places = scoring.Ruler(part.features, cells).all_places(cells)
        self._columns = _standard(places.T)

    def from_own_splits(self) -> Finding:
        plain = ExtraTreesRegressor(20, min_samples_leaf=10, random_state=0)
        scores = plain.fit(self._columns, self._secret).predict(self._columns)
        control = scoring.auc(self._secret[self._unknown], scores[self._unknown])
        marks = self._with_splits, self._alone, max(control, self._alone)
        return OWN_SPLITS.finding(self._observer, *marks, self._remark)

    def from_nodes(self, view: SiteView, opened: Model, all_cells: Floats) -> Finding:
        """After ID2Graph: rows that share nodes form communities, which tend to share a label."""
        told, masked = (view.in_own_order(its) for its in (view.nodes, view.vectors))
        result = self._mark([*self._communities(told), *self._communities(masked)])
        control = self._mark(self._communities(Router(opened.trees).leaves(all_cells)))
        return NODES.finding(self._observer, result, self._with_splits, control, self._remark)

    @cached_property
    def _alone(self) -> scoring.Mark:
        """From its columns, and from the communities of splits that it makes up."""
        trees = RandomTreesEmbedding(30, max_depth=3, random_state=0).fit(self._columns)
        return self._mark([self._columns, *self._communities(trees.apply(self._columns).T)])

    @cached_property
    def _with_splits(self) -> scoring.Mark:
        """Its splits show which of its columns and thresholds bear on the label."""
        weighed = [
            (_FADING[1] ** tree / (1 + node), split)
            for tree, own in enumerate(self._part.splits)
            for node, split in own.items()
        ]
        sides = [
            split.goes_left(self._cells[split.feature]) * weight**0.5
            for weight, split in sorted(weighed, key=lambda its: -its[0])[:_MOST_SPLITS]
        ]
        by_side = [_directions(np.array(sides).T)] if sides else []
        return max(self._alone, self._mark([*by_side, *self._communities(self._own_nodes())]))

    def _own_nodes(self) -> Iterator[Indices]:
        """For each tree, as far down as the partner owns every split."""
        for owners, own in zip(self._part.outline.trees, self._part.splits, strict=True):
            nodes, left = np.zeros(len(self._secret), np.intp), shape_of(owners).left
            for node, split in sorted(own.items()):
                rows = nodes == node
                nodes[rows] = left[node] + ~split.goes_left(self._cells[split.feature, rows])
            yield nodes

    def _communities(self, by_tree: Iterable[Indices]) -> Iterator[Floats]:
        """Places for the rows, near each other if they often share a node."""
        rows = np.arange(len(self._secret))
        members = [
            sparse.csr_array((np.ones(len(rows)), (rows, np.unique(nodes, return_inverse=True)[1])))
            for nodes in by_tree
            if nodes.min() < nodes.max()
        ]
        for fading in _FADING if members else ():
            graph = sparse.hstack([its * fading ** (n / 2) for n, its in enumerate(members)], "csr")
            yield (directions := _directions(graph))
        if members:
            yield np.hstack([directions, self._columns])

    def _mark(self, placings: Iterable[Floats]) -> scoring.Mark:
        """The best of several ways to place the rows, and to learn from the known labels."""
        truth = self._secret[self._unknown]
        marks = [scoring.auc(truth, np.zeros(len(truth)))]
        for places in placings:
            by_draw = [
                _learnt(places[k], self._secret[k], places[self._unknown]) for k in self._known
            ]
            for attempts in zip(*by_draw, strict=True):
                marks.append(scoring.average([scoring.auc(truth, its) for its in attempts]))
        return max(marks)


def _learnt(known: Floats, labels: Flags, unknown: Floats) -> list[Floats]:
    """By ridge regression, and by trees."""
    gram = known @ known.T + 0.3 * len(known) * np.eye(len(known))
    trees = ExtraTreesRegressor(30, min_samples_leaf=2, random_state=0).fit(known, labels)
    return [
        unknown @ (known.T @ np.linalg.solve(gram, labels - labels.mean())),
        trees.predict(unknown),
    ]


def _directions(matrix: Any) -> Floats:
    """The rows' places along the few directions in which they differ most."""
    left, sizes, _ = randomized_svd(matrix, min(_DIRECTIONS + 1, *matrix.shape), random_state=0)
    places = (left - left.mean(axis=0)) * sizes
    return places / (places.std(axis=0).max() or 1)


def _standard(columns: Floats) -> Floats:
    return (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-9)
