"""Starting, watching and stopping the plans of one lab."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tabsdata_lab.exceptions import Conflict, PlanFailed
from tabsdata_lab.execution import aftermath, requests, scheduling
from tabsdata_lab.execution.coordinator import Coordinator, Resources
from tabsdata_lab.execution.executors import Executor
from tabsdata_lab.execution.plan import Plan, View
from tabsdata_lab.execution.presence import is_alive
from tabsdata_lab.execution.registration.notebooks import refresh_from_notebook
from tabsdata_lab.execution.views import plan_view
from tabsdata_lab.resources.names import short
from tabsdata_lab.security.keys import load_key
from tabsdata_lab.storage import plans, versions
from tabsdata_lab.storage.folder import Damage, part_path
from tabsdata_lab.storage.records import Part
from tabsdata_lab.storage.store import Store
from tabsdata_lab.storage.stored import Stored

if TYPE_CHECKING:
    from tabsdata_lab.query.diff import Diff

POLL_SECONDS = 0.05


class Engine:
    def __init__(self, lab: object, store: Store, executor: Executor, workers: int) -> None:
        self.lab = lab
        self._store = store
        self._executor = executor
        self._workers = workers
        self._running: dict[int, Coordinator] = {}

    def warm(self) -> None:
        self._executor.warm()

    def trigger(self, names: Sequence[str], wait: bool, reset: bool) -> Plan:
        return self._start(partial(requests.trigger, names=names, reset=reset), wait, names)

    def preview(self, names: Sequence[str], wait: bool, reset: bool) -> Plan:
        return self._start(partial(requests.preview, names=names, reset=reset), wait, names)

    def refresh(self, wait: bool) -> Plan:
        return self._start(requests.refresh, wait)

    def recover(self, plan_id: int | None, wait: bool) -> Plan:
        return self._start(partial(requests.recover, plan_id=plan_id), wait)

    def commit(self, plan_id: int | None, wait: bool) -> Plan:
        return self._start(partial(requests.commit, plan_id=plan_id), wait)

    def firing_schedules(self) -> AbstractContextManager[None]:
        return scheduling.firing(self._store, partial(self._start, wait=False))

    def _start(self, request: requests.Request, wait: bool, names: Sequence[str] = ()) -> Plan:
        key = load_key()
        notices = refresh_from_notebook(self._store, key, names)
        resources = Resources(self._store, key, self._executor, self._workers)
        coordinator = Coordinator(resources, request, notices)
        with _stopping_on_interrupt(coordinator):
            coordinator.thread.start()
            _await(coordinator.accepted)
            if coordinator.plan is None:
                assert coordinator.refusal is not None
                raise coordinator.refusal
            plan = Plan(self, coordinator.plan.id)
            self._running = {
                **{id: other for id, other in self._running.items() if not other.finished.is_set()},
                plan.id: coordinator,
            }
            if wait:
                _await(coordinator.finished)
        if wait and coordinator.plan.status not in ("committed", "previewed"):
            raise PlanFailed(coordinator.plan.error or plan.error or "", plan)
        return plan

    def view(self, plan_id: int) -> View:
        coordinator = self._running.get(plan_id)
        if coordinator and coordinator.plan and not coordinator.finished.is_set():
            # Its status is announced only once its locks are released.
            return plan_view(replace(coordinator.plan, status="running"), coordinator.runs)
        with self._store.catalog.read() as db:
            plan, runs = plans.get(db, plan_id), plans.runs_of(db, plan_id)
        if plan.status == "running" and not is_alive(self._store.catalog, plan):
            self.reap()
            return self.view(plan_id)
        return plan_view(plan, runs)

    def reap(self) -> None:
        """Record the end of plans whose processes have died. Usually this only reads."""
        folder = self._store.folder
        with self._store.catalog.read() as db:
            running = [plan for plan in plans.open_plans(db) if plan.status == "running"]
        if all(is_alive(self._store.catalog, plan) for plan in running):
            return
        with self._store.catalog.write() as db:
            strays = aftermath.strays(folder, aftermath.reap(db, self._store))
        aftermath.remove(folder, strays)

    def has_stopped(self, plan_id: int, within: float | None) -> bool:
        if coordinator := self._running.get(plan_id):
            return _await(coordinator.finished, within)
        deadline = time.monotonic() + (float("inf") if within is None else within)
        while True:
            with self._store.catalog.read() as db:
                plan = plans.get(db, plan_id)
            if plan.status != "running" or not is_alive(self._store.catalog, plan):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(POLL_SECONDS, max(deadline - time.monotonic(), 0)))

    def interrupt(self, plan_id: int) -> None:
        if coordinator := self._running.get(plan_id):
            coordinator.stop("interrupted")
            _await(coordinator.finished)

    def cancel(self, plan_id: int) -> None:
        folder, was_running = self._store.folder, False
        while True:
            with self._store.catalog.write() as db:
                aftermath.reap(db, self._store)
                plan = plans.get(db, plan_id)
                running = [other for other in plans.family(db, plan) if other.status == "running"]
                if not running:
                    aftermath.abandon(db, plan, must_drop=not was_running)
                    still_open = plans.open_plans(db)
                    aftermath.review(db, self._store.graph(db), still_open)
                    strays = aftermath.strays(folder, still_open)
                    break
                plans.update(db, running[0], stop_requested=True)
            was_running = True
            if coordinator := self._running.get(running[0].id):
                coordinator.stop("canceled")
            self.has_stopped(running[0].id, None)
        aftermath.remove(folder, strays)

    def diffs(self, plan_id: int) -> dict[str, Diff]:
        from tabsdata_lab.query.diff import diff_versions

        folder, found = self._store.folder, {}
        with self._store.catalog.read() as db:
            plan, tables = (
                plans.get(db, plan_id),
                plans.kept(db, plan_id).get("preview", {}).get("tables"),
            )
            if tables is None:
                raise Conflict(
                    f"Plan {plan_id} has no diffs: it is {plan.note or plan.status}, and not an "
                    "open preview. Preview a function, or diff two versions."
                )
            for table, made in tables.items():
                old = versions.numbered(db, table, [made["old"]]).get(made["old"])
                parts = [Part(*part) for part in made["parts"]]
                new = Stored(
                    short(table),
                    made["new"],
                    tuple(self._staged_or_committed(part) for part in parts),
                    tuple(part.rows for part in parts),
                )
                before = None
                if old and not old.absent and not old.removed:
                    folder.check_present(old)
                    before = folder.stored(old)
                key = made["key"] if old is None or old.key == tuple(made["key"]) else ()
                found[short(table)] = diff_versions(before, new, key or None, unique=bool(key))
        return found

    def _staged_or_committed(self, part: Part) -> str:
        folder, path = self._store.folder, part_path(part.digest)
        try:
            folder.fetch([path])
        except Damage:
            folder.fetch([path := part.path])
        return folder.locate(path)

    def close(self) -> None:
        for coordinator in self._running.values():
            with _stopping_on_interrupt(coordinator):
                _await(coordinator.finished)
        self._executor.close()


def _await(event: threading.Event, within: float | None = None) -> bool:
    """Wait in slices: once polars has hooked SIGINT, Ctrl-C does not end an untimed wait."""
    deadline = time.monotonic() + (float("inf") if within is None else within)
    while not event.wait(min(POLL_SECONDS, max(deadline - time.monotonic(), 0))):
        if time.monotonic() >= deadline:
            return False
    return True


@contextmanager
def _stopping_on_interrupt(coordinator: Coordinator) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        coordinator.stop("interrupted")
        if coordinator.thread.is_alive():
            _await(coordinator.finished)
        raise
