"""The middle of a sandwich estimator: the outer products of rows' or clusters' gradients."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.design import Floats, row_blocks
from hedgerow.native import kernel

Keys = NDArray[np.uint64]
ByRow = Callable[[slice], Floats]  # from some rows, their (rows, width) values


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
    distinct, places = np.unique(keys, return_inverse=True)
    sums = np.zeros((len(distinct), values(slice(0)).shape[1]))
    for rows in row_blocks(len(keys), sums.shape[1]):
        _add_rows(sums, places[rows], np.ascontiguousarray(values(rows).T))
    return distinct, sums


@kernel
def _add_rows(sums: Floats, places: NDArray[np.intp], columns: Floats) -> None:
    for row in range(places.size):
        for column in range(len(columns)):
            sums[places[row], column] += columns[column, row]
