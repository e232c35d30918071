"""Polars with delta-rs: a Delta table for each result."""

import itertools

import duckdb
import polars as pl
from deltalake import DeltaTable, write_deltalake
from harness import folders, repeating, timed
from workloads import run_pipeline, step_for, typed_orders, version


def plan(graph, seed):
    def run():
        for name, inputs in graph.items():
            frames = [pl.scan_delta(each) for each in inputs] or [pl.scan_parquet(seed)]
            step_for(name)(*frames).collect().write_delta(name, mode="overwrite")

    while True:
        yield timed(run)[0], pl.scan_delta(list(graph)[-1])


def pipeline(data):
    def store(frame, name):
        frame.sink_delta(folder / name, mode="overwrite")
        return pl.scan_delta(str(folder / name))

    for folder in folders():
        export = folder / "export.parquet"
        yield (
            timed(run_pipeline, typed_orders(data), data, store, export)[0],
            pl.scan_parquet(export),
        )


def commits(path, earlier):
    """The table is held open, so that its log is not read again for each commit."""
    table = None
    for number in itertools.count(1):
        rows = version(number).to_arrow()
        seconds, _ = timed(write_deltalake, table or path, rows, mode="overwrite")
        table = table or DeltaTable(path)
        if number > earlier:
            yield seconds, table.version() + 1 - earlier


def query(path, first, last):
    db = duckdb.connect(config={"autoinstall_known_extensions": False})

    def one():
        return (
            pl.scan_delta(str(path), version=first - 1).select(pl.sum("quantity")).collect().item()
        )

    def many():
        """Finding every version's files for one query is faster than a query for each."""
        table, files = DeltaTable(path, version=first - 1), []
        for number in range(first - 1, last):
            table.load_as_version(number)
            files += table.file_uris()
        return db.execute("SELECT sum(quantity) FROM read_parquet(?)", [files]).fetchall()[0][0]

    yield from repeating(one if first == last else many)


def appends(folder):
    def append_all():
        for batch in sorted(folder.glob("*.batch")):
            pl.read_parquet(batch).write_delta(folder / "delta", mode="append")
        return pl.scan_delta(str(folder / "delta"))

    yield timed(append_all)
