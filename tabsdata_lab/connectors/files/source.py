"""The base of every source of files: which to read, and proof that they held still."""

from __future__ import annotations

import json
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from tabsdata_lab.connectors.files.empty_columns import keep_types
from tabsdata_lab.connectors.files.errors import first_line, listed
from tabsdata_lab.connectors.files.fetched import ChangedMeanwhile, Entry, Fetched, hash_and_read
from tabsdata_lab.connectors.files.formats import FileFormat
from tabsdata_lab.connectors.files.incremental import Loads, starting_time
from tabsdata_lab.connectors.files.partitions import folder_values
from tabsdata_lab.connectors.files.paths import FilePaths, PathArgument, has_wildcard
from tabsdata_lab.connectors.files.staging import Staging
from tabsdata_lab.connectors.source import SourcePlugin
from tabsdata_lab.exceptions import SourceConfigurationError, SourceError

_ATTEMPTS = 3
_MOST_NOTICES = 100
_TYPES = "column_types"  # in the saved state, for each slot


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

    def _has_changed(self, entry: Entry) -> bool:
        """Override this if `_fetch` gives the file itself, which another program may write to."""
        return False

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
        loads = Loads(self._context, self._since, self._identity)
        slots, staged, staging = self._read_steady(loads, working_dir)
        staged = self._keep_types(staged, staging)
        self._report([path for slot in staged for path in slot], staging)
        self._record(slots, loads)
        return [
            slot if has_wildcard(path) else next(iter(slot), None)
            for path, slot in zip(self._paths, staged, strict=True)
        ]

    def _read_steady(
        self, loads: Loads, working_dir: str
    ) -> tuple[list[list[Fetched]], list[list[Path]], Staging]:
        """The files of each slot and their Parquet, from an attempt in which none changed."""
        for _ in range(_ATTEMPTS):
            staging = Staging(Path(working_dir).absolute())
            try:
                slots = [self._select(path, loads, working_dir) for path in self._paths]
                try:
                    staged = hash_and_read(slots, self.format, staging, self.progress)
                except (SourceError, OSError):
                    self._check_unchanged(slots)  # half a file can look like any fault
                    raise
                self._check_unchanged(slots)
            except ChangedMeanwhile as change:
                changed = list(change.args)
            except OSError as error:
                raise SourceError(
                    f"Cannot read {str(error.filename or self._describe())!r}: "
                    f"{first_line(error)}. Put that right, and trigger again."
                ) from None
            else:
                return slots, staged, staging
        raise SourceError(
            f"{listed(changed)} changed while being read. Trigger again once the program that "
            "writes there has finished."
        )

    def _select(self, path: str, loads: Loads, working_dir: str) -> list[Fetched]:
        """The files to read for one slot, oldest first."""
        entries = sorted(self._list(path), key=lambda entry: (entry.modified, entry.path))
        wildcard = has_wildcard(path)
        if not entries and not (wildcard and loads.are_tracked):
            problem = "No file matches" if wildcard else "There is no file"
            raise SourceError(f"{problem} {self._label(path)!r}. {self._explain_absence(path)}")
        wanted = list(filter(loads.may_be_new, entries))
        pairs = zip(wanted, self._fetch_all(wanted, working_dir), strict=True)
        folders = folder_values(path, [entry.path for entry in entries]) if wildcard else {}
        files = [
            Fetched(entry, self._label(entry.path), local, folders.get(entry.path, ()))
            for entry, local in pairs
        ]
        return loads.new_among(files, wildcard)

    def _check_unchanged(self, slots: list[list[Fetched]]) -> None:
        if changed := [
            file.name
            for file in chain.from_iterable(slots)
            if self._has_changed(file.entry)
            or (not file.entry.settled and file.digest != file.digest_now())
        ]:
            raise ChangedMeanwhile(*changed)

    def _keep_types(self, slots: list[list[Path]], staging: Staging) -> list[list[Path]]:
        earlier = self.initial_values.get(_TYPES, {})
        kept = [keep_types(slot, earlier.get(str(n), {}), staging) for n, slot in enumerate(slots)]
        self.initial_values[_TYPES] = {str(n): types for n, (_, types) in enumerate(kept)}
        return [paths for paths, _ in kept]

    def _report(self, paths: list[Path], staging: Staging) -> None:
        if paths:
            rows, size = sum(map(staging.rows_in, paths)), sum(p.stat().st_size for p in paths)
            self._context.report(chunks=len(paths), rows=rows, bytes=size)
        notices = list(dict.fromkeys(staging.notices))
        for sentence in notices[:_MOST_NOTICES]:
            self._context.notice(sentence)
        if left := len(notices[_MOST_NOTICES:]):
            self._context.notice(f"{left:,} more notices about {self._describe()} are not shown.")

    def _count_staged(self, path: str | Path) -> None:
        """`chunk` has reported its files, whose rows it need not count again."""

    def _record(self, slots: list[list[Fetched]], loads: Loads) -> None:
        files = list(chain.from_iterable(slots))
        self._context.digests = [file.digest for file in files]
        contents = [sorted(file.content() for file in slot) for slot in slots]
        self._context.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(contents).encode())
        loads.record(files)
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
