"""Each stored lab was written by `write_fixture.py` in its day, and stays as it is."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from formats.write_fixture import KEY, add_order, new_fixture
from polars.testing import assert_frame_equal

import tabsdata_lab as td
from tabsdata_lab.storage.schema import FORMAT_VERSION

# Add a format's labs when it is released. Never change a line.
RELEASED = {
    "format-1.zip": "bdd52d3df3c0781b253696533c47f7dac72269b1a4dce8810f1b7ea8452ac117",
    "format-1-awkward.zip": "0086ff3b7f727c62ba70586aca258917b1da882f46a12f93d6247ba031301d07",
    "format-1-awkward-more.zip": "0df85da4f079679006420d6bf31629b58e86ca6905a10d6f0257818930dba8a1",
    "format-1-busy.zip": "2785cf884fde6e7dabdfff683deff5fabf44b332434aa90a598fca29e09ebadf",
    "format-1-busy-backup.zip": "9608a37931d52c3c888c76ba121e905ee931a7182109696252afab335b3ec26d",
    "format-1-busy-postgres.zip": "e44ff139914b639cae6b67e1cba0e83f30a0fd837e0f169429479fa6296ed974",
    "format-1-histories.zip": "dd7845ce3fe6de9373f802a551ca8c35d88d34931df37152dbe3ac5a8c642185",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_lab_is_never_rewritten(name):
    assert hashlib.sha256(Path(__file__).with_name(name).read_bytes()).hexdigest() == RELEASED[name]


def test_the_writers_refuse_to_overwrite_a_lab():
    with pytest.raises(SystemExit, match="exists"):
        new_fixture()


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def stored(request):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"))


@pytest.fixture
def lab(stored, monkeypatch):
    monkeypatch.setenv("TDLAB_KEY", KEY)
    with td.Lab() as lab:
        yield lab


def rows(lab, ref):
    return lab.read(ref).collect().rows()


def test_every_version_reads_exactly(lab):
    moment = datetime(2020, 1, 2, 3, tzinfo=UTC)
    tables = {
        "orders": [{"id": [1], "amount": [10]}, {"id": [1, 2], "amount": [10, 20]}],
        "fees": [{"id": [1], "fee": [20]}, {"id": [1, 2], "fee": [20, 40]}],
        "total": [{"total": [20]}, {"total": [20 + 40]}],
        "stock": [{"id": [0, 1], "level": [5, 1]}, {"id": [0, 1, 2], "level": [10, 1, 2]}],
        "kinds": [{"at": [moment], "price": [Decimal("1.50")], "parts": [[{"n": 1}]]}],
    }
    assert sorted(lab.tables()["table"]) == sorted(tables)
    for table, versions in tables.items():
        for stored, expected in zip(lab.read(f"{table}@1..HEAD"), versions, strict=True):
            assert_frame_equal(stored.collect(), pl.DataFrame(expected), check_exact=True)


def test_its_data_reads_without_this_package(stored):
    with closing(sqlite3.connect(".tdlab/catalog.db")) as catalog:
        query = "SELECT parts FROM versions WHERE \"table\" = 'main/total' ORDER BY number DESC"
        ids = json.loads(catalog.execute(query).fetchone()[0])
        digests = dict(catalog.execute("SELECT id, digest FROM parts"))
    assert pl.read_parquet([f".tdlab/parts/{digests[id]}.parquet" for id in ids]).item() == 60


def test_it_opens_whole(lab):
    assert lab.verify().versions == 9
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


def test_its_functions_go_on_from_where_they_were(lab):
    lab.recover()
    add_order(4)
    lab.trigger("load", "count")
    assert rows(lab, "fees") == [(1, 20), (2, 40), (3, 60), (4, 80)]
    assert rows(lab, "stock") == [(0, 15), (1, 1), (2, 2), (3, 3)]
    assert Path("out/total.csv").read_text() == "total\n200\n"
