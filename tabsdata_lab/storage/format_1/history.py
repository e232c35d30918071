"""Works out the contributions and checkpoints of a format 1 lab, by going through its commits.

Format 1 kept a memory for each function, and each version named the one that it built on. Records
are plain JSON here, so that later changes to their classes leave this step as it is.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Function, Output
from tabsdata_lab.storage.records import LAST_POSITION, POSITIONS_A_PLAN

Json = dict[str, Any]

CURRENT = 2**31 - 1  # the `until` of a contribution that still holds
# No feed has a batch here. A replay or a retraction that reaches a contribution with this basis stops.
_UNKNOWN_BASIS = LAST_POSITION


@dataclass(slots=True, eq=False)
class Version:
    """A row of format 1's `versions`, with its origin, and then what is worked out for it."""

    table: str
    number: int
    commit: int
    run: int | None
    rows: int
    parts: list[list[Any]]  # each one's digest, rows and size; none if a vacuum has taken them
    copy_of: int | None
    identity: str
    stem: dict[str, int]  # for each publisher upstream, the newest of its batches in these rows
    key: list[str]
    base: int
    lineage: str
    depth: int
    absent: bool

    ledger: Entry | None = None
    shown: Entry | None = None  # the last contribution in it
    is_late: bool = False  # it was never HEAD: its commit also repeated the version before it
    changed: int = 0
    first: int = 0
    reset: int = 0
    checkpoint: Json = field(default_factory=dict)

    def origin(self) -> Json:
        names = ("identity", "key", "changed", "first", "reset", "absent")
        return {name: getattr(self, name) for name in names} | {"position": _position(self.shown)}


class Entry:
    """A contribution on top of the earlier ones. Versions share these, as a restore needs them all.

    Attributes:
        record: The fields of a `Contribution`.
        made: The version that has its rows, if it has any.
        newest: For each published table, the last entry with rows, up to this one.
    """

    __slots__ = ("batch", "below", "count", "made", "newest", "position", "record", "stored")

    def __init__(self, record: Json, made: Version | None, below: Entry | None) -> None:
        self.record, self.made, self.below = record, made, below
        self.position: int = record["position"]
        self.batch: int = max(record["batch"], below.batch if below else 0)  # the highest so far
        self.count: int = below.count + 1 if below else 1
        self.newest: dict[str, Entry] = below.newest if below else {}
        if made:
            self.newest = self.newest | dict.fromkeys(record["published"], self)
        self.stored: Stored | None = None


@dataclass(slots=True)
class Stored:
    """A row of `contributions`."""

    place: str
    record: Json
    since: int
    until: int = CURRENT


class Run(NamedTuple):
    function: Function
    plan: int  # whose data it ran on
    reset: int  # the plan that it started over for, or 0
    references: list[str]
    made: dict[str, Version]


class Memory(NamedTuple):
    function: Function
    saved: Json
    previous: Json


class Owed(NamedTuple):
    function: str
    pins: dict[str, int]
    stem: dict[str, int]
    since: int


def _position(entry: Entry | None) -> int:
    return entry.position if entry else 0


def _down(entry: Entry | None) -> Iterator[Entry]:
    while entry:
        yield entry
        entry = entry.below


def _below(ledger: Entry | None, position: int) -> Entry | None:
    return next((entry for entry in _down(ledger) if entry.position < position), None)


def _published(entries: Iterable[Entry]) -> list[str]:
    return sorted({table for entry in entries for table in entry.record["published"]})


def _is_source(function: Function) -> bool:
    return function.kind == "publisher" or not (function.spec.triggers or function.new_inputs)


def named_files(function: Function, digests: list[str]) -> list[list[str]]:
    """Files that were read whole left only their digests. A plain path is known from the spec."""
    paths = function.spec.files
    is_plain = len(paths) == len(digests) == 1 and set("*?[$").isdisjoint(paths[0])
    return [[paths[0] if is_plain else "", digest] for digest in digests]


class History:
    """Give it each commit in order, and then call `give_up`.

    Attributes:
        contributions, checkpoints, file_batches: What format 2 stores.
        sources: The position and the number of the batch that a source read, by name and commit.
    """

    def __init__(
        self,
        versions: dict[tuple[str, int], Version],
        files: dict[str, list[list[str]]],
        counted: Container[str],
        pinned: Container[str],
    ) -> None:
        """`counted` has the functions that must now see each batch, and `pinned` the tables of
        which a batch is still owed to one that reads them whole."""
        self._versions, self._files, self._counted = versions, files, counted
        self._pinned = pinned
        self._identities = {(version.table, version.identity) for version in versions.values()}
        self._heads: dict[str, Version] = {}
        self._ledgers: dict[str, Entry | None] = {}
        self._memories: dict[str, Json] = {}  # by place
        self._delivered: dict[str, set[int]] = defaultdict(set)
        self._commit = 0
        self.contributions: dict[str, list[Stored]] = defaultdict(list)
        self.checkpoints: dict[str, dict[int, Json]] = defaultdict(dict)
        self.file_batches: dict[str, list[int]] = {}
        self.sources: dict[tuple[str, int], tuple[int, int]] = {}

    def checkpoint(self, place: str) -> tuple[int, Json]:
        """The latest, and its commit."""
        return next(reversed(self.checkpoints[place].items()), (0, {}))

    # Commits

    def add_commit(
        self,
        commit: int,
        plan: int,
        made: list[Version],
        memories: list[Memory],
        runs: dict[int, Run],
    ) -> None:
        """`runs` are numbered in the order in which they ran."""
        self._commit = commit
        copies = {version.table: version for version in made if version.run is None}
        for version in made:
            if version.run is not None:
                version.is_late = version.table in copies
                runs[version.run].made[version.table] = version
        left = {each.function.name: each for each in memories}
        writers = {
            wrote: name
            for name, each in left.items()
            for wrote in each.saved.get("wrote", {}).items()
        }
        for number in sorted({version.run for version in made if version.run is not None}):
            table, version = next(iter(runs[number].made.items()))
            memory = left.pop(writers.get((table, version.identity), ""), None)
            self._ran(runs[number], memory.saved if memory else None)
        for function, saved, _ in left.values():
            self._ran(Run(function, plan, 0, [], {}), saved)
        for copy in copies.values():
            self._copied(copy)

    def add_restore(self, commit: int, copies: list[Version], memories: Iterable[Memory]) -> None:
        self._commit = commit
        for copy in copies:
            self._copied(copy)
        for function, saved, undone in memories:
            places = self._places(function, saved)
            if function.outputs:  # an inherited memory also names tables that others still write
                places = [t for t in places if self._identity(t) == saved.get("wrote", {}).get(t)]
            for table in {*places, *undone.get("bases", ())} if function.outputs else ():
                head = self._heads.get(table)
                self._set_ledger(table, head.ledger if head else None)
                if self.checkpoints[table]:
                    self.checkpoints[table][commit] = head.checkpoint if head else {}
                self._memories.pop(table, None)
            self._save(function, places, saved, self._read(None, saved))

    def _ran(self, run: Run, memory: Json | None) -> None:
        """There is no memory of a late run that only replaced, nor where a take-over erased it."""
        function = run.function
        places = self._places(function, memory) if memory else list(run.made)
        if not places:
            return
        last = self._memories.get(places[0], {})
        read = self._read(run, memory)
        if memory is None:
            numbers = {table: version.number for table, version in read.items()}
            seen = {table: [version.number, version.identity] for table, version in read.items()}
            is_late = any(version.is_late for version in run.made.values())
            memory = last | {"late_inputs": numbers} if is_late else {"read": seen}
            memory.setdefault("code", function.digest)
        record = {"plan": run.plan, "code": function.digest}
        record |= {"read": {table: version.number for table, version in read.items()}}
        if _is_source(function):
            self._source_ran(run, places, record, memory, last)
        elif function.kind == "subscriber":
            self._subscriber_ran(function, record, self._arrivals(function, read, memory, places))
        else:
            for table in places:
                self._transformer_ran(run, table, record, read, memory)
        self._save(function, places, memory, read)
        for version in run.made.values():
            version.checkpoint = self.checkpoint(version.table)[1]

    def _copied(self, copy: Version) -> None:
        """By a restore, or to keep HEAD as it was after a late batch."""
        table = copy.table
        head, old = self._heads[table], self._versions.get((table, copy.copy_of or 0))
        copy.first = copy.number
        if old:
            copy.shown, copy.reset, copy.checkpoint = old.shown, old.reset, old.checkpoint
            source = head if head.is_late else old
            copy.ledger, copy.changed = source.ledger, source.changed
        if old and head.is_late:
            copy.first = old.first
        else:
            self.checkpoints[table][self._commit] = copy.checkpoint
        self._heads[table] = copy
        self._set_ledger(table, copy.ledger)

    def add_owed(self, function: Function, owed: Owed) -> None:
        """One that has never run needs a checkpoint from which that work is due."""
        pinned = {t: self._versions.get((t, owed.pins.get(t, 0))) for t in function.spec.triggers}
        shown = {t: v.shown for t, v in pinned.items() if v and v.shown}
        if not shown or function.new_inputs or self.checkpoints[function.places[0]]:
            return
        due = max(map(_position, shown.values()))
        read = {
            table: [entry.record["added"] - 1 if entry.position == due else owed.pins[table]]
            for table, entry in shown.items()
        }
        for place in function.places:
            self.checkpoints[place].setdefault(0, {"read": read})

    def _places(self, function: Function, memory: Json) -> list[str]:
        """Without the tables that have been dropped since."""
        if function.kind == "subscriber":
            return list(function.places)
        wrote = memory.get("wrote", {}).items()
        dropped = {table for table, identity in wrote if (table, identity) not in self._identities}
        for table in dropped - self._heads.keys():
            for by_place in (self.checkpoints, self.contributions, self._ledgers, self._memories):
                by_place.pop(table, None)
        return [table for table in memory.get("bases", ()) if table not in dropped]

    def _identity(self, table: str) -> str | None:
        head = self._heads.get(table)
        return head.identity if head and not head.absent else None

    def _version(self, table: str, number: int, identity: str = "") -> Version | None:
        """None for one of an earlier table of that name."""
        found = self._versions.get((table, number))
        is_same = found and found.commit <= self._commit and identity in ("", found.identity)
        return found if is_same else None

    def _read(self, run: Run | None, memory: Json | None) -> dict[str, Version]:
        """The version of each upstream table that stood for HEAD."""
        found: dict[str, Version | None] = {}
        if memory is not None:
            found = {t: self._version(t, *seen) for t, seen in memory.get("read", {}).items()}
            found |= {t: self._version(t, n) for t, n in memory.get("late_inputs", {}).items()}
        elif run:
            found = {table: self._heads.get(table) for table in run.function.upstream_tables}
            for table, _, numbers in (each.partition("@") for each in run.references):
                if table in found and numbers:
                    found[table] = self._version(table, int(numbers.rpartition(".")[2]))
        return {table: each for table, each in found.items() if each and not each.absent}

    # Contributions

    def _source_ran(
        self, run: Run, places: list[str], record: Json, memory: Json, last: Json
    ) -> None:
        function, made = run.function, next(iter(run.made.values()), None)
        stem = made.stem if made else memory.get("stem", {})
        is_late = function.kind == "publisher" and stem != memory.get("stem", stem)
        old = None if run.reset else self._with_stem(run, places, stem)
        ledgers = list(filter(None, map(self._ledgers.get, places)))
        highest = max(map(_position, ledgers), default=0)
        position = old.position if old else max(run.plan * POSITIONS_A_PLAN, highest + 1)
        is_anew = run.reset and function.outputs
        number = 1 if is_anew else max((each.batch for each in ledgers), default=0) + 1
        number = old.record["batch"] if old else number
        self.sources[function.name, self._commit] = position, number
        record = record | {"position": position, "batch": number, "identity": "0"}
        if function.kind == "publisher":
            loaded = self._newly_loaded(run, memory, last, number)
            record |= _described(function, memory, last, loaded, old, is_late=is_late)
        if is_late:
            # It stands apart, as a batch with other parameters does, so that a repeat or an edit
            # still means the batch that the source gave last.
            record |= {"basis": position, "identity": str(position)}
        if function.kind == "subscriber":
            if not ledgers or stem != last.get("stem", {}):
                self._deliver(places[0], record)
            return
        for table in places:
            if table in run.made or (record.get("files") and stem != last.get("stem")):
                self._record(run, table, [record | {"published": [table]}])

    def _with_stem(self, run: Run, places: list[str], stem: dict[str, int]) -> Entry | None:
        """The batch that a source's run did again, if it did."""
        shown = (head.shown for head in map(self._heads.get, places) if head)
        same = (entry for entry in shown if entry and entry.made and entry.made.stem == stem)
        old = max(same, key=_position, default=None)
        bases = (self._versions.get((new.table, new.base)) for new in run.made.values())
        is_kept = any(base and _position(base.shown) >= _position(old) for base in bases)
        return None if is_kept else old

    def _newly_loaded(self, run: Run, memory: Json, last: Json, batch: int) -> list[list[str]]:
        name, before = memory.get("file_list", ""), last.get("files", 0)
        files = self._files.get(name, [])
        if name not in self.file_batches:
            # After a restore, a new list began with the entries of the old one.
            earlier = last.get("file_list", "")
            is_copy = not run.reset and files[:before] == self._files.get(earlier, [])[:before]
            self.file_batches[name] = self.file_batches.get(earlier, [])[: before * is_copy]
        batches = self.file_batches[name]
        new = files[len(batches) : memory.get("files", 0)]
        # When it began to append, it passed over the files that its table already had.
        builds_on = not run.made or any(version.base for version in run.made.values())
        known = set(last.get("digests", ())) if builds_on and not run.reset else set()
        batches += [batch * (digest[:16] not in known) for _, digest in new]
        return [file for file in new if file[1][:16] not in known]

    def _taken(self, function: Function, read: dict[str, Version], memory: Json) -> list[Entry]:
        """The batches that `@NEW` gave a run."""
        taken: list[Entry] = []
        for table in read.keys() & function.new_inputs:
            lineage, depth, _ = memory.get("consumed_before", {}).get(table, ("", 0, ""))
            head = read[table]
            for entry in _down(head.shown):
                if made := entry.made:
                    if made.lineage != head.lineage or (
                        made.lineage == lineage and made.depth <= depth
                    ):
                        break
                    taken.append(entry)
        return taken

    def _arrivals(
        self, function: Function, read: dict[str, Version], memory: Json, places: list[str]
    ) -> list[Entry]:
        """The batches that a run was the first to be given, or else the one that it did again."""
        if taken := self._taken(function, read, memory):
            return taken
        shown = [
            e for table in function.spec.triggers if table in read and (e := read[table].shown)
        ]
        head = self._heads.get(places[0])
        after = _position(head.shown if head else self._ledgers.get(places[0]))
        newest = max(map(_position, shown), default=0)
        return [
            entry
            for each in shown
            for entry in each.newest.values()
            if entry.position > after or entry.position == newest
        ]

    def _subscriber_ran(self, function: Function, record: Json, arrivals: list[Entry]) -> None:
        place = function.places[0]
        if function.new_inputs:
            arrivals = [e for e in arrivals if e.made and e.made.table in function.new_inputs]
        records = _by_position(record, arrivals)
        if records[1:] and function.new_inputs and not function.delivers_each_batch:
            records[-1]["first"] = records[0]["position"]
        for each in records:
            ledger = self._ledgers.get(place)
            self._deliver(
                place, each | {"batch": max(each["batch"], ledger.batch + 1 if ledger else 1)}
            )

    def _deliver(self, place: str, record: Json) -> None:
        """A destination keeps all its contributions, so only the highest stays in its ledger."""
        position, last = record["position"], self._ledgers.get(place)
        if position not in self._delivered[place]:
            self._delivered[place].add(position)
            self.contributions[place].append(Stored(place, record | {"rows": 0}, self._commit))
            highest = {"position": max(position, _position(last)), "batch": record["batch"]}
            self._ledgers[place] = Entry(highest, None, None)

    def _transformer_ran(
        self, run: Run, table: str, record: Json, read: dict[str, Version], memory: Json
    ) -> None:
        function, made = run.function, run.made.get(table)
        arrivals = self._arrivals(function, read, memory, [table])
        is_new = bool(self._taken(function, read, memory))
        unknown = {"position": run.plan * POSITIONS_A_PLAN, "batch": 0, "published": []}
        records = _by_position(record, arrivals) or [record | unknown | {"basis": _UNKNOWN_BASIS}]
        if function.new_inputs and not is_new:
            # Only a lookup had changed.
            base = self._versions.get((table, made.base)) if made else None
            appends = function.outputs[table].behaviour.only_adds_rows
            if not made or (base and base.rows == made.rows and appends):
                self._record(run, table, [])
                return
        if table in function.accumulated or function.new_inputs:
            earliest, records = records[0]["position"], records[-1:]
            records[0]["published"] = _published(arrivals)
            if is_new and earliest < records[0]["position"]:
                is_counted = function.accumulates or function.name in self._counted
                records[0]["covers" if is_counted else "first"] = earliest
        self._record(run, table, records)

    def _record(self, run: Run, table: str, records: list[Json]) -> None:
        """Put a run's contributions into a table's ledger. It may have made no version."""
        made, head, ledger = run.made.get(table), self._heads.get(table), self._ledgers.get(table)
        if made is None:
            for record in (each for each in records if each["position"] > _position(ledger)):
                ledger = Entry(_numbered(record, None, ledger), None, ledger)
            self._set_ledger(table, ledger)
            return
        output, base = run.function.outputs[table], self._versions.get((table, made.base))
        appends, starts_over = output.behaviour.only_adds_rows, bool(run.reset) and not base
        made.changed, made.reset = (head.changed, head.reset) if head else (made.number, 0)
        made.first = made.number
        if starts_over or (appends and head and not head.absent and head.lineage != made.lineage):
            made.reset = run.reset or run.plan

        position = records[0]["position"] if records else LAST_POSITION
        ledger = None if starts_over else ledger
        earlier = {
            e.position: e for e in takewhile(lambda e: e.position >= position, _down(ledger))
        }
        if table not in run.function.accumulated:
            top = _below(ledger, position)
        elif base:
            top = self._to_build_on(ledger if base is head else base.ledger, records)
            is_snapshot = top and top.made and top.record["mode"] == "replace" and not top.made.base
            if top and top.below and appends and is_snapshot and table not in self._pinned:
                # The earlier snapshots are not in the table, so `@NEW` must not give them.
                top = Entry(top.record | {"base": 0}, top.made, None)
        else:
            top = None

        for record in records:
            old = earlier.get(record["position"])
            record = _numbered(record, old, top) | _rows(made, base, top, output)
            record["repeats"] = "(reset)" if starts_over and head else ""
            if old and old.made and made.parts and old.made.parts == made.parts:
                record |= {name: old.record.get(name) for name in ("version", "added", "change")}
                made.first = head.first if head and head.shown is old else made.number
            else:
                made.changed = made.number
                record |= (
                    {"added": old.record["added"], "change": "edit"} if old and old.made else {}
                )
            top = Entry(record, made, top)
        made.shown = next((entry for entry in _down(top) if entry.made), None)
        for entry in reversed(earlier.values()):
            if entry.made and entry.made.is_late and entry.position > _position(top):
                top = Entry(entry.record, entry.made, top)
        made.ledger, self._heads[table] = top, made
        self._set_ledger(table, top)

    @staticmethod
    def _to_build_on(ledger: Entry | None, records: list[Json]) -> Entry | None:
        """Format 1 added rows at the end. If they came out of order, their entry is moved there."""
        position = records[0]["position"] if records else LAST_POSITION
        while ledger and (ledger.made.is_late if ledger.made else ledger.position >= position):
            ledger = ledger.below
        for record in records:
            earliest: int = record.get("covers") or position
            if earliest > _position(ledger):
                continue
            # No run of today's could make these contributions again, one by one.
            mixed = {"basis": _UNKNOWN_BASIS, "covers": earliest}
            for entry in _down(ledger):
                if entry.position < earliest or mixed.items() <= entry.record.items():
                    break
                entry.record |= mixed | {
                    "covers": min(earliest, entry.record.get("covers", earliest))
                }
            record |= mixed | {"position": max(position, _position(ledger) + 1)}
        return ledger

    def _set_ledger(self, table: str, ledger: Entry | None) -> None:
        """End the rows that it no longer has, and add those that are new to it."""
        old, new = self._ledgers.get(table), ledger
        while old is not new:
            if old and old.stored and (not new or old.count >= new.count):
                old.stored.until, old = self._commit, old.below
            elif new:
                new.stored = Stored(table, new.record, self._commit)
                self.contributions[table].append(new.stored)
                new = new.below
        self._ledgers[table] = ledger

    # Checkpoints

    def _save(
        self, function: Function, places: list[str], memory: Json, read: dict[str, Version]
    ) -> None:
        if not places:
            return
        place = max(places, key=lambda each: _position(self._ledgers.get(each)))
        ledgers = list(filter(None, map(self._ledgers.get, places)))
        causes = filter(None, map(read.get, function.new_inputs or function.spec.triggers))
        feed = {table for version in causes if version.shown for table in version.shown.newest}
        checkpoint = {
            name: memory.get(name) for name in ("code", "state", "read_by", "file_list", "files")
        }
        checkpoint |= {
            "read": {table: self._seen(table, memory) for table in memory.get("read", ())},
            "position": _position(self._ledgers.get(place)),
            "batch": max((ledger.batch for ledger in ledgers), default=0),
            "feed": [] if _is_source(function) else sorted(feed),
            "whole": [table for table in function.other_inputs if table not in function.new_inputs],
            "content": memory.get("fingerprint") and [memory["fingerprint"]],
            "address": _has_cursor(function, memory) and function.spec.connector,
        }
        checkpoint = {name: value for name, value in checkpoint.items() if value}
        for each in places:
            self.checkpoints[each][self._commit], self._memories[each] = checkpoint, memory

    def _seen(self, table: str, memory: Json) -> list[Any]:
        seen, head = self._version(table, *memory["read"][table]), self._heads.get(table)
        late = self._version(table, memory.get("late_inputs", {}).get(table, 0))
        if seen and late and late.number > seen.number:
            if late.is_late:
                seen = self._versions[table, late.number + 1]
            elif table in memory.get("consumed", ()):
                seen = late
        if seen is None:
            return [0]
        first = head.first if head and head.identity == seen.identity else seen.first
        return [seen.number, seen.identity, first, seen.reset]

    # What is left to do

    def give_up(
        self, function: Function, table: str, owed: list[Owed], canceled: Container[int]
    ) -> None:
        """A function is not to run on the batches of `canceled` plans. Nor did format 1 run it on a
        batch of a table that it reads whole, unless that was owed or in HEAD."""
        place, head = function.places[0], self._heads.get(table)
        pinned = (self._versions.get((table, each.pins.get(table, 0))) for each in owed)
        due = {_position(version.shown) for version in pinned if version}
        is_whole = table not in function.new_inputs
        seen = self.checkpoint(place)[1].get("read", {}).get(table, [CURRENT * is_whole])[0]
        ended = {row.record["position"]: row.until for row in self.contributions[place]}
        for row in self.contributions[table]:
            batch, position = row.record, row.record["position"]
            is_unread = row.until == CURRENT and batch.get("added", 0) > seen
            is_missed = is_whole and is_unread and head and _position(head.shown) != position
            # Through `@NEW`, the next run took a canceled batch along.
            is_canceled = (
                batch["plan"] in canceled and position not in ended and (is_whole or is_unread)
            )
            if (
                (is_missed or is_canceled)
                and position not in due
                and ended.get(position) != CURRENT
            ):
                record = {name: batch[name] for name in ("position", "batch", "plan")}
                record |= {"code": function.digest, "basis": position, "retracted": True}
                for each in function.places:
                    self.contributions[each].append(Stored(each, record, ended.get(position, 0)))
                ended[position] = CURRENT

    def keep_delivery(self, function: Function, owed: list[Owed], lab_id: str) -> None:
        """A destination may have the next delivery already, under the key that format 1 gave it."""
        place, pins = function.places[0], owed[0].pins if owed else {}
        (commit, checkpoint), memory = self.checkpoint(place), self._memories.get(place, {})
        heads = {
            t: self._versions.get((t, pins.get(t, 0)), self._heads.get(t))
            for t in function.upstream_tables
        }
        read = {table: head for table, head in heads.items() if head and not head.absent}
        stem: dict[str, int] = {}
        for head in filter(None, map(read.get, function.spec.triggers or function.other_inputs)):
            stem |= {name: max(batch, stem.get(name, 0)) for name, batch in head.stem.items()}
        taken = self._taken(function, read, {"consumed_before": memory.get("consumed", {})})
        whole = [_position(read[t].shown) for t in function.spec.triggers if t in read]
        positions = set(map(_position, taken) if function.new_inputs else sorted(whole)[-1:])
        if positions := positions - self._delivered[place]:
            facts = repr((lab_id, function.name, commit, sorted(stem.items())))
            key = hashlib.sha256(facts.encode()).hexdigest()[:32]
            self.checkpoints[place][commit] = checkpoint | {"attempt": [key, *sorted(positions)]}


def _has_cursor(function: Function, memory: Json) -> bool:
    """A file source's state is only its columns' types."""
    return bool(memory.get("state")) and not (memory.get("fingerprint") or function.spec.files)


def _described(
    function: Function,
    memory: Json,
    last: Json,
    loaded: list[list[str]],
    old: Entry | None,
    *,
    is_late: bool,
) -> Json:
    """What a publisher's source gave. Its memory of a late batch is still that of the newer one."""
    files = loaded or ([] if is_late else named_files(function, memory.get("digests", [])))
    files = files or (old.record.get("files", []) if old else [])
    paths = [path for path, _ in files if path]
    more = f" and {len(paths) - 3:,} more" * (len(paths) > 3)
    has_moved = _has_cursor(function, memory) and memory["state"] != last.get("state")
    return {
        "origin": ", ".join(paths[:3]) + more or function.spec.connector,
        "content": None if is_late or "fingerprint" not in memory else [memory["fingerprint"]],
        "files": files,
        "connector": function.connector_digest,
        "is_incremental": is_late or has_moved or (old and old.record.get("is_incremental")),
    }


def _by_position(record: Json, arrivals: list[Entry]) -> list[Json]:
    grouped: dict[int, list[Entry]] = defaultdict(list)
    for entry in arrivals:
        grouped[entry.position].append(entry)
    return [
        record
        | {
            "position": position,
            "basis": position,
            "identity": str(position),
            "batch": max(entry.record["batch"] for entry in entries),
            "published": _published(entries),
            "origin": ", ".join(
                dict.fromkeys(f"{short(e.made.table)}@{e.made.number}" for e in entries if e.made)
            ),
        }
        for position, entries in sorted(grouped.items())
    ]


def _numbered(record: Json, old: Entry | None, below: Entry | None) -> Json:
    number = max(record["batch"], below.batch + 1 if below else 1)
    return record | {"batch": old.record["batch"] if old else number}


def _rows(made: Version, base: Version | None, below: Entry | None, output: Output) -> Json:
    """What a merge was given is not stored, unless the table began with it."""
    before = next((entry.made for entry in _down(below) if entry.made), None)
    mode = output.mode
    is_whole = mode == "replace" or (mode == "merge" and not base)
    parts = made.parts if is_whole else []
    return {
        "mode": mode,
        "key": output.merge_key,
        "is_cumulative": mode == "replace" and bool(made.base),
        "version": made.number,
        "added": made.number,
        "base": made.base
        if base and base.shown and base.shown.made is before
        else before and before.number,
        "rows": made.rows - (base.rows if base and not is_whole else 0),
        "parts": parts,
        "removed": mode != "append" and not parts,
    }
