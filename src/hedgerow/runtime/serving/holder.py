"""The label holder in a service: a site with no table, which keeps one job open to its partners."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hedgerow.crypto.keys import SigningKey, VerifyingKey
from hedgerow.errors import (
    ConnectionLostError,
    DataError,
    HedgerowError,
    PolicyError,
    RemotePolicyError,
    explained,
)
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.handshake import meet_sites
from hedgerow.federation.job import Job
from hedgerow.federation.messages import require
from hedgerow.federation.wire import public_reason
from hedgerow.protocols.scoring import online
from hedgerow.protocols.scoring.online import Ask, Flags, IdKinds, ServingJob
from hedgerow.protocols.scoring.online_circuits import MAX_ROWS, OnlineCircuit, Prepared
from hedgerow.protocols.vertical.label_led.link import Link
from hedgerow.runtime.messages import Invitation
from hedgerow.runtime.serving.tally import Tally
from hedgerow.runtime.site import Site, ignore
from hedgerow.runtime.sources import LoadedTable

log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.5  # so that a lost partner is noticed, and met again, with no request
_PAUSES = 0.05, 30.0  # before a job that was refused is tried again; each try adds to the logs
_MOST_WAITING = 1000  # requests


class UnavailableError(HedgerowError):
    """A request was sound, but cannot be answered now."""


@dataclass
class Request:
    ids: list[str]
    prepared: Prepared
    with_reasons: bool
    finish: Callable[[Flags, Prepared, list[str]], Any]  # the rows found, their totals, warnings
    future: Future[Any] = field(default_factory=Future)


class Holder(Site):
    """`fault` says why requests cannot be answered, and is None while they can."""

    def __init__(
        self,
        circuit: OnlineCircuit,
        id_kinds: IdKinds,
        key: SigningKey,
        roster: Mapping[str, VerifyingKey],
        record: Callable[..., None] = ignore,
    ) -> None:
        super().__init__(circuit.part.site, key, roster, LoadedTable(None, None), record=record)
        self.fault: Exception | None = UnavailableError("The partners have not joined yet.")
        self.stale_sites: list[str] = []
        self.busy_since: float | None = None
        self.is_closing = False
        self._circuit, self._id_kinds, self._waiting = circuit, id_kinds, deque[Request]()
        self._changed = threading.Condition()
        self._has_opened = self._has_failed = False

    def read_for(self, job: Job) -> Any:
        """It has only the rows of requests."""

    def submit(self, request: Request) -> None:
        with self._changed:
            if self.fault:
                raise _unavailable(self.fault)
            if len(self._waiting) >= _MOST_WAITING:
                raise UnavailableError("Too many requests are waiting.")
            self._waiting.append(request)
            self._changed.notify_all()

    def await_partners(self, seconds: float) -> None:
        """The first job must open, so that a refusal stops the service at its start."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_opened or self._has_failed, seconds)
            if self.fault and not self._has_opened:
                raise self.fault

    @contextmanager
    def keeping_open(self, attempt: Callable[[], object], grace: float) -> Iterator[None]:
        """In the background. `attempt` runs one job, in which this site serves."""
        thread = threading.Thread(target=self._keep_open, args=(attempt,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self.is_closing, is_open = True, not self.fault
                self._changed.notify_all()
            thread.join(grace if is_open else 0)

    def _keep_open(self, attempt: Callable[[], object]) -> None:
        pause, last = _PAUSES[0], ""
        while not self.is_closing:
            began = time.monotonic()
            try:
                attempt()
            except Exception as error:
                is_lost = isinstance(error, ConnectionLostError)
                self._fail(error, is_final=not is_lost)
                if str(error) != last and self._has_opened and not self.is_closing:
                    is_known = isinstance(error, HedgerowError | OSError)
                    log.warning("%s Trying again.", explained(error), exc_info=not is_known)
                is_fresh = is_lost or time.monotonic() - began > _PAUSES[1]
                pause, last = _PAUSES[0] if is_fresh else min(2 * pause, _PAUSES[1]), str(error)
                with self._changed:
                    self._changed.wait_for(lambda: self.is_closing, pause)

    def _admit(self, invitation: Invitation) -> Any:
        raise PolicyError("It is serving a model, and takes no other job.")

    def _serve_requests(
        self, job: ServingJob, invitation: Invitation, channel: SiteChannel
    ) -> None:
        part = self._circuit.part
        asked = job.scoring.model, bool(job.scoring.reasons)
        if asked != (part.outline.name, self._circuit.has_reasons):
            raise DataError("Its model or its --reasons are not the coordinator's.")
        require(sorted(invitation.sites) == sorted(part.outline.sites), "a bad list of sites")
        meet_sites(channel, self.key, {name: self.roster[name] for name in invitation.sites})
        link = Link(channel, self.name)
        link.partners.sort(key=part.outline.sites.index)
        self._circuit.open(link)
        self._id_kinds.require_at_partners(link)
        batch: list[Request] | None = []
        try:
            with Tally(self.record, invitation.attempt) as tally:
                while batch is not None:
                    self._answer(batch, link, tally)
                    batch = self._next_batch()
        except Exception as error:
            for request in batch or ():
                if not request.future.done():
                    request.future.set_exception(_unavailable(error))
            self._fail(error)
            raise
        self._fail(UnavailableError("The service has stopped."))
        online.stop(link)

    def _next_batch(self) -> list[Request] | None:
        """The waiting requests, as far as they can go together. None at the end."""
        batch: list[Request] = []
        with self._changed:
            if self.fault:
                log.info("The partners are connected.")
                self.fault, self._has_opened = None, True
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self.is_closing, _HEARTBEAT_SECONDS)
            if self.is_closing and not self._waiting:
                return None
            room = MAX_ROWS
            while self._waiting and len((request := self._waiting[0]).ids) <= room:
                if batch and request.with_reasons != batch[0].with_reasons:
                    break
                if self._waiting.popleft().future.set_running_or_notify_cancel():
                    batch.append(request)
                    room -= len(request.ids)
        return batch

    def _answer(self, batch: Sequence[Request], link: Link, tally: Tally) -> None:
        asked = Ask([request.ids for request in batch], any(r.with_reasons for r in batch))
        prepared = np.hstack([request.prepared for request in batch] or [np.empty((0, 0))])
        self.busy_since = time.monotonic()
        answers = online.ask(self._circuit, link, asked, prepared)
        found, totals, refusals, self.stale_sites, repeated = answers
        self.busy_since, n_refused = None, sum(map(bool, refusals))
        if batch:
            tally.add(requests=len(batch), refused=n_refused, ids=len(found), rows=int(found.sum()))
        for request, refusal in zip(batch, refusals, strict=True):
            own, found = np.split(found, [len(request.ids)])
            own_totals, totals = np.split(totals, [own.sum()], axis=-1)
            warnings = [
                f"Site {site!r} has the id of row {row + 1} more than once, so it counts as absent."
                for site, row in repeated
                if 0 <= row < len(own)
            ]
            repeated = [(site, row - len(own)) for site, row in repeated]
            try:
                if refusal:
                    raise RemotePolicyError(refusal)
                request.future.set_result(request.finish(own, own_totals, warnings))
            except Exception as error:  # which is this request's alone
                request.future.set_exception(error)

    def _fail(self, error: Exception, is_final: bool = False) -> None:
        with self._changed:
            self.fault, self.busy_since, self.stale_sites = error, None, []
            self._has_failed |= is_final
            while self._waiting:
                if (future := self._waiting.popleft().future).set_running_or_notify_cancel():
                    future.set_exception(_unavailable(error))
            self._changed.notify_all()


def _unavailable(error: Exception) -> UnavailableError:
    """A simulated partner's error may quote its cells, and a client is not its owner."""
    return UnavailableError(public_reason(error))
