"""Times and weighs history: many versions, a large diff, and storage as a table grows.

python benchmarks/history.py [versions] [diff] [storage] [appends]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import polars as pl
from workloads import draw, orders, race, report, size_of, timed

import tabsdata_lab as td

OFFLINE = {"autoinstall_known_extensions": False}


class Batch(td.SourcePlugin):
    def chunk(self, working_dir):
        return str(Path("batch.parquet").resolve())


def publishing(path, source=None, **options):
    """A lab with one table, `t`, and a function that publishes a frame and gives its seconds."""
    lab = td.Lab(path)
    lab.register(td.publisher(source or Batch(), td.Table("t", **options), "load")(lambda raw: raw))

    def publish(frame):
        frame.write_parquet("batch.parquet")
        return timed(lambda: lab.trigger("load"))

    return lab, publish


def versions(count=1_000):
    from deltalake import DeltaTable, write_deltalake

    base, middle = orders(1_000), count // 2

    def version(number):
        return base.with_columns(quantity=pl.lit(number, pl.Int64))

    lab, publish = publishing("long")
    delta = None
    for number in range(1, count + 1):
        publish(version(number))
        write_deltalake(delta or "delta", version(number).to_arrow(), mode="overwrite")
        delta = delta or DeltaTable("delta")

    def one_of_delta():
        frame = pl.scan_delta("delta", version=middle - 1)
        assert frame.select(pl.sum("quantity")).collect().item() == 1_000 * middle

    def all_of_delta():
        table, files = DeltaTable("delta", version=0), []
        for number in range(count):
            table.load_as_version(number)
            files += table.file_uris()
        total = db.execute("SELECT sum(quantity) FROM read_parquet(?)", [files]).fetchall()
        assert total == [(500 * count * (count + 1),)]

    def ours(versions, expected):
        assert lab.sql(f'SELECT sum(quantity) FROM "t@{versions}"').item() == expected

    db = duckdb.connect(config=OFFLINE)
    one = {"lab.sql": lambda: ours(middle, 1_000 * middle), "delta-rs": one_of_delta}
    report(f"A query on one of {count:,} versions", race(one, 21), "lab.sql")
    every = {
        "lab.sql": lambda: ours("INITIAL..HEAD", 500 * count * (count + 1)),
        "delta-rs": all_of_delta,
    }
    report("A query across them all", race(every, 3, warmup=0), "lab.sql")

    # A young lab and the old one take turns, so that both meet the same machine.
    young, publish_young = publishing("young")
    pairs = [(publish_young(version(-n)), publish(version(-n))) for n in range(20)]
    early, late = (statistics.median(times) for times in zip(*pairs, strict=True))
    report("A commit", {"about the 10th": early, f"about the {count:,}th": late}, "about the 10th")
    lab.close()
    young.close()


def diff(rows=5_000_000):
    lab, publish = publishing("lab", key="id")
    old, fate = orders(rows), draw(20, 300)
    changed = old.filter(fate != 0).with_columns(pl.col("quantity") + (fate == 1).cast(pl.Int64))
    for name, frame in (("old", old), ("new", pl.concat([changed, orders(rows // 300, rows)]))):
        publish(frame)
        Path("batch.parquet").rename(f"{name}.parquet")
    lab.close()
    del old, changed, frame
    found = {
        case: json.loads(subprocess.check_output([sys.executable, __file__, "--diff", case]))
        for case in ("hand-written DuckDB", "lab.diff")
    }
    assert len({result["rows"] for result in found.values()}) == 1
    first = next(iter(found))
    report(f"A keyed diff of {rows:,} rows", {case: found[case]["s"] for case in found}, first)
    report("Its peak memory", {case: found[case]["MB"] for case in found}, first, "MB", 1)


def one_diff(case):
    """In a process of its own, for its peak memory."""
    import psutil

    def by_hand():
        differ = " OR ".join(f"a.{c} IS DISTINCT FROM b.{c}" for c in orders(1).columns)
        query = f"FROM 'old.parquet' a FULL JOIN 'new.parquet' b USING (id) WHERE {differ}"
        heights.append(duckdb.connect(config=OFFLINE).sql(query).pl().height)

    def ours():
        with td.Lab("lab") as lab:
            found = lab.diff("t@1", "t@2")
            heights.append(found.added.height + found.removed.height + found.changed.height)

    heights = []
    seconds = race({case: ours if case == "lab.diff" else by_hand}, 3, warmup=1)[case]
    if psutil.LINUX:  # there, ru_maxrss starts at that of the process that forked this one
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"s": seconds, "MB": peak / 1e6, "rows": heights[-1]}))


def storage(rows=1_000_000):
    lab, publish = publishing("appended", mode="append")
    accumulating, publish_batch = publishing("concatenated")

    @td.transformer(["t", "log"], "log")
    def keep(batch, log):
        return batch if log is None else td.concat([log, batch])

    accumulating.register(keep)
    sizes, start = {"the batches alone, as polars writes them": 0}, 0
    for count in [rows] + [rows // 100] * 30:
        publish(orders(count, start))
        publish_batch(orders(count, start))
        sizes["the batches alone, as polars writes them"] += Path("batch.parquet").stat().st_size
        start += count
    assert lab.versions("t")["rows"][-1] == accumulating.versions("log")["rows"][-1] == start
    lab.close()
    accumulating.close()
    sizes |= {
        "an append table": size_of("appended"),
        "td.concat with its own output": size_of("concatenated"),
    }
    report("Storage after 30 appends of 1%", sizes, next(iter(sizes)), "MB", 1e-6)

    orders(rows).write_csv("orders.csv")
    with publishing("same", "orders.csv")[0] as same:
        parts = {name: same.trigger("load") and size_of("same/parts") for name in ("once", "twice")}
    report("Parts after publishing the same file", parts, "once", "MB", 1e-6)


def appends(count=5_000, rows=10):
    lab, publish = publishing("lab", mode="append")
    catalog = {}
    for number in range(1, count + 1):
        publish(orders(rows, number * rows))
        if number in (count // 5, count // 2, count):
            lab.close()
            catalog[f"after {number:,} appends"] = Path("lab/catalog.db").stat().st_size / number
    report("Catalog bytes for each append", catalog, next(iter(catalog)), "B", 1)
    lab.read("t").sink_parquet("one.parquet")
    reads = {
        "one file": lambda: pl.read_parquet("one.parquet"),
        "lab.read": lambda: lab.read("t").collect(),
    }
    assert reads["lab.read"]().height == count * rows
    report(f"Reading HEAD after {count:,} appends of {rows} rows", race(reads, 31), "one file")
    lab.close()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--diff"]:
        one_diff(sys.argv[2])
        sys.exit()
    benchmarks = {each.__name__: each for each in (versions, diff, storage, appends)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            benchmarks[name]()
