"""PostgreSQL, by binary COPY: out of it through ADBC, and into it through psycopg."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import quote

import polars as pl

from tabsdata_lab.connectors.databases import postgres_reading, postgres_rows, postgres_targets
from tabsdata_lab.connectors.databases.names import TableName
from tabsdata_lab.connectors.databases.postgres_binding import bind
from tabsdata_lab.connectors.databases.postgres_targets import LONGEST_NAME, Attribute
from tabsdata_lab.connectors.databases.queries import Query, Syntax
from tabsdata_lab.connectors.databases.session import CONNECT_SECONDS, Column, Session, options_of
from tabsdata_lab.connectors.databases.storable import as_json
from tabsdata_lab.connectors.databases.values import Unfit
from tabsdata_lab.connectors.extras import require
from tabsdata_lab.security.connections import Resolved


class _Rows(NamedTuple):
    schema: pl.Schema
    data: memoryview


class PostgresSession(Session):
    product = "PostgreSQL"
    overriding = "OVERRIDING SYSTEM VALUE "  # COPY fills an identity column too
    syntax = Syntax(
        string=r"[Ee]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'",
        name=r'"(?:[^"]|"")*"|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$',
    )

    def connect(self, address: Resolved, writes: bool) -> None:
        url = "postgresql://" + address.url.partition("://")[2]
        place, _, given = url.partition("?")
        defaults = {"connect_timeout": str(CONNECT_SECONDS), "application_name": "tabsdata-lab"}
        options = options_of(address)
        # Of two values for one option, libpq takes the later.
        settings = [
            f"{name}={quote(value, safe='')}" for name, value in (defaults | options).items()
        ]
        query = "&".join(filter(None, [*settings, given, "client_encoding=UTF8"]))
        if writes:
            driver = require("psycopg", "postgres")
            # A raw cursor binds $1, as ADBC does, and leaves a % in a name alone.
            self.connection = driver.connect(
                f"{place}?{query}", cursor_factory=driver.RawCursor, prepare_threshold=None
            )
        else:
            driver = require("adbc_driver_postgresql.dbapi", "postgres")
            self.connection = driver.connect(f"{place}?{query}")

    def run(self, sql: str, *values: Any) -> list[Any]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, values or None)
            return list(cursor.fetchall()) if cursor.description else []

    def version(self) -> str:
        return str(self.run("SELECT current_setting('server_version')")[0][0].split()[0])

    def quote(self, name: str) -> str:
        if len(name.encode()) > LONGEST_NAME:
            raise Unfit(f"PostgreSQL would cut {name!r} to {LONGEST_NAME} bytes. Shorten it")
        return super().quote(name)

    def begin_snapshot(self, queries: int) -> None:
        self.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def read(self, query: Query) -> Iterator[pl.DataFrame]:
        return postgres_reading.read(self, bind(self.run, query))

    def begin_write(self) -> None:
        self.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.run("SET LOCAL TIME ZONE 'UTC'")
        # Otherwise a canceled export keeps its locks until its statement ends. Servers before 14
        # lack the setting, and some on other systems refuse it.
        self.run(
            "SELECT set_config(name, '1s', true) FROM pg_settings "
            "WHERE name = 'client_connection_check_interval' AND version() LIKE '%linux%'"
        )

    def check_deferred(self) -> None:
        self.run("SET CONSTRAINTS ALL IMMEDIATE")

    def lock(self, table: TableName) -> None:
        number = int(hashlib.sha256(table.name.encode()).hexdigest()[:15], 16)
        self.run(f"SELECT true FROM pg_advisory_xact_lock({number})")

    def _attributes(self, table: TableName) -> dict[str, Attribute]:
        rows = self.run(postgres_targets.ATTRIBUTES, self.spell(table))
        return {row[0]: Attribute(*row) for row in rows}

    def columns(self, table: TableName) -> dict[str, Column] | None:
        return {name: each.column() for name, each in self._attributes(table).items()} or None

    def column_type(self, dtype: Any, key_columns: int) -> str:
        if _is_document(dtype):
            return "jsonb"
        if isinstance(dtype, pl.List):
            return f"{self.column_type(dtype.inner, 0)}[]"
        if isinstance(dtype, pl.Decimal):
            return f"numeric({dtype.precision},{dtype.scale})"
        return postgres_rows.type_of(dtype)[0]

    def prepared(self, frame: pl.DataFrame) -> _Rows:
        frame = frame.with_columns(as_json(each) for each in frame if _is_document(each.dtype))
        return _Rows(frame.schema, postgres_rows.encoded(frame))

    def insert(self, table: TableName, frames: Iterable[_Rows]) -> None:
        chunks = iter(frames)
        if (first := next(chunks, None)) is None:
            return
        chunks, attributes = chain([first], chunks), self._attributes(table)
        sent = {name: self.column_type(dtype, 0) for name, dtype in first.schema.items()}
        needs_insert = self.run(postgres_targets.NEEDS_INSERT, self.spell(table))[0][0]
        if not needs_insert and all(attributes[name].takes_copy(sent[name]) for name in sent):
            self._copy(table, sent, chunks)
            return
        selected = (attributes[name].converted(self.quote(name), sent[name]) for name in sent)
        landing = TableName("pg_temp", f"tdlab_{uuid.uuid4().hex}")
        statement = (
            f"INSERT INTO {self.spell(table)} ({self.listed(sent)}) {self.overriding}"
            f"SELECT {', '.join(selected)} FROM {self.spell(landing)}"
        )
        self.run(self.create_statement(landing, sent, ()))
        self._copy(landing, sent, chunks)
        self.run(statement)
        self.run(f"DROP TABLE {self.spell(landing)}")

    def _copy(self, table: TableName, columns: Iterable[str], chunks: Iterable[_Rows]) -> None:
        """One statement for all, so that a row may refer to a later one."""
        sql = f"COPY {self.spell(table)} ({self.listed(columns)}) FROM STDIN (FORMAT binary)"
        with self.connection.cursor() as cursor, cursor.copy(sql) as copy:
            copy.write(postgres_rows.HEADER)
            for chunk in chunks:
                copy.write(chunk.data)
            copy.write(postgres_rows.TRAILER)

    def cascades(self, table: TableName, emptied: Sequence[TableName]) -> list[str]:
        names = self.spell(table), list(map(self.spell, emptied))
        return [row[0] for row in self.run(postgres_targets.CASCADES, *names)]

    def create_stage(
        self, name: str, table: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> TableName:
        self.run(
            f"CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {self.no_rows_of(table, columns)}"
        )
        return TableName(None, name)

    def merge(
        self, table: TableName, stage: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> None:
        self.run(f"ANALYZE {self.spell(stage)}")
        super().merge(table, stage, columns, key)


def _is_document(dtype: Any) -> bool:
    """Nested in a way that an array cannot be."""
    return bool((dtype.inner if isinstance(dtype, pl.List) else dtype).is_nested())


SESSION = PostgresSession
