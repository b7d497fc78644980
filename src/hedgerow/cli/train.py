"""`hedgerow train`, and its dry run `hedgerow check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import note, print_json
from hedgerow.cli.groups import with_groups
from hedgerow.cli.request import Request
from hedgerow.errors import DataError, HedgerowError, SettingError
from hedgerow.outputs import REPORT

if TYPE_CHECKING:
    from hedgerow.runtime.dry_run import Findings

_CHECK_WAIT_SECONDS = 10


@with_groups()
def train(
    context: typer.Context,
    *,
    out: Annotated[Path | None, Option(metavar="MODEL", help="Where to save the model.")] = None,
    report: options.Report = None,
    request: Request,
    where: options.Sites,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train one model on the rows of all the sites."""
    job, ids = request.job(where.load_study()), request.id_columns or ()
    if where.allow_dropouts and request.settings.epsilon is not None:
        raise SettingError("--allow-dropouts does not apply with --epsilon.")
    inputs = [*where.inputs, request.privacy.schema]
    if out:
        options.check_model_output(out, inputs, is_folder=bool(ids))
    if report:
        options.check_output(report, inputs, REPORT, "--report")
        if out and report.resolve().is_relative_to(out.resolve()):
            raise SettingError("The report cannot be the model's file, or in its folder.")
    if context.info_name == "check":
        options.refuse_unless("train", report=report)
        with where.open(
            job.text_columns(), id_columns=ids, marks=job.marks(), usual_wait=_CHECK_WAIT_SECONDS
        ) as sites:
            _report_findings(sites.check(job), as_json)
        return
    if out is None:
        raise SettingError("Say where to save the model, with --out.")

    from hedgerow.cli import training

    try:
        training.train(job, where, out, report, resume=resume, as_json=as_json)
    except HedgerowError as error:
        lacks_label = f"no column {request.columns.label!r}. The columns are" in str(error)
        lacks_label |= "but the table has no such column" in str(error)
        if lacks_label and not ids and len(where.files or ()) > 1:
            hint = "If the sites have different columns about the same people, add --id."
            raise DataError(f"{error} {hint}") from None
        raise


def _report_findings(findings: "Findings", as_json: bool) -> None:
    if as_json:
        print_json({"ready": findings.is_ready, **vars(findings)})
    else:
        for name in findings.roster:
            state = "is connected and willing" if name in findings.connected else "is not connected"
            print(findings.refusals.get(name, f"Site {name!r} {state}."))
        for disagreement in [*findings.disagreements, *findings.warnings]:
            print(disagreement)
        if findings.is_ready and findings.warnings:
            print("Nothing forbids the job, but look into the above before it runs.")
        else:
            print("The job can run." if findings.is_ready else "The job cannot run yet.")
        if findings.is_ready:
            note("The sizes of classes and of sets are checked when it runs.")
    if not findings.is_ready:
        raise typer.Exit(1)
