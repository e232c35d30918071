"""Times a CPU-bound wide plan on one and on two single-core Dask workers.

    python benchmarks/cluster.py [--functions 12] [--steps 20000000] [--repeat 3]

One publisher feeds functions that each run a Python loop, and one more gathers their rows. Each
worker is pinned to its own core, with its subprocess. The lab is a folder that they share, and the
scheduler and the coordinator take their time from the same cores. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import polars as pl
from distributed import LocalCluster
from harness import take_turns, timed
from workloads import summary

import tabsdata_lab as td

ONE, TWO = "one worker", "two workers"
MODULUS = 1_000_003


def busy(number, steps):
    def work(seed):
        value = seed.collect().item() + number
        for _ in range(steps):
            value = (value * 31 + 7) % MODULUS
        return pl.DataFrame({"value": [value]})

    return work


def cluster_on(cores, folder, stack):
    cluster = LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    address = stack.enter_context(cluster).scheduler_address
    worker = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads", "1"]
    worker += ["--no-nanny", "--host", "127.0.0.1", "--local-directory", folder]
    worker += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    for core in cores:
        command = ["taskset", "--cpu-list", str(core), *worker]
        stack.callback(
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill
        )
    cluster.wait_for_workers(len(cores), timeout=60)
    return address


def lab_on(address, path, seed, functions, steps):
    lab = td.Lab(path, executor="dask", executor_options={"address": address})
    names = [f"w{number}" for number in range(functions)]
    lab.register(td.publisher(seed, "seed", "start")(lambda frame: frame))
    for number, name in enumerate(names):
        lab.register(td.transformer("seed", name, name)(busy(number, steps)))
    lab.register(td.transformer(names, "gathered", "gather")(lambda *frames: pl.concat(frames)))
    return lab


def triggers(lab):
    while True:
        yield timed(lab.trigger, "start")[0], lab.read("gathered")


def race(functions, steps, repeat):
    """The median seconds of the plan on `ONE` worker and on `TWO`."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise RuntimeError("This needs two cores.")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        seed, cases = Path(name, "seed.parquet"), {}

        def with_new_seed(turn, label):
            pl.select(turn).write_parquet(seed)
            # The loop in closed form.
            factor = pow(31, steps, 30 * MODULUS)
            values = [factor * (turn + n) + 7 * (factor - 1) // 30 for n in range(functions)]
            return summary(pl.DataFrame({"value": [value % MODULUS for value in values]}))

        for label, own in ((ONE, cores[:1]), (TWO, cores)):
            lab = lab_on(cluster_on(own, name, stack), Path(name, label), seed, functions, steps)
            cases[label] = triggers(stack.enter_context(lab))
        return take_turns(cases, repeat, with_new_seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--functions", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20_000_000)
    parser.add_argument("--repeat", type=int, default=3)
    times = race(**vars(parser.parse_args()))
    print(f"Two workers have {times[ONE] / times[TWO]:.2f}x the speed of one.")
