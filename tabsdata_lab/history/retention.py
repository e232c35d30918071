"""What a vacuum must keep: all that a function's next run, an edit or a recovery may read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePosixPath

import sqlalchemy as sa

from tabsdata_lab.engine.catalog_state import read_state
from tabsdata_lab.engine.planner.agenda import Agenda
from tabsdata_lab.engine.planner.changes import attempted
from tabsdata_lab.engine.planner.ledger import Unavailable
from tabsdata_lab.engine.planner.staged_results import StagedResults
from tabsdata_lab.engine.planner.state import State
from tabsdata_lab.exceptions import Conflict, NotFound
from tabsdata_lab.model.graph import Graph
from tabsdata_lab.model.references import Head, select_numbers
from tabsdata_lab.model.specs import Function
from tabsdata_lab.storage import plans, versions
from tabsdata_lab.storage.plans import PlanRecord, RunRecord
from tabsdata_lab.storage.records import LAST_POSITION, POSITIONS_A_PLAN, Contribution
from tabsdata_lab.worker.task import files_of


class Needed:
    """Attributes:
    versions: Their numbers, by table.
    digests: Of the parts of contributions.
    """

    def __init__(self, db: sa.Connection, graph: Graph, open_plans: list[PlanRecord]) -> None:
        self.versions: dict[str, set[int]] = defaultdict(set)
        self.digests: set[str] = set()
        self._db = db
        running = [plan for plan in open_plans if plan.status == "running" and plan.pin is not None]
        late = {
            name: min(read.position, LAST_POSITION)
            for plan in reversed(open_plans)
            for name, read in StagedResults.from_json(plans.kept(db, plan.id)).reads.items()
            if name in graph.functions and read.committed is None and not read.replaceable
        }
        # A replay or a retraction that is under way, or previewed, reaches back to its first batch.
        for plan in open_plans:
            positions = [*plan.options.get("replay", ()), *plan.options.get("retract", ())[1:]]
            for name in graph.functions.keys() & plan.named if positions else ():
                late[name] = min(late.get(name, LAST_POSITION), *positions)
        reached: dict[str, int] = {}
        for name, position in sorted(late.items(), key=lambda item: -item[1]):
            reached |= dict.fromkeys(graph.corrected_by([name]), position)
        # Now, after a restore to a tag, and for the plans that are running.
        tagged = versions.tag_commits(db).values()
        for commit in {None, *tagged, *(plan.pin for plan in running)}:
            state = read_state(db, graph, graph.functions, commit)
            for table in graph.tables:
                self.versions[table].add(versions.head_number(db, table, state.pin))
            for function in graph.functions.values():
                self._for_function(function, state, reached.get(function.name, LAST_POSITION))
        for plan in running:
            # It runs the code that it started with, which may read other tables than today's.
            for table in graph.tables:
                first = versions.head_number(db, table, plan.pin or 0)
                last = versions.head_number(db, table)
                self.versions[table].update(range(first, last + 1))

    def _for_function(self, function: Function, state: State, late: int) -> None:
        """`late` is the earliest position at which a batch may yet arrive or change."""
        wiring, checkpoint = state.wiring, state.checkpoint(function.name)
        agenda, loops = Agenda(function, state, checkpoint), wiring.loops.get(function.name, ())
        by_batch = {*agenda.feed.tables, *loops, *function.outputs, *function.new_inputs}
        for head in filter(None, map(state.head, set(function.other_inputs) - by_batch)):
            self._for_references(function, head.table, head.number, head.first)
        if function.change_inputs:
            self._for_changes(function, state, agenda.newest())
        if function.name not in wiring.feeds and not function.new_inputs:
            return
        newest = agenda.newest()
        first = min([late, *agenda.positions[:1], newest.position if newest else LAST_POSITION])
        redone = list(agenda.own.since(first))
        for table in wiring.accumulated(function.name):
            # A cursor cannot give a batch again, and files that load once are a range of HEAD.
            loads_once = checkpoint.files and function.outputs[table].behaviour.only_adds_rows
            if first == late or not (checkpoint.address or loads_once):
                self._for_batches(function, state, table, first, earlier=1)
        first = min([first, *(e.first or e.covers or e.basis or first for e in redone)])
        for table in {*agenda.feed.tables, *loops, *function.new_inputs}:
            seen = checkpoint.read.get(table)
            unread = (
                state.ledger(table).changed_since(seen.number if seen else 0)
                if table in function.new_inputs
                else []
            )
            start = min([first, *(entry.position for entry in unread[:1])])
            self._for_batches(function, state, table, start, earlier=table in loops)
        # An owed or a late batch, and those that follow it, get the lookups of their own time.
        times = {*agenda.plans.values(), *([late // POSITIONS_A_PLAN] * (late < LAST_POSITION))}
        for table in set(function.other_inputs) - by_batch:
            numbers = {versions.number_after(self._db, table, plan) for plan in times - {0}}
            numbers.update(entry.read.get(table, 0) for entry in redone if times)
            for version in state.versions(table, numbers).values():
                self._for_references(function, table, version.number, version.first)

    def _for_changes(self, function: Function, state: State, last: Contribution | None) -> None:
        """What its next changes start from, and what an edit compares again."""
        for table, consumed in last.changes.items() if last else ():
            self.versions[table].update((consumed.old, consumed.new, *consumed.others))
        for found in attempted(function, state, last):
            for version in found:
                self.versions[version.table].add(version.number)

    def _for_batches(
        self, function: Function, state: State, table: str, position: int, earlier: int
    ) -> None:
        """The table as of each batch from a position on, and as of those that `HEAD^` reaches."""
        ledger, head = state.ledger(table), state.head(table)
        points = [p for i in function.spec.inputs if i.table == table for p in i.reference.points]
        back = max((point.back for point in points if isinstance(point, Head)), default=0)
        later = _with_rows(ledger.since(position))
        starts_with_one = bool(later) and later[0].position == position
        before = _with_rows(ledger.back(position - 1), back + max(earlier, not starts_with_one))
        self.digests.update(part.digest for entry in later for part in entry.parts)
        for entry in (*before, *later[:1]):
            if entry.mode != "append" or table in function.outputs:  # HEAD has those of an append
                with suppress(Unavailable):
                    for rows in filter(
                        None, ledger.table(state.graph.output(table), entry.position)
                    ):
                        self.digests.update(part.digest for part in rows.version.parts)
                        self.versions[table].add(
                            rows.version.number if rows.version.identity else 0
                        )
        if head and not all(isinstance(point, Head) for point in points):
            for number in {head.number, *(entry.version for entry in later)}:
                self._for_references(function, table, number, number)

    def _for_references(self, function: Function, table: str, head: int, first: int) -> None:
        """What it reads of a table when that has this head, and as the head moves on."""
        number_at = partial(versions.number_at, self._db, table)
        self.versions[table].add(head)
        for reference in (item.reference for item in function.spec.inputs if item.table == table):
            with suppress(NotFound, Conflict):  # a tag or a time that names nothing needs nothing
                # A range passes over the repeats of HEAD only until the next version.
                for anchor in (first or None, None):
                    numbers = select_numbers(reference, head, number_at, anchor)
                    self.versions[table].update(filter(None, numbers))
            back = max((p.back for p in reference.points if isinstance(p, Head)), default=0)
            self.versions[table].update(range(max(head - back, 1), head))


def _with_rows(entries: Iterable[Contribution], most: int | None = None) -> list[Contribution]:
    return list(islice((entry for entry in entries if entry.rows is not None), most))


def staged_digests(db: sa.Connection, open_plans: list[PlanRecord]) -> set[str]:
    """The parts that previews and failed plans build on, or that failed runs were given."""
    digests = set()
    for plan in open_plans:
        digests |= {
            part.digest for part in StagedResults.from_json(plans.kept(db, plan.id)).parts()
        }
        for run in plans.runs_of(db, plan.id):
            digests |= {PurePosixPath(path).stem for path in files_of(run.arguments)}
    return digests


def versions_read(run: RunRecord) -> Iterator[tuple[str, int]]:
    """Each with its table. One that was never committed has no number, and is left out."""
    for table, _, numbers in (reference.partition("@") for reference in run.read):
        first, _, last = numbers.partition("..")
        if first:
            yield from ((table, number) for number in range(int(first), int(last or first) + 1))
