"""W4 and W5: commits and queries in a long history, and the diff of two large versions."""

import itertools
import os
import sqlite3
from pathlib import Path

import duckdb
import polars as pl
from harness import Apart, always, beside, faster, repeating, take_turns, timed, under_a_gigabyte
from labs import publishing
from workloads import draw, orders, version

import tabsdata_lab as td

OFFLINE = {"autoinstall_known_extensions": False}
BY_HAND = "a hand-written DuckDB join"


def lab_commits(path, earlier):
    with td.Lab(path) as lab:
        publish = publishing(lab)
        for number in itertools.count(1):
            seconds = publish(version(number))
            if number > earlier:
                yield seconds, lab.read("t").select(pl.max("quantity")).collect().item() - earlier


def floor_commits(path, earlier):
    """A Parquet file, flushed, and a row in SQLite."""
    path.mkdir()
    catalog = sqlite3.connect(path / "catalog")
    catalog.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    catalog.execute("CREATE TABLE versions (number INTEGER PRIMARY KEY, file TEXT)")

    def commit(frame, file):
        frame.write_parquet(file)
        for written in (file, path):
            descriptor = os.open(written, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        with catalog:
            return catalog.execute("INSERT INTO versions (file) VALUES (?)", [str(file)]).lastrowid

    for number in itertools.count(1):
        seconds, row = timed(commit, version(number), path / f"{number}.parquet")
        if number > earlier:
            yield seconds, row - earlier


def lab_query(path, first, last):
    versions = first if first == last else f"{first}..{last}"
    with td.Lab(path) as lab:
        yield from repeating(
            lambda: int(lab.sql(f'SELECT sum(quantity) FROM "t@{versions}"').item())
        )


def floor_query(path, first, last):
    catalog, db = sqlite3.connect(path / "catalog"), duckdb.connect(config=OFFLINE)

    def query():
        rows = catalog.execute(
            "SELECT file FROM versions WHERE number BETWEEN ? AND ?", [first, last]
        )
        files = [file for (file,) in rows]
        return db.execute("SELECT sum(quantity) FROM read_parquet(?)", [files]).fetchall()[0][0]

    yield from repeating(query)


def versions(count):
    lab, floor, delta = (Path(name).resolve() for name in ("lab", "floor", "delta"))
    cases = {
        "lab": Apart(lab_commits, lab, count - 10),
        "the 10th": Apart(lab_commits, "young", 0),
        "the floor": Apart(floor_commits, floor, count - 10),
        "delta-rs": Apart("peers.delta.commits", delta, count - 10),
    }
    work, times = f"W4, commit {count:,}", take_turns(cases, 19, lambda turn, name: turn + 1)
    yield beside(work, times, "the 10th", 1.2)
    yield beside(work, times, "the floor")
    yield faster(work, times, "delta-rs")

    for work, first, last, repeat, target in (
        (f"W4, a query on one of {count:,} versions", count // 2, count // 2, 21, 3),
        ("W4, a query across them all", 1, count, 9, 25),
    ):
        cases = {
            "lab": Apart(lab_query, lab, first, last),
            "the floor": Apart(floor_query, floor, first, last),
            "delta-rs": Apart("peers.delta.query", delta, first, last),
        }
        right = always(1_000 * sum(range(first, last + 1)))
        times = take_turns(cases, repeat, right, {"delta-rs": 1} if first < last else {})
        yield beside(work, times, "the floor")
        yield faster(work, times, "delta-rs", target)


def lab_diff(path):
    def diff():
        found = lab.diff("t@1", "t@2")
        return [found.added.height, found.removed.height, found.changed.height]

    with td.Lab(path) as lab:
        yield from repeating(diff)


def duckdb_diff(old, new):
    differ = " OR ".join(f"a.{name} IS DISTINCT FROM b.{name}" for name in orders(1).columns)
    query = f"FROM '{old}' a FULL JOIN '{new}' b ON a.id = b.id WHERE {differ}"
    for seconds, found in repeating(lambda: duckdb.connect(config=OFFLINE).sql(query).pl()):
        added, removed = found["id"].null_count(), found["id_1"].null_count()
        yield seconds, [added, removed, found.height - added - removed]


def diffs(rows):
    old, added, fate = orders(rows), orders(rows // 300, rows), draw(20, 300)
    kept = old.filter(fate != 0).with_columns(pl.col("quantity") + (fate == 1).cast(pl.Int64))
    files = [Path(name).resolve() for name in ("old.parquet", "new.parquet")]
    with td.Lab("replaced") as replaced, td.Lab("appended") as appended:
        replace = publishing(replaced, key="id")
        for frame, file in zip([old, pl.concat([kept, added])], files, strict=True):
            replace(frame)
            Path("batch.parquet").rename(file)
        append = publishing(appended, key="id", mode="append")
        append(old)
        append(added)
    counts = [added.height, rows - kept.height, old.filter(fate == 1).height]
    cases = {
        "lab": Apart(lab_diff, Path("replaced").resolve()),
        BY_HAND: Apart(duckdb_diff, *files),
        "shared": Apart(lab_diff, Path("appended").resolve()),
    }
    right = {"lab": counts, BY_HAND: counts, "shared": [added.height, 0, 0]}
    times = take_turns(cases, 3, lambda turn, name: right[name])
    work = f"W5, a keyed diff of {rows:,} rows"
    yield beside(work, times, BY_HAND, 1.2)
    yield under_a_gigabyte(work, cases["lab"])
    yield beside("W5, when the versions share their parts", times, BY_HAND, 0.25, "shared")


def measure(small):
    yield from versions(30 if small else 1_000)
    yield from diffs(50_000 if small else 5_000_000)
