from pathlib import Path

import polars as pl
import pytest
from support import Api, appended, fail_if, gated, ids, passing, put

import tabsdata_lab as td
from tabsdata_lab.exceptions import NotFound


@td.transformer(["t", "rates"], appended("log"), trigger_by="t")
def priced(batch, rates):
    fail_if("broken")
    return batch.join(rates, on="id", how="left")


@pytest.fixture
def lab(lab):
    lab.register(passing("pub", "in.csv", "t", "load"))
    lab.register(passing("pub", Api(), "rates", "rates"))
    lab.register(priced)
    put(1)
    lab.trigger("rates", "load")
    put(2)
    return lab


def test_provenance_goes_back_to_the_publishers(lab):
    lab.trigger("load")
    lab.delete("priced")
    lab.vacuum(keep_last=1)
    trace = lab.provenance("log")
    assert trace.select("table", "version", "plan", "function", "inputs", "source").rows() == [
        ("log", 2, 2, "priced", ["t@2", "rates@1", "log@1"], None),
        ("t", 2, 2, "load", [], "in.csv"),
        ("rates", 1, 1, "rates", [], "Api"),
    ]
    assert "batch.join(rates" in trace["code"][0]


def test_provenance_follows_a_restore(lab):
    lab.trigger("load")
    lab.restore(1)
    assert lab.provenance("t").select("version", "restored_from", "function").rows() == [
        (3, 1, None),
        (1, None, "load"),
    ]


def test_debug_gives_a_failed_runs_exact_inputs(lab):
    Path("broken").touch()
    with pytest.raises(td.PlanFailed):
        lab.trigger("load")
    put(3)
    lab.trigger("rates")
    lab.vacuum(keep_last=1)
    inputs = lab.debug()
    assert {name: frame.collect().item() for name, frame in inputs.items()} == {
        "batch": 2,
        "rates": 1,
    }
    lab.cancel(2)
    with pytest.raises(NotFound, match="are gone"):
        lab.debug(2, "priced")


def test_debug_gives_what_a_failed_publishers_source_read(lab):
    lab.register(td.publisher("in.csv", "t", name="load")(lambda raw: raw.select("typo")))
    with pytest.raises(td.PlanFailed):
        lab.trigger("load")
    Path("in.csv").unlink()
    assert lab.debug()["raw"].collect().item() == 2


def test_code_versions_diff(lab):
    def times(factor, **options):
        return td.transformer("t", "x", name="f", **options)(lambda t: t.select(pl.all() * factor))

    for function in (times(2), times(3), times(3, retries=1), gated("t", "x", "f")):
        lab.register(function)
    assert "a value that it uses" in lab.diff_code("f", 1, 2)
    assert "+# retries: 1" in lab.diff_code("f", 2, 3)
    assert "+def body(frame):" in lab.diff_code("f")
    assert "pl.all() * factor" in lab.code("f", 1)


def test_an_export_registers_in_another_lab(lab):
    Path("pipeline.py").write_text(lab.export())
    with td.Lab("other") as other:
        assert len(other.register("pipeline.py")) == 3
        other.trigger("rates", "load")
        assert ids(other, "log") == [2]


def test_the_graph_around_a_name(lab):
    lab.register(passing("tr", "rates", "aside", "aside"))
    lab.register(passing("tr", "unwritten", "y", "waiting"))
    around = lab.graph("t")
    assert [function["function"] for function in around["functions"]] == ["load", "priced"]
    edges = {(edge["function"], edge["table"]): edge["kind"] for edge in lab.graph()["edges"]}
    assert (edges["priced", "t"], edges["priced", "rates"]) == ("triggers", "reads")
    tables = {table["table"]: table["status"] for table in lab.graph()["tables"]}
    assert (tables["t"], tables["aside"], tables["unwritten"]) == ("fresh", "stale", "missing")
