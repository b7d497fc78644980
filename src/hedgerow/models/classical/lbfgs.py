"""Minimising a penalised loss from its gradients alone."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.solvers import Fit, Problem

_MEMORY = 30
_FLAT = 1e-5  # a slope for each standard error, roughly


def limited_memory(
    evaluate: Callable[[Sequence[Floats]], list[Sums]],
    problem: Problem,
    curvatures: Floats,
    max_rounds: int,
    tol: float = 1e-14,
    slack: float = 0.0,
) -> Fit:
    """Orthant-wise L-BFGS (Andrew and Gao, 2007). `curvatures` guess the Hessian's diagonal.

    Losses that are noisy, by up to `slack`, only veto a step. Gains then come from gradients.
    Each site runs this on the same totals and must reach the same bits, so it uses no BLAS.
    """
    scales = problem.is_free / (curvatures + problem.l2)
    pairs: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)
    point, none, is_kinked = problem.start, np.zeros_like(problem.is_free), problem.l1 > 0
    (sums,), rounds, n_stalls = evaluate([point]), 1, 0
    objective, gradient = sums.loss + problem.penalty(point), sums.gradient + problem.slopes(point)
    least = objective
    while np.isfinite(objective):
        least = min(least, objective)
        shrunk = np.sign(gradient) * np.maximum(np.abs(gradient) - problem.l1, 0)
        slopes = np.where(point != 0, gradient + problem.l1 * np.sign(point), shrunk)
        if (slopes * slopes * scales).max() < _FLAT**2 or n_stalls == (5 if slack else 2):
            return Fit(point, sums.loss, True, none)
        signs = np.where(point != 0, np.sign(point), -np.sign(slopes))
        moves = problem.is_free & ((signs != 0) | ~is_kinked)
        step = -_times_inverse(slopes * moves, [(s * moves, y * moves) for s, y in pairs], scales)
        while True:
            if (rounds := rounds + 1) > max_rounds:
                return Fit(point, sums.loss, False, none)
            trial = np.where(is_kinked & ((point + step) * signs < 0), 0.0, point + step)
            (found,), expected = evaluate([trial]), -_dot(slopes, trial - point)
            gain = objective - found.loss - problem.penalty(trial)
            if slack and objective - gain < least + slack:
                rise = _dot(sums.gradient + found.gradient, trial - point) / 2
                gain = problem.penalty(point) - problem.penalty(trial) - rise
            small = tol * max(abs(objective), 1)
            if gain >= max(expected, 0) / 1e4 or -_dot(slopes, step) < small:
                break
            step *= np.clip(expected / 2 / (expected - gain), 0.1, 0.5) if expected > 0 else 0.25
        if not np.isfinite(gain):
            break
        n_stalls = n_stalls + 1 if gain < small else 0
        earlier, gradient = gradient, found.gradient + problem.slopes(trial)
        pairs.append((trial - point, gradient - earlier))
        if n_stalls and slack:  # short steps show only noise, which keeps the next ones short
            pairs = deque(list(pairs)[:-2], _MEMORY)
        point, sums, objective = trial, found, found.loss + problem.penalty(trial)
    return Fit(point, sums.loss, False, none)


def _times_inverse(slopes: Floats, pairs: list[tuple[Floats, Floats]], scales: Floats) -> Floats:
    """The two-loop recursion, over steps and the changes of gradient that they brought."""
    curved = [(s, y, sy) for s, y in pairs if (sy := _dot(s, y)) > 1e-10 * _dot(y * scales, y)]
    shares = []
    for s, y, sy in reversed(curved):
        shares.append(_dot(s, slopes) / sy)
        slopes = slopes - shares[-1] * y
    result = slopes * scales
    if curved:
        _, y, sy = curved[-1]
        result *= sy / _dot(y * scales, y)
    for (s, y, sy), share in zip(curved, reversed(shares), strict=True):
        result += (share - _dot(y, result) / sy) * s
    return result


def _dot(left: Floats, right: Floats) -> float:
    return float((left * right).sum())
