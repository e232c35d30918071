"""How far each function's schedule has been followed."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tabsdata_lab.resources.cron import Fields
from tabsdata_lab.storage.catalog import insert
from tabsdata_lab.storage.records import now
from tabsdata_lab.storage.schema import plans, runs, schedules

_row = schedules.c
_ALL = sa.select(schedules).order_by(_row.function)


def all_of(db: sa.Connection) -> list[Any]:
    return list(db.execute(_ALL))


def follow(db: sa.Connection, function: str, cron: Fields | None) -> None:
    """A new or changed schedule starts now, and so has missed nothing."""
    known = db.scalar(sa.select(_row.cron).where(_row.function == function))
    if known == (cron and list(cron)):
        return
    db.execute(schedules.delete().where(_row.function == function))
    if cron:
        insert(db, schedules, [{"function": function, "cron": cron, "tick": now(), "missed": 0}])


def advance(db: sa.Connection, seen: Any, tick: datetime, **misses: Any) -> bool:
    """Move on from a row as it was read. False if someone else has done so first."""
    unchanged = (_row.function == seen.function) & (_row.tick == seen.tick)
    return bool(db.execute(schedules.update().where(unchanged), {"tick": tick, **misses}).rowcount)


def last_plan(db: sa.Connection, function: str) -> Any:
    """The `id` and `status` of the newest plan that its schedule started, or None."""
    query = (
        sa.select(plans.c.id, plans.c.status, plans.c.named)
        .join(runs, runs.c.plan == plans.c.id)
        .where(runs.c.function == function, plans.c.kind == "schedule")
        .order_by(runs.c.plan.desc())
    )
    with db.execute(query) as found:
        return next((row for row in found if row.named == [function]), None)
