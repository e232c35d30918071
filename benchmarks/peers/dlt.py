"""dlt on Arrow batches and Parquet load files, with which it does not normalise each row."""

import os
from pathlib import Path

import dlt
import polars as pl
from dlt.sources.sql_database import sql_table
from harness import folders, timed
from pyarrow import csv, parquet
from workloads import take_copy

os.environ["DLT_DATA_DIR"] = str(Path.cwd())


def load(folder, destination, dataset, rows, table):
    pipeline = dlt.pipeline("load", str(folder), destination=destination, dataset_name=dataset)
    return timed(pipeline.run, rows, table_name=table, loader_file_format="parquet")[0]


def into_files(source):
    for folder in folders():
        store = dlt.destinations.filesystem(str(folder / "store"))
        seconds = load(folder, store, "shop", source(), "orders")
        yield seconds, pl.scan_parquet(folder / "store/shop/orders/*.parquet")


def ingest(file):
    def batches():
        yield from csv.open_csv(file, csv.ReadOptions(block_size=16 << 20))

    yield from into_files(batches)


def read(url, file):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    yield from into_files(lambda: sql_table(url, file.stem, backend="pyarrow", chunk_size=100_000))


def write(url, file):
    """Parquet load files go in through ADBC."""
    for folder in folders():
        rows = parquet.ParquetFile(file).iter_batches()
        yield load(folder, dlt.destinations.postgres(url), "public", rows, "copy"), take_copy(url)
