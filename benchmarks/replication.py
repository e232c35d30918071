"""1,000 changes to a large PostgreSQL table, to the lab and on to a second server."""

import functools
import sys
from pathlib import Path

from floors import to_postgres
from harness import DOCS, Apart, faster, take_turns, timed
from labs import assert_ran, unchanged
from settings import sink
from workloads import orders, run_sql, totals_of

import tabsdata_lab as td

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

# Scattered updates, and new rows. There is no delete, since dlt's cursor would not see one.
CHANGES = """
UPDATE orders SET quantity = quantity + 1, revision = {revision}
WHERE id IN (SELECT n * {step} + {revision} FROM generate_series(0, 899) n);
INSERT INTO orders SELECT id + {rows} + 100 * {revision}, customer, product, quantity, price,
    discount, day, ts, paid, country, status, note, {revision} FROM orders WHERE id < 100
"""


def following(source, target):
    with td.Lab("lab") as lab:
        table = td.Table("orders", mode="merge", key="id")
        lab.register(td.publisher(td.PostgresChanges(source, "orders"), table, "load")(unchanged))
        mirror = td.PostgresDestination(target, "mirror", if_table_exists="merge", key="id")
        lab.register(td.subscriber("orders@CHANGES", mirror, "send")(unchanged))
        lab.trigger("load")
        run_sql(target, "VACUUM ANALYZE mirror")
        yield 0, None
        while True:
            seconds, plan = timed(lab.trigger, "load")
            assert_ran(plan)
            yield seconds, totals_of(target, "mirror")


def reloading(source, target):
    """Into a new table with no index, which is the quickest."""
    with td.Lab("lab") as lab:
        lab.register(td.publisher(td.PostgresSource(source, "orders"), "orders", "load")(unchanged))
        copy = td.PostgresDestination(target, "reloaded", if_table_exists="replace")
        lab.register(td.subscriber("orders", copy, "send")(unchanged))
        while True:
            seconds, totals = timed(lab.trigger, "load")[0], totals_of(target, "reloaded")
            run_sql(target, "DROP TABLE reloaded")
            yield seconds, totals


def measure(small):
    from connectors.databases.servers import LogicalPostgres, Postgres

    rows = 20_000 if small else 10_000_000
    file = sink(orders(rows).with_columns(revision=0), Path("orders.parquet").resolve())
    with LogicalPostgres() as first, Postgres() as second:
        source, target = (
            f"postgresql://admin:unused@127.0.0.1:{server.port}/postgres"
            for server in (first, second)
        )
        for url, table in (source, "orders"), (target, "merged"):
            to_postgres(url, table, file)
            run_sql(url, f"ALTER TABLE {table} ADD PRIMARY KEY (id)")
            run_sql(url, f"VACUUM ANALYZE {table}")
        run_sql(source, "CREATE INDEX ON orders (revision)")
        run_sql(source, "CHECKPOINT")

        @functools.cache
        def changed(turn):
            run_sql(source, CHANGES.format(revision=turn + 1, step=rows // 1_000, rows=rows))
            return totals_of(source, "orders")

        cases = {
            "lab": Apart(following, source, target),
            "a full reload": Apart(reloading, source, target),
            "dlt": Apart("peers.dlt.merge", source, target),
        }
        next(cases["lab"])  # its first copy
        times = take_turns(cases, 3, lambda turn, name: changed(turn))
    work = f"1,000 changes in {rows:,} rows of PostgreSQL, to the lab and on to another server"
    yield faster(work, times, "a full reload", 10, shown=DOCS)
    note = "dlt merges by an indexed cursor, straight into the server. It keeps no copy, and sees no delete"
    yield faster(work, times, "dlt", shown=DOCS, note=note)
