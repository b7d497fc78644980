"""Writing a report: one HTML file that needs no script and nothing from elsewhere."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hedgerow.data.study import Study
from hedgerow.errors import SettingError
from hedgerow.files import PathLike, write_atomically
from hedgerow.models.metrics import LOWER_IS_BETTER
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.report import methods
from hedgerow.report.analysis import section_of
from hedgerow.report.charts import Axis, Plot, Series, by_round, digits
from hedgerow.report.exposure import caveats, exposure_of
from hedgerow.report.model import describe_model
from hedgerow.runtime.coordinator import Federation, Run
from hedgerow.runtime.registry import TrainingJob
from hedgerow.studies.audit.result import Audit
from hedgerow.studies.bootstrap import N_RESAMPLES, Interval
from hedgerow.studies.results import Comparison, figure, listing, metric_name
from hedgerow.studies.variants import TITLES, method_of


@dataclass(frozen=True)
class Training:
    """A real run. Its page is made from the job and the `Run` alone, which are the coordinator's
    own. No table, and no site's part of a vertical model, can reach it."""

    job: TrainingJob
    run: Run


def write_report(
    subject: Comparison | Audit | Training | Mapping[str, Any],
    path: PathLike,
    *,
    title: str = "Results",
    sites: Federation | Sequence[str] = (),
    study: Any = None,
) -> None:
    """Write results as one HTML page to read, print or pass on.

    Parameters
    ----------
    subject : Comparison, Audit or dict
        The result of `compare` or of `audit`. Or a study's results, each under its heading: fitted
        models, Table 1, cross-tabs, correlations, balance, survival curves and validations.
    path : str or path
        The file to write. It needs no script, and loads nothing from elsewhere.
    title : str, default="Results"
        The heading over a study's results.
    sites : Federation or list of str, optional
        The sites, which their methods paragraph names.
    study : path or Study, optional
        It gives that paragraph its hash and subsets. By default, the federation's.

    Examples
    --------
    >>> model, files = hr.BoostingClassifier(3), ["leeds.csv", "york.csv", "hull.csv"]
    >>> result = hr.compare(model, files, "disease", drop="patient_id", variants=[])
    >>> hr.write_report(result, "report.html")
    """
    match subject:
        case Comparison():
            template, content = "comparison.html", _comparison_page(subject)
        case Training():
            template, content = "training.html", _training_page(subject)
        case Audit():
            template, content = "audit.html", {"audit": subject}
        case Mapping() if subject:
            template, content = "analysis.html", _analysis_page(subject, title, sites, study)
        case _:
            raise SettingError(
                "A report is written from the result of compare or of audit, or from a dict of "
                "results by heading."
            )
    page = _environment().get_template(template)
    text = page.render(content, today=date.today(), version=version("hedgerow"))
    write_atomically(path, text.encode())


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hedgerow.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["falling"] = lambda name: name in (*LOWER_IS_BETTER, "loss")
    environment.filters |= {
        "count": _count,
        "digits": digits,
        "duration": _duration,
        "exp": lambda value: math.exp(value) if value < 700 else None,
        "figure": figure,
        "headed": lambda lines: (lines[0], lines[1:]),
        "listing": listing,
        "p_value": lambda p: "<0.001" if p is not None and p < 0.001 else digits(p),
        "metric": metric_name,
        "size": _size,
    }
    return environment


def _visible(value: Any) -> Any:
    """Control characters in a name could hide or reverse the text around it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in value)


def _count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 0.095 else 1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _size(n_bytes: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if n_bytes >= unit:
            return f"{n_bytes / unit:,.1f} {name}"
    return f"{n_bytes / 1e3:.{1 if n_bytes < 1e4 else 0}f} kB"


_CALIBRATION_TITLES = {
    "binary": ("predicted chance", "share that came true"),
    "multiclass": ("confidence in the likeliest class", "share that was right"),
}


def _comparison_page(study: Comparison) -> dict[str, Any]:
    chosen, model = study.chosen, study.model.settings.model
    alone = [site.alone for site in study.sites if site.alone.score]
    ran = [outcome for outcome in study.variants if outcome.score]
    return {
        "study": study,
        "alone": alone,
        "ran": ran,
        "gain_axis": _axis((site.gain for site in study.sites), 0),
        "score_axis": _axis(outcome.score for outcome in (*alone, study.pooled, *ran)),
        "by_epsilon": _by_epsilon(study),
        "curves": _curves(study),
        "calibration": _calibration(study),
        "description": describe_model(study.model),
        "exposures": {
            outcome.method: exposure_of(outcome.method, model, study.is_vertical) for outcome in ran
        },
        "caveats": caveats(chosen.method, len(study.site_names), study.is_vertical),
        "n_resamples": N_RESAMPLES,
    }


def _axis(intervals: Iterable[Interval | None], *also: float) -> Axis:
    return Axis.covering(
        [
            *also,
            *(end for interval in intervals if interval for end in (interval.low, interval.high)),
        ]
    )


def _by_epsilon(study: Comparison) -> Plot | None:
    scores = {o.epsilon: o.score for o in study.variants if o.epsilon and o.score and not o.left}
    if not scores or not study.pooled.score:
        return None
    epsilons = sorted(scores)
    x = Axis.logarithmic(epsilons)
    points = [(epsilon, scores[epsilon].value) for epsilon in epsilons]
    whiskers = [(scores[epsilon].low, scores[epsilon].high) for epsilon in epsilons]
    pooled = [(end, study.pooled.score.value) for end in (x.low, x.high)]
    series = [
        Series("with noise", points, has_dots=True, whiskers=whiskers),
        Series("pooled, with no noise", pooled, is_reference=True),
    ]
    title = f"epsilon{' for each column' * study.is_vertical}"
    return Plot.of(title, metric_name(study.metric), series, x)


def _curves(study: Comparison) -> Plot | None:
    shown = [
        outcome for outcome in study.variants if outcome is study.chosen or outcome.epsilon is None
    ]
    series = [Series(outcome.title, outcome.curve) for outcome in shown if outcome.curve]
    if series and not study.chosen.equals_pooled:
        series.append(Series("Pooled", study.pooled.curve, is_reference=True))
    return by_round(metric_name(study.metric), series)


def _calibration(study: Comparison) -> Plot | None:
    if len(study.calibration) < 2:
        return None
    axis = Axis.covering(value for point in study.calibration for value in point)
    series = [
        Series("the shared model", study.calibration, has_dots=True),
        Series("perfect", [(axis.low, axis.low), (axis.high, axis.high)], is_reference=True),
    ]
    titles = _CALIBRATION_TITLES.get(study.task, ("mean prediction", "mean outcome"))
    return Plot(*titles, axis, axis, series)


def _analysis_page(
    results: Mapping[str, Any], title: str, sites: Federation | Sequence[str], study: Any
) -> dict[str, Any]:
    if isinstance(sites, Federation):
        study = study or sites.study
        sites = sites.names
    sections = {name: section_of(result) for name, result in results.items()}
    opening = methods.setting(sites, study and Study.of(study))
    paragraph = [opening, *(section.method for section in sections.values())]
    return {"title": title, "sites": sites, "results": sections, "methods": paragraph}


def _training_page(training: Training) -> dict[str, Any]:
    job, run = training.job, training.run
    method, result, record = method_of(job), run.result, run.result.record
    is_vertical = isinstance(job, VerticalJob)
    if is_vertical:
        label = result.outline.roles.label
    else:
        label = result.target.name if result.target else None
    left = [site for site in run.bytes_from if site not in run.sites]
    losses = Series("validation loss", list(enumerate(record.validation_losses, 1)))
    return {
        "run": run,
        "record": record,
        "label": label,
        "method": TITLES[method],
        "left": left,
        "ids": result.ids if is_vertical else {},
        "metrics": {name: value for name, value in record.validation.items() if name != "rows"},
        "curve": by_round("loss", [losses]),
        "description": (description := describe_model(result)),
        "methods": [
            methods.setting(run.sites, None),
            methods.of_model(result, description.summary),
        ],
        "exposure": exposure_of(method, job.demands([]).model or "", is_vertical),
        "caveats": caveats(
            method,
            len(run.sites),
            is_vertical,
            lost_a_site=bool(left),
            has_auc="auc" in record.validation,
            is_scorecard=job.demands([]).model == "scorecard",
        ),
        "digest": result.digest(),
    }
