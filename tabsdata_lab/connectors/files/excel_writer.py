"""Writes a workbook in which text stays text and every value is exact.

XlsxWriter makes the workbook, and `excel_cells` the rows, which it would write a cell at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import date
from io import BytesIO
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl
from xlsxwriter import Workbook
from xlsxwriter.exceptions import InvalidWorksheetName
from xlsxwriter.utility import xl_rowcol_to_cell

from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.exactness import (
    Limit,
    Unwritable,
    only_finite,
    refuse_types,
    refuse_values,
)
from tabsdata_lab.connectors.files.excel_cells import rows_as_xml
from tabsdata_lab.connectors.files.formats import ExcelFormat

_MAX_ROWS, _MAX_COLUMNS, _MAX_TEXT = 1_048_575, 16_384, 32_767
_SHEET = "xl/worksheets/sheet1.xml"
_COMPRESSION_LEVEL = 3  # the usual 6 takes longer than all the rest of the work
_NUMBER_FORMATS = {
    pl.Date: "yyyy-mm-dd",
    pl.Datetime: "yyyy-mm-dd hh:mm:ss",
    pl.Time: "hh:mm:ss",
    pl.Duration: "[h]:mm:ss",
}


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
            lambda v: _utf16_length(v.cast(pl.String)) > _MAX_TEXT,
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


def _utf16_length(text: pl.Series) -> pl.Series:
    """Excel counts an emoji as two characters."""
    return text.str.len_chars() + text.str.count_matches(r"[\U00010000-\U0010FFFF]")


def _unsupported(dtype: pl.DataType) -> str | None:
    if getattr(dtype, "time_zone", None):
        return "Drop its zone with .dt.replace_time_zone(None)"
    return "Turn it into text first" if dtype.is_nested() or dtype == pl.Binary else None


def write_excel(
    frame: pl.LazyFrame, format: ExcelFormat, file: IO[bytes], working_dir: str
) -> None:
    schema = frame.collect_schema()
    refuse_types(schema, "Excel", _unsupported)
    table = frame.head(_MAX_ROWS + 1).collect()
    if table.height > _MAX_ROWS or table.width > _MAX_COLUMNS:
        raise Unwritable(
            f"a sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. Split the "
            "table, or export it as Parquet or CSV"
        )
    refuse_values(pl.Series("header", schema.names(), pl.String).to_frame(), "Excel", _limits)
    refuse_values(table, "Excel", _limits)
    with (
        TemporaryDirectory(dir=working_dir) as folder,
        ZipFile(_empty_workbook(schema, format)) as empty,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=_COMPRESSION_LEVEL) as book,
    ):
        for member in empty.namelist():
            if member != _SHEET:
                book.writestr(member, empty.read(member))
        # A file first: its size decides on ZIP64, which some spreadsheets take badly.
        with Path(folder, "sheet.xml").open("wb") as sheet:
            _fill_sheet(empty.read(_SHEET).decode(), table, sheet)
        book.write(sheet.name, _SHEET)


def _empty_workbook(schema: pl.Schema, format: ExcelFormat) -> BytesIO:
    """Everything but the rows. Its sheet has a blank cell in each of `_NUMBER_FORMATS`."""
    with Workbook(content := BytesIO(), {"in_memory": True}) as book:
        try:
            sheet = book.add_worksheet(format.sheet if isinstance(format.sheet, str) else None)
        except InvalidWorksheetName as error:
            raise Unwritable(f"{first_line(error)}. Give another sheet=") from None
        for position, pattern in enumerate(_NUMBER_FORMATS.values()):
            sheet.write_blank(0, position, None, book.add_format({"num_format": pattern}))
        for position, (name, dtype) in enumerate(schema.items()):
            # A date in too narrow a column shows as ####.
            least = 20 if dtype.is_temporal() else 10
            sheet.set_column(position, position, min(max(len(name) + 2, least), 60))
    return content


def _fill_sheet(empty: str, table: pl.DataFrame, sheet: IO[bytes]) -> None:
    start, blanks, end = re.split("</?sheetData>", empty)
    styles = dict(zip(_NUMBER_FORMATS, re.findall(r' s="(\d+)"', blanks), strict=True))
    last = xl_rowcol_to_cell(table.height, max(table.width - 1, 0))
    start = re.sub('(?<=<dimension ref=")[^"]*', f"A1:{last}", start)
    header = pl.DataFrame({name: [name] for name in table.columns})
    sheet.write(f"{start}<sheetData>".encode())
    for rows in chain(rows_as_xml(header, 1, styles), rows_as_xml(table, 2, styles)):
        rows.write_csv(sheet, include_header=False, quote_style="never")
    sheet.write(f"</sheetData>{end}".encode())
