"""`lab.secrets` and `lab.connections`. No method gives a stored value back.

Each lab makes these as it opens, so the cipher is imported only when a method needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.exceptions import CredentialError, TabsdataError
from tabsdata_lab.security import revealing, settings
from tabsdata_lab.security.connections import Connection, Definition, Resolved
from tabsdata_lab.security.credentials import Credentials
from tabsdata_lab.security.redaction import Redactor
from tabsdata_lab.security.revealing import Kind
from tabsdata_lab.security.secrets import Secret, check_name
from tabsdata_lab.storage import credentials as rows
from tabsdata_lab.storage.store import Store

if TYPE_CHECKING:
    from tabsdata_lab.security.lab_keys import Rotation

MOST_CHARACTERS = 1 << 16

_TIME = pl.Datetime("us", "UTC")


class _Shelf:
    _kind: Kind

    def __init__(self, store: Store) -> None:
        self._catalog = store.catalog

    def remove(self, name: str) -> None:
        """Delete it for good. A run that needs it fails until it is stored again."""
        from tabsdata_lab.security.store import missing

        with self._catalog.write() as db:
            if not rows.remove(db, self._kind, check_name(self._kind, name)):
                raise missing(db, self._kind, name)

    def __repr__(self) -> str:
        with self._catalog.read() as db:
            names = [row.name for row in rows.all_of(db, self._kind)]
        return f"<{type(self).__name__}: {', '.join(names) or 'none'}>"

    def _write(self, name: str, text: str) -> None:
        from tabsdata_lab.security.store import write

        if len(text) > MOST_CHARACTERS:
            raise CredentialError(
                f"The {self._kind} {name!r} is longer than {MOST_CHARACTERS:,} characters, so it "
                "was not stored. Check that the right text was given."
            )
        write(self._catalog, self._kind, name, text)

    def _entries(self) -> Iterator[tuple[Any, str | None]]:
        """Each row with its text, which is None where the key does not open it."""
        from tabsdata_lab.security.keys import load_key
        from tabsdata_lab.security.lab_keys import lab_key
        from tabsdata_lab.security.store import unsealed

        with self._catalog.read() as db:
            key, found = lab_key(db, load_key()), rows.all_of(db, self._kind)
        return ((row, unsealed(key, self._kind, row.name, row.sealed)) for row in found)


class Secrets(_Shelf):
    """A lab's secrets, which functions use as `td.Secret(name)`."""

    _kind = "secret"

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        revealing.lab_opened(store.path)
        self._path = store.path

    def set(self, name: str, value: str) -> None:
        """Store a value, in place of any that has this name. The next run uses it."""
        check_name("secret", name)
        if not isinstance(value, str) or not value:
            problem = "empty" if isinstance(value, str) else f"of type {type(value).__name__}"
            raise CredentialError(
                f"The value for the secret {name!r} is {problem}, so nothing was stored. Give text."
            )
        self._write(name, value)

    def list(self) -> pl.DataFrame:
        """The names, with the `function` that each was moved out of, if it was given inline."""
        return pl.DataFrame(
            [(r.name, r.updated_at, r.function, text is not None) for r, text in self._entries()],
            {"name": pl.String, "updated_at": _TIME, "function": pl.String, "readable": pl.Boolean},
            orient="row",
        )

    def rotate(self) -> Rotation:
        """Encrypt secrets, Connections and saved code with a new key. Functions keep their versions."""
        from tabsdata_lab.security.lab_keys import rotate

        done = rotate(self._catalog)
        settings.reseal(self._path)
        return done


class Connections(_Shelf):
    """A lab's named addresses with their credentials, used as `td.Connection(name)`."""

    _kind = "connection"

    def __init__(self, store: Store, check: Callable[[Resolved], str]) -> None:
        super().__init__(store)
        self._check = check

    def add(
        self,
        name: str,
        url: str | Secret,
        user: str | Secret | None = None,
        password: str | Secret | None = None,
        credentials: Credentials | None = None,
        **options: str | float | Secret,
    ) -> None:
        """Store a Connection, in place of any that has this name. No function changes.

        `options` are for the connector, as `region` is for S3. A value that is a secret, such as
        `td.EnvironmentSecret`, is kept as a reference and read by each run.
        """
        check_name("connection", name)
        self._write(name, Definition.of(url, user, password, credentials, options).to_text())

    def list(self) -> pl.DataFrame:
        """Each `url` without its credentials, and the names of the `options`."""
        listed = []
        for row, text in self._entries():
            shown = Definition.from_text(text).shown() if text else (None, None, None)
            listed.append((row.name, *shown, row.updated_at, text is not None))
        texts = dict.fromkeys(("name", "url", "user", "options"), pl.String)
        return pl.DataFrame(
            listed, {**texts, "updated_at": _TIME, "readable": pl.Boolean}, orient="row"
        )

    def test(self, name: str) -> str:
        """Connect, and say what answered. Raises a TabsdataError where that fails."""
        from tabsdata_lab.security.store import read

        with revealing.looking_in(partial(read, self._catalog)) as keeper:
            resolved = Connection(name).resolve()
            try:
                answer = self._check(resolved)
                return Redactor(keeper.revealed)(answer)
            except Exception as error:
                kind = "" if isinstance(error, TabsdataError) else f"{type(error).__name__}: "
                reason = Redactor(keeper.revealed)(f"{kind}{error}")
        # Raised out here, so that it is not chained to a driver's error that quotes the URL.
        raise CredentialError(f"The connection {name!r} does not work. {reason}")
