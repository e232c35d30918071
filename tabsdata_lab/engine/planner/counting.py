"""The turn of an accumulator, or of a function that feeds one: a run for each batch that is due."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tabsdata_lab.engine.planner.agenda import Reason
from tabsdata_lab.engine.planner.arguments import Arguments
from tabsdata_lab.engine.planner.ledger import Unavailable
from tabsdata_lab.engine.planner.reports import batches_text
from tabsdata_lab.engine.planner.steps import Run
from tabsdata_lab.engine.planner.turn import Steps, Turn, agenda_of
from tabsdata_lab.exceptions import Conflict
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Function
from tabsdata_lab.model.wiring import ways_out
from tabsdata_lab.storage.records import LAST_POSITION, POSITIONS_A_PLAN, Contribution
from tabsdata_lab.worker.task import Result, Target

# Why a contribution holds an earlier batch's rows again, where a table's name is not the reason.
SAME_FILES, AFTER_RESET = "(files)", "(reset)"

Batches = dict[str, Contribution]  # by table


class CountingTurn(Turn):
    _due_upto = 0  # the last position that this turn may work out
    _shows = 0  # the batch that its tables are to show, if they replace and it is not the newest

    def work(self, is_triggered: bool) -> Steps:
        agenda, name = self.agenda, self.function.name
        behind = self._behind_upstream()
        limit, other = min(behind, default=(LAST_POSITION, ""))
        last, replays = agenda.newest(), self.round.corrects and name in self.round.named
        # Corrections commit together, but each delivery that appends commits by itself.
        corrects_upto = last.position if last and not self.function.appends_to_destination else 0
        adds_upto = self.transaction.horizon if is_triggered or replays else 0
        self._due_upto = min(max(corrects_upto, adds_upto), limit - 1)
        yield from self._work_off()
        if name in self.transaction.paused:
            return
        is_busy = (
            self.skipped or agenda.positions or any(map(self._has_changed, self.function.outputs))
        )
        if behind and not self.has_run:
            reason = f"{short(other)} has not yet run on the same batch"
            self.stop_or_skip(f"{reason}. Trigger it first, or refresh.", reason)
        elif is_triggered and self.transaction.is_own and not (is_busy or self.has_run):
            yield from self.own_run()
        if numbers := sorted(agenda.uncorrected):
            agenda.uncorrected.clear()
            self.skipped = None if self.has_run else "it cannot correct what it has sent"
            self.transaction.notices.append(
                f"{self.name} cannot correct its destination ({self.function.spec.connector}), which "
                f"still has {batches_text(numbers)} as it was. Correct it there, or remove those "
                f"rows and replay {self.name} to send them again."
            )

    def _work_off(self) -> Steps:
        while self._has_more():
            position, reason, owed_from = self.agenda.pop()
            last = self.agenda.newest()
            try:
                yield from self.work_out(position, reason, owed_from)
            except Unavailable as what:
                if reason != "edit" or not last or last.position == position:
                    raise
                self.notice(f"{self.name} keeps an earlier batch as it was, for lack of {what}.")
            if self.function.name in self.wiring.loops and self._has_more():
                self.transaction.paused.add(self.function.name)  # its next run reads what follows
                return

    def _has_more(self) -> bool:
        return bool(self.agenda.positions) and self.agenda.positions[0] <= self._due_upto

    def _has_changed(self, table: str) -> bool:
        return bool(self.state.ledger(table).unbuilt)

    def _behind_upstream(self) -> list[tuple[int, str]]:
        """With several inputs, a batch must have reached them all. Each function that it has not."""
        name, found = self.function.name, []
        for other in (
            self.wiring.feeders([name]) - {name} if len(self.agenda.feed.tables) > 1 else ()
        ):
            function = self.state.graph.functions[other]
            agenda = agenda_of(function, self.state, self.round)
            agenda.update()
            if agenda.positions and any(map(self.state.head, function.outputs)):
                found.append((agenda.positions[0], other))
        return found

    def work_out(self, position: int, reason: Reason, owed_from: int = 0) -> Steps:
        """Make, replace or take out its contribution at one position."""
        agenda, last = self.agenda, self.agenda.newest()
        is_late = last is not None and last.position > position
        mine = agenda.own.get(position) if last and last.position >= position else None
        basis = (mine and mine.basis) or position
        causes = {t: e for t in sorted(agenda.feed.causes) if (e := self._at(t, basis))}
        batches = {table: entry for table, entry in causes.items() if entry.rows is not None}
        if reason == "retract" or (causes and not batches):
            self._take_out(position, reason, mine)
        elif agenda.feed.tables and not batches:
            # It counted that batch by another route, or before its feed started over.
            if mine and mine.rows is not None and reason != "edit" and self.function.outputs:
                raise Unavailable(f"batch {mine.batch} of {short(min(agenda.feed.causes))}")
        else:
            new = self._contribution(position, basis, mine, batches, is_late)
            new = replace(new, first=mine.first) if mine and reason != "new" else new
            if mine is None and self._is_withheld(new):
                return
            if is_late and reason != "edit":
                self._redo_later(position)
            # Unless it was asked to be redone, a batch gets the lookups of its own time.
            lookups = None
            if mine and (reason == "follow" or (reason == "replay" and not batches)):
                lookups = mine.read
            elif not mine and (is_late or self.transaction.owed_from):
                plan = position // POSITIONS_A_PLAN if is_late else owed_from
                lookups = {t: self.state.history.number_after(t, plan) for t in self._lookups()}
            is_waived = self.round.confirmed and batches
            yield from self._call(new, mine, reason, batches, None if is_waived else lookups)

    def _at(self, table: str, position: int) -> Contribution | None:
        found = self.agenda.batches(table, position) if self.state.head(table) else []
        return max(found, key=lambda e: (e.rows is not None, e.position), default=None)

    def _lookups(self) -> list[str]:
        by_batch = (*self.agenda.feed.tables, *self.wiring.loops.get(self.function.name, ()))
        return [table for table in self.function.other_inputs if table not in by_batch]

    def _redo_later(self, position: int) -> None:
        """What builds on its own earlier results must build on them again."""
        function, later = self.function, self.agenda.later_than(position)
        if function.kind == "subscriber" and not function.accumulates:
            later = iter([*later][-1:])
        elif function.spec.write_mode != "merge" and not self.wiring.reads_own_output(
            function.name
        ):
            return
        for entry in later:
            self.agenda.add(entry.position, "follow")

    def _take_out(self, position: int, reason: Reason, mine: Contribution | None) -> None:
        if self.function.kind == "subscriber":
            self.agenda.uncorrected |= {mine.batch} if mine else set()
            return
        table = self.round.plan.options["retract"][0] if reason == "retract" else None
        self.outputs.take_out(position, self.round.plan.id, table)
        if any(map(self._has_changed, self.function.outputs)):
            self._redo_later(position)

    def _is_withheld(self, new: Contribution) -> bool:
        """A destination that appends is not sent what a reset has loaded again."""
        appends = self.function.appends_to_destination
        if not (appends and new.repeats == AFTER_RESET and self.agenda.newest()):
            return False
        self.count(new)
        self.outputs.delivered(new)
        self.skipped = "its destination appends, and may already have the rows that a reset loads"
        self.transaction.notices.append(
            f"{self.name} was skipped: {self.skipped}. To send them, replay it with batches=[{new.batch}]."
        )
        return True

    def _contribution(
        self, position: int, basis: int, mine: Contribution | None, batches: Batches, is_late: bool
    ) -> Contribution:
        """All that is known of it before its run."""
        feed, round = self.agenda.feed, self.round
        if mine and not feed.tables:
            return replace(
                mine,
                plan=round.plan.id,
                code=self.function.digest,
                removed=False,
                rows=None,
                parts=(),
            )
        upstream = list(batches.values())
        if mine:
            given, at, number = mine.given, mine.at or round.at, mine.batch
        else:
            given = {name: text for entry in upstream for name, text in entry.given.items()}
            at, number = round.at, self._number(position, upstream if basis == position else [])
            if is_late or not self.transaction.is_own or self.function.new_inputs:
                at = max((entry.at for entry in upstream), default=0) or at
            if self.asked and not is_late:
                given = round.given | given if self.function.new_inputs else given | round.given
        published = sorted({table for entry in upstream for table in entry.published})
        if basis != position or not feed.published.intersection(published):
            published = sorted(feed.published)
        whole = [t for t in feed.causes if t in self.function.other_inputs and self.state.head(t)]
        again = [t for t in whole if t not in batches and t not in self.function.new_inputs]
        return replace(
            self.blank(position, number, given, at, basis),
            published=tuple(published),
            covers=mine.covers if mine else 0,
            params={n: v for entry in upstream for n, v in entry.params.items()}
            | self.shown_values(given, at),
            repeats=max([*again, *(entry.repeats for entry in upstream)], default=""),
            origin=", ".join(f"{short(t)}@{e.version}" for t, e in batches.items()),
        )

    def _number(self, position: int, upstream: list[Contribution]) -> int:
        """That of its feed's batch, unless it has used that for another."""
        number, highest = max((entry.batch for entry in upstream), default=0), self.checkpoint.batch
        if 0 < number <= highest and position < self.checkpoint.position:
            before = next(self.agenda.own.back(position), None)
            others = self.agenda.own.since(before.position if before else 0)
            if (not before or before.batch < number) and all(e.batch != number for e in others):
                return number
        return max(number, highest + 1)

    def _call(
        self,
        new: Contribution,
        mine: Contribution | None,
        reason: Reason,
        batches: Batches,
        lookups: dict[str, int] | None = None,
    ) -> Steps:
        function = self.function
        must_repeat = mine is None and self._check_is_new(new)
        if reason == "edit" and not new.first and any(entry.first for entry in batches.values()):
            raise Conflict(
                f"{short(min(batches))} holds several batches that {self.name} has counted one by "
                "one. Refresh, which works them out apart."
            )
        taken = (
            Arguments.between(function, self.state, new.first, new.position) if new.first else {}
        )
        delivered = [new, *(() if mine else self._more_to_deliver(new, taken))]
        given = (new.position, new.basis, taken, lookups, self.checkpoint.reset)
        targets = self.targets(dict.fromkeys(function.outputs, new.position), reason)
        for table, target in targets.items() if must_repeat else ():
            last = self.state.ledger(table).latest()
            targets[table] = self.outputs.compared(target, last, skips_same=True)
        arguments = Arguments(self.agenda, self.state, *given).all()
        if reason == "edit":
            self._redo_later(new.position)
        step = self.run(new, arguments=arguments, targets=targets)
        if old := [
            t for t in self._lookups() if 0 < (lookups or {}).get(t, 0) < new.read.get(t, 0)
        ]:
            new = replace(new, read=new.read | {table: (lookups or {})[table] for table in old})
            step.advice = (
                f"It was given {short(old[0])}@{new.read[old[0]]}, as at the time of its batch. To "
                "use the newest version, recover with confirm=True."
            )
        if not mine or reason == "replay":
            again = self.round.plan.staging if mine else self.checkpoint.reset
            step.delivery = function.other_inputs, again, [each.position for each in delivered]
        if not mine and new.position in (attempt := self.checkpoint.attempt)[1:]:
            step.delivery, self.checkpoint = attempt[0], replace(self.checkpoint, attempt=[])
        if mine or function.new_inputs:  # these are not checked against the last delivery
            step.checkpoint = replace(step.checkpoint, state=None)
        result = yield step
        if must_repeat and not all(each.is_same for each in result.written.values()):
            raise self._swapped_feed()
        for table in targets:
            written = None if must_repeat else result.written.get(table)
            self.record(
                table,
                new,
                reason,
                replace(result, written={table: written} if written else {}),
                step,
            )
        for each in delivered:
            self.count(each)
            self.outputs.delivered(each)
        if function.kind == "subscriber" and not mine:
            self.checkpoint = replace(self.checkpoint, state=result.state)
        self.remark = self.outputs.remark(result)

    def targets(self, positions: dict[str, int], reason: Reason) -> dict[str, Target]:
        """Only its last run makes versions. A table that the batch was retracted from gets none."""
        last, targets = self.agenda.newest(), {}
        upto = self._shows or max(last.position if last else 0, *positions.values(), 0)
        for table, position in positions.items():
            old = self.state.ledger(table).get(position)
            if old and old.retracted:
                continue
            target = self.outputs.target(table, position, 0 if self._has_more() else upto)
            if reason == "edit":
                has_key = table in self.wiring.accumulated(self.function.name) and old and old.rows
                key = target.output.key if has_key else ()
                target = self.outputs.compared(target, old, overlap_on=key or None)
            targets[table] = target
        return targets

    def record(
        self, table: str, new: Contribution, reason: Reason, result: Result, step: Run
    ) -> None:
        written, ledger = result.written.get(table), self.state.ledger(table)
        old = ledger.get(new.position)
        if old and reason == "edit" and old.code != self.function.digest:
            self.round.edited.add(self.function.name)
        editor = self._editor() if reason == "edit" else ""
        is_apart = written and not written.overlaps and any(part.rows for part in written.returned)
        if old and is_apart and step.targets[table].overlap_on and not self.round.confirmed:
            raise Conflict(
                f"After the edit, batch {old.batch} of {short(table)} shares no key with its "
                "earlier rows, which is as likely a backfill as a correction. For a backfill, "
                "make the value a parameter, and trigger with params= or each=. To replace "
                f"those rows, replay {editor} with batches=[{old.batch}]."
            )
        self.outputs.record(table, new, reason, written, step)
        if editor and table in self.transaction.corrections and ledger.latest(new.position - 1):
            self.transaction.corrections[table].edited = editor

    def _editor(self) -> str:
        """The function furthest upstream whose edit is being carried down."""
        feeders = self.wiring.feeders
        found = self.round.edited & feeders([self.function.name])
        return short(min(found, key=lambda n: (len(feeders([n])), n))) if found else self.name

    def _more_to_deliver(
        self, new: Contribution, taken: dict[str, list[Contribution]]
    ) -> list[Contribution]:
        """A destination of unknown mode that asks for `@NEW` now and then gets one delivery. So
        does one that format 1 may have sent these batches together."""
        function, agenda, attempt = self.function, self.agenda, self.checkpoint.attempt
        takes_all = gathers(function) and self.transaction.is_own
        if not (takes_all or new.position in attempt):
            return []
        found: list[Contribution] = []
        while agenda.positions and agenda.reasons[agenda.positions[0]] == "new":
            if not (takes_all or agenda.positions[0] in attempt):
                break
            position = agenda.pop()[0]
            entries = (self._at(table, position) for table in function.new_inputs)
            number = max(new.batch + len(found) + 1, *(e.batch for e in entries if e))
            found.append(replace(new, position=position, basis=position, batch=number))
        positions = [each.position for each in (new, *found)]
        for table in function.new_inputs:
            taken[table] = list(filter(None, map(partial(self._at, table), positions)))
        return found

    def _check_is_new(self, new: Contribution) -> bool:
        """Stop where a batch would bring old rows again. True if only its rows can tell."""
        name, function, feed = self.function.name, self.function, self.agenda.feed
        if not (self.accumulates and self.wiring.is_keyless(name) and self.agenda.newest()):
            return False
        if new.basis == new.position and self.wiring.may_repeat_rows(name):
            table = short(min(feed.published, default=""))
            if new.repeats == SAME_FILES and not self.wiring.reads_own_output(name):
                raise Conflict(
                    f"{table} has all of its files each time, and {self.name} would append the "
                    f"earlier ones again. Make {table} an append table, which loads each file "
                    f"once, and read {table}@NEW. To keep each snapshot, give "
                    f"trigger_by={table!r}."
                )
            if new.repeats not in ("", SAME_FILES, AFTER_RESET):
                raise Conflict(
                    f"{short(new.repeats)} has no new batch, and {self.name} would count its rows "
                    "again. " + ways_out(function, feed.published, f"{short(new.repeats)}@NEW")
                )
        before = set(self.last.feed or self.function.outputs)
        is_swapped = self.last.code and before.isdisjoint(feed.published) and feed.tables
        if not is_swapped or self.round.confirmed or self.has_run:
            return False
        if any(self._at(table, self.last.position) for table in feed.causes):
            return False  # its last batch is there too, so this is another route for the same
        if function.kind == "subscriber":
            raise self._swapped_feed()
        return True

    def _swapped_feed(self) -> Conflict:
        tables = " and ".join(sorted(map(short, self.agenda.feed.published)))
        return Conflict(
            f"{self.name} has not counted {tables} before, and may have some of those rows from "
            f"its earlier feed. Trigger {self.name} with confirm=True to add them, or with "
            "reset=True to start over."
        )

    def own_run(self) -> Steps:
        """With no batch due: its first run, new parameters, an edit, or else a repeat."""
        agenda, function, round = self.agenda, self.function, self.round
        shown = {t: entry for t in sorted(agenda.feed.causes) if (entry := agenda.shown(t))}
        if not shown:
            self.skipped = "its feed has no batch"
            return
        basis, last = max(entry.position for entry in shown.values()), agenda.newest()
        mine = agenda.own.get(basis) if last else None
        is_swapped = set(self.last.feed).isdisjoint(agenda.feed.published)
        if mine is None and (not last or is_swapped or not self.accumulates):
            yield from self.work_out(basis, "new")
            return
        if self.asked and function.spec.params and not function.new_inputs:
            batches = {table: entry for table, entry in shown.items() if entry.position == basis}
            given = {n: v for entry in batches.values() for n, v in entry.given.items()}
            if (mine := self.last_with(basis, given | round.given, round.at)) is None:
                position = max(round.position, self.checkpoint.position + 1)
                new = self._contribution(position, basis, None, batches, is_late=False)
                yield from self._call(new, None, "new", batches)
                return
        else:
            # The newest that it still has. Those of a batch that was retracted upstream are empty.
            found = (e for e in agenda.own.back() if e.basis <= basis or e.rows is not None)
            newest = next(filter(agenda.is_own, found), last)
            mine = newest if newest and (self.accumulates or newest.basis == basis) else mine
        assert mine is not None
        # What it gave from a whole table is no one batch's, once it reads @NEW in another mode.
        can_redo = function.outputs and (not function.new_inputs or self.outputs.has_mode_of(mine))
        if self.is_edited(mine) and (can_redo or function.spec.write_mode == "merge"):
            self._shows, self._due_upto = (
                (0, LAST_POSITION) if self.accumulates else (mine.position,) * 2
            )
            for entry in () if self.accumulates else shown.values():
                if entry.position < basis and agenda.own.get(entry.position):
                    agenda.add(entry.position, "edit")
            agenda.add(mine.position, "edit")
            yield from self._work_off()
        elif self.accumulates:
            who = "its destination" if function.kind == "subscriber" else "it"
            self.skipped = f"{who} already has batch {mine.batch}"
        elif not round.is_done(function.name) or self.inputs_differ():
            yield from self.repeat(mine, Arguments(agenda, self.state, mine.position, basis))
        self.checkpoint = replace(self.checkpoint, code=function.digest)


def gathers(function: Function) -> bool:
    """Whether it is a subscriber that takes all of its new batches in one run."""
    is_unknown = function.kind == "subscriber" and function.spec.write_mode is None
    return is_unknown and bool(function.new_inputs) and not function.spec.triggers
