"""The data and the work that every tool is given. It needs only polars, which all of them have."""

import os
from itertools import groupby
from pathlib import Path

import polars as pl
from settings import database, scan, scan_csv, sink, threads

STATES = "new shipped returned closed"

os.environ.setdefault("TDLAB_KEY", "a key for benchmarks only")


def draw(seed, choices):
    return (pl.col("id").hash(seed) % choices).cast(pl.Int64)


def among(seed, words):
    return draw(seed, len(words.split())).replace_strict(dict(enumerate(words.split())))


def orders(rows, start=0):
    """Twelve columns of mixed types, at about 93 bytes a row as CSV."""
    return orders_with(pl.int_range(start, start + rows))


def updates(rows, turn, count=1_000):
    """Changes to orders that are scattered evenly over so many rows, and others in each turn."""
    number, spacing = pl.int_range(count), rows // count
    ids = number * spacing + (number.hash() % spacing + turn).cast(pl.Int64) % spacing
    return orders_with(ids).with_columns(pl.col("quantity") + 1)


def orders_with(ids):
    return pl.select(id=ids).with_columns(
        customer=draw(1, 100_000),
        product=draw(2, 5000),
        quantity=draw(3, 20) + 1,
        price=(draw(4, 100_000) / 100).round(2),
        discount=(draw(5, 50) / 100).round(2),
        day=pl.date(2019, 4, 14) + pl.duration(days=draw(6, 1500)),
        ts=pl.datetime(2020, 9, 13) + pl.duration(seconds=draw(7, 100_000_000)),
        paid=draw(8, 2) == 1,
        country=among(9, "BR DE ES FR GB IN JP US"),
        status=among(10, STATES),
        note="ref-" + draw(11, 1_000_000_000).cast(pl.String),
    )


def write_csv(frame, file, **options):
    frame.write_csv(file, datetime_format="%Y-%m-%d %H:%M:%S", **options)


def summary(result):
    """A frame's height and a total of each column, which no order of rows changes."""
    if not isinstance(result, pl.DataFrame | pl.LazyFrame):
        return result

    def as_integers(name, dtype):
        if dtype == pl.String:
            return pl.col(name).str.len_bytes().cast(pl.Int64)
        if dtype.is_temporal():
            return pl.col(name).dt.epoch("s")
        return (pl.col(name).cast(pl.Float64) * 100).round().cast(pl.Int64)

    totals = [as_integers(*column).sum() for column in result.collect_schema().items()]
    return result.lazy().select(pl.len(), *totals).collect().row(0, named=True)


# Plans. A graph gives each function's inputs, in an order in which they can run.

CHAIN = {f"c{n}": [f"c{n - 1}"] if n else [] for n in range(10)}


def fan(width):
    middle = [f"w{n}" for n in range(width)]
    return {"root": [], **{name: ["root"] for name in middle}, "united": middle}


def addition(name):
    """A function's new column, and what it adds to `quantity` there."""
    # Every function of a fan gives other rows, or a lab would store their parts only once.
    return ("extra", int(name[1:])) if name.startswith("w") else (name, 1)


def step_for(name):
    column, increment = addition(name)

    def step(*frames):
        if len(frames) > 1:
            return pl.concat(frames)
        return frames[0].with_columns((pl.col("quantity") + increment).alias(column))

    return step


def run_graph(graph, seed, store, parallel=False):
    """`store(frame, name)` keeps a function's result, and returns what later functions read."""
    tables = {}

    def run(name):
        frames = [tables[each] for each in graph[name]] or [scan(seed)]
        tables[name] = store(step_for(name)(*frames), name)

    for _, siblings in groupby(graph, graph.get):
        list((threads().map if parallel else map)(run, siblings))
    return tables[next(reversed(graph))]


# The pipeline

SCHEMA = orders(1).schema


def typed_orders(file):
    return scan_csv(file, SCHEMA)


def enrich(orders, customers):
    return orders.filter(pl.col("status") != "returned").join(customers, on="customer")


def total(enriched):
    groups = enriched.group_by("region", "country", "segment")
    return groups.agg(revenue=(pl.col("price") * pl.col("quantity")).sum(), orders=pl.len())


def run_pipeline(data, store, folder):
    stored = store(typed_orders(data / "orders.csv"), "orders")
    enriched = store(enrich(stored, scan(data / "customers.parquet")), "enriched")
    sink(store(total(enriched), "totals"), folder / "export")


# History


def version(number):
    return orders(1_000).with_columns(quantity=pl.lit(number, pl.Int64))


def quantity_in(files, engine):
    if engine == "polars":
        return scan(*map(Path, files)).select(pl.sum("quantity")).collect().item()
    rows = f"read_parquet({files}, hive_partitioning = false)"
    return database().execute(f"SELECT sum(quantity) FROM {rows}").fetchall()[0][0]


# PostgreSQL

WRITTEN = "SELECT count(*), sum(quantity)::bigint, sum(length(note)), max(ts)::date::text FROM copy"


def run_sql(url, sql):
    import psycopg

    with psycopg.connect(url, autocommit=True) as database:
        cursor = database.execute(sql)
        return list(cursor.fetchone()) if cursor.description else None


def totals_of(url, table):
    return run_sql(url, f"SELECT count(*), sum(quantity)::bigint, sum(revision) FROM {table}")


def take_copy(url):
    """Totals of the table that a case wrote. The database is left empty, with nothing to flush."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as database:
        database.execute("SET TIME ZONE 'UTC'")
        totals = list(database.execute(WRITTEN).fetchone())
        database.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        database.execute("CHECKPOINT")
    return totals
