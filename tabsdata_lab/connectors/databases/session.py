"""One connection to a database. Each kind of database overrides what is particular to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from tabsdata_lab.connectors.databases.names import TableName
from tabsdata_lab.connectors.databases.queries import Bound, Query, Syntax
from tabsdata_lab.connectors.databases.storable import plain
from tabsdata_lab.connectors.databases.values import decimals
from tabsdata_lab.security.connections import Resolved

CONNECT_SECONDS = 15


def options_of(address: Resolved) -> dict[str, str]:
    """A Connection's further keywords, which go to the driver."""
    return {n: value for n, value in address.options.items() if n not in ("user", "password")}


@dataclass(frozen=True)
class Column:
    """A column of an existing table, and how finely it keeps what it is given."""

    type: str
    places: int | None = None  # after a number's point; below zero, before it
    digits: int | None = None  # significant ones, in a decimal
    seconds: int | Literal["date", "minute"] | None = None  # places after a second's point
    microseconds: int | None = None  # a duration is kept as a multiple of so many
    bytes: int | None = None  # where longer text is cut without an error
    misreads: tuple[Any, ...] = ()  # storable types that it takes for other values


class Session(ABC):
    """Closing it rolls back whatever was not committed."""

    connection: Any
    product: str
    syntax = Syntax()
    # Where it is not, creating or altering a table commits.
    has_transactional_ddl = True
    # What an INSERT says before its SELECT, to fill a column that numbers itself.
    overriding = ""
    # What an INSERT or an UPDATE says next, to fail where the table would drop a row instead.
    on_conflict = ""

    def __init__(self, address: Resolved, writes: bool, notice: Callable[[str], Any]) -> None:
        self._notice = notice
        self._noticed: set[str] = set()
        self.connect(address, writes)

    def notice(self, sentence: str) -> None:
        if sentence not in self._noticed:
            self._noticed.add(sentence)
            self._notice(sentence)

    @abstractmethod
    def connect(self, address: Resolved, writes: bool) -> None: ...

    @abstractmethod
    def run(self, sql: str) -> list[Any]:
        """Run a statement of ours, and return its rows, if it has any."""

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()

    def close(self) -> None:
        self.connection.close()

    @abstractmethod
    def version(self) -> str: ...

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def spell(self, table: TableName) -> str:
        return ".".join(self.quote(part) for part in table if part)

    def listed(self, names: Iterable[str], prefix: str = "") -> str:
        return ", ".join(prefix + self.quote(name) for name in names)

    # Reading

    @abstractmethod
    def begin_snapshot(self, queries: int) -> None:
        """From here on, this many queries see the database as it is now."""

    @abstractmethod
    def read(self, query: Query) -> Iterator[pl.DataFrame]:
        """At least one frame, each of bounded size."""

    def at_least(self, column: str, value: Any) -> Query:
        """A condition that keeps every row from `value` on. It may keep earlier ones too."""
        return [f"{self.quote(column)} >= ", Bound(value)]

    def exact(self, text: pl.Series, declared: pl.DataType) -> pl.Series:
        numbers = decimals(text, declared)
        if numbers.dtype == pl.String:
            self.notice(
                f"Column {text.name!r} was read as text, since no decimal of 38 digits holds all "
                "of its values. To get numbers, round it in the query."
            )
        return numbers

    # Writing

    def begin_write(self) -> None:  # noqa: B027 (most drivers begin by themselves)
        """Start the transaction."""

    def lock(self, table: TableName) -> None:  # noqa: B027
        """Keep other exports to this table waiting, even before it exists."""

    @abstractmethod
    def columns(self, table: TableName) -> dict[str, Column] | None:
        """None if there is no such table."""

    @abstractmethod
    def column_type(self, dtype: pl.DataType, key_columns: int) -> str:
        """The SQL type for a storable one. `key_columns` is 0 unless it is part of the key."""

    def column_types(self, frame: pl.LazyFrame, key: Sequence[str]) -> dict[str, str]:
        return {
            name: self.column_type(dtype, len(key) * (name in key))
            for name, dtype in frame.collect_schema().items()
        }

    @abstractmethod
    def insert(self, table: TableName, frames: Iterable[Any]) -> None: ...

    def prepared(self, frame: pl.DataFrame) -> Any:
        """Storable rows, in the form that `insert` takes."""
        return plain(frame)

    def check_deferred(self) -> None:  # noqa: B027
        """Raise what the commit would, while it is still certain that nothing was committed."""

    def cascades(self, table: TableName, emptied: Sequence[TableName]) -> list[str]:
        """The tables that deleting this one's rows would change, other than those `emptied`."""
        return []

    def create_statement(
        self, table: TableName, types: Mapping[str, str], key: Sequence[str]
    ) -> str:
        parts = [
            f"{self.quote(name)} {type}{' NOT NULL' * (name in key)}"
            for name, type in types.items()
        ]
        parts += [f"PRIMARY KEY ({self.listed(key)})"] if key else []
        return f"CREATE TABLE {self.spell(table)} ({', '.join(parts)})"

    def add_column(self, table: TableName, name: str, type: str) -> None:
        self.run(f"ALTER TABLE {self.spell(table)} ADD {self.quote(name)} {type}")

    def create_stage(
        self, name: str, table: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> TableName:
        """An empty table with these columns of `table`, for the rows that are to be merged."""
        self.run(f"CREATE TEMPORARY TABLE {name} AS {self.no_rows_of(table, columns)}")
        return TableName(None, name)

    def no_rows_of(self, table: TableName, columns: Sequence[str]) -> str:
        return f"SELECT {self.listed(columns)} FROM {self.spell(table)} WHERE 1 = 0"

    def drop_stage(self, stage: TableName) -> None:  # noqa: B027
        """Called once the transaction has ended. A temporary table needs nothing."""

    def repeated_keys(self, table: TableName, stage: TableName, key: Sequence[str]) -> int:
        """How many staged keys repeat. The empty first part lends them the table's collations."""
        listed = self.listed(key)
        keys = f"{self.no_rows_of(table, key)} UNION ALL SELECT {listed} FROM {self.spell(stage)}"
        groups = f"SELECT {listed} FROM ({keys}) k GROUP BY {listed} HAVING COUNT(*) > 1"
        return int(self.run(f"SELECT COUNT(*) FROM ({groups}) g")[0][0])

    def merge(
        self, table: TableName, stage: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> None:
        """Update and insert, which needs no unique index and keeps the table's other columns."""
        target, source, same = self.spell(table), self.spell(stage), self.matching(key)
        if changes := self.changes(columns, key):
            update = f"UPDATE {self.on_conflict}{target} AS t SET {changes}"
            self.run(f"{update} FROM {source} AS s WHERE {same}")
        self.insert_unmatched(table, stage, columns, key)

    def insert_unmatched(
        self, table: TableName, stage: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> None:
        self.run(
            f"INSERT {self.on_conflict}INTO {self.spell(table)} ({self.listed(columns)}) "
            f"{self.overriding}SELECT {self.listed(columns, 's.')} FROM {self.spell(stage)} s "
            f"LEFT JOIN {self.spell(table)} t ON {self.matching(key)} "
            f"WHERE t.{self.quote(key[0])} IS NULL"
        )

    def matching(self, key: Sequence[str], target: str = "t") -> str:
        return " AND ".join(f"{target}.{name} = s.{name}" for name in map(self.quote, key))

    def changes(self, columns: Sequence[str], key: Sequence[str], prefix: str = "") -> str:
        others = (self.quote(name) for name in columns if name not in key)
        return ", ".join(f"{prefix}{name} = s.{name}" for name in others)
