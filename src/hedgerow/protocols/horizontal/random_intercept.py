"""A site's part in fitting a random intercept by site: the search for its variance.

In each round the sites take a Newton step for every variance on a grid, in secret bases, and then
narrow the grid. The coordinator sees no trial, and no site sends its own intercept.
"""

from math import expm1, log1p, pi

import numpy as np

from hedgerow.disclosure.basis import JointObjective
from hedgerow.disclosure.floor import require_rows
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Likelihood
from hedgerow.models.glm.mixed import MarginalLikelihood
from hedgerow.models.glm.newton import CoordinateSearch, Fit, Problem, Step, newton
from hedgerow.models.settings import LinearSettings
from hedgerow.protocols.horizontal.parametric import Agreement

FEWEST_SITES = 3  # with two, the variance is the difference between them
_FIRST_RATIO, _MOST_LOGISTIC, _MOST_LINEAR = 0.25, 400, 1e6
_NEAR, _SETTLED = 20, 0.01  # decrements: at which the search begins, and at which it may end
_SPACING = 0.45  # of a grid that a spline can follow
_MOST_ROUNDS, _LONGEST_MOVE = 40, 2


class _Approach(CoordinateSearch):
    """Damped steps, until whole ones are safe."""

    def result(self, here: Step, before: Step | None) -> Fit | None:
        is_near = here.decrement < _NEAR
        return Fit(here.point + here.move, 0.0, False, self._none) if is_near else None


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
        # How a logistic fit moves with one standard error of the variance. lme4's errors count it.
        self.drift = np.zeros(1 + own.matrix.width)

    def search(self, objective: JointObjective, problem: Problem, first: Step | None) -> Floats:
        """Settle `ratio` and `log_likelihood`, and return a point that is nearly the best.

        The search is over log(1 + ratio * rows at a site), in which the deviance is about a line
        plus an exponential, and no variance is at 0.
        """
        from scipy.interpolate import CubicSpline  # slow to import

        end = round(
            log1p(self._site_size * (_MOST_LOGISTIC if self._is_logistic else _MOST_LINEAR))
        )
        point, places = problem.start, np.linspace(0, end, 13 if self._is_logistic else 19)
        if not self._is_logistic:
            grid, size = np.linspace(0, end, 100 * end + 1), self._own.weights.sum()
            determinants = objective.total(np.log1p(np.expm1(grid) * size / self._site_size))
        elif first := first or objective.step(problem, [point]):
            approach = _Approach(problem, first, speculative=False)
            point = newton(objective, problem, first, approach, _MOST_ROUNDS).point
        for _ in range(_MOST_ROUNDS):
            own = [self._with_ratio_at(place).at(point, True) for place in places]
            steps, logs = zip(*objective.compare(problem, point, own), strict=True)
            deviances = np.array([2 * step.objective - step.decrement for step in steps])
            if not self._is_logistic:
                deviances = self._profiled(deviances, np.array(logs), problem)
                deviances += np.interp(places, grid, determinants)
            deviances = deviances.round(5)  # so that all sites take the same path
            best, spacing = int(deviances.argmin()), places[1] - places[0]
            is_inside = 0 < best < len(places) - 1 or places[best] in (0, end)
            if is_inside and spacing <= _SPACING and steps[best].decrement < _SETTLED:
                break
            move = steps[best].move  # too long where a site has one class, and next to no curvature
            point = point + move / max(1, np.abs(move).max() / _LONGEST_MOVE * self._is_logistic)
            reach = spacing if is_inside and spacing > _SPACING else 4 * spacing
            low = np.clip(places[best] - reach, 0, max(end - 2 * reach, 0))
            places = np.linspace(low, min(low + 2 * reach, end), 9)
        else:
            raise DataError(
                "The random intercept's variance did not settle. The label may hardly vary within "
                "the sites."
            )
        fine = np.linspace(places[max(best - 1, 0)], places[: best + 2][-1], 1001)
        spline, moves = CubicSpline(places, deviances), np.array([step.move for step in steps])
        self._with_ratio_at(place := fine[spline(fine).argmin()])
        self.log_likelihood = -float(spline(place)) / 2
        if self._is_logistic and 0 < place < end and (curvature := spline(place, 2) / 2) > 0:
            self.drift = CubicSpline(places, moves)(place, 1) / np.sqrt(curvature)
        return point + np.array([np.interp(place, places, each) for each in moves.T])

    def _with_ratio_at(self, place: float) -> "RandomIntercept":
        self.ratio = round(expm1(place), 6) / self._site_size
        return self

    def _profiled(self, squares: Floats, log_determinants: Floats, problem: Problem) -> Floats:
        """The deviance of least squares at its best residual variance, but for the sites' sizes."""
        agreement, is_free = self._agreement, problem.is_free
        degrees = agreement.census.rows - int(is_free.sum()) * self.is_reml
        variances = squares.clip(1e-20) / degrees * agreement.label_units[1] ** 2
        units = 2 * np.log(agreement.design.scales)[is_free[1:]].sum()  # the columns' own
        restriction = (log_determinants + units) * self.is_reml
        return np.asarray(degrees * (1 + np.log(2 * pi * variances)) + restriction)
