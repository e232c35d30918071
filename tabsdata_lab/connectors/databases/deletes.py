"""`deletes=True`: a change feed from comparing a query's keys with those that its table holds.

The table's keys stand for what the query gave before. That is sound only while the function passes
on every key as it is, which `check_result` enforces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from tabsdata_lab.connectors.databases.dialects.base import Session
from tabsdata_lab.connectors.databases.sql import Parameter, Query, match_name
from tabsdata_lab.connectors.databases.values import Refusal
from tabsdata_lab.exceptions import Conflict, ResultError
from tabsdata_lab.model.names import short
from tabsdata_lab.model.specs import Output
from tabsdata_lab.tableframe.changes import CHANGE
from tabsdata_lab.tableframe.frame import concat
from tabsdata_lab.tableframe.schemas import align, unite_schemas

_MOST_BOUND = 500  # keys in one query; Oracle takes 1,000 values in a list


@dataclass(frozen=True)
class Comparison:
    """One query and its table.

    Attributes:
        key: As the query's result spells it.
        read: Runs a query in the source's snapshot, and stages its rows.
        is_first: Whether this query has not been compared with the table before.
    """

    session: Session
    query: Query
    key: Sequence[str]
    read: Callable[[Query], pl.LazyFrame]
    table: str
    is_first: bool
    is_confirmed: bool

    def changes(
        self, new: pl.LazyFrame, whole: pl.LazyFrame | None, stored: pl.LazyFrame | None
    ) -> pl.LazyFrame:
        """`new` has the rows that the cursor found, and `whole` all rows, if those were read."""
        key, schema = self.key, new.collect_schema()
        if match_name(CHANGE, schema):
            raise Refusal(f"it gives a column {CHANGE}, which deletes=True adds. Rename it with AS")
        if stored is None and whole is not None:
            return whole.with_columns(pl.lit("insert").alias(CHANGE))
        held = _keys(new, key).clear() if stored is None else _held_keys(stored, key)
        present = _keys(self._select(key) if whole is None else whole, key)
        # Without a snapshot, a row may be in one query's result and not in the other's.
        gone = _among(_among(held, present, key, "anti"), new, key, "anti").collect()
        self._check_plausible(gone.height, held, present)
        # Its cursor may be old if it was deleted and put back, or has begun to match the query.
        lacking = _among(_among(present, held, key, "anti"), new, key, "anti").collect()
        if lacking.height:
            rows = self._rows_with(lacking.to_series().unique()) if whole is None else whole
            found = _among(rows, lacking.lazy(), key, "semi")
            new = found if is_empty(new) else concat([new, found])
        known = _among(held, new, key).collect().lazy()
        kinds = {"insert": _among(new, known, key, "anti"), "update_new": _among(new, known, key)}
        kinds |= {"delete": gone.lazy()} if gone.height else {}
        if is_empty(new) and gone.height:  # the types of no rows may be guesses
            kinds = {"delete": align(gone.lazy(), {**schema, **gone.schema})}
        return _marked(kinds)

    def _select(self, columns: Sequence[str], *where: str | Parameter) -> pl.LazyFrame:
        listed = self.session.column_list(columns) or "*"
        return self.read([f"SELECT {listed} FROM (", *self.query, ") q", *where])

    def _rows_with(self, values: pl.Series) -> pl.LazyFrame:
        """At least the rows with these values in the key's first column."""
        is_exact = values.dtype.is_integer() or values.dtype == pl.String
        if not is_exact or values.has_nulls() or len(values) > _MOST_BOUND:
            return self._select([])
        listed = [part for value in values for part in (", ", Parameter(value))][1:]
        return self._select([], f" WHERE {self.session.quote(values.name)} IN (", *listed, ")")

    def _check_plausible(self, gone: int, held: pl.LazyFrame, present: pl.LazyFrame) -> None:
        if not gone or self.is_confirmed or gone < held.select(pl.len()).collect().item():
            return
        if self.is_first or is_empty(present):
            raise Conflict(
                f"Its query gives none of the keys in {self.table}, so deletes=True would delete "
                f"every row, {gone:,} in all. If the source is being refilled, trigger again when "
                "it is done. If they are gone for good, trigger with confirm=True."
            )


def changes_to(rows: pl.LazyFrame, stored: pl.LazyFrame, key: Sequence[str]) -> pl.LazyFrame:
    """The feed that leaves a table with just these rows."""
    held = _held_keys(stored, key)
    kinds = {"insert": _among(rows, held, key, "anti"), "update_new": _among(rows, held, key)}
    gone = _among(held, rows, key, "anti").collect()
    return _marked(kinds | ({"delete": gone.lazy()} if gone.height else {}))


def _marked(kinds: dict[str, pl.LazyFrame]) -> pl.LazyFrame:
    return concat(rows.with_columns(pl.lit(kind).alias(CHANGE)) for kind, rows in kinds.items())


def check_table(output: Output, key: Sequence[str]) -> None:
    """Refuse a table whose rows are not told apart by the source's key."""
    table = short(output.table)
    if output.behaviour.only_adds_rows and output.key:
        raise Conflict(
            f"With deletes=True, {table} gets a row for each change to a key, so it can have no key "
            "of its own. Remove that, or give it mode='merge'."
        )
    if output.key and {*map(str.casefold, output.key)} != {*map(str.casefold, key)}:
        raise Conflict(
            f"deletes=True compares the source's key ({', '.join(key)}) with that of {table} "
            f"({', '.join(output.key)}). Make them the same. To rename a column, use AS in the query."
        )


def check_result(
    given: pl.LazyFrame | None, result: pl.LazyFrame | None, key: Sequence[str]
) -> None:
    """Refuse a result that does not have just the keys and the `_change` that it was given."""
    if result is given:
        return
    columns = [*key, CHANGE]
    try:
        before, after = (
            None if rows is None else _keys(rows, columns).collect().lazy()
            for rows in (given, result)
        )
        for verb, rows, others in (("dropped", before, after), ("brought", after, before)):
            if rows is not None and others is not None:
                rows = _among(rows, others, columns, "anti")
            if rows is not None and (first := rows.head(1).collect().to_dicts()):
                raise Refusal(f"it {verb} {first[0]}")
    except Refusal as problem:
        raise ResultError(
            f"Its source gives deletes, so the function must return every row with its key and "
            f"{CHANGE} as they are, and {problem}. Filter rows and change the key in a transformer "
            "that reads the table, or in the source's query if it has one."
        ) from None


def is_empty(rows: pl.LazyFrame) -> bool:
    return rows.head(1).collect().is_empty()


def _held_keys(stored: pl.LazyFrame, key: Sequence[str]) -> pl.LazyFrame:
    """An append table is a log, and holds a key unless its last row for that is a delete."""
    schema = stored.collect_schema()
    if missing := [name for name in key if not match_name(name, schema)]:
        raise Refusal(
            f"its table has no column {missing[0]!r}, so deletes=True cannot compare the keys. Name "
            "the key as the table does, with AS, or trigger with reset=True to start the table over"
        )
    if CHANGE not in schema:
        return _keys(stored, key)
    plain = {f"k{at}": column for at, column in enumerate(_columns(schema, key))}
    last = stored.select(CHANGE, **plain).group_by(*plain).last()
    held = last.filter(pl.col(CHANGE).ne_missing("delete")).drop(CHANGE)
    return held.rename(dict(zip(plain, key, strict=True)))


def _keys(rows: pl.LazyFrame, key: Sequence[str]) -> pl.LazyFrame:
    columns = _columns(rows.collect_schema(), key)
    return rows.select(column.alias(name) for column, name in zip(columns, key, strict=True))


def _columns(schema: pl.Schema, names: Sequence[str]) -> list[pl.Expr]:
    """By position, since polars takes a name such as `^a$` for a pattern."""
    found = {name: match_name(name, schema) or "" for name in names}
    if missing := [name for name in names if not found[name]]:
        raise Refusal(f"it lost the column {missing[0]!r}")
    return [pl.nth(schema.names().index(found[name])) for name in names]


def _among(
    rows: pl.LazyFrame,
    others: pl.LazyFrame,
    key: Sequence[str],
    how: Literal["semi", "anti"] = "semi",
) -> pl.LazyFrame:
    """The rows whose key is, or is not, among the others'.

    Keys are compared exactly, as a table does it, whatever the database's collation.
    """
    ours, theirs = (_keys(each, key).collect_schema() for each in (rows, others))
    if ours != theirs and is_empty(others):  # the types of no rows may be guesses
        return rows if how == "anti" else rows.clear()
    if ours != theirs and is_empty(rows):
        return rows
    try:
        types = unite_schemas(ours, theirs).dtypes()
    except ResultError:
        name = next(name for name in key if ours[name] != theirs[name])
        raise Refusal(
            f"{name!r} comes both as {ours[name]} and as {theirs[name]}, which cannot be compared. "
            "CAST it in the query to the type that the table has"
        ) from None
    left, right = (
        [
            column.cast(dtype)
            for column, dtype in zip(_columns(each.collect_schema(), key), types, strict=True)
        ]
        for each in (rows, others)
    )
    return rows.join(
        others, left_on=left, right_on=right, how=how, nulls_equal=True, maintain_order="left"
    )
