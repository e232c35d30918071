"""Writes a frame to a local file, exactly or not at all."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import polars as pl

from tabsdata_lab.connectors.files.exactness import (
    Limit,
    Unwritable,
    only_finite,
    refuse_types,
    refuse_values,
)
from tabsdata_lab.connectors.files.formats import (
    ArrowFormat,
    AvroFormat,
    CSVFormat,
    ExcelFormat,
    FileFormat,
    JSONFormat,
    LogFormat,
    NDJSONFormat,
    ParquetFormat,
    compression_of,
    extension_of,
    usual_separator,
)
from tabsdata_lab.connectors.files.formulas import Formulas
from tabsdata_lab.exceptions import DestinationConfigurationError, DestinationError


def check_writable(name: str, format: FileFormat) -> None:
    if isinstance(format, LogFormat):
        raise DestinationConfigurationError(
            f"{name!r} would be a log, which can only be read. Write CSV or NDJSON instead."
        )
    if isinstance(format, ExcelFormat) and extension_of(name) in ("xls", "xlsb", "xlsm", "ods"):
        raise DestinationConfigurationError(
            f"{name!r} names a kind of workbook that can only be read. End the name with .xlsx."
        )


def write_file(
    frame: pl.LazyFrame, format: FileFormat, path: Path, name: str, working_dir: str
) -> str | None:
    """Write to `path` what will be known as `name`, whose ending may ask for compression.

    Returns a notice, if the user should have one.
    """
    formulas = Formulas(isinstance(format, CSVFormat) and format.output_escape_formulas)
    if not isinstance(format, ArrowFormat | ParquetFormat):
        frame = _without_extensions(frame)
    try:
        with _opened(path, name) as file:
            _write(formulas.escaped(frame), format, file, name, working_dir)
    except Unwritable as reason:
        raise DestinationError(f"Cannot write {name!r}: {reason}.") from None
    return formulas.notice(name)


def _without_extensions(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Each column of an Arrow extension type, as the type that stores it."""
    schema = frame.collect_schema()
    names = [name for name, dtype in schema.items() if isinstance(dtype, pl.BaseExtension)]
    return frame.with_columns(pl.selectors.by_name(names).ext.storage())


@contextmanager
def _opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    compression = compression_of(name)
    if compression == "uncompressed":
        with path.open("wb") as file:
            yield file
        return
    import pyarrow as pa

    with TemporaryFile(dir=path.parent) as plain:
        yield plain
        plain.seek(0)
        with pa.CompressedOutputStream(str(path), compression) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)


def _write(
    frame: pl.LazyFrame, format: FileFormat, file: IO[bytes], name: str, working_dir: str
) -> None:
    if isinstance(format, CSVFormat):
        _write_csv(frame, format, file, format.separator or usual_separator(name))
    elif isinstance(format, NDJSONFormat | JSONFormat):
        _write_json(frame, file, as_array=isinstance(format, JSONFormat))
    elif isinstance(format, ExcelFormat):
        from tabsdata_lab.connectors.files.excel_writer import write_excel

        write_excel(frame, format, file, working_dir)
    elif isinstance(format, AvroFormat):
        from tabsdata_lab.connectors.files.avro_writer import write_avro

        write_avro(frame, format, file)
    elif isinstance(format, ArrowFormat):
        frame.sink_ipc(file, compat_level=pl.CompatLevel.oldest())
    else:
        frame.sink_parquet(file)


def _write_csv(frame: pl.LazyFrame, format: CSVFormat, file: IO[bytes], separator: str) -> None:
    frame = _with_times_as_asked(frame, format)
    schema = frame.collect_schema()
    refuse_types(schema, "CSV", _unsupported_in_csv)
    style = format.output_quote_style if format.quote_char else "never"
    options: dict[str, Any] = {
        "separator": separator,
        "line_terminator": format.eol_char,
        "quote_char": format.quote_char or '"',
        "quote_style": style,
        "float_scientific": format.output_float_scientific,
        "float_precision": format.output_float_precision,
        "null_value": format.output_null_value,
    }
    if len(schema) == 1 and style != "never" and not format.output_null_value:
        # A lone null would be a blank line, which readers skip.
        options["null_value"] = "" if style == "always" else options["quote_char"] * 2
    header = format.output_include_header
    if style != "never" and not any(map(_is_local, schema.values())):
        frame.sink_csv(
            file, include_header=header, maintain_order=format.output_maintain_order, **options
        )
        return

    def limits(dtype: pl.DataType) -> Iterable[Limit]:
        yield from _only_offsets_of_minutes(dtype)
        if style == "never" and dtype in (pl.String, pl.Categorical, pl.Enum):
            marks = [separator, "\r", "\n", format.eol_char]
            yield Limit(
                lambda v: v.cast(pl.String).str.contains_any(marks),
                "without quotes would split it",
                "Allow quotes",
            )

    refuse_values(pl.DataFrame({"header": schema.names()}), "CSV", limits)
    frame.clear().collect().write_csv(file, include_header=header, **options)
    for batch in frame.collect_batches():
        refuse_values(batch, "CSV", limits)
        batch.write_csv(file, include_header=False, **options)


def _with_times_as_asked(frame: pl.LazyFrame, format: CSVFormat) -> pl.LazyFrame:
    """As text, since polars would not quote a date such as Jan 31, 2024."""
    patterns = {
        pl.Datetime: format.output_datetime_format,
        pl.Date: format.output_date_format,
        pl.Time: format.output_time_format,
    }
    return frame.with_columns(
        pl.col(dtype).dt.to_string(pattern) for dtype, pattern in patterns.items() if pattern
    )


def _is_local(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone not in (None, "UTC")


def _only_offsets_of_minutes(dtype: pl.DataType) -> Iterable[Limit]:
    """Before standard time, most zones were some seconds off, which the text would round away."""
    if _is_local(dtype):
        yield Limit(
            lambda v: v.dt.second() != v.dt.convert_time_zone("UTC").dt.second(),
            "has no place for the seconds in its zone's offset at that time",
            "Convert it with .dt.convert_time_zone('UTC')",
        )


def _unsupported_in_csv(dtype: pl.DataType) -> str | None:
    unsupported = dtype.is_nested() or dtype in (pl.Binary, pl.Duration)
    return "Turn it into text or numbers first" if unsupported else None


def _write_json(frame: pl.LazyFrame, file: IO[bytes], as_array: bool) -> None:
    advice = "Encode it with .bin.encode('base64')"
    refuse_types(frame.collect_schema(), "JSON", lambda t: advice if t == pl.Binary else None)
    before = b"[\n"
    for batch in frame.collect_batches():
        refuse_values(batch, "JSON", lambda t: (*only_finite(t), *_only_offsets_of_minutes(t)))
        if not as_array:
            batch.write_ndjson(file)
        elif batch.height:
            batch.write_ndjson(lines := BytesIO())
            lines.truncate(lines.tell() - 1)
            file.writelines([before, lines.getvalue().replace(b"\n", b",\n")])
            before = b",\n"
    if as_array:
        file.write(b"[]\n" if before == b"[\n" else b"\n]\n")
