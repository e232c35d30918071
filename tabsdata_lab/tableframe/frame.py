"""`TableFrame`: a polars LazyFrame that remembers which files it is made of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

Piece = str | pl.LazyFrame


class TableFrame(pl.LazyFrame):
    """A polars LazyFrame, with the extra methods that Tabsdata programs call."""

    # Set only on an untouched scan or a concat: the Parquet paths and frames whose rows, in order,
    # are this frame's. It lets a commit share those files instead of writing them again.
    _pieces: tuple[Piece, ...] | None = None


def wrap(frame: pl.LazyFrame) -> TableFrame:
    wrapped = TableFrame.__new__(TableFrame)
    wrapped._ldf = frame._ldf
    return wrapped


def scan(paths: Sequence[str]) -> TableFrame:
    """The rows of local Parquet files that share one schema, in order."""
    frame = wrap(
        pl.scan_parquet(list(paths), glob=False, hive_partitioning=False, credential_provider=None)
    )
    frame._pieces = tuple(paths)
    return frame


def pieces_of(frame: pl.LazyFrame) -> tuple[Piece, ...]:
    return getattr(frame, "_pieces", None) or (frame,)


def as_lazy(value: object) -> pl.LazyFrame | None:
    """Any polars, pandas or Arrow-stream frame as a LazyFrame; None for anything else."""
    if isinstance(value, pl.LazyFrame):
        return value
    if isinstance(value, pl.DataFrame):
        return value.lazy()
    if hasattr(value, "__arrow_c_stream__"):
        return pl.DataFrame(value).lazy()
    return None


def concat(items: Iterable[Any], how: Any = "diagonal_relaxed") -> TableFrame:
    """Stack frames, matching their columns by name."""
    frames = list(items)
    united = wrap(pl.concat(frames, how=how))
    united._pieces = tuple(piece for frame in frames for piece in pieces_of(frame))
    return united
