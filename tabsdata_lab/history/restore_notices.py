"""What a restore tells its user."""

from __future__ import annotations

import sqlalchemy as sa

from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.names import short
from tabsdata_lab.storage import versions
from tabsdata_lab.storage.records import Memory, Version

_NAMES_SHOWN = 8


def summary(made: list[Version], label: str, previous: int | None) -> str:
    if not made:
        return f"Every table is already as it was at {label}."
    changes = [
        f"{short(new.table)} (to {f'version {new.copy_of}' if new.copy_of else 'no rows'})"
        for new in made[:_NAMES_SHOWN]
    ]
    more = f" and {len(made) - _NAMES_SHOWN} more" if len(made) > _NAMES_SHOWN else ""
    return f"Restored {', '.join(changes)}{more}. To undo this, restore plan {previous}."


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
