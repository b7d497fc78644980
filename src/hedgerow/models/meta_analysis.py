"""Random-effects meta-analysis of independent estimates, such as one from each site."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.validation_tables import Z


class Pooled(NamedTuple):
    estimate: float
    low: float
    high: float
    prediction_low: float | None  # where a new site's true value may lie; needs three sites
    prediction_high: float | None
    tau: float  # the deviation of the sites' true values
    i_squared: float  # their share of the variance
    p_value: float  # of Cochran's test that they are all the same


def pool(estimates: Any, errors: Any) -> Pooled:
    """Of two or more, with the variance between them by REML. Each 95% interval is the wider of
    Hartung and Knapp's and the ordinary one, since theirs vanishes if a few agree by chance."""
    from scipy.optimize import minimize_scalar  # slow to import
    from scipy.special import chdtrc, stdtrit

    values, variances = np.asarray(estimates, float), np.asarray(errors, float) ** 2
    degrees = len(values) - 1

    def fit(tau: float) -> tuple[NDArray[np.float64], float, float]:
        weights = 1 / (variances + tau**2)
        mean = weights @ values / weights.sum()
        return weights, float(mean), float(weights @ (values - mean) ** 2)

    def deviance(tau: float) -> float:
        weights, _, squares = fit(tau)
        return float(np.log(weights.sum()) - np.log(weights).sum() + squares)

    # The restricted likelihood can have two maxima, so a grid comes first.
    grid = np.append(0, np.geomspace(1e-4, 2, 80)) * np.ptp(values)
    best = int(np.argmin(list(map(deviance, grid))))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    options = {"xatol": 1e-9 * bounds[1]}
    tau = float(minimize_scalar(deviance, bounds=bounds, options=options).x) if best else 0.0

    (weights, mean, squares), (fixed, _, cochran) = fit(tau), fit(0)
    usual, scale = float(weights.sum() ** -0.5), (squares / degrees) ** 0.5
    margin = usual * max(scale * float(stdtrit(degrees, 0.975)), Z)
    reach = float(np.hypot(usual * max(scale, 1), tau) * stdtrit(degrees - 1, 0.975))
    new_low, new_high = (mean - reach, mean + reach) if degrees > 1 else (None, None)
    typical = float(degrees * fixed.sum() / (fixed.sum() ** 2 - fixed @ fixed))
    heterogeneity = tau, tau**2 / (tau**2 + typical), float(chdtrc(degrees, cochran))
    return Pooled(mean, mean - margin, mean + margin, new_low, new_high, *heterogeneity)
