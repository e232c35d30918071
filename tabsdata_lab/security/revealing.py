"""Where this process gets stored credentials from, and whom it tells of each one that it reads.

In a worker, that is the coordinator. Anywhere else, it is the lab that was opened last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from tabsdata_lab.exceptions import TabsdataError

Kind = Literal["secret", "connection"]
LookUp = Callable[[Kind, str], str]


class CredentialError(TabsdataError):
    """A secret or a Connection is malformed, or cannot be read."""


def _no_lab(kind: Kind, name: str) -> str:
    raise CredentialError(
        f"The {kind} {name!r} is kept in a lab, and none is open. Open it first, with td.Lab()."
    )


class Keeper:
    """Gives out stored credentials, and remembers every value that was read."""

    def __init__(self, look_up: LookUp, announce: Callable[[str], object] | None = None) -> None:
        self.look_up = look_up
        self.revealed: set[str] = set()
        self._announce = announce

    def note(self, value: str) -> None:
        if value and value not in self.revealed:
            if self._announce:
                self._announce(value)
            self.revealed.add(value)


# Not a context variable, since the threads that user code starts must find it too.
_of_process = [Keeper(_no_lab)]
_of_call: ContextVar[LookUp | None] = ContextVar("look_up", default=None)


def keeper() -> Keeper:
    return _of_process[-1]


def look_up(kind: Kind, name: str) -> str:
    return (_of_call.get() or keeper().look_up)(kind, name)


def lab_opened(look_up: LookUp) -> None:
    _of_process[0].look_up = look_up


@contextmanager
def during_run(keeper: Keeper) -> Iterator[None]:
    _of_process.append(keeper)
    try:
        yield
    finally:
        _of_process.pop()


@contextmanager
def looking_in(look_up: LookUp) -> Iterator[None]:
    """For this thread, use one lab, whichever was opened last."""
    token = _of_call.set(look_up)
    try:
        yield
    finally:
        _of_call.reset(token)
