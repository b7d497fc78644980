"""Refusing a formula whose columns, in some mix, single out a row or a few.

The sites regress secret random signs on the columns, and the coordinator solves that in a secret
basis. A row's fitted value times its sign is on average its leverage. A coefficient's mean square
is the reciprocal of what its column adds to the others, which for 0/1 columns is a count of rows.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.disclosure.basis import random_basis
from hedgerow.errors import HedgerowError, PolicyError
from hedgerow.federation.channel import CoordinatorChannel, M
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.query import AnySite, FixedPoint, Layout, Query, SecureAggregator, answer
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.design import Floats
from hedgerow.models.formula.terms import MAX_WIDTH
from hedgerow.protocols.horizontal.setup.screening import PooledRows

MAX_LEVERAGE = 0.8
_PROBES = 64  # the bits of a word
_BLOCK_ROWS = 2048
_FIRST_PROBES, _SUSPECT = 8, 0.2  # a row near the limit passes this nearly for certain
_MARGIN = 0.75  # of a count, which the probes give to about a fifth
_RESOLVED = 1e-15  # of the largest eigenvalue: well under what the fit itself takes for collinear


class Regressed(Message):
    coefficients: list[Array]


class Regress(Query[Sequence[Floats], Regressed]):
    """For each of some sets of columns X, a site adds M'X'XM and M'X'S, side by side."""

    sizes: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=2 * MAX_WIDTH + 1)], ...], Meta(max_length=2)
    ]

    def layout(self) -> Layout:
        return [FixedPoint((size, size + _PROBES)) for size in self.sizes]

    def local(self, rows: Sequence[Floats]) -> Sequence[Floats]:
        return rows

    def decode(self, totals: Sequence[Floats]) -> Regressed:
        solutions = []
        for size, sums in zip(self.sizes, totals, strict=True):
            values, vectors = np.linalg.eigh(sums[:, :size])
            values = np.maximum(values, _RESOLVED * max(values[-1], 1))
            solutions.append(vectors @ (vectors.T @ sums[:, size:] / values[:, None]))
        return Regressed(solutions)


def assist(sites: CoordinatorChannel, kind: type[M]) -> M:
    """The coordinator's side of any `require_low_leverage`, until the sites conclude."""
    heard: Any = sites.conclusion(Regress, kind)
    if not isinstance(heard, Regress):
        return heard
    sites.broadcast(SecureAggregator(sites).ask(heard))
    return sites.conclusion(kind)


def require_low_leverage(
    pooled: PooledRows,
    matrix: Floats,
    others: Sequence[Floats],
    flags: Sequence[tuple[str, int]],
    dummies: NDArray[np.bool_],
) -> None:
    """`matrix` has this site's columns, and `others` those of other fits. `dummies` has those of
    factors and flags alone, as 0 and 1, and `flags` their names, each with the number of variables
    in its term."""
    channel, counted = pooled.coordinator, pooled.counted
    matrix = np.vstack([matrix, *others]) if others else matrix
    words = mix_each(
        (pooled.table.units + pooled.rows.hashes[pooled.rows.training]) ^ salt("signs")
    )
    bits = words[counted].view(np.uint8).reshape(-1, _PROBES // 8)
    roots = np.sqrt(pooled.weights[counted] / (pooled.rows.mean_weight or 1))
    # The intercept, then the matrix, then the dummies, each row times its root weight.
    first, width = 1 + len(matrix), 1 + len(matrix) + len(flags) * (len(flags) > 1)
    gram, ones = np.zeros((width, width)), np.zeros((width, _PROBES))
    blocks = [slice(at, at + _BLOCK_ROWS) for at in range(0, len(bits), _BLOCK_ROWS)]
    block, totals = np.empty((width, _BLOCK_ROWS)), np.zeros((width, 1))
    for rows in blocks:
        own = block[:, : len(roots[rows])]
        own[0], own[1:first] = 1, matrix[:, rows]
        if width > first:
            own[first:] = dummies[:, rows]
        own *= roots[rows]
        gram += own @ own.T
        ones += own @ np.unpackbits(bits[rows]).reshape(-1, _PROBES).astype(np.float64)
        totals += own.sum(axis=1, keepdims=True)
    sets = [range(first), [0, *range(first, width)]][: 1 + (width > first)]
    sums = [np.hstack([gram[np.ix_(at, at)], (2 * ones - totals)[at]]) for at in sets]
    stream = Keystream(channel.common_key())
    bases = [random_basis(stream, len(total)) for total in sums]
    for total, basis in zip(sums, bases, strict=True):
        total[:, : len(basis)] = total[:, : len(basis)] @ basis
    channel.conclude(query := Regress(tuple(map(len, sums))))
    answer(channel, [basis.T @ total for basis, total in zip(bases, sums, strict=True)], query)
    solved = channel.receive(Regressed, limit=MAX_MESSAGE_BYTES).coefficients
    require(len(solved) == len(sets), "a bad regression")
    betas = [m @ expect(x, np.float64, len(m), _PROBES) for m, x in zip(bases, solved, strict=True)]
    require(all((np.abs(beta) < 1e100).all() for beta in betas), "a bad regression")

    def fitted(rows: Any, count: int) -> Floats:
        beta = betas[0][:, :count].T
        return (beta[:, 1:] @ matrix[:, rows] + beta[:, :1]) * roots[rows]

    is_high = False
    for rows in blocks:
        rough = fitted(rows, _FIRST_PROBES)
        if len(at := rows.start + np.flatnonzero((rough * rough).mean(axis=0) > _SUSPECT)):
            signs = np.unpackbits(bits[at], axis=1).T * 2.0 - 1
            is_high |= bool(((fitted(at, _PROBES) * signs).mean(axis=0) > MAX_LEVERAGE).any())
    # Cells of just the floor's rows leave half of it to a main effect, a quarter to a product...
    least = np.array([_MARGIN * pooled.floor.rows / 2**order for _, order in flags])
    are_thin = (betas[1][1:] ** 2).mean(axis=1) * least > 1 if len(betas) > 1 else []
    is_high, *are_thin = pooled.ask(AnySite([is_high, *are_thin]))
    if thin := [name for (name, _), is_thin in zip(flags, are_thin, strict=False) if is_thin]:
        what = f"What {thin[-1]} adds to the other columns, which nearly determine it,"
        raise refusal(pooled.floor, what, "Leave out one of the terms that nearly agree")
    if is_high:
        raise PolicyError(
            f"The formula's terms{', with other fits of the same columns,' * bool(others)} single "
            f"out a row, whose label would show (its leverage is above {MAX_LEVERAGE}). Use fewer "
            "or gentler terms: ns in place of bs or poly, the logarithm of a skewed column, or "
            "terms that have been fitted before. The study can also correct outliers under "
            "[derive]."
        )


def refusal(floor: Floor, what: str, remedy: str) -> HedgerowError:
    """None and too few get the same words, and the words hold no count."""
    lower = "ask the sites for a lower min_leaf" if floor.binds else "lower --min-leaf"
    return PolicyError(
        f"{what} must rest on at least {floor.rows} rows, over all the sites that train. {remedy}, "
        f"or {lower}."
    )
