"""A site's memory of the formulas fitted to an outcome.

Each fitted column is one exact equation in the labels, and equations of different fits can be
mixed: `y ~ x` and `y ~ I(x^2)` show the label of the only row where x is neither 0 nor 1. So a
formula is screened together with the earlier terms in the same columns.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import product

import msgspec
import numpy as np
from msgspec.structs import replace

from hedgerow.data.encoding import Feature
from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.design import Design, Floats, Term
from hedgerow.models.formula.terms import Formula, values_of
from hedgerow.models.formula.variables import Variable
from hedgerow.privacy.releases import Releases
from hedgerow.protocols.horizontal.parametric import JointSeed
from hedgerow.protocols.horizontal.setup.screening import PooledRows

_ALLOWANCE = 2  # times that of random features: 5 rows a column, as in a single model
_FAR = 1e6  # deviations, which a row may reach if the earlier fit did not have it
TOO_MANY = (
    "With those of earlier formulas, there would be so many transforms, splines and products that "
    "they could be solved for the labels. Use terms that have been fitted before, or ask the sites "
    "for a lower min_rows_per_parameter."
)


class Product(msgspec.Struct, frozen=True):
    """One term, with all that it takes to work out its standardised columns again."""

    parts: tuple[tuple[Variable, bool], ...]  # as in `Formula.coding`
    features: tuple[Feature, ...]
    units: tuple[Term, ...]  # of each column
    rows: int = 0  # a hash of those that it was fitted to

    @classmethod
    def all_of(cls, design: Design) -> Iterator["Product"]:
        formula, units = design.formula, iter(design.terms)
        assert formula
        for coding, names in zip(formula.coding, formula.names, strict=True):
            parts = tuple((formula.variables[at], is_full) for at, is_full in coding)
            used = cls(parts, (), ()).sources
            features = tuple(f for f in design.features if fold(f.name) in used)
            yield cls(parts, features, tuple(next(units) for _ in names))

    @property
    def sources(self) -> set[str]:
        return {fold(name) for variable, _ in self.parts for name in variable.of.columns}

    @property
    def is_plain(self) -> bool:
        return len(self.parts) == 1 and self.parts[0][0].is_plain

    @property
    def key(self) -> str:
        """The same for terms whose columns span the same space."""
        if self.is_plain:
            return repr((self.parts[0][0].kind, self.sources))
        return repr(sorted(repr((replace(v, name="", recurrence=()), f)) for v, f in self.parts))

    @property
    def keys_within(self) -> Iterator[str]:
        """Its own, and that of the line which a spline or a polynomial contains."""
        yield self.key
        (variable, _), *others = self.parts
        if not others and not variable.levels and variable.of.is_rescaling:
            yield repr(("value", self.sources))

    def columns(self, table: Table) -> Floats:
        """With 0 for what the earlier fit cannot have had: a blank, or a column since removed."""
        matrix = np.zeros((len(self.units), table.n_rows))
        try:
            values = [values_of(variable, self.features, table) for variable, _ in self.parts]
        except DataError:
            return matrix
        with np.errstate(all="ignore"):
            bases = [v.basis(own, full) for (v, full), own in zip(self.parts, values, strict=True)]
            for out, unit, each in zip(matrix, self.units, product(*bases[::-1]), strict=True):
                out[:] = (reduce(np.multiply, each) - unit.centre) / unit.scale
        return np.nan_to_num(matrix, copy=False).clip(-_FAR, _FAR, out=matrix)


class History:
    def __init__(self, releases: Releases, outcome: Sequence[str], sites: Iterable[str]) -> None:
        self._releases, self._kind = releases, f"formula {list(outcome)}"
        self._sites = repr(sorted(sites))  # so that they all remember the same
        stored = releases.formula_terms(self._kind, self._sites)
        self._earlier = [msgspec.json.decode(term, type=Product) for term in stored]
        self._rows = 0

    def identify(self, pooled: PooledRows, channel: SiteChannel) -> None:
        self._rows = pooled.on(channel).ask(
            JointSeed(mix_each(pooled.table.units ^ salt("formula")))
        )

    def _new(self, terms: Iterable[Product]) -> list[Product]:
        """Fitting a term to the same rows again adds no equation."""
        fitted = _by_key(term for term in self._earlier if term.rows == self._rows)
        return [term for key, term in _by_key(terms).items() if key not in fitted]

    def beside(self, own: Sequence[Product], margins: Sequence[Product]) -> list[Product]:
        """The other terms that the formula's `own` could be mixed with. `margins` are its columns
        as a fit without a formula would have them, which nothing records or restricts."""
        free = _by_key(margins)
        bent = {name for term in self._new(own) if term.key not in free for name in term.sources}
        known = _by_key([*margins, *self._earlier])
        met = {name for term in known.values() if term.sources & bent for name in term.sources}
        related = [t for t in known.values() if t.sources & (met if t.is_plain else bent)]
        keys = {key for term in own for key in term.keys_within}
        return [term for term in related if term.key not in keys]

    def add(self, formula: Formula, terms: Iterable[Product], n_rows: float) -> None:
        """Rule 5, and then the record. Formulas could make as many equations as there are rows."""
        releases, kind, allowance = self._releases, self._kind, _ALLOWANCE * n_rows
        widths = {
            (kind, *sorted(repr(replace(formula.variables[at], name="")) for at in term)): len(own)
            for term, own in zip(formula.terms, formula.names, strict=True)
            if len(term) > 1 or not formula.variables[term[0]].is_plain
        }
        left = releases.parameters_left(kind, (), allowance)
        new = [t for t in widths if releases.parameters_left(kind, t, allowance) == left]
        if new and sum(widths[term] for term in new) > left:
            raise PolicyError(TOO_MANY)
        for term in new:
            releases.count_parameters(kind, term, widths[term], allowance)
        records = [msgspec.json.encode(replace(term, rows=self._rows)) for term in self._new(terms)]
        releases.formula_terms(kind, self._sites, records)


def _by_key(terms: Iterable[Product]) -> dict[str, Product]:
    return {term.key: term for term in terms}
