"""How much a shared lab spends on one query."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tabsdata_lab.exceptions import QueryError, TabsdataError

WATCH_SECONDS = 0.02  # between two looks at a query that may have to be stopped

_WHO_SETS_THEM = "An admin sets the limits, with the options of `tdlab serve`."


@dataclass(frozen=True)
class Limits:
    """For each query, diff, page or profile. `spill_mb` bounds what it spills to disk, and again
    the size of a query's result. Queries beyond `at_once` wait for their turn."""

    seconds: float = 60
    memory_mb: int = 1_000
    spill_mb: int = 10_000
    at_once: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < 10**9:
                raise TabsdataError(f"The limit {name} is {value!r}. Give a number above 0.")

    def settings(self) -> dict[str, str]:
        return {
            "memory_limit": f"{self.memory_mb}MB",
            "max_temp_directory_size": f"{self.spill_mb}MB",
        }

    def too_slow(self) -> QueryError:
        return _past(f"took more than {self.seconds:g} s")

    def too_large(self) -> QueryError:
        return _past(
            f"needs more than {self.memory_mb:,} MB of memory or {self.spill_mb:,} MB of disk"
        )


def nobody_waits() -> QueryError:
    return QueryError("The query was stopped, since nobody waits for it.")


def _past(what: str) -> QueryError:
    return QueryError(
        f"The query {what}, and was stopped. Narrow it, or read the table and work on it where "
        f"you are. {_WHO_SETS_THEM}"
    )


in_force: ContextVar[Limits | None] = ContextVar("limits", default=None)

# Set once nobody is waiting for the answer any more.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def limited(limits: Limits) -> Iterator[None]:
    """Hold all that this thread asks of DuckDB to the limits."""
    earlier = in_force.set(limits)
    try:
        yield
    finally:
        in_force.reset(earlier)
