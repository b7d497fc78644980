"""The damped Newton method behind every regression: horizontal, Cox and vertical.

`newton` asks an `Objective` for Newton steps and never sees a row. A `LineSearch` chooses the
trial points and says when to stop. The protocols need two, since the parties that run the
method know different things:

- `CoordinateSearch`: the sites of a horizontal fit know each coefficient, and no derivative.
- `InvariantSearch`: the coordinator of a vertical fit knows the derivatives, but in a secret basis
  where single coordinates mean nothing.

`BasisFreeSearch` is for the label holder of a two-party fit, which never knows the point.

The "decrement" is the squared Newton decrement g' H^-1 g, twice the decrease that a step predicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import e, log, sqrt
from typing import Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from hedgerow.errors import DataError
from hedgerow.models.design import Floats

Mask = NDArray[np.bool_]
MAX_NEWTON_SIZE = 2000  # parameters
MAX_TRIAL_POINTS = 3  # in one round
NEAR_OPTIMUM = 1e-4  # a decrement; no fit ends at a greater one, except under separation
COLLINEAR = 1e-11  # the residual share of a column's sum of squares at which it is redundant
NULL_LOADING = 1e-5  # the least loading by which a column counts as part of a null vector
ADD_RIDGE = "add a ridge penalty with l2_regularization (--l2)"


@dataclass(frozen=True)
class Step:
    """The Newton step from `point`."""

    point: Floats
    objective: float  # the loss plus the penalty
    move: Floats  # -H^-1 g
    decrement: float


S = TypeVar("S", bound=Step)
S_co = TypeVar("S_co", bound=Step, covariant=True)
Penalty = TypeVar("Penalty", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Objective(Protocol[Penalty, S_co]):
    """A loss over rows, wherever they are. Each call is one round of a protocol."""

    def step(self, penalty: Penalty, points: Sequence[Floats], /) -> S_co | None:
        """The penalised Newton step from the best of the points, or None if all overflow."""


class LineSearch(Generic[S, Result]):
    """The step lengths and the stopping rule of one fit. `before` is the previous iterate.

    By default it tries the whole Newton step, and then quarters it until the objective falls.
    """

    def result(self, here: S, before: S | None) -> Result | None:
        """The fit, if it can stop at this new iterate."""
        raise NotImplementedError

    def moves(self, here: S, before: S | None) -> list[Floats]:
        """What to try first from an iterate that gave no `result`."""
        return [here.move]

    def tolerance(self, trial: S) -> float:
        """How far rounding alone may raise the objective."""
        return 0.0

    def backtrack(self, here: S, moves: list[Floats], trial: S | None) -> list[Floats]:
        """Shorter moves, after these have all failed."""
        return [move / 4 for move in moves]

    def out_of_rounds(self, here: S, before: S | None, is_new: bool) -> Result:
        """`is_new` says that the last round reached `here`, so `result` has not seen it."""
        raise NotImplementedError


def newton(
    objective: Objective[Penalty, S],
    penalty: Penalty,
    first: S,
    search: LineSearch[S, Result],
    max_rounds: int,
) -> Result:
    """Minimise the penalised objective, in at most `max_rounds` evaluations after the `first`."""
    here, before = first, None
    moves: list[Floats] = []
    for _ in range(max_rounds):
        if not moves:
            if (result := search.result(here, before)) is not None:
                return result
            moves = search.moves(here, before)
        trial = objective.step(penalty, [here.point + move for move in moves])
        if trial is None or trial.objective > here.objective + search.tolerance(trial):
            moves = search.backtrack(here, moves, trial)
        else:
            here, before, moves = trial, here, []
    return search.out_of_rounds(here, before, is_new=not moves)


# In the coefficients' own coordinates.

_SHORT_MOVE = 2e-6  # over which the standard errors keep their digits
_HASTY_MOVE = 2e-4  # and over which they keep three
_DIVERGING_MOVE = 0.01  # too long for a finite coefficient, once the loss is flat


@dataclass(frozen=True)
class Problem:
    """A penalty, and which coefficients are fitted under it. Each array has one entry for each.

    The penalty on b is  l1 . |b| + l2 . b**2 / 2 + linear . b - (downdate . (b - start))**2 / 2.
    The last two terms correct Cox's fitted-baseline likelihood towards the partial likelihood.
    """

    start: Floats
    is_free: Mask  # the others stay at their start
    l1: Floats
    l2: Floats
    is_quadratic: bool = False  # of the loss, so that no coefficient can be infinite
    linear: Floats | float = 0.0
    downdate: Floats | float = 0.0

    def penalty(self, point: Floats) -> float:
        terms = self.l1 * np.abs(point) + self.l2 * point * point / 2 + self.linear * point
        return float(terms.sum() - (self.downdate * (point - self.start)).sum() ** 2 / 2)

    def penalty_gradient(self, point: Floats) -> Floats:
        """Of the smooth part, without `l1`."""
        along = (self.downdate * (point - self.start)).sum()
        return self.l2 * point + self.linear - self.downdate * along

    def penalty_hessian(self) -> Floats:
        return np.asarray(np.diag(self.l2) - np.outer(self.downdate, self.downdate))


@dataclass(frozen=True)
class Fit:
    point: Floats
    loss: float  # without the penalty
    has_converged: bool
    diverges: Mask  # coefficients whose maximum-likelihood estimate is infinite
    has_errors: bool = False  # whether the last Hessian gives standard errors


class CoordinateSearch(LineSearch[Step, Fit]):
    """Finds separation coefficient by coefficient. All sites run it and must reach the same bits,
    so it uses no BLAS.

    If it is `speculative`, it tries other step lengths beside a doubtful one: more arithmetic for
    fewer rounds. If it is `hasty`, it stops about a step sooner.
    """

    def __init__(
        self, problem: Problem, first: Step, speculative: bool, hasty: bool = False
    ) -> None:
        self._problem, self._speculative = problem, speculative
        self._last_move = _HASTY_MOVE if hasty else _SHORT_MOVE
        self._is_penalised = bool(problem.l2.any())
        self._flat = 1e-6 * max(1, abs(first.objective) / 1e4)  # less is lost in rounding
        self._tolerance = 1e-12 * (abs(first.objective) + 1)
        self._none = np.zeros_like(problem.is_free)
        self._shrink = 1.0

    def result(self, here: Step, before: Step | None) -> Fit | None:
        length, end = np.abs(here.move).max(), here.point + here.move
        loss = here.objective - here.decrement / 2 - self._problem.penalty(end)
        if here.decrement < self._flat and self._keeps_moving(here, before):
            if self._problem.is_quadratic:  # rounding errors, from nearly collinear columns
                return Fit(end, loss, True, self._none, True)
            diverges = np.abs(here.move) > _DIVERGING_MOVE * min(length, 1)
            others_move = np.abs(here.move[~diverges]).max(initial=0)
            if others_move < _SHORT_MOVE or here.decrement < self._flat / 30:
                steps = round(_steps_past_half_a_case(max(here.decrement, 1e-15)))
                truncated = here.point + np.where(diverges, -steps * here.move, here.move)
                return Fit(truncated, loss, True, diverges, True)
        elif here.decrement < 1e-14 or (length < self._last_move and here.decrement < NEAR_OPTIMUM):
            return Fit(end, loss, True, self._none, not self._is_penalised)
        return None

    def moves(self, here: Step, before: Step | None) -> list[Floats]:
        move, decrement, self._shrink = here.move, here.decrement, 1.0
        if before is None:  # outliers and rare classes make the first step too long
            return [move, move / 2, move / 5] if self._speculative and decrement > 1 else [move]
        rate = decrement / before.decrement
        if 5 * self._flat < decrement < 3 and 0.2 < rate < 0.6 and self._keeps_moving(here, before):
            # Extrapolate the part of the step that does not decay, until those rows cease to count.
            lasting = move - (before.move - move) / (e - 1)
            length = round(log(decrement / self._flat)) - 2
            return [move, move + length * lasting, move + min(length / 2, 3) * move]
        if self._speculative and decrement > 100 and rate > 0.2:  # still far from quadratic
            return [move, move / 2, move / 4]
        return [move * _cubic_length(here, before)] if decrement > 1 and rate < 0.5 else [move]

    def tolerance(self, trial: Step) -> float:
        return self._tolerance

    def backtrack(self, here: Step, moves: list[Floats], trial: Step | None) -> list[Floats]:
        self._shrink /= 4 if self._shrink == 1 else 64
        return [here.move * self._shrink / k for k in (1, 4, 16)]

    def out_of_rounds(self, here: Step, before: Step | None, is_new: bool) -> Fit:
        is_diverging = here.decrement < 1 and self._keeps_moving(here, before)
        diverges = np.abs(here.move) > _DIVERGING_MOVE if is_diverging else self._none
        return Fit(here.point, here.objective - self._problem.penalty(here.point), False, diverges)

    def _keeps_moving(self, here: Step, before: Step | None) -> bool:
        """Under separation each step changes the separated rows' scores by about 1, for ever."""
        if before is None or self._is_penalised:
            return False
        return bool(np.abs(here.move).max() > max(np.abs(before.move).max() / 2, _DIVERGING_MOVE))


def _cubic_length(here: Step, before: Step) -> float:
    """A step length that assumes the third derivative which the last step's decrease implies."""
    at = np.abs(before.move).argmax()
    taken = (here.point - before.point)[at] / before.move[at]
    decrease = (before.objective - here.objective) / before.decrement
    third = 6 * (taken - taken * taken / 2 - decrease) / (taken * taken * taken)
    return float(np.clip(1 - third * sqrt(here.decrement / before.decrement) / 2, 0.75, 1.5))


def aliased(null_space: Floats) -> Mask:
    """Which columns are linear combinations of earlier ones, from rows that span the null space."""
    left, is_aliased = np.linalg.qr(null_space.T)[0], np.zeros(null_space.shape[1], bool)
    for at in reversed(range(len(left))):
        if (loading := np.linalg.norm(left[at])) > NULL_LOADING:
            is_aliased[at] = True
            left -= np.outer(left @ left[at], left[at] / loading**2)
    return is_aliased


# In an unknown basis.

_AMPLE_STEPS = 30
_SEPARATED_CURVATURE = 1e-7  # of the rows that a step moves
_TRUST_RADIUS = 100  # as the root mean square of the changes in the rows' scores
_LONGEST_MOVE = 5e5  # as the root of their sum of squares; 50 such steps cannot overflow a score


class SeparationError(DataError):
    def __init__(self) -> None:
        super().__init__(
            "The columns separate the label perfectly in some rows, such as those of one category, "
            f"so a coefficient grows without end. Drop such a column, or {ADD_RIDGE}."
        )


class Quadratic(NamedTuple):
    """`constant + linear @ point + point @ hessian @ point / 2`."""

    constant: float
    linear: Floats
    hessian: Floats

    def value(self, point: Floats) -> float:
        return float(self.constant + (self.linear + self.hessian @ point / 2) @ point)

    def gradient(self, point: Floats) -> Floats:
        return self.linear + self.hessian @ point


@dataclass(frozen=True)
class QuadraticStep(Step):
    loss: Quadratic  # the second-order expansion at the point, without the penalty
    gradient: Floats  # with the penalty


@dataclass(frozen=True)
class Ridge:
    """The penalty `b @ matrix @ b / 2`. The columns of `free` span the directions that are fitted,
    and those of `null_space` the ones that collinearity leaves undetermined."""

    matrix: Floats
    free: Floats
    null_space: Floats

    @classmethod
    def of(cls, matrix: Floats, gram: Floats, is_free: Mask) -> Self:
        values, vectors = np.linalg.eigh((gram + matrix)[np.ix_(is_free, is_free)])
        directions = np.zeros((len(gram), len(values)))
        directions[is_free] = vectors
        is_null = values <= COLLINEAR * np.abs(gram).max()
        return cls(matrix, directions[:, ~is_null], directions[:, is_null])

    def inverse_hessian(self, loss: Quadratic) -> Floats:
        values, vectors = np.linalg.eigh(self.free.T @ (loss.hessian + self.matrix) @ self.free)
        root = self.free @ vectors / np.sqrt(np.maximum(values, 1e-14 * values[-1] + 1e-300))
        return root @ root.T

    def step(self, loss: Quadratic, point: Floats) -> QuadraticStep:
        objective = loss.value(point) + float(point @ self.matrix @ point) / 2
        gradient = loss.gradient(point) + self.matrix @ point
        move = -self.inverse_hessian(loss) @ gradient
        return QuadraticStep(point, objective, move, -float(gradient @ move), loss, gradient)


class Minimum(NamedTuple):
    point: Floats
    loss: Quadratic  # the last expansion
    diverging: Floats  # columns that span the directions in which the estimate is infinite


class InvariantSearch(LineSearch[QuadraticStep, Minimum]):
    """Measures a move by the change in the rows' scores, through the weighted `gram` matrix, and
    so takes the same steps in any basis. It tries one point a round, since each costs a pass over
    secret-shared rows. Raises SeparationError unless only a category's rows are separated."""

    def __init__(self, ridge: Ridge, gram: Floats, mean_weight: float, max_steps: int) -> None:
        self._ridge, self._gram, self._mean_weight = ridge, gram, mean_weight
        self._is_penalised, self._max_steps = bool(ridge.matrix.any()), max_steps
        self._last_decrement = np.inf  # NaN if it says nothing of the rate of convergence
        self._unreliable_steps = 0  # still to come, after an extrapolation
        self._slope = 0.0  # of the objective at the iterate, along the move that is being tried

    def result(self, here: QuadraticStep, before: QuadraticStep | None) -> Minimum | None:
        if self._unreliable_steps:
            self._unreliable_steps, self._last_decrement = self._unreliable_steps - 1, np.nan
        (decrement, movement), last = self._sizes(here), self._last_decrement
        # Under separation the loss levels out too, but only linearly, and the scores keep moving.
        if movement < 1e-3 or (decrement < 1e-4 and (self._is_penalised or decrement < last / 100)):
            return Minimum(here.point + here.move, here.loss, self._gram[:, :0])
        is_flat = last / 10 < decrement < min(_SEPARATED_CURVATURE * movement, 1e-2)
        if self._is_penalised or not is_flat:
            return None
        if not self._is_steady(here) or not (diverging := self._without_curvature(here.loss)).size:
            raise SeparationError
        steps = _steps_past_half_a_case(decrement)
        return Minimum(here.point - steps * here.move, here.loss, diverging)

    def moves(self, here: QuadraticStep, before: QuadraticStep | None) -> list[Floats]:
        (decrement, movement), move, self._slope = self._sizes(here), here.move, -here.decrement
        if self._is_steady(here) and decrement < 1e-2:
            length = np.log(decrement / movement / _SEPARATED_CURVATURE) - 1.5
            if length > 3:  # many such steps in one
                move, self._unreliable_steps = self._scaled(move, length), 2
        # Where rows have lost their curvature, a step is far too long. But a code such as 99999
        # among small values does need great scores, so a step may double them.
        usual, gram = _TRUST_RADIUS**2 * np.abs(self._gram).max(), self._gram
        radius = max(usual, here.point @ gram @ here.point) / self._mean_weight
        self._last_decrement = decrement
        length = float(np.sqrt(min(movement, radius, _LONGEST_MOVE**2) / movement))
        return [self._scaled(move, length)]

    def tolerance(self, trial: QuadraticStep) -> float:
        return 1e-3 * self._mean_weight + 1e-7 * abs(trial.loss.constant)

    def backtrack(
        self, here: QuadraticStep, moves: list[Floats], trial: QuadraticStep | None
    ) -> list[Floats]:
        """To where the tangents at the move's ends meet. Outliers make the loss nearly that V."""
        assert trial
        far_slope = float(trial.gradient @ moves[0])
        gap = here.objective - trial.objective + far_slope
        length = np.clip(gap / max(far_slope - self._slope, 1e-300), 1e-4, 0.4)
        return [self._scaled(moves[0], length)]

    def out_of_rounds(
        self, here: QuadraticStep, before: QuadraticStep | None, is_new: bool
    ) -> Minimum:
        if is_new and (result := self.result(here, before)):
            return result
        is_level = self._sizes(here)[0] < 1
        if is_level and self._max_steps > _AMPLE_STEPS and not self._is_penalised:
            raise SeparationError  # the moving rows' curvature was rounded away before it showed
        raise DataError(f"The fit did not settle in {self._max_steps} steps. Try to {ADD_RIDGE}.")

    def _sizes(self, step: Step) -> tuple[float, float]:
        """The decrement, and the sum of the scores' squared changes, for a mean weight of 1."""
        movement = float(step.move @ self._gram @ step.move)
        return step.decrement / self._mean_weight, movement / self._mean_weight

    def _is_steady(self, step: Step) -> bool:
        """A separated category's scores move by 1 a step, which divides the decrement by e."""
        decrement, movement = self._sizes(step)
        is_short = movement * self._mean_weight < np.abs(self._gram).max()
        return bool(is_short and 0.3 < decrement / self._last_decrement < 0.45)

    def _without_curvature(self, loss: Quadratic) -> Floats:
        """Directions that move only rows with next to no curvature."""
        free = self._ridge.free
        values, vectors = np.linalg.eigh(free.T @ loss.hessian @ free)
        directions = free @ vectors
        return directions[:, values < 1e-6 * (self._gram @ directions * directions).sum(axis=0)]

    def _scaled(self, move: Floats, length: float) -> Floats:
        self._slope *= length
        return move * length


def _steps_past_half_a_case(decrement: float) -> float:
    """A diverging coefficient is taken back to where its rows expect half a case of the outcome
    that they lack. The decrement is what they expect now, and each step has divided it by e."""
    return log(0.5 / decrement)


# In a new unknown basis at every step.

Verdict = Literal["go on", "settled", "cut short", "separated"]
_RESOLVED = 100  # times the resolution: the least eigenvalue that gives a standard error
_MAX_TRAVEL = 2.0**16  # the sum of all the moves' lengths, which bounds the scores


class _Sizes(NamedTuple):
    """Of a Newton step, for a mean weight of 1."""

    decrement: float
    movement: float  # about the sum of the scores' squared changes
    slow: float  # the part of the decrement in the directions of long moves


class BasisFreeSearch:
    """Newton's method for a party that sees each Hessian and gradient in another basis, and never
    the point. It compares only lengths between steps. The columns must be about orthonormal.

    The objective and its derivatives come in one unit, of which `scale` make the log-likelihood
    for a mean weight of 1. Rounding may move an eigenvalue by `resolution`, the objective by
    `tolerance`, and the decrement, times `scale`, by `noise`.
    """

    def __init__(
        self,
        n_rows: int,
        scale: float,
        resolution: float,
        tolerance: float,
        noise: float,
        is_penalised: bool,
    ) -> None:
        self._n_rows, self._scale, self._resolution = n_rows, scale, resolution
        self._tolerance, self._noise, self._is_penalised = tolerance, noise, is_penalised
        self._history: list[_Sizes] = []  # since the last move that was not a whole Newton step
        self.objective, self._travelled = 0.0, 0.0

    @property
    def move(self) -> Floats:
        """The next to try, in the basis of the last `expand`."""
        return self._move * self._length

    def null_space(self, hessian: Floats) -> Floats:
        values, vectors = np.linalg.eigh(hessian)
        return vectors[:, values <= _RESOLVED * self._resolution + COLLINEAR * values[-1]]

    def expand(self, hessian: Floats, gradient: Floats) -> None:
        values, self._vectors = np.linalg.eigh(hessian)
        self._values = np.maximum(values, self._resolution)
        along = -gradient @ self._vectors / self._values
        self._move, self._length = self._vectors @ along, 1.0
        self._is_long, parts = along**2 * self._n_rows > 0.01, along**2 * self._values
        self.decrement, movement = float(parts.sum()), float(along @ along) * self._n_rows
        slow = float(parts[self._is_long].sum())
        self._history.append(_Sizes(self.decrement * self._scale, movement, slow * self._scale))

    def verdict(self) -> Verdict:
        """After `expand`. Unless it is "separated", `move` is the next move or the last."""
        decrement, movement, slow = self._history[-1]
        if self._is_settled():
            return "settled"
        # Under separation the loss levels out too, but only linearly, and the scores keep moving.
        rates = [b.slow / a.slow for a, b in pairwise(self._history[-3:]) if a.slow]
        is_linear = len(rates) == 2 and min(rates) > 0.1 and not self._is_penalised
        is_short = movement < 2 * self._n_rows
        is_steady = is_linear and is_short and all(0.3 < rate < 0.45 for rate in rates)
        curvature = max(
            _SEPARATED_CURVATURE, _RESOLVED * self._resolution * self._scale / self._n_rows
        )
        flat = min(max(curvature * movement, 1e-6), 1e-2)
        if is_steady and slow < flat:
            self._length = -_steps_past_half_a_case(slow)
            return "cut short"
        if is_linear and not is_short and slow < flat:
            return "separated"
        if is_steady and decrement < 0.1 and (length := log(slow / flat) - 1.5) > 3:
            self._take(length)  # many such steps in one
        radius = min(max(_TRUST_RADIUS, self._travelled), _MAX_TRAVEL - self._travelled)
        if (size := float(np.linalg.norm(self.move))) > radius:
            self._take(self._length * radius / size)
        return "go on"

    def accepts(self, objective: float) -> bool:
        """The objective after `move`. If it has risen, `move` shrinks towards a parabola's foot."""
        rise, expected = objective - self.objective, self.decrement * self._length
        if rise > self._tolerance:
            self._take(self._length * float(np.clip(expected / (rise + expected) / 2, 0.1, 0.5)))
            return False
        self.objective = objective
        self._travelled += float(np.linalg.norm(self.move))
        return True

    def out_of_steps(self, max_steps: int) -> Verdict:
        is_level = self.decrement * self._scale < 1
        if is_level and max_steps > _AMPLE_STEPS and not self._is_penalised:
            return "separated"  # the moving rows' curvature was rounded away before it showed
        raise DataError(f"The fit did not settle in {max_steps} steps. Try to {ADD_RIDGE}.")

    def inverse_and_diverging(self, is_cut_short: bool) -> tuple[Floats, Floats]:
        """The last Hessian's inverse without any diverging directions, and their projection."""
        diverges = self._is_long & is_cut_short
        finite, values = self._vectors[:, ~diverges], self._values[~diverges]
        if values.min(initial=np.inf) < _RESOLVED * self._resolution:
            raise DataError(
                "The columns are too nearly collinear, or too nearly settle the label, for the "
                f"precision of the fit. Drop columns, or {ADD_RIDGE}."
            )
        return finite / values @ finite.T, self._vectors[:, diverges] @ self._vectors[:, diverges].T

    def _is_settled(self) -> bool:
        """Whether the Hessian is that of the optimum, to three or four digits."""
        *earlier, now = self._history
        if now.movement < 2e-5 or (now.movement < 0.1 and now.decrement < 2e-7):
            return True
        if not earlier:
            return False
        last = earlier[-1]
        is_stagnant = now.movement > last.movement / 2 and now.slow >= last.slow / 2
        return last.movement < 2e-3 or (is_stagnant and now.decrement < self._noise)

    def _take(self, length: float) -> None:
        self._length, self._history = length, []
