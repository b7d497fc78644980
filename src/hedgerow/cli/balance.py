"""`hedgerow balance`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import print_json, print_table, save_columns
from hedgerow.cli.parsing import with_groups
from hedgerow.outputs import STATISTICS

Estimand = Annotated[
    Literal["ate", "att", "overlap"] | None,
    Option(help="The effect in everyone, in the treated, or where arms overlap.  [default: ate]"),
]


@with_groups(without=["allow_dropouts"])
def balance(
    where: options.Sites,
    *,
    propensity: Annotated[Path, Option(metavar="MODEL", help="A fitted model of the treatment.")],
    estimand: Estimand = None,
    more: Annotated[
        list[str] | None,
        Option("--column", metavar="COLUMN", help="Compare this column too. Repeatable."),
    ] = None,
    subset: options.Subset = None,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare the treated with the controls, before and after propensity weighting."""
    from hedgerow.runtime.analyses import weighting_of
    from hedgerow.runtime.jobs import on_subset
    from hedgerow.statistics.balance import BalanceJob

    if out:
        options.check_output(out, [*where.inputs, propensity], STATISTICS)
    job = BalanceJob(
        weighting=weighting_of(propensity, estimand or "ate"), columns=(*(more or ()),)
    )
    with where.open(job.text_columns(), models=[job.weighting.model]) as sites:
        result = sites.run(on_subset(job, subset)).result
    if as_json:
        print_json(result)
    else:
        for header, *lines in (result.lines(), result.overlap_lines()):
            print_table(header, lines)
        for note in result.notes:
            print(note)
    if out:
        save_columns(out, result.long_form())
