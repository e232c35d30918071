"""PostgreSQL through ADBC, which moves Arrow batches by binary COPY."""

from __future__ import annotations

import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import polars as pl

from tabsdata_lab.connectors.databases.names import TableName
from tabsdata_lab.connectors.databases.postgres_binding import bind
from tabsdata_lab.connectors.databases.queries import Query, Syntax
from tabsdata_lab.connectors.databases.session import CONNECT_SECONDS, Column, Session, options_of
from tabsdata_lab.connectors.databases.storable import as_json
from tabsdata_lab.connectors.databases.values import Unfit, check_names, decimal_type, innermost
from tabsdata_lab.connectors.extras import require
from tabsdata_lab.security.connections import Resolved

_TYPES: dict[Any, str] = {
    pl.Boolean: "boolean",
    pl.Int16: "smallint",
    pl.Int32: "integer",
    pl.Int64: "bigint",
    pl.Float32: "real",
    pl.Float64: "double precision",
    pl.String: "text",
    pl.Binary: "bytea",
    pl.Date: "date",
    pl.Time: "time without time zone",
    pl.Duration: "interval",
}
# The driver reads these faithfully. The server turns any other type into text, or into one of these.
_NATIVE = {
    *("bool", "int2", "int4", "int8", "float4", "float8", "numeric", "bytea"),
    *("text", "varchar", "bpchar", "name", "date", "time", "timestamp", "timestamptz"),
}
_CASTS = {"money": "numeric", "oid": "bigint"}
# Infinity wraps around in the driver, to before the earliest value that the server can hold.
_EARLIEST: dict[Any, int] = {pl.Date: -2_500_000, pl.Datetime: -(22 * 10**16)}
_MICROSECONDS_A_DAY = 86_400 * 10**6
_LONGEST_NAME = 63
_BATCH_BYTES = 2 << 20
_ROWS_A_MESSAGE = 2_048


class PostgresSession(Session):
    product = "PostgreSQL"
    syntax = Syntax(
        string=r"[Ee]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'",
        name=r'"(?:[^"]|"")*"|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$',
    )

    def connect(self, address: Resolved, writes: bool) -> None:
        driver = require("adbc_driver_postgresql.dbapi", "postgres")
        url = "postgresql://" + address.url.partition("://")[2]
        place, _, given = url.partition("?")
        defaults = {"connect_timeout": str(CONNECT_SECONDS), "application_name": "tabsdata-lab"}
        options = options_of(address)
        # Of two values for one option, libpq takes the later.
        settings = [
            f"{name}={quote(value, safe='')}" for name, value in (defaults | options).items()
        ]
        query = "&".join(filter(None, [*settings, given, "client_encoding=UTF8"]))
        self.connection = driver.connect(f"{place}?{query}")

    def run(self, sql: str, *values: str) -> list[Any]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, values or None)
            return list(cursor.fetchall()) if cursor.description else []

    def version(self) -> str:
        return str(self.run("SELECT current_setting('server_version')")[0][0].split()[0])

    def quote(self, name: str) -> str:
        if len(name.encode()) > _LONGEST_NAME:
            raise Unfit(f"PostgreSQL would cut {name!r} to {_LONGEST_NAME} bytes. Shorten it")
        return super().quote(name)

    def begin_snapshot(self, queries: int) -> None:
        self.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def read(self, query: Query) -> Iterator[pl.DataFrame]:
        sql = bind(self.run, query)
        with self.connection.cursor() as cursor:
            fields = list(cursor.adbc_execute_schema(sql))
            names = [field.name for field in fields]
            check_names(names)
            selected = [self._selected(field) for field in fields]
            guards = [guard for field in fields for guard in self._guards(field)]
            if guards or selected != list(map(self.quote, names)):
                listed = ", ".join([*selected, *(condition for condition, _ in guards)])
                sql = f"SELECT {listed} FROM ({sql}) q"
            cursor.adbc_statement.set_options(
                **{"adbc.postgresql.batch_size_hint_bytes": str(_BATCH_BYTES)}
            )
            cursor.execute(sql)
            reader = cursor.fetch_record_batch()
            for batch in _at_least_one(reader):
                for at, (_, reason) in enumerate(guards, len(fields)):
                    if batch.column(at).true_count:
                        raise Unfit(reason)
                columns = zip(fields, batch.columns, strict=False)
                yield pl.DataFrame({f.name: self._series(f, array) for f, array in columns})

    def _selected(self, field: Any) -> str:
        (type, is_array), name = _type_of(field), self.quote(field.name)
        if type == "interval" and not is_array:
            return f"CAST(extract(epoch FROM {name}) * 1000000 AS bigint)"
        if type in _NATIVE:
            return name
        return f"CAST({name} AS {_CASTS.get(type, 'text')}{'[]' * is_array})"

    def _guards(self, field: Any) -> Iterator[tuple[str, str]]:
        """Conditions on values that would arrive changed, each with what to say of it."""
        (type, is_array), name = _type_of(field), self.quote(field.name)
        if is_array:
            yield (
                f"array_ndims({name}) > 1",
                f"column {field.name!r} holds an array of several dimensions. Select "
                f"to_json({name}) instead",
            )
        elif type == "interval":
            yield (
                f"date_trunc('month', {name}) <> interval '0'",
                f"column {field.name!r} holds an interval with months, which have no fixed length. "
                f"Select {name}::text or extract(epoch FROM {name}) instead",
            )

    def _series(self, field: Any, array: Any) -> pl.Series:
        import pyarrow as pa

        type, is_array = _type_of(field)
        if type in ("numeric", "money"):
            text = pl.Series(
                field.name, array.cast(pa.list_(pa.string())) if is_array else array.storage
            )
            modifier = int(field.metadata.get(b"POSTGRESQL:typmod", -1)) - 4
            declared = decimal_type(*divmod(max(modifier, 0), 1 << 16))
            if not is_array:
                return self.exact(text, declared)
            return text.cast(pl.List(self.exact(text.explode(), declared).dtype))
        if type == "time":
            clock = (array.flatten() if is_array else array).view(pa.int64())
            if (pl.Series(clock) >= _MICROSECONDS_A_DAY).any():
                raise Unfit(f"column {field.name!r} holds the time 24:00. Select it as text")
        values = pl.Series(field.name, array)
        if type == "interval" and not is_array:
            return values.cast(pl.Duration("us"))
        if earliest := _EARLIEST.get(innermost(values.dtype).base_type()):
            least: Any = (values.explode() if is_array else values).to_physical().min()
            if least is not None and least < earliest:
                name = self.quote(field.name)
                raise Unfit(
                    f"column {field.name!r} holds infinity, which is no date. Select it as text, "
                    f"or as CASE WHEN isfinite({name}) THEN {name} END"
                )
        return values

    def begin_write(self) -> None:
        self.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.run("SET LOCAL TIME ZONE 'UTC'")

    def lock(self, table: TableName) -> None:
        number = int(hashlib.sha256(table.name.encode()).hexdigest()[:15], 16)
        self.run(f"SELECT true FROM pg_advisory_xact_lock({number})")

    def _attributes(self, table: TableName) -> list[Any]:
        return self.run(
            "SELECT attname::text, format_type(atttypid, atttypmod), format_type(atttypid, -1), "
            "format_type(coalesce(nullif(typbasetype, 0), atttypid), greatest(atttypmod, typtypmod)), "
            "typcategory = 'S', (SELECT nspname::text FROM pg_class c JOIN pg_namespace n "
            "ON n.oid = relnamespace WHERE c.oid = attrelid) "
            "FROM pg_attribute JOIN pg_type t ON t.oid = atttypid "
            "WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            self.spell(table),
        )

    def columns(self, table: TableName) -> dict[str, Column] | None:
        return {row[0]: _column(row[1], row[3]) for row in self._attributes(table)} or None

    def column_type(self, dtype: Any, key_columns: int) -> str:
        if _is_document(dtype):
            return "jsonb"
        if isinstance(dtype, pl.List):
            return f"{self.column_type(dtype.inner, 0)}[]"
        if isinstance(dtype, pl.Decimal):
            return f"numeric({dtype.precision},{dtype.scale})"
        if isinstance(dtype, pl.Datetime):
            return f"timestamp {'with' if dtype.time_zone else 'without'} time zone"
        return _TYPES[dtype.base_type()]

    def prepared(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(as_json(each) for each in frame if _is_document(each.dtype))

    def insert(self, table: TableName, frames: Iterable[pl.DataFrame]) -> None:
        attributes = {row[0]: row for row in self._attributes(table)}
        schema = next(iter(attributes.values()))[5]
        landing, casts = TableName(schema, table.name), None
        for frame in frames:
            if casts is None:
                sent = {name: self.column_type(dtype, 0) for name, dtype in frame.schema.items()}
                casts = {n: _cast(self.quote(n), t, *attributes[n][2:5:2]) for n, t in sent.items()}
                # Binary COPY does not convert: it would take a bigint's bytes for a float's.
                if any(casts.values()):
                    landing = TableName("pg_temp", f"tdlab_{uuid.uuid4().hex}")
                    self.run(self.create_statement(landing, sent, ()))
            rows = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            with self.connection.cursor() as cursor:
                cursor.adbc_ingest(
                    landing.name,
                    rows.to_reader(_ROWS_A_MESSAGE),
                    mode="append",
                    db_schema_name=landing.schema,
                )
        if casts and any(casts.values()):
            selected = ", ".join(cast or self.quote(name) for name, cast in casts.items())
            self.run(
                f"INSERT INTO {self.spell(table)} ({self.listed(casts)}) OVERRIDING SYSTEM VALUE "
                f"SELECT {selected} FROM {self.spell(landing)}"
            )
            self.run(f"DROP TABLE {self.spell(landing)}")

    def cascades(self, table: TableName) -> list[str]:
        rows = self.run(
            "SELECT relname::text FROM pg_constraint JOIN pg_class c ON c.oid = conrelid "
            "WHERE confrelid = to_regclass($1) AND confdeltype IN ('c', 'n', 'd') "
            "AND conparentid = 0",
            self.spell(table),
        )
        return [row[0] for row in rows]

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


def _at_least_one(reader: Any) -> Iterator[Any]:
    import pyarrow as pa

    batch = None
    for batch in reader:
        yield batch
    if batch is None:
        yield pa.record_batch([pa.nulls(0, each.type) for each in reader.schema], reader.schema)


def _type_of(field: Any) -> tuple[str, bool]:
    """The name of its type, or of its items' type if it is an array."""
    name = field.metadata[b"POSTGRESQL:type"].decode()
    return name.removeprefix("_"), name.startswith("_")


def _is_document(dtype: Any) -> bool:
    """Nested in a way that an array cannot be."""
    return bool((dtype.inner if isinstance(dtype, pl.List) else dtype).is_nested())


def _column(type: str, base: str) -> Column:
    base = base.removesuffix("[]")
    last = re.search(r"(-?\d+)\)", base)
    if base in ("smallint", "integer", "bigint", "money"):
        return Column(type, places=2 * (base == "money"))
    if last and base.startswith("numeric"):
        return Column(type, places=max(int(last[1]), 0))
    if last and base.startswith("time"):
        return Column(type, seconds=int(last[1]))
    return Column(type, seconds="date" if base == "date" else None)


def _cast(name: str, sent: str, wanted: str, is_text: bool) -> str | None:
    """What to select so that the column can be assigned. None if COPY can fill it directly."""
    if sent.partition("(")[0] + "[]" * sent.endswith(")[]") == wanted:
        return None
    if sent == "text" and wanted in ("character varying", "bpchar", "json"):
        return None
    if sent != "text" and wanted in ("json", "jsonb"):
        return f"to_{wanted}({name})"
    # A cast to text of limited length would cut it short, where an assignment fails.
    if sent.startswith("text") and not is_text:
        return f"CAST({name} AS {wanted})"
    if sent in ("real", "double precision") and wanted == "numeric":
        return f"CAST(CAST({name} AS text) AS numeric)"  # directly, it keeps only 15 digits
    return name


SESSION = PostgresSession
