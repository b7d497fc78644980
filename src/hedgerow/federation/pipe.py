"""What a transport must provide: a two-way pipe of whole messages between two parties."""

from typing import Protocol

PROTOCOL_VERSION = 3
MAX_MESSAGE_BYTES = 1 << 30


class Pipe(Protocol):
    """Carries messages in order. Both calls raise ConnectionLostError once the far end is gone."""

    def send(self, message: bytes) -> None: ...

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        """The next message. One of more than `limit` bytes may be refused unread."""
