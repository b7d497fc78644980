"""A shard's stand-in for the site's channel, and what it hands to the site's process.

A shard runs until it needs something that only the site has. That is a turn: all that it has said
since the last, and its request. Given the same replies, a shard takes the same turns again.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from hedgerow.disclosure.scope import Scope
from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import M, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Message, decode
from hedgerow.federation.secure_sum import Form, Reals
from hedgerow.federation.wire import USUAL_LIMIT

_TURN_BYTES = 1 << 25  # a forest's level can have more sums than should be held at once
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
            return cls(type(error), error.public, str(error).removeprefix(error.public).strip())
        return cls(None, "", "".join(traceback.format_exception(error)))

    def error(self, where: str) -> Exception:
        if self.kind is None:
            return RuntimeError(f"A Dask worker failed on {where}.\n{self.private}")
        return self.kind(self.public, private=f"{self.private} (Found in {where}.)".strip())


Request = Receive | CommonKey | HiddenTotal | Conclude | Anywhere | Together | Pause | Finished


class Turn(NamedTuple):
    said: list[Message | Contribution]
    request: Request


class Part(NamedTuple):
    """A shard's part in one job."""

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


class Dismissed(BaseException):
    """Unwinds a shard's thread when its job is over."""


class ShardChannel(SiteChannel):
    """It has no wire and no key, so a protocol that needs more than sums cannot run on it."""

    def __init__(self, part: Part) -> None:
        self.name, self.names, self._is_first = part.site, part.sites, part.is_first
        self.floor, self.coordinates, self.notes = part.floor, part.coordinates, []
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
        return [its if isinstance(its, list) else np.array(its) for its in totals]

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

    def finish(self, result: Any) -> None:
        self.turns.put(Turn(self._said, Finished(result if self._is_first else None, self.notes)))

    def dismiss(self) -> None:
        self.replies.put(Dismissed)
        self.turns.put(Failure(HedgerowError, "The job is over.", ""))  # for whoever waits

    def _ask(self, request: Request) -> Any:
        self.turns.put(Turn(self._said, request))
        self._said, self._n_bytes = [], 0
        if (reply := self.replies.get()) is Dismissed:
            raise Dismissed
        return reply


def _copies(parts: Sequence[tuple[Form, Any]]) -> Contribution:
    """The protocol may use its arrays again before the turn ends."""
    return [(form, list(its) if isinstance(form, Reals) else np.array(its)) for form, its in parts]
