"""`hedgerow drift`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import count, print_json, print_table, save_columns
from hedgerow.cli.parsing import with_groups
from hedgerow.outputs import STATISTICS


@with_groups()
def drift(
    model_file: options.ModelFile,
    file: Annotated[Path, Argument(metavar="FILE", help="One site's new rows.")],
    *,
    training: Annotated[Path, Option(metavar="FILE", help="The rows that it trained on.")],
    site: Annotated[
        str | None,
        Option(metavar="NAME", help="In a vertical model: whose.  [default: the label holder]"),
    ] = None,
    scores: Annotated[
        Path | None, Option(metavar="FILE", help="A vertical model's predictions for the new rows.")
    ] = None,
    training_scores: Annotated[
        Path | None, Option(metavar="FILE", help="Those for the training rows.")
    ] = None,
    study: options.StudyFile = None,
    policy: options.PolicyFile = None,
    read: options.Read,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Print the stability index of the score and of one site's columns, against training."""
    from hedgerow.runtime.drift import drift

    if out:
        inputs = [model_file, file, training, scores, training_scores, study, policy]
        options.check_output(out, inputs, STATISTICS)
    found = drift(
        model_file,
        read.of(file),
        read.of(training),
        site=site,
        scores=scores,
        training_scores=training_scores,
        study=study,
        policy=policy,
    )
    columns = found.columns()
    if as_json:
        print_json(found)
    else:
        print(f"{count(found.rows, 'new row')}, against {found.training_rows:,} in training.")
        print_table(
            [name.replace("_", " ") for name in columns], zip(*columns.values(), strict=True)
        )
    if out:
        save_columns(out, columns)
