"""polars with delta-rs: a Delta table for each result, held open between turns."""

import itertools
from pathlib import Path

import polars as pl
from deltalake import DeltaTable, WriterProperties, write_deltalake
from harness import folders, repeating, size_of, timed
from settings import parquet_for, scan
from workloads import quantity_in, run_graph, run_pipeline, updates, version


def properties(writer, table=None):
    """The lab's Parquet options, with its zstd or with delta-rs's default, snappy."""
    options = parquet_for(table)
    return WriterProperties(
        compression=writer,
        compression_level=options["compression_level"] if writer == "zstd" else None,
        max_row_group_size=options["row_group_size"],
        data_page_size_limit=options["data_page_size"],
    )


def stream(frame, path, writer, mode="overwrite"):
    """The writer "polars" takes no Parquet options: given any, polars leaves the work to delta-rs."""
    options = None if writer == "polars" else {"writer_properties": properties(writer, path.name)}
    frame.sink_delta(path, mode=mode, delta_write_options=options)


def rows_of(table):
    """Quicker than `scan_delta`, and right for a table that has no deletion vectors."""
    return scan(*map(Path, table.file_uris()))


def plan(graph, seed, writer, parallel=False):
    tables, options = {}, {"mode": "overwrite", "writer_properties": properties(writer)}

    def store(frame, name):
        write_deltalake(tables.get(name, name), frame.collect(), **options)
        if name not in tables:
            tables[name] = DeltaTable(name)
        return rows_of(tables[name])

    yield from repeating(run_graph, graph, seed, store, parallel)


def pipeline(data, writer):
    def store(frame, name):
        stream(frame, folder / name, writer)
        return rows_of(DeltaTable(folder / name))

    for folder in folders():
        yield timed(run_pipeline, data, store, folder)[0], scan(folder / "export")


def commits(path, earlier, writer, feed):
    options = {"mode": "overwrite", "writer_properties": properties(writer)}
    configuration = {"delta.enableChangeDataFeed": str(feed).lower()}
    write_deltalake(path, version(1), configuration=configuration, **options)
    table = DeltaTable(path)
    for number in itertools.count(2):
        seconds, _ = timed(write_deltalake, table, version(number).to_arrow(), **options)
        if number > earlier:
            yield seconds, table.version() + 1 - earlier


def merges(file, writer):
    options = {"writer_properties": properties(writer)}
    stream(scan(file), Path("t"), writer)
    table = DeltaTable("t")
    rows = rows_of(table).select(pl.len()).collect().item()

    def merge(batch):
        # Unless it streams its source, it uses that one's statistics to skip files.
        merger = table.merge(batch, "t.id = s.id", "s", "t", streamed_exec=False, **options)
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    for turn in itertools.count():
        seconds, _ = timed(merge, updates(rows, turn).to_arrow())
        added = quantity_in(table.file_uris(), "polars") - quantity_in([str(file)], "polars")
        yield seconds, added // (turn + 1)


def query_files(path, spans):
    table = DeltaTable(path)

    def total(number):
        table.load_as_version(number - 1)
        return quantity_in(table.file_uris(), "polars")

    for number, _ in itertools.cycle(spans):
        yield timed(total, number)


def query_changes(path, spans):
    """The change data feed is many times quicker than loading each version in turn.

    Each version replaces the last, so the rows that it inserted are all of its rows.
    """
    table = DeltaTable(path)

    def total(first, last):
        changes = pl.DataFrame(
            table.load_cdf(first - 1, last - 1, columns=["quantity", "_change_type"])
        )
        return changes.filter(_change_type="insert")["quantity"].sum()

    for span in itertools.cycle(spans):
        yield timed(total, *span)


def appends(folder):
    """Yields the bytes of the smallest table that a writer makes, in place of a time."""
    paths = {writer: Path(writer).resolve() for writer in ("polars", "zstd")}
    for batch, writer in itertools.product(sorted(folder.glob("*.batch")), paths):
        stream(scan(batch), paths[writer], writer, "append")
    smallest = min(paths.values(), key=size_of)
    yield size_of(smallest), rows_of(DeltaTable(smallest))


def snapshots(files):
    """Yields the table's bytes, in place of a time. A merge of scattered rows would store as many."""
    path = Path("snapshots").resolve()
    for file in files:
        stream(scan(file), path, "zstd")
    yield size_of(path), rows_of(DeltaTable(path))
