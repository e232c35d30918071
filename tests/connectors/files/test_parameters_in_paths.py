"""`$name` in the path of a local file. Objects and URLs are tested beside their connectors."""

from datetime import date
from pathlib import Path

import polars as pl
import pytest
from connectors.cloud.loopback import run
from support import ids, passing, put

import tabsdata_lab as td
from tabsdata_lab.exceptions import (
    DestinationConfigurationError,
    SourceConfigurationError,
    SourceError,
)
from tabsdata_lab.functions.submission import Candidate

ROWS = pl.LazyFrame({"id": [1]})
NO_NAMES = ["../up", "a/b", "/etc", "a\\b", "..", ".", "", "*", "a?", "a\0", "a\n", "$EXECUTION_ID"]


def written():
    return sorted(path.as_posix() for path in Path().rglob("*.csv"))


def test_each_value_has_its_own_files(lab):
    put(1, path="in/2026-03-01.csv")
    put(2, path="in/2026-03-02.csv")
    first = date(2026, 3, 1)
    lab.register(td.publisher("in/$day.csv", "t", "load")(lambda raw, day=first: raw))
    lab.register(passing("sub", "t", "out/${day}_all.csv", "send", params={"day": first}))
    lab.trigger("load")
    lab.trigger("load", params={"day": "2026-03-02"})
    assert ids(lab, "t") == [2]
    assert [Path(f"out/2026-03-0{n}_all.csv").read_text() for n in "12"] == ["id\n1\n", "id\n2\n"]


@pytest.mark.parametrize(("path", "mode"), [("$n.csv", None), ("$other.csv", "replace")])
def test_a_destination_with_a_parameter_does_not_replace(path, mode):
    function = td.subscriber("t", path, "send")(lambda t, n=1: t)
    assert Candidate.of(function, "main").submission().spec["write_mode"] == mode


@pytest.mark.parametrize("value", [*NO_NAMES, "~", "~root"])
def test_a_value_cannot_leave_its_name(value):
    with pytest.raises(DestinationConfigurationError, match="cannot be a part of a name"):
        run(td.LocalFileDestination("$x/a.csv"), ROWS, params={"x": value})
    with pytest.raises(SourceConfigurationError, match="cannot be a part of a name"):
        run(td.LocalFileSource("$x/*.csv"), params={"x": value})
    assert written() == []


@pytest.mark.parametrize("value", ['it\'s "é"', "[ab]", "%2E%2E%2Fup", "a#b", "{x}", "..a"])
@pytest.mark.parametrize("as_url", [False, True])
def test_a_value_stays_text(value, as_url):
    root = f"{Path.cwd().as_uri()}/" * as_url
    run(td.LocalFileDestination(f"{root}out/$x/a.csv"), ROWS, params={"x": value})
    assert written() == [f"out/{value}/a.csv"]
    [[frame]] = run(td.LocalFileSource(f"{root}out/$x/*.csv"), params={"x": value})
    assert frame.collect()["id"].to_list() == [1]


def test_a_value_that_is_too_long_for_a_name_is_explained():
    with pytest.raises(td.TabsdataError, match="too long"):
        run(td.LocalFileDestination("$x.csv"), ROWS, params={"x": "a" * 2_000})
    with pytest.raises(SourceError, match="too long"):
        run(td.LocalFileSource("$x.csv"), params={"x": "a" * 2_000})


def test_an_undeclared_name_is_text_and_a_missing_file_hints_at_it():
    with pytest.raises(SourceError, match=r'add params=\{"price"'):
        run(td.LocalFileSource("$price.csv"), params={"n": 1})
    put(1, path="$price.csv")
    assert run(td.LocalFileSource("$price.csv"), params={"n": 1})[0].collect().height == 1


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("$day_all.csv", r"write \$\{day\}_all"),
        ("$dya.csv", "Spell them alike"),
        ("s3://$day/a.csv", "host or bucket"),
        ("https://$day.invalid/a.csv", "host or bucket"),
    ],
)
def test_a_path_that_cannot_take_its_parameter_is_refused(lab, path, problem):
    with pytest.raises(SourceConfigurationError, match=problem):
        lab.register(passing("pub", path, "t", "load", params={"day": td.Today()}))
