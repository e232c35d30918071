"""Picking the connector for a path or a URL."""

from __future__ import annotations

import os
import re
from typing import Any

from tabsdata_lab.connectors.plugin import Plugin
from tabsdata_lab.exceptions import DestinationConfigurationError, SourceConfigurationError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def connector_for(role: str, address: Any) -> Plugin:
    """`role` is "source" or "destination". A plugin stands for itself."""
    if isinstance(address, Plugin):
        return address
    for path in address if isinstance(address, list) else [address]:
        found = _SCHEME.match(os.fspath(path))
        if found and found[1].lower() != "file":
            error = SourceConfigurationError if role == "source" else DestinationConfigurationError
            # Only the scheme is quoted: the rest may hold a password.
            raise error(
                f"No connector serves {found[1]}:// as a {role}. Give a file's path, or a plugin."
            )
    from tabsdata_lab.connectors.files.local import LocalFileDestination, LocalFileSource

    return LocalFileSource(address) if role == "source" else LocalFileDestination(address)
