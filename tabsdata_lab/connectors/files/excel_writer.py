"""Writes a workbook in which text stays text and every value is exact."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from tempfile import TemporaryDirectory
from typing import IO

import polars as pl
from xlsxwriter import Workbook
from xlsxwriter.exceptions import InvalidWorksheetName

from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.exactness import (
    Limit,
    Unwritable,
    only_finite,
    refuse_types,
    refuse_values,
)
from tabsdata_lab.connectors.files.formats import ExcelFormat

_MAX_ROWS, _MAX_COLUMNS, _MAX_TEXT = 1_048_575, 16_384, 32_767
_NUMBER_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}


class _AllDigits(float):
    """XlsxWriter formats numbers to 16 digits, and a float can need 17."""

    def __format__(self, spec: str) -> str:
        return repr(float(self)).upper()


def _limits(dtype: pl.DataType) -> Iterable[Limit]:
    yield from only_finite(dtype)
    if dtype.is_integer() or dtype.is_decimal():
        digits = r"^-?[0.]*|\.|0+$" if dtype.is_decimal() else "^-"
        yield Limit(
            lambda v: v.cast(pl.String).str.replace_all(digits, "").str.len_bytes() > 15,
            "keeps only 15 digits",
            "Cast the column to pl.String",
        )
    elif dtype in (pl.String, pl.Categorical, pl.Enum):
        yield Limit(
            lambda v: v.cast(pl.String).str.len_chars() > _MAX_TEXT,
            f"holds at most {_MAX_TEXT:,} characters in a cell",
            "Shorten it",
        )
    if dtype in (pl.Date, pl.Datetime):
        yield Limit(
            lambda v: ~v.cast(pl.Date).is_between(date(1900, 3, 1), date.max),
            "has dates only from March 1900 to 9999",
            "Cast the column to pl.String",
        )
    if dtype in (pl.Datetime, pl.Time, pl.Duration):
        per_millisecond = {"ms": 1, "us": 1000, "ns": 10**6}[getattr(dtype, "time_unit", "ns")]
        yield Limit(
            lambda v: v.to_physical() % per_millisecond != 0,
            "keeps times only to the millisecond",
            "Round it with .dt.round('1ms')",
        )


def _unsupported(dtype: pl.DataType) -> str | None:
    if getattr(dtype, "time_zone", None):
        return "Drop its zone with .dt.replace_time_zone(None)"
    return "Turn it into text first" if dtype.is_nested() or dtype == pl.Binary else None


def write_excel(frame: pl.LazyFrame, format: ExcelFormat, file: IO[bytes]) -> None:
    schema = frame.collect_schema()
    refuse_types(schema, "Excel", _unsupported)
    table = frame.head(_MAX_ROWS + 1).collect()
    if table.height > _MAX_ROWS or table.width > _MAX_COLUMNS:
        raise Unwritable(
            f"a sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. Split the "
            "table, or export it as Parquet or CSV"
        )
    refuse_values(table, "Excel", _limits)
    with TemporaryDirectory() as scratch:
        book = Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        try:
            sheet = book.add_worksheet(format.sheet if isinstance(format.sheet, str) else None)
        except InvalidWorksheetName as error:
            raise Unwritable(f"{first_line(error)}. Give another sheet=") from None
        styles = {kind: book.add_format({"num_format": f}) for kind, f in _NUMBER_FORMATS.items()}
        for position, (name, dtype) in enumerate(schema.items()):
            # A date in too narrow a column shows as ####.
            least = 20 if dtype.is_temporal() else 10
            sheet.set_column(position, position, min(max(len(name) + 2, least), 60))
            sheet.write_string(0, position, name)
        for line, row in enumerate(table.iter_rows(), 1):
            for position, value in enumerate(row):
                if isinstance(value, str):
                    sheet.write_string(line, position, value)  # never a formula or a link
                elif isinstance(value, bool):
                    sheet.write_boolean(line, position, value)
                elif type(value) in styles:
                    sheet.write_datetime(line, position, value, styles[type(value)])
                elif value is not None:
                    sheet.write_number(line, position, _AllDigits(value))
        book.close()
