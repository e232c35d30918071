"""Times a table's way to PostgreSQL and back, beside bare ADBC and dlt's pyarrow path.

    python benchmarks/postgres.py [--rows 2000000] [--repeat 3] [--dlt-python PATH] [--no-peers]

It starts a server of its own, as the tests do. A write goes from Parquet into a new table, and a
read from that table into Parquet. Every case runs in a process of its own, after a small run that
loads its libraries; its memory is sampled together with that of its children.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ingest import NOT_INSTALLED, OURS, measure


def adbc(job, url, table, file, out):
    import pyarrow as pa
    from adbc_driver_postgresql import dbapi
    from pyarrow import parquet

    def write():
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            rows = parquet.ParquetFile(file)
            batches = pa.RecordBatchReader.from_batches(rows.schema_arrow, rows.iter_batches())
            cursor.adbc_ingest(table, batches)
            connection.commit()

    def read():
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            batches = cursor.execute(f"SELECT * FROM {table}").fetch_record_batch()
            with parquet.ParquetWriter(out / "rows", batches.schema, compression="zstd") as writer:
                for batch in batches:
                    writer.write(batch)

    yield write if job == "write" else read
    yield job == "read" and parquet.read_metadata(out / "rows").num_rows


def dlt(job, url, table, file, out):
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", DLT_DATA_DIR=str(out / "dlt"))
    os.environ["RUNTIME__LOG_LEVEL"] = "ERROR"
    import dlt
    from dlt.sources.sql_database import sql_table
    from pyarrow import parquet

    def pipeline(destination, dataset):
        return dlt.pipeline(table, str(out), destination=destination, dataset_name=dataset)

    if job == "write":
        import psycopg2  # noqa: F401 (dlt's driver)

        # Parquet load files go in through ADBC, which is dlt's fastest route.
        load, rows = pipeline(dlt.destinations.postgres(url), "public"), parquet.ParquetFile(file)
        yield lambda: load.run(rows.iter_batches(), table_name=table, loader_file_format="parquet")
    else:
        load = pipeline(dlt.destinations.filesystem(str(out / "store")), "shop")
        alchemy_url = url.replace("postgresql:", "postgresql+psycopg:")
        rows = sql_table(alchemy_url, table, backend="pyarrow", chunk_size=100_000)
        yield lambda: load.run(rows, loader_file_format="parquet")
    files = (out / "store/shop" / table).glob("*.parquet")
    yield sum(parquet.read_metadata(file).num_rows for file in files)


class InLab:
    """One lab for all of a case's runs, as a notebook keeps its worker warm."""

    lab = None

    def __call__(self, job, url, table, file, out):
        import tabsdata_lab as td

        lab = self.lab = self.lab or td.Lab(out.parent / "lab")
        name = out.name
        source = td.LocalFileSource(file) if job == "write" else td.PostgresSource(url, table)
        lab.register(td.publisher(source, "rows", name="move")(lambda rows: rows), name)
        if job == "write":
            lab.trigger(f"{name}/move")
            send = td.subscriber("rows", td.PostgresDestination(url, table), name="send")
            lab.register(send(lambda rows: rows), name)
        yield lambda: lab.trigger(f"{name}/{'send' if job == 'write' else 'move'}")
        yield lab.versions(f"{name}/rows")["rows"][-1]


# Each yields the action to time, and then the number of rows that a read stored.
TOOLS = {OURS: InLab(), "bare ADBC": adbc, "dlt, pyarrow": dlt}


def run_case(job, tool, url, data, repeat):
    import psycopg

    times = []
    with tempfile.TemporaryDirectory(dir=data) as folder, psycopg.connect(url) as database:
        database.autocommit = True
        for turn, size in enumerate(["few", *["all"] * repeat]):
            (out := Path(folder, f"run{turn}")).mkdir()
            table = f"orders_{size}" if job == "read" else f"copy_{size}"
            case = TOOLS[tool](job, url, table, Path(data, f"{size}.parquet"), out)
            action = next(case)
            database.execute("CHECKPOINT")
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
            rows = next(case)
            if job == "write":
                (rows,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
                database.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        if TOOLS[OURS].lab:
            TOOLS[OURS].lab.close()
    print(json.dumps([statistics.median(times[1:]), rows]))


def generate(file, rows):
    from pyarrow import parquet
    from workloads import orders

    schema = orders(1).to_arrow().schema
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for start in range(0, rows, 131_072):
            writer.write(orders(min(131_072, rows - start), start).to_arrow())


def compare(job, url, data, options):
    for tool in [OURS] if options.no_peers else TOOLS:
        python = options.dlt_python if TOOLS[tool] is dlt else sys.executable
        arguments = ["--repeat", str(options.repeat), "--case", job, tool, url, data]
        result = measure([python, __file__, *arguments])
        if result is None:
            print(f"{job:8}{tool:16} skipped: it is not installed")
            continue
        seconds, rows, peak = result
        assert rows == options.rows, f"{tool} moved {rows:,} rows"
        if tool == OURS:
            ours = seconds
        print(f"{job:8}{tool:16}{seconds:8.2f}{seconds / ours:8.2f}{peak:9.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeat", type=int, default=3, help="the median is reported")
    parser.add_argument("--dlt-python", default=sys.executable, help="a Python that has dlt")
    parser.add_argument("--no-peers", action="store_true", help="time only Tabsdata Lab")
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        try:
            run_case(*options.case, options.repeat)
        except ModuleNotFoundError:
            if TOOLS[options.case[1]] is not dlt:
                raise
            sys.exit(NOT_INSTALLED)
        return

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from databases.servers import Postgres

    with tempfile.TemporaryDirectory() as data, Postgres() as server:
        url = f"postgresql://admin:unused@127.0.0.1:{server.port}/postgres"
        files = {"few": Path(data, "few.parquet"), "all": Path(data, "all.parquet")}
        generate(files["few"], 1_000)
        generate(files["all"], options.rows)
        print(f"{options.rows:,} rows, {os.cpu_count()} cores\n")
        print(f"{'job':8}{'tool':16}{'seconds':>8}{'x ours':>8}{'peak MB':>9}")
        compare("write", url, data, options)
        for size, file in files.items():
            next(adbc("write", url, f"orders_{size}", file, None))()
        server.admin("VACUUM ANALYZE")  # or the first reader would pay for it
        compare("read", url, data, options)


if __name__ == "__main__":
    main()
