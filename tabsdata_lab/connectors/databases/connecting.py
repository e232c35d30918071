"""What database sources and destinations share: an address, and a session opened from it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from urllib.parse import quote

from tabsdata_lab.connectors.databases.session import Session
from tabsdata_lab.connectors.databases.values import Unfit
from tabsdata_lab.connectors.extras import MissingDriver
from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.security import urls
from tabsdata_lab.security.connections import Connection, Endpoint, Resolved, is_secret_option
from tabsdata_lab.security.credentials import Credentials
from tabsdata_lab.security.secrets import Secret

Address = str | os.PathLike[str] | Connection | Secret

# For each scheme: its session's module, and the start of its classes' names.
KINDS = {
    "postgres": ("postgres", "Postgres"),
    "postgresql": ("postgres", "Postgres"),
    "mysql": ("mysql", "MySQL"),
    "mariadb": ("mysql", "MariaDB"),
    "sqlite": ("sqlite", "SQLite"),
    "oracle": ("oracle", "Oracle"),
    "mssql": ("mssql", "MSSQL"),
}
ANY_KIND = ("alchemy", "SQL")

# Drivers repeat the statement, which may hold a great many rows.
_STATEMENT = re.compile(r"\s*(Query was:|\[SQL:|\(Background on this error).*", re.DOTALL)
_UNENDED = re.compile(r"(?<![.?])(?=(\nLINE \d+:.*\n *\^)?\n(DETAIL|HINT|CONTEXT):)(?<!\^)")
_NOISE = re.compile(
    r"[A-Z_]{2,}: (\[libpq\] )?|\.? SQLSTATE: \w+|\n *\^|\nLINE \d+:.*"
    r"|You will need to rewrite or cast the expression\."  # of a statement that is ours
)
_GONE = re.compile(
    r"(?i)server closed|lost connection|gone away|terminating connection|no connection"
    r"|connection (was )?(reset|killed|closed|lost|not open)|broken pipe|link failure|shutdown"
    r"|closed the connection|could not (send|receive) data"
)


def kind_of(scheme: str) -> tuple[str, str]:
    return KINDS.get(scheme.partition("+")[0], ANY_KIND)


@contextmanager
def connected(
    address: Resolved,
    module: str,
    error: type[TabsdataError],
    *,
    writes: bool = False,
    notice: Callable[[str], Any] = lambda sentence: None,
) -> Iterator[Session]:
    try:
        session = import_module(f"{__package__}.{module}").SESSION(address, writes, notice)
    except MissingDriver:
        raise
    except Exception as cause:
        advice = "Check the address and the credentials, and that the server is running."
        raise error(
            f"Cannot connect to {address.label}: {explain(cause, address, advice)}"
        ) from None
    try:
        yield session
    finally:
        with suppress(Exception):  # a broken connection must not hide what broke it
            session.close()


def explain(cause: Exception, address: Resolved, advice: str) -> str:
    """The reason and what to do, without any credential."""
    if isinstance(cause, Unfit | TabsdataError):
        reason, advice = str(cause), ""
    else:
        cause = getattr(cause, "orig", None) or cause
        is_numbered = len(cause.args) == 2 and isinstance(cause.args[0], int)
        said = str(cause.args[1] if is_numbered else cause) or type(cause).__name__
        for form in _credentials(address):
            said = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", urls.MASK, said)
        said = _UNENDED.sub(".", _STATEMENT.sub("", said))
        reason = " ".join(_NOISE.sub("", said).split())[:600]
        if _GONE.search(reason):
            advice = "The connection was lost. Once the server is back, recover the plan."
    return f"{reason.rstrip('.')}{'' if reason.endswith('?') else '.'} {advice}".strip()


def _credentials(address: Resolved) -> list[str]:
    """Each as a driver might repeat it, the longest first."""
    found = [address.url[start:end] for start, end, _ in urls.find_credentials(address.url)]
    found += [value for name, value in address.options.items() if is_secret_option(name, value)]
    values = filter(None, [address.password, *found])
    return sorted({f for v in values for f in (v, quote(v, safe=""))}, key=len, reverse=True)


class Database:
    _misconfigured: type[TabsdataError]
    # The session that serves this class. None leaves it to the URL's scheme.
    _module: str | None = None
    _endpoint: Endpoint

    @property
    def uri(self) -> str:
        """The address, with any password masked."""
        return self._endpoint.label

    @uri.setter
    def uri(self, uri: Address) -> None:
        self._set_address(uri, self.credentials)

    @property
    def credentials(self) -> Credentials | None:
        return self._endpoint.credentials

    @credentials.setter
    def credentials(self, credentials: Credentials | None) -> None:
        self._endpoint.credentials = Endpoint("", credentials).credentials

    def _set_address(self, uri: Address, credentials: Credentials | None) -> None:
        address = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
        if self._module == "sqlite" and isinstance(address, str) and not urls.scheme_of(address):
            address = f"sqlite:///{quote(address, safe='/:~ ')}"
        endpoint = Endpoint(address, credentials)
        if endpoint.scheme is not None:
            self._module_for(endpoint.scheme)
        self._endpoint = endpoint

    def _module_for(self, scheme: str) -> str:
        # Only the scheme is quoted: the rest may hold a password.
        if not scheme:
            if self._module == "mssql":
                return "mssql"
            raise self._misconfigured(
                f"{type(self).__name__} takes a URL such as scheme://host:port/database, or a "
                "td.Connection, and was given text with no scheme."
            )
        module, prefix = kind_of(scheme)
        if self._module not in (None, "alchemy", module):
            role = getattr(self, "_role", "").title()
            raise self._misconfigured(
                f"{type(self).__name__} cannot use a {scheme}:// URL. Use td.{prefix}{role}."
            )
        return self._module or module

    def _texts(self, parameter: str, given: object, what: str) -> list[str]:
        items = list(given) if isinstance(given, list | tuple) else [given]
        texts = [item for item in items if isinstance(item, str) and item.strip()]
        if not items or len(texts) < len(items):
            raise self._misconfigured(
                f"{type(self).__name__} was given {parameter}={given!r}. Give {what}, or a list."
            )
        return texts

    def _check_choice(self, parameter: str, given: str, *choices: str) -> None:
        if given not in choices:
            raise self._misconfigured(
                f"{type(self).__name__} was given {parameter}={given!r}. Choose one of "
                f"{', '.join(map(repr, choices))}."
            )
