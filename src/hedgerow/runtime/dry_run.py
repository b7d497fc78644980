"""Asking the sites whether they would do a training job. If all would, they rehearse its set-up:
horizontal sites compare their values, and vertical ones count their common ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hedgerow.data.table import Table
from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.handshake import introduce_sites
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import require
from hedgerow.federation.wire import printable
from hedgerow.protocols.horizontal.dp.job import PrivateJob
from hedgerow.protocols.horizontal.job import RowsJob
from hedgerow.protocols.horizontal.setup import columns
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.label_led.buckets import require_room
from hedgerow.protocols.vertical.label_led.job import LabelLedJob, is_label_led
from hedgerow.protocols.vertical.label_led.link import Link, relay
from hedgerow.protocols.vertical.label_led.matching import Counted, count_common
from hedgerow.protocols.vertical.two_party import protocol as two_party
from hedgerow.runtime import admission, inspection
from hedgerow.runtime.messages import Done, DryRunDecision, DryRunReply, Invitation
from hedgerow.runtime.registry import AnyJob


@dataclass
class Findings:
    connected: list[str]
    roster: list[str]
    refusals: dict[str, str] = field(default_factory=dict)
    disagreements: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_rehearsed: bool = False

    @property
    def is_ready(self) -> bool:
        return self.connected == self.roster and not self.refusals and not self.disagreements


def ask(invitation: Invitation, sites: CoordinatorChannel) -> Findings:
    findings, job = Findings(sites.names, invitation.sites), invitation.job
    expected = alignment.Offer if isinstance(job, VerticalJob) else columns.Columns
    answers: dict[str, Any] = {}
    rehearsing: list[str] = []
    copies: dict[str, admission.StudyCopy] = {}
    for name in sites.names:
        try:
            sites.tell(name, invitation)
            if admission.is_horizontal(job):
                copies[name] = sites.hear(name, admission.StudyCopy)
            willing = sites.hear(name, DryRunReply)
            answer = willing.columns
            rehearsing += [name] * willing.rehearses
            require(isinstance(answer, expected), f"site {name!r} answered another question")
            answers[name] = answer
        except HedgerowError as error:
            findings.refusals[name] = str(error)
    findings.disagreements = admission.differences(copies) + _disagreements(
        job, answers, is_everyone=len(answers) == len(invitation.sites)
    )
    goes_on = findings.is_ready and rehearsing == invitation.sites
    holders = (name for name, answer in answers.items() if getattr(answer, "has_label", False))
    order = DryRunDecision(goes_on, next(holders, None))
    try:
        for name in rehearsing:
            sites.tell(name, order)
        if goes_on:
            _rehearse(job, sites, order.label_holder or "", findings)
    except HedgerowError as error:
        findings.disagreements.append(str(error))
        for wire in sites.wires.values():
            wire.abort(error)
    return findings


def _rehearse(job: AnyJob, sites: CoordinatorChannel, holder: str, findings: Findings) -> None:
    introduce_sites(sites)
    admission.coordinate(job, sites)
    inspection.coordinate(job, sites)
    if is_label_led(job):
        relay(sites, holder, Hooks(), Counted)
    elif isinstance(job, VerticalJob):
        alignment.count_common(sites)
    for name in sites.names:
        try:
            sites.notes += map(printable, sites.hear(name, Done).notes)
        except HedgerowError as error:
            findings.refusals[name] = str(error)
    findings.warnings, findings.is_rehearsed = list(dict.fromkeys(sites.notes)), True


def count_ids(job: VerticalJob, table: Table, coordinator: SiteChannel, holder: str | None) -> None:
    """A vertical site's side of the rehearsal."""
    ids = job.ids(table, coordinator.name)
    if not is_label_led(job):
        alignment.send_tokens(coordinator, ids, coordinator.floor)
        return
    is_holder = alignment.holds_label(job, table, coordinator.name)
    is_right = holder in coordinator.names and is_holder == (holder == coordinator.name)
    require(is_right, "the wrong site is named as the label holder")
    link = Link(coordinator, holder or "")
    n_ids = count_common(link, ids)
    if isinstance(job, two_party.TwoPartyJob):
        n_columns = len(alignment.feature_kinds(job, table, coordinator.name))
        two_party.rehearse(job, link, n_ids, n_columns)


def answer(job: AnyJob, table: Table, site: str, vault: Vault) -> DryRunReply:
    if isinstance(job, PrivateJob):
        vault.ledger.require_room(job.allowance(site, vault.ledger.limits))
        return DryRunReply(columns.describe(table, job.drop))
    if isinstance(job, VerticalJob):
        job.ids(table, site).refuse_repeats()
        offer = alignment.offer(job, table, site)
        if isinstance(job, LabelLedJob) and not offer.has_label:
            require_room(job, alignment.feature_kinds(job, table, site), vault)
        return DryRunReply(offer)
    require(isinstance(job, RowsJob), "only training has a dry run")
    assert isinstance(job, RowsJob)
    return DryRunReply(columns.describe(job.used_part(table), job.roles.drop))


def _disagreements(job: AnyJob, answers: Mapping[str, Any], is_everyone: bool) -> list[str]:
    if isinstance(job, VerticalJob) and is_everyone:
        return alignment.disagreements(job, answers)
    if isinstance(job, RowsJob | PrivateJob):
        drop = job.drop if isinstance(job, PrivateJob) else job.roles.drop
        # A site that has not answered may be the one with a column to drop.
        return columns.disagreements(answers, drop if is_everyone else ())
    return []
