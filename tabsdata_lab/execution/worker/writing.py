"""Making a table's next version from a returned frame: replace, append or merge."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from tabsdata_lab.exceptions import ResultError
from tabsdata_lab.execution.work import Target, Written
from tabsdata_lab.execution.worker import validation
from tabsdata_lab.execution.worker.compaction import group_parts
from tabsdata_lab.execution.worker.staging import Stager, without_empty
from tabsdata_lab.resources.names import short
from tabsdata_lab.storage.parquet import read_schema
from tabsdata_lab.storage.records import Part, Version
from tabsdata_lab.tableframe.widening import unite_schemas

_ROW, _MATCHED, _NEW = "__td_row", "__td_matched", "__td_new_"


def write_table(
    frame: pl.LazyFrame,
    target: Target,
    checks: dict[str, pl.Expr],
    stager: Stager,
    notices: list[str],
) -> Written:
    output, base = target.output, target.base
    table = short(output.table)
    returned = frame.collect_schema()
    validation.check_storable(table, returned)
    if base is None or not base.columns:
        notices += validation.schema_changes(target, returned, returned)
        parts = changed = stager.store(frame)
        schema = returned
        validation.check_survived(table, schema, read_schema(stager.path(parts[0])))
        validation.check_key(table, output.key, stager.scan(parts))
    else:
        with _about(table):
            schema = unite_schemas(read_schema(stager.path(base.parts[0])), returned)
        notices += validation.schema_changes(target, schema, returned)
        combine = _append if output.mode == "append" else _merge
        parts, changed = combine(frame, base, schema, output.key, stager)
    if checks:
        validation.run_checks(table, checks, stager.scan(parts), stager.scan(changed))
    return Written(tuple(_compact(parts, stager)), validation.columns_of(schema))


@contextmanager
def _about(table: str) -> Iterator[None]:
    try:
        yield
    except ResultError as error:
        raise ResultError(f"The new rows do not fit {table}. {error}") from None


def _base_parts(base: Version, schema: pl.Schema, stager: Stager) -> list[Part]:
    """All parts of a version have its schema, so a new or wider column rewrites the base."""
    if validation.columns_of(schema) == base.columns:
        return list(base.parts)
    return stager.store(stager.scan(base.parts), schema)


def _append(
    frame: pl.LazyFrame, base: Version, schema: pl.Schema, key: tuple[str, ...], stager: Stager
) -> tuple[list[Part], list[Part]]:
    table = short(base.table)
    batch = stager.store(frame if frame.collect_schema() else pl.LazyFrame(schema=schema), schema)
    earlier = _base_parts(base, schema, stager)
    parts = without_empty(earlier + batch)
    if key and base.key == key:
        new_rows = stager.scan(batch)
        validation.check_key(table, key, new_rows)
        clashes = stager.scan(earlier).select(key).join(new_rows.select(key), on=key, how="semi")
        validation.check_key_is_new(table, key, clashes)
    else:
        validation.check_key(table, key, stager.scan(parts))
    return parts, batch


def _merge(
    frame: pl.LazyFrame, base: Version, schema: pl.Schema, key: tuple[str, ...], stager: Stager
) -> tuple[list[Part], list[Part]]:
    """Update rows where they stand and add the others at the end. Untouched parts are shared."""
    table, given = short(base.table), frame.collect_schema().names()
    parts = _base_parts(base, schema, stager)
    if not given:
        return parts, parts
    batch = stager.scan(stager.store(frame, pl.Schema({name: schema[name] for name in given})))
    validation.check_key(table, key, batch)
    earlier = stager.scan(parts)
    if base.key != key:
        validation.check_key(table, key, earlier)

    matches = earlier.select(key).with_row_index(_ROW).join(batch.select(key), on=key, how="semi")
    ends = pl.Series([part.rows for part in parts]).cum_sum()
    rows = matches.select(_ROW).collect()[_ROW].cast(pl.Int64)
    touched = set(ends.search_sorted(rows, side="right").unique())

    values = [name for name in given if name not in key]
    updates = batch.rename({name: _NEW + name for name in values}).with_columns(**{_MATCHED: True})
    updated = [
        pl.when(_column(_MATCHED)).then(_column(_NEW + name)).otherwise(_column(name)).alias(name)
        if name in values
        else _column(name)
        for name in schema
    ]
    changed = []
    for index in sorted(touched) if values else ():
        joined = stager.scan([parts[index]]).join(
            updates, on=key, how="left", maintain_order="left"
        )
        parts[index] = stager.write(joined.select(updated))
        changed.append(parts[index])
    fresh = batch.join(earlier.select(key), on=key, how="anti", maintain_order="left")
    added = stager.store(fresh, schema)
    return without_empty(parts + added), changed + added


def _column(name: str) -> pl.Expr:
    # pl.col would take a name such as `^a$` or `*` for a pattern.
    return pl.selectors.by_name(name).as_expr()


def _compact(parts: list[Part], stager: Stager) -> list[Part]:
    return [
        parts[group.start]
        if len(group) == 1
        else stager.write(stager.scan(parts[group.start : group.stop]))
        for group in group_parts([part.size for part in parts])
    ]
