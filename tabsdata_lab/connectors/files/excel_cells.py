"""A table's rows as the XML of a sheet, made by polars a column at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
from xlsxwriter.utility import xl_col_to_name

_PIECE_BYTES = 32 << 20
_CELL_BYTES = 40  # of markup, roughly
_DAY_MS = 86_400_000
_EPOCH_DAY = 25_569  # 1 January 1970, as a sheet counts days

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# XML has no place for these, or in the case of CR would change it. A sheet spells them _x000D_.
_CODES = {chr(n): f"_x{n:04X}_" for n in (*range(9), *range(11, 32), 0xFFFE, 0xFFFF)}
_LIKE_A_CODE = f"_(x[0-9a-fA-F]{{4}}[_<{''.join(_CODES)}])"


def rows_as_xml(
    table: pl.DataFrame, first_line: int, styles: Mapping[Any, str]
) -> Iterator[pl.DataFrame]:
    """Frames of one column, with a `<row>` in each value. `styles` numbers each kind of time."""
    cells = pl.DataFrame({xl_col_to_name(n): values for n, values in enumerate(table)})
    texts = [_as_text(pl.col(dtype), dtype) for dtype in set(cells.dtypes)]
    line = pl.col("line").cast(pl.String)
    # A null makes its whole cell null, which is then left out.
    row = pl.concat_str(
        pl.format('<row r="{}">', line),
        *(
            pl.format(_markup(c, dtype, styles), line, pl.col(c))
            for c, dtype in cells.schema.items()
        ),
        pl.lit("</row>"),
        ignore_nulls=True,
    )
    size = int(cells.estimated_size()) + _CELL_BYTES * cells.height * cells.width
    step = 1 + cells.height // (1 + size // _PIECE_BYTES)
    for start in range(0, cells.height, step):
        piece = cells.slice(start, step).with_columns(texts)
        yield piece.with_row_index("line", first_line + start).select(row)


def _markup(column: str, dtype: pl.DataType, styles: Mapping[Any, str]) -> str:
    """A cell, with places for its line and its value."""
    if dtype.is_temporal():
        rest = f' s="{styles[dtype.base_type()]}"><v>{{}}</v>'
    elif dtype == pl.Boolean:
        rest = ' t="b"><v>{}</v>'
    elif dtype.is_numeric():
        rest = "><v>{}</v>"
    else:  # never a formula or a link
        rest = ' t="inlineStr"><is><t xml:space="preserve">{}</t></is>'
    return f'<c r="{column}{{}}"{rest}</c>'


def _as_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_temporal():
        values = _in_days(values, dtype)
    elif dtype == pl.Boolean:
        values = values.cast(pl.Int8)
    elif dtype.is_float():
        values = values.cast(pl.Float64)  # or a narrower one would be rounded to its own digits
    elif not dtype.is_numeric():
        return _escaped(values.cast(pl.String))
    return values.cast(pl.String)


def _in_days(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Date:
        return values.to_physical() + _EPOCH_DAY
    if dtype == pl.Datetime:
        return (values.dt.epoch("ms") + _EPOCH_DAY * _DAY_MS) / _DAY_MS
    span = values.cast(pl.Duration("ns")) if dtype == pl.Time else values
    return span.dt.total_milliseconds() / _DAY_MS


def _escaped(text: pl.Expr) -> pl.Expr:
    # Text that only looks like a code has its underscore coded. "<" is free by then, and marks
    # the place. It takes two passes, since neighbours can share an underscore.
    text = text.str.replace_many(_ENTITIES)
    text = text.str.replace_all(_LIKE_A_CODE, "<$1").str.replace_all(_LIKE_A_CODE, "<$1")
    return text.str.replace_many({"<": "_x005F_", **_CODES})
