"""The grower, against an exhaustive search that knows nothing of bins, packed sums or levels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hedgerow as hr
from hedgerow.models.trees.newton import (
    GrowthParams,
    Penalty,
    SplitSums,
    find_best,
    grow,
    node_values,
)
from hedgerow.protocols.horizontal.trees import joint_boosting


def every_split(X):
    """(splits, rows): who goes left, with missing values on either side."""
    return np.array(
        [
            (column < value) | (np.isnan(column) & missing_left)
            for column in X.T
            for value in np.unique(column[~np.isnan(column)])
            for missing_left in (False, True)
        ]
    )


def exhaustive_tree(splits, g, h, rows, depth, l1, l2, min_rows):
    """Each row's leaf value, or 0 outside `rows`."""

    def shrunk(side):
        return np.sign(side @ g) * np.maximum(np.abs(side @ g) - l1, 0)

    def score(side):
        return shrunk(side) ** 2 / (side @ h + l2)

    lefts, rights = splits & rows, ~splits & rows
    is_large = np.minimum(lefts.sum(axis=1), rights.sum(axis=1)) >= min_rows
    gains = (score(lefts) + score(rights) - score(rows)) * is_large
    if not depth or gains.max() <= 1e-9:
        return rows * -shrunk(rows) / (rows @ h + l2)
    sides = lefts[gains.argmax()], rights[gains.argmax()]
    return sum(exhaustive_tree(splits, g, h, side, depth - 1, l1, l2, min_rows) for side in sides)


class ListedSource:
    """Answers the grower by adding up rows one split at a time."""

    def __init__(self, splits, gradients, hessians):
        self.splits, self.g, self.h = splits, gradients, hessians
        self.members = [np.ones(len(gradients), bool)]

    def split_sums(self, nodes, totals):
        for rows in (self.members[node] for node in nodes):
            pairs = (self.splits & rows) @ ((self.g << 32) + self.h)
            totals = np.array([[rows @ self.g, rows @ self.h]])
            yield SplitSums(pairs[None], 32, [(len(pairs), 0)], totals, np.array([rows.sum()]))

    def split(self, choices):
        for node, places, _ in choices:
            left = self.splits[min(places)]
            self.members += [self.members[node] & left, self.members[node] & ~left]


def small_integers(seed, n=400):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((n, 4)) < 0.15, np.nan, rng.integers(-3, 5, (n, 4)))
    known = np.nan_to_num(X, nan=1.5)
    return X, np.sin(known[:, 0]) * known[:, 1] + np.isnan(X[:, 2]) + rng.normal(size=n)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("l1", "l2", "min_rows"), [(0, 1, 1), (0, 1, 20), (4, 10, 5)])
def test_grows_the_tree_that_exhaustive_search_finds(seed, l1, l2, min_rows):
    X, y = small_integers(seed)
    g, h, step = np.round(y * 1e4).astype(int), np.ones(len(y), int), np.array([1e-4, 1])
    source, params = (
        ListedSource(every_split(X), g, h),
        GrowthParams(3, min_rows, Penalty(l1, l2), np.inf, 0),
    )
    grown = grow(source, params, step[None])
    members, leaves = np.array(source.members), grown.shape.leaves
    values = node_values(grown, grown.sums, members.sum(axis=1), params)

    expected = exhaustive_tree(source.splits, g * 1e-4, h, members[0], 3, l1, l2, min_rows)
    assert len(leaves) > 4
    assert_allclose(values[leaves] @ members[leaves], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("l1", "error"), [(0, 1e-5), (0.5, 4e-3)])  # leaves' factors vary l1
def test_with_fine_rounding_a_federation_boosts_as_exhaustive_search_does(
    seed, l1, error, monkeypatch
):
    monkeypatch.setattr(joint_boosting, "_STEP_FRACTIONS", np.array([1e-5, 1e-5]))
    X, y = small_integers(seed)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
    model = hr.BoostingRegressor(4, max_depth=3, learning_rate=0.5, l1_regularization=l1)
    model.fit(hr.simulate([frame[:150], frame[150:]]), "y")

    scores, ones = np.full(len(y), y.mean()), np.ones(len(y))
    for _ in range(4):
        scores += 0.5 * exhaustive_tree(every_split(X), scores - y, ones, ones > 0, 3, l1, 1, 20)
    assert_allclose(model.predict(frame), scores, atol=error)


def test_a_leaf_of_too_few_rows_takes_its_parents_value():
    # Five heavy rows pass the screen, which goes by Hessians.
    few = np.arange(100) < 5
    source = ListedSource(few[None], np.where(few, -300, 1), np.where(few, 20, 1))
    params = GrowthParams(1, 20, Penalty(0, 0), np.inf, 0)
    grown = grow(source, params, np.ones((1, 2)))
    root, small, large = node_values(grown, grown.sums, np.array([100, 5, 95]), params)
    assert small == root == pytest.approx(1405 / 195)
    assert large == pytest.approx(-1)


def test_equal_gains_are_settled_whatever_the_order_of_the_candidates():
    pairs = np.array([(g << 32) + h for g, h in [(8, 10), (-8, 10), (-8, 10), (1, 10), (0, 5)]])
    rng, bounds = np.random.default_rng(0), np.array([[-np.inf, np.inf]])
    for order in (rng.permutation(5) for _ in range(10)):
        sums = SplitSums(pairs[order][None], 32, [(5, 0)], np.array([[0, 20]]), np.array([20]))
        (best,) = find_best(sums, np.ones((1, 2)), bounds, np.ones(1), Penalty(0, 0))
        assert sorted(order[best.places]) == [1, 2]
        assert best.gain == pytest.approx(12.8)
