"""Choosing the job for a model and a strategy, from plain values that a user gave."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast, get_args

from msgspec import to_builtins
from msgspec.structs import replace

from hedgerow.data.roles import Roles
from hedgerow.data.study import Study, schema_of
from hedgerow.errors import SettingError
from hedgerow.federation.job import Job
from hedgerow.models.model import Model
from hedgerow.models.settings import (
    Combining,
    ForestSettings,
    Points,
    ScorecardSettings,
    Strategy,
    TreeSettings,
    checked,
)
from hedgerow.models.target import WantedTask
from hedgerow.protocols.horizontal.dp.job import job_fields, private_settings, take_privacy
from hedgerow.protocols.vertical.job import USUAL_BINS, USUAL_FOREST_DEPTH, VerticalJob
from hedgerow.protocols.vertical.label_led.job import take_protocol
from hedgerow.runtime.analyses import take_analysis, with_analysis
from hedgerow.runtime.formulas import take_formula
from hedgerow.runtime.options import FIXED, MODELS, Penalty, options_of
from hedgerow.runtime.registry import TrainingJob, methods_for, spec_of

AJob = TypeVar("AJob", bound=Job)
Aliases = Mapping[str, str]


def training_job(
    model: str,
    values: Mapping[str, Any],
    roles: Roles,
    task: WantedTask,
    *,
    id_columns: tuple[str, ...] = (),
    label_site: str | None = None,
    start: Model | None = None,
    study: Study | None = None,
    aliases: Mapping[str, str] = {},
    default_protocol: str | None = None,
) -> TrainingJob:
    """`values` has the settings, with those of the strategy, the protocol and privacy. None stands
    for the default. Errors call them by their `aliases`. The coordinator's `study` has the usual
    terms of a private job, and the federation has the `default_protocol`."""
    if model not in MODELS:
        raise SettingError(f"There is no model {model!r}. The models are {', '.join(MODELS)}.")
    if roles.positive:
        if not roles.label or task not in (None, "classification", "binary"):
            raise SettingError("A positive class is for a label with two classes.")
        task = task or "classification"
    if model == "scorecard":
        values = _as_boosting(values, roles, task, start, bool(id_columns), aliases)
        model, task = "boosting", "binary"
    schema = values.get("schema")
    if not id_columns:
        values, person = private_terms(values, roles.person, study)
        roles = replace(roles, person=person)
    given = {name: value for name, value in values.items() if value is not None}
    analysis = take_analysis(given)
    formula, roles, task = take_formula(model, given, roles, task, bool(id_columns))
    if roles.offset and model not in ("linear", "boosting"):
        raise SettingError(f"An offset is for 'linear' and 'boosting', not the model {model!r}.")
    if roles.entry and (model != "linear" or task != "survival"):
        raise SettingError("An entry time applies only to Cox regression.")
    if roles.test and not id_columns:
        raise SettingError(
            "A test column is for sites that are matched by an id: give --id. Others can declare "
            "two subsets, train on one and evaluate on the other."
        )
    if label_site is not None and not id_columns:
        raise SettingError("label_site applies only to sites that are matched by an id.")
    if id_columns and default_protocol in methods_for(model, "vertical"):
        given.setdefault("protocol", default_protocol)
    if is_sealed := not id_columns and given.get("protocol") == "sealed":
        del given["protocol"]
        _require_sealed_form(model, given)
    protocol = take_protocol(model, given, bool(id_columns), aliases)
    strategy, combining = _take_strategy(model, given, aliases)
    if id_columns and strategy != "joint":
        raise SettingError("Strategies are for sites with the same columns, not with an id.")
    if start and model != "boosting":
        raise SettingError(f"A warm start is for boosting, not for the model {model!r}.")
    if start and (id_columns or strategy != "joint"):
        raise SettingError("A warm start is for joint training on sites with the same columns.")

    if model == "linear":
        _take_penalty(given, aliases)
        if "distribution" in given and task in (None, "regression"):
            task = "poisson"

    if "epsilon" in given:
        require_private_form(model, task == "survival" or roles.event is not None)
    if privacy := take_privacy(given, roles.person, aliases):
        if start or id_columns or strategy != "joint":
            raise SettingError("An epsilon is for joint training, and from the beginning.")
        spec = methods_for(model, "horizontal")["private"]
        settings = private_settings(spec.settings, model, given, task, aliases)
        job = cast(Any, spec.job)(settings=settings, **job_fields(privacy, roles, task, aliases))
        job = with_analysis(job, analysis, aliases)
        studies = [Study.of(source) for source in (study, schema) if source is not None]
        is_declared = any(each.declares("label", roles.label) for each in studies)
        return _allowed(replace(job, keeps_order=True) if is_declared else job)

    fields: dict[str, Any] = {"roles": roles, "task": task, "formula": formula}
    fields["settings"] = _settings(model, given, bool(id_columns), aliases)
    if id_columns:
        specs, method = methods_for(model, "vertical"), protocol.name if protocol else "sealed"
        if specs and method not in specs:
            raise SettingError(f"The protocol {method!r} does not train the model {model!r}.")
        if method not in specs:
            raise SettingError(f"The model {model!r} needs sites with the same columns, not an id.")
        fields |= {"id_columns": id_columns, "label_site": label_site, "protocol": protocol}
    else:
        specs, method = methods_for(model, "horizontal"), "sealed" if is_sealed else strategy
        fields |= {"strategy": strategy, "combining": combining, "start": start}
    kind: Any = specs[method].job
    # What a job has no field for has been refused above, unless it is at its default.
    job = kind(**{k: v for k, v in fields.items() if k in kind.__struct_fields__})
    return _allowed(with_analysis(job, analysis, aliases))


def _as_boosting(
    values: Mapping[str, Any],
    roles: Roles,
    task: WantedTask,
    start: Model | None,
    is_vertical: bool,
    aliases: Aliases,
) -> dict[str, Any]:
    """A scorecard is boosting with trees of depth 1, and a scale for its points."""
    if task not in (None, "classification", "binary") or roles.offset or start:
        raise SettingError("A scorecard is for two classes, with no offset and no warm start.")
    given = {name: value for name, value in values.items() if value is not None}
    if odd := [name for name in given if name not in options_of("scorecard")]:
        raise SettingError(f"{aliases.get(odd[0], odd[0])} does not apply to a scorecard.")
    scale = {name: given.pop(name) for name in Points.__struct_fields__ if name in given}
    usual = {"max_depth": 1, "points": to_builtins(checked(Points, scale, aliases))}
    own = {name: value for name, value in given.items() if name in ("max_bins", "learning_rate")}
    settings = checked(ScorecardSettings, own, aliases)
    if given.get("protocol") != "buckets":  # whose noise grows with the bins
        usual["max_bins"] = settings.max_bins
    if is_vertical or "epsilon" not in given:  # private training chooses its own rate
        usual["learning_rate"] = settings.learning_rate
    return usual | given


def private_terms(
    values: Mapping[str, Any], person: str | None, study: Study | None
) -> tuple[dict[str, Any], str | None]:
    """With an epsilon, a study is the schema if there is no other, and its person is the unit."""
    schema = study if values.get("schema") is None else values["schema"]
    if values.get("epsilon") is None or schema is None:
        return dict(values), person
    if person is None and study:
        person = study.only("person")
    return {**values, "schema": schema_of(schema)}, person


def require_private_form(model: str, is_survival: bool) -> None:
    private = [name for name in MODELS if "private" in methods_for(name, "horizontal")]
    if model not in private:
        raise SettingError(
            f"The model {model!r} cannot be trained under an epsilon. "
            f"These can: {', '.join(private)}."
        )
    if is_survival:
        raise SettingError(
            "Survival models, such as Cox's, cannot be trained under an epsilon. "
            "A classifier of whether the event came by a fixed time can."
        )


def _require_sealed_form(model: str, given: Mapping[str, Any]) -> None:
    if "sealed" not in methods_for(model, "horizontal"):
        raise SettingError(
            f"On sites with the same columns, the protocol 'sealed' trains trees, not {model!r}."
        )
    if given.get("strategy", "joint") != "joint" or "epsilon" in given:
        raise SettingError("The protocol 'sealed' is for the strategy 'joint', with no epsilon.")


def on_subset(job: AJob, subset: str | None) -> AJob:
    if subset is None:
        return job
    if not isinstance(subset, str) or not subset:
        raise SettingError("A subset is a name under [subsets] in the sites' study.")
    if isinstance(job, VerticalJob):
        raise SettingError("Subsets are for sites with the same columns, and do not go with an id.")
    return replace(job, subset=subset)


def _allowed(job: AJob) -> AJob:
    spec_of(job).require_loss(job)
    return job


def _take_strategy(model: str, given: dict[str, Any], aliases: Aliases) -> tuple[str, Combining]:
    strategy = given.pop("strategy", "joint")
    if strategy not in get_args(Strategy):
        raise SettingError(f"The strategy must be one of {', '.join(get_args(Strategy))}.")
    if strategy not in methods_for(model, "horizontal"):
        other = next(name for name in MODELS if strategy in methods_for(name, "horizontal"))
        raise SettingError(
            f"The strategy {strategy!r} does not apply to the model {model!r}. "
            f"Use it with the model {other!r}."
        )
    combining = {name: given.pop(name) for name in Combining.__struct_fields__ if name in given}
    if combining and strategy != "local":
        name = min(combining)
        raise SettingError(f"{aliases.get(name, name)} applies only to the strategy 'local'.")
    return strategy, checked(Combining, combining, aliases)


def _take_penalty(given: dict[str, Any], aliases: Aliases) -> None:
    """Restate `C` or `alpha`, and `l1_ratio`, as the two penalties."""
    values = {name: given.pop(name) for name in Penalty.__struct_fields__ if name in given}
    penalty = checked(Penalty, values, aliases)
    C, alpha, l1_ratio = (aliases.get(name, name) for name in Penalty.__struct_fields__)
    strength = penalty.alpha if penalty.C is None else 1 / penalty.C
    if strength is None:
        if penalty.l1_ratio:
            raise SettingError(f"{l1_ratio} needs a penalty to divide: give {alpha}, or {C}.")
        return
    ways = ("C", "alpha", "l1_regularization", "l2_regularization")
    if len(used := [aliases.get(way, way) for way in ways if way in values | given]) > 1:
        raise SettingError(f"{used[0]} and {used[1]} both set the penalty. Give one of them.")
    l1 = strength * penalty.l1_ratio
    given |= {"l1_regularization": l1, "l2_regularization": strength - l1}
    if penalty.alpha is not None:
        given["penalty_per_row"] = True


def _settings(model: str, given: dict[str, Any], is_vertical: bool, aliases: Aliases) -> Any:
    kind = MODELS[model][0]
    if odd := [name for name in given if name not in kind.__struct_fields__]:
        raise SettingError(f"{aliases.get(odd[0], odd[0])} does not apply to the model {model!r}.")
    usual = dict(FIXED.get(model, {}))
    if is_vertical and issubclass(kind, TreeSettings):
        usual["max_bins"] = USUAL_BINS
    if is_vertical and kind is ForestSettings:
        usual["max_depth"] = USUAL_FOREST_DEPTH
    return checked(kind, usual | given, aliases)
