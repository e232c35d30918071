"""Comparing rows, whatever their order."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from tabsdata_lab.exceptions import ResultError
from tabsdata_lab.storage.parquet import read_schema
from tabsdata_lab.tableframe.schemas import align, unite_schemas

# Up to here, both sides' hashes are compared in memory. From here on, footers are worth reading.
MANY_ROWS = 1 << 20

_WHOLE_NUMBERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Date, pl.Datetime)
_ROW_HASH = pl.struct(pl.all()).hash().alias("hash")
_HASH, _HALF = pl.col("hash"), pl.lit(1 << 32, pl.UInt64)
# SplitMix64's finalizer. polars' hash of an integer is linear, so 1 + 4 would equal 2 + 3.
_MIXES = [
    _HASH.xor(_HASH // pl.lit(1 << shift, pl.UInt64)) * pl.lit(factor, pl.UInt64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
]
_SUMS = [pl.len(), (_HASH // _HALF).sum().alias("high"), (_HASH % _HALF).sum().alias("low")]


def digest_of_rows(frames: Any) -> str:
    """Of a frame, None, or lists of those. It starts with the version of polars, whose hashes change."""

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return sorted(map(repr, map(described, value)))
        if value is None:
            return None
        schema = value.collect_schema()
        columns = sorted(schema)
        return columns, _checksum(value.select(pl.selectors.by_name(columns)), schema)

    text = repr(list(map(described, frames)))
    return f"{pl.__version__}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def same_rows(first: pl.LazyFrame, second: pl.LazyFrame, rows: int, *, any_type: bool) -> bool:
    """Each has so many `rows`.

    With `any_type`, a column may be wider on one side, or missing where it is null on the other.
    """
    schema, other = first.collect_schema(), second.collect_schema()
    if schema == other:
        return _same(first, second, schema, rows)
    if any_type:
        with suppress(ResultError, pl.exceptions.InvalidOperationError):
            schema = unite_schemas(schema, other)
            return _same(align(first, schema), align(second, schema), schema, rows)
    return False


def _same(first: pl.LazyFrame, second: pl.LazyFrame, schema: pl.Schema, rows: int) -> bool:
    if rows >= MANY_ROWS or not schema:
        return _checksum(first, schema) == _checksum(second, schema)
    # One query, since its fixed cost is most of what a small table takes.
    hashes = _hashes(pl.concat([first, second]), schema).collect().to_series()
    left, right = hashes[:rows], hashes[rows:]
    return left.sum() == right.sum() and left.sort().equals(right.sort())


def footers_differ(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether the statistics of two sets of parts prove that their rows differ."""
    left, right = _statistics(first), _statistics(second)
    return any(left[column] != right[column] for column in left.keys() & right.keys())


def _statistics(paths: Sequence[str]) -> dict[tuple[str, str], tuple[int, int, int]]:
    """The nulls, least and greatest, by name and type, of columns where those are exact."""
    from pyarrow import parquet

    schema = read_schema(paths[0])
    if any(dtype.is_nested() for dtype in schema.values()):
        return {}  # the footer then has other columns than the table
    footers, found = list(map(parquet.read_metadata, paths)), {}
    groups = [footer.row_group(n) for footer in footers for n in range(footer.num_row_groups)]
    for index, (name, dtype) in enumerate(schema.items()):
        chunks = [g.column(index).statistics for g in groups] if dtype in _WHOLE_NUMBERS else []
        if chunks and all(c is not None and c.has_min_max and c.has_null_count for c in chunks):
            found[name, str(dtype)] = (
                sum(chunk.null_count for chunk in chunks),
                min(chunk.min_raw for chunk in chunks),
                max(chunk.max_raw for chunk in chunks),
            )
    return found


def overlap(first: pl.LazyFrame, second: pl.LazyFrame, on: tuple[str, ...]) -> bool:
    """Whether some row of each agrees on these columns, or else on all that both have."""
    schemas = first.collect_schema(), second.collect_schema()
    names = [name for name in on or schemas[0] if all(name in schema for schema in schemas)]
    if not names:
        return False
    sides = [frame.select(pl.selectors.by_name(names)) for frame in (first, second)]
    with suppress(ResultError, pl.exceptions.InvalidOperationError):
        schema = unite_schemas(*(side.collect_schema() for side in sides))
        left, right = (_hashes(align(side, schema), schema) for side in sides)
        return not left.join(right, on="hash", how="semi").head(1).collect().is_empty()
    return False


def _hashes(frame: pl.LazyFrame, schema: pl.Schema) -> pl.LazyFrame:
    # A category's code depends on what else the process has seen.
    if any(isinstance(dtype, pl.Categorical | pl.Enum) for dtype in schema.values()):
        frame = frame.with_columns(pl.selectors.by_dtype(pl.Categorical, pl.Enum).cast(pl.String))
    return frame.select(_ROW_HASH)


def _checksum(frame: pl.LazyFrame, schema: pl.Schema) -> tuple[int, ...]:
    if not schema:
        return ()
    hashes = _hashes(frame, schema)
    for mix in _MIXES:
        hashes = hashes.select(mix)
    return hashes.select(_SUMS).collect(engine="streaming").row(0)
