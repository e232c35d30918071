"""Reading and writing a lab's encrypted credentials."""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from tabsdata_lab.exceptions import CredentialError, NotFound, did_you_mean
from tabsdata_lab.security import keys, settings
from tabsdata_lab.security.keys import Key, load_key
from tabsdata_lab.security.lab_keys import lab_key
from tabsdata_lab.storage import credentials
from tabsdata_lab.storage.catalog import Catalog
from tabsdata_lab.storage.folder import holds_lab

_COMMANDS = {"secret": "tdlab secret set {}", "connection": "tdlab connection add {} URL"}


def save(db: sa.Connection, key: Key, kind: str, name: str, text: str, **more: str) -> None:
    """`key` is the lab's."""
    clear = text.encode(errors="surrogatepass")
    credentials.put(db, kind, name, key.seal(clear, f"{kind} {name}"), **more)


def unsealed(key: Key, kind: str, name: str, sealed: bytes) -> str | None:
    clear = key.unseal(sealed, f"{kind} {name}")
    return None if clear is None else clear.decode(errors="surrogatepass")


def write(catalog: Catalog, kind: str, name: str, text: str) -> None:
    user_key = load_key()
    with catalog.write() as db:
        save(db, lab_key(db, user_key, create=True), kind, name, text)


def read(catalog: Catalog, kind: str, name: str, user_key: Key | None = None) -> str:
    with catalog.read() as db:
        sealed = credentials.get(db, kind, name)
        if sealed is None:
            raise missing(db, kind, name)
        text = unsealed(lab_key(db, user_key or load_key()), kind, name, sealed)
    if text is None:
        raise CredentialError(
            f"The {kind} {name!r} cannot be read with this key: it was stored with another, or has "
            f"been altered. Set TDLAB_KEY to that key (or copy it to {keys.key_file()}), or store "
            f"it again with `{_COMMANDS[kind].format(name)}`."
        )
    return text


def read_state(catalog: Catalog, name: str, user_key: Key) -> str | None:
    with catalog.read() as db:
        return unsealed(
            lab_key(db, user_key), "state", name, credentials.get(db, "state", name) or b""
        )


def read_in(folder: Path, kind: str, name: str) -> str:
    """From a lab that may have been closed since."""
    if not holds_lab(folder):
        raise CredentialError(
            f"The {kind} {name!r} is kept in a lab, and there is none at {folder}. Open the lab "
            "first, with td.Lab(path)."
        )
    catalog = settings.load(folder).open_catalog(folder)
    try:
        return read(catalog, kind, name)
    finally:
        catalog.close()


def missing(db: sa.Connection, kind: str, name: str) -> NotFound:
    guess = did_you_mean(name, (row.name for row in credentials.all_of(db, kind)))
    step = f"Store it with `{_COMMANDS[kind].format(name)}`."
    return NotFound(" ".join(filter(None, [f"There is no {kind} {name!r}.", guess, step])))
