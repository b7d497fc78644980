"""The design of a regression with a formula, from hidden totals. Every site runs this alike.

1. Each variable is settled: a factor's levels, a spline's knots, a polynomial's recurrence.
2. Each term is held against the floor, and the columns are standardised.
3. No mix of the columns may single out a row (`leverage.py`), even with those of earlier fits
   (`history.py`).

The analyst has named every term, so nothing is dropped, merged or clipped: the job stops instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from math import hypot, prod
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import KIND_WORDS, Feature
from hedgerow.data.table import Kind, fold, format_value
from hedgerow.data.values import places_of
from hedgerow.disclosure.categories import HashedValues, find_values, spell_out
from hedgerow.disclosure.floor import effective_rows, step_sums
from hedgerow.errors import DataError, MissingColumnError, PolicyError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, Sum, in_lockstep
from hedgerow.models.design import Design, Floats, Moments, Term, is_in_range
from hedgerow.models.formula.expression import Expression
from hedgerow.models.formula.terms import MAX_WIDTH, SITE, Formula, evaluated, source
from hedgerow.models.formula.variables import SPLINES, Variable
from hedgerow.models.target import classes_from, in_declared_order
from hedgerow.models.trees.binning import MAX_CODES
from hedgerow.protocols.horizontal.parametric import ExactSums
from hedgerow.protocols.horizontal.setup.history import TOO_MANY, History, Product
from hedgerow.protocols.horizontal.setup.knots import reach, with_knots, with_recurrence
from hedgerow.protocols.horizontal.setup.leverage import refusal, require_low_leverage
from hedgerow.protocols.horizontal.setup.screening import PooledRows

_LIGHT_TAILS = 0.1  # a bound on the sum of a column's squared leverages
_MOST_CELLS = 1 << 14  # of one term
_MERGE = "Merge rare levels under [derive] in the study, or leave the term out"
_LOG = "A logarithm needs values above 0, which log(x + 1) gives to counts"
_LARGEST, _HUGE = 1e18, 9e24  # of a term's root mean square; and a value that alone exceeds it
Codes = tuple[NDArray[Any], int]  # each row's cell, and the number of cells


class Settled(NamedTuple):
    """A variable, and this site's training rows of it."""

    variable: Variable
    values: Floats  # or a factor's codes
    moments: Moments | None = None  # of numbers


class FormulaFit:
    """The three steps, on one site's training rows."""

    def __init__(
        self,
        pooled: PooledRows,
        formula: Formula,
        kinds: Mapping[str, Kind],
        history: History | None,
    ) -> None:
        self._history = history
        self._pooled, self._names = pooled, pooled.coordinator.names
        self._asked = formula.over(list(kinds))
        self._kinds = {fold(name): kind for name, kind in kinds.items()}
        for name in self._asked.columns:
            if fold(name) not in (*self._kinds, SITE):
                raise MissingColumnError(f"The formula's {name!r} is not a feature.", column=name)
        used = set(map(fold, self._asked.columns))
        self._features = tuple(Feature(n, kind) for n, kind in kinds.items() if fold(n) in used)
        self._settled: dict[int, Settled] = {}
        self._flags: dict[str, Codes] = {}  # numeric columns with two values, by folded name
        self._margins: dict[str, Product] = {}  # numeric columns without outliers, as they are
        self._others: list[Product] = []  # terms that are screened beside the formula's
        self._n_others = 0  # their columns, at the site that remembers most

    def design(self, is_penalised: bool, channel: SiteChannel) -> tuple[Design, Floats]:
        """Steps 1 and 2. Also this site's standardised (columns, rows). Only a penalty needs the
        columns' own moments, which cost a round trip."""
        pooled, asked = self._pooled.on(channel), self._asked
        tasks = [partial(self._settle, at) for at in range(len(asked.variables))]
        numeric = [f.name for f in self._features if f.kind != "text"]
        tasks += [partial(self._find_flag, name) for name in numeric if pooled.floor.rows > 1]
        tasks += [partial(self._history.identify, pooled)] if self._history else []
        _together(channel, tasks)
        settled = [self._settled[at] for at in range(len(asked.variables))]
        formula = replace(asked, variables=tuple(each.variable for each in settled))
        checks = [partial(self._require_floor, term) for term in formula.terms]
        checks += [partial(self._recall, formula)] * bool(self._history and formula.terms)
        _together(channel, checks * (pooled.floor.rows > 1))
        matrix = formula.matrix([each.values for each in settled], pooled.table.n_rows)
        spreads = list(self._rough_spreads(formula))
        if is_penalised and spreads:
            own = [part for column in matrix for part in Moments.of("", column, pooled.weights)]
            sums = iter(pooled.ask(ExactSums(own)))
            spreads = [(m.mean, m.deviation) for m in map(Moments, sums, sums, sums)]
        are_dummies = [
            all(formula.variables[at].levels for at in term)
            for term, names in zip(formula.terms, formula.names, strict=True)
            for _ in names
        ]
        terms = []
        for column, (mean, deviation), is_dummy in zip(matrix, spreads, are_dummies, strict=True):
            centre = mean if formula.has_intercept and not is_dummy else 0.0
            scale = 1.0 if is_dummy else hypot(deviation, mean - centre) or 1.0
            terms.append(Term(centre=centre, scale=scale))
            column -= centre
            column /= scale
        return Design(self._with_categories(formula), tuple(terms), formula), matrix

    def _rough_spreads(self, formula: Formula) -> Iterator[tuple[float, float]]:
        """Each column's mean and deviation, as if its variables were independent."""

        def of(at: int, is_full: bool) -> list[tuple[float, float]]:
            variable, _, moments = self._settled[at]
            width = len(variable.names(is_full))
            if variable.kind == "poly":
                return [(0.0, self._pooled.rows.n_trained**-0.5)] * width
            if not moments or variable.kind in SPLINES:
                return [(1 / (width + 1), 0.5)] * width
            m, s = moments.mean, moments.deviation
            return [(m**k, k * s * (abs(m) + s) ** (k - 1)) for k in range(1, width + 1)]

        def times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
            return a[0] * b[0], hypot(a[1] * b[1], a[1] * b[0], a[0] * b[1])

        for term in formula.coding:
            for parts in product(*(of(*part) for part in term[::-1])):
                yield reduce(times, parts)

    def screen(self, design: Design, matrix: Floats) -> tuple[str, ...]:
        """Step 3. Returns the names of the columns that have only a few values."""
        formula, discrete = design.formula, {}
        assert formula
        for at, (variable, values, _) in self._settled.items():
            if variable.levels:
                discrete[at] = values
            elif variable.kind == "value" and (flag := self._flags.get(fold(variable.of.name))):
                discrete[at] = flag[0]
        flags = [
            (name, len(term))
            for term, names in zip(formula.terms, formula.names, strict=True)
            for name in names * all(at in discrete for at in term)
        ]
        if self._pooled.floor.rows > 1 and design.width:
            dummies = np.array(list(formula.products([], discrete)), bool)
            table = self._pooled.table
            others = [column for term in self._others for column in term.columns(table)]
            others += [np.zeros(table.n_rows)] * (self._n_others - len(others))
            require_low_leverage(self._pooled, matrix, others, flags, dummies)
        if self._history:
            terms = [*self._plain_terms(formula), *Product.all_of(design)]
            self._history.add(formula, terms, self._pooled.rows.n_effective)
        return tuple(name for name, _ in flags)

    def _plain_terms(self, formula: Formula) -> list[Product]:
        factors = [v for v in formula.variables if v.levels]
        dummies = [
            Product(((v, False),), (), (Term(scale=1.0),) * len(v.levels[1:])) for v in factors
        ]
        return [term for _, term in sorted(self._margins.items())] + dummies

    def _recall(self, formula: Formula, channel: SiteChannel) -> None:
        assert self._history
        parts = [tuple((formula.variables[at], full) for at, full in t) for t in formula.coding]
        own = [Product(each, (), ()) for each in parts]
        self._others = self._history.beside(own, self._plain_terms(formula))
        width = sum(len(term.units) for term in self._others)
        has_more = self._pooled.on(channel).ask(AnySite(np.arange(MAX_WIDTH + 1) < width))
        if has_more.all():
            raise PolicyError(TOO_MANY)
        self._n_others = int(has_more.sum())

    # Step 1

    def _settle(self, at: int, channel: SiteChannel) -> None:
        pooled, variable = self._pooled.on(channel), self._asked.variables[at]
        kinds = {name: self._kinds.get(fold(name), "text") for name in variable.of.columns}
        for name, kind in kinds.items():
            if source(pooled.table, name).missing().any() or kind == "empty":
                raise DataError(
                    f"Column {name!r} has blanks, which a formula does not fill with a mean. Use "
                    "complete cases or multiple imputation."
                )
        is_plain = variable.kind == "value" and variable.name == variable.of.name
        if variable.kind == "factor" or (is_plain and {*kinds.values()} <= {"text", "boolean"}):
            variable = self._with_levels(pooled, variable)
            codes = variable.codes(source(pooled.table, variable.of.name))
            if np.isnan(codes).any():  # at a site whose rows did not count
                raise refusal(pooled.floor, f"Each level of {variable.name}", _MERGE)
            self._settled[at] = Settled(variable, codes)
            return
        if texts := [name for name, kind in kinds.items() if kind == "text"]:
            raise DataError(
                f"{variable.name} needs numbers, but {texts[0]!r} holds {KIND_WORDS['text']}."
            )
        values = evaluated(variable, self._features, pooled.table)
        if not is_in_range(values):
            if pooled.floor.rows == 1:
                raise DataError(
                    f"{variable.name} is undefined or beyond 1e25 in some rows. {_LOG}."
                )
            # `_sides` refuses it as it would a steep one. An error of its own would tell, for any
            # chosen multiple, whether the greatest value overflows.
            values = np.nan_to_num(values, nan=_HUGE).clip(-_HUGE, _HUGE)
        moments = _moments(pooled, variable.name, values)
        if _size(moments) > _LARGEST and pooled.floor.rows > 1:
            variable = replace(variable, kind="value", n_knots=0, knots=())
        elif variable.kind != "value" and not moments.deviation:
            raise DataError(f"{variable.name} is of a constant. Leave the term out.")
        if variable.kind in SPLINES:
            variable = with_knots(pooled, variable, values, moments)
        elif variable.kind == "poly":
            variable = with_recurrence(pooled, variable, values, moments)
        self._settled[at] = Settled(variable, values, moments)

    def _with_levels(self, pooled: PooledRows, variable: Variable) -> Variable:
        name, fewest = variable.of.name, pooled.floor.rows
        kind, levels = self._kinds.get(fold(name), "text"), tuple(self._names)
        if not self._is_site(variable):
            values = [HashedValues(pooled.table[name].take(pooled.counted))]
            (found,) = find_values(pooled.coordinator, values, fewest, MAX_CODES - 1, True)
            if found.is_cut_short:
                raise DataError(f"{variable.name} has more than {MAX_CODES - 1} levels.")
            if found.other_rows or not len(found.rows):
                raise refusal(pooled.floor, f"Each level of {variable.name}", _MERGE)
            written = [c.usual or c.name for c in spell_out(pooled.coordinator, values, [found])[0]]
            ordered = in_declared_order(
                classes_from("text", written), pooled.table.declared_levels(name)
            )
            if kind == "number":
                ordered = tuple(sorted(written, key=float))
            levels = tuple(
                format_value(x).upper() if kind == "boolean" else str(x) for x in ordered
            )
        if len(levels) < 2:
            raise DataError(f"{variable.name} has only one level. Leave the term out.")
        wanted = [*[variable.reference] * (variable.reference is not None), *variable.levels]
        places = places_of(list(map(str, wanted)), levels)
        if -1 in places or (variable.levels and len(set(places)) < len(levels)):
            raise SettingError(f"The levels of {variable.name} are {', '.join(map(repr, levels))}.")
        levels = tuple(levels[at] for at in dict.fromkeys([*places, *range(len(levels))]))
        return replace(variable, kind="factor", levels=levels, reference=None)

    def _is_site(self, variable: Variable) -> bool:
        return fold(variable.of.name) == SITE and SITE not in self._kinds

    def _find_flag(self, name: str, channel: SiteChannel) -> None:
        """A number with two values divides the rows as a factor does. One without outliers could
        be fitted as it is, with no formula."""
        pooled, values = (
            self._pooled.on(channel),
            self._pooled.table[name].values.astype(np.float64),
        )
        if not is_in_range(values):  # which `_settle` refuses
            values = np.zeros_like(values)
        moments = _moments(pooled, name, values, np.ones(len(values)))
        gaps = (values - moments.mean) / (moments.deviation or 1)
        own = [np.count_nonzero(gaps > 0), gaps.clip(0).sum(), (squares := gaps * gaps) @ squares]
        (above, excess, fourth), n_rows = pooled.ask(Sum(np.array(own))), float(moments.weight)
        if 0 < fourth < _LIGHT_TAILS * n_rows * n_rows:
            plain = Variable(name, "value", Expression("column", name=name))
            features = tuple(f for f in self._features if f.name == name)
            unit = Term(centre=moments.mean, scale=moments.deviation)
            self._margins[name] = Product(((plain, False),), features, (unit,))
        if above and np.isclose(excess * excess, above * (n_rows - above), 1e-9):
            self._flags[fold(name)] = gaps > 0, 2

    def _with_categories(self, formula: Formula) -> tuple[Feature, ...]:
        levels = {fold(v.of.name): v.levels for v in formula.variables if v.levels}
        return tuple(
            replace(f, categories=levels[fold(f.name)]) if f.kind == "text" else f
            for f in self._features
        )

    # Step 2

    def _require_floor(self, term: Sequence[int], channel: SiteChannel) -> None:
        pooled, parts = self._pooled.on(channel), [self._settled[at] for at in term]
        name = self._asked.name_of(term)
        # A coordinating site's own level of `site` tells it nothing.
        counts = not channel.coordinates or any(self._is_site(part.variable) for part in parts)
        checks = list(self._checks(pooled, term, name))
        totals = pooled.ask_all(*(Sum(own * counts) for own, *_ in checks))
        for (_, what, remedy), sums in zip(checks, totals, strict=True):
            if effective_rows(*sums).min() < pooled.floor.rows:
                raise refusal(pooled.floor, what, remedy)

    def _checks(
        self, pooled: PooledRows, term: Sequence[int], name: str
    ) -> Iterator[tuple[NDArray[Any], str, str]]:
        """This site's `step_sums` for sets of rows that must each reach the floor."""
        parts = [self._settled[at] for at in term]
        numbers = [part for part in parts if part.moments]
        sources = {fold(n) for part in numbers for n in part.variable.of.columns}
        cells: dict[Any, Codes] = {n: self._flags[n] for n in sorted(sources & self._flags.keys())}
        for variable, values, _ in parts:
            if variable.levels:
                cells[fold(variable.of.name)] = values, len(variable.levels)

        def sizes(*more: Codes, among: Any = slice(None)) -> NDArray[np.int64]:
            crossed = [*more, *cells.values()]
            if (n_cells := prod(n for _, n in crossed)) > _MOST_CELLS:
                raise SettingError(f"{name} has more than {_MOST_CELLS:,} cells. {_MERGE}.")
            codes = np.zeros(pooled.table.n_rows, np.int16)
            for own, n in crossed:
                codes = codes * n + own.astype(np.int16)
            steps = None if pooled.steps is None else pooled.steps[among]
            return step_sums(codes[among], n_cells, steps)

        each = "Each combination of levels in" if len(cells) > 1 else "Each level of"
        if cells:
            yield sizes(), f"{each} {name}", _MERGE
        if numbers:
            what = f"{name} must be defined in every row, and each side of its mean"
            yield _sides(pooled, numbers), what, f"{_LOG}. Use a gentler transform"
        pieces = []
        for at, (variable, values, _) in zip(term, parts, strict=True):
            if variable.knots:
                pieces.append(
                    (np.searchsorted(variable.knots, values, "right"), len(variable.knots) + 1)
                )
            asked = self._asked.variables[at]
            for knot in (*asked.knots, *((asked.kind == "ns" and asked.boundary) or ())):
                edges = [knot - reach(knot), knot, knot + reach(knot)]
                near = sizes((np.searchsorted(edges, values, "right"), 4)).reshape(2, 4, -1)[:, 1:3]
                what = (
                    f"In {name}, the span of {reach(knot):g} on each side of the knot {knot:.12g}"
                )
                yield near.reshape(2, -1), what, "Use rounder knots, nearer the middle, or give df"
        if pieces:
            what = f"Each span between the knots of {name}{', at each level,' * bool(cells)}"
            yield sizes(*pieces), what, "Use fewer knots"
        amounts = sorted(sources - self._flags.keys())
        if amounts and (len(parts) > 1 or len(sources) > 1):
            is_set = np.logical_and.reduce([pooled.table[n].values != 0 for n in amounts])
            what = f"The part of {name} that is not 0{', at each level,' * bool(cells)}"
            yield sizes(among=is_set), what, "Leave the term out"


def _sides(pooled: PooledRows, numbers: Sequence[Settled]) -> Floats:
    """The rows below and above the mean. In a transform or a product, rows count by their distance
    from it, so that a steep one is seen to rest on its few extreme rows."""
    gaps = reduce(
        np.multiply, ((v - m.mean) / (m.deviation or 1) for _, v, m in numbers if m is not None)
    )
    powers = [(m, v.degree if v.kind == "raw poly" else 1) for v, _, m in numbers if m is not None]
    gaps = gaps * (prod(max(_size(m), 1) ** power for m, power in powers) <= _LARGEST)
    is_plain = len(numbers) == 1 and numbers[0].variable.of.is_rescaling
    sizes = (np.sign(gaps) if is_plain else gaps) * (
        1 if pooled.steps is None else pooled.steps / 256
    )
    sides = [sizes.clip(0), (-sizes).clip(0)]
    return np.array([[side.sum() for side in sides], [side @ side for side in sides]])


def _size(moments: Moments) -> float:
    return hypot(moments.mean, moments.deviation)


def _moments(pooled: PooledRows, name: str, values: Floats, weights: Any = None) -> Moments:
    own = Moments.of(name, values, pooled.weights if weights is None else weights)
    return Moments(*pooled.ask(ExactSums(own)))


def _together(channel: SiteChannel, tasks: Sequence[Any]) -> None:
    if tasks:
        in_lockstep(channel, *tasks)
