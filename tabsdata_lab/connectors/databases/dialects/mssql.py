"""SQL Server, through Microsoft's mssql-python, or through pyodbc where a driver is named."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from tabsdata_lab.connectors.databases import values
from tabsdata_lab.connectors.databases.dialects.generic import GenericSession
from tabsdata_lab.connectors.databases.sql import Query, Syntax, TableName
from tabsdata_lab.connectors.databases.values import Column
from tabsdata_lab.connectors.extras import require
from tabsdata_lab.connectors.locations import odbc_settings
from tabsdata_lab.security.connections import Resolved

_KEY_CHARACTERS = 400  # of two bytes each, in an index of 900
# Types whose rounding SQLAlchemy does not report.
_COARSE = {
    column.type: column
    for column in (
        Column("DATETIME", seconds=2),  # it counts in three-hundredths of a second
        Column("SMALLDATETIME", seconds="minute"),
        Column("MONEY", places=4),
        Column("SMALLMONEY", places=4),
    )
}


class MSSQLSession(GenericSession):
    product = "SQL Server"
    syntax = Syntax(name=r'"(?:[^"]|"")*"|\[(?:[^\]]|\]\])*\]')
    has_transactional_ddl = True
    cascade_query = (
        "SELECT OBJECT_SCHEMA_NAME(parent_object_id), OBJECT_NAME(parent_object_id), "
        "OBJECT_SCHEMA_NAME(referenced_object_id), OBJECT_NAME(referenced_object_id) "
        "FROM sys.foreign_keys WHERE delete_referential_action <> 0 AND is_disabled = 0"
    )

    def url_of(self, address: Resolved) -> sa.URL:
        url = sa.make_url(address.url) if address.scheme else _url_of_settings(address)
        if url.drivername != "mssql":
            return url
        # mssql-python brings its own ODBC driver, and takes no other.
        if "driver" in url.query:
            require("pyodbc", "mssql")
            # Unless a database is named, even as "", SQLAlchemy takes the host for a DSN.
            unnamed = {} if url.database or "database" in url.query else {"database": ""}
            return url.set(drivername="mssql+pyodbc").update_query_dict(unnamed)
        require("mssql_python", "mssql")
        return url.set(drivername="mssql+mssqlpython")

    def engine_options(self, url: sa.URL, writes: bool) -> dict[str, Any]:
        return {"fast_executemany": True} if url.drivername == "mssql+pyodbc" else {}

    def begin_snapshot(self, queries: int) -> None:
        if queries > 1:
            state = "SELECT snapshot_isolation_state FROM sys.databases WHERE database_id = DB_ID()"
            level = "SNAPSHOT" if self.run(state)[0][0] == 1 else "SERIALIZABLE"
            self.rollback()
            self.connection.execution_options(isolation_level=level)

    def read(self, query: Query) -> Iterator[pl.DataFrame]:
        if self.dialect.driver != "mssqlpython":
            yield from super().read(query)
            return
        with self.connection.execute(self.statement(query)) as result:
            values.check_column_names(list(result.keys()) if result.returns_rows else [])
            cursor: Any = result.cursor
            while True:
                batch = cursor.arrow_batch()
                yield pl.DataFrame(batch)
                if not batch.num_rows:
                    return

    def column_of(self, type: Any) -> Column:
        return _COARSE.get(type.__visit_name__) or super().column_of(type)

    def sql_type(self, dtype: pl.DataType, key_columns: int) -> Any:
        if isinstance(dtype, pl.Datetime):
            return (mssql.DATETIMEOFFSET if dtype.time_zone else mssql.DATETIME2)(precision=6)
        size = _KEY_CHARACTERS // key_columns if key_columns else None
        if dtype == pl.String or dtype.is_nested():
            # The usual collations would take "a" and "A" for one key.
            return mssql.NVARCHAR(size, collation="Latin1_General_BIN2" if size else None)
        own: dict[Any, Any] = {
            pl.Binary: sa.VARBINARY(size),
            pl.Date: mssql.DATE(),
            pl.Time: mssql.TIME(precision=6),  # type: ignore[no-untyped-call]
        }
        return own.get(dtype.base_type()) or super().sql_type(dtype, key_columns)

    def catalog_name(self, table: TableName) -> TableName | None:
        # The server resolves the name, since its collation decides whether case counts.
        sql = (
            "SELECT SCHEMA_NAME(schema_id), name FROM sys.tables WHERE object_id = OBJECT_ID(:name)"
        )
        found = self.connection.execute(sa.text(sql), {"name": self.quote_table(table)}).first()
        return TableName(*found) if found else None

    def create_stage(
        self, name: str, table: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> TableName:
        stage, empty = TableName(None, f"#{name}"), self.empty_select(table, columns)
        # The union keeps an IDENTITY from being copied.
        self.run(f"SELECT * INTO {self.quote_table(stage)} FROM ({empty} UNION ALL {empty}) e")
        return stage

    def drop_stage(self, stage: TableName) -> None:
        """A temporary table is dropped when the connection closes."""

    def merge(
        self, table: TableName, stage: TableName, columns: Sequence[str], key: Sequence[str]
    ) -> None:
        self.run(f"{self.merge_statement(table, stage, columns, key)};")


def _url_of_settings(address: Resolved) -> sa.URL:
    """The URL for an ODBC connection string."""
    settings = odbc_settings(address.url)
    user, password = settings.pop("uid", None), settings.pop("pwd", None)
    host, database = settings.pop("server", None), settings.pop("database", "")
    if not host and "dsn" not in settings:
        raise values.Refusal("it names no server. Add Server=host,port to it, or give server=")
    scheme = "mssql+pyodbc" if "dsn" in settings else "mssql"
    user, password = address.user or user, address.password or password
    return sa.URL.create(scheme, user, password, host, None, database, settings)
