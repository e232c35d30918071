from datetime import date
from math import nan

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query import batches, changes
from tabsdata_lab.query.changes import changes_between


@pytest.fixture
def feed(store):
    def feed(old, new, key=("id",)):
        return changes_between(old and store(old), store(new, number=2), key).collect()

    return feed


def test_deletes_then_updates_in_pairs_then_inserts_in_order(feed):
    old = {"kg": [1.0, nan, None, 4.0, None, 6.0], "id": [1, 2, 3, 4, 5, 6]}
    new = {"kg": [9.0, nan, None, None, 5.0, 7.0], "id": [9, 2, 3, 4, 5, 7]}
    assert feed(old, new).rows() == [
        (1.0, 1, "delete"),
        (6.0, 6, "delete"),
        (4.0, 4, "update_old"),
        (None, 4, "update_new"),
        (None, 5, "update_old"),
        (5.0, 5, "update_new"),
        (9.0, 9, "insert"),
        (7.0, 7, "insert"),
    ]
    assert feed(new, new).schema == {"kg": pl.Float64, "id": pl.Int64, "_change": pl.String}
    assert feed(new, new).is_empty()


def test_the_first_feed_is_a_scan(store):
    first = changes_between(None, store({"id": [2, 1]}), ["id"])
    assert first.collect().rows() == [(2, "insert"), (1, "insert")]
    assert "Parquet SCAN" in first.explain()


def test_a_version_with_no_columns_has_no_rows(feed):
    assert feed({"id": [1]}, {}).rows() == [(1, "delete")]
    assert feed(None, {}).shape == (0, 0)


@pytest.mark.parametrize(
    ("old", "new", "was", "now"),
    [
        ({}, {"v": [None]}, None, None),
        ({"v": [1]}, {"v": [1.0]}, 1.0, 1.0),
        ({"v": [1.5]}, {"v": [1]}, 1.5, 1.0),
        ({"v": [1]}, {"v": ["1"]}, "1", "1"),
        ({"v": ["1"]}, {"v": [2]}, 1, 2),
        ({"v": ["one"]}, {"v": [2]}, "one", "2"),
        ({"v": ["soon"]}, {"v": [date(2026, 3, 1)]}, "soon", "2026-03-01"),
    ],
)
def test_an_added_or_retyped_column_updates_every_row(feed, old, new, was, now):
    found = feed({"id": [1], **old}, {"id": [1], **new})
    assert found.rows() == [(1, was, "update_old"), (1, now, "update_new")]


def test_a_dropped_column_is_left_out(feed):
    found = feed({"id": [1, 2], "gone": [1, 2]}, {"id": [2]})
    assert found.to_dicts() == [{"id": 1, "_change": "delete"}]


def test_names_that_are_patterns_or_the_diffs_own(feed):
    names = ["changed_columns", "*", "^a$", "*_old"]
    old, new = ({name: [1 if name == names[0] else n] for name in names} for n in (1, 2))
    for more in ({}, {"a": ["x"]}):
        found = feed(old, new | more, names[:1])
        assert found.columns == [*names, *more, "_change"]
        assert [row[:4] for row in found.rows()] == [(1, 1, 1, 1), (1, 2, 2, 2)]


def test_a_large_feed_is_paged_and_spooled(feed, monkeypatch):
    old, new = {"id": range(50), "v": [0] * 50}, {"id": range(20, 70), "v": [1] * 50}
    whole = feed(old, new)
    monkeypatch.setattr(changes, "PAGE_CELLS", 14)
    monkeypatch.setattr(batches, "MEMORY_BYTES", 1000)
    assert whole.height == 100
    assert_frame_equal(feed(old, new), whole)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (None, {"id": [1], "_change": ["x"]}, "t@2 has a column _change of its own"),
        ({"id": [1, 1]}, {"id": [1]}, "not unique in t@1: id=1 is in 2 rows. To start"),
        ({"no": [1]}, {"id": [1]}, "t@1 has no column 'id'. To start"),
        ({"id": [1], "v": [[1]]}, {"id": [1], "v": [1]}, "changed its type.*reset=True"),
    ],
)
def test_refusals(feed, old, new, message):
    with pytest.raises(QueryError, match=message):
        feed(old, new)
