"""What a restore tells its user."""

from __future__ import annotations

import sqlalchemy as sa

from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.names import short
from tabsdata_lab.resources.references import Time
from tabsdata_lab.storage import plans, versions
from tabsdata_lab.storage.records import Memory, Version
from tabsdata_lab.storage.schema import commits

_NAMES_SHOWN = 8


def summary(
    db: sa.Connection, made: list[Version], label: str, pin: int | None, *, whole: bool
) -> str:
    """`pin` is the last commit before the restore."""
    if not made:
        same = (
            "Every table is already as it was" if whole else "Those tables are already as they were"
        )
        return f"{same} at {label}."
    changes = [
        f"{short(new.table)} (to {f'version {new.copy_of}' if new.copy_of else 'no rows'})"
        for new in made[:_NAMES_SHOWN]
    ]
    more = f" and {len(made) - _NAMES_SHOWN} more" if len(made) > _NAMES_SHOWN else ""
    last = db.execute(sa.select(commits).filter_by(id=pin)).one()
    # A plan names the state at its end, which for a running one comes after this restore.
    is_running = plans.get(db, last.plan).status == "running"
    undo = f"to {Time(last.at)}" if is_running else f"plan {last.plan}"
    scope = "" if whole else " for the same tables"
    return f"Restored {', '.join(changes)}{more}. To undo this, restore {undo}{scope}."


def destinations_ahead(graph: Graph, memories: dict[str, Memory], made: list[Version]) -> list[str]:
    notices = []
    for name, memory in sorted(memories.items()):
        function = graph.functions.get(name)
        differing = [
            new
            for new in made
            if new.table in memory.read and memory.read[new.table].identity != new.identity
        ]
        if function and function.kind == "subscriber" and differing:
            remedy = (
                "Correct it there"
                if function.appends_to_destination or any(new.absent for new in differing)
                else f"Trigger {short(name)} to bring it back"
            )
            notices.append(
                f"The destination of {short(name)} ({function.spec.connector}) is now ahead: it "
                f"has data that was undone. {remedy}."
            )
    return notices


def batches_skipped(
    db: sa.Connection, graph: Graph, functions: list[str], restored: set[str], target: int
) -> list[str]:
    return [
        f"{short(table)} was not restored and has moved on, and {short(name)} will count only its "
        f"HEAD. To load the batches in between again, restore {short(table)} too."
        for name in sorted(graph.feed_accumulators.intersection(functions))
        for table in graph.functions[name].batch_tables
        if table not in restored
        and table not in graph.functions[name].new_inputs
        and versions.head_number(db, table) > versions.head_number(db, table, target) + 1
    ]
