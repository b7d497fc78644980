"""Fitting a `Design` from hidden totals, and screening out columns that would expose a few rows.

Every site runs this alike. A column's stored mean and its coefficient are figures about the rows
in which it stands out. So there are three screens:

- outliers: a nearly constant number is dropped, and one that a few values dominate is clipped;
- near-collinearity: a 0/1 column that the others determine in all but a few rows is dropped;
- leverage: columns are dropped until no mix of them singles out one row.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.fingerprint import salt, uniform
from hedgerow.data.table import Kind
from hedgerow.disclosure.basis import JointObjective
from hedgerow.disclosure.categories import common_categories
from hedgerow.disclosure.cells import counter, search
from hedgerow.disclosure.floor import (
    EffectiveRows,
    RowCounts,
    counted_rows,
    effective_rows,
    step_sums,
)
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.query import AnySite, HiddenAggregator, Layout, Query, Sum
from hedgerow.federation.secure_sum import Reals
from hedgerow.models.design import (
    Design,
    Floats,
    Matrix,
    Moments,
    Term,
    categorical_term,
    constant_term,
    is_in_range,
    levels_of,
    numeric_term,
    require_in_range,
)
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.models.glm.newton import MAX_NEWTON_SIZE, Problem, aliased
from hedgerow.models.glm.screening import fences, tails, without_columns
from hedgerow.models.trees.binning import Cells
from hedgerow.protocols.horizontal.job import SiteRows

Bounds = tuple[float, float]
MOST_ROUNDS = 16 * MAX_NEWTON_SIZE  # of solves in the secret basis, for all the screens
_TAIL_BITS = 20  # tails are located to within cells that span an eighth of their values
_UNEVEN = 0.7  # of a site's sum of squares
_DOMINANT = 3  # one row's square, as a multiple of all the clipped squares
_PROBES, _MISS = 8, 0.25  # a row with a leverage of 0.99 is nearly sure to pass every probe
_TIE = 0.81  # of the largest variance; both of a collinear pair have about the same
_MARGIN = 1 - 1e-6  # so that rounding decides nothing at a whole number of rows


class PooledRows(HiddenAggregator):
    """A site's handle on all the sites' training rows, with the floor that the set-up applies."""

    rows: SiteRows

    def __init__(self, coordinator: SiteChannel, rows: SiteRows, floor: Floor) -> None:
        super().__init__(coordinator, rows)
        self.floor, self.table = floor, rows.training_table
        self.weights, self.steps = rows.weights[rows.training], rows.training_steps
        self.counted = counted_rows(coordinator)

    def on(self, channel: SiteChannel) -> "PooledRows":
        return PooledRows(channel, self.rows, self.floor)

    def sizes(self, *masks: NDArray[np.bool_]) -> NDArray[np.int64]:
        """This site's `step_sums` for sets of training rows that may overlap."""
        sums = np.empty((2, len(masks)), np.int64)
        for out, mask in zip(sums.T, masks, strict=True):
            if self.steps is None:
                out[:] = np.count_nonzero(mask)
            else:
                out[:] = (steps := self.steps[mask]).sum(), (steps * steps).sum()
        return sums

    def moments(self, clips: Mapping[str, Bounds | None], weights: Floats) -> dict[str, Moments]:
        return self.ask(_ClippedMoments(clips, weights)) if clips else {}


class _ClippedMoments(Query[SiteRows, dict[str, Moments]]):
    """The moments of some numeric columns, each after clipping to its bounds."""

    clips: Mapping[str, Bounds | None]
    weights: Any

    def layout(self) -> Layout:
        return Reals(3 * len(self.clips))

    def local(self, rows: SiteRows) -> list[Fraction]:
        table, sums = rows.training_table, list[Fraction]()
        for name, clip in self.clips.items():
            sums += Moments.of(name, _clipped(table[name].values, clip), self.weights)
        return sums

    def decode(self, totals: Any) -> dict[str, Moments]:
        return {name: Moments(*totals[3 * at : 3 * at + 3]) for at, name in enumerate(self.clips)}


class PooledDesign(NamedTuple):
    """A design before the screens for collinearity and leverage, and names of features."""

    design: Design
    flags: tuple[str, ...]  # numeric, with only two values
    merged: list[str]  # whose rare categories share a column
    imputed: list[str]  # whose rare levels or blanks count as the mean, or as the usual level


def fit_pooled_design(
    pooled: PooledRows, kinds: Mapping[str, Kind], reference: bool
) -> PooledDesign:
    """With `reference`, categories are dummy-coded: one level of each has no column."""
    design, moments = _first_design(pooled, kinds, reference)
    table, weights = pooled.table, pooled.weights
    sides, spreads = [pooled.sizes()], []
    for feature, term in design.scaled:
        gaps = np.subtract(
            _clipped(table[feature.name].values, term.clip), term.centre, dtype=float
        )
        sides.append(pooled.sizes(gaps < 0, above := gaps > 0))
        own = np.array([weights @ above, weights @ np.fmax(gaps, 0) / term.scale])
        spreads.append(own / float(moments[feature.name].weight))
    terms = dict(zip(kinds, design.terms, strict=True))
    sizes, above_mean, merges = pooled.ask_all(
        EffectiveRows(np.hstack(sides)),
        Sum(np.reshape(spreads, (-1, 2))),
        Sum([_rare_levels(pooled, feature, terms[feature.name]) for feature in design.features]),
    )
    rare, imputed = (list(compress(kinds, n_sites)) for n_sites in merges.T)

    flags, lopsided = [], {}  # the latter have too few rows on one side of their mean
    for (feature, term), fewer, (share, excess) in zip(
        design.scaled, sizes.reshape(-1, 2).min(axis=1), above_mean, strict=True
    ):
        if math.isclose(excess * excess, share * (1 - share)):  # it is less with over two values
            flags.append(feature.name)
        if fewer < pooled.floor.rows:
            lopsided[feature.name] = term
    terms |= {name: Term(levels=term.levels) for name, term in lopsided.items() if name in flags}
    if pooled.rows.mean_weight:  # it then takes more rows to reach the floor
        modes, _ = _screen_outliers(pooled, list(lopsided), pooled.rows.leaf_rows)
        terms |= {name: constant_term(mode, terms[name].levels) for name, mode in modes.items()}
    for name in imputed if pooled.floor.rows > 1 else ():
        terms[name] = _rounded(terms[name], pooled.rows.n_trained)
    return PooledDesign(
        Design(design.features, tuple(terms.values())),
        tuple(name for name in flags if name not in lopsided),
        [name for name in rare if name not in imputed],
        imputed,
    )


def _first_design(
    pooled: PooledRows, kinds: Mapping[str, Kind], reference: bool
) -> tuple[Design, dict[str, Moments]]:
    """From the categories, then the levels' sizes, and then the numbers' moments."""
    table, fewest = pooled.table, pooled.floor.rows
    texts = [name for name, kind in kinds.items() if kind == "text"]
    columns = (table[name].take(pooled.counted) for name in texts)
    named = {
        name: Feature(name, "text", tuple(category.name for category in categories), True)
        for name, (categories, _) in zip(
            texts, common_categories(pooled.coordinator, columns), strict=True
        )
    }
    own = [  # each category, the others and the blanks; or a number's values and its blanks
        step_sums(levels_of(named[name], table), named[name].n_codes + 1, pooled.steps)
        if name in named
        else pooled.sizes(~(blanks := table[name].missing()), blanks)
        for name in kinds
    ]
    totals, have_outliers = pooled.ask_all(
        RowCounts(np.hstack(own), 64),
        AnySite(
            [name not in named and _has_outliers(table[name].values, fewest) for name in kinds]
        ),
    )
    ends = np.cumsum([part.shape[1] for part in own])[:-1]
    sums = dict(zip(kinds, np.split(totals, ends, axis=1), strict=True))
    sizes = {name: effective_rows(*sums[name]) for name in kinds if name not in named}
    present = [name for name in sizes if sizes[name][0] >= fewest]
    suspects = [name for name in compress(kinds, have_outliers) if name in present]
    modes, clips = _screen_outliers(pooled, suspects, fewest)
    varied = {name: clips.get(name) for name in present if name not in modes}
    moments = pooled.moments(varied, pooled.weights)

    def term_of(name: str) -> Term:
        term = numeric_term(moments.get(name), min(sizes[name]) >= fewest)
        if name in modes:
            return constant_term(modes[name], term.levels)
        return replace(term, clip=clips[name]) if name in clips and term.scale else term

    encodings = [
        categorical_term(named[name], sums[name], fewest, reference, table.declared_levels(name))
        if name in named
        else (Feature(name, kind), term_of(name))
        for name, kind in kinds.items()
    ]
    features, terms = zip(*encodings, strict=True)
    return Design(features, terms), moments


def _rare_levels(pooled: PooledRows, feature: Feature, term: Term) -> list[bool]:
    """Whether this site has a category with no name, and a level with no column of its own."""
    column = pooled.table[feature.name]
    if feature.kind != "text":
        return [False, not term.levels and bool(column.missing().any())]
    levels = levels_of(feature, pooled.table)
    is_rare = (levels >= len(feature.categories)) & ~column.missing()
    return [bool(is_rare.any()), not np.isin(levels, [*term.levels, term.usual or 0]).all()]


def _rounded(term: Term, n_rows: int) -> Term:
    """An exact mean of whole numbers would show its denominator, and so how few are blank."""
    if not term.scale:
        return term
    step = math.ldexp(1, math.frexp(term.scale * min(8 / n_rows, 1 / 8))[1])
    centre, scale = (round(value / step) * step for value in (term.centre, term.scale))
    return replace(term, fill=centre, centre=centre, scale=scale)


def _clipped(values: NDArray[Any], bounds: Bounds | None) -> NDArray[Any]:
    return np.clip(values, *bounds, dtype=float) if bounds else values


# Outliers


def _has_outliers(values: NDArray[Any], fewest: int) -> bool:
    """Whether a few of this site's values hold most of their variance. If that is so at no site,
    there is nothing for `_screen_outliers` to find."""
    if not is_in_range(values):
        values = values[~np.isnan(values)]
    if fewest == 1 or not len(values) or not is_in_range(values):
        return False
    squares = np.square(values - values.mean(dtype=float), dtype=float)
    most = _UNEVEN * squares.sum()
    if len(squares) <= fewest or squares.max() * fewest < most:
        return len(squares) <= fewest
    return bool(np.partition(squares, -fewest)[-fewest:].sum() >= most)


def _screen_outliers(
    pooled: PooledRows, names: Sequence[str], fewest: int
) -> tuple[dict[str, float], dict[str, Bounds]]:
    """The mode of each column that is nearly constant, and bounds for each that is to be clipped.

    Most columns are merely skewed, and are neither.
    """
    if not names:
        return {}, {}
    table, weights = pooled.table, pooled.weights

    def is_worth_refining(_number: int, cells: Cells) -> NDArray[np.bool_]:
        (first, last), places = tails(cells, fewest), np.arange(len(cells.low))
        return (places == first) | (places == last) | (cells.sizes > cells.sizes.sum() - fewest)

    count = counter([[table[name].values[pooled.counted]] for name in names])
    histograms = search(pooled.coordinator, len(names), count, is_worth_refining, _TAIL_BITS)
    modes, bounds, off_mode = {}, {}, []
    for name, cells in zip(names, histograms, strict=True):
        values = table[name].values[~table[name].missing()]
        require_in_range(name, values)
        if cells.sizes.sum() - cells.sizes.max(initial=0) < fewest:
            modes[name] = float(cells.value_ranges()[0][cells.sizes >= fewest].sum())
            # Cells are of 32-bit values, and large numbers may vary within one.
            sizes = np.unique(values[pooled.counted], return_counts=True)[1]
            off_mode.append(sizes.sum() - sizes.max(initial=0))
        elif fence := fences(cells, np.inf, fewest):
            bounds[name] = _rounded_outwards(*fence)
    # Exact moments with and without clipping would differ by the values beyond the bounds.
    noisy_weights = weights * (0.5 + uniform(table.units, salt("screening")))
    extremes = []
    for name, rough in pooled.moments(bounds, noisy_weights).items():
        values, (low, high) = table[name].values.astype(float), bounds[name]
        # A floor that does not bind clips only what would swamp the other values.
        least = _DOMINANT * rough.deviation**2 if pooled.floor.binds else 8 * (high - low) ** 2
        squares = (weights * (values - rough.mean) ** 2)[(values < low) | (values > high)]
        extremes.append(squares.max(initial=0) > least * float(rough.weight))
    n_off_mode, has_extreme = pooled.ask_all(Sum([*off_mode, 0]), AnySite([*extremes, False]))
    return (
        dict(compress(modes.items(), n_off_mode < fewest)),
        dict(compress(bounds.items(), has_extreme)),
    )


def _rounded_outwards(low: float, high: float) -> Bounds:
    """Round bounds tell only the order of magnitude of the few values that they came from."""
    step = math.ldexp(1, math.frexp(high - low)[1] - 2)
    return math.floor(low / step) * step, math.ceil(high / step) * step


# Near-collinearity and leverage


def without_near_collinear(pooled: PooledRows, design: Design, flags: Collection[str]) -> Design:
    """Drop 0/1 columns that the others determine in all but a few rows, since the coefficient
    would be those rows' labels. The later of the nearest pair goes first. Exact duplicates stay.

    A column's residual sum of squares on the others is the reciprocal of its diagonal entry in the
    inverse Gram matrix. That is solved in the secret basis, so nobody learns a cross-tabulation.
    """
    scaled = [at for at, (feature, _) in enumerate(design.scaled) if feature.name in flags]
    places = [*scaled, *range(len(design.scaled), design.width)]
    features = {design.columns[at][0].name for at in places}
    if pooled.floor.rows == 1 or len(features) < 2 or len(places) >= MAX_NEWTON_SIZE:
        return design
    table, size = pooled.table, 1 + len(places)
    ones = np.ones((1 + len(scaled), table.n_rows))
    for out, (feature, term) in zip(ones[1:], (design.scaled[at] for at in scaled), strict=True):
        out[:] = table[feature.name].values > np.float64(term.centre)
    matrix = Matrix(ones, *design.indicators(table)).take(pooled.counted)
    gram, zeros = matrix.gram(np.ones(matrix.n_rows)), np.zeros(size)
    solver = JointObjective(pooled.coordinator, lambda *_: Derivatives(0.0, zeros, gram))
    counts = solver.total(gram[0])
    # Two equal groups leave half of either's size. In a small table, columns that are merely
    # correlated leave as little, so a column must also have lost most of its own sum of squares.
    least = np.minimum(counts * (1 - counts / counts[0]) / 3, pooled.floor.rows / 2) * _MARGIN
    problem = Problem(zeros, np.ones(size, bool), zeros, zeros)
    while True:
        if len(null_space := solver.first_step(problem)[1]):
            is_free = problem.is_free & ~aliased(null_space)
            solver.step(dataclasses.replace(problem, is_free=is_free), [zeros])
        variances = solver.variances(np.empty((0, size)))
        if not (variances := variances * (variances * least > 1)).any():
            break
        problem.is_free[np.flatnonzero(variances > _TIE * variances.max())[-1]] = False
    unwanted = np.zeros(design.width, bool)
    unwanted[places] = ~problem.is_free[1:]
    return without_columns(design, unwanted)


def without_high_leverage(pooled: PooledRows, design: Design, flags: Collection[str]) -> Design:
    """Drop columns until no row has a leverage near 1, at which its fitted value is its label.

    The sites regress secret random signs on the columns, and look for a row that is always fitted.
    """
    has_numbers = any(feature.name not in flags for feature, _ in design.scaled)
    if pooled.floor.rows == 1 or not has_numbers or design.width >= MAX_NEWTON_SIZE:
        return design
    counted, zeros = pooled.counted, np.zeros(1 + design.width)
    matrix = design.encode(pooled.table).take(counted)
    words = (pooled.table.units + pooled.rows.hashes[pooled.rows.training])[counted]
    weights = pooled.weights[counted] / (pooled.rows.mean_weight or 1)
    roots, no_contrasts = np.sqrt(weights), np.empty((0, len(zeros)))

    def sums(values: Floats) -> Floats:
        return np.append(values.sum(), matrix.sums(values[None]))

    def gram(weights: Floats) -> Floats:
        first = sums(weights)
        return np.block([[first], [first[1:, None], matrix.gram(weights)]])

    def least_squares(hessian: Floats, signs: Floats) -> tuple[JointObjective, Floats]:
        solver = JointObjective(
            pooled.coordinator, lambda *_: Derivatives(0.0, -sums(roots * signs), hessian)
        )
        step, null_space = solver.first_step(problem)
        if len(null_space):
            problem.is_free[aliased(null_space)] = False
            step = solver.step(problem, [zeros])
        return solver, step.move if step else zeros

    whole, unwanted = gram(weights), np.zeros(len(zeros), bool)
    while True:
        problem, is_fitted = Problem(zeros, ~unwanted, zeros, zeros), np.ones(len(words), bool)
        for probe in range(_PROBES):
            signs = np.sign(uniform(words, salt("probe", probe)) - 0.5)
            solver, beta = least_squares(whole, signs)
            is_fitted &= np.abs(roots * (beta[0] + matrix.times(beta[None, 1:])[0]) - signs) < _MISS
            if not pooled.ask(AnySite([is_fitted.any()])).any():
                return without_columns(design, unwanted[1:])
        # The columns that single the row out are those whose variances depend on its weight.
        before = solver.variances(no_contrasts)
        after = least_squares(gram(weights / (1 + is_fitted)), signs)[0].variances(no_contrasts)
        rises = (after / np.where(before > 0, before, np.inf) - 1).clip(0)
        rises[0] = 0
        unwanted[np.flatnonzero(rises >= _TIE * rises.max())[-1]] = True
        if unwanted[1:].all() or not rises.any():
            return without_columns(design, unwanted[1:])
