from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from math import inf, nan
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tabsdata_lab.exceptions import QueryError, StorageError
from tabsdata_lab.query import comparison
from tabsdata_lab.query.diff import diff_versions


def counts(diff):
    return tuple(diff.counts.values())


def test_a_keyed_diff(store):
    old = store({"id": [1, 2, 3, None], "kg": [1, 2, 3, 4], "tag": list("abcd"), "was": [0] * 4})
    new = store({"tag": list("dXce"), "id": [None, 2, 3, 5], "kg": [4.5, 2.5, 3, 5]}, number=2)
    diff = diff_versions(old, new, ["id"])
    assert diff.added.to_dicts() == [{"tag": "e", "id": 5, "kg": 5.0}]
    assert diff.removed.to_dicts() == [{"id": 1, "kg": 1, "tag": "a", "was": 0}]
    assert diff.changed.columns == [
        "id",
        "changed_columns",
        "tag_old",
        "tag_new",
        "kg_old",
        "kg_new",
    ]
    assert diff.changed.rows() == [
        (None, ["kg"], "d", "d", 4, 4.5),
        (2, ["tag", "kg"], "b", "X", 2, 2.5),
    ]
    assert diff.changes_by_column == {"tag": 1, "kg": 2}
    assert diff.schema_changes.rows() == [
        ("was", "dropped", "Int64", None),
        ("kg", "retyped", "Int64", "Float64"),
    ]
    assert repr(diff) == (
        "<Diff: From t@1 to t@2, by id: 1 row added, 1 removed, 2 changed; "
        "1 column dropped, 1 retyped.>"
    )


def test_the_sp500_files(store, data):
    files = sorted((data / "sp500").glob("*.csv"))
    versions = [store(pl.read_csv(file, truncate_ragged_lines=True)) for file in files]
    diffs = [diff_versions(old, new, ["Symbol"]) for old, new in pairwise(versions)]
    assert list(map(counts, diffs)) == [
        (196, 194, 306),
        (4, 3, 0),
        (32, 32, 106),
        (0, 0, 0),
        (0, 0, 0),
    ]
    assert diffs[3].schema_changes["column"].to_list() == ["Company", "Security"]
    assert not diffs[3].is_empty


ROWS = st.tuples(st.sampled_from([None, 1, 2]), st.sampled_from([None, nan, inf, 0.5]))
PARTS = st.lists(st.lists(ROWS, max_size=3), min_size=1, max_size=2)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PARTS, PARTS, PARTS, st.integers(0, 1))
def test_a_keyless_diff_counts_duplicates(store, shared, before, after, skip):
    def version(parts, skip=0):
        schema = {"a": pl.Int64, "b": pl.Float64}
        return store(*(pl.DataFrame(part, schema, orient="row") for part in parts), skip=skip)

    def tally(frame):
        return Counter(map(repr, frame.lazy().collect().rows()))

    old, new = version(shared + before, min(skip, len(shared[0]))), version(after + shared)
    diff = diff_versions(old, new)
    assert tally(diff.added) == tally(new.frame()) - tally(old.frame())
    assert tally(diff.removed) == tally(old.frame()) - tally(new.frame())
    assert diff.changed.is_empty()


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ([2**53], [2**53 + 1], False),
        ([2**53 + 1], [float(2**53)], False),
        ([2**53], [float(2**53)], True),
        ([0], [-0.0], True),
        ([nan], [-nan], True),
        ([nan], pl.Series([None], dtype=pl.Float32), False),
        ([Decimal("19.99")], [19.99], True),
        ([Decimal("0.10000000000000000001")], [0.1], False),
        ([Decimal(10**37)], [Decimal("0.25")], False),
        ([1], [Decimal("1.00")], True),
        ([7], ["7"], True),
        ([7], ["007"], False),
        ([None], pl.Series([None], dtype=pl.String), True),
        ([date(2024, 5, 1)], [datetime(2024, 5, 1)], True),
        ([datetime(9999, 1, 1)], pl.Series([0]).cast(pl.Datetime("ns")), False),
        (pl.Series([1]).cast(pl.Duration("us")), pl.Series([1000]).cast(pl.Duration("ns")), True),
        (pl.Series([1]).cast(pl.Duration("us")), pl.Series([1001]).cast(pl.Duration("ns")), False),
        (pl.Series([-1], dtype=pl.Int128), pl.Series([2**128 - 1], dtype=pl.UInt128), False),
        ([{"a": 1, "b": 2}], [{"b": 2.0, "a": 1}], True),
    ],
)
def test_columns_compare_by_value_without_loss(store, old, new, same):
    old, new = store({"id": [1], "x": old}), store({"id": [1], "x": new})
    assert counts(diff_versions(old, new, "id")) == (0, 0, not same)
    assert counts(diff_versions(new, old, "x")) == (not same, not same, 0)
    assert counts(diff_versions(old, new)) == (not same, not same, 0)


def test_a_tolerance(store):
    old = {"id": range(6), "x": [1.0, 1.0, nan, inf, None, 1e308], "v": [[{"y": 1.0}]] * 6}
    new = {"id": range(6), "x": [1.05, 1.2, nan, inf, 0.0, -1e308], "v": [[{"y": 1.05}]] * 5 + [[]]}
    diff = diff_versions(store(old), store(new), "id", 0.1)
    assert diff.changed.select("id", diff.flags).rows() == [(1, ["x"]), (4, ["x"]), (5, ["x", "v"])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": ["id"]}, r"\(id\) is not unique in t@1: id=7 is in 2 rows; id=null is in 2 rows"),
        ({"key": ["idd"]}, "t@1 has no column 'idd'. Did you mean 'id'"),
        ({"key": 3}, "A key is a column's name"),
        ({"tolerance": 0.1}, "A tolerance needs a key"),
        ({"key": "n", "tolerance": nan}, "zero or more"),
    ],
)
def test_bad_options(store, options, message):
    version = store({"id": [7, 7, None, None], "n": range(4)})
    with pytest.raises(QueryError, match=message):
        diff_versions(version, version, **options).compute()


def test_a_table_with_no_version(store):
    version = store({"id": [1, 2]}, skip=1)
    assert diff_versions(None, version, "id").added.rows() == [(2,)]
    assert diff_versions(version, None).summary() == (
        "From t@1 to no version: 1 row removed; 1 column dropped."
    )
    assert diff_versions(None, None).is_empty
    assert counts(diff_versions(version, store({"other": [2]}))) == (1, 1, 0)


def test_names_that_the_layout_would_repeat(store):
    old, new = (store({"x_old": [1], "changed_columns": [1], "x": [n]}) for n in (2, 3))
    diff = diff_versions(old, new, ["x_old", "changed_columns"])
    assert diff.changed.select(diff.flags, *diff.pairs["x"]).rows() == [(["x"], 2, 3)]


def test_shared_parts_are_not_read(store, tmp_path):
    parts = {"id": [1]}, {"id": [2]}, {"id": [3]}
    old, new = store(*parts[:2], folder=tmp_path), store(*parts, folder=tmp_path)
    Path(old.paths[1]).unlink()
    assert diff_versions(old, new, "id", unique=True).added.rows() == [(3,)]
    assert diff_versions(old, new).added.rows() == [(3,)]
    with pytest.raises(StorageError, match="is missing"):
        diff_versions(old, new, "id").compute()


@pytest.mark.parametrize("key", ["id", None])
def test_a_large_diff_goes_by_slices_and_through_disk(store, monkeypatch, tmp_path, key):
    monkeypatch.setattr(comparison, "SLICE_ROWS", 100)
    monkeypatch.setattr(comparison, "MEMORY_BYTES", 3000)
    before = pl.DataFrame({"id": [None, *range(999)], "n": 0})
    after = pl.DataFrame({"id": [None, *range(-1, 998)], "n": 1})
    old, new = (store(*frame.iter_slices(50), folder=tmp_path) for frame in (before, after))
    diff = diff_versions(old, new, key).compute()
    for path in old.paths + new.paths:
        Path(path).unlink()
    if key:
        assert counts(diff) == (1, 1, 999)
        assert diff.page("changed", 500, 2)["id"].to_list() == [499, 500]
        assert diff.changed["id"].to_list() == [None, *range(998)]
    else:
        assert_frame_equal(diff.page("removed", 990, 100), before[990:])
        assert_frame_equal(diff.added, after)


@pytest.mark.parametrize("options", [{}, {"key": "id"}, {"key": "id", "tolerance": 0.5}])
def test_columns_that_are_packed_compare_as_the_others_do(store, monkeypatch, options):
    before = pl.DataFrame(
        {
            "id": range(6),
            "x": [nan, 0.0, None, 1.0, 1.0, 5.0],
            "wide": pl.Series([1, 2, 3, None, 5, 6], dtype=pl.Int128),
            "list": [[1]] * 6,
            "retyped": 1,
            "text": pl.Series([*"abcde", None], dtype=pl.Categorical),
        }
    )
    after = before.with_columns(
        pl.col("id").replace(5, 6),
        pl.col("wide").replace(3, None),
        pl.col("retyped").cast(pl.Float64),
        x=pl.Series([nan, -0.0, None, 1.25, None, 5.0]),
    )
    old, new = store(before), store(after.select(reversed(after.columns)))
    flat = diff_versions(old, new, **options).compute()
    monkeypatch.setattr(comparison, "_FEWEST_PACKED", 1)
    packed = diff_versions(old, new, **options)
    for kind in ("added", "removed", "changed"):
        assert_frame_equal(getattr(packed, kind), getattr(flat, kind))
    assert packed.changes_by_column == flat.changes_by_column
