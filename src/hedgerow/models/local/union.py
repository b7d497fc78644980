"""Putting groves into one coding: the union of their classes and of their categories."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import LARGEST, Feature
from hedgerow.data.table import Kind, fold, spelt
from hedgerow.data.usual import UNMEASURED, as_declared, in_common
from hedgerow.data.values import (
    common_spelling,
    distinct,
    flag_spelling,
    in_usual_case,
    own_values,
    places_of,
    zeros_count,
)
from hedgerow.errors import DataError
from hedgerow.models.binning import MAX_CODES
from hedgerow.models.forest.planting import forest_loss
from hedgerow.models.local.members import Grove
from hedgerow.models.model import Model
from hedgerow.models.settings import ForestSettings
from hedgerow.models.target import (
    Class,
    Target,
    WantedTask,
    class_weights,
    classes_from,
    in_declared_order,
    infer_task,
)
from hedgerow.models.tree import Tree


def unite(
    groves: Mapping[str, Grove],
    kinds: Mapping[str, Kind],
    settings: ForestSettings,
    task: WantedTask,
    positive: str | None = None,
) -> Model:
    """Every tree, in the groves' order and with the same weight. `kinds` are the agreed kinds of
    the features."""
    grown = [grove for grove in groves.values() if grove.trees]
    if not grown:
        raise DataError("No rows are left to train on: all are held back or have zero weight.")
    target = _united_target({site: grove.target for site, grove in groves.items()}, task)
    target = replace(target, classes=in_declared_order(target.classes, (), positive))
    class_weights(target, settings.class_weight, ())  # refuses a class that no site has
    own_features = [{fold(f.name): f for f in grove.features} for grove in groves.values()]
    features = tuple(
        _united_feature(name, kind, [its[fold(name)] for its in own_features])
        for name, kind in kinds.items()
    )
    loss = forest_loss(target)
    offset = median_low(grove.offset for grove in grown)
    blank = Model(
        target=target,
        features=features,
        settings=settings,
        loss=loss,
        offset=offset,
        base=(0.0,) * loss.n_outputs,
    )
    trees = tuple(tree for grove in grown for tree in _Translation(grove, blank).trees())
    return replace(blank, trees=trees, weights=(1 / len(trees),) * len(trees))


def with_worded_flags(groves: Mapping[str, Grove]) -> dict[str, Grove]:
    """Where some groves have a flag or the label in words, those with 0 and 1 take the words."""
    found: dict[str, list[tuple[str, str]]] = {}
    for grove in groves.values():
        classes = [its for its in grove.target.classes if isinstance(its, str)]
        named = [(its.name, its.categories) for its in grove.features]
        for name, levels in [*named, (grove.target.name, classes)]:
            if words := flag_spelling(levels):
                found.setdefault(fold(name), []).append(words)
    agreed = {name: common_spelling(its) for name, its in found.items()}
    return {site: _worded(grove, agreed) for site, grove in groves.items()}


def _worded(grove: Grove, agreed: Mapping[str, tuple[str, str]]) -> Grove:
    target, features, trees = grove.target, list(grove.features), grove.trees
    if (words := agreed.get(fold(target.name))) and set(target.classes) <= {0, 1}:
        target = replace(target, classes=tuple(words[int(its)] for its in target.classes))
    for place, own in enumerate(grove.features):
        if own.kind not in ("number", "boolean") or not (words := agreed.get(fold(own.name))):
            continue
        splits = [{n: t.value[n] for n, at in enumerate(t.feature) if at == place} for t in trees]
        # Any other threshold shows other numbers, unless it only sets the blanks apart.
        if all(0 < at <= 1 or abs(at) == LARGEST for its in splits for at in its.values()):
            features[place] = replace(own, kind="text", categories=words)
            lefts = [{n: [c for c in (0, 1) if c < at] for n, at in its.items()} for its in splits]
            trees = tuple(
                replace(tree, left_categories=tree.left_categories | left)
                for tree, left in zip(trees, lefts, strict=True)
            )
    return replace(grove, target=target, features=tuple(features), trees=trees)


def _kind_of(classes: Iterable[Class]) -> Kind:
    types = set(map(type, classes))
    return "text" if str in types else "boolean" if types == {bool} else "number"


def _united_target(targets: Mapping[str, Target], wanted: WantedTask) -> Target:
    (first_site, first), *_ = targets.items()
    for site, target in targets.items():
        if _nature(target) != _nature(first):
            raise DataError(
                f"The label {first.name!r} holds {_nature(first)} at site {first_site!r} but "
                f"{_nature(target)} at site {site!r}. Correct it, or say what the task is."
            )
    if not first.classes:
        return first
    met = [name for target in targets.values() for name in target.classes]
    kind = _kind_of(met)
    names = _united_names([[_spelling(n, kind) for n in its.classes] for its in targets.values()])
    task = infer_task(
        first.name, kind, wanted or "classification", len(names), 0, has_fractions=False
    )
    classes = classes_from(kind, in_usual_case(names, Counter(_spelling(n, kind) for n in met)))
    # A site that has every class has them in its study's order, if that lists them.
    fullest = max((its.classes for its in targets.values()), key=len)
    if len(fullest) == len(classes) and _kind_of(fullest) == kind:
        classes = in_declared_order(classes, list(map(spelt, fullest)))
    return Target(first.name, task, classes)


def _nature(target: Target) -> str:
    if target.classes:
        return "named classes" if isinstance(target.classes[0], str) else "numbered classes"
    return "counts" if target.task == "poisson" else "amounts"


def _spelling(name: Class, kind: Kind) -> str:
    """Beside numbers, true and false are 1 and 0."""
    return spelt(int(name) if isinstance(name, bool) and kind == "number" else name)


def _united_names(by_site: Sequence[Sequence[str]]) -> list[str]:
    names = own_values([name for its in by_site for name in its])
    return distinct(names, keeps_zeros=any(map(zeros_count, by_site)))


def _united_feature(name: str, kind: Kind, own: Sequence[Feature]) -> Feature:
    """If there are too many categories for a model, those that the fewest sites name are pooled."""
    names = sorted(_united_names([feature.categories for feature in own]), key=fold)
    sites = Counter(place for feature in own for place in places_of(feature.categories, names))
    kept = sorted(sites, key=lambda place: (-sites[place], place))[: MAX_CODES - 1]
    pools_rare = len(kept) < len(sites) or any(feature.pools_rare for feature in own)
    usual = as_declared(None, kind, in_common([feature.usual or UNMEASURED for feature in own]))
    categories = tuple(names[place] for place in sorted(kept))
    return Feature(name, kind, categories, pools_rare, usual=usual or UNSET)


class _Translation:
    """From a grove's columns, categories and classes to a model's."""

    def __init__(self, grove: Grove, model: Model) -> None:
        self._grove, self._model = grove, model
        places = {fold(feature.name): place for place, feature in enumerate(model.features)}
        self._places = np.array([*(places[fold(own.name)] for own in grove.features), -1])
        self._own_codes = [
            _own_codes(own, model.features[place])
            for own, place in zip(grove.features, self._places, strict=False)
        ]
        kind = _kind_of(model.target.classes)
        names = [_spelling(name, kind) for name in model.target.classes]
        self._classes = places_of([_spelling(name, kind) for name in grove.target.classes], names)

    def trees(self) -> list[Tree]:
        return [self._with_leaves(self._with_splits(tree), tree) for tree in self._grove.trees]

    def _with_splits(self, tree: Tree) -> Tree:
        categories = {}
        for node, codes in tree.left_categories.items():
            left = {*codes, None} if tree.missing_left[node] else set(codes)
            own_codes = self._own_codes[tree.feature[node]]
            categories[node] = [code for code, own in enumerate(own_codes) if own in left]
        feature = self._places[tree.feature].tolist()
        return Tree(feature, tree.value, tree.missing_left, categories)

    def _with_leaves(self, tree: Tree, original: Tree) -> Tree:
        own, n_classes = self._grove.leaves(original), len(self._model.target.classes)
        if not n_classes:
            return with_leaves(tree, own + (self._grove.offset - self._model.offset))
        shares = np.zeros((len(own), n_classes))
        shares[:, self._classes] = own
        return with_leaves(tree, shares[:, 1:] if n_classes == 2 else shares)


def with_leaves(tree: Tree, leaves: NDArray[np.float64]) -> Tree:
    """`leaves` is (leaves, outputs)."""
    rounded, value = leaves.astype(np.float32), np.array(tree.value)
    is_vector = leaves.shape[1] > 1
    value[np.array(tree.feature) < 0] = 0 if is_vector else rounded[:, 0]
    return replace(tree, value=value.tolist(), vectors=rounded.tolist() if is_vector else [])


def _own_codes(own: Feature, united: Feature) -> list[int | None]:
    """For each united code, the site's code for the same text, or None if it counts as missing."""
    codes = {at: code for code, at in enumerate(places_of(own.categories, united.categories))}
    other = len(own.categories) if own.pools_rare else None
    named = [codes.get(place, other) for place in range(len(united.categories))]
    return named + [other] * united.pools_rare
