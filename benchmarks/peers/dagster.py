"""Dagster at its fastest: assets in one process, stored as Parquet, with a lasting instance."""

import os
from pathlib import Path

import dagster as dg
import polars as pl
from dagster_polars import PolarsParquetIOManager
from harness import timed
from workloads import enrich, step_for, total, typed_orders


def asset(name, inputs, function):
    def compute(**frames) -> pl.LazyFrame:
        return function(*(frames[each] for each in inputs))

    ins = {each: dg.AssetIn(dagster_type=pl.LazyFrame) for each in inputs}
    return dg.asset(name=name, ins=ins)(compute)


def materializing(assets, last):
    Path("dagster.yaml").write_text("telemetry: {enabled: false}")
    os.environ["DAGSTER_HOME"] = str(Path.cwd())
    options = {
        "instance": dg.DagsterInstance.get(),
        "resources": {"io_manager": PolarsParquetIOManager(base_dir=str(Path("tables").resolve()))},
        "run_config": {"loggers": {"console": {"config": {"log_level": "ERROR"}}}},
    }
    while True:
        yield timed(dg.materialize, assets, **options)[0], pl.scan_parquet(f"tables/{last}.parquet")


def plan(graph, seed):
    root, *rest = graph
    assets = [asset(root, [], lambda: step_for(root)(pl.scan_parquet(seed)))]
    assets += [asset(name, graph[name], step_for(name)) for name in rest]
    yield from materializing(assets, rest[-1])


def pipeline(data):
    customers = data / "customers.parquet"
    assets = [
        asset("orders", [], lambda: typed_orders(data)),
        asset("enriched", ["orders"], lambda orders: enrich(orders, pl.scan_parquet(customers))),
        asset("totals", ["enriched"], total),
        asset("export", ["totals"], lambda totals: totals),
    ]
    yield from materializing(assets, "export")
