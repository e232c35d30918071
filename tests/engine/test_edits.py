"""Pipelines that are rewired, reset or edited while they hold data."""

from pathlib import Path

import polars as pl
import pytest
from support import (
    Api,
    Outbox,
    appended,
    delivered,
    failing,
    gated,
    ids,
    marks,
    passing,
    put,
    statuses,
    stopped,
)

import tabsdata_lab as td
from tabsdata_lab.exceptions import Conflict


def loading(path, table, body=lambda raw: td.concat(raw) if isinstance(raw, list) else raw):
    return td.publisher(path, table, name="load")(body)


def publish(lab, *batch, **options):
    put(*batch, path="d/a.csv")
    return lab.trigger("load", **options)


@pytest.mark.parametrize("path", ["d/a.csv", "d/*.csv"])
def test_making_a_publisher_append_loads_nothing_twice(lab, path):
    lab.register(loading(path, "t"))
    publish(lab, 1)
    lab.register(loading(path, appended("t")))
    put(2, path="d/b.csv")
    lab.refresh()
    lab.trigger("load")
    assert ids(lab, "t") == ([1, 2] if "*" in path else [1])


def test_moving_the_append_into_a_transformer_counts_nothing_twice(lab):
    lab.register(loading("d/a.csv", appended("log")))
    publish(lab, 1)
    publish(lab, 2)
    lab.register(loading("d/a.csv", "t"))
    lab.register(passing("tr", "t", appended("log"), "keep"))
    lab.trigger("load")
    assert ids(lab, "log") == [1, 2]


def test_an_edited_publisher_replaces_its_newest_batch(lab):
    merged = td.Table("t", mode="merge", key="id")
    lab.register(loading("d/a.csv", merged))
    publish(lab, 1)
    publish(lab, -2)
    lab.vacuum(keep_last=1)
    lab.register(loading("d/a.csv", merged, lambda raw: raw.select(pl.all().abs())))
    stopped(lab.refresh, naming=["replay load with batches=[2]"])
    lab.replay("load", [2])
    assert ids(lab, "t") == [1, 2]

    lab.register(loading("d/a.csv", appended("log")))
    publish(lab, 3)
    lab.register(loading("d/a.csv", appended("log"), lambda raw: raw.head(0)))
    assert "batch 1 of log: 1 row went and 0 came" in lab.refresh().notices[0]


def test_loaded_files_follow_the_table_and_not_the_spelling_of_their_path(lab):
    for day, (path, table) in enumerate(
        [("d/*.csv", "t"), ("d/*.csv", "u"), (Path("d/*.csv").absolute(), "t")]
    ):
        put(day, path=f"d/{day}.csv")
        lab.register(loading(path, appended(table)))
        lab.trigger("load")
    assert (ids(lab, "t"), ids(lab, "u")) == ([0, 1, 2], [0, 1])


def test_several_files_cannot_feed_both_an_append_table_and_another(lab):
    both = td.publisher(["a.csv", "b.csv"], [appended("a"), "b"], name="load")(lambda a, b: (a, b))
    with pytest.raises(td.TabsdataError, match="a publisher of their own"):
        lab.register(both)


def test_a_redo_that_returns_none_takes_its_rows_back(lab):
    outputs = [appended("good"), appended("bad")]
    lab.register(loading("d/a.csv", "t"))
    lab.register(td.transformer("t", outputs, name="split")(lambda t: (t.head(1), t.tail(1))))
    publish(lab, 1, 2)
    publish(lab, 3, 4)
    lab.register(td.transformer("t", outputs, name="split")(lambda t: (t, None)))
    lab.refresh()
    assert (ids(lab, "good"), ids(lab, "bad")) == ([1, 3, 4], [2])


def test_a_reset_that_finds_nothing_still_starts_over(lab):
    lab.register(loading("d/*.csv", appended("t")))
    publish(lab, 1)
    Path("d/a.csv").unlink()
    lab.trigger("load", reset=True)
    assert ids(lab, "t") == []
    publish(lab, 1)
    assert ids(lab, "t") == [1]


@pytest.fixture
def kept(lab):
    lab.register(loading("d/a.csv", "t"))
    lab.register(gated("t", appended("log"), "keep"))
    publish(lab, 1)


def test_recovering_a_failed_reset_keeps_what_has_committed_since(lab, kept):
    failed = failing("keep", lambda: publish(lab, 2, reset=True))
    publish(lab, 3)
    lab.recover(failed)
    assert ids(lab, "log") == [1, 2, 3]


def test_a_held_batch_outlives_the_deletion_of_its_accumulator(lab, kept):
    failed = failing("keep", lambda: publish(lab, 2))
    lab.delete("keep")
    publish(lab, 3)
    lab.register(gated("t", appended("log"), "keep"))
    lab.refresh()
    lab.recover(failed)
    assert ids(lab, "log") == [1, 2, 3]


def test_a_held_batch_outlives_the_renaming_of_its_publisher(lab, kept):
    failed = failing("keep", lambda: publish(lab, 2))
    lab.register(passing("pub", "d/a.csv", "t", "renamed"), replace=True)
    put(3, path="d/a.csv")
    lab.trigger("renamed")
    with pytest.raises(Conflict, match="load, which is no longer registered"):
        lab.recover(failed)
    lab.register(loading("d/a.csv", "t"), replace=True)
    lab.recover(failed)
    assert ids(lab, "log") == [1, 2, 3]


def test_putting_the_earlier_file_back_supersedes_the_bad_one(lab):
    lab.register(loading("d/a.csv", "t"))
    lab.register(gated("t", "u", "gate"))
    publish(lab, 1)
    failed = failing("gate", lambda: publish(lab, 666))
    publish(lab, 1)
    with pytest.raises(Conflict, match="superseded"):
        lab.recover(failed)


def test_a_rerun_while_a_delivery_is_owed_does_not_empty_it(lab):
    lab.register(loading("d/a.csv", "t"))
    lab.register(td.sql_transformer("FROM t EXCEPT FROM t@HEAD^", "fresh"))
    lab.register(passing("sub", "fresh", Outbox("append"), "send"))
    publish(lab, 1)
    failing("down", lambda: publish(lab, 1, 2))
    publish(lab, 1, 2)
    assert delivered() == [[1], [2]]


def test_a_triggered_publisher_reads_its_source_once_in_a_plan(lab):
    lab.register(loading("d/a.csv", "tick"))
    lab.register(passing("pub", Api(), "t", "api", trigger_by="main/tick"), collection="b")
    lab.register(gated("t", appended("log"), "keep"), collection="b")
    put(1)
    failed = failing("keep", lambda: publish(lab, 1))
    put(2)
    marks()
    publish(lab, 2)
    lab.recover(failed)
    assert (ids(lab, "log"), marks().count("source")) == ([1, 2], 1)


def test_the_numbers_of_a_dropped_table_do_not_skip_an_owed_batch(lab):
    functions = loading("d/a.csv", "t"), passing("sub", "t", Outbox(), "send")
    for function in functions:
        lab.register(function)
    publish(lab, 1)
    publish(lab, 2)
    for function in functions:
        lab.delete(function)
    lab.drop("t")
    for function in functions:
        lab.register(function)
    for id in (3, 4):
        failing("down", lambda id=id: publish(lab, id))
    lab.recover()
    assert delivered() == [[1], [2], [3], [4]]


def test_refresh_never_runs_an_export_that_is_manual(lab, kept):
    lab.register(passing("sub", "t", Outbox(), "send", trigger_by=None))
    plan = lab.refresh()
    assert (statuses(plan), plan.notices) == ({}, ["send is stale, but exports only by name."])


@pytest.mark.parametrize(
    "call",
    [
        lambda lab: lab.versions(None),
        lambda lab: lab.runs("load", limit="a"),
        lambda lab: lab.restore(1, tables=5),
        lambda lab: lab.diff("t", "t", key=5),
        lambda lab: lab.code("load", "x"),
        lambda lab: td.Lab(5),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(lab, kept, call):
    with pytest.raises(td.TabsdataError, match=r"given by|Give a|Name at least"):
        call(lab)


def test_a_reader_that_is_switched_to_new_goes_on_from_what_it_has(lab):
    lab.register(loading("d/a.csv", "t"))
    lab.register(passing("tr", "t", appended("log"), "keep"))
    lab.register(passing("sub", "t", Outbox("append"), "send"))
    publish(lab, 1)
    publish(lab, 2)
    lab.delete("send")
    assert "read t@NEW" in lab.register(loading("d/a.csv", appended("t"))).notices[0]
    lab.register(passing("tr", "t@NEW", appended("log"), "keep"))
    lab.register(passing("sub", "t@NEW", Outbox("append"), "send"))
    publish(lab, 3)
    assert (ids(lab, "log"), delivered()) == ([1, 2, 3], [[1], [2], [3]])


@pytest.fixture
def flowing(lab):
    lab.register(loading("d/a.csv", appended("t")))
    lab.register(passing("tr", "t@NEW", appended("log"), "keep"))
    publish(lab, 1)
    publish(lab, 2)


@pytest.mark.parametrize("refreshed", [True, False])
def test_an_append_table_put_in_front_does_not_append_the_history_again(lab, flowing, refreshed):
    lab.register(passing("tr", "t@NEW", appended("between"), "between"))
    lab.register(passing("tr", "between@NEW", appended("log"), "keep"))
    if refreshed:
        lab.refresh()
    publish(lab, 3)
    assert ids(lab, "log") == [1, 2, 3]


def test_a_renamed_output_is_filled_from_the_start_and_an_added_one_says_so(lab, flowing):
    lab.register(passing("tr", "t@NEW", appended("tidy"), "keep"))
    lab.refresh()
    assert ids(lab, "tidy") == [1, 2]
    lab.register(loading("d/a.csv", [appended("t"), appended("also")], lambda raw: (raw, raw)))
    assert "replay load" in publish(lab, 3).notices[0]


def load_into(lab, *tables, file=None):
    def each(files):
        return tuple(td.concat(files) for _ in tables)

    lab.register(loading("d/*.csv", list(map(appended, tables)), each))
    if file:
        put(file, path=f"d/{file}.csv")
    return lab.trigger("load")


def test_an_output_that_a_restore_has_emptied_is_filled_from_the_start(lab):
    first = load_into(lab, "a", file=1)
    load_into(lab, "b", file=2)
    lab.restore(first.id)
    lab.trigger("load")
    assert ids(lab, "b") == [1, 2]


@pytest.mark.parametrize("ran_elsewhere", [False, True])
def test_a_table_restored_while_nothing_wrote_it_gets_what_it_lacks(lab, ran_elsewhere):
    first = load_into(lab, "a", file=1)
    second = load_into(lab, "a", file=2)
    lab.register(loading("d/*.csv", appended("b")))
    if ran_elsewhere:
        lab.trigger("load")
    copy = lab.restore(first.id, "a")
    lab.restore(second.id, "a")
    lab.restore(copy.id, "a")
    assert load_into(lab, "a", file=3).notices == []
    assert ids(lab, "a") == [1, 2, 3]


def test_an_output_that_was_left_out_for_a_while_says_so_once(lab):
    load_into(lab, "a", "b", file=1)
    load_into(lab, "b", file=2)
    assert "replay load" in load_into(lab, "a", "b", file=3).notices[0]
    assert load_into(lab, "a", "b", file=4).notices == []
    lab.replay("load")
    assert ids(lab, "a") == ids(lab, "b") == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["replace", "merge"])
@pytest.mark.parametrize("archived", [False, True])
def test_the_files_in_a_table_are_known_when_it_starts_to_append(lab, mode, archived):
    lab.register(loading("d/*.csv", td.Table("t", mode=mode, key="id")))
    publish(lab, 1)
    if archived:
        Path("d/a.csv").unlink()
    lab.register(loading("d/*.csv", appended("t")))
    for day in (2, 3):
        put(day, path=f"d/{day}.csv")
        lab.trigger("load")
    assert ids(lab, "t") == [1, 2, 3]


def test_making_a_publisher_append_before_recovering_it(lab):
    lab.register(loading("d/*.csv", "t"))
    lab.register(gated("t", "u", "gate"))
    publish(lab, 1)
    put(2, path="d/b.csv")
    failing("gate", lambda: lab.trigger("load"))
    lab.register(loading("d/*.csv", appended("t")))
    lab.recover()
    lab.trigger("load")
    put(3, path="d/c.csv")
    lab.trigger("load")
    assert ids(lab, "t") == [1, 2, 3]


def test_a_failed_reset_of_an_incremental_source_holds_nothing(lab):
    class Since(td.SourcePlugin):
        def stream(self, working_dir):
            rows = pl.read_csv("d/a.csv").filter(pl.col("id") > self.initial_values.get("id", 0))
            self.initial_values = {"id": pl.read_csv("d/a.csv")["id"].max()}
            return [rows]

    lab.register(loading(Since(), "t"))
    lab.register(gated("t", appended("log"), "keep"))
    publish(lab, 1, 2)
    failing("keep", lambda: lab.trigger("load", reset=True))
    assert (publish(lab, 1, 2, 3).notices, ids(lab, "log")) == ([], [1, 2, 3])


def test_a_reset_that_stopped_short_says_so(lab):
    lab.register(loading(Api("d/a.csv"), "t"))
    lab.register(gated("t", appended("log"), "keep"))
    publish(lab, 1)
    lab.register(loading(Api("d/a.csv"), "t", lambda raw: None))
    assert "keep did not start over" in publish(lab, 2, reset=True).notices[0]


def test_a_new_reader_gets_none_of_the_snapshots_from_before_its_table_appended(lab):
    lab.register(loading("d/*.csv", "t"))
    for day in (1, 2):
        put(day, path=f"d/{day}.csv")
        lab.trigger("load")
    lab.register(loading("d/*.csv", appended("t")))
    lab.register(passing("tr", "t@NEW", appended("log"), "keep"))
    put(3, path="d/3.csv")
    lab.trigger("load")
    assert ids(lab, "t") == ids(lab, "log") == [1, 2, 3]


def test_an_edit_reaches_the_batch_of_earlier_parameters_that_are_given_again(lab):
    def load(times):
        return td.publisher("in.csv", "t", "load")(
            lambda raw, n=1: pl.DataFrame({"id": [n * times]})
        )

    put(0)
    lab.register(load(1))
    lab.register(passing("tr", "t", "clean", "clean"))
    lab.register(passing("tr", "clean", appended("log"), "keep"))
    for n in (3, 2, 3):
        lab.trigger("load", params={"n": n})
    lab.register(load(10))
    lab.trigger("load", params={"n": 3})
    assert [ids(lab, table) for table in ("t", "clean", "log")] == [[30], [30], [30, 2]]
