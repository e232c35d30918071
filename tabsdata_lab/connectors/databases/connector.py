"""What database sources and destinations share: an address, a session, and clean error messages."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from urllib.parse import quote

from tabsdata_lab.connectors.databases import slot
from tabsdata_lab.connectors.databases.dialects import GENERIC, ODBC, Dialect, dialect_for
from tabsdata_lab.connectors.databases.dialects.base import Session
from tabsdata_lab.connectors.databases.values import Refusal
from tabsdata_lab.connectors.extras import MissingDriver
from tabsdata_lab.exceptions import (
    DestinationConfigurationError,
    SourceConfigurationError,
    SourceError,
    TabsdataError,
)
from tabsdata_lab.security import urls
from tabsdata_lab.security.connections import (
    Connection,
    Credentials,
    Endpoint,
    Resolved,
    is_secret_option,
)
from tabsdata_lab.security.secrets import Secret

Address = str | os.PathLike[str] | Connection | Secret

# These clean the messages of every driver, since the generic dialect may use any of them.
# Drivers repeat the statement, which may hold a great many rows.
_STATEMENT = re.compile(r"\s*(Query was:|\[SQL:|\(Background on this error).*", re.DOTALL)
_MISSING_FULL_STOP = re.compile(
    r"(?<![.?])(?=(\nLINE \d+:.*\n *\^)?\n(DETAIL|HINT|CONTEXT):)(?<!\^)"
)
_NOISE = re.compile(
    r"[A-Z_]{2,}: (\[libpq\] )?|\.? SQLSTATE: \w+|\n *\^|\nLINE \d+:.*"
    r"|You will need to rewrite or cast the expression\."  # the user did not write the statement
)
_CONNECTION_LOST = re.compile(
    r"(?i)server closed|lost connection|gone away|terminating connection|no connection"
    r"|connection (was )?(reset|killed|closed|lost|not open)|broken pipe|link failure|shutdown"
    r"|closed the connection|could not (send|receive) data"
)


class DatabaseConnector:
    """The address, credentials and argument checks of `SQLSource` and `SQLDestination`."""

    _misconfigured: type[TabsdataError]
    _role: str
    _dialect: Dialect | None = None  # None: the URL's scheme decides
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
        endpoint = Endpoint(os.fspath(uri) if isinstance(uri, os.PathLike) else uri, credentials)
        if endpoint.scheme is not None:
            self._dialect_for(endpoint.scheme)
        self._endpoint = endpoint

    def _dialect_for(self, scheme: str) -> Dialect:
        """The dialect to connect with. Refuses a scheme that this class does not serve."""
        # Errors quote only the scheme: the rest may hold a password.
        if not scheme:
            if self._dialect == ODBC:
                return ODBC
            raise self._misconfigured(
                f"{type(self).__name__} takes a URL such as scheme://host:port/database, or a "
                "td.Connection, and was given text with no scheme."
            )
        found = dialect_for(scheme)
        dialect = self._dialect or found
        if dialect.module not in (found.module, GENERIC.module):
            raise self._misconfigured(
                f"{type(self).__name__} cannot use a {scheme}:// URL. Use "
                f"td.{found.class_prefix}{self._role.title()}."
            )
        return dialect

    def _text_list(self, parameter: str, given: object, what: str) -> list[str]:
        """An argument that is one text or a list of them, as a list."""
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


@contextmanager
def open_session(
    address: Resolved,
    dialect: Dialect,
    error: type[TabsdataError],
    *,
    writes: bool = False,
    notice: Callable[[str], Any] = lambda sentence: None,
) -> Iterator[Session]:
    """Connect, or raise `error`. The session is closed on exit, which rolls back open work."""
    try:
        session = dialect.session_class()(address, writes, notice)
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
    """The reason for a failure and what to do about it, with every credential masked."""
    if isinstance(cause, Refusal | TabsdataError):
        reason, advice = str(cause), ""
    else:
        cause = getattr(cause, "orig", None) or cause
        is_numbered = len(cause.args) == 2 and isinstance(cause.args[0], int)
        message = str(cause.args[1] if is_numbered else cause) or type(cause).__name__
        for form in _credentials(address):
            message = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", urls.MASK, message)
        message = _MISSING_FULL_STOP.sub(".", _STATEMENT.sub("", message))
        reason = " ".join(_NOISE.sub("", message).split())[:600]
        if _CONNECTION_LOST.search(reason):
            advice = "The connection was lost. Once the server is back, recover the plan."
    return f"{reason.rstrip('.')}{'' if reason.endswith('?') else '.'} {advice}".strip()


def _credentials(address: Resolved) -> list[str]:
    """The address's credentials, both plain and URL-escaped, longest first."""
    found = [address.url[start:end] for start, end, _ in urls.find_credentials(address.url)]
    found += [value for name, value in address.options.items() if is_secret_option(name, value)]
    values = filter(None, [address.password, *found])
    return sorted({f for v in values for f in (v, quote(v, safe=""))}, key=len, reverse=True)


# What `connectors.addresses` calls for a database's URL.


def source(address: str | list[str]) -> NoReturn:
    raise SourceConfigurationError(
        "A database's URL does not say what to read. Give "
        f'td.{_class_prefix(address)}Source(url, "SELECT ...") as the source.'
    )


def destination(address: str | list[str]) -> NoReturn:
    raise DestinationConfigurationError(
        "A database's URL does not say which table to write. Give "
        f'td.{_class_prefix(address)}Destination(url, "table") as the destination.'
    )


def check(resolved: Resolved) -> str:
    """Connect, and return a sentence with the server's product and version."""
    is_odbc = urls.is_odbc_string(resolved.url)
    if not is_odbc and not resolved.scheme:
        raise SourceError("Its secret holds neither a URL nor an ODBC string. Correct that.")
    dialect = ODBC if is_odbc else dialect_for(resolved.scheme)
    with open_session(resolved, dialect, SourceError) as session:
        try:
            found = f"Connected to {session.product} {session.version()}."
            held = slot.statuses(session) if dialect.module == "postgres" else []
            return " ".join([found, *(f"The {status}." for status in held)])
        except Exception as cause:
            reason = explain(cause, resolved, "Check the address.")
            raise SourceError(f"Cannot use {resolved.label}: {reason}") from None


def _class_prefix(address: str | list[str]) -> str:
    url = address[0] if isinstance(address, list) else address
    return dialect_for(urls.scheme_of(url)).class_prefix
