"""Delta and Iceberg tables in a local folder, through real dlt, delta-rs and pyiceberg."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from connectors.cloud.loopback import run
from connectors.databases.servers import need

import tabsdata_lab as td
from tabsdata_lab.exceptions import DestinationError


@pytest.fixture(autouse=True)
def libraries_are_installed():
    need("dlt", "deltalake", "pyiceberg")


def write(table_format, mode, columns):
    target = td.DltDestination(
        "filesystem",
        "Daily Sales",
        "shop",
        if_table_exists=mode,
        key="id" if mode == "merge" else None,
        table_format=table_format,
        options={"bucket_url": Path("lake").absolute().as_uri()},
    )
    run(target, pl.LazyFrame(columns))


def files():
    return sorted(Path("lake/shop/daily_sales").rglob("*"))


def delta_rows():
    return pl.read_delta("lake/shop/daily_sales").sort("id").rows()


@pytest.mark.parametrize(
    ("mode", "first", "second"),
    [
        ("merge", 20, 21.5),
        ("merge", Decimal("1.5"), Decimal("1.257")),
        ("merge", date(2025, 1, 1), datetime(2025, 1, 1, 9)),
        ("merge", 1, date(2025, 1, 1)),
        ("merge", 1.5, 2**53 + 1),
        ("merge", [1], [1.5]),
        ("merge", {"a": [1]}, {"a": [1.5]}),
        ("append", Decimal("1.5"), 1.257),
        ("append", date(2025, 1, 1), "2025-01-01 09:00:00"),
        ("append", True, 5),
        ("append", 1, "007"),
        ("replace", date(2025, 1, 1), datetime(2025, 1, 1, 9)),
    ],
    ids=str,
)
def test_a_value_that_a_delta_column_would_change_is_refused(mode, first, second):
    write("delta", mode, {"id": [1], "Net Value": [first]})
    before = files()
    with pytest.raises(DestinationError, match=r"column 'Net Value.*would round or change"):
        write("delta", mode, {"id": [1], "Net Value": [second], "more": ["x"]})
    assert (files(), delta_rows()) == (before, [(1, first)])


def test_values_of_another_type_that_fit_are_merged():
    same = {"span": [timedelta(seconds=1)], "clock": [time(9)], "tags": [["a"]]}
    first = {
        "n": [1],
        "x": [1.5],
        "price": [Decimal("1.25")],
        "s": ["a"],
        "day": [date(2025, 1, 1)],
    }
    second = {"n": [21.0], "x": [2], "price": [19.99], "s": [7], "day": ["2025-01-02"]}
    write("delta", "merge", {"id": [1], **first, **same})
    write("delta", "merge", {"id": [1], **second, **same, "more": [0.5]})
    [row] = delta_rows()
    assert row[:7] == (1, 21, 2.0, Decimal("19.99"), "7", date(2025, 1, 2), 10**6)
    assert row[-2:] == (["a"], 0.5)


def test_an_append_still_adds_a_field_to_a_struct():
    write("delta", "append", {"id": [1], "v": [{"a": 1}]})
    write("delta", "append", {"id": [2], "v": [{"a": 2, "b": 3}]})
    assert delta_rows() == [(1, {"a": 1, "b": None}), (2, {"a": 2, "b": 3})]


def test_an_iceberg_merge_writes_no_row_before_one_that_does_not_fit():
    write("iceberg", "merge", {"id": [0], "v": [Decimal("1.5")]})
    before = files()
    values = [Decimal("2.500")] * 1_000 + [Decimal("1.257")]
    with pytest.raises(DestinationError, match=r"1\.257"):
        write("iceberg", "merge", {"id": range(1_001), "v": values})
    assert files() == before


def test_iceberg_still_widens_a_column():
    from pyiceberg.table import StaticTable

    write("iceberg", "append", {"n": pl.Series([1], dtype=pl.Int32)})
    write("iceberg", "append", {"n": [2**40]})
    newest = max(Path("lake/shop/daily_sales/metadata").absolute().glob("*.metadata.json"))
    rows = StaticTable.from_metadata(str(newest)).scan().to_arrow()
    assert sorted(rows["n"].to_pylist()) == [1, 2**40]


@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
def test_a_merge_stops_at_a_column_that_may_have_been_renamed(table_format):
    write(table_format, "merge", {"id": [1], "email": ["a"]})
    before = files()
    with pytest.raises(DestinationError, match="lacks 'email' and brings 'mail'"):
        write(table_format, "merge", {"id": [1], "mail": ["b"]})
    assert files() == before


def test_delta_obeys_a_change_feed_and_iceberg_refuses_one():
    first = {"id": [1, 2, 3], "n": [0] * 3, "_change": ["insert", "insert", "delete"]}
    write("delta", "merge", first)
    assert delta_rows() == [(1, 0), (2, 0)]
    write(
        "delta",
        "merge",
        {"id": [1, 2, 4], "n": [0, 5, 0], "_change": ["delete", "insert", "delete"]},
    )
    assert delta_rows() == [(2, 5, False)]
    write("delta", "merge", {"id": [6], "n": [0]})
    assert delta_rows() == [(2, 5, False), (6, 0, None)]
    before = files()
    with pytest.raises(DestinationError, match="cannot delete from this destination"):
        write("iceberg", "merge", first)
    assert files() == before
