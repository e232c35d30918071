"""Each lab's own random key, which the catalog holds encrypted with the user's key.

Its fingerprinting half outlives a rotation, so that functions keep their versions.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from tabsdata_lab.exceptions import CredentialError
from tabsdata_lab.security import keys
from tabsdata_lab.security.keys import Key, load_key
from tabsdata_lab.storage import credentials
from tabsdata_lab.storage.catalog import Catalog

_HALF = 32
_LABEL = "lab key"


@dataclass(frozen=True, repr=False)
class Rotation:
    """How many values were `encrypted` anew, and how many were left as they are `unreadable`."""

    encrypted: int
    unreadable: int
    advice: str

    def __repr__(self) -> str:
        left = f" {self.unreadable} that only another key opens were left as they are."
        done = f"Encrypted {self.encrypted} stored value(s) with a new key."
        return f"{done}{left if self.unreadable else ''} {self.advice}"


def lab_key(db: sa.Connection, user_key: Key, *, create: bool = False) -> Key:
    """Where the user's key opens none, one that reads nothing of what is stored so far.

    With `create`, that one is added beside the others, which the right key can still open.
    """
    opened = list(_opened(db, user_key).values())
    if not opened:
        opened = [secrets.token_bytes(2 * _HALF)]
        if create:
            credentials.add_key(db, user_key.seal(opened[0], _LABEL))
    return _key_of(opened)


def _key_of(opened: list[bytes]) -> Key:
    return Key(*(each[:_HALF] for each in opened), signer=opened[0][_HALF:])


def _opened(db: sa.Connection, user_key: Key) -> dict[int, bytes]:
    wrapped = credentials.wrapped_keys(db)

    def using(key: Key) -> dict[int, bytes]:
        return {
            id: clear
            for single in key.singly()
            for id, sealed in wrapped.items()
            if (clear := single.unseal(sealed, _LABEL))
        }

    # Another process may have rotated since the user's key was loaded.
    return using(user_key) or using(load_key())


def rotate(catalog: Catalog) -> Rotation:
    counts = {True: 0, False: 0}
    with catalog.erase() as db:
        opened = _opened(db, load_key())
        if not opened and credentials.wrapped_keys(db):
            raise CredentialError(
                "This lab was encrypted with another key, so nothing was rotated. Give that key "
                f"as TDLAB_OLD_KEY beside TDLAB_KEY, or as a line of {keys.key_file()}."
            )
        # The new key is durable before the catalog needs it, and the old ones stay beside it.
        advice = keys.renew()
        old = list(opened.values()) or [secrets.token_bytes(2 * _HALF)]
        material = secrets.token_bytes(_HALF) + old[0][_HALF:]
        before, after = _key_of(old), _key_of([material])

        def reseal(sealed: bytes, label: str) -> bytes:
            clear = before.unseal(sealed, label)
            counts[clear is not None] += 1
            return sealed if clear is None else after.seal(clear, label)

        credentials.rewrite_all(db, reseal)
        credentials.add_key(db, load_key().seal(material, _LABEL), in_place_of=opened)
    return Rotation(counts[True], counts[False], advice)
