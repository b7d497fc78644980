"""The sentences of a report's methods paragraph. Each says only what its result records."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from hedgerow.data.study import Study
from hedgerow.models.glm.results import Summary
from hedgerow.models.validation_tables import Validation
from hedgerow.runtime.options import options_in
from hedgerow.statistics.crosstab import CrossTable
from hedgerow.statistics.table_one import TableOne
from hedgerow.studies.results import listing, metric_name

BALANCE = "Balance was judged by standardised differences, before and after weighting."
INCIDENCE = "Cumulative incidence under competing risks is the Aalen-Johansen estimate."
SITES_LEFT_OUT = (
    "Each site in turn was left out of training and used for validation. The sites' figures were "
    "pooled by random effects, with restricted maximum likelihood and Hartung-Knapp intervals."
)
_REGRESSIONS = {
    "regression": "linear regression",
    "binary": "logistic regression",
    "multiclass": "multinomial logistic regression",
    "poisson": "Poisson regression",
    "survival": "Cox regression",
    "gamma": "Gamma regression with a log link",
    "negative_binomial": "negative binomial regression",
}
_MODELS = {
    "boosting": "gradient-boosted trees",
    "forest": "a random forest",
    "extra-trees": "extremely randomised trees",
    "tree": "a decision tree",
    "linear": "a regression",
    "svm": "a support vector machine",
    "kmeans": "k-means",
    "mlp": "a multilayer perceptron",
}
_SAID_IN_WORDS = ("formula", "distribution", "errors", "random_intercept", "stratify")
_MOST_COLUMNS = 40


def setting(sites: Sequence[str], study: Study | None) -> str:
    """How the paragraph begins."""
    where = f" at {len(sites):,} site{'s' * (len(sites) > 1)} ({listing([*sites])})" * bool(sites)
    text = (
        f"Analyses were run with Hedgerow {version('hedgerow')}{where}, and no row left its site."
    )
    if study is None:
        return text
    digest = hashlib.sha256(msgspec.json.encode(study.digests(), order="sorted")).hexdigest()
    subsets = "".join(f" The subset {name} is {rule}." for name, rule in study.subsets.items())
    derived = "".join(
        f" The column {name} was derived as {rule}." for name, rule in study.derive.items()
    )
    return f"{text} The study's hash is {digest[:16]}.{derived}{subsets}"


def of_model(model: Any, summary: Summary | None) -> str:
    """Of an ordinary model, or a vertical one's summary."""
    outline = getattr(model, "outline", model)
    settings, target, record = outline.settings, getattr(model, "target", None), model.record
    name = "a scorecard" if getattr(settings, "points", None) else _MODELS[settings.model]
    if summary and target:
        name = f"a {_REGRESSIONS[settings.distribution or target.task]}"
        name += " with a random intercept for each site" * bool(settings.random_intercept)
        name += ", stratified by site," * bool(settings.stratify)
    if formula := getattr(settings, "formula", None):
        name += f" ({formula})"
    elif target:
        columns = [feature.name for feature in model.features]
        on = listing(columns) if len(columns) <= _MOST_COLUMNS else f"{len(columns):,} columns"
        name += (
            f" {'of' if summary else 'to predict'} {target.name} {'on' if summary else 'from'} {on}"
        )
    rows = f", using {'about ' * bool(record.privacy)}{record.rows:,} rows" if record else ""
    subset = f" of the subset {record.subset}" if record and record.subset else ""
    sentences = [f"We fitted {name}{rows}{subset}."]
    if record and record.validation_rows:
        sentences.append(f"Another {record.validation_rows:,} rows were held back.")
    if record and record.privacy:
        sentences.append(f"The model is differentially private, with {record.privacy}.")
    if summary and summary.errors:
        people = f" by person ({summary.clusters:,} people)" if summary.clusters else ""
        sentences.append(f"Standard errors are {summary.errors}{people}, and intervals are Wald's.")
    if cases := getattr(model, "cases", None):
        sentences += cases.remarks
    if changed := _changed(settings, names_columns=outline is model):
        sentences.append(f"Settings other than the defaults were {listing(changed)}.")
    return " ".join([*sentences, f"The model's hash is {model.digest()[:16]}."])


def _changed(settings: Any, names_columns: bool) -> list[str]:
    """A vertical model's page names no site's columns or classes."""
    usual = {field.name: field for field in msgspec.structs.fields(settings)}
    values = {name: getattr(settings, name) for name in options_in(settings.__class__)}
    return [
        name if isinstance(value, dict) and not names_columns else f"{name} = {value}"
        for name, value in values.items()
        if name not in _SAID_IN_WORDS and value not in (usual[name].default, {})
    ]


def table_one(table: TableOne) -> str:
    return f"Rows are described by {table.by}, with standardised differences.{_noise(table.noise)}"


def cross_table(table: CrossTable) -> str:
    test = ", with Pearson's chi-squared test" * bool(table.test)
    return f"{table.by[0]} was tabulated by {table.by[1]}{test}.{_noise(table.noise)}"


def _noise(deviation: float) -> str:
    blurred = f" The counts shown have noise of standard deviation {deviation:.2g}, for privacy."
    return blurred * bool(deviation)


def survival(has_test: bool, notes: Sequence[str]) -> str:
    if weights := [note for note in notes if note.startswith("Weights:")]:
        return f"Weighted Kaplan-Meier curves have robust log-log intervals. {weights[0]}"
    test = " Groups were compared by the log-rank test." * has_test
    return f"Survival is the Kaplan-Meier estimate, with Greenwood's log-log intervals.{test}"


def validation(result: Validation) -> str:
    names = dict.fromkeys(figure.metric for figure in result.figures if figure.low is not None)
    shown = [*map(metric_name, names)]
    shown += ["a calibration curve"] * bool(result.calibration_curve)
    shown += ["a decision curve"] * bool(result.decision_curve)
    groups = f", overall and in the groups {listing(result.groups)}" * bool(result.groups)
    return f"Performance was measured by {listing(shown or ['the metrics shown'])}{groups}."
