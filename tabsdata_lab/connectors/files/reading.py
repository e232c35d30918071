"""Turns the files of one slot into Parquet files that agree on their types."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath

import polars as pl

from tabsdata_lab.connectors.files.agreement import agree
from tabsdata_lab.connectors.files.decoding import decoded, decompressed, first_bytes
from tabsdata_lab.connectors.files.delimited import read_delimited
from tabsdata_lab.connectors.files.draft import Draft
from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.formats import (
    ArrowFormat,
    AvroFormat,
    CSVFormat,
    ExcelFormat,
    JSONFormat,
    LogFormat,
    NDJSONFormat,
)
from tabsdata_lab.connectors.files.inference import write_typed
from tabsdata_lab.connectors.files.staging import InputFile, Staging, empty_file
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.parquet import write_parquet


def read_files(
    files: list[InputFile], staging: Staging, advance: Callable[[str], None]
) -> list[Path]:
    results: list[Path | Draft] = []
    for file in files:
        plain = decompressed(file, staging)
        results.append(result := _read(plain, staging))
        if isinstance(result, Draft):
            result.size = plain.path.stat().st_size
        else:
            advance(file.name)
    drafts = [result for result in results if isinstance(result, Draft)]
    typed = iter(write_typed(drafts, staging, advance) if drafts else ())
    paths = [next(typed) if isinstance(result, Draft) else result for result in results]
    return agree([file.name for file in files], paths, staging) if len(files) > 1 else paths


def _read(file: InputFile, staging: Staging) -> Path | Draft:
    format = file.format
    if isinstance(format, CSVFormat):
        return read_delimited(file, format, staging)
    if file.path.stat().st_size == 0:
        raise empty_file(file.name)
    # The other readers load libraries that most runs have no use for.
    if isinstance(format, JSONFormat | NDJSONFormat):
        from tabsdata_lab.connectors.files.json_reader import read_json

        return read_json(file, format, staging)
    if isinstance(format, ExcelFormat):
        from tabsdata_lab.connectors.files.excel_reader import read_excel

        return read_excel(file, format, staging)
    if isinstance(format, AvroFormat):
        from tabsdata_lab.connectors.files.avro import read_avro

        return _stage_batches(read_avro(file, format, staging), staging)
    if isinstance(format, ArrowFormat):
        with _reading_as("Arrow", file):
            return _read_arrow(file, staging)
    if isinstance(format, LogFormat):
        return _read_log(file, format, staging)
    _check_parquet(file)
    if file.path.is_relative_to(staging.folder):
        return file.path
    # Copied now, while the caller can still tell whether the file held still.
    return shutil.copyfile(file.path, staging.new_path())


@contextmanager
def _reading_as(kind: str, file: InputFile) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise SourceError(
            f"{file.name!r} cannot be read as {kind} ({first_line(error)}). Fetch it again, or "
            "give its true format=."
        ) from None


def _check_parquet(file: InputFile) -> None:
    with _reading_as("Parquet", file), file.path.open("rb") as stream:
        start = stream.read(4)
        stream.seek(-len(start), os.SEEK_END)
        if not start == stream.read(4) == b"PAR1":
            raise ValueError("it is cut short" if start == b"PAR1" else "it starts otherwise")


def _stage(frame: pl.LazyFrame, staging: Staging) -> Path:
    write_parquet(frame, path := staging.new_path())
    return path


def _stage_batches(batches: Iterable[pl.DataFrame], staging: Staging) -> Path:
    return _stage(pl.concat([staging.spill(batch) for batch in batches]), staging)


def _read_arrow(file: InputFile, staging: Staging) -> Path:
    if first_bytes(file.path, 6) == b"ARROW1":
        rows = pl.scan_ipc(file.path, glob=False, hive_partitioning=False, credential_provider=None)
        return _stage(rows, staging)
    import pyarrow as pa

    with pa.OSFile(str(file.path)) as source, pa.ipc.open_stream(source) as stream:
        batches = chain([stream.schema.empty_table()], stream)
        return _stage_batches(map(pl.DataFrame, batches), staging)


def _read_log(file: InputFile, format: LogFormat, staging: Staging) -> Path:
    path = decoded(file, format.input_encoding, staging).path
    line = pl.col("line").str.strip_prefix("\ufeff")
    start = first_bytes(path, 1 << 16)
    lines = pl.scan_lines(path, glob=False, credential_provider=None)
    if b"\r" in start and b"\n" not in start:
        lines = lines.select(pl.col("line").str.strip_suffix("\r").str.split("\r").explode())
    rows = lines.with_columns(
        file=pl.lit(PurePosixPath(file.name).name), message=pl.when(line != "").then(line)
    )
    return _stage(rows.drop("line"), staging)
