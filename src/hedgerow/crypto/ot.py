"""Correlated oblivious transfer (OT), against semi-honest parties.

Each transfer gives the two parties additive shares, modulo 2**64, of the receiver's choice bit
times the sender's word. It costs 16 bytes from the receiver and 8 from the sender. The words may
have a last axis of *lanes*, which share one bit and cost 8 bytes each.

128 base OTs on Ed25519 (Chou and Orlandi, 2015), in which the roles are reversed, are extended to
any number with AES (Ishai, Kilian, Nissim and Petrank, 2003: IKNP). One correction word for each
transfer makes them correlated (Asharov, Lindell, Schneider and Zohner, 2013).
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl import bindings as sodium
from nacl.exceptions import CryptoError
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.errors import ProtocolError

Words = NDArray[np.uint64]
WIDTH = 128  # the number of base OTs, which is the security parameter
_STRIP = 512  # words of each row that are transposed at a time, to stay in cache
_times = sodium.crypto_scalarmult_ed25519_noclamp
_times_base = sodium.crypto_scalarmult_ed25519_base_noclamp


class Receiver:
    """Holds the choice bits. It sends `base_point`, and passes the reply to `finish_base_ots`."""

    def __init__(self) -> None:
        self._scalar = _scalar()
        self.base_point = _times_base(self._scalar)

    def finish_base_ots(self, replies: list[bytes]) -> None:
        """Each reply gives two seeds, of which the sender knows one."""
        self._streams = []
        with _checking_points():
            shift = _times(self._scalar, self.base_point)
            for number, reply in enumerate(replies):
                point = _times(self._scalar, reply)
                seeds = point, sodium.crypto_core_ed25519_sub(point, shift)
                self._streams.append([_stream(seed, number, reply) for seed in seeds])

    def extend(self, bits: NDArray[np.bool_], *lanes: int) -> tuple[Words, Words]:
        """The extension matrix to send, and pads. A share is `pad + bit * correction`."""
        matrix, keys = self.keys(bits)
        return matrix, _hashed(keys, self.base_point, *lanes).reshape(*bits.shape, *lanes)

    def keys(self, bits: NDArray[np.bool_]) -> tuple[Words, Words]:
        """The extension matrix to send, and for each bit the sender's key plus `bit * delta`."""
        packed = np.packbits(np.pad(bits.ravel(), (0, -bits.size % 64)), bitorder="little")
        # Row j is t = G(seed 0), and the message is u = t ^ G(seed 1) ^ bits.
        t = np.stack([first.draw(n_words(bits.size)) for first, _ in self._streams])
        u = t ^ packed.view(np.uint64)
        for row, (_, second) in zip(u, self._streams, strict=True):
            row ^= second.draw(len(row))
        return u, rows_to_blocks(t)[: bits.size]


class Sender:
    """Holds the words. It answers the receiver's `base_point` with its `replies`."""

    def __init__(self, base_point: bytes) -> None:
        self._base_point, self.delta = base_point, Keystream().draw(2)
        self._delta_bits = np.unpackbits(self.delta.view(np.uint8), bitorder="little").view(bool)
        self.replies, self._streams = [], []
        with _checking_points():
            for number, bit in enumerate(self._delta_bits.tolist()):
                scalar = _scalar()
                point = _times_base(scalar)
                reply = (point, sodium.crypto_core_ed25519_add(point, base_point))[bit]
                self.replies.append(reply)
                self._streams.append(_stream(_times(scalar, base_point), number, reply))

    def correct(self, extension: Words, words: Words, n_lanes: int = 1) -> tuple[Words, Words]:
        """The corrections to send, and the sender's shares. `extension` is (WIDTH, `n_words`)."""
        keys = self.keys(extension)[: words.size // n_lanes]
        if_clear = _hashed(keys, self._base_point, n_lanes).reshape(words.shape)
        for half, delta in zip(keys.T, self.delta, strict=True):
            half ^= delta
        if_set = _hashed(keys, self._base_point, n_lanes).reshape(words.shape)
        return if_clear + words - if_set, -if_clear

    def keys(self, extension: Words) -> Words:
        """A 128-bit key for each column of the matrix."""
        # Row j is q = G(chosen seed) ^ delta[j] * u, so column i is t ^ bits[i] * delta.
        q = np.stack([stream.draw(extension.shape[1]) for stream in self._streams])
        np.bitwise_xor(q, extension, out=q, where=self._delta_bits[:, None])
        return rows_to_blocks(q)


def n_words(n_bits: int) -> int:
    return -(-n_bits // 64)


def rows_to_blocks(rows: Words) -> Words:
    """(WIDTH, n) words give (64 n, 2): bit `i` of row `j` becomes bit `j` of block `i`."""
    blocks = np.empty((rows.shape[1], 64, 2), np.uint64)
    for start in range(0, rows.shape[1], _STRIP):
        strip = _transpose_squares(rows[:, start : start + _STRIP].copy())
        for half in (0, 1):
            blocks[start : start + _STRIP, :, half] = strip[64 * half : 64 * half + 64].T
    return blocks.reshape(-1, 2)


def blocks_to_rows(blocks: Words) -> Words:
    """The inverse of `rows_to_blocks`."""
    squares = blocks.reshape(-1, 64, 2)
    rows = np.empty((WIDTH, len(squares)), np.uint64)
    for start in range(0, len(squares), _STRIP):
        strip = squares[start : start + _STRIP].T.copy().reshape(WIDTH, -1)
        rows[:, start : start + _STRIP] = _transpose_squares(strip)
    return rows


def _transpose_squares(strip: Words) -> Words:
    """In place: each 64 words of a column are a square of bits."""
    for reach in (32, 16, 8, 4, 2, 1):  # swap the corners of ever smaller squares
        upper, lower = strip.reshape(-1, 2, reach * strip.shape[1]).swapaxes(0, 1)
        swapped = (upper >> reach ^ lower) & (2**64 - 1) // (2**reach + 1)
        lower ^= swapped
        upper ^= swapped << reach
    return strip


def _hashed(keys: Words, salt: bytes, n_lanes: int = 1) -> Words:
    """A correlation-robust hash, AES(x) ^ x under a public key (Guo, Katz, Wang and Yu, 2020).
    Each pair of lanes has a key of its own."""
    pads, raw = np.empty((len(keys), n_lanes), np.uint64), keys.view(np.uint8).ravel().data
    for lane in range(0, n_lanes, 2):
        key = derive(salt, "transfer hash", lane.to_bytes(4))
        aes = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        blocks = np.frombuffer(aes.update(raw), np.uint64).reshape(-1, 2)
        for half, out in enumerate(pads.T[lane : lane + 2]):
            np.bitwise_xor(blocks[:, half], keys[:, half], out=out)
    return pads


def _stream(point: bytes, number: int, reply: bytes) -> Keystream:
    return Keystream(derive(point, "transfer", bytes([number]) + reply))


def _scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


@contextmanager
def _checking_points() -> Iterator[None]:
    try:
        yield
    except CryptoError:
        raise ProtocolError("Another site sent a point that is not in the group.") from None
