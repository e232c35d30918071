"""The records below the header of a delimited file.

polars parses them. What it would refuse or misread, such as a quote in the middle of a field, is
first rewritten in the standard form by Python's parser, which can also name a line at fault.
"""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.columns import PADDING
from tabsdata_lab.connectors.files.decoding import TextFile
from tabsdata_lab.connectors.files.dialect import Dialect
from tabsdata_lab.connectors.files.draft import Scan, Tidying
from tabsdata_lab.connectors.files.errors import shown
from tabsdata_lab.connectors.files.formats import CSVFormat
from tabsdata_lab.connectors.files.header import (
    is_blank,
)
from tabsdata_lab.connectors.files.hints import other_quote, other_separator, totals_row
from tabsdata_lab.connectors.files.readings import either
from tabsdata_lab.connectors.files.staging import Staging
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES


@dataclass
class Body:
    """Where a file's records are, and how they are written."""

    name: str
    text: TextFile
    format: CSVFormat
    dialect: Dialect
    staging: Staging
    skipped_lines: int
    width: int
    empty_is_missing: bool
    _lines_checked: bool = False

    def scan(self) -> pl.LazyFrame:
        # polars is quicker when it need not look for quotes.
        dialect = self.dialect if self.text.has_quote else replace(self.dialect, quote=None)
        return self._scan(self.text.path, dialect, self.skipped_lines)

    def rewrite(self) -> Scan:
        path = self.staging.new_path("csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            for row in self._checked_records():
                cells = ("" if c is None else '"' + c.replace('"', '""') + '"' for c in row)
                file.write(",".join(cells) + "\n")
        return partial(self._scan, path, Dialect(",", '"', None), 0)

    def _scan(self, path: Path, dialect: Dialect, skipped_lines: int) -> pl.LazyFrame:
        return pl.scan_csv(
            path,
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
        )

    def _checked_records(self, strict: bool = True) -> Iterator[Sequence[str | None]]:
        lines = islice(lines_of(self.text.path, self.format.eol_char), self.skipped_lines, None)
        records, cut, short, example = self.dialect.records(lines, strict), [], 0, ""
        try:
            for row in records:
                line = self.skipped_lines + records.first_line
                if len(row) > self.width and not is_blank(row[self.width :]):
                    if not self.format.input_truncate_ragged_lines:
                        raise self._too_many_fields(line, row)
                    cut.append(line)
                elif len(row) < self.width and not is_blank(row):
                    short += 1
                    example = example or (
                        f"Line {line:,} of {self.name!r} has {len(row)} of {self.width} fields, "
                        f"starting with {shown(row[0])}."
                    )
                if row:
                    yield records.with_nulls(row)[: self.width]
        except csv.Error:
            raise broken_quote(self.name, self.skipped_lines + records.first_line) from None
        self._lines_checked = True
        if short:
            later = f" {short - 1:,} later line(s) are short too." if short > 1 else ""
            self.staging.notice(
                f"{example}{later} The fields that a line lacks are null. Check that it is whole."
            )
        if cut:
            self.staging.notice(
                f"{len(cut):,} line(s) of {self.name!r} lost their fields past the first "
                f"{self.width} to input_truncate_ragged_lines, starting with line {cut[0]:,}."
            )

    def notice_short_lines(self) -> None:
        """polars fills a short line with nulls, and does not say so."""
        if self.width > 1 and not self._lines_checked and not self._has_even_lines():
            deque(self._checked_records(strict=False), maxlen=0)

    def _has_even_lines(self) -> bool:
        """Tells from the separators, quotes and line ends alone, many times faster than a parser."""
        separator, quote = self.dialect.separator.encode(), (self.dialect.quote or "").encode()
        others = bytes(set(range(256)) - set(separator + quote + b"\n"))
        whole, rest, quoted = separator * (self.width - 1) + b"\n", b"", False
        with self.text.path.open("rb") as file:
            deque(islice(file, self.skipped_lines), maxlen=0)
            while block := file.read(BLOCK_BYTES) + file.readline():
                marks = block.strip(b"\r\n").translate(None, others) + b"\n"
                if quoted or (quote and quote in marks):
                    parts = marks.replace(quote * 2, b"").split(quote)
                    marks = b"".join(parts[quoted::2])
                    quoted ^= len(parts) % 2 == 0
                rest = (rest + marks).replace(whole, b"")
                if b"\n" in rest or (rest and not quoted):
                    return False
        return True

    def notice_layout(self, header: list[str], first_rows: list[list[str]]) -> None:
        """Point out single quotes, a last row of totals, and what may be amiss with one column."""
        self.staging.notice(other_quote(self.name, header))
        if self.width > 1:
            with self.text.path.open("rb") as file:
                file.seek(max(self.text.path.stat().st_size - 4096, 0))
                tail = re.split("[\r\n]", file.read().decode(errors="ignore"))[1:]
            ending = [line for line in tail if line.strip(self.dialect.separator + PADDING)]
            for last in self.dialect.records(ending[-1:]):
                self.staging.notice(totals_row(self.name, last))
            return
        filled = [index for index, row in enumerate(first_rows) if row]
        if filled and len(filled) <= filled[-1]:
            self.staging.notice(
                f"{self.name!r} has one column, and its blank lines were skipped. To keep a "
                'missing value, write it as "".'
            )
        if self.format.separator is None:
            lines = [header[0], *(first_rows[index][0] for index in filled)]
            self.staging.notice(other_separator(self.name, lines))

    def _too_many_fields(self, line: int, row: list[str]) -> SourceError:
        extra = next(cell for cell in row[self.width :] if cell.strip())
        return SourceError(
            f"Line {line:,} of {self.name!r} has {len(row)} fields where the header has "
            f"{self.width}, leaving {shown(extra)} over. Quote any field that holds "
            f"{self.dialect.separator!r}, check separator= and input_skip_rows=, or drop extra "
            "fields with CSVFormat(input_truncate_ragged_lines=True)."
        )


def broken_quote(name: str, line: int) -> SourceError:
    return SourceError(
        f"Line {line:,} of {name!r} has a quoted field that is never closed, or that has a lone "
        "quote inside. Double the quotes inside a field, or give quote_char=None if quotes are "
        "plain text in this file."
    )


def lines_of(path: Path, end: str) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if end in "\r\n":
            yield from file
            return
        rest = ""
        while block := file.read(BLOCK_BYTES):
            *lines, rest = (rest + block).split(end)
            yield from (line + "\n" for line in lines)
        yield rest


@lru_cache(maxsize=16)
def tidying(width: int, *null_words: str) -> Tidying:
    """Drops blank rows, and gives null for the words that mean no value."""
    filled, fields = _holds_something(width), pl.nth(range(width))
    words = [*null_words, *[""] * (width == 1)]
    nulled = pl.when(~fields.is_in(words)).then(fields).name.keep()
    return lambda rows: rows.filter(filled).with_columns(nulled) if words else rows.filter(filled)


def _holds_something(width: int) -> pl.Expr:
    first = pl.col("0")
    if width == 1:
        return (first == "") | (first.str.strip_chars(PADDING) != "")
    others = pl.any_horizontal(pl.nth(range(1, width)).is_not_null())
    return either(others, first.str.strip_chars(PADDING) != "")
