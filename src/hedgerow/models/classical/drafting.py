"""Drawing up a design, from sums over all sites or from one table."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.table import Table, fold
from hedgerow.data.usual import with_usual
from hedgerow.models.binning import MAX_CODES
from hedgerow.models.classical.design import Design, Term, is_moderate, levels_of, require_moderate
from hedgerow.models.classical.matrix import Floats
from hedgerow.models.own_coding import own_categories


class Moments(NamedTuple):
    """Weighted sums over the values that are not blank. They add across sites."""

    weight: Fraction
    total: Fraction
    squares: Fraction

    @classmethod
    def of(cls, name: str, values: NDArray[Any], weights: Floats) -> "Moments":
        values = values.astype(np.float64)
        if not is_moderate(values):
            present = ~np.isnan(values)
            values, weights = values[present], weights[present]
            require_moderate(name, values)
        # Rounding only what is left after a shift lets a variance survive a large mean.
        shift = float(values[0]) if len(values) else 0.0
        values -= shift
        weighted = values * weights
        weight, total, squares = weights.sum(), weighted.sum(), np.einsum("i,i", weighted, values)
        return cls(
            Fraction(weight),
            _exactly([total], [weight, shift]),
            _exactly([squares], [2 * shift, total], [weight, shift, shift]),
        )

    @property
    def mean(self) -> float:
        return float(self.total / self.weight) if self.weight else 0.0

    @property
    def deviation(self) -> float:
        if not self.weight:
            return 0.0
        variance = float(self.squares / self.weight - (self.total / self.weight) ** 2)
        return max(variance, 0.0) ** 0.5


def _exactly(*products: Sequence[float]) -> Fraction:
    """Their sum. This is quicker than fractions' own, as the denominators are powers of two."""
    numerator, denominator = 0, 1
    for factors in products:
        above = below = 1
        for over, under in map(float.as_integer_ratio, factors):
            above, below = above * over, below * under
        common = max(denominator, below)
        numerator = numerator * (common // denominator) + above * (common // below)
        denominator = common
    return Fraction(numerator, denominator)


def number_term(moments: Moments | None, flags_blanks: bool) -> Term:
    """Blanks become the mean. There are no `moments` of too few values."""
    levels = (0,) * bool(flags_blanks)
    if moments is None or not (deviation := moments.deviation):
        return constant_term(moments.mean if moments else 0, levels)
    return Term(moments.mean, moments.mean, deviation, levels=levels)


def constant_term(value: float, levels: tuple[int, ...]) -> Term:
    """To a float32's digits, so that one which is only nearly constant looks the same."""
    return Term(float(str(np.float32(value))), levels=levels)


def draft_text(
    named: Feature, sums: NDArray[Any], minimum: int, reference: bool, declared: Sequence[str] = ()
) -> tuple[Feature, Term]:
    """`sums` are of the weights and of their squares: for each category, the rest and the blanks.

    Categories of fewer than `minimum` effective rows are pooled, as are single rows. A level that
    is still so small counts as the usual one: the commonest or, as a `reference`, the first
    that is `declared`, or else the first in alphabetical order, as in R.
    """

    def sizes(sums: NDArray[Any]) -> Floats:
        return np.asarray(sums[0] / np.maximum(sums[1], 1) * sums[0] * (1 + 1e-9))

    is_kept = sizes(sums[:, :-2]) >= max(minimum, 2)
    rare, blanks = sums[:, :-1].sum(axis=1) - sums[:, :-2][:, is_kept].sum(axis=1), sums[:, -1]
    categories = tuple(compress(named.categories, is_kept))
    feature = Feature(named.name, "text", categories, bool(sizes(rare) >= minimum))
    rest = [rare, blanks] if feature.pools_rare else [rare + blanks]
    by_level = sizes(np.column_stack([sums[:, :-2][:, is_kept], *rest]))
    common = np.flatnonzero(by_level >= minimum).tolist()
    if len(common) < 2:
        return feature, Term()
    codes = {fold(name): code for code, name in enumerate(categories)}
    listed = (codes[name] for name in map(fold, declared) if name in codes)
    usual = next(listed, common[0]) if reference else int(np.argmax(by_level))
    levels = tuple(level for level in common if level != usual or not reference)
    return feature, Term(levels=levels, usual=usual)


def own_design(
    table: Table,
    names: Sequence[str],
    weights: Floats | None = None,
    *,
    minimum: int = 1,
    reference: bool = False,
) -> Design:
    """For columns whose rows are all in this table."""
    weights = np.ones(table.n_rows) if weights is None else weights
    features, terms = [], []
    for name in names:
        column = table[name]
        n_blanks = int(column.missing().sum())
        n_values = table.n_rows - n_blanks
        if column.kind == "text":
            named = replace(own_categories(name, column, MAX_CODES - 1, minimum), pools_rare=True)
            counts = np.bincount(levels_of(named, table), minlength=named.n_codes + 1)
            declared = table.declared_levels(name)
            feature, term = draft_text(named, np.array([counts] * 2), minimum, reference, declared)
        else:
            moments = Moments.of(name, column.values, weights)
            feature = Feature(name, column.kind)
            term = number_term(
                moments if n_values >= minimum else None, min(n_values, n_blanks) >= minimum
            )
        features.append(feature)
        terms.append(term)
    return Design(with_usual(features, table.known.usual), tuple(terms))
