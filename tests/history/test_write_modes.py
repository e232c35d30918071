from pathlib import Path
from typing import get_args

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Api, Outbox, appended, delivered, gated, ids, passing, put

import tabsdata_lab as td
from tabsdata_lab.model.write_modes import WRITE_MODES, Mode
from tabsdata_lab.worker.staging import LARGE_PART, MOST_ALLOWED, group_parts
from tabsdata_lab.worker.writer import COMBINE


class Frames(td.SourcePlugin):
    def stream(self, working_dir):
        return [pl.read_parquet("batch.parquet")]


@pytest.fixture
def table(lab):
    """Declares table `t` with the given options, and gives a function that publishes to it."""

    def declare(**options):
        lab.register(passing("pub", Frames(), td.Table("t", **options), "load"))
        return write

    def write(frame=None, **columns):
        (pl.DataFrame(columns) if frame is None else frame).write_parquet("batch.parquet")
        return lab.trigger("load")

    return declare


def rows(lab):
    return lab.read("t").collect().rows()


def stored_bytes(lab):
    return sum(file.stat().st_size for file in (lab.path / "parts").iterdir())


def test_each_write_mode_is_declared_and_has_its_writer():
    assert set(get_args(Mode)) == WRITE_MODES.keys()
    assert COMBINE.keys() == {name for name, mode in WRITE_MODES.items() if mode.accumulates}


def test_append_matches_columns_by_name_and_widens(lab, table):
    write = table(mode="append")
    write(id=pl.Series([1], dtype=pl.Int32), kg=[20])
    assert write(kg=[2.5], id=[2], note=["new"]).notices == [
        "The schema of t changed: added note (String); retyped id (Int32 to Int64), "
        "kg (Int64 to Float64)."
    ]
    assert "the new rows lack kg, note" in write(id=[3]).notices[0]
    assert rows(lab) == [(1, 20.0, None), (2, 2.5, "new"), (3, None, None)]
    assert lab.schema("t@1") == {"id": pl.Int32, "kg": pl.Int64}
    assert lab.sql("FROM t").rows() == rows(lab)


@pytest.mark.parametrize("mode", ["append", "merge"])
@pytest.mark.parametrize("value", ["text", 0.5])
def test_a_type_that_would_lose_data_fails_naming_the_column(lab, table, mode, value):
    write = table(mode=mode, key="id")
    write(id=[1], amount=[2**53 + 1])
    with pytest.raises(td.PlanFailed, match="amount"):
        write(id=[2], amount=[value])
    assert rows(lab) == [(1, 2**53 + 1)]


def test_merge_updates_in_place_adds_at_the_end_and_leaves_absent_columns(lab, table):
    write = table(mode="merge", key=["id", "kind"], on_schema_change="force")
    write(id=[1, 2, 2], kind=["a", "a", "b"], kg=[10, 20, 30], note=["x", "y", "z"])
    write(id=[3, 2, 1], kind=["a", "b", "a"], kg=[40, 31, None])
    write(id=[3], kind=["a"], extra=[True])
    assert rows(lab) == [
        (1, "a", None, "x", None),
        (2, "a", 20, "y", None),
        (2, "b", 31, "z", None),
        (3, "a", 40, None, True),
    ]


def test_merge_shares_the_parts_that_it_does_not_touch(lab, table):
    write = table(mode="merge", key="id")
    write(pl.select(id=pl.int_range(100_000), value=pl.int_range(100_000).hash()))
    before = stored_bytes(lab)
    for value in (1, 2):
        write(pl.DataFrame({"id": [-1], "value": [value]}, {"id": pl.Int64, "value": pl.UInt64}))
    assert stored_bytes(lab) < before * 1.02
    assert rows(lab)[-1] == (-1, 2)


@pytest.mark.parametrize("mode", ["replace", "append", "merge"])
@pytest.mark.parametrize(
    ("batch", "says"),
    [
        ({"id": [7, 7], "v": ["a", "b"]}, r"(?s)not unique.*7"),
        ({"id": [None, 8], "v": ["lost", "b"]}, r"(?s)null in 1 row.*lost"),
        ({"v": ["a"]}, "needs the column 'id'|null in 1 row"),
    ],
)
def test_a_key_is_unique_and_not_null(lab, table, mode, batch, says):
    write = table(mode=mode, key="id")
    write(id=[1], v=["x"])
    with pytest.raises(td.PlanFailed, match=says):
        write(**batch)
    assert rows(lab) == [(1, "x")]


def test_an_appended_key_must_be_new_and_a_new_key_holds_for_old_rows(lab, table):
    write = table(mode="append", key="id")
    write(id=[1, 2], v=[0, 0])
    with pytest.raises(td.PlanFailed, match="already has 1 of the appended keys"):
        write(id=[2, 3], v=[0, 0])
    with pytest.raises(td.PlanFailed, match=r"key of t \(v\) is not unique"):
        table(mode="merge", key="v")(id=[4], v=[1])


def test_a_check_that_is_false_or_null_fails_the_transaction(lab, table):
    write = table(checks={"positive": pl.col("kg") > 0, "named": pl.col("name") != ""})
    lab.register(passing("tr", "t", "copy", "copy"))
    with pytest.raises(td.PlanFailed) as caught:
        write(name=["fine", "minus", "unknown"], kg=[1, -1, None])
    message = str(caught.value)
    assert "The check 'positive' of t fails for 2 rows" in message
    assert ("minus" in message, "unknown" in message, "fine" in message) == (True, True, False)
    assert lab.tables()["version"].to_list() == [None, None]


@pytest.mark.parametrize(
    ("check", "says"),
    [
        (pl.col("id").is_unique(), "fails for 2 rows"),
        (pl.all_horizontal(pl.all().is_null()), "fails for 2 rows"),
        (pl.len() < 2, "not true of the table as a whole"),
        (pl.col("id") + 1, "gives Int64, not true or false"),
        (pl.col("typo") > 0, "cannot be evaluated"),
    ],
)
def test_checks_over_many_rows_see_the_whole_table(table, check, says):
    table(mode="append")(id=[1], day=[1])
    with pytest.raises(td.PlanFailed, match=says):
        table(mode="append", checks={"c": check})(id=[1], day=[2])


@pytest.mark.parametrize(
    ("policy", "allowed"), [("allow", "add drop retype"), ("add", "add"), ("refuse", "")]
)
@pytest.mark.parametrize(
    ("change", "batch"),
    [
        ("add", {"a": [1], "b": [1], "c": [1]}),
        ("drop", {"a": [1]}),
        ("retype", {"a": [1], "b": ["x"]}),
    ],
)
def test_schema_policies(lab, table, policy, allowed, change, batch):
    write = table(on_schema_change=policy)
    write(a=[1], b=[1])
    if change in allowed:
        assert change in write(**batch).notices[0]
    else:
        with pytest.raises(td.PlanFailed, match=f"{change}.*on_schema_change is '{policy}'"):
            write(**batch)
        assert lab.versions("t").height == 1


def test_publishing_the_same_file_again_stores_nothing(lab):
    put(*range(5_000))
    lab.register(passing("pub", "in.csv", "t", "load"))
    lab.register(passing("tr", "t", "copy", "copy"))
    for _ in range(2):
        lab.trigger("load")
        assert len(list((lab.path / "parts").iterdir())) == 1
    assert lab.versions("copy").height == 2


@pytest.mark.parametrize("newest_first", [False, True])
def test_concat_with_its_own_output_costs_what_append_costs(lab, table, newest_first):
    @td.transformer(["t", "log"], "log")
    def keep(batch, log):
        if log is None:
            return batch
        return td.concat([batch, log] if newest_first else [log, batch])

    lab.register(keep)
    write = table()
    write(pl.select(id=pl.int_range(100_000).hash()))
    before = stored_bytes(lab)
    for id in (1, 2):
        write(id=pl.Series([id], dtype=pl.UInt64))
    assert stored_bytes(lab) < before * 1.02
    assert (ids(lab, "log")[:2] == [2, 1]) if newest_first else (ids(lab, "log")[-2:] == [1, 2])


@pytest.fixture
def flowing(lab):
    """An append that flows on through @NEW."""
    lab.register(passing("pub", "in.csv", "t", "load"))
    lab.register(gated("t", appended("a"), "first"))
    lab.register(gated("a@NEW", appended("b"), "second"))
    lab.register(passing("sub", "b@NEW", Outbox(), "send"))

    def publish(*batch, **options):
        put(*batch)
        return lab.trigger("load", **options)

    return publish


def test_new_rows_flow_down_once_through_redos_and_compaction(lab, flowing):
    for id in range(12):
        flowing(id)
        if id % 3 == 0:
            flowing(id)
    lab.trigger("second")
    assert ids(lab, "b") == list(range(12))
    assert delivered() == [[id] for id in range(12)]
    lab.trigger("send")
    lab.replay("send", [12])
    assert delivered()[12:] == [[11]]


def test_a_consumer_that_lags_gets_all_that_it_missed(lab, flowing):
    lab.register(passing("tr", "a@NEW", appended("lagging"), "lag", trigger_by=None))
    flowing(1, 2)
    lab.trigger("lag")
    lab.register(td.transformer("t", appended("a"), name="first")(lambda t: t.head(1)))
    lab.refresh()
    assert (ids(lab, "b"), ids(lab, "lagging")) == ([1], [1])
    flowing(3)
    flowing(4)
    lab.vacuum(keep_last=1)
    lab.trigger("lag")
    assert ids(lab, "lagging") == [1, 3, 4]


def test_a_consumer_that_missed_a_reset_says_so(lab, flowing):
    lab.register(passing("tr", "a@NEW", appended("lagging"), "lag", trigger_by=None))
    flowing(1)
    lab.trigger("lag")
    flowing(2, reset=True)
    with pytest.raises(td.PlanFailed, match=r"Trigger lag with .* reset=True"):
        lab.trigger("lag")
    lab.trigger("lag", reset=True)
    flowing(3)
    assert (ids(lab, "lagging"), ids(lab, "b"), delivered()) == ([2], [2, 3], [[1], [3]])


def test_new_rows_are_owed_batch_by_batch(lab):
    lab.register(passing("pub", Api(), appended("a"), "load"))
    lab.register(passing("sub", "a@NEW", Outbox("append"), "send"))
    Path("down").touch()
    for id in (1, 2):
        put(id)
        with pytest.raises(td.PlanFailed):
            lab.trigger("load")
    Path("down").unlink()
    lab.recover()
    assert delivered() == [[1], [2]]


def test_switching_a_reader_to_new_counts_nothing_again(lab, flowing):
    lab.register(td.transformer("a", "count", name="count")(lambda a: a))
    flowing(1)
    flowing(2)
    lab.register(passing("tr", "a@NEW", appended("count"), "count"))
    lab.refresh()
    flowing(3)
    assert ids(lab, "count") == [1, 2, 3]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(500, 2 * LARGE_PART) | st.integers(500, 5_000), min_size=1, max_size=300)
)
def test_compaction_keeps_every_part_in_order_and_leaves_large_ones(sizes):
    groups = group_parts(sizes)
    assert [index for group in groups for index in group] == list(range(len(sizes)))
    assert all(sizes[index] < LARGE_PART for group in groups if len(group) > 1 for index in group)


def test_many_small_appends_stay_in_few_parts_and_are_rewritten_rarely():
    sizes, written = [], 0
    for _ in range(5_000):
        sizes.append(30_000)
        groups = group_parts(sizes)
        sizes = [sum(sizes[group.start : group.stop]) for group in groups]
        written += sum(size for size, group in zip(sizes, groups, strict=True) if len(group) > 1)
    assert len(sizes) <= MOST_ALLOWED
    assert written < 5 * sum(sizes)
    assert max(sizes) <= sum(sizes) / 16


def test_a_small_table_is_not_compacted_at_every_commit():
    sizes, compactions = [], 0
    for _ in range(150):
        groups = group_parts(sizes := [*sizes, 2_000])
        compactions += len(groups) < len(sizes)
        sizes = [sum(sizes[group.start : group.stop]) for group in groups]
        assert len(sizes) <= 4
    assert compactions <= 50


def test_a_replaced_partition_names_the_version_to_restore(lab, table):
    write = table(mode="partition", key="day")
    write(day=[1, 1], n=[1, 2])
    write(day=[2], n=[3])
    plan = write(day=[1], n=[4])
    assert "it replaced 2 rows of t. To undo this, restore t@2" in plan.runs.row(0)
    lab.restore("t@2")
    assert rows(lab) == [(1, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("mode", ["append", "merge"])
@pytest.mark.parametrize("key", ["*", "^a.*$", "matched", "c1"])
def test_any_column_name_can_be_a_key(lab, table, mode, key):
    write = table(mode=mode, key=key)
    write(**{key: [1], "ab": [0]})
    write(**{key: [2] if mode == "append" else [2, 1], "ab": [5] if mode == "append" else [5, 7]})
    assert rows(lab) == [(1, 0 if mode == "append" else 7), (2, 5)]


def test_types_cannot_clash_where_there_are_no_rows(lab, table):
    write = table(mode="append", key="id")
    write(pl.DataFrame(schema={"id": pl.String}))
    write(id=[1])
    write(pl.DataFrame(schema={"id": pl.String}))
    assert (rows(lab), lab.schema("t")) == ([(1,)], {"id": pl.Int64})


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_name_in_another_case_is_the_same_column(lab, table, mode):
    write = table(mode=mode, key="id")
    write(id=[1], email=["old"])
    assert write(ID=[2], Email=["new"]).notices == []
    assert lab.read("t").collect().to_dicts() == [
        {"id": 1, "email": "old"},
        {"id": 2, "email": "new"},
    ]


def test_a_merge_stops_where_two_spellings_would_share_a_columns_values(lab, table):
    table(mode="merge", key="id")(id=[1], ref=[1])
    both = {"id": [1], "ref": [None], "REF": [3]}  # as two files with two headers give
    with pytest.raises(td.PlanFailed, match="'REF' beside the same name in another case"):
        table(mode="merge", key="id")(**both)
    table(mode="merge", key="id", on_schema_change="force")(**both)
    with pytest.raises(td.PlanFailed, match="'ref' beside the same name in another case"):
        table(mode="merge", key="id")(id=[1], REF=[4])
    assert rows(lab) == [(1, None, 3)]


def test_a_key_in_another_case_is_told_the_tables_spelling(lab, table):
    table(mode="merge", key="id")(id=[1])
    with pytest.raises(td.PlanFailed, match="spells its column 'ID' as 'id'"):
        table(mode="merge", key="ID")(ID=[2])


@pytest.mark.parametrize("policy", ["allow", "add"])
@pytest.mark.parametrize("height", [0, 1])
def test_a_merge_stops_where_a_column_vanishes_as_another_appears(lab, table, policy, height):
    write = table(mode="merge", key="id", on_schema_change=policy)
    write(id=[1], email=["old"])
    with pytest.raises(td.PlanFailed, match=r"\.rename\(\{'mail': 'email'\}\).*'force'"):
        write(pl.DataFrame({"id": [1], "mail": ["new"]}).head(height))
    assert lab.read("t").collect().to_dicts() == [{"id": 1, "email": "old"}]
