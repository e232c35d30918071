"""Opening the catalog, and transactions on it."""

from __future__ import annotations

import sqlite3
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage import schema
from tabsdata_lab.storage.schema import FORMAT_VERSION

LOCK_WAIT_SECONDS = 60

# MIGRATIONS[n] turns a catalog of format n into one of format n + 1, inside one transaction.
MIGRATIONS: dict[int, Callable[[sa.Connection], None]] = {}

_LOCAL_FILE_SYSTEMS = frozenset(
    "apfs btrfs exfat ext2 ext3 ext4 f2fs hfs ntfs overlay refs tmpfs vfat xfs zfs".split()  # noqa: SIM905
)


class Catalog:
    """A SQLite database, reached through SQLAlchemy Core."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = sa.create_engine(
            "sqlite://", creator=self._connect, poolclass=sa.QueuePool, max_overflow=-1
        )
        try:
            self._upgrade()
        except BaseException:
            self.close()
            raise

    def read(self) -> AbstractContextManager[sa.Connection]:
        """A connection that sees one consistent state."""
        return self._transaction("BEGIN")

    def write(self) -> AbstractContextManager[sa.Connection]:
        """A connection whose changes commit together. Writers take turns."""
        # Upgrading a read lock can fail at once, so the write lock is taken first.
        return self._transaction("BEGIN IMMEDIATE")

    def integrity_problems(self) -> list[str]:
        with self.read() as db:
            found = db.exec_driver_sql("PRAGMA integrity_check").scalars().all()
        return [f"The catalog: {problem}" for problem in found if problem != "ok"]

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as db:
                db.exec_driver_sql(begin)
                yield db
        except sa.exc.DBAPIError as error:
            raise StorageError(
                f"The catalog {self._path} cannot be used: {error.orig}. Check that its disk has "
                "space, that you may write there, and that its file system supports locks."
            ) from None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute("PRAGMA synchronous=FULL")
            db.execute("PRAGMA fullfsync=ON")  # on macOS, fsync alone leaves data in the drive
            self._choose_journal(db)
        except BaseException:
            db.close()
            raise
        return db

    def _choose_journal(self, db: sqlite3.Connection) -> None:
        """WAL lets readers go on during a commit, but needs memory shared on one machine."""
        local = is_on_local_disk(self._path)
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

    def _upgrade(self) -> None:
        with self.read() as db:
            if self._format(db) == FORMAT_VERSION:
                return
        with self.write() as db:
            found = self._format(db)
            if found is None:
                schema.metadata.create_all(db)
                row = {"id": uuid.uuid4().hex, "format": FORMAT_VERSION, "revision": ""}
                db.execute(schema.lab.insert(), row)
                return
            for step in range(found, FORMAT_VERSION):
                MIGRATIONS[step](db)
            db.execute(schema.lab.update().values(format=FORMAT_VERSION))

    def _format(self, db: sa.Connection) -> int | None:
        if not sa.inspect(db).has_table(schema.lab.name):
            return None
        found: int = db.execute(sa.select(schema.lab.c.format)).scalar_one()
        if found > FORMAT_VERSION:
            raise StorageError(
                f"The lab in {self._path.parent} has format {found}, and this release reads up "
                f"to format {FORMAT_VERSION}. Upgrade tabsdata-lab to open it."
            )
        return found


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


def rows_for(db: sa.Connection, query: Any, keys: Iterable[Any], **given: Any) -> Iterator[Any]:
    """Run a query that has an expanding `keys` parameter, in batches that every database takes."""
    remaining = iter(keys)
    while batch := list(islice(remaining, 900)):
        yield from db.execute(query, {"keys": batch, **given}).all()


def insert(db: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        db.execute(_INSERTS[table.name], rows)


KEYS: Any = sa.bindparam("keys", expanding=True)
_INSERTS = {name: table.insert() for name, table in schema.metadata.tables.items()}
