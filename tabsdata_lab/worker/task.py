"""What passes between the engine and a worker: a task, its arguments and its result."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from tabsdata_lab.model.specs import Input, Output, Spec
from tabsdata_lab.query.limits import Limits
from tabsdata_lab.storage.folder import Folder
from tabsdata_lab.storage.records import Checkpoint, Columns, Part, Version
from tabsdata_lab.tableframe.frame import TableFrame, concat, scan, wrap

# None, a list of slots, or {"files": [paths in the lab]}, with "skip" for rows to leave out and
# "mixed" where the files' schemas differ.
Slot = Any

_MOST_PRELOADED, _LARGEST_PRELOADED = 128, 256 << 10


def files_of(slot: Slot) -> list[str]:
    if isinstance(slot, list):
        return [path for item in slot for path in files_of(item)]
    return slot["files"] if slot else []


def frames_of(slot: Slot, folder: Folder) -> Any:
    files = files_of(slot)
    sizes = map(os.path.getsize, map(folder.locate, files))
    preload = len(files) <= _MOST_PRELOADED and all(size <= _LARGEST_PRELOADED for size in sizes)
    return _frames_of(slot, folder, partial(scan, preload=preload))


def _frames_of(slot: Slot, folder: Folder, scan: Callable[[list[str]], TableFrame]) -> Any:
    if isinstance(slot, list):
        return [_frames_of(item, folder, scan) for item in slot]
    if slot is None:
        return None
    paths = [folder.locate(path) for path in slot["files"]]
    if slot.get("mixed"):
        return concat([scan([path]) for path in paths])
    return wrap(scan(paths).slice(slot["skip"])) if slot.get("skip") else scan(paths)


@dataclass(frozen=True)
class Argument:
    input: Input
    versions: tuple[Version | None, ...]
    skip: int = 0  # rows already consumed, for `@NEW`
    head: Version | None = None  # gives SQL the columns of a version that does not exist
    confined: bool = False  # SQL may open its files, and no others of the lab

    def slot(self) -> Slot:
        slots = [
            version and {"files": [part.path for part in version.parts], "skip": self.skip}
            for version in self.versions
        ]
        return slots if self.input.reference.is_many else slots[0]


@dataclass(frozen=True)
class Target:
    output: Output
    base: Version | None = None  # what an append or a merge builds on
    previous: Columns | None = None  # the columns of HEAD, to which schema changes are relative
    reset: bool = False
    # In a redo or a reset, HEAD has rows that must go even if the function returns None.
    version_to_undo: Version | None = None
    before: Version | None = None  # what it goes back to then; None for no rows


@dataclass
class SourceRead:
    """What a source gave, staged in the lab, so that it never has to be read a second time."""

    slots: list[Slot]
    state: Any = None
    fingerprint: str | None = None
    files: list[Any] = field(default_factory=list)  # newly loaded by an incremental file source
    notices: list[str] = field(default_factory=list)
    skips_when_empty: bool = False
    digests: list[str] = field(default_factory=list)  # of a file source's frames, in order

    # Added by the planner.
    connector_digest: str = ""
    plan: int = 0
    committed: int | None = None
    for_accumulator: bool = False
    replaceable: bool = False  # the next run would read the same again, or it was nothing new

    def repeats(self, memory: Checkpoint) -> bool:
        """Whether it has the content of the last batch. A newly loaded file is always new."""
        same = self.fingerprint is not None and self.fingerprint == memory.fingerprint
        return same and bool(self.paths()) and not (self.files and memory.files)

    @property
    def has_wildcard(self) -> bool:
        return self.fingerprint is not None and any(isinstance(slot, list) for slot in self.slots)

    def paths(self) -> list[str]:
        return files_of(self.slots)


@dataclass(frozen=True)
class Written:
    parts: tuple[Part, ...]
    columns: Columns


@dataclass(frozen=True)
class Result:
    written: dict[str, Written]  # a table that got None is left out
    state: Any = None
    notices: tuple[str, ...] = ()
    remark: str | None = None
    environment: dict[str, str] | None = None  # the versions of Python and of the libraries

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "written": {table: vars(new) for table, new in self.written.items()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Result:
        written = {
            table: Written(
                tuple(Part(*part) for part in new["parts"]), tuple(map(tuple, new["columns"]))
            )
            for table, new in data["written"].items()
        }
        notices = tuple(data["notices"])
        return cls(written, data["state"], notices, data["remark"], data.get("environment"))


@dataclass(frozen=True)
class Task:
    """Everything that one attempt needs. A worker never opens the catalog."""

    spec: Spec
    payload: bytes = field(repr=False)
    arguments: tuple[Argument, ...]
    targets: dict[str, Target]

    state: Any
    loaded_before: list[tuple[str, str, str]]
    source: SourceRead | None  # given when the source must not be read again
    only_reads_source: bool

    plan: int
    transaction: str
    run: str  # unique in the lab
    delivery: str
    triggered_at: datetime
    scheduled_at: datetime

    root: str
    staging: str  # relative to the root
    folder: str
    environment: dict[str, str] = field(repr=False)
    import_path: list[str] = field(repr=False)
    params: dict[str, str] = field(default_factory=dict)  # those that the plan sets, as text
    confirmed: bool = False
    limits: Limits | None = None  # for a developer's SQL, where no executor bounds it

    def versions(self) -> list[Version]:
        """Those that the run is given or builds on."""
        given = [version for argument in self.arguments for version in argument.versions]
        earlier = [each for to in self.targets.values() for each in (to.base, to.before)]
        return list(filter(None, [*given, *earlier]))

    def files(self) -> list[str]:
        """Every file that the run may read, by its path in the lab."""
        schema_sources = [a.head for a in self.arguments if self.spec.sql and not any(a.versions)]
        schema_sources += [to.version_to_undo for to in self.targets.values()]
        parts = [
            part
            for each in (*self.versions(), *filter(None, schema_sources))
            for part in each.parts
        ]
        source = self.source.paths() if self.source else []
        return list(dict.fromkeys([*(part.path for part in parts), *source]))
