"""A table's way from Parquet into PostgreSQL and back, on a server of the benchmark's own."""

import sys
from pathlib import Path

import polars as pl
import pyarrow as pa
from adbc_driver_postgresql import dbapi
from growth import tenfold
from harness import Apart, always, beside, faster, folders, take_turns, timed
from labs import unchanged, warm_lab
from pyarrow import parquet
from workloads import orders, summary, take_copy

import tabsdata_lab as td

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


def connected_labs(url):
    for folder in folders():
        with warm_lab(folder, td.PostgresSource(url, "SELECT 1 AS one")) as lab:
            yield lab


def lab_write(url, file):
    for lab in connected_labs(url):
        lab.register(td.publisher(file, "rows", "load")(unchanged))
        lab.trigger("load")
        lab.register(td.subscriber("rows", td.PostgresDestination(url, "copy"), "send")(unchanged))
        yield timed(lab.trigger, "send")[0], take_copy(url)


def lab_read(url, file):
    for lab in connected_labs(url):
        source = td.PostgresSource(url, f"SELECT * FROM {file.stem}")
        lab.register(td.publisher(source, "rows", "load")(unchanged))
        yield timed(lab.trigger, "load")[0], lab.read("rows")


def ingest(url, table, file):
    with dbapi.connect(url) as connection, connection.cursor() as cursor:
        rows = parquet.ParquetFile(file)
        cursor.adbc_ingest(
            table, pa.RecordBatchReader.from_batches(rows.schema_arrow, rows.iter_batches())
        )
        connection.commit()


def adbc_write(url, file):
    while True:
        yield timed(ingest, url, "copy", file)[0], take_copy(url)


def adbc_read(url, file):
    def read():
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            batches = cursor.execute(f"SELECT * FROM {file.stem}").fetch_record_batch()
            with parquet.ParquetWriter("rows", batches.schema, compression="zstd") as writer:
                for batch in batches:
                    writer.write(batch)

    while True:
        yield timed(read)[0], pl.scan_parquet("rows")


def written(file):
    totals = pl.len(), pl.sum("quantity"), pl.col("note").str.len_chars().sum()
    last_day = pl.max("ts").dt.date().cast(pl.String)
    return list(pl.scan_parquet(file).select(*totals, last_day).collect().row(0))


def read(file):
    return summary(pl.scan_parquet(file))


def compare(work, url, files, small, lab, adbc, dlt, result_of):
    usual = min(files)
    cases = {"lab": lab, "bare ADBC": adbc, "dlt": dlt}
    cases = {name: Apart(case, url, files[usual]) for name, case in cases.items()}
    times = take_turns(cases, 1 if small else 3, always(result_of(files[usual])), warmup=0)
    yield beside(f"{usual:,} rows {work}", times, "bare ADBC", 1.15)
    yield faster(f"{usual:,} rows {work}", times, "dlt", 2)
    cases = {size: (Apart(lab, url, files[size]), result_of(files[size])) for size in files}
    yield from tenfold(f"rows {work}", cases, small, streams=True)


def measure(small):
    from databases.servers import Postgres

    sizes = [5_000, 50_000] if small else [2_000_000, 20_000_000]
    files = {rows: Path(f"orders_{rows}.parquet").resolve() for rows in sizes}
    for rows, file in files.items():
        orders(rows).write_parquet(file, row_group_size=131_072)
    with Postgres() as server:
        url = f"postgresql://admin:unused@127.0.0.1:{server.port}/postgres"
        cases = lab_write, adbc_write, "peers.dlt.write"
        yield from compare("to PostgreSQL", url, files, small, *cases, written)
        for file in files.values():
            ingest(url, file.stem, file)
        server.admin("VACUUM ANALYZE; CHECKPOINT")  # or the first reader would pay for them
        cases = lab_read, adbc_read, "peers.dlt.read"
        yield from compare("from PostgreSQL", url, files, small, *cases, read)
