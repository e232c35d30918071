"""A command's listing as people read it. The value that the command gives stays whole."""

from __future__ import annotations

import polars as pl

from tabsdata_lab.operations.encoding import as_text


def tidied(frame: pl.DataFrame) -> pl.DataFrame:
    """With names in a row and times to the second, and without the columns that say nothing:
    empty ones, and the collection, which names show."""
    frame = frame.with_columns(
        pl.col(pl.List(pl.String)).list.join(", ").fill_null(""),
        pl.col(pl.String).fill_null(""),
        pl.selectors.datetime().dt.truncate("1s"),
    )
    empty = [c.name for c in as_text(frame) if frame.height and (c.fill_null("") == "").all()]
    return frame.drop(*empty, "collection", strict=False)
