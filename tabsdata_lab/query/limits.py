"""The memory that any query may use, the limits on a served one, and their watchdog."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tabsdata_lab.exceptions import QueryError, TabsdataError

_POLL_SECONDS = 0.02
_REPEAT_SECONDS = 0.005
_RESERVED_BYTES = 10**9  # for Python, polars, and the kernel or server beside a worker


def query_memory() -> int:
    """The bytes that DuckDB may hold before it spills.

    Its own choice, 80% of what there is, leaves too little in a small container.
    """
    import psutil

    given = os.environ.get("TDLAB_MEMORY_MB") or None
    if given and not (given.isdecimal() and int(given)):
        raise QueryError(f"TDLAB_MEMORY_MB is {given!r}. Set it to a number such as 2000.")
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    total = min(limits + ([int(given) * 10**6] if given else []))
    return int(max(total * 4 // 5 - _RESERVED_BYTES, total // 4))


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of this process's cgroup and of each above it, in either version of cgroups."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(path.lstrip("/"))
        # A container may have its own cgroup mounted as the root.
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # "max" is no limit
                yield int((root / "sys/fs/cgroup" / mount / group / name).read_text())


@dataclass(frozen=True)
class Limits:
    """What one query, diff, page or profile may use.

    Attributes:
        spill_mb: Bounds what it spills to disk and, separately, the size of its result.
        at_once: How many queries run concurrently. Others wait in a queue.
    """

    seconds: float = 60
    memory_mb: int = 1_000
    spill_mb: int = 10_000
    at_once: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < 10**9:
                raise TabsdataError(f"The limit {name} is {value!r}. Give a number above 0.")

    def settings(self) -> dict[str, str]:
        """The limits that DuckDB enforces itself, as its settings."""
        return {
            "memory_limit": f"{self.memory_mb}MB",
            "max_temp_directory_size": f"{self.spill_mb}MB",
        }

    def too_slow(self) -> QueryError:
        return _exceeded(f"took more than {self.seconds:g} s")

    def too_large(self) -> QueryError:
        return _exceeded(
            f"needs more than {self.memory_mb:,} MB of memory or {self.spill_mb:,} MB of disk"
        )


def _exceeded(what: str) -> QueryError:
    return QueryError(
        f"The query {what}, and was stopped. Narrow it, or read the table and work on it where "
        "you are. An admin sets the limits, with the options of `tdlab serve`."
    )


# The limits of the call being served. None in an embedded lab, which has no limits.
current_limits: ContextVar[Limits | None] = ContextVar("limits", default=None)

# An event that the server sets when the caller disconnects or cancels.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@contextmanager
def limited(limits: Limits) -> Iterator[None]:
    """Apply the limits to all the DuckDB work of this context."""
    token = current_limits.set(limits)
    try:
        yield
    finally:
        current_limits.reset(token)


class Watchdog(threading.Thread):
    """Stops a query that passes a limit, or whose caller has gone, while its `with` block lasts.

    Args:
        stop: Stops the query. It is called until the block ends, since DuckDB loses an interrupt
            that lands between two statements.
        is_too_large: Whether the query has passed a limit on memory that DuckDB does not enforce.

    Attributes:
        error: Why the query was stopped, if it was.
    """

    def __init__(
        self,
        limits: Limits,
        stop: Callable[[], object],
        is_too_large: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(daemon=True)
        self.error: QueryError | None = None
        self._limits, self._stop_query, self._is_too_large = limits, stop, is_too_large
        self._cancelled = cancel_event.get()
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()

    def run(self) -> None:
        deadline = time.monotonic() + self._limits.seconds
        while not (error := self._violation(deadline)):
            if self._finished.wait(min(deadline - time.monotonic(), _POLL_SECONDS)):
                return
        self.error = error
        while not self._finished.is_set():
            self._stop_query()
            self._finished.wait(_REPEAT_SECONDS)

    def _violation(self, deadline: float) -> QueryError | None:
        if time.monotonic() > deadline:
            return self._limits.too_slow()
        if self._cancelled and self._cancelled.is_set():
            return QueryError("The query was stopped, since nobody waits for it.")
        return self._limits.too_large() if self._is_too_large() else None
