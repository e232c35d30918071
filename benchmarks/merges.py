"""Merging a few scattered rows into a large table, reading it afterwards, and following its changes."""

import statistics
from pathlib import Path

import polars as pl
from harness import DOCS, README, Apart, Row, always, beside, faster, size_of, take_turns, timed
from labs import assert_ran, publishing, unchanged
from settings import scan, sink
from workloads import orders, updates

import tabsdata_lab as td
from tabsdata_lab.query.diff import diff_versions
from tabsdata_lab.storage.folder import VersionFiles

COUNT = 1_000
GROUPED = "SELECT country, sum(quantity) AS quantity FROM {} GROUP BY country"


def quantity_of(frame):
    return frame.select(pl.col("quantity").sum()).collect().item()


class Merged:
    """A lab's table, and the seconds that each merge into it has taken."""

    def __init__(self, lab, file, rows):
        self.lab, self.rows, self.seconds = lab, rows, []
        self._publish, self._first = (
            publishing(lab, mode="merge", key="id"),
            quantity_of(scan(file)),
        )
        self._publish(scan(file))

    def merge(self):
        self.seconds.append(self._publish(updates(self.rows, len(self.seconds))))
        return self.seconds[-1]

    def merges(self):
        while True:
            seconds = self.merge()
            yield seconds, (quantity_of(self.lab.read("t")) - self._first) // len(self.seconds)

    def merge_until(self, count):
        while len(self.seconds) < count:
            self.merge()


def reading(merged, repeat):
    lab, when = merged.lab, f"after {len(merged.seconds)} such merges"
    ways = {
        "Reading all of it": lambda table: lab.read(table).collect(),
        "A grouped sum in Python": lambda table: (
            lab.read(table).group_by("country").agg(pl.col("quantity").sum()).collect()
        ),
        "A grouped sum in SQL": lambda table: lab.sql(GROUPED.format(table)),
    }

    def steps(way, table):
        while True:
            yield timed(way, table)

    plain = f"plain_{len(merged.seconds)}"
    lab.register(td.transformer("t", plain, plain, trigger_by=None)(unchanged))
    assert_ran(lab.trigger(plain))
    for work, way in ways.items():
        cases = {"lab": steps(way, "t"), "a plain table": steps(way, plain)}
        times = take_turns(cases, repeat, always(way(plain)))
        yield beside(f"{work}, {when}", times, "a plain table", 1.5, shown=DOCS)


def following(merged, repeat):
    lab = merged.lab

    def diffs():
        while True:
            merged.merge()
            seconds, changed = timed(lambda: lab.diff("t@HEAD^", "t").changed)
            yield seconds, changed.height

    def feeds():
        lab.register(td.transformer("t@CHANGES", "feed", "follow", trigger_by=None)(unchanged))
        while True:
            lab.trigger("follow")
            merged.merge()
            seconds, _ = timed(lab.trigger, "follow")
            yield seconds, lab.read("feed").collect().height // 2

    def whole_diffs():
        files = [Path(f"{number}.parquet").resolve() for number in (1, 2)]
        sink(lab.read("t"), files[0])
        merged.merge()
        sink(lab.read("t"), files[1])
        old, new = (VersionFiles("t", 1, (str(file),), (merged.rows,)) for file in files)
        while True:
            seconds, changed = timed(lambda: diff_versions(old, new, "id", unique=True).changed)
            yield seconds, changed.height

    whole = "a diff of two whole copies"
    cases = {"lab": diffs(), "feed": feeds(), whole: whole_diffs()}
    times = take_turns(cases, repeat, always(COUNT), {whole: 3})
    yield beside("The diff of one such merge", times, whole, 0.1, shown=DOCS)
    yield beside("A function on its `@CHANGES`", times, whole, 0.1, "feed", shown=DOCS)


def measure(small):
    rows, count, repeat = (300_000, 8, 3) if small else (10_000_000, 200, 7)
    file = sink(orders(rows), Path("orders.parquet").resolve())
    work = f"Merging {COUNT:,} scattered rows into {rows:,}"
    with td.Lab("lab") as lab:
        merged = Merged(lab, file, rows)
        before = size_of("lab")
        merged.merge()
        yield Row(f"{work}, bytes added", (size_of("lab") - before) / 1e6, "1 MB", 1, shown=DOCS)
        peers = {f"delta-rs: {w}": Apart("peers.delta.merges", file, w) for w in ("zstd", "snappy")}
        cases = {"lab": merged.merges(), **peers}
        times = take_turns(cases, repeat, always(COUNT), {"delta-rs": 3})
        yield faster(work, times, "delta-rs", 15, shown=README)

        # The table then has about the most patched rows that it ever has.
        merged.merge_until(count * 3 // 4)
        yield from reading(merged, repeat)
        merged.merge_until(count)
        ratio, note = times["delta-rs"] / statistics.mean(merged.seconds), "With compaction"
        wording = "the speed of delta-rs"
        yield Row(f"The mean of {count} such merges", ratio, wording, None, 7, DOCS, note)
        yield from reading(merged, repeat)
        yield from following(merged, repeat)
