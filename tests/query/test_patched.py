"""Every reader answers alike for a version with patches, and for its rows stored plainly."""

import os
import random
import threading
from dataclasses import replace
from datetime import time, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabsdata_lab.exceptions import QueryError, StorageError
from tabsdata_lab.query import patched
from tabsdata_lab.query.diff import diff_versions
from tabsdata_lab.query.explorer import page, profile
from tabsdata_lab.query.limits import Limits, limited
from tabsdata_lab.query.parser import parse_statement
from tabsdata_lab.query.row_order import need_of

SEEDS = range(int(os.environ.get("TDLAB_PATCH_SEEDS", "4")))


@pytest.fixture(autouse=True)
def small_versions_are_overlaid(monkeypatch):
    monkeypatch.setattr(patched, "SMALL_BYTES", 0)


def rows_of(ids, salt):
    return pl.DataFrame({"id": ids}, {"id": pl.Int64}).with_columns(
        g=pl.col("id").hash(salt) % 3, v=pl.format("{}/{}", "id", pl.lit(salt))
    )


def versions_for(seed, store, patch):
    """Updates, deletes, inserts and moves of a few rows, and with an odd seed a shuffle."""
    rng, first = random.Random(seed), rows_of(range(400), 0)
    versions = [store(*first.iter_slices(rng.choice([400, 150])))]
    for salt in range(1, 4):
        ids = versions[-1].frame().collect()["id"].to_list()
        positions, updated = list(range(len(ids))), rng.sample(range(len(ids)), 4)
        for n, position in enumerate(updated):
            positions[position] = len(ids) + n
        positions.insert(rng.choice([0, 150, 999]), len(ids) + 4)
        positions.pop(rng.randrange(len(ids)))
        positions.insert(rng.randrange(99), positions.pop(rng.randrange(100, len(ids))))
        if seed % 2 and salt == 3:
            rng.shuffle(positions)
        added = rows_of([*(ids[position] for position in updated), 1000 + salt], salt)
        versions.append(patch(versions[-1], added, positions))
    return versions


def plain(store, stored):
    return store(stored.frame().collect(), number=stored.number)


@pytest.mark.parametrize("seed", SEEDS)
def test_sql_and_pages(store, patch, sql, seed):
    versions = versions_for(seed, store, patch)
    head = replace(versions[-1], skip=[0, 0, 7, 390][seed % 4])
    assert isinstance(patched.scannable(head), patched.Overlay) == (seed % 2 == 0)
    same = plain(store, head)
    for query in (
        "SELECT v FROM t WHERE g = 1",
        "FROM t LIMIT 5 OFFSET 3",
        "FROM t WHERE g < 2 LIMIT 5 OFFSET 3",
        "FROM t LIMIT 0",
        "SELECT list(v), first(v), last(v) FROM t",
        "SELECT v, row_number() OVER () FROM t ORDER BY v",
        "SELECT g, count(*), min(v), sum(id) FROM t GROUP BY g ORDER BY g",
        "SELECT count(*) FROM t",
        "DESCRIBE t",
    ):
        assert_frame_equal(sql(query, t=head, confined=True), sql(query, t=same))
    query = "SELECT v, _version FROM t@1..4 WHERE g > 0"
    assert_frame_equal(sql(query, t=versions), sql(query, t=[plain(store, v) for v in versions]))
    for options in ({}, {"sort": [("g", True)]}, {"filters": [("g", "=", 1)]}, {"search": "/3"}):
        found, right = (page(each, offset=1, limit=60, **options) for each in (head, same))
        assert_frame_equal(found.rows, right.rows)
        assert found.total == right.total
    assert profile(head, ["g", "v"]) == profile(same, ["g", "v"])
    streamed = pl.concat(patched.leading_rows(versions[-1], 250, 100))
    assert_frame_equal(streamed, versions[-1].frame().head(250))


@pytest.mark.parametrize("seed", SEEDS)
def test_diffs(store, patch, seed):
    versions = versions_for(seed, store, patch)
    rewritten = plain(store, versions[2])
    for pair in (versions[2:], (versions[3], versions[0]), (versions[1], rewritten)):
        key = random.Random(seed).choice(["id", None])
        found, right = (
            diff_versions(*pair, key),
            diff_versions(*(plain(store, v) for v in pair), key),
        )
        for kind in ("added", "removed", "changed"):
            assert_frame_equal(getattr(found, kind), getattr(right, kind))


def test_a_diff_reads_only_the_rows_that_differ(store, patch, tmp_path):
    old = store(rows_of(range(50), 0), rows_of(range(50, 99), 0), folder=tmp_path)
    new = patch(old, rows_of([60], 1), [*reversed(range(60)), 99, *range(61, 99)])
    assert [side.frame().collect()["v"].item() for side in patched.unshared(old, new)] == [
        "60/0",
        "60/1",
    ]
    Path(old.paths[1]).unlink()
    with pytest.raises(StorageError, match="is missing"):
        diff_versions(old, new).compute()


def test_a_stored_row_that_a_version_has_twice(store, patch, sql):
    old = store({"n": range(40)})
    new = patch(old, {"n": [40]}, [*range(20), 18, 19, *range(20, 41), 40])
    assert sql("SELECT n FROM t", t=new).equals(new.frame().collect())
    assert sorted(diff_versions(old, new).added["n"]) == [18, 19, 40, 40]


@pytest.mark.parametrize("kept", [[], [*range(9), *range(10, 40)]])
def test_a_patch_that_only_drops_rows(store, patch, sql, kept):
    old = store({"n": range(40)})
    new = patch(old, old.frame().clear(), kept)
    assert sql("SELECT n FROM t", t=new)["n"].to_list() == kept
    assert page(new, offset=0, limit=99, sort=[("n", False)]).rows["n"].to_list() == kept
    assert diff_versions(old, new).counts["removed"] == 40 - len(kept)


def test_awkward_names_and_types(store, patch, sql):
    n = pl.int_range(41)
    rows = pl.select(
        n.alias("row"),
        n.cast(pl.Int128).alias("*"),
        n.cast(pl.Float16).alias("^a$"),
        (n * timedelta(days=1)).alias(""),
        (n * Decimal("0.5")).alias("file_row_number"),
        pl.lit(None).alias("file_index"),
        pl.lit("b", pl.Enum(["b", "a"])).alias("tie"),
        pl.struct(a=n, A=pl.lit(None)).alias("c0"),
        pl.concat_arr(n, n).alias("C0"),
        n.cast(pl.String).cast(pl.Categorical).alias("file"),
        n.cast(pl.Datetime("ns", "Asia/Tokyo")).alias("position"),
    )
    head = patch(store(rows[:20], rows[20:40]), rows[40:], [*range(9), 40, *range(10, 40)])
    assert isinstance(patched.scannable(head), patched.Overlay)
    same = plain(store, head)
    for query in ("FROM t WHERE row >= 0", "FROM t ORDER BY row", "DESCRIBE t"):
        assert_frame_equal(sql(query, t=head), sql(query, t=same))
    pages = (page(each, offset=0, limit=99, sort=[("tie", True)]).rows for each in (head, same))
    assert_frame_equal(*pages)
    assert_frame_equal(diff_versions(store(rows[:40]), head, "row").added, rows[40:])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM t WHERE text::INT >= 0",
        "SELECT count(text::INT + 1) FROM t WHERE n < 99",
        "SELECT count(*) FROM t JOIN range(99) ON text::INT = range",
        "SELECT count(*) FROM (FROM t WHERE 99 // n > 0 LIMIT 99)",
        "SELECT count(at_ + INTERVAL 1 HOUR) FROM t",
    ],
)
@pytest.mark.parametrize("step", [40, 20])
def test_a_row_that_was_replaced_cannot_fail_a_query(store, patch, sql, query, step):
    good = pl.DataFrame({"text": "1", "n": range(1, 41), "at_": time(1)})
    bad = pl.DataFrame({"text": "one", "n": [0], "at_": pl.Series([1]).cast(pl.Time)})
    old = store(*pl.concat([bad, good[1:]]).iter_slices(step))
    assert sql(query, t=patch(old, good[:1], [40, *range(1, 40)])).item() == 40


@pytest.mark.parametrize(
    ("need", "query"),
    [
        ("count", "SELECT count(*) + 1 FROM t"),
        ("rows", "SELECT count(*) FROM t JOIN t u USING (a)"),
        ("rows", "SELECT count(#1) FROM t"),
        ("rows", "SELECT a FROM t ORDER BY a LIMIT 3"),
        ("rows", "SELECT list(a ORDER BY a), rank() OVER (ORDER BY g) FROM t GROUP BY g"),
        ("rows", "WITH s AS (SELECT g, sum(a) FROM t GROUP BY ALL) FROM s LIMIT 1"),
        ("rows", "FROM t JOIN u ON t.a = u.a"),
        (7, "SELECT a, * FROM t LIMIT 3 OFFSET 4"),
        ("order", "FROM t LIMIT 3%"),
        ("order", "FROM t OFFSET 3"),
        ("order", "FROM t LIMIT 3 OFFSET $n"),
        ("order", "FROM t WHERE a LIMIT 3"),
        ("order", "SELECT unnest(a) FROM t LIMIT 3"),
        ("order", "SELECT a FROM t GROUP BY ALL LIMIT 3"),
        ("order", "WITH s AS (FROM t) FROM s"),
        ("order", "SELECT a, (SELECT count(*) FROM u), sum(a) OVER (ORDER BY a) FROM t"),
        ("order", "SELECT sum(a) FROM (FROM t LIMIT 3)"),
        ("order", "SELECT sum(a) FROM t WHERE a IN (SELECT a FROM t OFFSET 3)"),
        ("order", "SELECT max(a) FROM t UNION ALL SELECT a FROM t"),
        ("order", "SELECT g, string_agg(a) FROM t GROUP BY g ORDER BY g"),
        ("order", "SELECT g, json_group_array(a) FROM t GROUP BY g"),
        ("order", "SELECT ARRAY(SELECT a FROM t)"),
        ("order", "SELECT DISTINCT ON (g) a FROM t ORDER BY g"),
        ("order", "SELECT lag(a) OVER w FROM t WINDOW w AS (PARTITION BY g) ORDER BY 1"),
        ("order", "FROM t POSITIONAL JOIN u ORDER BY 1"),
        ("order", "PIVOT t ON g USING first(a) ORDER BY 1"),
    ],
)
def test_rows_are_sorted_only_where_their_order_shows(need, query):
    assert need_of(parse_statement(query)) == need


def test_writing_out_is_held_to_a_servers_limit_on_disk(store, patch):
    head = patch(store({"n": [5, 6]}), {"n": [7, 8]}, [2, 1])
    with limited(Limits(spill_mb=1e-6)), pytest.raises(QueryError, match="of disk"):
        profile(head)


def test_copies_of_rows_are_soon_removed(store, patch):
    head = patch(store({"n": [1, 2]}), {"n": [3, 4]}, [2, 1])
    copy = Path(patched.written_out(head).paths[0])
    assert copy.exists()
    (timer,) = (t for t in threading.enumerate() if getattr(t, "function", 0) is patched._forget)
    timer.cancel()
    timer.function()
    assert not copy.exists()
