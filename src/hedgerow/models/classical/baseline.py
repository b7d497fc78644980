"""A Cox model's baseline, as it is stored."""

from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from hedgerow.models.classical.design import Finite
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.settings import NonNegative


class Baseline(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The cumulative hazard for a score of 0. It rises to each of `hazards` at its time or, given
    a reach, evenly over that span on either side of it."""

    grid: dict[str, Any] | UnsetType = UNSET  # unused, but part of the hash of models that have it
    times: tuple[Finite, ...]
    hazards: tuple[Finite, ...]
    reaches: tuple[NonNegative, ...] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not len(self.times) == len(self.hazards) == len(self.reaches or self.times):
            raise ValueError("The baseline's hazards do not suit its times")

    def survival(self, scores: Floats, horizons: Floats) -> Floats:
        """(rows, horizons)."""
        levels = np.array([0, *self.hazards])
        reaches = np.append(0, self.reaches or np.zeros(len(self.times)))
        starts = np.append(0, self.times) - reaches
        begun = np.searchsorted(starts[1:], horizons, "right")
        with np.errstate(divide="ignore", invalid="ignore"):
            left = np.fmax(1 - (horizons - starts[begun]) / (2 * reaches[begun]), 0) * (begun > 0)
        hazards = levels[begun] + np.nan_to_num(left) * (levels[begun - 1] - levels[begun])
        return np.exp(-np.outer(np.exp(np.minimum(scores, 300)), hazards))
