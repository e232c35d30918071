"""Reads one sheet of a workbook."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from tabsdata_lab.connectors.files.draft import SAMPLE_ROWS, Draft, declared_type
from tabsdata_lab.connectors.files.errors import first_line, listed
from tabsdata_lab.connectors.files.excel_inspection import inspect_sheet, refuse_early_dates
from tabsdata_lab.connectors.files.formats import ExcelFormat, null_words
from tabsdata_lab.connectors.files.header import find_header, is_blank, name_columns, notice_titles
from tabsdata_lab.connectors.files.hints import numbers_as_text, serial_dates, totals_row
from tabsdata_lab.connectors.files.staging import (
    InputFile,
    Staging,
    check_width,
    empty_file,
)
from tabsdata_lab.connectors.files.values import Batch, as_text, draft_of_values
from tabsdata_lab.exceptions import SourceError, did_you_mean


def read_excel(file: InputFile, format: ExcelFormat, staging: Staging) -> Draft:
    rows = _sheet_rows(file, format, staging)
    skipped = format.input_skip_rows or 0
    start = next((i for i in range(skipped, len(rows)) if not _is_blank(rows[i])), None)
    if start is None:
        raise empty_file(file.name, format.input_skip_rows)
    if format.input_skip_rows is None and format.input_has_header:
        head = [_texts(row) for row in rows[: start + SAMPLE_ROWS]]
        start = find_header(head)
        notice_titles(file.name, head[:start], staging)
    header = _texts(rows[start]) if format.input_has_header else [""] * len(rows[start])
    check_width(file.name, len(header))
    names, unnamed = name_columns(file.name, header, staging)

    body = start + format.input_has_header + format.input_skip_rows_after_header
    kept = [row for row in islice(rows, body, None) if not _is_blank(row)]
    missing = set(null_words(format))
    columns = {name: _column((row[i] for row in kept), missing) for i, name in enumerate(names)}
    for name in (names[position] for position in unnamed):
        if all(value is None for value in columns[name]):
            del columns[name]

    staging.notice(totals_row(file.name, _texts(kept[-1])) if kept else None)
    for name, values in columns.items():
        if declared_type(format.schema, name) is None:
            sample = list(islice((value for value in values if value is not None), SAMPLE_ROWS))
            staging.notice(numbers_as_text(file.name, name, sample))
            staging.notice(serial_dates(file.name, name, list(map(as_text, sample))))

    def advice(column: str, value: Any) -> str:
        position, text = names.index(column), as_text(value)
        cells = enumerate((row[position] for row in islice(rows, body, None)), body + 1)
        line = next(n for n, cell in cells if cell is not None and as_text(_value(cell)) == text)
        return f" It is in row {line}; if it means no value, give input_null_values=[{text!r}]."

    batch = Batch(len(kept), columns)
    return draft_of_values(file.name, lambda _: [batch], format.schema, staging, advice)


def _sheet_rows(file: InputFile, format: ExcelFormat, staging: Staging) -> list[list[Any]]:
    try:
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            names = book.sheet_names
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            others = (shown or names) if format.sheet is None else []
            for name in others or [_named_sheet(file.name, names, format.sheet)]:
                inspect_sheet(file, names.index(name), name, staging)
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
                if sheet.height:
                    break
            if len(others) > 1:
                staging.notice(
                    f"{file.name!r} has the sheets {listed(others)}, and only {name!r} was read. "
                    f"Choose with ExcelFormat(sheet={name!r})."
                )
            rows = list(sheet.to_python(False, preserve_errors=True, empty_as_none=True))
            refuse_early_dates(file, names.index(name), name, rows)
            return rows
    except (CalamineError, zipfile.BadZipFile, zlib.error, ParseError) as error:
        raise SourceError(
            f"{file.name!r} cannot be opened as a workbook ({first_line(error)}). Save it again "
            "without a password, or give its true format=."
        ) from None


def _named_sheet(file: str, names: list[str], sheet: str | int | None) -> str:
    if isinstance(sheet, int) and sheet < len(names):
        return names[sheet]
    if sheet not in names:
        advice = did_you_mean(str(sheet), names) or f"Choose among {listed(names, 20)}."
        raise SourceError(f"{file!r} has no sheet {sheet!r}. {advice}")
    return str(sheet)


def _value(cell: Any) -> Any:
    # A sheet keeps every number as a float. An error, such as #N/A, is kept as its text.
    if type(cell) is float and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return getattr(cell, "value", cell)


def _column(cells: Iterable[Any], missing: set[str]) -> list[Any]:
    values = [None if cell is None else _value(cell) for cell in cells]
    if any(value is not None and type(value) is not str for value in values):
        # These are what a formula gives for "nothing".
        values = [None if type(v) is str and v in ("", " ") else v for v in values]
    if not missing:
        return values
    return [None if v is None or as_text(v) in missing else v for v in values]


def _texts(row: list[Any]) -> list[str]:
    return ["" if cell is None else as_text(_value(cell)) for cell in row]


def _is_blank(row: list[Any]) -> bool:
    return all(cell is None or (type(cell) is str and is_blank([cell])) for cell in row)
