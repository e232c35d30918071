"""A catalog in a PostgreSQL database, which many machines can share."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage.catalog import LOCK_WAIT_SECONDS, Catalog, CatalogDisconnected

SCHEMA = "tabsdata_lab"
MOST_READERS = 16  # of one process at a time, since PostgreSQL takes 100 connections by default

# The server frees the locks of a machine that has gone silent within about half a minute.
_SESSION = f"""
    SET search_path = {SCHEMA};
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '30s';
    SET DateStyle = ISO;
    SET lock_timeout = '{LOCK_WAIT_SECONDS}s';
    SET idle_session_timeout = 0;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_CLIENT = {
    "client_encoding": "utf8",  # or else a database in SQL_ASCII answers in bytes
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "tdlab",
}


def _key(name: str) -> int:
    digest = hashlib.sha256(f"{SCHEMA} {name}".encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


class PostgresCatalog(Catalog):
    """Locks are advisory ones of a session, so a pooler must not share sessions."""

    locks_can_lapse = True
    _BEGIN_READ = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
    # A snapshot for the whole transaction would date from before the wait for the lock.
    _BEGIN_WRITE = (
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        f"SELECT pg_advisory_xact_lock({_key('write')})"
    )

    def __init__(self, url: sa.URL) -> None:
        shown = url.set(drivername="postgresql", query={})._replace(password=None)
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={name: value for name, value in _CLIENT.items() if name not in url.query},
            max_overflow=-1,
            pool_pre_ping=True,
            hide_parameters=True,
        )
        sa.event.listen(engine, "connect", _set_up_session, insert=True)
        super().__init__(shown.render_as_string(), engine)
        self._readers = threading.Semaphore(MOST_READERS)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        # The pool itself has no bound, so that readers can never hold up a commit.
        if not self._readers.acquire(timeout=LOCK_WAIT_SECONDS):
            raise StorageError(f"The catalog {self.label} is too busy to be read. Try again.")
        try:
            with super().read() as db:
                yield db
        finally:
            self._readers.release()

    def hold(self, name: str) -> Callable[[], None]:
        try:
            db = self._engine.connect()
            db.exec_driver_sql(f"SELECT pg_advisory_lock({_key(name)})")
            db.commit()
        except sa.exc.DBAPIError as error:
            raise self._explained(error) from None

        def release() -> None:
            with suppress(sa.exc.DBAPIError), db:
                db.exec_driver_sql("SELECT pg_advisory_unlock_all()")

        return release

    def is_held(self, name: str) -> bool:
        with self._transaction("SET TRANSACTION READ ONLY") as db:
            asked = sa.func.pg_try_advisory_xact_lock_shared(sa.literal(_key(name), sa.BigInteger))
            return not db.scalar(sa.select(asked))

    def shrink(self) -> None:
        # Without FULL, which would stop readers, the rest of the room is used again.
        with suppress(sa.exc.DBAPIError), self._engine.connect() as db:
            db.execution_options(isolation_level="AUTOCOMMIT")
            db.exec_driver_sql("VACUUM stored_values, function_versions")

    def purge(self) -> None:
        try:
            with self._engine.connect() as db:
                db.execution_options(isolation_level="AUTOCOMMIT")
                # Every reader waits behind it. ANALYZE replaces the values that were sampled.
                db.exec_driver_sql("SET lock_timeout = '5s'")
                try:
                    db.exec_driver_sql("VACUUM (FULL, ANALYZE) plans, runs")
                finally:
                    db.invalidate()  # the pool must not get that setting
        except sa.exc.DBAPIError as error:
            raise self._explained(error) from None

    def _create(self, db: sa.Connection) -> str:
        # IF NOT EXISTS would need the right to create schemas even where one has been made for us.
        if not sa.inspect(db).has_schema(SCHEMA):
            db.exec_driver_sql(f"CREATE SCHEMA {SCHEMA}")
        return super()._create(db)

    def _format(self, db: sa.Connection) -> int | None:
        return super()._format(db) if sa.inspect(db).has_schema(SCHEMA) else None

    def _explained(self, error: sa.exc.DBAPIError) -> StorageError:
        reason = str(error.orig).partition("\n")[0].rstrip(".")
        return (CatalogDisconnected if error.connection_invalidated else StorageError)(
            f"The catalog {self.label} cannot be used: {reason}. Check that PostgreSQL 14 or newer "
            "answers there, and that this user may create and change tables in that database."
        )


def _set_up_session(connection: Any, _: object) -> None:
    connection.execute(_SESSION, prepare=False)
    connection.commit()
