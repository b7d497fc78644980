"""Whether two sets have enough members in common, or how many, and never which.

This is circuit PSI (Pinkas, Schneider, Tkachenko and Yanai, Eurocrypt 2019). The party with the
smaller set puts each member in a bin of its own, by cuckoo hashing. The other draws a secret for
each bin, and programs an OPRF to give that secret at each of its members that could be there. So
the two hold equal values for a bin just if its member is common. They compare and count on shares.
"""

import math

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.crypto.okvs import UNLUCKY, Okvs, n_entries
from hedgerow.crypto.silent_ot import Blocks, Permutation
from hedgerow.errors import ProtocolError
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.mpc.oprf import OprfReceiver, OprfSender, Peer
from hedgerow.mpc.ot_gates import all_of, is_negative, leader_times, lookup
from hedgerow.mpc.rings import Words, batches
from hedgerow.mpc.two_party import BOTH, TwoPartyEngine
from hedgerow.native import kernel

Bytes = NDArray[np.uint8]
_COUNT_BITS = 32
_BINS_AT_ONCE = 1 << 15
_ENTRIES_A_MESSAGE = 1 << 20
_FIRST_SAMPLE, _GROWTH = 32, 8  # as multiples of the threshold, and of the sample before


class OprfHint(Message):
    """Some entries of the OKVS that programs the OPRF."""

    entries: Array


def bins_a_table(n_members: int) -> int:
    """With three such tables, cuckoo hashing fails with probability below 2**-47."""
    return n_members * 9 // 16 + 256


def sample_limit(mean: float) -> int:
    """A binomial count passes this with probability below 2**-48, by Bernstein's inequality."""
    return math.ceil(mean + 8.2 * math.sqrt(mean) + 23)


class Cardinality:
    """One party's end. `tokens` are its set, under a pseudorandom function that both know."""

    def __init__(
        self, engine: TwoPartyEngine, peer: Peer, seed: bytes, tokens: Blocks, n_theirs: int
    ) -> None:
        self._engine, self._peer, self._seed, self._tokens = engine, peer, seed, tokens
        self._sizes = len(tokens), n_theirs
        is_smaller = (len(tokens), engine.number) < (n_theirs, 1 - engine.number)
        self._oprf = (OprfReceiver if is_smaller else OprfSender)(peer, derive(seed, "OPRF"))

    def reaches(self, threshold: int, may_sample: bool) -> bool:
        """`at_least(count(), threshold)`, but with samples quick if the overlap is large.

        Growing samples are tried first, which hold the same tokens at both parties and are padded
        to public sizes. No sample can reach the threshold unless the whole does. If it does, the
        first sample to reach it shows both parties the rough size of the overlap.
        """
        rate = _FIRST_SAMPLE * threshold / max(1, min(self._sizes))
        while may_sample and rate < 1 / 4:
            n_own, n_theirs = (sample_limit(rate * size) for size in self._sizes)
            sample = self._tokens[self._tokens[:, 1] < np.uint64(rate * 2**64)][:n_own]
            padded = np.vstack([sample, Keystream().draw((n_own - len(sample), 2))])
            if self.at_least(self._count(padded, n_theirs), threshold):
                return True
            rate *= _GROWTH
        return self.at_least(self.count(), threshold)

    def count(self) -> Words:
        """A share of the size of the intersection."""
        return self._count(self._tokens, self._sizes[1])

    def at_least(self, count: Words, threshold: int) -> bool:
        """Both parties learn it."""
        engine = self._engine
        is_short = is_negative(engine, count - np.uint64(threshold * engine.number), _COUNT_BITS)
        return not engine.reveal_each((is_short.astype(np.uint64), 1, BOTH, "too few ids"))[0][0]

    def open(self, count: Words) -> int:
        """To both parties."""
        return int(self._engine.reveal_each((count, _COUNT_BITS, BOTH, "common ids"))[0][0])

    def _count(self, tokens: Blocks, n_theirs: int) -> Words:
        self._seed = derive(self._seed, "next count")
        n_bins = bins_a_table(min(len(tokens), n_theirs))
        n_bytes = -(-(45 + (3 * n_bins).bit_length()) // 8)  # so that no bin is falsely equal
        keys = np.stack([Permutation(self._seed, f"cuckoo {table}")(tokens) for table in range(3)])
        bins = (keys[..., 1] % np.uint64(n_bins)).astype(np.int64) + n_bins * np.arange(3)[:, None]
        values = Keystream().draw((3 * n_bins, 2))
        if isinstance(self._oprf, OprfSender):
            keys, bins = keys.reshape(-1, 2), bins.ravel()
            hidden = self._oprf.evaluate(keys, n_theirs) ^ values.take(bins, axis=0)
            hint = Okvs(self._seed, keys, len(keys)).encode(hidden).view(np.uint8)
            for part in batches(len(hint), _ENTRIES_A_MESSAGE):
                self._peer.send(OprfHint(hint[part, :n_bytes]))
        else:
            members = np.full(3 * n_bins, -1)
            if not _cuckoo(bins, members):
                raise ProtocolError(UNLUCKY)
            filled = np.flatnonzero(members >= 0)
            keys = keys[filled // n_bins, members[filled]]
            pads = self._oprf.evaluate(keys)
            hint = np.zeros((n_entries(3 * n_theirs), 16), np.uint8)
            for part in batches(len(hint), _ENTRIES_A_MESSAGE):
                entries = self._peer.receive(OprfHint).entries
                hint[part, :n_bytes] = expect(entries, np.uint8, len(hint[part]), n_bytes)
            okvs = Okvs(self._seed, keys, 3 * n_theirs)
            values[filled] = pads ^ okvs.decode(hint.view(np.uint64))
        compared = values.view(np.uint8)[:, :n_bytes]
        parts = batches(len(compared), _BINS_AT_ONCE)
        return np.sum([_n_equal(self._engine, compared[part]) for part in parts], axis=0)


def _n_equal(engine: TwoPartyEngine, own: Bytes) -> Words:
    """A share of the number of rows in which the two parties' bytes are all equal."""
    digits = np.hstack([own & 15, own >> 4]).ravel()
    tables = np.eye(16, dtype=np.uint8).take(digits, axis=0) if engine.is_leader else digits
    is_equal = all_of(engine, lookup(engine, tables, 4, 1).astype(np.uint8).reshape(len(own), -1))
    words = is_equal.astype(np.uint64)[:, None]
    return (words - 2 * leader_times(engine, is_equal, words, _COUNT_BITS)).sum(axis=0)


@kernel
def _cuckoo(bins: NDArray[np.int64], members: NDArray[np.int64]) -> bool:
    """Give each member one of its three `bins`, if that can be done (Khosla, ESA 2013).

    A bin's label is a lower bound on the evictions that would free it.
    """
    labels = np.zeros(len(members), np.int32)
    for member in range(bins.shape[1]):
        while member >= 0:
            best, second, third = bins[0, member], bins[1, member], bins[2, member]
            if labels[second] < labels[best]:
                best, second = second, best
            if labels[third] < labels[best]:
                best, third = third, best
            if labels[best] > bins.shape[1]:
                return False
            labels[best] = min(labels[second], labels[third]) + 1
            member, members[best] = members[best], member
    return True
