"""What a database's URL means by itself."""

from __future__ import annotations

from typing import NoReturn

from tabsdata_lab.connectors.databases.connecting import connected, explain, kind_of
from tabsdata_lab.exceptions import (
    DestinationConfigurationError,
    SourceConfigurationError,
    SourceError,
)
from tabsdata_lab.security.connections import Resolved
from tabsdata_lab.security.urls import is_odbc_string, scheme_of


def source(address: str | list[str]) -> NoReturn:
    raise SourceConfigurationError(
        "A database's URL does not say what to read. Give "
        f'td.{_prefix(address)}Source(url, "SELECT ...") as the source.'
    )


def destination(address: str | list[str]) -> NoReturn:
    raise DestinationConfigurationError(
        "A database's URL does not say which table to write. Give "
        f'td.{_prefix(address)}Destination(url, "table") as the destination.'
    )


def check(resolved: Resolved) -> str:
    is_odbc = is_odbc_string(resolved.url)
    if not is_odbc and not resolved.scheme:
        raise SourceError("Its secret holds neither a URL nor an ODBC string. Correct that.")
    module = "mssql" if is_odbc else kind_of(resolved.scheme)[0]
    with connected(resolved, module, SourceError) as session:
        try:
            return f"Connected to {session.product} {session.version()}."
        except Exception as cause:
            reason = explain(cause, resolved, "Check the address.")
            raise SourceError(f"Cannot use {resolved.label}: {reason}") from None


def _prefix(address: str | list[str]) -> str:
    return kind_of(scheme_of(address[0] if isinstance(address, list) else address))[1]
