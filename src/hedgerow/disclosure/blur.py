"""A site's noise on the gradients, Hessians and losses of a fit's rounds.

Two exact gradients differ by equations in the rows, which a site that runs the solver could solve.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream, keyed_words
from hedgerow.federation.secure_sum import FLOAT_LIMIT
from hedgerow.models.design import Floats, Matrix

SLACK = 6  # in rows' losses: the noise on two totals differs by less
_MOST_ROWS = 50  # for each parameter; more rows hide each other, and need no more noise
_MOST_SHARE, _PER_CURVATURE = 0.2, 100  # of a Hessian: at most, and per row's curvature over a step
_FEW_ROWS = 200  # for each parameter; with more, Newton's steps are too few equations to matter


@dataclass
class GradientNoise:
    """Gradient and Hessian perturbation, in proportion to the last step, so that it fades as the
    fit converges. It is a heuristic defence, and not differential privacy."""

    units: NDArray[np.uint64]  # of this site's rows, and its secret
    blocks: Callable[[], Iterable[tuple[slice, Matrix]]]
    slopes: Callable[[slice, Floats], Floats]  # of some rows' losses, at (outputs, rows) scores
    weights: Floats  # with a mean of 1 over all sites
    n_rows: int  # of all sites
    n_sites: int
    shape: tuple[int, int]  # the loss's outputs, and 1 + the columns
    strength: float  # as a share of the change in the gradient
    curvature: float = 1  # about the most that a row has on average
    _recent: tuple[Floats, ...] = ()

    def gradient(self, point: Floats, loss: float, exact: Floats) -> tuple[float, Floats]:
        """Each row's slope gets a secret multiple of its last change. Such noise has the Hessian's
        shape, so it can be large without swamping the directions of least curvature. The loss
        is off by about a row's, which does not fade.
        """
        if not abs(loss) + np.abs(exact).max() < FLOAT_LIMIT:
            return np.inf, exact
        # After a step that was too long, the change is from where that step began.
        earlier = min(self._recent, key=lambda old: np.square(old - point).sum(), default=None)
        self._recent = (point,) if earlier is None else (point, earlier)
        stream = self._stream("slopes", np.append(point, () if earlier is None else earlier))
        noise, squares, fourths = np.zeros_like(self._coefficients(point)), 0.0, 0.0
        for rows, block in self.blocks():
            changes = self._slopes(rows, block, point)
            if earlier is not None:
                changes -= self._slopes(rows, block, earlier)
            sizes = (changes**2).sum(axis=0)
            squares, fourths = squares + sizes.sum(), fourths + sizes @ sizes
            changes *= stream.normal(block.n_rows)
            noise += np.column_stack([changes.sum(axis=1), block.sums(changes)])
        if earlier is not None and fourths:
            # As many rows as carry the change, in a table like this site's. They share the noise.
            n_moved = 3 * squares**2 / fourths * self.n_rows / self.weights.sum()
            noise *= self.strength * np.sqrt(min(n_moved / noise.size, _MOST_ROWS))
        noisy = exact + np.pad(noise.ravel(), (0, len(point) - noise.size))
        return loss + (2 * stream.uniform(1)[0] - 1) / np.sqrt(self.n_sites), noisy

    def hessian(self, exact: Floats, point: Floats, before: Floats | None) -> Floats:
        """A Newton step is an equation in each row's departure from a quadratic. So this noise
        scales with the square of the step from `before`, and convergence stays quadratic."""
        if self.n_rows > _FEW_ROWS * len(point) or not np.abs(exact).max() < FLOAT_LIMIT:
            return exact
        share = _MOST_SHARE
        if before is not None and len(before) == len(point):  # a ridge frees the reference class
            second_order = (point - before) @ exact @ (point - before) / max(self.weights.sum(), 1)
            share = min(share, _PER_CURVATURE * second_order / self.curvature)
        root = square_root(exact)
        # The points' last digits depend on the secret bases, and a job must repeat its model.
        draws = self._stream("curvature", point.round(3) + 0.0).normal(*exact.shape)
        change = root @ draws * (share / np.sqrt(len(point)))
        return np.asarray(exact + change @ root + root @ change.T + change @ change.T)

    def _stream(self, purpose: str, points: Floats) -> Keystream:
        """The key holds no setting, so whatever leaves the points alone leaves the noise alone."""
        return Keystream(derive(self.units[:1].tobytes(), purpose, points.tobytes()))

    def _coefficients(self, point: Floats) -> Floats:
        """A point may lack a reference class, or end with a baseline's parameters."""
        return point[: self.shape[0] * self.shape[1]].reshape(-1, self.shape[1])

    def _slopes(self, rows: slice, block: Matrix, point: Floats) -> Floats:
        coefficients = self._coefficients(point)
        scores = block.times(coefficients[:, 1:]) + coefficients[:, :1]
        n_fixed = self.shape[0] - len(scores)
        slopes = self.slopes(rows, np.pad(scores, [(n_fixed, 0), (0, 0)]))
        return slopes[n_fixed:] * self.weights[rows]


def square_root(matrix: Floats) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.sqrt(values.clip(0)) @ vectors.T)


def coarse_losses(units: NDArray[np.uint64], losses: Floats, cell: float) -> Floats:
    """Each row's loss as a secret function of the row and of the `cell` that its square root lies
    in. It is right on average.

    No number of jobs averages that out, and none shows a change within a cell. The value is
    anywhere in the cell, or a jump between cells would give the exact loss at their border.
    """

    def draws(purpose: str, cells: Floats) -> Floats:
        pairs = np.column_stack([units, cells.astype(np.uint64)])
        return keyed_words(derive(b"losses", f"{purpose} {cell}"), pairs) / 2.0**64

    offsets = draws("offset", np.zeros(len(units)))
    cells = np.floor(np.sqrt(np.maximum(losses, 0)) / cell + offsets)
    return ((cells - offsets + draws("value", cells)) ** 2 - 1 / 6) * cell**2
