"""One attempt at one function: read its inputs, call it, and stage or deliver what it returns."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.connectors.plugin import LoadedFile, RunContext
from tabsdata_lab.exceptions import (
    Conflict,
    CustomException,
    RegistrationError,
    ResultError,
    TabsdataError,
)
from tabsdata_lab.functions.origins import user_traceback
from tabsdata_lab.functions.payload import opened
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Spec
from tabsdata_lab.tableframe.frame import as_lazy, concat
from tabsdata_lab.worker import incremental_state
from tabsdata_lab.worker.parameters import bound_values
from tabsdata_lab.worker.remote_task import RemoteTask
from tabsdata_lab.worker.staging import Stager
from tabsdata_lab.worker.task import Result, SourceRead, Task, frames_of
from tabsdata_lab.worker.writer import undo, write_table

if TYPE_CHECKING:
    from tabsdata_lab.worker.process import EventPipe


# Trying again cannot help with these.
_FINAL = (CustomException, RegistrationError, ResultError, Conflict)


def attempt(task: Task, pipe: EventPipe) -> tuple[str, dict[str, Any]]:
    """The event that ends the attempt, and its values."""
    try:
        with opened(task.payload) as code:
            try:
                result = _Run(task, code, pipe).perform()
                environment = code.environment(*["duckdb"] * (task.spec.sql is not None))
                return "succeeded", {"result": replace(result, environment=environment).to_json()}
            except BaseException as error:
                return "failed", _failure(task, error, user_traceback(error, code.body))
    except BaseException as error:
        return "failed", _failure(task, error, None)


def _failure(task: Task, error: BaseException, traceback: str | None) -> dict[str, Any]:
    reason = str(error)
    if not isinstance(error, TabsdataError):
        # polars appends its whole query plan after a blank line.
        reason = f"{type(error).__name__}: {reason}".partition("\n\n")[0].removesuffix(": ")
    if traceback and not _shows_user_code(traceback, error):
        traceback = None
    advice = task.advice(error, reason) if isinstance(task, RemoteTask) else ""
    if advice := advice or _advice_on_lists(task, error):
        reason, traceback = reason + advice, traceback and traceback.rstrip() + advice
    return {"reason": reason, "traceback": traceback or None, "final": isinstance(error, _FINAL)}


def _advice_on_lists(task: Task, error: BaseException) -> str:
    """For a frame's method that was called on a list of frames."""
    if not isinstance(error, AttributeError) or not hasattr(pl.LazyFrame, error.name or ""):
        return ""
    if not isinstance(error.obj, list) or not any(isinstance(x, pl.LazyFrame) for x in error.obj):
        return ""
    giver = "A wildcard" if task.spec.kind == "publisher" else "A range of versions"
    return f"\n{giver} gives a list of frames. Unite them first, with td.concat."


def _shows_user_code(traceback: str, error: BaseException) -> bool:
    return (
        not isinstance(error, TabsdataError) or traceback.count("\n") > str(error).count("\n") + 1
    )


class _Run:
    def __init__(self, task: Task, code: Any, pipe: EventPipe) -> None:
        self.task = task
        self.remote = task if isinstance(task, RemoteTask) else None
        self.spec = task.spec
        self.name = short(task.spec.name)
        self.code = code
        self.pipe = pipe
        self.stager = Stager(task)
        self.notices: list[str] = []
        self.params, self.keywords = bound_values(task, code)

    def perform(self) -> Result:
        self._enter_folder()
        if self.spec.kind == "publisher":
            return self._publish()
        self.pipe.report(phase="running")
        if self.spec.sql is not None:
            from tabsdata_lab.worker.sql import run_sql

            task, folder = self.task, self.stager.folder
            rows = run_sql(self.spec.sql, self.params, task.arguments, folder, task.limits)
            return self._store(rows)
        slots = [argument.slot() for argument in self.task.arguments]
        value = self._call(frames_of(slots, self.stager.folder))
        return self._deliver(value) if self.spec.kind == "subscriber" else self._store(value)

    def _enter_folder(self) -> None:
        if self.remote:
            os.chdir(self.remote.scratch)
            if self.task.source is None:
                self.remote.check_paths(self.code.connector)
            return
        try:
            os.chdir(self.task.folder)
        except OSError:
            if self.spec.kind != "transformer":
                raise Conflict(
                    f"{self.name} was registered from {self.task.folder}, which is gone, so its "
                    "relative paths lead nowhere. Register it again from where it should run."
                ) from None
            os.chdir(self.stager.working_dir())

    def _context(self, notices: list[str]) -> RunContext:
        task = self.task
        loaded = [LoadedFile(*file) for file in task.loaded_before]
        if self.remote:
            loaded = self.remote.with_absolute_paths(self.code.connector, loaded)
        return RunContext(
            task.plan,
            task.transaction,
            task.run,
            function=self.name,
            params=self.params,
            confirmed=task.confirmed,
            triggered_at=task.triggered_at,
            scheduled_at=task.scheduled_at,
            report=self.pipe.report,
            notice=notices.append,
            delivery=task.delivery,
            feeds_append=any(to.output.behaviour.only_adds_rows for to in task.targets.values()),
            loaded_before=loaded,
        )

    def _publish(self) -> Result:
        source = self.code.connector
        read = self.task.source or self._read(source)
        if self.task.only_reads_source:
            return Result({})
        if read.state is not None:
            source.initial_values = incremental_state.decode(read.state)
        if read.skips_when_empty and not read.paths():
            result = self._store((None,) * len(self.spec.outputs), read.state or self.task.state)
            return replace(result, remark="its source has nothing new")
        self.pipe.report(phase="running")
        value = self._call(frames_of(read.slots, self.stager.folder))
        if self.code.body is not None:
            value = source._take_state(value, len(self.spec.outputs))
        state = incremental_state.encode(source.initial_values) or self.task.state
        return self._store(value, state)

    def _read(self, source: Any) -> SourceRead:
        self.pipe.report(phase="reading")
        if self.task.state is not None:
            source.initial_values = incremental_state.decode(self.task.state)
        notices: list[str] = []
        context, working_dir = self._context(notices), self.stager.working_dir()
        slots = self.stager.keep_source(source._run(working_dir, context), Path(working_dir))
        state = incremental_state.encode(source.initial_values)
        read = SourceRead(slots, state, context.fingerprint, list(context.loaded_now), notices)
        if self.remote:
            read.files = self.remote.with_relative_paths(source, read.files)
        read.digests = [digest[:16] for digest in context.digests]
        loads_once = context.feeds_append and context.fingerprint is not None
        read.skips_when_empty = context.skips_when_empty or loads_once
        self.pipe.send("read", read=vars(read))
        return read

    def _call(self, values: list[Any]) -> Any:
        if self.code.body is None:
            united = tuple(map(self._unite, values))
            return united[0] if len(united) == 1 else united
        keywords = [argument.input.keyword for argument in self.task.arguments]
        if not any(keywords):
            return self.code.body(*values, **self.keywords)
        pairs = list(zip(keywords, values, strict=True))
        by_name = {keyword: value for keyword, value in pairs if keyword} | self.keywords
        return self.code.body(*(value for keyword, value in pairs if not keyword), **by_name)

    @staticmethod
    def _unite(value: Any) -> pl.LazyFrame | None:
        if not isinstance(value, list):
            return value  # type: ignore[no-any-return]
        frames = [frame for frame in value if frame is not None]
        return concat(frames) if frames else None

    def _store(self, value: object, state: Any = None) -> Result:
        self.pipe.report(phase="saving")
        written = {}
        for output, frame in zip(self.spec.outputs, table_results(self.spec, value), strict=True):
            target = self.task.targets.get(output.table)
            if target and frame is None and target.version_to_undo:
                written[output.table] = undo(target, self.stager)
            elif target and frame is not None:
                checks = self.code.checks.get(output.table.partition("/")[2], {})
                written[output.table] = write_table(
                    frame, target, checks, self.stager, self.notices
                )
        remark = None if written else "it returned None, so there is no new version"
        return Result(written, state, tuple(self.notices), remark)

    def _deliver(self, value: object) -> Result:
        results = destination_results(self.spec, value)
        context = self._context(self.notices)
        with self.remote.guard_scratch() if self.remote else nullcontext():
            self.code.connector._run(self.stager.working_dir(), context, results)
        return Result({}, notices=tuple(self.notices))


def table_results(spec: Spec, value: object) -> list[pl.LazyFrame | None]:
    values = value if isinstance(value, tuple) else (value,)
    tables = [short(output.table) for output in spec.outputs]
    if len(values) != len(tables):
        raise ResultError(
            f"{short(spec.name)} returned {_counted(len(values), 'result')} for "
            f"{_counted(len(tables), 'table')} ({', '.join(tables)}). Return one frame or None "
            "for each table, as a tuple if there are several."
        )
    return [_frame(spec, item, table) for item, table in zip(values, tables, strict=True)]


def destination_results(spec: Spec, value: object) -> list[Any]:
    return [
        [_frame(spec, item, "its destination") for item in slot]
        if isinstance(slot, list)
        else _frame(spec, slot, "its destination")
        for slot in (value if isinstance(value, tuple) else (value,))
    ]


def _frame(spec: Spec, value: object, receiver: str) -> pl.LazyFrame | None:
    if value is None:
        return None
    frame = as_lazy(value)
    if frame is None:
        hint = " Unite a list of frames with td.concat." if isinstance(value, list) else ""
        raise ResultError(
            f"{short(spec.name)} returned {type(value).__name__} for {receiver}. Return a polars, "
            f"pandas or Arrow frame, or None.{hint}"
        )
    return frame


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
