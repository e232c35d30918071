"""The behaviour that every connector shares, on Salesforce's stand-in and through dlt."""

from datetime import datetime, timedelta

import duckdb
import polars as pl
import pytest
from connectors.cloud.loopback import web_server
from connectors.databases.servers import need
from connectors.services.salesforce_stand_in import PASSWORD, TOKEN, Org

import tabsdata_lab as td
from tabsdata_lab import testing
from tabsdata_lab.connectors.services.dlt_destination import DltDestination
from tabsdata_lab.connectors.services.dlt_source import DltSource
from tabsdata_lab.connectors.services.salesforce import SalesforceSource


class TestSalesforce(testing.LateRowsSuite):
    secret = TOKEN

    @pytest.fixture(autouse=True)
    def server(self):
        self.org = Org()
        with web_server(self.org) as server:
            self.url = server.url
            yield

    def add(self, rows):
        for id, updated_at in rows.iter_rows():
            self.org.save(str(id), f"{updated_at:%T}", NumberOfEmployees=id)

    def incremental_source(self):
        return SalesforceSource(
            td.SalesforceTokenCredentials("ann", PASSWORD, TOKEN),
            "SELECT NumberOfEmployees FROM Account WHERE SystemModstamp > $lastModified",
            self.url,
            lookback=timedelta(minutes=1),
        )

    def published(self):
        return super().published().rename({"NumberOfEmployees": "id"})


def everything():
    return pl.read_parquet("system.parquet").to_dicts()


def changes():
    import dlt

    cursor = dlt.sources.incremental("updated_at", datetime(2000, 1, 1), primary_key="id")
    return dlt.resource(everything(), name="changes", incremental=cursor)


@pytest.fixture(autouse=True)
def dlt_is_installed():
    need("dlt")


class TestDltSource(testing.IncrementalSuite):
    rows = ()

    def add(self, rows):
        self.rows = [*self.rows, rows]
        pl.concat(self.rows).write_parquet("system.parquet")

    def incremental_source(self):
        return DltSource(changes)


class TestDltDestination(testing.DestinationSuite, testing.AppendSuite, testing.MergeSuite):
    def destination(self, mode):
        key = "id" if mode == "merge" else None
        return DltDestination("duckdb", "t", "sales", "out.duckdb", mode, key=key)

    def get(self):
        with duckdb.connect("out.duckdb") as database:
            database.execute("SET TimeZone = 'UTC'")
            return database.sql("FROM sales.t").pl().drop("_dlt_deleted", strict=False)
