"""SQLMesh on DuckDB: a FULL SQL model for each function, restated when the input changes."""

import os
from pathlib import Path

import polars as pl
from harness import timed
from workloads import addition

os.environ["SQLMESH_HOME"] = str(Path.cwd())  # read on import

from sqlmesh import Context
from sqlmesh.core import config


def query_for(name, inputs, seed):
    if len(inputs) > 1:
        return " UNION ALL ".join(f"SELECT * FROM shop.{each}" for each in inputs)
    column, increment = addition(name)
    added = f"quantity + {increment} AS {column}"
    if inputs:
        return f"SELECT *, {added} FROM shop.{inputs[0]}"
    return f"SELECT {', '.join(pl.read_parquet_schema(seed))}, {added} FROM read_parquet('{seed}')"


def plan(graph, seed):
    root, *_, last = graph
    Path("models").mkdir()
    for name, inputs in graph.items():
        model = f"MODEL (name shop.{name}, kind FULL);\n{query_for(name, inputs, seed)}"
        Path("models", f"{name}.sql").write_text(model)
    database = config.DuckDBConnectionConfig(
        database="tables.duckdb", connector_config={"autoinstall_known_extensions": "false"}
    )
    settings = config.Config(
        gateways={"duckdb": config.GatewayConfig(connection=database)},
        model_defaults=config.ModelDefaultsConfig(dialect="duckdb"),
        disable_anonymized_analytics=True,
    )
    context, unattended = (
        Context(paths=".", config=settings),
        {"auto_apply": True, "no_prompts": True},
    )
    context.plan(**unattended)
    while True:
        seconds, done = timed(context.plan, restate_models=[f"shop.{root}"], **unattended)
        assert len(done.restatements) == len(graph)
        yield seconds, pl.from_pandas(context.fetchdf(f"SELECT * FROM shop.{last}"))
