"""The blocks of an Avro file.

Fastavro needs further packages for snappy and zstandard, and does not check snappy's checksum.
"""

from __future__ import annotations

import bz2
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader, BytesIO
from typing import Any, NamedTuple

import fastavro
import polars as pl
import pyarrow as pa

_SYNC_BYTES = 16
_LONG, _BYTES = fastavro.parse_schema("long"), fastavro.parse_schema("bytes")
_METADATA = fastavro.parse_schema({"type": "map", "values": "string"})


class Block(NamedTuple):
    rows: int
    content: bytes  # not compressed


def _unsnap(packed: bytes) -> bytes:
    size = 0
    for position, byte in enumerate(packed[:5]):  # it starts with its size, seven bits to a byte
        size |= (byte & 127) << 7 * position
        if byte < 128:
            break
    content: bytes = pa.decompress(packed[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(content) != int.from_bytes(packed[-4:]):
        raise ValueError("a block does not match its checksum")
    return content


_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": lambda packed: zlib.decompress(packed, -15),
    "bzip2": bz2.decompress,
    "xz": lzma.decompress,
    "snappy": _unsnap,
    "zstandard": lambda packed: pa.input_stream(pa.py_buffer(packed), "zstd").read(),
}


def open_blocks(stream: BufferedReader) -> tuple[Any, Iterator[Block]]:
    """A file's schema, and those of its blocks that hold rows."""
    header = fastavro.block_reader(stream)
    if header.codec not in _CODECS:
        raise ValueError(f"Avro has no codec {header.codec!r}")
    stream.seek(-_SYNC_BYTES, os.SEEK_CUR)
    sync = stream.read(_SYNC_BYTES)

    def blocks() -> Iterator[Block]:
        while stream.peek(1):
            rows: Any = fastavro.schemaless_reader(stream, _LONG)
            packed: Any = fastavro.schemaless_reader(stream, _BYTES)
            if rows < 0 or stream.read(_SYNC_BYTES) != sync:
                raise ValueError("a block is damaged or cut short")
            if rows:
                yield Block(rows, _CODECS[header.codec](packed))

    return header.writer_schema, blocks()


def as_file(schema: Any, blocks: Iterable[Block]) -> BytesIO:
    file, sync = BytesIO(), bytes(_SYNC_BYTES)
    file.write(b"Obj\x01")
    fastavro.schemaless_writer(file, _METADATA, {"avro.schema": json.dumps(schema)})
    file.write(sync)
    for rows, content in blocks:
        file.writelines([encoded(rows), encoded(len(content)), content, sync])
    file.seek(0)
    return file


def as_blocks(values: Any) -> Iterator[Block]:
    """An Arrow array of a primitive type, encoded as the union of null and that type."""
    pl.DataFrame({"value": values}).write_avro(file := BytesIO(), name="r")
    file.seek(0)
    return open_blocks(BufferedReader(file))[1]


def encoded(number: int) -> bytes:
    fastavro.schemaless_writer(out := BytesIO(), _LONG, number)
    return out.getvalue()
