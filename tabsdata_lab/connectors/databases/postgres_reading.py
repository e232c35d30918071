"""A query's result from PostgreSQL, through ADBC, with no value changed on the way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from tabsdata_lab.connectors.databases.session import Session
from tabsdata_lab.connectors.databases.values import Unfit, check_names, decimal_type, innermost

# The driver reads these faithfully. The server turns any other type into text, or into one of these.
_NATIVE = {
    *("bool", "int2", "int4", "int8", "float4", "float8", "numeric", "bytea"),
    *("text", "varchar", "bpchar", "name", "date", "time", "timestamp", "timestamptz"),
}
_CASTS = {"money": "numeric", "oid": "bigint"}
# Infinity wraps around in the driver, to before the earliest value that the server can hold.
_EARLIEST: dict[Any, int] = {pl.Date: -2_500_000, pl.Datetime: -(22 * 10**16)}
_MICROSECONDS_A_DAY = 86_400 * 10**6
_BATCH_BYTES = 2 << 20


def read(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    with session.connection.cursor() as cursor:
        fields = list(cursor.adbc_execute_schema(sql))
        names = [field.name for field in fields]
        check_names(names)
        selected = [_selected(session, field) for field in fields]
        guards = [guard for field in fields for guard in _guards(session, field)]
        if guards or selected != list(map(session.quote, names)):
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
            yield pl.DataFrame({f.name: _series(session, f, array) for f, array in columns})


def _selected(session: Session, field: Any) -> str:
    (type, is_array), name = _type_of(field), session.quote(field.name)
    if type == "interval" and not is_array:
        return f"CAST(extract(epoch FROM {name}) * 1000000 AS bigint)"
    if type in _NATIVE:
        return name
    return f"CAST({name} AS {_CASTS.get(type, 'text')}{'[]' * is_array})"


def _guards(session: Session, field: Any) -> Iterator[tuple[str, str]]:
    """Conditions on values that would arrive changed, each with what to say of it."""
    (type, is_array), name = _type_of(field), session.quote(field.name)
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


def _series(session: Session, field: Any, array: Any) -> pl.Series:
    type, is_array = _type_of(field)
    if type in ("numeric", "money"):
        text = pl.Series(
            field.name, array.cast(pa.list_(pa.string())) if is_array else array.storage
        )
        modifier = int(field.metadata.get(b"POSTGRESQL:typmod", -1)) - 4
        declared = decimal_type(*divmod(max(modifier, 0), 1 << 16))
        if not is_array:
            return session.exact(text, declared)
        return text.cast(pl.List(session.exact(text.explode(), declared).dtype))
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
            name = session.quote(field.name)
            raise Unfit(
                f"column {field.name!r} holds infinity, which is no date. Select it as text, "
                f"or as CASE WHEN isfinite({name}) THEN {name} END"
            )
    return values


def _at_least_one(reader: Any) -> Iterator[Any]:
    batch = None
    for batch in reader:
        yield batch
    if batch is None:
        yield pa.record_batch([pa.nulls(0, each.type) for each in reader.schema], reader.schema)


def _type_of(field: Any) -> tuple[str, bool]:
    """The name of its type, or of its items' type if it is an array."""
    name = field.metadata[b"POSTGRESQL:type"].decode()
    return name.removeprefix("_"), name.startswith("_")
