"""The labs of `history_labs.py` go on where they were, and their old batches can be corrected."""

import shutil
from pathlib import Path

import pytest
from formats import history_labs
from formats.history_labs import KEY, execute, load, load_files, register, write

import tabsdata_lab as td


@pytest.fixture
def lab(history, monkeypatch):
    monkeypatch.setenv("TDLAB_KEY", KEY)
    shutil.unpack_archive(Path(__file__).with_name("format-1-histories.zip"))
    monkeypatch.chdir(history)
    with td.Lab(Path(".tdlab").resolve()) as lab:
        yield lab


def of(*names):
    return pytest.mark.parametrize("history", names)


def days(lab, table="days"):
    return lab.read(table).collect()["day"].to_list()


def sent(table="sent"):
    return [day for (day,) in execute("out.db", f"SELECT day FROM {table}")]


def everything(lab):
    tables = {table: days(lab, table) for table in lab.tables()["table"]}
    return tables, Path("out.db").exists() and sent()


def times(factor):
    return f'x.select(pl.col("day") * {factor})'


@of("late", "backlog", "second_feed", "canceled", "canceled_new", "restored", "began_to_append")
def test_repeating_anything_changes_no_row(lab):
    before = everything(lab)
    lab.refresh()
    for name in lab.functions()["function"]:
        lab.trigger(name)
    lab.vacuum(keep_last=1)
    lab.verify()

    assert everything(lab) == before


@of("late")
def test_a_late_batch_stays_at_the_end_and_can_be_retracted(lab):
    assert lab.batches("days").select("batch", "rows").rows() == [(1, 1), (2, 1), (3, 1)]
    load(lab, 4)
    lab.retract("today", 3)
    assert (days(lab), sent()) == ([1, 3, 4], [1, 3, 2, 4])
    lab.restore("before")
    assert days(lab) == [1, 3]
    load(lab, 5)
    assert days(lab) == [1, 3, 5]


@of("late")
def test_an_edit_after_a_late_batch_is_of_what_the_source_has_now(lab):
    register(lab, "load", 'publisher("today.csv", "today")', times(10))
    lab.refresh()
    assert (days(lab, "today"), days(lab)[2:]) == ([30], [2])


@of("held")
def test_a_late_batch_for_a_merge_table_waits_for_a_replay(lab):
    with pytest.raises(td.PlanFailed, match=r"never kept\. Replay"):
        lab.recover(2)
    lab.replay("merge")
    lab.recover(2)
    assert sorted(days(lab)) == sorted(days(lab, "merged")) == sorted(sent()) == [1, 2, 3]
    assert days(lab, "today") == [3]


@of("backlog")
def test_batches_that_one_run_took_are_corrected_together(lab):
    for factor in (100, 10):
        register(lab, "keep", 'transformer("raw@NEW", append("days"))', times(factor))
        lab.trigger("keep")
    assert days(lab) == [10, 20, 30]
    load_files(lab, 4)
    write("in/2.csv", 7)
    with pytest.raises(td.PlanFailed, match=r'lab.replay\("load", \[2\]\)'):
        lab.trigger("load")
    lab.replay("load", [2])
    assert (days(lab), days(lab, "gathered")) == ([10, 70, 30, 40], [1, 7, 3, 4])
    lab.retract("raw", 3)
    assert (days(lab), days(lab, "gathered")) == ([10, 70, 40], [1, 7, 4])


@of("backlog")
@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_delivery_of_several_batches_that_was_never_recorded_arrives_once(lab, has_arrived):
    if not has_arrived:
        Path("out.db").unlink()
    load_files(lab, 4)
    assert sent() == [1, 2, 3, 4]


@of("second_feed")
def test_batches_that_were_counted_out_of_order_are_not_corrected(lab):
    for correct in (lambda: lab.retract("others", 1), lambda: lab.replay("keep")):
        with pytest.raises(td.TabsdataError, match=r"never kept|no longer be had"):
            correct()
    load_files(lab, 4, 5)
    lab.retract("raw", 2)
    assert days(lab) == [2, 1, 3, 5]


@of("canceled")
def test_canceled_work_stays_canceled(lab):
    load(lab, 5)
    assert (days(lab, "apart/days"), sent()) == ([1, 3, 4, 5], [1, 2, 3, 5])
    lab.restore("canceled")
    load(lab, 6)
    assert days(lab, "apart/days") == [1, 6]


@of("canceled_new")
def test_a_canceled_delivery_of_new_rows_stays_canceled(lab):
    load_files(lab, 3)
    assert sent() == [1, 3]


@of("never_ran")
def test_what_is_owed_to_a_function_that_never_ran_is_done_in_order(lab):
    load(lab, 4)
    assert days(lab, "apart/days") == [2, 3, 4]


@of("restored")
@pytest.mark.parametrize(
    ("tag", "then"), [("one", [1]), ("three", [1, 2, 3]), ("renamed", [1, 3]), (None, [3, 4])]
)
def test_each_old_state_comes_back_with_its_batches_and_files(lab, tag, then):
    if tag:
        lab.restore(tag)
    assert days(lab) == then
    assert lab.batches("raw")["origin"].to_list() == [f"in/{day}.csv" for day in then]
    load_files(lab, 5)
    expected = sorted({*then, 3, 4, 5})
    assert sorted(days(lab)) == expected
    lab.retract("raw", 1)
    assert sorted(days(lab)) == expected[1:]


@of("began_to_append")
def test_files_from_before_it_began_to_append_are_not_replayed_twice(lab):
    write("in/3.csv", 7)
    lab.replay("load", [3])
    assert days(lab, "raw") == [1, 2, 7]
    with pytest.raises(td.TabsdataError, match="can no longer give batch 2"):
        lab.replay("load")


@of("began_to_append")
def test_a_new_reader_is_not_given_the_snapshots_that_were_replaced(lab):
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    lab.refresh()
    assert days(lab) == [1, 2, 3]


@of("taken_over")
def test_a_restore_of_a_table_that_was_taken_over_left_the_other_as_it_was(lab):
    load_files(lab, 4)
    assert days(lab) == [1, 2, 3, 4]
    lab.refresh()
    assert days(lab, "copies") == [1, 2, 3, 4]


@of("dropped")
def test_a_dropped_table_starts_again_and_a_deleted_subscriber_goes_on(lab):
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    register(lab, "renamed", 'subscriber("raw@NEW", database("sent"))')
    lab.refresh()
    assert days(lab) == sent() == [1, 2, 3]


@of("sources")
def test_each_kind_of_source_knows_what_it_gave_last(lab):
    before = everything(lab), sent("mailed")
    lab.trigger("load", "copy", "query", "follow", "by_hand", "mail")
    assert (everything(lab), sent("mailed")) == before
    execute("in.db", "UPDATE t SET day = 2")
    lab.trigger("query", "follow")
    assert days(lab, "queried") == days(lab, "followed") == [1, 2]


@of("sources")
def test_a_cursor_is_not_carried_to_another_database(lab):
    shutil.copy("in.db", "other.db")
    source = 'td.SQLiteSource("other.db", "SELECT * FROM t", cursor="day")'
    register(lab, "follow", f'publisher({source}, append("followed"))')
    with pytest.raises(td.PlanFailed, match="saved position is from"):
        lab.trigger("follow")


@of("sources")
def test_a_merging_destination_is_known_as_one(lab):
    assert lab.trigger("upsert").runs["status"].to_list() == ["skipped"]
    declaration = 'subscriber("merged", database("sent", "merge", key="day"))'
    assert register(lab, "upsert", declaration) == "unchanged"


@of("whole_table")
def test_appending_all_of_a_growing_table_stops_until_it_reads_new_rows(lab):
    assert set(lab.functions()["status"]) == {"fresh"}
    with pytest.raises(td.PlanFailed, match="raw@NEW"):
        load_files(lab, 3)
    assert days(lab) == [1, 1, 2]
    register(lab, "clean", 'transformer("raw@NEW", "cleaned")')
    lab.trigger("load")
    load_files(lab, 4)
    assert days(lab) == [1, 1, 2, 3, 4]


@of("whole_folder")
def test_appending_all_of_a_folder_stops_until_each_file_loads_once(lab):
    with pytest.raises(td.PlanFailed, match="read raw@NEW"):
        load_files(lab, 3)
    history_labs.files(lab)
    register(lab, "keep", 'transformer("raw@NEW", append("days"))')
    lab.trigger("load")
    assert days(lab) == [1, 1, 2, 3]


@of("lookup")
def test_two_publishers_behind_an_append_table_stop_until_one_is_named(lab):
    with pytest.raises(td.PlanFailed, match="trigger_by="):
        load(lab, 9, path="lookup.csv", publisher="look")
    register(lab, "keep", 'transformer("joined", append("days"), trigger_by="today")')
    lab.trigger("look")
    lab.trigger("join")
    lab.refresh()
    assert days(lab) == [1]
    load(lab, 2)
    assert days(lab) == [1, 2]
