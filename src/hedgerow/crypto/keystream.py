"""Random arrays from AES-CTR. Parties that hold the same key draw the same values."""

import secrets
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

from hedgerow.native import kernel

KEY_BYTES = 16
# Never written, so the system backs all of it with one page, which stays in cache.
_ZEROS = memoryview(bytes(1 << 26))


def fresh_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


def keyed_words(key: bytes, pairs: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A uniform word for each of (n, 2) pairs, which is the same whenever the pair recurs."""
    aes = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    return np.frombuffer(aes.update(pairs.astype("<u8").tobytes()), "<u8")[::2]


class Keystream:
    """A stream under `key`, or under a fresh key that nobody else has. Use each key once."""

    def __init__(self, key: bytes | None = None) -> None:
        cipher = Cipher(algorithms.AES(key or fresh_key()), modes.CTR(bytes(16)))
        self._aes = cipher.encryptor()

    def jump(self, label: bytes) -> None:
        """Go to the part of the stream that 12 bytes name. Each part has 64 GB; use it once."""
        self._aes.reset_nonce(label[:12] + bytes(4))

    def skip(self, n_bytes: int) -> None:
        """Go to this many bytes from the start of the stream."""
        blocks, rest = divmod(n_bytes, 16)
        self._aes.reset_nonce(blocks.to_bytes(16))
        self._aes.update(bytes(rest))

    def draw(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.uint64) -> NDArray[Any]:
        """Uniform integers over the whole range of `dtype`."""
        values = np.empty(shape, dtype)
        raw = values.reshape(-1).view(np.uint8).data
        for start in range(0, len(raw), len(_ZEROS)):
            piece = raw[start : start + len(_ZEROS)]
            self._aes.update_into(_ZEROS[: len(piece)], piece)
        return values

    def uniform(self, *shape: int) -> NDArray[np.float64]:
        """Above 0 and up to 1."""
        return ((self.draw(shape) >> np.uint64(11)) + 1.0) / 2**53

    def normal(self, *shape: int) -> NDArray[np.float64]:
        """By the Box-Muller transform."""
        radii, angles = self.uniform(2, *shape)
        return np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)

    def rotation(self, size: int) -> NDArray[np.float64]:
        """Uniform among all rotations and reflections."""
        rotation, triangle = np.linalg.qr(self.normal(size, size))
        return rotation * np.where(np.diag(triangle) < 0, -1, 1)

    def permutations(self, count: int, length: int) -> NDArray[np.uint32]:
        """`count` independent permutations of `range(length)`, one a row."""
        orders = self.draw((count, length), np.uint32)
        _shuffle(orders)
        return orders


@kernel
def _shuffle(draws: NDArray[np.uint32]) -> None:
    """Inside-out Fisher-Yates, in place. A step is off uniform by at most length / 2**32."""
    for row in range(draws.shape[0]):
        order = draws[row]
        for i in range(np.uint64(order.size)):
            j = (np.uint64(order[i]) * np.uint64(i + np.uint64(1))) >> np.uint64(32)
            order[i] = order[j]
            order[j] = i
