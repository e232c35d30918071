"""Making a table's next version from its contributions, by the table's write mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby

import polars as pl

from tabsdata_lab.exceptions import ResultError
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Output
from tabsdata_lab.storage.parquet import read_schema
from tabsdata_lab.storage.records import Part, Version
from tabsdata_lab.tableframe.frame import concat, wrap
from tabsdata_lab.tableframe.schemas import unite_schemas
from tabsdata_lab.worker import comparison, validation
from tabsdata_lab.worker.staging import Stager, group_parts, without_empty
from tabsdata_lab.worker.task import Rows, Target, Written


def write_table(
    frame: pl.LazyFrame | None,
    target: Target,
    checks: dict[str, pl.Expr],
    stager: Stager,
    notices: list[str],
    remarks: list[str],
) -> Written:
    """Without a frame, the version is made of earlier contributions alone."""
    output, table = target.output, short(target.output.table)
    written, new = Written((), ()), None
    if frame is not None:
        new = _stage(frame, target, stager)
        written = _compared(new, target, stager)
        if written.is_same and target.skips_same and output.accumulates:
            return written
        if checks and new.columns and not output.accumulates:
            validation.run_checks(table, checks, stager.scan(new.parts), stager.scan(new.parts))
    if not target.rows:
        return written
    ranges = [rows or Rows.of(new) for rows in target.rows if rows or new]  # type: ignore[arg-type]
    made, changed, schema = _fold(ranges, output, stager)
    notices += validation.schema_changes(target, made.columns, schema if new else pl.Schema())
    if checks and made.columns and output.accumulates:
        validation.run_checks(table, checks, stager.scan(made.parts), stager.scan(changed))
    is_new_partition = not output.behaviour.has_unique_key and target.rows[1:] == (None,)
    if is_new_partition and (gone := sum(r.end - r.start for r in ranges) - made.rows):
        rows = f"{gone:,} row{'s' * (gone != 1)}"
        base = ranges[0].version  # with no identity, it is a contribution and not a version
        undo = f". To undo this, restore {table}@{base.number}" if base.identity else ""
        remarks.append(f"it replaced {rows} of {table}{undo}")
    return replace(written, parts=tuple(_compact(made.parts, stager)), columns=made.columns)


def as_stored(ranges: Sequence[Rows], output: Output | None, stager: Stager) -> Rows:
    """The rows that these amount to, as whole parts."""
    made = _fold(ranges, output, stager)[0] if output else _whole(ranges[0], stager)
    return Rows.of(replace(ranges[-1].version, parts=made.parts, rows=made.rows))


def _stage(frame: pl.LazyFrame, target: Target, stager: Stager) -> Version:
    """The returned rows, as a version of their own."""
    output, table = target.output, short(target.output.table)
    base = next((rows.version for rows in target.rows if rows and rows.end > rows.start), None)
    if base and output.accumulates:
        frame = _in_stored_case(frame, base, output.key)
    schema = frame.collect_schema()
    validation.check_storable(table, schema)
    parts = stager.store(frame, schema, aligned=True)
    validation.check_survived(table, schema, stager.path(parts[0]))
    if output.key:
        unique = output.behaviour.has_unique_key
        validation.check_key(table, output.key, stager.scan(parts), unique=unique)
    if not output.accumulates:
        parts = _compact(parts, stager)
    return _version(output.table, parts, schema, output.key)


def _compared(new: Version, target: Target, stager: Stager) -> Written:
    if target.compared is None:
        return Written((), (), new.parts)
    is_same, on = _is_same(target.compared, new, target.skips_same, stager), target.overlap_on
    overlaps = on is not None and (
        is_same or comparison.overlap(_frame(target.compared, stager), stager.scan(new.parts), on)
    )
    return Written((), (), new.parts, is_same, overlaps)


def _is_same(compared: Rows, new: Version, any_type: bool, stager: Stager) -> bool:
    """By the cheapest evidence that settles it."""
    old, start, end = compared.trimmed()
    if end - start != new.rows:
        return False
    if old.rows == new.rows:
        if [part.digest for part in old.parts] == [part.digest for part in new.parts]:
            return True
        paths = (list(map(stager.path, version.parts)) for version in (old, new))
        if new.rows >= comparison.MANY_ROWS and comparison.footers_differ(*paths):
            return False
    earlier, later = _frame(compared, stager), stager.scan(new.parts)
    return comparison.same_rows(earlier, later, new.rows, any_type=any_type)


def _version(table: str, parts: Sequence[Part], schema: pl.Schema, key: tuple[str, ...]) -> Version:
    rows = sum(part.rows for part in parts)
    return Version(table, 0, tuple(parts), validation.columns_of(schema), rows, "", key)


def _frame(rows: Rows, stager: Stager) -> pl.LazyFrame:
    """The parts that lie wholly in the range can be shared by what is stored of it."""
    version, start, end = rows.trimmed()
    if (start, end) == (0, version.rows):
        return stager.scan(version.parts)
    frames = []
    for part in version.parts:
        frame = stager.scan([part])
        is_cut = start > 0 or end < part.rows
        frames.append(wrap(frame.slice(max(start, 0), end - max(start, 0))) if is_cut else frame)
        start, end = start - part.rows, end - part.rows
    return concat(frames)


def _whole(rows: Rows, stager: Stager) -> Version:
    version = rows.version
    if version.columns and (rows.start, rows.end) == (0, version.rows):
        return version
    frame = _frame(rows, stager)
    schema = frame.collect_schema()
    return _version(version.table, stager.store(frame, schema), schema, version.key)


def _fold(
    ranges: Sequence[Rows], output: Output, stager: Stager
) -> tuple[Version, list[Part], pl.Schema]:
    """Apply rows in order.

    Returns the result, its new or changed parts, and the schema of the last rows after the first.
    """
    table, first = short(output.table), ranges[0]
    base = _whole(first, stager)
    changed = [] if first.version.identity else list(base.parts)
    returned = pl.Schema()
    frames = [_frame(rows, stager) for rows in ranges[1:]]
    # Neighbours with the same columns are applied at once, so that many cost little more than one.
    for returned, group in groupby(frames, pl.LazyFrame.collect_schema):
        frame = _united(list(group), output) if returned else pl.LazyFrame()
        if base.rows:
            frame = _in_stored_case(frame, base, output.key)
        stored, returned = read_schema(stager.path(base.parts[0])), frame.collect_schema()
        # Types cannot clash where one side has no rows.
        if not base.columns or (not base.rows and not _fits(stored, returned)):
            changed = stager.store(frame, returned)
            base = _version(output.table, changed, returned, output.key)
            continue
        if not _fits(stored, returned) and not frame.select(pl.len()).collect().item():
            frame, returned = pl.LazyFrame(), pl.Schema()
        with _about(table):
            schema = unite_schemas(stored, returned)
        validation.check_no_rename(output, base, returned)
        parts, new = COMBINE[output.mode](frame, base, schema, output.key, stager)
        base = _version(output.table, parts, schema, output.key)
        changed = parts if changed else new
    return base, changed or list(base.parts), returned


def _united(frames: list[pl.LazyFrame], output: Output) -> pl.LazyFrame:
    """One frame that has the effect of several, which have the same columns."""
    if len(frames) == 1 or output.behaviour.only_adds_rows:
        return frames[0] if len(frames) == 1 else concat(frames)
    plain = {name: f"c{position}" for position, name in enumerate(frames[0].collect_schema())}
    key = [plain[name] for name in output.key]
    rows = pl.concat(f.rename(plain).with_columns(batch=index) for index, f in enumerate(frames))
    if output.behaviour.updates_rows:
        rows = rows.group_by(key, maintain_order=True).last()
    else:
        rows = rows.filter(pl.col("batch") == pl.col("batch").max().over(key))
    return rows.select(plain.values()).rename({new: name for name, new in plain.items()})


def _in_stored_case(frame: pl.LazyFrame, base: Version, key: tuple[str, ...]) -> pl.LazyFrame:
    """A name that differs from a stored column's only in case is that column, as it is in SQL."""
    returned, stored = set(frame.collect_schema()), {name for name, _ in base.columns}
    new, lacking = returned - stored, stored - returned
    spellings = Counter(name.casefold() for name in new | lacking)
    known = {name.casefold(): name for name in lacking if spellings[name.casefold()] == 2}
    renames = {name: known[name.casefold()] for name in new if name.casefold() in known}
    if name := next((name for name in key if name in renames), None):
        raise ResultError(
            f"{short(base.table)} spells its column {name!r} as {renames[name]!r}. Use that "
            "spelling in its key and its checks."
        )
    return frame.rename(renames) if renames else frame


def _fits(old: pl.Schema, new: pl.Schema) -> bool:
    with suppress(ResultError):
        return unite_schemas(old, new) is not None
    return False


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
        validation.check_key_is_new(table, key, new_rows, stager.scan(earlier))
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
    batch: pl.LazyFrame = stager.scan(
        stager.store(frame, pl.Schema({name: schema[name] for name in given}))
    )
    earlier = stager.scan(parts)
    if base.key != key:
        validation.check_key(table, key, earlier)

    # polars takes a name such as `*` or `^a$` for a pattern, so columns go by position here.
    plain = {name: f"c{position}" for position, name in enumerate(schema)}
    on, values = [plain[name] for name in key], [plain[n] for n in given if n not in key]
    batch, keys = (
        batch.rename({name: plain[name] for name in given}),
        earlier.rename(plain).select(on),
    )

    touched = _parts_with(batch.select(on), keys, parts)
    updates = batch.with_columns(matched=True)
    updated = [
        pl.when("matched").then(f"{name}_new").otherwise(name).alias(name) for name in values
    ]
    real = {position: name for name, position in plain.items()}
    changed = []
    for index in touched if values else ():
        old = stager.scan([parts[index]]).rename(plain)
        joined = old.join(updates, on=on, how="left", suffix="_new", maintain_order="left")
        parts[index] = stager.write(joined.with_columns(updated).select(list(real)).rename(real))
        changed.append(parts[index])
    fresh = batch.join(keys, on=on, how="anti", maintain_order="left")
    added = stager.store(fresh.rename({plain[name]: name for name in given}), schema)
    return without_empty(parts + added), changed + added


def _partition(
    frame: pl.LazyFrame, base: Version, schema: pl.Schema, key: tuple[str, ...], stager: Stager
) -> tuple[list[Part], list[Part]]:
    """Drop the rows with the returned keys, and add the returned ones at the end."""
    parts = _base_parts(base, schema, stager)
    if not frame.collect_schema():
        return parts, parts
    batch = stager.store(frame, schema)
    plain = {name: f"c{position}" for position, name in enumerate(schema)}
    real, on = {new: name for name, new in plain.items()}, [plain[name] for name in key]
    keys = stager.scan(batch).rename(plain).select(on).unique().collect().lazy()
    for index in _parts_with(keys, stager.scan(parts).rename(plain).select(on), parts):
        old = stager.scan([parts[index]]).rename(plain)
        kept = old.join(keys, on=on, how="anti", maintain_order="left")
        parts[index] = stager.write(kept.rename(real))
    return without_empty(parts + batch), batch


def _parts_with(wanted: pl.LazyFrame, keys: pl.LazyFrame, parts: list[Part]) -> list[int]:
    """The index of each part that has one of the wanted keys. `keys` are those of all the parts."""
    on = wanted.collect_schema().names()
    matches = keys.with_row_index("row").join(wanted, on=on, how="semi")
    ends = pl.Series([part.rows for part in parts]).cum_sum()
    rows = matches.select("row").collect()["row"].cast(pl.Int64)
    return sorted(ends.search_sorted(rows, side="right").unique())


# For each write mode that accumulates: (rows, base version, new schema, key, stager) ->
# (all parts, those with new or changed rows). The first rows are stored as they are.
COMBINE = {"append": _append, "merge": _merge, "partition": _partition}


def _compact(parts: Sequence[Part], stager: Stager) -> list[Part]:
    return [
        parts[group.start]
        if len(group) == 1
        else stager.write(stager.scan(parts[group.start : group.stop]))
        for group in group_parts([part.size for part in parts])
    ]
