"""Temporary room on disk, which even a process that is killed does not leave for long."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
import weakref
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path


class Scratch:
    """A private temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        _sweep_once()
        self.path = Path(tempfile.mkdtemp(prefix=own_prefix()))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def own_prefix() -> str:
    """A temporary file or folder whose name begins so is swept up once this process has ended."""
    return f"{_prefix()}{os.getpid()}-"


def sweep(*, own: bool = False) -> None:
    """Remove what processes that have ended left, and with `own`, what this one has."""
    for left in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        pid = left.name.removeprefix(_prefix()).partition("-")[0]
        if pid.isdecimal() and (own if int(pid) == os.getpid() else _has_ended(int(pid))):
            with suppress(OSError):  # it may be another user's
                shutil.rmtree(left) if left.is_dir() else left.unlink()


_sweep_once = cache(sweep)


def _has_ended(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@cache
def _prefix() -> str:
    """Machines and containers may share the folder, and have process numbers of their own."""
    place = platform.node()
    with suppress(OSError):
        place += str(Path("/proc/self/ns/pid").readlink())
    return f"tdlab-sql-{zlib.crc32(place.encode()):08x}-"
