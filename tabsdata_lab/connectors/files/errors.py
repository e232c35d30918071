"""The errors that readers and writers share."""

from __future__ import annotations

from tabsdata_lab.exceptions import DestinationConfigurationError, SourceConfigurationError


class FormatConfigurationError(SourceConfigurationError, DestinationConfigurationError):
    """A file format is unknown, or was given options that it cannot work with."""


def first_line(error: BaseException) -> str:
    """A library's complaint, without its advice on options that our users do not have."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return (text.strip() or type(error).__name__).splitlines()[0].rstrip(".")[:300]


def shown(value: object) -> str:
    """A value as a message quotes it."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
