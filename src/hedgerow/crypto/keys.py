"""Long-lived signing keys. P-256, because the same key also answers for its party in TLS."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from hedgerow.crypto.agreement import derive

SigningKey = ec.EllipticCurvePrivateKey
VerifyingKey = ec.EllipticCurvePublicKey


def new_signing_key() -> SigningKey:
    return ec.generate_private_key(ec.SECP256R1())


def site_secret(key: SigningKey) -> bytes:
    """A secret that lasts as long as the key, and tells nothing of it."""
    return derive(key.private_numbers().private_value.to_bytes(32), "site secret")


def sign(key: SigningKey, purpose: str, message: bytes) -> bytes:
    """The `purpose` is signed too, so a signature made for one use is void for another."""
    return key.sign(_bound(purpose, message), ec.ECDSA(hashes.SHA256()))


def is_signed(key: VerifyingKey, purpose: str, message: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, _bound(purpose, message), ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def _bound(purpose: str, message: bytes) -> bytes:
    return f"hedgerow {purpose}\0".encode() + message
