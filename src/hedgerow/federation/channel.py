"""The coordinator's side of the channel and a site's: all that a protocol may do.

The network is a star. Sites reach each other only through the coordinator, end-to-end encrypted.
The two sides' methods pair up:

    coordinator                         site
    broadcast, tell                     receive, receive_own
    gather, hear                        send
    total                               contribute       the coordinator learns a sum
    carry_hidden_total                  hidden_total     only the sites learn a sum
    conclusion                          any number of hidden totals, and then conclude
    relay, forward                      exchange, announce
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from hedgerow.crypto.aead import AeadChannel
from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.errors import ProtocolError
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Message, decode, encode, require
from hedgerow.federation.secure_sum import Form, MaskedSum, Masks, form_of
from hedgerow.federation.wire import MAX_MESSAGE_BYTES, USUAL_LIMIT, Pipe, Wire

Content = TypeVar("Content")
# A "total" is the list of a secure sum's decoded parts. A "key" is one that all sites share.
# "own" is a name, and something that the party has worked out for itself.
Step = Literal["sent", "received", "total", "key", "own"]
M = TypeVar("M", bound=Message)
_MOST_HIDDEN_SUMS = 10_000  # before one conclusion
_OVERHEAD = 1 << 16  # room for framing, or for an Abort, in a message of known size


class Event(NamedTuple):
    """One step of a party's view, as its channel reports it to an observer."""

    step: Step
    content: Any
    peer: str | None = None  # the site at the other end, unless it is all of them or none


Observer = Callable[[Event], None]


class View(list[Event]):
    """An observer that records a party's view of a run, for audits and privacy tests."""

    def __call__(self, event: Event) -> None:
        self.append(event._replace(content=_copied(event.content)))

    def messages(self, kind: type[Content]) -> list[Content]:
        """Those of one kind, sent or received."""
        return [event.content for event in self if isinstance(event.content, kind)]

    def totals(self) -> list[list[Any]]:
        return [event.content for event in self if event.step == "total"]


def _copied(content: Any) -> Any:
    """Protocols reuse their arrays. Ciphertexts cannot be copied, and are never written to."""
    try:
        return copy.deepcopy(content)
    except TypeError:
        return content


class Relayed(Message):
    """Encrypted site-to-site messages: by addressee on the way in, by sender on the way out."""

    boxes: dict[str, memoryview]


class Announced(Message):
    """An encrypted message from one site to all the others."""

    box: memoryview


class HiddenSum(MaskedSum):
    """A contribution or a total under one more mask, which only the sites can remove."""


class _Channel:
    floor = Floor()  # until the handshake has settled it

    def __init__(self, observer: Observer | None) -> None:
        self.notes: list[str] = []  # for the user, on what disclosure control has changed
        self._observer = observer

    def _observe(self, step: Step, content: Any, peer: str | None = None) -> None:
        if self._observer is not None:
            self._observer(Event(step, content, peer))


class CoordinatorChannel(_Channel):
    def __init__(self, pipes: Mapping[str, Pipe], observer: Observer | None = None) -> None:
        super().__init__(observer)
        self.wires = {name: Wire(pipe, f"Site {name!r}", name) for name, pipe in pipes.items()}
        self.names = list(pipes)
        self.rounds = 0
        self._asked = False

    @property
    def bytes_sent(self) -> int:
        """By all parties. A message between sites counts once, though it travels twice."""
        passed_on = (Relayed.__name__, Announced.__name__)
        return sum(
            counts["bytes"]
            for wire in self.wires.values()
            for log in (wire.received, {k: t for k, t in wire.sent.items() if k not in passed_on})
            for counts in log.values()
        )

    def broadcast(self, message: Message) -> None:
        """Instruct all sites alike. Their masks cancel only if they all heard the same."""
        self._observe("sent", message)
        self._asked = True
        for wire in self.wires.values():
            wire.send(message)

    def tell(self, name: str, message: Message) -> None:
        """Send to one site, which reads it with `receive_own`."""
        self._observe("sent", message, name)
        self._asked = True
        self.wires[name].send(message)

    def hear(self, name: str, kind: type[M], limit: int = USUAL_LIMIT) -> M:
        return self._hear(name, (kind,), limit)

    def gather(self, kind: type[M], limit: int = USUAL_LIMIT) -> dict[str, M]:
        return {name: self.hear(name, kind, limit) for name in self.names}

    def total(self, *forms: Form) -> list[Any]:
        """The totals of what every site passed to `contribute` in these forms."""
        sums = self.gather(MaskedSum, _OVERHEAD + sum(form.n_bytes for form in forms))
        totals = _added(forms, sums)
        self._observe("total", totals)
        return totals

    def carry_hidden_total(self) -> None:
        """Carry one `hidden_total` among the sites."""
        self._return_total(self.gather(HiddenSum, MAX_MESSAGE_BYTES))

    def conclusion(self, *kinds: type[M]) -> M:
        """Carry hidden totals until the sites `conclude`, and return what they all say."""
        for _ in range(_MOST_HIDDEN_SUMS):
            heard = {n: self._hear(n, (HiddenSum, *kinds), MAX_MESSAGE_BYTES) for n in self.names}
            if all(isinstance(message, HiddenSum) for message in heard.values()):
                self._return_total(heard)
                continue
            first, *others = map(encode, heard.values())
            require(
                all(other == first for other in others), "the sites came to different conclusions"
            )
            return heard[self.names[0]]
        raise ProtocolError("The sites have taken more sums than any conclusion needs.")

    def relay(self, limit: int = USUAL_LIMIT) -> None:
        """Carry one `exchange` among the sites."""
        posted = self.gather(Relayed, limit)
        for name in self.names:
            boxes = {sender: p.boxes[name] for sender, p in posted.items() if name in p.boxes}
            self.tell(name, Relayed(boxes))

    def forward(self) -> None:
        """Carry one `announce` among the sites."""
        for sender, announced in self.gather(Announced, MAX_MESSAGE_BYTES).items():
            for name in self.names:
                if name != sender:
                    self.tell(name, announced)

    def _hear(self, name: str, kinds: tuple[type[Message], ...], limit: int) -> Any:
        self.rounds += self._asked
        self._asked = False
        message = self.wires[name].receive(kinds, limit)[0]
        self._observe("received", message, name)
        return message

    def _return_total(self, sums: Mapping[str, HiddenSum]) -> None:
        forms = [form_of(planes) for planes in sums[self.names[0]].parts]
        totals = zip(forms, _added(forms, sums), strict=True)
        self.broadcast(HiddenSum([form.mask(total, [], 1) for form, total in totals]))


def _added(forms: Sequence[Form], sums: Mapping[str, MaskedSum]) -> list[Any]:
    for name, masked in sums.items():
        try:
            _check(forms, masked)
        except ProtocolError as error:
            raise ProtocolError(f"Site {name!r}: {error}") from None
    return [form.add([share.parts[i] for share in sums.values()]) for i, form in enumerate(forms)]


def _check(forms: Sequence[Form], masked: MaskedSum) -> None:
    require(len(masked.parts) == len(forms), "a sum has the wrong number of parts")
    for form, planes in zip(forms, masked.parts, strict=True):
        form.check(planes)


class SiteChannel(_Channel):
    """Can only `send` and `receive` until the handshake has filled in its keys."""

    coordinates = False  # whether this site's owner is also the coordinator
    takes_repeats = False  # whether its policy consents to a label holder's repeated ids

    def __init__(self, pipe: Pipe, name: str, observer: Observer | None = None) -> None:
        super().__init__(observer)
        self.wire = Wire(pipe, "The coordinator")
        self.name = name
        self.names = [name]
        self.masks: Masks = []
        self.pair_secret: Callable[[str], bytes]
        self.sites_secret: bytes
        self._transcript = hashlib.sha256()
        self._draws = 0
        self._links: dict[tuple[str, str], AeadChannel] = {}
        self._deferred: list[tuple[Sequence[tuple[Form, Any]], Callable[..., None]]] = []
        self._on_sending: dict[type[Message], Callable[[], None]] = {}

    @property
    def heard(self) -> bytes:
        """A hash of every broadcast so far."""
        return self._transcript.digest()

    def send(self, message: Message) -> None:
        """Tell the coordinator something in the clear."""
        self._observe("sent", message)
        self.wire.send(message)
        if action := self._on_sending.pop(type(message), None):
            action()

    def receive(self, *kinds: type[M], limit: int = USUAL_LIMIT) -> M:
        """Read a broadcast."""
        message, body = self.wire.receive(kinds, limit)
        self._transcript.update(body)
        self._observe("received", message)
        return message

    def receive_own(self, kind: type[M], limit: int = USUAL_LIMIT) -> M:
        """Read a message meant for this site alone."""
        message = self.wire.receive((kind,), limit)[0]
        self._observe("received", message)
        return message

    def contribute(self, *parts: tuple[Form, Any]) -> None:
        """Add values to a secure sum."""
        self.send(MaskedSum(self._masked(parts)))

    def hidden_total(self, *parts: tuple[Form, Any]) -> list[Any]:
        """A secure sum whose totals the sites learn, and the coordinator does not.

        The first site adds a one-time pad that all sites know, and each removes it from the total.
        The coordinator is in `carry_hidden_total` or `conclusion`.
        """
        deferred, self._deferred, n_own = self._deferred, [], len(parts)
        parts += tuple(part for more, _ in deferred for part in more)
        key, forms = self.common_key(), [form for form, _ in parts]
        pad = [(1, Keystream(key))] if self.name == self.names[0] else []
        self.send(HiddenSum(self._masked(parts, pad)))
        padded = self.receive(HiddenSum, limit=_OVERHEAD + sum(form.n_bytes for form in forms))
        _check(forms, padded)
        unpad = [(-1, Keystream(key))]
        totals = [
            form.add([planes, form.mask(form.zeros(), unpad, 1)])
            for form, planes in zip(forms, padded.parts, strict=True)
        ]
        self._observe("total", totals)
        for more, then in deferred:
            then(*(totals.pop(n_own) for _ in more))
        return totals

    def defer(
        self,
        parts: Sequence[tuple[Form, Any]],
        then: Callable[..., None],
        after: type[Message] | None = None,
    ) -> None:
        """A `hidden_total` with no round trip of its own. It joins the next one, or the next
        `after` this site has sent such a message. `then` gets its totals, and may raise."""
        if after:
            self._on_sending[after] = lambda: self.defer(parts, then)
        else:
            self._deferred.append((parts, then))

    def flush(self) -> None:
        """Take the hidden totals that found no other to join."""
        while self._deferred:
            self.hidden_total()

    def conclude(self, message: Message) -> None:
        """Tell the coordinator what all sites have worked out from their hidden totals."""
        self.send(message)

    def once(self, values: Any) -> Any:
        """Marks values that count once for a site, even if it works in several shards."""
        return values

    def anywhere(self, flags: Any) -> Any:
        """Marks flags that hold for the whole site if they hold in any of its shards."""
        return flags

    def together(self, *arrays: Any) -> tuple[Any, ...]:
        """Marks rows that must meet in one of the site's shards, as for counting pairs of them."""
        return arrays

    def common_key(self) -> bytes:
        """A fresh key that every site gets at this step, and the coordinator does not."""
        key = derive(self.sites_secret, "common", self._fresh_context())
        self._observe("key", key)
        return key

    def exchange(
        self,
        outgoing: Mapping[str, Message],
        kind: type[M],
        senders: Iterable[str],
        limit: int = USUAL_LIMIT,
    ) -> dict[str, M]:
        """Swap end-to-end encrypted messages with other sites, while the coordinator relays."""
        boxes = {
            peer: self._link(self.name, peer).seal(encode(message))
            for peer, message in outgoing.items()
        }
        self.send(Relayed(boxes))
        incoming = self.receive_own(Relayed, limit).boxes
        require(set(incoming) == set(senders), "relayed messages came from the wrong sites")
        return {
            peer: self._opened(peer, self._link(peer, self.name).open(box), kind)
            for peer, box in incoming.items()
        }

    def announce(self, message: M) -> dict[str, M]:
        """Every site sends one message to all the others, under a key that only sites have."""
        key = self.common_key()
        links = {name: AeadChannel(derive(key, "announce", name.encode())) for name in self.names}
        self.send(Announced(links.pop(self.name).seal(encode(message))))
        return {
            peer: self._opened(
                peer,
                link.open(self.receive_own(Announced, MAX_MESSAGE_BYTES).box),
                type(message),
            )
            for peer, link in links.items()
        }

    def _opened(self, peer: str, body: memoryview, kind: type[M]) -> M:
        message = decode(body, kind)
        self._observe("received", message, peer)
        return message

    def _masked(self, parts: Sequence[tuple[Form, Any]], pad: Masks = ()) -> list[list[Any]]:
        context = self._fresh_context()
        for _, stream in self.masks:
            stream.jump(context)
        return [form.mask(values, [*self.masks, *pad], len(self.names)) for form, values in parts]

    def _fresh_context(self) -> bytes:
        self._draws += 1
        return hashlib.sha256(self.heard + self._draws.to_bytes(8, "little")).digest()

    def _link(self, sender: str, addressee: str) -> AeadChannel:
        if (sender, addressee) not in self._links:
            secret = self.pair_secret(addressee if sender == self.name else sender)
            self._links[sender, addressee] = AeadChannel(derive(secret, "relay", sender.encode()))
        return self._links[sender, addressee]
