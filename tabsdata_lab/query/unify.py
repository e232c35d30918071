"""One type for a column whose type differs between versions, and SQL that gets there unharmed."""

from __future__ import annotations

import polars as pl

from tabsdata_lab.query.dtypes import (
    PER_SECOND,
    DType,
    field_names,
    field_of,
    pack,
    refusal,
    sql_type,
    storage,
)

_SIGNED: dict[DType, int] = {pl.Int8: 8, pl.Int16: 16, pl.Int32: 32, pl.Int64: 64, pl.Int128: 128}
_UNSIGNED: dict[DType, int] = {
    pl.UInt8: 8,
    pl.UInt16: 16,
    pl.UInt32: 32,
    pl.UInt64: 64,
    pl.UInt128: 128,
}
_MOST_DIGITS = 38


def common_type(a: DType, b: DType) -> DType:
    """A type for the values of both. Text is the last resort, since it can hold anything."""
    if a == b or b == pl.Null:
        return a
    if a == pl.Null:
        return b
    a, b = storage(a), storage(b)
    if a.is_numeric() and b.is_numeric():
        return _common_number(a, b)
    if isinstance(a, pl.List | pl.Array) and isinstance(b, pl.List | pl.Array):
        return pl.List(common_type(a.inner, b.inner))
    if isinstance(a, pl.Struct) and isinstance(b, pl.Struct):
        left, right = a.to_schema(), b.to_schema()
        names = {**left, **right}
        return pl.Struct(
            {n: common_type(left.get(n, pl.Null), right.get(n, pl.Null)) for n in names}
        )
    if isinstance(a, pl.Duration) and isinstance(b, pl.Duration):
        return max(a, b, key=lambda dtype: PER_SECOND[dtype.time_unit])
    a, b = (pl.Datetime("ms") if dtype == pl.Date else dtype for dtype in (a, b))
    both_times = isinstance(a, pl.Datetime) and isinstance(b, pl.Datetime)
    if both_times and bool(a.time_zone) == bool(b.time_zone):
        unit = max(a.time_unit, b.time_unit, key=PER_SECOND.__getitem__)
        return pl.Datetime(unit, a.time_zone if a.time_zone == b.time_zone else "UTC")
    return pl.String()


def _common_number(a: DType, b: DType) -> DType:
    if a.is_float() or b.is_float():
        return pl.Float64()
    if a.is_decimal() or b.is_decimal():
        wholes, scales = zip(_digits(a), _digits(b), strict=True)
        return pl.Decimal(min(max(wholes) + max(scales), _MOST_DIGITS), max(scales))
    if a.is_signed_integer() == b.is_signed_integer():
        return max(a, b, key=_bits)
    needed = max(_bits(dtype) + dtype.is_unsigned_integer() for dtype in (a, b))
    return next((signed() for signed, bits in _SIGNED.items() if bits >= needed), pl.String())


def _bits(dtype: DType) -> int:
    return {**_SIGNED, **_UNSIGNED}[dtype.base_type()]


def _digits(dtype: DType) -> tuple[int, int]:
    """How many digits a type has before the point, and after it."""
    if dtype.is_decimal():
        return dtype.precision - dtype.scale, dtype.scale
    return len(str(2 ** _bits(dtype))), 0


def widen(value: str, source: DType, target: DType, column: str, depth: int = 0) -> str:
    """SQL for `value` as the common type `target`. A value that would change fails the query."""
    if source == target:
        return value
    source = storage(source)
    if source == pl.Null:
        return f"NULL::{sql_type(target)}"
    if isinstance(target, pl.List):
        item = f"each{depth}"
        inner = widen(item, source.inner, target.inner, column, depth + 1)
        return f"list_transform({value}, lambda {item}: {inner})"
    if isinstance(target, pl.Struct):
        fields = [
            widen(*named_field(value, source, field.name), field.dtype, column, depth)
            for field in target.fields
        ]
        return pack(value, dict(zip(field_names(target), fields, strict=True)))
    cast = exact_cast(value, source, target)
    if (kept := survives(value, source, target)) is None:
        return cast
    problem = refusal(
        f"Column {column!r} is {source} in one version and has a value that {target}, its type "
        "across these versions, cannot hold exactly. Query the versions one at a time."
    )
    return f"CASE WHEN {value} IS NULL OR {kept} THEN {cast} ELSE {problem} END"


def named_field(value: str, dtype: pl.Struct, name: str) -> tuple[str, DType]:
    """SQL for a struct's field, and its type. A field that the struct lacks is null."""
    for position, field in enumerate(dtype.fields):
        if field.name == name:
            return field_of(value, position), field.dtype
    return "NULL", pl.Null()


def exact_cast(value: str, source: DType, target: DType) -> str:
    if source.is_decimal() and target.is_float():
        value = f"({value})::VARCHAR"  # Parsing gives the nearest float; dividing may not.
    return f"TRY_CAST({value} AS {sql_type(target)})"


def survives(value: str, source: DType, target: DType) -> str | None:
    """SQL that is true where `exact_cast` keeps a value. None if it keeps every value."""
    cast = exact_cast(value, source, target)
    if target.is_float() and not source.is_float():
        back = f"{cast}::VARCHAR" if source.is_decimal() else cast
        return f"TRY_CAST({back} AS {sql_type(source)}) = {value}"
    if target.is_decimal() or isinstance(target, pl.Datetime):
        return f"{cast} IS NOT NULL"
    return None
