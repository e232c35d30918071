"""One plan as a state machine: outcomes go in, and steps come out.

Only the planner changes the plan's runs and staged results, and a commit changes them only once it
has been written.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import NamedTuple

from tabsdata_lab.engine.planner.counting import CountingTurn, gathers
from tabsdata_lab.engine.planner.newest import NewestTurn
from tabsdata_lab.engine.planner.reports import correction_notices, references_read
from tabsdata_lab.engine.planner.sources import SourceTurn
from tabsdata_lab.engine.planner.staged_results import StagedResults, is_only_copy, signature
from tabsdata_lab.engine.planner.stages import plan_stages
from tabsdata_lab.engine.planner.state import State
from tabsdata_lab.engine.planner.steps import (
    Commit,
    Committed,
    Failed,
    NextValue,
    Outcome,
    Reported,
    Retrying,
    Run,
    SourceStaged,
    Started,
    Succeeded,
)
from tabsdata_lab.engine.planner.transaction import Correction, Round, Transaction
from tabsdata_lab.engine.planner.turn import Steps, Turn, agenda_of
from tabsdata_lab.engine.recovery import clear_uncommitted
from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.executors.process import OMITTED
from tabsdata_lab.model.names import short
from tabsdata_lab.model.wiring import reachable
from tabsdata_lab.storage.folder import part_path
from tabsdata_lab.storage.plans import Options, PlanRecord, RunRecord
from tabsdata_lab.storage.records import LAST_POSITION, POSITIONS_A_PLAN, Part, now
from tabsdata_lab.worker.task import Result, SourceRead

LOG_START_KEPT, LOG_END_KEPT = 32_000, 128_000  # characters of each run's log


class Progress(NamedTuple):
    """What is saved of a running plan. `runs` are those changed since an earlier `revision`."""

    revision: int
    runs: list[RunRecord]
    pending: dict[str, int]
    reads: dict[str, SourceRead]


@dataclass
class _Going:
    """A turn that has begun, and the record of its run that is under way."""

    turn: Turn
    steps: Steps
    run: RunRecord | None = None


class Planner:
    """Each stage waits for those before it. It then does one transaction for each batch that an
    earlier plan owes it, in order, and last the plan's own. A backfill does all that for each value."""

    def __init__(self, plan: PlanRecord, state: State, staged: StagedResults) -> None:
        self.plan = plan
        self.state = state
        self.staged = staged
        self.commit = state.pin  # the last that it knows of
        self.has_failed = False
        self._steps: deque[Run | Commit | NextValue] = deque()
        self.runs: list[RunRecord] = []
        self._revisions, self._numbers = count(1), count(1)
        self._changed: dict[int, tuple[int, RunRecord]] = {}  # by run number, the latest last
        self._members = set(plan.functions)
        self._stages = plan_stages(state.graph, self._members)
        self._recomputed: set[str] = set()  # tables that a worker made in this plan
        self._corrections: dict[str, Correction] = {}
        self._going: dict[str, _Going] = {}  # by function
        self._waiting: dict[str, set[str]] = {}
        self._followers: dict[str, list[str]] = {}
        self._unfinished_turns: dict[int, int] = {}  # by stage
        self._ready: deque[tuple[Transaction, str]] = deque()
        self._first_round = min(plan.options.get("done", 0), plan.values_in_all - 1)
        plan.options.pop("latest", None)  # of the plan that it continues
        if "each" in plan.options and not self._first_round:
            plan.options["repeats"] = 0
        self.start_round(self._first_round)

    def start_round(self, index: int) -> None:
        plan, state, is_first = self.plan, self.state, index == self._first_round
        # The plan that a recovery continues has read its batches, and a preview has not.
        reset = plan.id if plan.kind == "commit" else plan.staging
        self.round = Round(
            plan,
            index,
            plan.id * POSITIONS_A_PLAN + index,
            plan.given(index),
            plan.options["at"],
            set(plan.named),
            set(plan.renew if is_first else ()),
            reset if plan.reset and not index else 0,
            self.staged.reads,
        )
        self._own_runs = {
            name: self._new_run(name, number, None)
            for number, stage in enumerate(self._stages)
            for name in stage.functions
        }
        self._latest: dict[tuple[str, int | None], tuple[int, int]] = {
            (name, None): (run.number, 0) for name, run in self._own_runs.items()
        }
        self._is_repeat = not self._members.isdisjoint(state.wiring.accumulators)
        if "each" in plan.options:
            plan.options |= Options(round=index, latest=list(self._latest.values()))
        for name in plan.named if self.round.corrects else ():
            agenda = agenda_of(state.graph.functions[name], state, self.round)
            for position in plan.options.get("retract", [])[1:]:
                agenda.add(position, "retract")
            for position in plan.options.get("replay", ()):
                old = agenda.own.get(position)
                if not (old and plan.kind == "recover" and old.plan >= plan.staging):
                    agenda.add(position, "replay")
        self._awaited = [set(stage.after) for stage in self._stages]
        self._blocked: dict[int, str] = {}  # by stage
        self._unfinished_stages = len(self._stages)
        self._ready_stages = deque(
            (i, 0) for i, stage in enumerate(self._stages) if not stage.after
        )
        self._advance()

    @property
    def done(self) -> bool:
        return not (self._unfinished_stages or self._steps)

    def next_step(self) -> Run | Commit | NextValue | None:
        """None until another outcome has been recorded."""
        return self._steps.popleft() if self._steps else None

    def record(self, outcome: Outcome) -> None:
        step, run = outcome.step, outcome.step.run
        self._touch(run)
        match outcome:
            case Started():
                run.attempts, run.started_at = outcome.attempt, run.started_at or outcome.at
                run.status, run.reason, run.progress = "running", None, {"phase": "starting"}
                run.stopped_at = None
            case Reported():
                run.progress = outcome.progress or run.progress
                run.log = _bounded(run.log + outcome.log)
            case Retrying():
                run.error, run.reason = outcome.error, outcome.note
                run.log = _bounded(f"{run.log}{outcome.note}\n")
                run.progress = {"phase": "waiting to retry"}
            case SourceStaged():
                turn = self._going[run.function].turn
                assert isinstance(turn, SourceTurn)
                turn.staged(step, outcome.read)
                self.plan.pending[run.function] = self.state.checkpoint(run.function).commit
            case Succeeded():
                run.stopped_at, run.error = outcome.at, None
                if step.function.kind != "subscriber" and step.action != "read":
                    self.staged.add_result(step, outcome.result)
                self._recomputed.update(outcome.result.written)
                self._resume(step.transaction, run.function, step, outcome.result)
            case Failed():
                run.stopped_at, run.error = outcome.at, outcome.error
                if step.function.kind == "publisher":
                    run.arguments = step.source.slots if step.source else None
                elif all(argument.is_stored for argument in step.arguments):
                    run.arguments = [argument.slot() for argument in step.arguments]
                if step.advice and run.error:
                    run.error = f"{run.error.rstrip()}\n{step.advice}"
                self._fail(step.transaction, run, outcome.reason)
        self._advance()

    def has_only_copy(self, publisher: str, read: SourceRead) -> bool:
        """Whether a batch that has just been read would be lost for good in a crash."""
        checkpoint = self.state.checkpoint(publisher)
        is_only = is_only_copy(publisher, read, self.state.graph, checkpoint, set())
        return is_only and self.plan.kind != "preview"

    def progress(self, since: int) -> Progress:
        newer = list(takewhile(lambda each: each[0] > since, reversed(self._changed.values())))
        revision, runs = newer[0][0] if newer else since, [run for _, run in reversed(newer)]
        return Progress(revision, runs, self.plan.pending, self.staged.reads)

    def progress_after(self, step: Commit, commit: int, since: int) -> Progress:
        """As it will be once this commit is written. It is saved in the same transaction."""
        progress, (done, pending, reads) = self.progress(since), self._effects(step, commit)
        runs = {run.number: run for run in progress.runs}
        runs |= {run.number: replace(run, status="committed") for run in done}
        return Progress(progress.revision, list(runs.values()), pending, reads)

    def committed(self, step: Commit, commit: Committed) -> None:
        """Go on from a commit. In a preview, the versions' parts stay staged."""
        state, changes, transaction = self.state, commit.changes, step.transaction
        self.commit = commit.number

        def stored(parts: tuple[Part, ...]) -> tuple[Part, ...]:
            return (
                tuple(part._replace(path=part_path(part.digest)) for part in parts)
                if commit.at
                else parts
            )

        if commit.at:
            done, self.plan.pending, reads = self._effects(step, commit.number)
            self.staged.reads.update(reads)
            for run in done:
                run.status = "committed"
                if changes.is_empty:  # or else it has been saved so
                    self._touch(run)
        for new in changes.versions:
            written = {"plan": self.plan.id, "commit": commit.number, "committed_at": commit.at}
            state.heads[new.table] = replace(new, parts=stored(new.parts), **written)  # type: ignore[arg-type]
            state.previewed |= {} if commit.at else {(new.table, new.number): new}
            del state.made[new.table]
        for place in transaction.places(state):
            if ledger := state.ledgers.get(place):
                ledger.mark_committed(state.head(place), stored)
                state.written_in |= {place: commit.number} if commit.at else {}
        for name, checkpoint in changes.checkpoints.items():
            state.checkpoints[name] = replace(checkpoint, commit=commit.number)
        for table, correction in transaction.corrections.items():
            self._corrections[table] = correction + self._corrections.get(table)
        self._is_repeat &= not changes.contributions
        self._notice(transaction.notices)
        if transaction.is_own:
            self._close_stage(transaction.stage)
        else:
            self._ready_stages.append((transaction.stage, transaction.horizon))
        self._advance()

    def next_value(self) -> None:
        """Forget what a backfill staged for its last value. `start_round` then goes on."""
        self.plan.options["repeats"] += self._is_repeat
        if self.plan.kind not in ("preview", "commit"):
            self.staged = StagedResults()
            self.plan.options["done"] = self.round.index + 1
        self.plan.pending = {name: self.state.checkpoint(name).commit for name in self.plan.named}

    def end(self, status: str, reason: str) -> None:
        """Nothing more will run or commit. `reason` is for the runs that have not finished."""
        if self._corrections and (status == "previewed" or self.plan.kind != "preview"):
            undo = (
                None if status == "previewed" else self.state.history.restore_point(self.state.pin)
            )
            self._notice(correction_notices(self._corrections, undo))
        if status == "committed" and "each" in self.plan.options:
            self.plan.options["done"] = self.plan.values_in_all
        if status in ("committed", "previewed") and "each" in self.plan.options:
            self.plan.options["repeats"] += self._is_repeat
        if status == "previewed":
            made = self.staged.preview["tables"] = {}
            for (table, number), new in sorted(self.state.previewed.items()):
                first = made.get(table, {"old": number - 1})["old"]
                made[table] = {"old": first, "new": number, "parts": new.parts, "key": new.key}
        elif status != "committed":
            for run in self.runs:
                if run.status == "running":
                    run.stopped_at = now()
                if run.status in ("waiting", "running"):
                    self._set(run, "canceled" if status == "canceled" else "on_hold", reason)
            for run in clear_uncommitted(self.runs):
                self._touch(run)

    def _effects(
        self, step: Commit, commit: int
    ) -> tuple[list[RunRecord], dict[str, int], dict[str, SourceRead]]:
        """The runs that a commit completes, and the plan's pending functions and reads after it."""
        transaction = step.transaction
        done = [run for run in transaction.runs if run.status == "done"]
        pending, reads = dict(self.plan.pending), dict(self.staged.reads)
        for name in transaction.functions if transaction.is_own else ():
            pending.pop(name, None)
        for key, read in reads.items() if transaction.is_own else ():
            name = key.partition("@")[0]
            is_own = name in transaction.checkpoints and key == self.round.key_of(name)
            if is_own and read.committed is None:
                reads[key] = replace(read, committed=commit)
        return (
            done,
            pending | dict.fromkeys(pending.keys() & step.changes.checkpoints, commit),
            reads,
        )

    def _set(self, run: RunRecord, status: str, reason: str | None) -> None:
        run.status, run.reason = status, reason
        self._touch(run)

    def _touch(self, run: RunRecord) -> None:
        self._changed.pop(run.number, None)
        self._changed[run.number] = next(self._revisions), run

    def _notice(self, sentences: Iterable[str]) -> None:
        self.plan.notices += [s for s in dict.fromkeys(sentences) if s not in self.plan.notices]

    def _new_run(self, name: str, stage: int, owed_from: int | None) -> RunRecord:
        function, number = self.state.graph.functions[name], next(self._numbers)
        stage += self.round.index * len(self._stages)
        run = RunRecord(
            self.plan.id, number, name, function.kind, function.version, stage, owed_from
        )
        run.params = self.round.given if "each" in self.plan.options else None
        self.runs.append(run)
        self._touch(run)
        return run

    def _advance(self) -> None:
        while self._ready or self._ready_stages:
            if self._ready:
                self._begin_turn(*self._ready.popleft())
            else:
                self._begin_transaction(*self._ready_stages.popleft())

    def _begin_transaction(self, index: int, after: int) -> None:
        """The next one of a stage. `after` is the horizon of its last."""
        stage = self._stages[index]
        upstream = [self._blocked[other] for other in sorted(stage.after) if other in self._blocked]
        horizon, plan = min(
            filter(
                None, (self._next_owed(name, after, bool(upstream)) for name in stage.functions)
            ),
            default=(LAST_POSITION, 0),
        )
        if horizon == LAST_POSITION and upstream:
            self._block(index, upstream[0])
            return
        owed_from = plan if plan not in (0, self.plan.id) else None
        is_own = horizon == LAST_POSITION
        self._sweep(
            Transaction(index, stage.functions, horizon, is_own, owed_from), stage.functions
        )

    def _next_owed(self, name: str, after: int, is_blocked: bool) -> tuple[int, int] | None:
        """The position and the plan of a batch that is to commit by itself, before the plan's own."""
        function = self.state.graph.functions[name]
        if name not in self.state.wiring.feeds or not (
            function.spec.triggers or function.kind == "subscriber"
        ):
            return None
        agenda, delivers = (
            agenda_of(function, self.state, self.round),
            function.kind == "subscriber",
        )
        if not agenda.positions or (
            self.round.reset and (not delivers or name in self.round.named)
        ):
            return None
        last = agenda.newest()
        after = max(after, last.position if last and not function.appends_to_destination else 0)
        position = next((each for each in agenda.positions if each > after), None)
        if (
            position is None
            or gathers(function)
            or not (delivers or self.state.checkpoint(name).read)
        ):
            return None
        plan = agenda.plans[position]
        is_followed = delivers and (position != agenda.positions[-1] or is_blocked)
        return (position, plan) if plan not in (0, self.plan.id) or is_followed else None

    def _sweep(self, transaction: Transaction, names: Iterable[str]) -> None:
        """Give these functions a turn each. Only a loop has its functions take more than one."""
        wanted, waits = set(names), self._stages[transaction.stage].waits
        transaction.paused.clear()
        self._unfinished_turns[transaction.stage] = len(wanted)
        for name in filter(wanted.__contains__, transaction.functions):
            self._waiting[name] = waits[name] & wanted
            for other in self._waiting[name]:
                self._followers.setdefault(other, []).append(name)
            if not self._waiting[name]:
                self._ready.append((transaction, name))

    def _begin_turn(self, transaction: Transaction, name: str) -> None:
        waits, wiring = self._stages[transaction.stage].waits[name], self.state.wiring
        if not transaction.paused.isdisjoint(waits):
            transaction.paused.add(name)
        if blocking := sorted(waits & transaction.blocked.keys()):
            transaction.blocked[name] = transaction.blocked[blocking[0]]
            if transaction.is_own and (run := self._own_runs.pop(name, None)):
                self._set(run, "on_hold", transaction.blocked[name])
        elif name not in transaction.paused or name in wiring.in_loops:
            kind = CountingTurn if name in wiring.feeds else NewestTurn
            kind = kind if wiring.declared(name).tables else SourceTurn
            turn = kind(self.state.graph.functions[name], self.state, self.round, transaction)
            self._going[name] = _Going(turn, turn.steps())
            self._resume(transaction, name, None, None)
            return
        self._end_turn(transaction, name)

    def _resume(
        self, transaction: Transaction, name: str, step: Run | None, result: Result | None
    ) -> None:
        """Go on with a turn until it needs a worker, or ends."""
        going, kept = self._going[name], None
        while True:
            turn = going.turn
            try:
                following = going.steps.send(result)  # type: ignore[arg-type]
            except StopIteration:
                following = None
            except TabsdataError as error:
                self._fail(transaction, going.run or self._run_for(transaction, name), str(error))
                return
            if step and result and step.action != "read":
                self._notice(result.notices)
                self._done(
                    step,
                    result,
                    *((None, None) if following else (turn.skipped, turn.remark)),
                    kept,
                )
                going.run = None
            if following is None:
                if going.run or (transaction.is_own and name in self._own_runs):
                    reason = turn.skipped or "it is up to date"
                    self._set(going.run or self._run_for(transaction, name), "skipped", reason)
                self._end_turn(transaction, name)
                return
            step, step.transaction = following, transaction
            step.run = going.run = run = going.run or self._run_for(transaction, name)
            run.read, run.batch = references_read(step), step.batch
            run.params = step.shown or run.params
            if (result := self._kept_result(step)) is None:
                if self.plan.kind == "commit" and step.function.kind != "subscriber":
                    reason = "what it reads has changed since the preview. Preview again."
                    self._fail(transaction, run, reason)
                else:
                    self._steps.append(step)
                return
            kept = f"kept from plan {self.plan.continues}"

    def _kept_result(self, step: Run) -> Result | None:
        function = step.function
        if self.plan.continues is None or function.kind == "subscriber":
            return None
        if step.source is None and step.reading:
            return None
        result = self.staged.results.get(signature(step))
        return result if self._recomputed.isdisjoint(function.upstream_tables) else None

    def _run_for(self, transaction: Transaction, name: str) -> RunRecord:
        run = self._own_runs.pop(name, None) if transaction.is_own else None
        run = run or self._new_run(name, transaction.stage, transaction.owed_from)
        transaction.runs.append(run)
        _, earlier = self._latest.get((name, run.owed_from), (0, 0))
        self._latest[name, run.owed_from] = run.number, earlier + 1
        if earlier or "latest" in self.plan.options:
            self.plan.options["latest"] = list(self._latest.values())
        return run

    def _done(
        self, step: Run, result: Result, skipped: str | None, remark: str | None, kept: str | None
    ) -> None:
        run, made = step.run, filter(None, map(self.state.made.get, result.written))
        run.wrote = {
            new.table: {"version": new.number, "rows": new.rows}
            for new in made
            if result.written[new.table].parts
        }
        run.environment = result.environment
        run.batch = (
            step.source.batch
            if run.batch and step.source and not step.source.was_reread and not skipped
            else run.batch
        )
        self._set(run, "skipped" if skipped else "done", skipped or kept or remark)

    def _fail(self, transaction: Transaction, run: RunRecord, reason: str) -> None:
        self._set(run, "failed", reason)
        self.has_failed = True
        batch = "" if run.owed_from is None else f" on the data of plan {run.owed_from}"
        transaction.blocked[run.function] = f"{short(run.function)} failed{batch}"
        self._end_turn(transaction, run.function)

    def _end_turn(self, transaction: Transaction, name: str) -> None:
        self._going.pop(name, None)
        for follower in self._followers.pop(name, ()):
            self._waiting[follower].remove(name)
            if not self._waiting[follower]:
                self._ready.append((transaction, follower))
        self._unfinished_turns[transaction.stage] -= 1
        if self._unfinished_turns[transaction.stage]:
            return
        if transaction.blocked:
            self.state.roll_back(transaction.places(self.state))
            for each in transaction.functions:
                self.round.agendas.pop(each, None)
            self._block(transaction.stage, next(iter(transaction.blocked.values())))
        elif again := self._loops_to_go_round(transaction):
            self._sweep(transaction, again)
        else:
            self._steps.append(Commit(transaction, transaction.changes(self.state, self._members)))

    def _loops_to_go_round(self, transaction: Transaction) -> set[str]:
        """The functions that must have another turn, because what they read has come back changed."""
        heads = set(transaction.paused)
        for name in self.state.wiring.loops.keys() & transaction.functions:
            if agenda := self.round.agendas.get(name):
                before = len(agenda.positions)
                agenda.update()
                heads |= {name} if len(agenda.positions) > before else set()
        waits = self._stages[transaction.stage].waits
        return reachable(heads, lambda name: (other for other in waits if name in waits[other]))

    def _block(self, index: int, reason: str) -> None:
        self._blocked[index] = reason
        for name in self._stages[index].functions:
            if run := self._own_runs.pop(name, None):
                self._set(run, "on_hold", reason)
        self._close_stage(index)

    def _close_stage(self, index: int) -> None:
        self._unfinished_stages -= 1
        for later, awaited in enumerate(self._awaited):
            if index in awaited:
                awaited.remove(index)
                if not awaited:
                    self._ready_stages.append((later, 0))
        if (
            not (self._unfinished_stages or self.has_failed)
            and self.round.index + 1 < self.plan.values_in_all
        ):
            self._steps.append(NextValue())


def _bounded(log: str) -> str:
    if len(log) <= LOG_START_KEPT + len(OMITTED) + LOG_END_KEPT:
        return log
    return log[:LOG_START_KEPT] + OMITTED + log[-LOG_END_KEPT:]
