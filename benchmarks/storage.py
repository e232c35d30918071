"""The bytes that a growing table and daily snapshots take, and reading them."""

import math
import shutil
from contextlib import closing
from pathlib import Path

import polars as pl
from harness import (
    DOCS,
    README,
    Apart,
    Median,
    Row,
    always,
    beside,
    repeating,
    size_of,
    take_turns,
    timed,
)
from labs import assert_ran, publishing, unchanged
from settings import sink
from workloads import draw, orders, summary, write_csv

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


def updated(table, day):
    is_changed = draw(100 + day, 100) == 0
    table = table.with_columns(quantity=pl.col("quantity") + is_changed)
    return table, table.filter(is_changed)


def inserted(table, day):
    new = orders(table.height // 100, table.height)
    return pl.concat([table, new]).sort(draw(100, 2**62)), new


def deleted(table, day):
    return table.remove(draw(100 + day, 100) == 0), table.clear()


def reordered(table, day):
    return updated(table.sample(fraction=1, shuffle=True, seed=day), day)


def write_snapshots(change, rows, count):
    """Returns their files, and the ideal bytes: the first, the changed rows, and any new order."""
    table, files, ideal = orders(rows), [], 0
    changed = table = table.sort(draw(100, 2**62)) if change is inserted else table
    for day in range(count):
        files.append(Path(f"{day:02}.snapshot").resolve())
        sink(table, files[-1])
        sink(changed, Path("changed"))
        ideal += Path("changed").stat().st_size
        table, changed = change(table, day)
    order = math.lgamma(rows + 1) / math.log(256) * (count - 1) * (change is reordered)
    return files, ideal, order


def commit_all(lab, files):
    publish = publishing(lab, key="id")
    return Median([publish(pl.read_parquet(file)) for file in files][1:])


def slowest_read(lab, files):
    """Of any version and of its own plain file. All take turns, so that no index is still cached."""
    times = [([], []) for _ in files]
    for turn in range(3):
        for number, (file, (ours, plain)) in enumerate(zip(files, times, strict=True), 1):
            seconds, found = timed(lambda n: lab.read(f"t@{n}").collect(), number)
            ours.append(seconds)
            seconds, right = timed(pl.read_parquet, file)
            plain.append(seconds)
            assert turn or found.equals(right)
    ours, plain = max((tuple(map(Median, pair)) for pair in times), key=lambda p: p[0] / p[1])
    return {"lab": ours, "a plain file": plain}


def snapshots(change, rows, count=30):
    files, ideal, order = write_snapshots(change, rows, count)
    what = "updated, in a new order" if order else change.__name__
    work = f"{count} snapshots of {rows:,} rows with 1% {what}"
    with td.Lab("snapshots") as lab:
        commits = {"lab": commit_all(lab, files)}
        lab.vacuum()  # which packs what the background has not reached
        times = slowest_read(lab, files)
    size, wording = size_of("snapshots"), "the bytes of the first and the changed rows"
    note = "less the bytes of the orders themselves" * bool(order)
    yield Row(work, (size - order) / ideal, wording, 1.5, shown=DOCS, note=note)
    yield beside(f"{work}, the slowest to read", times, "a plain file", 5, shown=DOCS)
    shutil.rmtree("snapshots")
    if change is updated:
        with td.Lab("snapshots") as lab:
            lab._packer.wake = lambda: None
            commits["one with no packing"] = commit_all(lab, files)
        shutil.rmtree("snapshots")
        yield beside(f"{work}, a commit", commits, "one with no packing", 1.1, shown=DOCS)
        with closing(Apart("peers.delta.snapshots", files)) as delta:
            theirs, found = next(delta)
        assert found == summary(pl.scan_parquet(files[-1]))
        yield Row(work, size / theirs, "the bytes of delta-rs", shown=README)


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
    for change in (updated, inserted, deleted, reordered):
        yield from snapshots(change, *((60_000, 8) if small else (1_000_000, 30)))
    yield from same_file(10_000 if small else 1_000_000)
    yield from small_appends(50 if small else 5_000)
