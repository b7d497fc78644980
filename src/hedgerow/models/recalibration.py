"""A model refitted to new rows in an intercept and, if wanted, a slope on its scores.

The change is folded into the model's own leaves or weights, so the result is an ordinary model.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.data.table import Table
from hedgerow.errors import DataError, SettingError
from hedgerow.models.fitted import AnyModel
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.models.losses import BinaryVote, FailureTime, Softmax
from hedgerow.models.mlp import MLPPredictor
from hedgerow.models.model import Model
from hedgerow.models.parametric import Layer
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.svm import SVMPredictor
from hedgerow.models.trees.tree import Tree
from hedgerow.models.validation import Floats, Pool, Scored, fit_calibration

_MEANS = ("shares", "count")  # links under which scores are means, and not their logarithms


class Recalibration(NamedTuple):
    model: AnyModel
    rows: int
    intercepts: list[float]  # one for each class, if there are many
    slope: float

    @property
    def intercept(self) -> float | list[float]:
        return self.intercepts if self.intercepts[1:] else self.intercepts[0]


def recalibrate(
    model: AnyModel, table: Table, has_slope: bool, entry: str | None = None
) -> Recalibration:
    """By maximum likelihood, on the link's scale. An offset keeps its coefficient of 1."""
    if (target := model.target) is None:
        raise SettingError("Clusters have no label to be recalibrated to.")
    entry = entry or target.entry
    if entry and not (target.event and isinstance(model, ClassicalModel)):
        raise SettingError("An entry time applies only to Cox regression.")
    if has_slope and model.loss.link in _MEANS:
        raise SettingError(
            "A forest of counts, or of more than two classes, has no place for a slope. "
            "Recalibrate the intercept only."
        )
    if isinstance(model, ClassicalModel):
        table, model = model.scorable(table, notes := list[str]()), with_own_figures(model)
        for note in notes:
            warnings.warn(note, stacklevel=3)
    rows = Scored.of(model, table, entry=entry)
    if target.classes and len(np.unique(rows.labels)) < len(target.classes):
        raise DataError(f"To recalibrate, the rows must have every class of {target.name!r}.")
    outcome = None if isinstance(model.loss, FailureTime) else rows.outcome()
    if outcome:
        found = fit_calibration(outcome, Pool(), has_slope)
        fit = found and (np.array([found.intercept]), found.slope)
    else:
        fit = _by_loss(rows, has_slope)
    if not fit or not fit[1] > 0:
        raise DataError(
            "These rows give no positive, finite slope: the model does not rank them, or parts "
            "them perfectly. Recalibrate the intercept only, or bring more rows."
            if has_slope
            else "These rows give no finite intercept. Bring rows with some events."
        )
    intercepts, slope = fit
    changed: Any = _trees if isinstance(model, Model) else _classical
    updated = replace(changed(model, intercepts, slope), record=None)
    return Recalibration(updated, table.n_rows, intercepts.tolist(), slope)


def with_own_figures(model: AnyModel) -> AnyModel:
    """A site's copy, with its own intercept or baseline in place of the shared one. Jobs would
    otherwise leave those out. It must stay at that site."""
    if not (isinstance(model, ClassicalModel) and isinstance(head := model.head, LinearPredictor)):
        return model
    intercepts, baseline = tuple(head.site_intercepts.tolist()), head.own_baseline or head.baseline
    return replace(model, head=replace(head.shared(), intercepts=intercepts, baseline=baseline))


def _by_loss(rows: Scored, has_slope: bool) -> tuple[Floats, float] | None:
    """For many classes and for failure times, by minimising the model's own loss."""
    from scipy.optimize import minimize  # slow to import

    loss, offsets = rows.loss, 0.0 if rows.offsets is None else rows.offsets
    scores = rows.scores - offsets
    if isinstance(loss, Softmax) and loss.link == "shares":
        loss, scores = Softmax(len(scores)), np.log(np.maximum(loss.predict(scores).T, 1e-30))
    if not (len(rows.labels) and (rows.labels.ndim == 1 or rows.labels[:, 1].any())):
        return None

    def mean_loss(point: Floats) -> float:
        moved = point[:-1, None] + (1 + point[-1] * has_slope) * scores + offsets
        return float(loss.value(rows.labels, moved).mean())

    found = minimize(mean_loss, np.zeros(len(scores) + 1), jac="3-point", options={"gtol": 1e-7})
    is_parted = isinstance(loss, Softmax) and found.fun < 1e-5
    if is_parted or not np.abs(found.jac).max() < 1e-4:
        return None
    return found.x[:-1], float(1 + found.x[-1] * has_slope)


def _trees(model: Model, intercepts: Floats, slope: float) -> Model:
    model = replace(model, members=None)  # whose trees would be combined again as they were
    if isinstance(model.loss, BinaryVote):
        shift, scale = model.loss.calibration or (0.0, 1.0)
        loss = replace(
            model.loss, calibration=(float(intercepts[0] + slope * shift), slope * scale)
        )
        return replace(model, loss=loss)
    scales = np.full(len(intercepts), slope)
    if model.loss.link in _MEANS:
        scales, intercepts = np.exp(intercepts), 0 * intercepts
        if least := getattr(model.loss, "least", UNSET):
            model = replace(model, loss=replace(model.loss, least=least * float(scales[0])))
    if model.offset:  # which keeps a large mean out of float32
        model = replace(model, offset=float(intercepts[0] + slope * model.offset))
        intercepts = 0 * intercepts

    def scaled(number: int, tree: Tree) -> Tree:
        if tree.vectors:
            return replace(tree, vectors=_single(np.array(tree.vectors) * scales))
        factors = np.where(np.array(tree.feature) < 0, scales[number % len(scales)], 1)
        values = zip(tree.feature, _single(factors * tree.value), tree.value, strict=True)
        return replace(tree, value=[new if feature < 0 else old for feature, new, old in values])

    trees = tuple(scaled(number, tree) for number, tree in enumerate(model.trees))
    return replace(model, trees=trees, base=tuple(_single(intercepts + scales * model.base)))


def _single(values: Floats) -> Any:
    """At the precision in which trees are added up."""
    return values.astype(np.float32).tolist()


def _classical(model: ClassicalModel, intercepts: Floats, slope: float) -> ClassicalModel:
    def scaled(layer: Layer, unit: float = 1.0) -> Layer:
        weights, biases = layer.arrays()
        return Layer.of(slope * weights, intercepts / unit + slope * biases)

    head = model.head
    if isinstance(head, SVMPredictor):
        head = replace(head, output=scaled(head.output, head.platt_scale))
    elif isinstance(head, MLPPredictor):
        head = replace(head, layers=(*head.layers[:-1], scaled(head.layers[-1])))
    else:
        assert isinstance(head, LinearPredictor)
        layer = scaled(Layer(head.coefficients, head.intercepts))
        head = replace(
            head,
            coefficients=layer.weights,
            intercepts=layer.biases,
            inference=None,
            site_variance=UNSET,
        )
    shifts = ", ".join(f"{value:.4g}" for value in intercepts)
    note = f"Recalibrated by the intercept {shifts} and slope {slope:.4g}: no standard errors hold."
    return replace(model, head=head, notes=(*model.notes, note))
