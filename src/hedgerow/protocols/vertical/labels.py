"""The label holder's own preparations: its classes, weights, samples and base scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.data.fingerprint import mix_each, salt, uniform, weighted_digest
from hedgerow.data.roles import require_complete
from hedgerow.data.table import Table, fold
from hedgerow.data.values import own_values
from hedgerow.disclosure.draws import split_rows
from hedgerow.disclosure.floor import effective_rows, require_rows, require_sets
from hedgerow.disclosure.sets import require_apart
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Message
from hedgerow.models import losses
from hedgerow.models.offsets import (
    best_constant,
    centre_of,
    curvatures,
    label_weights,
    read_offsets,
    uneven_offsets,
    varied_residuals,
)
from hedgerow.models.scorecard import require_bad_outcome
from hedgerow.models.settings import AnySettings, BoostingSettings
from hedgerow.models.target import (
    MAX_CLASSES,
    Target,
    class_weights,
    classes_of,
    in_declared_order,
    infer_task,
    is_regression,
)
from hedgerow.models.trees.impurity import criterion_of
from hedgerow.models.vertical.sealed import Label, Offset
from hedgerow.protocols.vertical.alignment import NO_FLOOR
from hedgerow.protocols.vertical.job import SealedJob, VerticalJob
from hedgerow.protocols.vertical.splitting import counted_rows, whole_customers

Floats = NDArray[np.float64]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e300)]
_MOST_DRAWS = 200  # of one sample
_LOSS_JITTER = 1.0  # rows


class Problem(Message):
    """What all parties learn of the label."""

    task: Literal["binary", "multiclass", "regression", "poisson"]
    n_outputs: Annotated[int, msgspec.Meta(ge=1, le=256)]
    weights: Literal["none", "flags", "any"]  # flags: every row counts once or not at all
    validates: bool
    has_link: bool  # if not, trees are fitted under squared loss
    # Of the labels and weights, under the holder's secret. It keys every site's noise, which would
    # cancel between two jobs that put it on different sums.
    checksum: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.has_link and self.task == "regression":
            raise ValueError("A regression has no link")

    @property
    def score_bits(self) -> int:
        """Bits after the point. Squared errors must fit a word when they are added up."""
        return 24 if self.has_link else 16


class Magnitudes(Message):
    """What the coordinator also learns, to size its steps. `scale` and `heaviest` are rounded up
    to powers of two."""

    problem: Problem
    rows: Annotated[int, msgspec.Meta(ge=1)]  # that train
    validation_rows: Annotated[int, msgspec.Meta(ge=0)]
    scale: Positive  # of the labels
    mean_weight: Positive
    heaviest: Positive  # as a multiple of the mean weight
    has_integer_labels: bool  # as classes, counts and flags are


@dataclass(frozen=True)
class RowSampling:
    """How each tree's rows are drawn: a subsample without replacement, or a Poisson bootstrap."""

    share: float  # of the rows, expected in a sample
    most_repeats: int = 1  # of a row in a sample

    @classmethod
    def of(cls, settings: AnySettings) -> "RowSampling":
        if isinstance(settings, BoostingSettings):
            return cls(settings.subsample)
        return cls(1 - 1 / math.e, 8) if settings.resamples else cls(1.0)

    def weights(self, weights: Floats, draws: Floats) -> Floats:
        """A sample's weights, from a uniform draw for each row."""
        if self.most_repeats == 1:
            return weights * (draws < self.share) if self.share < 1 else weights
        chances = [1 / math.e / math.factorial(times) for times in range(self.most_repeats)]
        drawn = weights * np.searchsorted(np.cumsum(chances), draws)
        return drawn * (weights.sum() / (drawn.sum() or 1))  # the steps were sized for this total


class Labels:
    """The label holder's targets and weights, for an ensemble of trees.

    `values` is (outputs, rows), in units of `scale` and, with no link, less the base score and
    any offsets. Under a link, `offsets` has what each row adds to its score, centred.
    `counted` marks the training rows that count towards the floor.
    """

    def __init__(self, job: VerticalJob, table: Table, coordinator: SiteChannel) -> None:
        sampling = RowSampling.of(job.settings)
        self._sampling, self._floor, self._units = sampling, coordinator.floor, table.units
        self._seed = job.settings.random_state
        self._offset_weights: Floats | float = 1.0
        earlier = job.part.label if isinstance(job, SealedJob) and job.part else None
        target = earlier.target if earlier else own_target(job, table, self._floor)
        labels = target.labels(table)
        self.weights, self.validation_weights = set_weights(job, table, target, coordinator)
        weights = self.weights + self.validation_weights
        trained = self.weights[self.weights > 0]
        rows, validation_rows = len(trained), int(np.count_nonzero(self.validation_weights))
        # Class weights say how much an error matters, and make no row stand out from its class.
        self.floor_weights = job.roles.weights(table) if self._floor.binds else np.ones(len(labels))
        self.counted = (self.weights > 0) & counted_rows(job, table, self._floor)
        self.floor_weights = self.floor_weights * self.counted
        if self._floor.binds:
            self._require_sample(effective(self.weights * self.counted) * sampling.share)

        column = job.roles.offset
        if column and not isinstance(job.settings, BoostingSettings):
            raise SettingError(f"An offset does not apply to the model {job.settings.model!r}.")
        offsets = read_offsets(table, column, target) if column else np.zeros(len(labels))
        if column and target.task == "regression":
            labels, offsets = labels - offsets, np.zeros(len(labels))
            _require_amounts(self._floor, labels, self.weights, varied_residuals(column))
        loss = _loss(job.settings, target, labels[self.weights > 0])
        has_link = isinstance(job.settings, BoostingSettings) and loss.link != "identity"
        # A row of no weight may have a label that the loss refuses.
        values = loss.targets(np.where(weights > 0, labels, labels.max())).astype(float)
        base = np.average(values, axis=1, weights=self.weights)
        if isinstance(loss, losses.MeanCount):
            loss = losses.MeanCount(losses.least_rate(float(base[0])))
        centre = centre_of(loss, offsets, self.weights) if column else 0.0
        self.offsets = offsets - centre
        if has_link:
            base = loss.start(base)
        else:
            values -= base[:, None]
        if has_link and column:
            base[0] = best_constant(loss, labels, self.offsets, self.weights, base[0])
            if self._floor.binds:
                self._require_even_offsets(loss, base[0] + self.offsets, column)
        values[:, weights == 0] = 0  # an outlier that does not count must not set the scale
        scale = (
            1.0
            if target.classes
            else _scale(values[0], weights > 0, self.weights, self.validation_weights)
        )
        self.values = values / scale
        offset = Offset(column, centre) if column else msgspec.UNSET
        self.label = Label(target, loss, tuple(base.tolist()), 1.0 if has_link else scale, offset)

        are_flags = trained.min() == trained.max() and sampling.most_repeats == 1
        are_all = rows == len(labels) and sampling.share == 1
        kind: Literal["none", "flags", "any"] = "none" if are_all else "flags"
        assert target.task != "survival"
        kind = kind if are_flags else "any"
        hashes = mix_each(table.units ^ salt("labels"))
        if has_link and column:
            hashes = mix_each(hashes ^ self.offsets.view(np.uint64))
        checksum = weighted_digest(hashes, labels, self.weights / trained.mean())
        problem = Problem(
            target.task, len(base), kind, validation_rows > 0, has_link, checksum >> 1
        )
        heaviest = power_of_two_above(trained.max() / trained.mean()) * sampling.most_repeats
        are_integers = not (labels[self.weights > 0] % 1).any()
        self.magnitudes = Magnitudes(
            problem, rows, validation_rows, scale, float(trained.mean()), heaviest, are_integers
        )

    @property
    def relative_weights(self) -> Floats:
        return self.weights / self.magnitudes.mean_weight

    def jittered_validation_weights(self) -> Floats:
        """Anew for each loss, which they change by about one row's part. Exact losses of many
        rounds would be equations in the labels, for whoever has the opened model."""
        weights = self.validation_weights
        if not self._floor.protects_rows:
            return weights
        width = min(2, _LOSS_JITTER * (12 / effective(weights)) ** 0.5)
        return weights * (1 + width * (Keystream().uniform(len(weights)) - 0.5))

    def sample(self, number: int, rule: Callable[[Floats, Floats], Floats] | None = None) -> Floats:
        """A sample's relative weights, by a `rule` on each row's weight and a uniform draw.

        One that falls short of the floor is drawn again.
        """
        sampling, weights = self._sampling, self.relative_weights
        for attempt in range(_MOST_DRAWS):
            # With the share in the key, two nearly equal shares do not differ by one person.
            key = salt("sample", self._seed, sampling.share, number, attempt)
            drawn = (rule or sampling.weights)(weights, uniform(self._units, key))
            counted = drawn * self._offset_weights * self.counted
            if not self._floor.binds or effective(counted) >= self._floor.rows:
                break
        else:
            self._require_sample(0)
        return drawn

    def _require_even_offsets(self, loss: losses.Loss, scores: Floats, column: str) -> None:
        """An offset weighs its row's Hessian and, unless the link is canonical, its label too."""
        sizes = [effective(self.floor_weights * curvatures(loss, scores))]
        if (of_labels := label_weights(loss, scores)) is not None:
            self._offset_weights, self.floor_weights = of_labels, self.floor_weights * of_labels
        require_rows(self._floor, [*sizes, effective(self.floor_weights)], *uneven_offsets(column))
        self._require_sample(effective(self.weights * self._offset_weights) * self._sampling.share)

    def _require_sample(self, rows: float) -> None:
        require_rows(self._floor, rows, "Each tree's sample", "Sample more rows")


def _loss(settings: AnySettings, target: Target, labels: Floats) -> losses.AnyLoss:
    """From the registry, but that several classes go one against the rest."""
    if not isinstance(settings, BoostingSettings):
        criterion_of(settings, target)  # which refuses one that does not suit the task
        return losses.forest_loss(target)
    spread = 1.0
    if settings.loss and losses.loss_named(settings.loss).is_robust:
        spread = float(np.ptp(np.percentile(labels, [25, 75])) or labels.std() or 1)
    loss = losses.loss_for(target, settings, float(labels.mean()), spread)
    return losses.OneAgainstRest(loss.n_outputs) if isinstance(loss, losses.Softmax) else loss


def own_target(job: VerticalJob, table: Table, floor: Floor = NO_FLOOR) -> Target:
    name = next(name for name in table.names if fold(name) == fold(job.roles.label))
    require_complete(table, name, "label")
    if job.task in ("regression", "poisson"):
        return Target(name, job.task)
    column = table[name]
    if np.isinf(column.values).any():
        raise DataError(f"The label column {name!r} holds infinity.")
    is_text = column.kind == "text"
    n_values = len(own_values(column.levels) if is_text else np.unique(column.values))
    declared = table.declared_levels(name)
    wanted = job.task or ("classification" if declared else None)
    has_fractions = column.kind == "number" and bool((column.values % 1).any())
    if floor.binds and not is_regression(
        column.kind, wanted, n_values, table.n_rows, has_fractions
    ):
        # Before any other error could tell a class that is absent from one that is too small.
        sizes = np.unique(column.values, return_counts=True)[1]
        if len(sizes) == n_values <= MAX_CLASSES:
            _require_classes(floor, name, sizes if n_values > 1 else 0)
    task = infer_task(name, column.kind, wanted, n_values, table.n_rows, has_fractions)
    if task == "regression":
        return Target(name, task)
    classes = classes_of(column)
    target = Target(name, task, in_declared_order(classes, declared, job.roles.positive or None))
    require_bad_outcome(job.settings, job.roles, target, table, lambda own: own)
    return target


def set_weights(
    job: VerticalJob, table: Table, target: Target, coordinator: SiteChannel
) -> tuple[Floats, Floats]:
    """Each row's weight in the training set and in the validation set, which rest on the floor."""
    labels, held_back = target.labels(table), rows_held_back(job, table, coordinator)
    weights, floor = job.roles.weights(table), coordinator.floor
    if job.settings.model == "boosting" and len(trained := weights[~held_back & (weights > 0)]):
        weights = weights / trained.mean()  # or the penalties would depend on their scale
    weights = balanced(target, labels, weights, held_back, job.settings.class_weight or None)
    counted = weights * counted_rows(job, table, floor)
    training, validation = counted * ~held_back, counted * held_back
    require_sets(job.roles, floor, effective(training), effective(validation))
    if floor.binds:
        require_apart(msgspec.structs.replace(job.roles, test=msgspec.UNSET).named, table, floor)
        require_variety(floor, target, labels, training / training.max())
        if isinstance(job.roles.validation, str):  # whose rows everyone may know
            where = " in the validation rows"
            require_variety(floor, target, labels, validation / validation.max(), where)
    return weights * ~held_back, weights * held_back


def require_variety(
    floor: Floor, target: Target, labels: Floats, weights: Floats, where: str = ""
) -> None:
    """Each class must reach the floor, or the amounts that differ from the commonest."""
    if target.classes:
        codes = labels.astype(int)
        sums = (np.bincount(codes, w, len(target.classes)) for w in (weights, weights**2))
        _require_classes(floor, target.name, effective_rows(*sums), where)
        return
    what = f"The part of the label {target.name!r}{where} that differs from its commonest value"
    _require_amounts(floor, labels, weights, what)


def _require_amounts(floor: Floor, amounts: Floats, weights: Floats, what: str) -> None:
    if floor.binds:
        values, counts = np.unique(amounts[weights > 0], return_counts=True)
        require_rows(floor, effective(weights[amounts != values[counts.argmax()]]), what)


def _require_classes(floor: Floor, label: str, sizes: Any, where: str = "") -> None:
    remedy = "Merge rare classes in the study, give --task regression if they are amounts"
    what = f"Each of two or more classes of {label!r}{where}"
    require_rows(floor, sizes, what, "Flag more rows" if where else remedy)


def effective(weights: Floats) -> float:
    """Kish's effective sample size."""
    relative = weights / (weights.max(initial=0) or 1)
    return float(effective_rows(relative.sum(), relative @ relative))


def rows_held_back(job: VerticalJob, table: Table, coordinator: SiteChannel) -> NDArray[np.bool_]:
    """Under the label holder's secret, so no partner can tell which they are."""
    share, seed = job.roles.validation_share, job.settings.random_state
    split = split_rows(table, coordinator.floor, share=share, seed=seed)
    coordinator.notes += split.notes
    flagged = job.roles.flagged(table)
    held_back = whole_customers(job, table, flagged)
    if (held_back != flagged).any():
        coordinator.notes.append(
            f"{job.roles.validation!r} flags only some rows of an id, so all of them are held back."
        )
    return held_back | split.validates


def balanced(
    target: Target, labels: Floats, weights: Floats, held_back: NDArray[np.bool_], class_weight: Any
) -> Floats:
    """The weights, each times its class's."""
    totals = None
    if target.classes:
        totals = np.bincount(labels.astype(int), weights * ~held_back, len(target.classes))
    by_class = class_weights(target, class_weight, totals)
    return weights * np.array(by_class)[labels.astype(int)] if by_class else weights


def _scale(values: Floats, *weightings: NDArray[Any]) -> float:
    """Covers the root mean square under each weighting."""
    squares = [np.average(values**2, weights=weights) for weights in weightings if weights.any()]
    return power_of_two_above(np.sqrt(max(squares)))


def power_of_two_above(value: float) -> float:
    return float(2.0 ** np.ceil(np.log2(value or 1)))
