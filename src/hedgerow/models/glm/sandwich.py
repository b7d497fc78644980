"""The middle of a sandwich estimator: the outer products of rows' or clusters' gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.design import Floats, row_blocks

Keys = NDArray[np.uint64]
ByRow = Callable[[Any], Floats]  # from a slice or the numbers of some rows, their (rows, width)


def outer_products(values: ByRow, n_rows: int) -> tuple[Floats, Floats]:
    """Their sum over the rows, and each row's first value."""
    width = values(slice(0)).shape[1]
    total, firsts = np.zeros((width, width)), np.empty(n_rows)
    for rows in row_blocks(n_rows, width):
        block = values(rows)
        total += block.T @ block
        firsts[rows] = block[:, 0]
    return total, firsts


def cluster_sums(values: ByRow, keys: Keys) -> tuple[Keys, Floats]:
    """The distinct keys, and the sum over each one's rows."""
    order = np.argsort(keys, kind="stable")
    distinct, places = np.unique(keys[order], return_inverse=True)
    sums = np.zeros((len(distinct), values(slice(0)).shape[1]))
    for rows in row_blocks(len(keys), sums.shape[1]):
        starts = np.flatnonzero(np.diff(places[rows], prepend=-1))
        sums[places[rows][starts]] += np.add.reduceat(values(order[rows]), starts, dtype=float)
    return distinct, sums
