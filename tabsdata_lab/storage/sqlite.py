"""A catalog in a SQLite file, whose locks survive whatever else the process does with the files.

SQLite uses POSIX record locks, and a process loses all of those on a file when it closes any
descriptor of it, as a copy, a zip or a hash does. Another process would then take itself for the only
one, and delete the write-ahead log (WAL) that this one still commits to. So each connection also takes
open file description (OFD) locks. They conflict with SQLite's, and end only with their own descriptor.
"""

from __future__ import annotations

import os
import sqlite3
import struct
import sys
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

import sqlalchemy as sa

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage.catalog import (
    LOCK_WAIT_SECONDS,
    Catalog,
    CatalogDisconnected,
    WriteFailed,
)

if sys.platform != "win32":  # there, SQLite's locks already belong to a handle
    import fcntl

_LOCAL_FILE_SYSTEMS = frozenset(
    "apfs btrfs exfat ext2 ext3 ext4 f2fs hfs ntfs overlay refs tmpfs vfat xfs zfs".split()  # noqa: SIM905
)
_DATABASE, _WAL, _WAL_INDEX, _JOURNAL = "", "-wal", "-shm", "-journal"


class _Range(NamedTuple):
    file: str
    start: int
    length: int = 1


# SQLite's own ranges (https://sqlite.org/walformat.html#locks). A shared lock on each forbids:
_DELETE_WAL = _Range(_DATABASE, 2**30 + 2, 510)
_RESET_INDEX = _Range(_WAL_INDEX, 128)
_CHECKPOINT = _Range(_WAL_INDEX, 123)
# Ours, in the page that SQLite leaves unused for its locks.
_OPEN_OR_CLOSE, _WRITE, _READ = (_Range(_DATABASE, 2**30 + 512 + n) for n in range(3))

_connections: WeakValueDictionary[int, Connection] = WeakValueDictionary()
_lingering: dict[Path, Connection] = {}  # closed, but with its locks, until the next one closes


class Connection(sqlite3.Connection):
    """Made by `connect`. Each transaction runs inside `locked`."""

    is_read_only = False

    def __init__(self, path: Path, query: str = "") -> None:
        self._path = path
        self._descriptors: dict[str, int] = {}
        self._inodes: dict[str, int | None] = {}
        self._modified: int | None = None  # of a file that it reads with no locks
        super().__init__(
            path.as_uri() + query,
            timeout=LOCK_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        _connections[id(self)] = self

    @contextmanager
    def locked(self, *, write: bool) -> Iterator[None]:
        has_wal = _WAL in self._inodes
        try:
            if write:
                self._lock(_WRITE, "exclusive")
                self.check_attached()
            if has_wal and not write:
                self._lock(_CHECKPOINT, "shared")
            elif not has_wal and write:
                self._lock(_READ, "exclusive")
            elif not has_wal:
                self._lock(_WRITE, "shared")  # so that new readers queue behind a waiting writer
                self._lock(_READ, "shared")
                self._try(_WRITE, "none")
            yield
        finally:
            for held in (_CHECKPOINT, _READ, _WRITE):
                self._try(held, "none")
        if write:
            self.check_attached()
        if self._modified not in (None, _modified(self._path)):
            raise StorageError(f"The catalog {self._path} changed while it was read. Try again.")

    def check_attached(self) -> None:
        """Raise if the files that it has open are no longer those that other processes find."""
        for file, inode in self._inodes.items():
            if _inode(self._path, file) != inode:
                raise _detached(self._path, file)

    def close(self) -> None:
        if _WAL_INDEX not in self._descriptors:
            super().close()
            self._close_descriptors()
            return
        if earlier := _lingering.pop(self._path, None):
            earlier._close_descriptors()
        # The last to close folds the WAL into the database, which a detached one must not do.
        with suppress(OSError, CatalogDisconnected):
            self.check_attached()
            if self._try(_OPEN_OR_CLOSE, "exclusive"):
                self._keep_wal("none")
        super().close()
        # Another connection here, perhaps the user's own, would lose its locks with our descriptors.
        if f"{self._path}{_WAL}" in _open_files() and self._keep_wal("shared"):
            self._try(_OPEN_OR_CLOSE, "none")
            _lingering[self._path] = self
        else:
            self._close_descriptors()

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # it never opened
            self.close()

    def _keep_wal(self, kind: str) -> bool:
        """Newer versions of SQLite look at both before they delete the WAL."""
        return self._try(_DELETE_WAL, kind) and self._try(_RESET_INDEX, kind)

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _attach(self) -> None:
        self._watch(_DATABASE)
        self._lock(_OPEN_OR_CLOSE, "exclusive")
        # Connections of one process share a WAL index, so one that is detached spoils a new one.
        # Checked under the lock: the last to close has the deleted files open for a moment.
        opened = _open_files()
        for file in (_WAL, _WAL_INDEX):
            if (
                f"{self._path}{file} (deleted)" in opened
                and f"{self._path} (deleted)" not in opened
            ):
                raise _detached(self._path, file)
        self._lock(_READ, "shared")
        self.execute("PRAGMA synchronous=FULL")
        self.execute("PRAGMA fullfsync=ON")  # on macOS, fsync alone leaves data in the drive
        self._choose_journal()
        self.execute("PRAGMA schema_version").fetchall()  # the first read opens the WAL
        if self.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            self._inodes[_WAL] = _inode(self._path, _WAL)
            self._watch(_WAL_INDEX)
            self._lock(_DELETE_WAL, "shared")
            self._lock(_RESET_INDEX, "shared")
        self._try(_READ, "none")
        self._try(_OPEN_OR_CLOSE, "none")

    def _watch(self, file: str) -> None:
        self._inodes[file] = _inode(self._path, file)
        if has_ofd_locks():
            self._descriptors[file] = os.open(f"{self._path}{file}", os.O_RDWR)

    def _choose_journal(self) -> None:
        """WAL lets readers go on during a commit, but needs memory shared on one machine."""
        local = is_on_local_disk(self._path)
        if local and self.execute("PRAGMA page_count").fetchone()[0]:
            return  # it may be shared with other machines, which have turned WAL off
        for _ in self._attempts():  # SQLite does not wait for this lock
            try:
                self.execute(f"PRAGMA journal_mode={'WAL' if local else 'DELETE'}")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise

    def _lock(self, where: _Range, kind: str) -> None:
        for _ in self._attempts():
            if self._try(where, kind):
                return

    def _try(self, where: _Range, kind: str) -> bool:
        descriptor = self._descriptors.get(where.file)
        return descriptor is None or set_lock(descriptor, kind, where.start, where.length)

    def _attempts(self) -> Iterator[None]:
        deadline, pause = time.monotonic() + LOCK_WAIT_SECONDS, 0.0005
        while time.monotonic() < deadline:
            yield
            time.sleep(pause)
            pause = min(pause * 2, 0.02)
        raise StorageError(
            f"The catalog {self._path} has been locked for {LOCK_WAIT_SECONDS} seconds. Try again "
            "when the process that uses it has finished."
        )


def _detached(path: Path, file: str) -> CatalogDisconnected:
    return CatalogDisconnected(
        f"{path}{file} was deleted, moved or replaced while this process had it open, so no other "
        "would see its commits, and it makes none. Save what an open lab sees with "
        "lab.copy(folder), then restart the kernel or server, and compare."
    )


def _open_files() -> set[str]:
    """Those of this process, where the system lists them."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            found.add(str(link.readlink()))
    return found


def _after_fork() -> None:
    """Through these descriptors, a child would keep the locks of a parent that has been killed."""
    for connection in list(_connections.values()):
        connection._close_descriptors()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def connect(path: Path) -> Connection:
    """Where the catalog cannot be written, a read-only connection, good for one transaction."""
    path = path.resolve()  # SQLite keeps the WAL beside a link's target
    if path.exists() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        return _connect_read_only(path)
    db = Connection(path)
    try:
        db._attach()
    except BaseException as error:
        db.close()
        if is_write_failure(error):  # a full disk has no room for the WAL index
            return _connect_read_only(path)
        raise
    return db


def _connect_read_only(path: Path) -> Connection:
    """SQLite cannot read a closed WAL database without making files, unless told it is immutable."""
    modified = _modified(path)
    in_use = any((found := _stat(path, file)) and found.st_size for file in (_WAL, _JOURNAL))
    db = Connection(path, "?mode=ro" if in_use else "?immutable=1")
    db.is_read_only, db._modified = True, None if in_use else modified
    return db


def is_write_failure(error: BaseException | None) -> bool:
    """A quota, unlike a full disk, is reported as an I/O error."""
    failures = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in failures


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


def _stat(path: Path, file: str) -> os.stat_result | None:
    try:
        return os.stat(f"{path}{file}")  # noqa: PTH116
    except FileNotFoundError:
        return None


def _inode(path: Path, file: str = _DATABASE) -> int | None:
    return found.st_ino if (found := _stat(path, file)) else None


def _modified(path: Path) -> int | None:
    return found.st_mtime_ns if (found := _stat(path, _DATABASE)) else None


@cache
def has_ofd_locks() -> bool:
    """Tried on another file, since closing a descriptor of the catalog is the very hazard."""
    with suppress(OSError, AttributeError), Path(__file__).open("rb") as file:
        return set_lock(file.fileno(), "none", 0, 0)
    return False


def set_lock(descriptor: int, kind: str, start: int, length: int) -> bool:
    """False if another holds a lock that conflicts. A length of 0 reaches to any end."""
    if sys.platform != "win32":
        mode = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "none": fcntl.F_UNLCK}[kind]
        if sys.platform == "darwin":
            request = struct.pack("qqihh", start, length, 0, mode, os.SEEK_SET)
        else:
            request = struct.pack("hhqqi4x", mode, os.SEEK_SET, start, length, 0)
        with suppress(BlockingIOError, PermissionError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
            return True
    return False


RESERVE_BYTES = 256 * 1024

_LEAST_FREED = 1 << 20
_SIZES = ("page_size", "page_count", "freelist_count")


class SQLiteCatalog(Catalog):
    file: Path
    _BEGIN_READ = "BEGIN"
    # Upgrading a read lock can fail at once, so the write lock is taken first.
    _BEGIN_WRITE = "BEGIN IMMEDIATE"

    def __init__(self, path: Path) -> None:
        self.file = path
        self._locks = path.with_name(f"{path.stem}.locks")
        self._reserve = path.with_name(f"{path.stem}.reserve")
        # The pool has no bound, and closes nothing: that would drop SQLite's own locks.
        engine = sa.create_engine(
            "sqlite://", creator=partial(connect, path), poolclass=sa.QueuePool, pool_size=0
        )
        super().__init__(str(path), engine)

    def exists(self) -> bool:
        return self.file.exists()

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
        try:
            self.hold(name)()
        except OSError:  # it is taken, or this is one who may only read the lab, and cannot tell
            return True
        return False

    def tidy_locks(self, in_use: Container[str]) -> None:
        with suppress(OSError):
            for file in self._locks.iterdir():
                if file.name not in in_use:
                    file.unlink(missing_ok=True)

    def integrity_problems(self) -> list[str]:
        with self._transaction(self._BEGIN_READ) as db:
            found = db.exec_driver_sql("PRAGMA integrity_check").scalars().all()
            try:
                _driver(db).check_attached()
            except CatalogDisconnected as error:
                return [str(error)]
        return [f"The catalog: {problem}" for problem in found if problem != "ok"]

    @contextmanager
    def erase(self) -> Iterator[sa.Connection]:
        with self.write() as db:
            db.exec_driver_sql("PRAGMA secure_delete=ON")
            yield db
        self.checkpoint()  # until then, the files still hold the rows as they were

    def checkpoint(self) -> None:
        with self._transaction("PRAGMA wal_checkpoint(TRUNCATE)", write=True):
            pass

    def shrink(self) -> None:
        with self.read() as db:
            size, pages, free = (
                db.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in _SIZES
            )
        # It rewrites the whole file, so a little room is left for later rows to fill.
        if free * size > _LEAST_FREED and free > pages // 10:
            with suppress(WriteFailed), self._writer:  # a full disk has no room for that
                with self._transaction("VACUUM", write=True):
                    pass
                self.checkpoint()

    def purge(self) -> None:
        with self._writer, self._transaction("VACUUM", write=True) as db:
            if db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                raise StorageError(f"Something is still reading an earlier state of {self.label}.")

    def reserve_space(self) -> None:
        with suppress(OSError):
            if not self._reserve.exists() or self._reserve.stat().st_size < RESERVE_BYTES:
                self._reserve.write_bytes(os.urandom(RESERVE_BYTES))  # which no disk can compress

    def release_space(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()

    @contextmanager
    def _locked(self, db: sa.Connection, *, write: bool) -> Iterator[None]:
        driver = _driver(db)
        if driver.is_read_only:
            db.detach()  # from the pool, since it would not see later commits
        with driver.locked(write=write):
            yield

    def _explained(self, error: sa.exc.DBAPIError) -> StorageError:
        return (WriteFailed if is_write_failure(error.orig) else StorageError)(
            f"The catalog {self.label} cannot be used: {error.orig}. Check that its disk has "
            "space, that you may write there, and that its file system supports locks."
        )


def _driver(db: sa.Connection) -> Connection:
    return cast(Connection, db.connection.dbapi_connection)
