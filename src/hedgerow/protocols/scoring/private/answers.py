"""From shared scores to the answer, which must show no more than a plain prediction does.

An exact sum would give away far more: its lowest bits tell which leaves were added, and a linear
model's would hold several weights side by side. So scores are rounded before they are revealed.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from hedgerow.errors import SettingError
from hedgerow.models.losses import AnyLoss
from hedgerow.models.model import Model
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.target import Class, Target
from hedgerow.mpc import circuits
from hedgerow.mpc.engine import Engine
from hedgerow.mpc.gates import not_
from hedgerow.mpc.rings import Bits, Ring, Shares, unpack
from hedgerow.protocols.scoring.private.inputs import Link, Size, Terms

Reveal = Literal["prediction", "class", "scores"]
# The client predicts with the first loss that has the link, so a loss's own parameters stay secret.
_LOSS_OF_LINK: dict[Link, Any] = {loss.link: loss for loss in reversed(get_args(AnyLoss))}
_TOLERANCE = 1e-4  # for rounding in the leaves


@dataclass(frozen=True)
class Answers:
    """What a client learns of its rows by private scoring, in their order.

    Attributes
    ----------
    predictions : ndarray of shape (n_rows,)
        As the model's `predict` gives them.
    probabilities : ndarray of shape (n_rows, n_classes), or None
        As `predict_proba` gives them. None for a regressor, or if only the class is revealed.
    classes : tuple
        The class of each column of `probabilities`. Empty for a regressor.
    """

    predictions: NDArray[Any]
    probabilities: NDArray[np.float64] | None = None
    classes: tuple[Class, ...] = ()

    def columns(self) -> dict[str, NDArray[Any]]:
        """As `hedgerow predict` writes them."""
        if self.probabilities is None:
            return {"prediction": self.predictions}
        return Target("", "multiclass", self.classes).prediction_columns(self.probabilities)


def link_for(model: Model | ClassicalModel, reveal: Reveal) -> Link:
    """The function from scores to answers. Raises SettingError if `reveal` does not suit."""
    if reveal not in get_args(Reveal):
        raise SettingError(f"reveal must be one of {', '.join(get_args(Reveal))}.")
    if getattr(model.loss, "calibration", None):
        raise SettingError(
            "A recalibrated forest of two classes cannot be scored privately: the client would "
            "need its intercept and slope. Offer the forest as it was trained."
        )
    if reveal == "class":
        if not (model.target and model.target.classes):
            raise SettingError("Only a classifier can reveal the class alone.")
        if isinstance(model, Model) and model.offset_column:
            raise SettingError(
                "Trees with an offset cannot reveal the class alone: a client that varied the "
                "offset would find the score. Reveal the prediction."
            )
        return "class"
    link = model.loss.link
    show_more = isinstance(model, Model) and _scores_show_more(model, link)
    if show_more and reveal == "prediction":
        raise SettingError(
            "This model rescales or clips its scores, so they show more than its predictions do. "
            "Choose what to reveal: scores or, for a classifier, class."
        )
    if reveal == "scores" and not show_more:
        raise SettingError("This model's predictions need no raw scores. Reveal the prediction.")
    return link


def _scores_show_more(model: Model, link: Link) -> bool:
    """Whether different scores can give one prediction. Softmax's shift is dealt with on shares."""
    if link == "one_against_rest" or (link == "shares" and not model.has_vectors):
        return True
    if link not in ("share", "shares", "count"):
        return False
    lowest = highest = np.array(model.base) + model.offset
    totals_differ = 0.0
    for tree, weight in zip(model.trees, model.weights or [1] * len(model.trees), strict=True):
        values = tree.vectors or np.array(tree.value)[np.array(tree.feature) < 0, None]
        leaves = weight * np.array(values)
        lowest, highest = lowest + leaves.min(axis=0), highest + leaves.max(axis=0)
        totals_differ += np.ptp(leaves.sum(axis=1))
    excess = {"share": highest.max() - 1, "shares": totals_differ, "count": 0}[link]
    least = getattr(model.loss, "least", UNSET) or 0
    return max(least - lowest.min(), excess) > _TOLERANCE


def answer_bits(engine: Engine, ring: Ring, size: Size, scores: Shares) -> Bits:
    """XOR shares, packed along the rows, of rounded scores in sign and magnitude, or of a class."""
    if not size.precision:
        return _argmax(engine, ring, scores.T)
    bits = circuits.add(engine, ring.planes(scores.T))
    # One bit more than is wanted, to round by.
    magnitude = circuits.leading_bits(engine, bits[:-1] ^ bits[-1], size.precision + 1)
    return np.concatenate([magnitude, bits[-1:]])


def decode(terms: Terms, bits: Bits, offsets: NDArray[np.float64]) -> NDArray[Any]:
    """A batch's revealed `answer_bits`, as class numbers or as a model's predictions. Each
    row's offset is added to its score."""
    opened = unpack(bits, len(offsets))
    if terms.link == "class":
        return opened.argmax(axis=0)
    magnitude, is_negative = np.ldexp(1.0, np.arange(len(opened) - 1)), opened[-1]
    # A negative score's magnitude was its one's complement, which is 1 too small.
    fractions, powers = np.frexp(np.einsum("b,bor->or", magnitude, opened[:-1]) + is_negative)
    rounded = np.floor(np.ldexp(fractions, terms.size.precision) + 0.5)
    scores = np.ldexp(rounded, powers + terms.unit - terms.size.precision) * (1.0 - 2 * is_negative)
    scores, loss = scores + offsets, _LOSS_OF_LINK[terms.link]
    if terms.link == "count":
        return loss(terms.least).predict(scores)
    with np.errstate(over="ignore"):
        return (loss(len(scores)) if len(scores) > 1 else loss()).predict(scores)


def answers_of(terms: Terms, outcomes: NDArray[Any]) -> Answers:
    if not terms.classes:
        return Answers(outcomes)
    names = terms.target.class_array()
    if terms.link == "class":
        return Answers(names[outcomes], None, terms.classes)
    return Answers(names[outcomes.argmax(axis=1)], outcomes, terms.classes)


def _argmax(engine: Engine, ring: Ring, scores: Shares) -> Bits:
    """One-hot: a class wins if it beats those before it, and is at least level with the rest."""
    if len(scores) == 1:
        scores = np.vstack([np.zeros_like(scores), scores])
    first, second = np.triu_indices(len(scores), 1)
    second_wins = circuits.sum_is_negative(engine, ring.planes(scores[first] - scores[second]))
    loses = np.zeros((len(scores), len(scores), second_wins.shape[1]), np.uint8)
    loses[second, first], loses[first, second] = second_wins, not_(engine, second_wins)
    return circuits.all_of(engine, not_(engine, loses))
