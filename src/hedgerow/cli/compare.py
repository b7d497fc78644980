"""`hedgerow compare`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import cell, note, print_json, print_table, progress_bar
from hedgerow.cli.groups import option, option_names, with_groups
from hedgerow.cli.request import OPTION_OF_SETTING, Request
from hedgerow.errors import SettingError
from hedgerow.outputs import REPORT

if TYPE_CHECKING:
    from hedgerow.studies.results import Comparison, Outcome


@dataclass(frozen=True)
class PlanOptions:
    """The fields of `Plan`. None stands for the default."""

    divide: Annotated[
        Literal["even", "label", "size", "vertical"] | None,
        Option(help="Make up sites from one file: alike, skewed, or with different columns."),
    ] = None
    n_sites: Annotated[
        int | None, option("--sites", "How many, with --divide.  [default: 4; vertical, 2]")
    ] = None
    concentration: Annotated[
        float | None, Option(help="Of a skewed division. Smaller is more skewed.  [default: 0.5]")
    ] = None
    test_share: Annotated[
        float | None, Option(help="Of the rows, held out before all else.  [default: 0.25]")
    ] = None
    metric: Annotated[
        Literal["auc", "accuracy", "log_loss", "rmse", "mae", "deviance", "concordance"] | None,
        Option(help="What to compare by.  [default: the usual one for the task]"),
    ] = None
    variants: Annotated[
        list[str] | None,
        option("--variant", "Try only this strategy or protocol, or private. Repeatable.", "NAME"),
    ] = None
    epsilons: Annotated[
        list[float] | None,
        option("--try-epsilon", "Repeatable.  [default: 0.3, 1, 3 and 10]", "EPSILON"),
    ] = None
    dropouts: Annotated[
        int | None, Option(metavar="SITES", help="Also train while so many sites leave part-way.")
    ] = None
    bandwidth: Annotated[
        float | None, Option(metavar="MBIT/S", help="For the estimate of time.  [default: 100]")
    ] = None
    latency: Annotated[
        float | None, Option(metavar="MS", help="A round trip, for the same.  [default: 50]")
    ] = None
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="For each other variant.  [default: 60 or more]"),
    ] = None


@with_groups()
def compare(
    files: options.Files = None,
    *,
    site_column: options.SiteColumn = None,
    report: options.Report = None,
    study: options.StudyFile = None,
    read: options.Read,
    wanted: PlanOptions,
    request: Request,
    as_json: options.AsJson = False,
) -> None:
    """On sample data, show whether joining helps each site, and what each protection costs."""
    if not files:
        raise SettingError("Give a file for each site, or one file and --site-column or --divide.")
    if site_column and (len(files) > 1 or request.id_columns):
        raise SettingError("--site-column divides one file's rows, and does not go with --id.")
    if request.model == "kmeans":
        raise SettingError("compare scores predictions of a label, and k-means has none.")
    own = options.load_study(study)
    request = request.under(own)
    request.refuse_misfits(is_vertical=bool(request.id_columns) or wanted.divide == "vertical")
    if report:
        options.check_output(report, [*files, study, request.privacy.schema], REPORT, "--report")

    from msgspec.structs import replace

    from hedgerow.models.settings import checked
    from hedgerow.runtime.sampling import tables_under_study, with_study_schema
    from hedgerow.runtime.sources import named_sources, split_texts
    from hedgerow.studies.comparison import run_comparison
    from hedgerow.studies.plan import Plan
    from hedgerow.studies.variants import Recipe

    given = asdict(wanted) | {"seed": request.settings.random_state}
    names = option_names(PlanOptions) | {"seed": "--seed"}
    plan = checked(Plan, {name: its for name, its in given.items() if its is not None}, names)
    ids = tuple(request.id_columns or ())
    roles = request.columns.roles()
    if own and not ids and not roles.person:  # the rows held out must be whole people too
        roles = replace(roles, person=own.only("person"))
    texts = [*roles.text_columns, *split_texts(own)]
    tables = list(map(read.of, files))
    sources = tables_under_study(
        named_sources(tables[0] if site_column else tables, site_column, texts),
        own,
        roles,
        id_columns=ids,
        label_site=request.label_site,
        subset=request.subset,
        site_column=site_column,
    )
    used = []
    if own and "private" in (plan.variants or ["private"]):
        used = [roles.label, *(n for its in sources.values() for n in roles.features(its.names))]
    values = with_study_schema(request.values(), own, bool(ids) or plan.divide == "vertical", used)
    recipe = Recipe(request.model, values, request.wanted_task(), OPTION_OF_SETTING)
    sample = plan.sample(sources, roles, ids, request.label_site)
    with progress_bar("Comparing") as progress:
        comparison = run_comparison(recipe, sample, plan, progress)
    if as_json:
        print_json(comparison.as_dict())
    else:
        _print(comparison)
    if report:
        from hedgerow.report.pages import write_report

        write_report(comparison, report)
        (note if as_json else print)(f"Saved {report}.")


def _print(comparison: "Comparison") -> None:
    from hedgerow.models.metrics import LOWER_IS_BETTER
    from hedgerow.studies.results import metric_name

    for line in repr(comparison).split("\n"):
        print(cell(line))
    alone = [site.alone for site in comparison.sites]
    outcomes = [*alone, comparison.pooled, *comparison.variants]
    metric = metric_name(comparison.metric)
    better = "Lower" if comparison.metric in LOWER_IS_BETTER else "Higher"
    print(
        f"\nOn all {comparison.test_rows:,} test rows. {better} {metric} is better. The network is "
        f"an estimate, at {comparison.bandwidth:g} Mbit/s and {comparison.latency:g} ms."
    )
    print_table(
        ["training", metric, "95% interval", "here, s", "exchanges", "MB", "network, s"],
        (_row(outcome) for outcome in outcomes if outcome.score),
    )
    for outcome in comparison.variants:
        if outcome.problem:
            print(cell(f"Not run: {outcome.title}. {outcome.problem}"))
    for remark in comparison.notes:
        print(remark)


def _row(outcome: "Outcome") -> list[object]:
    from hedgerow.studies.results import figure

    score, cost = outcome.score, outcome.cost
    assert score
    row = [outcome.title, figure(score.value), f"{figure(score.low)} to {figure(score.high)}"]
    if cost is None:
        return [*row, None, None, None, None]
    megabytes = f"{cost.bytes_sent / 1e6:,.2f}"
    return [*row, f"{cost.seconds:,.1f}", cost.rounds, megabytes, f"{cost.network_seconds:,.1f}"]
