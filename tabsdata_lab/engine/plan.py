"""A plan as its user sees it, and the plain values that displays draw from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from tabsdata_lab.exceptions import NotFound, PlanFailed
from tabsdata_lab.model.names import DEFAULT_COLLECTION, collection_of, short
from tabsdata_lab.model.parameters import params_text
from tabsdata_lab.storage.plans import PlanRecord, RunRecord

if TYPE_CHECKING:
    from tabsdata_lab.query.diff import Diff


View = dict[str, Any]

_MOMENT = pl.Datetime("us", "UTC")
_RUNS: dict[str, Any] = {
    "function": pl.String,
    "status": pl.String,
    "reason": pl.String,
    "attempts": pl.Int64,
    "code_version": pl.Int64,
    "transaction": pl.Int64,
    "owed_from": pl.Int64,
    "read": pl.List(pl.String),
    "wrote": pl.List(pl.String),
    "started_at": _MOMENT,
    "stopped_at": _MOMENT,
    "batch": pl.Int64,
    "params": pl.String,
}
_TRANSACTIONS: dict[str, Any] = {
    "transaction": pl.Int64,
    "collections": pl.List(pl.String),
    "status": pl.String,
    "functions": pl.List(pl.String),
    "owed_from": pl.Int64,
}


class Plans(Protocol):
    """Whatever runs the plans of a lab."""

    lab: Any

    def view(self, plan_id: int) -> View: ...

    def has_stopped(self, plan_id: int, within: float | None) -> bool: ...

    def interrupt(self, plan_id: int) -> None: ...

    def cancel(self, plan_id: int) -> None: ...

    def diffs(self, plan_id: int) -> dict[str, Diff]: ...

    def commit(self, plan_id: int | None, wait: bool) -> Plan: ...


class Diffs(Mapping[str, "Diff"]):
    """A preview's diffs by table. Each is worked out when it is first taken."""

    def __init__(self, fetch: Callable[[], dict[str, Diff]]) -> None:
        self._fetch = fetch
        self._by_table = fetch()

    def __getitem__(self, table: str) -> Diff:
        # A commit moves the preview's files, and if they are gone, the plan can say why.
        return self._by_table[table].with_reload(lambda: self._fetch()[table]).compute()

    def __contains__(self, table: object) -> bool:
        return table in self._by_table

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_table)

    def __len__(self) -> int:
        return len(self._by_table)

    def __repr__(self) -> str:
        return repr(dict(self))


class Plan:
    """Some functions and everything downstream of them, run once. It shows its present state."""

    def __init__(self, plans: Plans, plan_id: int) -> None:
        self.id = plan_id
        self._plans = plans
        self._diffs: Diffs | None = None

    def view(self) -> View:
        """All of the plan and its runs at this moment, as plain values. Displays draw from it."""
        return self._plans.view(self.id)

    @property
    def lab(self) -> Any:
        return self._plans.lab

    @property
    def status(self) -> str:
        """`running`, `committed`, `failed`, `canceled` or `previewed`."""
        return str(self.view()["status"])

    @property
    def notices(self) -> list[str]:
        return list(self.view()["notices"])

    @property
    def error(self) -> str | None:
        """What failed, where, and what to do next."""
        error: str | None = self.view()["error"]
        return error

    @property
    def runs(self) -> pl.DataFrame:
        """One row for each run, in the order of the graph."""
        return runs_frame(self.view()["runs"])

    @property
    def transactions(self) -> pl.DataFrame:
        """What commits together. Subscribers run after commits, and are in none."""
        return pl.DataFrame(self.view()["transactions"], schema=_TRANSACTIONS)

    @property
    def diffs(self) -> Diffs:
        """For a preview: how each table would change."""
        if self._diffs is None:
            self._diffs = Diffs(partial(self._plans.diffs, self.id))
        return self._diffs

    def logs(self, function: str | None = None) -> str:
        """What one function or all printed, and the tracebacks of those that failed."""
        runs = self.view()["runs"]
        if function is not None:
            names = [run["function"] for run in runs]
            wanted = function.removeprefix(f"{DEFAULT_COLLECTION}/")
            runs = [r for r in runs if wanted in (r["function"], r["function"].rpartition("/")[2])]
            if not runs:
                raise NotFound.among(
                    f"run in plan {self.id} of", function, names, "`runs` lists its functions."
                )
        texts = [(run["function"], run["log"] + (run["error"] or "")) for run in runs]
        if function is not None:
            return "\n".join(text for _, text in texts if text)
        return "\n".join(f"--- {name} ---\n{text.rstrip()}" for name, text in texts if text)

    def wait(self, timeout: float | None = None) -> Plan:
        """Return when the plan has stopped. Raises PlanFailed if it failed, or TimeoutError."""
        if not self._plans.has_stopped(self.id, timeout):
            raise TimeoutError(f"Plan {self.id} is still running after {timeout:g} s.")
        view = self.view()
        if view["status"] == "failed":
            raise PlanFailed(view["error"], self)
        return self

    def watch(self, every: float = 0.1) -> Iterator[View]:
        """A view now, then one every so many seconds, and the last as soon as the plan stops."""
        while (view := self.view())["status"] == "running":
            yield view
            self._plans.has_stopped(self.id, every)
        yield view

    def interrupt(self) -> None:
        """Stop it as Ctrl-C would: unlike `cancel`, this drops no batch and no work that is owed."""
        self._plans.interrupt(self.id)

    def cancel(self) -> Plan:
        self._plans.cancel(self.id)
        return self

    def commit(self, wait: bool = True) -> Plan:
        """Publish a preview's very results, and run the subscribers. Returns the plan that does."""
        return self._plans.commit(self.id, wait)

    def __repr__(self) -> str:
        return describe(self.view())


def runs_frame(runs: list[View], **more: Any) -> pl.DataFrame:
    return pl.DataFrame(runs, schema=more | _RUNS)


def describe(view: View) -> str:
    """The plan as text that holds no times, so that it is the same whenever it runs."""
    lines = [f"Plan {view['id']} {view['status']}" + (f" ({view['note']})" if view["note"] else "")]
    width = max((len(run["function"]) for run in view["runs"]), default=0)
    for run in view["runs"]:
        details = [
            f"{name} ({rows:,} row{'s' * (rows != 1)})"
            for name, rows in zip(run["wrote"], run["rows"], strict=True)
        ]
        if run["owed_from"] is not None:
            details.append(f"owed from plan {run['owed_from']}")
        details += (run["reason"] or "").splitlines()[:1]
        lines.append(
            f"  {run['function']:<{width}}  {run['status']:<9}  {', '.join(details)}".rstrip()
        )
    return "\n".join(lines + [f"Notice: {notice}" for notice in view["notices"]])


def plan_view(plan: PlanRecord, runs: list[RunRecord]) -> View:
    # A function that ran only on what it was owed needs no second row to say so.
    owed = {run.function for run in runs if run.owed_from is not None}
    runs = [
        run for run in runs if run.owed_from or run.status != "skipped" or run.function not in owed
    ]
    ordered = sorted(runs, key=lambda run: (run.stage, run.owed_from or plan.id, run.number))
    groups: dict[tuple[int, int | None], list[RunRecord]] = {}
    for run in ordered:
        if run.kind != "subscriber":
            groups.setdefault((run.stage, run.owed_from), []).append(run)
    numbers = {key: number for number, key in enumerate(groups, 1)}
    return {
        "id": plan.id,
        "kind": plan.kind,
        "status": plan.status,
        "user": plan.user,
        "named": [short(name) for name in plan.named],
        "continues": plan.continues,
        "started_at": plan.started_at,
        "stopped_at": plan.stopped_at,
        "waiting": plan.status == "running" and plan.pin is None,
        "open": plan.open,  # once stopped: it can be recovered, or committed if it is a preview
        "error": plan.error,
        "note": plan.note,
        "notices": list(plan.notices),
        "runs": [run_view(run, numbers.get((run.stage, run.owed_from))) for run in ordered],
        "transactions": [
            {
                "transaction": numbers[key],
                "collections": sorted({collection_of(run.function) for run in group}),
                "status": _transaction_status(plan, {run.status for run in group}),
                "functions": [short(run.function) for run in group],
                "owed_from": key[1],
            }
            for key, group in groups.items()
        ],
    }


def run_view(run: RunRecord, transaction: int | None = None) -> View:
    wrote = run.wrote
    return {
        "plan": run.plan,
        "number": run.number,
        "function": short(run.function),
        "kind": run.kind,
        "status": run.status,
        "reason": run.reason,
        "attempts": run.attempts,
        "code_version": run.version,
        "transaction": transaction,
        "owed_from": run.owed_from,
        "read": [short(reference) for reference in run.read],
        "wrote": [
            short(table) + (f"@{new['version']}" if new["version"] else "")
            for table, new in wrote.items()
        ],
        "rows": [new["rows"] for new in wrote.values()],
        "started_at": run.started_at,
        "stopped_at": run.stopped_at,
        "progress": run.progress,
        "error": run.error,
        "log": run.log,
        "batch": run.batch,
        "params": params_text(run.params),
    }


def _transaction_status(plan: PlanRecord, statuses: set[str]) -> str:
    if statuses == {"skipped"}:
        return "skipped"
    if statuses <= {"committed", "skipped"}:
        return "committed"
    if "failed" in statuses:
        return "failed"
    return "on_hold" if "on_hold" in statuses else plan.status
