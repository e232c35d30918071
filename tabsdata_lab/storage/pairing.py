"""Holding a storage and its catalog together, where they are kept apart.

A second catalog would take the first one's files for garbage. So the storage has a marker, which
names its catalog, and the last plan that used it, by which a duplicate of that catalog is told.
"""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa

from tabsdata_lab.exceptions import StorageError
from tabsdata_lab.storage import schema
from tabsdata_lab.storage.catalog import Catalog
from tabsdata_lab.storage.folder import CATALOG, PARTS, STAGING, Folder
from tabsdata_lab.storage.plans import PlanRecord
from tabsdata_lab.storage.records import to_microseconds

MARKER = "tabsdata-lab.json"
LAST_PLAN = "last-plan.json"


def pair(catalog: Catalog, folder: Folder) -> None:
    """Check that they belong together, or make it so if both are new."""
    marker = _read(folder, MARKER)
    if marker is None or catalog.holds_lab():
        catalog.upgrade()
        with catalog.read() if marker else catalog.write() as db:
            place = db.scalar(sa.select(schema.lab.c.place))
            marker = marker or _read(folder, MARKER) or _claim(db, catalog, folder, place)
        if marker == place:
            return
    raise StorageError(
        f"{folder.label} belongs to another catalog than {catalog.label}. Give the catalog that "
        "it was made with, or an empty place as storage."
    )


def _claim(db: sa.Connection, catalog: Catalog, folder: Folder, place: Any) -> Any:
    if db.scalar(sa.select(sa.func.count()).select_from(schema.plans)):
        raise StorageError(
            f"{folder.label} has no {MARKER}, so it is not the storage of {catalog.label}. Give the "
            f"storage that the lab was made with. If it is this one, write {json.dumps(place)}, "
            "with the quotes, to that file."
        )
    if folder.sizes(PARTS) or folder.sizes(STAGING) or folder.read_note(CATALOG) is not None:
        return None
    folder.write_note(MARKER, json.dumps(place).encode())
    return place


def check_sole(db: sa.Connection, catalog: Catalog, folder: Folder) -> None:
    if last := _read(folder, LAST_PLAN):
        started = sa.select(schema.plans.c.started_at).where(schema.plans.c.id == last[0])
        if (moment := db.scalar(started)) is None or to_microseconds(moment) != last[1]:
            raise StorageError(
                f"{folder.label} was last used by a plan that {catalog.label} does not know, so "
                "that catalog is a duplicate or an old backup, and must not change the storage. "
                f"Use the other one, or `tdlab copy`. If the other is gone, delete {LAST_PLAN} there."
            )


def note_plan(folder: Folder, plan: PlanRecord) -> None:
    folder.write_note(LAST_PLAN, json.dumps([plan.id, to_microseconds(plan.started_at)]).encode())


def _read(folder: Folder, name: str) -> Any:
    content = folder.read_note(name)
    try:
        return None if content is None else json.loads(content)
    except ValueError:
        raise StorageError(f"{folder.label}/{name} is damaged. Delete it, and try again.") from None
