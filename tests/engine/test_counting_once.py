"""Ordinary wiring and ordinary days, in which a batch could be doubled or lost."""

import gzip
import re
from datetime import UTC, datetime
from pathlib import Path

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
    passing,
    put,
    reasons,
    statuses,
    stopped,
    to_database,
    write,
)

import tabsdata_lab as td
from tabsdata_lab.exceptions import RegistrationError

MERGED = td.Table("h", mode="merge", key="id")


class Pipeline:
    """Ends in the accumulator `keep`, and is set up in one of the ways that people do it."""

    def __init__(self, lab, kind, style):
        self.lab, self.kind, self.style = lab, kind, style
        self.collection = "other" if style == "apart" else "main"

    def table(self, name):
        return f"main/{name}" if self.style == "apart" else name

    def keep(self, input, mode="append", name="keep", trigger_by=None):
        input = self.table(input)
        options = {"name": name} | ({"trigger_by": self.table(trigger_by)} if trigger_by else {})
        if self.kind == "database":
            return passing("sub", input, to_database(mode), **options)
        table = td.Table("h", mode=mode, key="id" if mode == "merge" else None)
        if self.kind == "sql":
            return td.sql_transformer(f"FROM {input}", table, **options)
        if self.kind == "python":
            return passing("tr", input, table, **options)

        def body(new, old):
            if old is not None and mode == "merge":
                old = old.join(new, on="id", how="anti")
            return new if old is None or mode == "replace" else td.concat([old, new])

        return td.transformer([input, "h"], "h", **options)(body)

    def register(self, *functions, **options):
        for function in functions[:: -1 if self.style == "backwards" else 1]:
            is_last = function.name.startswith("keep")
            self.lab.register(function, self.collection if is_last else "main", **options)
            if self.style == "cells":
                self.lab.trigger(function.name)

    def start(self, *functions):
        self.register(*functions)
        for function in functions:
            if function.name.startswith(("load", "prices")) and self.style != "cells":
                self.lab.trigger(function.name)

    def refuses(self, message, *functions):
        """Registered before its inputs, it is named when they come, and its first run stops."""
        if self.style != "backwards":
            with pytest.raises(RegistrationError, match=message):
                self.register(*functions)
            return
        notices = [self.lab.register(function).notices for function in reversed(functions)]
        assert re.search(message, str(notices))
        with pytest.raises(td.PlanFailed, match=message):
            self.lab.trigger(*(function.name for function in functions))

    def held(self, column="id"):
        return exported("h", column) if self.kind == "database" else held(self.lab, "h", column)


PLAIN = ["python cells", "sql backwards", "python apart", "database cells", "database backwards"]
not_reading_itself = pytest.mark.parametrize("line", PLAIN, indirect=True)
into_tables = pytest.mark.parametrize("line", [*PLAIN[:3], "concat forwards"], indirect=True)


@pytest.fixture(params=[*PLAIN, "concat forwards"])
def line(lab, request):
    put(1)
    return Pipeline(lab, *request.param.split())


def daily(table="o"):
    return passing("pub", "in.csv", table, "load")


def joined(line, input="o"):
    if line.kind == "sql":
        return td.sql_transformer(f"FROM {input} JOIN prices USING (id)", "priced")
    join = td.transformer([input, "prices"], "priced", name="priced")
    return join(lambda rows, prices: rows.join(prices, on="id"))


def set_prices(price):
    write("prices.csv", id=[1, 2, 3], price=[price] * 3)


def from_shop(query="t", table="o", name="load", path="shop.db", **options):
    return passing("pub", td.SQLiteSource(path, query, **options), table, name)


def shop(*ids, path="shop.db"):
    inserts = [f"INSERT INTO t VALUES ({id})" for id in ids]
    database("CREATE TABLE IF NOT EXISTS t (id integer)", *inserts, path=path)


def test_a_failed_day_is_recovered_after_the_next_has_committed(lab, line):
    line.start(daily(), gated("o", "clean", "clean"), line.keep("clean"))
    failed = failing("clean", load, lab, 2)
    assert any(f"Recover plan {failed.id}" in notice for notice in load(lab, 3).notices)
    lab.recover(failed)
    assert (line.held(), ids(lab, "o"), ids(lab, "clean")) == ([1, 2, 3], [3], [3])
    assert (load(lab, 3).notices, load(lab, 4).notices, line.held()) == ([], [], [1, 2, 3, 4])


@not_reading_itself
@pytest.mark.parametrize("way_out", ["@NEW", "merge", "replace", "trigger_by"])
def test_appending_all_of_an_append_table_is_refused(lab, line, way_out):
    def positive(input):
        return td.sql_transformer(f"FROM {input} WHERE id > 0", "positive")

    line.refuses(
        "o@NEW.*merge.*replace.*trigger_by=",
        daily(appended("o")),
        positive("o"),
        line.keep("positive"),
    )
    mode = way_out if way_out in ("merge", "replace") else "append"
    keep = line.keep("positive", mode, trigger_by="o" if way_out == "trigger_by" else None)
    line.register(positive("o@NEW" if way_out == "@NEW" else "o"))
    line.register(keep)
    line.start(daily(appended("o")))
    for day in (2, 3):
        load(lab, day)
    assert line.held() == ([1, 1, 1, 2, 2, 3] if way_out == "trigger_by" else [1, 2, 3])


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_a_cleaning_step_put_in_later_counts_nothing_again(lab, line, is_refreshed):
    line.start(daily(appended("o")), line.keep("o@NEW"))
    load(lab, 2)
    line.register(td.sql_transformer("FROM o@NEW WHERE id > 0", "clean"), line.keep("clean"))
    if is_refreshed:
        lab.refresh()
    load(lab, 3)
    assert line.held() == [1, 2, 3]


def test_a_lookup_brings_no_batch_once_the_feed_is_named(lab, line):
    set_prices(10)
    functions = passing("pub", "prices.csv", "prices", "prices"), daily(), joined(line)
    line.refuses("trigger_by=", *functions, line.keep("priced"))
    line.register(line.keep("priced", trigger_by="o"))
    line.start(*functions)
    set_prices(20)
    lab.trigger("prices")
    assert (line.held("price"), held(lab, "priced", "price")) == ([10], [20])
    assert lab.refresh().runs.is_empty()
    load(lab, 2)
    assert line.held("price") == [10, 20]


def test_a_lookup_from_the_same_publisher_brings_no_batch(lab, line):
    set_prices(10)
    both = td.publisher(["in.csv", "prices.csv"], ["o", "prices"], name="load")(lambda a, b: (a, b))
    line.start(both, joined(line), line.keep("priced", trigger_by="o"))
    set_prices(20)
    lab.trigger("load")
    assert (line.held("price"), held(lab, "priced", "price")) == ([10], [20])
    load(lab, 2)
    assert line.held("price") == [10, 20]


def test_a_union_of_two_publishers_needs_new_on_both(lab, line):
    put(2, path="b.csv")
    sources = daily("a"), passing("pub", "b.csv", "b", "load_b")
    union = td.sql_transformer("FROM a UNION ALL FROM b", "united")
    line.refuses("a@NEW and b@NEW", *sources, union, line.keep("united"))
    union = td.sql_transformer("FROM a@NEW UNION ALL FROM b@NEW", "united")
    if line.kind == "python":
        union = td.transformer(["a@NEW", "b@NEW"], "united", name="united")(
            lambda a, b: td.concat([each for each in (a, b) if each is not None])
        )
    line.register(union)
    line.register(line.keep("united"))
    line.start(*sources)
    load(lab, 3)
    put(4, path="b.csv")
    lab.trigger("load_b")
    lab.trigger("load", "load_b")
    assert line.held() == [1, 2, 3, 4]


def test_an_unchanged_query_is_no_new_batch_in_any_order_of_rows(lab, line):
    shop(1, 2)
    line.start(from_shop(), line.keep("o"))
    database("DELETE FROM t", path="shop.db")
    shop(2, 1)
    plan = lab.trigger("load")
    assert (line.held(), plan.notices) == ([1, 2], [])
    assert [why for name, why in reasons(plan).items() if name.endswith("keep")] != [None]


@pytest.mark.parametrize("is_direct", [False, True])
def test_the_same_rows_in_another_file_are_no_new_batch(lab, is_direct):
    put(1, 2)
    put(1, 2, path="moved/in.csv")
    Path("in.csv.gz").write_bytes(gzip.compress(b"id\r\n2\r\n1\r\n"))
    pl.DataFrame({"id": [1, 2]}).write_excel("in.xlsx")
    if not is_direct:
        lab.register(passing("tr", "o", appended("h"), "keep"))
    for path in ("in.csv", "moved/in.csv", "in.csv.gz", "in.xlsx"):
        lab.register(passing("pub", path, appended("h") if is_direct else "o", "load"))
        lab.trigger("load")
        assert held(lab, "h") == [1, 2]
    pl.DataFrame({"id": [1, 2]}).write_excel("in.xlsx", worksheet="saved again")
    lab.trigger("load")
    assert held(lab, "h") == [1, 2]


def test_running_all_again_and_a_double_click_change_nothing(lab, line):
    for _ in range(3):
        line.start(daily(), passing("tr", "o", "clean", "clean"), line.keep("clean"))
    for plan in [lab.trigger("keep", wait=False) for _ in range(2)]:
        assert set(statuses(plan.wait()).values()) == {"skipped"}
    assert line.held() == [1]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_renamed_accumulator_keeps_its_progress(lab, line, is_deleted):
    line.start(daily(), line.keep("o"))
    load(lab, 2)
    renamed = line.keep("o", name="keep_too")
    if is_deleted:
        lab.delete("keep")
    else:
        with pytest.raises(RegistrationError, match="replace=True"):
            line.register(renamed)
    line.register(renamed, replace=not is_deleted)
    lab.trigger("keep_too")
    load(lab, 3)
    assert (line.held(), lab.functions().height) == ([1, 2, 3], 2)


@pytest.mark.parametrize("table", [appended("o"), "o"], ids=["append", "replace"])
@pytest.mark.parametrize("then", ["trigger", "refresh", "wait"])
def test_a_new_destination_starts_from_the_beginning(lab, table, then):
    lab.register(daily(table))
    lab.register(passing("sub", "o@NEW", to_database(table="test"), "send"))
    load(lab, 1)
    load(lab, 2)
    lab.register(passing("sub", "o@NEW", to_database(table="real"), "send"), replace=True)
    if then != "wait":
        lab.trigger("send") if then == "trigger" else lab.refresh()
    load(lab, 3)
    assert (exported("test"), exported("real")) == ([1, 2], [1, 2, 3])
    lab.register(passing("sub", "o@NEW", to_database(table="test"), "send"), replace=True)
    lab.trigger("send")
    assert exported("test") == [1, 2, 3]


@pytest.mark.parametrize(("way_out", "rows"), [("confirm", [5000, 6000]), ("reset", [1, 2, 6000])])
def test_a_cursor_stops_at_another_database(lab, way_out, rows):
    shop(5000)
    shop(1, 2, 6000, path="other.db")
    lab.register(from_shop(table=appended("h"), cursor="id"))
    lab.trigger("load")
    lab.register(from_shop(table=appended("h"), cursor="id", path="other.db"))
    stopped(lab.trigger, "load", naming=["confirm=True", "reset=True"])
    assert held(lab, "h") == [5000]
    lab.trigger("load", **{way_out: True})
    assert (lab.trigger("load").notices, held(lab, "h")) == ([], rows)


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_renamed_and_edited_cursor_publisher_goes_on(lab, is_direct, is_deleted):
    table = appended("h") if is_direct else "o"
    shop(1, 2)
    lab.register(from_shop(table=table, cursor="id"))
    if not is_direct:
        lab.register(passing("tr", "o", appended("h"), "keep"))
    lab.trigger("load")
    if is_deleted:
        lab.delete("load")
    renamed = from_shop("SELECT id FROM t WHERE id > 0", table, "sync", cursor="id")
    lab.register(renamed, replace=not is_deleted)
    lab.trigger("sync")
    shop(3)
    lab.trigger("sync")
    assert held(lab, "h") == [1, 2, 3]


@pytest.mark.parametrize("style", ["forwards", "backwards", "cells"])
def test_a_function_that_reads_its_own_output_through_another(lab, style):
    @td.transformer(["o", "h"], "m", trigger_by="o")
    def add(o, h=None):
        return o if h is None else td.concat([h, o])

    put(1)
    Pipeline(lab, "python", style).start(daily(), add, passing("tr", "m", "h", "keep"))
    load(lab, 2)
    for repeat in (lab.refresh, lab.refresh, lambda: lab.trigger("add"), lambda: load(lab, 2)):
        repeat()
        assert (ids(lab, "m"), ids(lab, "h")) == ([1, 2], [1, 2])
    load(lab, 3)
    assert ids(lab, "h") == [1, 2, 3]


def test_a_late_batch_does_not_overwrite_a_newer_value(lab, line):
    write("in.csv", id=[1], value=[1])
    line.start(daily(), gated("o", "clean", "clean"), line.keep("clean", "merge"))
    write("in.csv", id=[1, 2], value=[2, 20])
    failed = failing("clean", lab.trigger, "load")
    write("in.csv", id=[1], value=[3])
    lab.trigger("load")
    lab.recover(failed)
    assert line.held("value") == [3, 20]


def test_a_late_batch_of_a_merging_publisher_does_not_overwrite_a_newer_value(lab):
    lab.register(td.publisher("in.csv", MERGED, name="load")(lambda raw: fail_if("down") or raw))
    lab.register(passing("sub", "h", to_database("merge"), "send"))
    write("in.csv", id=[1, 2], value=[2, 20])
    failed = failing("down", lab.trigger, "load")
    write("in.csv", id=[1], value=[3])
    lab.trigger("load")
    lab.recover(failed)
    assert held(lab, "h", "value") == exported("h", "value") == [3, 20]


@pytest.mark.parametrize(("way_out", "rows"), [("cancel", [1, 2, 3]), ("confirm", [1, 2, 2, 3])])
def test_recovering_a_day_that_was_corrected_since_stops(lab, line, way_out, rows):
    checked = td.Table("clean", checks={"positive": pl.col("id") > 0})
    line.start(daily(), passing("tr", "o", checked, "clean"), line.keep("clean"))
    failed = stopped(load, lab, 2, -3)
    load(lab, 2, 3)
    line.register(td.transformer("o", checked, "clean")(lambda o: o.filter(pl.col("id") > 0)))
    again = stopped(lab.recover, failed, naming=["cancel plan", "confirm=True"])
    assert line.held() == [1, 2, 3]
    if way_out == "cancel":
        lab.cancel(int(again.error.partition("cancel plan ")[2].split()[0]))
    else:
        lab.recover(confirm=True)
    assert (line.held(), lab.trigger("load").notices) == (rows, [])


def test_a_snapshot_that_reads_the_clock_erases_nothing(lab):
    @td.transformer("o", appended("h"))
    def keep(o):
        return o.with_columns(day=pl.lit(Path("today").read_text()))

    lab.register(daily())
    lab.register(keep)
    for today in ("Friday", "Saturday", "Sunday"):
        Path("today").write_text(today)
        load(lab, 1)
        lab.trigger("keep")
    assert held(lab, "h", "day") == ["Friday"]


@pytest.mark.parametrize("declared_by", ["publisher", "step"])
def test_a_snapshot_with_today_has_every_day_also_of_unchanged_data(lab, line, declared_by):
    def stamp(rows, day=td.Today()):
        return rows.with_columns(day=pl.lit(str(day)))

    if declared_by == "publisher":
        line.start(td.publisher("in.csv", "s", name="load")(stamp), line.keep("s"))
    else:
        line.start(daily(), td.transformer("o", "s")(stamp), line.keep("s"))
    days = [str(datetime.now(UTC).date()), "2999-01-01", "2999-01-02"]
    for day in (days[1], days[1], days[2]):
        assert lab.trigger("load", params={"day": day}).notices == []
    assert line.held("day") == days


@pytest.mark.parametrize(
    "written_by",
    [
        "publisher",
        "sql",
        "downstream",
    ],
)
@pytest.mark.parametrize("way_out", ["each", "replay"])
def test_a_backfill_by_editing_the_day_stops(lab, written_by, way_out):
    def query(day, **options):
        table = "picked" if written_by == "downstream" else MERGED
        if written_by == "publisher":
            source = td.SQLiteSource("shop.db", f"SELECT id FROM t WHERE id = {day}")
            return passing("pub", source, table, "pick", **options)
        text = f"FROM o WHERE id = {day}".replace(":", "$")
        return td.sql_transformer(text, table, name="pick", **options)

    shop(1, 2, 3)
    lab.register(from_shop())
    lab.trigger("load")
    if written_by == "downstream":
        lab.register(passing("tr", "picked", MERGED, "keep"))
    lab.register(query(1))
    lab.trigger("pick")
    lab.register(query(2))
    plan = stopped(lab.trigger, "pick", naming=["each=", "batches=[1]"])
    assert held(lab, "h") == [1]
    if way_out == "replay":
        lab.replay("keep" if "replay keep" in plan.error else "pick", [1])
        assert held(lab, "h") == [2]
    else:
        lab.register(query(":day", params={"day": 1}))
        lab.trigger("pick", each={"day": [2, 3]})
        assert held(lab, "h") == [1, 2, 3]


@into_tables
def test_a_corrected_file_is_replayed_and_an_archived_one_stays(lab, line):
    files = td.publisher("days/*.csv", appended("o"), name="load")(lambda all: td.concat(all))
    put(1, path="days/1.csv")
    line.start(files, line.keep("o@NEW"))
    for day in (2, 3):
        put(day, path=f"days/{day}.csv")
        lab.trigger("load")
    Path("days/1.csv").unlink()
    put(20, 21, path="days/2.csv")
    plan = stopped(lab.trigger, "load", naming=["2.csv", "replay", "[2]"])
    assert "reset" not in plan.error
    lab.replay("load", [2])
    assert held(lab, "o") == line.held() == [1, 3, 20, 21]
    put(4, path="days/4.csv")
    assert (lab.trigger("load").notices, line.held()) == ([], [1, 3, 4, 20, 21])


@pytest.mark.parametrize("line", ["python cells", "sql backwards"], indirect=True)
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_new_price_reaches_earlier_sales_only_by_replay(lab, line, is_direct):
    set_prices(10)
    join = td.sql_transformer("FROM o@NEW JOIN prices USING (id)", appended("h"), name="keep")
    steps = [join] if is_direct else [joined(line, "o@NEW"), line.keep("priced")]
    line.start(passing("pub", "prices.csv", "prices", "prices"), daily(appended("o")), *steps)
    load(lab, 2)
    load(lab, 3)
    set_prices(20)
    lab.trigger("prices")
    lab.refresh()
    assert line.held("price") == [10, 10, 10]
    lab.replay("keep" if is_direct else "priced")
    assert line.held("price") == [20, 20, 20]


@pytest.mark.parametrize("output", ["scored", appended("scored")], ids=["replace", "append"])
@pytest.mark.parametrize("is_sql", [False, True])
def test_a_repeat_sees_the_same_earlier_version(lab, output, is_sql):
    score = td.transformer(["o", "model@HEAD^"], output, name="score", trigger_by="o")(
        lambda o, model: o.head(0) if model is None else model
    )
    if is_sql:
        score = td.sql_transformer("FROM model@HEAD^", output, name="score")
    for function in (daily(), passing("tr", "o", "model", "fit"), score):
        lab.register(function)
    load(lab, 1)
    for _ in range(3):
        load(lab, 2)
        assert ids(lab, "scored") == [1]
    lab.trigger("fit")
    lab.trigger("score")
    assert ids(lab, "scored") == [1]
    load(lab, 3)
    assert ids(lab, "scored")[-1] == 2


@pytest.mark.parametrize(
    ("way_out", "rows"),
    [
        ("replace", [1, 2, 3]),
        ("merge", [1, 2, 3]),
        ("append", [1, 1, 2, 2, 3]),
        ("confirm", [1, 1, 2, 2, 3]),
    ],
)
def test_a_growing_snapshot_stops_at_a_database_where_nobody_chose_to_append(lab, way_out, rows):
    lab.register(daily())
    lab.register(passing("sub", "o", td.SQLiteDestination("out.db", "h"), "send"))
    load(lab, 1, 2)
    stopped(load, lab, 1, 2, 3, naming=["if_table_exists"])
    assert exported() == [1, 2]
    if way_out != "confirm":
        lab.register(passing("sub", "o", to_database(way_out), "send"))
    lab.recover(confirm=way_out == "confirm")
    assert (lab.trigger("load").notices, exported()) == ([], rows)


def test_new_is_no_way_out_for_a_growing_snapshot(lab):
    lab.register(daily())
    lab.register(passing("sub", "o", td.SQLiteDestination("out.db", "h"), "send"))
    load(lab, 1, 2)
    stopped(load, lab, 1, 2, 3)
    lab.register(passing("sub", "o@NEW", td.SQLiteDestination("out.db", "h"), "send"))
    stopped(lab.recover, naming=["confirm=True"])
    assert exported() == [1, 2]


@pytest.mark.parametrize(("way_out", "rows"), [("replay", [2]), ("confirm", [1, 2])])
@pytest.mark.parametrize("is_direct", [False, True])
def test_an_edited_query_with_other_rows_may_be_a_correction_or_a_batch(
    lab, is_direct, way_out, rows
):
    table = appended("h") if is_direct else "o"
    shop(1, 2)
    lab.register(from_shop("SELECT id FROM t WHERE id = 1", table))
    if not is_direct:
        lab.register(passing("tr", "o", appended("h"), "keep"))
    lab.trigger("load")
    lab.register(from_shop("SELECT id FROM t WHERE id = 2", table))
    stopped(lab.trigger, "load", naming=["batches=[1]", "confirm=True"])
    lab.replay("load", [1]) if way_out == "replay" else lab.trigger("load", confirm=True)
    assert (lab.trigger("load").notices, held(lab, "h")) == ([], rows)


def test_an_accumulator_added_cell_by_cell_to_earlier_batches_goes_on_quietly(lab):
    lab.register(daily(appended("o")))
    load(lab, 1)
    load(lab, 2)
    steps = td.sql_transformer("FROM o@NEW", "clean"), passing("tr", "clean", appended("h"), "keep")
    Pipeline(lab, "python", "cells").register(*steps)
    assert (load(lab, 3).notices, held(lab, "h")) == ([], [1, 2, 3])


def test_fresh_rows_append_to_a_database_by_default(lab):
    lab.register(daily())
    lab.register(passing("sub", "o", td.SQLiteDestination("out.db", "h"), "send"))
    assert [load(lab, day).notices for day in (1, 2, 2, 3)] == [[]] * 4
    assert exported() == [1, 2, 3]
