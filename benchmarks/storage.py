"""The bytes that a growing table takes, and reading one that grew by many small appends."""

from contextlib import closing
from pathlib import Path

import polars as pl
from harness import DOCS, Apart, Row, always, beside, repeating, size_of, take_turns
from labs import assert_ran, publishing, unchanged
from settings import sink
from workloads import orders, summary, write_csv

import tabsdata_lab as td


def accumulate(batch, log):
    return batch if log is None else td.concat([log, batch])


def growing(rows):
    batches = [orders(rows), *orders(rows * 30 // 100, rows).iter_slices(rows // 100)]
    ideal, right = 0, summary(pl.concat(batches))
    with td.Lab("appended") as appended, td.Lab("concatenated") as concatenated:
        append, replace = publishing(appended, mode="append"), publishing(concatenated)
        concatenated.register(td.transformer(["t", "log"], "log")(accumulate))
        for number, batch in enumerate(batches):
            append(batch)
            replace(batch)
            ideal += Path("batch.parquet").rename(f"{number:02}.batch").stat().st_size
        assert summary(appended.read("t")) == summary(concatenated.read("log")) == right
    work, wording = f"30 appends of 1% to {rows:,} rows", "the bytes of the batches alone"
    yield Row(work, size_of("appended") / ideal, wording, 1.2)
    yield Row(f"{work}, by `td.concat`", size_of("concatenated") / ideal, wording, 1.2)
    with closing(Apart("peers.delta.appends", Path.cwd())) as delta:
        size, found = next(delta)
    assert found == right
    yield Row(work, size_of("appended") / size, "the bytes of delta-rs", shown=DOCS)


def same_file(rows):
    write_csv(orders(rows), "orders.csv")
    sizes = []
    with td.Lab("same") as lab:
        lab.register(td.publisher("orders.csv", "t", "load")(unchanged))
        for _ in range(2):
            assert_ran(lab.trigger("load"))
            sizes.append(size_of("same/parts"))
        assert (lab.versions("t").height, summary(lab.read("t"))) == (2, summary(orders(rows)))
    yield Row("The same file twice", sizes[1] / sizes[0], "the data bytes of once", 1)


def small_appends(count):
    rows, catalog = orders(10 * count), []
    for part in (rows[:count], rows[count:]):
        with td.Lab("small") as lab:
            append = publishing(lab, mode="append")
            for batch in part.iter_slices(10):
                append(batch)
        catalog.append(Path("small/catalog.db").stat().st_size)
    work = f"{count:,} appends of 10 rows"
    wording = f"the catalog bytes of {count // 10:,}"
    yield Row(work, catalog[1] / catalog[0], wording, 12)

    sink(rows, Path("one.parquet"))
    with td.Lab("small") as lab:
        cases = {
            "lab": repeating(lambda: lab.read("t").collect()),
            "one Parquet file": repeating(pl.read_parquet, "one.parquet"),
        }
        times = take_turns(cases, 31, always(rows))
    yield beside(f"{work}, reading `HEAD`", times, "one Parquet file", 3)


def measure(small):
    yield from growing(10_000 if small else 1_000_000)
    yield from same_file(10_000 if small else 1_000_000)
    yield from small_appends(50 if small else 5_000)
