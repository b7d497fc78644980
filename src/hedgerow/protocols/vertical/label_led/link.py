"""The encrypted link between the label holder and each partner.

The coordinator only relays. It is usually the label holder's own process, but security does not
depend on that.
"""

from typing import Annotated, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.aead import AeadChannel
from hedgerow.crypto.keys import derive
from hedgerow.federation.channel import CoordinatorChannel, Relayed, SiteChannel
from hedgerow.federation.job import Hooks
from hedgerow.federation.messages import Message, decode, encode, expect, require
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.mpc.rings import unpack
from hedgerow.mpc.two_party import TwoPartyEngine

M = TypeVar("M", bound=Message)
Count = Annotated[int, msgspec.Meta(ge=0)]


class Fetch(Message):
    """To the coordinator: the label holder is ready for this partner's next message."""

    site: str


class Progress(Message):
    """To the coordinator, for the user."""

    done: Count
    goal: Count


class Link:
    """A site's end. The label holder can reach every partner, and a partner only the holder."""

    def __init__(self, coordinator: SiteChannel, holder: str) -> None:
        self.coordinator, self.holder = coordinator, holder
        self.is_holder = coordinator.name == holder
        self.partners = [name for name in coordinator.names if name != holder]
        self._channels: dict[tuple[str, str], AeadChannel] = {}

    def send(self, peer: str, message: Message) -> None:
        self.coordinator._observe("sent", message, peer)
        self.coordinator.send(Relayed({peer: self.seal(peer, message)}))

    def broadcast(self, message: Message) -> None:
        """From the label holder to every partner."""
        for partner in self.partners:
            self.send(partner, message)

    def receive(self, peer: str, *kinds: type[M]) -> M:
        if self.is_holder:
            self.coordinator.send(Fetch(peer))
        boxes = self.coordinator.receive_own(Relayed, MAX_MESSAGE_BYTES).boxes
        require(list(boxes) == [peer], "a relayed message came from the wrong site")
        return self.open(peer, boxes[peer], *kinds)

    def engine(self, partner: str | None = None) -> TwoPartyEngine:
        """Secret sharing between the label holder, as the leader, and this or its only partner."""
        peer = (partner or self.partners[0]) if self.is_holder else self.holder

        def swap(message: Message, kind: type[M]) -> M:
            self.send(peer, message)
            return self.receive(peer, kind)

        return TwoPartyEngine(self.coordinator, int(not self.is_holder), swap)

    def progress(self, done: int, total: int) -> None:
        self.coordinator.send(Progress(done, total))

    def seal(self, peer: str, message: Message) -> memoryview:
        return memoryview(self._channel(peer, self.coordinator.name).seal(encode(message)))

    def open(self, peer: str, ciphertext: memoryview, *kinds: type[M]) -> M:
        message = decode(self._channel(peer, peer).open(ciphertext), *kinds)
        self.coordinator._observe("received", message, peer)
        return message

    def _channel(self, peer: str, sender: str) -> AeadChannel:
        if (peer, sender) not in self._channels:
            key = derive(self.coordinator.pair_secret(peer), "line", sender.encode())
            self._channels[peer, sender] = AeadChannel(key)
        return self._channels[peer, sender]


def relay(sites: CoordinatorChannel, holder: str, hooks: Hooks, *last: type[M]) -> M:
    """The coordinator's side of `Link`, until the label holder sends a `last` message."""
    partners, wire = set(sites.names) - {holder}, sites.wires[holder]
    while True:
        message, _ = wire.receive((Relayed, Fetch, Progress, *last), MAX_MESSAGE_BYTES)
        match message:
            case Relayed(boxes):
                require(set(boxes) <= partners, "a message is for no partner")
                for partner, box in boxes.items():
                    sites.tell(partner, Relayed({holder: box}))
            case Fetch(partner):
                require(partner in partners, "a message is wanted from no partner")
                boxes = sites.hear(partner, Relayed, MAX_MESSAGE_BYTES).boxes
                require(list(boxes) == [holder], f"site {partner!r} wrote to another partner")
                wire.send(Relayed({partner: boxes[holder]}))
            case Progress(done, total):
                hooks.progress(done, total)
            case _:
                return message


def expect_bits(packed: NDArray[np.uint8], *shape: int) -> NDArray[np.bool_]:
    """Check and unpack received bits, which are packed along the last axis."""
    *outer, length = shape
    return unpack(expect(packed, np.uint8, *outer, -(-length // 8)), length).view(bool)
