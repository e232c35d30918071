"""Writes a frame to a local file."""

from __future__ import annotations

from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.formats import FileFormat, LogFormat, ParquetFormat
from tabsdata_lab.exceptions import DestinationConfigurationError


def check_writable(name: str, format: FileFormat) -> None:
    if isinstance(format, LogFormat):
        raise DestinationConfigurationError(f"{name!r} is a log, which cannot be written.")


def write_file(frame: pl.LazyFrame, format: FileFormat, path: Path, name: str) -> None:
    if isinstance(format, ParquetFormat):
        frame.sink_parquet(path)
    else:
        frame.sink_csv(path)
