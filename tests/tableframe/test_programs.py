"""What programs written for Tabsdata and polars 1 do."""

from datetime import UTC, date, datetime, time
from pathlib import Path

import polars as pl
import pytest

import tabsdata_lab as td
import tabsdata_lab.tableframe as tdf


@pytest.mark.parametrize(
    ("text", "parsed", "parse"),
    [
        ("31/01/2024", date(2024, 1, 31), lambda s: s.to_date("%d/%m/%Y")),
        ("2024-01-31", date(2024, 1, 31), lambda s: s.to_date()),
        ("2024-01-31", date(2024, 1, 31), lambda s: s.to_datetime("%Y-%m-%d")),
        ("2024-01-31", date(2024, 1, 31), lambda s: s.strptime(pl.Date, "%Y-%m-%d")),
        ("10:30:00", time(10, 30), lambda s: s.to_time()),
        ("2024-01-31 10:00:00", datetime(2024, 1, 31, 10), lambda s: s.strptime(pl.Datetime("ms"))),
        (
            "2024-01-31 10:00:00",
            datetime(2024, 1, 31, 10),
            lambda s: s.to_datetime(time_zone="Asia/Tokyo"),
        ),
        (
            "2024-01-31T10:00:00Z",
            datetime(2024, 1, 31, 10, tzinfo=UTC),
            lambda s: s.to_datetime("%Y-%m-%dT%H:%M:%SZ"),
        ),
        (
            "2024-01-31T12:00:00.5+02:00",
            datetime(2024, 1, 31, 10, 0, 0, 500_000, tzinfo=UTC),
            lambda s: s.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z"),
        ),
    ],
)
def test_parsing_a_parsed_date_gives_what_its_text_would(text, parsed, parse):
    expected = pl.DataFrame({"x": [text, None]}).select(parse(pl.col("x").str))
    for value in (text, parsed):
        found = td.TableFrame({"x": [value, None]}).select(parse(td.col("x").str)).collect()
        assert (found.schema, found.rows()) == (expected.schema, expected.rows())


def test_a_program_that_parses_its_own_dates(lab):
    Path("in.csv").write_text("day,note\n31/01/2024,\n")
    day = td.col("day").str.to_date(fmt="%d/%m/%Y")

    @td.publisher(td.LocalFileSource("in.csv"), "days")
    def load(tf):
        words = tf.grok("note", "%{WORD:word}", {"word": tdf.Column("word")})
        return words.with_columns(day)

    lab.register(load)
    lab.trigger("load")
    assert lab.read("days").collect().rows() == [(date(2024, 1, 31), None, None)]
    assert lab.register(load).version == 1


def test_checks_take_expressions_that_depend_on_a_type(lab):
    checks = {
        "known": td.col("n").is_in([1, 2]),
        "dated": td.col("day").cast(td.Date).is_not_null(),
    }

    @td.publisher("in.csv", td.Table("days", checks=checks))
    def load(tf):
        return tf

    lab.register(load)
    Path("in.csv").write_text("n,day\n1,2024-01-31\n")
    assert lab.trigger("load").status == "committed"
    Path("in.csv").write_text("n,day\n3,2024-01-31\n")
    with pytest.raises(td.PlanFailed, match=r"'known' of days fails for 1 row"):
        lab.trigger("load")


def test_is_in_mixes_kinds_of_number():
    frame = td.TableFrame({"i": [1, 2], "f": [1.0, 2.5]})
    found = frame.select(td.col("i").is_in([1.0, 2.5]), td.col("f").is_in([1, 2]))
    assert found.to_dict() == {"i": [True, False], "f": [True, False]}


def test_an_outer_join_is_a_full_one():
    joined = td.TableFrame({"k": [1]}).join(td.TableFrame({"k": [2]}), on="k", how="outer")
    assert joined.collect().height == 2


def test_the_object_selector():
    assert td.TableFrame({"k": [1]}).select(~tdf.selectors.object()).columns() == ["k"]


def test_importing_an_unsupported_name_points_to_the_docs():
    with pytest.raises(ImportError, match=r"in batches.*coming-from-tabsdata\.md"):
        from tabsdata_lab import KafkaTrigger  # noqa: F401
    with pytest.raises(ImportError, match=r"no system columns.*coming-from-tabsdata\.md"):
        from tabsdata_lab.tableframe import SysCol  # noqa: F401


@pytest.mark.parametrize(
    "statement",
    [
        "from tabsdata_lab.api.tabsdata_server import TabsdataServer",
        "from tabsdata_lab.exceptions import ErrorCode",
    ],
)
def test_an_unsupported_import_points_to_the_manual(statement):
    with pytest.raises(td.TabsdataError, match="Coming from Tabsdata"):
        exec(statement)
