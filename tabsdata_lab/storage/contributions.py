"""The contributions to each table and destination, as of any commit."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tabsdata_lab.storage.catalog import insert
from tabsdata_lab.storage.folder import part_path
from tabsdata_lab.storage.records import (
    LAST_POSITION,
    Consumed,
    Content,
    Contribution,
    Part,
    replace,
)
from tabsdata_lab.storage.schema import contributions
from tabsdata_lab.storage.versions import LATEST

_row = contributions.c
_COLUMNS = ("position", "batch", "version", "identity", "removed")
_BLANK = Contribution(-1, -1, -1, "?")
_DEFAULTS = vars(_BLANK)
# For the fields that JSON does not give back as they were.
_READERS: dict[str, Callable[[Any], Any]] = {
    "published": tuple,
    "key": tuple,
    "content": lambda content: Content(*content),  # from format 1, it has only a fingerprint
    "files": lambda files: tuple(map(tuple, files)),
    "changes": lambda changes: {table: Consumed(*each) for table, each in changes.items()},
}

_as_of: Any = sa.bindparam("as_of")
_of_place = _row.place == sa.bindparam("name")
_holds = _of_place & (_row.since <= _as_of) & (_row.until > _as_of)
_SELECT = sa.select(*(_row[name] for name in _COLUMNS), _row.parts, _row.record)
_NEWEST = _SELECT.where(_holds).order_by(_row.position.desc()).limit(sa.bindparam("most"))
_BETWEEN = _NEWEST.where(_row.position.between(sa.bindparam("low"), sa.bindparam("high")))
_WITH_IDENTITY = _NEWEST.where(_row.identity == sa.bindparam("wanted"))
_CHANGED = sa.select(_row.position).where(_holds, _row.version > sa.bindparam("seen"))
_is_current = _of_place & (_row.until == LATEST)
_CLEAR = contributions.update().where(_is_current)
_END = _CLEAR.where(_row.position == sa.bindparam("at"))


class Held(NamedTuple):
    """A contribution's position, and the commits between which it holds."""

    position: int
    since: int
    until: int


def between(
    db: sa.Connection,
    place: str,
    as_of: int = LATEST - 1,
    low: int = 0,
    high: int = LAST_POSITION,
    most: int = LATEST,
) -> list[Contribution]:
    """At `most` the last so many, oldest first."""
    given = {"name": place, "as_of": as_of, "low": low, "high": high, "most": most}
    return [_built(row) for row in reversed(db.execute(_BETWEEN, given).all())]


def numbered(db: sa.Connection, place: str, numbers: Container[int] | None) -> list[Contribution]:
    """The current ones with these batch numbers, or all, oldest first."""
    query = sa.select(_row.batch, _row.position).where(_row.place == place, _row.until == LATEST)
    found = sorted(at for batch, at in db.execute(query) if numbers is None or batch in numbers)
    entries = between(db, place, low=found[0], high=found[-1]) if found else []
    return [entry for entry in entries if numbers is None or entry.batch in numbers]


def ever(db: sa.Connection, place: str) -> dict[Held, Contribution]:
    """With those that only a restore can bring back."""
    rows = db.execute(_SELECT.add_columns(_row.since, _row.until).where(_row.place == place))
    return {Held(row.position, row.since, row.until): _built(row[:-2]) for row in rows}


def last_with(db: sa.Connection, place: str, as_of: int, identity: str) -> Contribution | None:
    given = {"name": place, "as_of": as_of, "wanted": identity, "most": 1}
    row = db.execute(_WITH_IDENTITY, given).first()
    return _built(row) if row else None


def changed_since(db: sa.Connection, place: str, as_of: int, version: int) -> list[int]:
    """Their positions."""
    return list(db.scalars(_CHANGED, {"name": place, "as_of": as_of, "seen": version}))


def last_commit(db: sa.Connection, place: str) -> int:
    return db.scalar(sa.select(sa.func.max(_row.since)).where(_row.place == place)) or 0


def parts_to_json(parts: Iterable[Part]) -> list[Any]:
    return [part[1 : 4 + part.is_index] for part in parts]


def parts_from_json(stored: list[Any]) -> tuple[Part, ...]:
    return tuple(Part(part_path(part[0]), *part) for part in stored)


def _built(row: Any) -> Contribution:
    position, batch, version, identity, removed, parts, record = row
    record |= {name: read(record[name]) for name, read in _READERS.items() if name in record}
    return replace(
        _BLANK,
        position=position,
        batch=batch,
        version=version,
        identity=identity,
        removed=removed,
        parts=parts_from_json(parts) if parts else (),
        **record,
    )


def _stored(place: str, since: int, entry: Contribution) -> dict[str, Any]:
    fields = dict(vars(entry))
    row = {name: fields.pop(name) for name in _COLUMNS}
    row["parts"] = parts_to_json(fields.pop("parts"))
    row["record"] = {name: value for name, value in fields.items() if value != _DEFAULTS[name]}
    return row | {"place": place, "since": since, "until": LATEST}


def save(
    db: sa.Connection,
    commit: int,
    written: Iterable[tuple[str, Contribution]],
    replaced: Iterable[tuple[str, int]] = (),
    cleared: Iterable[str] = (),
) -> None:
    """First end all contributions of the `cleared` places, and those at the `replaced` positions."""
    if rows := [{"name": place, "until": commit} for place in cleared]:
        db.execute(_CLEAR, rows)
    if rows := [{"name": place, "at": at, "until": commit} for place, at in replaced]:
        db.execute(_END, rows)
    insert(db, contributions, [_stored(place, commit, entry) for place, entry in written])


def amend(db: sa.Connection, place: str, entry: Contribution) -> None:
    """Outside any commit. A new one holds from the beginning, so that no restore undoes it."""
    same = (_row.place == place) & (_row.position == entry.position)
    since = db.scalar(sa.select(_row.since).where(same, _row.until == LATEST)) or 0
    db.execute(contributions.delete().where(same, _row.since == since))
    insert(db, contributions, [_stored(place, since, entry)])


def restore(db: sa.Connection, place: str, target: int, commit: int) -> None:
    """Make those of the commit `target` current again."""
    own = _row.place == place
    ended = sa.select(contributions).where(
        own, _row.since <= target, _row.until > target, _row.until != LATEST
    )
    again = [{**row, "since": commit, "until": LATEST} for row in db.execute(ended).mappings()]
    newer = (_row.until == LATEST) & (
        (_row.since > target) | _row.position.in_(ended.with_only_columns(_row.position))
    )
    db.execute(contributions.update().where(own, newer).values(until=commit))
    insert(db, contributions, again)


def delete(db: sa.Connection, place: str) -> None:
    db.execute(contributions.delete().where(_row.place == place))


def remove_parts(
    db: sa.Connection, versions: Mapping[str, Container[int]], needed: set[str]
) -> dict[str, list[int]]:
    """Let go of the parts of those whose version is not among `versions`, unless all of them are
    `needed` anyway. Returns the numbers of the current ones, by table."""
    query = sa.select(
        _row.place, _row.position, _row.batch, _row.since, _row.until, _row.version, _row.parts
    )
    rows = [row for row in db.execute(query.where(~_row.removed)) if row.parts]
    kept = [row for row in rows if row.version in versions.get(row.place, ())]
    needed = needed.union(digest for row in kept for digest, *_ in row.parts)
    lost: dict[str, list[int]] = {}
    for row in rows:
        if not needed.issuperset(digest for digest, *_ in row.parts):
            key = {"place": row.place, "position": row.position, "since": row.since}
            update = contributions.update().filter_by(**key).values(removed=True, parts=[])
            db.execute(update)
            if row.until == LATEST:
                lost.setdefault(row.place, []).append(row.batch)
    return {place: sorted(numbers) for place, numbers in lost.items()}
