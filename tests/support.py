"""Small plugins and helpers that many tests share. Paths are relative to each test's folder."""

import json
import re
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

import tabsdata_lab as td


def put(*ids, path="in.csv"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("id\n" + "".join(f"{id}\n" for id in ids))


def ids(lab, ref):
    return lab.read(ref).collect()["id"].to_list()


def statuses(plan):
    return dict(plan.runs.select("function", "status").iter_rows())


def reasons(plan):
    return dict(plan.runs.select("function", "reason").iter_rows())


def mark(name):
    """Record, from a worker, that something ran."""
    with Path("marks").open("a") as file:
        file.write(f"{name}\n")


def marks():
    """What has run since the last call."""
    path = Path("marks")
    found = path.read_text().split() if path.exists() else []
    if found:
        path.unlink()
    return found


def fail_if(switch):
    if Path(switch).exists():
        raise RuntimeError(f"{switch} is on")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (Path(condition).exists() if isinstance(condition, str) else condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.01)


def staged_files(lab):
    return [path for path in (lab.path / "staging").rglob("*") if path.is_file()]


def python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, text=True, **options)


def tdlab(*words):
    """Run a command as a terminal does, in a process that shares nothing with this one."""
    subprocess.run([sys.executable, "-m", "tabsdata_lab.cli", *words], check=True)


def passing(kind, input, output, name, **options):
    """A function that hands its input on."""
    decorator = {"pub": td.publisher, "tr": td.transformer, "sub": td.subscriber}[kind]
    return decorator(input, output, name=name, **options)(lambda frame: frame)


def gated(input, output, name, **options):
    """A transformer that hands its input on, and fails while a file with its name exists."""

    def body(frame):
        fail_if(name)
        mark(name)
        return frame

    return td.transformer(input, output, name=name, **options)(body)


def appended(name, **options):
    return td.Table(name, mode="append", **options)


class Api(td.SourcePlugin):
    """Gives the ids in a file, and like a service cannot tell whether they are the same batch."""

    def __init__(self, path="in.csv"):
        self.path = path

    def stream(self, working_dir):
        mark("source")
        return [pl.read_csv(self.path, schema={"id": pl.Int64})]


class Outbox(td.DestinationPlugin):
    """Notes the ids of each delivery, and fails while the file `down` exists."""

    def __init__(self, write_mode=None):
        self.write_mode = write_mode

    def write(self, files):
        fail_if("down")
        with Path("outbox").open("a") as file:
            file.write(json.dumps(pl.read_parquet(files)["id"].to_list()) + "\n")


def delivered():
    path = Path("outbox")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(columns).write_csv(path)


def held(lab, ref, column="id"):
    """The values of a column, order aside."""
    return sorted(lab.read(ref).collect()[column])


def database(*statements, path="out.db"):
    """Run statements in SQLite, and give the rows of the last."""
    with closing(sqlite3.connect(path)) as db, db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


def to_database(mode="append", table="h", **options):
    key = {"key": "id"} if mode == "merge" else {}
    return td.SQLiteDestination("out.db", table, if_table_exists=mode, **key | options)


def exported(table="h", column="id"):
    return [value for (value,) in database(f"SELECT {column} FROM {table} ORDER BY 1")]


def load(lab, *batch, **options):
    """Overwrite the daily file, and trigger its publisher."""
    put(*batch)
    return lab.trigger("load", **options)


def failing(switch, action, *arguments, **options):
    """The plan of an action that fails, since a file with this name exists meanwhile."""
    Path(switch).touch()
    with pytest.raises(td.PlanFailed) as caught:
        action(*arguments, **options)
    Path(switch).unlink()
    return caught.value.plan


def stopped(action, *arguments, naming=(), **options):
    """The plan of an action that the lab stops, with a message that has all of these words."""
    with pytest.raises(td.PlanFailed) as caught:
        action(*arguments, **options)
    assert all(words in str(caught.value) for words in naming), caught.value
    return caught.value.plan


def undo(lab, plan):
    """Restore what the plan's notices say will undo it."""
    points = dict.fromkeys(
        re.findall(r"To undo this, restore (.+?)\.$", "\n".join(plan.notices), re.M)
    )
    assert len(points) == 1, plan.notices
    point = next(iter(points)).removeprefix("plan ")
    return lab.restore(int(point) if point.isdecimal() else point)
