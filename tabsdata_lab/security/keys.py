"""The lab's key, which lives outside the lab, and what it seals."""

from __future__ import annotations

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from platformdirs import user_config_path

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage.parquet import make_durable

_NONCE_BYTES = 12


class Key:
    """Encrypts and authenticates with AES-GCM, and fingerprints with HMAC."""

    def __init__(self, secret: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(secret, b"tabsdata_lab seal", "sha256"))
        self._signer = hmac.digest(secret, b"tabsdata_lab fingerprint", "sha256")

    def seal(self, clear: bytes, label: str) -> bytes:
        """`label` says what the bytes are for; unsealing under another label fails."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, clear, label.encode())

    def unseal(self, sealed: bytes, label: str) -> bytes | None:
        """The clear bytes, or None if they were sealed with another key or were altered."""
        try:
            nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
            return self._cipher.decrypt(nonce, body, label.encode())
        except (InvalidTag, ValueError):
            return None

    def fingerprint(self, text: str) -> str:
        """A digest from which a short captured password cannot be guessed without the key."""
        return hmac.digest(self._signer, text.encode(), "sha256").hex()[:32]


def key_file() -> Path:
    return user_config_path("tabsdata_lab", appauthor=False) / "key"


def load_key() -> Key:
    """The key from `$TDLAB_KEY`, or else from the user's key file, which is made on first use."""
    if secret := os.environ.get("TDLAB_KEY", "").strip():
        return Key(secret.encode())
    path = key_file()
    try:
        if not path.exists():
            _create(path)
        return Key(path.read_bytes().strip())
    except OSError as error:
        raise StorageError(
            f"The key file {path} cannot be used ({error.strerror}). Make its folder writable, "
            "or set TDLAB_KEY to a long random text."
        ) from None


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_urlsafe(32))
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and never replaces, so two first runs agree on one key.
        with suppress(FileExistsError):
            os.link(draft.name, path)
    make_durable(path.parent)
