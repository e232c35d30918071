"""What ten times the rows, versions, files and functions cost in time and in memory."""

import shutil
from pathlib import Path

from harness import Apart, Row, folders, take_turns, timed, under_a_gigabyte
from ingest import lab_ingest
from labs import publishing, register_graph, warm_lab
from workloads import fan, orders, run_graph, summary, version, write_csv

import tabsdata_lab as td

FLAT = 1.25


def tenfold(what, cases, small, streams=False):
    """`cases` gives a case and its right result for each of two sizes, the smaller first."""
    few, many = (f"{size:,} {what}" for size in cases)
    apart, right = (
        dict(zip([few, many], each, strict=True)) for each in zip(*cases.values(), strict=True)
    )
    times = take_turns(
        apart, 1 if small else 3, lambda turn, name: right[name], {many: 1}, warmup=0
    )
    size = f"{min(cases):,}"
    yield Row(many, times[many] / times[few], f"the time of {size}", 12)
    memory = apart[many].peak / apart[few].peak
    yield Row(many, memory, f"the peak memory of {size}", FLAT if streams else None)


def labs(seed):
    for folder in folders():
        with warm_lab(folder, seed) as lab:
            yield lab


def many_versions(seed, count):
    """Publishes them, lists them, and queries across them."""

    def look_back(lab):
        assert lab.versions("t").height == count
        return int(lab.sql('SELECT sum(quantity) FROM "t@INITIAL..HEAD"').item())

    for lab in labs(seed):
        publish = publishing(lab)
        commits = sum(publish(version(number)) for number in range(count))
        seconds, result = timed(look_back, lab)
        yield commits + seconds, result


def many_files(seed, folder):
    for lab in labs(seed):
        lab.register(td.publisher(folder / "*.csv", "t", "load")(lambda files: td.concat(files)))
        yield timed(lab.trigger, "load")[0], lab.read("t")


def many_functions(seed, graph):
    """Registers them, and runs them."""
    for lab in labs(seed):
        seconds = timed(register_graph, lab, graph, seed)[0] + timed(lab.trigger, "root")[0]
        yield seconds, lab.read("united")


def rows(count, small):
    frame, few, many = orders(count), Path("few.csv").resolve(), Path("many.csv").resolve()
    write_csv(frame, few)
    with few.open("rb") as source, many.open("wb") as target:
        target.write(header := source.readline())
        for _ in range(10):
            source.seek(len(header))
            shutil.copyfileobj(source, target)
    right = summary(frame)
    cases = {
        count: (Apart(lab_ingest, few), right),
        10 * count: (Apart(lab_ingest, many), {name: 10 * right[name] for name in right}),
    }
    yield from tenfold("rows of CSV", cases, small, streams=True)
    yield under_a_gigabyte(f"{10 * count:,} rows of CSV", cases[10 * count][0])
    many.unlink()


def measure(small):
    seed = Path("seed.parquet").resolve()
    orders(1_000).write_parquet(seed)

    def versions(count):
        return Apart(many_versions, seed, count), 1_000 * sum(range(count))

    def files(count):
        (folder := Path(f"files{count}").resolve()).mkdir()
        frame = orders(100 * count)
        for number, part in enumerate(frame.iter_slices(100)):
            write_csv(part, folder / f"{number}.csv")
        return Apart(many_files, seed, folder), summary(frame)

    def functions(count):
        graph = fan(count - 2)
        right = run_graph(graph, seed, lambda frame, name: frame.collect().lazy())
        return Apart(many_functions, seed, graph), summary(right)

    yield from rows(10_000 if small else 5_000_000, small)
    for case, count in ((versions, 100), (files, 200), (functions, 100)):
        count = 4 if small else count
        yield from tenfold(case.__name__, {size: case(size) for size in (count, 10 * count)}, small)
