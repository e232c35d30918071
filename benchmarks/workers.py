"""The figure of cluster.py: a CPU-bound plan on two Dask workers, and on one."""

import re
import subprocess
import sys
from pathlib import Path

from harness import Row


def measure(small):
    functions, steps, repeat = (2, 100_000, 1) if small else (6, 8_000_000, 3)
    options = [f"--functions={functions}", f"--steps={steps}", f"--repeat={repeat}"]
    program = Path(__file__).with_name("cluster.py")
    report = subprocess.check_output([sys.executable, program, *options], text=True)
    print(report)
    ratio = float(re.search(r"one worker .* ([\d.]+)x", report)[1])
    work = f"{functions} CPU-bound functions on two Dask workers"
    yield Row(work, ratio, "the speed of one worker", at_least=1.7)
