"""A random intercept by site, for least squares and logistic regression.

A site integrates its own intercept out of its likelihood: exactly for least squares, and otherwise
by Laplace's approximation, as lme4 does. What is left adds across sites like any other loss.
"""

import numpy as np

from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Derivatives, Likelihood
from hedgerow.models.losses import Logistic

_MOST_STEPS = 50


class MarginalLikelihood:
    """Of one site's rows. `ratio` is the intercept's variance, over the residual one if any.

    For least squares, the loss is half the generalised sum of squares, with no determinant.
    """

    def __init__(self, own: Likelihood, ratio: float) -> None:
        self.ratio, self._own, self._is_logistic = ratio, own, isinstance(own.loss, Logistic)
        self._mode = 0.0  # the last, to start from
        self._at_zero = None if self._is_logistic else own.at(np.zeros(1 + own.matrix.width), True)

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
        return self._least_squares(point) if self._at_zero else self._laplace(point)

    def intercept(self, point: Floats) -> float:
        """This site's own: its conditional mode."""
        self.at(point, False)
        return self._mode

    def _least_squares(self, point: Floats) -> Derivatives:
        assert self._at_zero
        loss, first, gram = self._at_zero
        assert gram is not None
        gradient = first + gram @ point
        variance = self.ratio / (1 + self.ratio * gram[0, 0])  # of the intercept, given the rows
        self._mode = float(-variance * gradient[0])
        return Derivatives(
            loss + (first + gradient) @ point / 2 + self._mode * gradient[0] / 2,
            gradient + self._mode * gram[0],
            gram - variance * np.outer(gram[0], gram[0]),
        )

    def _laplace(self, point: Floats) -> Derivatives:
        own, ratio, scores = self._own, self.ratio, self._own.scores(point)
        for _ in range(_MOST_STEPS):  # to the mode
            (slopes,), (curvatures,) = own.loss.derivatives(own.labels, scores + self._mode)
            variance = ratio / (1 + ratio * (own.weights @ curvatures))
            step = variance * (own.weights @ slopes + self._mode / ratio) if ratio else self._mode
            if not abs(step) > 1e-13:
                break
            self._mode -= float(np.clip(step, -1, 1))
        loss = own.weights @ own.loss.value(own.labels, scores + self._mode)
        loss += self._mode**2 / (2 * ratio) if ratio else 0
        gradient, crossed = own.sums(slopes), own.sums(curvatures)
        # The mode moves with the coefficients, which takes this much off each row's columns.
        shift = np.eye(len(point))
        shift[:, 0] -= variance * crossed
        skews = 1 - 2 * (slopes + own.labels)  # the third derivative, over the second
        thirds = own.sums(curvatures * skews)
        bends = 1 + variance / 2 * (1 - 6 * curvatures - variance * thirds[0] * skews)
        thirds = variance * shift @ thirds
        hessian = shift @ own.gram(curvatures * bends.clip(0)) @ shift.T
        hessian += np.outer(crossed, crossed) * variance / (1 + ratio * crossed[0])
        hessian -= np.outer(thirds, thirds) / 2
        return Derivatives(loss + np.log1p(ratio * crossed[0]) / 2, gradient + thirds / 2, hessian)
