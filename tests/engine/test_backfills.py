"""Parameters in plans, backfills, the plan's clock, and the tables that keep a partition for each value."""

import re
from datetime import date

import polars as pl
import pytest
from support import (
    appended,
    database,
    exported,
    fail_if,
    failing,
    gated,
    held,
    ids,
    load,
    mark,
    marks,
    passing,
    put,
    stopped,
    to_database,
    undo,
    write,
)

import tabsdata_lab as td

BY_DAY = td.Table("h", mode="partition", key="day")
FIRST = date(2026, 3, 1)


def scaled(output="s", default=1, more=0):
    def scale(o, n=default):
        fail_if(f"down{n}")
        mark(n)
        return o.select(pl.col("id") * n + more)

    return td.transformer("o", output)(scale)


@pytest.fixture
def scaling(lab):
    """The parameter is upstream of the table and of the database that accumulate."""
    lab.register(passing("pub", "in.csv", "o", "load"))
    load(lab, 1)
    lab.register(scaled())
    lab.register(gated("s", appended("h"), "keep"))
    lab.register(passing("sub", "s", to_database(), "send"))


def listed(lab, table="h", column="params"):
    return lab.batches(table)[column].to_list()


def test_each_value_is_a_contribution_downstream_too(lab, scaling):
    for n in (2, 3, "2", 1, 3):
        assert lab.trigger("scale", params={"n": n}).notices == []
    assert held(lab, "h") == exported() == [1, 2, 3]
    assert listed(lab)[:2] == listed(lab, "send")[:2] == ["n=2", "n=3"]


@pytest.mark.parametrize("name", ["load", "scale"])
def test_giving_the_default_is_the_same_as_leaving_it_out(lab, scaling, name):
    lab.trigger(name)
    lab.trigger(name, each={"n": [1, 2]})
    assert held(lab, "h") == exported() == [1, 2]


def test_values_with_the_same_rows_are_still_two_contributions(lab, scaling):
    put(0)
    lab.trigger("load", each={"n": [2, 3]})
    assert held(lab, "h") == exported() == [0, 0]


def test_provenance_has_the_values(lab, scaling):
    lab.trigger("scale", params={"n": 2})
    assert dict(lab.provenance("h").select("function", "params").rows())["scale"] == "n=2"


def test_refresh_recover_and_replay_keep_the_values(lab, scaling):
    lab.trigger("scale", params={"n": 10})
    failing("down20", lab.trigger, "scale", params={"n": 20})
    lab.recover()
    lab.register(scaled(more=1))
    lab.refresh()
    assert held(lab, "h") == [10, 21]
    lab.replay("scale")
    assert (held(lab, "h"), listed(lab)) == ([11, 21], ["n=10", "n=20"])


def test_refresh_keeps_the_values_where_nothing_accumulates(lab):
    lab.register(passing("pub", "in.csv", "o", "load"))
    lab.register(scaled())
    load(lab, 1, params={"n": 10})
    lab.register(scaled(more=1))
    lab.refresh()
    assert ids(lab, "s") == [11]


def test_a_changed_default_is_an_edit(lab, scaling):
    lab.trigger("scale")
    load(lab, 2)
    lab.register(scaled(default=10))
    plan = lab.refresh()
    assert held(lab, "h") == [1, 20]
    assert any("1 row went and 1 came" in notice and "replay" in notice for notice in plan.notices)
    lab.replay("scale")
    assert held(lab, "h") == [10, 20]


@pytest.mark.parametrize("method", ["trigger", "preview"])
def test_bad_values_are_refused_and_start_no_plan(lab, scaling, method):
    for options, problem in [
        ({"params": {"m": 1}}, "parameter 'm'"),
        ({"each": {"m": [1]}}, "parameter 'm'"),
        ({"params": {"n": "one"}}, "takes an? int"),
        ({"params": {"n": 1.5}}, "takes an? int"),
        ({"params": {"n": True}}, "takes an? int"),
        ({"params": {"n": None}}, "takes an? int"),
        ({"params": {"n": [1, 2]}}, "list them in each"),
        ({"params": "n=1"}, "params"),
        ({"each": [1, 2]}, "each"),
        ({"each": {"n": [1, "two"]}}, "takes an? int"),
        ({"each": {"n": []}}, "at least one"),
        ({"each": {"n": 1}}, "list"),
        ({"each": {"n": "3..1"}}, "first to the last"),
        ({"each": {"n": "1..1000000"}}, "at most 10,000"),
        ({"each": {"n": range(10**6)}}, "at most 10,000"),
        ({"each": {"n": range(10**20)}}, "values"),
        ({"each": {"n": [1]}, "params": {"n": 1}}, "both"),
    ]:
        with pytest.raises(td.TabsdataError, match=problem):
            getattr(lab, method)("scale", **options)
    assert lab.plans().height == 1


def test_a_backfill_goes_in_the_order_given_and_a_repeat_adds_nothing(lab, scaling):
    plan = lab.trigger("scale", each={"n": [3, 1, 2, 3]})
    assert (ids(lab, "h"), plan.notices, lab.plans().height) == ([3, 1, 2], [], 2)
    assert lab.trigger("scale", each={"n": "1..4"}).notices == []
    assert (ids(lab, "h"), exported()) == ([3, 1, 2, 4], [1, 2, 3, 4])


def test_a_backfill_takes_the_values_of_a_column(lab, scaling):
    lab.trigger("scale", each={"n": pl.Series([1, 2])})
    assert ids(lab, "h") == [1, 2]


@pytest.mark.parametrize("name", ["load", "scale"])
@pytest.mark.parametrize("by", ["recover", "running again"])
def test_a_backfill_that_failed_is_resumed(lab, scaling, name, by):
    failed = failing("down3", lab.trigger, name, each={"n": "1..4"})
    assert (held(lab, "h"), "2 of 4" in failed.error) == ([1, 2], True)
    marks()
    plan = lab.recover() if by == "recover" else lab.trigger(name, each={"n": "1..4"})
    assert ids(lab, "h") == exported() == [1, 2, 3, 4]
    assert (marks().count("keep"), plan.notices, lab.trigger("load").notices) == (2, [], [])


def test_a_backfill_that_failed_goes_on_with_the_newest_batch(lab, scaling):
    failed = failing("down3", lab.trigger, "scale", each={"n": "2..4"})
    load(lab, 100)
    lab.recover(failed)
    assert held(lab, "h") == exported() == [2, 100, 300, 400]


def test_a_backfill_of_several_names_runs_each_combination(lab):
    query = "SELECT $a * 10 + $b + $c AS id"
    lab.register(td.sql_transformer(query, appended("h"), params={"a": 0, "b": 0, "c": 0}))
    for _ in range(2):
        lab.trigger("h", each={"a": [1, 2], "b": [3, 4]}, params={"c": 100})
    assert ids(lab, "h") == [113, 114, 123, 124]
    with pytest.raises(td.TabsdataError, match="at most 10,000"):
        lab.trigger("h", each={"a": range(1000), "b": range(1000)})


def test_a_backfill_with_reset_starts_over_once(lab, scaling):
    lab.trigger("scale", each={"n": [1, 2]})
    plan = lab.trigger("scale", each={"n": [3, 4]}, reset=True)
    assert held(lab, "h") == [3, 4]
    undo(lab, plan)
    assert held(lab, "h") == [1, 2]


def test_a_backfill_with_reset_is_resumed_without_starting_over_again(lab, scaling):
    lab.trigger("scale", each={"n": [1, 2]})
    failing("down4", lab.trigger, "scale", each={"n": [3, 4, 5]}, reset=True)
    lab.recover()
    assert held(lab, "h") == [3, 4, 5]


def test_a_backfill_is_previewed_and_committed(lab, scaling):
    lab.trigger("scale", params={"n": 1})
    preview = lab.preview("scale", each={"n": "1..3"})
    assert (sorted(preview.diffs["h"].added["id"]), held(lab, "h")) == ([2, 3], [1])
    preview.commit()
    assert held(lab, "h") == exported() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["append", "partition"])
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_month_is_backfilled_from_files_and_one_day_is_corrected(lab, mode, is_direct):
    table = BY_DAY if mode == "partition" else appended("h")

    @td.publisher("in/$day.csv", table if is_direct else "o", name="load")
    def read(raw, day=FIRST):
        return raw.with_columns(day=day)

    lab.register(read)
    if not is_direct:
        lab.register(passing("tr", "o", table, "keep"))
    for day in (1, 3):
        put(day, path=f"in/2026-03-0{day}.csv")
    each = {"day": "2026-03-01..2026-03-03"}
    stopped(lab.trigger, "load", each=each, naming=["2026-03-02"])
    put(2, path="in/2026-03-02.csv")
    lab.recover()
    assert (lab.trigger("load", each=each).notices, held(lab, "h")) == ([], [1, 2, 3])
    put(20, path="in/2026-03-02.csv")
    lab.replay("load", [2])
    lab.trigger("load", each=each)
    assert held(lab, "h") == [1, 3, 20]


def test_tick_keeps_a_snapshot_of_each_plan(lab):
    lab.register(passing("pub", "in.csv", "o", "load"))
    query = "SELECT id, $now AS taken FROM o"
    lab.register(td.sql_transformer(query, appended("h"), params={"now": td.Tick()}))
    for moment in ("2026-03-01T09:00Z", "2026-03-01T10:00+01:00", "2026-03-01T10:00Z"):
        load(lab, 1, params={"now": moment})
    assert lab.refresh().runs.is_empty()
    lab.replay("h")
    assert [taken.hour for taken in held(lab, "h", "taken")] == [9, 10]


@pytest.mark.parametrize("default", [td.Today(), td.Tick()], ids=repr)
@pytest.mark.parametrize("name", ["load", "h"])
def test_a_trigger_on_a_later_day_takes_a_snapshot_of_unchanged_data(lab, default, name):
    lab.register(passing("pub", "in.csv", "o", "load"))
    query = "SELECT id, $now AS taken FROM o"
    lab.register(td.sql_transformer(query, appended("h"), params={"now": default}))
    load(lab, 1, params={"now": "2026-03-01"})
    lab.trigger(name)
    assert held(lab, "h") == [1, 1]


@pytest.fixture(params=["publisher", "transformer"])
def days(lab, request):
    """Loads rows into a partition table."""
    is_direct = request.param == "publisher"
    lab.register(passing("pub", "in.csv", BY_DAY if is_direct else "o", "load"))
    if not is_direct:
        lab.register(passing("tr", "o", BY_DAY, "keep"))

    def load_rows(**columns):
        write("in.csv", **columns)
        return lab.trigger("load")

    return load_rows


def test_a_partition_is_replaced_whole_and_the_others_stay(lab, days):
    assert days(day=[1, 1, 2], id=[1, 2, 3]).notices == []
    assert days(day=[3, 3], id=[4, 4]).notices == []
    days(day=[1, 4], id=[5, 6])
    assert (held(lab, "h"), held(lab, "h@1")) == ([3, 4, 4, 5, 6], [1, 2, 3])


def test_a_diff_of_partitions_goes_by_whole_rows(lab, days):
    days(day=[1, 1, 2], id=[1, 2, 3])
    days(day=[1, 4], id=[5, 6])
    diff = lab.diff("h@HEAD^", "h")
    assert (sorted(diff.removed["id"]), sorted(diff.added["id"])) == ([1, 2], [5, 6])


def test_a_null_partition_is_refused(lab, days):
    days(day=[1], id=[1])
    stopped(days, day=[None, 2], id=[2, 3], naming=["day", "null"])
    assert held(lab, "h") == [1]


def test_a_partition_may_bring_a_new_column(lab, days):
    days(day=[1, 2], id=[1, 2])
    days(day=[2], id=[3], note=["x"])
    assert sorted(lab.read("h").collect().rows()) == [(1, 1, None), (2, 3, "x")]


def test_retracting_a_partition_brings_back_the_one_that_it_replaced(lab, days):
    for day, id in [(1, 1), (2, 2), (1, 3), (3, 4)]:
        days(day=[day, day], id=[id, id])
    lab.retract("h", 1)
    assert held(lab, "h") == [2, 2, 3, 3, 4, 4]
    days(day=[2], id=[5])
    days(day=[4], id=[6])
    lab.retract("h", 5)
    assert held(lab, "h") == [2, 2, 3, 3, 4, 4, 6]


def test_a_partition_table_needs_a_key():
    with pytest.raises(td.TabsdataError, match="key"):
        td.Table("h", mode="partition")


def test_a_preview_shows_the_partitions_that_would_change(lab, days):
    days(day=[1, 1, 2], id=[1, 2, 3])
    write("in.csv", day=[1], id=[4])
    diff = lab.preview("load").diffs["h"]
    assert (sorted(diff.removed["id"]), diff.added["id"].to_list()) == ([1, 2], [4])


def test_a_partition_that_replaces_rows_says_how_many(lab, days):
    days(day=[1, 1, 2], id=[1, 2, 3])
    plan = days(day=[1], id=[4])
    assert held(lab, "h") == [3, 4]
    assert re.search(r"\b2 rows", repr(plan).replace("(2 rows)", ""))


def test_a_late_partition_does_not_replace_a_newer_one(lab):
    lab.register(passing("pub", "in.csv", "o", "load"))
    lab.register(gated("o", BY_DAY, "keep"))
    write("in.csv", day=[1, 2], id=[1, 2])
    failed = failing("keep", lab.trigger, "load")
    write("in.csv", day=[2, 2], id=[3, 4])
    lab.trigger("load")
    lab.recover(failed)
    assert held(lab, "h") == [1, 3, 4]


@pytest.mark.parametrize("table", [BY_DAY, appended("h")], ids=["partition", "append"])
def test_todays_snapshot_of_changed_data(lab, table):
    lab.register(passing("pub", "in.csv", "o", "load"))
    lab.register(
        td.sql_transformer("SELECT id, $day AS day FROM o", table, params={"day": td.Today()})
    )
    for day, id in [(1, 1), (2, 1), (2, 2), (3, 1)]:
        load(lab, id, params={"day": date(2026, 3, day)})
    assert ids(lab, "h") == ([1, 2, 1] if table is BY_DAY else [1, 1, 2, 1])


def test_an_empty_day_of_a_backfill_is_no_error(lab):
    database("CREATE TABLE t (id integer)", "INSERT INTO t VALUES (1), (4)")
    source = td.SQLiteSource("out.db", "SELECT id FROM t WHERE id = :day")
    lab.register(passing("pub", source, "o", "load", params={"day": 0}))
    lab.register(passing("tr", "o", appended("h"), "keep"))
    for _ in range(2):
        assert (lab.trigger("load", each={"day": "1..4"}).notices, ids(lab, "h")) == ([], [1, 4])
    database("INSERT INTO t VALUES (2)")
    lab.trigger("load", each={"day": "1..4"})
    assert held(lab, "h") == [1, 2, 4]


def test_a_backfill_of_a_corrected_file_does_not_keep_both(lab):
    lab.register(passing("pub", "$day.csv", appended("h"), "load", params={"day": 0}))
    put(1, 2, path="1.csv")
    lab.trigger("load", each={"day": [1]})
    put(1, 20, path="1.csv")
    with pytest.raises(td.PlanFailed, match=r"replay it with batches=\[1\]"):
        lab.trigger("load", each={"day": [1]})
    lab.replay("load", [1])
    assert held(lab, "h") == [1, 20]
