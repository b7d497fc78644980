"""Additive shares of a symmetric matrix C, from which sites get some x'Cx and nothing else.

The coordinator knows C and not x, and the sites know x and not C. Shares are uniform integers
modulo 2**192, in digits of 16 bits, so that BLAS multiplies them without error.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.crypto.keystream import KEY_BYTES, Keystream, fresh_key
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.federation.pipe import MAX_MESSAGE_BYTES
from hedgerow.federation.secure_sum import Reals
from hedgerow.models.classical.matrix import Floats

_DIGITS, _DIGIT_BITS = 12, 16
_MODULUS = 1 << _DIGITS * _DIGIT_BITS
_MATRIX_BITS = 60
_VECTOR_DIGIT_BITS = 13  # signed: two of them, a share's digit and 2,048 squared terms fit 63 bits
_UNIT = 1 << 32  # `Reals` wrap at 2**224, and so in this unit at the modulus


class Share(Message):
    """The digits of a lower triangle, or a key that they are drawn from."""

    exponent: Annotated[int, Meta(ge=-400, le=400)]  # of the power of two that is the unit
    key: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)] | None = None
    digits: Array | None = None


def deal(sites: CoordinatorChannel, matrix: Floats) -> None:
    """The sites' sum is a hidden one, which the caller goes on to carry."""
    triangle = (2 * matrix - np.diag(np.diag(matrix)))[np.tri(len(matrix), dtype=bool)]
    exponent = int(np.frexp(np.abs(triangle).max())[1]) - _MATRIX_BITS
    rest = np.zeros((_DIGITS, len(triangle)), np.int64)
    rest[0] = np.rint(np.ldexp(triangle, -exponent))
    for name in sites.names[1:]:
        sites.tell(name, Share(exponent, key := fresh_key()))
        rest -= Keystream(key).draw(rest.shape, np.uint16)
    for place in range(1, _DIGITS):
        rest[place] += rest[place - 1] >> _DIGIT_BITS
    sites.tell(sites.names[0], Share(exponent, digits=rest.astype(np.uint16)))


def quadratic_forms(coordinator: SiteChannel, groups: Sequence[NDArray[np.int64]]) -> Floats:
    """x'Cx for each row x of each group. Their entries are below 2**59, and a group of small
    entries costs less."""
    size = groups[0].shape[1]
    share, shape = (
        coordinator.receive_own(Share, MAX_MESSAGE_BYTES),
        (_DIGITS, size * (size + 1) // 2),
    )
    drawn = Keystream(share.key).draw(shape, np.uint16) if share.key else np.asarray(share.digits)
    digits = expect(drawn, np.uint16, *shape)
    own = coordinator.once(np.concatenate([_forms(rows, digits) for rows in groups]))
    (totals,) = coordinator.hidden_total((Reals(len(own)), [Fraction(x * _UNIT) for x in own]))
    return np.ldexp([float(total / _UNIT) for total in totals], share.exponent)


def _forms(rows: NDArray[np.int64], share: NDArray[np.uint16]) -> NDArray[Any]:
    half, digits = 1 << _VECTOR_DIGIT_BITS - 1, []
    while rows.any():
        digits.append((rows + half) % (2 * half) - half)
        rows = (rows - digits[-1]) >> _VECTOR_DIGIT_BITS
    totals, matrix = np.zeros(len(rows), object), np.zeros((rows.shape[1],) * 2)
    for place, triangle in enumerate(share):
        matrix[np.tri(len(matrix), dtype=bool)] = triangle
        for i, left in enumerate(digits):
            products = (left @ matrix).astype(np.int64)
            for j, right in enumerate(digits):
                shift = place * _DIGIT_BITS + (i + j) * _VECTOR_DIGIT_BITS
                totals += (products * right).sum(axis=1).astype(object) << shift
    return totals % _MODULUS
