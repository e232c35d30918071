"""A pipeline in which a batch that is lost, doubled or partly committed shows."""

from contextlib import suppress
from pathlib import Path

import polars as pl
from support import appended, ids, passing, staged_files

import tabsdata_lab as td


class Counter(td.SourcePlugin):
    def stream(self, working_dir):
        self.initial_values = {"id": self.initial_values.get("id", 0) + 1}
        return [pl.DataFrame([self.initial_values])]


def build(lab):
    lab.register(passing("pub", Counter(), "t", "load"))
    lab.register(passing("tr", "t", appended("log"), "keep"))
    lab.register(td.sql_transformer("SELECT count(*) AS id FROM log", "size"))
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
