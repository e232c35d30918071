"""A catalog in a SQLite file."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage.catalog import LOCK_WAIT_SECONDS, Catalog

_LOCAL_FILE_SYSTEMS = frozenset(
    "apfs btrfs exfat ext2 ext3 ext4 f2fs hfs ntfs overlay refs tmpfs vfat xfs zfs".split()  # noqa: SIM905
)


class SQLiteCatalog(Catalog):
    _BEGIN_READ = "BEGIN"
    # Upgrading a read lock can fail at once, so the write lock is taken first.
    _BEGIN_WRITE = "BEGIN IMMEDIATE"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locks = path.with_name(f"{path.stem}.locks")
        engine = sa.create_engine(
            "sqlite://", creator=partial(_connect, path), poolclass=sa.QueuePool, max_overflow=-1
        )
        super().__init__(str(path), engine)

    def exists(self) -> bool:
        return self._path.exists()

    def hold(self, name: str) -> Callable[[], None]:
        from filelock import FileLock

        path = self._locks / name
        # A soft lock is a mere file, which would outlive a crash.
        lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
        lock.acquire()

        def release() -> None:
            lock.release()
            with suppress(OSError):
                path.unlink()

        return release

    def is_held(self, name: str) -> bool:
        from filelock import Timeout

        try:
            self.hold(name)()
        except (Timeout, PermissionError):  # one who may only read the lab cannot tell
            return True
        return False

    def tidy_locks(self, in_use: Container[str]) -> None:
        with suppress(OSError):
            for file in self._locks.iterdir():
                if file.name not in in_use:
                    file.unlink(missing_ok=True)

    def integrity_problems(self) -> list[str]:
        with self.read() as db:
            found = db.exec_driver_sql("PRAGMA integrity_check").scalars().all()
        return [f"The catalog: {problem}" for problem in found if problem != "ok"]

    @contextmanager
    def erase(self) -> Iterator[sa.Connection]:
        with self.write() as db:
            db.exec_driver_sql("PRAGMA secure_delete=ON")
            yield db
        # Until a checkpoint, the files still hold the rows as they were.
        with self._transaction("PRAGMA wal_checkpoint(TRUNCATE)"):
            pass

    def _explained(self, error: sa.exc.DBAPIError) -> StorageError:
        return StorageError(
            f"The catalog {self._path} cannot be used: {error.orig}. Check that its disk has "
            "space, that you may write there, and that its file system supports locks."
        )


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(
        path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        db.execute("PRAGMA synchronous=FULL")
        db.execute("PRAGMA fullfsync=ON")  # on macOS, fsync alone leaves data in the drive
        _choose_journal(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _choose_journal(db: sqlite3.Connection, path: Path) -> None:
    """WAL lets readers go on during a commit, but needs memory shared on one machine."""
    local = is_on_local_disk(path)
    if local and db.execute("PRAGMA page_count").fetchone()[0]:
        return  # it may be shared with other machines, which have turned WAL off
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            db.execute(f"PRAGMA journal_mode={'WAL' if local else 'DELETE'}")
            return
        except sqlite3.OperationalError as error:
            # SQLite does not wait for this lock.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def is_on_local_disk(path: Path) -> bool:
    import psutil

    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (
        nearest is not None
        and nearest.fstype.lower() in _LOCAL_FILE_SYSTEMS
        and "remote" not in nearest.opts.split(",")
    )
