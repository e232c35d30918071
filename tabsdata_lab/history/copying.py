"""Copying a lab, with its history, to any other storage and catalog."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tabsdata_lab.exceptions import Conflict, StorageError
from tabsdata_lab.execution.planning.kept import Kept
from tabsdata_lab.execution.slots import files_of
from tabsdata_lab.history.vacuuming import size_text
from tabsdata_lab.storage import plans, schema, versions
from tabsdata_lab.storage.folder import PARTS, STAGING, Damage, part_path
from tabsdata_lab.storage.objects import in_parallel
from tabsdata_lab.storage.store import Store

_TRIES = 5
_ROWS_AT_ONCE = 1_000
_TABLES = [table for table in schema.metadata.sorted_tables if table is not schema.lab]


@dataclass(frozen=True, repr=False)
class Copied:
    """The copy has so many `versions`. It lacked so many `files`, of so many `bytes`."""

    versions: int
    files: int
    bytes: int

    def __repr__(self) -> str:
        return (
            f"The copy has {self.versions:,} version(s); {self.files:,} new file(s) were written "
            f"({size_text(self.bytes)}). Its functions and credentials need this lab's key."
        )


def copy(source: Store, target: Store) -> Copied:
    """The copy is the lab at one moment, and appears in one transaction. Plans go on meanwhile."""
    with source.catalog.read() as db, target.catalog.read() as there:
        _check_replaceable(db, there, target)
        known = _parts(db)
    mover = _Mover(source, target)
    # Most files go first, so that the catalog is not held for as long as they take.
    mover.move(known, needed=False)
    for tries_left in reversed(range(_TRIES)):
        try:
            with source.catalog.read() as db:
                _move_open_plans(db, mover)
                mover.move(_parts(db))
                count = _replace_catalog(db, source, target)
            return Copied(count, len(mover.moved), sum(mover.moved.values()))
        except Damage as damage:
            # A plan that ended, or a vacuum, may have removed it rightly.
            if not tries_left:
                raise StorageError(f"The lab was not copied: {damage}") from None
    raise AssertionError


class _Mover:
    def __init__(self, source: Store, target: Store) -> None:
        self._source, self._target = source.folder, target.folder
        self._there = {*target.folder.sizes(PARTS), *target.folder.sizes(STAGING)}
        self.moved: dict[str, int] = {}

    def move(self, paths: Iterable[str], *, needed: bool = True) -> None:
        def move(path: str) -> None:
            try:
                with self._source.checked(path) as file:
                    self._target.adopt(path, file)
                    self.moved[path] = file.stat().st_size
            except Damage:
                if needed:
                    raise

        try:
            in_parallel(move, set(paths) - self._there - self.moved.keys())
        except OSError as error:
            raise StorageError(
                f"The lab was not copied to {self._target.label} ({error.strerror}). Check that "
                "there is space and that you may write there. The next try goes on from here."
            ) from None


def _parts(db: sa.Connection) -> list[str]:
    used = {part for row in versions.live_versions(db) for part in row.parts}
    return [part_path(row.digest) for id, row in versions.all_parts(db).items() if id in used]


def _move_open_plans(db: sa.Connection, mover: _Mover) -> None:
    """With their files, failed plans can be recovered in the copy, and previews committed."""
    for plan in plans.open_plans(db):
        kept = Kept.from_json(plans.kept(db, plan.id))
        mover.move(path for read in kept.reads.values() for path in read.paths())
        mover.move(part.path for part in kept.parts())
        given = [path for run in plans.runs_of(db, plan.id) for path in files_of(run.arguments)]
        mover.move(given, needed=False)


def _extent(db: sa.Connection) -> dict[str, Any]:
    """Whatever is done in a lab changes this."""
    counts = {t.name: db.scalar(sa.select(sa.func.count()).select_from(t)) for t in _TABLES}
    extent = {name: count for name, count in counts.items() if count and name != "runs"}
    return extent and extent | {"revision": db.scalar(sa.select(schema.lab.c.revision))}


def _check_replaceable(db: sa.Connection, there: sa.Connection, target: Store) -> None:
    ours, theirs = (each.execute(sa.select(schema.lab)).one() for each in (db, there))
    extent = _extent(there)
    if ours.place == theirs.place:
        problem = "is this very lab"
    elif not extent:
        return
    elif ours.id != theirs.id:
        problem = "holds another lab"
    elif extent != theirs.copied or plans.last_id(there) > plans.last_id(db):
        problem = "has work of its own, which this lab lacks"
    else:
        return
    raise Conflict(f"{target.catalog.label} {problem}, so nothing was copied. Choose a new place.")


def _replace_catalog(db: sa.Connection, source: Store, target: Store) -> int:
    with target.catalog.write() as there:
        _check_replaceable(db, there, target)
        for table in _TABLES:
            there.execute(table.delete())
            # A function's payload can be large.
            step = 1 if table is schema.function_versions else _ROWS_AT_ONCE
            found = db.execute(sa.select(table).execution_options(yield_per=step))
            for batch in found.mappings().partitions():
                rows = [dict(row) for row in batch]
                for row in rows if table is schema.functions else ():
                    row["folder"] = target.portable(Path(source.resolved(row["folder"])))
                there.execute(table.insert(), rows)
        lab = db.execute(sa.select(schema.lab.c.id, schema.lab.c.revision)).one()
        there.execute(schema.lab.update(), lab._asdict())
        there.execute(schema.lab.update(), {"copied": _extent(there)})
        return len(versions.live_versions(there))
