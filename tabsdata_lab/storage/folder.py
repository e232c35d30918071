"""The files of a lab: committed parts, and what each plan has staged."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.resources.names import short
from tabsdata_lab.storage.parquet import digest_of, make_durable
from tabsdata_lab.storage.records import Part, Version
from tabsdata_lab.storage.stored import Stored

CATALOG = "catalog.db"
PARTS = "parts"
STAGING = "staging"
SCRATCH = "scratch"  # inside a plan's staging folder; never outlives the plan's process


def part_path(digest: str) -> str:
    return f"{PARTS}/{digest}.parquet"


def staging_path(number: int) -> str:
    return f"{STAGING}/{number}"


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name, which appears whole. Raises FileExistsError if it is taken."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        # FAT and some network shares have no hard links.
        if Path(target).exists():
            raise FileExistsError(target) from None
        _copy_over(source, target)


def _copy_over(source: str | Path, target: str | Path) -> None:
    draft = Path(f"{source}.copy")
    shutil.copyfile(source, draft)
    make_durable(draft)
    draft.replace(target)


def seal(path: str | Path, digest: str) -> None:
    """Set the microseconds of a part's modification time from its digest.

    Any later write breaks this seal, so a reader can trust a sealed part without hashing it.
    """
    with suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116
        second = stat.st_mtime_ns // 10**9 * 10**9
        os.utime(path, ns=(stat.st_atime_ns, second + _seal_of(digest)))


def _seal_of(digest: str) -> int:
    return (int(digest[:8], 16) % 999_999 + 1) * 1000


def _is_intact(path: str, part: Part) -> bool:
    stat = os.stat(path)  # noqa: PTH116
    return stat.st_size == part.size and (
        stat.st_mtime_ns % 10**9 == _seal_of(part.digest)
        or _has_digest(path, part.digest, stat.st_mtime_ns)
    )


@lru_cache(maxsize=16_384)  # for labs that cannot be sealed: read-only, or with coarse times
def _has_digest(path: str, digest: str, modified: int) -> bool:
    if digest_of(path) != digest:
        return False
    seal(path, digest)
    return True


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}{os.sep}"

    def prepare(self) -> None:
        """Make the folder of a new lab. An existing lab is left untouched."""
        if (self.root / CATALOG).exists():
            return
        try:
            for name in (PARTS, STAGING):
                (self.root / name).mkdir(parents=True, exist_ok=True)
            # Listed before the catalog is looked for again, as another process may be making it.
            if any((self.root / PARTS).iterdir()) and not (self.root / CATALOG).exists():
                raise StorageError(
                    f"{self.root} holds table data but no {CATALOG}. Put that file back from a "
                    "backup, or open another folder."
                )
            make_durable(self.root.parent)
        except OSError as error:
            raise StorageError(
                f"A lab cannot be made in {self.root} ({error.strerror}). Choose a folder that "
                "you may write in."
            ) from None

    def locate(self, relative: str) -> str:
        return self._prefix + relative

    def stored(self, version: Version, skip: int = 0) -> Stored:
        """A version as its readers need it, less its first `skip` rows."""
        parts = version.parts
        while len(parts) > 1 and skip >= parts[0].rows > 0:
            skip -= parts[0].rows
            parts = parts[1:]
        return Stored(
            short(version.table),
            version.number,
            tuple(self.locate(part.path) for part in parts),
            tuple(part.rows for part in parts),
            version.committed_at,
            skip,
        )

    def check_present(self, version: Version) -> None:
        """Catch a missing or altered file before it can be read as something else."""
        for part in version.parts:
            path = self.locate(part.path)
            try:
                problem = "" if _is_intact(path, part) else "has changed"
            except OSError:
                problem = "is missing"
            if problem:
                raise StorageError(
                    f"{short(version.table)}@{version.number} cannot be read: {path} {problem}. "
                    "Put it back from a backup; `verify` lists all the damage."
                )

    def flush(self, paths: Iterable[str]) -> None:
        for path in paths:
            make_durable(self.locate(path))

    def publish(self, staged: Iterable[Part]) -> None:
        """Give flushed parts their lasting names. Call it under the catalog's write lock, which
        is what keeps a vacuum from removing them before the commit names them."""
        for part in staged:
            source, target = self.locate(part.path), self.locate(part_path(part.digest))
            try:
                link_or_copy(source, target)
            except FileExistsError:
                if digest_of(target) != part.digest:
                    _copy_over(source, target)
        make_durable(self.locate(PARTS))

    def clear(self, relative: str) -> None:
        shutil.rmtree(self.locate(relative), ignore_errors=True)
