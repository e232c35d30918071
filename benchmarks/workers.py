"""The figure of cluster.py: a CPU-bound plan on two Dask workers, and on one."""

from cluster import ONE, TWO, race
from harness import Row


def measure(small):
    functions, steps, repeat = (2, 100_000, 1) if small else (6, 8_000_000, 3)
    times = race(functions, steps, repeat)
    work = f"{functions} CPU-bound functions on two Dask workers"
    yield Row(work, times[ONE] / times[TWO], "the speed of one worker", at_least=1.7)
