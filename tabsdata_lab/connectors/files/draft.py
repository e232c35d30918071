"""What a reader hands over for a file whose text is still to be typed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tabsdata_lab.connectors.files.columns import Conventions
from tabsdata_lab.connectors.files.formats import Schema

SAMPLE_ROWS = 100

Scan = Callable[[], pl.LazyFrame]
Tidying = Callable[[pl.LazyFrame], pl.LazyFrame]
Place = tuple[str | None, ...]  # the keys that lead to a value, with None for the items of a list
Objects = dict[Place, Any]  # shapes, which only the reader of values looks into


@dataclass
class Draft:
    """Columns go by position ("0", "1", ...) until the end, so that no name is taken for a pattern."""

    name: str
    scan: Scan
    columns: list[str]
    samples: dict[int, list[str]]  # the first values of each column of text
    conventions: Conventions
    schema: Schema | None
    unnamed: set[int] = field(default_factory=set)  # left out if they hold nothing
    missing_text: str | None = None
    # Gives the rows by a more careful route when polars cannot parse them, or says what is wrong.
    reparse: Callable[[], Scan] | None = None
    # Looks for lines that lack fields. It is only needed when the last column has gaps.
    check_lines: Callable[[], None] | None = None
    # Works row by row and lets other columns through, so that it can serve many files at once.
    tidy: Tidying | None = None
    size: int = 0  # of the file, in bytes
    # The objects at each place in its records: None where they never have a key.
    objects: Objects = field(default_factory=dict)
    # Reads the file again, with other files' keys for the objects that have none.
    redraft: Callable[[Objects], Draft] | None = None

    def row_bytes(self) -> float | None:
        """Roughly what a row takes in memory, if every column has a sample to tell that."""
        if len(self.samples) < len(self.columns):
            return None
        return sum(8 + sum(map(len, v)) / max(len(v), 1) for v in self.samples.values())


def declared_type(schema: Schema | None, column: str) -> pl.DataType | str | None:
    kind = schema.get(column) if isinstance(schema, Mapping) else schema
    return kind() if isinstance(kind, type) else kind
