"""Readings for the columns whose type the user gave in `schema=`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, partial

import polars as pl

from tabsdata_lab.connectors.files.dates import date_readings, parse_moments
from tabsdata_lab.connectors.files.readings import Reading, Step, signed, ungrouped
from tabsdata_lab.exceptions import SourceError

_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}


def declared_readings(
    kind: pl.DataType | str, example: str, decimal_comma: bool
) -> Iterator[Reading]:
    if not isinstance(kind, pl.Date | pl.Datetime):
        yield _only_reading(kind, decimal_comma)
        return
    for reading in date_readings(example):
        if reading.dtype != pl.Time:
            yield reading if reading.doubt else _converted(reading, kind)


def _any_text(dtype: pl.DataType, parse: Step) -> Reading:
    return Reading(dtype, "(?s:.*)", parse, lambda text: text.is_not_null())


@cache
def _only_reading(kind: pl.DataType | str, decimal_comma: bool) -> Reading:
    if isinstance(kind, str):
        return _any_text(type_declared(kind), partial(_formatted, format=kind))
    if kind.is_numeric():
        return _any_text(kind, partial(_number, dtype=kind, decimal_comma=decimal_comma))
    if kind == pl.Boolean:
        return _any_text(
            kind, lambda text: text.str.to_lowercase().replace_strict(_TRUTHS, default=None)
        )
    if kind == pl.Time:
        formats = ("%H:%M:%S%.f", "%H:%M", "%I:%M %p", "%I:%M:%S %p")
        return _any_text(kind, lambda t: pl.coalesce(parse_moments(t, f, kind) for f in formats))
    if kind.is_nested() or kind == pl.Duration:
        raise SourceError(
            f"Text cannot be read as {kind}. Give pl.String in schema=, and convert the column in "
            "the function."
        )
    return _any_text(kind, lambda text: text.cast(kind, strict=False))


def type_declared(kind: pl.DataType | str) -> pl.DataType:
    if not isinstance(kind, str):
        return kind
    if not re.search("%-?[HIkTRrXs+]", kind):
        return pl.Date()
    if not re.search("%-?[YyFDxs+]", kind):
        return pl.Time()
    return pl.Datetime("us", "UTC" if re.search("%[:#]*z|%[+]", kind) else None)


def _formatted(text: pl.Expr, format: str) -> pl.Expr:
    moments = parse_moments(text, format, type_declared(format))
    # The parser takes 24 for a whole year, and gives the year 0024.
    return pl.when(moments.dt.year() >= 100).then(moments) if "%Y" in format else moments


def _number(text: pl.Expr, dtype: pl.DataType, decimal_comma: bool) -> pl.Expr:
    text = signed(text)
    # Only a mark before three digits is one of thousands: 1,5 must not become 15.
    mark = "\\." if decimal_comma else ","
    sound = ~text.str.contains(f"{mark}(?:[0-9]{{0,2}}(?:[^0-9]|$)|[0-9]{{4}})|^[+-]?0?{mark}")
    plain = ungrouped(text, decimal_comma)
    if dtype.is_integer():
        plain = plain.str.replace("\\.0*$", "")
    elif isinstance(dtype, pl.Decimal):
        sound &= ~plain.str.contains(f"\\.[0-9]{{{dtype.scale}}}0*[1-9]|[eE]")  # a cast would round
    return pl.when(sound).then(plain.cast(dtype, strict=False))


@cache
def _converted(reading: Reading, dtype: pl.DataType) -> Reading:
    def parse(text: pl.Expr) -> pl.Expr:
        found = reading.parse(text)
        zone = getattr(dtype, "time_zone", None)
        if zone and not getattr(reading.dtype, "time_zone", None):
            local = found.cast(pl.Datetime(getattr(reading.dtype, "time_unit", "us")))
            found = local.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
            return found.cast(dtype, strict=False)
        converted = found.cast(dtype, strict=False)
        return pl.when(converted.cast(reading.dtype, strict=False) == found).then(converted)

    if reading.dtype == dtype:
        return reading
    return Reading(dtype, reading.pattern, parse, reading.quick_check)
