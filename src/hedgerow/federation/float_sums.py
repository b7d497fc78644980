"""Arrays of floats in a secure sum: each is cut into three integers, which add without error."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hedgerow.errors import DataError
from hedgerow.federation.secure_sum import Integers

_LIMB_BITS = 46  # leaves room to add 2**17 values
_UNITS = [2.0**power for power in (23, 23 - _LIMB_BITS, 23 - 2 * _LIMB_BITS)]
LIMIT = _UNITS[0] * 2.0**_LIMB_BITS  # about 6e20; the finest step is its inverse


def float_form(*shape: int) -> Integers:
    return Integers((len(_UNITS), *shape))


def float_part(values: ArrayLike) -> tuple[Integers, NDArray[np.int64]]:
    """An argument for `contribute`."""
    rest = np.array(values, np.float64)
    if not np.abs(rest).max(initial=0) < LIMIT:
        raise DataError("A sum is infinite, undefined or beyond 6e20. Look for extreme values.")
    limbs = np.empty((len(_UNITS), *rest.shape), np.int64)
    for place, unit in enumerate(_UNITS):
        limbs[place] = digits = np.rint(rest / unit)
        rest = rest - digits * unit
    return float_form(*rest.shape), limbs


def as_floats(total: NDArray[Any]) -> NDArray[np.float64]:
    """From what `total` gives for a `float_form`."""
    return np.asarray(sum(limb * unit for limb, unit in zip(total, _UNITS, strict=True)))
