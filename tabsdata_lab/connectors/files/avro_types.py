"""What an Avro schema's values become, and how polars can decode them.

Polars refuses or mistakes much of Avro: maps, named types, most enums, local and nanosecond times.
But most types are encoded just as a plainer one is, so it is given that, and Arrow does the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabsdata_lab.connectors.files.avro_blocks import as_blocks, as_file
from tabsdata_lab.connectors.files.columnar import uuid_text
from tabsdata_lab.connectors.files.staging import MAX_DIGITS, MAX_NESTING, Staging, too_deep

_TEXT = pa.large_string()
_DEEPEST_PLAIN = 24  # polars parses a schema's JSON only to 128 levels
_UUID = "^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$"


class AvroType(NamedTuple):
    arrow: Any
    plain: Any = None  # a schema with the same encoding that polars reads, if there is one
    restore: Callable[[Any], Any] = lambda values: values  # from an array of that to one of `arrow`


def _cast(plain: Any, *steps: Any) -> AvroType:
    def restore(values: Any) -> Any:
        for step in steps:
            values = values.cast(step)
        values.validate(full=True)  # a time within the day, a decimal within its precision
        return values

    return AvroType(steps[-1], plain, restore)


def _lowered(uuids: Any) -> Any:
    return pc.if_else(pc.match_substring_regex(uuids, _UUID), pc.ascii_lower(uuids), uuids)


def _spelled(uuids: Any) -> Any:
    return pl.select(uuid_text(pl.lit(pl.Series(uuids)))).to_series().to_arrow().cast(_TEXT)


_PRIMITIVE = {
    "null": AvroType(pa.null()),
    "boolean": AvroType(pa.bool_(), "boolean"),
    "int": _cast("long", pa.int32()),  # polars would cut an int that is too large
    "long": AvroType(pa.int64(), "long"),
    "float": AvroType(pa.float32(), "float"),
    "double": AvroType(pa.float64(), "double"),
    "bytes": AvroType(pa.large_binary(), "bytes"),
    "string": AvroType(_TEXT, "string"),
}
# On any other type, Avro's specification has a logical type ignored.
_LOGICAL = {
    ("string", "uuid"): AvroType(_TEXT, "string", _lowered),
    ("int", "date"): _cast("long", pa.int32(), pa.date32()),
    ("int", "time-millis"): _cast("long", pa.int32(), pa.time32("ms"), pa.time64("us")),
    ("long", "time-micros"): _cast("long", pa.time64("us")),
    **{
        ("long", f"{local}timestamp-{word}"): _cast("long", pa.timestamp(unit, zone))
        for word, unit in {"millis": "ms", "micros": "us", "nanos": "ns"}.items()
        for local, zone in {"": "UTC", "local-": None}.items()
    },
}


class AvroTypes:
    """The types of one file, whose schema may name one and use it again."""

    def __init__(self, file: str, staging: Staging) -> None:
        self._file, self._staging = file, staging
        self._named = dict(_PRIMITIVE)

    def of(self, avro: Any, place: str = "", depth: int = 0) -> AvroType:
        if depth > 2 * MAX_NESTING:
            raise too_deep(self._file)
        if isinstance(avro, list):
            return self._of_union(avro, place, depth + 1)
        if isinstance(avro, str):
            return self._named.get(avro) or self._as_text(place, "contains itself")
        found = self._of_definition(avro, place, depth + 1)
        if "name" in avro:
            self._named[avro["name"]] = found
        return found if depth < _DEEPEST_PLAIN else AvroType(found.arrow)

    def _of_union(self, avro: list[Any], place: str, depth: int) -> AvroType:
        branches = [self.of(one, place, depth) for one in avro]
        filled = [one for one in branches if one.arrow != pa.null()] or [_PRIMITIVE["null"]]
        if len({one.arrow for one in filled}) > 1:
            return self._as_text(place, "has several types")
        if (len(branches), len(filled)) != (2, 1) or filled[0].plain is None:
            return AvroType(filled[0].arrow)
        return filled[0]._replace(plain=[one.plain or "null" for one in branches])

    def _of_definition(self, avro: dict[str, Any], place: str, depth: int) -> AvroType:
        kind, logical = avro["type"], avro.get("logicalType", "")
        if logical == "decimal" and kind in ("bytes", "fixed"):
            if avro["precision"] > MAX_DIGITS:
                return self._as_text(place, f"has more than {MAX_DIGITS} digits")
            return _decimal(avro)
        match kind:
            case "record" | "error":
                inside = f"{place}." if place else ""
                fields = avro["fields"]
                return record(
                    {f["name"]: self.of(f["type"], inside + f["name"], depth) for f in fields}
                )
            case "array":
                return _array(self.of(avro["items"], place, depth))
            case "map":
                return _map(self.of(avro["values"], place, depth))
            case "enum":
                return AvroType(_TEXT, "long", pa.array(avro["symbols"], _TEXT).take)
            case "fixed" if logical == "uuid" and avro["size"] == 16:
                return AvroType(_TEXT, _fixed(avro), _spelled)
            case "fixed":
                return AvroType(pa.large_binary(), _fixed(avro))
            case str() if (kind, logical) in _LOGICAL:
                return _LOGICAL[kind, logical]
        return self.of(kind, place, depth)

    def _as_text(self, place: str, reason: str) -> AvroType:
        self._staging.notice(f"Column {place!r} of {self._file!r} {reason}, and is read as text.")
        return AvroType(_TEXT)


def plain_record(*types: Any) -> dict[str, Any]:
    fields = [{"name": f"f{position}", "type": type} for position, type in enumerate(types)]
    return {"type": "record", "name": "r", "fields": fields}


def record(parts: dict[str, AvroType]) -> AvroType:
    if not parts:
        return AvroType(_TEXT)  # Parquet has no place for a record without fields
    arrow = pa.struct({name: part.arrow for name, part in parts.items()})
    encoded = {name: part for name, part in parts.items() if part is not _PRIMITIVE["null"]}
    if not encoded or any(part.plain is None for part in encoded.values()):
        return AvroType(arrow)

    def restore(values: Any) -> Any:
        decoded = dict(zip(encoded, values.flatten(), strict=True))
        arrays = [
            part.restore(decoded[name]) if name in decoded else pa.nulls(len(values))
            for name, part in parts.items()
        ]
        return pa.StructArray.from_arrays(arrays, names=list(parts), mask=values.is_null())

    return AvroType(arrow, plain_record(*(part.plain for part in encoded.values())), restore)


def _array(item: AvroType) -> AvroType:
    def restore(lists: Any) -> Any:
        items = item.restore(lists.values)
        return pa.LargeListArray.from_arrays(lists.offsets, items, mask=lists.is_null())

    plain = item.plain and {"type": "array", "items": item.plain}
    return AvroType(pa.large_list(item.arrow), plain, restore)


def _map(value: AvroType) -> AvroType:
    entries = _array(record({"key": _PRIMITIVE["string"], "value": value}))
    arrow = pa.map_(_TEXT, value.arrow)

    def restore(lists: Any) -> Any:
        # Polars' cast keeps the last value of a key that comes twice.
        maps = pl.Series(entries.restore(lists)).cast(pl.Series(pa.nulls(0, arrow)).dtype)
        return maps.to_arrow(compat_level=pl.CompatLevel.oldest())

    return AvroType(arrow, entries.plain, restore)


def _fixed(avro: dict[str, Any]) -> dict[str, Any]:
    return {"type": "fixed", "name": "f", "size": avro["size"]}


def _decimal(avro: dict[str, Any]) -> AvroType:
    scale = avro.get("scale", 0)
    arrow = pa.decimal128(avro["precision"], scale)
    if avro.get("size", 0) > 16:
        return AvroType(arrow)
    number = {"type": "bytes", "logicalType": "decimal", "precision": MAX_DIGITS, "scale": scale}

    # Bytes first and numbers after, since writers differ in padding and the bytes are recounted.
    def restore(stored: Any) -> Any:
        [numbers] = pl.read_avro(as_file(plain_record(["null", number]), as_blocks(stored)))
        return _cast(number, arrow).restore(numbers.to_arrow())

    return AvroType(arrow, _fixed(avro) if avro["type"] == "fixed" else "bytes", restore)
