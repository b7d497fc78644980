"""Loss functions.

Scores are (outputs, rows). Labels are (rows,) floats: class numbers for classifiers. For
survival they are (rows, 2): the time, and 1 if the event was seen then.
"""

from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.models.settings import Positive
from hedgerow.native import kernel

Floats = NDArray[Any]
_RAREST = 1e-7  # stands in for the share of a class with no weight


class Loss(msgspec.Struct, frozen=True, tag_field="name", forbid_unknown_fields=True):
    max_step: ClassVar[float] = np.inf  # a leaf's largest move, before the learning rate
    max_hessian: ClassVar[float | None] = None  # of a row, where rows differ widely below a bound

    @property
    def n_outputs(self) -> int:
        return 1

    def targets(self, labels: Floats) -> Floats:
        """(outputs, rows) values, whose weighted means `start` turns into first scores."""
        return labels[None]

    def start(self, means: Floats) -> Floats:
        return means

    def value(self, labels: Floats, scores: Floats) -> Floats:
        """Each row's loss."""
        raise NotImplementedError

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """New float64 gradients and Hessians, shaped like the scores, which may be float32."""
        raise NotImplementedError

    def predict(self, scores: Floats) -> Floats:
        """Class probabilities as (rows, classes); anything else as (rows,)."""
        return scores[0]


class Logistic(Loss, frozen=True, tag="logistic"):
    max_hessian: ClassVar[float | None] = 0.25

    def start(self, means: Floats) -> Floats:
        share = np.clip(means, _RAREST, 1 - _RAREST)
        return np.log(share / (1 - share))

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return np.logaddexp(0, scores[0]) - labels * scores[0]

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            gradients, hessians = np.exp(scores, dtype=float, order="C"), np.empty(scores.shape)
        labels = np.ascontiguousarray(np.broadcast_to(labels, scores.shape), float)
        _logistic_derivatives(gradients.ravel(), labels.ravel(), hessians.ravel())
        return gradients, hessians

    def predict(self, scores: Floats) -> Floats:
        with np.errstate(over="ignore"):
            chance = 1 / (1 + np.exp(-scores[0]))
        return np.column_stack([1 - chance, chance])


class Softmax(Loss, frozen=True, tag="softmax"):
    max_hessian: ClassVar[float | None] = 0.25
    n_classes: int

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def targets(self, labels: Floats) -> Floats:
        return np.arange(self.n_classes)[:, None] == labels

    def start(self, means: Floats) -> Floats:
        return np.log(np.maximum(means, _RAREST))

    def value(self, labels: Floats, scores: Floats) -> Floats:
        own = scores[labels.astype(np.intp), np.arange(len(labels))]
        return np.logaddexp.reduce(scores) - own

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        chances = self.predict(scores.astype(float)).T
        return chances - self.targets(labels), chances * (1 - chances)

    def predict(self, scores: Floats) -> Floats:
        odds = np.exp(scores - scores.max(axis=0))
        # Python's sum adds class by class; NumPy's order would depend on the number of rows.
        return (odds / sum(odds)).T


class OneAgainstRest(Softmax, frozen=True, tag="one_against_rest"):
    """A logistic model for each class. Their probabilities are scaled to add up to 1."""

    def start(self, means: Floats) -> Floats:
        return Logistic().start(means)

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return super().value(labels, -np.logaddexp(0, -scores))

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Of each class's own logistic loss."""
        return Logistic().derivatives(self.targets(labels), scores)

    def predict(self, scores: Floats) -> Floats:
        return super().predict(-np.logaddexp(0, -scores))


class BinaryVote(Logistic, frozen=True, tag="binary_vote"):
    """For forests, whose score is already the second class's probability."""

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return _surprise(labels, self.predict(scores))

    def predict(self, scores: Floats) -> Floats:
        chance = np.clip(scores[0], 0, 1)
        return np.column_stack([1 - chance, chance])


class Vote(Softmax, frozen=True, tag="vote"):
    """For forests, whose scores are already in proportion to the classes' probabilities."""

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return _surprise(labels, self.predict(scores))

    def predict(self, scores: Floats) -> Floats:
        votes = np.maximum(scores, 1e-30)
        return (votes / sum(votes)).T


class Squared(Loss, frozen=True, tag="squared_error"):
    def value(self, labels: Floats, scores: Floats) -> Floats:
        return (scores[0] - labels) ** 2 / 2

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return scores - labels, np.ones(scores.shape)


class Huber(Loss, frozen=True, tag="huber"):
    """Beyond `delta` the true Hessian is 0, so steps use the tightest quadratic bound's."""

    delta: Positive

    def value(self, labels: Floats, scores: Floats) -> Floats:
        error = np.abs(scores[0] - labels)
        near = np.minimum(error, self.delta)
        return near * (error - near / 2)

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        error = scores - labels
        hessians = self.delta / np.maximum(np.abs(error), self.delta)
        return error * hessians, hessians


class Poisson(Loss, frozen=True, tag="poisson"):
    """Half the deviance, with a log link."""

    max_step: ClassVar[float] = 2.0

    def start(self, means: Floats) -> Floats:
        return np.log(np.maximum(means, 1e-30))

    def value(self, labels: Floats, scores: Floats) -> Floats:
        logs = np.log(np.where(labels > 0, labels, 1))
        return labels * (logs - scores[0] - 1) + np.exp(scores[0])

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        mean = np.exp(scores, dtype=float)
        return mean - labels, mean

    def predict(self, scores: Floats) -> Floats:
        # At the scores' own precision, so that an exported model gives the same figures.
        return np.exp(scores[0]).astype(np.float32).astype(np.float64)


class MeanCount(Poisson, frozen=True, tag="mean_count"):
    """For forests, whose score is already the expected count."""

    # For a sealed forest, whose leaves nobody can raise to the `least_rate`.
    least: Annotated[float, msgspec.Meta(gt=0)] | msgspec.UnsetType = msgspec.UNSET

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return super().value(labels, np.log(np.maximum(scores, self.least or _RAREST)))

    def predict(self, scores: Floats) -> Floats:
        return np.maximum(scores[0], self.least or 0)


def least_rate(mean: float) -> float:
    """For a leaf with no events. A rate of 0 would call a later event impossible."""
    return max(min(mean, 1.0) / 50, _RAREST)


class Tweedie(Poisson, frozen=True, tag="tweedie"):
    power: Annotated[float, msgspec.Meta(gt=1, lt=2)]

    def value(self, labels: Floats, scores: Floats) -> Floats:
        a, b = 1 - self.power, 2 - self.power
        return labels**b / (a * b) - labels * np.exp(a * scores[0]) / a + np.exp(b * scores[0]) / b

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        a, b = 1 - self.power, 2 - self.power
        scores = scores.astype(float)
        falling, rising = labels * np.exp(a * scores), np.exp(b * scores)
        return rising - falling, b * rising - a * falling


class FailureTime(Loss, frozen=True, tag="aft"):
    """Accelerated failure time: log time is normal, with deviation `scale`, around minus the
    score. So a score is a risk, and exp(-score) the median time. Time 0 counts as `instant`."""

    scale: Positive
    instant: Positive

    def targets(self, labels: Floats) -> Floats:
        return -np.log(np.where(labels[:, 0] > 0, labels[:, 0], self.instant))[None]

    def value(self, labels: Floats, scores: Floats) -> Floats:
        from scipy.special import log_ndtr  # slow to import, and only survival needs it

        z = ((scores - self.targets(labels)) / self.scale)[0]
        density = z**2 / 2 + np.log(self.scale * np.sqrt(2 * np.pi))
        return np.where(labels[:, 1] > 0, density, -log_ndtr(-z))

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        from scipy.special import erfcx

        z = (scores - self.targets(labels)) / self.scale
        hazard = np.sqrt(2 / np.pi) / erfcx(z / np.sqrt(2))
        seen = labels[:, 1] > 0
        hessians = np.where(seen, 1, np.clip(hazard * (hazard - z), 0, 1))
        return np.where(seen, z, hazard) / self.scale, hessians / self.scale**2


AnyLoss = (
    Logistic
    | Softmax
    | OneAgainstRest
    | Squared
    | Huber
    | Poisson
    | Tweedie
    | FailureTime
    | BinaryVote
    | Vote
    | MeanCount
)


def _surprise(labels: Floats, chances: Floats) -> Floats:
    return -np.log(np.maximum(chances[np.arange(len(labels)), labels.astype(np.intp)], _RAREST))


@kernel
def _logistic_derivatives(odds: Floats, labels: Floats, hessians: Floats) -> None:
    """The odds are overwritten with the gradients."""
    for i in range(odds.size):
        against = 1 / (1 + odds[i])
        odds[i], hessians[i] = 1 - against - labels[i], (1 - against) * against
