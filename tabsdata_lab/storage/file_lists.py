"""Changing which files hold the rows of versions and contributions, outside any commit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tabsdata_lab.storage import contributions, schema, versions
from tabsdata_lab.storage.records import Part

_version, _entry = schema.versions.c, schema.contributions.c


class FileList(NamedTuple):
    """That of a version or, if it has a `position`, of a contribution that came with that version."""

    table: str
    number: int
    commit: int
    parts: tuple[Part, ...]
    position: int | None = None

    def starts_with(self, prefix: Sequence[Part]) -> bool:
        return _names(self.parts[: len(prefix)]) == _names(prefix)


def _names(parts: Sequence[Part]) -> list[tuple[str, bool]]:
    return [(part.digest, part.is_index) for part in parts]


def listing(db: sa.Connection, digest: str) -> list[FileList]:
    """Those that have this file. The database finds them, so that a long history costs little."""
    if (id := db.scalar(sa.select(schema.parts.c.id).filter_by(digest=digest))) is None:
        return []
    found = (*_of_versions(db, id), *_of_contributions(db, digest))
    return [each for each in found if any(part.digest == digest for part in each.parts)]


def _of_versions(db: sa.Connection, id: int) -> Iterator[FileList]:
    query = sa.select(_version.table, _version.number, _version.commit, _version.parts)
    rows = db.execute(query.where(sa.cast(_version.parts, sa.Text).contains(str(id)))).all()
    lists = versions.parts_of(db, [row.parts for row in rows])
    for (table, number, commit, _), parts in zip(rows, lists, strict=True):
        yield FileList(table, number, commit, parts)


def _of_contributions(db: sa.Connection, digest: str) -> Iterator[FileList]:
    query = sa.select(schema.contributions).where(sa.cast(_entry.parts, sa.Text).contains(digest))
    for row in db.execute(query).all():
        parts = contributions.parts_from_json(row.parts)
        yield FileList(row.place, row.version, row.since, parts, row.position)


def starting_with(db: sa.Connection, prefix: Sequence[Part]) -> list[FileList]:
    return [each for each in listing(db, prefix[-1].digest) if each.starts_with(prefix)]


def replace_prefix(db: sa.Connection, old: Sequence[Part], new: Sequence[Part]) -> None:
    """In every list that starts with the files `old`. The `new` ones must have been published.

    Later indexes select by position, so both must make the same number of rows.
    """
    assert sum(part.rows for part in old) == sum(part.rows for part in new)
    found = starting_with(db, old)
    save(db, [each._replace(parts=(*new, *each.parts[len(old) :])) for each in found])


def save(db: sa.Connection, lists: Sequence[FileList]) -> None:
    """Store each one's `parts`, which must have been published. No count of rows changes."""
    ids = versions.part_ids(db, (part for each in lists for part in each.parts))
    for table, number, commit, parts, position in lists:
        if position is None:
            update = schema.versions.update().filter_by(table=table, number=number)
            db.execute(update.values(parts=versions.listed(parts, ids)))
        else:
            key = {"place": table, "position": position, "since": commit}
            update = schema.contributions.update().filter_by(**key)
            db.execute(update.values(parts=contributions.parts_to_json(parts)))
