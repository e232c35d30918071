from dataclasses import dataclass
from pathlib import Path

import pytest

from tabsdata_lab.cli import main

PIPELINE = """
import pathlib, time
import polars as pl
import tabsdata_lab as td

print("importing")

@td.publisher("orders.csv", td.Table("orders", key="id"))
def load(raw):
    return raw

@td.transformer
def big(orders):
    print("filtering \\x1b[2J")
    if pathlib.Path("break").exists():
        raise ValueError("asked to break")
    pathlib.Path("begun").touch()
    while pathlib.Path("hold").exists():
        time.sleep(0.02)
    return orders.filter(pl.col("amount") > 100)
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def tdlab(capsys):
    """Runs a command in this process, and checks its exit code."""

    def run(*words, code=0):
        outcome = Outcome(main(list(map(str, words))), *capsys.readouterr())
        assert outcome.code == code, outcome.err
        return outcome

    return run


@pytest.fixture
def pipeline(tdlab):
    """`big` fails while there is a file `break`, and waits while there is a file `hold`."""
    Path("orders.csv").write_text("id,amount\n1,10\n2,200\n")
    Path("pipeline.py").write_text(PIPELINE)
    hold = Path("hold").resolve()
    yield tdlab("register", "pipeline.py")
    hold.unlink(missing_ok=True)
