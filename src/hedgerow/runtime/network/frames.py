"""Messages as frames, each of which is one gRPC message. No I/O.

A frame of exactly eight bytes is a signed little-endian integer: a signal if negative, else the
length of a message whose chunks follow. Any other frame is a chunk if one is due, else a whole
message. So the usual message travels as it is, and is never copied to make room for a header.
"""

from collections.abc import Callable, Iterator

from hedgerow.errors import ProtocolError

MAX_FRAME_BYTES = 1 << 21
_CONTROL_BYTES = 8


def control(number: int) -> bytes:
    return number.to_bytes(_CONTROL_BYTES, "little", signed=True)


WELCOME = control(-1)  # the coordinator admits a site
GOODBYE = control(-2)  # nothing follows, and nothing more will be read
PROBE = control(-3)  # asks for an ECHO
ECHO = control(-4)  # also sent unasked, by a party with nothing else to send


def split(message: bytes) -> Iterator[bytes]:
    if len(message) <= MAX_FRAME_BYTES and len(message) != _CONTROL_BYTES:
        yield message
        return
    yield control(len(message))
    for start in range(0, len(message), MAX_FRAME_BYTES):
        chunk = message[start : start + MAX_FRAME_BYTES]
        if len(chunk) == _CONTROL_BYTES:
            yield from (chunk[:1], chunk[1:])
        else:
            yield chunk


def join(next_frame: Callable[[], bytes], limit: int, party: str) -> bytes:
    """Read one message. One of more than `limit` bytes is refused at its first frame."""

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise ProtocolError(f"{party} sent {fault}.")

    first = next_frame()
    is_whole = len(first) != _CONTROL_BYTES
    size = len(first) if is_whole else int.from_bytes(first, "little", signed=True)
    if size > limit:
        raise ProtocolError(f"{party} sent a message of {size:,} bytes; the limit is {limit:,}.")
    if is_whole:
        return first
    require(size >= 0, "an unknown signal")
    chunks: list[bytes] = []
    missing = size
    while missing:
        chunk = next_frame()
        require(len(chunk) != _CONTROL_BYTES, "a new message before the last was complete")
        require(len(chunk) <= missing, "more bytes than it had announced")
        # Tiny chunks would take far more memory than the announced size.
        require(len(chunks) < size // MAX_FRAME_BYTES + 2, "a message in too many chunks")
        chunks.append(chunk)
        missing -= len(chunk)
    return b"".join(chunks)
