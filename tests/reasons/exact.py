"""Shapley values from their definition: every coalition's expected score, by walking the trees."""

from itertools import combinations
from math import factorial

import numpy as np

from hedgerow.data.encoding import encode_table
from hedgerow.data.read import read_table
from hedgerow.models.vertical.sealed import Split


def expected_scores(model, frame, known):
    """(rows, outputs), if only the features with these numbers are known."""
    columns = encode_table(model.features, read_table(frame))
    scores = np.tile(np.add(model.base, model.offset), (len(frame), 1))

    def value(tree, left, node):
        if (feature := tree.feature[node]) < 0:
            return tree.value[node]
        split = Split(
            feature, tree.missing_left[node], tree.value[node], tree.left_categories.get(node)
        )
        sizes = tree.rows[left[node] : left[node] + 2]
        share = split.goes_left(columns[feature]) if feature in known else sizes[0] / sum(sizes)
        return share * value(tree, left, left[node]) + (1 - share) * value(
            tree, left, left[node] + 1
        )

    for number, tree in enumerate(model.trees):
        weight = model.weights[number] if model.weights else 1
        scores[:, number % len(model.base)] += weight * value(tree, tree.left_children(), 0)
    return scores


def shapley(model, frame, players):
    """The base, and (rows, outputs, players) values. Each player is a list of features' names."""
    names, n = [feature.name for feature in model.features], len(players)
    worth = {
        members: expected_scores(
            model, frame, {names.index(c) for p in members for c in players[p]}
        )
        for size in range(n + 1)
        for members in combinations(range(n), size)
    }
    values = np.zeros((*worth[()].shape, n))
    for members, without in worth.items():
        for player in set(range(n)) - set(members):
            weight = factorial(len(members)) * factorial(n - len(members) - 1) / factorial(n)
            values[..., player] += weight * (worth[tuple(sorted([*members, player]))] - without)
    return worth[()], values
