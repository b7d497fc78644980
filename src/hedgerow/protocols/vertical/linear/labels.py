"""The label holder's inputs: its labels, weights and offsets in fixed point, and its local fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from hedgerow.data.roles import numbers
from hedgerow.data.table import Table
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.models.design import Floats
from hedgerow.models.glm.newton import LineSearch, Step, newton
from hedgerow.models.losses import Loss
from hedgerow.models.vertical.linear import TASKS_ONLY, canonical_loss
from hedgerow.protocols.vertical.labels import own_target, power_of_two_above, set_weights
from hedgerow.protocols.vertical.linear.job import LabelStats, Subset, VerticalLinearJob
from hedgerow.protocols.vertical.splitting import counted_rows

_MAX_OFFSET = 40
_LEAST_RIDGE = 1e-8  # keeps the local fit finite under separation
_LOCAL_STEPS = 40


class Labels:
    """Under squared loss, the offsets and then the mean, `base`, are taken off the labels.

    That leaves `centred`. `starts` has each row's first score, with any offset under a link.
    `values` and `weights` (for training, and for any validation) are in fixed point.
    """

    def __init__(self, job: VerticalLinearJob, table: Table, coordinator: SiteChannel) -> None:
        roles, self._job = job.roles, job
        self.target = target = own_target(job, table, coordinator.floor)
        if target.task not in ("binary", "regression", "poisson"):
            raise DataError(f"{TASKS_ONLY} For numbers, give --task regression or poisson.")
        self._loss, labels = canonical_loss(target.task), target.labels(table)
        training, validation = set_weights(job, table, target, coordinator)
        self.training_weights, self.validation_weights = training, validation
        self.is_training = training > 0
        self.row_weights = roles.weights(table) * self.is_training  # without class weights
        self._counted = counted_rows(job, table, coordinator.floor)
        offsets = numbers(table, roles.offset, "offset") if roles.offset else np.zeros(len(labels))
        counted = labels[self.is_training]
        if (target.task == "binary" and not np.ptp(counted)) or (
            target.task == "poisson" and not counted.any()
        ):
            raise DataError(f"The label {roles.label!r} has one value in all the training rows.")

        self.base, start, self.offsets, offset_unit = 0.0, 0.0, None, 1.0
        if target.task == "regression":
            self.base = float(np.average(labels - offsets, weights=training))
            labels = labels - offsets - self.base
        else:
            _require_logarithms(job, offsets)
            start = _first_intercept(self._loss, labels, offsets, training)
            offset_unit = power_of_two_above(max(np.sqrt(np.mean(offsets**2)), 1))
            self.offsets = offsets / offset_unit if roles.offset else None
        labels = np.where(training + validation > 0, labels, 0)
        self.centred, self.starts = labels, start + offsets * (target.task != "regression")
        unit = 1.0 if target.classes else power_of_two_above(np.sqrt(np.mean(labels**2)))
        bits = job.bits(len(labels))
        self.values = fixed_point(labels / unit, bits)

        zeros, rounded = np.zeros((1, len(labels))), self.values * (unit / 2**bits)
        label_terms = self._loss.value(rounded, zeros) - self._loss.value(zeros[0], zeros)
        self.weights, subsets = [], []
        for weights in [training, validation] if validation.any() else [training]:
            weight_unit = power_of_two_above(weights.max())
            self.weights.append(fixed_point(weights / weight_unit, bits))
            constant = float(self.weights[-1] @ label_terms) * weight_unit / 2**bits
            n_rows = int(np.count_nonzero(weights))
            subsets.append(Subset(n_rows, float(weights.sum()), weight_unit, constant))
        people = table.units[self.is_training]
        is_clustered = bool(roles.person) and len(np.unique(people)) < len(people)
        self.stats = LabelStats(
            target.task, unit, offset_unit, start, subsets, is_clustered or UNSET
        )

    def floor_weights(self, floor: Floor) -> Floats:
        """What each row counts for in a category, relative to the heaviest."""
        weights = (
            self.row_weights * self._counted if floor.binds else self.is_training.astype(float)
        )
        return np.asarray(weights / weights.max())

    def local_fit(self, values: Floats) -> tuple[Floats, Floats]:
        """Every row's residual and curvature, in a fit on these (rows, columns) alone."""
        mean_weight = self.training_weights[self.is_training].mean()
        weights = self.training_weights / mean_weight
        per_row = weights.sum() if self._job.settings.penalty_per_row else 1 / mean_weight
        ridge = np.r_[0, [max(self._job.ridge * per_row, _LEAST_RIDGE)] * values.shape[1]]
        if self.target.task == "regression":
            ridge[1:] = 1e-9  # what is left of the labels must show, however small
        columns = np.column_stack([np.ones(len(values)), values])
        local = _LocalFit(self._loss, self.centred, weights, self.starts, columns)
        first = local.step(ridge, [np.zeros(len(ridge))])
        last = newton(local, ridge, first, local, _LOCAL_STEPS - 1)
        return last.residuals, last.curvatures


@dataclass(frozen=True)
class _LocalStep(Step):
    residuals: Floats
    curvatures: Floats


@dataclass
class _LocalFit(LineSearch[_LocalStep, _LocalStep]):
    """The objective and the stopping rule of a rough fit on rows that are all at hand."""

    loss: Loss
    labels: Floats
    weights: Floats
    offsets: Floats
    columns: Floats

    def step(self, ridge: Floats, points: Sequence[Floats], /) -> _LocalStep:
        (point,), columns, weights = points, self.columns, self.weights
        scores = (self.offsets + columns @ point)[None]
        if self.loss.link == "log":
            scores = np.minimum(scores, 100)
        objective = float(weights @ self.loss.value(self.labels, scores) + ridge @ point**2 / 2)
        gradients, curvatures = (row[0] for row in self.loss.derivatives(self.labels, scores))
        gradient = (weights * gradients) @ columns + ridge * point
        hessian = (columns.T * (weights * curvatures)) @ columns + np.diag(ridge)
        move = -np.linalg.lstsq(hessian, gradient, 1e-14)[0]
        return _LocalStep(point, objective, move, -gradient @ move, -gradients, curvatures)

    def result(self, here: _LocalStep, before: _LocalStep | None) -> _LocalStep | None:
        variance = np.average(here.residuals**2, weights=self.weights)
        return here if here.decrement <= 1e-4 * variance else None

    def out_of_rounds(
        self, here: _LocalStep, before: _LocalStep | None, is_new: bool
    ) -> _LocalStep:
        return here


def fixed_point(values: Floats, bits: int) -> NDArray[np.int64]:
    return np.rint(values * 2.0**bits).astype(np.int64)


def _first_intercept(loss: Loss, labels: Floats, offsets: Floats, weights: Floats) -> float:
    mean = np.average(labels, weights=weights)
    if loss.link == "log":
        return float(np.log(mean / np.average(np.exp(offsets), weights=weights)))
    return float(np.log(mean / (1 - mean)) - np.average(offsets, weights=weights))


def _require_logarithms(job: VerticalLinearJob, offsets: Floats) -> None:
    if np.abs(offsets).max() > _MAX_OFFSET:
        raise DataError(
            f"The offset {job.roles.offset!r} has values beyond {_MAX_OFFSET}. An offset is "
            "added to the score: for counts, it is the logarithm of the exposure."
        )
