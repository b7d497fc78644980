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
        self._gram = None if self._is_logistic else own.gram(np.ones(len(own.labels)))

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
        own, ratio, scores = self._own, self.ratio, self._own.scores(point)
        mode, slopes, curvatures = self._conditional_mode(scores)
        loss = own.weights @ own.loss.value(own.labels, scores + mode)
        gradient, crossed = own.sums(slopes), own.sums(curvatures)
        loss += mode**2 / (2 * ratio) if ratio else 0
        variance = ratio / (1 + ratio * crossed[0])  # of the intercept, given the rows
        if self._gram is not None:
            return Derivatives(loss, gradient, self._gram - variance * np.outer(crossed, crossed))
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

    def intercept(self, point: Floats) -> float:
        """This site's own: its conditional mode."""
        return self._conditional_mode(self._own.scores(point))[0]

    def _conditional_mode(self, scores: Floats) -> tuple[float, Floats, Floats]:
        """With the rows' two derivatives there."""
        own, ratio, longest = self._own, self.ratio, 1 if self._is_logistic else np.inf
        for _ in range(_MOST_STEPS):
            (slopes,), (curvatures,) = own.loss.derivatives(own.labels, scores + self._mode)
            step = (ratio * own.weights @ slopes + self._mode) / (
                ratio * own.weights @ curvatures + 1
            )
            if not abs(step) > 1e-13:
                break
            self._mode -= float(np.clip(step, -longest, longest))
        return self._mode, slopes, curvatures
