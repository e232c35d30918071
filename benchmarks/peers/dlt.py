"""dlt on Arrow batches and Parquet load files, with which it does not normalise each row."""

import os
from pathlib import Path

import dlt
import polars as pl
from dlt.sources.sql_database import sql_table
from harness import folders, timed
from settings import PARQUET, PARQUET_FROM_CSV, sink
from workloads import take_copy, totals_of, typed_orders

os.environ["DLT_DATA_DIR"] = str(Path.cwd())


def load(folder, destination, dataset, rows, table):
    pipeline = dlt.pipeline("load", str(folder), destination=destination, dataset_name=dataset)
    return timed(pipeline.run, rows, table_name=table, loader_file_format="parquet")[0]


def into_files(source, options, codec):
    """dlt has no option for zstd's level. Arrow's default is 1, as in the lab."""
    for name in ("row_group_size", "data_page_size"):
        os.environ[f"DATA_WRITER__{name.upper()}"] = str(options[name])
    os.environ["DATA_WRITER__COMPRESSION"] = codec
    for folder in folders():
        store = dlt.destinations.filesystem(str(folder / "store"))
        seconds = load(folder, store, "shop", source(), "orders")
        yield seconds, pl.scan_parquet(folder / "store/shop/orders/*.parquet")


def ingest(file, codec):
    """polars' reader, given the schema, feeds dlt sooner than Arrow's."""

    def batches():
        rows = PARQUET_FROM_CSV["row_group_size"]
        for batch in typed_orders(file).collect_batches(chunk_size=rows):
            yield batch.to_arrow()

    yield from into_files(batches, PARQUET_FROM_CSV, codec)


def read(url, file, codec, parallel=False):
    partitioned = {"partition_on": "id", "partition_num": os.cpu_count()}
    options = partitioned if parallel else {"return_type": "arrow_stream"}

    def table():
        return sql_table(
            url.replace("postgresql:", "postgresql+psycopg:"),
            file.stem,
            backend="connectorx",
            backend_kwargs={"conn": url, **options},
            chunk_size=PARQUET["row_group_size"],
        )

    yield from into_files(table, PARQUET, codec)


def write(url, file):
    """Like the lab, it starts from stored Parquet. It loads a file for each core, through ADBC."""
    rows = pl.read_parquet(file)
    slices = rows.iter_slices(rows.height // os.cpu_count())
    parts = {
        sink(part, Path(f"{n}.parquet").resolve()): part.height for n, part in enumerate(slices)
    }

    def files():
        for part, height in parts.items():
            yield dlt.mark.with_file_import(str(part), "parquet", height, rows.clear().to_arrow())

    for folder in folders():
        yield (
            load(folder, dlt.destinations.postgres(url), "public", files(), "copy"),
            take_copy(url),
        )


def merge(source, target):
    """The target has the first copy already, and an index on its key."""
    destination = dlt.destinations.postgres(target)
    pipeline = dlt.pipeline(
        "merge", str(Path.cwd()), destination=destination, dataset_name="public"
    )
    new = sql_table(
        source.replace("postgresql:", "postgresql+psycopg:"),
        "orders",
        backend="pyarrow",
        incremental=dlt.sources.incremental("revision", 0, range_start="open"),
        write_disposition="merge",
        primary_key="id",
    )
    while True:
        seconds = timed(pipeline.run, new, table_name="merged", loader_file_format="parquet")[0]
        yield seconds, totals_of(target, "merged")
