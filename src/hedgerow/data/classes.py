"""Telling a label that is coded in several ways from one whose classes are unevenly spread.

Sites compare which classes meet at one site. The classes of one coding all meet, and never meet
those of another, except for a shared code, as 1 is in 0/1 and 1/2.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.values import is_numeral, unpadded

Mask = NDArray[np.bool_]
MOST_CLASSES = 32  # that are compared
_MOST_CODINGS = 3  # more groups of classes than this are taken for sites that specialise


def are_apart(meets: Mask, *, may_be_binary: bool = True) -> bool:
    """`meets` says of each two classes whether some site has both."""
    meets = meets | np.eye(len(meets), dtype=bool)
    groups = np.unique(np.linalg.matrix_power(meets, len(meets)), axis=0).sum(axis=1)
    n_pairs, n_alone = (meets.sum() - len(meets)) // 2, np.count_nonzero(groups == 1)
    # With no cycle, no site has three classes, and each pair may be the whole label.
    if may_be_binary and 0 < n_pairs == len(meets) - len(groups):
        return bool(1 < n_pairs + n_alone <= _MOST_CODINGS)
    return bool(len(groups) <= _MOST_CODINGS and len(groups) - n_alone > 1)


def shifted(names: Sequence[str]) -> list[list[str]]:
    """If the classes are three or more whole numbers: the same counted from one less, and more."""
    codes = list(map(unpadded, names))
    if len(codes) < 3 or not all(is_numeral(code) and "." not in code for code in codes):
        return []
    return [[str(int(code) + step) for code in codes] for step in (-1, 1)]
