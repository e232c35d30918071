"""From a reference to the committed versions that it means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
import sqlalchemy as sa

from tabsdata_lab.exceptions import InvalidReference, NotFound, QueryError
from tabsdata_lab.model.graph import Graph
from tabsdata_lab.model.names import short
from tabsdata_lab.model.references import (
    Head,
    Reference,
    check_unambiguous,
    history_from,
    parse_reference,
    select_numbers,
)
from tabsdata_lab.security.access import User
from tabsdata_lab.storage import versions
from tabsdata_lab.storage.parquet import read_schema
from tabsdata_lab.storage.records import Part, Version
from tabsdata_lab.storage.store import Store
from tabsdata_lab.tableframe.changes import needs_key

if TYPE_CHECKING:
    from tabsdata_lab.query.relations import Relation


def resolve(db: sa.Connection, graph: Graph, reference: Reference, table: str) -> list[Version]:
    """At least one version, each of them still there. A range leaves out what does not exist."""
    name = short(table)
    if reference.form == "new":
        raise InvalidReference(
            f"{reference} means the rows that a function has not consumed, so only a function's "
            f"input can use it. To see what was last added, diff {name}@HEAD^ and {name}."
        )
    check_unambiguous(reference, lambda: versions.tag_commits(db))
    if reference.form == "changes":
        raise InvalidReference(
            f"{reference} means what has changed since a function last read it, so only a function's "
            f"input can use it. To see what last changed, diff {name}@HEAD^ and {name}. For every "
            f"change, read {name}@HISTORY."
        )
    if reference.is_head and (found := versions.heads(db, [table])):
        return [found[table]]
    head = versions.head_number(db, table)
    if not head:
        writer = graph.writers.get(table)
        next_step = f"Trigger {short(writer)}." if writer else "Register a function that writes it."
        raise NotFound(f"{name} has no version yet. {next_step}")
    selected = select_numbers(reference, head, partial(versions.number_at, db, table))
    numbers = [number for number in selected if number]
    if not numbers or (reference.form != "range" and None in selected):
        held = "only version 1" if head == 1 else f"versions 1 to {head}"
        raise NotFound(f"{reference} does not exist: {name} has {held}. `versions` lists them.")
    by_number = versions.numbered(db, table, numbers)
    if removed := [number for number in numbers if by_number[number].removed]:
        last = max(removed)
        next_step = (
            f"For the history since then, read {history_from(name, last + 1)}."
            if reference.form == "history"
            else "`versions` shows which are kept."
        )
        raise NotFound(f"{name}@{last} has been removed by a vacuum. {next_step}")
    return [by_number[number] for number in numbers]


def one_version(db: sa.Connection, graph: Graph, text: str) -> Version:
    reference = parse_reference(text)
    if reference.is_many:
        raise InvalidReference(f"{text!r} names several versions, and one is needed here.")
    check_not_history(db, reference)
    return resolve(db, graph, reference, graph.table(reference.name))[0]


def check_not_history(db: sa.Connection, reference: Reference) -> None:
    if reference.form == "history":
        check_unambiguous(reference, lambda: versions.tag_commits(db))
        raise InvalidReference(
            f"{reference} spans many versions, and one is needed here. Query it with `sql`."
        )


def history(
    db: sa.Connection, store: Store, graph: Graph, reference: Reference, table: str
) -> Callable[[], Relation]:
    """Call the result after the catalog transaction, since it may take long."""
    from tabsdata_lab.query.history import history_of  # which loads DuckDB

    found = resolve(db, graph, reference, table)
    if not (key := key_for(graph, found[-1], None)):
        raise QueryError(needs_key(short(table), "HISTORY"))

    def build() -> Relation:
        stored, leases = zip(*map(store.leased, found), strict=True)
        return replace(history_of(stored, key, store.folder), lease=leases)

    return build


def schema_of(store: Store, version: Version) -> pl.Schema:
    def smallest(parts: tuple[Part, ...]) -> tuple[Part]:
        return (min(parts, key=lambda part: (part.is_index, part.size)),)

    version, _lease = store.leased(version, smallest)
    version = replace(version, parts=smallest(version.parts))
    store.folder.check_present(version)
    return read_schema(store.folder.stored(version).paths[0])


def relations(
    store: Store, user: User, references: tuple[Reference, ...], frame_named: Callable[[str], Any]
) -> dict[Reference, Any]:
    """What each name in a query stands for, all from one state. A table wins over a frame."""
    found: dict[Reference, Any] = {}
    later: dict[Reference, Callable[[], Any]] = {}  # once the catalog transaction has ended

    def stored(reference: Reference, meant: list[Version]) -> Any:
        return list(map(store.readable, meant)) if reference.is_many else store.readable(meant[0])

    def is_compared(earlier: Reference) -> bool:
        return any(other.name == earlier.name and other != earlier for other in references)

    with store.catalog.read() as db:
        graph = user.readable(store.graph(db))
        for reference in references:
            try:
                table = graph.table(reference.name, any_case=True)
            except NotFound:
                frame = frame_named(reference.name) if reference.is_head else None
                if frame is None:
                    raise
                found[reference] = frame
                continue
            if reference.form == "history":
                later[reference] = history(db, store, graph, reference, table)
            elif _is_before_the_first(db, reference, table) and is_compared(reference):
                head = resolve(db, graph, Reference(table), table)[0]
                later[reference] = partial(_no_rows, store, head)
            else:
                later[reference] = partial(stored, reference, resolve(db, graph, reference, table))
    return found | {reference: build() for reference, build in later.items()}


def _no_rows(store: Store, version: Version) -> pl.DataFrame:
    return schema_of(store, version).to_frame()


def _is_before_the_first(db: sa.Connection, reference: Reference, table: str) -> bool:
    """A query that compares a table with the version before its first finds no rows there."""
    (point, *others) = reference.points
    steps = point.back if isinstance(point, Head) and not others else 0
    return steps > 0 and versions.head_number(db, table) == steps


def key_for(graph: Graph, version: Version, given: object) -> tuple[str, ...]:
    """The given key, or the one that the version was written with, or its table's present one."""
    columns = [given] if isinstance(given, str) else given
    if isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns):
        return tuple(columns)
    if given is not None:
        raise QueryError(f"key is {given!r}. Give a column's name, or a list of them.")
    writer = graph.functions.get(graph.writers.get(version.table, ""))
    output = writer and writer.outputs[version.table]
    return version.key or (output.key if output and output.behaviour.has_unique_key else ())
