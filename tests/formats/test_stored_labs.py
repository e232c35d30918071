"""Each stored lab was written by `write_fixture.py` in its day, and stays as it is."""

import shutil
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from formats.write_fixture import KEY, add_order

import tabsdata_lab as td
from tabsdata_lab.storage.schema import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def lab(request, monkeypatch):
    monkeypatch.setenv("TDLAB_KEY", KEY)
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"))
    with td.Lab() as lab:
        yield lab


def rows(lab, ref):
    return lab.read(ref).collect().rows()


def test_it_opens_whole(lab):
    assert lab.verify().versions == 9
    assert rows(lab, "orders") == [(1, 10), (2, 20)]
    assert rows(lab, "stock") == [(0, 10), (1, 1), (2, 2)]
    assert rows(lab, "kinds") == [
        (datetime(2020, 1, 2, 3, tzinfo=UTC), Decimal("1.50"), [{"n": 1}])
    ]
    assert lab.sql("SELECT total FROM total@first").item() == 20
    assert lab.provenance("total")["function"].to_list() == ["total", "fees", "load"]
    assert "def doubled(column)" in lab.code("fees")
    assert lab.plan(1).logs("fees") == "charging\n"
    assert lab.plans()["status"].to_list() == ["committed"] * 3 + ["failed"]
    assert lab.schedules()["function"].to_list() == ["count"]
    assert td.Connection("shop").resolve().password == "made up"
    assert "reader" in str(lab.users.list())
    lab.restore("first")
    assert rows(lab, "fees") == [(1, 20)]


def test_its_functions_go_on_from_where_they_were_on_the_same_python(lab):
    if Path("python").read_text() != "{}.{}".format(*sys.version_info):
        with pytest.raises(td.PlanFailed, match=r"saved by Python.*Register the function again"):
            lab.trigger("count")
        return
    lab.recover()
    add_order(4)
    lab.trigger("load", "count")
    assert rows(lab, "fees") == [(1, 20), (2, 40), (3, 60), (4, 80)]
    assert rows(lab, "stock") == [(0, 15), (1, 1), (2, 2), (3, 3)]
    assert Path("out/total.csv").read_text() == "total\n200\n"
