"""Registering, deleting and dropping."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import sqlalchemy as sa

from tabsdata_lab.connectors.plugin import Plugin
from tabsdata_lab.exceptions import Conflict
from tabsdata_lab.execution.planning.wording import unwritten_inputs
from tabsdata_lab.execution.registration import rules
from tabsdata_lab.execution.registration.describing import connector_of, describe
from tabsdata_lab.execution.registration.moving import move_credentials, sealed_hidden
from tabsdata_lab.execution.snapshot.capture import Snapshot, capture
from tabsdata_lab.resources.functions import TabsdataFunction
from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.names import check_name, short
from tabsdata_lab.resources.specs import Function
from tabsdata_lab.security.keys import Key
from tabsdata_lab.security.lab_keys import lab_key
from tabsdata_lab.storage import ledger, plans, registry, versions
from tabsdata_lab.storage.store import Store


@dataclass(frozen=True, repr=False)
class Registration:
    """What registering a function did. `status` is `new`, `updated` or `unchanged`."""

    name: str
    kind: str
    version: int
    status: str
    inputs: list[str]
    outputs: list[str]
    connector: str | None
    notices: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(side) or self.connector for side in (self.inputs, self.outputs)
        )
        flow = " -> ".join(filter(None, [inputs, self.name, outputs]))
        lines = [f"{self.kind} {flow} ({self.status}, version {self.version})"]
        return "\n".join(lines + [f"Notice: {notice}" for notice in self.notices])


@dataclass
class Candidate:
    """A function with its snapshot, which is taken before the catalog is locked."""

    declared: TabsdataFunction
    collection: str
    connector: Plugin | None
    snapshot: Snapshot
    folder: Path
    saved: Function | None = None

    @classmethod
    def of(cls, declared: TabsdataFunction, collection: str) -> Candidate:
        connector = connector_of(declared)
        snapshot = capture(declared, connector, check_name("collection", collection))
        return cls(declared, collection, connector, snapshot, Path.cwd())


def register(
    store: Store, key: Key, candidates: Sequence[Candidate], take_over: bool
) -> list[Registration]:
    """Register all of them, or none."""
    with store.catalog.write() as db:
        graph, saved, key = store.graph(db), [], lab_key(db, key, create=True)
        for candidate in candidates:
            function, status = _identified(db, store, key, candidate, graph)
            graph, notices = _admit(db, graph, function, candidate, take_over)
            sealed = {
                what: key.seal(getattr(candidate.snapshot, what), f"{what} {function.digest}")
                for what in ("payload", "recipe")
            }
            hidden = sealed_hidden(key, function, candidate.snapshot)
            source = candidate.snapshot.source
            registry.save_function(db, function, source=source, hidden=hidden, **sealed)
            notices += move_credentials(db, key, function, candidate.snapshot)
            candidate.saved = function
            saved.append((function, status, notices))
        store.graph_changed(db, graph)
    return [
        Registration(
            short(function.name),
            function.kind,
            function.version,
            status,
            [short(str(item.reference)) for item in function.spec.inputs],
            [short(table) for table in function.outputs],
            function.spec.connector,
            notices + unwritten_inputs(graph, function),
        )
        for function, status, notices in saved
    ]


def _identified(
    db: sa.Connection, store: Store, key: Key, candidate: Candidate, graph: Graph
) -> tuple[Function, str]:
    connector, identity = candidate.connector, candidate.snapshot.identity
    spec = describe(candidate.declared, connector, candidate.collection, graph)
    shown = candidate.snapshot.secrets.shown
    label = spec.connector and shown(spec.connector)
    spec = replace(spec, connector=label, description=shown(spec.description))
    digest = key.fingerprint(identity.digest + json.dumps(spec.to_json(), sort_keys=True))
    if connector is not None:
        address = repr((type(connector).__name__, spec.connector, connector._arguments))
        spec = replace(spec, address=key.fingerprint(address))
    function = Function(
        spec,
        registry.version_number(db, spec.name, digest),
        digest,
        key.fingerprint(identity.connector_digest),
        store.portable(candidate.folder),
    )
    earlier = graph.functions.get(spec.name)
    return (
        function,
        "new" if not earlier else "unchanged" if earlier.digest == digest else "updated",
    )


def _admit(
    db: sa.Connection, graph: Graph, function: Function, candidate: Candidate, take_over: bool
) -> tuple[Graph, list[str]]:
    """The graph with this function in it, and notices of what it displaced."""
    declared, name = candidate.declared, function.name
    earlier = graph.functions.get(name)
    rules.check_alone(function, names_its_triggers=declared.trigger_tables is not None)
    same_connector = earlier and earlier.connector_digest == function.connector_digest
    passes_through = declared.original_function is None and not same_connector
    rules.check_claims(function, graph, replace=take_over, passes_through=passes_through)

    notices, functions = [], graph.functions | {name: function}
    if earlier and earlier.kind != function.kind:
        ledger.forget(db, name)
    if not (earlier and earlier.outputs.keys() & function.outputs):
        _inherit(db, function)
    for other in map(graph.functions.__getitem__, set(graph.writers_of(function.outputs)) - {name}):
        taken = other.outputs.keys() & function.outputs
        functions[other.name] = replace(other, lost=other.lost | taken)
        fate = "keeps its other tables"
        if not functions[other.name].outputs:
            _remove(db, functions.pop(other.name))
            fate = "wrote nothing else, and has been deleted"
        tables = ", ".join(sorted(map(short, taken)))
        notices.append(f"{short(name)} took over {tables} from {short(other.name)}, which {fate}.")
    for table in sorted(earlier.outputs.keys() - function.outputs) if earlier else ():
        notices.append(f"{short(table)} has no writer now. Its versions are kept.")
    joined = Graph(functions.values(), graph.tables)
    rules.check_wiring(function, joined)
    return joined, notices + rules.advice(function, joined)


def _inherit(db: sa.Connection, heir: Function) -> None:
    """A function that takes over a table is often the old one renamed. It carries on from that
    one's last run, so that the batch in HEAD is not counted again."""
    for name in registry.last_writers(db, heir.outputs):
        if name == heir.name:
            return
        last = registry.current_code(db, name)
        if last.spec["kind"] == heir.kind:
            same_source = last.connector_digest == heir.connector_digest
            ledger.inherit(db, heir.name, name, with_state=same_source)
            return


def _remove(db: sa.Connection, function: Function) -> None:
    registry.delete_function(db, function.name)
    ledger.forgive(db, [entry for entry in ledger.all_owed(db) if entry.function == function.name])


def delete(store: Store, name: str) -> None:
    with store.catalog.write() as db:
        function = store.graph(db).function(name)
        for plan in plans.open_plans(db):
            if function.name in plan.holds:
                raise Conflict(
                    f"Plan {plan.id} holds a batch of {short(function.name)} that no table has. "
                    "Recover or cancel that plan first."
                )
        _remove(db, function)
        store.graph_changed(db)


def drop(store: Store, name: str) -> None:
    with store.catalog.write() as db:
        graph = store.graph(db)
        table = graph.table(name)
        if users := graph.writers_of([table]) + graph.readers.get(table, []):
            raise Conflict(
                f"{short(table)} cannot be dropped while functions write or read it. First delete "
                f"or change {', '.join(map(short, dict.fromkeys(users)))}."
            )
        (writer,) = registry.last_writers(db, [table])
        registry.delete_table(db, table)
        versions.delete_versions(db, table)
        if writer not in registry.last_writers(db, graph.tables):
            ledger.forget(db, writer)  # so that registering it again starts from the beginning
        store.graph_changed(db)
