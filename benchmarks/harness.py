"""Runs cases in turn, checks their results, and turns their medians into rows of the table.

A case is a generator. Each step of it does the work once and yields `(seconds, result)`.
"""

import importlib
import itertools
import json
import math
import os
import pickle
import select
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from workloads import summary

PEERS = Path(__file__).resolve().parents[1] / "build" / "peers"
GIGABYTE = 1e9


@dataclass
class Row:
    work: str
    ratio: float
    wording: str
    at_most: float | None = None
    at_least: float | None = None

    def cells(self):
        target, met = "", ""
        if self.at_most is not None:
            target, met = f"at most {self.at_most:g}x", self.ratio <= self.at_most
        if self.at_least is not None:
            target, met = f"at least {self.at_least:g}x", self.ratio >= self.at_least
        verdict = {True: "yes", False: "**no**", "": ""}[met]
        return [self.work, f"{self.ratio:.2f}x {self.wording}", target, verdict]


def beside(work, times, other, at_most=None, ours="lab"):
    return Row(work, times[ours] / times[other], f"the time of {other}", at_most)


def faster(work, times, other, at_least=None):
    return Row(work, times[other] / times["lab"], f"the speed of {other}", at_least=at_least)


def under_a_gigabyte(work, case):
    return Row(f"{work}, peak memory", case.peak / GIGABYTE, "1 GB", at_most=1)


def timed(action, *arguments, **options):
    """The seconds that a call takes, and what it returns."""
    start = time.perf_counter()
    result = action(*arguments, **options)
    return time.perf_counter() - start, result


def repeating(action, *arguments):
    while True:
        yield timed(action, *arguments)


def folders():
    """An empty folder for each turn."""
    while True:
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            yield Path(folder)


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def take_turns(cases, repeat, expected, fewer=None, warmup=1):
    """The median seconds of each case. They take turns, so that drift in the machine hits all.

    `expected(turn, name)` is the summary of the right result. `fewer` gives slow cases a
    smaller number of turns, spread among the others, and no warm-up.
    """
    times = {name: [] for name in cases}
    with ExitStack() as stack:
        for case in cases.values():
            stack.enter_context(closing(case))
        for turn, name in itertools.product(range(-warmup, repeat), cases):
            if fewer and name in fewer and (turn < 0 or turn % math.ceil(repeat / fewer[name])):
                continue
            right = expected(turn + warmup, name)
            os.sync()  # or one case's fsync would pay for what another left unwritten
            seconds, result = next(cases[name])
            found = summary(result)
            assert found == right, f"{name} gave {found}, and not {right}"
            if turn >= 0:
                times[name].append(seconds)
    medians = {name: statistics.median(found) for name, found in times.items()}
    for name, seconds in medians.items():
        print(f"    {name:<50}{seconds * 1e3:>12,.1f} ms, median of {len(times[name])}", flush=True)
    return medians


def always(result):
    right = summary(result)
    return lambda turn, name: right


def python_of(peer):
    return PEERS / peer / "bin" / "python"


class Apart:
    """A case in a process and folder of its own. One in `peers.NAME` has that peer's Python.

    `peak` is the most memory that it and its children held together until its first result.
    """

    def __init__(self, case, *arguments):
        name = case if isinstance(case, str) else f"{case.__module__}.{case.__name__}"
        self.module, self.function = name.rsplit(".", 1)
        self.arguments, self.process, self.peak = arguments, None, 0
        self.stack = ExitStack()

    def __next__(self):
        if self.process is None:
            self._start()
            self._weigh()
        else:
            self._send("again")
        return self._receive(), self._receive()

    def close(self):
        self.stack.close()

    def _start(self):
        package, _, peer = self.module.partition(".")
        self.log = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "log")
        command = [python_of(peer) if package == "peers" else sys.executable, __file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self.log.open("w") as log:
            process = subprocess.Popen(command, stderr=log, cwd=self.log.parent, **pipes)
        self.process = self.stack.enter_context(process)
        self._send((self.module, self.function, self.arguments))

    def _weigh(self):
        import psutil

        main = psutil.Process(self.process.pid)
        while not select.select([self.process.stdout], [], [], 0.05)[0]:
            with suppress(psutil.NoSuchProcess):
                family = [main, *main.children(recursive=True)]
                self.peak = max(self.peak, sum(each.memory_info().rss for each in family))

    def _send(self, message):
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def _receive(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"{self.module}.{self.function} failed:\n{self.log.read_text()[-4000:]}")


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a tool prints goes to the log
    module, function, arguments = pickle.load(sys.stdin.buffer)
    case = getattr(importlib.import_module(module), function)(*arguments)
    with closing(case):
        for seconds, result in case:
            print(json.dumps(seconds), file=answers, flush=True)
            print(json.dumps(summary(result)), file=answers, flush=True)
            if not sys.stdin.buffer.peek():
                break
            pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    serve()
