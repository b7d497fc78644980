"""A formula as typed terms, and the model matrix that R's treatment coding makes of them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import combinations_with_replacement, product
from math import prod
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import without
from hedgerow.data.table import Column, Table, fold
from hedgerow.errors import DataError, SettingError
from hedgerow.models.formula.expression import Expression, Floats, Function, Name
from hedgerow.models.formula.variables import SPLINES, Variable

SITE = "site"  # where a table has no such column, this stands for the name of its site
DOT = -1  # in a term, for each of the table's other columns
MAX_WIDTH, MAX_ORDER = 500, 6
Term = Annotated[tuple[Annotated[int, Meta(ge=DOT)], ...], Meta(min_length=1, max_length=MAX_ORDER)]


class Formula(
    msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Each term is a product of variables, which it lists by their places."""

    variables: Annotated[tuple[Variable, ...], Meta(max_length=MAX_WIDTH)]
    terms: Annotated[tuple[Term, ...], Meta(max_length=MAX_WIDTH)]
    has_intercept: bool = True
    excluded: tuple[Name, ...] = ()  # columns that the dot does not stand for
    offset: Expression | None = None
    label_function: Function | None = None

    def __post_init__(self) -> None:
        if {at for term in self.terms for at in term} - {DOT} != set(range(len(self.variables))):
            raise ValueError("The terms do not suit the variables")
        if (offset := self.offset) and (
            offset.objection() or not (offset.op == "column" or _is_log_exposure(offset))
        ):
            raise ValueError("An offset is one column, or its logarithm, as in offset(log(years)).")
        if self.label_function == "exp":
            raise ValueError("The label cannot be under exp, which would leave its greatest value.")

    @property
    def columns(self) -> list[str]:
        """Those that the terms name."""
        return list({fold(name): name for v in self.variables for name in v.of.columns}.values())

    @property
    def has_dot(self) -> bool:
        return any(DOT in term for term in self.terms)

    def over(self, features: Sequence[str]) -> "Formula":
        """With these columns in place of the dot, and the terms in R's order."""
        variables, dotted = list(self.variables), []
        plain = {fold(v.of.name): at for at, v in enumerate(variables) if _is_plain(v)}
        for name in without(features, self.excluded) if self.has_dot else ():
            dotted.append(plain.get(fold(name), len(variables)))
            if fold(name) not in plain:
                variables.append(Variable(name, "value", Expression("column", name=name)))
        terms: dict[tuple[int, ...], None] = {}
        for term in self.terms:
            for places in combinations_with_replacement(dotted, term.count(DOT)):
                terms[tuple(sorted({*term, *places} - {DOT}))] = None
                require_width(len(terms))
        if not terms and self.terms:
            raise DataError("No columns are left to learn from.")
        ordered = tuple(sorted(terms, key=len))
        return replace(self, variables=tuple(variables), terms=ordered, excluded=())

    def name_of(self, term: Sequence[int]) -> str:
        return ":".join(self.variables[at].name for at in term)

    # The rest is for a formula whose variables are settled.

    def suits(self, features: Sequence[Feature]) -> bool:
        texts = {fold(feature.name): feature.kind == "text" for feature in features}
        return not self.has_dot and all(
            v.is_settled
            and bool(v.levels) == (v.kind == "factor")
            and all(
                fold(name) in (*texts, SITE) if v.levels else not texts.get(fold(name), True)
                for name in v.of.columns
            )
            for v in self.variables
        )

    @cached_property
    def coding(self) -> list[list[tuple[int, bool]]]:
        """Each term's variables, and whether a factor there has a column for every level. It has,
        unless the rest of the term lies within an earlier one, or is the intercept."""
        coding, lacks_intercept = [], not self.has_intercept
        for place, term in enumerate(self.terms):
            earlier, parts = [set(), *map(set, self.terms[:place])], []
            for at in term:
                is_factor = self.variables[at].kind == "factor"
                is_full = lacks_intercept or not any({*term} - {at} <= other for other in earlier)
                parts.append((at, is_factor and is_full))
                lacks_intercept &= not is_factor
            coding.append(parts)
        return coding

    @cached_property
    def names(self) -> list[list[str]]:
        """Of each term's columns. The first variable changes fastest."""
        parts = [[self.variables[at].names(full) for at, full in term] for term in self.coding]
        require_width(sum(prod(map(len, names)) for names in parts))
        return [[":".join(each[::-1]) for each in product(*names[::-1])] for names in parts]

    @property
    def knots(self) -> dict[str, tuple[float, ...]]:
        """Each spline's knots, with the boundary's first and last."""
        splines = [v for v in self.variables if v.kind in SPLINES]
        return {v.name: (v.boundary[0], *v.knots, v.boundary[1]) for v in splines if v.boundary}

    @property
    def remarks(self) -> list[str]:
        """What the coefficients cannot be read without."""
        contrasted = {at for term in self.coding for at, is_full in term if not is_full}
        factors = [v for at, v in enumerate(self.variables) if v.levels and at in contrasted]
        levels = ", ".join(repr(f"{v.of.name}={v.levels[0]}") for v in factors)
        remarks = [f"Reference levels: {levels}."] * bool(levels)
        for name, knots in self.knots.items():
            low, *inner, high = (f"{knot:.12g}" for knot in knots)
            remarks.append(
                f"Knots of {name}: {', '.join(inner) or 'none'}; boundary knots: {low}, {high}."
            )
        if function := self.label_function:
            remarks.append(f"Coefficients, predictions and metrics are on the {function} scale.")
        return remarks

    def values(self, features: Sequence[Feature], table: Table) -> list[Floats]:
        return [values_of(variable, features, table) for variable in self.variables]

    def products(
        self, values: Sequence[Floats], chosen: Mapping[int, Any] | None = None
    ) -> Iterator[NDArray[Any]]:
        """The model's columns, or only those of the terms whose variables are all `chosen`."""
        bases: dict[tuple[int, bool], Sequence[NDArray[Any]]] = {}
        for term in self.coding:
            if chosen is None or all(at in chosen for at, _ in term):
                for at, is_full in set(term) - bases.keys():
                    own = values[at] if chosen is None else chosen[at]
                    bases[at, is_full] = self.variables[at].basis(own, is_full)
                for columns in product(*(bases[part] for part in term[::-1])):
                    yield reduce(np.multiply, columns)

    def matrix(self, values: Sequence[Floats], n_rows: int) -> Floats:
        """(columns, rows), in the terms' own units. A row with any NaN value is all NaN."""
        matrix = np.empty((sum(map(len, self.names)), n_rows))
        with np.errstate(all="ignore"):
            for out, column in zip(matrix, self.products(values), strict=True):
                out[:] = column
        matrix[:, np.flatnonzero(~are_known(values, n_rows))] = np.nan
        return matrix

    def offsets(self, raw: Floats) -> Floats:
        """From the values of the offset's column."""
        offsets = self.offset.evaluate(lambda _: raw) if self.offset else raw
        if self.offset and not np.isfinite(offsets).all():
            raise DataError(
                f"The offset is undefined in some rows: {self.offset.columns[0]!r} must be above 0."
            )
        return offsets


def source(table: Table, name: str) -> Column:
    if fold(name) != SITE or name in table:
        return table[name]
    if table.metadata.site is None:
        raise DataError(
            f"The model has a term for the site. Give the rows a column {SITE!r} with its name."
        )
    return Column("text", np.zeros(table.n_rows, np.int32), (table.metadata.site,))


def values_of(variable: Variable, features: Sequence[Feature], table: Table) -> Floats:
    """Its values or codes. They are NaN for a blank, a level that training did not have, or a
    value at which a function is undefined."""
    if variable.levels:
        return variable.codes(source(table, variable.of.name))
    return evaluated(variable, features, table)


def evaluated(variable: Variable, features: Sequence[Feature], table: Table) -> Floats:
    by_name = {fold(feature.name): feature for feature in features}
    values = variable.of.evaluate(lambda name: by_name[fold(name)].encode(table[name]))
    return (
        values if (is_finite := np.isfinite(values)).all() else np.where(is_finite, values, np.nan)
    )


def are_known(values: Sequence[Floats], n_rows: int) -> NDArray[np.bool_]:
    return ~reduce(np.logical_or, map(np.isnan, values), np.zeros(n_rows, bool))


def require_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise SettingError(f"The formula makes more than {MAX_WIDTH} columns. Use fewer terms.")


def _is_log_exposure(offset: Expression) -> bool:
    """In no absurd unit, or the limit on offsets would tell the column's greatest value."""
    is_simple = offset.op == "log" and offset.args[0].is_rescaling
    return is_simple and bool(abs(offset.evaluate(lambda _: 1.0)) < 20)


def _is_plain(variable: Variable) -> bool:
    return variable.kind == "value" and variable.of.op == "column"
