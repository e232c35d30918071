"""Keeping packing away from the files of a version that some object may still read.

A lease is a shared lock on one byte of an empty file, in a range that stands for its version. It ends
with its object or its process, and takes no write access. Packing locks the whole range.
"""

from __future__ import annotations

import os
import time
import weakref
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from tabsdata_lab.storage.catalog import LOCK_WAIT_SECONDS
from tabsdata_lab.storage.folder import Lease
from tabsdata_lab.storage.records import Part
from tabsdata_lab.storage.sqlite import has_ofd_locks, set_lock

LEASES = "parts.lock"
LARGE = 1 << 20  # bytes. A smaller list of files is never packed, and so needs no lease
_RANGE = 1 << 24
_PACKER = 0  # the range before those of versions


def size_of(parts: Iterable[Part]) -> int:
    return sum(part.size for part in parts)


def _range_of(table: str, number: int) -> int:
    """Two versions that share a range only wait for each other's leases."""
    return (zlib.crc32(f"{table}@{number}".encode()) + 1) * _RANGE


class Leases:
    def __init__(self, folder: Path) -> None:
        self._file = folder / LEASES
        self._descriptor: int | None = None
        self._serial = count()

    def make_file(self) -> None:
        """Ahead of any need, since a reader may not be allowed to."""
        with suppress(OSError):
            self._file.parent.mkdir(exist_ok=True)
            self._file.touch(exist_ok=False)

    def take(self, table: str, number: int) -> Lease:
        """Where it cannot lock, nothing can be packed either."""
        lease, byte = Lease(), _range_of(table, number) + next(self._serial) % _RANGE
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        with suppress(OSError):
            if has_ofd_locks():
                descriptor = self._opened()
                # A packer has the range only while its catalog transaction commits.
                while not set_lock(descriptor, "shared", byte, 1) and time.monotonic() < deadline:
                    time.sleep(0.001)
                weakref.finalize(lease, self._end, descriptor, byte, os.getpid()).atexit = False
        return lease

    def _opened(self) -> int:
        """One descriptor serves any number of leases."""
        if (descriptor := self._descriptor) is None:
            descriptor = self._descriptor = os.open(self._file, os.O_RDONLY | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _end(self, descriptor: int, byte: int, pid: int) -> None:
        if pid == os.getpid():  # a forked child shares its parent's locks
            with suppress(OSError):
                set_lock(descriptor, "none", byte, 1)

    def exclude_readers(self, versions: Iterable[tuple[str, int]], stack: ExitStack) -> bool:
        """Until `stack` closes. False if one of these versions has a lease."""
        return self._exclude((_range_of(*version) for version in versions), stack)

    def exclude_packers(self, stack: ExitStack) -> bool:
        """Until `stack` closes. False if one is at work."""
        return self._exclude([_PACKER], stack)

    def has_packer(self) -> bool:
        if not has_ofd_locks():
            return False
        with self._file.open("ab") as file:
            return not set_lock(file.fileno(), "exclusive", _PACKER, _RANGE)

    def _exclude(self, starts: Iterable[int], stack: ExitStack) -> bool:
        """Also False where this process may not write, or cannot lock."""
        with suppress(OSError):
            descriptor = stack.enter_context(self._file.open("ab")).fileno()
            locks = (set_lock(descriptor, "exclusive", start, _RANGE) for start in starts)
            return has_ofd_locks() and all(locks)
        return False
