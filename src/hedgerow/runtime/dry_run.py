"""Asking the sites whether they would do a training job, without computing on any row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hedgerow.data.ids import canonical_ids
from hedgerow.data.table import Table
from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import CoordinatorChannel
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import require
from hedgerow.horizontal.agreeing import columns
from hedgerow.horizontal.job import RowsJob
from hedgerow.horizontal.private.job import PrivateJob
from hedgerow.runtime import admission
from hedgerow.runtime.protocols import AnyJob, Invitation, Willing
from hedgerow.vertical import cast
from hedgerow.vertical.job import VerticalJob


@dataclass
class Findings:
    connected: list[str]
    roster: list[str]
    refusals: dict[str, str] = field(default_factory=dict)
    disagreements: list[str] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        return self.connected == self.roster and not self.refusals and not self.disagreements


def ask(invitation: Invitation, sites: CoordinatorChannel) -> Findings:
    findings, job = Findings(sites.names, invitation.sites), invitation.job
    expected = cast.Offer if isinstance(job, VerticalJob) else columns.Columns
    answers: dict[str, Any] = {}
    copies: dict[str, admission.StudyCopy] = {}
    for name in sites.names:
        try:
            sites.tell(name, invitation)
            if admission.is_horizontal(job):
                copies[name] = sites.hear(name, admission.StudyCopy)
            answer = sites.hear(name, Willing).columns
            require(isinstance(answer, expected), f"site {name!r} answered another question")
            answers[name] = answer
        except HedgerowError as error:
            findings.refusals[name] = str(error)
    findings.disagreements = admission.differences(copies) + _disagreements(
        job, answers, is_everyone=len(answers) == len(invitation.sites)
    )
    return findings


def answer(job: AnyJob, table: Table, site: str, vault: Vault) -> Willing:
    if isinstance(job, PrivateJob):
        vault.ledger.require_room(job.allowance(site, vault.ledger.limits))
        return Willing(columns.describe(table, job.drop))
    if isinstance(job, VerticalJob):
        canonical_ids(table, job.id_columns).refuse_repeats()
        offer = cast.offer(job, table, site)
        if not offer.has_label and (cost := job.partner_cost(len(offer.columns))):
            vault.ledger.require_room(cost)
        return Willing(offer)
    require(isinstance(job, RowsJob), "only training has a dry run")
    assert isinstance(job, RowsJob)
    return Willing(columns.describe(table, job.roles.drop))


def _disagreements(job: AnyJob, answers: Mapping[str, Any], is_everyone: bool) -> list[str]:
    if isinstance(job, VerticalJob) and is_everyone:
        return cast.disagreements(job, answers)
    if isinstance(job, RowsJob | PrivateJob):
        drop = job.drop if isinstance(job, PrivateJob) else job.roles.drop
        # A site that has not answered may be the one with a column to drop.
        return columns.disagreements(answers, drop if is_everyone else ())
    return []
