"""What a fitted regression reports: its table of coefficients, and for Cox, survival curves."""

from typing import Any, Protocol, runtime_checkable

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.data.write import as_frame
from hedgerow.errors import SettingError
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.design import Design, Floats, column_name
from hedgerow.models.glm.cases import Cases
from hedgerow.models.glm.contrasts import contrast_text, place_of
from hedgerow.models.glm.predictor import Baseline, Inference, LinearPredictor
from hedgerow.models.losses import Gamma, NegativeBinomial
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import LinearSettings
from hedgerow.models.target import Target

_RATIOS = {"logit": "odds ratio", "softmax": "odds ratio", "log": "rate ratio"}  # by link
_FEW_SITES = (
    "The intercept is an average site's. With few sites, its interval is too narrow, as are those "
    "of columns that differ mainly between sites."
)


class Estimate(msgspec.Struct, frozen=True):
    """One coefficient in the table's own units, with its Wald test and confidence interval from
    `low` to `high`. Those are None where it has no standard error."""

    term: str
    outcome: Any  # the class, if there are more than two
    coefficient: float
    standard_error: float | None = None
    statistic: float | None = None  # z, or t for a linear regression
    p_value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def name(self) -> str:
        return self.term if self.outcome is None else f"{self.outcome}: {self.term}"


class TermTest(msgspec.Struct, frozen=True):
    """A Wald test that all a term's coefficients are 0. The statistic is chi-squared or, where the
    coefficients have Student's t, F."""

    term: str
    statistic: float
    degrees_of_freedom: int
    p_value: float


class Summary(msgspec.Struct, frozen=True):
    """A regression's table of coefficients, which prints as text.

    Index it by term or, with more than two classes, by class and term. `columns()` suits a data
    frame.

    Attributes
    ----------
    estimates : list of Estimate
        A row for each coefficient.
    level : float
        The confidence level of the Wald intervals.
    ratio : str or None
        What the exponential of a coefficient is called, such as "odds ratio".
    notes : list of str
        Reference levels, and anything unusual about the fit.
    errors : {"model-based", "robust", "clustered"} or None
        The kind of standard errors.
    rows, clusters : int or None
        The training rows, and the people that errors are clustered by.
    log_likelihood, aic : float or None
        As R gives them. Under REML, the restricted likelihood.
    parameters : dict
        Any of `residual_variance`, `dispersion`, `theta`, `theta_error` and `site_variance`, and in
        a site's own copy its `own_intercept`.
    contrasts : list of Estimate
    tests : list of TermTest
        Those that the fit was asked for.
    cases : Cases or None
        The rows that were excluded for blanks, and any imputation or propensity weights.
    hazards : dict of str to ChiSquared
        With `test_hazards`: the test of proportional hazards for each term, and "(overall)".
    """

    estimates: list[Estimate]
    level: float
    ratio: str | None
    notes: list[str]
    errors: str | None = None
    rows: int | None = None
    clusters: int | None = None
    log_likelihood: float | None = None
    aic: float | None = None
    parameters: dict[str, float] = {}
    contrasts: list[Estimate] = []
    tests: list[TermTest] = []
    cases: Cases | None = None
    hazards: dict[str, ChiSquared] = {}

    def __getitem__(self, key: str | tuple[Any, str]) -> Estimate:
        """By term or, with more than two classes, by class and term."""
        outcome, term = key if isinstance(key, tuple) else (None, key)
        for estimate in [*self.estimates, *self.contrasts]:
            if (estimate.outcome, estimate.term) == (outcome, term):
                return estimate
        raise KeyError(key)

    def columns(self) -> dict[str, list[Any]]:
        """For a data frame or a file. Contrasts follow the coefficients, and then come tests."""
        names = [name for name in Estimate.__struct_fields__ if name != "outcome" or self._is_long]
        rows = [*self.estimates, *self.contrasts, *self.tests]
        for term, test in self.hazards.items():
            figures = test.statistic, test.degrees_of_freedom, test.p_value
            rows.append(TermTest(f"proportional hazards: {term}", *figures))
        return {name: [getattr(row, name, None) for row in rows] for name in names}

    def to_frame(self) -> Any:
        """`columns()` as a pandas data frame."""
        return as_frame(self.columns())

    @property
    def facts(self) -> list[str]:
        """Sentences on the tests, the rows, the errors and the fit."""
        lines = [
            f"Wald test of {test.term!r}: {test.statistic:.4g} on {test.degrees_of_freedom} "
            f"degrees of freedom, p {_p_text(test.p_value, '= ')}."
            for test in self.tests
        ]
        lines += [f"Proportional hazards, {term!r}: {test}." for term, test in self.hazards.items()]
        facts = [f"Rows used: {self.rows:,}."] if self.rows else []
        if self.errors:
            people = f" by person ({self.clusters:,} people)" if self.clusters else ""
            facts.append(f"Standard errors: {self.errors}{people}.")
        if self.aic is not None:
            facts.append(f"Log-likelihood: {self.log_likelihood:,.2f}. AIC: {self.aic:,.2f}.")
        named = (
            f"{name.replace('_', ' ').capitalize()}: {x:.4g}."
            for name, x in self.parameters.items()
        )
        return [*lines, *filter(None, map(" ".join, (facts, named)))]

    def __repr__(self) -> str:
        span = [f"{self.level:.0%} from", "to"]
        heads = ["term", "coefficient", "error", "p", *span, self.ratio]
        heads += span if self.ratio and self.errors else [None, None]
        lines = [heads, *map(self._cells, [*self.estimates, *self.contrasts])]
        lines = [[cell or "" for cell in line] for line in lines]
        widths = [max(len(cell or "") for cell in column) for column in zip(*lines, strict=True)]
        table = [
            "  ".join([f"{term:<{widths[0]}}", *map("{:>{}}".format, rest, widths[1:])]).rstrip()
            for term, *rest in lines
        ]
        return "\n".join([*table, *self.facts, *self.notes])

    @property
    def _is_long(self) -> bool:
        return any(estimate.outcome is not None for estimate in self.estimates)

    def _cells(self, row: Estimate) -> list[str | None]:
        logs = [row.coefficient, row.low, row.high]
        ratios = [np.exp(x) if self.ratio and x is not None and x < 700 else None for x in logs]
        figures = [row.coefficient, row.standard_error, None, row.low, row.high, *ratios]
        cells = [None if x is None else f"{x:.4g}" for x in figures]
        cells[2] = None if row.p_value is None else _p_text(row.p_value)
        return ["".join(x if x.isprintable() else " " for x in row.name), *cells]


def _p_text(p_value: float, equals: str = "") -> str:
    return "<1e-16" if p_value < 1e-16 else f"{equals}{p_value:.4g}"


@runtime_checkable
class _HasSummary(Protocol):
    """As a site's part of a vertical regression has."""

    def summary(self, level: float) -> Summary: ...


def summary_of(model: object, level: float = 0.95) -> Summary:
    if isinstance(model, _HasSummary):
        return model.summary(level)
    if not (isinstance(model, ClassicalModel) and isinstance(model.head, LinearPredictor)):
        raise SettingError("Only a regression (--model linear) has a table of coefficients.")
    assert model.target
    design, head, notes = model.design, model.head, model.notes
    if privacy := model.record and model.record.privacy:
        notes = (
            *notes,
            f"Private, at {privacy}: noisy, and with no standard errors.",
        )
        # Every category has a column, which leaves only their differences meaningful.
        design, head = with_references(design, head)
    summary = summarise(design, head, model.target, notes, level, against_first=bool(privacy))
    if model.record and not privacy:
        summary = replace(summary, rows=model.record.rows)
    assert isinstance(model.settings, LinearSettings)
    if head.inference:
        summary = _with_hypotheses(summary, model.settings, head.inference)
    return _with_cases(summary, model)


def _with_cases(summary: Summary, model: ClassicalModel) -> Summary:
    """What was done about blanks. After imputation, each test has its own degrees of freedom."""
    from scipy.special import fdtrc  # slow to import

    if not (cases := model.cases):
        is_filled = any(name.endswith("=(blank)") for name in model.design.names)
        return replace(summary, notes=[*Cases("mean").remarks * is_filled, *summary.notes])
    summary = replace(summary, notes=[*cases.remarks, *summary.notes], cases=cases)
    assert isinstance(model.head, LinearPredictor)
    if not (cases.imputed and (inference := model.head.inference)):
        return summary
    degrees = cases.imputed.degrees_of_freedom
    estimates, contrasts = (
        [_wald_test(row, degrees.get(row.name), summary.level) for row in rows]
        for rows in (summary.estimates, summary.contrasts)
    )
    pooled = zip(
        summary.tests, inference.wald_tests or (), cases.imputed.test_degrees, strict=False
    )
    tests = [
        TermTest(test.term, squares / max(n, 1), n, float(fdtrc(n, below, squares / max(n, 1))))
        for test, (squares, n), below in pooled
    ]
    return replace(summary, estimates=estimates, contrasts=contrasts, tests=tests)


def _with_hypotheses(summary: Summary, settings: LinearSettings, inference: Inference) -> Summary:
    from scipy.special import chdtrc, fdtrc  # slow to import

    degrees, names = inference.degrees_of_freedom, [row.name for row in summary.estimates]
    contrasts, tests = [], []
    for weights, error in zip(
        settings.contrasts or (), inference.contrast_errors or (), strict=False
    ):
        rows = (summary.estimates[place_of(name, names, "coefficient")] for name in weights)
        total = sum(row.coefficient * x for row, x in zip(rows, weights.values(), strict=True))
        estimate = Estimate(contrast_text(weights), None, total, error)
        contrasts.append(_wald_test(estimate, degrees, summary.level))
    for term, (squares, n) in zip(
        settings.test_terms or (), inference.wald_tests or (), strict=False
    ):
        statistic = squares / max(n, 1) if degrees else squares
        tail = fdtrc(n, degrees, statistic) if degrees else chdtrc(n, statistic)
        tests.append(TermTest(term, statistic, n, float(tail)))
    return replace(summary, contrasts=contrasts, tests=tests, hazards=inference.hazards or {})


def baseline_of(model: object) -> Baseline:
    head = model.head if isinstance(model, ClassicalModel) else None
    if not (isinstance(head, LinearPredictor) and head.baseline):
        raise SettingError("A horizon applies only to a Cox model (--model linear with --event).")
    return head.own_baseline or head.baseline


def survival_at(model: object, risks: Floats, horizons: Any) -> Floats:
    """The probability of no event by a horizon, as (rows,); for several, as (rows, horizons)."""
    times = np.asarray(horizons)
    if times.dtype.kind not in "iuf" or times.ndim > 1 or not (times >= 0).all():
        raise SettingError("A horizon is a time that is not negative, in the label's own units.")
    return baseline_of(model).survival(risks, times).reshape(len(risks), *times.shape)


def horizon_columns(model: object, risks: Floats, horizons: list[float]) -> dict[str, Floats]:
    """As `hedgerow predict` writes them."""
    return {f"survival_{time:.12g}": survival_at(model, risks, time) for time in horizons}


def summarise(
    design: Design,
    head: LinearPredictor,
    target: Target,
    notes: tuple[str, ...] = (),
    level: float = 0.95,
    with_intercept: bool = True,
    against_first: bool = False,
) -> Summary:
    """Of several classes, the first is the reference if there are errors, or `against_first`."""
    if not 0 < level < 1:
        raise SettingError("The level of an interval must lie between 0 and 1, such as 0.95.")
    names, inference = ["(intercept)", *design.names], head.inference
    order = [1 + at for at in design.order]
    order = [0, *order] if with_intercept and design.has_intercept and not target.event else order
    outcomes: list[Any] = list(target.classes) if target.task == "multiclass" else [None]
    rows, against_first = head.in_own_units(design), against_first or bool(inference)
    if against_first and len(rows) > 1:
        rows = rows - rows[0]
    remarks = [*_references(design, target, against_first), *design.remarks, *notes]
    estimates = []
    for output, (outcome, row) in enumerate(zip(outcomes, rows, strict=True)):
        errors = inference.errors[output] if inference else [None] * len(names)
        if outcome is None or output or not against_first:  # else it is the reference class
            estimates += [Estimate(names[at], outcome, float(row[at]), errors[at]) for at in order]
    if inference:
        estimates = [_wald_test(row, inference.degrees_of_freedom, level) for row in estimates]
    elif not any("standard errors" in note for note in notes):
        remarks.append("Standard errors come only with an unpenalised fit by Newton's method.")
    ratio = "hazard ratio" if target.task == "survival" else _RATIOS.get(head.loss(target).link)
    ratio = "ratio of means" if isinstance(head.family, Gamma) else ratio
    return _with_fit(Summary(estimates, level, ratio, remarks), head)


def _with_fit(summary: Summary, head: LinearPredictor) -> Summary:
    inference, notes = head.inference or Inference(()), list(summary.notes)
    parameters = {
        "dispersion" if head.family else "residual_variance": inference.dispersion,
        "theta": head.family.theta if isinstance(head.family, NegativeBinomial) else UNSET,
        "theta_error": inference.theta_error,
        "site_variance": head.site_variance,
        "own_intercept": head.own_intercept,
    }
    if (
        isinstance(head.family, NegativeBinomial)
        and (inference.theta_error or 0) > head.family.theta
    ):
        notes.append("Theta is too large to estimate: the counts vary about as Poisson's do.")
    notes += [_FEW_SITES] * (head.site_variance is not UNSET)
    if inference.log_likelihood is not UNSET:
        aic = round(2 * ((inference.n_parameters or 0) - inference.log_likelihood), 2)
        summary = replace(summary, log_likelihood=inference.log_likelihood, aic=aic)
    has_errors = any(row.standard_error is not None for row in summary.estimates)
    return replace(
        summary,
        notes=notes,
        errors=(inference.kind or "model-based") if has_errors else None,
        rows=inference.rows or None,
        clusters=(inference.clusters or None) if has_errors else None,
        parameters={name: x for name, x in parameters.items() if x is not UNSET},
    )


def with_references(design: Design, head: LinearPredictor) -> tuple[Design, LinearPredictor]:
    """For display: text with no reference level gets its first, and the others become contrasts."""
    intercepts, slopes = np.array(head.intercepts), np.array(head.coefficients)
    terms, is_kept = list(design.terms), np.ones(design.width, bool)
    for at, (feature, term) in enumerate(zip(design.features, design.terms, strict=True)):
        if feature.kind == "text" and term.usual is None and len(term.levels) > 1:
            first = design.columns.index((feature, term.levels[0]))
            intercepts += slopes[:, first]
            slopes[:, first : first + len(term.levels)] -= slopes[:, [first]]
            terms[at] = replace(term, levels=term.levels[1:], usual=term.levels[0])
            is_kept[first] = False
    coefficients = tuple(map(tuple, slopes[:, is_kept].tolist()))
    head = replace(head, intercepts=tuple(intercepts.tolist()), coefficients=coefficients)
    return Design(design.features, tuple(terms)), head


def _wald_test(estimate: Estimate, degrees: float | None, level: float) -> Estimate:
    from scipy.special import ndtr, ndtri, stdtr, stdtrit  # slow to import

    if not (error := estimate.standard_error):
        return estimate
    statistic, share = estimate.coefficient / error, (1 + level) / 2
    tail = stdtr(degrees, -abs(statistic)) if degrees else ndtr(-abs(statistic))
    margin = error * float(stdtrit(degrees, share) if degrees else ndtri(share))
    return replace(
        estimate,
        statistic=statistic,
        p_value=2 * float(tail),
        low=estimate.coefficient - margin,
        high=estimate.coefficient + margin,
    )


def _references(design: Design, target: Target, has_reference_class: bool) -> list[str]:
    remarks = []
    if target.classes and (target.task == "binary" or has_reference_class):
        remarks.append(f"Odds are against {target.name} = {target.classes[0]!r}.")
    usual = [(f, t.usual) for f, t in design.coded if t.usual not in (None, *t.levels)]
    if usual:
        levels = ", ".join(repr(column_name(*column)) for column in usual)
        remarks.append(f"Reference levels: {levels}.")
    return remarks
