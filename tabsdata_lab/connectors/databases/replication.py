"""`PostgresChanges`: a first copy of some tables, and then their changes by logical replication.

The slot says which keys changed, and their rows are then selected, all from one snapshot. So they
are read as any query's are, and have what the log leaves out: generated columns, and large values
that did not change. Where the slot cannot say, the table is copied again and compared by key.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import polars as pl

from tabsdata_lab.connectors.databases import publication
from tabsdata_lab.connectors.databases.connector import (
    Address,
    DatabaseConnector,
    explain,
    open_session,
)
from tabsdata_lab.connectors.databases.dialects import DIALECTS
from tabsdata_lab.connectors.databases.pgoutput import Decoder, Snapshot
from tabsdata_lab.connectors.databases.publication import SourceTable
from tabsdata_lab.connectors.databases.slot import Slot, drop_statements, lsn_text
from tabsdata_lab.connectors.databases.source import _stage
from tabsdata_lab.connectors.databases.sql import TableName
from tabsdata_lab.connectors.databases.values import Refusal, item_type
from tabsdata_lab.connectors.locations import server_address
from tabsdata_lab.connectors.plugin import RunContext, SourcePlugin
from tabsdata_lab.exceptions import SourceConfigurationError, SourceError
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Output
from tabsdata_lab.security.connections import Credentials, Resolved
from tabsdata_lab.storage.parquet import count_rows, write_parquet
from tabsdata_lab.tableframe.changes import CHANGE
from tabsdata_lab.tableframe.frame import scan

if TYPE_CHECKING:
    from tabsdata_lab.connectors.databases.dialects.postgres import PostgresSession

_STATE = "tabsdata_lab.replication"  # a key in stored labs
_NO_STATE: dict[str, Any] = {"position": 0, "snapshot": "0:0:", "tables": {}}
_NEW = "the slot does not have its earlier changes"
_KEYS_AT_ONCE = 50_000
_MUCH_WAL = 1 << 30
# In these styles a key's text is exact, and means the same value under any other.
_STYLES = {"DateStyle": "ISO", "IntervalStyle": "iso_8601", "extra_float_digits": "3"}


class PostgresChanges(DatabaseConnector, SourcePlugin):
    """Follows PostgreSQL tables by logical replication: a first copy, then only what changed.

    Each table gives the function one argument, a change feed for a table that merges by the same
    key, or None if it has not changed. The first run makes a replication slot and a publication,
    which are dropped with the function.

    Args:
        connection: `postgresql://host:port/database`, a `td.Connection`, or a secret with a URL.
        tables: `table` or `schema.table`, or a list of those. Each needs a primary key.
        credentials: A `td.UserPasswordCredentials`, in place of those in the URL.
    """

    _misconfigured = SourceConfigurationError
    _dialect = DIALECTS["postgres"]
    _address_is_label = False
    _gives_changes = _keeps_slot = True

    def __init__(
        self,
        connection: Address,
        tables: str | Sequence[str],
        credentials: Credentials | None = None,
    ) -> None:
        self._set_address(connection, credentials)
        self.tables = tables
        self._names()

    def _describe(self) -> str:
        return self.uri

    def _names(self) -> list[TableName]:
        texts = self._text_list("tables", self.tables, "a table's name")
        names = list(filter(None, map(TableName.parse, texts)))
        if len(set(names)) < len(texts):
            raise self._misconfigured(
                f"{type(self).__name__} was given tables={self.tables!r}. Name each once, as table "
                "or schema.table, with quotes around a part that holds a dot."
            )
        return names

    def _check_modes(self, modes: list[str]) -> None:
        if modes != ["merge"] * len(names := self._names()):
            raise self._misconfigured(
                f"{type(self).__name__} gives changes, so its function needs one table that merges "
                f"for each of {', '.join(map(str, names))}, in that order. Declare each as "
                'td.Table(name, mode="merge", key=its primary key).'
            )

    @contextmanager
    def _session(self, address: Resolved, *, writes: bool) -> Iterator[PostgresSession]:
        dialect, notice = self._dialect_for(address.scheme), self._context.notice
        with open_session(address, dialect, SourceError, writes=writes, notice=notice) as session:
            try:
                yield cast("PostgresSession", session)
            except SourceError:
                raise
            except Exception as cause:
                reason = explain(cause, address, "Check the tables, and the user's privileges.")
                raise SourceError(f"Replication from {address.label} failed: {reason}") from None

    def stream(self, working_dir: str) -> list[Any]:
        context, address = self._context, self._endpoint.resolve()
        last = self.initial_values.get(_STATE)
        context.skips_when_empty = True
        self._check_address(server_address(address.url, address.options, str), bool(last))
        if last and context.confirmed and context.last_address not in (None, context.address):
            context.notice(
                f"If {context.last_address} still has its slot, that holds WAL for ever. Run "
                f"there: {drop_statements(context.slot)}"
            )
        with (
            self._session(address, writes=True) as control,
            self._session(address, writes=False) as reader,
        ):
            read = _Read(self, Slot(control, context.slot), reader, last, working_dir)
            frames = read.run(control, self._names())
        self.initial_values = {_STATE: read.state}
        return frames

    def _release(self, context: RunContext) -> None:
        with self._session(self._endpoint.resolve(), writes=True) as control:
            slot = Slot(control, context.slot)
            slot.lock()
            was_there = slot.status()
            if statement := slot.drop():
                context.notice(f"Only its owner may drop a publication. Have them run: {statement}")
            if was_there:
                context.notice(f"The replication slot {slot.name} has been dropped.")


class _Read:
    """One run. Its state has a snapshot, the position of the first commit that this did not see,
    and for each table all that must stay the same for the log to tell its changes."""

    def __init__(
        self, source: SourcePlugin, slot: Slot, reader: PostgresSession, last: Any, folder: str
    ) -> None:
        self._source, self._context = source, source._context
        self._slot, self._reader, self._folder = slot, reader, folder
        self._last = last or _NO_STATE
        self._lost = ""  # why the slot cannot tell the changes of any table
        # The memberships of the publication that the slot has had since before the snapshot.
        self._members = {each["member"] for each in self._last["tables"].values()} - {None}
        self._start = 0  # a position before which the snapshot sees every commit
        self._is_new_slot = False
        self._rows = 0
        self.state = _NO_STATE

    def run(self, control: PostgresSession, names: list[TableName]) -> list[pl.LazyFrame | None]:
        context, slot = self._context, self._slot
        tables = self._described(control, names)
        if context.in_copy:
            self._lost = "this lab is a copy, and leaves the original's slot alone"
        else:
            self._prepare_slot(control, tables)
        frames = self._read(names)
        if self._is_new_slot:
            slot.keep()
            context.notice(
                f"{context.function} has made the replication slot {slot.name}, for which the "
                "server keeps its WAL. Trigger it regularly, or delete it, which drops the slot."
            )
        if not context.in_copy and (status := slot.status()):
            self._source.progress(self._rows, note=f"rows read; {status}")
            if status.held > _MUCH_WAL:
                context.notice(f"The {status}. The next run frees what this one has read.")
        return frames

    def _described(self, session: PostgresSession, names: list[TableName]) -> list[SourceTable]:
        tables = [publication.describe(session, name) for name in names]
        relations = [oid for table in tables for oid in table.files]
        if len(set(relations)) < len(relations):
            raise Refusal("a table is named twice, or with one of its partitions. Name it once")
        for table, output in zip(tables, self._context.outputs, strict=False):
            if sorted(output.key) != sorted(table.key):
                raise Refusal(
                    f"the changes of {table.name} are known by {', '.join(table.key)}. Give "
                    f"{short(output.table)} key={table.key!r}"
                )
        return tables

    def _prepare_slot(self, control: PostgresSession, tables: list[SourceTable]) -> None:
        """A preview changes nothing."""
        slot, position = self._slot, self._last["position"]
        slot.check_server()
        slot.lock()
        status = slot.status()
        if not (status and status.is_usable):
            self._lost = "its replication slot is gone, or has lost its WAL"
        elif not position:
            self._lost = "its last copy was made with no slot, by a preview or a copy of the lab"
        elif status.position > position:
            self._lost = "its slot has moved past the lab's position, as after a restore"
        elif position > slot.flushed_end():
            self._lost = "the server has gone back to before the lab's position"
        if self._context.in_preview:
            return
        if not self._lost:
            slot.advance(position)  # which the lab has committed
        members = set(publication.publish(control, slot.name, tables).values())
        if self._lost or members - self._members:
            self._source.progress(0, note="waiting for the server's open transactions to end")
            if not (status and status.is_usable):
                self._is_new_slot = True
                slot.create()
            self._start, self._members = slot.flushed_end(), {*members}
            slot.await_writers()  # the slot lacks what they wrote, so the snapshot must see it

    def _read(self, names: list[TableName]) -> list[pl.LazyFrame | None]:
        reader = self._reader
        reader.begin_snapshot(len(names))
        # To a snapshot from before a TRUNCATE a table looks empty, so the locks come first.
        reader.run(f"LOCK {', '.join(map(reader.quote_table, names))} IN ACCESS SHARE MODE")
        snapshot = reader.run("SELECT pg_current_snapshot()::text")[0][0]
        tables = self._described(reader, names)
        members = publication.members(reader, self._slot.name) or {}
        outputs = self._context.outputs or [Output(table.name) for table in tables]
        lasts = [self._last["tables"].get(output.table) for output in outputs]
        states = [_state_of(table, members.get(table.oid), self._members) for table in tables]
        reasons = [
            self._lost or _why_copied(*each) for each in zip(tables, lasts, states, strict=True)
        ]
        followed = [
            (t, last) for t, last, why in zip(tables, lasts, reasons, strict=True) if not why
        ]
        position, keys = self._start, dict[int, list[str]]()
        if followed or not (position or self._lost or self._context.in_preview):
            position, keys = self._changed_keys(followed, Snapshot.parse(snapshot))
        if not self._is_new_slot:
            self._slot.unlock()
        frames = []
        for table, output, last, state, why in zip(
            tables, outputs, lasts, states, reasons, strict=True
        ):
            if not why and table.oid in keys:
                reader.text_columns = state["texts"] = last["texts"]
                frames.append(self._changes(table, keys[table.oid]))
            else:
                reader.text_columns = ()
                rows = self._copy(table, output, why or "its replica identity has changed")
                frames.append(rows)
                # A number that no decimal held made its column text, so later ones must be too.
                schema = rows.collect_schema()
                state["texts"] = [n for n in table.types if item_type(schema[n]) == pl.String]
        by_table = {output.table: state for output, state in zip(outputs, states, strict=True)}
        self.state = {"position": position, "snapshot": snapshot, "tables": by_table}
        start, end = lsn_text(self._last["position"]), lsn_text(position)
        self._context.origin = f"WAL from {start} to {end}" if keys else "a copy"
        return frames

    def _changed_keys(
        self, followed: list[tuple[SourceTable, Any]], now: Snapshot
    ) -> tuple[int, dict[int, list[str]]]:
        """The next position. And for each table whose changes it can tell, files with their keys
        as text, and `net`: how many rows with that key were added, less those removed."""
        reader, end = self._reader, self._slot.flushed_end()
        tables = {int(oid): table for table, last in followed for oid in last["files"]}
        keys = {oid: table.key for oid, table in tables.items()}
        decoder = Decoder(keys, Snapshot.parse(self._last["snapshot"]), now, end)
        files: dict[int, list[str]] = {table.oid: [] for table, _ in followed}
        for name, value in _STYLES.items():
            reader.run(f"SET LOCAL {name} = {value}")
        for messages in self._slot.peek(reader, end):
            for oid, counts in decoder.count(messages).items():
                if counts:
                    rows = pl.DataFrame(list(counts), _aliases(tables[oid]), orient="row")
                    net = pl.Series("net", list(counts.values()), pl.Int32)
                    files[tables[oid].oid].append(self._save(rows.lazy().with_columns(net)))
        for table, last in followed:
            pairs = zip(map(reader.quote, table.key), _aliases(table), strict=True)
            listed = ", ".join(f"format('%s', {column}) AS {alias}" for column, alias in pairs)
            # A new partition may have come with rows.
            for oid in table.leaves.keys() - last["files"].keys():
                added = reader.read([f"SELECT {listed}, 1 AS net FROM {table.leaves[oid]}"])
                files[table.oid] += (self._save(rows.lazy()) for rows in added)
        for name in _STYLES:
            reader.run(f"SET LOCAL {name} TO DEFAULT")
        for oid in decoder.unkeyed:
            files.pop(tables[oid].oid, None)
        return decoder.position, files

    def _changes(self, table: SourceTable, files: list[str]) -> pl.LazyFrame | None:
        if not files:
            return None
        reader = self._reader
        netted = self._save(scan(files).group_by(*_aliases(table)).agg(pl.sum("net")))
        old, new = _lookups(reader, table)

        def frames() -> Iterator[pl.DataFrame]:
            for start in range(0, max(count_rows(netted), 1), _KEYS_AT_ONCE):
                keys = scan([netted]).slice(start, _KEYS_AT_ONCE).collect().write_json()
                reader.run("SELECT length(set_config('tdlab.keys', $1, true))", keys)
                for rows in reader.read([new]):
                    yield rows
                for gone in reader.read([old]):
                    yield pl.DataFrame(rows.clear(gone.height).to_dict() | gone.to_dict())

        paths = list(filter(count_rows, self._staged(frames())))
        return scan(paths) if paths else None

    def _copy(self, table: SourceTable, output: Output, why: str) -> pl.LazyFrame:
        frames = self._reader.read([f"SELECT * FROM {table.name}"])
        if (stored := self._context.stored_rows(output)) is None:
            kind = pl.lit("insert").alias(CHANGE)
            return scan(self._staged(frame.with_columns(kind) for frame in frames))
        self._context.notice(
            f"{table.name} was copied afresh, since {why if self._last['tables'] else _NEW}. The "
            f"rows that it no longer has are deleted from {short(output.table)}."
        )
        return _compared(scan(self._staged(frames)), stored, table.key)

    def _staged(self, frames: Iterable[pl.DataFrame]) -> list[str]:
        def counted() -> Iterator[pl.DataFrame]:
            for frame in frames:
                self._rows += frame.height
                self._source.progress(self._rows, note="rows read")
                yield frame

        return _stage(counted(), self._folder, self._source._count_staged)

    def _save(self, rows: pl.LazyFrame) -> str:
        path = str(Path(self._folder, f"{uuid.uuid4().hex}.parquet").resolve())
        write_parquet(rows, path)
        return path


def _state_of(table: SourceTable, member: str | None, trusted: set[str]) -> dict[str, Any]:
    return {
        "member": member if member in trusted else None,
        "definition": table.definition,
        "files": table.files,
    }


def _why_copied(table: SourceTable, last: Any, now: dict[str, Any]) -> str:
    """Why the log does not have all of a table's changes. Empty if it has."""
    if not (last and last["member"]):
        return _NEW
    if last["member"] != now["member"]:
        return "it is another table, or its publication was altered"
    if last["definition"] != now["definition"]:
        return "its columns have changed"
    if last["files"].items() - now["files"].items():
        return "it or a partition was truncated, rewritten or detached"
    if not all(name or oid in last["files"] for oid, name in table.leaves.items()):
        return "it has a new partition, which the user may not read by itself"
    return ""


def _aliases(table: SourceTable) -> dict[str, Any]:
    return {f"k{place}": pl.String for place in range(len(table.key))}


def _lookups(session: PostgresSession, table: SourceTable) -> tuple[str, str]:
    """Queries for the old keys and the new rows, of the keys in the setting `tdlab.keys`."""
    quote = session.quote
    aliases = dict(zip(table.key, _aliases(table), strict=True))
    keys = {name: f"CAST(k.{alias} AS {table.types[name]})" for name, alias in aliases.items()}
    columns = {name: f"t.{quote(name)}" for name in table.types}

    def listed(values: dict[str, str]) -> str:
        return ", ".join(f"{value} AS {quote(name)}" for name, value in values.items())

    # Two spellings of a key may be equal to PostgreSQL and not to the lab, as in a citext.
    on = " AND ".join(
        f'{columns[name]} = {value} AND {columns[name]}::text = {value}::text COLLATE "C"'
        for name, value in keys.items()
    )
    fields = "".join(f"{alias} text, " for alias in aliases.values())
    given = f"jsonb_to_recordset(current_setting('tdlab.keys')::jsonb) AS k({fields}net integer)"
    # A key had a row before if it has one now that was not added, or has none and lost one.
    old = (
        f"SELECT {listed(keys)}, CASE WHEN t.tableoid IS NULL THEN 'delete' ELSE 'update_old' END "
        f"AS {CHANGE} FROM {given} LEFT JOIN {table.name} t ON {on} "
        "WHERE (t.tableoid IS NOT NULL)::integer <> k.net"
    )
    new = (
        f"SELECT {listed(columns)}, CASE k.net WHEN 1 THEN 'insert' ELSE 'update_new' END "
        f"AS {CHANGE} FROM {given} JOIN {table.name} t ON {on}"
    )
    return old, new


def _compared(rows: pl.LazyFrame, stored: pl.LazyFrame, key: list[str]) -> pl.LazyFrame:
    """The changes that take a table with the keys of `stored` to `rows`."""
    before, now = (each.select(pl.selectors.by_name(key)) for each in (stored, rows))
    before = before.cast({name: rows.collect_schema()[name] for name in key})
    kinds = {
        "insert": rows.join(before, on=key, how="anti"),
        "update_new": rows.join(before, on=key, how="semi"),
        "update_old": before.join(now, on=key, how="semi"),
        "delete": before.join(now, on=key, how="anti"),
    }
    marked = (each.with_columns(pl.lit(kind).alias(CHANGE)) for kind, each in kinds.items())
    return pl.concat(marked, how="diagonal")
