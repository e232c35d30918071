"""`:name` in a source's query, for a parameter of its function."""

from datetime import date
from decimal import Decimal

import polars as pl
import pytest
from support import appended, ids, passing

import tabsdata_lab as td
from tabsdata_lab.exceptions import SourceConfigurationError

BY_REGION = "SELECT id FROM t WHERE region = :region"


@pytest.fixture
def shop(sqlite):
    sqlite.sql("CREATE TABLE t (id integer, region text)")
    sqlite.sql("INSERT INTO t VALUES (1, 'south'), (5000, 'north')")
    return sqlite


def test_values_are_bound_with_their_types(db):
    text = "'; DROP TABLE t; -- :day %s ? \\"
    db.sql("CREATE TABLE t (id integer, day date, price decimal(9, 2))")
    db.sql("INSERT INTO t VALUES (1, '2026-03-01', 1.5), (2, '2026-03-02', 1.5)")
    query = "SELECT id, :text AS note FROM t WHERE day = :day AND id < :n AND price < :price"
    params = {"text": text, "day": date(2026, 3, 2), "n": 10, "price": Decimal("10.5")}
    [frame] = db.run(db.Source(db.url, query), params=params)
    assert frame.collect().rows() == [(2, text)]


def with_cursor(shop, query=BY_REGION, **options):
    source = td.SQLiteSource(shop.url, query, cursor="id")
    return passing("pub", source, appended("out"), "load", **options)


def with_saved_values(shop):
    source = td.SQLiteSource(shop.url, f"{BY_REGION} AND id > :last", initial_values={"last": 0})

    @td.publisher(source, appended("out"))
    def load(new, region="north"):
        if new is None:
            return None, "SAME"
        return new, {"last": new.select(pl.max("id")).collect().item()}

    return load


@pytest.mark.parametrize("has_cursor", [True, False])
def test_each_value_keeps_its_own_position(lab, shop, has_cursor):
    params = {"region": "north"}
    lab.register(with_cursor(shop, params=params) if has_cursor else with_saved_values(shop))
    lab.trigger("load")
    lab.trigger("load", params={"region": "south"})
    shop.sql("INSERT INTO t VALUES (2, 'south'), (5001, 'north')")
    for region in ("south", "north", "south", "north"):
        lab.trigger("load", params={"region": region})
    assert sorted(ids(lab, "out")) == [1, 2, 5000, 5001]


def test_a_query_that_gains_a_parameter_keeps_its_position(lab, shop):
    lab.register(with_cursor(shop, BY_REGION.replace(":region", "'north'")))
    lab.trigger("load")
    shop.sql("INSERT INTO t VALUES (5001, 'north')")
    lab.register(with_cursor(shop, params={"region": "north"}))
    lab.trigger("load")
    assert ids(lab, "out") == [5000, 5001]


def test_a_parameter_is_never_state(lab, shop):
    source = td.SQLiteSource(shop.url, f"{BY_REGION} AND id > :last", initial_values={"last": 0})
    with pytest.raises(SourceConfigurationError, match="last is both in"):
        lab.register(td.publisher(source, "out", "load")(lambda new, last=1: (new, "SAME")))
    with pytest.raises(SourceConfigurationError, match=r"td\.Tick is new in every run"):
        lab.register(with_cursor(shop, params={"region": td.Tick()}))
    state = {"last": 1, "region": "south"}
    lab.register(td.publisher(source, "out", "load")(lambda new, region="north": (new, state)))
    with pytest.raises(td.PlanFailed, match="returned region in its state"):
        lab.trigger("load")
