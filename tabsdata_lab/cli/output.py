"""Each kind of result, as a table, as CSV and as JSON."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.cli.tables import table_lines
from tabsdata_lab.cli.terminal import printable, say
from tabsdata_lab.execution.plan import Plan
from tabsdata_lab.operations.encoding import as_text, to_csv, to_json
from tabsdata_lab.operations.listings import tidied
from tabsdata_lab.operations.parsing import UsageError
from tabsdata_lab.operations.results import Code, Done, Inputs, Lineage, Text
from tabsdata_lab.operations.waiting import has_diffs
from tabsdata_lab.query.batches import Rows
from tabsdata_lab.security.users import Token

if TYPE_CHECKING:
    from tabsdata_lab.query.diff import Diff, Kind

SAMPLE_ROWS = 10
_KINDS: tuple[Kind, ...] = ("added", "removed", "changed")


def write_result(result: Any, format: str) -> None:
    if isinstance(result, Done):
        say(result)
        return
    result = Text(result) if isinstance(result, Token) else result
    pieces: Iterable[str]
    if format == "json":
        pieces = chain(to_json(_plain(result)), "\n")
    else:
        pieces = to_csv(_rows(result)) if format == "csv" else _for_people(result)
    exact = not sys.stdout.isatty() and (format != "table" or isinstance(result, Code))
    for piece in pieces:
        sys.stdout.write(piece if exact else printable(piece))


def _is_diff(result: Any) -> bool:
    # Importing the class would load DuckDB for every command.
    return hasattr(result, "schema_changes")


def _plain(result: Any) -> Any:
    """The result as frames and plain values."""
    if isinstance(result, Text):
        return {"text": result}
    if isinstance(result, pl.DataFrame | pl.LazyFrame | Inputs):
        return result
    if isinstance(result, list):
        return list(map(_plain, result))
    if isinstance(result, Plan):
        diffs = {table: _diff_summary(diff) for table, diff in _diffs(result).items()}
        return result.view() | ({"diffs": diffs} if diffs else {})
    if _is_diff(result):
        return _diff_summary(result) | {kind: _diff_rows(result, kind) for kind in _KINDS}
    return asdict(result)


def _rows(result: Any) -> Rows:
    """The result as one table."""
    if isinstance(result, Inputs):
        frames = _given(result)
        if len(frames) != 1 or frames[0][1] is None:
            raise UsageError(
                "CSV holds one table, and that run had not just one. Use --format json."
            )
        result = frames[0][1]
    if isinstance(result, pl.DataFrame | pl.LazyFrame):
        return Rows.of(result)
    if isinstance(result, Plan):
        return Rows.of(result.runs.select(pl.lit(result.id).alias("plan"), pl.all()))
    if isinstance(result, Lineage):
        schema = dict.fromkeys(("function", "table", "kind"), pl.String)
        return Rows.of(pl.DataFrame(result.edges, {**schema, "versions": pl.List(pl.String)}))
    if _is_diff(result):
        return _united_diff(result)
    records = _plain(result if isinstance(result, list) else [result])
    flat = [{name: _cell(value) for name, value in record.items()} for record in records]
    return Rows.of(pl.DataFrame(flat))


def _cell(value: Any) -> Any:
    return "".join(to_json(value)) if isinstance(value, list | dict) else value


def _for_people(result: Any) -> Iterator[str]:
    if isinstance(result, pl.LazyFrame):
        yield from _table(result)
    elif isinstance(result, pl.DataFrame):
        yield from _listing(result)
    elif isinstance(result, Lineage):
        yield from _listing(_flow(result))
    elif isinstance(result, Inputs):
        for place, (name, frame) in enumerate(_given(result)):
            yield "\n" * bool(place)
            if frame is None:
                yield f"{name}: None\n"
            else:
                count = frame.select(pl.len()).collect().item()
                yield from _sample(name, frame.head(SAMPLE_ROWS).collect(), count)
    elif _is_diff(result):
        yield from _diff_report(result)
    else:
        yield from (f"{each!r}\n" for each in (result if isinstance(result, list) else [result]))
        for diff in _diffs(result).values() if isinstance(result, Plan) else ():
            yield "\n"
            yield from _diff_report(diff)


def _table(frame: pl.DataFrame | pl.LazyFrame, null: str = "null") -> Iterator[str]:
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    return table_lines(Rows.of(frame), room, null)


def _listing(frame: pl.DataFrame) -> Iterator[str]:
    return _table(tidied(frame), null="")


def _sample(title: str, first: pl.DataFrame, count: int) -> Iterator[str]:
    cut = f", of which the first {first.height}" if count > first.height else ""
    yield f"{title}: {count:,} row{'s' * (count != 1)}{cut}\n"
    yield from _table(first)


def _given(inputs: Inputs) -> list[tuple[str, pl.LazyFrame | None]]:
    found: list[tuple[str, pl.LazyFrame | None]] = []
    for name, value in inputs.items():
        many = isinstance(value, list)
        found += (
            [(f"{name}[{n}]", each) for n, each in enumerate(value)] if many else [(name, value)]
        )
    return found


def _flow(lineage: Lineage) -> pl.DataFrame:
    rows = [
        (
            ", ".join(each["inputs"]) or each["connector"],
            f"-> {each['function']}",
            f"-> {', '.join(each['outputs']) or each['connector']}",
            each["status"],
        )
        for each in lineage.in_running_order()
    ]
    schema = dict.fromkeys(("reads", "function", "writes", "status"), pl.String)
    return pl.DataFrame(rows, schema, orient="row")


def _diffs(plan: Plan) -> dict[str, Diff]:
    return plan.diffs if has_diffs(plan.view()) else {}


def _diff_summary(diff: Diff) -> dict[str, Any]:
    return {name: getattr(diff, name) for name in ("old", "new", "key", "counts", "schema_changes")}


def _diff_rows(diff: Diff, kind: Kind) -> Rows:
    from tabsdata_lab.query.diff import MOST_ROWS_AT_ONCE

    starts = range(0, diff.counts[kind], MOST_ROWS_AT_ONCE)
    pages = (diff.page(kind, start, MOST_ROWS_AT_ONCE) for start in starts)
    return Rows(diff.page(kind, 0, 0).schema, pages)


def _united_diff(diff: Diff) -> Rows:
    """All rows under all columns, after one that says which kind of change each is."""
    from tabsdata_lab.query.results import distinct_names

    parts = {kind: _diff_rows(diff, kind) for kind in _KINDS}
    names = [*dict.fromkeys(name for rows in parts.values() for name in rows.schema)]
    label = distinct_names([*names, "change"])[-1]
    empty = pl.DataFrame(schema=dict.fromkeys([label, *names], pl.String))
    batches = (
        pl.concat([empty, as_text(batch).with_columns(pl.lit(kind).alias(label))], how="diagonal")
        for kind, rows in parts.items()
        for batch in rows.batches
    )
    return Rows(empty.schema, batches)


def _diff_report(diff: Diff) -> Iterator[str]:
    yield f"{diff.summary()}\n"
    if not diff.schema_changes.is_empty():
        yield "\n"
        yield from _listing(diff.schema_changes)
    same = [
        name
        for column, pair in diff.pairs.items()
        if column not in diff.changes_by_column
        for name in pair
    ]
    for kind in filter(diff.counts.get, _KINDS):
        first = diff.page(kind, 0, SAMPLE_ROWS)
        if kind == "changed":
            first = pl.DataFrame(
                [column for column in first if column.name not in (*same, diff.flags)]
            )
        yield "\n"
        yield from _sample(kind, first, diff.counts[kind])
