"""A scorecard: boosted trees of one column each, added up into points for each bin."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import LARGEST, Feature
from hedgerow.data.roles import Roles
from hedgerow.data.table import Table, format_value
from hedgerow.data.values import truth
from hedgerow.data.write import as_frame
from hedgerow.errors import DataError, SettingError
from hedgerow.models.export.rules import threshold_text
from hedgerow.models.model import Model
from hedgerow.models.settings import Points
from hedgerow.models.target import Target
from hedgerow.models.trees.predictor import Predictor
from hedgerow.models.trees.tree import Tree
from hedgerow.models.vertical.sealed import Part

BASE, BLANK = "(base)", "(blank)"
_NEXT_TO_ZERO = 2.0**-32  # the edge that binning puts between 0 and values too few to locate


class Bin(msgspec.Struct, frozen=True):
    """A line of a scorecard. A number's bin is from `low`, and below `high`."""

    column: str
    bin: str
    points: float
    low: float | None = None
    high: float | None = None


class Scorecard(msgspec.Struct, frozen=True):
    """A row's points are the base's, and those of its bin in each column.

    Attributes
    ----------
    scale : Points
        More points mean higher odds against the positive class.
    bins : list of Bin
        The base, then each column's bins, of which the riskiest has 0 points.
    site : str or None
        Whose columns these are, in one site's part. The sites' points add up.
    own : Scorecard or None
        The label holder's, for applicants whom a partner lacks.
    """

    scale: Points
    bins: list[Bin]
    site: str | None = None
    own: "Scorecard | None" = None

    def columns(self) -> dict[str, list[Any]]:
        """The table, as `summary --out` writes it."""
        cards = {"joint": self} | ({"own": self.own} if self.own else {})
        lines = [(source, line) for source, card in cards.items() for line in card.bins]
        columns = {
            name: [getattr(line, name) for _, line in lines] for name in Bin.__struct_fields__
        }
        return columns | ({"source": [source for source, _ in lines]} if self.own else {})

    def to_frame(self) -> Any:
        """`columns` as a pandas frame."""
        return as_frame(self.columns())


def model_name(settings: Any) -> str:
    """As a site's policy knows it. A scorecard shows partners more than other boosting does."""
    return "scorecard" if getattr(settings, "points", None) else str(settings.model)


def require_bad_outcome(
    settings: Any, roles: Roles, target: Target, table: Table, add_up: Callable[[Any], Any]
) -> None:
    """Points fall with the positive class. Left to the alphabet, that is "good" rather than "bad",
    and "repaid" rather than "default". `add_up` gives all sites' counts from this one's."""
    if not getattr(settings, "points", None) or truth(format_value(target.classes[1])):
        return
    if roles.positive or table.declared_levels(target.name):
        return
    first, second = add_up(np.bincount(target.labels(table).astype(np.intp), minlength=2))
    if second >= first:
        raise SettingError(
            f"A scorecard needs to know which class of {target.name!r} is the bad outcome. Name it "
            "with --positive (in Python, positive=)."
        )


def scorecard_of(model: Model | Part) -> Scorecard:
    """Of an ordinary model, or of one site's columns in a vertical one."""
    settings = model.settings if isinstance(model, Model) else model.outline.settings
    if not (scale := getattr(settings, "points", None)):
        raise SettingError("Only a model that was trained as a scorecard has points.")
    if isinstance(model, Model):
        return Scorecard(scale, _bins(scale, model.features, model.trees, model.base[0]))
    assert model.gaps is not msgspec.UNSET
    *gaps, base = model.gaps
    splits = [own[0] for own in model.splits if own]
    stumps = [
        Tree(
            [split.feature, -1, -1],
            [split.threshold, 0, gap],
            [split.missing_left, False, False],
            {} if split.left_categories is None else {0: split.left_categories},
        )
        for split, gap in zip(splits, gaps, strict=True)
    ]
    bins = _bins(scale, model.features, stumps, base if model.label else None)
    return Scorecard(scale, bins, model.site, scorecard_of(model.own) if model.own else None)


def _bins(
    scale: Points, features: Sequence[Feature], trees: Sequence[Tree], base: float | None
) -> list[Bin]:
    """`base` is the starting score, or None at a partner."""
    if any(len({*tree.feature, -1}) > 2 for tree in trees):
        raise DataError("The model is no scorecard, since a tree has several columns.")
    total = 0.0 if base is None else scale.of(base)
    total -= scale.per_logit * sum(tree.value[0] for tree in trees if tree.feature[0] < 0)
    bins = []
    for number, feature in enumerate(features):
        if own := [tree for tree in trees if tree.feature[0] == number]:
            cells = _categories(feature) if feature.kind == "text" else _numbers(own)
            scores = Predictor(own, [0.0]).scores([np.array(cells, np.float32)], len(cells))[0]
            points = -scale.per_logit * scores.astype(np.float64)
            total += points.min()
            name = _named_categories if feature.kind == "text" else _named_ranges
            bins += name(feature, cells, points - points.min())
    return [Bin(BASE, "", float(total)), *bins]


def _categories(feature: Feature) -> list[float]:
    return [*range(feature.n_codes), np.nan]


def _numbers(trees: Sequence[Tree]) -> list[float]:
    """The least value of each bin, and a blank."""
    cuts = {x for tree in trees for n, x in zip(tree.feature, tree.value, strict=True) if n >= 0}
    return [*sorted({-LARGEST, *cuts}), np.nan]


def _named_categories(feature: Feature, _cells: Any, points: NDArray[np.float64]) -> list[Bin]:
    """Categories with equal points share a line, and the best come first."""
    names: dict[float, list[str]] = {}
    for name, code in zip(feature.categories, feature.codes, strict=True):
        names.setdefault(points[code], []).append(name)
    names.setdefault(points[feature.n_named], []).append("(other)")  # blank, if it has no code
    names.setdefault(points[-1], []).append(BLANK)
    return [Bin(feature.name, ", ".join(names[x]), float(x)) for x in sorted(names, reverse=True)]


def _named_ranges(feature: Feature, cells: list[float], points: NDArray[np.float64]) -> list[Bin]:
    starts = [0, *(np.flatnonzero(np.diff(points[:-1])) + 1)]
    edges = [None, *(cells[start] for start in starts[1:]), None]
    bins = []
    for start, low, high in zip(starts, edges, edges[1:], strict=False):
        if feature.kind == "boolean" and len(starts) > 1:
            name = "false" if low is None else "true"
        else:
            ends = [(">=", low), ("<", high)]
            tests = (_test(feature, sign, x) for sign, x in ends if x is not None)
            name = " and ".join(tests) or "any"
        bins.append(Bin(feature.name, name, float(points[start]), low, high))
    return [*bins, Bin(feature.name, BLANK, float(points[-1]))]


def _test(feature: Feature, sign: str, edge: float) -> str:
    """An edge that is the next thing to a round number is put as a test on that number."""
    near = 0.0 if abs(edge) == _NEXT_TO_ZERO else float(np.float32(f"{edge:.6g}"))
    is_next = near == 0 or np.nextafter(np.float32(edge), np.float32(near)) == near
    if is_next and edge % 1 and feature.kind != "date":
        sign, edge = {">=": ">", "<": "<="}[sign] if near < edge else sign, near
    return f"{sign} {threshold_text(feature, edge)}"
