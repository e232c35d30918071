"""A batch counts once: never twice, and never silently not at all."""

from pathlib import Path

import polars as pl
import pytest
from support import (
    Api,
    Outbox,
    appended,
    delivered,
    fail_if,
    gated,
    ids,
    mark,
    marks,
    passing,
    put,
    staged_files,
    statuses,
)

import tabsdata_lab as td
from tabsdata_lab.exceptions import Conflict


def self_reading(input, name="keep"):
    def body(batch, log):
        fail_if(name)
        return batch if log is None else td.concat([log, batch])

    return td.transformer([input, "log"], "log", name=name)(body)


@pytest.fixture(params=["append", "self-reading"])
def keeper(request):
    if request.param == "append":
        return lambda input, name="keep": gated(input, appended("log"), name)
    return self_reading


def publish(lab, *batch, fails=None):
    put(*batch)
    if fails is None:
        return lab.trigger("load")
    Path(fails).touch()
    with pytest.raises(td.PlanFailed) as caught:
        lab.trigger("load")
    Path(fails).unlink()
    return caught.value.plan


def from_file(lab, *functions):
    for function in (passing("pub", "in.csv", "t", "load"), *functions):
        lab.register(function)


def from_api(lab, *functions):
    for function in (passing("pub", Api(), "t", "load"), *functions):
        lab.register(function)


def test_reruns_edits_and_refreshes_redo_the_last_batch(lab, keeper):
    from_file(lab, passing("tr", "t", "clean", "clean"), keeper("clean"))
    publish(lab, 1)
    publish(lab, 2)
    assert statuses(publish(lab, 2))["keep"] == "skipped"
    lab.trigger("keep")
    assert ids(lab, "log") == [1, 2]
    lab.register(td.transformer("t", "clean", name="clean")(lambda t: t.select(pl.all() * 10)))
    lab.refresh()
    assert ids(lab, "log") == [1, 20]
    publish(lab, 1)
    assert ids(lab, "log") == [1, 20, 10]


def test_a_redo_keeps_the_earlier_versions_of_all_that_feed_it(lab, keeper):
    @td.transformer(["t@HEAD^", "t"], "fresh")
    def fresh(before, now):
        return now if before is None else now.join(before, on="id", how="anti")

    from_file(lab, fresh, keeper("fresh"))
    for batch in ([1], [1, 2], [1, 2], [1, 2], [1, 2, 3]):
        publish(lab, *batch)
        assert ids(lab, "log") == batch


def test_an_edit_that_joins_another_table_is_no_new_batch(lab, keeper):
    from_file(lab, passing("tr", "t", "clean", "clean"), keeper("clean"))
    publish(lab, 1, 2)
    put(2, path="wanted.csv")
    lab.register(passing("pub", "wanted.csv", "wanted", "wanted"))
    lab.register(td.sql_transformer("FROM t SEMI JOIN wanted USING (id)", "clean", trigger_by="t"))
    lab.trigger("wanted")
    lab.refresh()
    assert ids(lab, "log") == [2]


def test_renaming_the_functions_counts_nothing_again(lab, keeper):
    from_file(lab, keeper("t"))
    publish(lab, 1)
    publish(lab, 2)
    lab.register(keeper("t", "renamed"), replace=True)
    lab.register(passing("pub", "in.csv", "t", "load_again"), replace=True)
    lab.trigger("load_again")
    assert ids(lab, "log") == [1, 2]
    put(3)
    lab.trigger("load_again")
    assert ids(lab, "log") == [1, 2, 3]


def test_a_file_feeding_an_append_table_loads_once(lab):
    lab.register(td.publisher("day*.csv", appended("log"), name="load")(lambda f: td.concat(f)))
    put(1, path="day1.csv")
    lab.trigger("load")
    lab.trigger("load")
    put(2, path="day2.csv")
    lab.trigger("load")
    assert (ids(lab, "log"), lab.versions("log").height) == ([1, 2], 2)
    put(11, path="day1.csv")
    with pytest.raises(td.PlanFailed, match=r"day1\.csv"):
        lab.trigger("load")
    lab.trigger("load", reset=True)
    assert sorted(ids(lab, "log")) == [2, 11]


def test_reset_starts_everything_downstream_over(lab, keeper):
    from_api(lab, passing("sub", "t", Outbox("append"), "send"))
    lab.register(passing("tr", "main/t", "copy", "copy"), collection="b")
    lab.register(keeper("copy"), collection="b")
    publish(lab, 1)
    put(1, 2)
    assert "rows that a reset loads" in lab.trigger("load", reset=True).notices[0]
    assert (ids(lab, "log"), ids(lab, "log@1"), delivered()) == ([1, 2], [1], [[1]])


def test_a_failed_subscriber_still_gets_every_batch_in_order(lab):
    from_api(lab, passing("sub", "t", Outbox(), "send"))
    publish(lab, 1, fails="down")
    plan = publish(lab, 2, fails="down")
    assert plan.runs.select("status", "owed_from").rows() == [
        ("committed", None),
        ("failed", 1),
        ("on_hold", None),
    ]
    assert "cancel plan 1" in plan.error
    publish(lab, 3)
    assert delivered() == [[1], [2], [3]]
    assert staged_files(lab) == []


@pytest.mark.parametrize("finish", ["recover", "refresh", "trigger"])
def test_owed_work_is_done_once_whoever_asks(lab, finish):
    from_api(lab, passing("sub", "t", Outbox(), "send"))
    publish(lab, 1, fails="down")
    publish(lab, 2, fails="down")
    lab.trigger("send") if finish == "trigger" else getattr(lab, finish)()
    assert delivered() == [[1], [2]]
    with pytest.raises(Conflict, match="no failed plan"):
        lab.recover()


def test_canceling_a_plan_gives_up_only_its_batch(lab):
    from_api(lab, passing("sub", "t", Outbox(), "send"))
    first = publish(lab, 1, fails="down")
    publish(lab, 2, fails="down")
    assert lab.cancel(first).status == "canceled"
    lab.recover()
    assert delivered() == [[2]]


def test_a_replacing_destination_is_owed_only_the_newest(lab):
    from_api(lab, passing("sub", "t", Outbox("replace"), "send"))
    publish(lab, 1, fails="down")
    publish(lab, 2, fails="down")
    lab.recover()
    assert delivered() == [[2]]


def test_deleting_a_function_drops_what_it_is_owed(lab):
    send = passing("sub", "t", Outbox(), "send")
    from_api(lab, send)
    publish(lab, 1, fails="down")
    lab.delete("send")
    lab.register(send)
    publish(lab, 2)
    assert delivered() == [[2]]


def test_a_fix_upstream_replaces_the_batch_that_was_owed(lab):
    @td.subscriber("clean", Outbox("append"))
    def send(clean):
        assert clean.collect()["id"].min() > 0
        return clean

    from_api(lab, passing("tr", "t", "clean", "clean"), send)
    publish(lab, -1, 1, fails="nothing")
    lab.register(td.sql_transformer("FROM t WHERE id > 0", "clean"))
    marks()
    lab.recover()
    assert (delivered(), marks()) == ([[1]], [])


def test_owed_batches_flow_on_through_other_collections(lab, keeper):
    from_api(lab)
    lab.register(gated("main/t", "copy", "gate"), collection="b")
    lab.register(keeper("b/copy"), collection="c")
    lab.register(passing("sub", "b/copy", Outbox("append"), "send"))
    publish(lab, 1, fails="gate")
    publish(lab, 2, fails="gate")
    publish(lab, 3, fails="keep")
    publish(lab, 4)
    assert (ids(lab, "log"), delivered()) == ([1, 2, 3, 4], [[1], [2], [3], [4]])


@pytest.mark.parametrize("source", [from_file, from_api])
def test_a_night_that_failed_is_recovered_after_the_next_has_committed(lab, keeper, source):
    total = td.sql_transformer("SELECT sum(id)::INT AS id FROM log", "total")
    latest, send = (
        passing("tr", "t", "latest", "latest"),
        passing("sub", "t", Outbox("append"), "send"),
    )
    source(lab, passing("tr", "t", "clean", "clean"), keeper("clean"), total, latest, send)
    publish(lab, 1)
    failed = publish(lab, 2, fails="keep")
    assert f"Recover plan {failed.id}" in publish(lab, 3).notices[0]
    assert publish(lab, 4).notices == []
    lab.vacuum(keep_last=1)

    assert not any("Recover" in notice for notice in lab.recover(failed).notices)
    assert (ids(lab, "log"), ids(lab, "total")) == ([1, 2, 3, 4], [10])
    assert [ids(lab, table) for table in ("t", "clean", "latest")] == [[4], [4], [4]]
    assert (delivered(), staged_files(lab)) == ([[1], [3], [4], [2]], [])
    assert lab.refresh().runs.is_empty()

    publish(lab, 4)
    lab.trigger("keep")
    publish(lab, 5)
    assert (ids(lab, "log"), delivered()[4:]) == ([1, 2, 3, 4, 5], [[5]])


def test_a_late_batch_reaches_another_collection_even_after_failing_there(lab):
    from_api(lab, gated("t", "clean", "gate"))
    lab.register(gated("main/clean", appended("log"), "keep"), collection="b")
    failed = publish(lab, 1, fails="gate")
    publish(lab, 2)
    Path("keep").touch()
    with pytest.raises(td.PlanFailed):
        lab.recover(failed)
    Path("keep").unlink()
    publish(lab, 3)
    assert ids(lab, "log") == [1, 2, 3]


def test_a_batch_is_kept_even_if_the_publisher_itself_failed_on_it(lab):
    @td.publisher("in.csv", appended("log"))
    def load(raw):
        fail_if("broken")
        return raw

    lab.register(load)
    failed = publish(lab, 1, fails="broken")
    publish(lab, 2)
    lab.recover(failed)
    publish(lab, 2)
    assert ids(lab, "log") == [1, 2]


def test_failed_nights_recovered_in_order_end_on_the_newest(lab, keeper):
    from_file(lab, keeper("t"))
    for plan in [publish(lab, night, fails="keep") for night in (1, 2)]:
        lab.recover(plan)
    assert (ids(lab, "log"), ids(lab, "t")) == ([1, 2], [2])


def test_a_failed_batch_that_is_published_again_is_not_held(lab, keeper):
    from_file(lab, keeper("t"))
    failed = publish(lab, 1, fails="keep")
    assert publish(lab, 1).notices == []
    publish(lab, 2)
    with pytest.raises(Conflict, match="superseded"):
        lab.recover(failed)
    assert ids(lab, "log") == [1, 2]


def test_a_batch_that_failed_twice_is_held_once_and_cancel_drops_it(lab, keeper):
    from_file(lab, keeper("t"))
    publish(lab, 1, fails="keep")
    again = publish(lab, 1, fails="keep")
    assert len(publish(lab, 2).notices) == 1
    with pytest.raises(Conflict, match="Recover or cancel that plan first"):
        lab.delete("load")
    lab.cancel(again)
    assert (publish(lab, 3).notices, staged_files(lab), ids(lab, "log")) == ([], [], [2, 3])


@pytest.fixture
def two_files_failed(lab):
    lab.register(td.publisher("day*.csv", appended("log"), name="load")(lambda f: td.concat(f)))
    lab.register(gated("log", "copy", "gate"))
    put(1, path="day1.csv")
    put(2, path="day2.csv")
    return publish(lab, fails="gate")


def test_only_the_files_not_loaded_since_are_recovered(lab, two_files_failed):
    Path("day1.csv").unlink()
    lab.trigger("load")
    lab.recover(two_files_failed)
    put(1, path="day1.csv")
    lab.trigger("load")
    assert ids(lab, "log") == [1, 2]


def test_a_corrected_file_supersedes_the_one_that_failed(lab, two_files_failed):
    put(20, path="day2.csv")
    assert (lab.trigger("load").notices, ids(lab, "log")) == ([], [1, 20])


def test_a_delivery_has_one_name_however_often_it_is_tried(lab):
    class Named(td.DestinationPlugin):
        def write(self, files):
            mark(self._context.delivery)
            fail_if("down")

    from_file(lab, passing("sub", "t", Named(), "send"))
    publish(lab, 1, fails="down")
    publish(lab, 1, fails="down")
    publish(lab, 2)
    lab.trigger("send")
    *tries, second, by_name = marks()
    assert (len(tries), len({*tries}), len({*tries, second, by_name})) == (3, 1, 3)


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
@pytest.mark.parametrize("sql", [True, False])
def test_a_join_waits_for_the_first_batch_of_each_publisher(lab, order, sql):
    for name, rows in (("a", (1, 2, 3)), ("b", (1, 2))):
        put(*rows, path=f"{name}.csv")
        lab.register(passing("pub", f"{name}.csv", name, name))
    python = td.transformer(["a", "b"], "rest", "rest")(lambda a, b: a.join(b, on="id", how="anti"))
    lab.register(td.sql_transformer("FROM a ANTI JOIN b USING (id)", "rest") if sql else python)
    lab.register(passing("sub", "rest", Outbox(), "send"))
    lab.register(passing("tr", "rest", appended("log"), "keep", trigger_by="a"))
    for name in order:
        lab.trigger(name)
    assert (delivered(), ids(lab, "log")) == ([[3]], [3])


def test_a_repeat_does_not_send_a_difference_again(lab):
    from_file(lab, td.sql_transformer("FROM t EXCEPT FROM t@HEAD^", "fresh"))
    lab.register(passing("sub", "fresh", Outbox(), "send"))
    for batch in ([1], [1, 2], [1, 2]):
        publish(lab, *batch)
    assert delivered() == [[1], [2]]


@pytest.mark.parametrize("edited", ["load", "keep"])
def test_a_backfill_after_an_edit_redoes_each_of_its_values(lab, edited):
    def register(**times):
        by, then = times.get("load", 1), times.get("keep", 1)
        lab.register(
            td.publisher("in.csv", "t", "load")(lambda raw, n=0: raw.select(id=pl.lit(n * by)))
        )
        lab.register(
            td.transformer("t", appended("log"), "keep")(lambda t: t.select(pl.all() * then))
        )
        lab.trigger("load", each={"n": [1, 2, 3]})

    put(0)
    register()
    register(**{edited: 10})
    assert ids(lab, "log") == [10, 20, 30]
    assert lab.refresh().runs.is_empty()
