"""Searching files for a value, as someone who has the disk would."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet


def has_trace(content, value):
    """Parquet is decompressed, with the entries of its dictionaries that no row has."""
    if content.startswith(b"PAR1"):
        with suppress(pa.ArrowInvalid):  # a killed process may have left half a file
            table, sink = (
                parquet.ParquetFile(pa.BufferReader(content)).read(),
                pa.BufferOutputStream(),
            )
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)
            content += sink.getvalue().to_pybytes()
    return value.encode() in content


def traces(folder, value):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [str(file.relative_to(folder)) for file in files if has_trace(file.read_bytes(), value)]
