"""`hedgerow ledger`."""

from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import cell, count, print_json, print_table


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
        [its.name, its.used, "see --policy" if its.limit is None else its.limit, its.setting]
        for its in shown.quotas
    )
    print_table(["exact releases", "used", "limit", "setting"], quotas)
    n_sets = sum(not its.is_waiting for its in shown.row_sets)
    print(
        f"Jobs have used {count(n_sets, 'set')} of rows, and SVMs and perceptrons "
        f"{count(shown.parameters, 'parameter')}. People scored in 30 days: "
        f"{shown.people_scored:,}."
    )
    for its in shown.row_sets:
        if its.is_waiting:
            print(f"Refused at {its.first_seen}. {cell(its.question())} --accept-rows permits it.")
    for its in shown.accepted:
        print(f"Accepted. {cell(its.question())}")
    if accept_rows and not shown.accepted:
        print("No rows are waiting to be accepted. They wait once a job or a check is refused.")
    for noun in shown.renewed:
        print(f"Renewed the {noun}, and recorded that in the audit log.")
    if renew and not shown.renewed:
        print("Nothing needs renewing.")
