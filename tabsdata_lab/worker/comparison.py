"""Comparing rows, whatever their order."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any

import polars as pl

from tabsdata_lab.exceptions import ResultError
from tabsdata_lab.tableframe.schemas import align, unite_schemas


def digest_of_rows(frames: Any) -> str:
    """Of a frame, None, or lists of those. It starts with the version of polars, whose hashes change."""

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return sorted(map(repr, map(described, value)))
        if value is None:
            return None
        columns = sorted(value.collect_schema())
        return columns, _checksum(value.select(pl.selectors.by_name(columns)))

    text = repr(list(map(described, frames)))
    return f"{pl.__version__}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def same_rows(first: pl.LazyFrame, second: pl.LazyFrame, *, any_type: bool) -> bool:
    """With `any_type`, a column may be wider on one side, or missing where it is null on the other."""
    schemas = first.collect_schema(), second.collect_schema()
    if not any_type:
        return schemas[0] == schemas[1] and _checksum(first) == _checksum(second)
    with suppress(ResultError, pl.exceptions.InvalidOperationError):
        schema = unite_schemas(*schemas)
        return _checksum(align(first, schema)) == _checksum(align(second, schema))
    return False


def overlap(first: pl.LazyFrame, second: pl.LazyFrame, on: tuple[str, ...]) -> bool:
    """Whether some row of each agrees on these columns, or else on all that both have."""
    schemas = first.collect_schema(), second.collect_schema()
    names = [name for name in on or schemas[0] if all(name in schema for schema in schemas)]
    if not names:
        return False
    sides = [frame.select(pl.selectors.by_name(names)) for frame in (first, second)]
    with suppress(ResultError, pl.exceptions.InvalidOperationError):
        schema = unite_schemas(*(side.collect_schema() for side in sides))
        left, right = (_hashes(align(side, schema)) for side in sides)
        return not left.join(right, on="hash", how="semi").head(1).collect().is_empty()
    return False


def _hashes(frame: pl.LazyFrame) -> pl.LazyFrame:
    # A category's code depends on what else the process has seen.
    as_text = pl.selectors.by_dtype(pl.Categorical, pl.Enum).cast(pl.String)
    return frame.with_columns(as_text).select(hash=pl.struct(pl.all()).hash())


def _checksum(frame: pl.LazyFrame) -> tuple[int, ...]:
    if not frame.collect_schema():
        return ()
    hashes, value = _hashes(frame), pl.col("hash")
    # SplitMix64's finalizer. polars' hash of an integer is linear, so 1 + 4 would equal 2 + 3.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = value.xor(value // pl.lit(1 << shift, pl.UInt64)) * pl.lit(factor, pl.UInt64)
        hashes = hashes.select(mixed)
    half = pl.lit(1 << 32, pl.UInt64)
    sums = hashes.select(pl.len(), high=(value // half).sum(), low=(value % half).sum())
    return sums.collect(engine="streaming").row(0)
