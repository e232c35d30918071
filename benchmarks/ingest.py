"""Times the ingest of a large CSV file, and a pipeline on it, beside the usual alternatives.

    python benchmarks/ingest.py [--rows 5000000] [--repeat 3] [--dlt-python PATH]

Tabsdata Lab is given no schema. The pipeline loads the orders, joins them to their customers,
totals the result and exports it, and stores each of the three tables. Every case runs in a process
of its own, whose memory is sampled together with that of its children.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

CUSTOMERS = 100_000
NOT_INSTALLED = 3


def generate(folder: Path, rows: int) -> None:
    """Orders with twelve columns of mixed types, at about 93 bytes a row, and their customers."""
    from workloads import STATES, among, draw, orders

    with (folder / "orders.csv").open("wb") as file:
        for start in range(0, rows, 1_000_000):
            chunk = orders(min(1_000_000, rows - start), start)
            chunk.write_csv(file, include_header=start == 0, datetime_format="%Y-%m-%d %H:%M:%S")
    people = orders(CUSTOMERS).select(customer="id", region=draw(12, 50), segment=among(13, STATES))
    people.write_parquet(folder / "customers.parquet")


def order_types():
    import polars as pl

    return {
        **dict.fromkeys(["id", "customer", "product", "quantity"], pl.Int64),
        **dict.fromkeys(["price", "discount"], pl.Float64),
        "day": pl.Date,
        "ts": pl.Datetime("us"),
        "paid": pl.Boolean,
        **dict.fromkeys(["country", "status", "note"], pl.String),
    }


def enrich(orders, customers):
    import polars as pl

    return orders.filter(pl.col("status") != "returned").join(customers, on="customer")


def total(enriched):
    import polars as pl

    groups = enriched.group_by("region", "country", "segment")
    return groups.agg(revenue=(pl.col("price") * pl.col("quantity")).sum(), orders=pl.len())


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def rows_exported(out: Path) -> int:
    import polars as pl

    return pl.read_parquet(out / "totals.parquet")["orders"].sum()


# A case runs once in the empty folder `out`, and returns its seconds and a count of rows.


def lab_case(data: Path, out: Path, pipeline: bool) -> tuple[float, int]:
    import tabsdata_lab as td

    def unchanged(frame):
        return frame

    def register(decorate, *arguments, name, body=unchanged):
        lab.register(decorate(*arguments, name=name)(body))

    with td.Lab(out / "lab") as lab:
        people = td.LocalFileSource(data / "customers.parquet")
        register(td.publisher, people, "customers", name="load_customers")
        lab.trigger("load_customers")  # also starts the worker, which a notebook keeps warm
        register(td.publisher, td.LocalFileSource(data / "orders.csv"), "orders", name="load")
        if pipeline:
            export = td.LocalFileDestination(out / "totals.parquet")
            register(td.transformer, ["orders", "customers"], "enriched", name="join", body=enrich)
            register(td.transformer, "enriched", "totals", name="total", body=total)
            register(td.subscriber, "totals", export, name="export")
        seconds = timed(lambda: lab.trigger("load"))
        assert dict(lab.read("orders").collect_schema()) == order_types()
        return seconds, rows_exported(out) if pipeline else lab.versions("orders")["rows"][-1]


def duckdb_ingest(data: Path, out: Path) -> tuple[float, int]:
    import duckdb

    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    source, target = str(data / "orders.csv"), str(out / "orders.parquet")
    seconds = timed(
        lambda: db.read_csv(source, sample_size=-1).write_parquet(target, compression="zstd")
    )
    return seconds, db.read_parquet(target).count("*").fetchall()[0][0]


def dlt_ingest(data: Path, out: Path) -> tuple[float, int]:
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", DLT_DATA_DIR=str(out / "dlt"))
    import dlt
    from pyarrow import csv, parquet

    def orders():
        # Arrow batches are dlt's fastest route: it does not then normalise each row.
        yield from csv.open_csv(data / "orders.csv", csv.ReadOptions(block_size=16 << 20))

    store = dlt.destinations.filesystem(str(out / "store"))
    load = dlt.pipeline("ingest", str(out / "state"), destination=store, dataset_name="shop")
    seconds = timed(lambda: load.run(orders(), table_name="orders", loader_file_format="parquet"))
    files = (out / "store/shop/orders").glob("*.parquet")
    return seconds, sum(parquet.read_metadata(file).num_rows for file in files)


def delta_pipeline(data: Path, out: Path) -> tuple[float, int]:
    import deltalake  # noqa: F401 (loaded before the clock starts)
    import polars as pl

    def stored(frame, name):
        frame.sink_delta(out / name, mode="overwrite")
        return pl.scan_delta(str(out / name))

    def run():
        orders = stored(pl.scan_csv(data / "orders.csv", schema=order_types()), "orders")
        enriched = stored(enrich(orders, pl.scan_parquet(data / "customers.parquet")), "enriched")
        stored(total(enriched), "totals").sink_parquet(out / "totals.parquet")

    return timed(run), rows_exported(out)


OURS = "Tabsdata Lab"
CASES = {
    "ingest": {
        OURS: lambda data, out: lab_case(data, out, pipeline=False),
        "dlt": dlt_ingest,
        "DuckDB, whole-file inference": duckdb_ingest,
    },
    "pipeline": {
        OURS: lambda data, out: lab_case(data, out, pipeline=True),
        "polars + delta-rs, given the schema": delta_pipeline,
    },
}


def run_case(job: str, tool: str, data: Path, repeat: int) -> None:
    runs = []
    for _ in range(repeat):
        with tempfile.TemporaryDirectory(dir=data) as out:
            try:
                runs.append(CASES[job][tool](data, Path(out)))
            except ModuleNotFoundError:
                if tool == OURS:
                    raise
                sys.exit(NOT_INSTALLED)
    print(json.dumps([statistics.median(seconds for seconds, _ in runs), runs[-1][1]]))


def measure(command: list[str]) -> tuple[float, int, float] | None:
    """A case's seconds, rows and peak megabytes, or None if its tool is not installed."""
    import psutil

    with psutil.Popen(command, stdout=subprocess.PIPE) as case:
        peak = 0
        while case.poll() is None:
            with suppress(psutil.Error):
                family = [case, *case.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
        output = case.stdout.read()
    if case.returncode == NOT_INSTALLED:
        return None
    if case.returncode:
        sys.exit(f"This case failed: {command}")
    seconds, rows = json.loads(output.splitlines()[-1])
    return seconds, rows, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeat", type=int, default=3, help="the median is reported")
    parser.add_argument("--dlt-python", default=sys.executable, help="a Python that has dlt")
    parser.add_argument("--no-peers", action="store_true", help="time only Tabsdata Lab")
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        job, tool, data = options.case
        run_case(job, tool, Path(data), options.repeat)
        return

    os.environ.setdefault("TDLAB_KEY", "a key for this benchmark only")
    with tempfile.TemporaryDirectory() as data:
        generate(Path(data), options.rows)
        size = Path(data, "orders.csv").stat().st_size / 1e6
        print(f"{options.rows:,} rows, {size:,.0f} MB, {os.cpu_count()} cores\n")
        print(f"{'job':10}{'tool':38}{'seconds':>8}{'x ours':>8}{'peak MB':>9}")
        for job, tools in CASES.items():
            for tool in [OURS] if options.no_peers else tools:
                python = options.dlt_python if tool == "dlt" else sys.executable
                arguments = ["--repeat", str(options.repeat), "--case", job, tool, data]
                result = measure([python, __file__, *arguments])
                if result is None:
                    print(f"{job:10}{tool:38} skipped: it is not installed")
                    continue
                seconds, rows, peak = result
                if tool == OURS:
                    our_seconds, our_rows = seconds, rows
                assert rows == our_rows, f"{tool} gave {rows:,} rows, and we gave {our_rows:,}"
                print(f"{job:10}{tool:38}{seconds:8.2f}{seconds / our_seconds:8.2f}{peak:9.0f}")


if __name__ == "__main__":
    main()
