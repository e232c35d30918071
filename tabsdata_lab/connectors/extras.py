"""Loading a driver that is installed only with one of the package's extras."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tabsdata_lab.exceptions import TabsdataError


class MissingDriver(TabsdataError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> Any:
    """Import `module`, which comes with `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingDriver(
            f"This needs {module}, which cannot be imported ({error}). In your clone of "
            f'Tabsdata Lab, run: pip install ".[{extra}]"'
        ) from None
