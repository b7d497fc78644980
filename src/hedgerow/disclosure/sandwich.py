"""Disclosure control for robust errors and for contrasts, which say more than a model does.

A robust variance is a sum of squares, so one large residual or a few people could be most of it.
And enough contrasts' variances add up to the covariance matrix, whose inverse is the Hessian.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hedgerow.crypto.keys import derive
from hedgerow.data.fingerprint import hash_texts, uniform
from hedgerow.disclosure.blur import square_root
from hedgerow.disclosure.floor import RowCounts, effective_rows
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum
from hedgerow.models.design import Floats, Matrix
from hedgerow.models.glm.newton import Mask
from hedgerow.models.glm.sandwich import ByRow, Keys, cluster_sums, outer_products

_BANDS = np.arange(-30, 100)  # of squared residuals, as powers of two
_DOMINANCE = 16  # of one residual's fourth power over the sum of all the others'
_BLUR = 0.007  # the most, as a share of the information in any direction
_CELL_BLUR = 2  # the most, in rows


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


def by_person(coordinator: SiteChannel, values: ByRow, units: Keys) -> Floats:
    """Sums over each person's rows, which may be in several of the site's shards."""
    keys, sums = coordinator.together(*cluster_sums(values, units))
    return sums if (keys[1:] > keys[:-1]).all() else cluster_sums(sums.__getitem__, keys)[1]


class Support(NamedTuple):
    """What robust errors would rest on, over all the sites."""

    n_people: int
    effective_people: float  # by their weights, at the sites that do not coordinate
    has_dominant: bool  # residual, of a row or of a person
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
        fourths = np.append(0, (bands * 4.0**_BANDS)[bands > 0])
        has_dominant = fourths[-1] > _DOMINANCE * fourths[:-1].sum() and bands[bands > 0][-1] == 1
        is_thin = np.zeros(1 + width, bool)
        if units is not None and floor.protects_rows:
            few = counts < np.where(levels.are_categories, floor.rows, floor.rows / 4)
            is_thin[1:] = few[:width]
            for at, term in enumerate(levels.terms, width):  # all its columns differ from those
                if few[at] and counts[at] and (levels.are_categories[at] or len(term) == 1):
                    is_thin[[0, *np.add(term, 1)]] = True
        return cls(round(n_people), float(effective_rows(*sums)), bool(has_dominant), is_thin)


def blurred(
    coordinator: SiteChannel, meat: Floats, levels: Levels, names: Sequence[str], secret: bytes
) -> Floats:
    """A site's part of the sandwich that all contrasts come from. `names` are the coefficients'.

    It is off by about 0.4% in every direction, and by about a row in each cell of two categories
    that has very few. The noise follows the names, so no number of contrasts averages it out.
    """
    matrix, n_outputs = levels.matrix, len(names) // (1 + levels.matrix.width)
    is_category = levels.are_categories
    cells = outer_products(lambda rows: levels.of(rows)[:, is_category], matrix.n_rows)[0]
    is_ample = HiddenAggregator(coordinator).ask(
        AnySite(cells.ravel() >= coordinator.floor.rows / 4)
    )
    terms = np.arange(len(is_category))
    for at, term in enumerate(levels.terms, matrix.width):
        terms[term] = at
    is_small = (cells > 0) & ~is_ample.reshape(cells.shape)
    is_small &= terms[is_category, None] != terms[is_category]
    # A row that changes its level moves a column by about that column's largest value. A reference
    # level's cells follow from the others' by subtraction, so noise on the first's hides them.
    sizes = np.append(np.abs(matrix.numbers).max(axis=1, initial=0), np.ones(matrix.n_indicators))
    columns = [*range(matrix.width), *(term[0] for term in levels.terms)]
    moves = (np.eye(1 + matrix.width)[1:] * sizes[:, None])[columns][is_category]
    one_row = np.tile(moves.T @ is_small @ moves, (n_outputs, n_outputs))

    words = hash_texts([*names, *map(str, range(len(meat) - len(names)))], derive(secret, "blur"))
    anywhere, in_cells = (2 * uniform(words[:, None] + words, np.uint64(k)) - 1 for k in (0, 1))
    squares = n_outputs * (np.square(matrix.numbers).sum() + (matrix.places >= 0).sum())
    per_row = np.diag(meat)[: len(names)].reshape(n_outputs, -1)[:, 1:].sum() / max(squares, 1e-9)
    noisy = meat + in_cells * np.pad(one_row, (0, len(meat) - len(names))) * per_row * _CELL_BLUR
    root = square_root(coordinator.together(meat[None])[0].sum(axis=0))
    return np.asarray(noisy + root @ anywhere @ root * _BLUR)
