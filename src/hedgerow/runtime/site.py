"""A site's part in one job, on any transport."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hedgerow.crypto.keys import SigningKey, VerifyingKey
from hedgerow.data.table import Table
from hedgerow.disclosure.draws import SIMULATED_SECRET
from hedgerow.errors import DataError, PolicyError, RemotePolicyError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import USUAL_FLOOR, Floor
from hedgerow.federation.handshake import meet_sites
from hedgerow.federation.job import Demands, Vault
from hedgerow.federation.messages import encode, require
from hedgerow.federation.observer import Observer
from hedgerow.federation.pipe import Pipe
from hedgerow.federation.wire import public_reason
from hedgerow.models.fitted import AnyModel
from hedgerow.runtime import dry_run
from hedgerow.runtime.cluster.table import ClusterTable, SpreadTable
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.protocols import (
    AnyJob,
    Done,
    Invitation,
    describe,
    job_hash,
    model_hash,
    serve_rows,
)
from hedgerow.runtime.vault import MemoryVault
from hedgerow.vertical.twoparty.job import TwoPartyJob

_INVITATION_LIMIT = 1 << 28  # it may hold a model
_DESCRIPTION_LIMIT = 1 << 18  # of a job in the audit log, before anything has been checked


def ignore(*_arguments: Any, **_details: Any) -> None:
    pass


@dataclass
class Site:
    name: str
    key: SigningKey
    roster: Mapping[str, VerifyingKey]
    read: Callable[[Collection[str]], Table]  # the table, with the named columns as text
    policy: Policy | None = None  # None allows every job
    approve: Callable[[Invitation], bool] = lambda _invitation: False
    record: Callable[..., None] = ignore  # (event, attempt, **details), as an audit log takes
    keep: Callable[[AnyModel], None] = ignore  # gets the site's copy of a horizontal model
    vault: Vault = field(default_factory=MemoryVault)
    coordinating_site: str | None = None  # the roster's coordinator, if it is also a site
    secret: bytes = SIMULATED_SECRET  # keys this site's draws of rows
    observer: Observer | None = None
    _approved: object = field(default=None, init=False)  # an unfinished job, and its sites

    def serve(self, pipe: Pipe) -> None:
        """Do one job. On any failure, tell the coordinator what may be told, and raise."""
        channel = SiteChannel(pipe, self.name, self.observer)
        channel.coordinates = self.coordinating_site == self.name
        wire, started = channel.wire, None
        try:
            invitation = channel.receive(Invitation, limit=_INVITATION_LIMIT)
            self._record_invitation(invitation)
            started = None if invitation.is_dry_run else invitation.attempt
            job, table = self._admit(invitation)
            if invitation.is_dry_run:
                channel.send(dry_run.answer(job, table, self.name, self.vault))
                return
            channel.floor = self._floor(job.demands(table.names))
            meet_sites(channel, self.key, {name: self.roster[name] for name in invitation.sites})
            if isinstance(table, SpreadTable):
                result = table.serve(job, channel, self.secret)
            else:
                result = serve_rows(job, table, channel, self.vault, self.secret)
            if isinstance(result, AnyModel):
                self.keep(result)
            done = Done(model_hash(result), tuple(channel.notes))
            channel.send(done)
        except BaseException as error:
            if isinstance(error, Exception):  # an interrupted site just leaves, and is waited for
                wire.abort(error)
            if started:
                is_own = isinstance(error, PolicyError) and not isinstance(error, RemotePolicyError)
                event, reason = "refused" if is_own else "failed", public_reason(error)
                self.record(event, started, reason=reason, sent=wire.sent, received=wire.received)
            raise
        self._approved = None
        self.record(
            "finished", started, model_hash=done.model_hash, sent=wire.sent, received=wire.received
        )

    def _floor(self, demands: Demands) -> Floor:
        if self.policy:
            return Floor(self.policy.min_leaf, binds=True)
        return Floor(min(demands.smallest_leaf or USUAL_FLOOR, USUAL_FLOOR))

    def _record_invitation(self, invitation: Invitation) -> None:
        description = describe(invitation.job)
        if len(encode(description)) > _DESCRIPTION_LIMIT:
            description = {"type": description["type"], "too_long_to_record": True}
        self.record(
            "checked" if invitation.is_dry_run else "started",
            invitation.attempt,
            job=description,
            job_hash=job_hash(invitation.job),
            sites=invitation.sites,
        )

    def _admit(self, invitation: Invitation) -> tuple[AnyJob, Table]:
        job, invited = invitation.job.at_site(self.vault), invitation.sites
        if strangers := [name for name in invited if name not in self.roster]:
            raise PolicyError(f"Site {strangers[0]!r} is not on this site's copy of the roster.")
        require(self.name in invited and len(set(invited)) == len(invited), "a bad list of sites")
        if isinstance(self.read, ClusterTable):
            self.read.admit(job)
        table = job.read_table(self.read)
        demands = job.demands(table.names)
        if demands.strategy == "sealed" and self.coordinating_site:
            raise PolicyError(
                "Sealed jobs are refused, whatever the policy, because the roster's coordinator is "
                "also a site, and could undo the sealing. Use a third party, with no table of its "
                "own, as the coordinator, or the protocol secureboost or buckets."
            )
        if isinstance(job, TwoPartyJob) and self.coordinating_site not in (None, self.name):
            job.require_partner(table, self.name)
        if self.policy:
            self.policy.check(demands, invited, list(self.roster))
        _require_columns(table, demands)
        if self.policy and self.policy.approve_each_job and not invitation.is_dry_run:
            request = job_hash(job), invited
            if self._approved != request and not self.approve(invitation):
                raise PolicyError("Its operator did not approve the job (approve_each_job).")
            self._approved = request
        return job, table


def _require_columns(table: Table, demands: Demands) -> None:
    for name in demands.columns:
        try:
            table[name]
        except DataError as error:
            if demands.hides_columns and name in table:
                raise DataError("One of its columns cannot be read.", private=str(error)) from None
            raise
