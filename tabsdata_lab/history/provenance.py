"""Where a version came from, the code that made it, and what a failed run was given."""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import Collection
from typing import Any

import polars as pl
import sqlalchemy as sa

from tabsdata_lab.exceptions import NotFound
from tabsdata_lab.execution.screening import require_sight
from tabsdata_lab.execution.slots import files_of, frames_of
from tabsdata_lab.resources.graph import Graph, find
from tabsdata_lab.resources.names import short
from tabsdata_lab.resources.references import parse_reference
from tabsdata_lab.resources.selection import select_numbers
from tabsdata_lab.resources.specs import Spec
from tabsdata_lab.security.access import User
from tabsdata_lab.storage import plans, registry, versions
from tabsdata_lab.storage.folder import Damage, Folder
from tabsdata_lab.storage.records import Version

_SCHEMA: dict[str, Any] = {
    "table": pl.String,
    "version": pl.Int64,
    "steps_back": pl.Int64,
    "plan": pl.Int64,
    "committed_at": pl.Datetime("us", "UTC"),
    "function": pl.String,
    "code_version": pl.Int64,
    "inputs": pl.List(pl.String),
    "source": pl.String,
    "restored_from": pl.Int64,
    "code": pl.String,
}


def trace(db: sa.Connection, user: User, start: Version) -> pl.DataFrame:
    """A row for the version and for each upstream of it. A table's own past is named among the
    inputs but not followed, since that is its whole history."""
    rows, queue, seen = [], deque([(start, 0)]), {(start.table, start.number)}
    codes: dict[str, list[Any]] = {}
    while queue:
        version, steps = queue.popleft()
        row: dict[str, Any] = {
            "table": short(version.table),
            "version": version.number,
            "steps_back": steps,
            "plan": version.plan,
            "committed_at": version.committed_at,
            "restored_from": version.copy_of,
        }
        upstream = [f"{version.table}@{version.copy_of}"] if version.copy_of else []
        row["inputs"] = [short(reference) for reference in upstream]
        if version.run and version.plan:
            run = plans.run(db, version.plan, version.run)
            if run.function not in codes:
                codes[run.function] = registry.code_history(db, run.function)
            code = codes[run.function][run.version - 1]
            read = [text for text in run.read if user.may("read", text)]
            row |= {
                "function": short(run.function),
                "code_version": run.version,
                "inputs": list(map(short, read)),
                "source": code.spec["connector"],
                "code": code.source if user.may("read", *_tables_named(code)) else None,
            }
            upstream = [text for text in read if text.partition("@")[0] not in run.wrote]
        rows.append(row)
        for found in (each for text in upstream for each in _versions(db, text, version)):
            if (found.table, found.number) not in seen:
                seen.add((found.table, found.number))
                queue.append((found, steps + 1))
    return pl.DataFrame(rows, _SCHEMA)


def _versions(db: sa.Connection, text: str, reader: Version) -> list[Version]:
    reference = parse_reference(text)
    numbers = select_numbers(reference, versions.LATEST, lambda point: 0)
    found = versions.numbered(db, reference.name, filter(None, numbers))
    # One that is newer than its reader belongs to a table that was dropped and made again.
    return [each for _, each in sorted(found.items()) if (each.commit or 0) <= (reader.commit or 0)]


def _tables_named(code: Any) -> list[str]:
    return [*(item["reference"] for item in code.spec["inputs"]), *code.spec["triggers"]]


def code_versions(
    db: sa.Connection, graph: Graph, user: User, name: str
) -> tuple[str, list[Any], int]:
    """A function's full name, its versions, and the number of the current one."""
    known: Collection[str] = graph.functions.keys()
    if not any(name in (full, full.partition("/")[2]) for full in known):
        user.require([name] if "/" in str(name) else [], needs="read")
        known = {full for full in registry.all_function_names(db) if user.may("read", full)}
    full = find("function", name, known, "`functions` lists those that exist.")
    history = registry.code_history(db, full)
    return full, history, graph.functions[full].version if full in graph.functions else len(history)


def code(db: sa.Connection, graph: Graph, user: User, name: str, number: int | None) -> Any:
    full, history, current = code_versions(db, graph, user, name)
    number = current if number is None else number
    if not 1 <= number <= len(history):
        raise NotFound(f"{short(full)} has code versions 1 to {len(history)}, and no {number}.")
    user.require(_tables_named(history[number - 1]), f"which {short(full)} reads")
    return history[number - 1]


def diff_code(
    db: sa.Connection, graph: Graph, user: User, name: str, old: int | None, new: int | None
) -> str:
    after = code(db, graph, user, name, new)
    if old is None and after.number == 1:
        raise NotFound(f"{name} has no code version before 1. Name two that `functions` shows.")
    before = code(db, graph, user, name, after.number - 1 if old is None else old)
    labels = [f"{name} version {each.number}" for each in (before, after)]
    texts = [_declaration(each.spec) + each.source.splitlines() for each in (before, after)]
    lines = list(difflib.unified_diff(texts[0], texts[1], labels[0], labels[1], lineterm=""))
    if lines or before.number == after.number:
        return "\n".join(lines)
    where = (
        "its plugin"
        if before.connector_digest != after.connector_digest
        else "a value that it uses"
    )
    return f"The source is the same. What changed is {where}, and values are not shown."


def _declaration(data: dict[str, Any]) -> list[str]:
    spec = Spec.from_json(data)
    facts = {
        "reads": [short(str(item.reference)) for item in spec.inputs],
        "triggered by": [short(table) for table in spec.triggers],
        "writes": [
            f"{short(out.table)} ({out.mode}, key {list(out.key)}, checks {list(out.checks)}, "
            f"schema changes: {out.on_schema_change})"
            for out in spec.outputs
        ],
        "connector": [spec.connector] if spec.connector else [],
        "schedule": [" ".join(filter(None, spec.schedule))] if spec.schedule else [],
        "retries": [str(spec.retries)] if spec.retries else [],
        "timeout": [str(spec.timeout)] if spec.timeout else [],
    }
    return [f"# {label}: {value}" for label, values in facts.items() for value in values]


def failed_inputs(
    db: sa.Connection, folder: Folder, user: User, plan_id: int | None, function: str | None
) -> dict[str, Any]:
    if plan_id is not None:
        require_sight(user, plans.get(db, plan_id))
    run = plans.last_failed_run(db, plan_id, function, lambda run: user.may("read", run.function))
    name = short(run.function)
    user.require(run.read, f"which {name} read")
    if not run.arguments:
        raise NotFound(
            f"{name} failed in plan {run.plan} before it was given anything: {run.reason}"
        )
    try:
        folder.fetch(files_of(run.arguments))
    except Damage:
        raise NotFound(
            f"The inputs that {name} had in plan {run.plan} are gone: that plan has been "
            "superseded, recovered or canceled. Trigger it again to have it fail anew."
        ) from None
    spec = Spec.from_json(registry.code_history(db, run.function)[run.version - 1].spec)
    names = [item.parameter or item.reference.table for item in spec.inputs] or spec.parameters
    inputs: dict[str, Any] = {}
    for position, value in enumerate(frames_of(run.arguments, folder)):
        label = names[position] if position < len(names) else "source"
        inputs[f"{label}_{position + 1}" if label in inputs else label] = value
    return inputs
