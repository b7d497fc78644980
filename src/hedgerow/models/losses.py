"""Loss functions, and the registry from which protocols, exports and options learn of them.

To add a loss, write its class and list it in `AnyLoss`. Protocols that need only `derivatives`
then take it. The others go by its traits, such as `is_affine`, and refuse it by name without them.

Scores are (outputs, rows). Labels are (rows,) floats: class numbers for classifiers. For
survival they are (rows, 2): the time, and 1 if the event was seen then.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.errors import DataError, SettingError
from hedgerow.models.settings import BoostingSettings, Positive

if TYPE_CHECKING:  # `hedgerow train --help` lists the losses, and must not wait for Numba
    from hedgerow.models.target import Target

Floats = NDArray[Any]
Task = Literal["binary", "multiclass", "regression", "poisson", "survival"]
# From scores to predictions. A forest's are already a "share", "shares" or a "count".
Link = Literal[
    "identity", "log", "logit", "softmax", "one_against_rest", "share", "shares", "count"
]
_RAREST = 1e-7  # stands in for the share of a class with no weight
CHANCE_RANGE = _RAREST, 1 - _RAREST  # of those that have log-odds


class Loss(msgspec.Struct, frozen=True, tag_field="name", forbid_unknown_fields=True):
    """Fields are stored in the model, and the tag is the loss's name."""

    task: ClassVar[Task]
    link: ClassVar[Link] = "identity"
    title: ClassVar[str]  # as in "a Poisson regression"
    options: ClassVar[tuple[str, ...]] = ()  # the settings that `fitted_to` reads
    is_option: ClassVar[bool] = False  # whether users may name it as `loss`
    is_canonical: ClassVar[bool] = False  # a GLM's, of the form A(score) - label * score
    is_affine: ClassVar[bool] = False  # a(score) + label * b(score) + c(label), as any GLM's is
    is_robust: ClassVar[bool] = False  # its `spread` is interquartile, and it starts at the median
    has_dispersion: ClassVar[bool] = False  # which standard errors must estimate
    max_step: ClassVar[float] = np.inf  # a leaf's largest move, before the learning rate
    max_hessian: ClassVar[float | None] = None  # of a row, where rows differ widely below a bound

    @classmethod
    def fitted_to(
        cls, target: "Target", settings: BoostingSettings, mean: float, spread: float
    ) -> Self:
        """With its parameters, from the settings or from the label's mean and spread."""
        return cls()

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def n_outputs(self) -> int:
        return 1

    def xgboost_objective(self) -> dict[str, Any]:
        """The objective with the same link, as XGBoost's JSON has it."""
        raise SettingError(f"XGBoost has no objective for the loss {self.name!r}. Export to ONNX.")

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
    task, title = "binary", "logistic"
    link: ClassVar[Link] = "logit"
    is_canonical = True
    max_hessian = 0.25

    def start(self, means: Floats) -> Floats:
        return log_odds(means)

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return np.logaddexp(0, scores[0]) - labels * scores[0]

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            gradients, hessians = np.exp(scores, dtype=float, order="C"), np.empty(scores.shape)
        labels = np.ascontiguousarray(np.broadcast_to(labels, scores.shape), float)
        _logistic_kernel()(gradients.ravel(), labels.ravel(), hessians.ravel())
        return gradients, hessians

    def predict(self, scores: Floats) -> Floats:
        with np.errstate(over="ignore"):
            chance = 1 / (1 + np.exp(-scores[0]))
        return np.column_stack([1 - chance, chance])

    def xgboost_objective(self) -> dict[str, Any]:
        return _plain_objective("binary:logistic")


class Softmax(Loss, frozen=True, tag="softmax"):
    task, title = "multiclass", "multinomial"
    link: ClassVar[Link] = "softmax"
    is_canonical = True
    max_hessian = 0.25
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

    @classmethod
    def fitted_to(
        cls, target: "Target", settings: BoostingSettings, mean: float, spread: float
    ) -> Self:
        return cls(len(target.classes))

    def xgboost_objective(self) -> dict[str, Any]:
        classes = {"num_class": str(self.n_classes)}
        return {"name": "multi:softprob", "softmax_multiclass_param": classes}


class OneAgainstRest(Softmax, frozen=True, tag="one_against_rest"):
    """A logistic model for each class. Their probabilities are scaled to add up to 1."""

    link, is_canonical = "one_against_rest", False

    def start(self, means: Floats) -> Floats:
        return Logistic().start(means)

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return super().value(labels, -np.logaddexp(0, -scores))

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Of each class's own logistic loss."""
        return Logistic().derivatives(self.targets(labels), scores)

    def predict(self, scores: Floats) -> Floats:
        return super().predict(-np.logaddexp(0, -scores))

    def xgboost_objective(self) -> dict[str, Any]:
        raise SettingError(
            "XGBoost has no objective for a multiclass model from sealed training, "
            "which sets each class against the rest."
        )


class BinaryVote(Logistic, frozen=True, tag="binary_vote"):
    """For forests, whose score is already the second class's probability."""

    link, is_canonical = "share", False

    # An intercept and a slope on the log-odds, if the forest has been recalibrated.
    calibration: tuple[float, Positive] | msgspec.UnsetType = msgspec.UNSET

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return _log_loss(labels, self.predict(scores))

    def predict(self, scores: Floats) -> Floats:
        if self.calibration:
            return super().predict(self.calibration[0] + self.calibration[1] * log_odds(scores))
        chance = np.clip(scores[0], 0, 1)
        return np.column_stack([1 - chance, chance])


class Vote(Softmax, frozen=True, tag="vote"):
    """For forests, whose scores are already in proportion to the classes' probabilities."""

    link, is_canonical = "shares", False

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return _log_loss(labels, self.predict(scores))

    def predict(self, scores: Floats) -> Floats:
        votes = np.maximum(scores, 1e-30)
        return (votes / sum(votes)).T


class Squared(Loss, frozen=True, tag="squared_error"):
    task, title = "regression", "linear"
    is_option = is_canonical = is_affine = has_dispersion = True

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return (scores[0] - labels) ** 2 / 2

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return scores - labels, np.ones(scores.shape)

    def xgboost_objective(self) -> dict[str, Any]:
        return _plain_objective("reg:squarederror")


class Huber(Loss, frozen=True, tag="huber"):
    """Beyond `delta` the true Hessian is 0, so steps use the tightest quadratic bound's."""

    task, title, options = "regression", "Huber", ("huber_delta",)
    is_option = is_robust = True
    delta: Positive

    def value(self, labels: Floats, scores: Floats) -> Floats:
        error = np.abs(scores[0] - labels)
        near = np.minimum(error, self.delta)
        return near * (error - near / 2)

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        error = scores - labels
        hessians = self.delta / np.maximum(np.abs(error), self.delta)
        return error * hessians, hessians

    @classmethod
    def fitted_to(
        cls, target: "Target", settings: BoostingSettings, mean: float, spread: float
    ) -> Self:
        # For normal labels the interquartile range is 1.35 deviations, Huber's usual choice.
        return cls(settings.huber_delta or spread)

    def xgboost_objective(self) -> dict[str, Any]:
        return _plain_objective("reg:squarederror")


class Poisson(Loss, frozen=True, tag="poisson"):
    """Half the deviance, with a log link."""

    task, title = "poisson", "Poisson"
    link: ClassVar[Link] = "log"
    is_option = is_canonical = is_affine = True
    max_step = 2.0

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

    def xgboost_objective(self) -> dict[str, Any]:
        return {"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}


class MeanCount(Poisson, frozen=True, tag="mean_count"):
    """For forests, whose score is already the expected count."""

    link, is_option, is_canonical = "count", False, False

    # For a sealed forest, whose leaves nobody can raise to the `least_rate`.
    least: Annotated[float, msgspec.Meta(gt=0)] | msgspec.UnsetType = msgspec.UNSET

    def value(self, labels: Floats, scores: Floats) -> Floats:
        return super().value(labels, np.log(np.maximum(scores, self.least or _RAREST)))

    def predict(self, scores: Floats) -> Floats:
        return np.maximum(scores[0], self.least or 0)


def log_odds(chances: Floats) -> Floats:
    chances = np.clip(chances, *CHANCE_RANGE)
    return np.log(chances / (1 - chances))


def least_rate(mean: float) -> float:
    """For a leaf with no events. A rate of 0 would call a later event impossible."""
    return max(min(mean, 1.0) / 50, _RAREST)


class Tweedie(Poisson, frozen=True, tag="tweedie"):
    title, options = "Tweedie", ("tweedie_power",)
    is_canonical, has_dispersion = False, True
    power: Annotated[float, msgspec.Meta(gt=1, lt=2)]

    def value(self, labels: Floats, scores: Floats) -> Floats:
        a, b = 1 - self.power, 2 - self.power
        return labels**b / (a * b) - labels * np.exp(a * scores[0]) / a + np.exp(b * scores[0]) / b

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        a, b = 1 - self.power, 2 - self.power
        scores = scores.astype(float)
        falling, rising = labels * np.exp(a * scores), np.exp(b * scores)
        return rising - falling, b * rising - a * falling

    @classmethod
    def fitted_to(
        cls, target: "Target", settings: BoostingSettings, mean: float, spread: float
    ) -> Self:
        return cls(settings.tweedie_power)

    def xgboost_objective(self) -> dict[str, Any]:
        variance = {"tweedie_variance_power": str(self.power)}
        return {"name": "reg:tweedie", "tweedie_regression_param": variance}


class Gamma(Poisson, frozen=True, tag="gamma"):
    """Half the deviance, with a log link, for amounts above zero (McCullagh and Nelder, ch. 8)."""

    title = "Gamma"
    is_canonical, has_dispersion = False, True

    def targets(self, labels: Floats) -> Floats:
        if (labels <= 0).any():
            raise DataError(
                "The loss 'gamma' needs every label to be above zero. 'tweedie' takes zeros too."
            )
        return labels[None]

    def value(self, labels: Floats, scores: Floats) -> Floats:
        log_ratio = np.log(self.targets(labels)[0]) - scores[0]
        return np.expm1(log_ratio) - log_ratio

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        ratio = labels * np.exp(-scores, dtype=float)
        return 1 - ratio, ratio

    def xgboost_objective(self) -> dict[str, Any]:
        return _plain_objective("reg:gamma")


class NegativeBinomial(Poisson, frozen=True, tag="negative_binomial"):
    """Half the deviance, with a log link, for counts whose variance is mean + mean**2 / theta.
    Only regressions take it, and they estimate theta."""

    title = "negative binomial"
    is_option = is_canonical = False
    theta: Positive

    def value(self, labels: Floats, scores: Floats) -> Floats:
        ends, logs = labels + self.theta, np.log(np.where(labels > 0, labels, 1))
        return labels * (logs - scores[0]) + ends * np.log1p((np.exp(scores[0]) - labels) / ends)

    def derivatives(self, labels: Floats, scores: Floats) -> tuple[Floats, Floats]:
        mean = np.exp(scores, dtype=float)
        share = self.theta / (self.theta + mean)
        return share * (mean - labels), share * (1 - share) * (labels + self.theta)


class FailureTime(Loss, frozen=True, tag="aft"):
    """Accelerated failure time: log time is normal, with deviation `scale`, around minus the
    score. So a score is a risk, and exp(-score) the median time. Time 0 counts as `instant`."""

    task, title, options = "survival", "log-normal", ("aft_scale",)
    is_option = True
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

    @classmethod
    def fitted_to(
        cls, target: "Target", settings: BoostingSettings, mean: float, spread: float
    ) -> Self:
        return cls(settings.aft_scale, instant=mean / 1000 or 1.0)

    def xgboost_objective(self) -> dict[str, Any]:
        return _plain_objective("reg:squarederror")


AnyLoss = (
    Logistic
    | Softmax
    | OneAgainstRest
    | Squared
    | Huber
    | Poisson
    | Tweedie
    | Gamma
    | FailureTime
    | BinaryVote
    | Vote
    | MeanCount
)
# By name, those that users may choose. The first of each task in `AnyLoss` is its default.
LOSSES: dict[str, type[Loss]] = {
    kind.__struct_config__.tag: kind for kind in get_args(AnyLoss) if kind.is_option
}
_DEFAULTS: dict[Task, Any] = {kind.task: kind for kind in reversed(get_args(AnyLoss))}
_FOREST_LOSSES = {
    "binary": BinaryVote,
    "multiclass": Vote,
    "regression": Squared,
    "poisson": MeanCount,
}


def loss_named(name: str) -> type[Loss]:
    if name not in LOSSES:
        raise SettingError(f"There is no loss {name!r}. The losses are {', '.join(LOSSES)}.")
    return LOSSES[name]


def loss_for(
    target: "Target",
    settings: BoostingSettings | None = None,
    mean: float = 1.0,
    spread: float = 1.0,
) -> AnyLoss:
    """The loss that the settings name, or else the task's default.

    `spread` is the label's interquartile range or, failing that, its deviation.
    """
    settings = settings or BoostingSettings()
    kind: Any = loss_named(settings.loss) if settings.loss else _DEFAULTS[target.task]
    if kind.task != target.task:
        raise SettingError(f"The loss {settings.loss!r} does not suit a {target.task} task.")
    return kind.fitted_to(target, settings, mean, spread)


def forest_loss(target: "Target") -> AnyLoss:
    """For a model whose scores are means of labels."""
    if target.task not in _FOREST_LOSSES:
        raise SettingError(f"Forests do not take a {target.task} task.")
    kind: Any = _FOREST_LOSSES[target.task]
    return kind(len(target.classes)) if kind is Vote else kind()


def _plain_objective(name: str) -> dict[str, Any]:
    return {"name": name, "reg_loss_param": {"scale_pos_weight": "1"}}


def _log_loss(labels: Floats, chances: Floats) -> Floats:
    return -np.log(np.maximum(chances[np.arange(len(labels)), labels.astype(np.intp)], _RAREST))


@cache
def _logistic_kernel() -> Callable[..., None]:
    from hedgerow.native import kernel

    return kernel(_logistic_derivatives)


def _logistic_derivatives(odds: Floats, labels: Floats, hessians: Floats) -> None:
    """The odds are overwritten with the gradients."""
    for i in range(odds.size):
        against = 1 / (1 + odds[i])
        odds[i], hessians[i] = 1 - against - labels[i], (1 - against) * against
