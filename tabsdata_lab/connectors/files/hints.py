"""Notices about what spreadsheets and reports leave in a table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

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


def other_separator(file: str, lines: Sequence[str]) -> str | None:
    """For a file that was read as one column, though something divides all its lines alike."""
    if len(lines) > 1 and len(counts := {line.count(",") for line in lines}) == 1 and counts != {0}:
        return (
            f"{file!r} was read as one column, since each of its lines is in quotes as a whole. "
            "Export it again, split it in the function, or confirm with separator=','."
        )
    for mark in (*"^~:\x01\x1f", " {2,}"):
        pattern = re.compile(mark if len(mark) > 1 else re.escape(mark))
        counts = {len(pattern.findall(line.strip())) for line in lines}
        if len(lines) > 1 and len(counts) == 1 and counts != {0}:
            cause = (
                "its values are lined up with spaces. Split it in the function"
                if len(mark) > 1
                else f"{mark!r} divides each of its lines. Give separator={mark!r}"
            )
            return (
                f"{file!r} was read as one column, though {cause}, or confirm with separator=','."
            )
    return None


def other_quote(file: str, header: Sequence[str]) -> str | None:
    if not all(re.fullmatch(r" ?'.*'", cell) for cell in header):
        return None
    return (
        f"Each name in the header of {file!r} is in single quotes, which were kept. If they "
        """enclose its fields, give quote_char="'"."""
    )


def table_in_one_object(file: str, document: Mapping[str, object]) -> str | None:
    """For JSON that holds a table by its columns or by its index, as pandas writes by default."""
    parts = list(document.values())
    shapes = {tuple(p) if type(p) is dict else len(p) if type(p) is list else None for p in parts}
    is_even = len(parts) > 1 and len(shapes) == 1 and all(shapes)
    if not is_even and not {"columns", "data"} <= document.keys():
        return None
    return (
        f"{file!r} is a single object, and was read as one row. If it is a table, save it as a "
        "list of records, as pandas does with orient='records'."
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
