"""What lives on a Dask worker: a shard's rows, and a thread for each job on them.

A job's thread runs until it needs something that only the site has. That is a turn: all that it has
said since the last, and its request. Given the same replies, a shard takes the same turns again, so
a lost one can be replayed.
"""

import asyncio
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from hedgerow.data.deriving import read_study
from hedgerow.data.fingerprint import fingerprints, mix_each
from hedgerow.data.preparation import Preparation
from hedgerow.data.reading.parquet import Folder
from hedgerow.data.source import Source
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Kind, Table, Unreadable
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import M, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Job
from hedgerow.federation.messages import Message, decode
from hedgerow.federation.secure_sum import Form, Reals
from hedgerow.federation.wire import USUAL_LIMIT
from hedgerow.runtime.cluster.connection import read_group
from hedgerow.runtime.messages import serve_rows
from hedgerow.runtime.registry import AnyJob
from hedgerow.runtime.storage import MemoryStorage

_TURN_BYTES = 1 << 25  # a forest's level can have more sums than should be held at once
_SITES_OWN = ("formula_terms", "parameters_left", "count_parameters")  # they outlast a job
Contribution = list[tuple[Form, Any]]


@dataclass(frozen=True)
class Receive:
    kinds: tuple[type[Message], ...]
    limit: int
    is_own: bool = False


@dataclass(frozen=True)
class CommonKey:
    pass


@dataclass(frozen=True)
class HiddenTotal:
    parts: Contribution


@dataclass(frozen=True)
class Conclude:
    message: Message  # the same from every shard


@dataclass(frozen=True)
class Anywhere:
    flags: Any


@dataclass(frozen=True)
class Together:
    arrays: tuple[Any, ...]


@dataclass(frozen=True)
class Consult:
    """A call on the site's record of releases, which is made once for all the shards."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Pause:
    pass


@dataclass(frozen=True)
class Finished:
    result: Any  # from the first shard only, since all have the same
    notes: list[str]


@dataclass(frozen=True)
class Failure:
    """An error on a worker, with its public and private parts kept apart."""

    kind: type[HedgerowError] | None  # None if it was unexpected
    public: str
    private: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, HedgerowError):
            return cls(type(error), error.public, error.private)
        return cls(None, "", "".join(traceback.format_exception(error)))

    def error(self, where: str) -> Exception:
        if self.kind is None:
            return RuntimeError(f"A Dask worker failed on {where}.\n{self.private}")
        return self.kind(self.public, private=f"{self.private} (Found in {where}.)".strip())


Request = (
    Receive | CommonKey | HiddenTotal | Conclude | Anywhere | Together | Consult | Pause | Finished
)


class Turn(NamedTuple):
    said: list[Message | Contribution]
    request: Request


class ShardJob(NamedTuple):
    """What a shard needs to take part in one job."""

    token: str
    job: bytes
    site: str
    sites: list[str]
    is_first: bool
    first_row: int  # in the site's whole table
    floor: Floor
    coordinates: bool
    scope: Scope
    secret: bytes  # keys the site's draws of rows


class Cancelled(BaseException):
    """Unwinds a shard's thread when its job is over."""


class ShardChannel(SiteChannel):
    """A shard's stand-in for the site's channel. It has no wire and no key, so a protocol that
    needs more than sums cannot run on it."""

    def __init__(self, shard_job: ShardJob) -> None:
        self.name, self.names, self._is_first = shard_job.site, shard_job.sites, shard_job.is_first
        self.floor, self.coordinates, self.notes = shard_job.floor, shard_job.coordinates, []
        self.turns: SimpleQueue[Turn | Failure] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()
        self._said: list[Message | Contribution] = []
        self._n_bytes = 0

    def send(self, message: Message) -> None:
        self._said.append(message)

    def receive(self, *kinds: type[M], limit: int = USUAL_LIMIT) -> M:
        return decode(self._ask(Receive(kinds, limit)), *kinds)

    def receive_own(self, kind: type[M], limit: int = USUAL_LIMIT) -> M:
        return decode(self._ask(Receive((kind,), limit, is_own=True)), kind)

    def contribute(self, *parts: tuple[Form, Any]) -> None:
        self._said.append(_copies(parts))
        self._n_bytes += sum(form.n_bytes for form, _ in parts)
        if self._n_bytes > _TURN_BYTES:
            self._ask(Pause())

    def hidden_total(self, *parts: tuple[Form, Any]) -> list[Any]:
        totals = self._ask(HiddenTotal(_copies(parts)))
        return [total if isinstance(total, list) else np.array(total) for total in totals]

    def conclude(self, message: Message) -> None:
        self._ask(Conclude(message))

    def once(self, values: Any) -> Any:
        return values if self._is_first else np.zeros_like(values)

    def anywhere(self, flags: Any) -> Any:
        return self._ask(Anywhere(flags))

    def together(self, *arrays: Any) -> tuple[Any, ...]:
        return tuple(map(np.array, self._ask(Together(arrays))))  # kernels need writable ones

    def common_key(self) -> bytes:
        return bytes(self._ask(CommonKey()))

    def consult(self, method: str, *arguments: Any) -> Any:
        return self._ask(Consult(method, arguments))

    def finish(self, result: Any) -> None:
        self.turns.put(Turn(self._said, Finished(result if self._is_first else None, self.notes)))

    def cancel(self) -> None:
        self.replies.put(Cancelled)
        self.turns.put(Failure(HedgerowError, "The job is over.", ""))  # for whoever waits

    def _ask(self, request: Request) -> Any:
        self.turns.put(Turn(self._said, request))
        self._said, self._n_bytes = [], 0
        if (reply := self.replies.get()) is Cancelled:
            raise Cancelled
        return reply


def _copies(parts: Sequence[tuple[Form, Any]]) -> Contribution:
    """Copied, since the protocol may use its arrays again before the turn ends."""
    return [(form, list(own) if isinstance(form, Reals) else np.array(own)) for form, own in parts]


class ReadPlan(NamedTuple):
    """How every shard of a table is to be read."""

    preparation: Preparation
    study: Study | None
    as_text: tuple[str, ...]
    declarations: Source  # of no table

    def read(self, source: object) -> Table:
        read = partial(self.preparation.read, self.declarations.of(source))
        return read_study(self.study, read, self.as_text) if self.study else read(self.as_text)


class ShardSummary(NamedTuple):
    """All that the site's process knows of a shard's rows."""

    columns: dict[str, Kind | Unreadable]
    n_rows: int
    checksum: int  # to notice if a rebuilt shard has other rows
    replaced: Mapping[str, str]  # as in `Known`

    @classmethod
    def of(cls, table: Table | None) -> "ShardSummary":
        if table is None:
            return cls({}, 0, 0, {})
        stored = {name: table.stored(name) for name in table.names}
        kinds = {name: c.kind for name, c in stored.items() if isinstance(c, Column)}
        columns = {n: c.kind if isinstance(c, Column) else c for n, c in stored.items()}
        checksum = int(mix_each(fingerprints(table, list(kinds))).sum())
        return cls(columns, table.n_rows, checksum, table.metadata.replaced)


class WorkerShard:
    """A Dask actor. Errors are returned, not raised: they must not pass for a lost worker."""

    def __init__(self, parts: Folder | list[Any], plan: ReadPlan) -> None:
        self._channels: dict[str, ShardChannel] = {}
        weakref.finalize(self, _cancel_all, self._channels)  # if the site has gone
        self._summary: ShardSummary | Failure
        try:
            self._table = read_group(parts, plan.read)
            self._summary = ShardSummary.of(self._table)
        except Exception as error:
            self._summary = Failure.of(error)

    async def summary(self) -> ShardSummary | Failure:
        return self._summary

    async def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return await asyncio.to_thread(function, self._table, *arguments)
        except Exception as error:
            return Failure.of(error)

    async def begin(self, shard_job: ShardJob, replies: Sequence[Any]) -> Turn | Failure:
        """The turn that follows these replies, which a lost shard may already have had."""
        channel = self._channels[shard_job.token] = ShardChannel(shard_job)
        threading.Thread(target=_serve, args=(shard_job, self._table, channel), daemon=True).start()
        turn = await asyncio.to_thread(channel.turns.get)
        for reply in replies:
            if isinstance(turn, Turn):
                turn = await _next_turn(channel, reply)
        return turn

    async def advance(self, token: str, reply: Any) -> Turn | Failure:
        return await _next_turn(self._channels[token], reply)

    async def end(self, token: str) -> None:
        if channel := self._channels.pop(token, None):
            channel.cancel()


async def _next_turn(channel: ShardChannel, reply: Any) -> Turn | Failure:
    channel.replies.put(reply)
    return await asyncio.to_thread(channel.turns.get)


def _serve(shard_job: ShardJob, table: Table, channel: ShardChannel) -> None:
    try:
        job: Job = decode(shard_job.job, AnyJob)
        terms = shard_job.scope, shard_job.secret, shard_job.first_row
        vault = MemoryStorage()
        for method in _SITES_OWN:
            setattr(vault.releases, method, partial(channel.consult, method))
        channel.finish(serve_rows(job, table, channel, vault, *terms))
    except Cancelled:
        pass
    except Exception as error:
        channel.turns.put(Failure.of(error))


def _cancel_all(channels: dict[str, ShardChannel]) -> None:
    for channel in channels.values():
        channel.cancel()
