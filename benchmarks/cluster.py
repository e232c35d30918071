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
from workloads import race, report

import tabsdata_lab as td


def busy(number, steps):
    def work(seed):
        value = seed.collect().item() + number
        for _ in range(steps):
            value = (value * 31 + 7) % 1_000_003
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


def measure(functions, steps, repeat):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        seed, labs = Path(name, "seed.parquet"), {}
        for label, own in (("one worker", cores[:1]), ("two workers", cores)):
            address = cluster_on(own, name, stack)
            lab = lab_on(address, Path(name, label), seed, functions, steps)
            labs[label] = stack.enter_context(lab)
        cases = {label: lambda lab=lab: lab.trigger("start") for label, lab in labs.items()}
        times = race(cases, repeat, lambda turn: pl.select(turn).write_parquet(seed), warmup=1)
        one, two = (lab.read("gathered").collect() for lab in labs.values())
        assert one.height == functions and one.equals(two)
    report(f"{functions} functions of {steps:,} steps each", times, "two workers", "s", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--functions", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20_000_000)
    parser.add_argument("--repeat", type=int, default=3)
    measure(**vars(parser.parse_args()))
