"""Bringing the catalog of an earlier release to today's format.

A step runs inside one transaction with the others. It must not need the lab's key, which whoever
opens the lab may not have, nor today's table definitions, which a later format will change.
"""

from __future__ import annotations

from collections.abc import Callable

import sqlalchemy as sa

from tabsdata_lab.storage import schema
from tabsdata_lab.storage.records import lock_name
from tabsdata_lab.storage.schema import FORMAT_VERSION

_ROWS_AT_ONCE = 1_000


def _to_format_2(db: sa.Connection) -> None:
    from tabsdata_lab.storage.format_1.upgrade import upgrade  # only an older lab loads it

    upgrade(db)


# MIGRATIONS[n] turns a catalog of format n into one of format n + 1.
MIGRATIONS: dict[int, Callable[[sa.Connection], None]] = {1: _to_format_2}


def migrate(db: sa.Connection, found: int, target: int) -> None:
    for step in range(found, target):
        MIGRATIONS[step](db)
    db.execute(schema.lab.update().values(format=target))


def running_plans(db: sa.Connection) -> dict[int, str]:
    """The name of each one's lock, in a catalog of any format."""
    plans = schema.plans.c
    query = sa.select(plans.id, plans.started_at).where(plans.status == "running")
    return {id: lock_name(id, started_at) for id, started_at in db.execute(query)}


def state_of(db: sa.Connection) -> tuple[object, ...]:
    """It differs after any work on a catalog of any format."""
    last = [
        sa.select(sa.func.max(table.c.id)) for table in (schema.plans, schema.commits, schema.audit)
    ]
    return (*map(db.scalar, last), *running_plans(db))


def migrated_copy(db: sa.Connection, found: int) -> sa.Engine:
    """The catalog in memory, in today's format, for when it cannot be changed itself."""
    engine = sa.create_engine(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    inspector = sa.inspect(db)
    with engine.begin() as copy:
        for name in inspector.get_table_names():
            # With no types, values pass as they are stored, which is alike in both databases.
            columns = [each["name"] for each in inspector.get_columns(name)]
            quoted = ", ".join(f'"{column}"' for column in columns)
            key = ", ".join(
                f'"{c}"' for c in inspector.get_pk_constraint(name)["constrained_columns"]
            )
            copy.exec_driver_sql(f'CREATE TABLE "{name}" ({quoted}, PRIMARY KEY ({key}))')
            insert = f'INSERT INTO "{name}" VALUES ({", ".join("?" * len(columns))})'
            for rows in db.exec_driver_sql(f'SELECT {quoted} FROM "{name}"').partitions(
                _ROWS_AT_ONCE
            ):
                copy.exec_driver_sql(insert, list(map(tuple, rows)))
            for index in inspector.get_indexes(name):
                indexed = ", ".join(f'"{column}"' for column in index["column_names"])
                copy.exec_driver_sql(f'CREATE INDEX "{index["name"]}" ON "{name}" ({indexed})')
        migrate(copy, found, FORMAT_VERSION)
    return engine
