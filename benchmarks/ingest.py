"""W3: a large CSV file, for which the lab is given no schema, and a pipeline on it."""

from pathlib import Path

import duckdb
import polars as pl
from harness import Apart, always, beside, faster, folders, take_turns, timed, under_a_gigabyte
from labs import unchanged, warm_lab
from plans import into_parquet
from workloads import STATES, among, draw, enrich, orders, run_pipeline, total, write_csv

import tabsdata_lab as td

INFERRING = "DuckDB, inferring from the whole file"


def lab_ingest(file):
    write_csv(orders(10), "few.csv")
    for folder in folders():
        with warm_lab(folder, "few.csv") as lab:
            lab.register(td.publisher(file, "orders", "load")(unchanged))
            seconds, _ = timed(lab.trigger, "load")
            assert lab.read("orders").collect_schema() == orders(1).schema
            yield seconds, lab.read("orders")


def duckdb_ingest(file):
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    query = "COPY (FROM read_csv(?, sample_size = -1)) TO 'orders.parquet' (COMPRESSION zstd)"
    while True:
        yield timed(db.execute, query, [str(file)])[0], pl.scan_parquet("orders.parquet")


def lab_pipeline(data):
    for folder in folders():
        export = folder / "export.parquet"
        with warm_lab(folder, data / "customers.parquet") as lab:
            lab.register(td.publisher(data / "orders.csv", "orders", "load")(unchanged))
            lab.register(td.transformer(["orders", "first"], "enriched")(enrich))
            lab.register(td.transformer("enriched", "totals")(total))
            lab.register(td.subscriber("totals", export, "export")(unchanged))
            yield timed(lab.trigger, "load")[0], pl.scan_parquet(export)


def floor_pipeline(data):
    """Polars is at its fastest when it reads times as text, and is told their formats."""
    schema = {**orders(1).schema, "day": pl.String, "ts": pl.String}
    typed = pl.scan_csv(data / "orders.csv", schema=schema).with_columns(
        pl.col("day").str.to_date("%Y-%m-%d"),
        pl.col("ts").str.to_datetime("%Y-%m-%d %H:%M:%S", cache=False),
    )
    for folder in folders():
        export = folder / "export.parquet"
        seconds, _ = timed(run_pipeline, typed, data, into_parquet(folder), export)
        yield seconds, pl.scan_parquet(export)


def measure(small):
    data = Path.cwd()
    file, rows = data / "orders.csv", orders(50_000 if small else 5_000_000)
    people = orders(100_000).select(customer="id", region=draw(12, 50), segment=among(13, STATES))
    write_csv(rows, file)
    people.write_parquet("customers.parquet")

    work = f"W3, ingest of {rows.height:,} rows"
    cases = {"lab": lab_ingest, "dlt": "peers.dlt.ingest", INFERRING: duckdb_ingest}
    cases = {name: Apart(case, file) for name, case in cases.items()}
    times = take_turns(cases, 1 if small else 3, always(rows), {INFERRING: 1}, warmup=0)
    yield faster(work, times, "dlt", 2.5)
    yield faster(work, times, INFERRING, 4)

    work = "W3, the whole pipeline"
    cases = {
        "lab": Apart(lab_pipeline, data),
        "the floor": Apart(floor_pipeline, data),
        "delta-rs": Apart("peers.delta.pipeline", data),
        "Dagster": Apart("peers.dagster.pipeline", data),
    }
    right = always(total(enrich(rows.lazy(), people.lazy())))
    # The first turn is not timed: weighing it takes processor time, and both cores are busy.
    times = take_turns(cases, 1 if small else 7, right, {"Dagster": 1})
    yield beside(work, times, "the floor")
    yield faster(work, times, "delta-rs", 1.7)
    yield faster(work, times, "Dagster")
    yield under_a_gigabyte(work, cases["lab"])
