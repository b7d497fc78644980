"""Private set intersection (PSI) of ids with no third party, over the `Link`.

The label holder and each partner evaluate an oblivious PRF at their ids. Its sender sends its
values, sorted, and its receiver compares them with its own. The label holder learns which of its
ids each partner has. A partner learns which of its ids every site has. Each learns how many ids the
other has. Under a floor, each pair first learns only whether it has enough ids in common, and goes
on only if so. docs/matching.md has the parameters and the argument.
"""

from __future__ import annotations

from typing import Annotated, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto import psi
from hedgerow.crypto.keys import derive
from hedgerow.data.ids import Ids
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.mpc.cardinality import Cardinality
from hedgerow.mpc.oprf import OprfReceiver, OprfSender
from hedgerow.mpc.rings import pack
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.alignment import (
    NO_FLOOR,
    Common,
    Overlap,
    Repeats,
    RowsPerId,
    require_common,
)
from hedgerow.protocols.vertical.label_led.link import Link, expect_bits

M = TypeVar("M", bound=Message)
Indices = NDArray[np.int64]
MAX_IDS = 30_000_000  # at one site; their tags must fit one message
_TAG_WORDS = 3  # of 32 bits: among so many ids, a false match has a probability below 2**-46


class IdCount(Message):
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_IDS)]
    repeats: Repeats = msgspec.UNSET


class Tags(Message):
    """The OPRF at the sender's ids, truncated and sorted."""

    words: Array


class Counted(Message):
    """To the coordinator: the label holder has finished `count_common`."""


def intersect(link: Link, ids: Ids, floor: Floor = NO_FLOOR) -> tuple[Indices, Overlap | None]:
    """This site's rows of the common ids. The label holder also gets the counts.

    The rows are in the order of their ids' tokens, which all sites share, and no table affects.
    """
    rows, pairs = begin(link, ids, floor)
    partner, *others = link.partners
    for pair in pairs if floor.protects_rows else ():
        # A sample shows roughly what a pair shares, which only a lone pair goes on to learn.
        if not pair.cardinality().reaches(floor.rows, may_sample=not others):
            require_common(floor, 0)
    sizes = {link.coordinator.name: len(rows)} | {pair.name: pair.n_theirs for pair in pairs}
    sizes = {name: sizes[name] for name in link.coordinator.names if name in sizes}

    # The receiver sends most, so the smaller set receives. But one of several partners may not
    # learn what it shares with the label holder alone.
    holder_receives = bool(others) or sizes[link.holder] <= sizes[partner]
    if holder_receives == link.is_holder:
        places = np.array([pair.find() for pair in pairs])
        common = np.flatnonzero((places >= 0).all(axis=0))
        if others:  # no partner hears of an intersection that is under the floor
            Overlap(len(common), sizes).require(floor)
        for pair, found in zip(pairs, places, strict=True):
            pair.tell(found[common])
    else:
        common = pairs[0].offer()

    overlap = Overlap(len(common), sizes)
    notes = overlap.require(floor)
    link.coordinator.notes += notes if link.is_holder else []
    rows = rows[common]
    if pairs[0].has_repeats and link.is_holder:
        rows, counts = alignment.every_row(ids, rows)
        link.broadcast(counts)
        overlap = Overlap(len(common), sizes, len(rows) - len(common))
    elif pairs[0].has_repeats:
        rows = alignment.repeated(rows, pairs[0].receive(RowsPerId), floor)
    link.coordinator._observe("own", ("rows", rows))
    return rows, overlap if link.is_holder else None


def count_common(link: Link, ids: Ids) -> int:
    """For a dry run, while the coordinator relays until `Counted`. Each pair learns whether its
    common ids would be refused, and if not, whether they are under half of the smaller set.
    Returns the size of the smallest set that this site knows of."""
    channel, floor = link.coordinator, link.coordinator.floor
    rows, pairs = begin(link, ids, floor)
    for pair in pairs:
        cardinality, least = pair.cardinality(), floor.rows if floor.binds else 1
        count, known = cardinality.count(), 0
        for threshold in least, max(least, -(-min(len(rows), pair.n_theirs) // 2)):
            if not cardinality.at_least(count, threshold):
                break
            known = threshold
        if not link.is_holder:
            sizes = {channel.name: len(rows), pair.name: pair.n_theirs}
            channel.notes += Overlap(known, sizes).require(floor)
    if link.is_holder:
        channel.send(Counted())
    return min(len(rows), *(pair.n_theirs for pair in pairs))


def begin(link: Link, ids: Ids, floor: Floor) -> tuple[Indices, list[_Pair]]:
    """The rows that have an id, in the order of their tokens, and this site's pairs."""
    key, stand = link.coordinator.common_key(), alignment.stand_on_repeats(link.coordinator, ids)
    tokens, rows = alignment.own_tokens(key, ids, floor, MAX_IDS)
    peers = link.partners if link.is_holder else [link.holder]
    return rows, [_Pair(link, name, key, tokens, stand) for name in peers]


class _Pair:
    """One end of the matching between the label holder and a partner. `name` is the other's.

    Every site has the tokens' key and could test guesses with it, so tokens are never sent.
    """

    def __init__(
        self, link: Link, name: str, key: bytes, tokens: psi.Tokens, stand: Repeats = msgspec.UNSET
    ) -> None:
        self._link, self.name, self._tokens = link, name, tokens
        partner = name if link.is_holder else link.coordinator.name
        self._seed = derive(key, "matching", partner.encode())
        self.send(IdCount(len(tokens), stand))
        theirs = self.receive(IdCount)
        holders, partners = (stand, theirs.repeats)[:: 1 if link.is_holder else -1]
        self.n_theirs, self.has_repeats = theirs.count, holders == "has"
        require(partners != "has", "a partner has repeated ids")
        if self.has_repeats:
            alignment.require_consent(link.coordinator.floor, partner, partners)

    def send(self, message: Message) -> None:
        self._link.send(self.name, message)

    def receive(self, kind: type[M]) -> M:
        return self._link.receive(self.name, kind)

    def cardinality(self) -> Cardinality:
        engine, seed = self._link.engine(self.name), derive(self._seed, "cardinality")
        return Cardinality(engine, self, seed, self._tokens, self.n_theirs)

    def find(self) -> Indices:
        """As the receiver: the place of each token among the sender's tags, or -1."""
        own, order = _sorted_tags(OprfReceiver(self, self._seed).evaluate(self._tokens))
        theirs = np.zeros((self.n_theirs, 4), np.uint32)
        words = expect(self.receive(Tags).words, np.uint32, self.n_theirs, _TAG_WORDS)
        theirs[:, :_TAG_WORDS] = words
        receiver = self._link.coordinator.name
        found = psi.intersect({receiver: own, self.name: theirs.view(np.uint64)})
        places = np.full(len(own), -1)
        places[order[found[receiver]]] = found[self.name]
        return places

    def tell(self, places: Indices) -> None:
        """As the receiver: which of the sender's tags are common."""
        is_common = np.zeros(self.n_theirs, bool)
        is_common[places] = True
        self.send(Common(pack(is_common)))

    def offer(self) -> Indices:
        """As the sender: which tokens the receiver says are common."""
        values = OprfSender(self, self._seed).evaluate(self._tokens, self.n_theirs)
        tags, order = _sorted_tags(values)
        self.send(Tags(tags.view(np.uint32)[:, :_TAG_WORDS]))
        common = np.sort(order[expect_bits(self.receive(Common).is_common, len(tags))])
        require(len(common) <= self.n_theirs, "more ids are common than the other site has")
        return common


def _sorted_tags(values: psi.Tokens) -> psi.SortedTokens:
    """In the tokens' order, a tag's place would bound its token, which the receiver can test."""
    values.view(np.uint32)[:, _TAG_WORDS:] = 0
    return psi.sort_tokens(values)
