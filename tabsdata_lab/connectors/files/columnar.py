"""Reads Parquet and Arrow, whose columns come with their types."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from tabsdata_lab.connectors.files.decoding import first_bytes
from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.staging import MAX_DIGITS, InputFile, Staging
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.parquet import write_parquet
from tabsdata_lab.tableframe.frame import scan

_ARROW_TIME = re.compile(r"\btime(32|64)\[")
_DAMAGE = (pl.exceptions.PolarsError, ValueError, OSError)


def read_parquet(file: InputFile, staging: Staging) -> Path:
    with reading_as("Parquet", file), file.path.open("rb") as stream:
        start = stream.read(4)
        stream.seek(-len(start), os.SEEK_END)
        if not start == stream.read(4) == b"PAR1":
            raise ValueError("it is cut short" if start == b"PAR1" else "it starts otherwise")
    # Copied now, while the caller can still tell whether the file held still.
    is_staged = file.path.is_relative_to(staging.folder)
    path = file.path if is_staged else shutil.copyfile(file.path, staging.new_path())
    with reading_as("Parquet", file):
        readable = _readable(path, file, staging)
        with path.open("rb") as stream:
            metadata = pl.read_parquet_metadata(stream)
        readable = _with_text_restored(readable, path, staging)
        return _with_range_index(readable, metadata.get("pandas"), staging)


def _readable(path: Path, file: InputFile, staging: Staging) -> Path:
    """The Parquet file itself, or a copy by way of Arrow if polars would misread it."""
    schema = staging.schema_of(path)
    if not _columns_with(schema, lambda part: _is_wide(part) or _is_nanos(part) or _is_time(part)):
        return path
    from pyarrow import ArrowNotImplementedError
    from pyarrow.parquet import ParquetFile

    from tabsdata_lab.connectors.files.int96 import needs_microseconds

    if times := _columns_with(schema, _is_time):
        # Int128, from polars, which writes no such time
        with suppress(ArrowNotImplementedError), ParquetFile(path) as source:
            for batch in source.iter_batches(columns=times):
                _check_times(batch, file)
    wide, nanos = _columns_with(schema, _is_wide), _columns_with(schema, _is_nanos)
    unit = "us" if nanos and needs_microseconds(path, nanos, file.name) else None
    if not wide and not unit:
        return path
    with ParquetFile(path, coerce_int96_timestamp_unit=unit) as source:
        return _stage_arrow(source.iter_batches(), source.schema_arrow, file, staging)


def _is_wide(dtype: Any) -> bool:
    """polars gives the schema of a file with such decimals, but cannot read its rows."""
    return getattr(dtype, "precision", 0) > MAX_DIGITS


def _is_nanos(dtype: Any) -> bool:
    return getattr(dtype, "time_unit", None) == "ns"


def _is_time(dtype: Any) -> bool:
    return isinstance(dtype, pl.Time)


def _check_times(batch: Any, file: InputFile) -> None:
    """DuckDB and Postgres have the time 24:00, of which polars would make a null."""
    from pyarrow import ArrowInvalid

    for name, values in zip(batch.column_names, batch.columns, strict=True):
        if _ARROW_TIME.search(str(values.type)):
            try:
                values.validate(full=True)
            except ArrowInvalid as error:
                if not _ARROW_TIME.search(str(error)):
                    raise
                raise SourceError(
                    f"Column {name!r} of {file.name!r} has a time outside the day, such as 24:00, "
                    "which no time here can be. Export that column as text."
                ) from None


def _check_names(names: list[str], file: InputFile) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise _repeated(name, file)


def _repeated(column: str, file: InputFile) -> SourceError:
    return SourceError(
        f"{file.name!r} has more than one column called {column!r}. Export it with a name for each."
    )


def _with_text_restored(path: Path, original: Path, staging: Staging) -> Path:
    """polars reads Parquet's UUIDs and JSON as plain bytes."""
    names = [name for name, dtype in staging.schema_of(path).items() if dtype == pl.Binary]
    if not names:
        return path
    import pyarrow as pa
    from pyarrow.parquet import read_schema

    try:
        fields = read_schema(original)
    except pa.ArrowNotImplementedError:  # Int128, from polars, which writes no UUID
        return path
    uuids = [name for name in names if fields.field(name).type == pa.uuid()]
    documents = [name for name in names if isinstance(fields.field(name).type, pa.JsonType)]
    if not uuids and not documents:
        return path
    texts = (
        uuid_text(pl.selectors.by_name(uuids).as_expr()),
        pl.selectors.by_name(documents).cast(pl.String),
    )
    return stage(scan([str(path)]).with_columns(texts), staging)


def uuid_text(uuids: pl.Expr) -> pl.Expr:
    """From sixteen bytes each."""
    return uuids.bin.encode("hex").str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")


def _columns_with(schema: pl.Schema, is_wanted: Callable[[Any], bool]) -> list[str]:
    """Those that have such a type, at any depth."""

    def has(dtype: Any) -> bool:
        parts = [getattr(dtype, name, None) for name in ("inner", "key", "value")]
        parts += [field.dtype for field in getattr(dtype, "fields", ())]
        return is_wanted(dtype) or any(has(part) for part in parts if part is not None)

    return [name for name, dtype in schema.items() if has(dtype)]


def read_arrow(file: InputFile, staging: Staging) -> Path:
    with reading_as("Arrow", file):
        path, metadata = _from_arrow(file, staging)
        return _with_range_index(path, (metadata or {}).get(b"pandas"), staging)


def _from_arrow(file: InputFile, staging: Staging) -> tuple[Path, dict[bytes, bytes] | None]:
    import pyarrow as pa

    with pa.OSFile(str(file.path)) as source:
        if first_bytes(file.path, 6) != b"ARROW1":
            stream = pa.ipc.open_stream(source)
            return _stage_arrow(stream, stream.schema, file, staging), stream.schema.metadata
        metadata = None
        with suppress(pa.ArrowNotImplementedError):  # as it is for polars' Int128
            table = pa.ipc.open_file(source)
            metadata = table.schema.metadata
            _check_names(table.schema.names, file)
            batches = map(table.get_batch, range(table.num_record_batches))
            if "decimal256" in (types := str(table.schema.types)):
                return _stage_arrow(batches, table.schema, file, staging), metadata
            for batch in batches if _ARROW_TIME.search(types) else ():
                _check_times(batch, file)
    rows = pl.scan_ipc(file.path, glob=False, hive_partitioning=False, credential_provider=None)
    return stage(rows, staging), metadata


def _with_range_index(path: Path, pandas_metadata: str | bytes | None, staging: Staging) -> Path:
    """pandas keeps an index of evenly spaced integers, such as ids or years, in metadata alone."""
    match json.loads(pandas_metadata or "{}"):
        case {"index_columns": [{"name": name, "start": start, "stop": stop, "step": step}]}:
            is_lost = name is not None and str(name) not in staging.schema_of(path)
            # A tool that filters or splits a table may leave the metadata as it was.
            if is_lost and len(range(start, stop, step)) == staging.rows_in(path):
                values = start + step * pl.row_index().cast(pl.Int64)
                return stage(scan([str(path)]).with_columns(values.alias(str(name))), staging)
    return path


def _stage_arrow(batches: Iterable[Any], schema: Any, file: InputFile, staging: Staging) -> Path:
    from tabsdata_lab.connectors.files.wide_decimals import narrowed

    _check_names(schema.names, file)
    schema = narrowed(schema, file.name, staging)

    # Polars' own scan_arrow_c_stream fails on a column that it wrote as an Enum.
    def frames() -> Iterator[pl.DataFrame]:
        for batch in batches:
            _check_times(batch, file)
            yield pl.DataFrame(batch.cast(schema))

    return stage_batches(frames(), pl.DataFrame(schema.empty_table()).schema, staging)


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
        if re.search(r"import from `month_day_\w+_interval`", str(error)):
            raise SourceError(
                f"{file.name!r} has a column of intervals, whose months no type here can hold. "
                "Export that column as text, or as a number of seconds."
            ) from None
        if "LogicalType union has no variant set" in str(error):
            raise SourceError(
                f"{file.name!r} has a column of a type that cannot be read here, such as VARIANT. "
                "Export that column as JSON or text."
            ) from None
        if twice := re.search("column with name '(.*)' has more than one occurrence", str(error)):
            raise _repeated(twice[1], file) from None
        raise SourceError(
            f"{file.name!r} cannot be read as {kind} ({first_line(error)}). Fetch it again, or "
            "give its true format=."
        ) from None
