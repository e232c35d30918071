"""Two tables that go through the same states: one by snapshots, and one by merges that patch it."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from history.snapshots import ROWS, assert_same, publish, register, table_of, updated

import tabsdata_lab as td

TABLES = ("snapshots", "merged")


@cache
def state(salt):
    """Every third merge changes enough for the table to be written again."""
    return (
        updated(state(salt - 1), salt, 20 if salt % 3 == 0 else 600)
        if salt
        else table_of(range(ROWS))
    )


def build(lab):
    register(lab, "snapshots")
    register(lab, "merged", mode="merge", key="id")
    for table in TABLES:
        publish(lab, state(0), table=table)
    Path("acknowledged").touch()
    Path("steps").write_text("nothing ")
    return lab


def last_salt(frame):
    return frame.select("salt").max().collect().item()


def take_a_step(lab, dice):
    (step,) = dice.choices([*TABLES, "pack", "restore"], [3, 3, 4, 1])
    steps = os.open("steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(steps, f"{step} ".encode())
    os.close(steps)
    if step == "pack":
        lab.vacuum(keep_last=dice.choice([None, 5]))
    elif step == "restore":
        with suppress(td.exceptions.NotFound):
            lab.restore("snapshots@HEAD~2")
    else:
        salt = last_salt(lab.read(step)) + 1
        rows = state(salt).filter(salt=salt) if step == "merged" else state(salt)
        with suppress(td.PlanFailed):  # its worker was killed
            plan = publish(lab, rows, table=step)
            with Path("acknowledged").open("a") as file:
                file.write(f"{plan.id}\n")


def check(lab):
    lab.verify()
    committed = lab.plans().filter(status="committed")["plan"]
    assert set(map(int, Path("acknowledged").read_text().split())) <= set(committed)
    for table in TABLES:
        for number in lab.versions(table).filter(removed=False)["version"]:
            frame = lab.read(f"{table}@{number}")
            assert_same(frame, state(last_salt(frame)))
