"""`hedgerow nvflare`: setting up NVFlare's workspaces, and writing jobs to submit there."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import count
from hedgerow.cli.options import Roster
from hedgerow.cli.parsing import with_groups
from hedgerow.cli.request import Request, TrainingCommand
from hedgerow.cli.sites import SiteOptions
from hedgerow.errors import SettingError

if TYPE_CHECKING:
    from hedgerow.runtime.flare.job import JobRequest
    from hedgerow.runtime.vertical_model import VerticalModel

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run on an NVFlare system.")

Workspace = Annotated[
    Path, Option(metavar="FOLDER", help="This party's NVFlare folder, with startup and local.")
]
JobFolder = Annotated[Path, Option(metavar="FOLDER", help="Where to write the job.")]
Wait = Annotated[
    float, Option(min=0, max=1e6, metavar="SECONDS", help="How long sites have to start the job.")
]


@app.command()
@with_groups()
def site(own: SiteOptions, workspace: Workspace) -> None:
    """Let this NVFlare client serve jobs, from this table and under this study and policy."""
    from hedgerow.runtime.agent import open_site
    from hedgerow.runtime.flare.job import check_client_name
    from hedgerow.runtime.flare.workspace import check_workspace
    from hedgerow.runtime.roster import check_site

    setup = own.setup()
    check_workspace(workspace, setup)
    this_site, roster, identity = open_site(setup)
    check_site(roster, identity)
    check_client_name(this_site.name)
    print(f"Site {this_site.name!r} has {count(this_site.read.checked().n_rows, 'row')}.")
    _install(workspace, setup)


@app.command()
def server(
    federation: Roster,
    key: Annotated[Path, Option(metavar="FILE", help="The coordinator's key, from `keygen`.")],
    workspace: Workspace,
) -> None:
    """Let this NVFlare server coordinate jobs."""
    from hedgerow.runtime.flare.job import open_server
    from hedgerow.runtime.flare.workspace import ServerSetup, check_workspace

    setup = ServerSetup(federation, key)
    check_workspace(workspace, setup)
    open_server(setup)
    _install(workspace, setup)


@app.command(cls=TrainingCommand)
@with_groups()
def train(
    *,
    federation: Roster,
    out: JobFolder,
    study: options.StudyFile = None,
    request: Request,
    wait: Wait = 600,
    resume: Annotated[bool, Option("--resume", help="Go on from the server's checkpoint.")] = False,
) -> None:
    """Write a job that trains one model at all the roster's sites."""
    from hedgerow.runtime import roster
    from hedgerow.runtime.flare.job import JobRequest

    options.refuse_unless("`hedgerow train`", test=request.columns.test)
    job = request.job(options.load_study(study))
    _write(JobRequest(job, roster.Roster.load(federation).names, wait, resume), out)


@app.command()
def predict(
    model_folder: Annotated[Path, Argument(metavar="MODEL", help="A vertical model's folder.")],
    out: JobFolder,
    metrics: Annotated[
        bool, Option("--metrics", help="Compare with the labels, and keep only the metrics.")
    ] = False,
    wait: Wait = 600,
) -> None:
    """Write a job that scores the sites' tables. The label holder alone gets the result."""
    from hedgerow.runtime.flare.job import JobRequest, Scoring
    from hedgerow.runtime.vertical_model import VerticalModel

    if model_folder.is_file():
        raise SettingError("An ordinary model needs no job. Use `hedgerow predict` at the site.")
    model = VerticalModel.load(model_folder)
    scoring = Scoring("metrics" if metrics else "csv")
    _write(JobRequest(scoring, model.overview.outline.sites, wait), out, model)


def _install(workspace: Path, setup: Any) -> None:
    from hedgerow.runtime.flare.workspace import SETUP_FILE, install

    allowed = install(workspace, setup)
    print(f"Wrote {workspace / SETUP_FILE}. NVFlare's class_allow_list there has {allowed}.")


def _write(order: "JobRequest", out: Path, model: "VerticalModel | None" = None) -> None:
    from hedgerow.runtime.flare.job import write_job_folder

    options.check_output(out, [], None)
    write_job_folder(order, out, model)
    print(f"Wrote {out}, for {', '.join(order.sites)}. Submit it to NVFlare.")
