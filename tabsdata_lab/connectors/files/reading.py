"""Turns the files of one slot into Parquet."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.formats import ParquetFormat
from tabsdata_lab.connectors.files.staging import InputFile, Staging
from tabsdata_lab.storage.parquet import write_parquet


def read_files(
    files: list[InputFile], staging: Staging, advance: Callable[[str], None]
) -> list[Path]:
    paths = []
    for file in files:
        paths.append(file.path if isinstance(file.format, ParquetFormat) else staging.new_path())
        if paths[-1] != file.path:
            write_parquet(pl.scan_csv(file.path, glob=False, infer_schema_length=None), paths[-1])
        advance(file.name)
    return paths
