"""Oblivious inner products between the label holder and one partner, in few round trips.

One site's bits select among the other's words, modulo 2**64. The label holder learns each total,
rounded to the nearest step, and the partner learns nothing. Security is semi-honest.

    partner                            label holder
    its bits, as OT choices     ->
                                <-     its words, as corrections
                                       (if the partner has words too: one more such round trip)
                                <-     the low bits of its shares, as OT choices
    the rounding's words        ->

The OTs are IKNP's, made in stock with random choice bits and derandomised in use (Beaver, 1995).

Rounding needs the carry out of the two shares' low bits, which is a comparison. The highest bit at
which the two numbers differ decides it, so there is a case for each bit and one for equality. The
partner sends each case's result, with a tag of zero, plus a random word for every one of the label
holder's bits that contradicts the case. Those sums are again inner products. One case comes out
clear, at a random place, and all the others are uniform.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto import ot
from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.crypto.silent_ot import Blocks, Hash
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.mpc.ot import BaseOt, Replies
from hedgerow.mpc.rings import Words, pack
from hedgerow.protocols.vertical.label_led.link import Link, expect_bits

Flags = NDArray[np.bool_]
_STOCK = 1 << 15  # OTs at a time: enough to pay for the 384 AES streams, too few to stall a request


class Transfers(Message, array_like=True):
    """Corrections for the other site's last choices, and this site's next choices."""

    corrections: list[Array]
    extension: Array  # more stock, if the choices need it
    flips: Array


class InnerProducts:
    """One site's end, for as long as the link lasts.

    It works out several sums at once. For each, a site has (rows, terms) `bits` that select the
    other's words, its own (rows, other terms, lanes) `words`, and (rows, lanes) `constants`.
    """

    def __init__(self, link: Link, peer: str) -> None:
        self._link, self._peer, self._random = link, peer, Keystream()
        self._receiver = ot.Receiver()
        link.send(peer, BaseOt(self._receiver.base_point))
        self._sender = ot.Sender(link.receive(peer, BaseOt).point)
        link.send(peer, Replies(self._sender.replies))
        self._receiver.finish_base_ots(link.receive(peer, Replies).points)
        self._hash = Hash(derive(link.coordinator.pair_secret(peer), "inner products"))
        self._received = self._sent = np.empty((0, 2), np.uint64)  # the keys in stock
        self._choices = np.empty(0, bool)
        self._hash(self._sent, 0, 0, 1)  # which loads its kernels before any request
        side = int(link.is_holder)  # no use of the hash recurs, in either direction
        self._receipts, self._sendings = count(side, 2), count(1 - side, 2)

    def totals(
        self, bits: Sequence[Flags], words: Sequence[Words], constants: Sequence[Words], n_bits: int
    ) -> NDArray[np.int64]:
        """At the label holder: (rows, all the sums' lanes), with `n_bits` rounded off."""
        corrections, parts = self._correct(self._hear(), words)
        shares = np.hstack(constants) + np.hstack(parts)
        if any(own.size for own in bits):
            keys = self._say(corrections, bits)
            shares += np.hstack(self._apply(self._hear().corrections, keys, bits, constants))
            corrections = []
        shares += np.uint64(1 << n_bits >> 1)
        low = _low_bits(shares, n_bits)
        keys = self._say(corrections, [low])
        reply, cases = self._hear().corrections, np.empty((shares.size, 2 * n_bits + 2))
        (sums,) = self._apply(reply[:-1], keys, [low], [cases])
        tags, results = np.hsplit(sums + expect(reply[-1], np.uint64, *cases.shape), 2)
        require(np.count_nonzero(tags == 0) == shares.size, "a score could not be rounded")
        rounded = results[tags == 0].reshape(shares.shape) + (shares >> n_bits << n_bits)
        return rounded.view(np.int64)

    def contribute(
        self, bits: Sequence[Flags], words: Sequence[Words], constants: Sequence[Words], n_bits: int
    ) -> None:
        """The partner's side of `totals`."""
        keys = self._say([], bits)
        heard = self._hear()
        parts = self._apply(heard.corrections, keys, bits, constants)
        shares = np.hstack(constants) + np.hstack(parts)
        if any(own.size for own in words):
            corrections, parts = self._correct(heard, words)
            shares += np.hstack(parts)
            self._say(corrections, [])
            heard = self._hear()
        slopes, cases = self._rounding(shares.ravel(), n_bits)
        corrections, (sums,) = self._correct(heard, [slopes])
        self._say([*corrections, cases + sums], [])

    def _rounding(self, shares: Words, n_bits: int) -> tuple[Words, Words]:
        """The cases' tags and results, as an affine function of the label holder's low bits.

        There is a carry if those are more than the complement of these shares' low bits.
        """
        bound = _low_bits(~shares, n_bits)[:, :, None]  # (values, bits, cases)
        start = self._random.draw((len(shares), 1, 1)) % np.uint64(n_bits + 1)
        deciding = (start.astype(np.int64) + np.arange(n_bits + 1)) % (n_bits + 1) - 1
        places = np.arange(n_bits)[:, None]
        is_set = bound ^ (places == deciding)
        carries = (is_set & (places == deciding)).sum(axis=1, dtype=np.uint64)
        results = (shares >> n_bits)[:, None] + carries << n_bits
        noise = self._random.draw((len(shares), n_bits, 2, n_bits + 1))
        noise *= (places >= deciding)[:, :, None]
        if_clear = noise * is_set[:, :, None]
        cases = if_clear.sum(axis=1)
        cases[:, 1] += results
        slopes = (noise - if_clear - if_clear).reshape(len(shares), n_bits, 2 * n_bits + 2)
        return slopes, cases.reshape(len(shares), -1)

    def _hear(self) -> Transfers:
        return self._link.receive(self._peer, Transfers)

    def _say(self, corrections: list[Words], bits: Sequence[Flags]) -> Blocks:
        """Send the corrections, and choose these bits. Returns their keys."""
        chosen = np.concatenate([self._choices[:0], *(own.ravel() for own in bits)])
        n, extension = len(chosen), np.empty((ot.WIDTH, 0), np.uint64)
        if more := _shortfall(n, self._received):
            choices = self._random.draw(more, np.uint8) >= 128
            extension, keys = self._receiver.keys(choices)
            self._received = np.concatenate([self._received, keys])
            self._choices = np.concatenate([self._choices, choices])
        flips = pack(chosen ^ self._choices[:n])
        keys, self._received, self._choices = (
            self._received[:n],
            self._received[n:],
            self._choices[n:],
        )
        self._link.send(self._peer, Transfers(corrections, extension, flips))
        return keys

    def _correct(self, heard: Transfers, words: Sequence[Words]) -> tuple[list[Words], list[Words]]:
        """For each of the words, the corrections to send and this site's shares of the sums."""
        n = sum(own.shape[0] * own.shape[1] for own in words)
        if more := _shortfall(n, self._sent):
            extension = expect(heard.extension, np.uint64, ot.WIDTH, ot.n_words(more))
            self._sent = np.concatenate([self._sent, self._sender.keys(extension)])
        delta = np.repeat(self._sender.delta[None], n, axis=0)
        keys = self._sent[:n] ^ delta * expect_bits(heard.flips, n).repeat(2).reshape(n, 2)
        self._sent, shapes = self._sent[n:], [own.shape for own in words]
        use = next(self._sendings)
        if_clear, if_set = (self._pads(each, use, shapes) for each in (keys, keys ^ delta))
        corrections = [a + own - b for a, own, b in zip(if_clear, words, if_set, strict=True)]
        return corrections, [-pads.sum(axis=1) for pads in if_clear]

    def _apply(
        self,
        corrections: Sequence[Words],
        keys: Blocks,
        bits: Sequence[Flags],
        like: Sequence[NDArray[np.generic]],
    ) -> list[Words]:
        """This site's shares of the sums that its `bits` chose, which are shaped `like` those."""
        require(len(corrections) == len(bits), "corrections are missing")
        shapes = [(*own.shape, sums.shape[1]) for own, sums in zip(bits, like, strict=True)]
        all_pads = self._pads(keys, next(self._receipts), shapes)
        return [
            (pads + own[:, :, None] * expect(sent, np.uint64, *pads.shape)).sum(axis=1)
            for pads, own, sent in zip(all_pads, bits, corrections, strict=True)
        ]

    def _pads(self, keys: Blocks, use: int, shapes: Sequence[tuple[int, ...]]) -> list[Words]:
        pads, first = [], 0
        for rows, terms, lanes in shapes:
            hashed = self._hash(keys[first : first + rows * terms], use, first, lanes)
            pads.append(hashed[:, :lanes].reshape(rows, terms, lanes))
            first += rows * terms
        return pads


def _shortfall(needed: int, stock: Blocks) -> int:
    """How many OTs to add. It follows from public counts, so both ends agree."""
    return max(0, -(-(needed - len(stock)) // _STOCK) * _STOCK)


def _low_bits(values: Words, n_bits: int) -> Flags:
    return (values.reshape(-1, 1) >> np.arange(n_bits, dtype=np.uint64) & np.uint64(1)).astype(bool)
