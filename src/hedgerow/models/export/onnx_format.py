"""A model as an ONNX graph, from raw columns to predictions."""

from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from hedgerow.data.encoding import LARGEST, Feature
from hedgerow.models import losses
from hedgerow.models.design import Design
from hedgerow.models.model import Model
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.target import Target
from hedgerow.models.trees.tree import Tree

Values = list[ValueInfoProto]
_ML = "ai.onnx.ml"
_OPSETS = {"": 21, _ML: 5}
_IR_VERSION = 10
_LESS_THAN, _MEMBER_OF = 1, 6  # TreeEnsemble's modes
_STUMP = Tree([-1], [0.0], [False])


class _Graph:
    def __init__(self, taken: list[str]) -> None:
        self.nodes: list[Any] = []
        self._taken = taken
        self._names = (name for name in map("step{}".format, count()) if name not in taken)

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Returns the name of the result: `output`, unless a column has that name."""
        while output in self._taken:
            output += "_"
        output = output or next(self._names)
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, values: Any, dtype: Any = np.float64) -> str:
        return self.add("Constant", value=_tensor(values, dtype))


def to_onnx(model: Model | ClassicalModel) -> bytes:
    others = (model.head if isinstance(model, ClassicalModel) else model).other_columns
    graph = _Graph([*(feature.name for feature in model.features), *others])
    if isinstance(model, ClassicalModel):
        inputs, outputs = _classical(graph, model)
    else:
        inputs, outputs = _trees(graph, model)
    inputs += [_value(name, TensorProto.DOUBLE) for name in others]
    built = helper.make_model(
        helper.make_graph(graph.nodes, "hedgerow", inputs, outputs),
        opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="hedgerow",
    )
    return bytes(built.SerializeToString())


def _trees(graph: _Graph, model: Model) -> tuple[Values, Values]:
    inputs, matrix = _inputs(graph, model.features, TensorProto.FLOAT)
    sums = graph.add(
        "TreeEnsemble",
        graph.add("Cast", matrix, to=TensorProto.DOUBLE),
        domain=_ML,
        n_targets=len(model.base),
        **_ensemble(model),
    )
    scores = graph.add("Add", sums, graph.constant(model.base))
    if model.offset_column:
        offsets = graph.add("Unsqueeze", model.offset_column, graph.constant([1], np.int64))
        scores = graph.add("Add", scores, offsets)
    return inputs, _outputs(graph, model.target, _link(graph, model.loss, scores), model.offset)


def _classical(graph: _Graph, model: ClassicalModel) -> tuple[Values, Values]:
    """Inputs are doubles: unlike a threshold, a coefficient feels every digit."""
    model.design.refuse_formula("Export")
    inputs, matrix = _inputs(graph, model.features, TensorProto.DOUBLE)
    scores = model.head.onnx_scores(graph, _design(graph, model.design, matrix))
    if model.target is None:
        nearest = graph.add("ArgMin", scores, axis=1, keepdims=0, output="prediction")
        return inputs, [_value(nearest, TensorProto.INT64)]
    return inputs, _outputs(graph, model.target, _link(graph, model.loss, scores))


def _design(graph: _Graph, design: Design, matrix: str) -> str:
    """What `Design.matrix` does."""

    def columns_of(chosen: list[Feature]) -> str:
        numbers = graph.constant([places[feature.name] for feature in chosen], np.int64)
        return graph.add("Gather", matrix, numbers, axis=1)

    places = {feature.name: place for place, feature in enumerate(design.features)}
    values, terms = columns_of([f for f, _ in design.scaled]), [t for _, t in design.scaled]
    fills = graph.constant([term.fill for term in terms])
    values = graph.add("Where", graph.add("IsNaN", values), fills, values)
    lows, highs = np.reshape([term.clip or (-np.inf, np.inf) for term in terms], (-1, 2)).T
    centres, scales = design.centres[: len(terms)], design.scales[: len(terms)]
    for operator, operand in [("Max", lows), ("Min", highs), ("Sub", centres), ("Div", scales)]:
        values = graph.add(operator, values, graph.constant(operand))
    parts = [values]
    for feature, term in design.coded:
        column = columns_of([feature])
        known = column if feature.kind == "text" else graph.constant(-1)
        level = graph.add(
            "Where", graph.add("IsNaN", column), graph.constant(feature.n_codes), known
        )
        level = graph.add("Cast", level, to=TensorProto.INT64)
        place = graph.add("Gather", graph.constant(term.places(feature), np.int64), level)
        is_set = graph.add("Equal", place, graph.constant(range(len(term.levels)), np.int64))
        parts.append(graph.add("Cast", is_set, to=TensorProto.DOUBLE))
    return graph.add("Concat", *parts, axis=1)


def _inputs(graph: _Graph, features: tuple[Feature, ...], number: int) -> tuple[Values, str]:
    """One matrix or, if any column is text, a vector for each column."""
    if all(feature.kind != "text" for feature in features):
        return [_value("features", number, len(features))], "features"
    inputs, columns, axis = [], [], graph.constant([1], np.int64)
    for feature in features:
        is_text = feature.kind == "text"
        inputs.append(_value(feature.name, TensorProto.STRING if is_text else number))
        codes = graph.add("Cast", _codes(graph, feature), to=number) if is_text else feature.name
        columns.append(graph.add("Unsqueeze", codes, axis))
    return inputs, graph.add("Concat", *columns, axis=1)


def _codes(graph: _Graph, feature: Feature) -> str:
    # ONNX can fold letter case only under a locale, so the usual spellings are listed instead.
    codes = {"": np.nan} | {
        spelling: float(code)
        for code, name in zip(feature.codes, feature.categories, strict=True)
        for spelling in (name.lower(), name.upper(), name.title(), name.capitalize(), name)
    }
    return graph.add(
        "LabelEncoder",
        feature.name,
        domain=_ML,
        keys_strings=list(codes),
        values_floats=list(codes.values()),
        default_float=float(feature.n_named) if feature.pools_rare else np.nan,
    )


def _ensemble(model: Model) -> dict[str, Any]:
    """A leaf here adds to one output, so a tree of vectors is repeated for each."""
    lists: dict[str, list[Any]] = defaultdict(list)
    for number, tree in enumerate(model.trees or [_STUMP]):
        weight = model.weights[number] if model.weights else 1.0
        if tree.vectors:
            for output, values in enumerate(np.transpose(tree.vectors)):
                _append(lists, tree, output, values * weight)
        else:
            values = np.array(tree.value)[np.array(tree.feature) < 0]
            _append(lists, tree, number % len(model.base), values * weight)
    tensors = {"nodes_modes": np.uint8} | dict.fromkeys(
        ("nodes_splits", "leaf_weights", "membership_values"), np.float64
    )
    return {
        name: _tensor(values, tensors[name]) if name in tensors else values
        for name, values in lists.items()
    }


def _append(lists: dict[str, list[Any]], tree: Tree, output: int, leaf_values: Any) -> None:
    """Splits and leaves are numbered apart, and a lone leaf needs a split above it."""
    is_leaf, left = np.array(tree.feature) < 0, tree.left_children()
    first_split, first_leaf = len(lists["nodes_modes"]), len(lists["leaf_weights"])
    numbers = (
        np.where(is_leaf, first_leaf + is_leaf.cumsum(), first_split + (~is_leaf).cumsum()) - 1
    )
    splits = np.flatnonzero(~is_leaf).tolist() or [0]
    lists["tree_roots"].append(first_split)
    lists["leaf_weights"] += leaf_values.tolist()
    lists["leaf_targetids"] += [output] * len(leaf_values)
    for side, children in (("true", left[splits]), ("false", left[splits] + 1)):
        children = np.maximum(children, 0)
        lists[f"nodes_{side}nodeids"] += numbers[children].tolist()
        lists[f"nodes_{side}leafs"] += is_leaf[children].astype(int).tolist()
    for node in splits:
        codes, threshold = tree.left_categories.get(node), tree.value[node]
        if codes:
            lists["membership_values"] += [*codes, np.nan]
        sends_none_left = codes == [] or threshold <= -LARGEST
        lists["nodes_modes"].append(_MEMBER_OF if codes else _LESS_THAN)
        lists["nodes_splits"].append(-np.inf if sends_none_left else float(np.float32(threshold)))
        lists["nodes_featureids"].append(max(tree.feature[node], 0))
        lists["nodes_missing_value_tracks_true"].append(int(tree.missing_left[node]))


def _link(graph: _Graph, loss: losses.Loss, scores: str) -> str:
    """What `Loss.predict` does."""

    def clipped(*bounds: float) -> str:
        return graph.add("Clip", scores, *map(graph.constant, bounds))

    def with_complement(chance: str) -> str:
        return graph.add("Concat", graph.add("Sub", graph.constant(1), chance), chance, axis=1)

    def normalised(votes: str) -> str:
        return graph.add("Div", votes, graph.add("ReduceSum", votes, graph.constant([1], np.int64)))

    match loss.link:
        case "share" if calibration := getattr(loss, "calibration", None):
            chance = clipped(*losses.CHANCE_RANGE)
            odds = graph.add("Div", chance, graph.add("Sub", graph.constant(1), chance))
            scaled = graph.add("Mul", graph.add("Log", odds), graph.constant(calibration[1]))
            shifted = graph.add("Add", scaled, graph.constant(calibration[0]))
            return with_complement(graph.add("Sigmoid", shifted))
        case "share":
            return with_complement(clipped(0, 1))
        case "logit":
            return with_complement(graph.add("Sigmoid", scores))
        case "shares":
            return normalised(clipped(1e-30))
        case "one_against_rest":
            return normalised(graph.add("Sigmoid", scores))
        case "softmax":
            return graph.add("Softmax", scores, axis=1)
        case "count":
            return clipped(getattr(loss, "least", 0) or 0)
        case "log":
            return graph.add("Exp", scores)
        case "identity":
            return scores


def _outputs(graph: _Graph, target: Target, predicted: str, shift: float = 0.0) -> Values:
    if not target.classes:
        shifted = graph.add("Add", predicted, graph.constant(shift))
        name = graph.add("Squeeze", shifted, graph.constant([1], np.int64), output="prediction")
        return [_value(name, TensorProto.DOUBLE)]
    classes = target.class_array()
    likeliest = graph.add("ArgMax", predicted, axis=1, keepdims=0)
    name = graph.add(
        "Gather", graph.constant(classes, classes.dtype), likeliest, output="prediction"
    )
    chances = graph.add("Identity", predicted, output="probabilities")
    return [
        _value(name, helper.np_dtype_to_tensor_dtype(classes.dtype)),
        _value(chances, TensorProto.DOUBLE, len(classes)),
    ]


def _value(name: str, kind: int, *widths: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["rows", *widths])


def _tensor(values: Any, dtype: Any) -> TensorProto:
    return numpy_helper.from_array(np.array(values, dtype))
