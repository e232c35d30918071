"""Bringing a frame's types down to those that databases have, and refusing what would change."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.connectors.databases.values import INSTANT, innermost, json_text, refuse
from tabsdata_lab.connectors.files.exactness import only_finite, refuse_types, refuse_values

if TYPE_CHECKING:
    from tabsdata_lab.connectors.databases.session import Column

_WIDER: dict[Any, pl.DataType] = {
    pl.Int8: pl.Int16(),
    pl.UInt8: pl.Int16(),
    pl.UInt16: pl.Int32(),
    pl.UInt32: pl.Int64(),
    pl.UInt64: pl.Decimal(20, 0),
    pl.Int128: pl.Decimal(38, 0),
    pl.UInt128: pl.Decimal(38, 0),
    pl.Float16: pl.Float32(),
    pl.Categorical: pl.String(),
    pl.Enum: pl.String(),
    pl.Null: pl.String(),
    pl.Duration: pl.Duration("us"),
}
NUMBERS = (pl.Int16, pl.Int32, pl.Int64, pl.Float32, pl.Float64, pl.Decimal, pl.Duration)
_FINER_TEXT: dict[object, str] = {
    "date": r"^\s*\d{4}-\d\d-\d\d[T ][0:.]*[1-9]",
    "minute": r":\d\d:[0.]*[1-9]",
}
_ALTER = "first, or change the column's type"


def storable_type(dtype: Any) -> pl.DataType:
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(storable_type(dtype.inner))
    if isinstance(dtype, pl.Datetime):
        return INSTANT if dtype.time_zone else pl.Datetime("us")
    return _WIDER.get(dtype.base_type(), dtype)


def storable(frame: pl.DataFrame) -> pl.DataFrame:
    for column in frame:
        items = innermost(column.dtype)
        if items == pl.Time or getattr(items, "time_unit", None) == "ns":
            values = _items(column)
            refuse(
                values,
                values.to_physical() % 1_000 != 0,
                "which is finer than a database's microseconds. Round it to those first",
            )
    return pl.DataFrame({column.name: column.cast(storable_type(column.dtype)) for column in frame})


def plain(frame: pl.DataFrame) -> pl.DataFrame:
    """For a database with no arrays or intervals: those become JSON, and microseconds."""
    return pl.DataFrame(
        {
            column.name: column.to_physical() if column.dtype == pl.Duration else as_json(column)
            for column in frame
        }
    )


def as_json(values: pl.Series) -> pl.Series:
    if not values.dtype.is_nested():
        return values
    advice = "Encode it with .bin.encode('base64')"
    frame = values.to_frame()
    refuse_types(frame.schema, "JSON", lambda dtype: advice if dtype == pl.Binary else None)
    refuse_values(frame, "JSON", only_finite)
    return json_text(values)


def check_fit(values: pl.Series, column: Column) -> None:
    """Databases round a number or a time to fit its column, and do not say so."""
    values = _items(values)
    dtype, lost = values.dtype, f"which a column of type {column.type} would round."
    if dtype.base_type() in column.misreads:
        changed = f"which a column of type {column.type} would take for another value."
        advice = f"Convert it from {dtype.base_type()} {_ALTER}"
        refuse(values, values.is_not_null(), f"{changed} {advice}")
    if column.places is not None:
        places = max(column.places, 0)
        if dtype.is_float() or (isinstance(dtype, pl.Decimal) and dtype.scale > places):
            # A float stands for its shortest digits, which 32 bits do not round to reliably.
            exact = values.cast(pl.String).cast(pl.Float64) if dtype == pl.Float32 else values
            refuse(values, exact.round(places) != exact, f"{lost} Use .round({places}) {_ALTER}")
        elif dtype == pl.String:
            finer = values.str.contains(rf"^\s*[+-]?\d*\.\d{{{places}}}\d*[1-9]0*\s*$")
            numbers = values.cast(pl.Float64, strict=False)
            finer |= values.str.contains("[eE]") & (numbers.round(places) != numbers)
            refuse(values, finer, f"{lost} Round it {_ALTER}")
        if column.places < 0 and dtype.is_numeric():
            step = 10**-column.places
            refuse(values, values % step != 0, f"{lost} Round it to {step:,}s {_ALTER}")
    if column.microseconds and dtype == pl.Duration:
        refuse(values, values.to_physical() % column.microseconds != 0, f"{lost} Round it {_ALTER}")
    if column.bytes and dtype == pl.String:
        cut = f"which is too long for a column of type {column.type}. Shorten it {_ALTER}"
        refuse(values, values.str.len_bytes() > column.bytes, cut)
    if column.digits and isinstance(dtype, pl.Decimal) and (dtype.precision or 0) > column.digits:
        digits = pl.select(significant_digits(pl.lit(values))).to_series()
        refuse(values, digits > column.digits, f"{lost} Round it {_ALTER}")
    elif column.digits and dtype == pl.String:
        is_number = values.str.contains(r"^\s*[+-]?\d*\.?\d*\s*$")
        is_kept = values.cast(pl.Int64, strict=False).is_not_null()
        is_kept |= values.cast(pl.Float64, strict=False).cast(pl.String).eq_missing(values)
        is_long = pl.select(significant_digits(pl.lit(values))).to_series() > column.digits
        refuse(values, is_number & is_long & ~is_kept, f"{lost} Round it {_ALTER}")
    if column.seconds is not None and dtype == pl.String:
        rest = _FINER_TEXT.get(column.seconds, rf":\d\d\.\d{{{column.seconds}}}\d*[1-9]")
        refuse(values, values.str.contains(rest), f"{lost} Shorten it {_ALTER}")
    elif column.seconds == "date" and dtype == pl.Datetime:
        refuse(values, values.dt.truncate("1d") != values, f"{lost} Use .dt.date() {_ALTER}")
    elif column.seconds == "minute" and dtype == pl.Datetime:
        refuse(
            values, values.dt.truncate("1m") != values, f"{lost} Use .dt.truncate('1m') {_ALTER}"
        )
    elif isinstance(column.seconds, int) and column.seconds < 6 and dtype in (pl.Datetime, pl.Time):
        finer = values.dt.microsecond() % 10 ** (6 - column.seconds) != 0
        unit = "1s" if column.seconds < 3 else "1ms"
        refuse(values, finer, f"{lost} Use .dt.truncate({unit!r}) {_ALTER}")


def significant_digits(decimals: pl.Expr) -> pl.Expr:
    digits = decimals.cast(pl.String).str.replace(".", "", literal=True)
    return digits.str.strip_chars("-0").str.len_bytes()


def _items(values: pl.Series) -> pl.Series:
    return _items(values.explode()) if values.dtype in (pl.List, pl.Array) else values
