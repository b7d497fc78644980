"""The options that describe a training job, and the job that they make."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.groups import option, option_names
from hedgerow.cli.privacy import PrivacyOptions
from hedgerow.errors import SettingError

if TYPE_CHECKING:
    from hedgerow.data.roles import Roles
    from hedgerow.data.study import Study
    from hedgerow.runtime.protocols import TrainingJob


def _column(help: str) -> Any:
    return Option(metavar="COLUMN", help=help)


@dataclass(frozen=True)
class Columns:
    """The fields of `Roles`."""

    label: Annotated[str | None, _column("What to predict.")] = None
    positive: Annotated[
        str | None, Option(metavar="CLASS", help="Of two: the one that scores are for.")
    ] = None
    event: Annotated[str | None, _column("For survival: true if the event was seen.")] = None
    entry: Annotated[str | None, _column("For Cox: the time at which a row came under study.")] = (
        None
    )
    weight: Annotated[str | None, _column("Each row's weight.")] = None
    offset: Annotated[str | None, _column("Added to a linear model's score.")] = None
    person: Annotated[
        str | None, _column("A person's rows stay together, as one unit of privacy.")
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

    def roles(self) -> "Roles":
        from hedgerow.data.roles import NO_LABEL, Roles
        from hedgerow.models.settings import checked

        values = asdict(self) | {"validation": _share_or_column(self.validation)}
        given = {name: value for name, value in values.items() if value is not None}
        return checked(Roles, {"label": NO_LABEL} | given, option_names(Columns))


@dataclass(frozen=True)
class Settings:
    """Each field is named as the setting that it gives. None stands for the default."""

    strategy: Annotated[
        Literal["joint", "local", "bagging", "cyclic", "worst-first", "shared-leaves"] | None,
        Option(help="How sites with the same columns work together.  [default: joint]"),
    ] = None
    combine: Annotated[
        Literal["all", "size", "score", "random", "best", "representative", "merge"] | None,
        Option(help="How local trees become one model.  [default: size]"),
    ] = None
    n_kept: Annotated[int | None, option("--keep-trees", "For --combine random or best.")] = None
    protocol: Annotated[
        Literal["sealed", "secureboost", "buckets"] | None,
        Option(help="With --id. All but sealed need no third party.  [default: sealed]"),
    ] = None
    gradient_sampling: Annotated[
        bool | None,
        option("--gradient-sampling", "For secureboost: --subsample favours large gradients."),
    ] = None
    share_first_tree: Annotated[
        bool | None,
        option("--share-first-tree", "For secureboost: the first tree too uses partners' columns."),
    ] = None
    mechanism: Annotated[
        Literal["response", "distance"] | None,
        Option(help="For buckets: the kind of noise.  [default: response]"),
    ] = None
    epsilon: Annotated[
        float | None, Option(help="The privacy budget; for buckets, of each partner's column.")
    ] = None
    loss: Annotated[
        Literal["huber", "tweedie"] | None,
        Option(help="For amounts with outliers, or amounts that are often zero."),
    ] = None
    criterion: Annotated[
        Literal["gini", "entropy", "squared_error", "poisson"] | None,
        Option(help="What the splits of a forest or a tree reduce."),
    ] = None
    n_estimators: Annotated[
        int | None, option("--trees", "Or rounds of boosting.  [default: 100]")
    ] = None
    trees_per_round: Annotated[
        int | None, Option(help="Subsampled trees to average.  [default: 1]")
    ] = None
    max_depth: Annotated[
        int | None, option("--depth", "Of each tree.  [default: 6 for boosting]")
    ] = None
    max_bins: Annotated[
        int | None, option("--bins", "For each column.  [default: 256; with --id, 64]")
    ] = None
    learning_rate: Annotated[
        float | None, Option(help="[default: 0.1 for boosting, 0.05 for mlp]")
    ] = None
    min_samples_leaf: Annotated[
        int | None, option("--min-leaf", "Fewest rows that a value rests on.  [default: 20]")
    ] = None
    subsample: Annotated[float | None, Option(help="Share of the rows for each round.")] = None
    max_features: Annotated[
        float | None, option("--column-share", "Of the columns, for each round or forest node.")
    ] = None
    l1_regularization: Annotated[
        float | None,
        option("--l1", "For boosting and linear: a penalty on leaf values or coefficients."),
    ] = None
    l2_regularization: Annotated[
        float | None, option("--l2", "On their squares; also for mlp.  [default: 1 for boosting]")
    ] = None
    solver: Annotated[
        Literal["newton", "lbfgs"] | None,
        Option(help="[default: newton, unless the table is wide]"),
    ] = None
    max_iter: Annotated[int | None, Option(help="Most rounds, for models other than trees.")] = None
    stratify: Annotated[
        bool | None, option("--stratify", "For Cox: compare patients only within a site.")
    ] = None
    n_clusters: Annotated[int | None, option("--clusters", "[default: 8]")] = None
    n_init: Annotated[int | None, option("--starts", "Keep the best of so many runs.")] = None
    scale: Annotated[
        bool | None,
        option("--scale/--no-scale", "Scale the numbers first.  [default: scale]"),
    ] = None
    batch_size: Annotated[
        int | None, Option(help="Rows in a step, for a perceptron or mini-batch k-means.")
    ] = None
    kernel: Annotated[Literal["linear", "rbf"] | None, Option(help="[default: linear]")] = None
    C: Annotated[float | None, option("--cost", "An SVM's C.  [default: 1]")] = None
    gamma: Annotated[float | None, Option(help="For rbf.  [default: 1 / columns]")] = None
    n_components: Annotated[
        int | None, option("--components", "Random features, for rbf.  [default: 1024]")
    ] = None
    tube: Annotated[
        float | None, Option(help="Errors that an SVM ignores, in deviations.  [default: 0.1]")
    ] = None
    hidden_layer_sizes: Annotated[
        list[int] | None,
        option("--hidden", "In a layer. Repeat for more layers.  [default: 100]", "UNITS"),
    ] = None
    activation: Annotated[
        Literal["relu", "tanh", "logistic"] | None, Option(help="Of those units.  [default: relu]")
    ] = None
    n_iter_no_change: Annotated[
        int | None, option("--patience", "Stop after this many rounds with no gain.  [default: 10]")
    ] = None
    random_state: Annotated[
        int | None, option("--seed", "For rounding, subsamples and splits of rows.  [default: 0]")
    ] = None


@dataclass(frozen=True, kw_only=True)
class Request:
    columns: Columns
    model: Annotated[
        Literal["boosting", "forest", "extra-trees", "tree", "linear", "svm", "kmeans", "mlp"],
        Option(help="The kind of model."),
    ] = "boosting"
    task: Annotated[
        Literal["binary", "multiclass", "regression", "poisson", "survival"] | None,
        Option(help="Inferred from the label if not given."),
    ] = None
    id_columns: Annotated[
        list[str] | None, option("--id", "Match rows on it. Repeat for a composite key.", "COLUMN")
    ] = None
    label_site: Annotated[
        str | None, Option(metavar="SITE", help="With --id: whose label, if several have one.")
    ] = None
    settings: Settings
    privacy: PrivacyOptions = field(default_factory=PrivacyOptions)
    balance_classes: Annotated[
        bool, Option("--balance-classes", help="Give each class the same total weight.")
    ] = False
    increasing: Annotated[list[str] | None, _column("Scores only rise with it. Repeatable.")] = None
    decreasing: Annotated[list[str] | None, _column("Scores only fall with it. Repeatable.")] = None
    subset: options.Subset = None

    def under(self, study: "Study | None") -> "Request":
        """With the study's label and survival columns, where it declares one and none is given."""
        if study is None or self.model == "kmeans":
            return self
        own, settings = self.columns, self.settings
        columns = replace(own, label=own.label or study.only("label"))
        is_open = self.task == "survival" or not (self.task or settings.loss or settings.criterion)
        if is_open and (self.task or study.only("label")):
            columns = replace(columns, event=own.event or study.only("event"))
        if columns.event and self.model == "linear":
            columns = replace(columns, entry=own.entry or study.only("entry"))
        return replace(self, columns=columns)

    def job(self, study: "Study | None" = None) -> "TrainingJob":
        request = self.under(study)
        request.refuse_misfits(is_vertical=bool(self.id_columns))
        values = self.values()

        from hedgerow.runtime.jobs import on_subset, training_job

        job = training_job(
            self.model,
            values,
            request.columns.roles(),
            request.wanted_task(),
            id_columns=tuple(self.id_columns or ()),
            label_site=self.label_site,
            study=study,
            aliases=OPTION_OF_SETTING,
        )
        return on_subset(job, self.subset)

    def values(self) -> dict[str, Any]:
        rising, falling = self.increasing or (), self.decreasing or ()
        if set(rising) & set(falling):
            raise SettingError("A column cannot be both --increasing and --decreasing.")
        return (
            asdict(self.settings)
            | self.privacy.values()
            | {
                "class_weight": "balanced" if self.balance_classes else None,
                "monotonic_cst": dict.fromkeys(rising, 1) | dict.fromkeys(falling, -1) or None,
            }
        )

    def wanted_task(self) -> Any:
        from hedgerow.models.target import task_of_loss

        if self.settings.loss == "tweedie" and self.task == "regression":
            return "poisson"  # to users, claim amounts are a regression
        if self.task is None and (implying := self.settings.loss or self.settings.criterion):
            return "classification" if implying in ("gini", "entropy") else task_of_loss(implying)
        return self.task or ("survival" if self.columns.event else None)

    def refuse_misfits(self, *, is_vertical: bool) -> None:
        if self.model == "kmeans" and self.columns.label:
            raise SettingError("k-means has no --label. Leave the column out with --drop.")
        if self.model != "kmeans" and not self.columns.label:
            raise SettingError("Say which column to predict, with --label.")
        if self.task == "survival" and not self.columns.event:
            raise SettingError("Survival needs an event column. Name it with --event.")
        if self.columns.event and self.wanted_task() != "survival":
            raise SettingError("--event is for survival. Leave out --task, --loss and --criterion.")
        if self.columns.validation is None:
            options.refuse_unless("--validation", patience=self.settings.n_iter_no_change)
        if not is_vertical:
            options.refuse_unless(
                "--id", protocol=self.settings.protocol, label_site=self.label_site
            )
        elif self.settings.strategy:
            raise SettingError("--strategy is for sites with the same columns, not for --id.")


OPTION_OF_SETTING = option_names(Request) | {
    "class_weight": "--balance-classes",
    "monotonic_cst": "--increasing or --decreasing",
}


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
