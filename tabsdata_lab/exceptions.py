"""Every error of ours. Each message says what is wrong, where, and what to do next."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class TabsdataError(Exception):
    """The base of every error that Tabsdata Lab raises."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[39m: {self}"]


class NotFound(TabsdataError):
    """No table, function, version, plan or tag has that name."""

    @classmethod
    def among(cls, kind: str, name: str, known: Iterable[str], next_step: str) -> NotFound:
        return cls(f"There is no {kind} {name!r}. {did_you_mean(name, known) or next_step}")


class InvalidReference(TabsdataError):
    """A name or a table reference is malformed."""


class DecoratorConfigurationError(TabsdataError):
    """The arguments of a publisher, transformer or subscriber make no sense."""


class SourceConfigurationError(TabsdataError):
    """A source was given arguments that it cannot work with."""


class DestinationConfigurationError(TabsdataError):
    """A destination was given arguments that it cannot work with."""


class RegistrationError(TabsdataError):
    """A function cannot be saved, or does not fit with those already registered."""


class SourceError(TabsdataError):
    """A source could not be read."""


class DestinationError(TabsdataError):
    """A destination could not be written."""


class CredentialError(TabsdataError):
    """A secret or a Connection is malformed, or cannot be read."""


class ResultError(TabsdataError):
    """What a function returned cannot go into its tables."""


class CheckFailed(ResultError):
    """Rows failed one of a table's checks."""


class QueryError(TabsdataError):
    """A query or a diff cannot be answered."""


class Conflict(TabsdataError):
    """The lab's present state does not allow the operation."""


class StorageError(TabsdataError):
    """The lab's files cannot be opened or written, or are damaged."""


class Unauthorized(TabsdataError):
    """A server was given no token, or one that is unknown, expired or revoked."""


class Forbidden(TabsdataError):
    """The user lacks a permission."""


class InvalidCall(TabsdataError):
    """The arguments of a call to a shared lab make no sense, or are past a limit."""


class ServerError(TabsdataError):
    """A server cannot be reached or started, or broke off its answer."""


class PlanFailed(TabsdataError):
    """A plan that was waited for did not commit. `plan` has its runs and logs."""

    def __init__(self, message: str, plan: Any = None) -> None:
        super().__init__(message)
        self.plan = plan


class CustomException(TabsdataError):
    """Raise this in a function to fail its run at once, without retries."""

    def __init__(self, message: str, error_code: str | int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.error_code = error_code

    def __str__(self) -> str:
        return self.message if self.error_code is None else f"[{self.error_code}] {self.message}"


def name_of_error(error: TabsdataError) -> str:
    """Its class, or the nearest base that `error_named` knows."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def error_named(name: str, message: str) -> TabsdataError:
    """An error that another process raised, of the same class where that is one of these."""
    kind = globals().get(name)
    is_ours = isinstance(kind, type) and issubclass(kind, TabsdataError)
    return (kind if kind and is_ours else TabsdataError)(message)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""

    def last_word(text: str) -> str:
        return text.rpartition("/")[2].lower()

    by_word = {last_word(candidate): candidate for candidate in known}
    nearest = difflib.get_close_matches(last_word(name), by_word, n=1)
    return f"Did you mean {by_word[nearest[0]]!r}?" if nearest else ""


def _missing(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    unsupported = import_module("tabsdata_lab.tableframe.unsupported")
    raise unsupported.missing_name(name, __name__, globals())


# Set this way so that type checkers still catch a misspelt name.
globals()["__getattr__"] = _missing
