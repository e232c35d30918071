"""The data, the clock and the report that the benchmarks share."""

import os
import statistics
import time
from pathlib import Path

import polars as pl

STATES = "new shipped returned closed"

os.environ.setdefault("TDLAB_KEY", "a key for benchmarks only")


def draw(seed, choices):
    return (pl.col("id").hash(seed) % choices).cast(pl.Int64)


def among(seed, words):
    return draw(seed, len(words.split())).replace_strict(dict(enumerate(words.split())))


def orders(rows, start=0):
    """Twelve columns of mixed types, at about 93 bytes a row as CSV."""
    return pl.select(id=pl.int_range(start, start + rows)).with_columns(
        customer=draw(1, 100_000),
        product=draw(2, 5000),
        quantity=draw(3, 20) + 1,
        price=(draw(4, 100_000) / 100).round(2),
        discount=(draw(5, 50) / 100).round(2),
        day=pl.date(2019, 4, 14) + pl.duration(days=draw(6, 1500)),
        ts=pl.datetime(2020, 9, 13) + pl.duration(seconds=draw(7, 100_000_000)),
        paid=draw(8, 2) == 1,
        country=among(9, "BR DE ES FR GB IN JP US"),
        status=among(10, STATES),
        note="ref-" + draw(11, 1_000_000_000).cast(pl.String),
    )


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def race(cases, repeat, prepare=lambda turn: None, warmup=2):
    """The median seconds of each case. They take turns, so that drift in the machine hits all."""
    times = {name: [] for name in cases}
    for turn in range(warmup + repeat):
        prepare(turn)
        for name, action in cases.items():
            times[name].append(timed(action))
    return {name: statistics.median(found[warmup:]) for name, found in times.items()}


def report(title, figures, against, unit="ms", scale=1e3):
    print(f"\n{title}")
    for name, value in figures.items():
        print(f"  {name:<44}{value * scale:>10,.1f} {unit}{value / figures[against]:>9.2f}x")


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
