"""Reads a log, a row for each line."""

from __future__ import annotations

from pathlib import PurePosixPath

import polars as pl

from tabsdata_lab.connectors.files.decoding import decoded, first_bytes
from tabsdata_lab.connectors.files.formats import LogFormat
from tabsdata_lab.connectors.files.staging import InputFile, Staging


def read_log(file: InputFile, format: LogFormat, staging: Staging) -> pl.LazyFrame:
    path = decoded(file, format.input_encoding, staging).path
    line = pl.col("line").str.strip_prefix("\ufeff")
    start = first_bytes(path, 1 << 16)
    lines = pl.scan_lines(path, glob=False, credential_provider=None)
    if b"\r" in start and b"\n" not in start:
        lines = lines.select(pl.col("line").str.strip_suffix("\r").str.split("\r").explode())
    rows = lines.with_columns(
        file=pl.lit(PurePosixPath(file.name).name), message=pl.when(line != "").then(line)
    )
    return rows.drop("line")
