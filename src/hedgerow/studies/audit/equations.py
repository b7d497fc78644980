"""Linear equations in unknowns that lie between 0 and 1, and solving many of them together."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

Floats = NDArray[np.float64]
MOST_TERMS = 5_000_000  # in one system; it bounds the time and the memory
_WORK = 4e9  # terms times steps
_FEWEST_STEPS, _MOST_STEPS = 200, 4000
_SOLVED = 1e-3
_LEAST_LEFT = 1e-5
_STRONG, _MOST_SHRINKING = 60, 10
_MARGIN = 1.6  # on the greatest eigenvalue that is left, which is only estimated
_DIVISIONS = 6
SMALL_GROUPS = "exact sums over groups of three rows"


class Equations(NamedTuple):
    """`terms @ unknowns = totals`. An equation's length is the trust that is put in it."""

    terms: Any
    totals: Floats

    @classmethod
    def normalised(cls, terms: Any, totals: Floats) -> "Equations":
        """From sparse terms."""
        lengths = np.sqrt(terms.power(2).sum(axis=1))
        scales = np.divide(1, lengths, out=np.zeros(len(totals)), where=lengths > 0)
        return cls((sparse.diags_array(scales) @ terms).astype(np.float32), totals * scales)

    @classmethod
    def whitened(
        cls, terms: Floats, totals: Floats, places: NDArray[Any], width: int, noise: float = 0
    ) -> "Equations":
        """From dense terms in the unknowns at these `places`. The equations become orthogonal, and
        those that are no stronger than the totals' `noise` become short."""
        squares, turns = np.linalg.eigh(terms @ terms.T)
        is_kept = squares > max(1e-11 * squares.max(initial=0), 1e-300)
        mix = turns[:, is_kept].T / np.sqrt(squares[is_kept] + 25 * noise**2)[:, None]
        values, count = (mix @ terms).astype(np.float32).ravel(), len(mix)
        parts = values, np.tile(places, count), np.arange(count + 1) * len(places)
        return cls(sparse.csr_array(parts, (count, width)), mix @ totals)

    @classmethod
    def stacked(cls, systems: Sequence["Equations"]) -> "Equations":
        terms, totals = zip(*systems, strict=True)
        return cls(sparse.vstack(terms, "csr"), np.concatenate(totals))


def by_group(groups: NDArray[Any], terms: NDArray[Any], n_groups: int) -> Any:
    """Sparse (groups, rows) terms, from each row's group and term in each of several divisions."""
    rows = np.broadcast_to(np.arange(groups.shape[1], dtype=np.int32), groups.shape).ravel()
    values = np.broadcast_to(terms, groups.shape).ravel().astype(float)
    return sparse.csr_array(
        (values, (groups.ravel().astype(np.int32), rows)), (n_groups, groups.shape[1])
    )


def apart(systems: Sequence[Equations]) -> list[Equations]:
    """Systems of one size have an equation for each leaf, and a leaf's are much alike. Taking the
    earlier ones out of each makes them quicker to solve."""
    done: list[Equations] = []
    for terms, totals in systems:
        for earlier in (its for its in done if its.terms.shape == terms.shape):
            shares = (terms * earlier.terms).sum(axis=1)
            terms = terms - sparse.diags_array(shares) @ earlier.terms
            totals = totals - shares * earlier.totals
        is_left = terms.power(2).sum(axis=1) > _LEAST_LEFT
        done.append(Equations.normalised(sparse.diags_array(is_left * 1.0) @ terms, totals))
    return done


def small_groups(unknowns: Floats) -> Equations:
    """Exact sums over random groups of three rows, as a control."""
    rng, n_groups = np.random.default_rng(0), -(-len(unknowns) // 3)
    groups = [rng.permutation(len(unknowns)) // 3 + n * n_groups for n in range(_DIVISIONS)]
    terms = by_group(np.array(groups), np.ones(1), _DIVISIONS * n_groups)
    return Equations.normalised(terms, terms @ unknowns)


def solve(equations: Equations, start: Floats, spreads: Any = 1.0) -> Iterator[Floats]:
    """Accelerated projected gradient descent, in which unknowns move as freely as their `spreads`.

    Noisy equations are best left early, so this yields the unknowns after 1, 2, 4... steps.
    """
    terms, totals = equations.terms.astype(np.float32), equations.totals.astype(np.float32)
    if not terms.nnz:
        return
    back = terms.T.tocsr()
    rates = (spreads / (back.power(2).sum(axis=1) + 1e-3)).astype(np.float32)
    # A few strong directions, which all trees share, would otherwise keep every step short.
    scaled = terms @ sparse.diags_array(np.sqrt(rates))
    strong, sizes, _ = randomized_svd(scaled, min(_STRONG, *terms.shape), n_iter=3, random_state=0)
    least = max(sizes[-1], sizes[0] / _MOST_SHRINKING)
    shrinking = 1 - (least / sizes.clip(least)) ** 2
    rates /= _MARGIN * least**2
    point = ahead = start.astype(np.float32)
    n_steps = int(np.clip(_WORK / terms.nnz, _FEWEST_STEPS, _MOST_STEPS))
    for step in range(1, n_steps + 1):
        misses = terms @ ahead - totals
        slopes = back @ (misses - strong @ (shrinking * (misses @ strong)))
        moved = np.clip(ahead - rates * slopes, 0, 1)
        point, ahead = moved, moved + np.float32((step - 1) / (step + 2)) * (moved - point)
        is_last = step == n_steps or np.abs(misses).max() < _SOLVED
        if is_last or not step & (step - 1):
            yield point.astype(float)
        if is_last:
            return
