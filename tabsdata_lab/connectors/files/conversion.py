"""The queries that turn drafts into typed Parquet files, and that find the values in the way.

A query takes longer to start than a small file takes to read, so small files of one layout share
one. If anything in such a group is amiss, its files are taken singly, which tells where.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import polars as pl

from tabsdata_lab.connectors.files.columns import PADDING, Column
from tabsdata_lab.connectors.files.declared import type_declared
from tabsdata_lab.connectors.files.draft import Draft, declared_type
from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.readings import EMPTY
from tabsdata_lab.connectors.files.staging import Staging
from tabsdata_lab.storage.blocks import BLOCK_BYTES
from tabsdata_lab.storage.parquet import PARQUET_OPTIONS, options_for, read_schema
from tabsdata_lab.tableframe.frame import scan

_GROUP_FILES = 100
_GROUP_BYTES = 4 * BLOCK_BYTES
# The optimiser finds nothing to gain here, and on a small file takes a fifth of the time.
_AS_WRITTEN = pl.QueryOptFlags.none()

Text = dict[str, Column]  # a draft's columns of text, by key
Misfits = dict[str, dict[str, str]]  # by key, a few values and a file that holds each
_Result = TypeVar("_Result")


@dataclass
class Job:
    draft: Draft
    text: Text
    path: Path
    # What writing showed of the rows.
    ends_in_gaps: bool = False
    repeated_headers: int = 0

    def layout(self) -> object:
        draft, readers = self.draft, {key: id(column) for key, column in self.text.items()}
        return draft.columns, readers, draft.schema, draft.unnamed, draft.missing_text, draft.tidy


def grouped(jobs: list[Job]) -> list[list[Job]]:
    groups: list[list[Job]] = []
    size, layout = 0, None
    for job in jobs:
        size += job.draft.size
        alike = job.draft.columns and job.layout() == layout
        if alike and size <= _GROUP_BYTES and len(groups[-1]) < _GROUP_FILES:
            groups[-1].append(job)
        else:
            groups.append([job])
            size, layout = job.draft.size, job.layout()
    return groups


def write(group: list[Job], staging: Staging) -> Iterator[tuple[Job, str | None]]:
    """Write each file's typed rows, and tell what stopped that, if anything did."""
    if len(group) > 1:
        with suppress(pl.exceptions.PolarsError):
            _write_together(group, staging)
            return ((job, None) for job in group)
    return ((job, _write_alone(job, staging)) for job in group)


def _write_alone(job: Job, staging: Staging) -> str | None:
    row_bytes = job.draft.row_bytes()
    options = PARQUET_OPTIONS if row_bytes is None else options_for(row_bytes)

    def sink(rows: pl.LazyFrame) -> None:
        # Given a path, polars truncates the new file, and ext4 then flushes it while we wait.
        with job.path.open("wb") as file:
            _typed(job, rows).sink_parquet(file, optimizations=_AS_WRITTEN, **options)

    try:
        _parsing(job.draft, sink)
    except pl.exceptions.InvalidOperationError as error:
        return first_line(error)
    schema = staging.schemas[job.path] = read_schema(job.path)
    rows = scan([str(job.path)])
    if job.draft.check_lines and schema:
        # A filter is answered from the file's statistics, while null_count() reads the column.
        job.ends_in_gaps = bool(_count(rows.filter(pl.last().is_null())))
    if (is_header := _is_header(schema)) is not None:
        job.repeated_headers = _count(rows.filter(is_header))
    return None


def _write_together(group: list[Job], staging: Staging) -> None:
    rows = _united(group)
    typed = _typed(group[0], rows.lazy()).collect(optimizations=_AS_WRITTEN)
    is_header = _is_header(typed.schema)
    headers = (
        pl.Series([], dtype=pl.Boolean) if is_header is None else typed.select(is_header)[:, 0]
    )
    lengths, start, sinks = dict(rows["file"].value_counts().iter_rows()), 0, []
    for number, job in enumerate(group):
        length = lengths.get(number, 0)
        own = typed.slice(start, length)
        sinks.append(own.lazy().sink_parquet(job.path, lazy=True, **PARQUET_OPTIONS))
        job.ends_in_gaps = bool(own.width) and own.to_series(-1).has_nulls()
        job.repeated_headers = int(headers.slice(start, length).sum())
        staging.row_counts[job.path] = own.height
        start += length
    pl.collect_all(sinks, optimizations=_AS_WRITTEN)
    staging.schemas |= dict.fromkeys([job.path for job in group], read_schema(group[0].path))


def _united(group: list[Job]) -> pl.DataFrame:
    """The rows of all the files, each with the position of its own in the column `file`."""
    # One lazy concat of the scans would take time in the square of their number.
    frames = pl.collect_all([job.draft.scan() for job in group], optimizations=_AS_WRITTEN)
    if any(frame.dtypes != frames[0].dtypes for frame in frames):
        raise pl.exceptions.SchemaError("The files differ in the types that they carry.")
    files = [number for number, frame in enumerate(frames) for _ in range(frame.height)]
    rows = pl.concat(frames, rechunk=True).with_columns(file=pl.Series(files, dtype=pl.UInt32))
    return _tidied(group[0].draft, rows.lazy()).collect(optimizations=_AS_WRITTEN)


def _tidied(draft: Draft, rows: pl.LazyFrame) -> pl.LazyFrame:
    return draft.tidy(rows) if draft.tidy else rows


def _parsing(draft: Draft, action: Callable[[pl.LazyFrame], _Result]) -> _Result:
    try:
        return action(_tidied(draft, draft.scan()))
    except (pl.exceptions.ComputeError, pl.exceptions.SchemaError):
        if draft.reparse is None:
            raise
    # Outside the handler, so that polars' complaint is not shown above ours.
    draft.scan, draft.reparse = draft.reparse(), None
    return action(_tidied(draft, draft.scan()))


def _count(rows: pl.LazyFrame) -> int:
    return int(rows.select(pl.len()).collect().item())


def _is_header(schema: pl.Schema) -> pl.Expr | None:
    """A header among the rows makes every column text, so no other table is searched for one."""
    if len(schema) < 2 or set(schema.values()) != {pl.String()}:
        return None
    return pl.all_horizontal(pl.nth(at) == name for at, name in enumerate(schema.names()[:10]))


def _typed(job: Job, rows: pl.LazyFrame) -> pl.LazyFrame:
    draft, text = job.draft, job.text
    parsed, checks, outputs = [], [], []
    for position, name in enumerate(draft.columns):
        key = str(position)
        column, output = text.get(key), pl.col(key)
        if column is None:
            declared = declared_type(draft.schema, name)
            output = output if declared is None else output.cast(type_declared(declared))
        elif column.reading is not None:
            value, fits = column.expressions(key)
            parsed.append(value)
            if column.settled:
                output = pl.when(fits).then(pl.col(f"{key}'"))
            else:
                checks.append(fits)
                output = output if column.reading.doubt else pl.col(f"{key}'")
            if column.reading is EMPTY:
                if position in draft.unnamed:
                    continue
                output = output.cast(column.dtype)
        if draft.missing_text is not None and column and column.dtype in (pl.String, pl.Null):
            output = output.fill_null(draft.missing_text)
        outputs.append(output.alias(name))
    rows = rows.with_columns(parsed)
    if checks:
        # A row that does not fit gives -1, and the cast of that stops the pass at once.
        verdict = pl.all_horizontal(checks).cast(pl.Int8) - 1
        rows = rows.filter(verdict.cast(pl.UInt8) == 0)
    return rows.select(outputs)


def surveyor(group: list[Job]) -> Callable[[Text], Misfits]:
    """Finds values that do not fit their column's reading. Small files are read only once."""
    with suppress(pl.exceptions.PolarsError):
        if len(group) > 1:
            return partial(_misfits_together, group, _united(group))
    return partial(_misfits_singly, group)


def _misfits_together(group: list[Job], rows: pl.DataFrame, text: Text) -> Misfits:
    def holder(key: str, value: str) -> str:
        return group[int(rows["file"].filter(rows[key] == value)[0])].draft.name

    found = _survey(rows.lazy(), text)
    return {key: {value: holder(key, value) for value in found[key]} for key in found}


def _misfits_singly(group: list[Job], text: Text) -> Misfits:
    misfits: Misfits = {}
    for job in group:
        for key, values in _parsing(job.draft, partial(_survey, text=text)).items():
            misfits.setdefault(key, dict.fromkeys(values, job.draft.name))
    return misfits


def _survey(rows: pl.LazyFrame, text: Text) -> dict[str, list[str]]:
    values, verdicts = zip(*(c.expressions(key) for key, c in text.items()), strict=True)
    unfit = [
        pl.when(~fits).then(pl.col(key)).alias(key)
        for key, fits in zip(text, verdicts, strict=True)
    ]
    # The least and the greatest need no memory, and are the likeliest to differ in kind.
    rows = rows.with_columns(values).select(unfit)
    row = rows.select(pl.all().min(), pl.all().max().name.suffix("'")).collect().row(0, named=True)
    return {key: [row[key], row[f"{key}'"]] for key in text if row[key] is not None}


def twins(groups: list[list[Job]], suspects: set[int]) -> dict[int, list[str]]:
    """For each column, by its `id`, values of any file that differ only in zeros at their end."""
    parts = [part for group in groups for part in _distinct_values(group, suspects)]
    value = pl.col("value")
    found = (
        pl.concat(parts)
        .lazy()
        .group_by("column", shortest=value.str.replace(r"(\.[0-9]+?)0+$", "$1"))
        .agg(short=value.min(), long=value.max())
        .filter(pl.col("short") != pl.col("long"))
        .sort("shortest")
        .unique("column", keep="first")
    )
    return {column: pair for column, _, *pair in found.collect().iter_rows()}


def _distinct_values(group: list[Job], suspects: set[int]) -> list[pl.DataFrame]:
    asked = {key: id(column) for key, column in group[0].text.items() if id(column) in suspects}

    def distinct(rows: pl.LazyFrame) -> pl.DataFrame:
        cells = rows.select(list(asked)).unpivot().unique().collect(engine="streaming")
        column = pl.col("variable").replace_strict(asked, return_dtype=pl.Int64)
        return cells.select(column=column, value=pl.col("value").str.strip_chars(PADDING))

    with suppress(pl.exceptions.PolarsError):
        if asked and len(group) > 1:
            return [distinct(_united(group).lazy())]
    return [_parsing(job.draft, distinct) for job in group if asked]
