"""What every reader is given: a file, and a place for its Parquet and its notices."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tabsdata_lab.connectors.files.formats import FileFormat
from tabsdata_lab.connectors.files.partitions import FolderValue
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES
from tabsdata_lab.storage.parquet import count_rows, read_schema

MAX_LINE_BYTES = 64 << 20
MAX_COLUMNS = 20_000
MAX_NESTING = 64
MAX_DIGITS = 38  # of a decimal in polars
_HELD_BYTES = 16 << 20


class InputFile(NamedTuple):
    name: str  # as messages show it
    path: Path
    format: FileFormat
    # Stands in for `map_blocks` on `path`, for a caller that also wants to see the blocks.
    map_blocks: Callable[[Callable[[bytes], Any]], Iterator[Any]] | None = None
    folders: tuple[FolderValue, ...] = ()


@dataclass
class Staging:
    folder: Path
    notices: list[str] = field(default_factory=list)
    # What is known of staged files, since asking polars adds up over thousands of them.
    schemas: dict[Path, pl.Schema] = field(default_factory=dict)
    row_counts: dict[Path, int] = field(default_factory=dict)
    _held_bytes: int = 0

    def schema_of(self, path: Path) -> pl.Schema:
        if path not in self.schemas:
            self.schemas[path] = read_schema(path)
        return self.schemas[path]

    def rows_in(self, path: Path) -> int:
        if path not in self.row_counts:
            self.row_counts[path] = count_rows(path)
        return self.row_counts[path]

    def notice(self, sentence: str | None) -> None:
        if sentence:
            self.notices.append(sentence)

    def new_path(self, extension: str = "parquet") -> Path:
        return self.folder / f"{os.urandom(8).hex()}.{extension}"

    def spill(self, batch: pl.DataFrame) -> pl.LazyFrame:
        """Keep all but the first batches on the disk, so that memory does not grow with the files."""
        self._held_bytes += int(batch.estimated_size())
        if self._held_bytes <= _HELD_BYTES:
            return batch.lazy()
        batch.write_ipc(path := self.new_path("arrow"), compression="lz4")
        return pl.scan_ipc(path, glob=False, hive_partitioning=False, credential_provider=None)


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise SourceError(
            f"{name!r} has more than {MAX_COLUMNS:,} columns, which is the limit. Check its "
            "format, or save it with one record in each row."
        )


def too_deep(name: str) -> SourceError:
    return SourceError(
        f"{name!r} nests values more than {MAX_NESTING} deep, which is the limit. Flatten it first."
    )


def empty_file(name: str, skipped_rows: int | None = None) -> SourceError:
    if skipped_rows:
        return SourceError(f"{name!r} is empty after input_skip_rows={skipped_rows}. Skip fewer.")
    return SourceError(
        f"{name!r} is empty, as a failed export leaves a file. Export it again, or remove it."
    )
