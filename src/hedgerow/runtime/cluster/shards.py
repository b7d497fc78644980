"""The site's hold on a shard: calling it, noticing that its worker is lost, and rebuilding it."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from hedgerow.errors import DataError
from hedgerow.runtime.cluster.connection import Cluster, ClusterError
from hedgerow.runtime.cluster.partitions import Group, inputs
from hedgerow.runtime.cluster.turns import Failure, Part, Turn
from hedgerow.runtime.cluster.worker import Outline, Reading, WorkerShard

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_POLL_SECONDS = 0.5
_MOST_TRIES = 5  # at one step; a shard that is too large would kill every worker in turn


class _Lost(Exception):
    pass


class _Copy:
    """A shard on one worker. It starts to load at once."""

    def __init__(self, cluster: Cluster, address: str, group: Group, reading: Reading) -> None:
        from distributed import Actor

        self._client, self.address = cluster.client, address
        cluster.assign(address)
        (parts,) = inputs(self._client, [group], workers=[address], allow_other_workers=True)
        self._future = self._client.submit(
            WorkerShard, parts, reading, actor=True, workers=[address], pure=False
        )
        with self._client.as_current():  # or the actor would bind to the default client
            self._actor = Actor(WorkerShard, address, self._future.key)
        self._outline: Outline | Failure | None = None

    def outline(self) -> Outline | Failure:
        from distributed import KilledWorker

        if self._outline is None:
            error = self._patiently(self._future.exception)
            if error and not isinstance(error, KilledWorker) and "Actor was lost" not in str(error):
                raise error  # from the tasks that make the frame
            self._outline = self.wait(self.call("outline"))
        return self._outline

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
        return self._patiently(call.result, "finished")

    def _patiently(self, result: Callable[[float], Any], status: str | None = None) -> Any:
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
    """It outlasts jobs, and workers."""

    def __init__(self, cluster: Cluster, address: str, group: Group, reading: Reading) -> None:
        self._cluster, self._group, self._reading = cluster, group, reading
        self._copy = _Copy(cluster, address, group, reading)
        self._outline: Outline | None = None
        self._lock = threading.Lock()  # jobs may run side by side

    def outline(self) -> Outline:
        """Waits for the rows to load."""
        return self.persevere(lambda copy: copy.outline())

    def persevere(self, step: Callable[[_Copy], Result | Failure]) -> Result:
        """Take the step, on a new copy each time that one is lost."""
        for _ in range(_MOST_TRIES):
            copy = self._copy
            try:
                self._check_rows(self._unless_failed(copy.outline()))
                return self._unless_failed(step(copy))
            except _Lost:
                self._replace(copy)
        raise ClusterError(
            "The site's Dask workers keep being lost, perhaps for want of memory.",
            private=f"Each held {self._group.description}. Add workers or memory.",
        )

    def _replace(self, lost: _Copy) -> None:
        with self._lock:
            if self._copy is lost:
                # The scheduler may not yet know of the loss.
                address = min(self._cluster.workers(), key=lambda its: its == lost.address)
                log.warning("Lost the Dask worker %s. Rebuilding at %s.", lost.address, address)
                self._copy = _Copy(self._cluster, address, self._group, self._reading)

    def _check_rows(self, outline: Outline) -> None:
        self._outline = self._outline or outline
        if outline is not self._outline and outline != self._outline:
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
    """The shards work side by side."""

    def call(shard: RemoteShard) -> Any:
        return shard.persevere(lambda copy: copy.wait(copy.call("apply", function, arguments)))

    with ThreadPoolExecutor(len(shards)) as pool:
        return list(pool.map(call, shards))


class Player:
    """A shard in one job. It keeps every reply, so that a new copy can catch up."""

    def __init__(self, shard: RemoteShard, part: Part) -> None:
        self._shard, self._part = shard, part
        self._replies: list[Any] = []
        shard.persevere(self._begin)

    def reply(self, reply: Any) -> None:
        """Sets the shard going, and does not wait for it."""
        self._replies.append(reply)
        self._call = self._copy.call("advance", self._part.token, reply)

    def turn(self) -> Turn:
        def wait(copy: _Copy) -> Turn | Failure:
            if copy is not self._copy:
                self._begin(copy)
            return copy.wait(self._call)

        return self._shard.persevere(wait)

    def end(self) -> None:
        self._copy.call("end", self._part.token)

    def _begin(self, copy: _Copy) -> None:
        self._copy, self._call = copy, copy.call("begin", self._part, tuple(self._replies))
