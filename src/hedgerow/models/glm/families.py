"""The families with a log link that is not canonical: Gamma, and the negative binomial.

Their standard errors come from the expected information, as in R's `glm` and `MASS::glm.nb`.
"""

from dataclasses import replace

import numpy as np

from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Derivatives, Likelihood
from hedgerow.models.losses import NegativeBinomial

_THETA_PENALTY = 1e-9  # times theta, which stays finite then if the counts are not overdispersed
_LEAST_FOR_SERIES = 20
_POWERS, _STIRLING = np.array([1, 3, 5, 7]), 1 / np.array([12, -360, 1260, -1680])


def first_theta(mean: float, deviation: float) -> float:
    """By the method of moments, with no columns."""
    return float(np.clip(mean**2 / max(deviation**2 - mean, 1e-9), 0.05, 5))


def saturated_poisson(labels: Floats, weights: Floats) -> float:
    """The log-likelihood of counts that are their own means."""
    from scipy.special import gammaln, xlogy  # slow to import

    return float(weights @ (xlogy(labels, labels) - labels - gammaln(labels + 1)))


class NegativeBinomialLikelihood:
    """The negative log-likelihood, plus `saturated_poisson`. A point ends with log(theta).

    `n_rows` is the total weight of all the sites' rows.
    """

    def __init__(self, own: Likelihood, n_rows: int) -> None:
        self._own, self._penalty = own, _THETA_PENALTY * own.weights.sum() / n_rows
        self._counts, places = np.unique(own.labels, return_inverse=True)
        self._frequencies = np.bincount(places, own.weights, len(self._counts))

    def at(self, point: Floats, with_hessian: bool, is_expected: bool = False) -> Derivatives:
        own, theta = self._own, np.exp(point[-1])
        labels, weights, scores = own.labels, own.weights, own.scores(point[:-1])
        means, loss = np.exp(scores[0]), NegativeBinomial(theta)
        slopes, curvatures = (rows[0] for rows in loss.derivatives(labels, scores))
        excess = slopes / theta  # (mean - label) / (mean + theta)
        value, first, second = self._saturated(theta)
        value += weights @ loss.value(labels, scores)
        first += weights @ (np.log1p((means - labels) / (labels + theta)) - excess)
        second -= weights @ (excess**2 / (labels + theta))
        gradient = np.append(own.sums(slopes), theta * first)
        if not with_hessian:
            return Derivatives(value, gradient, None)
        shares = means / (means + theta)
        hessian = np.pad(own.gram(theta * shares if is_expected else curvatures), (0, 1))
        if not is_expected:
            hessian[-1, :-1] = hessian[:-1, -1] = own.sums(slopes * shares)
        hessian[-1, -1] = theta * (theta * second + first)
        return Derivatives(value, gradient, hessian)

    def without_offsets(self, point: Floats, with_hessian: bool) -> Derivatives:
        """For judging collinearity, which needs a Hessian with no negative eigenvalue."""
        own = replace(self._own, offsets=np.zeros_like(self._own.offsets))
        loss, gradient, hessian = own.at(point[:-1], True)
        assert hessian is not None
        hessian = np.pad(hessian, (0, 1))
        hessian[-1, -1] = hessian[0, 0]
        return Derivatives(loss, np.append(gradient, 0), hessian)

    def _saturated(self, theta: float) -> Floats:
        """The terms that have no mean in them, with two derivatives by theta."""
        counts, ends = self._counts, self._counts + theta
        terms = np.array(
            [np.log1p(counts / theta), -counts / theta / ends, 1 / theta**2 - 1 / ends**2]
        )
        terms = terms / 2 + _stirling_error(np.array([theta])) - _stirling_error(ends)
        return np.asarray(terms @ self._frequencies + self._penalty * np.array([theta, 1, 0]))


def _stirling_error(x: Floats) -> Floats:
    """(3, values): what Stirling's formula lacks of log Gamma(x), and two derivatives. Differences
    of log Gamma itself would cancel when theta is large."""
    from scipy.special import digamma, gammaln, polygamma

    terms = _STIRLING / x[:, None] ** _POWERS
    errors = np.array([terms.sum(1), -terms @ _POWERS / x, terms @ (_POWERS**2 + _POWERS) / x**2])
    x = x[is_small := x < _LEAST_FOR_SERIES]
    errors[:, is_small] = [
        gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2,
        digamma(x) - np.log(x) + 0.5 / x,
        polygamma(1, x) - 1 / x - 0.5 / x**2,
    ]
    return errors
