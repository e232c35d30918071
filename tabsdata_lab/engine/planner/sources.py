"""The turn of a publisher, or of a function with no feed, which is its own source: what is new?"""

from __future__ import annotations

import hashlib
from itertools import compress, islice
from typing import Any

from tabsdata_lab.connectors.plugin import RETRACTED
from tabsdata_lab.engine.planner import stops
from tabsdata_lab.engine.planner.agenda import Reason
from tabsdata_lab.engine.planner.arguments import Arguments
from tabsdata_lab.engine.planner.counting import AFTER_RESET, SAME_FILES, CountingTurn, Due
from tabsdata_lab.engine.planner.staged_results import without_files
from tabsdata_lab.engine.planner.steps import Run
from tabsdata_lab.engine.planner.turn import Steps
from tabsdata_lab.model.names import short
from tabsdata_lab.storage.records import Content, Contribution, replace
from tabsdata_lab.worker.task import Reading, Result, Rows, SourceRead, Written

_RECENT = 8  # batches for which a table may have got None, and its last rows still be compared
_DIGEST_KEPT = 16  # characters of a file's digest, in format 1


class SourceTurn(CountingTurn):
    def with_nothing_due(self) -> Steps:
        function, round, newest = self.function, self.round, self.agenda.newest()
        self._key = round.key_of(function.name)
        read = self._staged_read()
        # A recovery and a refresh keep the parameters and the clock of the run that they redo.
        kept = read or (None if self.asked else newest)
        given, at = (kept.given, kept.at or round.at) if kept else (round.given, round.at)
        position = read.position if read else max(round.position, self.checkpoint.position + 1)
        last = self._last_batch(given, at, newest)
        self._new = self.blank(position, self._next_number(None), given, at, 0)
        self._reading = self._how_to_read(last)
        read = read or self._inputs_as_read()
        if last is None:
            yield from self._new_batch(read, None)
            return
        is_edited = self.is_edited(last)
        starts_appending = function.appends_to_table and last.files and not self.last.files
        if read is None and (is_edited or starts_appending or self._is_asked_again()):
            # What its rows build on depends on what the source gives.
            reread = _files_of(last) if self.last.files and is_edited else ()
            step = self._step(None, action="read", reading=replace(self._reading, reread=reread))
            yield step
            read = step.source
        if read and read.committed is not None:
            yield from self._replace(self.agenda.at(read.position) or last, read, "edit")
            return
        if read and starts_appending:
            read = _without_known_files(read, last)
        if read and is_edited and self._is_same_batch(read, last):
            yield from self._replace(last, read, "edit")
        elif read and self._cannot_tell(read, last, is_edited):
            yield from self._replace(last, read, "edit", must_repeat=True)
        else:
            yield from self._new_batch(read, last)
            if read and self.last.code not in (None, function.digest):
                self._note_edit_is_not_applied(read)

    def _staged_read(self) -> SourceRead | None:
        read = self.round.reads.get(self._key)
        if read is None or (read.committed is not None and self.named):
            return None
        if read.connector_digest != self.function.connector_digest:
            self.round.notice(
                f"{self.name} has a new source, but this plan used what the earlier one gave in "
                f"plan {read.plan}. Trigger it to read the new one."
            )
        return read

    def _last_batch(
        self, given: dict[str, str], at: int, newest: Contribution | None
    ) -> Contribution | None:
        """The last one with these parameters. Each table has its own, since only some may change."""
        last = self.last_with(0, given, at)
        return last or (None if self.function.spec.params else newest)  # from when it had a feed

    def _how_to_read(self, last: Contribution | None) -> Reading:
        function, content = self.function, last.content if last else Content()
        heads = self.state.existing(function.other_inputs)
        versions = repr([(head.table, head.first, head.reset) for head in heads]).encode()
        fingerprint = hashlib.sha256(versions).hexdigest()[:32] if function.other_inputs else None
        if (
            last
            and fingerprint
            and last.position >= self.last.position
            and not self.inputs_differ()
        ):
            content = content._replace(fingerprint=fingerprint)
        self._last_content = content
        # One that gave no rows is tried again.
        gave_rows = last is not None and (last.rows is not None or last.retracted)
        compared = function.outputs if function.spec.gives_changes else ()
        return Reading(
            content if gave_rows else Content(),
            skips_repeat=self.accumulates or bool(last and last.retracted),
            drops_same=True,
            digests_rows=function.name in self.wiring.feed_accumulators,
            fingerprint=fingerprint,
            accumulated=frozenset(function.outputs),
            has_new_params=last is None and bool(function.spec.params),
            address=self.checkpoint.address,
            stored={table: self._stored(table) for table in compared},
        )

    def _stored(self, table: str) -> tuple[Rows, ...]:
        ledger = self.state.ledger(table)
        if ledger.unbuilt:
            return tuple(filter(None, ledger.table(self.function.outputs[table])))
        return (Rows.of(ledger.built),) if ledger.built else ()

    def _inputs_as_read(self) -> SourceRead | None:
        """A transformer's source, unless a worker has to digest its rows."""
        reading, new = self._reading, self._new
        read = SourceRead(
            [], fingerprint=reading.fingerprint, position=new.position, batch=new.batch
        )
        is_known = not (reading.fingerprint and reading.digests_rows) or read.repeats(reading.last)
        return read if is_known and self.function.kind != "publisher" else None

    def _next_number(self, content: Content | None) -> int:
        """A batch that a failed plan holds keeps its number, and so its place."""
        highest = self.checkpoint.batch
        held = [
            read for read in self.state.held.get(self.function.name, ()) if read.batch > highest
        ]
        same = [read.batch for read in held if content and read.content.matches(content)]
        return max(same, default=max([highest, *(read.batch for read in held)]) + 1)

    def staged(self, step: Run, read: SourceRead) -> None:
        """Its source has been read. From here on, the plan may hold the only copy of that."""
        function, new = self.function, self._new
        read.connector_digest, read.plan = function.connector_digest, self.round.plan.id
        read.position, read.given, read.at = new.position, new.given, new.at
        read.batch = new.batch if self._reading.replays else self._next_number(read.content)
        # A plugin whose cursor moved on gives the same rows again from the old one. Files may not.
        moves_on = not read.fingerprint and read.state not in (None, step.checkpoint.state)
        is_old = read.was_reread or self._reading.replays or read.repeats(self._last_content)
        read.replaceable = moves_on or is_old or not read.paths()
        read.for_accumulator = function.name in self.wiring.feeds
        step.source = self.round.reads[self._key] = read

    def _step(self, read: SourceRead | None, **given: Any) -> Run:
        given = {"reading": self._reading, "source": read} | given
        arguments = Arguments(
            self.agenda, self.state, self._new.position, reset=self.checkpoint.reset
        )
        step = self.run(self._new, arguments=arguments.all(), **given)
        is_other_kind = self.checkpoint.content.fingerprint and not self.function.spec.files
        if is_other_kind and self.function.kind == "publisher":  # that state was of files
            step.checkpoint = replace(step.checkpoint, state=None)
        return step

    def _is_same_batch(self, read: SourceRead, last: Contribution) -> bool:
        has_moved = not read.fingerprint and read.state not in (None, self.checkpoint.state)
        has_no_inputs = not (read.slots or read.fingerprint)  # so only a trigger brings a batch
        is_same = read.repeats(self._last_content) or (has_no_inputs and not self.asked)
        return read.was_reread or (is_same and not (has_moved or last.retracted))

    def _is_asked_again(self) -> bool:
        """Whether the plan names again a day that an accumulator with no key has already."""
        names = {p.name for p in self.function.spec.params if p.type in ("date", "datetime")}
        names.update(self.round.plan.options.get("each", ()))
        is_named = self.asked and names & self._new.params.keys() & self.round.given.keys()
        return bool(is_named) and self.function.name in self.wiring.feed_keyless

    def _cannot_tell(self, read: SourceRead, last: Contribution, is_edited: bool) -> bool:
        """Whether other rows than last time may be a correction as well as a new batch."""
        name, has_state = self.function.name, read.state is not None and not read.fingerprint
        is_believed = self.round.confirmed or read.is_incremental or has_state
        if is_believed or not last.rows or read.position < last.position:
            return False
        if name not in self.wiring.feed_accumulators or not self.function.outputs:
            return False
        if read.repeats(self._last_content) or (read.slots and not read.paths()):
            return False
        if not is_edited:
            return self._is_asked_again()
        is_new_query = not read.fingerprint and last.connector != self.function.connector_digest
        is_unknown = not (read.content.is_comparable(last.content) or read.has_wildcard)
        return (
            is_new_query
            or not any(read.content)
            or (is_unknown and name in self.wiring.feed_keyless)
        )

    def _new_batch(self, read: SourceRead | None, last: Contribution | None) -> Steps:
        """The worker says for which tables it is new, if any."""
        function, position = self.function, self._new.position
        is_late = position < self.checkpoint.position
        targets = self.targets(dict.fromkeys(function.outputs, position), "new")
        earlier = {table: self._last_rows(table) for table in targets}
        following = {table: self._next_rows(table) for table in targets if is_late}
        for table, target in targets.items():
            if not is_late:
                targets[table] = self.outputs.compared(target, earlier[table], skips_same=True)
            elif function.name in self.wiring.feed_keyless and not self.round.confirmed:
                targets[table] = self.outputs.compared(target, following[table], overlap_on=())
        skips = self._reading.skips_repeat or is_late
        self._reading = replace(self._reading, drops_same=not is_late, skips_repeat=skips)
        step = self._step(read, targets=targets)
        step.delivery = function.name, self.checkpoint.commit, self._reading.fingerprint
        result = yield step
        assert step.source is not None
        read = step.source
        self.round.notice(*read.notices)
        new = self._described(replace(self._new, batch=read.batch), read, result, last)
        # Where it returned None for new rows, that is noted too, for a replay.
        has_new_rows = read.paths() and not read.content.matches(self._last_content)
        is_noted = not result.is_repeat and bool(result.written or has_new_rows)
        is_new = function.kind == "subscriber" and not result.is_repeat
        for table in targets:
            written, old = result.written.get(table), earlier[table]
            if written and written.overlaps and (later := following[table]):
                raise stops.repeats_next_batch(
                    table, new.batch, later.batch, self.round.plan.staging
                )
            if old and (result.is_repeat or (written and written.is_same and not is_late)):
                self._note_source(table, old, new)
                if written and written.parts:
                    self.outputs.add_version(table, written, step, old.position, repeats=True)
            elif written or is_noted:
                is_new = True
                self.record(table, new, "new", written, step)
        number = last.batch if last and not is_new else new.batch
        step.batch = number if step.batch and (is_new or result.is_repeat) else None
        if is_new:
            self.count(new)
        elif (
            skips and (result.is_repeat or result.written) and not self.state.made.keys() & targets
        ):
            step.skipped = f"it has the same rows as batch {number}"
            step.skipped += ". A replay sends them again" * (function.kind == "subscriber")
        self._advance(read, result, number, is_late)

    def _last_rows(self, table: str) -> Contribution | None:
        new = self._new
        last = self.last_with(0, new.given, new.at, table)
        if not self.function.spec.params and not (
            last and (last.rows is not None or last.retracted)
        ):
            recent = islice(self.state.ledger(table).back(), _RECENT)
            return next((entry for entry in recent if entry.rows is not None), None)
        return last

    def _next_rows(self, table: str) -> Contribution | None:
        later = self.state.ledger(table).since(self._new.position + 1)
        return next((entry for entry in later if entry.rows is not None), None)

    def _note_edit_is_not_applied(self, read: SourceRead) -> None:
        if read.slots and not read.paths() and self.function.name in self.wiring.feed_accumulators:
            how = f"To load earlier files again with it, replay {self.name}."
            self.round.notice(
                f"{self.name} has new code, which applies to what it loads from now on. "
                + (how if read.fingerprint else "Only a reset reads its earlier rows again.")
            )

    def _described(
        self, new: Contribution, read: SourceRead, result: Result, last: Contribution | None
    ) -> Contribution:
        files = tuple((path, digest) for path, digest in read.read_now)
        repeats = ""
        if self.round.plan.reset and self.state.checkpoint(self.function.name).position:
            repeats = AFTER_RESET
        elif last and read.has_wildcard and not read.files:
            known = set(last.files)
            is_repeated = any(f in known or ("", f[1][:_DIGEST_KEPT]) in known for f in files)
            repeats = SAME_FILES if is_repeated else ""
        inputs = (f"{short(table)}@{number}" for table, number in new.read.items())
        is_unchanged = last and read.fingerprint and read.fingerprint == last.content.fingerprint
        return replace(
            new,
            origin=read.origin
            or (self.function.spec.connector if read.slots else None)
            or ", ".join(inputs),
            content=last.content
            if last and is_unchanged and not read.rows_digest
            else read.content,
            files=files,
            connector=self.function.connector_digest,
            is_incremental=not read.fingerprint and (read.is_incremental or result.moved_on),
            repeats=repeats,
        )

    def _note_source(self, table: str, old: Contribution, new: Contribution) -> None:
        """The same rows have come in another form, which a later read is to be compared with."""
        source = {name: getattr(new, name) for name in ("content", "files", "connector")}
        if any(new.content) and source != {name: getattr(old, name) for name in source}:
            ledger = self.state.ledger(table)
            ledger.put(replace(ledger.get(old.position) or old, **source), announced=False)

    def _advance(self, read: SourceRead, result: Result, batch: int, is_late: bool) -> None:
        """Move its checkpoint on, past what the source gave."""
        function, last = self.function, self.checkpoint
        # A read from before it began to append has its files listed, but not as loaded.
        is_unlisted = function.appends_to_table and not (read.files or read.was_reread)
        loaded = [[*file, ""] for file in read.read_now] if is_unlisted else read.files
        if read.known and read.plan == self.round.plan.id:  # an older read's may be out of date
            self.transaction.files.setdefault(function.name, []).extend(map(tuple, read.known))
        if loaded and read.committed is None:
            files = self.transaction.files.setdefault(function.name, [])
            files += [(*file[:3], batch) for file in loaded]
        if is_late or last.read_by > read.plan > 0:
            return
        last = replace(last, code=function.digest, read_by=read.plan)
        if function.kind == "publisher" or not result.is_repeat:
            last = replace(last, state=result.state)
        if result.moved_on or read.fingerprint:
            address = read.address or function.spec.connector
            last = replace(last, address=address if result.moved_on else None)
        elif last.address:
            last = replace(last, address=read.address or function.spec.connector)
        if read.paths():
            last = replace(last, content=read.content)
            if read.fingerprint and not (loaded or read.was_reread):
                last = replace(last, file_list="", files=0)  # it reads whole, and tracks no files
        self.checkpoint = last

    # Earlier batches

    def work_out(self, position: int, reason: Reason, owed_from: int = 0) -> Steps:
        found = (self.state.ledger(place).get(position) for place in self.function.places)
        entries = list(filter(None, found))
        if self.function.kind != "publisher" or reason == "retract":
            yield from super().work_out(position, reason, owed_from)
            now = filter(None, (self.state.ledger(p).get(position) for p in self.function.places))
            if self.last.files and all(entry.rows is None for entry in now):
                files = self.transaction.files.setdefault(self.function.name, [])
                files += [(path, digest, "", RETRACTED) for path, digest in entries[0].files]
            return
        old, self._key = (
            self.agenda.at(position) or entries[0],
            self.round.key_of(self.function.name, position),
        )
        self._new = replace(
            self.blank(position, old.batch, old.given, old.at, 0), params=old.params
        )
        self._reading = replace(self._how_to_read(None), reread=_files_of(old), replays=True)
        yield from self._replace(old, self.round.reads.get(self._key), "replay")

    def _replace(
        self, old: Contribution, read: SourceRead | None, reason: Reason, must_repeat: bool = False
    ) -> Steps:
        """Replace a batch's contribution to each table."""
        function = self.function
        if function.kind == "subscriber" and function.appends_to_destination:
            self.skipped = f"its destination already has batch {old.batch}"
            self.checkpoint = replace(self.checkpoint, code=function.digest)
            return
        # A table for which that read brought nothing new has its rows from an earlier batch.
        unchanged = {t: e for t in function.outputs if (e := self._unchanged_since(t, old))}
        positions = dict.fromkeys(function.outputs, old.position)
        if reason == "edit":
            positions |= {table: earlier.position for table, earlier in unchanged.items()}
        self.shows = max(positions.values(), default=0) if reason == "edit" else 0
        targets = self.targets(positions, reason)
        if must_repeat:
            targets = {t: replace(target, overlap_on=None) for t, target in targets.items()}
        for table in unchanged.keys() & targets if reason == "replay" else ():
            targets[table] = self.outputs.compared(
                targets[table], unchanged[table], skips_same=True
            )
        self._new = replace(self._new, position=old.position, batch=old.batch)
        self._reading = replace(self._reading, last=Content(), drops_same=False)
        step = self._step(read, targets=targets)
        result = yield step
        assert step.source is not None
        read = step.source
        self.round.notice(*read.notices)
        if must_repeat and not self.outputs.are_same(step, result):
            raise stops.correction_or_batch(self.name, old.batch, is_edited=self.is_edited(old))
        later = [e for e in self.agenda.later_than(old.position) if e.identity == old.identity]
        taken = next((entry for entry in later if read.repeats(entry.content)), None)
        if taken and not read.repeats(old.content):
            raise stops.source_has_later_batch(self.name, old.batch, taken.batch)
        new = replace(self._described(self._new, read, result, old), repeats=old.repeats)
        new = replace(new, is_incremental=old.is_incremental)
        for table in targets:
            written = result.written.get(table)
            is_same = read.content.matches(old.content) or (written and written.is_same)
            if reason == "replay" and table in unchanged and is_same:
                continue
            own = self.state.ledger(table).get(positions[table]) or new
            entry = replace(new, position=own.position, batch=own.batch)
            self.record(table, entry, reason, written, step)
        self.count(new)
        self._advance(read, result, old.batch, old.position < self.last.position)

    def _unchanged_since(self, table: str, batch: Contribution) -> Contribution | None:
        ledger = self.state.ledger(table)
        is_from_own_files = self.last.files and batch.files and not batch.content.rows
        if ledger.get(batch.position) or is_from_own_files:
            return None
        earlier = ledger.last_with(batch.identity) if batch.given else ledger.latest(batch.position)
        return earlier if earlier and earlier.position < batch.position else None

    def positions_of(self, due: Due) -> dict[str, int]:
        tables = self.function.outputs
        return {
            t: due.position for t in tables if not (due.old and self._unchanged_since(t, due.old))
        }

    def record(
        self, table: str, new: Contribution, reason: Reason, written: Written | None, step: Run
    ) -> None:
        super().record(table, replace(new, published=(table,)), reason, written, step)


def _files_of(entry: Contribution) -> tuple[tuple[str, str, str, int], ...]:
    return tuple((path, digest, "", entry.batch) for path, digest in entry.files if path)


def _without_known_files(read: SourceRead, last: Contribution) -> SourceRead:
    """When a publisher starts to append: without the files that its table already has."""
    known = {digest[:_DIGEST_KEPT] for _, digest in last.files}
    keep = [digest[:_DIGEST_KEPT] not in known for _, digest in read.read_now]
    slots, read_now = without_files(read.slots, keep), list(compress(read.read_now, keep))
    files = read.files or [[path, digest, ""] for path, digest in read.read_now]
    return replace(
        read,
        files=files,
        skips_when_empty=True,
        slots=slots,
        read_now=read_now,
        is_incremental=not all(keep) or read.is_incremental,
    )
