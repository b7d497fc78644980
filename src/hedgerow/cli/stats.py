"""`hedgerow stats`."""

from datetime import date, timedelta
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import count, print_json, print_table, save_columns
from hedgerow.cli.parsing import column, option_names, with_groups
from hedgerow.cli.settings import PrivacyOptions
from hedgerow.errors import SettingError
from hedgerow.outputs import STATISTICS

if TYPE_CHECKING:
    from hedgerow.statistics.summary import ColumnSummary, Summary

_SHOWN_CATEGORIES = 3


@with_groups(without=["allow_dropouts"])
def stats(
    where: options.Sites,
    privacy: PrivacyOptions,
    by: Annotated[str | None, column("Table 1: each column in each of these groups.")] = None,
    weight: Annotated[str | None, column("With --by: each row's weight.")] = None,
    correlations: Annotated[
        str | None, Option(metavar="pearson|spearman", help="Correlate the columns, instead.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="COLUMN",
            help="With --by or --correlations: use only this. Repeatable.",
        ),
    ] = None,
    crosstab: Annotated[
        tuple[str, str] | None,
        Option(metavar="COLUMN COLUMN", help="Count one column by another, with a test, instead."),
    ] = None,
    drop: options.Drop = None,
    categorical: options.Categorical = None,
    subset: options.Subset = None,
    epsilon: Annotated[
        float | None, Option(help="Differential privacy for each row or person. Needs a schema.")
    ] = None,
    person: Annotated[
        str | None, Option(metavar="COLUMN", help="With --epsilon: the unit of privacy.")
    ] = None,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Summarise each column, overall or by group; or cross-tabulate or correlate them."""
    from msgspec import UNSET

    from hedgerow.models.settings import checked
    from hedgerow.runtime.jobs import on_subset, private_terms
    from hedgerow.statistics.correlations import PairwiseCorrelations
    from hedgerow.statistics.crosstab import CrossTable, CrossTabulation
    from hedgerow.statistics.job import statistics_job
    from hedgerow.statistics.summary import Summary
    from hedgerow.statistics.table_one import GroupSummaries

    if sum(wanted is not None for wanted in (by, correlations, crosstab)) > 1:
        raise SettingError("Give only one of --by, --crosstab and --correlations.")
    if by is None and (weight is not None or (only and correlations is None)):
        raise SettingError("--weight goes with --by, and --column with --by or --correlations.")
    if out:
        options.check_output(out, where.inputs, STATISTICS)
    statistic: Any = CrossTabulation(*crosstab) if crosstab else UNSET
    if by is not None:
        statistic = GroupSummaries(by, weight, tuple(only or ()))
    elif correlations is not None:
        fields = {"method": correlations.lower(), "columns": tuple(only or ())}
        statistic = checked(PairwiseCorrelations, fields, {"method": "--correlations"})
    given = privacy.values() | {"epsilon": epsilon}
    values, person = private_terms(given, person, where.load_study())
    names = option_names(PrivacyOptions) | {"epsilon": "--epsilon", "person": "--person"}
    job = statistics_job(
        values, person, tuple(drop or ()), tuple(categorical or ()), names, statistic
    )
    with where.open(job.text_columns(), marks=job.marks()) as sites:
        result = sites.run(on_subset(job, subset)).result
    if as_json:
        print_json(result)
    elif isinstance(result, Summary):
        _print_summary(result, len(sites.names))
    else:
        header, *lines = result.lines()
        print_table(header, lines)
        for note in result.remarks if isinstance(result, CrossTable) else result.notes:
            print(note)
    if out:
        save_columns(out, result.long_form())


def _print_summary(summary: "Summary", n_sites: int) -> None:
    from hedgerow.statistics.summary import SHARES, PrivateSummary

    print(f"{count(summary.rows, 'row')} at {count(n_sites, 'site')}.")
    quantiles = [f"{share:.0%}" for share in SHARES]
    print_table(
        ["column", "kind", "count", "missing", "mean", *quantiles, "commonest"],
        ([name, *_cells(column, SHARES)] for name, column in summary.columns.items()),
    )
    if isinstance(summary, PrivateSummary):
        print(summary.caveat)


def _cells(column: "ColumnSummary", shares: tuple[float, ...]) -> list[object]:
    figures: list[object] = [column.mean, *map(column.quantiles.get, shares)]
    if column.kind == "date":
        figures = [date(1970, 1, 1) + timedelta(f) if isinstance(f, float) else f for f in figures]
    commonest = list(column.categories.items())[:_SHOWN_CATEGORIES]
    categories = ", ".join(f"{name[:24]} ({rows:,})" for name, rows in commonest)
    return [column.kind, column.count, f"{column.missing_share:.1%}", *figures, categories]
