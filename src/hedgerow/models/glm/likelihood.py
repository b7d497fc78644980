"""A generalised linear model's negative log-likelihood, gradient and Hessian over some rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from hedgerow.models.design import Floats, Matrix, row_blocks
from hedgerow.models.losses import Loss, Softmax
from hedgerow.native import in_parallel, spans

_BLOCK_CELLS = 1 << 17
_MAX_PAIRED = 64  # columns


class Derivatives(NamedTuple):
    """A loss at one point, with the coefficients flattened. All three add across sites."""

    loss: float
    gradient: Floats
    hessian: Floats | None


@dataclass(frozen=True)
class Likelihood:
    """The weighted sum of `loss` at the scores `intercept + matrix @ coefficients + offsets`."""

    matrix: Matrix
    loss: Loss
    labels: Floats
    weights: Floats
    offsets: Floats

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
        """`point` has an intercept and then the coefficients, for each output. It may leave out
        the first of several classes, which is then the reference."""
        point = point.reshape(-1, 1 + self.matrix.width)

        def over(span: slice) -> Derivatives:
            with np.errstate(all="ignore"):  # the caller looks for overflow in the result
                return _total(block._at(point, with_hessian) for block in self._blocks[span])

        return _total(in_parallel(over, spans(len(self._blocks), at_least=4)))

    def scores(self, point: Floats) -> Floats:
        """(outputs, rows), with zeros for a reference class."""
        point = point.reshape(-1, 1 + self.matrix.width)
        scores = self.matrix.times(point[:, 1:]) + point[:, :1] + self.offsets
        if self.loss.n_outputs > len(point):
            return np.vstack([np.zeros(self.matrix.n_rows), scores])
        return scores

    def row_gradients(self, point: Floats) -> Callable[[slice], Floats]:
        """A function from some rows to their (rows, parameters) terms in the gradient."""
        n_outputs = len(point) // (1 + self.matrix.width)
        slopes = self.loss.derivatives(self.labels, self.scores(point))[0][-n_outputs:]
        slopes = slopes * self.weights

        def of(rows: slice) -> Floats:
            own, block = slopes[:, rows], self.matrix.take(rows)
            terms, first = (
                np.zeros((n_outputs, 1 + block.width, block.n_rows)),
                1 + len(block.numbers),
            )
            terms[:, 0] = own
            np.multiply(own[:, None], block.numbers, out=terms[:, 1:first])
            features, at = np.nonzero(block.places >= 0)
            terms[:, first + block.places[features, at], at] = own[:, at]
            return terms.reshape(len(point), -1).T

        return of

    def sums(self, values: Floats) -> Floats:
        """X' (weights * values), with the intercept's column first."""
        weighted = self.weights * values
        return np.append(weighted.sum(), self.matrix.sums(weighted[None]))

    @cached_property
    def _blocks(self) -> list["Likelihood"]:
        """Each is read several times at a point, so it should stay in the cache. But its rows
        must outweigh the cost of its own Hessian."""
        matrix, size = self.matrix, self.matrix.width * self.loss.n_outputs
        step = max(_BLOCK_CELLS // max(len(matrix.numbers), 1), min(size**2, 1 << 16))
        return [
            Likelihood(
                matrix.take(at), self.loss, self.labels[at], self.weights[at], self.offsets[at]
            )
            for at in (slice(start, start + step) for start in range(0, matrix.n_rows or 1, step))
        ]

    def _at(self, point: Floats, with_hessian: bool) -> Derivatives:
        scores, n_fixed = self.scores(point), self.loss.n_outputs - len(point)
        gradients, curvatures = (
            rows[n_fixed:] for rows in self.loss.derivatives(self.labels, scores)
        )
        gradients *= self.weights
        loss = float((self.weights * self.loss.value(self.labels, scores)).sum())
        gradient = np.column_stack([gradients.sum(axis=1), self.matrix.sums(gradients)]).ravel()
        if not with_hessian:
            return Derivatives(loss, gradient, None)
        if not isinstance(self.loss, Softmax):
            return Derivatives(loss, gradient, self.gram(curvatures[0]))
        probabilities = self.loss.predict(scores).T[n_fixed:]
        return Derivatives(loss, gradient, self._multinomial_hessian(probabilities, curvatures))

    def _multinomial_hessian(self, probabilities: Floats, curvatures: Floats) -> Floats:
        n_outputs, size = len(probabilities), 1 + self.matrix.width
        first, second = np.triu_indices(n_outputs)
        blocks = np.empty((n_outputs, size, n_outputs, size))
        if size <= _MAX_PAIRED and len(first) > size / 2:
            grams = self._paired_grams(probabilities, curvatures)
        else:
            grams = np.array(
                [
                    self.gram(curvatures[j])
                    if j == k
                    else -self.gram(probabilities[j] * probabilities[k])
                    for j, k in zip(first, second, strict=True)
                ]
            )
        blocks[first, :, second] = blocks[second, :, first] = grams
        return blocks.reshape(n_outputs * size, -1)

    def _paired_grams(self, probabilities: Floats, curvatures: Floats) -> Floats:
        """With many classes, one product of all pairs of classes and all pairs of columns is far
        quicker than a small Gram matrix for each pair."""
        size, (first, second) = 1 + self.matrix.width, np.triu_indices(len(probabilities))
        upper, lower = np.triu_indices(size)
        totals = np.zeros((len(first), len(upper)))
        for rows in row_blocks(self.matrix.n_rows, len(first) + len(upper)):
            columns = np.ones((size, rows.stop - rows.start))
            columns[1:] = self.matrix.take(rows).dense().T
            by_classes = (-probabilities[:, rows])[first] * probabilities[second, rows]
            by_classes[first == second] = curvatures[:, rows]
            totals += by_classes @ ((columns * self.weights[rows])[upper] * columns[lower]).T
        grams = np.empty((len(first), size, size))
        grams[:, upper, lower] = grams[:, lower, upper] = totals
        return grams

    def gram(self, curvatures: Floats) -> Floats:
        """X' diag(weights * curvatures) X, with the intercept's column first."""
        gram = np.empty((self.matrix.width + 1,) * 2)
        gram[1:, 1:] = self.matrix.gram(self.weights * curvatures)
        gram[0] = gram[:, 0] = self.sums(curvatures)
        return gram


def _total(parts: Iterable[Derivatives]) -> Derivatives:
    def add(one: Derivatives, other: Derivatives) -> Derivatives:
        hessian = (
            None if one.hessian is None or other.hessian is None else one.hessian + other.hessian
        )
        return Derivatives(one.loss + other.loss, one.gradient + other.gradient, hessian)

    return reduce(add, parts)
