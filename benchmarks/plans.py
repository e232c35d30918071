"""Times the cost of running a plan: ten chained functions, and 102 that fan out and in.

    python benchmarks/plans.py [--repeat 21]

Each function adds a column to 1,000 rows. The floor is the same polars calls in one process, with
no isolation, no durability and no catalog. The input differs on every repetition.
"""

import argparse
import contextlib
import importlib.util
import io
import tempfile
from pathlib import Path

import polars as pl
from workloads import orders, race, report

import tabsdata_lab as td

FLOOR = "bare polars"
CHAIN = {f"c{n}": [f"c{n - 1}"] if n else [] for n in range(10)}
WIDE = {"root": [], **{f"w{n}": ["root"] for n in range(100)}, "all": [f"w{n}" for n in range(100)]}


def step_for(name):
    column = "extra" if name.startswith("w") else name
    # Every function of the fan gives other rows, or their parts would be stored only once.
    increment = int(name[1:]) if name.startswith("w") else 1

    def step(*frames):
        if len(frames) > 1:
            return pl.concat(frames)
        return frames[0].with_columns((pl.col("quantity") + increment).alias(column))

    return step


def with_polars(graph, seed, folder):
    out = Path(tempfile.mkdtemp(dir=folder))
    for name, inputs in graph.items():
        frames = [pl.scan_parquet(out / each) for each in inputs] or [pl.scan_parquet(seed)]
        step_for(name)(*frames).sink_parquet(out / name)


def with_delta(graph, seed, folder):
    for name, inputs in graph.items():
        frames = [pl.scan_delta(str(folder / each)) for each in inputs] or [pl.scan_parquet(seed)]
        step_for(name)(*frames).collect().write_delta(folder / name, mode="overwrite")


def lab_of(graph, seed, path, sql=False):
    lab = td.Lab(path)
    for name, inputs in graph.items():
        if sql and inputs:
            lab.register(
                td.sql_transformer(f"SELECT *, quantity + 1 AS {name} FROM {inputs[0]}", name)
            )
            continue
        declare = td.transformer(inputs, name, name) if inputs else td.publisher(seed, name, name)
        lab.register(declare(step_for(name)))
    return lab


def through_the_magic(path, root):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()

    def run(cell):
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(cell).raise_error()

    run("%load_ext tabsdata_lab")
    run(f"%td_open {path}")
    return lambda: run(f"%td_trigger {root}")


def measure(title, graph, shape, repeat):
    root, last = next(iter(graph)), list(graph)[-1]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as labs:
        folder = Path(name)
        seed = folder / "seed.parquet"
        lab = labs.enter_context(lab_of(graph, seed, folder / "lab"))
        cases = {
            FLOOR: lambda: with_polars(graph, seed, folder),
            "lab.trigger": lambda: lab.trigger(root),
        }
        if graph is CHAIN:
            labs.enter_context(lab_of(graph, seed, folder / "magic"))
            cases["%td_trigger"] = through_the_magic(folder / "magic", root)
            in_sql = labs.enter_context(lab_of(graph, seed, folder / "sql", sql=True))
            cases["lab.trigger, SQL transformers"] = lambda: in_sql.trigger(root)
        if importlib.util.find_spec("deltalake"):
            cases["polars + delta-rs"] = lambda: with_delta(graph, seed, folder)
        times = race(cases, repeat, lambda turn: orders(1_000, turn * 1_000).write_parquet(seed))
        assert lab.read(last).collect().shape == shape
    report(title, times, FLOOR)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=21)
    repeat = parser.parse_args().repeat
    measure("Ten chained functions", CHAIN, (1_000, 22), repeat)
    measure("102 functions", WIDE, (100_000, 14), max(repeat // 4, 1))
