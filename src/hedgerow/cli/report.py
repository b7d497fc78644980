"""`hedgerow report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.errors import SettingError
from hedgerow.outputs import REPORT


def report(
    results: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Models, and results that were printed with --json."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The HTML page to write.")],
    title: Annotated[str, Option(metavar="TEXT", help="Its heading.")] = "Results",
    study: options.StudyFile = None,
    federation: Annotated[
        Path | None, Option(metavar="FILE", help="The roster, whose sites the methods name.")
    ] = None,
) -> None:
    """Put a study's results on one page, with plots and a methods paragraph."""
    from hedgerow.report.pages import write_report
    from hedgerow.report.reading import read_result
    from hedgerow.runtime.roster import Roster

    options.check_output(out, [*results, study, federation], REPORT)
    named = {path.stem.replace("_", " "): read_result(path) for path in results}
    if len(named) < len(results):
        raise SettingError("Each file's name heads its section, so no two may have the same.")
    sites = list(Roster.load(federation).sites) if federation else []
    write_report(named, out, title=title, sites=sites, study=study)
    print(f"Saved {out}.")
