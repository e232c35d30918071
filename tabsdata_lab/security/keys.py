"""The user's key, which lives outside every lab, and what a key does."""

from __future__ import annotations

import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from platformdirs import user_config_path

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage.parquet import make_durable

_NONCE_BYTES = 12


class Key:
    """Encrypts and authenticates with AES-GCM, and fingerprints with HMAC.

    It seals with the first of its secrets, and unseals with any.
    """

    def __init__(self, *secrets: bytes, signer: bytes | None = None) -> None:
        self._secrets = secrets
        self._ciphers = [AESGCM(hmac.digest(s, b"tabsdata_lab seal", "sha256")) for s in secrets]
        self._signer = hmac.digest(signer or secrets[0], b"tabsdata_lab fingerprint", "sha256")

    def singly(self) -> list[Key]:
        """A key for each of its secrets, the newest first."""
        return [self] if len(self._secrets) == 1 else list(map(Key, self._secrets))

    def seal(self, clear: bytes, label: str) -> bytes:
        """`label` says what the bytes are for; unsealing under another label fails."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._ciphers[0].encrypt(nonce, clear, label.encode())

    def unseal(self, sealed: bytes, label: str) -> bytes | None:
        """The clear bytes, or None if they were sealed with another key or were altered."""
        nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        for cipher in self._ciphers:
            with suppress(InvalidTag, ValueError):
                return cipher.decrypt(nonce, body, label.encode())
        return None

    def fingerprint(self, text: str) -> str:
        """A digest from which a short captured password cannot be guessed without the key."""
        return hmac.digest(self._signer, text.encode(), "sha256").hex()[:32]


def key_file() -> Path:
    return user_config_path("tabsdata_lab", appauthor=False) / "key"


def load_key() -> Key:
    """The key from `$TDLAB_KEY` and `$TDLAB_OLD_KEY`, or else from the user's key file.

    The file is made on first use. It has one secret a line, the newest first.
    """
    if current := _variable("TDLAB_KEY"):
        return Key(*filter(None, (current, _variable("TDLAB_OLD_KEY"))))
    with _using_key_file() as path:
        if not path.exists():
            _add_secret(path, if_missing=True)
        lines = list(filter(None, map(bytes.strip, path.read_bytes().splitlines())))
    if not lines:
        raise StorageError(
            f"The key file {path} is empty. Put the key back, or delete the file to get a new one."
        )
    return Key(*lines)


def renew() -> str:
    """Put a new secret first in the key file, if that is in use, and say what is left to do."""
    if _variable("TDLAB_KEY"):
        if _variable("TDLAB_OLD_KEY"):
            return "This lab now needs only TDLAB_KEY. Keep TDLAB_OLD_KEY for labs not yet rotated."
        return (
            "TDLAB_KEY still opens the lab. To replace it too, move its value to TDLAB_OLD_KEY, "
            "set a new TDLAB_KEY, and rotate again."
        )
    with _using_key_file() as path:
        _add_secret(path)
    return (
        f"This lab now needs the first line of {path}: back that file up again. Its other lines "
        "still open your other labs and earlier exports."
    )


def _variable(name: str) -> bytes:
    return os.fsencode(os.environ.get(name, "").strip())


@contextmanager
def _using_key_file() -> Iterator[Path]:
    path = key_file().resolve()
    try:
        yield path
    except OSError as error:
        raise StorageError(
            f"The key file {path} cannot be used ({error.strerror}). Make its folder writable, "
            "or set TDLAB_KEY to a long random text."
        ) from None


def _add_secret(path: Path, *, if_missing: bool = False) -> None:
    """Under a lock, so that two first runs agree on one key and two rotations lose none."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(f"{path}.lock"):
        if if_missing and path.exists():
            return
        earlier = b"" if if_missing else path.read_bytes()
        draft = path.with_name(f"{path.name}.new")
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        draft.write_bytes(f"{secrets.token_urlsafe(32)}\n".encode() + earlier)
        make_durable(draft)
        draft.replace(path)
        make_durable(path.parent)
