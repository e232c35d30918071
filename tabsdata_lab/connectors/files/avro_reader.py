"""Reads Avro, a batch at a time: with polars where the schema allows, and else with fastavro."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import fastavro
import polars as pl
import pyarrow as pa

from tabsdata_lab.connectors.files.avro_blocks import Block, as_file, encoded, open_blocks
from tabsdata_lab.connectors.files.avro_recount import other_bytes, other_bytes_behind
from tabsdata_lab.connectors.files.avro_types import AvroType, AvroTypes, plain_record, record
from tabsdata_lab.connectors.files.columnar import reading_as, stage_batches
from tabsdata_lab.connectors.files.formats import AvroFormat
from tabsdata_lab.connectors.files.staging import InputFile, Staging
from tabsdata_lab.connectors.files.values import to_series

_BATCH_BYTES = 16 << 20
_POLARS_BYTES = 1 << 31  # its offsets have 32 bits
_END_MARK = 0x7AB5_DA7A_7AB5_DA7A


def read_avro(file: InputFile, format: AvroFormat, staging: Staging) -> Path:
    # Damage shows as whatever the decoder then trips on.
    with reading_as("Avro", file, (Exception,)), file.path.open("rb") as stream:
        schema, blocks = open_blocks(stream)
        row = AvroTypes(file.name, staging).of(schema)
        if not pa.types.is_struct(row.arrow):
            schema, row = _named_value(schema), record({"value": row})

        def frames() -> Iterator[pl.DataFrame]:
            for batch in _batches(blocks, format.chunk_size):
                size = sum(len(block.content) for block in batch)
                frame = _decoded(batch, row) if row.plain and size < _POLARS_BYTES else None
                if frame is not None:
                    yield frame
                    continue
                records = fastavro.reader(as_file(schema, batch))
                while some := list(islice(records, format.chunk_size)):
                    yield _frame(some, row)

        return stage_batches(frames(), _frame([], row).schema, staging)


def _named_value(schema: Any) -> dict[str, Any]:
    """A record of one field is encoded as that field is."""
    return {"type": "record", "name": "tdlab_row", "fields": [{"name": "value", "type": schema}]}


def _batches(blocks: Iterator[Block], most_rows: int) -> Iterator[list[Block]]:
    batch: list[Block] = []
    rows = size = 0
    for block in blocks:
        rows, size = rows + block.rows, size + len(block.content)
        if batch and (rows > most_rows or size > _BATCH_BYTES):
            yield batch
            batch, rows, size = [], block.rows, len(block.content)
        batch.append(block)
    if batch:
        yield batch


def _decoded(blocks: list[Block], row: AvroType) -> pl.DataFrame | None:
    """Each block goes to polars as an array of rows and a mark, which proves where it ended.

    Gives None for bytes that are damaged or unusually encoded, which fastavro tells apart.
    """
    end = encoded(0) + encoded(_END_MARK)
    content = b"".join(
        part for block in blocks for part in (encoded(block.rows), block.content, end)
    )
    schema = plain_record({"type": "array", "items": row.plain}, "long")
    arrays, marks = pl.read_avro(as_file(schema, [Block(len(blocks), content)]))
    if (marks != _END_MARK).any():
        raise ValueError("a block does not end where its rows do")
    rows = arrays.to_arrow(compat_level=pl.CompatLevel.oldest()).flatten()
    if rows.null_count:
        raise ValueError("a row is null")
    if other_bytes_behind(rows, row.plain) != sum(other_bytes(b.content) for b in blocks):
        return None
    return pl.Series(row.restore(rows)).struct.unnest()


def _frame(records: list[Any], row: AvroType) -> pl.DataFrame:
    return pl.DataFrame(
        {f.name: to_series([r[f.name] for r in records], f.type) for f in row.arrow}
    )
