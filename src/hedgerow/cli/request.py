"""The options that describe a training job, the job that they make, and their `--help`."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option
from typer.core import TyperCommand

from hedgerow.cli import options
from hedgerow.cli.parsing import Record, column, help_records, option, option_names, write_sections
from hedgerow.cli.settings import Settings, flags_of
from hedgerow.errors import SettingError
from hedgerow.models.settings import ModelName, checked
from hedgerow.runtime.options import (
    MODELS,
    DifferentialPrivacy,
    SealedProtocol,
    VerticalProtocol,
    options_of,
)

if TYPE_CHECKING:
    from hedgerow.data.roles import Roles
    from hedgerow.data.study import Study
    from hedgerow.models.model import Model
    from hedgerow.runtime.registry import TrainingJob

_CHOSEN_MODEL = "hedgerow.model"
_VERTICAL, _PRIVACY = "Sites with different columns", "Differential privacy"
_HEADINGS = {
    "What to train": "--model --task --warm-start --study --subset",
    "Columns": "--label --positive --event --entry --offset --drop --categorical --weight --person "
    "--validation",
    "The model's settings": "",
    _VERTICAL: "--id --label-site --test",
    _PRIVACY: "",
    "Sites from files": "--site-column --transport --policy --dask",
    "How files are written": "--encoding --decimal --day-first --month-first --sheet --missing",
    "Real sites": "--federation --key --listen --wait --allow-dropouts",
}
_HEADING_OF_GROUP: dict[type, str] = {
    VerticalProtocol: _VERTICAL,
    SealedProtocol: _VERTICAL,
    DifferentialPrivacy: _PRIVACY,
}
_SUPERVISED = MODELS.keys() - {"kmeans"}
_ONLY_FOR: dict[str, Collection[str]] = {  # of the options that are not declared with a model
    **dict.fromkeys(["--label", "--positive", "--task"], _SUPERVISED),
    **dict.fromkeys(["--id", "--label-site", "--test"], _SUPERVISED - {"svm", "mlp"}),
    **dict.fromkeys(["--event", "--offset"], ("boosting", "linear")),
    "--entry": ("linear",),
    "--warm-start": ("boosting",),
}


@dataclass(frozen=True)
class Columns:
    """The fields of `Roles`."""

    label: Annotated[str | None, column("What to predict.")] = None
    positive: Annotated[
        str | None, Option(metavar="CLASS", help="Of two: the one that scores are for.")
    ] = None
    event: Annotated[str | None, column("For survival: true if the event was seen.")] = None
    entry: Annotated[str | None, column("For Cox: the time at which a row came under study.")] = (
        None
    )
    weight: Annotated[str | None, column("Each row's weight.")] = None
    offset: Annotated[str | None, column("Added to the score, such as a log exposure.")] = None
    person: Annotated[
        str | None, column("A person's rows stay together, as one unit of privacy.")
    ] = None
    drop: options.Drop = None
    categorical: options.Categorical = None
    validation: Annotated[
        str | None,
        Option(
            metavar="SHARE_OR_COLUMN",
            help="For metrics and early stopping: 0.2, or a true/false column.",
        ),
    ] = None
    test: Annotated[
        str | None, column("With --id: true for rows that only test the finished model.")
    ] = None

    def roles(self) -> "Roles":
        from hedgerow.data.roles import NO_LABEL, Roles

        values = asdict(self) | {"validation": _share_or_column(self.validation)}
        given = {name: value for name, value in values.items() if value is not None}
        return checked(Roles, {"label": NO_LABEL} | given, option_names(Columns))


Task = Annotated[str | None, Option(metavar="TASK", help="Inferred from the label if not given.")]


@dataclass(frozen=True, kw_only=True)
class Request:
    columns: Columns
    model: Annotated[ModelName, Option(help="The kind of model.")] = "boosting"
    task: Task = None
    id_columns: Annotated[
        list[str] | None, option("--id", "Match rows on it. Repeat for a composite key.", "COLUMN")
    ] = None
    label_site: Annotated[
        str | None, Option(metavar="SITE", help="With --id: whose label, if several have one.")
    ] = None
    settings: Settings
    subset: options.Subset = None

    @property
    def spellings(self) -> dict[str, str]:
        """What errors call each option."""
        return option_names(Request) | self.settings.spellings

    def under(self, study: "Study | None") -> "Request":
        """With the columns that a formula names. Then with the study's label and survival columns,
        where it declares one and none is given."""
        if (formula := self.settings.get("formula")) is not None:
            from hedgerow.runtime.formulas import formula_roles

            named: dict[str, Any] = formula_roles(formula, asdict(self.columns))
            self = replace(self, columns=replace(self.columns, **named))
        if study is None or self.model == "kmeans":
            return self
        from hedgerow.data.table import is_named

        given, task = self.columns, self.wanted_task()
        columns = replace(given, label=given.label or study.only("label"))
        is_treatment = is_named(columns.label or "", study.treatment)
        if task == "survival" or (task is None and study.only("label") and not is_treatment):
            columns = replace(columns, event=given.event or study.only("event"))
        if columns.event and self.model == "linear":
            columns = replace(columns, entry=given.entry or study.only("entry"))
        return replace(self, columns=columns)

    def job(
        self,
        study: "Study | None" = None,
        start: "Model | None" = None,
        default_protocol: str | None = None,
    ) -> "TrainingJob":
        request = self.under(study)
        request.refuse_misfits(is_vertical=bool(self.id_columns))

        from hedgerow.runtime.jobs import on_subset, training_job

        job = training_job(
            self.model,
            self.settings.values(),
            request.columns.roles(),
            request.wanted_task(),
            id_columns=tuple(self.id_columns or ()),
            label_site=self.label_site,
            start=start,
            study=study,
            aliases=self.spellings,
            default_protocol=default_protocol,
        )
        return on_subset(job, self.subset)

    def wanted_task(self) -> Any:
        if self.task is not None and self.task not in _tasks():
            raise SettingError(f"--task must be one of {', '.join(_tasks())}.")
        loss, criterion = self.settings.get("loss"), self.settings.get("criterion")
        if criterion in ("gini", "entropy"):
            return self.task or "classification"
        if loss or criterion:
            from hedgerow.models.losses import loss_named

            implied = loss_named(loss or criterion).task
            if loss and (self.task, implied) == ("regression", "poisson"):
                return implied  # to users, claim amounts are a regression
            return self.task or implied
        return self.task or ("survival" if self.columns.event else None)

    def refuse_misfits(self, *, is_vertical: bool) -> None:
        """Options that would be ignored, or whose lack `training_job` could not explain."""
        setting, task = self.settings.get, self.wanted_task()
        if self.model == "kmeans" and self.columns.label:
            raise SettingError("k-means has no --label. Leave the column out with --drop.")
        if self.model != "kmeans" and not self.columns.label:
            raise SettingError("Say which column to predict, with --label.")
        if task == "survival" and not self.columns.event:
            raise SettingError("Survival needs an event column. Name it with --event.")
        if self.columns.event and task != "survival":
            raise SettingError("--event is for survival. Leave out --task, --loss and --criterion.")
        if self.columns.validation is None and self.model != "mlp":  # which has a training loss
            options.refuse_unless("--validation", patience=setting("n_iter_no_change"))
        if setting("batch_size") is None:
            options.refuse_unless("--batch-size", max_no_improvement=setting("max_no_improvement"))
        if not is_vertical:
            options.refuse_unless("--id", label_site=self.label_site)
            if setting("protocol") != "sealed":  # which horizontal trees have too
                options.refuse_unless("--id", protocol=setting("protocol"))
        elif setting("strategy"):
            raise SettingError("--strategy is for sites with the same columns, not for --id.")

        from hedgerow.models.losses import LOSSES

        default = next((name for name, loss in LOSSES.items() if loss.task == task), None)
        chosen = LOSSES.get(setting("loss") or default or "")
        for name, loss in LOSSES.items():
            unread = set(loss.options) - set(chosen.options if chosen else ())
            options.refuse_unless(f"--loss {name}", **{key: setting(key) for key in unread})


class TrainingCommand(TyperCommand):
    """Its `--help` shows the options that apply to the chosen `--model`."""

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        # --help is answered before the other options have their values.
        words = [word for argument in args for word in argument.split("=", 1)]
        for word, value in pairwise(words):
            if word == "--model" and value in MODELS:
                ctx.meta[_CHOSEN_MODEL] = value
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        chooser: Any = next(parameter for parameter in self.params if parameter.name == "model")
        model = ctx.meta.get(_CHOSEN_MODEL, chooser.default)
        headings = dict(_HEADINGS)
        for declared in options_of(model).values():
            heading = _HEADING_OF_GROUP.get(declared.group, "The model's settings")
            headings[heading] += "".join(f" {_first(flag.spelling)}" for flag in flags_of(declared))
        write_sections(formatter, self.records_for(model, ctx), headings)
        formatter.write_paragraph()
        formatter.write_text(
            f"These are the options for --model {model}. For another's, add --model NAME to --help."
        )

    def records_for(self, model: str, ctx: Any) -> dict[str, Record]:
        offered = help_records(self, ctx)
        settings = {_first(flag.spelling) for _, flag in Settings.flags.values()}
        records = {
            name: record
            for name, record in offered.items()
            if name not in settings and model in _ONLY_FOR.get(name, MODELS)
        }
        if "--task" in records:
            records["--task"] = f"--task {'|'.join(_tasks())}", records["--task"][1]
        return records | {
            _first(flag.spelling): flag.record(declared)
            for declared in options_of(model).values()
            for flag in flags_of(declared)
            if _first(flag.spelling) in offered
        }


def _first(spelling: str) -> str:
    return spelling.partition("/")[0]


def _tasks() -> tuple[str, ...]:
    from hedgerow.models import losses  # NumPy is slow to import

    return get_args(losses.Task)


def _share_or_column(text: str | None) -> float | str | None:
    if text is None:
        return None
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text
    if not 0 < share < 1:
        raise SettingError("--validation takes a share, such as 0.2 or 20%, or a column's name.")
    return share
