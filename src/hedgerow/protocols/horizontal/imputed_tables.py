"""From a site's table to the variables of chained equations, and from their draws back to tables.

The columns go through an ordinary regression's set-up first, on the scales on which they will be
imputed. That settles their categories and units, and screens them as for any other model.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import numbers, without
from hedgerow.data.table import Column, Kind, Table, fold, is_named, text_column
from hedgerow.data.values import places_of, truth
from hedgerow.disclosure.floor import RowCounts
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import HiddenAggregator, Sum, hidden_sum
from hedgerow.models.design import Floats, Term
from hedgerow.models.formula.expression import FUNCTIONS, Expression
from hedgerow.models.formula.terms import source
from hedgerow.models.glm.screening import listed
from hedgerow.models.settings import LinearSettings
from hedgerow.protocols.horizontal.blanks import draw_rows, padded_size
from hedgerow.protocols.horizontal.event_times import TimeScale, find_life_tables, follow_up
from hedgerow.protocols.horizontal.imputation import Variable, impute
from hedgerow.protocols.horizontal.imputed_hazards import Survival
from hedgerow.protocols.horizontal.parametric import Agreement
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.protocols.horizontal.setup.design import offsets_of, share_design

_HAZARD_CELLS = 100
_MOST_PERIODS, _EVENTS_A_PERIOD = 10, 20


def plain_job(job: LinearJob) -> LinearJob:
    """The job whose set-up comes first. Its features are the columns of `Imputer`."""
    roles = replace(job.roles, offset=UNSET, only=UNSET, drop=(), categorical=())
    settings = LinearSettings(min_samples_leaf=job.settings.min_samples_leaf)
    return LinearJob(roles=roles, settings=settings, task=job.task)


class Imputer:
    """One site's incomplete columns. Making it takes hidden totals, which find them."""

    def __init__(
        self,
        job: LinearJob,
        table: Table,
        kinds: Mapping[str, Kind],
        auxiliary: Sequence[str],
        coordinator: SiteChannel,
    ) -> None:
        self._job, self._coordinator = job, coordinator
        features = job.roles.features(list(kinds))
        self._kinds = {fold(name): kind for name, kind in kinds.items()}
        self._formula = job.formula.over(features) if job.formula else None
        self._features = self._formula.columns if self._formula else features
        others = without(list(kinds), self._features)
        self._names = [*self._features, *(name for name in others if is_named(name, auxiliary))]
        self._table = table.take(job.roles.weights(table) > 0) if job.roles.weight else table
        self._blanks = self._find_blanks()
        self._fills: dict[str, tuple[Feature, Floats]] = {}

    @property
    def incomplete(self) -> tuple[str, ...]:
        """Those of the model."""
        return tuple(name for name in self._features if name in self._blanks)

    def _find_blanks(self) -> dict[str, np.ndarray]:
        """Imputations differ only where there are blanks, so a few would show in their fits. The
        sites therefore blank more cells of such a column, drawn in secret and for good."""
        floor, table = self._coordinator.floor, self._table
        blanks = {name: source(table, name).missing() for name in self._names}
        own = np.array([np.count_nonzero(rows) for rows in blanks.values()], np.int64)
        totals, counted = HiddenAggregator(self._coordinator).ask_all(Sum(own), RowCounts(own))
        sizes = zip(blanks, counted.tolist(), strict=True)
        few = {n: padded_size(k, floor.rows) - k for n, k in sizes if 0 < k < floor.rows}
        if floor.binds and few:
            among, keys = [~blanks[name] for name in few], list(map(fold, few))
            drawn, _ = draw_rows(table, among, keys, list(few.values()), self._coordinator)
            blanks |= {name: blanks[name] | more for name, more in zip(few, drawn, strict=True)}
            self._coordinator.notes.append(
                f"So that the imputations do not show a few rows, some known values are imputed "
                f"too, chosen at random, in: {listed(list(few))}."
            )
        return {name: blanks[name] for name, total in zip(blanks, totals, strict=True) if total}

    def run(self, n_imputations: int) -> None:
        """While the coordinator agrees on the design of `plain_job`, and then solves."""
        job, coordinator, plain = self._job, self._coordinator, self._plain_table()
        _, agreement = share_design(plain_job(job), plain, coordinator)
        pairs = list(zip(agreement.design.features, agreement.design.terms, strict=True))
        flags = self._values_of_flags(plain, [p for p in pairs if p[0].name in agreement.flags])
        partnered = self._partners()
        variables = {
            feature.name: variable
            for feature, term in pairs
            if (
                variable := self._variable(
                    plain[feature.name], feature, term, feature.name in flags
                )
            )
        }
        partners = [variable for name, variable in variables.items() if fold(name) in partnered]
        outcomes, survival = _outcomes(job, plain, agreement, bool(partners), coordinator)
        drawn = impute(
            [*variables.values(), *outcomes, *_products(partners, outcomes)],
            survival,
            n_imputations,
            plain.units,
            job.settings.random_state,
            coordinator,
        )
        for feature, term in pairs:
            if (values := drawn.get(feature.name)) is None:
                continue
            if feature.name in flags:
                values = flags[feature.name][values.astype(np.intp)]
            elif term.scale:
                values = values * term.scale + term.centre
            self._fills[feature.name] = feature, values

    def table(self, imputation: int) -> Table:
        """The site's rows, completed."""
        columns = {}
        for name, blanks in self._blanks.items():
            feature, fills = next(v for n, v in self._fills.items() if fold(n) == fold(name))
            own, kind, values = self._table[name], self._kinds[fold(name)], fills[imputation]
            if kind == "text":
                text, names = own.as_text(), feature.categories
                spelt = zip(names, places_of(names, text.levels), strict=True)
                merged = text_column(
                    [*text.levels, *(text.levels[p] if p >= 0 else n for n, p in spelt)]
                )
                filled = np.append(merged.values[: len(text.levels)], np.int32(-1))[text.values]
                filled[blanks] = merged.values[len(text.levels) + values.astype(np.intp)]
                columns[name] = Column("text", filled, merged.levels, None, own.had_t_and_f)
                continue
            if feature.kind == "text":  # a factor of numbers
                read = truth if kind == "boolean" else float
                values = np.array([*map(read, feature.categories)], float)[values.astype(np.intp)]
            elif scale := self._scale(name):
                values = _from_scale(scale, values)
            filled = own.values.astype(float if own.kind == "empty" else own.values.dtype)
            filled[blanks] = values
            columns[name] = Column(kind, filled)
        return self._table.with_columns(columns)

    def _plain_table(self) -> Table:
        table, roles, formula = self._table, self._job.roles, self._formula
        variables = formula.variables if formula else ()
        factors = [variable.of.name for variable in variables if variable.kind == "factor"]
        columns = {}
        for name in self._names:
            column = source(table, name)
            if is_named(name, factors) and self._kinds.get(fold(name)) != "date":
                column = column.as_text()
            elif column.kind != "text" and (scale := self._scale(name)):
                column = Column("number", _on_scale(scale, column))
            if name in self._blanks:
                values = column.values.copy()
                values[self._blanks[name]] = -1 if column.kind == "text" else np.nan
                column = Column.of(column.kind, values, column.levels)
            columns[name] = column
        if roles.offset:
            columns[roles.offset] = Column("number", offsets_of(self._job, table))
        if formula and formula.label_function:
            label = Expression(formula.label_function, (Expression("column", name=roles.label),))
            raw = Column("number", numbers(table, roles.label, "label"))
            columns[roles.label] = Column("number", _on_scale(label, raw))
        return table.without(*without(table.names, roles.special)).with_columns(columns)

    def _scale(self, name: str) -> Expression | None:
        """A logarithm or root that the formula takes of the column. Values are imputed on that
        scale, which also keeps them where it is defined."""
        nodes = [n for v in self._formula.variables for n in v.of.nodes()] if self._formula else []
        for node in nodes:
            is_root = node.op == "sqrt" or (node.op == "^" and node.args[1].value % 1 > 0)
            if (is_root or node.op.startswith("log")) and is_named(name, node.columns):
                is_own = node.args[0].is_linear and len(node.columns) == 1
                inner = node.args[0] if is_own else Expression("column", name=name)
                op = "sqrt" if is_root else "log1p" if node.op == "log1p" else "log"
                return Expression(op, (inner,))  # type: ignore[arg-type]
        return None

    def _values_of_flags(
        self, plain: Table, flags: Sequence[tuple[Feature, Term]]
    ) -> dict[str, Floats]:
        """The two values of each number that has only two, which some site may lack."""
        own = np.zeros((len(flags), 2, 2))
        for out, (feature, term) in zip(own, flags, strict=True):
            values = plain[feature.name].values.astype(float)
            sides = values[values <= term.centre], values[values > term.centre]
            out[:] = [[len(side), side.sum()] for side in sides]
        totals = hidden_sum(self._coordinator, own) if flags else own
        return {
            feature.name: np.array([float(f"{total / max(n, 1):.12g}") for n, total in sums])
            for (feature, _), sums in zip(flags, totals, strict=True)
        }

    def _variable(
        self, column: Column, feature: Feature, term: Term, is_flag: bool
    ) -> Variable | None:
        """None for a complete column that the set-up has left out."""
        name, values = feature.name, feature.encode(column).astype(float)
        is_imputed = is_named(name, self._blanks)
        if feature.kind == "text" and len(feature.categories) > 1:
            values[np.isnan(values) & ~column.missing()] = len(feature.categories)
            return Variable(name, values, len(feature.categories), is_imputed)
        if term.scale and is_flag:
            return Variable(name, np.sign(values - term.centre).clip(0), 2, is_imputed)
        if term.scale:
            values = values.clip(*term.clip) if term.clip else values
            return Variable(name, (values - term.centre) / term.scale, 0, is_imputed)
        if is_imputed:
            raise DataError(
                f"Column {name!r} cannot be imputed, since it is constant, nearly a copy of "
                "another or rests on too few rows. Leave it out."
            )
        return None

    def _partners(self) -> set[str]:
        """The complete columns that interact with incomplete ones."""
        if not (formula := self._formula):
            return set()
        partners, curved = set(), []
        for term in formula.terms:
            parts = [formula.variables[at] for at in term]
            names = [name for part in parts for name in part.of.columns]
            if incomplete := [name for name in names if is_named(name, self._blanks)]:
                partners |= set(map(fold, without(names, incomplete)))
                of, scale = parts[0].of, self._scale(incomplete[0])
                is_straight = (of.args[0] if scale and of.op in FUNCTIONS else of).is_linear
                if len(parts) > 1 or parts[0].kind not in ("value", "factor") or not is_straight:
                    curved.append(formula.name_of(term))
        if curved:
            self._coordinator.notes.append(
                "Imputation models have no curves, and only part of an interaction, so these terms "
                f"may be drawn towards zero: {listed(curved)}. Compare with complete cases."
            )
        return partners


def _products(partners: Sequence[Variable], outcomes: Sequence[Variable]) -> Iterator[Variable]:
    """If a column's effect differs with a complete one, so does what the outcome says of it."""
    for pair in product(partners, outcomes):
        (_, a, n_a, _), (_, b, n_b, _) = sorted(pair, key=lambda variable: variable.n_levels)
        name = ":".join(variable.name for variable in pair)
        if n_a:
            yield Variable(name, a * (n_b + 1) + b, (n_a + 1) * (n_b + 1))
        else:
            yield from (Variable(name, a * x) for x in [b == k for k in range(1, n_b)] or [b])


def _on_scale(scale: Expression, column: Column) -> Floats:
    values = scale.evaluate(lambda _: column.values)
    if not (np.isfinite(values) | column.missing()).all():
        raise DataError(f"{scale.op} of {scale.columns[0]!r} is undefined in some rows.")
    return values


def _from_scale(scale: Expression, values: Floats) -> Floats:
    at_zero, at_one = scale.args[0].evaluate(lambda _: [0.0, 1.0])
    inverse = {"sqrt": np.square, "log": np.exp, "log1p": np.expm1}[scale.op]
    return np.asarray((inverse(values) - at_zero) / (at_one - at_zero))


def _outcomes(
    job: LinearJob, table: Table, agreement: Agreement, interacts: bool, coordinator: SiteChannel
) -> tuple[list[Variable], Survival | None]:
    """Without them, imputed values would be unrelated to the label, and weaken every effect."""
    target, mean, deviation = agreement.target, agreement.label_mean, agreement.label_deviation
    assert target
    labels, survival = target.labels(table), None
    if target.classes:
        found = [Variable("(label)", labels, len(target.classes))]
    elif target.event:
        survival, missed = _survival(job, table, labels, coordinator)
        found = [Variable("(entry)", missed)] * bool(job.roles.entry)
    else:
        found = [Variable("(label)", (labels - mean) / (deviation or 1))]
    if survival and interacts:  # the survival model has main effects only, and would erase those
        coordinator.notes.append(
            "With such an interaction, imputation for a Cox model is approximate, and draws the "
            "hazard ratios of all incomplete columns a little towards 1."
        )
        logs = np.log((hazards := survival.exposures.sum(axis=1) + survival.steps / 2) + 0.02) + 1
        found += [Variable("(event)", survival.events, 2), Variable("(hazard)", hazards)]
        found += [Variable("(log hazard)", logs), Variable("(of events)", logs * survival.events)]
        survival = None
    if target.task == "poisson":
        found.append(Variable("(log label)", np.log(labels / mean + min(0.5 / mean, 0.5))))
    if job.roles.weight:
        weights = job.roles.weights(table) * agreement.census.rows / agreement.weight
        found.append(Variable("(weight)", np.log(weights)))
    return found, survival


def _survival(
    job: LinearJob, table: Table, labels: Floats, coordinator: SiteChannel
) -> tuple[Survival, Floats]:
    """Follow-up on the scale of the pooled cumulative hazard, in periods with about equal events.
    Also that hazard at each row's entry, as a share of its last value."""
    rows, is_at_risk = follow_up(labels, table, job.roles.entry)
    scale = TimeScale.agree(coordinator, rows)
    placed, floor = scale.place(rows), coordinator.floor.rows
    (life,) = find_life_tables(
        coordinator,
        scale,
        [placed.take(is_at_risk)],
        floor,
        _HAZARD_CELLS,
        lambda life: np.zeros(len(life.events), bool),
    )
    after = np.cumsum(rises := -np.log1p(-(life.events / life.at_risk).clip(max=0.99)))
    edges = np.column_stack([life.low, life.high]).ravel()
    levels = np.column_stack([after - rises, after]).ravel()
    entries = np.full(table.n_rows, -np.inf) if placed.entries is None else placed.entries
    since, until = (np.interp(times, edges, levels) for times in (entries, placed.exits))
    cells = np.searchsorted(life.high, placed.exits).clip(max=len(rises) - 1)
    events, running = labels[:, 1] * is_at_risk, np.cumsum(life.events)
    steps = (rises * life.ties)[cells] * events
    count = np.clip(int(running[-1]) // max(floor, _EVENTS_A_PERIOD), 1, _MOST_PERIODS)
    lasts = np.unique(np.searchsorted(running, running[-1] * np.arange(1, count + 1) / count))
    limits = np.append(0, after[lasts[:-1]]), after[lasts]
    exposures = ((until - steps)[:, None].clip(*limits) - since[:, None].clip(*limits)).clip(0)
    return Survival(events, np.searchsorted(lasts[:-1], cells), exposures, steps), since / after[-1]
