"""The turn of a function that reads `@CHANGES`. It is its own source, and each set of changes a batch.

Its newest contribution says which versions it has consumed. A correction or a restore upstream is
only another version, so it arrives as more changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tabsdata_lab.engine.planner import stops
from tabsdata_lab.engine.planner.counting import CountingTurn, Due
from tabsdata_lab.engine.planner.state import State
from tabsdata_lab.engine.planner.turn import Steps
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Function
from tabsdata_lab.storage.records import POSITIONS_A_PLAN, Consumed, Contribution, Version, replace


class ChangesTurn(CountingTurn):
    _has_consumed = False

    def not_dealt_with(self) -> Collection[str]:
        return () if self._has_consumed else self.function.change_inputs

    def is_triggered(self) -> bool:
        return self.transaction.is_own and super().is_triggered()

    def with_nothing_due(self) -> Steps:
        function, last = self.function, self.agenda.newest()
        is_rewired = last and not last.changes and not self.round.confirmed
        if is_rewired and self.accumulates and self.wiring.is_keyless(function.name):
            raise stops.has_new_feed(self.name, function.change_inputs)
        heads = self.state.existing(function.change_inputs)
        for versions in (*attempted(function, self.state, last), heads):
            yield from self._consume(versions)
        self._has_consumed = True
        if last and last == self.agenda.newest():
            self.skipped = self._unchanged()
            if self.is_edited(last):
                self.agenda.add(last.position, "edit")
                self._due_upto = last.position
                yield from self._work_off()
        self.checkpoint = replace(self.checkpoint, code=function.digest)

    def _consume(self, versions: list[Version]) -> Steps:
        last = self.agenda.newest()
        old = {table: self._consumed(table, last) for table in self.function.change_inputs}
        if all((was := old[new.table]) and was.identity == new.identity for new in versions):
            return
        position = max(self.round.position, self.checkpoint.position + 1)
        new = self.blank(position, self.checkpoint.batch + 1, self.round.given, self.round.at, 0)
        changes = {
            v.table: Consumed(was.number if (was := old[v.table]) else 0, v.number, v.identity)
            for v in versions
        }
        origin = ", ".join(f"{short(table)}@{to.new}" for table, to in changes.items())
        new = replace(new, changes=changes, origin=origin, is_incremental=True)
        step = self.step(Due(position, 0, "new", None, {}), new, {})
        step.targets = self.targets(dict.fromkeys(self.function.outputs, position), "new")
        step.delivery = tuple(changes.items()), self.checkpoint.reset
        step.checkpoint = replace(step.checkpoint, state=None)  # equal changes are not a repeat
        result = yield step
        if result.is_repeat:
            step.batch, step.skipped = None, self._unchanged()
            return
        for table in step.targets:
            entry = replace(new, published=(table,))
            self.record(table, entry, "new", result.written.get(table), step)
        self.count(new)

    def _consumed(self, table: str, last: Contribution | None) -> Version | None:
        if not (last and table in last.changes):
            return None
        _, number, identity = last.changes[table]
        version = self.state.version(table, number)
        if version is None or version.removed or version.identity != identity:
            raise stops.lacks_consumed_version(self.name, f"{short(table)}@{number}")
        return version

    def _unchanged(self) -> str:
        return f"{' and '.join(map(short, self.function.change_inputs))} had no changes"

    def contribute(self, due: Due) -> Steps:
        """Only an earlier batch is ever due. It gets today's lookups."""
        assert due.old is not None
        if self.function.appends_to_destination and due.reason == "edit":
            self.skipped = f"its destination already has batch {due.old.batch}"
            return
        yield from super().contribute(due if due.reason == "follow" else replace(due, lookups=None))

    def redo_later(self, position: int) -> None:
        """A destination that merges is sent the later changes again, so that the newest win."""
        super().redo_later(position)
        if self.function.spec.write_mode == "merge":
            for entry in self.agenda.later_than(position):
                self.agenda.add(entry.position, "follow")


def attempted(
    function: Function, state: State, last: Contribution | None
) -> Iterator[list[Version]]:
    """The versions that failed plans may have delivered, unrecorded, since its `last` batch.

    Changes that passed over those would leave in the destination what they had put there.
    """
    if function.kind != "subscriber":
        return
    reached = {table: consumed.new for table, consumed in last.changes.items()} if last else {}
    since = last.position // POSITIONS_A_PLAN if last else 0
    for commit in state.history.failed_at(function.name, since):
        then = state.history.heads(function.change_inputs, commit)
        kept = [v for v in then.values() if not (v.removed or v.absent)]
        is_later = all(v.number >= reached.get(v.table, 0) for v in kept)
        if is_later and len(kept) == len(function.change_inputs):
            yield kept
