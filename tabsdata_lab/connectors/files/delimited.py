"""Reads CSV and its relatives as columns of text.

polars parses the file. What it would refuse or misread, such as a quote in the middle of a field,
is first rewritten in the standard form by Python's parser, which can also name a line at fault.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.columns import PADDING, Conventions
from tabsdata_lab.connectors.files.decoding import TextFile, decoded
from tabsdata_lab.connectors.files.dialect import Dialect, sniff, stated_separator
from tabsdata_lab.connectors.files.errors import shown
from tabsdata_lab.connectors.files.formats import CSVFormat, null_words
from tabsdata_lab.connectors.files.header import (
    find_header,
    is_blank,
    name_columns,
    notice_titles,
    usual_width,
)
from tabsdata_lab.connectors.files.hints import totals_row
from tabsdata_lab.connectors.files.inference import SAMPLE_ROWS, Draft
from tabsdata_lab.connectors.files.readings import (
    COMMA_FLOAT,
    COMMA_TWO_WAYS,
    FLOAT,
    POINT_TWO_WAYS,
    Reading,
)
from tabsdata_lab.connectors.files.staging import (
    BLOCK_BYTES,
    InputFile,
    Staging,
    blocks_of,
    check_width,
    empty_file,
)
from tabsdata_lab.exceptions import SourceError

_NOT_A_TABLE = re.compile(r'(?i)\s*(?:(<!doctype|<html|<\?xml)|\[?\s*\{\s*"[^"\n]*"\s*:)')


@dataclass
class _Table:
    """Where a file's records are, and how they are written."""

    name: str
    path: Path
    format: CSVFormat
    dialect: Dialect
    staging: Staging
    skipped_lines: int
    width: int
    empty_is_missing: bool

    def scan(self) -> pl.LazyFrame:
        return self._scan(self.path, self.dialect, self.skipped_lines)

    def scan_rewritten(self) -> pl.LazyFrame:
        path = self.staging.new_path("csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(self._checked_records())
        return self._scan(path, Dialect(",", '"', None), 0)

    def _scan(self, path: Path, dialect: Dialect, skipped_lines: int) -> pl.LazyFrame:
        rows = pl.scan_csv(
            # polars maps a file into memory, and would crash if another program cut it short.
            path.read_bytes() if path.stat().st_size <= 8 * BLOCK_BYTES else path,
            has_header=False,
            separator=dialect.separator,
            quote_char=dialect.quote,
            comment_prefix=dialect.comment,
            skip_lines=skipped_lines,
            schema=dict.fromkeys(map(str, range(self.width)), pl.String),
            null_values=[""] if self.empty_is_missing and self.width > 1 else None,
            missing_columns="insert",
            raise_if_empty=False,
            glob=False,
            credential_provider=None,
        ).filter(_holds_something(self.width))
        if words := null_words(self.format) + [""] * (self.width == 1):
            rows = rows.select(pl.when(~pl.all().is_in(words)).then(pl.all()).name.keep())
        return rows

    def _checked_records(self) -> Iterator[list[str]]:
        lines = islice(_lines(self.path, self.format.eol_char), self.skipped_lines, None)
        records, cut = self.dialect.records(lines, strict=True), []
        try:
            for row in records:
                if len(row) > self.width and not is_blank(row[self.width :]):
                    line = self.skipped_lines + records.first_line
                    if not self.format.input_truncate_ragged_lines:
                        raise self._too_many_fields(line, row)
                    cut.append(line)
                if not is_blank(row):
                    yield row[: self.width]
        except csv.Error:
            raise _broken_quote(self.name, self.skipped_lines + records.first_line) from None
        if cut:
            self.staging.notice(
                f"{len(cut):,} line(s) of {self.name!r} lost their fields past the first "
                f"{self.width} to input_truncate_ragged_lines, starting with line {cut[0]:,}."
            )

    def _too_many_fields(self, line: int, row: list[str]) -> SourceError:
        extra = next(cell for cell in row[self.width :] if cell.strip())
        return SourceError(
            f"Line {line:,} of {self.name!r} has {len(row)} fields where the header has "
            f"{self.width}, leaving {shown(extra)} over. Quote any field that holds "
            f"{self.dialect.separator!r}, check separator= and input_skip_rows=, or drop extra "
            "fields with CSVFormat(input_truncate_ragged_lines=True)."
        )


def _broken_quote(name: str, line: int) -> SourceError:
    return SourceError(
        f"Line {line:,} of {name!r} has a quoted field that is never closed, or that has a lone "
        "quote inside. Double the quotes inside a field, or give quote_char=None if quotes are "
        "plain text in this file."
    )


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
        raise _broken_quote(file.name, ends[start] + 1)
    if len(rows[start]) > 1 and all(cell.startswith(" ") for cell in rows[start][1:] if cell):
        dialect = replace(dialect, spaced=f"{dialect.separator} " in header_text)
        rows, ends = _parse(dialect, lines)

    header = rows[start] if format.input_has_header else [""] * usual_width(rows[start:])
    check_width(file.name, len(header))
    names, unnamed = name_columns(file.name, header, staging)
    body = min(start + format.input_has_header + format.input_skip_rows_after_header, len(rows))
    head = "".join(lines)
    empty_is_missing = len(names) == 1 or _quotes_missing_values(dialect, header_text, head)
    table = _Table(
        file.name, text.path, format, dialect, staging, ends[body], len(names), empty_is_missing
    )
    _notice_odd_lines(table, rows[body:], ends[body + 1 :])
    samples = _samples(rows[body:], len(names), format)
    unusual = (
        dialect.spaced
        or format.eol_char not in "\r\n"
        or re.search("\r(?!\n|$)", head)
        or _has_inner_quote(text, dialect)
    )
    return Draft(
        file.name,
        table.scan_rewritten() if unusual else table.scan(),
        names,
        samples,
        _conventions(format, dialect, samples),
        format.schema,
        unnamed if format.input_has_header else set(),
        None if format.input_missing_is_null else "",
        None if unusual else table.scan_rewritten,
    )


def _lines(path: Path, end: str) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if end in "\r\n":
            yield from file
            return
        rest = ""
        while block := file.read(BLOCK_BYTES):
            *lines, rest = (rest + block).split(end)
            yield from (line + "\n" for line in lines)
        yield rest


def _first_lines(path: Path, format: CSVFormat) -> list[str]:
    """Enough lines to hold the header and a sample of the records."""
    wanted = SAMPLE_ROWS + (format.input_skip_rows or 0) + format.input_skip_rows_after_header
    lines, size, comment = [], 0, format.input_comment_prefix
    for line in _lines(path, format.eol_char):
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
    return Draft(name, pl.LazyFrame(), [], {}, Conventions(), None)


@lru_cache(maxsize=16)
def _holds_something(width: int) -> pl.Expr:
    first = pl.col("0")
    if width == 1:
        return (first == "") | (first.str.strip_chars(PADDING) != "")
    others = pl.any_horizontal(pl.exclude("0").is_not_null())
    return others | (pl.when(~others).then(first).str.strip_chars(PADDING) != "")


def _quotes_missing_values(dialect: Dialect, header: str, head: str) -> bool:
    """Whether the writer quotes by habit and leaves no field bare, so that "" is its only null."""
    mark = re.escape(dialect.separator)
    habit = dialect.quote is not None and header.startswith(dialect.quote)
    return habit and not re.search(f"(?m){mark}(?:{mark}|\r?$)|^{mark}", head)


def _has_inner_quote(text: TextFile, dialect: Dialect) -> bool:
    """Whether any quote has plain text on both sides. polars may drop such a quote in silence."""
    if not text.has_quote or dialect.quote is None:
        return False
    quote = f"\\x{ord(dialect.quote):02x}"
    plain = f"[^\\x{ord(dialect.separator):02x}{quote}\\r\\n\ufeff]"
    pattern, before = plain + quote + plain, b""
    for block in blocks_of(text.path):
        if pl.Series([(before + block).decode(errors="ignore")]).str.contains(pattern).item():
            return True
        before = block[-8:]
    return False


def _samples(rows: list[list[str]], width: int, format: CSVFormat) -> dict[int, list[str]]:
    missing = {"", *null_words(format)}
    columns = [*islice(zip_longest(*rows, fillvalue=""), width), *[()] * width][:width]
    return {
        position: [value for value in dict.fromkeys(values) if value not in missing]
        for position, values in enumerate(columns)
    }


def _conventions(format: CSVFormat, dialect: Dialect, samples: dict[int, list[str]]) -> Conventions:
    def shows(reading: Reading, unless: Reading) -> bool:
        return any(reading.suits(v) and not unless.suits(v) for v in samples.values())

    commas = dialect.separator != "," and shows(COMMA_FLOAT, COMMA_TWO_WAYS)
    return Conventions(
        dates=format.input_try_parse_dates,
        decimal_comma=format.input_decimal_comma,
        continental=commas or (dialect.separator == ";" and not shows(FLOAT, POINT_TWO_WAYS)),
        comma_separated=dialect.separator == ",",
        ignore_errors=format.input_ignore_errors,
    )


def _notice_odd_lines(table: _Table, rows: list[list[str]], ends: list[int]) -> None:
    """Point out short lines among the first, and a last one that is cut off or holds totals."""
    if table.width == 1:
        filled = [index for index, row in enumerate(rows) if row]
        if filled and len(filled) <= filled[-1]:
            table.staging.notice(
                f"{table.name!r} has one column, and its blank lines were skipped. To keep a "
                'missing value, write it as "".'
            )
        return
    lines = {f"Line {end:,}": row for end, row in zip(ends, rows, strict=True)}
    with table.path.open("rb") as file:
        file.seek(max(table.path.stat().st_size - 4096, 0))
        tail = file.read().decode(errors="ignore")
    separator, quote = table.dialect.separator, table.dialect.quote
    ending = [line for line in re.split("[\r\n]", tail)[1:] if line.strip(separator + PADDING)]
    for last in table.dialect.records(ending[-1:]):
        table.staging.notice(totals_row(table.name, last))
        if not (quote and quote in ending[-1]):  # or it may be the end of a field of several lines
            lines["The last line"] = last
    for line, row in lines.items():
        if len(row) < table.width and not is_blank(row):
            table.staging.notice(
                f"{line} of {table.name!r} has {len(row)} of {table.width} fields, starting with "
                f"{shown(row[0])}. The fields that a line lacks are null. Check that it is whole."
            )
            return
