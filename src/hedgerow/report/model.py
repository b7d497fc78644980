"""What a report shows of a model: its importances, a tree, or its table of figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hedgerow.models.export import rules
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.models.glm.results import Summary, summary_of
from hedgerow.models.kmeans import KMeansPredictor
from hedgerow.models.model import Model
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.vertical.sealed import EnsembleSummary
from hedgerow.report.charts import Forest, ForestLine

_MAX_BARS, _MAX_TERMS = 12, 60
_LEVELS_DRAWN = 3
_LONGEST_TEST = 90  # characters; a split on a text column may list hundreds of categories


class Node(NamedTuple):
    text: str
    rows: int | None
    children: Sequence["Node"] = ()  # for yes, then no


class Shares(NamedTuple):
    title: str
    caption: str
    bars: Sequence[tuple[str, float]]


@dataclass
class ModelDescription:
    headline: str
    notes: Sequence[str] = ()
    columns: Sequence[str] = ()
    shares: Shares | None = None
    tree: Node | None = None
    summary: Summary | None = None
    forest: Forest | None = None
    centres: dict[str, list[Any]] = field(default_factory=dict)


def describe_model(model: Any) -> ModelDescription:
    """Of an ordinary model, or of a vertical one's summary, which names no column."""
    description = ModelDescription(model.headline, model.details.get("notes", ()))
    if isinstance(model, EnsembleSummary):
        caption = "Each site's share of the gain from all the splits."
        description.shares = Shares("Whose columns matter", caption, _largest(model.importances()))
        description.tree = _sealed_node(model, 0, 0) if model.outline.trees else None
    if isinstance(model, Model | ClassicalModel):
        description.columns = [feature.name for feature in model.features]
    if isinstance(model, Model) and model.trees:
        description.shares, description.tree = _importances(model), _node(model, 0, 0)
    if isinstance(model, ClassicalModel) and isinstance(model.head, LinearPredictor):
        description.summary = summary_of(model)
        description.notes = [*description.summary.facts, *description.summary.notes]
        description.forest = _forest(description.summary)
    if isinstance(model, ClassicalModel) and isinstance(model.head, KMeansPredictor):
        description.centres, sizes = model.head.table(model.design), model.head.sizes
        if sum(sizes):
            shares = {f"cluster {number}": size / sum(sizes) for number, size in enumerate(sizes)}
            description.shares = Shares(
                "Sizes", "Each cluster's share of the rows.", _largest(shares)
            )
    return description


def _forest(summary: Summary) -> Forest | None:
    def shown(value: Any) -> Any:
        return math.exp(min(value, 700)) if summary.ratio else value

    lines = [
        ForestLine(row.name, shown(row.coefficient), shown(row.low), shown(row.high), row.p_value)
        for row in [*summary.estimates, *summary.contrasts]
        if row.low is not None and row.term != "(intercept)"
    ][:_MAX_TERMS]
    return Forest.of(lines, shown(0), bool(summary.ratio)) if lines else None


def _importances(model: Model) -> Shares | None:
    if model.record and model.record.privacy:  # its splits may be random, and it has no gains
        return None
    names = [feature.name for feature in model.features]
    bars = _largest(dict(zip(names, model.importances().tolist(), strict=True)))
    measure = "the gain from all the splits" if model.has_statistics else "the splits"
    caption = f"Each column's share of {measure}. That shows use, not cause."
    return Shares("Which columns matter", caption, bars) if bars else None


def _largest(shares: dict[str, float]) -> list[tuple[str, float]]:
    ranked = sorted((bar for bar in shares.items() if bar[1] > 0), key=lambda bar: -bar[1])
    if len(ranked) <= _MAX_BARS + 1:
        return ranked
    rest = ranked[_MAX_BARS:]
    return [*ranked[:_MAX_BARS], (f"{len(rest):,} others", sum(share for _, share in rest))]


def _node(model: Model, node: int, level: int) -> Node:
    tree = model.trees[0]
    left, rows = tree.left_children(), tree.rows[node] if tree.rows else None
    if left[node] < 0:
        values = tree.vectors[(left[:node] < 0).sum()] if tree.vectors else [tree.value[node]]
        return Node(rules.outcome(model, 0, values), rows)
    if level == _LEVELS_DRAWN:
        return Node("more splits", rows)
    test = rules.condition(model.features[tree.feature[node]], tree, node)
    test = test if len(test) <= _LONGEST_TEST else f"{test[:_LONGEST_TEST]}…"
    return Node(f"{test}?", rows, [_node(model, left[node] + side, level + 1) for side in (0, 1)])


def _sealed_node(summary: EnsembleSummary, node: int, level: int) -> Node:
    owners, sizes = summary.outline.trees[0], summary.rows[0] if summary.rows else ()
    rows = sizes[node] if sizes else None
    if owners[node] < 0 or level == _LEVELS_DRAWN:
        return Node("a leaf" if owners[node] < 0 else "more splits", rows)
    left = 2 * sum(owner >= 0 for owner in owners[:node]) + 1
    children = [_sealed_node(summary, left + side, level + 1) for side in (0, 1)]
    return Node(f"a question known to {summary.outline.sites[owners[node]]}", rows, children)
