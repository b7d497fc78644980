"""Fresh keys between two parties (X25519 and HKDF), and messages sealed under them."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hedgerow.crypto.keystream import KEY_BYTES
from hedgerow.errors import ProtocolError


def derive(secret: bytes, purpose: str, context: bytes = b"") -> bytes:
    """A key that is independent for each purpose and context."""
    info = f"hedgerow {purpose}\0".encode() + context
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=info).derive(secret)


class EphemeralKey:
    """Made for one run and never stored."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.from_private_bytes(secrets.token_bytes(32))
        self.share = self._private.public_key().public_bytes_raw()

    def agree(self, their_share: bytes, context: bytes) -> bytes:
        try:
            secret = self._private.exchange(X25519PublicKey.from_public_bytes(their_share))
        except ValueError:
            raise ProtocolError("A site's key share is not a valid X25519 key.") from None
        return derive(secret, "pair", context)


class Courier:
    """One direction of an AES-GCM conversation. Counted nonces expose replay and reordering."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)
        self._count = 0

    def seal(self, message: bytes) -> bytes:
        return self._cipher.encrypt(self._nonce(), message, None)

    def open(self, box: bytes | memoryview) -> bytes:
        try:
            return self._cipher.decrypt(self._nonce(), box, None)
        except InvalidTag:
            raise ProtocolError(
                "A message from another site was altered or replayed on its way, "
                "or the coordinator has told the sites different things."
            ) from None

    def _nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(12, "little")
