"""Checking every part against the catalog."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.history.vacuuming import size_text
from tabsdata_lab.resources.names import short
from tabsdata_lab.storage import versions
from tabsdata_lab.storage.folder import part_path
from tabsdata_lab.storage.parquet import digest_of
from tabsdata_lab.storage.store import Store

MOST_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Verified:
    versions: int
    parts: int
    bytes: int

    def __repr__(self) -> str:
        return f"{self.versions:,} version(s) in {self.parts:,} part(s) are sound ({size_text(self.bytes)})."


def verify(store: Store) -> Verified:
    problems = store.catalog.integrity_problems()
    with store.catalog.read() as db:
        listed, parts = versions.live_versions(db), versions.all_parts(db)
    users: dict[int, list[str]] = {}
    for row in listed:
        name = f"{short(row.table)}@{row.number}"
        if (
            not parts.keys() >= set(row.parts)
            or sum(parts[id].rows for id in row.parts) != row.rows
        ):
            problems.append(f"The catalog's list of parts for {name} does not add up.")
        for id in parts.keys() & row.parts:
            users.setdefault(id, []).append(name)

    def damage(id: int) -> str | None:
        try:
            sound = digest_of(store.folder.locate(part_path(parts[id].digest))) == parts[id].digest
        except OSError:
            return "is missing"
        return None if sound else "has changed"

    with ThreadPoolExecutor() as threads:
        damaged = {
            id: what for id, what in zip(users, threads.map(damage, users), strict=True) if what
        }
    with store.catalog.read() as db:
        # A vacuum may have removed a part meanwhile, rightly.
        still_used = (
            {id for row in versions.live_versions(db) for id in row.parts} if damaged else set()
        )
    problems += [
        f"{part_path(parts[id].digest)} {damaged[id]}. It belongs to {_some(users[id])}."
        for id in sorted(damaged.keys() & still_used)
    ]
    if problems:
        raise StorageError(
            f"The lab in {store.folder.root} is damaged:\n  {_some(problems, chr(10) + '  ')}\n"
            "Put those files back from a backup. Publishing the same rows again also mends a part."
        )
    return Verified(len(listed), len(users), sum(parts[id].size for id in users))


def _some(items: list[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - MOST_SHOWN:,} more"] if len(items) > MOST_SHOWN else []
    return separator.join(items[:MOST_SHOWN] + more)
