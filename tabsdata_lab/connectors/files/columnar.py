"""Reads Parquet and Arrow, whose columns come with their types."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from polars.io.plugins import register_io_source

from tabsdata_lab.connectors.files.decoding import first_bytes
from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.staging import InputFile, Staging
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.parquet import write_parquet

_DAMAGE = (pl.exceptions.PolarsError, ValueError, OSError)


def read_parquet(file: InputFile, staging: Staging) -> Path:
    with reading_as("Parquet", file), file.path.open("rb") as stream:
        start = stream.read(4)
        stream.seek(-len(start), os.SEEK_END)
        if not start == stream.read(4) == b"PAR1":
            raise ValueError("it is cut short" if start == b"PAR1" else "it starts otherwise")
    if file.path.is_relative_to(staging.folder):
        return file.path
    # Copied now, while the caller can still tell whether the file held still.
    return shutil.copyfile(file.path, staging.new_path())


def read_arrow(file: InputFile, staging: Staging) -> Path:
    with reading_as("Arrow", file):
        if first_bytes(file.path, 6) == b"ARROW1":
            rows = pl.scan_ipc(
                file.path, glob=False, hive_partitioning=False, credential_provider=None
            )
            return stage(rows, staging)
        import pyarrow as pa

        with pa.OSFile(str(file.path)) as source, pa.ipc.open_stream(source) as stream:
            # Polars' own scan_arrow_c_stream fails on a column that it wrote as an Enum.
            schema = pl.DataFrame(stream.schema.empty_table()).schema
            return stage_batches(map(pl.DataFrame, stream), schema, staging)


def stage(frame: pl.LazyFrame, staging: Staging) -> Path:
    path = staging.new_path()
    staging.row_counts[path] = write_parquet(frame, path)
    return path


def stage_batches(batches: Iterator[pl.DataFrame], schema: pl.Schema, staging: Staging) -> Path:
    return stage(register_io_source(lambda *_: batches, schema=schema), staging)


@contextmanager
def reading_as(
    kind: str, file: InputFile, damage: tuple[type[Exception], ...] = _DAMAGE
) -> Iterator[None]:
    """Blames the file for `damage` and for a panic, but not for the system's errors or ours."""
    blamed: tuple[type[BaseException], ...] = (*damage, pl.exceptions.PanicException)
    try:
        yield
    except blamed as error:
        if isinstance(error, SourceError) or getattr(error, "errno", None):
            raise
        if code := re.search(r"\(os error (\d+)\)", str(error)):  # as polars words a full disk
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise SourceError(
            f"{file.name!r} cannot be read as {kind} ({first_line(error)}). Fetch it again, or "
            "give its true format=."
        ) from None
