"""Commands for real organisations: `keygen`, `site`, `ledger` and `verify-log`."""

import sys
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import cell, count, log_progress, print_json, print_table
from hedgerow.cli.options import Dask, Read, Roster, StudyFile
from hedgerow.cli.parsing import with_groups

if TYPE_CHECKING:
    from hedgerow.runtime.agent import SiteSetup
    from hedgerow.runtime.messages import Invitation

_APPROVAL_SECONDS = 1800  # half of the time for which the coordinator waits


def keygen(
    name: Annotated[str, Argument(help="This party's name on the roster.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to write both files.")] = Path(),
    days: Annotated[int, Option(help="How long the certificate lasts.")] = 730,
) -> None:
    """Make a party's key, which it keeps, and its certificate, which it hands out."""
    from hedgerow.runtime.identity import Identity, generate

    key, certificate = generate(name, out, days=days)
    print(f"Keep {key} secret. Send {certificate} to the other parties, for their rosters.")
    print(f"Confirm its fingerprint with them by another route: {Identity.load(key).fingerprint}")


@dataclass(frozen=True)
class SiteOptions:
    file: Annotated[Path, Argument(help="This site's table, such as CSV, Parquet or xlsx.")]
    federation: Roster
    key: Annotated[Path, Option(metavar="FILE", help="This site's key, from `keygen`.")]
    study: StudyFile = None
    label: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Instead of --study: a column that jobs may predict."),
    ] = None
    id: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Instead of --study: what vertical jobs match rows on."),
    ] = None
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="Without one, the strict defaults apply.")
    ] = None
    out: Annotated[
        Path | None,
        Option(
            metavar="FOLDER", help="For what this site keeps.  [default: NAME.models, by the key]"
        ),
    ] = None
    dask: Dask = None
    read: Read = field(default_factory=Read)

    def setup(self) -> "SiteSetup":
        from hedgerow.runtime.agent import SiteSetup

        given: dict[str, Any] = {"label": tuple(self.label or ()), "id": tuple(self.id or ())}
        given["read"] = self.read.options
        return SiteSetup(**vars(self) | given)


@with_groups()
def site(
    own: SiteOptions,
    scoring_table: Annotated[
        Path | None, Option(metavar="FILE", help="The rows for a vertical model to score.")
    ] = None,
    scoring_federation: Annotated[
        Path | None,
        Option(metavar="FILE", help="A second roster, to dial at the same time for scoring only."),
    ] = None,
) -> None:
    """Serve one job after another, until stopped. Dials the coordinator, and opens no port."""
    from hedgerow.runtime import agent
    from hedgerow.runtime.simulation import warm_up

    log_progress()
    prompts, setup = (_approve, _ask) if sys.stdin.isatty() else (None, None), own.setup()
    opened = [agent.open_site(setup, *prompts)]
    if scoring_federation:
        opened.append(
            agent.open_for_scoring(replace(setup, federation=scoring_federation), *prompts)
        )
    for this_site, _, _ in opened if scoring_table else ():
        agent.score_from(this_site, scoring_table or own.file, setup)
    first, last = opened[0][0], opened[-1][0]
    agent.log.info("Site %r has %s.", first.name, count(first.read.checked().n_rows, "row"))
    if last.scoring:
        agent.log.info("It scores from %s.", count(last.scoring.checked().n_rows, "row"))
    warm_up()
    agent.serve_each(opened)


def verify_log(
    logs: Annotated[list[Path], Argument(metavar="LOG", help="One audit log a party.")],
    federation: Roster,
) -> None:
    """Check each audit log's signatures and chain, then check the logs against each other."""
    from hedgerow.runtime import audit
    from hedgerow.runtime.roster import Roster

    roster = Roster.load(federation)
    verified = [audit.verify(path, roster) for path in logs]
    for path, entries in zip(logs, verified, strict=True):
        author = f" by {entries[-1].party!r}" if entries else ""
        print(f"{path}: {count(len(entries), 'record')}{author}, signed and unbroken.")
    if disagreements := audit.compare(verified):
        sys.exit("\n".join(["Error: the logs disagree.", *disagreements]))
    if len(logs) > 1:
        print("The logs agree.")


def _approve(invitation: "Invitation") -> bool:
    import json

    from hedgerow.runtime.messages import describe

    return _ask(json.dumps({"sites": invitation.sites, **describe(invitation.job)}, indent=2))


def _ask(question: str) -> bool:
    """No answer in time is a refusal. What was typed before the question does not count."""
    import select
    import termios

    print(question)
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print("Take part in this job? [y/N] ", end="", flush=True)
    has_answer = select.select([sys.stdin], [], [], _APPROVAL_SECONDS)[0]
    return bool(has_answer) and sys.stdin.readline().strip().lower() in ("y", "yes")


def ledger(
    file: Annotated[
        Path | None,
        Argument(help="A ledger's file or a simulated site's folder, instead of --key."),
    ] = None,
    key: options.Key = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="The site's policy, for its budget and quotas.")
    ] = None,
    accept_rows: Annotated[
        bool, Option("--accept-rows", help="Permit the rows that differ little from earlier ones.")
    ] = False,
    renew: Annotated[
        bool, Option("--renew", help="Go on without a lost record, and log that.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what a site has spent of its privacy budget and its quotas."""
    from hedgerow.runtime.ledger import ledger

    shown = ledger(file, key=key, policy=policy, accept_rows=accept_rows, renew=renew)
    if as_json:
        print_json(shown)
        return
    if shown.jobs:
        print_table(list(asdict(shown.jobs[0])), map(astuple, shown.jobs))
    print(f"Spent in all: epsilon {shown.epsilon:.4g} at delta {shown.delta:g}.")
    if shown.left is not None:
        print(f"What is left of the budget of {shown.budget:g} pays for one job at {shown.left:g}.")
    print()
    quotas = (
        [
            quota.name,
            quota.used,
            "see --policy" if quota.limit is None else quota.limit,
            quota.setting,
        ]
        for quota in shown.quotas
    )
    print_table(["exact releases", "used", "limit", "setting"], quotas)
    n_sets = sum(not rows.is_waiting for rows in shown.row_sets)
    print(
        f"Jobs have used {count(n_sets, 'set')} of rows, and SVMs and perceptrons "
        f"{count(shown.parameters, 'parameter')}. People scored in 30 days: "
        f"{shown.people_scored:,}."
    )
    for rows in shown.row_sets:
        if rows.is_waiting:
            print(
                f"Refused at {rows.first_seen}. {cell(rows.question())} --accept-rows permits it."
            )
    for rows in shown.accepted:
        print(f"Accepted. {cell(rows.question())}")
    if accept_rows and not shown.accepted:
        print("No rows are waiting to be accepted. They wait once a job or a check is refused.")
    for noun in shown.renewed:
        print(f"Renewed the {noun}, and recorded that in the audit log.")
    if renew and not shown.renewed:
        print("Nothing needs renewing.")
