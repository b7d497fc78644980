"""Multiple imputation by chained equations, over all the sites' rows. Imputed values stay put.

Each incomplete column has a regression on the others and on the outcome: linear for a number, and
for categories a logistic one of each against the commonest. A sweep draws every regression's
coefficients from their posterior, for all the imputations in one round trip, and each site then
draws its blanks, column by column. Survival has a model of its own (`imputed_hazards.py`).

A draw needs no covariance matrix. Each site adds to its gradient secret noise whose covariance is
its own Hessian, so the Newton step lands on a draw from N(estimate, inverse Hessian). The
coordinator solves in a secret basis (`disclosure/basis.py`), and nobody sees an exact estimate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.fingerprint import mix_each
from hedgerow.disclosure.basis import random_basis
from hedgerow.disclosure.floor import RowCounts, require_rows
from hedgerow.errors import ProtocolError, SettingError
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
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.design import Floats, Matrix
from hedgerow.protocols.horizontal.imputed_hazards import Likelihood, Survival
from hedgerow.protocols.horizontal.setup.design import ROWS_PER_COLUMN

Mask = NDArray[np.bool_]
_SWEEPS, _SWEEPS_FOR_ONE_NUMBER, _SWEEPS_FOR_SURVIVAL = 12, 3, 20
_MOST_CELLS = 1 << 23  # in one sweep's sum, which then has 200 MB
_PRIOR, _INTERCEPT_PRIOR = 1 / 2.5**2, 1e-3  # precisions, which keep separated draws finite
_LONGEST_MOVE = 1.5  # of a logistic coefficient in one sweep, since whole steps can overshoot
_GRID = 2.0**-16  # of steps, so that the random bases leave no trace


class Variable(NamedTuple):
    """A column of the imputation models: standardised numbers, or codes, with NaN for a blank."""

    name: str
    values: Floats
    n_levels: int = (
        0  # 0 for a number. The code `n_levels` is for rare ones, which are not imputed.
    )
    is_imputed: bool = False


class Steps(Message):
    steps: Array  # for each system, its loss as it came, and then its step


class Systems(Query[Floats, Steps]):
    """For many Newton steps. A site adds a row for each: the loss and M'g, under secret factors,
    and the lower triangle of M'HM. No decrement is returned: it would be an equation in H."""

    count: Annotated[int, Meta(ge=1, le=_MOST_CELLS)]
    size: Annotated[int, Meta(ge=1, le=_MOST_CELLS)]
    is_last: bool

    @property
    def n_cells(self) -> int:
        return self.count * (1 + self.size * (self.size + 3) // 2)

    def layout(self) -> Layout:
        require(self.n_cells <= _MOST_CELLS, "there are too many systems")
        return FixedPoint((self.count, self.n_cells // self.count))

    def local(self, rows: Floats) -> Floats:
        return rows

    def decode(self, totals: Floats) -> Steps:
        losses, gradients, triangles = np.split(totals, [1, 1 + self.size], axis=1)
        hessians = np.zeros((self.count, self.size, self.size))
        hessians[:, np.tri(self.size, dtype=bool)] = triangles
        values, vectors = np.linalg.eigh(hessians)
        along = np.einsum("si,sij->sj", gradients, vectors) / np.maximum(values, 1e-9)
        return Steps(np.hstack([losses, -np.einsum("sij,sj->si", vectors, along)]))


def coordinate(sites: CoordinatorChannel) -> None:
    for _ in range(_SWEEPS_FOR_SURVIVAL):
        systems = sites.conclusion(Systems)
        sites.broadcast(SecureAggregator(sites).ask(systems))
        if systems.is_last:
            return
    raise ProtocolError("The sites have taken more rounds than the job has.")


def impute(
    variables: Sequence[Variable],
    survival: Survival | None,
    n_imputations: int,
    units: NDArray[np.uint64],
    seed: int,
    coordinator: SiteChannel,
) -> dict[str, Floats]:
    """A site's side. For each variable that `is_imputed`, (imputations, its blanks here)."""
    names = "\0".join([str(seed), *(variable.name for variable in variables)])
    stream = Keystream(derive(mix_each(units).sum().tobytes(), "imputation", names.encode()))
    if survival:  # blank throughout: it only gives the periods' rates their columns
        blank = np.full(len(units), np.nan)
        variables = [*variables, Variable("(period)", blank, survival.exposures.shape[1])]
    chains = _Chains(variables, survival, n_imputations, stream)
    models = chains.agree_on_models(coordinator)
    size, is_linear = chains.width, np.array([model.is_linear for model in models])
    if Systems(n_imputations * len(models), size, False).n_cells > _MOST_CELLS:
        raise SettingError(
            f"There are too many regressions for multiple imputation: {n_imputations} imputations "
            f"of {len(models)}, each with {size} coefficients. Use fewer imputations or columns."
        )
    centres = np.pad([[model.intercept] for model in models], [(0, 0), (0, size - 1)])
    draws, scales = np.tile(centres, (n_imputations, 1, 1)), np.ones((n_imputations, len(models)))
    chains.draw_blanks(models, draws, scales)
    is_free = np.array([model.is_free for model in models])
    degrees = np.array([max(model.n_rows - model.is_free.sum(), 1) for model in models])
    n_sweeps = _SWEEPS_FOR_ONE_NUMBER if is_linear.tolist() == [True] else _SWEEPS
    n_sweeps = _SWEEPS_FOR_SURVIVAL if survival else n_sweeps
    for sweep in range(n_sweeps):
        systems = Systems(scales.size, size, is_last=sweep == n_sweeps - 1)
        own = chains.noisy_derivatives(models, centres, scales, coordinator)
        found = _solve(systems, own, coordinator).reshape(*scales.shape, -1)
        scales = np.where(is_linear, np.sqrt(np.maximum(2 * found[..., 0] / degrees, 1e-12)), 1)
        scales, steps = scales.astype(np.float32), np.rint(found[..., 1:] / _GRID) * _GRID * is_free
        # The next expansion is about the mean draw, which is near the estimate.
        moves = steps.mean(axis=0)
        longest = np.where(is_linear, 0, np.abs(moves).max(axis=1) / _LONGEST_MOVE)
        centres = centres + moves / np.maximum(longest, 1)[:, None]
        chains.draw_blanks(models, centres + steps - moves, scales)
    return {variables[at].name: fills for at, fills in chains.fills.items()}


def _solve(
    systems: Systems, own: Iterator[tuple[float, Floats, Floats]], coordinator: SiteChannel
) -> Floats:
    """Each system's total loss, and then its Newton step."""
    stream, lower = Keystream(coordinator.common_key()), np.tri(systems.size, dtype=bool)
    factors = 2 ** np.floor(16 * stream.uniform(systems.count, 2) - 8)
    factors *= 1 + stream.uniform(systems.count, 2)
    bases = np.array([random_basis(stream, systems.size) for _ in factors])
    rows = [
        np.concatenate([[loss * a], gradient @ basis * b, (basis.T @ hessian @ basis)[lower]])
        for (loss, gradient, hessian), basis, (a, b) in zip(own, bases, factors, strict=True)
    ]
    coordinator.conclude(systems)
    answer(coordinator, np.array(rows), systems)
    found = coordinator.receive(Steps, limit=MAX_MESSAGE_BYTES).steps
    require(
        np.abs(expect(found, np.float64, systems.count, 1 + systems.size)).max() < 1e30,
        "a bad step",
    )
    steps = (bases * found[:, None, 1:]).sum(axis=2) / factors[:, 1:]
    return np.hstack([found[:, :1] / factors[:, :1], steps])


@dataclass
class _Model:
    """One regression, on the rows in which its variable is seen. With survival, which is then no
    predictor, those would be a biased sample, so it is on the imputed rows too."""

    variable: int
    level: int | None = None  # which it tells from the `usual` one, if it is logistic
    usual: int = 0
    intercept: float = 0.0  # to start from
    n_rows: int = 0  # of all the sites
    is_free: Any = None  # for each column
    is_survival: bool = False

    @property
    def is_linear(self) -> bool:
        return self.level is None and not self.is_survival


class _Part:
    """Some of a site's rows. The columns are an intercept, the numbers, and every level."""

    def __init__(
        self, variables: Sequence[Variable], survival: Survival | None, rows: Mask
    ) -> None:
        self.survival = survival.take(rows) if survival else None
        self.seen = [variable.values[rows] for variable in variables]
        self.blanks = [np.flatnonzero(np.isnan(values)) for values in self.seen]
        self._is_coded = [variable.n_levels > 0 for variable in variables]
        self.numbers = np.ones((1 + self._is_coded.count(False), int(rows.sum())))
        self.places = np.empty((self._is_coded.count(True), int(rows.sum())), np.int32)
        self.columns: list[slice] = []  # each variable's
        self._lines: list[NDArray[Any]] = []
        numbers, places = enumerate(self.numbers[1:], 1), iter(self.places)
        self.width = len(self.numbers)
        for at, variable in enumerate(variables):
            first, line = (self.width, next(places)) if variable.n_levels else next(numbers)
            self.columns.append(slice(first, first + variable.n_levels + 1))
            self._lines.append(line)
            self.width += variable.n_levels and variable.n_levels + 1
            self.put(at, self.seen[at], slice(None))

    def put(self, at: int, values: Floats, rows: Any) -> None:
        is_coded = self._is_coded[at]
        first = is_coded * (self.columns[at].start - len(self.numbers))
        self._lines[at][rows] = np.where(np.isnan(values), -is_coded, values + first)
        if self.survival:
            self.seen[at][rows] = values

    def matrix(self) -> Matrix:
        return Matrix(self.numbers, self.places, self.width - len(self.numbers))

    def scores(self, at: int, points: Floats) -> Floats:
        """(points, the variable's blanks)."""
        rows, n = self.blanks[at], len(self.numbers)
        by_level = np.hstack([points[:, n:], 0 * points[:, :1]])  # a place of -1 adds nothing
        scores = points[:, :n] @ self.numbers[:, rows]
        return np.asarray(scores + by_level[:, self.places[:, rows]].sum(axis=1))

    def likelihood(self, at: int, point: Floats, stream: Keystream) -> Likelihood:
        """At the survival model's `point`."""
        assert self.survival
        rows, others = self.survival.take(self.blanks[at]), point.copy()
        others[self.columns[at]] = 0
        scores, without = self.scores(at, np.array([point, others]))
        parts = rows.by_period(point[self.columns[-1]][:-1], scores, stream.uniform(len(scores)))
        logs = np.log(parts.sum(axis=1)) + without
        return Likelihood(rows.events, logs, point[self.columns[at]])

    def sample(self, model: _Model) -> tuple[Floats, Mask]:
        """The model's labels, and which rows it is fitted to."""
        seen = self.seen[model.variable]
        if model.is_survival:
            return seen, np.ones(len(seen), bool)
        if model.is_linear:
            return np.where(rows := ~np.isnan(seen), seen, 0), rows
        return 1.0 * (seen == model.level), (seen == model.level) | (seen == model.usual)

    def derivatives(self, models: Sequence[_Model], points: Floats) -> Floats:
        """For each model, the Hessian and then two rows: the gradient; and the number of rows,
        with half their sum of squares."""
        found = np.zeros((len(models), self.width + 2, self.width))
        samples = list(map(self.sample, models))
        for at, block in self.matrix().blocks():
            for out, model, (labels, rows), point, scores in zip(
                found, models, samples, points, points @ block.T, strict=True
            ):
                if self.survival and model.is_survival:
                    rates = slice(self.columns[-1].start, -1)
                    out[:-1] += np.vstack(self.survival.take(at).derivatives(block, point, rates))
                    continue
                if model.is_linear:
                    means, roots = scores, rows[at]
                else:
                    means = 1 / (1 + np.exp(-scores.clip(-50, 50)))
                    roots = np.sqrt(means * (1 - means)) * rows[at]
                residuals, weighted = (means - labels[at]) * rows[at], block * roots[:, None]
                out[:-2] += weighted.T @ weighted
                out[-2] += residuals @ block
                out[-1, :2] += np.count_nonzero(rows[at]), residuals @ residuals / 2
        return found


class _Chains:
    """A site's imputed tables. They share the rows that have no blank, and those rows' sums."""

    def __init__(
        self,
        variables: Sequence[Variable],
        survival: Survival | None,
        count: int,
        stream: Keystream,
    ) -> None:
        self._variables, self._count, self._stream = variables, count, stream
        imputed = [at for at, variable in enumerate(variables) if variable.is_imputed]
        has_blank = np.any([np.isnan(variables[at].values) for at in imputed], axis=0)
        self._complete, self._open = (
            _Part(variables, survival, r) for r in (~has_blank, has_blank)
        )
        self.width = self._open.width
        self.fills = {at: np.full((count, len(self._open.blanks[at])), np.nan) for at in imputed}

    def agree_on_models(self, coordinator: SiteChannel) -> list[_Model]:
        """A level is a predictor only if the floor's rows of the regression have it. Otherwise it
        counts as the commonest level."""
        hidden, columns = HiddenAggregator(coordinator), self._open.columns
        parts, floor = [(p, p.matrix()) for p in (self._complete, self._open)], coordinator.floor
        everyone = sum(matrix.sums(np.ones((1, matrix.n_rows)))[0] for _, matrix in parts)
        totals, models = hidden.ask(Sum(self._counts(everyone))), []
        for at in self.fills:
            if not (n_levels := self._variables[at].n_levels):
                models.append(_Model(at))
                continue
            sizes = totals[columns[at]][:n_levels]
            usual = int(sizes.argmax())
            odds = np.log(np.maximum(sizes, 0.5) / max(sizes[usual], 1)).round(3)
            models += [_Model(at, k, usual, odds[k]) for k in range(n_levels) if k != usual]
        if self._open.survival:
            models.append(_Model(len(columns) - 1, is_survival=True))
        own = self._counts(
            sum(m.sums(np.array([p.sample(model)[1] for model in models], float)) for p, m in parts)
        )
        for model, total, counted in zip(
            models, *hidden.ask_all(Sum(own), RowCounts(own)), strict=True
        ):
            model.n_rows = int((totals if self._open.survival else total)[0])
            model.is_free = counted >= (floor.rows if floor.binds else 1)
            model.is_free[: len(self._open.numbers)] = True
            for at, (variable, places) in enumerate(zip(self._variables, columns, strict=True)):
                if at == model.variable:
                    model.is_free[places] = False
                elif variable.n_levels:
                    model.is_free[places.start + total[places].argmax()] = False
            if model.is_survival:  # whose rows include those of every other model
                model.is_free[columns[-1]][1:-1] = True
                continue
            least = ROWS_PER_COLUMN * model.is_free.sum() if floor.binds else 0
            require_rows(
                floor,
                counted[0] * (counted[0] >= least),
                f"The regression that imputes {self._variables[model.variable].name!r}, which "
                f"needs {ROWS_PER_COLUMN} rows for each coefficient,",
                "Drop columns",
            )
        return models

    def noisy_derivatives(
        self, models: Sequence[_Model], points: Floats, scales: Floats, coordinator: SiteChannel
    ) -> Iterator[tuple[float, Floats, Floats]]:
        """For each chain and model, with this site's part of the prior. Over all the sites, a
        sum of squares varies as the residual variance's posterior does."""
        (part,) = coordinator.once(np.array([1 / len(coordinator.names)]))
        prior = part * np.append(_INTERCEPT_PRIOR, np.full(self.width - 1, _PRIOR))
        shared = self._complete.derivatives(models, points)
        for chain, chain_scales in enumerate(scales):
            self._load(chain)
            common = self._stream.normal(len(self._variables), 1 + self.width)
            sums = shared + self._open.derivatives(models, points)
            for model, point, scale, own in zip(models, points, chain_scales, sums, strict=True):
                hessian, gradient, (n_rows, squares) = own[:-2], own[-2], own[-1, :2]
                hessian = hessian * np.outer(model.is_free, model.is_free) + np.diag(prior)
                values, vectors = np.linalg.eigh(hessian)
                normals = self._stream.normal(1 + self.width)
                if model.level is not None:  # a column's regressions share the usual level's rows
                    share = 1 / (1 + np.exp(-model.intercept))
                    normals = share**0.5 * common[model.variable] + (1 - share) ** 0.5 * normals
                noise = vectors @ (np.sqrt(values.clip(0)) * (normals[1:] @ vectors))
                gradient = gradient * model.is_free + prior * point + scale * noise
                spread = np.sqrt(2 / max(n_rows, 2))
                squares *= np.exp(spread * normals[0]) * model.is_linear
                yield squares, gradient, hessian

    def draw_blanks(self, models: Sequence[_Model], points: Floats, scales: Floats) -> None:
        for chain in range(self._count):
            self._load(chain)
            for at, fills in self.fills.items():
                own = [place for place, model in enumerate(models) if model.variable == at]
                scores, first = self._open.scores(at, points[chain, own]), models[own[0]]
                scale, given = scales[chain, own[0]], None
                if self._open.survival:
                    given = self._open.likelihood(at, points[chain, -1], self._stream)
                if first.is_linear and given:
                    fills[chain] = given.draw(scores[0], float(scale), self._stream)
                elif first.is_linear:
                    fills[chain] = scores[0] + scale * self._stream.normal(fills.shape[1])
                else:
                    scores = np.insert(scores, first.usual, 0, axis=0)
                    scores += given.of_levels() if given else 0
                    odds = np.exp(scores - scores.max(axis=0)).cumsum(0)
                    fills[chain] = (odds < odds[-1] * self._stream.uniform(fills.shape[1])).sum(0)
                self._open.put(at, fills[chain], self._open.blanks[at])

    def _load(self, chain: int) -> None:
        for at, fills in self.fills.items():
            self._open.put(at, fills[chain], self._open.blanks[at])

    def _counts(self, sums: Any) -> NDArray[np.int64]:
        """Of the rows and of each level, from sums of the columns."""
        sums[..., 1 : len(self._open.numbers)] = 0
        return np.asarray(np.rint(sums), np.int64)
