"""Putting the credentials that were given inline into the store."""

from __future__ import annotations

import json

import sqlalchemy as sa

from tabsdata_lab.execution.snapshot.capture import Snapshot
from tabsdata_lab.resources.names import short
from tabsdata_lab.resources.specs import Function
from tabsdata_lab.security import store
from tabsdata_lab.security.keys import Key

_STILL_HELD = "The notebook or file itself still holds"


def move_credentials(
    db: sa.Connection, key: Key, function: Function, snapshot: Snapshot
) -> list[str]:
    """Returns notices. They are given each time, for as long as the code spells a value out."""
    moved, name, notices = snapshot.identity.secrets, short(function.name), []
    for secret, value in moved.items():
        store.save(db, key, "secret", secret, value, function=function.name)
    if moved:
        notices.append(
            f"What {name} was given inline is now in the credential store, as {', '.join(moved)}. "
            f"{_STILL_HELD} it: use td.Connection or td.Secret there before you share it."
        )
    if snapshot.secrets.literals:
        notices.append(
            f"The code of {name} spells out a credential, which the lab keeps only encrypted. "
            f"{_STILL_HELD} it: use td.Secret(name).secret_value there before you share it."
        )
    return notices


def sealed_hidden(key: Key, function: Function, snapshot: Snapshot) -> bytes | None:
    values = sorted(snapshot.secrets.hidden)
    return key.seal(json.dumps(values).encode(), f"hidden {function.digest}") if values else None
