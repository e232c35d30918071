"""Each function's checkpoints, the files that it has loaded, and its pending runs."""

from __future__ import annotations

import uuid
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from tabsdata_lab.storage.catalog import KEYS, insert, rows_for
from tabsdata_lab.storage.records import Checkpoint, PendingRun, Watermarks
from tabsdata_lab.storage.schema import functions, loaded_files, memories, once_owed, owed
from tabsdata_lab.storage.versions import LATEST

File = tuple[str, str, str]  # path, digest and stamp

_earlier = memories.alias()
_commit_as_of = (
    sa.select(sa.func.max(_earlier.c.commit))
    .where(_earlier.c.function == functions.c.name, _earlier.c.commit <= sa.bindparam("as_of"))
    .scalar_subquery()
)
_CHECKPOINTS = (
    sa.select(memories)
    .select_from(functions)
    .join(
        memories, (memories.c.function == functions.c.name) & (memories.c.commit == _commit_as_of)
    )
    .where(functions.c.name.in_(KEYS))
)
_OWED = sa.select(owed).order_by(owed.c.plan)
_DELETES = {
    table: table.delete().where(
        table.c.function == sa.bindparam("name"), table.c.plan == sa.bindparam("origin")
    )
    for table in (owed, once_owed)
}
_file = loaded_files.c


def load(db: sa.Connection, names: Iterable[str], as_of: int = LATEST) -> dict[str, Checkpoint]:
    return {
        name: Checkpoint.from_json(data, commit)
        for name, commit, data in rows_for(db, _CHECKPOINTS, names, as_of=as_of)
    }


def save(db: sa.Connection, commit: int, latest: dict[str, Checkpoint]) -> None:
    rows = [
        {"function": name, "commit": commit, "memory": checkpoint.to_json()}
        for name, checkpoint in latest.items()
    ]
    insert(db, memories, rows)


def delete(db: sa.Connection, name: str) -> None:
    db.execute(memories.delete().where(memories.c.function == name))


def inherit(db: sa.Connection, successor: str, previous: str, *, with_state: bool) -> None:
    """Give a function another's checkpoints and pending runs."""
    delete(db, successor)
    past = db.execute(sa.select(memories).where(memories.c.function == previous))
    dropped = {} if with_state else {"state": None}
    rows = [
        {"function": successor, "commit": row.commit, "memory": row.memory | dropped}
        for row in past
    ]
    insert(db, memories, rows)
    entries = pending_runs(db)
    drop_pending(db, [entry for entry in entries if entry.function == successor])
    add_pending(
        db, [replace(entry, function=successor) for entry in entries if entry.function == previous]
    )


def files_loaded(db: sa.Connection, checkpoint: Checkpoint) -> list[File]:
    if not checkpoint.files:
        return []
    query = (
        sa.select(_file.path, _file.digest, _file.stamp)
        .where(_file.list == checkpoint.file_list, _file.position < checkpoint.files)
        .order_by(_file.position)
    )
    return [(path, digest, stamp) for path, digest, stamp in db.execute(query)]


def add_files(db: sa.Connection, checkpoint: Checkpoint, files: Sequence[File]) -> Checkpoint:
    """The checkpoint with more files loaded. Checkpoints share a list, so each costs only its own files."""
    last = db.scalar(
        sa.select(sa.func.max(_file.position)).where(_file.list == checkpoint.file_list)
    )
    name, start = checkpoint.file_list, checkpoint.files
    if last != start - 1:
        # The list is new, or a restore went back along it.
        name, start, files = uuid.uuid4().hex, 0, [*files_loaded(db, checkpoint), *files]
    rows = [
        {"list": name, "position": position, "path": path, "digest": digest, "stamp": stamp}
        for position, (path, digest, stamp, *_) in enumerate(files, start)
    ]
    insert(db, loaded_files, rows)
    return replace(checkpoint, file_list=name, files=start + len(files))


def pending_runs(db: sa.Connection) -> list[PendingRun]:
    """Oldest first. Nearly always there is none."""
    return [PendingRun(*row) for row in db.execute(_OWED)]


def add_pending(db: sa.Connection, entries: list[PendingRun]) -> None:
    insert(db, owed, [vars(entry) for entry in entries])


def settle(
    db: sa.Connection, entries: list[PendingRun], commit: int, done: Container[str] = ()
) -> None:
    """End these entries. The functions in `done` have run on theirs."""
    _delete(db, owed, entries)
    ended = [vars(entry) | {"until": commit, "done": entry.function in done} for entry in entries]
    insert(db, once_owed, ended)


def drop_pending(db: sa.Connection, entries: list[PendingRun]) -> None:
    """Drop these entries for good, so that not even a restore brings them back."""
    _delete(db, owed, entries)
    _delete(db, once_owed, entries)


def _delete(db: sa.Connection, table: sa.Table, entries: list[PendingRun]) -> None:
    if entries:
        keys = [{"name": entry.function, "origin": entry.plan} for entry in entries]
        db.execute(_DELETES[table], keys)


def pending_as_of(db: sa.Connection, commit: int) -> list[PendingRun]:
    spanning = (once_owed.c.since <= commit) & (once_owed.c.until > commit)
    ended = db.execute(sa.select(*(once_owed.c[name] for name in owed.c.keys())).where(spanning))  # noqa: SIM118
    return [
        *(PendingRun(*row) for row in ended),
        *(e for e in pending_runs(db) if e.since <= commit),
    ]


def done_since(db: sa.Connection, commit: int) -> list[tuple[str, Watermarks]]:
    """Each function that has since run on a batch that it was owed, with that batch."""
    query = sa.select(once_owed.c.function, once_owed.c.stem)
    return [
        (name, stem)
        for name, stem in db.execute(query.where(once_owed.c.done, once_owed.c.until > commit))
    ]
