"""The label holder's own preparations: its labels, weights and offsets as whole numbers."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.roles import numbers
from hedgerow.data.table import Table
from hedgerow.disclosure.floor import require_sets
from hedgerow.errors import DataError
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Message
from hedgerow.models.classical.design import Finite
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.vertical.linear import LOSSES, LinearTask
from hedgerow.vertical.job import VerticalJob
from hedgerow.vertical.labels import (
    Positive,
    balanced,
    own_target,
    power_of_two_above,
    rows_held_back,
)
from hedgerow.vertical.linear.job import NO_MULTICLASS, VerticalLinearJob

BITS = 24  # after the point of a column, a label or a weight, each in its own unit
OFFSET_UNIT = 64
_LARGEST_OFFSET = 40


class Portion(Message):
    """What the coordinator learns of the rows that train, or of those held back."""

    rows: Annotated[int, msgspec.Meta(ge=1)]
    weight_unit: Positive  # a power of two that no weight exceeds
    constant: Finite  # the part of the weighted loss that depends on the labels alone


class Summary(Message):
    """What the coordinator learns of the label."""

    task: LinearTask
    unit: Positive  # a power of two that covers the labels' root mean square
    start: Finite  # the intercept to start from
    portions: Annotated[list[Portion], msgspec.Meta(min_length=1, max_length=2)]


class Labels:
    """Under squared loss, the offsets and then the mean, `base`, are taken off the labels."""

    def __init__(self, job: VerticalLinearJob, table: Table) -> None:
        roles = job.roles
        self.target = target = own_target(job, table)
        if target.task not in ("binary", "regression", "poisson"):
            raise DataError(f"{NO_MULTICLASS} For numbers, give --task regression or poisson.")
        labels, weights = target.labels(table), roles.weights(table)
        held = rows_held_back(job, table)
        weights = balanced(target, labels, weights, held, job.settings.class_weight or None)
        trains, judges = weights * ~held, weights * held
        self.training = trains > 0
        require_sets(roles, Floor(), self.training.sum(), np.count_nonzero(judges))
        offsets = numbers(table, roles.offset, "offset") if roles.offset else np.zeros(len(labels))
        portions = [trains, judges] if judges.any() else [trains]
        _require_crowds(job, target.task, labels[self.training], portions)

        self.base, start, self.offsets = 0.0, 0.0, None
        if target.task == "regression":
            self.base = float(np.average(labels - offsets, weights=trains))
            labels = labels - offsets - self.base
        else:
            _require_logarithms(job, offsets)
            start = _start(target.task, labels, offsets, trains)
            self.offsets = offsets / OFFSET_UNIT if roles.offset else None
        labels = np.where(weights > 0, labels, 0)
        unit = 1.0 if target.classes else power_of_two_above(np.sqrt(np.mean(labels**2)))
        self.values = whole(labels / unit)

        loss, zeros = LOSSES[target.task], np.zeros((1, len(labels)))
        alone = loss.value(self.values * (unit / 2**BITS), zeros) - loss.value(zeros[0], zeros)
        self.weights, told = [], []
        for its in portions:
            weight_unit = power_of_two_above(its.max())
            self.weights.append(whole(its / weight_unit))
            constant = float(self.weights[-1] @ alone) * weight_unit / 2**BITS
            told.append(Portion(int(np.count_nonzero(its)), weight_unit, constant))
        self.summary = Summary(target.task, unit, start, told)


def presumed_training(job: VerticalJob, table: Table) -> NDArray[np.bool_]:
    """For a partner: all rows but those that it can tell are held back."""
    if job.roles.person or isinstance(job.roles.validation, str):
        return np.ones(table.n_rows, bool)
    return ~rows_held_back(job, table)


def whole(values: Floats) -> NDArray[np.int64]:
    return np.rint(values * 2.0**BITS).astype(np.int64)


def _start(task: str, labels: Floats, offsets: Floats, weights: Floats) -> float:
    mean = np.average(labels, weights=weights)
    if task == "poisson":
        return float(np.log(mean / np.average(np.exp(offsets), weights=weights)))
    return float(np.log(mean / (1 - mean)) - np.average(offsets, weights=weights))


def _require_logarithms(job: VerticalJob, offsets: Floats) -> None:
    if np.abs(offsets).max() > _LARGEST_OFFSET:
        raise DataError(
            f"The offset {job.roles.offset!r} has values beyond {_LARGEST_OFFSET}. An offset is "
            "added to the score: for counts, it is the logarithm of the exposure."
        )


def _require_crowds(job: VerticalJob, task: str, labels: Floats, portions: list[Floats]) -> None:
    """A coefficient would otherwise be little more than a few rows' values."""
    minimum, name = job.settings.min_samples_leaf, job.roles.label
    usual = 0 if task == "poisson" else np.median(labels)
    unusual = np.count_nonzero(labels != usual)
    if task == "binary":
        unusual = min(np.count_nonzero(labels), np.count_nonzero(labels == 0))
    if not unusual and task != "regression":
        raise DataError(f"The label {name!r} has one value in all the training rows.")
    relative = [weights / weights.max() for weights in portions]
    if min(its.sum() ** 2 / (its @ its) for its in relative) < minimum - 1e-6:
        problem = f"The training or validation rows, as weighted, count for fewer than {minimum}"
    elif 0 < unusual < minimum:
        problem = f"The label {name!r} has one value in all but fewer than {minimum} training rows"
    else:
        return
    raise DataError(
        f"{problem}, which the fit would expose. Bring more rows, or lower min_samples_leaf "
        "(--min-leaf) if the sites' policies allow."
    )
