"""`hedgerow audit`."""

import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hedgerow.cli import options
from hedgerow.cli.display import cell, count, note, print_json, print_table
from hedgerow.cli.groups import with_groups
from hedgerow.cli.request import Request
from hedgerow.errors import SettingError
from hedgerow.outputs import REPORT

if TYPE_CHECKING:
    from hedgerow.studies.audit.result import Audit


@with_groups()
def audit(
    files: options.Files = None,
    *,
    site_column: options.SiteColumn = None,
    report: options.Report = None,
    study: options.StudyFile = None,
    policy: options.PolicyFile = None,
    read: options.Read,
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
        options.check_output(
            report, [*files, study, policy, request.privacy.schema], REPORT, "--report"
        )

    from hedgerow.studies.audit.deployment import open_tables
    from hedgerow.studies.audit.study import run_audit

    given: Any = read.of(files[0]) if site_column else list(map(read.of, files))
    result = run_audit(job, *open_tables(job, given, site_column, own, policy, request.subset))
    if as_json:
        print_json(result)
    else:
        _print(result)
    if report:
        from hedgerow.report.pages import write_report

        write_report(result, report)
        (note if as_json else print)(f"Saved {report}.")


def _print(result: "Audit") -> None:
    print(f"{result.job}; {count(result.rows, 'row')} at {count(len(result.sites), 'site')}.")
    if result.refusal:
        _say(f"Sites with these rules would refuse the job. {result.refusal}")
    for title, verdict, findings in result.sections():
        print(f"\n{title.upper()}")
        _say(verdict)
        if findings:
            print()
            print_table(
                ["inference", "observer", "result", "guess", "control", "outcome"],
                (
                    [
                        f.inference,
                        f.observer,
                        *(f"{x:.3f}" for x in (f.result, f.guess, f.control)),
                        f.outcome,
                    ]
                    for f in findings
                ),
            )
    print("\nIN DETAIL")
    for finding in result.findings:
        _say(f"{finding.inference}. {finding.sentence} {finding.refusal or ''}")
    for line in [*result.notes, "An inference that fails is evidence, not proof."]:
        _say(line)


def _say(text: str) -> None:
    print(f"\n{textwrap.fill(cell(text.strip()), 100, break_on_hyphens=False)}")
