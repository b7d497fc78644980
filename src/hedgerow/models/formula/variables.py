"""A formula's variables, and their columns: numbers, factors, splines and polynomials, as in R."""

from collections.abc import Sequence
from itertools import pairwise
from math import factorial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.data.encoding import look_up
from hedgerow.data.table import Column
from hedgerow.models.formula.expression import FUNCTIONS, MAX_POWER, Expression, Name, Number
from hedgerow.models.trees.binning import MAX_CODES
from hedgerow.native import kernel

Floats = NDArray[np.float64]
MAX_KNOTS = 20
SPLINES = ("bs", "ns")


class Variable(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What stands between the colons of a term. A job may leave its levels and knots open, and a
    model has them all. A "value" that proves to be a column of text becomes a "factor"."""

    name: Name  # as R would print it
    kind: Literal["value", "factor", "bs", "ns", "poly", "raw poly"]
    of: Expression
    reference: Name | None = None
    levels: Annotated[tuple[str, ...], Meta(max_length=MAX_CODES)] = ()  # the reference first
    degree: Annotated[int, Meta(ge=1, le=MAX_POWER)] = 3
    n_knots: Annotated[int, Meta(ge=0, le=MAX_KNOTS)] = 0  # still to be placed, at quantiles
    knots: Annotated[tuple[Number, ...], Meta(max_length=MAX_KNOTS)] = ()
    boundary: tuple[Number, Number] | None = None
    # Of orthogonal polynomials: p[k + 1] = ((x - a) p[k] - b p[k - 1]) / c, from p[0] = 1.
    recurrence: tuple[tuple[float, float, float], ...] = ()

    def __post_init__(self) -> None:
        if objection := self.of.objection():
            raise ValueError(
                f"{self.name} is not allowed, since such terms could single out a row: "
                f"{objection}. A study can define any column under [derive]."
            )
        if not self.of.columns:
            raise ValueError(f"{self.name} has no column in it.")
        if self.kind == "factor" and self.of.op != "column":
            raise ValueError(f"{self.name} must be of a plain column.")
        inner = self.of.args[0] if self.of.op in FUNCTIONS and self.of.op != "exp" else self.of
        if self.kind in SPLINES and inner.op != "column":  # or its knots could be moved at will
            raise ValueError(f"{self.name} must be of a column, or of its logarithm or root.")
        low, high = self.boundary or (-np.inf, np.inf)
        if any(a >= b for a, b in pairwise([low, *self.knots, high])):
            raise ValueError(f"The knots of {self.name} must differ, and lie inside its boundary.")

    @property
    def is_settled(self) -> bool:
        if self.kind in SPLINES:
            return self.boundary is not None and not self.n_knots
        if self.kind == "poly":
            return len(self.recurrence) == self.degree
        return self.kind != "factor" or len(self.levels) > 1

    @property
    def is_plain(self) -> bool:
        """Whether a regression without a formula could have it."""
        return self.kind in ("value", "factor") and self.of.is_rescaling

    def names(self, has_every_level: bool) -> list[str]:
        if self.kind == "factor":
            return [self.name + level for level in self.levels[not has_every_level :]]
        width = {"value": 1, "ns": 1}.get(self.kind, self.degree) + len(self.knots)
        return [f"{self.name}{k + 1}" for k in range(width)] if width > 1 else [self.name]

    def codes(self, column: Column) -> Floats:
        """A factor's level in each row, or NaN."""
        return look_up(column, self.levels, np.nan)

    def basis(self, values: Floats, has_every_level: bool) -> Sequence[NDArray[Any]]:
        """Its columns, from the values of `of` or from a factor's `codes`."""
        if self.kind == "factor":
            return [values == code for code in range(not has_every_level, len(self.levels))]
        if self.kind == "raw poly":
            return [values**power for power in range(1, self.degree + 1)]
        if self.kind == "poly":
            columns = [np.zeros_like(values), np.ones_like(values)]
            for a, b, c in self.recurrence:
                columns.append(((values - a) * columns[-1] - b * columns[-2]) / c)
            return columns[2:]
        return [values] if self.kind == "value" else list(self._splines(values))

    def _splines(self, values: Floats) -> Floats:
        """Beyond the boundary, B-splines go on as their last piece, and natural ones as a line."""
        from scipy.interpolate import BSpline  # slow to import

        assert self.boundary
        (low, high), degree = self.boundary, self.degree if self.kind == "bs" else 3
        knots = np.array([*[low] * (degree + 1), *self.knots, *[high] * (degree + 1)])
        mix = np.eye(len(knots) - degree - 1)[:, 1:]
        if self.kind == "ns":
            bends = BSpline(knots, mix, degree)([low, high], 2)
            mix = mix @ np.linalg.qr(bends.T, "complete")[0][:, 2:]
        spline, starts = BSpline(knots, mix, degree), np.array([low, low, *self.knots, high])
        taylor = np.stack([spline(starts, k) / factorial(k) for k in range(degree + 1)], axis=2)
        taylor[[0, -1], :, 2:] *= self.kind == "bs"
        _piecewise(starts, taylor, values, columns := np.empty((mix.shape[1], len(values))))
        return columns


@kernel
def _piecewise(starts: Floats, taylor: Floats, values: Floats, out: Floats) -> None:
    """Polynomials about each piece's start, from (pieces, columns, powers). The first piece is for
    the values before the second's start."""
    for row, value in enumerate(values):
        piece = 0
        for start in starts[1:]:
            piece += value >= start
        gap = value - starts[piece]
        for column in range(len(out)):
            total = 0.0
            for power in range(taylor.shape[2] - 1, -1, -1):
                total = total * gap + taylor[piece, column, power]
            out[column, row] = total
