"""`hedgerow audit`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hedgerow.cli import options
from hedgerow.cli.display import cell, count, note, print_json, print_table
from hedgerow.cli.groups import with_groups
from hedgerow.cli.request import Request
from hedgerow.errors import SettingError

if TYPE_CHECKING:
    from hedgerow.studies.audit.result import Audit


@with_groups()
def audit(
    files: options.Files = None,
    *,
    site_column: options.SiteColumn = None,
    report: options.Report = None,
    study: options.StudyFile = None,
    request: Request,
    as_json: options.AsJson = False,
) -> None:
    """On sample data, try what each party could infer from all that it sees of a job."""
    if not files:
        raise SettingError("Give a file for each site, or one file to divide among sites.")
    if site_column and len(files) > 1:
        raise SettingError("--site-column divides one file, but there are several.")
    own = options.load_study(study)
    job = replace(request, subset=None).job(own)
    if report:
        options.check_output(report, [*files, study, request.privacy.schema], option="--report")

    from hedgerow.runtime.sampling import job_tables
    from hedgerow.studies.audit.sample import read_sites
    from hedgerow.studies.audit.study import run_audit

    tables: Any = files[0] if site_column else files
    if own or request.subset is not None:
        tables, site_column = job_tables(job, tables, own, request.subset, site_column), None
    result = run_audit(job, read_sites(job, tables, site_column))
    if as_json:
        print_json(result)
    else:
        _print(result)
    if report:
        from hedgerow.report.pages import write_report

        write_report(result, report)
        (note if as_json else print)(f"Saved {report}.")


def _print(result: "Audit") -> None:
    print(result.verdict)
    print(f"\n{result.job}; {count(result.rows, 'row')} at {count(len(result.sites), 'site')}:")
    print_table(
        ["inference", "observer", "result", "guess", "control", "outcome"],
        (
            [
                f.inference,
                f.observer,
                *(f"{x:.2f}" for x in (f.result, f.guess, f.control)),
                f.outcome,
            ]
            for f in result.findings
        ),
    )
    for line in [*(finding.sentence for finding in result.findings), *result.notes]:
        print(f"\n{cell(line)}")
