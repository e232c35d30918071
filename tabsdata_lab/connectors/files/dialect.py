"""How a delimited file separates and quotes its fields, told from its first lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from tabsdata_lab.connectors.files.formats import CSVFormat, usual_separator
from tabsdata_lab.connectors.files.header import find_header, is_blank
from tabsdata_lab.connectors.files.staging import MAX_COLUMNS, MAX_LINE_BYTES, check_width

_SEPARATORS = ",;\t|"
_SNIFFED_ROWS = 60


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str | None
    comment: str | None
    spaced: bool = False  # a space follows each separator

    def records(self, lines: Iterable[str], strict: bool = False) -> Records:
        return Records(self, lines, strict)


class Records:
    """The rows in some lines, with the numbers of the first and last line of the latest."""

    def __init__(self, dialect: Dialect, lines: Iterable[str], strict: bool) -> None:
        self.first_line = self.last_line = 0
        self._dialect, self._between = dialect, True
        self._written: list[str] = []
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        self._reader = csv.reader(
            self._without_comments(lines, dialect.comment),
            delimiter=dialect.separator,
            quotechar=dialect.quote,
            quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
            skipinitialspace=dialect.spaced,
            strict=strict,
        )

    def __iter__(self) -> Iterator[list[str]]:
        for row in self._reader:
            self._between = True
            yield row

    def with_nulls(self, row: list[str]) -> list[str | None]:
        """The latest row, with None for an empty field that had no quotes. The parser hides that."""
        text, quote = "".join(self._written), self._dialect.quote
        if quote is None or "" not in row or quote * 2 not in text:
            return [cell or None for cell in row]
        cells, at = [], 0
        for cell in row:
            while self._dialect.spaced and text.startswith(" ", at):
                at += 1
            quoted = text.startswith(quote, at)
            cells.append(cell if cell or quoted else None)
            at += len(cell) + 1 + (cell.count(quote) + 2 if quoted else 0)
        return cells

    def _without_comments(self, lines: Iterable[str], comment: str | None) -> Iterator[str]:
        for self.last_line, line in enumerate(lines, 1):
            if self._between:
                if comment and line.startswith(comment):
                    continue
                self.first_line, self._between = self.last_line, False
                self._written.clear()
            self._written.append(line)
            yield line


def stated_separator(line: str) -> str | None:
    """The separator in a first line such as `sep=;`, which is written for Excel."""
    stated = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', line, re.IGNORECASE)
    return stated[1] if stated and stated[1].isascii() else None


def sniff(name: str, lines: list[str], format: CSVFormat) -> Dialect:
    usual = usual_separator(name)
    dialect = Dialect(usual, format.quote_char, format.input_comment_prefix)
    given = format.separator or stated_separator(lines[0])
    present = [given] if given else [s for s in _SEPARATORS if any(s in line for line in lines)]
    _check_widths(name, lines, present, format.quote_char)
    if given or present == [usual]:
        return replace(dialect, separator=given or usual)
    candidates = [replace(dialect, separator=s) for s in dict.fromkeys([usual, *present])]
    return max(candidates, key=lambda candidate: _merit(candidate, lines, format, usual))


def _merit(dialect: Dialect, lines: list[str], format: CSVFormat, usual: str) -> tuple[float, int]:
    """The share of rows that are as wide as the header, and that width."""
    skipped = format.input_skip_rows or 0
    rows = list(islice(dialect.records(lines), skipped, skipped + _SNIFFED_ROWS))
    start = find_header(rows)
    table = [row for row in rows[start:] if not is_blank(row)]
    if not table or len(table[0]) == 1:
        return (0.0, 1) if dialect.separator == usual else (-1.0, 1)
    width, titles = len(table[0]), sum(1 for row in rows[:start] if not is_blank(row))
    # A single column of values such as a|b|c would pass for a table under a title.
    if titles == 1 and dialect.separator != usual and not is_blank(rows[start - 1]):
        title = rows[start - 1]
        if len(title) == 1 and not re.search(r"\s|^#", title[0]):
            return -1.0, 1
    # A field that still holds a quote was probably cut in the wrong place.
    whole = [r for r in table if not any(c.startswith('"') != c.endswith('"') for c in r)]
    share = sum(len(row) == width for row in whole) / (len(table) + titles)
    return share or 0.01, width


def _check_widths(name: str, lines: list[str], separators: list[str], quote: str | None) -> None:
    first = lines[0]
    if len(first) > MAX_COLUMNS:
        bare = "".join(first.split(quote)[::2]) if quote else first
        check_width(name, max(map(bare.count, separators), default=0) + 1)
