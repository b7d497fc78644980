"""What a report shows of a study's results: their tables, forest plots and curves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hedgerow.errors import SettingError
from hedgerow.models.validation_tables import Figure, Validation
from hedgerow.protocols.horizontal.incidence import Incidence
from hedgerow.protocols.horizontal.kaplan_meier import Curve
from hedgerow.report import methods
from hedgerow.report.charts import Axis, Forest, ForestLine, Plot, Series, digits
from hedgerow.report.model import ModelDescription, describe_model
from hedgerow.runtime.validation import SiteValidation
from hedgerow.statistics.balance import Balance
from hedgerow.statistics.correlations import Correlations
from hedgerow.statistics.crosstab import CrossTable
from hedgerow.statistics.table_one import TableOne
from hedgerow.studies.results import metric_name

Lines = Sequence[Sequence[str]]  # a header, and then the rows
Curves = Mapping[str, Curve]
Incidences = Mapping[str, Mapping[str, Incidence]]  # by group, and then by cause
_MAIN_METRICS = (
    "auc",
    "concordance",
    "within_site_concordance",
    "accuracy",
    "calibration_slope",
    "observed_over_expected",
    "rmse",
)
_NULLS = {"calibration_slope": 1, "observed_over_expected": 1}
_MOST_SERIES = 6  # that have a colour of their own


class Chart(NamedTuple):
    title: str
    caption: str
    plot: Plot


@dataclass
class Section:
    """One result. `method` is its part of the methods paragraph."""

    method: str
    tables: Sequence[Lines] = ()
    charts: Sequence[Chart] = ()
    forests: Mapping[str, Forest] = field(default_factory=dict)
    notes: Sequence[str] = ()
    model: ModelDescription | None = None


def section_of(result: Any) -> Section:
    """Of a fitted model, or of what a statistic or a validation gave."""
    match result:
        case TableOne():
            return Section(methods.table_one(result), [result.lines()], notes=result.notes)
        case CrossTable():
            return Section(methods.cross_table(result), [result.lines()], notes=result.remarks)
        case Correlations():
            method = f"Correlations are {result.method.capitalize()}'s, on complete pairs."
            return Section(method, [result.lines()], notes=result.notes)
        case Balance():
            return Section(
                methods.BALANCE, [result.lines(), result.overlap_lines()], notes=result.notes
            )
        case Validation():
            return _validation(result)
        case SiteValidation():
            return _sites_left_out(result)
        case Curve():
            return _survival({"all": result})
        case Mapping() if result and all(isinstance(x, Curve) for x in result.values()):
            return _survival(result)
        case Mapping() if result and all(isinstance(x, Incidence) for x in result.values()):
            return _incidence({"all": result})
        case Mapping() if result and all(map(_are_incidences, result.values())):
            return _incidence(result)
    model = getattr(result, "model_", result)
    if hasattr(model := getattr(model, "overview", model), "digest"):
        description = describe_model(model)
        return Section(methods.of_model(model, description.summary), model=description)
    raise SettingError(f"A report cannot show a {type(result).__name__}.")


def _are_incidences(by_cause: Any) -> bool:
    return isinstance(by_cause, Mapping) and all(
        isinstance(x, Incidence) for x in by_cause.values()
    )


def _survival(curves: Curves) -> Section:
    series = [_curve(name, curve, curve.survival, 1.0) for name, curve in curves.items()]
    plot = _over_time("chance of no event", series)
    medians = [["group", "at risk at first", "events", "median survival"]] + [
        [name, f"{c.at_risk[0]:,}", f"{sum(c.events):,}", digits(c.median) or "not reached"]
        for name, c in curves.items()
    ]
    test = next(iter(curves.values())).log_rank
    notes = [f"Log-rank test: {test}."] * bool(test) + _notes(curves.values())
    chart = Chart("Kaplan-Meier curves", "With pointwise 95% intervals.", plot)
    return Section(methods.survival(bool(test), notes), [medians], [chart], notes=notes)


def _incidence(by_group: Incidences) -> Section:
    by_cause: dict[str, list[Series]] = {}
    for group, curves in by_group.items():
        for cause, curve in curves.items():
            by_cause.setdefault(cause, []).append(_curve(group, curve, curve.incidence, 0.0))
    charts = [
        Chart(f"Cause: {cause}", "With pointwise 95% intervals.", _over_time("incidence", series))
        for cause, series in by_cause.items()
    ]
    notes = _notes(curve for curves in by_group.values() for curve in curves.values())
    return Section(methods.INCIDENCE, charts=charts, notes=notes)


def _curve(name: str, curve: Curve | Incidence, values: Sequence[float], first: float) -> Series:
    """Points are joined by lines, since each is right at its time and many events lie between."""
    points = [(curve.start, first), *zip(curve.time, values, strict=True)]
    return Series(name, points, whiskers=[(first, first), *zip(curve.low, curve.high, strict=True)])


def _over_time(title: str, series: Sequence[Series]) -> Plot:
    times = Axis.covering(time for line in series for time, _ in line.points)
    return Plot.of("time", title, series, times)


def _validation(result: Validation) -> Section:
    cells: dict[str, dict[str | None, str]] = {}
    for figure in result.figures:
        cells.setdefault(_metric(figure), {})[figure.group] = _with_interval(figure)
    groups = [None, *result.groups]
    header = ["metric (95% interval)", *(name or "all rows" for name in groups)]
    tables = [[header, *([name, *(row.get(g, "") for g in groups)] for name, row in cells.items())]]
    if gaps := [gap for gap in result.gaps if gap.metric in _MAIN_METRICS]:
        lines = ([_metric(g), f"{g.group} less {g.against}", _with_interval(g)] for g in gaps)
        tables.append([["metric", "gap", "difference (95% interval)"], *lines])
    charts = [*_calibration(result), *_decision(result)]
    notes = [*result.notes]
    if len({(b.group, b.outcome) for b in result.calibration_curve}) > _MOST_SERIES:
        notes.append(f"Only the first {_MOST_SERIES} curves are drawn. evaluate --out writes all.")
    return Section(methods.validation(result), tables, charts, notes=notes)


def _by_name(rows: Iterable[Any]) -> dict[str, list[Any]]:
    named: dict[str, list[Any]] = {}
    for row in rows:
        name = ", ".join(filter(None, [row.group, row.outcome])) or "all rows"
        named.setdefault(name, []).append(row)
    return dict(list(named.items())[:_MOST_SERIES])


def _calibration(result: Validation) -> list[Chart]:
    if not (bins := result.calibration_curve):
        return []
    axis = Axis.covering(x for b in bins for x in (b.predicted, b.low, b.high))
    series = [
        Series(
            name,
            [(b.predicted, b.observed) for b in own],
            False,
            True,
            [(b.low, b.high) for b in own],
        )
        for name, own in _by_name(bins).items()
    ]
    series.append(Series("perfect", [(axis.low, axis.low), (axis.high, axis.high)], True))
    plot = Plot("mean prediction", "mean outcome", axis, axis, series)
    return [Chart("Calibration", "In bins of predictions, with 95% intervals.", plot)]


def _decision(result: Validation) -> list[Chart]:
    if not (named := _by_name(result.decision_curve)):
        return []
    series = [Series(n, [(p.threshold, p.net_benefit) for p in own]) for n, own in named.items()]
    top = max(y for line in series for _, y in line.points)
    name, first = next(iter(named.items()))
    everyone = [(p.threshold, p.treat_all) for p in first if p.treat_all > -abs(top) / 4]
    series.append(Series(f"treat everyone, in {name}", everyone, is_reference=True))
    thresholds = Axis.covering([0, *(point.threshold for point in result.decision_curve)])
    series.append(Series("treat nobody", [(thresholds.low, 0), (thresholds.high, 0)], True))
    plot = Plot.of("threshold of risk", "net benefit", series, thresholds)
    return [Chart("Decision curve", "For treating those above a threshold of risk.", plot)]


def _sites_left_out(result: SiteValidation) -> Section:
    forests, notes = {}, []
    for metric in filter(result.pooled.__contains__, _MAIN_METRICS):
        pooled = result.pooled[metric]
        lines = [
            ForestLine(figure.group, figure.estimate, figure.low, figure.high)
            for figure in result.sites.figures
            if figure.metric == metric and figure.group and not figure.outcome
        ]
        lines.append(ForestLine("pooled", pooled.estimate, pooled.low, pooled.high))
        ends = pooled.prediction_low, pooled.prediction_high
        lines += [ForestLine("a new site", pooled.estimate, *ends)] * all(map(_is_finite, ends))
        forests[metric_name(metric)] = Forest.of(lines, _NULLS.get(metric, pooled.estimate))
        notes.append(f"Heterogeneity of {metric_name(metric)}: I² is {pooled.i_squared:.0%}.")
    return Section(methods.SITES_LEFT_OUT, forests=forests, notes=[*notes, *result.notes])


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _metric(row: Any) -> str:
    return ": ".join(filter(None, [row.outcome, metric_name(row.metric)]))


def _with_interval(figure: Figure | Any) -> str:
    interval = "" if figure.low is None else f" ({digits(figure.low)} to {digits(figure.high)})"
    is_count = figure.metric in ("rows", "events")
    return f"{figure.estimate:,.0f}" if is_count else digits(figure.estimate) + interval


def _notes(results: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(note for result in results for note in result.notes))
