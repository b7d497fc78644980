"""The options on blanks and propensity weights, from plain values that a user gave."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from msgspec.structs import asdict

from hedgerow.errors import SettingError
from hedgerow.federation.job import Job
from hedgerow.models.fitted import AnyModel, load_model
from hedgerow.models.settings import checked
from hedgerow.protocols.horizontal.analysis import AnalysisJob
from hedgerow.protocols.horizontal.kaplan_meier import KaplanMeierJob
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.protocols.horizontal.weighted_curves import WeightedCurvesJob
from hedgerow.protocols.horizontal.weighting import Weighting
from hedgerow.runtime.options import Analysis


def take_analysis(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given.pop(name) for name in Analysis.__struct_fields__ if name in given}


def with_analysis(job: Job, given: Mapping[str, Any], aliases: Mapping[str, str]) -> Any:
    """The job, under what `take_analysis` took."""
    names = {name: aliases.get(name, name) for name in Analysis.__struct_fields__}
    if not isinstance(job, LinearJob):
        if given:
            raise SettingError(
                f"{names[min(given)]} applies only to the model 'linear', on sites with the same "
                "columns, and with no epsilon."
            )
        return job
    options = checked(Analysis, {k: v for k, v in given.items() if k != "propensity"}, aliases)
    blanks = options.blanks or ("complete" if getattr(job, "formula", None) else "mean")
    if (odd := [n for n in ("imputations", "auxiliary") if n in given]) and blanks != "impute":
        raise SettingError(f"{names[odd[0]]} needs {names['blanks']} to be 'impute'.")
    weighting = None
    if "propensity" in given:
        weighting = weighting_of(given["propensity"], options.estimand, options.stabilised)
    elif odd := [name for name in ("estimand", "stabilised") if given.get(name)]:
        raise SettingError(f"{names[odd[0]]} needs a model as {names['propensity']}.")
    if blanks == "mean" and not weighting:
        return job
    return AnalysisJob(
        **asdict(job),
        blanks=blanks,
        imputations=options.imputations,
        auxiliary=tuple(given.get("auxiliary", ())),
        weighting=weighting,
    )


def weighting_of(source: Any, estimand: Any = "ate", stabilised: Any = False) -> Weighting:
    """From a fitted estimator, a model or a model's file."""
    options = checked(Analysis, {"estimand": estimand, "stabilised": stabilised})
    model = load_model(source) if isinstance(source, str | PathLike) else source
    if not isinstance(model := getattr(model, "model_", model), AnyModel):
        raise SettingError(
            "The propensity model must be a fitted horizontal classifier, its `model_` or its "
            "file. A clone of an estimator is not fitted, so give cross-validation the `model_`."
        )
    return Weighting.of(model, options.estimand, options.stabilised)


def with_weights(job: KaplanMeierJob, propensity: Any, estimand: str | None) -> KaplanMeierJob:
    """For curves by treatment, if there is a propensity model."""
    if propensity is None:
        if estimand is not None:
            raise SettingError("An estimand needs a propensity model.")
        return job
    if type(job) is not KaplanMeierJob:
        raise SettingError("Cumulative incidence does not take propensity weights.")
    return WeightedCurvesJob(**asdict(job), weighting=weighting_of(propensity, estimand or "ate"))
