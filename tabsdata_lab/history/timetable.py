"""Each schedule with its next run, its last, and those that it missed."""

from __future__ import annotations

from typing import Any

import polars as pl
import sqlalchemy as sa

from tabsdata_lab.execution.scheduling import due
from tabsdata_lab.history.listings import MOMENT
from tabsdata_lab.resources.cron import CronTrigger
from tabsdata_lab.resources.names import short
from tabsdata_lab.storage import schedules
from tabsdata_lab.storage.records import now

_COLUMNS: dict[str, Any] = {
    "function": pl.String,
    "schedule": pl.String,
    "next_at": MOMENT,
    "last_plan": pl.Int64,
    "last_status": pl.String,
    "missed": pl.Int64,
    "last_missed": MOMENT,
    "why_missed": pl.String,
}


def timetable(db: sa.Connection) -> pl.DataFrame:
    """A `next_at` in the past waits for a server."""
    rows, moment = [], now()
    for row in schedules.all_of(db):
        cron, waiting = CronTrigger(*row.cron), due(row, moment)
        coming = next(cron.ticks_after(max(moment, row.tick)), None)
        last = schedules.last_plan(db, row.function)
        rows.append(
            {
                **row._asdict(),
                **(waiting.misses() if waiting else {}),
                "function": short(row.function),
                "schedule": str(cron),
                "next_at": waiting.tick if waiting and not waiting.is_late else coming,
                "last_plan": last and last.id,
                "last_status": last and last.status,
            }
        )
    return pl.DataFrame(rows, _COLUMNS)
