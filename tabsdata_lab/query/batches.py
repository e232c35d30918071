"""Streaming frames a batch at a time, without loss: as Arrow messages, as CSV or as JSON.

Between processes, each batch travels in a message that states its kind and its length.
"""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from tabsdata_lab.query.scratch import Scratch

BATCH_ROWS = 50_000
BATCH_BYTES = 8 << 20
MEMORY_BYTES = 1 << 20  # a result that is no larger is not worth a file

HEADER = struct.Struct("!cQ")  # a message's kind, and the length of what follows
BATCH = b"B"

Read = Callable[[int], bytes]
Batches = Generator[pl.DataFrame, None, None]


@dataclass(frozen=True)
class File:
    """A stored file, to be sent as it is."""

    path: str
    lease: object = None  # keeps it from being packed until it has been sent

    def encoded(self) -> Iterator[bytes]:
        with Path(self.path).open("rb") as file:
            # A multiple of three, so that the pieces can be put into Base64 one by one.
            yield from iter(partial(file.read, 3 << 19), b"")


@dataclass(frozen=True)
class Rows:
    """A frame that may be too large for memory, as batches that can be read once."""

    schema: pl.Schema
    batches: Iterable[pl.DataFrame]
    spooled: Spooled | None = None  # the same rows, if they are already encoded

    @classmethod
    def of(cls, frame: pl.DataFrame | pl.LazyFrame) -> Rows:
        if isinstance(frame, pl.DataFrame):
            return cls(frame.schema, frame.iter_slices(BATCH_ROWS))
        return cls(frame.collect_schema(), _stream(frame))

    def encoded(self) -> Iterator[bytes]:
        """Each batch in Arrow's format. The first has no rows, and carries the schema."""
        if self.spooled:
            return self.spooled.encoded()
        return map(encode, chain([self.schema.to_frame()], _resized(self.batches)))


def _stream(frame: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Collect a frame in batches, and raise KeyboardInterrupt if Ctrl-C cut it short.

    After Ctrl-C, `collect_batches` ends as though it had given every row. So a sentinel row is
    added, which shows whether the end was reached.
    """
    names = frame.collect_schema().names()
    sentinel = "_" * (1 + max(map(len, names), default=0))
    reached_end = False
    marked = pl.concat([frame, pl.LazyFrame({sentinel: [True]})], how="diagonal")
    for batch in marked.collect_batches(chunk_size=BATCH_ROWS, lazy=True):
        reached_end = reached_end or batch[sentinel].any()
        yield batch.filter(pl.col(sentinel).is_null()).drop(sentinel)
    if not reached_end:
        raise KeyboardInterrupt


def _resized(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The same rows, with batches above BATCH_BYTES split and empty ones left out."""
    for batch in batches:
        if batch.height:
            count = 1 + int(batch.estimated_size()) // BATCH_BYTES
            yield from batch.iter_slices(-(-batch.height // count))


def encode(batch: pl.DataFrame) -> bytes:
    return batch.write_ipc_stream(None, compression="lz4").getvalue()


def decode(data: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(data)


def joined(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(batches)


def message(kind: bytes, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body)) + body


def messages(read: Read) -> Iterator[tuple[bytes, bytes]]:
    """Yield each message's kind and body. Raise EOFError if the last one is truncated."""
    while header := read(HEADER.size):
        kind, size = HEADER.unpack(header) if len(header) == HEADER.size else (b"", -1)
        if size < 0 or len(body := read(size)) < size:
            raise EOFError
        yield kind, body


def lazy_frame(schema: Any, source: Callable[[], Batches]) -> pl.LazyFrame:
    """A LazyFrame over a source of batches, which is called again on each collect."""
    return register_io_source(lambda *wanted: narrowed(source(), *wanted[:3]), schema=schema)


def narrowed(
    batches: Batches, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None
) -> Iterator[pl.DataFrame]:
    """Apply what polars pushes down to a source: a limit, then a predicate, then columns."""
    try:
        with closing(batches):
            for batch in batches:
                if limit is not None:
                    batch = batch.head(limit)
                    limit -= batch.height
                if predicate is not None:
                    batch = batch.filter(predicate)
                yield batch if columns is None else _select_by_name(batch, columns)
                if limit == 0:
                    return
    except KeyboardInterrupt as interrupt:
        batches.close()  # The interrupt may have come just before they were closed.
        # If polars is dropping this source because of Ctrl-C, it raises its own.
        if not isinstance(interrupt.__context__, GeneratorExit):
            raise


def _select_by_name(batch: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Select columns by their exact names. `select` would take some names for patterns."""
    return pl.DataFrame([batch[name] for name in columns], height=batch.height)


class Spooled:
    """Encoded batches that can be read many times. Beyond MEMORY_BYTES they go to a file.

    The first batch carries the schema.
    """

    def __init__(self, encoded: Iterable[bytes]) -> None:
        self._in_memory: list[bytes] = []
        self._scratch: Scratch | None = None
        remaining, size = iter(encoded), 0
        for data in remaining:
            self._in_memory.append(data)
            if (size := size + len(data)) > MEMORY_BYTES:
                self._scratch = Scratch()
                with (self._scratch.path / "batches").open("wb") as file:
                    file.writelines(message(BATCH, data) for data in remaining)

    def encoded(self) -> Iterator[bytes]:
        yield from self._in_memory
        if self._scratch:
            with (self._scratch.path / "batches").open("rb") as file:
                yield from (body for _, body in messages(file.read))

    def rows(self) -> Rows:
        batches = map(decode, self.encoded())
        return Rows(next(batches).schema, batches, self)

    def collect(self) -> pl.DataFrame:
        return joined(map(decode, self.encoded()))

    def lazy(self) -> pl.LazyFrame:
        if self._scratch is None:
            return self.collect().lazy()
        schema = decode(self._in_memory[0]).schema
        return lazy_frame(schema, lambda: (decode(data) for data in self.encoded()))


def as_text(batch: pl.DataFrame) -> pl.DataFrame:
    """Every value as a string, with nested ones in JSON. Nulls stay null."""
    columns = enumerate(batch.schema.items())
    return batch.select(_text(pl.nth(n), dtype).alias(name) for n, (name, dtype) in columns)


def to_csv(rows: Rows) -> Iterator[str]:
    """CSV text in pieces. The header is written even if there are no rows."""
    header = pl.DataFrame(schema=dict.fromkeys(rows.schema, pl.String)).write_csv()
    # A lone null would be a blank line, which readers skip.
    null = '""' if len(rows.schema) == 1 else ""
    for batch in rows.batches:
        yield header + as_text(batch).write_csv(include_header=False, null_value=null)
        header = ""
    yield header


def to_json(value: Any) -> Iterator[str]:
    """JSON text in pieces. A frame, at any depth, becomes an array of objects, one to a line."""
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        value = Rows.of(value)
    if isinstance(value, Rows):
        before = "[\n"
        for batch in value.batches:
            if batch.height:
                yield before + _json_rows(batch)
                before = ",\n"
        yield "[]" if before == "[\n" else "\n]"
    elif isinstance(value, File):
        yield '"'
        yield from (base64.b64encode(piece).decode() for piece in value.encoded())
        yield '"'
    elif isinstance(value, Mapping):
        yield "{"
        for place, (name, item) in enumerate(value.items()):
            yield f"{', ' * bool(place)}{_quoted(name)}: "
            yield from to_json(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for place, item in enumerate(value):
            yield ", " * bool(place)
            yield from to_json(item)
        yield "]"
    elif isinstance(value, float):
        yield pl.select(_json(pl.lit(value, pl.Float64), pl.Float64())).item()
    else:
        yield json.dumps(value, ensure_ascii=False, default=datetime.isoformat)


def _json_rows(batch: pl.DataFrame) -> str:
    if not batch.width:
        return ",\n".join(["{}"] * batch.height)
    fields = [(name, pl.nth(n), dtype) for n, (name, dtype) in enumerate(batch.schema.items())]
    return str(batch.select(_object(fields).str.join(",\n")).item())


def _text(values: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.BaseExtension):
        return _text(values.ext.storage(), dtype.ext_storage())
    if dtype.is_nested():
        return pl.when(values.is_not_null()).then(_json(values, dtype))
    if dtype == pl.Binary:
        return values.bin.encode("base64")
    if dtype == pl.Datetime:
        return values.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + "%:z" * bool(dtype.time_zone))
    if dtype in (pl.Time, pl.Duration):
        return values.dt.to_string("%H:%M:%S%.f" if dtype == pl.Time else "iso")
    return values.cast(pl.String)


def _json(values: pl.Expr, dtype: Any) -> pl.Expr:
    """Each value as JSON text.

    polars' own writer turns NaN and infinity into null, and refuses bytes and most maps.
    """
    if isinstance(dtype, pl.BaseExtension):
        return _json(values.ext.storage(), dtype.ext_storage())
    if isinstance(dtype, pl.Map):
        key, item = (pl.element().struct.field(name) for name in ("key", "value"))
        entry = pl.concat_str(_string(_text(key, dtype.key)), pl.lit(":"), _json(item, dtype.value))
        text = _enclosed("{", values.map.entries().list.eval(entry).list.join(","), "}")
    elif isinstance(dtype, pl.List | pl.Array):
        items = values.arr.to_list() if isinstance(dtype, pl.Array) else values
        encoded = items.list.eval(_json(pl.element(), dtype.inner))
        text = _enclosed("[", encoded.list.join(","), "]")
    elif isinstance(dtype, pl.Struct):
        # Fields are renamed, as polars takes some names for patterns.
        plain = values.struct.rename_fields([f"f{n}" for n in range(len(dtype.fields))]).struct
        fields = [(f.name, plain.field(f"f{n}"), f.dtype) for n, f in enumerate(dtype.fields)]
        text = pl.when(values.is_not_null()).then(_object(fields))
    elif dtype.is_integer() or dtype in (pl.Boolean, pl.Null):
        text = values.cast(pl.String)
    elif dtype.is_float():
        digits = values.cast(pl.String)
        text = pl.when(values.is_finite()).then(digits).otherwise(_enclosed('"', digits, '"'))
    else:
        text = _string(_text(values, dtype))
    return text.fill_null("null")


def _object(fields: list[tuple[str, pl.Expr, Any]]) -> pl.Expr:
    parts = [pl.lit("{")]
    for place, (name, values, dtype) in enumerate(fields):
        parts += [pl.lit(f"{',' * bool(place)}{_quoted(name)}:"), _json(values, dtype)]
    return pl.concat_str(*parts, pl.lit("}"))


def _string(text: pl.Expr) -> pl.Expr:
    wrapped = pl.struct(text.alias("v")).struct.json_encode()
    return wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")


def _enclosed(opening: str, text: pl.Expr, closing: str) -> pl.Expr:
    return pl.concat_str(pl.lit(opening), text, pl.lit(closing))


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
