"""A listed file, its local content, and the hash of that, taken while the file is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tabsdata_lab.connectors.files.decoding import compression_in
from tabsdata_lab.connectors.files.formats import CSVFormat, FileFormat, format_of
from tabsdata_lab.connectors.files.partitions import FolderValue
from tabsdata_lab.connectors.files.reading import read_files
from tabsdata_lab.connectors.files.staging import InputFile, Staging
from tabsdata_lab.storage.blocks import map_blocks

_HASH_ASIDE_FROM = 8 << 20


class Entry(NamedTuple):
    """A file as a listing shows it."""

    path: str  # in the user's own spelling, so that a project can move
    modified: float  # seconds since the epoch
    size: int
    stamp: str  # changes when the file does
    settled: bool = True  # False while a second change could still leave the same stamp


class ChangedMeanwhile(Exception):
    """Its arguments are the labels of files that are no longer as they were listed."""


@dataclass
class Fetched:
    entry: Entry
    name: str  # as messages show it
    local: Path
    folders: tuple[FolderValue, ...]

    @cached_property
    def digest(self) -> str:
        return self.digest_now()

    def content(self) -> str:
        """What tells its rows from another file's."""
        return self.digest + "".join(f"/{column}={value}" for column, value, _ in self.folders)

    def digest_now(self) -> str:
        return _digest_of(map_blocks(self.local, xxhash.xxh3_128_digest))

    def as_input(self, given: FileFormat | None) -> InputFile:
        format = format_of(self.name, given)
        # The CSV reader starts with a pass over the whole file, which can also serve the hash.
        large_csv = self.entry.size >= _HASH_ASIDE_FROM and isinstance(format, CSVFormat)
        shared = large_csv and compression_in(self.local) is None
        hashing = self._map_and_hash if shared else None
        return InputFile(self.name, self.local, format, hashing, self.folders)

    def _map_and_hash(self, look: Callable[[bytes], Any]) -> Iterator[Any]:
        hashes = []
        for hashed, seen in map_blocks(self.local, lambda b: (xxhash.xxh3_128_digest(b), look(b))):
            hashes.append(hashed)
            yield seen
        vars(self).setdefault("digest", _digest_of(hashes))


def _digest_of(block_hashes: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(block_hashes))


def hash_and_read(
    slots: list[list[Fetched]],
    format: FileFormat | None,
    staging: Staging,
    progress: Callable[[int, int, str], None],
) -> list[list[Path]]:
    files = [file for slot in slots for file in slot]
    inputs = [[file.as_input(format) for file in slot] for slot in slots]
    done = 0

    def advance(name: str) -> None:
        nonlocal done
        done = min(done + 1, len(files))
        progress(done, len(files), name)

    def hash_all() -> list[str]:
        pairs = zip(files, (given for slot in inputs for given in slot), strict=True)
        return [file.digest for file, given in pairs if given.map_blocks is None]

    progress(0, len(files), "")
    if sum(file.entry.size for file in files) < _HASH_ASIDE_FROM:
        hash_all()
        return [read_files(slot, staging, advance) for slot in inputs]
    with ThreadPoolExecutor(1) as aside:
        hashing = aside.submit(hash_all)
        staged = [read_files(slot, staging, advance) for slot in inputs]
        hashing.result()
    return staged
