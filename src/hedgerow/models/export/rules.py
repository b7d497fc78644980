"""A tree, printed as rules that a person can follow."""

from collections.abc import Iterator

import numpy as np

from hedgerow.data.encoding import LARGEST, Feature
from hedgerow.errors import SettingError
from hedgerow.models.model import Model
from hedgerow.models.settings import ForestSettings
from hedgerow.models.trees.tree import Tree

_INDENT = "    "


def as_rules(model: Model, tree: int = 0) -> str:
    """Nested `if` and `else`. A missing value takes the `else` unless the rule says otherwise."""
    if not 0 <= tree < len(model.trees):
        raise SettingError(f"The model's trees are numbered from 0 to {len(model.trees) - 1}.")
    return "\n".join(_lines(model, tree))


def _lines(model: Model, number: int) -> Iterator[str]:
    tree = model.trees[number]
    left = tree.left_children()
    leaf_numbers = np.cumsum(left < 0) - 1
    pending = [(0, 0, False)]
    while pending:
        node, depth, is_right = pending.pop()
        if is_right:
            yield f"{_INDENT * (depth - 1)}else:"
        if left[node] >= 0:
            feature = model.features[tree.feature[node]]
            yield f"{_INDENT * depth}if {condition(feature, tree, node)}:"
            pending += [(left[node] + 1, depth + 1, True), (left[node], depth + 1, False)]
        else:
            values = tree.vectors[leaf_numbers[node]] if tree.vectors else [tree.value[node]]
            size = f"  [{tree.rows[node]:,} rows]" if tree.rows else ""
            yield f"{_INDENT * depth}{outcome(model, number, values)}{size}"


def condition(feature: Feature, tree: Tree, node: int) -> str:
    codes, threshold = tree.left_categories.get(node), tree.value[node]
    if codes is not None:
        names = [*map(repr, feature.categories), "any other value"]
        pairs = zip(names, [*feature.codes, feature.n_named], strict=True)
        test = f"is {' or '.join(name for name, code in pairs if code in codes)}" if codes else ""
    elif threshold <= -LARGEST:
        test = ""
    elif feature.kind == "boolean":
        test = "is false"
    elif feature.kind == "date":
        test = f"is before {threshold_text(feature, threshold)}"
    else:
        test = f"< {threshold_text(feature, threshold)}"
    tests = [test] * bool(test) + ["is missing"] * tree.missing_left[node]
    return f"{feature.name} {' or '.join(tests)}" if tests else "never"


def threshold_text(feature: Feature, threshold: float) -> str:
    if feature.kind == "date":
        moment = np.datetime64(int(np.ceil(threshold * 86_400)), "s")
        return str(np.datetime_as_string(moment, "auto"))
    return np.format_float_positional(np.float32(threshold), trim="-")


def outcome(model: Model, number: int, values: list[float]) -> str:
    """What a forest's tree would predict alone, or what a boosted one adds to the score."""
    classes, n_outputs = model.target.classes, len(model.base)
    if not isinstance(model.settings, ForestSettings) or len(values) < n_outputs:
        score = f"score of {classes[number % n_outputs]}" if n_outputs > 1 else "score"
        return f"{score} {values[0]:+.6g}"
    outputs = model.loss.predict(np.add(model.base, values)[:, None])[0] + model.offset
    if not classes:
        return f"{model.target.name} = {outputs:.6g}"
    return f"{model.target.name} = {classes[outputs.argmax()]} ({outputs.max():.0%})"
