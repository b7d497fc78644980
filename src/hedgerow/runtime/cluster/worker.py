"""What lives on a Dask worker: a shard's rows, and a thread for each job on them."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from hedgerow.data.deriving import read_study
from hedgerow.data.fingerprint import fingerprints, mix_each
from hedgerow.data.preparation import Preparation
from hedgerow.data.reading.folders import Folder
from hedgerow.data.source import Source
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Kind, Table, Unreadable
from hedgerow.federation.job import Job
from hedgerow.federation.messages import decode
from hedgerow.runtime.cluster.partitions import read_group
from hedgerow.runtime.cluster.turns import Dismissed, Failure, Part, ShardChannel, Turn
from hedgerow.runtime.protocols import AnyJob, serve_rows
from hedgerow.runtime.vault import MemoryVault


class Reading(NamedTuple):
    """How every shard of a table is to be read."""

    preparation: Preparation
    study: Study | None
    as_text: tuple[str, ...]
    declarations: Source  # of no table

    def read(self, source: object) -> Table:
        read = partial(self.preparation.read, self.declarations.of(source))
        return read_study(self.study, read, self.as_text) if self.study else read(self.as_text)


class Outline(NamedTuple):
    """All that the site's process knows of a shard's rows."""

    columns: dict[str, Kind | Unreadable]
    n_rows: int
    checksum: int  # to notice if a rebuilt shard has other rows
    replaced: Mapping[str, str]  # as in `Known`

    @classmethod
    def of(cls, table: Table | None) -> "Outline":
        if table is None:
            return cls({}, 0, 0, {})
        stored = {name: table.stored(name) for name in table.names}
        kinds = {name: its.kind for name, its in stored.items() if isinstance(its, Column)}
        columns = {n: its.kind if isinstance(its, Column) else its for n, its in stored.items()}
        checksum = int(mix_each(fingerprints(table, list(kinds))).sum())
        return cls(columns, table.n_rows, checksum, table.known.replaced)


class WorkerShard:
    """A Dask actor. Errors are returned, not raised: they must not pass for a lost worker."""

    def __init__(self, parts: Folder | list[Any], reading: Reading) -> None:
        self._channels: dict[str, ShardChannel] = {}
        weakref.finalize(self, _dismiss_all, self._channels)  # if the site has gone
        self._outline: Outline | Failure
        try:
            self._table = read_group(parts, reading.read)
            self._outline = Outline.of(self._table)
        except Exception as error:
            self._outline = Failure.of(error)

    async def outline(self) -> Outline | Failure:
        return self._outline

    async def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return await asyncio.to_thread(function, self._table, *arguments)
        except Exception as error:
            return Failure.of(error)

    async def begin(self, part: Part, replies: Sequence[Any]) -> Turn | Failure:
        """The turn that follows these replies, which a lost shard may already have had."""
        channel = self._channels[part.token] = ShardChannel(part)
        threading.Thread(target=_serve, args=(part, self._table, channel), daemon=True).start()
        turn = await asyncio.to_thread(channel.turns.get)
        for reply in replies:
            if isinstance(turn, Turn):
                turn = await _next_turn(channel, reply)
        return turn

    async def advance(self, token: str, reply: Any) -> Turn | Failure:
        return await _next_turn(self._channels[token], reply)

    async def end(self, token: str) -> None:
        if channel := self._channels.pop(token, None):
            channel.dismiss()


async def _next_turn(channel: ShardChannel, reply: Any) -> Turn | Failure:
    channel.replies.put(reply)
    return await asyncio.to_thread(channel.turns.get)


def _serve(part: Part, table: Table, channel: ShardChannel) -> None:
    try:
        job: Job = decode(part.job, AnyJob)
        terms = part.scope, part.secret, part.first_row
        channel.finish(serve_rows(job, table, channel, MemoryVault(), *terms))
    except Dismissed:
        pass
    except Exception as error:
        channel.turns.put(Failure.of(error))


def _dismiss_all(channels: dict[str, ShardChannel]) -> None:
    for channel in channels.values():
        channel.dismiss()
