"""From derivatives to coefficients: which solver, and what to do when no best fit exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from hedgerow.errors import DataError, SettingError
from hedgerow.models.classical import solvers
from hedgerow.models.classical.design import Design
from hedgerow.models.classical.lbfgs import limited_memory
from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.linear import USUAL_NEWTON_SIZE, LinearSettings
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.screening import listed
from hedgerow.models.classical.solvers import MAX_NEWTON_SIZE, Fit, Mask, Problem, Step, newton
from hedgerow.models.target import Target

_MOST_NEWTON_ROUNDS = 100
MOST_CORRECTIONS = 8
_CORRECTED = 0.02  # a move, in standard errors
_CHEAP_WORK = 5e8  # multiplications for one Hessian, which are about a round trip's time
_MOST_HEDGED = 150  # parameters: each point that is tried needs a basis of its own
_RIDGE = "a ridge penalty of 1 was used, and there are no standard errors."
_REMEDY = "or give a penalty, such as --l2 1. With no penalty named, Hedgerow does that for you."


class Source(Protocol):
    """The rows, wherever they are. Their weights have a mean of 1."""

    def step(self, problem: Problem, points: Sequence[Floats]) -> Step | None:
        """Newton's, from the best of the points, unless the loss overflows at them all."""

    def first_step(self, problem: Problem) -> tuple[Step | None, Floats]:
        """From the start, with the Hessian's null space as rows. It may leave the step out."""

    def slopes(self, point: Floats) -> Sums:
        """With no Hessian. The loss is infinite if it overflows."""


@dataclass
class Estimation:
    source: Source
    settings: LinearSettings
    target: Target
    design: Design
    intercepts: Floats  # to start from, for every class
    is_flag: Mask  # for each column: whether it has only two values
    n_rows: int
    mean_weight: float
    label_scale: float  # labels have been divided by it
    extra: Floats = field(default_factory=lambda: np.empty(0))  # free, after the coefficients
    shares: Callable[[], Floats] | None = None  # gives each column's mean, for L-BFGS
    # At a point, what the loss's gradient lacks of the one that is wanted:
    correction: Callable[[Floats], Floats | None] = lambda _: None
    slack: float = 0.0  # by which noise may move the losses of `slopes`
    notes: list[str] = field(default_factory=list)

    def run(self, resumed: Floats | None = None) -> tuple[Fit, Problem]:
        """Only a first-order fit is long enough to be worth resuming from a point."""
        settings = self.settings
        per_row = self.n_rows * self.mean_weight if settings.penalty_per_row else 1
        l1, l2 = (
            (x or 0) * per_row for x in (settings.l1_regularization, settings.l2_regularization)
        )
        problem = self._problem(l1, l2)
        if settings.may_choose_penalty and (reason := self._why_a_ridge(problem)):
            self.notes.append(f"{reason}, so {_RIDGE}")
            problem = self._problem(0, l2 := 1)
        if l1 or l2 or not self._suits_newton(problem):
            fit = self._solve(problem, resumed)
        else:
            fit, problem = self._solve_unpenalised(problem)
        fit = self._corrected(fit, problem)
        if not fit.has_converged:
            self.notes.append("The fit did not converge. Raise max_iter, or the penalty.")
        return fit, problem

    def _corrected(self, fit: Fit, problem: Problem) -> Fit:
        """Refits under each correction in turn, until one hardly moves the point. Where two show
        that the wanted loss is flatter, that is put in too, and so reaches the standard errors."""
        for _ in range(MOST_CORRECTIONS if fit.has_converged else 0):
            if (tilt := self.correction(fit.point)) is None:
                break
            tilt *= ~fit.diverges
            change, bend = tilt - problem.tilt, problem.bend
            if np.any(problem.tilt) and (lost := (change * (problem.start - fit.point)).sum()) > 0:
                bend = change / np.sqrt(max(lost, _CORRECTED**2 / 4))
            tilted = replace(problem, start=fit.point, tilt=tilt, bend=bend)
            refit = self._solve(tilted)
            if not refit.has_converged or (refit.diverges != fit.diverges).any():
                return self._solve(problem)
            pull = problem.slopes(fit.point) - tilted.slopes(fit.point)
            squared_move = (pull * (refit.point - fit.point)).sum()
            fit, problem = refit, tilted
            if squared_move < _CORRECTED**2:
                break
        return fit

    def _why_a_ridge(self, problem: Problem) -> str | None:
        if self.design.width >= self.n_rows:
            return "There are as many columns as rows"
        if self.settings.solver == "lbfgs":
            return "The solver 'lbfgs' cannot tell whether columns are collinear"
        if not self._suits_newton(problem):
            return f"Past {USUAL_NEWTON_SIZE} coefficients, the solver 'newton' must be asked for"
        return None

    def _problem(self, l1: float, l2: float) -> Problem:
        """With no penalty the first class is the reference. With one, all are treated alike."""
        intercepts = self.intercepts
        if len(intercepts) > 1:
            intercepts = (intercepts - intercepts[0])[0 if l1 or l2 else 1 :]
        start = np.zeros((len(intercepts), 1 + self.design.width))
        start[:, 0] = intercepts
        is_slope = (np.arange(start.size) % start.shape[1] > 0).astype(np.float64)
        is_slope = np.append(is_slope, np.zeros_like(self.extra))
        is_free = np.ones(len(is_slope), bool)
        is_free[0] = not self.target.event and len(start) != len(self.target.classes)
        l1, l2 = l1 / self.mean_weight / self.label_scale, l2 / self.mean_weight
        is_quadratic = self.target.task == "regression"
        point = np.append(start, self.extra)
        return Problem(point, is_free, l1 * is_slope, l2 * is_slope, is_quadratic)

    def _suits_newton(self, problem: Problem) -> bool:
        if not self.settings.takes_newton(size := len(problem.start)):
            return False
        if size > MAX_NEWTON_SIZE:
            raise SettingError(
                f"Newton's method takes up to {MAX_NEWTON_SIZE:,} coefficients, and there are "
                f"{size:,}. Drop columns, or use the solver 'lbfgs'."
            )
        return True

    def _solve(self, problem: Problem, resumed: Floats | None = None) -> Fit:
        if self._suits_newton(problem):
            return self._newton(problem)
        squares = np.append(1, self.shares() if self.shares else np.ones(self.design.width))
        squares[1 : 1 + len(self.design.scaled)] = 1
        curvatures = self._for_every_output(squares, problem, 1 / max(len(self.extra), 1))
        if resumed is not None and resumed.shape == problem.start.shape:
            problem = replace(problem, start=np.where(problem.is_free, resumed, problem.start))
        return limited_memory(
            lambda points: list(map(self.source.slopes, points)),
            problem,
            curvatures * self.n_rows / 4,
            self.settings.max_iter,
            slack=self.slack,
        )

    def _solve_unpenalised(self, problem: Problem) -> tuple[Fit, Problem]:
        (first, null_space), is_lenient = (
            self.source.first_step(problem),
            self.settings.may_choose_penalty,
        )
        is_repeat = self._repeats(null_space, is_lenient)
        fit = self._newton(problem := replace(problem, is_free=problem.is_free & ~is_repeat), first)
        diverges = self._in_any_output(fit.diverges)
        if not diverges.any():
            return fit, problem
        found = (
            f"The label is perfectly separated, in some rows or all, by {self._named(diverges)}: "
            "the best coefficients are infinite"
        )
        if not is_lenient:
            raise DataError(f"{found}. Drop columns or merge categories, {_REMEDY}")
        if fit.has_converged and fit.loss > 1 and not (diverges[1:] & ~self.is_flag).any():
            self.notes.append(f"{found}. They were cut short, and have no standard errors.")
            return fit, problem
        self.notes = [f"{found}. So {_RIDGE}"]  # and collinear columns no longer matter
        return self._solve(problem := self._problem(0, 1)), problem

    def _repeats(self, null_space: Floats, is_lenient: bool) -> Mask:
        """Which parameters' columns are combinations of earlier ones. The extra ones come first."""
        if not len(null_space):
            return np.zeros(null_space.shape[1], bool)
        shift = len(self.extra)
        is_repeat = np.roll(solvers.repeats(np.roll(null_space, shift, axis=1)), -shift)
        is_involved = np.linalg.norm(np.linalg.qr(null_space.T)[0], axis=1) > solvers.INVOLVED
        repeats = self._in_any_output(is_repeat)
        if not repeats.any():
            return is_repeat
        is_source = self._in_any_output(is_involved) & ~repeats
        sources = self._named(is_source) if is_source[1:].any() else "the site or the time"
        found = f"Columns are collinear: {self._named(repeats)} can be worked out from {sources}"
        if not is_lenient:
            raise DataError(f"{found}. Drop some, {_REMEDY}")
        self.notes.append(f"{found}, and got no coefficient.")
        return is_repeat

    def _named(self, chosen: Mask) -> str:
        """`chosen` begins with the intercept."""
        return listed(
            [name for name, its in zip(self.design.names, chosen[1:], strict=True) if its]
        )

    def _in_any_output(self, chosen: Mask) -> Mask:
        """From a flag for each parameter, one for the intercept and for each column."""
        rows = chosen[: len(chosen) - len(self.extra)].reshape(-1, 1 + self.design.width)
        return np.asarray(rows.any(axis=0))

    def _for_every_output(self, values: Floats, problem: Problem, extra: float) -> Floats:
        coefficients = np.resize(values, len(problem.start) - len(self.extra))
        return np.append(coefficients, np.full(len(self.extra), extra))

    def _newton(self, problem: Problem, first: Step | None = None) -> Fit:
        if not (first := first or self.source.step(problem, [problem.start])):
            raise DataError(
                "The loss overflows from the start. Look for extreme labels or offsets."
            )
        rounds, size = min(self.settings.max_iter, _MOST_NEWTON_ROUNDS), len(problem.start)
        work = self.n_rows * (len(self.design.scaled) * size / (1 + self.design.width)) ** 2
        hedges = work < _CHEAP_WORK and size <= _MOST_HEDGED and self.target.task != "regression"
        return newton(partial(self.source.step, problem), problem, first, rounds, hedges)
