"""Kill coordinators and workers at random moments. Set TDLAB_KILLS for a longer run."""

import os
import random
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import polars as pl
import psutil
import pytest
from support import appended, ids, passing, python, staged_files, wait_for

import tabsdata_lab as td

KILLS = int(os.environ.get("TDLAB_KILLS", "8"))
SEED = int(os.environ.get("TDLAB_KILL_SEED", "1"))

WRITER = """
    import os, random, sys
    import tabsdata_lab as td

    lab, dice = td.Lab(), random.Random(sys.argv[1])
    acknowledged = os.open("acknowledged", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    first = True
    while not os.path.exists("stop"):
        try:
            roll = 0 if first else dice.random()
            if roll < 0.6:
                plan = lab.trigger("load")
            elif roll < 0.7:
                plan = lab.preview("load").commit()
            elif roll < 0.8:
                plan = lab.restore(lab.versions("t")["plan"][-2])
            else:
                lab.vacuum(keep_last=3)
                continue
            os.write(acknowledged, b"%d\\n" % plan.id)
        except (td.PlanFailed, td.exceptions.Conflict, td.exceptions.NotFound):
            pass
        if first:
            first = print("ready", flush=True)
"""


class Counter(td.SourcePlugin):
    def stream(self, working_dir):
        self.initial_values = {"id": self.initial_values.get("id", 0) + 1}
        return [pl.DataFrame([self.initial_values])]


@pytest.fixture
def lab(lab):
    lab.register(passing("pub", Counter(), "t", "load"))
    lab.register(passing("tr", "t", appended("log"), "keep"))
    lab.register(td.transformer("log", "size", name="size")(lambda log: log.select(id=pl.len())))
    lab.register(passing("tr", "main/log@NEW", appended("mirror"), "mirror"), collection="b")
    lab.trigger("load")
    lab.trigger("load")
    return lab


def check_whole(lab):
    """One query sees one state, in which the three tables of a transaction agree."""
    with suppress(td.exceptions.NotFound, td.exceptions.StorageError):  # a vacuum overtook it
        last, size, log = lab.sql("SELECT (FROM t), (FROM size), (SELECT list(id) FROM log)").row(0)
        assert (size, sorted(log)) == (last, list(range(1, last + 1)))


def check_settled(lab):
    lab.verify()
    plans = lab.plans()
    committed = set(plans.filter(status="committed")["plan"])
    assert {int(line) for line in Path("acknowledged").read_text().split()} <= committed
    assert "running" not in plans["status"]
    (last,) = ids(lab, "t")
    assert (ids(lab, "log"), ids(lab, "size")) == (list(range(1, last + 1)), [last])
    mirror = ids(lab, "mirror")
    assert mirror == list(range(1, len(mirror) + 1))


def check_catches_up(lab):
    lab.trigger("load")
    lab.vacuum()
    assert ids(lab, "mirror") == ids(lab, "log")
    assert staged_files(lab) == []


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.timeout(180 + 10 * KILLS)
def test_a_kill_at_any_moment_loses_and_doubles_nothing(lab):
    dice = random.Random(SEED)
    for kill in range(KILLS):
        with python(WRITER, f"{SEED}-{kill}", stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline() == "ready\n"
            time.sleep(dice.uniform(0, 0.15))
            workers = psutil.Process(writer.pid).children()
            if dice.random() < 0.3:
                dice.choice(workers).kill()
                time.sleep(dice.uniform(0, 0.1))
                workers = psutil.Process(writer.pid).children()
            assert writer.poll() is None
            writer.kill()
        wait_for(lambda workers=workers: not any(map(alive, workers)), 20)
        with td.Lab(lab.path) as reopened:
            check_settled(reopened)
            if dice.random() < 0.3:
                check_catches_up(reopened)
    check_catches_up(lab)


def test_four_writers_beside_a_reader(lab):
    with ExitStack() as stack:
        writers = [stack.enter_context(python(WRITER, n, stdout=subprocess.PIPE)) for n in range(4)]
        try:
            while lab.plans().height < 80:
                assert [writer.poll() for writer in writers] == [None] * 4
                check_whole(lab)
        finally:
            Path("stop").touch()
    assert [writer.returncode for writer in writers] == [0] * 4
    check_settled(lab)
    check_catches_up(lab)


def test_a_disk_that_takes_no_more_fails_the_plan_and_changes_nothing(lab):
    """A limit on file size makes writes fail as a full disk does, at each size in turn."""
    pytest.importorskip("resource")
    code = """
        import resource, signal, sys
        import tabsdata_lab as td

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        lab = td.Lab()
        for limit in range(100, 400_000, 12_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                print(lab.trigger("load").id)
            except td.TabsdataError as error:
                assert "fault of its own" not in str(error), error
                print("refused", file=sys.stderr)
    """
    lab.close()
    with python(code, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        acknowledged, refusals = writer.communicate()
    assert (writer.returncode, "refused" in refusals) == (0, True), refusals
    Path("acknowledged").write_text(acknowledged)
    check_settled(lab)
    check_catches_up(lab)
