"""Reads CSV and its relatives as columns of text, working out their layout from the first lines."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.columns import Conventions
from tabsdata_lab.connectors.files.decoding import decoded
from tabsdata_lab.connectors.files.delimited_body import Body, broken_quote, lines_of, tidying
from tabsdata_lab.connectors.files.dialect import Dialect, sniff, stated_separator
from tabsdata_lab.connectors.files.draft import SAMPLE_ROWS, Draft
from tabsdata_lab.connectors.files.formats import CSVFormat, null_words
from tabsdata_lab.connectors.files.header import (
    find_header,
    is_blank,
    name_columns,
    notice_titles,
    usual_width,
)
from tabsdata_lab.connectors.files.readings import (
    COMMA_AMOUNTS,
    COMMA_FLOAT,
    COMMA_TWO_WAYS,
    FLOAT,
    POINT_AMOUNTS,
    POINT_TWO_WAYS,
    Reading,
)
from tabsdata_lab.connectors.files.staging import InputFile, Staging, check_width, empty_file
from tabsdata_lab.connectors.files.traps import misleads_polars
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES

_NOT_A_TABLE = re.compile(r'(?i)\s*(?:(<!doctype|<html|<\?xml)|\[?\s*\{\s*"[^"\n]*"\s*:)')


def read_delimited(file: InputFile, format: CSVFormat, staging: Staging) -> Draft:
    text = decoded(file, format.input_encoding, staging, format.quote_char)
    lines = _first_lines(text.path, format)
    if is_blank(lines):
        return _no_table(file.name, format)
    if found := _NOT_A_TABLE.match("".join(lines[:3])):
        kind = "a web page or XML. Fetch it again" if found[1] else "JSON. Give format='json'"
        raise SourceError(f"{file.name!r} is not delimited text: it is {kind}.")

    dialect = sniff(file.name, lines, format)
    rows, ends = _parse(dialect, lines)
    start = _first_row(file.name, rows, lines, format, staging)
    if start >= len(rows):
        return _no_table(file.name, format)
    header_text = "".join(lines[ends[start] : ends[start + 1]])
    if dialect.quote and header_text.count(dialect.quote) % 2 and ends[start + 1] > ends[start] + 1:
        raise broken_quote(file.name, ends[start] + 1)
    if len(rows[start]) > 1 and all(cell.startswith(" ") for cell in rows[start][1:] if cell):
        dialect = replace(dialect, spaced=f"{dialect.separator} " in header_text)
        rows, ends = _parse(dialect, lines)

    header = rows[start] if format.input_has_header else [""] * usual_width(rows[start:])
    check_width(file.name, len(header))
    names, unnamed = name_columns(file.name, header, staging)
    body = min(start + format.input_has_header + format.input_skip_rows_after_header, len(rows))
    head = "".join(lines)
    empty_is_missing = len(names) == 1 or _quotes_missing_values(dialect, header_text, head)
    table = Body(
        file.name, text, format, dialect, staging, ends[body], len(names), empty_is_missing
    )
    table.notice_layout(rows[start], rows[body:])
    samples = _samples(rows[body:], len(names), format)
    unusual = dialect.spaced or format.eol_char not in "\r\n" or misleads_polars(text, dialect)
    return Draft(
        file.name,
        table.rewrite() if unusual else table.scan,
        names,
        samples,
        _conventions(format, dialect, samples),
        format.schema,
        unnamed if format.input_has_header else set(),
        None if format.input_missing_is_null else "",
        None if unusual else table.rewrite,
        table.notice_short_lines,
        tidying(len(names), *null_words(format)),
    )


def _first_lines(path: Path, format: CSVFormat) -> list[str]:
    """Enough lines to hold the header and a sample of the records."""
    wanted = SAMPLE_ROWS + (format.input_skip_rows or 0) + format.input_skip_rows_after_header
    lines, size, comment = [], 0, format.input_comment_prefix
    for line in lines_of(path, format.eol_char):
        lines.append(line)
        size += len(line)
        wanted -= not (line.isspace() or (comment and line.startswith(comment)))
        if wanted <= 0 or (size > 4 * BLOCK_BYTES and wanted < SAMPLE_ROWS - 2):
            break
    return lines


def _parse(dialect: Dialect, lines: list[str]) -> tuple[list[list[str]], list[int]]:
    """The whole rows in `lines`, and how many lines come before each and after the last."""
    # A row that is cut short swallows the added line, so the last row is never a real one.
    records = dialect.records([*lines, "\n"])
    rows, ends = [], [0]
    for row in records:
        rows.append(row)
        ends.append(records.last_line)
    if len(rows) == 1:
        return rows, [0, len(lines)]
    return rows[:-1], ends[:-1]


def _first_row(
    name: str, rows: list[list[str]], lines: list[str], format: CSVFormat, staging: Staging
) -> int:
    start = format.input_skip_rows
    if start is None:
        start = int(stated_separator(lines[0]) is not None)
        if start:
            staging.notice(
                f"The first line of {name!r}, {lines[0].strip()!r}, names its separator."
            )
        if format.input_has_header:
            stated, start = start, start + find_header(rows[start:])
            notice_titles(name, [[]] * stated + rows[stated:start], staging)
    return next((i for i in range(start, len(rows)) if not is_blank(rows[i])), len(rows))


def _no_table(name: str, format: CSVFormat) -> Draft:
    if format.input_raise_if_empty:
        raise empty_file(name, format.input_skip_rows)
    return Draft(name, pl.LazyFrame, [], {}, Conventions(), None)


def _quotes_missing_values(dialect: Dialect, header: str, head: str) -> bool:
    """Whether the writer quotes by habit and leaves no field bare, so that "" is its only null."""
    mark = re.escape(dialect.separator)
    habit = dialect.quote is not None and header.startswith(dialect.quote)
    return habit and not re.search(f"(?m){mark}(?:{mark}|\r?$)|^{mark}", head)


def _samples(rows: list[list[str]], width: int, format: CSVFormat) -> dict[int, list[str]]:
    missing = {"", *null_words(format)}
    columns = [*islice(zip_longest(*rows, fillvalue=""), width), *[()] * width][:width]
    return {
        position: [value for value in dict.fromkeys(values) if value not in missing]
        for position, values in enumerate(columns)
    }


def _conventions(format: CSVFormat, dialect: Dialect, samples: dict[int, list[str]]) -> Conventions:
    def shows(columns: Iterable[list[str]], *readings: Reading, unless: Reading) -> bool:
        return any(r.suits(v) and not unless.suits(v) for v in columns for r in readings)

    def points() -> bool:
        return shows(samples.values(), FLOAT, POINT_AMOUNTS, unless=POINT_TWO_WAYS)

    with_commas = (values for values in samples.values() if "," in "".join(values))
    commas = shows(with_commas, COMMA_FLOAT, COMMA_AMOUNTS, unless=COMMA_TWO_WAYS)
    commas = commas and not (dialect.separator == "," and points())
    mark = "," if commas else "." if dialect.separator == "," or points() else None
    return Conventions(
        dates=format.input_try_parse_dates,
        decimal_comma=format.input_decimal_comma,
        continental=commas or (dialect.separator == ";" and mark is None),
        comma_separated=dialect.separator == ",",
        ignore_errors=format.input_ignore_errors,
        mark=mark,
    )
