"""A site's part in one job, on any transport. Every job meets the site's rules here."""

import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from operator import add
from typing import Any

import msgspec

from hedgerow.crypto.keys import SigningKey, VerifyingKey
from hedgerow.data.deriving import subset_columns
from hedgerow.data.roles import without
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.draws import SIMULATED_SECRET
from hedgerow.disclosure.scope import Scope, has_small_cell
from hedgerow.errors import ConnectionLostError, PolicyError, RemoteError, RemotePolicyError
from hedgerow.federation.channel import Event, HiddenSum, Observer, SiteChannel
from hedgerow.federation.floor import USUAL_FLOOR, Floor
from hedgerow.federation.handshake import meet_sites
from hedgerow.federation.job import Demands, Job, Vault
from hedgerow.federation.messages import encode, require
from hedgerow.federation.wire import Pipe, public_reason
from hedgerow.models.fitted import AnyModel
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.privacy.releases import TREES_PER_JOB, JobKind, Names, Reading, Sketch, sketch_rows
from hedgerow.protocols.horizontal.analysis import Chosen
from hedgerow.protocols.horizontal.job import Counted
from hedgerow.protocols.horizontal.regression import own_copy_name
from hedgerow.protocols.horizontal.setup.columns import Columns
from hedgerow.protocols.scoring.held_out import HeldOutJob
from hedgerow.protocols.scoring.joint import JointScoringJob
from hedgerow.protocols.scoring.linked import LinkedLinearJob, LinkedSealedJob
from hedgerow.protocols.scoring.online import ServingJob
from hedgerow.protocols.scoring.sealed import SealedScoringJob
from hedgerow.protocols.vertical.alignment import Offer
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.label_led.job import is_label_led, require_partner
from hedgerow.protocols.vertical.linear.job import VerticalLinearJob
from hedgerow.runtime import dry_run, inspection
from hedgerow.runtime.admission import Admission, copy_of, is_horizontal
from hedgerow.runtime.cluster.table import ClusterTable, ShardedTable, each_shard
from hedgerow.runtime.messages import (
    Done,
    DryRunDecision,
    Invitation,
    Saved,
    describe,
    job_hash,
    model_hash,
    serve_rows,
)
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.registry import spec_of
from hedgerow.runtime.serving.partner import Partner
from hedgerow.runtime.serving.tally import Tally
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.storage import MemoryStorage, TrustedModels, carried_model

_INVITATION_LIMIT = 1 << 28  # it may hold a model
_MOST_NOTES = 1000
_SAVED_LIMIT = 1 << 14
_DESCRIPTION_LIMIT = 1 << 18  # of a job in the audit log, before anything has been checked
_OUTSIDE_MODEL = (
    "It did not help to train the job's model. Its owner can accept the model by putting it in the "
    "site's model folder, or for a simulated site with simulate(..., models=[...])."
)


def ignore(*_arguments: Any, **_details: Any) -> None:
    pass


class _Meter:
    """Counts a job just before the site first sends more than the set-up in which jobs are
    refused. It is the channel's observer, and passes events on to any other."""

    FREE = (Columns, Offer, HiddenSum, Counted, Chosen)

    def __init__(self, site: "Site") -> None:
        self._site = site  # whose observer may change during a service's long job
        self._begin: Callable[[], None] | None = None

    def __call__(self, event: Event) -> None:
        if self._begin and event.step == "sent" and not isinstance(event.content, self.FREE):
            begin, self._begin = self._begin, None
            begin()
        if self._site.observer is not None:
            self._site.observer(event)

    @contextmanager
    def charging(self, charge: AbstractContextManager[None]) -> Iterator[None]:
        with ExitStack() as stack:
            self._begin = partial(stack.enter_context, charge)
            yield


@dataclass
class Site:
    name: str
    key: SigningKey
    roster: Mapping[str, VerifyingKey]
    read: LoadedTable  # the table, under the site's study
    policy: Policy | None = None  # with neither this nor a study, every job is allowed
    approve: Callable[[Invitation], bool] = lambda _invitation: False
    record: Callable[..., None] = ignore  # (event, attempt, **details), as an audit log takes
    keep: Callable[[AnyModel], None] = ignore  # gets the site's copy of a horizontal model
    vault: Vault = field(default_factory=MemoryStorage)
    coordinating_site: str | None = None  # the roster's coordinator, if it is also a site
    secret: bytes = SIMULATED_SECRET  # keys this site's draws of rows
    models: TrustedModels = field(default_factory=TrustedModels)  # that a job may carry
    observer: Observer | None = None
    scoring: LoadedTable | None = None  # takes the place of `read` in jobs that score
    _approved: object = field(default=None, init=False)  # an unfinished job, and its sites
    _ended: str = field(default="", init=False)  # the last attempt that is logged as finished

    @property
    def has_rules(self) -> bool:
        return bool(self.policy or self.read.study)

    def _source(self, job: Job) -> LoadedTable:
        """A model's test is on rows that its training left out, so it reads that table."""
        scores = isinstance(job, JointScoringJob | ServingJob) and not isinstance(job, HeldOutJob)
        return (scores and self.scoring) or self.read

    def read_for(self, job: Job) -> Table:
        job = job.scoring if isinstance(job, ServingJob) else job
        if isinstance(source := self._source(job), ClusterTable):
            source.admit(job)
        source.keys = job.id_columns if isinstance(job, JointScoringJob) else ()
        source.trained = [
            feature
            for feature in job.model_features
            if feature.kind == "date"
            or (feature.usual and (feature.usual.missing or feature.usual.decimal))
        ]
        return source(job.text_columns(), job.marks())

    def serve(self, pipe: Pipe) -> None:
        """Do one job. On any failure, tell the coordinator what may be told, and raise."""
        meter = _Meter(self)
        channel = SiteChannel(pipe, self.name, meter)
        channel.coordinates = self.coordinating_site == self.name
        channel.takes_repeats = bool(self.policy and self.policy.allow_repeated_ids)
        wire, started = channel.wire, None
        try:
            invitation = channel.receive(Invitation, limit=_INVITATION_LIMIT)
            self._record_invitation(invitation)
            started = None if invitation.is_dry_run else invitation.attempt
            if invitation.is_dry_run and is_horizontal(invitation.job):
                channel.send(copy_of(self.read.study, invitation.job))
            if isinstance(invitation.job, ServingJob):
                require(started, "a service has no dry run")
                self._serve_requests(invitation.job, invitation, channel)
                self._finish(Done(None), invitation, channel)
                self._approved = None
                return
            admitted = self._admit(invitation)
            check_rows = self._row_check(admitted)
            charge = self._charge(admitted, invitation, check_rows)
            if invitation.is_dry_run:
                self._rehearse(admitted, invitation, channel, meter.charging(charge), check_rows)
                return
            inspected = self._set_up(admitted, invitation, channel)
            with meter.charging(charge), self.vault.deferring() as checkpoints:
                self._finish(self._work(admitted, channel, inspected), invitation, channel)
        except BaseException as error:
            if isinstance(error, Exception):  # an interrupted site just leaves, and is waited for
                wire.abort(error)
            if started and started != self._ended:
                is_own = isinstance(error, PolicyError) and not isinstance(error, RemotePolicyError)
                event, reason = "refused" if is_own else "failed", public_reason(error)
                self.record(event, started, reason=reason, sent=wire.sent, received=wire.received)
            raise
        self._approved = None
        if spec_of(invitation.job).has_site_checkpoints:
            with suppress(ConnectionLostError, RemoteError):  # the job may then be resumed
                wire.receive((Saved,), _SAVED_LIMIT)
                for name in checkpoints:
                    self.vault.discard(name)

    def _finish(self, done: Done, invitation: Invitation, channel: SiteChannel) -> None:
        """Logged first, so that no crash leaves the coordinator finished and this site not."""
        traffic = {"sent": channel.wire.sent_with(done), "received": channel.wire.received}
        self.record("finished", invitation.attempt, model_hash=done.model_hash, **traffic)
        self._ended = invitation.attempt
        channel.send(done)

    def _serve_requests(
        self, job: ServingJob, invitation: Invitation, channel: SiteChannel
    ) -> None:
        admit, source = partial(self._admit, invitation), self._source(job)
        admitted = admit()
        assert isinstance(self.vault, MemoryStorage)
        with Tally(self.record, invitation.attempt) as tally:
            has_dealer = self.coordinating_site is None
            partner = Partner(admitted, admit, source, self.vault, tally, has_dealer)
            self._set_up(admitted, invitation, channel)
            del admitted  # and with it the table, once its file has been replaced
            partner.serve(channel)

    def alone(self, job: Job) -> tuple[Table, Floor]:
        """The table and the floor for a job that the site's own operator runs, with no other."""
        admitted = Admission.of(job, self.read_for(job), self.name, self.read.study)
        admitted.refuse(self._refusals(admitted, list(self.roster)))
        admitted.read(self.read)
        floor = self._floor(admitted.demands)
        if self.has_rules:
            admitted.settle_alone(floor)
        inspection.settle_alone(admitted, self.read.options, floor.rows)
        for note in admitted.notes:
            warnings.warn(note, stacklevel=2)
        return admitted.scope.apply(admitted.whole, self.secret, self.name), floor

    def _set_up(
        self, admitted: Admission, invitation: Invitation, channel: SiteChannel
    ) -> inspection.Inspected:
        channel.floor = self._floor(admitted.demands)
        roster, read = {name: self.roster[name] for name in invitation.sites}, self.read.options
        admitted.complete_sets = self.vault.releases.complete_sets()
        meet = partial(meet_sites, channel, self.key, roster)
        agreed = inspection.during_handshake(meet, admitted, read, channel, invitation.is_dry_run)
        admitted.require_consent(self.policy, channel.floor)
        if channel.floor.binds and is_horizontal(admitted.job):
            admitted.settle_jointly(channel)
        return inspection.inspect_jointly(admitted, read, channel, agreed)

    def _rehearse(
        self,
        admitted: Admission,
        invitation: Invitation,
        channel: SiteChannel,
        charging: AbstractContextManager[None],
        check_rows: Callable[..., str],
    ) -> None:
        """A dry run. One that the operator would have to approve uses no row."""
        job = admitted.job
        rehearses = not admitted.demands.is_private and not (
            self.policy and self.policy.approve_each_job
        )
        willing = dry_run.answer(job, admitted.table, self.name, self.vault)
        if isinstance(willing.columns, Columns) and not admitted.demands.is_private:
            flags = inspection.flags_of(admitted, willing.columns.kinds)
            willing = msgspec.structs.replace(
                willing, columns=msgspec.structs.replace(willing.columns, flags=flags)
            )
        channel.send(msgspec.structs.replace(willing, rehearses=rehearses))
        if not rehearses or not (order := channel.receive_own(DryRunDecision)).goes_on:
            return
        if is_horizontal(job):  # two comparisons on nearly the same rows could show the rest
            check_rows()
        self._set_up(admitted, invitation, channel)
        if isinstance(job, VerticalJob):
            with charging:  # or it would be a free test of membership
                dry_run.count_ids(job, admitted.table, channel, order.label_holder)
        channel.send(Done(None, tuple(dict.fromkeys(admitted.notes + channel.notes))[:_MOST_NOTES]))

    def _work(
        self, admitted: Admission, channel: SiteChannel, inspected: inspection.Inspected
    ) -> Done:
        job, table, scope = admitted.job, admitted.whole, admitted.scope
        channel.notes += admitted.notes
        self.vault.releases.complete_sets(admitted.complete_sets)
        if isinstance(table, ShardedTable):
            result = table.serve(job, channel, scope, self.secret, self.vault.releases)
        else:
            result = serve_rows(job, table, channel, self.vault, scope, self.secret)
        usual = inspection.settle(admitted, inspected, channel)
        result = inspection.with_usual(result, usual)
        if isinstance(result, ClassicalModel) and getattr(result.head, "is_own_copy", False):
            self.vault.put(own_copy_name(result), result)
        if isinstance(result, AnyModel):
            self.keep(result)
            if self.has_rules:
                self.models.add(result)
        return Done(model_hash(result), tuple(dict.fromkeys(channel.notes))[:_MOST_NOTES], usual)

    def _floor(self, demands: Demands) -> Floor:
        if self.has_rules:
            return Floor(self.policy.min_leaf if self.policy else USUAL_FLOOR, binds=True)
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

    def _admit(self, invitation: Invitation) -> Admission:
        job, invited = invitation.job, invitation.sites
        is_service, source = isinstance(job, ServingJob), self._source(job)
        job = (job.scoring if isinstance(job, ServingJob) else job).at_site(self.vault)
        if strangers := [name for name in invited if name not in self.roster]:
            raise PolicyError(f"Site {strangers[0]!r} is not on this site's copy of the roster.")
        require(self.name in invited and len(set(invited)) == len(invited), "a bad list of sites")
        spec_of(job).require_loss(job)
        admitted = Admission.of(job, self.read_for(job), self.name, self.read.study)
        if isinstance(job, VerticalJob) and admitted.job.text_columns() != job.text_columns():
            # What `SITE.NAME` means is known only once the table has been read.
            admitted = Admission.of(job, self.read_for(admitted.job), self.name, self.read.study)
        job, demands = admitted.job, admitted.demands
        if is_service:
            self._require_lookups(admitted)
        is_linked = is_service or isinstance(job, LinkedSealedJob | LinkedLinearJob)
        has_dealer = not is_linked or (isinstance(job, SealedScoringJob) and bool(job.reasons))
        if demands.strategy == "sealed" and self.coordinating_site and has_dealer:
            raise PolicyError(
                "Sealed jobs are refused, whatever the policy, because the roster's coordinator is "
                "also a site, and could undo the sealing. Use a third party, with no table of its "
                "own, as the coordinator, or the protocol two-party, secureboost or buckets."
            )
        if is_label_led(job) and self.coordinating_site not in (None, self.name):
            require_partner(job, admitted.table, self.name)
        admitted.refuse(self._refusals(admitted, invited))
        admitted.require_consent(self.policy, self._floor(demands))
        admitted.read(source)
        if source.is_stale:
            admitted.notes.append(
                f"Site {self.name!r} has used an earlier table, since its new file is bad or half "
                "written. Its log has why."
            )
        if self.has_rules and not is_horizontal(job):
            admitted.settle_alone(self._floor(demands))
            admitted.guard_columns(self.policy or Policy(), len(invited))
        if self.policy and self.policy.approve_each_job and not invitation.is_dry_run:
            request = job_hash(job), invited
            if self._approved != request and not self.approve(invitation):
                raise PolicyError("Its operator did not approve the job (approve_each_job).")
            self._approved = request
        inspection.inspect_alone(admitted, self._floor(demands).rows)
        inspection.settle_alone(admitted, self.read.options, self._floor(demands).rows)
        return admitted

    def _require_lookups(self, admitted: Admission) -> None:
        """A service asks more of a partner than a batch does, and nothing of a label holder's."""
        job = admitted.job
        assert isinstance(job, JointScoringJob)
        if job.part.label:
            raise PolicyError("It holds the label, and so starts a service with `hedgerow serve`.")
        require(job.part.site == self.name, "this site has another site's part")
        admitted.demands = replace(admitted.demands, action="serve")

    def _refusals(self, admitted: Admission, invited: Sequence[str]) -> list[PolicyError]:
        """Those that are not the study's."""
        demands, refusals = replace(admitted.demands, columns=admitted.columns), []
        if self.policy:
            other = self.coordinating_site if self.coordinating_site in invited else None
            try:
                self.policy.check(
                    demands, invited, list(self.roster), None if other == self.name else other
                )
            except PolicyError as refusal:
                refusals.append(refusal)
        elif self.has_rules and (demands.smallest_leaf or USUAL_FLOOR) < USUAL_FLOOR:
            admitted.objections.append(
                f"Leaves must have {USUAL_FLOOR} rows; a policy with min_leaf = "
                f"{demands.smallest_leaf} would permit the job's."
            )
        model = carried_model(admitted.job) if self.has_rules else None
        if model is not None and model not in self.models:
            refusals.append(PolicyError(_OUTSIDE_MODEL))
        return refusals

    def _charge(
        self, admitted: Admission, invitation: Invitation, check_rows: Callable[..., str]
    ) -> AbstractContextManager[None]:
        """Refuse a job that is over a quota, or on nearly the rows of an earlier one. The job is
        counted on entering what this returns."""
        demands, releases = admitted.demands, self.vault.releases
        if demands.is_private or demands.action == "predict":  # these have their own accounts
            return nullcontext()
        kind: JobKind = "vertical jobs"
        rows = ""
        if not demands.hides_columns:
            kind = "fits" if demands.action == "train" else "evaluations and statistics"
            rows = check_rows(is_dry_run=invitation.is_dry_run)
        # A vertical regression resumes nothing, and the others' columns may be new at each attempt.
        # So may their ids at each check.
        anew = VerticalJob if invitation.is_dry_run else VerticalLinearJob
        attempt = secrets.token_hex(8) if isinstance(admitted.job, anew) else ""
        identity = job_hash(invitation.job), invitation.sites, rows, attempt
        settings = getattr(admitted.job, "settings", None)
        n_trees = getattr(settings, "n_estimators", 1) * getattr(settings, "trees_per_round", 1)
        weight = -(-n_trees // TREES_PER_JOB)
        releases.require_room(kind, identity, weight)
        return self._counting(kind, identity, weight, self._readings(admitted))

    def _row_check(self, admitted: Admission) -> Callable[..., str]:
        """`Releases.check_rows` for this job. A dry run asks first, and has the rows remembered
        only if it goes on, so they are sketched once for both."""
        whole, scope = admitted.whole, admitted.scope

        @cache
        def sketch(key: bytes, *names: Names) -> Sketch:
            return reduce(add, each_shard(whole, _sketch, scope, key, names))

        return partial(
            self.vault.releases.check_rows,
            whole.without(*subset_columns(whole)),
            scope.subset or "",
            sketcher=lambda key, names: sketch(key, *names),
        )

    @contextmanager
    def _counting(
        self, kind: JobKind, identity: object, weight: int, readings: Sequence[Reading]
    ) -> Iterator[None]:
        with self.vault.releases.job(kind, identity, weight):
            self.vault.releases.remember_readings(readings)
            yield

    def _readings(self, admitted: Admission) -> list[Reading]:
        """A rare number joins its neighbour, and a rare category the commonest, so two jobs that
        read a column in both ways would differ by its few rows. The first job settles the way."""
        job, whole = admitted.job, admitted.whole
        if admitted.demands.action != "train":
            return []
        others = [*(name for _, name in admitted.named), *admitted.scope.coded]
        asked = set(map(fold, job.text_columns()))
        readings = [
            (name, whole[name].kind == "text", fold(name) in asked)
            for name in without(admitted.demands.columns, others)
        ]
        floor = self._floor(admitted.demands).rows
        for name in self.vault.releases.read_otherwise(readings):
            if any(each_shard(whole, has_small_cell, name, floor)):
                which = "one of its columns" if admitted.demands.hides_columns else repr(name)
                raise PolicyError(
                    f"An earlier job read {which} the other way, as numbers or as categories, and "
                    "the two results could single out its rare values. Read it as before, or have "
                    "the owner list its categories in the study.",
                    private=f"It is {name!r}." * admitted.demands.hides_columns,
                )
        return readings


def _sketch(table: Table, scope: Scope, key: bytes, names: Sequence[Names]) -> Sketch:
    return sketch_rows(scope.rows(table), key, names)
