"""Leaving out 0/1 columns that follow from the others in all but a few rows.

The coefficient of such a column would be those rows' labels. What the others leave unexplained of
a column is the reciprocal of its entry in the inverse Gram matrix. That comes through the secret
basis, so nobody learns in how many rows any two levels meet.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hedgerow.disclosure.basis import Pool
from hedgerow.horizontal.classical.counting import Counting
from hedgerow.models.classical.design import Design
from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.matrix import Matrix
from hedgerow.models.classical.screening import without_columns
from hedgerow.models.classical.solvers import MAX_NEWTON_SIZE, Problem, repeats

MOST_ROUNDS = 3 * MAX_NEWTON_SIZE
_TIE = 0.81  # of the largest variance; both of a pair of copies have about the same
_MARGIN = 1 - 1e-6  # so that rounding decides nothing at a whole number of rows


def without_near_copies(counting: Counting, design: Design, flags: Collection[str]) -> Design:
    """The later of the nearest two goes, until none is left. Exact copies stay."""
    scaled = [at for at, (feature, _) in enumerate(design.scaled) if feature.name in flags]
    places = [*scaled, *range(len(design.scaled), design.width)]
    features = {design.columns[at][0].name for at in places}
    if counting.floor.rows == 1 or len(features) < 2 or len(places) >= MAX_NEWTON_SIZE:
        return design
    table, size = counting.table, 1 + len(places)
    ones = np.ones((1 + len(scaled), table.n_rows))
    for out, (feature, term) in zip(ones[1:], (design.scaled[at] for at in scaled), strict=True):
        out[:] = table[feature.name].values > np.float64(term.centre)
    matrix = Matrix(ones, *design.indicators(table)).take(counting.counted)
    gram, zeros = matrix.gram(np.ones(matrix.n_rows)), np.zeros(size)
    pool = Pool(counting.coordinator, lambda *_: Sums(0.0, zeros, gram))
    counts = pool.total(gram[0])
    # Two equal groups leave half of either's size. In a small table, columns that are merely
    # correlated leave as little, so a copy must also have lost most of its own squares.
    least = np.minimum(counts * (1 - counts / counts[0]) / 3, counting.floor.rows / 2) * _MARGIN
    problem = Problem(zeros, np.ones(size, bool), zeros, zeros)
    while True:
        if len(null_space := pool.first_step(problem)[1]):
            pool.step(replace(problem, is_free=problem.is_free & ~repeats(null_space)), [zeros])
        variances = pool.variances(np.empty((0, size)))
        if not (variances := variances * (variances * least > 1)).any():
            break
        problem.is_free[np.flatnonzero(variances > _TIE * variances.max())[-1]] = False
    unwanted = np.zeros(design.width, bool)
    unwanted[places] = ~problem.is_free[1:]
    return without_columns(design, unwanted)
