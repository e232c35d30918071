"""Writes Avro, a batch at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from io import BytesIO
from itertools import count
from typing import IO, Any

import fastavro
import polars as pl
import pyarrow as pa
from fastavro.write import Writer

from tabsdata_lab.connectors.files.exactness import Limit, Unwritable, refuse_types, refuse_values
from tabsdata_lab.connectors.files.formats import AvroFormat

_BLOCK_BYTES = 4 << 20
_AVRO_TYPES: dict[Any, Any] = {
    pl.Null: "null",
    pl.Boolean: "boolean",
    **dict.fromkeys([pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16], "int"),
    **dict.fromkeys([pl.Int64, pl.Int128, pl.UInt32, pl.UInt64, pl.UInt128], "long"),
    **dict.fromkeys([pl.Float16, pl.Float32], "float"),
    pl.Float64: "double",
    pl.Binary: "bytes",
    **dict.fromkeys([pl.String, pl.Categorical, pl.Enum], "string"),
    pl.Date: {"type": "int", "logicalType": "date"},
    pl.Time: {"type": "long", "logicalType": "time-micros"},
}


def write_avro(frame: pl.LazyFrame, format: AvroFormat, file: IO[bytes]) -> None:
    schema = frame.collect_schema()
    refuse_types(schema, "Avro", _unsupported)
    writer = Writer(file, _avro_type(pl.Struct(schema), count()), codec="deflate")
    for batch in frame.collect_batches(chunk_size=format.chunk_size):
        refuse_values(batch, "Avro", _limits)
        plain = _plainer(batch)
        if plain.width and _polars_can_encode(pl.Struct(plain.schema)):
            for block in _blocks(plain):
                writer.write_block(block)
        else:
            for record in batch.iter_rows(named=True):
                writer.write(record)
    writer.flush()


def _plainer(batch: pl.DataFrame) -> pl.DataFrame:
    """Columns that are encoded just the same: a decimal as its bytes, and the null type as nothing."""
    return pl.DataFrame(
        [_big_endian(v) if v.dtype == pl.Decimal else v for v in batch if v.dtype != pl.Null]
    )


def _big_endian(decimals: pl.Series) -> pl.Series:
    array = decimals.to_arrow()
    little = array.buffers()[1].slice(16 * array.offset, 16 * len(array)).to_pybytes()
    # Turning the whole buffer round turns each number, and also their order.
    turned = pa.Array.from_buffers(pa.binary(16), len(array), [None, pa.py_buffer(little[::-1])])
    values = pl.when(decimals.is_not_null()).then(pl.Series(turned).reverse())
    return pl.select(values.alias(decimals.name)).to_series()


def _polars_can_encode(dtype: Any) -> bool:
    """It is many times quicker, but has no maps or null type, and gets some decimals wrong."""
    if isinstance(dtype, pl.Struct):
        return all(_polars_can_encode(part.dtype) for part in dtype.fields)
    if isinstance(dtype, pl.List | pl.Array):
        return _polars_can_encode(dtype.inner)
    return dtype not in (pl.Map, pl.Null, pl.Decimal)


def _blocks(batch: pl.DataFrame) -> Iterator[Any]:
    """The rows, encoded by polars. Its header is dropped, since ours has the logical types."""
    for retype in (_in_avro_units, _primitive):
        batch = batch.cast({name: _retyped(dtype, retype) for name, dtype in batch.schema.items()})
    pieces = 1 + int(batch.estimated_size()) // _BLOCK_BYTES
    for piece in batch.iter_slices(1 + batch.height // pieces):
        piece.write_avro(encoded := BytesIO(), name="row")
        encoded.seek(0)
        yield from fastavro.block_reader(encoded)


def _retyped(dtype: Any, retype: Callable[[Any], Any]) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({part.name: _retyped(part.dtype, retype) for part in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_retyped(dtype.inner, retype))
    return retype(dtype)


def _in_avro_units(dtype: Any) -> Any:
    if isinstance(dtype, pl.Datetime) and dtype.time_unit == "ns":
        return pl.Datetime("us", dtype.time_zone)
    return pl.Duration("us") if dtype == pl.Time else dtype


def _primitive(dtype: Any) -> Any:
    if dtype.is_integer() or dtype.is_temporal():
        return pl.Int64  # An int is encoded as a long is.
    if dtype in (pl.Categorical, pl.Enum):
        return pl.String
    return pl.Float32 if dtype == pl.Float16 else dtype


def _unsupported(dtype: pl.DataType) -> str | None:
    composed = (pl.Struct, pl.List, pl.Array, pl.Datetime, pl.Decimal)
    known = type(dtype) in _AVRO_TYPES or isinstance(dtype, composed)
    known = known or (isinstance(dtype, pl.Map) and dtype.key == pl.String)
    return None if known else "Turn it into a number or text first"


def _limits(dtype: pl.DataType) -> Iterable[Limit]:
    if dtype in (pl.UInt64, pl.Int128, pl.UInt128):
        yield Limit(
            lambda v: v.cast(pl.Int64, strict=False).is_null() & v.is_not_null(),
            "has no integer that large",
            "Cast the column to pl.String",
        )
    if dtype in (pl.Time, pl.Datetime) and getattr(dtype, "time_unit", "ns") == "ns":
        yield Limit(
            lambda v: v.to_physical() % 1000 != 0,
            "is written to the microsecond",
            "Round it with .dt.round('1us')",
        )
    if dtype in (pl.Date, pl.Datetime):
        yield Limit(
            lambda v: ~v.cast(pl.Date).is_between(date.min, date.max),
            "is written with years from 1 to 9999",
            "Cast the column to pl.String",
        )


def _avro_type(dtype: Any, numbers: Iterator[int]) -> Any:
    def optional(inner: Any) -> Any:
        return "null" if inner == pl.Null else ["null", _avro_type(inner, numbers)]

    if isinstance(dtype, pl.Struct):
        for part in dtype.fields:
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", part.name):
                raise Unwritable(
                    f"Avro does not allow the name {part.name!r}. Rename it with only letters, "
                    "digits and underscores"
                )
        name = f"record_{next(numbers)}"
        fields = [{"name": part.name, "type": optional(part.dtype)} for part in dtype.fields]
        return {"type": "record", "name": name, "fields": fields}
    if isinstance(dtype, pl.List | pl.Array):
        return {"type": "array", "items": optional(dtype.inner)}
    if isinstance(dtype, pl.Map):
        return {"type": "map", "values": optional(dtype.value)}
    if isinstance(dtype, pl.Datetime):
        unit = "millis" if dtype.time_unit == "ms" else "micros"
        local = "" if dtype.time_zone else "local-"
        return {"type": "long", "logicalType": f"{local}timestamp-{unit}"}
    if isinstance(dtype, pl.Decimal):
        digits = {"precision": dtype.precision or 38, "scale": dtype.scale}
        return {"type": "bytes", "logicalType": "decimal", **digits}
    return _AVRO_TYPES[dtype.base_type()]
