"""Small labs of format 1, each with a history that the migration must make sense of.

The release of format 1 wrote them, with this file on its path: `python history_labs.py TARGET.zip`.
"""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing, suppress
from pathlib import Path

import tabsdata_lab as td

KEY = "the key of the stored labs, which protects nothing"

PRELUDE = """
import pathlib

import polars as pl
import tabsdata_lab as td


def check(name):
    if pathlib.Path(f"{name}.fails").exists():
        raise RuntimeError("broken")


def append(table):
    return td.Table(table, mode="append")


def database(table, mode="append", **options):
    return td.SQLiteDestination("out.db", table, if_table_exists=mode, **options)


class Unacknowledged(td.SQLiteDestination):
    def trigger_output(self, working_dir, *results):
        super().trigger_output(working_dir, *results)
        check("answer")
"""
MERGED = 'td.Table("merged", mode="merge", key="day")'


def register(lab, name, declaration, result="x", parameters="x", collection="main"):
    code = f"@td.{declaration}\ndef {name}({parameters}):\n    check({name!r})\n    return {result}"
    Path("code.py").write_text(f"{PRELUDE}\n{code}\n")
    return lab.register("code.py", collection, replace=True)[0].status


def execute(database, sql):
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def write(path, *days):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(["day", *map(str, days), ""]))


def load(lab, *days, path="today.csv", publisher="load"):
    for day in days:
        write(path.format(day), day)
        plan = lab.trigger(publisher)
    return plan


def load_files(lab, *days):
    return load(lab, *days, path="in/{}.csv")


def failing(lab, name, action, *days):
    """Returns the number of the plan."""
    Path(f"{name}.fails").touch()
    with suppress(td.PlanFailed):
        action(lab, *days)
    Path(f"{name}.fails").unlink()
    return lab.plans()["plan"][-1]


def daily(lab, collection="main"):
    register(lab, "load", 'publisher("today.csv", "today")')
    register(lab, "clean", 'transformer("today", "cleaned")')
    register(lab, "keep", 'transformer("main/cleaned", append("days"))', collection=collection)
    register(lab, "send", 'subscriber("cleaned", database("sent"))')


def files(lab):
    register(lab, "load", 'publisher("in/*.csv", append("raw"))', "td.concat(x)")


def late(lab):
    daily(lab)
    load(lab, 1)
    plan = failing(lab, "clean", load, 2)
    load(lab, 3)
    lab.tag("before")
    lab.recover(plan)


def held(lab):
    daily(lab)
    register(lab, "merge", f'transformer("cleaned", {MERGED})')
    load(lab, 1)
    failing(lab, "clean", load, 2)
    load(lab, 3)


def backlog(lab):
    files(lab)
    load_files(lab, 1, 2, 3)
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    register(lab, "clean", 'transformer("raw@NEW", "cleaned")')
    register(lab, "gather", 'transformer("cleaned", append("gathered"))')
    register(lab, "send", 'subscriber("raw@NEW", Unacknowledged("out.db", "sent"))')
    lab.trigger("keep", "clean")
    failing(lab, "answer", lambda lab: lab.trigger("send"))


def second_feed(lab):
    files(lab)
    register(lab, "other", 'publisher("other/*.csv", append("others"))', "td.concat(x)")
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    load(lab, 1, path="other/{}.csv", publisher="other")
    load_files(lab, 2)
    load(lab, 3, path="other/{}.csv", publisher="other")
    both = 'transformer(["raw@NEW", "others@NEW"], append("days"), trigger_by=["raw", "others"])'
    register(lab, "keep", both, "td.concat([x, y])", "x, y")
    lab.refresh()


def canceled(lab):
    daily(lab, "apart")
    load(lab, 1)
    lab.cancel(failing(lab, "keep", load, 2))
    lab.tag("canceled")
    load(lab, 3)
    lab.cancel(failing(lab, "send", load, 4))


def canceled_new(lab):
    files(lab)
    register(lab, "send", 'subscriber("raw@NEW", database("sent"))')
    load_files(lab, 1)
    lab.cancel(failing(lab, "send", load_files, 2))


def never_ran(lab):
    daily(lab, "apart")
    lab.delete("keep")
    load(lab, 1)
    register(lab, "keep", 'transformer("main/cleaned", append("days"))', collection="apart")
    failing(lab, "keep", load, 2)
    failing(lab, "keep", load, 3)


def restored(lab):
    files(lab)
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    load_files(lab, 1)
    lab.tag("one")
    load_files(lab, 2, 3)
    lab.tag("three")
    lab.restore("one")
    Path("in/2.csv").unlink()
    lab.trigger("load")
    register(lab, "renamed", 'transformer("raw@NEW", append("days"))')
    lab.refresh()
    lab.tag("renamed")
    Path("in/1.csv").unlink()
    lab.trigger("load", reset=True)
    load_files(lab, 4)
    lab.vacuum(keep_last=1)


def began_to_append(lab):
    register(lab, "load", 'publisher("in/*.csv", "raw")', "td.concat(x)")
    load_files(lab, 1, 2)
    files(lab)
    load_files(lab, 3)


def taken_over(lab):
    files(lab)
    register(lab, "keep", 'transformer("raw@NEW", [append("days"), append("copies")])', "x, x")
    first = load_files(lab, 1)
    load_files(lab, 2)
    register(lab, "copy", 'transformer("raw@NEW", append("copies"))')
    load_files(lab, 3)
    lab.restore(first, ["copies"])


def dropped(lab):
    files(lab)
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    register(lab, "send", 'subscriber("raw@NEW", database("sent"))')
    load_files(lab, 1, 2)
    lab.delete("keep")
    lab.delete("send")
    lab.drop("days")
    load_files(lab, 3)


def sources(lab):
    execute("in.db", "CREATE TABLE t AS SELECT 1 AS day")
    source = '"in.db", "SELECT * FROM t"'
    register(lab, "query", f'publisher(td.SQLiteSource({source}), append("queried"))')
    register(
        lab, "follow", f'publisher(td.SQLiteSource({source}, cursor="day"), append("followed"))'
    )
    register(lab, "load", f'publisher("today.csv", {MERGED})')
    register(lab, "upsert", 'subscriber("merged", database("sent", "merge", key="day"))')
    register(lab, "by_hand", 'transformer("merged", append("kept"), trigger_by=None)')
    register(lab, "copy", 'publisher("today.csv", "snapshot")')
    register(lab, "mail", 'subscriber("snapshot", database("mailed"), trigger_by=None)')
    load(lab, 1, 2)
    lab.trigger("copy", "query", "follow", "by_hand", "mail")


def whole_table(lab):
    files(lab)
    register(lab, "clean", 'transformer("raw", "cleaned")')
    register(lab, "keep", 'transformer("cleaned", append("days"))')
    load_files(lab, 1, 2)


def whole_folder(lab):
    register(lab, "load", 'publisher("in/*.csv", "raw")', "td.concat(x)")
    register(lab, "keep", 'transformer("raw", append("days"))')
    load_files(lab, 1, 2)


def lookup(lab):
    register(lab, "load", 'publisher("today.csv", "today")')
    register(lab, "look", 'publisher("lookup.csv", "lookup")')
    register(lab, "join", 'transformer(["today", "lookup"], "joined")', parameters="x, y")
    register(lab, "keep", 'transformer("joined", append("days"))')
    load(lab, 1)
    load(lab, 0, path="lookup.csv", publisher="look")


LABS = (
    *(late, held, backlog, second_feed, canceled, canceled_new, never_ran, restored),
    *(began_to_append, taken_over, dropped, sources, whole_table, whole_folder, lookup),
)

if __name__ == "__main__":
    os.environ.update(TDLAB_KEY=KEY, LOGNAME="owner", PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    target = Path(sys.argv[1]).resolve()
    if target.exists():
        raise SystemExit(f"{target.name} exists, and a stored lab is never written again.")
    with tempfile.TemporaryDirectory(prefix="project-") as projects:
        for fill in LABS:
            (project := Path(projects, fill.__name__)).mkdir()
            with chdir(project):
                with td.Lab(project / ".tdlab") as lab:
                    fill(lab)
                Path("code.py").unlink()
        shutil.make_archive(str(target.with_suffix("")), "zip", projects)
