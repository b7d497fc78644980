"""The numbers' moments, and a closer look at those with few rows on one side of their mean.

Most are merely skewed, and stay as they are. One that is constant but for a few rows is left out,
and one whose outliers dwarf all the rest is clipped: its mean and coefficient would be theirs.
"""

from collections.abc import Mapping
from fractions import Fraction
from math import ceil, floor, frexp, ldexp

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.disclosure.cells import counter, search
from hedgerow.federation.secure_sum import Reals
from hedgerow.horizontal.classical.counting import Counting
from hedgerow.models.binning import Cells
from hedgerow.models.classical import screening
from hedgerow.models.classical.design import Term
from hedgerow.models.classical.drafting import Moments, constant_term

Bounds = tuple[float, float]
_TAIL_BITS = 20  # keys that span an eighth of their values


def moments_of(counting: Counting, clips: Mapping[str, Bounds | None]) -> dict[str, Moments]:
    """Over all sites, of these columns within their bounds."""
    if not clips:
        return {}
    own: list[Fraction] = []
    weights = counting.weights
    for name, clip in clips.items():
        values = counting.table[name].values
        own += Moments.of(name, np.clip(values, *clip, dtype=float) if clip else values, weights)
    (sums,) = counting.coordinator.hidden_total((Reals(len(own)), own))
    return {name: Moments(*sums[3 * at : 3 * at + 3]) for at, name in enumerate(clips)}


def tamed(counting: Counting, lopsided: Mapping[str, Term]) -> dict[str, Term]:
    """New terms for those that need them."""
    fewest, rows = counting.floor.rows, counting.rows
    fewest = max(fewest, rows.leaf_rows) if rows.mean_weight else fewest

    def is_worth_refining(_number: int, cells: Cells) -> NDArray[np.bool_]:
        is_tail = np.isin(np.arange(len(cells.low)), screening.tails(cells, fewest))
        return is_tail | (cells.sizes > cells.sizes.sum() - fewest)

    count = counter([[counting.table[name].values[counting.counted]] for name in lopsided])
    found = search(counting.coordinator, len(lopsided), count, is_worth_refining, _TAIL_BITS)
    terms, clips = {}, {}
    for (name, term), cells in zip(lopsided.items(), found, strict=True):
        if cells.sizes.sum() - cells.sizes.max(initial=0) < fewest:
            commonest = int(cells.sizes.argmax())
            value = cells.value_ranges()[0][commonest] * (cells.sizes[commonest] >= fewest)
            terms[name] = constant_term(value, term.levels)
        elif fences := screening.fences(cells, term.scale or 0, fewest):
            clips[name] = _widened(*fences)
    for name, its in moments_of(counting, clips).items():
        terms[name] = replace(
            lopsided[name], fill=its.mean, centre=its.mean, scale=its.deviation, clip=clips[name]
        )
    return terms


def _widened(low: float, high: float) -> Bounds:
    """To round numbers, which tell only the order of size of the few values that they came from."""
    step = ldexp(1, frexp(high - low)[1] - 2)
    return floor(low / step) * step, ceil(high / step) * step
