"""The sites' agreement on a spline's knots and a polynomial's recurrence, from hidden totals.

Splines with nearly the same knots differ by a narrow bump, which could hold one row. So knots lie
on a nested decimal grid (..., 1, 5, 10, 50, ...), and a knot is permitted only if the floor's rows
lie within its `reach` on either side. Then any two permitted knots, of any jobs, are that far
apart.
"""

from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from math import ceil, floor, inf, log10, sqrt
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from hedgerow.disclosure.floor import RowCounts
from hedgerow.errors import DataError
from hedgerow.federation.query import Sum
from hedgerow.models.design import Floats, Moments
from hedgerow.models.formula.variables import Variable
from hedgerow.protocols.horizontal.setup.screening import PooledRows

_TAIL = 0.01  # of the rows lie beyond each boundary knot, or else the floor's
_WINDOW = 4  # standard deviations from the mean, beyond which rows are not told apart
_FINE, _COARSE = 0.02, 0.125  # shares of the rows in a quantile's cell
_BINDING_DIGITS, _MOST_DIGITS = 2, 8  # under a floor that binds, only coarse cells get more


def reach(knot: float) -> float:
    """The longest step of the grid that the knot is a multiple of."""
    _, digits, exponent = Decimal(repr(knot)).normalize().as_tuple()
    return (5 if digits[-1] == 5 else 1) * 10.0 ** int(exponent) if knot else inf


class _Quantile(NamedTuple):
    """The cell of the grid that holds a quantile, and the value that interpolation gives it."""

    rows: int
    low: float
    high: float
    value: float


def with_knots(pooled: PooledRows, spline: Variable, values: Floats, moments: Moments) -> Variable:
    """Interior knots at the permitted points nearest to equal quantiles, and the boundary."""
    if spline.is_settled:
        return spline
    shares = np.arange(1, spline.n_knots + 1) / (spline.n_knots + 1)
    tail = min(max(_TAIL, pooled.floor.rows / pooled.rows.n_effective), 0.25)
    (first, *inner, last), permitted = _search(pooled, values, moments, [tail, *shares, 1 - tail])

    # A natural spline bends at its boundary too, so the floor's rows must lie beyond that.
    ends = spline.boundary or ((first.high, last.low) if spline.kind == "ns" else (-inf, inf))
    knots = list(spline.knots)
    for quantile in inner:
        free = (point for point in permitted if ends[0] < point < ends[1] and point not in knots)
        knots.append(min(free, key=lambda point: abs(point - quantile.value), default=inf))
    knots.sort()
    if any(a >= b for a, b in pairwise([ends[0], *knots, ends[1]])):
        raise DataError(
            f"There are too few rows or distinct values for the knots of {spline.name}, which need "
            f"{pooled.floor.rows} rows on either side. Use a smaller df, or more central knots."
        )
    if ends[1] == inf:  # a B-spline's boundary changes its coefficients, but not the fit
        margin = 10.0 ** floor(log10(moments.deviation))
        low = first.low if first.low < min(knots, default=inf) else knots[0] - margin
        ends = low, last.low if last.low > (top := max(knots, default=low)) else top + margin
    return replace(spline, n_knots=0, knots=tuple(knots), boundary=ends)


def _search(
    pooled: PooledRows, values: Floats, moments: Moments, shares: list[float]
) -> tuple[list[_Quantile], list[float]]:
    """Quantiles, by a decimal digit in each round trip, and the permitted points near them."""
    ordered, fewest = np.sort(values[pooled.counted]), pooled.floor.rows
    power = floor(log10(moments.deviation))
    middle, half = (
        round(moments.mean / 10.0**power),
        ceil(_WINDOW * moments.deviation / 10.0**power),
    )
    asked = dict.fromkeys(range(len(shares)), range(middle - half, middle + half + 1))
    found: dict[int, _Quantile] = {}
    permitted = set()
    for digit in range(1, _MOST_DIGITS + 1):
        edges = np.array([[float(f"{at}e{power}") for at in grid] for grid in asked.values()])
        counts, n_rows = pooled.ask_all(
            RowCounts(ordered.searchsorted(edges)), RowCounts(len(ordered))
        )
        grids, asked = asked, {}
        for (number, grid), points, below in zip(grids.items(), edges, counts, strict=True):
            for at, place in enumerate(grid):
                span = 10 if place % 10 == 0 else 5 if place % 5 == 0 else 1
                around = below[[max(at - span, 0), at, min(at + span, len(grid) - 1)]]
                if np.diff(around).min() >= fewest:
                    permitted.add(float(points[at]))
            rank = shares[number] * n_rows
            at = int(np.clip(below.searchsorted(rank, "right") - 1, 0, len(grid) - 2))
            rows, (low, high) = int(below[at + 1] - below[at]), points[at : at + 2].tolist()
            is_one_value = number in found and rows == found[number].rows
            within = float(np.clip((rank - below[at]) / max(rows, 1), 0, 1))
            found[number] = _Quantile(rows, low, high, low + within * (high - low))
            is_enough = pooled.floor.binds and digit >= _BINDING_DIGITS
            most = max(2 * fewest, n_rows * (_COARSE if is_enough else _FINE))
            if rows >= most and not is_one_value and abs(grid[at]) < 1e13:
                asked[number] = range(10 * grid[at] - 10, 10 * grid[at] + 21)
        if not asked:
            break
        power -= 1
    return list(found.values()), sorted(permitted)


def with_recurrence(
    pooled: PooledRows, poly: Variable, values: Floats, moments: Moments
) -> Variable:
    """R's orthogonal polynomials, by Stieltjes' procedure on the sums of the values' powers. It is
    done in fractions, so that every site gets the same digits."""
    centre, scale, own = moments.mean, moments.deviation, []
    standard, power = (values - centre) / scale, np.ones_like(values)
    for _ in range(2 * poly.degree + 1):
        own.append(power.sum())
        power = power * standard
    sums = list(map(Fraction, pooled.ask(Sum(np.array(own))).tolist()))

    def inner(p: list[Fraction], shift: int = 0) -> Fraction:
        pairs = (a * b * sums[i + j + shift] for i, a in enumerate(p) for j, b in enumerate(p))
        return sum(pairs, Fraction(0))

    before, now, back = list[Fraction](), [Fraction(1)], 0.0
    recurrence: list[tuple[float, float, float]] = []
    for _ in range(poly.degree):
        a, b = inner(now, 1) / inner(now), inner(now) / (inner(before) or 1)
        rows: Any = zip([0, *now], [*now, 0], [*before, 0, 0], strict=True)
        before, now = now, [up - a * same - b * old for up, same, old in rows]
        if (ratio := inner(now) / inner(before)) < 1e-9:
            raise DataError(f"The degree of {poly.name} must be below its number of values.")
        step = scale * sqrt(ratio)
        root = 1.0 if recurrence else sqrt(sums[0])  # later columns have unit length already
        recurrence.append((centre + scale * float(a), back, step * root))
        back = step / root
    return replace(poly, recurrence=tuple(recurrence))
