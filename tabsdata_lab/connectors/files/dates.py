"""The ways in which a column of text can be read as dates and times."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial

import polars as pl

from tabsdata_lab.connectors.files.readings import Reading, unchanged

_FIELDS = {
    "%Y": "[0-9]{4}",
    "%y": "[0-9]{2}",
    "%m": "(?:0?[1-9]|1[0-2])",
    "%d": "(?:0?[1-9]|[12][0-9]|3[01])",
    "%b": "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
    "%B": "(?i:january|february|march|april|may|june|july|august|september|october|november"
    "|december)",
    "%H": "(?:[01]?[0-9]|2[0-3])",
    "%I": "(?:0?[1-9]|1[0-2])",
    "%M": "[0-5][0-9]",
    "%S": "[0-5][0-9]",
    "%p": "[AaPp][Mm]",
    "%.f": "(?:\\.[0-9]{1,6}0*)?",
    "%#z": "(?:Z|[+-][0-9]{2}(?::?[0-9]{2})?)",
    ".": "\\.",
}
_ISO = "%Y-%m-%d"
_DATES = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%{a}{mark}%{b}{mark}%Y" for mark in "/.-" for a, b in ("dm", "md")),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d %B %Y", "%B %d, %Y"),
)
_TIMES = (" %H:%M:%S", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_ISO_TIMES = ("T%H:%M:%S", "T%H:%M:%S%.f", "T%H:%M")
_ZONED_TIMES = (
    *("T%H:%M:%SZ", "T%H:%M:%S%.f%#z", " %H:%M:%S%.f%#z", " %H:%M:%S%.f %#z"),
    *("T%H:%M%#z", " %H:%M:%S%.f UTC"),
)


def _pattern_of(format: str, **fields: str) -> str:
    known = _FIELDS | fields
    return re.sub(r"%[.#]?[a-zA-Z]|\.", lambda field: known[field[0]], format)


def parse_moments(text: pl.Expr, format: str, dtype: pl.DataType) -> pl.Expr:
    # Remembering values that were parsed before costs more than parsing them again.
    if isinstance(dtype, pl.Datetime):
        return text.str.to_datetime(
            format, time_unit=dtype.time_unit, time_zone=dtype.time_zone, strict=False, cache=False
        )
    return text.str.strptime(
        pl.Date if dtype == pl.Date else pl.Time, format, strict=False, cache=False
    )


def _is_full_width(text: pl.Expr, format: str) -> pl.Expr:
    # The parser itself also takes a short year, and turns second 60 into the next minute.
    full = (text.str.len_bytes() == len(format) + 2) & (text >= "1")
    return full & ~text.str.ends_with(":60") if format.endswith("%S") else full


def _moments(dtype: pl.DataType, formats: Sequence[str], **fields: str) -> Reading:
    def parse(text: pl.Expr) -> pl.Expr:
        parsed = [parse_moments(text, format, dtype) for format in formats]
        return pl.coalesce(parsed) if len(parsed) > 1 else parsed[0]

    return Reading(dtype, "|".join(_pattern_of(format, **fields) for format in formats), parse)


def _full_width(dtype: pl.DataType, format: str) -> Reading:
    pattern = _pattern_of(format, **dict.fromkeys(["%m", "%d", "%H"], "[0-9]{2}"))
    parse = partial(parse_moments, format=format, dtype=dtype)
    return Reading(dtype, pattern, parse, partial(_is_full_width, format=format))


@cache
def _readings_of(date: str) -> list[Reading]:
    local, utc = pl.Datetime("us"), pl.Datetime("us", "UTC")
    times = [date + time for time in (_TIMES + _ISO_TIMES if date == _ISO else _TIMES)]
    readings = [_moments(pl.Date(), [date])]
    readings += [_moments(local, [time]) for time in times] + [_moments(local, [date, *times])]
    if date != _ISO:
        return readings
    zoned = [date + time for time in _ZONED_TIMES]
    # Nanoseconds reach only from 1677 to 2262.
    fine = {"%.f": "(?:\\.[0-9]{1,9})?", "%Y": "(?:1[7-9]|2[01])[0-9]{2}"}
    return [
        _full_width(pl.Date(), date),
        *(_full_width(local, f"{date}{mark}%H:%M:%S") for mark in " T"),
        *readings,
        *(_moments(utc, [time]) for time in zoned),
        _moments(utc, zoned),
        _moments(pl.Datetime("ns"), [time for time in times if "%.f" in time], **fine),
        _moments(pl.Datetime("ns", "UTC"), zoned, **fine),
    ]


def _doubtful_date(pattern: str, doubt: str) -> Reading:
    return Reading(pl.String(), f"{pattern}(?: [0-9]+:.*)?", unchanged, doubt=doubt)


_DAY_OR_MONTH = _doubtful_date(
    _pattern_of("%m[/.-]%m[/.-]%Y", **{".": "."}),
    "{value} may have its day or its month first. Give its format, as in {date_option}",
)
_NO_CENTURY = _doubtful_date(
    _pattern_of("(?:%d/(?:%d)/|%d-(?:%d|%b)-|%d %b |[0-3][0-9].[01][0-9].)%y"),
    "{value} does not say which century it is in. Give its format, as in {date_option}",
)
_TIME = _moments(pl.Time(), ["%H:%M:%S%.f"], **{"%H": "(?:[01][0-9]|2[0-3])"})


@cache
def _date_starts() -> list[tuple[str, re.Pattern[str]]]:
    return [(date, re.compile(_pattern_of(date))) for date in _DATES]


def date_readings(example: str) -> Iterator[Reading]:
    if not re.match(r"(?:[0-9]{1,4}[-/.: ]|[A-Za-z]{3,9} [0-9]).{4}", example):
        return
    yield _DAY_OR_MONTH
    for date, start in _date_starts():
        if start.match(example):
            yield from _readings_of(date)
    yield _NO_CENTURY
    yield _TIME
