"""A plan's records as the plain values that displays draw from."""

from __future__ import annotations

from tabsdata_lab.execution.plan import View
from tabsdata_lab.resources.names import collection_of, short
from tabsdata_lab.storage.plans import PlanRecord, RunRecord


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
    }


def _transaction_status(plan: PlanRecord, statuses: set[str]) -> str:
    if statuses == {"skipped"}:
        return "skipped"
    if statuses <= {"committed", "skipped"}:
        return "committed"
    if "failed" in statuses:
        return "failed"
    return "on_hold" if "on_hold" in statuses else plan.status
