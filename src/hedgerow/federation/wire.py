"""A transport's pipe between two parties, and the numbered, metered messages on it."""

from contextlib import suppress
from typing import Any, Protocol

import msgspec

from hedgerow.errors import (
    ConnectionLostError,
    DataError,
    HedgerowError,
    PolicyError,
    ProtocolError,
    RemoteError,
    RemotePolicyError,
)
from hedgerow.federation.messages import Abort, Message, decode, encode
from hedgerow.native import keep_freed_memory

PROTOCOL_VERSION = 5
MAX_MESSAGE_BYTES = 1 << 30
USUAL_LIMIT = 1 << 26  # for messages whose size the receiver cannot work out beforehand
Traffic = dict[str, dict[str, int]]  # kind of message -> {"messages": ..., "bytes": ...}
_Envelope = tuple[int, msgspec.Raw]
_ERRORS = {"data": DataError, "policy": RemotePolicyError, "other": RemoteError}


class Pipe(Protocol):
    """What a transport provides: whole messages in order, both ways. Both calls raise
    ConnectionLostError once the far end is gone."""

    def send(self, message: bytes) -> None: ...

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        """The next message. One of more than `limit` bytes may be refused unread."""


class Wire:
    """One party's end of a pipe. Sequence numbers stop replays, and traffic is counted by kind of
    message. `party` is how errors call the other end, and `name` is its name if it is a site."""

    def __init__(self, pipe: Pipe, party: str, name: str = "") -> None:
        keep_freed_memory()
        self.pipe = pipe
        self.party, self._name = party, name
        self.sent: Traffic = {}
        self.received: Traffic = {}
        self._next_out = self._next_in = 0

    def send(self, message: Message) -> None:
        data = encode((self._next_out, message))
        if len(data) > MAX_MESSAGE_BYTES:
            raise DataError(
                f"A message of {len(data):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}. "
                "Use fewer columns or bins, or a smaller depth."
            )
        try:
            self.pipe.send(data)
        except ConnectionLostError:
            # The other end may have said why it left, and that is the better error.
            with suppress(ProtocolError):
                self.receive((), USUAL_LIMIT)
            raise
        self._next_out += 1
        _count(self.sent, message, len(data))

    def sent_with(self, message: Message) -> Traffic:
        """What will have been sent once this message has."""
        traffic = {kind: dict(counts) for kind, counts in self.sent.items()}
        _count(traffic, message, len(encode((self._next_out, message))))
        return traffic

    def receive(self, kinds: tuple[type[Message], ...], limit: int) -> tuple[Any, msgspec.Raw]:
        """The next message, which must be one of `kinds`, and its encoded body.

        Raises ProtocolError for any other message, and the other end's error if it has aborted.
        """
        data = self.pipe.receive(min(limit, MAX_MESSAGE_BYTES))
        try:
            if len(data) > limit:
                raise ProtocolError(f"it has {len(data):,} bytes, and the limit is {limit:,}")
            number, body = decode(data, _Envelope)
            if number != self._next_in:
                raise ProtocolError(f"it is number {number}, replayed or out of turn")
            message = decode(body, Abort, *kinds)
        except ProtocolError as error:
            due = " or ".join(kind.__name__ for kind in kinds)
            raise ProtocolError(
                f"{self.party} sent a bad message when {due} was due: {error}"
            ) from None
        self._next_in += 1
        _count(self.received, message, len(data))
        if isinstance(message, Abort):
            reported = _ERRORS[message.cause](f"{self.party}: {printable(message.reason)}")
            reported.reported_by = self._name
            raise reported
        return message, body

    def abort(self, error: BaseException) -> None:
        """Tell the other end why the job is over, if it can still hear."""
        abort = Abort(public_reason(error))
        if isinstance(error, PolicyError):
            abort.cause = "policy"
        elif isinstance(error, DataError):
            abort.cause = "data"
        with suppress(HedgerowError):
            self.send(abort)


def public_reason(error: BaseException) -> str:
    """What others may know of an error. An unexpected one's text could quote a cell."""
    if isinstance(error, HedgerowError):
        return error.public
    return f"Stopped by {type(error).__name__}; the details are at that party's own terminal."


def _count(traffic: Traffic, message: Message, size: int) -> None:
    counts = traffic.setdefault(type(message).__name__, {"messages": 0, "bytes": 0})
    counts["messages"] += 1
    counts["bytes"] += size


def printable(text: str) -> str:
    """Another party's words must not be able to drive this terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text[:4000])
