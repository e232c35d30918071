"""The base of every source of files: which to read, and proof that they held still."""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tabsdata_lab.connectors.context import LoadedFile
from tabsdata_lab.connectors.files.decoding import compression_in
from tabsdata_lab.connectors.files.empty_columns import keep_types
from tabsdata_lab.connectors.files.errors import first_line, listed
from tabsdata_lab.connectors.files.formats import CSVFormat, FileFormat, format_of
from tabsdata_lab.connectors.files.paths import FilePaths, PathArgument, has_wildcard
from tabsdata_lab.connectors.files.reading import read_files
from tabsdata_lab.connectors.files.staging import InputFile, Staging, blocks_of, blocks_read_ahead
from tabsdata_lab.connectors.source import SourcePlugin
from tabsdata_lab.exceptions import SourceConfigurationError, SourceError

_ATTEMPTS = 3
_MOST_NOTICES = 100
_TYPES = "column_types"  # in the saved state, for each slot
_HASH_ASIDE_FROM = 8 << 20


class Entry(NamedTuple):
    """A file as a listing shows it."""

    path: str  # in the user's own spelling, so that a project can move
    modified: float  # seconds since the epoch
    size: int
    stamp: str  # changes when the file does
    settled: bool = True  # False while a second change could still leave the same stamp


class ChangedMeanwhile(Exception):
    """Raised by a fetch that finds the file no longer as listed. Its text is the file's label."""


@dataclass
class _Fetched:
    entry: Entry
    local: Path

    @cached_property
    def digest(self) -> str:
        return _digest(self.local)

    def hashed_blocks(self) -> Iterator[bytes]:
        """Whoever reads these to their end saves `digest` a pass over the file."""
        digest = xxhash.xxh3_128()
        for block in blocks_read_ahead(self.local):
            digest.update(block)
            yield block
        vars(self).setdefault("digest", digest.hexdigest())


class FileSource(FilePaths, SourcePlugin):
    """Reads files in any format. A subclass says how to list and to fetch them."""

    _misconfigured = SourceConfigurationError

    def __init__(
        self,
        path: PathArgument,
        format: FileFormat | str | None = None,
        initial_last_modified: str | datetime | None = None,
    ) -> None:
        self.format = format
        self._set_paths(path)
        self.initial_last_modified = initial_last_modified

    def _list(self, path: str) -> list[Entry]:
        """The files that a wildcard matches, or the one that a plain path names, if it exists."""
        raise NotImplementedError

    def _fetch(self, entry: Entry, working_dir: str) -> Path:
        """The absolute path of a local file with the entry's content. It is only read."""
        raise NotImplementedError

    def _fetch_all(self, entries: list[Entry], working_dir: str) -> list[Path]:
        """Override this in place of `_fetch`, to fetch several files at once."""
        return [self._fetch(entry, working_dir) for entry in entries]

    def _identity(self, path: str) -> str:
        """The name under which a loaded file is remembered, however its path was spelled."""
        return path

    def _explain_absence(self, path: str) -> str:
        return "Check the path."

    @property
    def initial_last_modified(self) -> datetime | None:
        """When given, only new and changed files are read, and none older than this."""
        return self._since

    @initial_last_modified.setter
    def initial_last_modified(self, given: str | datetime | None) -> None:
        self._since = starting_time(given)

    def chunk(self, working_dir: str) -> list[Any]:
        try:
            for _ in range(_ATTEMPTS):
                try:
                    slots = [self._select(path, working_dir) for path in self._paths]
                except ChangedMeanwhile as change:
                    changed = [str(change)]
                    continue
                files = [file for slot in slots for file in slot]
                staging = Staging(Path(working_dir).absolute())
                try:
                    staged = self._stage(slots, staging)
                except (SourceError, OSError):
                    if not (changed := self._changed(files)):
                        raise
                else:
                    if not (changed := self._changed(files)):
                        break
            else:
                raise SourceError(
                    f"{listed(changed)} changed while being read. Trigger again once the program "
                    "that writes there has finished."
                )
        except OSError as error:
            raise SourceError(
                f"Cannot read {str(error.filename or self._describe())!r}: {first_line(error)}. "
                "Put that right, and trigger again."
            ) from None

        staged = self._keep_types(staged, staging)
        self._report([path for slot in staged for path in slot], staging)
        notices = list(dict.fromkeys(staging.notices))
        for sentence in notices[:_MOST_NOTICES]:
            self._context.notice(sentence)
        if left := len(notices[_MOST_NOTICES:]):
            self._context.notice(f"{left:,} more notices about {self._describe()} are not shown.")
        self._record(slots)
        return [
            slot if has_wildcard(path) else next(iter(slot), None)
            for path, slot in zip(self._paths, staged, strict=True)
        ]

    def _report(self, paths: list[Path], staging: Staging) -> None:
        if paths:
            rows, size = sum(map(staging.rows_in, paths)), sum(p.stat().st_size for p in paths)
            self._context.report(chunks=len(paths), rows=rows, bytes=size)

    def _count_staged(self, path: str | Path) -> None:
        """`chunk` has reported its files, whose rows it need not count again."""

    @property
    def _incremental(self) -> bool:
        return self._since is not None or self._context.feeds_append

    def _select(self, path: str, working_dir: str) -> list[_Fetched]:
        """The files to read for one slot, oldest first."""
        entries = sorted(self._list(path), key=lambda entry: (entry.modified, entry.path))
        wildcard = has_wildcard(path)
        if not entries and not (wildcard and self._incremental):
            problem = "No file matches" if wildcard else "There is no file"
            raise SourceError(f"{problem} {self._label(path)!r}. {self._explain_absence(path)}")

        loads: dict[str, list[LoadedFile]] = {}
        for load in self._context.loaded_before if self._incremental else ():
            # An append table holds every earlier content. Any other table holds only the last.
            if self._context.feeds_append:
                loads.setdefault(load.path, []).append(load)
            else:
                loads[load.path] = [load]

        def loads_of(entry: Entry) -> list[LoadedFile]:
            return loads.get(self._identity(entry.path), []) if loads else []

        wanted = []
        for entry in entries:
            earlier = loads_of(entry)
            if not earlier and self._since and entry.modified < self._since.timestamp():
                continue
            if not any(load.stamp == entry.stamp for load in earlier):
                wanted.append(entry)

        selected, rewritten = [], []
        for entry, local in zip(wanted, self._fetch_all(wanted, working_dir), strict=True):
            file, earlier = _Fetched(entry, local), loads_of(entry)
            if any(load.digest == file.digest for load in earlier):
                continue
            if earlier and wildcard and self._context.feeds_append:
                rewritten.append(self._label(entry.path))
            selected.append(file)
        if rewritten:
            raise SourceError(
                f"{listed(rewritten)} changed after loading, and loading again would append the "
                "same rows twice. Put the earlier content back and save new rows under a new "
                "name, or trigger with reset=True to reload every file."
            )
        return selected

    def _stage(self, slots: list[list[_Fetched]], staging: Staging) -> list[list[Path]]:
        files = [file for slot in slots for file in slot]
        total, done = len(files), 0

        def advance(name: str) -> None:
            nonlocal done
            done = min(done + 1, total)
            self.progress(done, total, name)

        inputs = [[self._input(file) for file in slot] for slot in slots]

        def hash_all() -> list[str]:
            pairs = zip(files, chain.from_iterable(inputs), strict=True)
            return [file.digest for file, given in pairs if given.read_blocks is None]

        self.progress(0, total)
        if sum(file.entry.size for file in files) < _HASH_ASIDE_FROM:
            hash_all()
            return [read_files(slot, staging, advance) for slot in inputs]
        with ThreadPoolExecutor(1) as aside:
            hashing = aside.submit(hash_all)
            staged = [read_files(slot, staging, advance) for slot in inputs]
            hashing.result()
        return staged

    def _input(self, file: _Fetched) -> InputFile:
        name = self._label(file.entry.path)
        format = format_of(name, self.format)
        # The CSV reader starts with a pass over the whole file, which can also serve the hash.
        large_csv = file.entry.size >= _HASH_ASIDE_FROM and isinstance(format, CSVFormat)
        shared = large_csv and compression_in(file.local) is None
        return InputFile(name, file.local, format, file.hashed_blocks if shared else None)

    def _keep_types(self, slots: list[list[Path]], staging: Staging) -> list[list[Path]]:
        earlier = self.initial_values.get(_TYPES, {})
        kept = [keep_types(slot, earlier.get(str(n), {}), staging) for n, slot in enumerate(slots)]
        self.initial_values[_TYPES] = {str(n): types for n, (_, types) in enumerate(kept)}
        return [paths for paths, _ in kept]

    def _changed(self, files: list[_Fetched]) -> list[str]:
        """The files that are no longer as they were listed. A download is a copy, and cannot be."""
        return [
            self._label(file.entry.path)
            for file in files
            if self._has_changed(file.entry)
            or (not file.entry.settled and file.digest != _digest(file.local))
        ]

    def _has_changed(self, entry: Entry) -> bool:
        """Override this if `_fetch` gives the file itself, which another program may write to."""
        return False

    def _record(self, slots: list[list[_Fetched]]) -> None:
        self._context.digests = [file.digest for slot in slots for file in slot]
        contents = [sorted(file.digest for file in slot) for slot in slots]
        self._context.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(contents).encode())
        if not self._incremental:
            return
        self._context.loaded_now.extend(
            LoadedFile(
                self._identity(f.entry.path), f.digest, f.entry.stamp if f.entry.settled else ""
            )
            for slot in slots
            for f in slot
        )
        if self._context.feeds_append and any(slots):
            for path, slot in zip(self._paths, slots, strict=True):
                if not slot and not has_wildcard(path):
                    self._context.notice(
                        f"{self._label(path)} was loaded before, so the function got None for it. "
                        "To look things up in a file, publish it as a table of its own."
                    )

    def _check_modes(self, modes: list[str]) -> None:
        if len(self._paths) > 1 and "append" in modes and set(modes) != {"append"}:
            raise SourceConfigurationError(
                "Files that feed an append table load only once, which would leave this "
                "publisher's other tables out of date. Give those a publisher of their own."
            )


def starting_time(given: str | datetime | None) -> datetime | None:
    """The value of `initial_last_modified`."""
    try:
        since = datetime.fromisoformat(given) if isinstance(given, str) else given
        valid = since is None or since.utcoffset() is not None
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise SourceConfigurationError(
            f"initial_last_modified is {given!r}. Give a time with its zone, such as "
            "'2025-01-31T00:00:00Z'."
        )
    return since


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()
