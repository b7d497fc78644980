"""Rule 4: nobody sees a Hessian. Any loss that is a sum over sites is minimised in a secret basis.

The sites keep the point. For each Newton step they draw a fresh matrix M and sum M'HM and M'g.
The coordinator solves without knowing M or the point, and the sites turn the step back.

Sites must take the same decisions on any hardware, so what they carry from step to step is
computed without BLAS, and M is rounded to a grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta

from hedgerow.crypto.keystream import Keystream
from hedgerow.disclosure import shares
from hedgerow.disclosure.blur import Blur
from hedgerow.errors import ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.float_sums import LIMIT, as_floats, float_form, float_part
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.pipe import MAX_MESSAGE_BYTES
from hedgerow.federation.secure_sum import Integers
from hedgerow.models.classical.likelihood import Sums
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.classical.solvers import (
    MAX_NEWTON_SIZE,
    MOST_POINTS,
    NEARLY_THERE,
    Problem,
    Step,
)

Result = TypeVar("Result", bound=Message)
Loss = Callable[[Floats, bool], Sums]  # a site's part at a point, with its Hessian if asked
_STRETCH = 3  # M's singular values lie within this factor of 1, which blurs the spectrum
_GRID = 1 << 10
_SINGULAR = 5e-13  # an eigenvalue, as a share of the trace
_RESOLVED = 1e-15  # as a share of the largest
_CHECKPOINT_ROUNDS = 25
MOST_RATIO_CELLS = 1 << 22


class Solve(Message):
    """The sites' request for a step, from the best of the points whose sums follow."""

    size: Annotated[int, Meta(ge=1, le=MAX_NEWTON_SIZE)]
    n_points: Annotated[int, Meta(ge=1, le=MOST_POINTS)]
    finds_null_space: bool


class Invert(Message):
    """For shares of the last Hessian's inverse, with no eigenvalue below `least`."""

    least: Annotated[float, Meta(ge=0)]


class Divide(Message):
    """For a weighted sum of ratios, whose disguised terms follow."""

    n_terms: Annotated[int, Meta(ge=1, le=1 << 20)]
    width: Annotated[int, Meta(ge=1, le=MOST_RATIO_CELLS)]


class Divided(Message):
    total: Array  # empty if a term overflowed


class Reached(Message):
    """A round of a first-order fit. Unless the floor binds, some have a point to resume from."""

    point: tuple[float, ...] = ()


class Request(Message):
    wanted: Solve | Invert | Divide | Reached | None


class Solved(Message):
    """In the basis of the point that was best. If every point overflowed, `best` is None."""

    best: int | None
    objective: float
    step: Array
    decrement: float
    flattest: Array  # if asked, a row for each eigenvalue that may be singular, and its vector


@dataclass(frozen=True)
class _Basis:
    """M, and secret factors for the loss and the gradient."""

    matrix: Floats
    gradient_factor: float
    loss_factor: float

    @classmethod
    def draw(cls, stream: Keystream, size: int, count: int) -> list["_Basis"]:
        """The coordinator compares the points' losses, so those share a factor."""
        loss_factor = _factor(stream)
        return [cls(random_basis(stream, size), _factor(stream), loss_factor) for _ in range(count)]

    def turned(self, sums: Sums, is_free: Array) -> Floats:
        assert sums.hessian is not None
        hessian = self.matrix.T @ sums.hessian[np.ix_(is_free, is_free)] @ self.matrix
        gradient = sums.gradient[is_free] @ self.matrix * self.gradient_factor
        return np.concatenate([[sums.loss * self.loss_factor], gradient, hessian[_lower(is_free)]])


class Pool:
    """A site's handle on the loss over all sites. The coordinator is in `assist`."""

    def __init__(
        self,
        coordinator: SiteChannel,
        loss: Loss,
        plain: Loss | None = None,
        blur: Blur | None = None,
    ) -> None:
        """Collinearity is judged on the `plain` loss, if there is one. It has no offsets, which
        could put all the curvature on a few rows."""
        self._blur = blur
        self._before: Floats | None = None  # of the last step, once the start is left
        self._coordinator, self._loss, self._plain = coordinator, loss, plain
        self._last: tuple[Floats, Array] | None = None  # the basis, and which parameters it spans
        self._rounds = 0

    def step(self, problem: Problem, points: Sequence[Floats]) -> Step | None:
        return self._solve(self._loss, problem, points, False)[0]

    def first_step(self, problem: Problem) -> tuple[Step | None, Floats]:
        """With the Hessian's null space, as rows. Whether a direction is in it is settled in the
        sites' own basis, so that it does not depend on the draw."""
        loss = self._plain or self._loss
        step, flattest = self._solve(loss, problem, [problem.start], True)
        null_space = flattest[:, 1:]
        if len(flattest):
            hessian = loss(problem.start, True).hessian
            assert hessian is not None
            (trace,) = self.total(np.array([np.diag(hessian)[problem.is_free].sum()]))
            axes, triangle = np.linalg.qr(null_space.T)
            back = np.linalg.inv(triangle)
            values, vectors = np.linalg.eigh(back.T * flattest[:, 0] @ back)
            null_space = (axes @ vectors).T[values <= _SINGULAR * trace]
        return None if self._plain or len(null_space) else step, null_space

    def slopes(self, point: Floats) -> Sums:
        self._rounds += 1
        is_due = self._rounds % _CHECKPOINT_ROUNDS == 0 and not self._coordinator.floor.binds
        self._ask(Reached(tuple(point.round(3).tolist()) if is_due else ()))
        with np.errstate(all="ignore"):
            own = self._loss(point, False)
            loss, gradient = self._blur.gradient(point, *own[:2]) if self._blur else own[:2]
        part = self._flagged(np.append(loss, gradient)[None])
        (totals,) = as_floats(self._coordinator.hidden_total(part)[0])
        return Sums(np.inf if totals[0] else totals[1], totals[2:], None)

    def total(self, values: Floats) -> Floats:
        return as_floats(self._coordinator.hidden_total(float_part(values))[0])

    def ratios(self, weights: Floats, sums: Floats, rest: Floats) -> Floats | None:
        """`rest + weights @ (sums[:, 1:] / sums[:, :1])`, of all three's totals over the sites.

        Nobody learns a term. The coordinator divides them in a secret order, under secret factors
        and with a large secret vector added to each ratio. The sites take those vectors off again.
        """
        stream, (n_terms, width) = Keystream(self._coordinator.common_key()), sums[:, 1:].shape
        order, below, factor, size = stream.uniform(4, n_terms, 1)
        below, factor = 2 ** (16 * below - 24), 2 ** (16 * factor - 8)
        masks = (stream.uniform(n_terms, width) - 0.5) * 2 ** (9 + 6 * size)
        pad = (stream.uniform(width) - 0.5) * 2**20
        with np.errstate(all="ignore"):
            above = (sums[:, 1:] + sums[:, :1] * masks) * (below / factor)
            terms = np.hstack([weights[:, None] * factor, sums[:, :1] * below, above])
        last = rest - weights @ masks + self._coordinator.once(pad / len(self._coordinator.names))
        part = self._flagged(np.append(terms[order.argsort(axis=None)], last)[None])
        self._ask(Divide(n_terms, width))
        self._coordinator.contribute(part)
        total = self._coordinator.receive(Divided, limit=MAX_MESSAGE_BYTES).total
        require(total.dtype == np.float64 and (np.abs(total) < 1e100).all(), "a bad sum of ratios")
        return expect(total, np.float64, width) - pad if total.size else None

    def variances(self, contrasts: Floats, least: float = 0.0) -> Floats:
        """Of each parameter and then of each contrast, at the point of the last step. They are
        exact: give the coordinator only `four_digits` of what is made from them."""
        assert self._last
        matrix, is_free = self._last
        self._ask(Invert(least))
        whole = np.rint(matrix * _GRID).astype(np.int64)
        units = np.ldexp(1.0, np.frexp(np.abs(contrasts).max(axis=1, initial=0))[1] - 36)
        mixed = np.rint(contrasts[:, is_free] / units[:, None]).astype(np.int64) @ whole
        forms = shares.quadratic_forms(self._coordinator, [whole, mixed]) / _GRID**2
        variances = np.zeros(len(is_free))
        variances[is_free] = forms[: len(whole)]
        return np.append(variances, forms[len(whole) :] * units**2)

    def conclude(self, result: Message) -> None:
        conclude(self._coordinator, result)

    def _ask(self, wanted: Solve | Invert | Divide | Reached) -> None:
        self._coordinator.conclude(Request(wanted))

    def _solve(
        self, loss: Loss, problem: Problem, points: Sequence[Floats], finds_null_space: bool
    ) -> tuple[Step | None, Floats]:
        is_free, size = problem.is_free, int(problem.is_free.sum())
        bases = _Basis.draw(Keystream(self._coordinator.common_key()), size, len(points))
        with np.errstate(all="ignore"):
            rows = [
                basis.turned(self._penalised(loss(point, True), problem, point), is_free)
                for basis, point in zip(bases, points, strict=True)
            ]
        part = self._flagged(np.array(rows))
        self._ask(Solve(size, len(points), finds_null_space))
        self._coordinator.contribute(part)
        solved = self._coordinator.receive(Solved, limit=MAX_MESSAGE_BYTES)
        if solved.best is None:
            return None, np.empty((0, 1 + len(is_free)))
        require(0 <= solved.best < len(points) and solved.flattest.ndim == 2, "a bad step")
        turned = expect(solved.step, np.float64, size)
        flat = expect(solved.flattest, np.float64, min(len(solved.flattest), size), 1 + size)
        figures = [solved.objective, solved.decrement, *turned, np.abs(flat).max(initial=0)]
        require((np.abs(figures) < 1e100).all() and solved.decrement >= 0, "a bad step")
        basis = bases[solved.best]
        self._last = basis.matrix, is_free
        move, directions = np.zeros(len(is_free)), np.zeros((len(flat), len(is_free)))
        move[is_free] = (basis.matrix * turned).sum(axis=1) / basis.gradient_factor
        directions[:, is_free] = flat[:, 1:] @ basis.matrix.T
        require(np.allclose(flat[:, 1:] @ flat[:, 1:].T, np.eye(len(flat))), "a bad step")
        objective = solved.objective / basis.loss_factor
        decrement = solved.decrement / basis.gradient_factor**2
        step = Step(points[solved.best], objective, move, decrement)
        is_early, is_there = self._before is None, decrement < NEARLY_THERE
        if is_there or step.point is not problem.start:
            self._before = step.point
        if self._blur and is_early and is_there:  # standard errors need the Hessian without noise
            return self._solve(loss, problem, [step.point], finds_null_space)
        return step, np.column_stack([flat[:, 0], directions])

    def _penalised(self, own: Sums, problem: Problem, point: Floats) -> Sums:
        assert own.hessian is not None
        hessian = own.hessian
        if self._blur and not problem.is_quadratic:
            hessian = self._blur.hessian(hessian, point, self._before)
        (share,) = self._coordinator.once(np.array([1 / len(self._coordinator.names)]))
        return Sums(
            own.loss + share * problem.penalty(point),
            own.gradient + share * problem.slopes(point),
            hessian + share * (np.diag(problem.l2) - np.outer(problem.bend, problem.bend)),
        )

    def _flagged(self, rows: Floats) -> tuple[Integers, Array]:
        """A step that is too long may overflow. That point then has a flag in place of its sums."""
        overflows = self._coordinator.anywhere(~(np.abs(rows).max(axis=1) < LIMIT))
        rows[overflows] = 0
        return float_part(np.column_stack([self._coordinator.once(overflows), rows]))


def conclude(coordinator: SiteChannel, result: Message) -> None:
    """End the coordinator's `assist`."""
    coordinator.conclude(Request(None))
    coordinator.conclude(result)


def assist(
    sites: CoordinatorChannel,
    kind: type[Result],
    most_rounds: int,
    on_round: Callable[[Solve | Reached], None],
) -> Result:
    """The coordinator's side: solve for the sites, and carry their hidden sums, until they have
    a result."""
    invert: Callable[[float], Floats] | None = None
    for _ in range(most_rounds):
        match wanted := sites.conclusion(Request).wanted:
            case Solve():
                solved, invert = _solved(sites, wanted)
                sites.broadcast(solved)
                on_round(wanted)
            case Invert(least):
                require(invert, "there is no Hessian to invert")
                assert invert
                shares.deal(sites, invert(least))
            case Divide():
                sites.broadcast(_divided(sites, wanted))
            case Reached():
                on_round(wanted)
            case _:
                return sites.conclusion(kind)
    raise ProtocolError("The sites have taken more rounds than the job has.")


def random_basis(stream: Keystream, size: int) -> Floats:
    """Two uniform rotations, with random stretches between them."""
    stretches = _STRETCH ** (2 * stream.uniform(size) - 1)
    return np.rint(stream.rotation(size) * stretches @ stream.rotation(size) * _GRID) / _GRID


def four_digits(values: Floats) -> Floats:
    return np.array([float(f"{value:.3e}") for value in values.ravel()]).reshape(values.shape)


def _solved(
    sites: CoordinatorChannel, wanted: Solve
) -> tuple[Solved, Callable[[float], Floats] | None]:
    size = wanted.size
    rows = as_floats(sites.total(float_form(wanted.n_points, 2 + size * (size + 3) // 2))[0])
    best = int(np.argmin(np.where(rows[:, 0], np.inf, rows[:, 1])))
    if rows[best, 0]:
        return Solved(None, 0.0, np.empty(0), 0.0, np.empty(0)), None
    gradient, hessian = rows[best, 2 : 2 + size], np.zeros((size, size))
    hessian[np.tri(size, dtype=bool)] = rows[best, 2 + size :]
    values, vectors = np.linalg.eigh(hessian)
    largest = max(values[-1], 1e-30)
    is_flat = (values <= _SINGULAR * _STRETCH**4 * values.sum()) & wanted.finds_null_space
    flattest = np.column_stack([values, vectors.T])[is_flat]
    values, along = np.maximum(values, _RESOLVED * largest), gradient @ vectors
    step, decrement = -vectors @ (along / values), float(along @ (along / values))
    solved = Solved(best, float(rows[best, 1]), step, decrement, flattest)
    return solved, partial(_inverse, values, vectors)


def _divided(sites: CoordinatorChannel, wanted: Divide) -> Divided:
    n_cells = wanted.n_terms * (2 + wanted.width)
    require(n_cells <= MOST_RATIO_CELLS, "there are too many ratios")
    (sums,) = as_floats(sites.total(float_form(1, 1 + n_cells + wanted.width))[0])
    terms = sums[1 : 1 + n_cells].reshape(wanted.n_terms, -1)
    terms = terms[terms[:, 1] > 0]
    total = sums[1 + n_cells :] + terms[:, 0] / terms[:, 1] @ terms[:, 2:]
    return Divided(np.empty(0) if sums[0] else total)


def _inverse(values: Floats, vectors: Floats, least: float) -> Floats:
    return vectors / np.maximum(values, least) @ vectors.T


def _lower(is_free: Array) -> Array:
    return np.tri(int(is_free.sum()), dtype=bool)


def _factor(stream: Keystream) -> float:
    fraction, power = stream.uniform(2)
    return float(np.ldexp(1 + fraction, int(power * 16) - 8))
