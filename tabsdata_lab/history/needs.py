"""Which versions and parts a vacuum must leave."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

import sqlalchemy as sa

from tabsdata_lab.exceptions import NotFound
from tabsdata_lab.execution.planning.kept import Kept
from tabsdata_lab.execution.slots import files_of
from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.references import Head
from tabsdata_lab.resources.selection import select_numbers
from tabsdata_lab.resources.specs import Function
from tabsdata_lab.storage import ledger, plans, registry, versions
from tabsdata_lab.storage.plans import PlanRecord

Needed = dict[str, set[int]]


def needed_versions(db: sa.Connection, graph: Graph, open_plans: list[PlanRecord]) -> Needed:
    needed: Needed = defaultdict(set)
    heads = {table: versions.head_number(db, table) for table in graph.tables}
    tagged = set(versions.tag_commits(db).values())
    for table, head in heads.items():
        needed[table] |= {head, *(versions.head_number(db, table, commit) for commit in tagged)}

    def read_from(function: Function, starts: dict[str, int]) -> None:
        for table, number in starts.items():
            needed[table].add(number)
        for table, number in _read_by(db, function, starts):
            needed[table].add(number)

    for function in graph.functions.values():
        read_from(function, {item.table: heads.get(item.table, 0) for item in function.spec.inputs})
    for entry in ledger.all_owed(db):
        if entry.function in graph.functions:
            read_from(graph.functions[entry.function], entry.pins)

    # A redo needs the versions that its first run had, now or after a restore to a tag.
    unfinished = {name for plan in open_plans for name in plan.functions}
    for commit in (versions.LATEST, *tagged):
        for name, memory in ledger.recall(db, registry.all_function_names(db), commit).items():
            known = graph.functions.get(name)
            if (
                known
                and name in graph.feed_accumulators
                and (known.kind != "publisher" or name in unfinished)
            ):
                read_from(known, memory.bases | memory.late_inputs)
                earlier = _read_by(db, known, memory.anchors)
                for table, number in (
                    pair for pair in earlier if pair[1] < memory.anchors[pair[0]]
                ):
                    needed[table].add(number)

    for plan in open_plans:
        if plan.status == "running" and plan.pin is not None:
            # It runs the code that it started with, which may read other tables than today's.
            for table, head in heads.items():
                pinned = versions.head_number(db, table, plan.pin)
                needed[table].update(range(pinned, head + 1))
            for function in map(
                graph.functions.__getitem__, graph.functions.keys() & plan.functions
            ):
                tables = [item.table for item in function.spec.inputs]
                read_from(function, {t: versions.head_number(db, t, plan.pin) for t in tables})
    return needed


def _read_by(
    db: sa.Connection, function: Function, heads: dict[str, int]
) -> Iterator[tuple[str, int]]:
    """What a function reads when its tables have these heads, and as those heads move on."""
    for item in function.spec.inputs:
        head = heads.get(item.table, 0)
        numbers: list[int | None] = []
        with suppress(NotFound):  # a tag that does not exist needs nothing
            numbers = select_numbers(
                item.reference, head, partial(versions.number_at, db, item.table)
            )
        back = max(
            (point.back for point in item.reference.points if isinstance(point, Head)), default=-1
        )
        for number in (*numbers, *range(max(head - back, 1), head + 1)):
            if number:
                yield item.table, number


def needed_digests(db: sa.Connection, open_plans: list[PlanRecord]) -> set[str]:
    """The parts that previews and failed plans build on, or that failed runs were given."""
    digests = set()
    for plan in open_plans:
        digests |= {part.digest for part in Kept.from_json(plans.kept(db, plan.id)).parts()}
        for run in plans.runs_of(db, plan.id):
            digests |= {PurePosixPath(path).stem for path in files_of(run.arguments)}
    return digests
