"""What can be asked of a fitted model only if it is a regression."""

from typing import Any

import numpy as np

from hedgerow.errors import SettingError
from hedgerow.models.classical.baseline import Baseline
from hedgerow.models.classical.linear import LinearHead
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.model import ClassicalModel
from hedgerow.models.classical.summary import Summary, summarise, with_references
from hedgerow.models.vertical.linear import LinearPart


def summary_of(model: object, level: float = 0.95) -> Summary:
    if isinstance(model, LinearPart):
        return model.summary(level)
    if not (isinstance(model, ClassicalModel) and isinstance(model.head, LinearHead)):
        raise SettingError("Only a regression (--model linear) has a table of coefficients.")
    assert model.target
    design, head, notes = model.design, model.head, model.notes
    if privacy := model.record and model.record.privacy:
        notes = (
            *notes,
            f"Private, at {privacy}: noisy, and with no standard errors.",
        )
        # Every category has a column, which leaves only their differences meaningful.
        design, head = with_references(design, head)
    return summarise(design, head, model.target, notes, level, against_first=bool(privacy))


def baseline_of(model: object) -> Baseline:
    head = model.head if isinstance(model, ClassicalModel) else None
    if not (isinstance(head, LinearHead) and head.baseline):
        raise SettingError("A horizon applies only to a Cox model (--model linear with --event).")
    return head.own_baseline or head.baseline


def survival_at(model: object, risks: Floats, horizons: Any) -> Floats:
    """The chance of no event by a horizon, as (rows,); for several, as (rows, horizons)."""
    times = np.asarray(horizons)
    if times.dtype.kind not in "iuf" or times.ndim > 1 or not (times >= 0).all():
        raise SettingError("A horizon is a time that is not negative, in the label's own units.")
    return baseline_of(model).survival(risks, times).reshape(len(risks), *times.shape)


def horizon_columns(model: object, risks: Floats, horizons: list[float]) -> dict[str, Floats]:
    """As `hedgerow predict` writes them."""
    return {f"survival_{time:.12g}": survival_at(model, risks, time) for time in horizons}
