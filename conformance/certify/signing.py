"""Ed25519 keys in PEM files, as `openssl genpkey -algorithm ed25519` writes them."""

import hashlib
import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel

from conformance.errors import InputError

PASSWORD_VARIABLE = "CONFORMANCE_KEY_PASSWORD"
_MOST_BYTES = 1 << 16


class Signature(BaseModel):
    """Both in hexadecimal."""

    public_key: str
    signature: str

    @classmethod
    def of(cls, content: bytes, key: Ed25519PrivateKey) -> "Signature":
        return cls(public_key=key.public_key().public_bytes_raw().hex(), signature=key.sign(content).hex())

    def signer(self, content: bytes) -> str | None:
        """The fingerprint of the key, if it signed `content`."""
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.public_key))
            key.verify(bytes.fromhex(self.signature), content)
        except (InvalidSignature, ValueError):
            return None
        return fingerprint(key)


def fingerprint(key: Ed25519PublicKey) -> str:
    """The SHA-256 of the key in DER form."""
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def read_private_key(path: Path) -> Ed25519PrivateKey:
    content = _read(path)
    password = os.environ.get(PASSWORD_VARIABLE, "").encode() if b"ENCRYPTED" in content else b""
    try:
        key = serialization.load_pem_private_key(content, password or None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        hint = f"; its password is read from {PASSWORD_VARIABLE}" if b"ENCRYPTED" in content else ""
        raise InputError(f"{path}: cannot be read as an Ed25519 private key in PEM form{hint}")
    return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    content = _read(path)
    try:
        key = serialization.load_pem_public_key(content)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path}: cannot be read as an Ed25519 public key in PEM form")
    return key


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
