"""`hedgerow train`, and its dry run `hedgerow check`."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import (
    count,
    note,
    print_json,
    print_metrics,
    print_table,
    progress_bar,
    save_report,
)
from hedgerow.cli.parsing import with_groups
from hedgerow.cli.request import Request
from hedgerow.errors import (
    ConnectionLostError,
    DataError,
    HedgerowError,
    MissingColumnError,
    RemoteError,
    SettingError,
)
from hedgerow.files import is_stream
from hedgerow.outputs import REPORT

if TYPE_CHECKING:
    from hedgerow.runtime.coordinator import Federation, Run
    from hedgerow.runtime.dry_run import Findings
    from hedgerow.runtime.registry import TrainingJob

JobFor = Callable[[str | None], "TrainingJob"]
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
    warm_start: Annotated[
        Path | None, Option(metavar="MODEL", help="Add rounds to this model, up to --trees in all.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Train one model on the rows of all the sites."""
    start = _boosted_model(warm_start) if warm_start else None
    job_for = partial(request.job, where.load_study(), start)  # given the sites' default protocol
    job, ids = job_for(None), request.id_columns or ()
    if where.allow_dropouts and request.settings.get("epsilon") is not None:
        raise SettingError("--allow-dropouts does not apply with --epsilon.")
    inputs = [*where.inputs, *map(request.settings.get, ("schema", "propensity")), warm_start]
    if out:
        options.check_model_output(out, inputs, is_folder=bool(ids))
    if report:
        options.check_output(report, inputs, REPORT, "--report")
        if out and report.resolve().is_relative_to(out.resolve()):
            raise SettingError("The report cannot be the model's file, or in its folder.")
    if context.info_name == "check":
        options.refuse_unless("train", report=report)
        with _open(job, where, usual_wait=_CHECK_WAIT_SECONDS) as sites:
            _print_findings(sites.check(_at(sites, job, job_for)), as_json)
        return
    if out is None:
        raise SettingError("Say where to save the model, with --out.")
    try:
        _run(job, job_for, where, out, report, resume=resume, as_json=as_json)
    except MissingColumnError as error:
        if ids or not _is_in_some_file(error.column, where):
            raise
        hint = "If the sites have different columns about the same people, add --id."
        raise DataError(f"{error} {hint}") from None


def _is_in_some_file(column: str, where: options.Sites) -> bool:
    """Of several. If so, a site's lack of it is no slip of spelling."""
    from hedgerow.data.read import read_table

    files = [file for file in where.files or () if file.is_file()]  # a pipe cannot be read again
    if len(files) < 2 or where.dask:
        return False
    try:
        return any(column in read_table(where.read.of(file)) for file in files)
    except DataError:
        return False


def _boosted_model(path: Path) -> Any:
    from hedgerow.models.fitted import load_model

    if path.is_dir() or (model := load_model(path)).settings.model != "boosting":
        raise SettingError(f"--warm-start takes an ordinary boosted model, and {path} is not one.")
    return model


def _open(job: "TrainingJob", where: options.Sites, **others: Any) -> "Federation":
    weighting = getattr(job, "weighting", None)
    start = weighting.model if weighting else getattr(job, "start", None)
    return where.open(
        job.text_columns(),
        id_columns=getattr(job, "id_columns", ()),
        models=[start] if start else (),
        marks=job.marks(),
        **others,
    )


def _at(sites: "Federation", job: "TrainingJob", job_for: JobFor) -> "TrainingJob":
    """The job says how to open the sites, and only then is their default protocol known."""
    return job_for(sites.default_protocol) if sites.default_protocol else job


def _run(
    job: "TrainingJob",
    job_for: JobFor,
    where: options.Sites,
    out: Path,
    report: Path | None,
    *,
    resume: bool,
    as_json: bool,
) -> None:
    from hedgerow.protocols.horizontal.dp.job import PrivateJob
    from hedgerow.protocols.vertical.job import VerticalJob
    from hedgerow.runtime.checkpoint import set_aside
    from hedgerow.runtime.vertical_model import VerticalModel, check_model_folder

    checkpoint: Path | None = Path(f"{out.absolute()}.checkpoint")
    id_columns = job.id_columns if isinstance(job, VerticalJob) else ()
    if id_columns:
        check_model_folder(out)
    # To resume, simulated sites need their own checkpoints or ledgers too.
    folder = Path(f"{checkpoint}.sites") if isinstance(job, VerticalJob | PrivateJob) else None
    if is_stream(out):  # which has no folder to keep progress in
        checkpoint = folder = None
    if resume and checkpoint and not (checkpoint.exists() or set_aside(checkpoint)):
        note(f"There is no {checkpoint.name}, so training starts from the beginning.")
    with _open(job, where, folder=folder) as sites:
        job = _at(sites, job, job_for)
        if where.federation:
            note(f"Waiting for {', '.join(filter(sites.is_remote, sites.names))}.")

        def whole(result: Any) -> Any:
            return VerticalModel.collect(result, sites) if id_columns else result

        def keep(result: Any) -> None:
            whole(result).save(out)

        try:
            with progress_bar("Training") as bar:
                run = sites.run(job, checkpoint=checkpoint, resume=resume, progress=bar, keep=keep)
        except (ConnectionLostError, RemoteError, OSError, KeyboardInterrupt):
            if checkpoint and checkpoint.exists():
                note(f"Progress is kept in {checkpoint.name}. Add --resume to go on from there.")
            raise
        model = whole(run.result)
        tested = _test(job, run, sites, out)
    if folder and checkpoint and not set_aside(checkpoint):
        shutil.rmtree(folder, ignore_errors=True)
    _print_result(run, model, tested, is_inferred=job.task is None, as_json=as_json)
    if not as_json:
        print(f"Saved {out}.")
    if report:
        from hedgerow.report.pages import Training

        save_report(Training(job, run), report, as_json)


def _test(job: "TrainingJob", run: "Run", sites: "Federation", out: Path) -> dict[str, float]:
    """The metrics on any test rows."""
    from hedgerow.runtime.screening import run_test

    if not getattr(getattr(job, "roles", None), "test", None):
        return {}
    try:
        return run_test(run.result, sites).metrics()
    except HedgerowError:
        note(f"Saved {out}, but could not test it.")
        raise


def _print_result(
    run: "Run", model: Any, tested: dict[str, float], *, is_inferred: bool, as_json: bool
) -> None:
    from hedgerow.runtime.vertical_model import VerticalModel

    result, record = run.result, run.result.record
    if isinstance(model, VerticalModel):
        task, target, sites = result.task, model.label and model.label.target, _by_site(result)
    else:
        task, target, sites = model.target.task if model.target else "clustering", model.target, {}
    named = f" ({', '.join(map(str, target.classes))})" if target and target.classes else ""
    origin = ", inferred from the label" if is_inferred and task != "clustering" else ""
    positive = f" The positive class is {target.classes[1]}." if target and task == "binary" else ""
    (note if as_json else print)(f"Task: {task}{named}{origin}.{positive}")
    if as_json:
        print_json(
            {
                "rows": record.rows + record.validation_rows,
                "seconds": run.seconds,
                "bytes_sent": run.bytes_sent,
                "rounds": run.rounds,
                "sites": run.sites,
                "task": task,
                **result.details,
                "notes": [*result.details.get("notes", ()), *run.notes],
                **(record.privacy.details if record.privacy else {}),
                "validation": record.validation,
                **({"test": tested} if tested else {}),
                **({"by_site": sites} if sites else {}),
            }
        )
        return
    print(
        f"Trained {result.headline} on {count(record.rows, 'row')} at "
        f"{count(len(run.sites), 'site')} in {run.seconds:.1f} s "
        f"({count(run.rounds, 'exchange')}, {run.bytes_sent / 1e6:,.1f} MB)."
    )
    if record.privacy:
        print(f"Differentially private, with {record.privacy}. Counts and metrics are noisy.")
    for remark in result.details.get("notes", ()):
        print(remark)
    if sites:
        header = ["site", *next(iter(sites.values()))]
        print_table(header, ([name, *row.values()] for name, row in sites.items()))
    if record.validation:
        print("On the rows held back:")
        print_metrics(record.validation)
    if tested:
        print("On the test rows:")
        print_metrics(tested)


def _by_site(overview: Any) -> dict[str, dict[str, float]]:
    sites = {name: {"ids": n_ids} for name, n_ids in overview.ids.items()}
    if hasattr(overview, "importances"):
        for name, share in overview.importances().items():
            sites[name]["importance"] = share
    return sites


def _print_findings(findings: "Findings", as_json: bool) -> None:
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
