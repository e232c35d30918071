"""`table@HISTORY`, and the names that it and `@CHANGES` take from tags."""

import os
import random
import shutil
from itertools import pairwise
from math import nan
from pathlib import Path

import polars as pl
import pytest
from formats.write_fixture import KEY
from history import snapshots
from polars.testing import assert_frame_equal
from support import database, fail_if, failing, passing, stopped

import tabsdata_lab as td
from tabsdata_lab.exceptions import (
    Conflict,
    InvalidReference,
    NotFound,
    QueryError,
    RegistrationError,
)
from tabsdata_lab.query import history

SEEDS = int(os.environ.get("TDLAB_HISTORY_SEEDS", "1"))
AS_OF = "FROM t@HISTORY WHERE _valid_from <= $at AND coalesce($at < _valid_to, true)"


def declare(lab, mode="replace", key="id"):
    table = td.Table("t", mode, key, on_schema_change="force")
    lab.register(passing("pub", "in.parquet", table, "load"))


def load(lab, rows=None, **columns):
    (pl.DataFrame(columns) if rows is None else rows).write_parquet("in.parquet")
    return lab.trigger("load")


def states(lab, ref="t@HISTORY"):
    """Its rows, with version numbers in place of the times."""
    numbers = dict(lab.versions("t").select("committed_at", "version").iter_rows()) | {None: None}
    rows = lab.read(ref).collect().rows()
    return [(*values, numbers[start], numbers[end]) for *values, start, end in rows]


def assert_agrees_with_time_travel(lab):
    for at in lab.versions("t")["committed_at"]:
        then, found = lab.read(f"t@{at.isoformat()}").collect(), lab.sql(AS_OF, {"at": at})
        assert_frame_equal(
            found.select(then.columns), then, check_row_order=False, check_dtypes=False
        )
        others = found.drop(*then.columns, "_valid_from", "_valid_to")
        assert all(column.is_null().all() for column in others)


@pytest.mark.parametrize("reached", ["embedded", "served"])
def test_a_row_for_each_state(lab):
    declare(lab)
    load(lab, id=[1, 2, 3], v=[1.0, nan, None])
    load(lab, id=[3, 2, 4], v=[None, nan, 4.0])
    lab.trigger("load")
    load(lab, id=[1, 3, 4], v=[1.0, 3.0, 4.0])
    lab.restore("t@1")
    assert str(states(lab)) == str(
        [
            *[(1, 1.0, 1, 2), (1, 1.0, 4, None), (2, nan, 1, 4), (2, nan, 5, None)],
            *[(3, None, 1, 4), (3, 3.0, 4, 5), (3, None, 5, None), (4, 4.0, 2, 5)],
        ]
    )
    found = lab.read("t@HISTORY")
    assert isinstance(found, td.TableFrame)
    assert found.dtypes[2:] == [pl.Datetime("us", "UTC")] * 2
    assert_frame_equal(lab.sql("FROM T@HISTORY"), found.collect())
    assert lab.sql("FROM t@HISTORY JOIN t USING (id) SELECT count(*)").item() == 7
    assert_agrees_with_time_travel(lab)


def test_columns_come_go_and_change_their_type(lab):
    declare(lab)
    load(lab, id=[1, 2], a=[1, 2])
    load(lab, id=[1, 2], a=[1.0, 2.0], b=[None, "x"])
    load(lab, pl.DataFrame(schema={"id": pl.String}))
    load(lab, pl.DataFrame())
    load(lab, b=["x"], id=[2])
    assert states(lab) == [
        (1, 1.0, None, 1, 3),
        (2, 2.0, None, 1, 2),
        (2, 2.0, "x", 2, 3),
        (2, None, "x", 5, None),
    ]
    load(lab, id=[2], a=["two"])
    assert [row[:2] for row in states(lab)[:2]] == [(1, "1"), (1, "1.0")]


def test_tables_that_share_files_and_start_with_no_rows(lab):
    for table, empty in (("other", {"id": pl.String}), ("t", {"id": pl.Int64})):
        lab.register(passing("pub", "in.parquet", td.Table(table, key="id"), "load"))
        load(lab, pl.DataFrame(schema=empty))
        assert lab.sql(f"FROM {table}@HISTORY").shape == (0, 3)
        load(lab, id=[1])
        assert lab.sql(f"SELECT id FROM {table}@HISTORY").rows() == [(1,)]


def test_an_erased_key_has_no_history(lab):
    declare(lab)
    for n in range(3):
        load(lab, id=[1, 2], v=[n, n // 2])
    assert len(states(lab)) == 5
    lab.erase({"t": "id = 1"})
    assert states(lab) == [(2, 0, 1, 3), (2, 1, 3, None)]


def test_a_developers_query_and_a_reader_without_the_right(lab, team):
    declare(lab)
    team.user("dev", main="read develop").register(td.sql_transformer("FROM t@HISTORY", "h"))
    load(lab, id=[1])
    load(lab, id=[2])
    assert states(lab, "h") == [(1, 1, 2), (2, 2, None)]
    with pytest.raises(NotFound, match="no table"):
        team.user("other", sales="read").read("t@HISTORY")


def test_versions_from_before_the_key(lab):
    declare(lab, key=None)
    load(lab, name=["a"])
    load(lab, id=[1, 1, 1, None], name=["a", "a", "b", "c"])
    declare(lab, key="name")
    load(lab, id=[1, 1], name=["a", "b"])
    declare(lab)
    load(lab, id=[1, 2], name=["a", "a"])
    assert sorted(states(lab), key=str) == [
        *[(("a", 1, 2, 3)), ("a", 1, 2, None), ("a", 2, 4, None), ("a", None, 1, 2)],
        *[("b", 1, 2, 4), ("c", None, 2, 3)],
    ]
    assert_agrees_with_time_travel(lab)


def test_types_and_awkward_names_survive(lab):
    declare(lab, key=["*", "position"])
    odd = {
        "e": pl.Series(["b"], dtype=pl.Enum(["b", "a"])),
        "wide": pl.Series([2**100], dtype=pl.Int128),
        "nested": [[{"x": None, "y": nan}]],
        "zoned": pl.Series([0], dtype=pl.Datetime("ms", "Europe/Oslo")),
        "time": pl.Series([1], dtype=pl.Time),
        "span": pl.Series([1000], dtype=pl.Duration("ns")),
    }
    for n in (1, 2):
        rows = pl.DataFrame({"*": [1], "position": ["k"], **odd, "_valid_from": [n]})
        load(lab, rows)
    found = lab.read("t@HISTORY").collect()
    assert found.columns == [*rows.columns, "__valid_from", "_valid_to"]
    assert found.dtypes[:-2] == rows.dtypes
    assert str(found.row(1)[:-2]) == str(rows.row(0))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_it_agrees_with_time_travel_through_patches(lab, seed, monkeypatch):
    monkeypatch.setattr(history, "CELLS_AT_ONCE", 50)
    chance, size = random.Random(seed), 40_000
    declare(lab, "merge")
    load(lab, pl.select(id=pl.int_range(size), v=pl.int_range(size).hash(seed)))
    for step in range(14):
        ids = chance.sample([*range(8), *range(size - 4, size + 4)], 4)
        values = pl.Series(chance.choices([0, 1, None], k=4), dtype=pl.UInt64)
        load(lab, id=ids, v=values, _change=chance.choices(["insert", "delete"], [3, 1], k=4))
        if step == 9:
            lab.restore(f"t@{chance.randrange(1, 9)}")
        if chance.random() < 0.2:
            lab.read("t@HISTORY")
    assert any(lab._files_of(f"t@{n}").indexes for n in range(2, 9))
    assert_agrees_with_time_travel(lab)
    rows = lab.sql("FROM t@HISTORY WHERE id < 8").rows()
    assert not any(a[:2] == b[:2] and a[3] == b[2] for a, b in pairwise(rows))


def test_it_is_the_same_after_packing(lab):
    snapshots.register(lab, key="id")
    first, second, third = snapshots.snapshots(3)
    snapshots.publish(lab, first, second.reverse(), third)
    before = lab.sql("FROM t@HISTORY")
    lab.vacuum()
    assert snapshots.packed(lab) == [1, 2]
    assert before.height == first.height + 24
    assert_frame_equal(lab.sql("FROM t@HISTORY"), before)


def test_only_new_versions_are_compared(lab, monkeypatch):
    declare(lab)
    compared, compare = [], history._compared

    def noting(stored, ranges, is_unique):
        compared.append(ranges["version"].unique().sort().to_list())
        return compare(stored, ranges, is_unique)

    monkeypatch.setattr(history, "_compared", noting)
    for n in range(4):
        load(lab, id=[1], v=[n])
        if n > 1:
            assert len(states(lab)) == len(states(lab)) == n + 1
    assert compared == [[2, 3], [4]]


@pytest.mark.parametrize("reached", ["embedded", "served"])
def test_refusals(lab):
    declare(lab, key=None)
    with pytest.raises(NotFound, match="no version yet"):
        lab.read("t@HISTORY")
    load(lab, id=[1])
    with pytest.raises(QueryError, match=r"t@HISTORY needs a key.*td.Table\('t', key="):
        lab.sql("FROM t@HISTORY")
    for mode, key in [("replace", None), ("partition", "id")]:
        declare(lab, mode, key)
        with pytest.raises(RegistrationError, match="t@HISTORY needs a key"):
            lab.register(td.sql_transformer("FROM t@HISTORY", "h"))
    for call in (lab.read, lab.schema, lambda ref: lab.sql(f"FROM {ref}")):
        with pytest.raises(InvalidReference, match=r"only a function's input.*diff t@.*t@HISTORY"):
            call("t@CHANGES")
    for call in (lab.page, lab.restore, lab.provenance, lambda ref: lab.diff(ref, "t")):
        with pytest.raises(InvalidReference, match="Query it with `sql`"):
            call("t@HISTORY")
    for ref in ("t@1@HISTORY", "t@HEAD^..HEAD@HISTORY", "t@1..2@HISTORY", "t@@HISTORY"):
        with pytest.raises(InvalidReference, match=r"as in orders@7..HEAD@HISTORY"):
            lab.read(ref)


def test_a_writer_that_comes_later_with_no_key(lab):
    lab.register(passing("tr", "t@HISTORY", "h", "keep"))
    declare(lab, key=None)
    stopped(load, lab, id=[1], naming=["t@HISTORY needs a key"])


def test_after_a_vacuum_it_says_where_the_history_starts(lab):
    declare(lab)
    for n in range(4):
        load(lab, id=[1, 2], v=[0, n])
    states(lab)
    lab.vacuum(keep_last=2)
    with pytest.raises(NotFound, match=r"t@2 has been removed.*read t@3..HEAD@HISTORY"):
        lab.read("t@HISTORY")
    assert states(lab, "t@3..HEAD@HISTORY") == [(1, 0, 3, None), (2, 2, 3, 4), (2, 3, 4, None)]
    lab.register(td.sql_transformer("FROM t@HISTORY", "h", name="keep"))
    stopped(lab.trigger, "keep", naming=["t@2", "t@3..HEAD@HISTORY"])
    lab.register(td.sql_transformer("FROM t@3..HEAD@HISTORY", "h", name="keep"))
    lab.trigger("keep")
    assert states(lab, "h") == states(lab, "t@3..HEAD@HISTORY")


def test_a_clock_that_went_back_and_a_version_that_was_never_the_newest(lab):
    declare(lab)
    for n in range(3):
        load(lab, id=[n])
    database("UPDATE commits SET at = at - 3600000000 WHERE id = 2", path=lab.path / "catalog.db")
    with pytest.raises(Conflict, match=r"wrong clock.*read t@2..HEAD@HISTORY"):
        lab.read("t@HISTORY")
    database('UPDATE versions SET "commit" = 3 WHERE number = 2', path=lab.path / "catalog.db")
    assert states(lab) == [(0, 1, 3), (2, 3, None)]


def test_a_function_gets_the_times_of_the_commits(lab):
    declare(lab)
    lab.register(passing("tr", "t@HISTORY", "whole", "keep"))
    merged = td.Table("merged", "merge", ["id", "_valid_from"])
    lab.register(td.sql_transformer("FROM t@HISTORY", merged))
    lab.register(td.sql_transformer("FROM whole", "further"))

    def assert_all_have_it():
        for name in ("whole", "merged", "further"):
            assert sorted(states(lab, name), key=str) == sorted(states(lab), key=str)

    lab.tag("empty")
    load(lab, id=[1, 2], v=[1, 2])
    lab.trigger("load")
    lab.trigger("load")
    assert not lab.vacuum(keep_last=1).versions.get("t")
    load(lab, id=[1, 3], v=[5, 3])
    assert_all_have_it()
    pl.DataFrame({"id": [1], "v": [6]}).write_parquet("in.parquet")
    preview = lab.preview("load")
    assert preview.diffs["merged"].counts == {"added": 1, "removed": 0, "changed": 2}
    preview.commit()
    assert_all_have_it()
    lab.restore("empty")
    load(lab, id=[1], v=[6])
    assert_all_have_it()
    assert states(lab)[2:4] == [(1, 6, 5, 6), (1, 6, 7, None)]


@pytest.mark.parametrize("form", ["HISTORY", "INITIAL..HEAD"])
def test_a_vacuum_keeps_repeats(lab, form):
    declare(lab)
    lab.register(td.sql_transformer(f"FROM t@{form}", "h"))
    for _ in range(3):
        load(lab, id=[1])
    assert "t" not in lab.vacuum(keep_last=1).versions


def test_batches_that_were_owed(lab):
    declare(lab, "merge")

    @td.transformer("t@HISTORY", td.Table("sizes", "append"), trigger_by="t")
    def count(states):
        fail_if("down")
        return states.select(pl.len())

    lab.register(count)
    failing("down", load, lab, id=[1], v=[1])
    failing("down", load, lab, id=[1], v=[2])
    assert not lab.vacuum(keep_last=1).versions
    load(lab, id=[1], v=[3])
    assert lab.read("sizes").collect()["len"].to_list() == [1, 2, 3]


def test_a_query_reads_the_history_of_its_own_output(lab):
    declare(lab)
    query = "FROM t UNION ALL BY NAME SELECT id + 10 AS id FROM own@HISTORY WHERE _valid_to IS NULL"
    lab.register(td.sql_transformer(query, td.Table("own", key="id")))
    load(lab, id=[1])
    load(lab, id=[2])
    assert lab.read("own").collect()["id"].to_list() == [2, 11]


def test_only_the_capitals_are_taken_from_tags(lab):
    declare(lab)
    load(lab, id=[1])
    with pytest.raises(NotFound, match="HISTORY are written in capitals"):
        lab.read("t@history")
    for name in ("changes", "History"):
        lab.tag(name)
        assert lab.sql(f"FROM t@{name}").columns == ["id"]
        with pytest.raises(InvalidReference, match="cannot name a tag"):
            lab.tag(name.upper())


@pytest.mark.parametrize("word", ["HISTORY", "CHANGES"])
def test_a_tag_of_the_first_release_keeps_its_meaning(word, monkeypatch):
    monkeypatch.setenv("TDLAB_KEY", KEY)
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "format-1.zip")
    query = f"FROM stock@{word}"
    database(
        f"UPDATE tags SET name = '{word}'",
        f"UPDATE function_versions SET spec = json_set(spec, '$.sql', '{query}', "
        f"'$.inputs[0].reference', 'main/stock@{word}') WHERE function = 'main/total'",
        path=".tdlab/catalog.db",
    )
    with td.Lab() as lab:
        then = lab.read("stock@1").collect()
        lab.trigger("total")
        assert_frame_equal(lab.read("total").collect(), then)
        assert_frame_equal(lab.sql(f"FROM stock@tag:{word}"), then)
        for refused in (
            lambda: lab.sql(query),
            lambda: lab.diff(f"stock@{word}", "stock"),
            lambda: lab.register(td.sql_transformer(query, "total")),
        ):
            with pytest.raises(InvalidReference, match=f"ambiguous.*write stock@tag:{word}"):
                refused()
        assert "_valid_to" in lab.sql("FROM stock@1..HEAD@HISTORY")
        lab.restore(word)
        lab.untag(word)
        assert "_valid_to" in lab.sql("FROM stock@HISTORY")
