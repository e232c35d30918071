"""Cuts a large comparison into ranges of one column, so that memory holds one range at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import polars as pl

from tabsdata_lab.query.database import Cursor, file_list, literal
from tabsdata_lab.query.dtypes import WIDE_INTEGERS, DType, sql_type

SLICE_ROWS = 1_000_000
_MOST_REREADING = 1.3


def can_slice(dtype: DType) -> bool:
    return dtype in (pl.String, pl.Date) or (dtype.is_integer() and dtype not in WIDE_INTEGERS)


def slice_tests(cursor: Cursor, paths: Sequence[str], column: str, dtype: DType) -> list[list[str]]:
    """The tests of each slice, such as `>= 5`. Every value is in exactly one slice.

    There are none unless the files are nearly in the column's order, as they often are for an id
    or a date. Only then can DuckDB skip the row groups that lie outside a range.
    """
    kind = sql_type(dtype)
    groups: list[tuple[Any, Any, int]] = cursor.execute(
        f"SELECT TRY_CAST(stats_min_value AS {kind}) AS low, "
        f"TRY_CAST(stats_max_value AS {kind}) AS high, row_group_num_rows "
        f"FROM parquet_metadata({file_list(paths)}) "
        "WHERE path_in_schema = ? AND low IS NOT NULL AND high IS NOT NULL ORDER BY low",
        [column],
    ).fetchall()
    bounds: list[Any] = []
    rows = 0
    for low, _, count in groups:
        if rows >= 2 * SLICE_ROWS and low not in bounds[-1:]:
            bounds.append(low)
            rows = 0
        rows += count
    read = sum(
        count * (1 + bisect_right(bounds, high) - bisect_right(bounds, low))
        for low, high, count in groups
    )
    if not bounds or read > _MOST_REREADING * sum(count for *_, count in groups):
        return []
    edges = [f"({literal(str(bound))})::{kind}" for bound in bounds]
    return [
        ["IS NULL"],
        [f"< {edges[0]}"],
        *([f">= {a}", f"< {b}"] for a, b in pairwise(edges)),
        [f">= {edges[-1]}"],
    ]
