"""Turns the files of one slot into Parquet files that agree on their types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.agreement import agree
from tabsdata_lab.connectors.files.columnar import read_arrow, read_parquet, stage
from tabsdata_lab.connectors.files.decoding import decompressed
from tabsdata_lab.connectors.files.delimited import read_delimited
from tabsdata_lab.connectors.files.draft import Draft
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
from tabsdata_lab.connectors.files.log_reader import read_log
from tabsdata_lab.connectors.files.staging import InputFile, Staging, empty_file
from tabsdata_lab.tableframe.frame import scan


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
    typed = iter(write_typed(_with_shared_keys(drafts), staging, advance) if drafts else ())
    paths = [next(typed) if isinstance(result, Draft) else result for result in results]
    paths = [_with_folders(file, path, staging) for file, path in zip(files, paths, strict=True)]
    return agree([file.name for file in files], paths, staging) if len(files) > 1 else paths


def _with_folders(file: InputFile, path: Path, staging: Staging) -> Path:
    lacking = [
        pl.lit(value, dtype).alias(column)
        for column, value, dtype in file.folders
        if column not in staging.schema_of(path)
    ]
    return stage(scan([str(path)]).with_columns(lacking), staging) if lacking else path


def _with_shared_keys(drafts: list[Draft]) -> list[Draft]:
    """An object that is always {} in one file takes the keys that it has in another."""
    known = {place: shape for draft in drafts for place, shape in draft.objects.items() if shape}

    def completed(draft: Draft) -> Draft:
        gains = any(place in known for place, shape in draft.objects.items() if not shape)
        return replace(draft.redraft(known), size=draft.size) if gains and draft.redraft else draft

    return list(map(completed, drafts))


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
        from tabsdata_lab.connectors.files.avro_reader import read_avro

        return read_avro(file, format, staging)
    if isinstance(format, ArrowFormat):
        return read_arrow(file, staging)
    if isinstance(format, LogFormat):
        return stage(read_log(file, format, staging), staging)
    return read_parquet(file, staging)
