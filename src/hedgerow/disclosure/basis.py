"""Rule 4: nobody sees a Hessian. A loss that is a sum over sites is minimised in a secret basis.

The sites keep the point. For each Newton step they draw a fresh matrix M, and securely aggregate
M'HM and M'g. The coordinator solves that system without knowing M or the point, and the sites
multiply the solution by M. The sites drive the protocol through a `JointObjective`, and the
coordinator serves their requests in `assist`. Each request's two sides stand together below.

Sites must take the same decisions on any hardware, so what they carry from step to step is
computed without BLAS, and M is rounded to a grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.crypto.keystream import KEY_BYTES, Keystream, fresh_key
from hedgerow.disclosure.blur import GradientNoise
from hedgerow.errors import DataError, ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.query import (
    FixedPoint,
    HiddenAggregator,
    Layout,
    Query,
    SecureAggregator,
    Sum,
    answer,
)
from hedgerow.federation.secure_sum import FLOAT_LIMIT, Reals
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.models.glm.newton import (
    MAX_NEWTON_SIZE,
    MAX_TRIAL_POINTS,
    NEAR_OPTIMUM,
    Mask,
    Problem,
    Step,
)

Result = TypeVar("Result", bound=Message)
LocalLoss = Callable[[Floats, bool], Derivatives]  # a site's, at a point; with the Hessian if asked
MAX_RATIO_CELLS = 1 << 22
_STRETCH = 3  # M's singular values lie within this factor of 1, which hides the spectrum
_GRID = 1 << 10  # of M's entries
_SINGULAR = 5e-13  # an eigenvalue, as a share of the trace
_RESOLVED = 1e-15  # as a share of the largest
_CHECKPOINT_ROUNDS = 25
_EAGER_SIZE = 100  # up to so many parameters, shares of the inverse come with every step


# Newton steps.


def random_basis(stream: Keystream, size: int) -> Floats:
    """U diag(s) V, for uniformly random orthogonal U and V, and log-uniform s."""
    stretches = _STRETCH ** (2 * stream.uniform(size) - 1)
    return np.rint(stream.rotation(size) * stretches @ stream.rotation(size) * _GRID) / _GRID


@dataclass(frozen=True)
class _Basis:
    """M, and secret factors for the gradient and the loss."""

    matrix: Floats
    gradient_factor: float
    loss_factor: float

    @classmethod
    def draw(cls, stream: Keystream, size: int, count: int) -> list["_Basis"]:
        """The coordinator compares the points' losses, so those share a factor."""

        def factor() -> float:
            fraction, power = stream.uniform(2)
            return float(np.ldexp(1 + fraction, int(power * 16) - 8))

        loss_factor = factor()
        return [cls(random_basis(stream, size), factor(), loss_factor) for _ in range(count)]

    def masked(self, own: Derivatives, is_free: Mask) -> Floats:
        """The loss, M'g, and the lower triangle of M'HM."""
        assert own.hessian is not None
        hessian = self.matrix.T @ own.hessian[np.ix_(is_free, is_free)] @ self.matrix
        gradient = own.gradient[is_free] @ self.matrix * self.gradient_factor
        return np.concatenate([[own.loss * self.loss_factor], gradient, hessian[_lower(hessian)]])

    def unmasked(self, solved: "Solved", point: Floats, is_free: Mask) -> Step:
        masked, move = expect(solved.step, np.float64, len(self.matrix)), np.zeros(len(is_free))
        figures = [solved.objective, solved.decrement, *masked]
        require((np.abs(figures) < 1e100).all() and solved.decrement >= 0, "a bad step")
        move[is_free] = (self.matrix * masked).sum(axis=1) / self.gradient_factor
        decrement = solved.decrement / self.gradient_factor**2
        return Step(point, solved.objective / self.loss_factor, move, decrement)


class Solved(Message):
    """In the basis of the point that was best. If every point overflowed, `best` is None."""

    best: int | None
    objective: float
    step: Array
    decrement: float
    flattest: Array  # if asked, a row for each eigenvalue that may be singular, and its vector


class _Eigen(NamedTuple):
    """Of M'HM."""

    values: Floats
    vectors: Floats

    def inverse(self, least: float) -> Floats:
        return self.vectors / np.maximum(self.values, least) @ self.vectors.T


class Solve(Query[Floats, tuple[Solved, _Eigen | None]]):
    """For the Newton step from the best of some points. A site adds a row for each point: an
    overflow flag, and then `_Basis.masked`."""

    size: Annotated[int, Meta(ge=1, le=MAX_NEWTON_SIZE)]
    n_points: Annotated[int, Meta(ge=1, le=MAX_TRIAL_POINTS)]
    finds_null_space: bool

    def layout(self) -> Layout:
        return FixedPoint((self.n_points, 2 + self.size * (self.size + 3) // 2))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> tuple[Solved, _Eigen | None]:
        best = int(np.argmin(np.where(totals[:, 0], np.inf, totals[:, 1])))
        (overflows, objective), gradient, triangle = np.split(totals[best], [2, 2 + self.size])
        if overflows:
            return Solved(None, 0.0, np.empty(0), 0.0, np.empty(0)), None
        values, vectors = np.linalg.eigh(_symmetric(triangle, self.size))
        is_flat = (values <= _SINGULAR * _STRETCH**4 * values.sum()) & self.finds_null_space
        flattest = np.column_stack([values, vectors.T])[is_flat]
        # A negative eigenvalue changes its sign, so that the step goes downhill.
        values = np.maximum(np.abs(values), _RESOLVED * max(values[-1], 1e-30))
        along = gradient @ vectors
        step, decrement = -vectors @ (along / values), float(along @ (along / values))
        return Solved(best, float(objective), step, decrement, flattest), _Eigen(values, vectors)


class Compared(Message):
    steps: tuple[Solved, ...]
    log_determinants: tuple[Annotated[float, Meta(ge=-1e9, le=1e9)], ...]


class Compare(Query[Floats, Compared]):
    """For the Newton step of each of several losses. A site adds rows as for `Solve`."""

    size: Annotated[int, Meta(ge=1, le=MAX_NEWTON_SIZE)]
    n_losses: Annotated[int, Meta(ge=1, le=32)]

    def layout(self) -> Layout:
        require(self.n_losses * self.size**2 <= MAX_RATIO_CELLS, "there are too many losses")
        return FixedPoint((self.n_losses, 2 + self.size * (self.size + 3) // 2))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> Compared:
        found = [Solve(self.size, 1, False).decode(row[None]) for row in totals]
        logs = (float(np.log(eigen.values).sum()) if eigen else 0.0 for _, eigen in found)
        return Compared(tuple(solved for solved, _ in found), tuple(logs))


# Score tests.


class Scored(Message):
    decrements: tuple[Annotated[float, Meta(ge=0, le=1e100)], ...]
    ranks: tuple[int, ...]


class Score(Query[Floats, Scored]):
    """For g'H^-1 g in each of several systems, and no step. A site adds an overflow flag, and
    then each system's `_Basis.masked`."""

    sizes: tuple[Annotated[int, Meta(ge=1, le=MAX_NEWTON_SIZE)], ...]

    def layout(self) -> Layout:
        n_cells = sum(1 + size * (size + 3) // 2 for size in self.sizes)
        require(n_cells <= MAX_RATIO_CELLS, "there are too many tests")
        return FixedPoint((1, 1 + n_cells))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> Scored:
        if totals[0, 0]:
            raise DataError("A score test overflows. Look for extreme values or weights.")
        rest, decrements, ranks = totals[0, 1:], [], []
        for size in self.sizes:
            _, gradient, triangle, rest = np.split(rest, [1, 1 + size, 1 + size * (size + 3) // 2])
            values, vectors = np.linalg.eigh(_symmetric(triangle, size))
            kept = values > _SINGULAR * abs(values.sum())
            decrements.append(float((gradient @ vectors[:, kept]) ** 2 @ (1 / values[kept])))
            ranks.append(int(kept.sum()))
        return Scored(tuple(decrements), tuple(ranks))


# Sums of ratios, for Cox's partial likelihood.


class Divided(Message):
    total: Array  # empty if a term overflowed


class Divide(Query[Floats, Divided]):
    """For a weighted sum of ratios. A site adds an overflow flag, then each masked term's weight,
    denominator and `width` numerators, and then a vector to add to the result."""

    n_terms: Annotated[int, Meta(ge=1, le=1 << 20)]
    width: Annotated[int, Meta(ge=1, le=MAX_RATIO_CELLS)]

    def layout(self) -> Layout:
        n_cells = self.n_terms * (2 + self.width)
        require(n_cells <= MAX_RATIO_CELLS, "there are too many ratios")
        return FixedPoint((1, 1 + n_cells + self.width))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> Divided:
        (overflows,), terms, rest = np.split(totals[0], [1, -self.width])
        terms = terms.reshape(self.n_terms, -1)
        terms = terms[terms[:, 1] > 0]
        total = rest + terms[:, 0] / terms[:, 1] @ terms[:, 2:]
        return Divided(np.empty(0) if overflows else total)


# Variances. The coordinator knows C = (M'HM)^-1 and not x, and the sites know x and not C. So it
# secret-shares C among them, and they learn some x'Cx and nothing else. Additive shares are uniform
# modulo 2**192, in limbs of 16 bits, so that BLAS multiplies them without error.

_LIMBS, _LIMB_BITS = 12, 16
_MATRIX_BITS = 60
_VECTOR_LIMB_BITS = 13  # signed: two of them, a share's limb and 2,048 squared terms fit 63 bits
_UNIT = 1 << 32  # `Reals` wrap at 2**224, and so in this unit at the modulus


class Invert(Message):
    """For shares of the last Hessian's inverse, with no eigenvalue below `least`."""

    least: Annotated[float, Meta(ge=0)]


class Sandwich(Query[Floats, Floats]):
    """For shares of H^-1 B H^-1, in the basis M. A site adds an overflow flag, N'HM, and the lower
    triangle of N'BN. With M on both sides, the two would show the eigenvalues of H^-1 B."""

    size: Annotated[int, Meta(ge=1, le=MAX_NEWTON_SIZE)]
    least: Annotated[float, Meta(ge=0)]

    def layout(self) -> Layout:
        return FixedPoint((1, 1 + self.size * (3 * self.size + 1) // 2))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> Floats:
        (overflows,), bread, meat = np.split(totals[0], [1, 1 + self.size**2])
        if overflows:
            raise DataError("The standard errors overflow. Look for extreme labels or weights.")
        left, values, right = np.linalg.svd(bread.reshape(self.size, -1))
        inverse = right.T / np.maximum(values, max(self.least, _RESOLVED * values[0], 1e-30))
        return inverse @ left.T @ _symmetric(meat, self.size) @ left @ inverse.T


class Share(Message):
    """The limbs of a lower triangle, or a key that they are drawn from."""

    exponent: Annotated[int, Meta(ge=-400, le=400)]  # of the power of two that is the unit
    key: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)] | None = None
    limbs: Array | None = None


def _deal_shares(sites: CoordinatorChannel, matrix: Floats) -> None:
    triangle = (2 * matrix - np.diag(np.diag(matrix)))[_lower(matrix)]
    exponent = int(np.frexp(np.abs(triangle).max())[1]) - _MATRIX_BITS
    rest = np.zeros((_LIMBS, len(triangle)), np.int64)
    rest[0] = np.rint(np.ldexp(triangle, -exponent))
    for name in sites.names[1:]:
        sites.tell(name, Share(exponent, key := fresh_key()))
        rest -= Keystream(key).draw(rest.shape, np.uint16)
    for place in range(1, _LIMBS):
        rest[place] += rest[place - 1] >> _LIMB_BITS
    sites.tell(sites.names[0], Share(exponent, limbs=rest.astype(np.uint16)))


class _QuadraticForms(Query[SiteChannel, Floats]):
    """x'Cx for each row x of each group. Their entries are below 2**59, and a group of small
    entries costs less."""

    share: Share
    groups: Sequence[NDArray[np.int64]]
    units: Any  # of each row

    def layout(self) -> Layout:
        return Reals(sum(map(len, self.groups)))

    def local(self, rows: SiteChannel) -> list[Fraction]:
        size, key = self.groups[0].shape[1], self.share.key
        shape = _LIMBS, size * (size + 1) // 2
        drawn = Keystream(key).draw(shape, np.uint16) if key else np.asarray(self.share.limbs)
        limbs = expect(drawn, np.uint16, *shape)
        own = rows.once(np.concatenate([_forms(group, limbs) for group in self.groups]))
        return [Fraction(form * _UNIT) for form in own]

    def decode(self, totals: Sequence[Fraction]) -> Floats:
        forms = np.ldexp([float(total / _UNIT) for total in totals], self.share.exponent)
        return np.asarray(forms * self.units**2)


def _forms(vectors: NDArray[np.int64], share: NDArray[np.uint16]) -> NDArray[Any]:
    half, limbs = 1 << _VECTOR_LIMB_BITS - 1, []
    while vectors.any():
        limbs.append((vectors + half) % (2 * half) - half)
        vectors = (vectors - limbs[-1]) >> _VECTOR_LIMB_BITS
    totals, matrix = np.zeros(len(vectors), object), np.zeros((vectors.shape[1],) * 2)
    for place, triangle in enumerate(share):
        matrix[_lower(matrix)] = triangle
        for i, left in enumerate(limbs):
            products = (left @ matrix).astype(np.int64)
            for j, right in enumerate(limbs):
                shift = place * _LIMB_BITS + (i + j) * _VECTOR_LIMB_BITS
                totals += (products * right).sum(axis=1).astype(object) << shift
    return totals % (1 << _LIMBS * _LIMB_BITS)


# The two programs.


class Reached(Message):
    """A round of L-BFGS. Unless the floor binds, some have a point to resume from."""

    point: tuple[float, ...] = ()


class Request(Message):
    wanted: Solve | Compare | Invert | Sandwich | Divide | Score | Reached | None


def assist(
    sites: CoordinatorChannel,
    kind: type[Result],
    max_rounds: int,
    on_round: Callable[[Solve | Reached], None],
) -> Result:
    """The coordinator: serve the sites' requests, and carry their hidden sums, until they
    `conclude` with a result."""
    aggregator, hessian = SecureAggregator(sites), None
    for _ in range(max_rounds):
        match wanted := sites.conclusion(Request).wanted:
            case Solve():
                solved, hessian = aggregator.ask(wanted)
                sites.broadcast(solved)
                if hessian and wanted.size <= _EAGER_SIZE:
                    _deal_shares(sites, hessian.inverse(0))
                on_round(wanted)
            case Invert(least):
                require(hessian, "there is no Hessian to invert")
                assert hessian
                _deal_shares(sites, hessian.inverse(least))
            case Sandwich():
                _deal_shares(sites, aggregator.ask(wanted))
            case Compare() | Divide() | Score():
                sites.broadcast(aggregator.ask(wanted))
            case Reached():
                on_round(wanted)
            case _:
                return sites.conclusion(kind)
    raise ProtocolError("The sites have taken more rounds than the job has.")


def conclude(coordinator: SiteChannel, result: Message) -> None:
    """End the coordinator's `assist`."""
    coordinator.conclude(Request(None))
    coordinator.conclude(result)


class JointObjective:
    """A site's handle on the sum of all the sites' losses.

    Collinearity is judged on the loss `without_offsets`, if there is one, since offsets could put
    all the curvature on a few rows. `noise` perturbs this site's derivatives.
    """

    point: Floats  # of the last step
    hessian: Floats  # this site's part there, with that of the penalty

    def __init__(
        self,
        coordinator: SiteChannel,
        loss: LocalLoss,
        without_offsets: LocalLoss | None = None,
        noise: GradientNoise | None = None,
    ) -> None:
        self._coordinator, self.hidden = coordinator, HiddenAggregator(coordinator, coordinator)
        self._loss, self._without_offsets, self._noise = loss, without_offsets, noise
        self._last_point: Floats | None = None  # of a step, once the start is left
        self._last_basis: tuple[Floats, Mask] | None = None  # M, and which parameters it spans
        self._share: Share | None = None  # of the covariance matrix in that basis
        self._n_gradients = 0

    def step(self, problem: Problem, points: Sequence[Floats], /) -> Step | None:
        return self._solve(self._loss, problem, points, False)[0]

    def first_step(self, problem: Problem) -> tuple[Step | None, Floats]:
        """With the Hessian's null space, as rows. Whether a direction is in it is settled in the
        sites' own basis, so that it does not depend on the draw."""
        loss = self._without_offsets or self._loss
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
        return None if self._without_offsets or len(null_space) else step, null_space

    def compare(
        self, problem: Problem, point: Floats, own: Sequence[Derivatives]
    ) -> list[tuple[Step, float]]:
        """For several losses at one point, the step and the log-determinant of the Hessian."""
        is_free, size, found = problem.is_free, int(problem.is_free.sum()), []
        for first in range(0, len(own), most := MAX_RATIO_CELLS // size**2):
            some, stream = own[first : first + most], Keystream(self._coordinator.common_key())
            bases = [_Basis.draw(stream, size, 1)[0] for _ in some]
            rows = [
                basis.masked(self._penalised(at, problem, point), is_free)
                for basis, at in zip(bases, some, strict=True)
            ]
            self._submit(Compare(size, len(some)), np.array(rows))
            reply = self._coordinator.receive(Compared, limit=MAX_MESSAGE_BYTES)
            require(len(reply.steps) == len(reply.log_determinants) == len(some), "a bad step")
            for basis, solved, log in zip(bases, reply.steps, reply.log_determinants, strict=True):
                if solved.best is None:
                    raise DataError("The loss overflows. Look for extreme labels or offsets.")
                own_log = 2 * np.linalg.slogdet(basis.matrix)[1]
                found.append((basis.unmasked(solved, point, is_free), log - own_log))
        self._last_point = point
        return found

    def gradient(self, point: Floats) -> Derivatives:
        """With the loss. Only the sites learn them."""
        self._n_gradients += 1
        is_due = self._n_gradients % _CHECKPOINT_ROUNDS == 0 and not self._coordinator.floor.binds
        self._request(Reached(tuple(point.round(3).tolist()) if is_due else ()))
        with np.errstate(all="ignore"):
            own = self._loss(point, False)
            loss, gradient = self._noise.gradient(point, *own[:2]) if self._noise else own[:2]
        (totals,) = self.total(self._flagged(np.append(loss, gradient)[None]))
        return Derivatives(np.inf if totals[0] else totals[1], totals[2:], None)

    def total(self, values: Floats) -> Floats:
        return np.asarray(self.hidden.ask(Sum(np.asarray(values, float))))

    def ratios(self, weights: Floats, sums: Floats, rest: Floats) -> Floats | None:
        """`rest + weights @ (sums[:, 1:] / sums[:, :1])`, of all three's totals over the sites.

        Nobody learns a term. The coordinator divides them in a secret order, under multiplicative
        masks and with a large additive mask on each ratio, which the sites take off again.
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
        self._submit(Divide(n_terms, width), np.append(terms[order.argsort(axis=None)], last)[None])
        total = self._coordinator.receive(Divided, limit=MAX_MESSAGE_BYTES).total
        require(total.dtype == np.float64 and (np.abs(total) < 1e100).all(), "a bad sum of ratios")
        return expect(total, np.float64, width) - pad if total.size else None

    def decrements(self, own: Derivatives, are_free: Mask) -> tuple[Floats, Sequence[int]]:
        """g'H^-1 g for each row's free parameters, and H's rank there. Each has its own basis."""
        stream, sizes = Keystream(self._coordinator.common_key()), are_free.sum(axis=1).tolist()
        bases = [_Basis.draw(stream, size, 1)[0] for size in sizes]
        rows = [basis.masked(own, is_free) for basis, is_free in zip(bases, are_free, strict=True)]
        self._submit(Score(tuple(sizes)), np.concatenate(rows)[None])
        found = self._coordinator.receive(Scored)
        require(len(found.decrements) == len(found.ranks) == len(sizes), "a bad score test")
        return np.divide(found.decrements, [b.gradient_factor**2 for b in bases]), found.ranks

    def variances(self, contrasts: Floats, least: float = 0.0) -> Floats:
        """Of each parameter and then of each contrast, at the point of the last step. They are
        exact: give the coordinator only `four_digits` of what is made from them."""
        return self.hidden.ask(self.variance_query(contrasts, least))

    def variance_query(
        self, contrasts: Floats, least: float = 0.0, is_wanted: Mask | bool = True
    ) -> Query[SiteChannel, Floats]:
        """`variances`, to ask of `hidden` with other sums. Unwanted parameters get 0."""
        assert self._last_basis
        matrix, is_free = self._last_basis
        if least or not self._share:
            self._request(Invert(least))
            self._share = self._coordinator.receive_own(Share, MAX_MESSAGE_BYTES)
        whole = np.zeros((len(is_free), len(matrix)), np.int64)
        whole[is_free] = np.rint(matrix * _GRID)
        units = np.ldexp(1.0, np.frexp(np.abs(contrasts).max(axis=1, initial=0))[1] - 36)
        mixed = np.rint(contrasts / units[:, None]).astype(np.int64) @ whole
        groups = [whole * np.reshape(is_wanted, (-1, 1)), mixed]
        return _QuadraticForms(self._share, groups, np.append(np.ones(len(whole)), units) / _GRID)

    def sandwich(self, bread: Floats, meat: Floats, least: float = 0.0) -> None:
        """From now on, `variances` are those of H^-1 B H^-1. This site's parts of H and of B are
        the `bread` and the `meat`."""
        assert self._last_basis
        is_free, stream = self._last_basis[1], Keystream(self._coordinator.common_key())
        left, right = (random_basis(stream, int(is_free.sum())) for _ in range(2))
        bread, meat = (left.T @ matrix[np.ix_(is_free, is_free)] for matrix in (bread, meat))
        sums = np.append(bread @ right, (meat @ left)[_lower(left)])
        self._submit(Sandwich(len(left), least), sums[None])
        self._last_basis = right, is_free
        self._share = self._coordinator.receive_own(Share, MAX_MESSAGE_BYTES)

    def _solve(
        self, loss: LocalLoss, problem: Problem, points: Sequence[Floats], finds_null_space: bool
    ) -> tuple[Step | None, Floats]:
        is_free, size = problem.is_free, int(problem.is_free.sum())
        bases = _Basis.draw(Keystream(self._coordinator.common_key()), size, len(points))
        with np.errstate(all="ignore"):
            own = [self._penalised(loss(point, True), problem, point) for point in points]
            rows = [basis.masked(at, is_free) for basis, at in zip(bases, own, strict=True)]
        self._submit(Solve(size, len(points), finds_null_space), np.array(rows))
        solved = self._coordinator.receive(Solved, limit=MAX_MESSAGE_BYTES)
        if solved.best is None:
            return None, np.empty((0, 1 + len(is_free)))

        require(0 <= solved.best < len(points) and solved.flattest.ndim == 2, "a bad step")
        flat = expect(solved.flattest, np.float64, min(len(solved.flattest), size), 1 + size)
        require((np.abs(flat) < 1e100).all(), "a bad step")
        require(np.allclose(flat[:, 1:] @ flat[:, 1:].T, np.eye(len(flat))), "a bad step")

        basis, hessian = bases[solved.best], own[solved.best].hessian
        assert hessian is not None
        self.point, self.hessian = points[solved.best], hessian
        self._last_basis, self._share = (basis.matrix, is_free), None
        if size <= _EAGER_SIZE:
            self._share = self._coordinator.receive_own(Share, MAX_MESSAGE_BYTES)
        directions = np.zeros((len(flat), len(is_free)))
        directions[:, is_free] = flat[:, 1:] @ basis.matrix.T
        step = basis.unmasked(solved, self.point, is_free)
        had_full_noise = self._noise and self._last_point is None and not problem.is_quadratic
        if step.decrement < NEAR_OPTIMUM or step.point is not problem.start:
            self._last_point = step.point
        if had_full_noise and step.decrement < NEAR_OPTIMUM:  # errors need the exact Hessian
            return self._solve(loss, problem, [step.point], finds_null_space)
        return step, np.column_stack([flat[:, 0], directions])

    def _penalised(self, own: Derivatives, problem: Problem, point: Floats) -> Derivatives:
        """With this site's equal part of the penalty."""
        assert own.hessian is not None
        hessian = own.hessian
        if self._noise and not problem.is_quadratic:
            hessian = self._noise.hessian(hessian, point, self._last_point)
        (part,) = self._coordinator.once(np.array([1 / len(self._coordinator.names)]))
        return Derivatives(
            own.loss + part * problem.penalty(point),
            own.gradient + part * problem.penalty_gradient(point),
            hessian + part * problem.penalty_hessian(),
        )

    def _request(
        self, wanted: Solve | Compare | Invert | Sandwich | Divide | Score | Reached
    ) -> None:
        self._coordinator.conclude(Request(wanted))

    def _submit(self, query: Solve | Compare | Sandwich | Divide | Score, rows: Floats) -> None:
        rows = self._flagged(rows)
        self._request(query)
        answer(self._coordinator, rows, query)

    def _flagged(self, rows: Floats) -> Floats:
        """A step that is too long may overflow. That point then has a flag in place of its sums."""
        overflows = self._coordinator.anywhere(~(np.abs(rows).max(axis=1) < FLOAT_LIMIT))
        rows[overflows] = 0
        return np.column_stack([self._coordinator.once(overflows), rows])


def four_digits(values: Floats) -> Floats:
    return np.array([float(f"{value:.3e}") for value in values.ravel()]).reshape(values.shape)


def _symmetric(triangle: Floats, size: int) -> Floats:
    matrix = np.zeros((size, size))
    matrix[_lower(matrix)] = triangle
    return matrix + np.tril(matrix, -1).T


def _lower(matrix: Floats) -> Mask:
    return np.tri(len(matrix), dtype=bool)
