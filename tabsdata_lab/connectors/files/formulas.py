"""Keeps text in a CSV file from running as a formula when a spreadsheet opens it."""

from __future__ import annotations

import polars as pl

from tabsdata_lab.connectors.files.errors import listed

# A sign alone starts phone numbers, handles and list items. It takes a call, a link or a sum too.
_FORMULA = r"(?s)^\s*(?:=.|[-+@].*(?:[A-Za-z][\w.]*\s*\(|\|.*!|[0-9)]\s*[+*^&=]))"
_ANY_SIGN = rf"^[=+\-@\t\r]|{_FORMULA}"


class Formulas:
    """Puts an apostrophe before them, and notes where. `choice` is output_escape_formulas."""

    def __init__(self, choice: bool | None) -> None:
        self._choice = choice
        self._columns: set[str] = set()

    def escaped(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        if self._choice is False:
            return frame
        schema = frame.collect_schema()
        texts = [n for n, t in schema.items() if t in (pl.String, pl.Categorical, pl.Enum)]
        frame = frame.with_columns(pl.selectors.by_name(texts).cast(pl.String))
        frame = frame.map_batches(self._marked, streamable=True) if texts else frame
        header = self._marked(pl.Series("the header", schema.names(), pl.String).to_frame())
        return frame.rename(
            {a: b for a, b in zip(schema, header.to_series(), strict=True) if a != b}
        )

    def _marked(self, batch: pl.DataFrame) -> pl.DataFrame:
        pattern = _ANY_SIGN if self._choice else _FORMULA
        found = batch.select(pl.col(pl.String).str.contains(pattern).any())
        names = [column.name for column in found if column.item()]
        if not names:
            return batch
        self._columns.update(names)
        text = pl.selectors.by_name(names).as_expr()
        return batch.with_columns(text.str.replace(pattern, "'$0"))

    def notice(self, file: str) -> str | None:
        """Ask once the frame is written."""
        if self._choice or not self._columns:
            return None
        return (
            f"In {file!r}, text of {listed(sorted(self._columns))} that a spreadsheet would run as "
            "a formula has an apostrophe before it. If only programs read this file, give "
            "CSVFormat(output_escape_formulas=False)."
        )
