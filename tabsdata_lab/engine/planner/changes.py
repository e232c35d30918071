"""The turn of a function that reads `@CHANGES`. It is its own source, and each set of changes a batch.

Its newest contribution says which versions it has consumed. A correction or a restore upstream is
only another version, so it arrives as more changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tabsdata_lab.engine.planner import stops
from tabsdata_lab.engine.planner.counting import CountingTurn, Due
from tabsdata_lab.engine.planner.round import Round
from tabsdata_lab.engine.planner.state import State
from tabsdata_lab.engine.planner.steps import Run
from tabsdata_lab.engine.planner.transaction import Transaction
from tabsdata_lab.engine.planner.turn import Steps
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Function
from tabsdata_lab.storage.records import POSITIONS_A_PLAN, Consumed, Contribution, Version, replace

_RESENT = (
    "It was given rows that a failed plan may have delivered. To go on without those, trigger with "
    "confirm=True."
)


class ChangesTurn(CountingTurn):
    """A delivery cannot be rolled back, so a destination that merges is never sent old values. It is
    sent today's, of every key that differs from a version that it may have."""

    def __init__(self, function: Function, round: Round, transaction: Transaction) -> None:
        super().__init__(function, round, transaction)
        self._merges = function.spec.write_mode == "merge"
        self._before_reset = self.agenda.newest()
        self._has_consumed = False

    def not_dealt_with(self) -> Collection[str]:
        return () if self._has_consumed else self.function.change_inputs

    def is_triggered(self) -> bool:
        return self.transaction.is_own and super().is_triggered()

    def with_nothing_due(self) -> Steps:
        function, last = self.function, self.agenda.newest()
        is_rewired = last and not last.changes and not self.round.confirmed
        if is_rewired and self.accumulates and self.wiring.is_keyless(function.name):
            raise stops.has_new_feed(self.name, function.change_inputs)
        tried = (
            [] if self.round.confirmed else [*attempted(function, self.state, self._before_reset)]
        )
        # One that appends tells a repeat by its key, so it is sent the very same again.
        for versions in (
            tried if function.appends_to_destination and last == self._before_reset else ()
        ):
            yield from self._consume(versions, advice=_RESENT)
        heads = self.state.existing(function.change_inputs)
        others = self._may_have(tried) if self._merges else ()
        yield from self._consume(heads, others, _RESENT * bool(tried and others))
        self._has_consumed = True
        if last and last == self.agenda.newest():
            self.skipped = self._unchanged()
            if self.is_edited(last):
                self.agenda.add(last.position, "edit")
                self._due_upto = last.position
                yield from self._work_off()
        self.checkpoint = replace(self.checkpoint, code=function.digest)

    def _may_have(self, tried: list[list[Version]]) -> list[Version]:
        """The versions that its destination may have, beside the one that it is known to have."""
        found, earlier = [version for versions in tried for version in versions], self._before_reset
        if earlier and not (self.agenda.newest() or self.round.confirmed):
            found += filter(None, (self._kept(table, to) for table, to in earlier.changes.items()))
        return found

    def _consume(
        self, versions: list[Version], others: Collection[Version] = (), advice: str = ""
    ) -> Steps:
        last, changes, is_known = self.agenda.newest(), {}, True
        for new in versions:
            old = self._consumed(new.table, last)
            own = [other for other in others if (other.table, other.key) == (new.table, new.key)]
            more = {other.number for other in own if other.identity != new.identity}
            changes[new.table] = Consumed(
                old.number if old else 0, new.number, new.identity, [*more]
            )
            is_known &= not more and old is not None and old.identity == new.identity
        if is_known:
            return
        position = max(self.round.position, self.checkpoint.position + 1)
        entry = replace(
            self.blank(position, self.checkpoint.batch + 1, self.round.given, self.round.at, 0),
            changes=changes,
            origin=", ".join(f"{short(table)}@{to.new}" for table, to in changes.items()),
            is_incremental=True,
        )
        step = self.step(Due(position, 0, "new", None, {}), entry, {})
        step.targets = self.targets(dict.fromkeys(self.function.outputs, position), "new")
        step.delivery, step.advice = (tuple(changes.items()), self.checkpoint.reset), advice
        step.checkpoint = replace(step.checkpoint, state=None)  # equal changes are not a repeat
        result = yield step
        if result.is_repeat:
            step.batch, step.skipped = None, self._unchanged()
            return
        for table in step.targets:
            published = replace(entry, published=(table,))
            self.record(table, published, "new", result.written.get(table), step)
        self.count(entry)

    def _consumed(self, table: str, last: Contribution | None) -> Version | None:
        if not (last and table in last.changes):
            return None
        if (version := self._kept(table, last.changes[table])) is None:
            name = f"{short(table)}@{last.changes[table].new}"
            raise stops.lacks_consumed_version(self.name, name)
        return version

    def _kept(self, table: str, consumed: Consumed) -> Version | None:
        found = self.state.version(table, consumed.new)
        return (
            found if found and not found.removed and found.identity == consumed.identity else None
        )

    def _unchanged(self) -> str:
        return f"{' and '.join(map(short, self.function.change_inputs))} had no changes"

    def contribute(self, due: Due) -> Steps:
        """Only an earlier batch is ever due. It gets today's lookups."""
        assert due.old is not None
        if self.function.appends_to_destination and due.reason == "edit":
            self.skipped = f"its destination already has batch {due.old.batch}"
            return
        if self._merges and due.reason == "edit":
            self.transaction.notices.append(
                f"The new code of {self.name} was applied to its last changes only. To send every "
                "row again, trigger it with reset=True. Delete there the rows that it now leaves out."
            )
        yield from super().contribute(due if due.reason == "follow" else replace(due, lookups=None))

    def step(self, due: Due, new: Contribution, taken: dict[str, list[Contribution]]) -> Run:
        if self._merges and due.old and (last := self.agenda.newest()):
            changes = {
                table: to._replace(old=then.old, others=[then.new])
                for table, to in last.changes.items()
                if (then := new.changes.get(table))
            }
            new = replace(new, changes=changes)
        return super().step(due, new, taken)


def attempted(
    function: Function, state: State, last: Contribution | None
) -> Iterator[list[Version]]:
    """The versions that failed plans may have delivered, unrecorded, since its `last` batch."""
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
