"""Telling a running plan from one whose process has died.

A plan holds a lock on a file of its own for as long as it runs. The operating system releases it
however the process ends, so no timeout has to be guessed.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tabsdata_lab.storage.folder import STAGING, Folder
from tabsdata_lab.storage.plans import PlanRecord
from tabsdata_lab.storage.records import to_microseconds


def lock_name(plan: PlanRecord) -> str:
    return f"{plan.id}-{to_microseconds(plan.started_at)}.lock"


class Presence:
    def __init__(self, folder: Folder, plan: PlanRecord) -> None:
        """Raises `filelock.Timeout` if the plan is alive elsewhere."""
        self._path = Path(folder.locate(f"{STAGING}/{lock_name(plan)}"))
        self._lock = FileLock(self._path, blocking=False, thread_local=False)
        self._lock.acquire()

    def end(self) -> None:
        self._lock.release()
        with suppress(OSError):
            self._path.unlink()


def is_alive(folder: Folder, plan: PlanRecord) -> bool:
    try:
        Presence(folder, plan).end()
    except (Timeout, PermissionError):  # one who may only read the lab cannot tell
        return True
    return False
