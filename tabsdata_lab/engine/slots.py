"""Dropping the replication slots that no function uses any more, since each holds a server's disk."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tabsdata_lab.engine.catalog_state import read_state
from tabsdata_lab.engine.inputs import PinnedInputs
from tabsdata_lab.engine.planner.staged_results import StagedResults
from tabsdata_lab.engine.planner.state import NO_CHECKPOINT
from tabsdata_lab.engine.planner.steps import Failed, Run, Succeeded
from tabsdata_lab.engine.runner import Runner, Runtime
from tabsdata_lab.functions.pinned_code import PinnedCode
from tabsdata_lab.model.graph import Graph
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Function
from tabsdata_lab.security.access import User
from tabsdata_lab.security.lab_keys import lab_key
from tabsdata_lab.storage import activation, users
from tabsdata_lab.storage.plans import PlanRecord, RunRecord
from tabsdata_lab.storage.store import Store

_MOST_SECONDS = 60


@contextmanager
def releasing(store: Store, user: User, runtime_of: Callable[[], Runtime]) -> Iterator[list[str]]:
    """Around a change to the functions. Afterwards the list has notices."""
    notices: list[str] = []
    with store.catalog.read() as db:
        graph = store.graph(db)
        # Someone else may change the others meanwhile, and their notices are not this user's.
        before = {s: f for s, f in _slots(store, graph).items() if user.may("develop", f.name)}
        if releases := bool(before) and activation.is_active(store.catalog, db):
            # The change may replace the code, and a password that was typed in it.
            runtime = runtime_of()
            code = PinnedCode(db, lab_key(db, runtime.key), list(before.values()))
            inputs = PinnedInputs(read_state(db, graph, []), StagedResults(), code)
    yield notices
    if not releases:
        return
    with store.catalog.read() as db:
        after = _slots(store, store.graph(db))
    for slot, function in before.items():
        if slot not in after:
            notices += _release(runtime, inputs, function, slot[0])
    for notice in notices:
        with store.catalog.write() as db:
            users.record(db, user.name, "drop slot", notice)


def _slots(store: Store, graph: Graph) -> dict[tuple[str, str | None], Function]:
    """By the slot's name and server."""
    functions = (each for each in graph.functions.values() if each.spec.keeps_slot)
    return {(each.slot(store.lab_id), each.spec.connector): each for each in functions}


def _release(runtime: Runtime, inputs: PinnedInputs, function: Function, slot: str) -> list[str]:
    """In a worker, as for any run: only there may its code be loaded and its secrets be read."""
    from tabsdata_lab.connectors.databases.slot import drop_statements

    spec = replace(function.spec, retries=0)
    step = Run(replace(function, spec=spec), NO_CHECKPOINT, "release")
    step.run = RunRecord(0, time.time_ns() // 1_000, spec.name, spec.kind, function.version, 0)
    runner = Runner(runtime, PlanRecord("release"), inputs, queue.Queue())
    runner.submit(step)
    reason, deadline = "", time.monotonic() + _MOST_SECONDS
    try:
        while not reason and time.monotonic() < deadline:
            for outcome in runner.wait(until=time.monotonic() + 0.1):
                if isinstance(outcome, Succeeded):
                    return list(outcome.result.notices)
                reason = outcome.reason if isinstance(outcome, Failed) else reason
    finally:
        list(runner.stop())
    return [
        f"The replication slot of {short(spec.name)} was not dropped, and holds WAL for ever. "
        f"{reason or 'It took too long.'} On {spec.connector}, run: {drop_statements(slot)}"
    ]
