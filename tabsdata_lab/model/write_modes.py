"""The write modes of a table, and all that planning and registration need to know of each.

`worker/writer.py` has the function by which each one makes a new version.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class WriteMode:
    """Attributes:
    accumulates: A version builds on the one before, so each batch must count once.
    only_adds_rows: New rows go at the end, and no row changes. So each batch is a range of the
        table's rows, and its source gives each row once: a file is loaded once, and a cursor does
        not overlap.
    updates_rows: Rows change in place, and a column that is not returned keeps its values.
    has_unique_key: No two rows have the same key.
    """

    accumulates: bool = False
    only_adds_rows: bool = False
    updates_rows: bool = False
    needs_key: bool = False
    has_unique_key: bool = True


Mode = Literal["replace", "append", "merge", "partition"]

WRITE_MODES: dict[str, WriteMode] = {
    "replace": WriteMode(),
    "append": WriteMode(accumulates=True, only_adds_rows=True),
    "merge": WriteMode(accumulates=True, updates_rows=True, needs_key=True),
    "partition": WriteMode(accumulates=True, needs_key=True, has_unique_key=False),
}
