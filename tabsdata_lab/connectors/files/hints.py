"""Notices about what spreadsheets leave in a table, for sheets and for the CSV saved from them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tabsdata_lab.connectors.files.errors import shown

_TOTAL = re.compile(r"(?i)\s*(?:(?:grand |sub)?totals?|sum)\s*:?\s*")
_DATE_NAME = re.compile(r"(?i)(?:^|[ _])(?:date|day|time)(?:$|[ _])|(?:^|[ _])(?:on|at)$")
_WITH_UNIT = re.compile(
    r"[-(]?[$€£¥] ?-?[0-9][0-9.,]*\)?|-?[0-9][0-9.,]*(?: ?[%$€£¥]| [^0-9]{1,4})"
)
_NUMBER = re.compile(r"-?(?!0[0-9])[0-9][0-9.,\u00a0\u202f]{0,14}")


def has_unit(value: str) -> bool:
    return bool(_WITH_UNIT.fullmatch(value))


def totals_row(file: str, last: Sequence[str]) -> str | None:
    label = next((cell for cell in last if cell.strip()), "")
    if not _TOTAL.fullmatch(label):
        return None
    return (
        f"The last row of {file!r} starts with {shown(label)}, and was kept. If it is a row of "
        "totals, filter it out in the function, or sums will count everything twice."
    )


def serial_dates(file: str, column: str, values: Sequence[str]) -> str | None:
    if not (values and _DATE_NAME.search(column)):
        return None
    if not all(re.fullmatch(r"[2-5][0-9]{4}(?:\.[0-9]+)?", value) for value in values):
        return None
    dtype = "Float64" if any("." in value for value in values) else "Int64"
    return (
        f"Column {column!r} of {file!r} holds numbers such as {values[0]}, which may be a "
        "spreadsheet's serial dates. Save them as dates, or confirm the numbers with "
        f"schema={{{column!r}: pl.{dtype}}}."
    )


def numbers_as_text(file: str, column: str, cells: Sequence[object]) -> str | None:
    if not cells or not all(
        type(c) is str and (_NUMBER.fullmatch(c) or has_unit(c)) for c in cells
    ):
        return None
    return (
        f"Column {column!r} of {file!r} stays text: its cells, such as {shown(cells[0])}, are "
        f"stored as text. Settle it with schema={{{column!r}: pl.String}}, or a type of number."
    )
