"""A logical replication slot, with the publication of the same name, through PostgreSQL's SQL."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tabsdata_lab.connectors.databases.publication import is_denied
from tabsdata_lab.connectors.databases.values import Refusal
from tabsdata_lab.storage.folder import size_text

if TYPE_CHECKING:
    from tabsdata_lab.connectors.databases.dialects.base import Session
    from tabsdata_lab.connectors.databases.dialects.postgres import PostgresSession

_POLL_SECONDS = 0.05
_RESTART = "Then restart the server"

_SERVER = """
SELECT current_setting('server_version_num')::int, pg_is_in_recovery(), current_setting('wal_level'),
    rolsuper OR rolreplication OR EXISTS (
        SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')
    ), quote_ident(rolname)
FROM pg_roles WHERE rolname = current_user
"""
_SLOTS = """
SELECT slot_name::text, (confirmed_flush_lsn - '0/0')::bigint,
    coalesce(pg_current_wal_lsn() - restart_lsn, 0)::bigint,
    coalesce(wal_status <> 'lost' AND database = current_database(), false)
FROM pg_replication_slots WHERE slot_name LIKE 'tdlab%' AND NOT pg_is_in_recovery() ORDER BY 1
"""


class Status(NamedTuple):
    name: str
    position: int  # it has the transactions that commit from here on
    held: int  # bytes of write-ahead log
    is_usable: bool

    def __str__(self) -> str:
        return f"slot {self.name} holds {size_text(max(self.held, 0))} of WAL"


def statuses(session: Session) -> list[Status]:
    """Of the slots of every lab."""
    # Servers that only speak PostgreSQL's protocol, and old ones, lack these columns.
    has_slots = session.run("SELECT 1 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'")
    return [Status(*row) for row in session.run(_SLOTS)] if has_slots else []


def lsn_text(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"


def drop_statements(name: str) -> str:
    return f"SELECT pg_drop_replication_slot('{name}'); DROP PUBLICATION {name};"


class Slot:
    """Its session commits each statement. Its name is the lab's own, and needs no quotes."""

    def __init__(self, session: PostgresSession, name: str) -> None:
        self.name, self._session, self._run = name, session, session.run
        session.connection.autocommit = True
        self._run("SET synchronous_commit = local")

    def lock(self) -> None:
        """Until `unlock`, or the session's end. A slot serves one reader, and refuses a second."""
        self._run("SELECT pg_advisory_lock(hashtextextended($1, 0))", self.name)

    def unlock(self) -> None:
        self._run("SELECT pg_advisory_unlock_all()")

    def check_server(self) -> None:
        version, is_standby, level, replicates, user = self._run(_SERVER)[0]
        if version < 130_000 or is_standby:
            raise Refusal("it needs a primary server, of PostgreSQL 13 or later. Connect to one")
        needs = {
            f"ALTER ROLE {user} REPLICATION": not replicates,
            f"ALTER SYSTEM SET wal_level = logical. {_RESTART}": level != "logical",
        }
        if statements := [statement for statement, is_needed in needs.items() if is_needed]:
            raise Refusal(
                f"logical replication is not allowed. Have a superuser run: {'; '.join(statements)}"
            )

    def status(self) -> Status | None:
        return next((s for s in statuses(self._session) if s.name == self.name), None)

    def create(self) -> None:
        """In place of any that is there. Until `keep`, it ends with the session, however that ends.

        The server first waits for the open transactions.
        """
        self._drop_slot()
        used, most = self._run(
            "SELECT count(*), current_setting('max_replication_slots')::int "
            "FROM pg_replication_slots"
        )[0]
        if used + 2 > most:
            raise Refusal(
                f"a first copy needs two free replication slots, and {used} of {most} are in use. "
                f"Have a superuser run: ALTER SYSTEM SET max_replication_slots = {most + 10}. "
                + _RESTART
            )
        self._draft = f"{self.name}_{uuid.uuid4().hex[:8]}"
        self._run("SELECT pg_create_logical_replication_slot($1, 'pgoutput', true)", self._draft)

    def keep(self) -> None:
        self._run("SELECT pg_copy_logical_replication_slot($1, $2, false)", self._draft, self.name)
        self._run("SELECT pg_drop_replication_slot($1)", self._draft)

    def drop(self) -> str | None:
        """With its publication. Returns the statement for that, if only another user may run it."""
        self._drop_slot()
        try:
            self._run(statement := f"DROP PUBLICATION IF EXISTS {self.name}")
        except Exception as error:
            if is_denied(error):
                return statement
            raise
        return None

    def _drop_slot(self) -> None:
        if self.status():
            self._run("SELECT pg_drop_replication_slot($1)", self.name)

    def advance(self, position: int) -> None:
        self._run("SELECT pg_replication_slot_advance($1, $2)", self.name, lsn_text(position))

    def flushed_end(self) -> int:
        """The end of the log, once it is on disk.

        A slot gives only what is on disk, and a transaction that commits asynchronously is seen
        sooner. Committing an empty message flushes all that came before it.
        """
        end, is_flushed = self._run(
            "SELECT (lsn - '0/0')::bigint, lsn <= pg_current_wal_flush_lsn() "
            "FROM pg_current_wal_insert_lsn() lsn"
        )[0]
        if not is_flushed:
            self._run("SELECT pg_logical_emit_message(true, 'tabsdata-lab', '')")
        return int(end)

    def await_writers(self) -> None:
        """Wait for the end of every transaction that has written so far."""
        own = self._run("SELECT pg_current_xact_id()::text")[0][0]
        while self._run("SELECT pg_snapshot_xmin(pg_current_snapshot()) < $1::xid8", own)[0][0]:
            time.sleep(_POLL_SECONDS)

    def peek(self, reader: PostgresSession, end: int) -> Iterator[list[bytes]]:
        """Its messages up to `end`, in chunks. They stay in the slot."""
        query = (
            f"SELECT data FROM pg_logical_slot_peek_binary_changes('{self.name}', "
            f"'{lsn_text(end)}', NULL, 'proto_version', '1', 'publication_names', '{self.name}')"
        )
        return (frame["data"].to_list() for frame in reader.read([query]))
