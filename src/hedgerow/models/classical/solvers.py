"""Newton's method for parties that see its steps, and never a gradient or a Hessian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import e, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.classical.matrix import Floats

Mask = NDArray[np.bool_]
MAX_NEWTON_SIZE = 2000  # parameters
MOST_POINTS = 3
INVOLVED = 1e-5  # a column's least share in a combination of columns that is 0
NEARLY_THERE = 1e-4  # a decrement; no fit ends at a greater one, unless rows separate
_SHORT = 2e-6  # a step over which the standard errors keep their digits
_ENDLESS = 0.01  # a step that is too long for a finite coefficient, once the loss is flat


@dataclass(frozen=True)
class Problem:
    """Each field has an entry for each coefficient."""

    start: Floats
    is_free: Mask  # the others stay at their start
    l1: Floats
    l2: Floats
    is_quadratic: bool = False  # so that no coefficient can be infinite
    # The loss gains tilt . point - (bend . (point - start))**2 / 2.
    tilt: Floats | float = 0.0
    bend: Floats | float = 0.0

    def penalty(self, point: Floats) -> float:
        terms = self.l1 * np.abs(point) + self.l2 * point * point / 2 + self.tilt * point
        return float(terms.sum() - (self.bend * (point - self.start)).sum() ** 2 / 2)

    def slopes(self, point: Floats) -> Floats:
        """Of the penalty, without `l1`."""
        return self.l2 * point + self.tilt - self.bend * (self.bend * (point - self.start)).sum()


@dataclass(frozen=True)
class Fit:
    point: Floats
    loss: float  # without the penalty
    has_converged: bool
    diverges: Mask  # coefficients that have no finite best value
    has_errors: bool = False  # whether the last Hessian gives standard errors


class Step(NamedTuple):
    point: Floats
    objective: float
    move: Floats  # to the least of the quadratic that the derivatives there describe
    decrement: float  # the move's squared length, in standard errors


def newton(
    step_from: Callable[[Sequence[Floats]], Step | None],
    problem: Problem,
    here: Step,
    max_rounds: int,
    hedges: bool,
) -> Fit:
    """`step_from` gives the step from the best of some points, unless they all overflow. A fit
    that `hedges` tries other steps beside a doubtful one: more work for fewer rounds."""
    before, shrink, is_penalised = None, 1.0, bool(problem.l2.any())
    flat = 1e-6 * max(1, abs(here.objective) / 1e4)  # a smaller curvature is lost in rounding
    none, noise = np.zeros_like(problem.is_free), 1e-12 * (abs(here.objective) + 1)
    for _ in range(max_rounds):
        length, end = np.abs(here.move).max(), here.point + here.move
        loss = here.objective - here.decrement / 2 - problem.penalty(end)
        if before and here.decrement < flat and not is_penalised and _persists(here, before):
            if problem.is_quadratic:  # the moves are rounding errors, of nearly collinear columns
                return Fit(end, loss, True, none, True)
            diverges = np.abs(here.move) > _ENDLESS * min(length, 1)
            if np.abs(here.move[~diverges]).max(initial=0) < _SHORT or here.decrement < flat / 30:
                return Fit(_cut_short(here, diverges), loss, True, diverges, True)
        elif here.decrement < 1e-14 or (length < _SHORT and here.decrement < NEARLY_THERE):
            return Fit(end, loss, True, none, not is_penalised)
        if shrink < 1:
            moves = [here.move * shrink / k for k in (1, 4, 16)]
        else:
            moves = _moves(here, before, hedges, 0 if is_penalised else flat)
        best = step_from([here.point + move for move in moves])
        if best is None or best.objective > here.objective + noise:
            shrink /= 4 if shrink == 1 else 64
        else:
            here, before, shrink = best, here, 1.0
    is_running = before and here.decrement < 1 and not is_penalised and _persists(here, before)
    diverges = np.abs(here.move) > _ENDLESS if is_running else none
    return Fit(here.point, here.objective - problem.penalty(here.point), False, diverges)


def repeats(null_space: Floats) -> Mask:
    """Which columns are combinations of earlier ones, from rows that span all such relations."""
    left, is_repeat = np.linalg.qr(null_space.T)[0], np.zeros(null_space.shape[1], bool)
    for at in reversed(range(len(left))):
        if (share := np.linalg.norm(left[at])) > INVOLVED:
            is_repeat[at] = True
            left -= np.outer(left @ left[at], left[at] / share**2)
    return is_repeat


def _persists(here: Step, before: Step) -> bool:
    """Where rows separate, each step changes their scores by about 1, for ever."""
    return bool(np.abs(here.move).max() > max(np.abs(before.move).max() / 2, _ENDLESS))


def _moves(here: Step, before: Step | None, hedges: bool, flat: float) -> list[Floats]:
    move = here.move
    if before is None:  # outliers and rare classes make the first step too long
        return [move, move / 2, move / 5] if hedges and here.decrement > 1 else [move]
    kept = here.decrement / before.decrement
    if flat and 5 * flat < here.decrement < 3 and 0.2 < kept < 0.6 and _persists(here, before):
        # Leap along the part of the step that does not fade, to where those rows no longer count.
        lasting = move - (before.move - move) / (e - 1)
        length = round(log(here.decrement / flat)) - 2
        return [move, move + length * lasting, move + min(length / 2, 3) * move]
    if hedges and here.decrement > 100 and kept > 0.2:  # far from quadratic still
        return [move, move / 2, move / 4]
    return [move * _stretch(here, before)] if here.decrement > 1 and kept < 0.5 else [move]


def _stretch(here: Step, before: Step) -> float:
    """Expect the curvature to keep changing as the last step's gain shows that it did."""
    at = np.abs(before.move).argmax()
    share = (here.point - before.point)[at] / before.move[at]
    gain = (before.objective - here.objective) / before.decrement
    rate = 6 * (share - share * share / 2 - gain) / (share * share * share)
    return float(np.clip(1 - rate * sqrt(here.decrement / before.decrement) / 2, 0.75, 1.5))


def _cut_short(here: Step, diverges: Mask) -> Floats:
    """Back to where the separated rows expect about half a case of what they lack. The decrement
    is what they expect now, and each step divides it by e."""
    steps = round(log(0.5 / max(here.decrement, 1e-15)))
    return here.point + np.where(diverges, -steps * here.move, here.move)
