"""A site's part in fitting a random intercept by site: the search for its variance.

For each trial variance the sites solve for the coefficients in the secret basis, as in any
regression. The coordinator sees no trial, and each site's own intercept stays there.
"""

from dataclasses import replace
from math import expm1, log, log1p, pi

import numpy as np

from hedgerow.disclosure.basis import JointObjective
from hedgerow.disclosure.floor import require_rows
from hedgerow.errors import SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Likelihood
from hedgerow.models.glm.mixed import MarginalLikelihood
from hedgerow.models.glm.newton import Fit, Problem
from hedgerow.models.settings import LinearSettings
from hedgerow.protocols.horizontal.parametric import Agreement

FEWEST_SITES = 3  # with two, the variance is the difference between them
_FIRST_RATIO, _MOST_LOGISTIC, _MOST_LINEAR = 0.25, 400, 1e6
_TOLERANCE = 0.004  # of the search, as a share of the variance of a site's mean
_MOST_STEPS = 10  # for each trial


class RandomIntercept(MarginalLikelihood):
    def __init__(
        self,
        coordinator: SiteChannel,
        own: Likelihood,
        agreement: Agreement,
        settings: LinearSettings,
    ) -> None:
        assert agreement.target
        if agreement.target.task not in ("regression", "binary"):
            raise SettingError("A random intercept is for least squares, or for two classes.")
        if len(coordinator.names) < FEWEST_SITES:
            raise SettingError(f"A random intercept by site needs {FEWEST_SITES} sites or more.")
        if coordinator.floor.binds and not coordinator.coordinates:
            what = "For a random intercept, each site"
            require_rows(coordinator.floor, len(own.labels), what, "Leave the smallest out")
        super().__init__(own, _FIRST_RATIO)
        self.is_reml = not self._is_logistic and settings.reml is not False
        if settings.reml is True and not self.is_reml:
            raise SettingError("REML is for least squares. Leave out reml (--reml).")
        self._agreement = agreement
        self._site_size = agreement.census.rows / len(coordinator.names)
        self._site_size /= 5 if self._is_logistic else 1  # about the information in a site's rows
        self.log_likelihood = 0.0

    def search(self, objective: JointObjective, problem: Problem, fit: Fit) -> Floats:
        """Settle `ratio` and `log_likelihood`, and return a point that is nearly the best.

        The search is over log(1 + ratio * rows at a site), in which the deviance is about a line
        plus an exponential, and no variance is at 0.
        """
        from scipy.optimize import minimize_scalar  # slow to import

        end = log1p(self._site_size * (_MOST_LOGISTIC if self._is_logistic else _MOST_LINEAR))
        grid = np.linspace(0, round(end), 100 * round(end) + 1)
        problem = replace(problem, is_free=problem.is_free & ~fit.diverges)
        degrees, constant = self._agreement.census.rows, 0.0
        if self.is_reml:  # as in the columns' own units
            degrees, objective.log_determinant = degrees - int(problem.is_free.sum()), 0.0
            constant = 2 * np.log(self._agreement.design.scales)[problem.is_free[1:]].sum()
        if not self._is_logistic:
            size = self._own.weights.sum() / self._site_size
            determinants = objective.total(np.log1p(np.expm1(grid) * size)) + constant
        tried: dict[float, tuple[float, Floats]] = {}  # the deviance and the best point

        def deviance(place: float) -> float:
            self.ratio = round(expm1(place), 6) / self._site_size
            point = tried[min(tried, key=lambda old: abs(old - place))][1] if tried else fit.point
            for _ in range(_MOST_STEPS):
                if not (step := objective.step(problem, [point])):
                    return 1e300
                point, found = step.point + step.move, 2 * step.objective - step.decrement
                if step.decrement < 1e-3 or problem.is_quadratic:
                    break
            if not self._is_logistic:
                variance = max(found, 1e-20) / degrees * self._agreement.label_units[1] ** 2
                found = degrees * (1 + log(2 * pi * variance)) + (objective.log_determinant or 0)
                found += np.interp(place, grid, determinants)
            tried[place] = round(float(found), 5), point  # so that all sites take the same path
            return tried[place][0]

        options = {"xatol": _TOLERANCE}
        place = minimize_scalar(deviance, bounds=(0, grid[-1]), method="bounded", options=options).x
        self.ratio = round(expm1(place), 6) / self._site_size if place > 2 * _TOLERANCE else 0.0
        self.log_likelihood, objective.log_determinant = -tried[place][0] / 2, None
        return tried[place][1]
