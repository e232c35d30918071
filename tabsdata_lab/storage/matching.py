"""Finding one version's rows in another, and checking that two are the same, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import polars as pl

from tabsdata_lab.storage.patches import Files, to_ranges

# So many rows are looked up at a time, among so many of the other version's that are nearest.
SPAN, WINDOW = 1 << 20, 1 << 22
_BYTES_AT_ONCE = 64 << 20
_BITS = {pl.Float16: pl.UInt16, pl.Float32: pl.UInt32, pl.Float64: pl.UInt64}

_HASH, _AT = pl.col("hash"), pl.col("at")


def _exact(values: pl.Expr, dtype: Any) -> pl.Expr:
    """In a form that is equal only for the same values. polars takes -0.0 for 0.0."""
    match dtype:
        case pl.BaseExtension():
            return _exact(values.ext.storage(), dtype.ext_storage())
        case pl.Map():
            entry = pl.Struct({"key": dtype.key, "value": dtype.value})
            return _exact(values.map.entries(), pl.List(entry))
        case pl.Array():
            return _exact(values.arr.to_list(), pl.List(dtype.inner))
        case pl.List():
            return values.list.eval(_exact(pl.element(), dtype.inner))
        case pl.Struct() if dtype.fields:
            fields = {f"f{n}": field.dtype for n, field in enumerate(dtype.fields)}
            named = values.struct.rename_fields(list(fields)).struct
            exact = {name: _exact(named.field(name), inner) for name, inner in fields.items()}
            return pl.struct(*exact.values(), null=values.is_null())
        case pl.Categorical():
            return values.cast(pl.String)
    return values.reinterpret(dtype=bits) if (bits := _BITS.get(type(dtype))) else values


def _exact_rows(files: Files, start: int, count: int) -> pl.LazyFrame:
    rows = files.frame(start, count)
    dtypes = enumerate(rows.collect_schema().dtypes())
    return rows.select(**{f"c{n}": _exact(pl.nth(n), dtype) for n, dtype in dtypes})


def row_bytes(files: Files, stored: int) -> float:
    """About what a row takes in memory. The `stored` bytes show up long values that come later."""
    first = files.frame(0, 1_000).collect()
    return max(first.estimated_size() / first.height, 2 * stored / sum(files.rows))


def are_same(one: Files, other: Files, row_bytes: float) -> bool:
    """In values, types and order."""
    rows, step = sum(one.rows), max(int(_BYTES_AT_ONCE / row_bytes), 1)
    schemas = [list(each.frame(0, 0).collect_schema().items()) for each in (one, other)]
    if schemas[0] != schemas[1] or rows != sum(other.rows):
        return False
    return all(
        _exact_rows(one, start, step).collect().equals(_exact_rows(other, start, step).collect())
        for start in range(0, rows, step)
    )


def _hashes(files: Files) -> Iterator[pl.DataFrame]:
    for start in range(0, sum(files.rows), SPAN):
        hashes = _exact_rows(files, start, SPAN).select(hash=pl.struct(pl.all()).hash()).collect()
        yield hashes.with_columns(at=pl.int_range(start, start + hashes.height))


def find(
    wanted: Files, among: Files, most_lacking: int
) -> tuple[pl.DataFrame, pl.DataFrame] | None:
    """The ranges that select `wanted` from `among` followed by the rows that it lacks, and the ranges
    of those in `wanted`. None if it lacks more than so many.

    No row is selected twice. It goes by hashes, so the result must be checked with `are_same`.
    """
    unread, size = _hashes(among), sum(among.rows)
    window, read = pl.DataFrame(schema={"hash": pl.UInt64, "at": pl.Int64}), 0
    selected, lacking, added = [], [], 0
    for span in _hashes(wanted):
        while window.height < WINDOW and read < size:
            window, read = pl.concat([window, next(unread)]), read + SPAN
        found = _positions(span, window)
        lacks = found.is_null()
        selected.append(
            to_ranges(found.fill_null(lacks.cum_sum().cast(pl.Int64) + size + added - 1))
        )
        lacking.append(to_ranges(span["at"].filter(lacks)))
        if (added := added + found.null_count()) > most_lacking:
            return None
        passed = (found.median() or 0) if read < size else 0
        window = window.filter(passed <= _AT, ~_AT.is_in(found.drop_nulls().implode()))
    return pl.concat(selected), pl.concat(lacking)


def _positions(span: pl.DataFrame, window: pl.DataFrame) -> pl.Series:
    """Of each row of `span` in `window`, or null. Equal rows are paired in their order."""
    window = window.join(span, on="hash", how="semi", maintain_order="left")
    pairs = _with_copies(span.drop("at")).join(
        _with_copies(window), on=["hash", "copy"], how="left", maintain_order="left"
    )
    # One row from far away, as a duplicate may be, would make a reader hold all those in between.
    before, after = _AT.shift().forward_fill(), _AT.shift(-1).backward_fill()
    is_stray = pairs.select((before < after) & ~_AT.is_between(before, after)).to_series()
    strays = is_stray.arg_true()
    return pairs["at"].scatter(strays, None) if 100 * len(strays) <= span.height else pairs["at"]


def _with_copies(rows: pl.DataFrame) -> pl.DataFrame:
    """With the number of equal rows before each. A window over all of them would be slow."""
    repeated = rows["hash"].is_duplicated().arg_true()
    copies = rows[repeated].select(pl.int_range(pl.len()).over(_HASH)).to_series()
    return rows.with_columns(
        copy=pl.zeros(rows.height, pl.Int64, eager=True).scatter(repeated, copies)
    )
