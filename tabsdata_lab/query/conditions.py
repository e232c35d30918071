"""A user's condition on the rows of one table, and finding the rows that it is true of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import polars as pl

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query.database import fold, identifier, sealed_cursor
from tabsdata_lab.query.dtypes import sql_names
from tabsdata_lab.query.parser import parse_query, parse_statement
from tabsdata_lab.query.relations import schema_of
from tabsdata_lab.query.run import run_query
from tabsdata_lab.query.syntax import Tokens
from tabsdata_lab.storage.folder import VersionFiles

# DuckDB gives these the same stability as `+` and `year`, so they have to be listed.
_CLOCK_FUNCTIONS = {
    "age",
    "ago",
    "current_date",
    "current_localtime",
    "current_localtimestamp",
    "get_current_time",
    "get_current_timestamp",
    "now",
    "pg_conf_load_time",
    "pg_postmaster_start_time",
    "today",
    "transaction_timestamp",
    "txid_current",
}
_NOT_COLUMNS = {
    "_committed_at",
    "_version",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
}
_REFUSED = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "POSITIONAL_REFERENCE": "a column's number",
    "PARAMETER": "a parameter",
}
_HOW = "Write one SQL expression over the columns of a single row, such as id IN (7, 8)."


class Condition:
    """One boolean expression, whose value depends on nothing but a row, over some files of a table.

    They are read as a range of versions is: a column that a file lacks is null there, and one with
    several types has the type that holds them all.

    Attributes:
        columns: Those that it names.
        types: Those that each of the files' columns has.
    """

    def __init__(self, table: str, text: str, files: Sequence[VersionFiles]) -> None:
        self._table, self._text, self._files = table, f"(\n{text}\n)", list(files)
        self._from = f"FROM {identifier(table.rpartition('/')[2])}"
        self.types: dict[str, set[pl.DataType]] = {}
        for schema in {id(each): each for each in map(schema_of, files)}.values():
            for name, dtype in schema.items():
                self.types.setdefault(name, set()).add(dtype)
        words = self._check_form(text)
        known = dict(zip(map(fold, sql_names(list(self.types))), self.types, strict=True))
        self.columns = [name for word, name in known.items() if word in words]
        if others := (words & _NOT_COLUMNS) - known.keys():
            raise self._refusal(f"uses {min(others)}, which is not one of its columns")
        if not self.types:
            return
        # Only WHERE refuses aggregates and unnest.
        self._run(f"SELECT 1 {self._from} WHERE {self._text}")
        (dtype,) = self._run(f"SELECT {self._text} {self._from}").collect_schema().dtypes()
        if dtype != pl.Boolean:
            raise self._refusal(f"is of type {dtype}, and not true or false")
        if not self.columns:
            raise self._refusal("names none of its columns")

    def _check_form(self, text: str) -> frozenset[str]:
        """Returns its case-folded words."""
        statement = parse_statement(f"SELECT {self._text}")
        if any(token.depth < 0 for token in Tokens(text)):
            raise self._refusal("closes a bracket that it has not opened")
        for node in statement.nodes:
            if what := _REFUSED.get(node.get("class", "")):
                raise self._refusal(f"has {what}")
        if changing := statement.functions & (_CLOCK_FUNCTIONS | _volatile_functions()):
            raise self._refusal(f"calls {min(changing)}(), whose value can change")
        return frozenset(fold(token.name) for token in Tokens(text) if token.is_name)

    def _refusal(self, problem: str) -> QueryError:
        return QueryError(f"The condition for {self._table} {problem}. {_HOW}")

    def matches(self, columns: Sequence[str]) -> pl.DataFrame:
        """The rows that it is true of, as `scan` gives them, and whether one of its columns `is_null`."""
        nulls = " OR ".join(f"{self._column(name)} IS NULL" for name in self.columns)
        batches = self.scan(columns, f"{self._text} AS matches", f"{nulls} AS is_null")
        return pl.concat(batch.filter("matches") for batch in batches)

    def scan(self, columns: Sequence[str], *more: str) -> Iterator[pl.DataFrame]:
        """Each row's `offset` in the files laid end to end, and these columns as `c0`, `c1` and so on."""
        listed = [f"{self._column(name)} AS c{n}" for n, name in enumerate(columns)]
        rows = self._run(f"SELECT {', '.join([*more, *listed])} {self._from}")
        yield rows.collect_schema().to_frame().with_columns(offset=pl.Series(dtype=pl.Int64))
        offset = 0
        for batch in rows.collect_batches(maintain_order=True):
            yield batch.with_columns(offset=pl.int_range(offset, offset := offset + batch.height))

    def _column(self, name: str) -> str:
        return f"#{list(self.types).index(name) + 1}"

    def _run(self, sql: str) -> pl.LazyFrame:
        query = parse_query(sql)
        return run_query(query, {query.references[0]: self._files}, lazy=True, confined=True)


@cache
def _volatile_functions() -> set[str]:
    with sealed_cursor() as cursor:
        query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
        return {name for (name,) in cursor.execute(query).fetchall()}
