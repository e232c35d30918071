from pathlib import Path

import pytest

import tabsdata_lab as td


def test_a_file_goes_in_and_comes_out(lab):
    Path("in.csv").write_text("Stock list\n\nzip;kg\n00731;1,5\n")

    @td.publisher(td.LocalFileSource("in.csv"), "stock")
    def load(stock):
        return stock

    @td.subscriber("stock", td.LocalFileDestination("out/stock.csv"))
    def export(stock):
        return stock

    lab.register(load)
    lab.register(export)
    plan = lab.trigger("load")
    assert Path("out/stock.csv").read_text() == "zip,kg\n00731,1.5\n"
    assert any("skipped as a title" in notice for notice in plan.notices)


def test_an_append_table_gets_each_file_once(lab):
    @td.publisher(td.LocalFileSource("*.csv"), td.Table("sales", mode="append"))
    def load(days):
        return td.concat(days) if days else None

    lab.register(load)
    for name, content in {"a": "n\n1\n", "b": "n\n1\n", "c": "n\n", "d": "n\n2\n"}.items():
        Path(f"{name}.csv").write_text(content)
        lab.trigger("load")
        lab.trigger("load")
    assert lab.read("sales").collect()["n"].to_list() == [1, 1, 2]

    Path("a.csv").write_text("n\n5\n")
    with pytest.raises(td.PlanFailed, match=r"'a\.csv' changed after loading"):
        lab.trigger("load")
    lab.trigger("load", reset=True)
    assert sorted(lab.read("sales").collect()["n"]) == [1, 2, 5]
