"""Disclosure control for robust errors and for contrasts, which say more than a model does.

A robust variance is a sum of squares, so one large residual or a few people could be most of it.
And enough contrasts' variances add up to the covariance matrix, whose inverse is the Hessian.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import keyed_words
from hedgerow.disclosure.blur import square_root
from hedgerow.disclosure.floor import RowCounts, effective_rows
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum
from hedgerow.models.design import Floats, Matrix, row_blocks
from hedgerow.models.glm.newton import Mask
from hedgerow.models.glm.sandwich import ByRow, Keys, cluster_sums, outer_products

_BANDS = np.arange(-30, 100)  # of squared residuals, as powers of two
_DOMINANCE = 16  # of one residual's fourth power over the sum of all the others'
_NARROW = 0.02  # of a column's deviation
_BLUR = 0.004  # a deviation, as a share of the information in any direction
_CELL_BLUR = 1.2  # a deviation, in rows
_SIGNS = 8 * (-1.0) ** (np.arange(64) // [[1], [2]])  # two sketches' products have the deviation 1


@dataclass(frozen=True)
class Levels:
    """Sets of a site's rows: those above each column's mean, which for a 0/1 column are those that
    have it; and then, for each term, those that are in none of its columns' sets."""

    matrix: Matrix
    terms: Sequence[Sequence[int]]  # each one's columns
    is_binary: Mask  # for each column

    def of(self, rows: slice) -> Floats:
        is_in = self.matrix.take(rows).dense() > 0
        others = (~is_in[:, columns].any(axis=1) for columns in self.terms)
        return np.column_stack([is_in, *others]).astype(float)

    @property
    def are_categories(self) -> Mask:
        return np.append(self.is_binary, [self.is_binary[term].all() for term in self.terms]) > 0

    @property
    def are_like_categories(self) -> Mask:
        """With numbers that have about one value in half of these rows, as `I(2 * flag)` has."""
        is_like = self.is_binary.copy()
        for at, values in enumerate(self.matrix.numbers if self.matrix.n_rows else ()):
            some = np.sort(values[:: 1 + len(values) // 4096])
            half = (len(some) - 1) // 2
            is_like[at] |= (some[half:] - some[: len(some) - half]).min() < _NARROW
        return np.append(is_like, [is_like[term].all() for term in self.terms]) > 0


def by_person(coordinator: SiteChannel, values: ByRow, units: Keys) -> Floats:
    """Sums over each person's rows, which may be in several of the site's shards."""
    keys, sums = coordinator.together(*cluster_sums(values, units))
    return sums if (keys[1:] > keys[:-1]).all() else cluster_sums(sums.__getitem__, keys)[1]


class Support(NamedTuple):
    """What robust errors would rest on, over all the sites."""

    n_people: int
    effective_people: float  # by their weights, at the sites that do not coordinate
    limit: float  # squared residuals from this size dominate the others; 0 if too few others remain
    inflation: float  # the sum of all the squared residuals over that of the others, rounded up
    is_thin: Mask  # for the intercept and each column: whether it rests on too few people

    @classmethod
    def of(
        cls,
        coordinator: SiteChannel,
        levels: Levels,
        weights: Floats,
        units: Keys | None,
        residuals: Floats,
    ) -> "Support":
        """`units` are the rows' people, if errors are clustered, and `residuals` then theirs."""
        floor, width = coordinator.floor, levels.matrix.width

        def values(rows: slice) -> Floats:
            own = weights[rows, None]
            return np.hstack([own, levels.of(rows)]) if floor.protects_rows else own

        people = values(slice(0)) if units is None else by_person(coordinator, values, units)
        sizes = people[:, 0] * (not coordinator.coordinates)
        powers = np.frexp(residuals[residuals != 0] ** 2)[1].clip(_BANDS[0], _BANDS[-1])
        bands = np.bincount(powers - _BANDS[0], minlength=len(_BANDS)) * floor.protects_rows
        (n_people, *sums), counts, bands = HiddenAggregator(coordinator).ask_all(
            Sum([float(len(people)), sizes.sum(), sizes @ sizes]),
            RowCounts(np.count_nonzero(people[:, 1:], axis=0)),
            RowCounts(bands),
        )
        is_thin = np.zeros(1 + width, bool)
        if units is not None and floor.protects_rows:
            few = counts < np.where(levels.are_categories, floor.rows, floor.rows / 4)
            is_thin[1:] = few[:width]
            for at, term in enumerate(levels.terms, width):  # all its columns differ from those
                if few[at] and counts[at] and (levels.are_categories[at] or len(term) == 1):
                    is_thin[[0, *np.add(term, 1)]] = True
        effective = float(effective_rows(*sums))
        return cls(round(n_people), effective, *_dominant(bands, floor.rows), is_thin)


def _dominant(counts: NDArray[np.int64], floor: int) -> tuple[float, float]:
    """`Support.limit` and `inflation`, from the counts in `_BANDS`."""
    tops, counts, end = 2.0 ** _BANDS[counts > 0], counts[counts > 0], np.count_nonzero(counts)
    while end and counts[end - 1] == 1:
        if tops[end - 1] ** 2 <= _DOMINANCE * (counts * tops**2)[: end - 1].sum():
            break
        end -= 1
    if end == len(counts):
        return np.inf, 1.0
    if counts[:end].sum() < floor:
        return 0.0, 1.0
    others = (counts * tops)[:end].sum() * np.log(2)  # about the middle of each band
    return float(tops[end] / 2), float(1 + tops[end:].sum() / others)


def blurred(
    coordinator: SiteChannel, meat: Floats, levels: Levels, n_outputs: int, units: Keys
) -> Floats:
    """A site's part of the sandwich that all contrasts come from. `units` are its rows'.

    It is off by about 0.4% in every direction, and by about a row in each cell of two categories
    that has very few. The noise follows the columns' values, so neither more contrasts nor more
    fits with the columns renamed, rescaled or slightly changed average it out.
    """
    matrix, size = levels.matrix, n_outputs * (1 + levels.matrix.width)
    own_cells = outer_products(levels.of, matrix.n_rows)[0]
    cells, whole = (x.sum(axis=0) for x in coordinator.together(own_cells[None], meat[None]))
    is_ample = HiddenAggregator(coordinator).ask(
        AnySite(cells.ravel() >= coordinator.floor.rows / 4)
    )
    terms, is_category = np.arange(len(cells)), levels.are_like_categories
    for at, term in enumerate(levels.terms, matrix.width):
        terms[term] = at
    is_small = (cells > 0) & ~is_ample.reshape(cells.shape)
    is_small &= (terms[:, None] != terms) & is_category & is_category[:, None]
    # A row that changes its level moves a column by about that column's largest value. A reference
    # level's cells follow from the others' by subtraction, so noise on the first's hides them.
    sizes = np.append(np.abs(matrix.numbers).max(axis=1, initial=0), np.ones(matrix.n_indicators))
    columns = [*range(matrix.width), *(term[0] for term in levels.terms)]
    moves = (np.eye(1 + matrix.width)[1:] * sizes[:, None])[columns]
    one_row = np.tile(moves.T @ is_small @ moves, (n_outputs, n_outputs))

    sketches = _sketches(coordinator, matrix, units)
    sketches = np.vstack([np.roll(sketches, output, axis=1) for output in range(n_outputs)])
    sketches = np.pad(sketches, [(0, len(meat) - size), (0, 0)])  # a baseline's parameters
    anywhere, in_cells = (sketches * signs @ sketches.T for signs in _SIGNS)
    squares = n_outputs * (np.square(matrix.numbers).sum() + (matrix.places >= 0).sum())
    per_row = np.diag(meat)[:size].reshape(n_outputs, -1)[:, 1:].sum() / max(squares, 1e-9)
    noisy = meat + in_cells * np.pad(one_row, (0, len(meat) - size)) * per_row * _CELL_BLUR
    root = square_root(whole)
    return np.asarray(noisy + root @ anywhere @ root * _BLUR)


def _sketches(coordinator: SiteChannel, matrix: Matrix, units: Keys) -> Floats:
    """(1 + width, 64): for the intercept and each centred column, its sums under secret signs of
    the rows, scaled to the length 1. Like columns have like sketches."""
    words = keyed_words(derive(b"contrasts", "blur"), np.column_stack([units, units]))
    sums = np.zeros((65, 1 + matrix.width))
    for rows in row_blocks(matrix.n_rows, 64):
        signs = np.unpackbits(words[rows, None].astype("<u8").view(np.uint8), axis=1).T * 2.0 - 1
        signs = np.vstack([np.ones(signs.shape[1]), signs])
        sums += np.column_stack([signs.sum(axis=1), matrix.take(rows).sums(signs)])
    totals, *parts = coordinator.together(sums[None])[0].sum(axis=0)
    sketches = np.transpose(parts)
    sketches[1:] -= np.outer(totals[1:] / max(totals[0], 1), sketches[0])
    sketches[1:] += 1e-6 * sketches[0, ::-1]  # for a column that is constant at this site
    return np.asarray(sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(1e-30))
