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

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
# XML has no place for these. A sheet spells them as in _x001F_.
_CODES = {chr(n): f"_x{n:04X}_" for n in (*range(9), 11, 12, *range(14, 32), 0xFFFE, 0xFFFF)}
# LibreOffice also decodes fewer than four digits, as in size_x10_y20.
_LIKE_A_CODE = f"_(x[0-9a-fA-F]{{1,4}}[_{''.join(_CODES)}])"
_TEXT = '<t xml:space="preserve">{}</t>'
_NEXT_RUN = '</t></r><r><t xml:space="preserve">'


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
        rest = ' t="inlineStr"><is>{}</is>'
    return f'<c r="{column}{{}}"{rest}</c>'


def _as_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_temporal():
        values = _in_days(values, dtype)
    elif dtype == pl.Boolean:
        values = values.cast(pl.Int8)
    elif dtype.is_float():
        values = values.cast(pl.Float64)  # or a narrower one would be rounded to its own digits
    elif not dtype.is_numeric():
        return _as_element(values.cast(pl.String))
    return values.cast(pl.String)


def _in_days(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Date:
        return values.to_physical() + _EPOCH_DAY
    if dtype == pl.Datetime:
        return (values.dt.epoch("ms") + _EPOCH_DAY * _DAY_MS) / _DAY_MS
    span = values.cast(pl.Duration("ns")) if dtype == pl.Time else values
    return span.dt.total_milliseconds() / _DAY_MS


def _as_element(text: pl.Expr) -> pl.Expr:
    # Text that only looks like a code is cut into runs after the underscore. To code the underscore
    # would show in readers that decode nothing. Neighbours can share one, hence the two passes.
    text, cut = text.str.replace_many(_ENTITIES), f"_{_NEXT_RUN}$1"
    runs = text.str.replace_all(_LIKE_A_CODE, cut).str.replace_all(_LIKE_A_CODE, cut)
    return (
        pl.when(text.str.contains(_LIKE_A_CODE))
        .then(pl.format(f"<r>{_TEXT}</r>", runs))
        .otherwise(pl.format(_TEXT, text))
        .str.replace_many(_CODES)
        .name.keep()
    )
