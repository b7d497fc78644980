"""The site's process in a job on its cluster. To the federation, the shards speak as one.

`serve` adds the shards' sums and passes on their requests. A `RemoteShard` notices that its worker
is lost, and rebuilds itself on another.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from hedgerow.disclosure.scope import Scope
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Job
from hedgerow.federation.messages import Message, encode
from hedgerow.federation.secure_sum import Form, Reals
from hedgerow.privacy.releases import Releases
from hedgerow.protocols.horizontal.setup.columns import Columns, agreed_kinds
from hedgerow.runtime.cluster.connection import Cluster, ClusterError, Group, inputs
from hedgerow.runtime.cluster.worker import (
    Anywhere,
    CommonKey,
    Conclude,
    Consult,
    Contribution,
    Failure,
    Finished,
    HiddenTotal,
    ReadPlan,
    Receive,
    Request,
    ShardJob,
    ShardSummary,
    Together,
    Turn,
    WorkerShard,
)

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_POLL_SECONDS = 0.5
_MOST_TRIES = 5  # at one step; a shard that is too large would kill every worker in turn


def serve(
    job: Job,
    shards: Sequence["RemoteShard"],
    coordinator: SiteChannel,
    scope: Scope,
    secret: bytes,
    releases: Releases | None = None,
) -> Any:
    """What the job's own `serve` would return for all the shards' rows."""
    token, encoded, sessions = secrets.token_hex(8), encode(job), []
    try:
        first_row = 0
        for number, shard in enumerate(shards):
            shard_job = ShardJob(
                token, encoded, coordinator.name, coordinator.names, number == 0, first_row,
                coordinator.floor, coordinator.coordinates, scope, secret,
            )  # fmt: skip
            sessions.append(ShardSession(shard, shard_job))
            first_row += shard.summary().n_rows
        while True:
            turns = [session.turn() for session in sessions]
            _check_in_step(turns)
            for said in zip(*(turn.said for turn in turns), strict=True):
                if isinstance(said[0], Message):
                    coordinator.send(_for_whole_site(said))
                else:
                    coordinator.contribute(*_added(said))
            requests = [turn.request for turn in turns]
            if isinstance(requests[0], Finished):
                coordinator.notes += requests[0].notes
                return requests[0].result
            replies = _replies(requests, coordinator, releases or Releases())
            for session, reply in zip(sessions, replies, strict=True):
                session.reply(reply)
    finally:
        for session in sessions:
            session.end()


def _check_in_step(turns: Sequence[Turn]) -> None:
    if len({(type(turn.request), *map(type, turn.said)) for turn in turns}) > 1:
        raise RuntimeError("The site's shards have taken different steps.")


def _for_whole_site(by_shard: Sequence[Any]) -> Columns:
    """A column may be empty in one shard, and not in the rest."""
    if not isinstance(first := by_shard[0], Columns):
        raise RuntimeError(f"Shards cannot say {type(first).__name__} as one.")
    kinds = agreed_kinds({str(number): columns for number, columns in enumerate(by_shard)}, ())
    return Columns(kinds, first.dropped)


def _added(contributions: Sequence[Contribution]) -> Contribution:
    return [
        (parts[0][0], _total(parts[0][0], [values for _, values in parts]))
        for parts in zip(*contributions, strict=True)
    ]


def _total(form: Form, by_shard: Sequence[Any]) -> Any:
    if isinstance(form, Reals):
        return [sum(terms) for terms in zip(*by_shard, strict=True)]
    total = np.zeros(form.shape, np.int64)  # it wraps around, as residues may
    for values in by_shard:
        total += values.astype(np.int64, copy=False).reshape(form.shape)
    return total


def _replies(
    requests: Sequence[Request], coordinator: SiteChannel, releases: Releases
) -> list[Any]:
    match requests[0]:
        case Receive((kind,), limit, True):
            return [encode(coordinator.receive_own(kind, limit))] * len(requests)
        case Receive(kinds, limit):
            return [encode(coordinator.receive(*kinds, limit=limit))] * len(requests)
        case CommonKey():
            return [coordinator.common_key()] * len(requests)
        case HiddenTotal():
            parts = _added([cast(HiddenTotal, request).parts for request in requests])
            return [coordinator.hidden_total(*parts)] * len(requests)
        case Conclude(message):
            coordinator.conclude(message)
        case Consult(method, arguments):
            return [getattr(releases, method)(*arguments)] * len(requests)
        case Anywhere():
            return [np.any([cast(Anywhere, r).flags for r in requests], axis=0)] * len(requests)
        case Together():  # the first shard gets all the rows, and the others none
            by_shard = [cast(Together, request).arrays for request in requests]
            arrays = [np.concatenate(pieces) for pieces in zip(*by_shard, strict=True)]
            return [arrays] + [[array[:0] for array in arrays]] * (len(requests) - 1)
    return [None] * len(requests)


class _Lost(Exception):
    pass


class _Replica:
    """A shard on one worker. It starts to load at once."""

    def __init__(self, cluster: Cluster, address: str, group: Group, plan: ReadPlan) -> None:
        from distributed import Actor

        self._client, self.address = cluster.client, address
        cluster.assign(address)
        (parts,) = inputs(self._client, [group], workers=[address], allow_other_workers=True)
        self._future = self._client.submit(
            WorkerShard, parts, plan, actor=True, workers=[address], pure=False
        )
        with self._client.as_current():  # or the actor would bind to the default client
            self._actor = Actor(WorkerShard, address, self._future.key)
        self._summary: ShardSummary | Failure | None = None

    def summary(self) -> ShardSummary | Failure:
        from distributed import KilledWorker

        if self._summary is None:
            error = self._while_alive(self._future.exception)
            # Dask reports a lost actor as a plain RuntimeError, so only its text tells.
            if error and not isinstance(error, KilledWorker) and "Actor was lost" not in str(error):
                raise error  # from the tasks that make the frame
            self._summary = self.wait(self.call("summary"))
        return self._summary

    def call(self, method: str, *arguments: Any) -> Any:
        """Starts the call. None if the shard is already lost."""
        if self._future.status != "finished" or self._client.status != "running":
            return None
        try:
            return getattr(self._actor, method)(*arguments)
        except RuntimeError:  # it has been lost since
            return None

    def wait(self, call: Any) -> Any:
        if call is None:
            raise _Lost
        return self._while_alive(call.result, "finished")

    def _while_alive(self, result: Callable[[float], Any], status: str | None = None) -> Any:
        """Left to itself, Dask would go on dialling a dead worker, or waiting for its return."""
        with suppress(OSError, CancelledError):
            while self._client.status == "running":
                with suppress(TimeoutError):
                    return result(_POLL_SECONDS)
                is_there = self.address in self._client.nthreads()
                if not is_there or status not in (None, self._future.status):
                    break
        raise _Lost


class RemoteShard:
    """The site's handle on a shard. It outlasts jobs, and workers."""

    def __init__(self, cluster: Cluster, address: str, group: Group, plan: ReadPlan) -> None:
        self._cluster, self._group, self._plan = cluster, group, plan
        self._replica = _Replica(cluster, address, group, plan)
        self._summary: ShardSummary | None = None
        self._lock = threading.Lock()  # jobs may run side by side

    def summary(self) -> ShardSummary:
        """Waits for the rows to load."""
        return self.with_retries(lambda replica: replica.summary())

    def with_retries(self, step: Callable[[_Replica], Result | Failure]) -> Result:
        """Take the step, on a new replica each time that one is lost."""
        for _ in range(_MOST_TRIES):
            replica = self._replica
            try:
                self._check_rows(self._unless_failed(replica.summary()))
                return self._unless_failed(step(replica))
            except _Lost:
                self._replace(replica)
        raise ClusterError(
            "The site's Dask workers keep being lost, perhaps for want of memory.",
            private=f"Each held {self._group.description}. Add workers or memory.",
        )

    def _replace(self, lost: _Replica) -> None:
        with self._lock:
            if self._replica is lost:
                # The scheduler may not yet know of the loss.
                address = min(self._cluster.workers(), key=lambda other: other == lost.address)
                log.warning("Lost the Dask worker %s. Rebuilding at %s.", lost.address, address)
                self._replica = _Replica(self._cluster, address, self._group, self._plan)

    def _check_rows(self, summary: ShardSummary) -> None:
        self._summary = self._summary or summary
        if summary is not self._summary and summary != self._summary:
            raise DataError(
                "A Dask worker was lost, and its rows were not the same when read again.",
                private=f"See that nothing changes {self._group.description}, and that any "
                "sampling has a seed.",
            )

    def _unless_failed(self, result: Result | Failure) -> Result:
        if isinstance(result, Failure):
            raise result.error(self._group.description)
        return result


def call_each(
    shards: Sequence[RemoteShard], function: Callable[..., Any], arguments: tuple[Any, ...]
) -> list[Any]:
    """`function(rows, *arguments)` on every shard, in parallel."""

    def call(shard: RemoteShard) -> Any:
        return shard.with_retries(
            lambda replica: replica.wait(replica.call("apply", function, arguments))
        )

    with ThreadPoolExecutor(len(shards)) as pool:
        return list(pool.map(call, shards))


class ShardSession:
    """A shard in one job. It keeps every reply, so that a new replica can catch up."""

    def __init__(self, shard: RemoteShard, shard_job: ShardJob) -> None:
        self._shard, self._shard_job = shard, shard_job
        self._replies: list[Any] = []
        shard.with_retries(self._begin)

    def reply(self, reply: Any) -> None:
        """Sets the shard going, and does not wait for it."""
        self._replies.append(reply)
        self._call = self._replica.call("advance", self._shard_job.token, reply)

    def turn(self) -> Turn:
        def wait(replica: _Replica) -> Turn | Failure:
            if replica is not self._replica:
                self._begin(replica)
            return replica.wait(self._call)

        return self._shard.with_retries(wait)

    def end(self) -> None:
        self._replica.call("end", self._shard_job.token)

    def _begin(self, replica: _Replica) -> None:
        self._replica, self._call = (
            replica,
            replica.call("begin", self._shard_job, tuple(self._replies)),
        )
