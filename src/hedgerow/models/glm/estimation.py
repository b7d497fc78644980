"""Fitting a horizontal regression: the choice of solver, collinearity and separation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Protocol

import numpy as np

from hedgerow.errors import DataError, SettingError
from hedgerow.models.design import Design, Floats
from hedgerow.models.glm.lbfgs import lbfgs
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.models.glm.newton import (
    MAX_NEWTON_SIZE,
    NULL_LOADING,
    CoordinateSearch,
    Fit,
    Mask,
    Objective,
    Problem,
    Step,
    aliased,
    newton,
)
from hedgerow.models.glm.screening import listed
from hedgerow.models.settings import USUAL_NEWTON_SIZE, LinearSettings
from hedgerow.models.target import Target

MAX_CORRECTIONS = 8
_MAX_NEWTON_ROUNDS = 100
_CORRECTION_TOLERANCE = 0.02  # a move, in standard errors
_CHEAP_HESSIAN = 5e8  # multiplications, which take about a round trip's time
_MAX_SPECULATIVE_SIZE = 150  # parameters: each trial point needs a secret basis of its own
_RIDGE = "a ridge penalty of 1 was used, and there are no standard errors."
_REMEDY = "or give a penalty, such as --l2 1. With no penalty named, Hedgerow does that for you."


class RegressionObjective(Objective[Problem, Step], Protocol):
    """The loss over all training rows, whose weights have a mean of 1."""

    def first_step(self, problem: Problem) -> tuple[Step | None, Floats]:
        """From the start, with the Hessian's null space as rows. It may leave the step out."""

    def gradient(self, point: Floats) -> Derivatives:
        """With no Hessian and no penalty. The loss is infinite if it overflows."""


@dataclass
class Estimation:
    """One regression. A point has an intercept and the coefficients for each output, and then any
    `nuisance` parameters, which are unpenalised. What a user should know is added to `notes`."""

    objective: RegressionObjective
    settings: LinearSettings
    target: Target
    design: Design
    intercepts: Floats  # to start from, for every class
    is_binary: Mask  # for each column
    n_rows: int
    mean_weight: float
    label_scale: float  # labels have been divided by it
    nuisance: Floats = field(default_factory=lambda: np.empty(0))  # their starting values
    column_means: Callable[[], Floats] | None = None  # to precondition L-BFGS
    # At a point, the gradient of the loss that is wanted, less that of the objective:
    correction: Callable[[Floats], Floats | None] = lambda _: None
    # Given the first step, it may settle a parameter of the objective, and returns a new start:
    search: Callable[[Problem, Step | None], Floats] | None = None
    loss_noise: float = 0.0  # a bound on that of `objective.gradient`
    notes: list[str] = field(default_factory=list)

    def run(self, resumed: Floats | None = None) -> tuple[Fit, Problem]:
        """Only L-BFGS is long enough to be worth resuming from a point."""
        settings = self.settings
        per_row = self.n_rows * self.mean_weight if settings.penalty_per_row else 1
        l1, l2 = (
            (x or 0) * per_row for x in (settings.l1_regularization, settings.l2_regularization)
        )
        problem = self._problem(l1, l2)
        if settings.may_choose_penalty and (reason := self._reason_for_ridge(problem)):
            self.notes.append(f"{reason}, so {_RIDGE}")
            problem = self._problem(0, l2 := 1)
        if l1 or l2 or not self._uses_newton(problem):
            fit = self._solve(problem, resumed)
        else:
            fit, problem = self._solve_unpenalised(problem)
        fit = self._corrected(fit, problem)
        if not fit.has_converged:
            self.notes.append("The fit did not converge. Raise max_iter, or the penalty.")
        return fit, problem

    def _problem(self, l1: float, l2: float) -> Problem:
        """With no penalty the first class is the reference. With one, all are treated alike."""
        intercepts = self.intercepts
        if len(intercepts) > 1:
            intercepts = (intercepts - intercepts[0])[0 if l1 or l2 else 1 :]
        start = np.zeros((len(intercepts), 1 + self.design.width))
        start[:, 0] = intercepts * self.design.has_intercept
        is_slope = (np.arange(start.size) % start.shape[1] > 0).astype(np.float64)
        is_slope = np.append(is_slope, np.zeros_like(self.nuisance))
        is_free = np.ones(len(is_slope), bool)
        is_free[0] = not self.target.event and len(start) != len(self.target.classes)
        is_free[: start.size : start.shape[1]] &= self.design.has_intercept
        l1, l2 = l1 / self.mean_weight / self.label_scale, l2 / self.mean_weight
        is_quadratic = self.target.task == "regression"
        point = np.append(start, self.nuisance)
        return Problem(point, is_free, l1 * is_slope, l2 * is_slope, is_quadratic)

    def _reason_for_ridge(self, problem: Problem) -> str | None:
        if self.design.width >= self.n_rows:
            return "There are as many columns as rows"
        if self.settings.solver == "lbfgs":
            return "The solver 'lbfgs' cannot tell whether columns are collinear"
        if not self._uses_newton(problem):
            return f"Past {USUAL_NEWTON_SIZE} coefficients, the solver 'newton' must be asked for"
        return None

    def _uses_newton(self, problem: Problem) -> bool:
        if not self.settings.takes_newton(size := len(problem.start)):
            return False
        if size > MAX_NEWTON_SIZE:
            raise SettingError(
                f"Newton's method takes up to {MAX_NEWTON_SIZE:,} coefficients, and there are "
                f"{size:,}. Drop columns, or use the solver 'lbfgs'."
            )
        return True

    def _solve(self, problem: Problem, resumed: Floats | None = None) -> Fit:
        if self._uses_newton(problem):
            return self._newton(problem)
        # A scaled column's mean square is 1, and a 0/1 column's is its mean.
        means = self.column_means() if self.column_means else np.ones(self.design.width)
        squares, n_nuisance = np.append(1, means), len(self.nuisance)
        squares[1 : 1 + len(self.design.scaled)] = 1
        curvatures = np.append(
            np.resize(squares, len(problem.start) - n_nuisance),
            np.full(n_nuisance, 1 / max(n_nuisance, 1)),
        )
        if resumed is not None and resumed.shape == problem.start.shape:
            problem = replace(problem, start=np.where(problem.is_free, resumed, problem.start))
        return lbfgs(
            lambda points: list(map(self.objective.gradient, points)),
            problem,
            curvatures * self.n_rows / 4,
            self.settings.max_iter,
            slack=self.loss_noise,
        )

    def _newton(self, problem: Problem, first: Step | None = None) -> Fit:
        if not (first := first or self.objective.step(problem, [problem.start])):
            raise DataError(
                "The loss overflows from the start. Look for extreme labels or offsets."
            )
        size = len(problem.start)
        work = self.n_rows * (len(self.design.scaled) * size / (1 + self.design.width)) ** 2
        is_cheap = work < _CHEAP_HESSIAN and size <= _MAX_SPECULATIVE_SIZE
        speculates = is_cheap and not problem.is_quadratic
        search = CoordinateSearch(problem, first, speculates, hasty=bool(self.design.formula))
        max_rounds = min(self.settings.max_iter, _MAX_NEWTON_ROUNDS)
        return newton(self.objective, problem, first, search, max_rounds)

    def _solve_unpenalised(self, problem: Problem) -> tuple[Fit, Problem]:
        """Aliased columns get no coefficient. Under quasi-complete separation by 0/1 columns,
        theirs are cut short, and under any other separation the fit is repeated with a ridge."""
        first, null_space = self.objective.first_step(problem)
        problem = replace(problem, is_free=problem.is_free & ~self._aliased(null_space))
        if self.search:
            problem, first = replace(problem, start=self.search(problem, first)), None
        fit = self._newton(problem, first)
        diverges = self._by_column(fit.diverges)
        if not diverges.any():
            return fit, problem
        found = (
            f"The label is perfectly separated, in some rows or all, by {self._named(diverges)}: "
            "the best coefficients are infinite"
        )
        if not self.settings.may_choose_penalty:
            raise DataError(f"{found}. Drop columns or merge categories, {_REMEDY}")
        if fit.has_converged and fit.loss > 1 and not (diverges[1:] & ~self.is_binary).any():
            self.notes.append(f"{found}. They were cut short, and have no standard errors.")
            return fit, problem
        self.notes = [f"{found}. So {_RIDGE}"]  # and collinear columns no longer matter
        return self._solve(problem := self._problem(0, 1)), problem

    def _aliased(self, null_space: Floats) -> Mask:
        """Which parameters follow from earlier ones. Nuisance parameters count as the first."""
        if not len(null_space):
            return np.zeros(null_space.shape[1], bool)
        shift = len(self.nuisance)
        is_aliased = np.roll(aliased(np.roll(null_space, shift, axis=1)), -shift)
        is_involved = np.linalg.norm(np.linalg.qr(null_space.T)[0], axis=1) > NULL_LOADING
        columns = self._by_column(is_aliased)
        if not columns.any():
            return is_aliased
        is_source = self._by_column(is_involved) & ~columns
        sources = self._named(is_source) if is_source[1:].any() else "the site or the time"
        found = f"Columns are collinear: {self._named(columns)} can be worked out from {sources}"
        if not self.settings.may_choose_penalty:
            raise DataError(f"{found}. Drop some, {_REMEDY}")
        self.notes.append(f"{found}, and got no coefficient.")
        return is_aliased

    def _corrected(self, fit: Fit, problem: Problem) -> Fit:
        """Refits with each `correction` as a linear term, until one hardly moves the point.

        Where two corrections show that the wanted loss is flatter, a rank-one secant downdate of
        the Hessian is added too, and so reaches the standard errors.
        """
        for _ in range(MAX_CORRECTIONS if fit.has_converged else 0):
            if (linear := self.correction(fit.point)) is None:
                break
            linear *= ~fit.diverges
            change, downdate = linear - problem.linear, problem.downdate
            lost_curvature = (change * (problem.start - fit.point)).sum()
            if np.any(problem.linear) and lost_curvature > 0:
                downdate = change / np.sqrt(max(lost_curvature, _CORRECTION_TOLERANCE**2 / 4))
            corrected = replace(problem, start=fit.point, linear=linear, downdate=downdate)
            refit = self._solve(corrected)
            if not refit.has_converged or (refit.diverges != fit.diverges).any():
                return self._solve(problem)
            pull = problem.penalty_gradient(fit.point) - corrected.penalty_gradient(fit.point)
            decrement = (pull * (refit.point - fit.point)).sum()
            fit, problem = refit, corrected
            if decrement < _CORRECTION_TOLERANCE**2:
                break
        return fit

    def _by_column(self, chosen: Mask) -> Mask:
        """From a flag for each parameter, one for the intercept and for each column."""
        rows = chosen[: len(chosen) - len(self.nuisance)].reshape(-1, 1 + self.design.width)
        return np.asarray(rows.any(axis=0))

    def _named(self, chosen: Mask) -> str:
        """`chosen` begins with the intercept."""
        return listed(list(compress(self.design.names, chosen[1:])))
