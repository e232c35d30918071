"""`$name` in an object's key, and in a web address."""

from datetime import UTC, datetime

import polars as pl
import pytest
from connectors.cloud.loopback import run, web_server
from support import ids, passing

import tabsdata_lab as td
from tabsdata_lab.exceptions import SourceConfigurationError, SourceError


@pytest.fixture
def site():
    def answer(request):
        return (404, {}, b"") if "missing" in request.path else (200, {}, b"id\n1\n")

    with web_server(answer) as server:
        yield server


def test_a_key_takes_a_value_as_it_is(s3):
    params = {"x": "a b#1%2F&'"}
    run(s3.destination("out/$x/a.csv"), pl.LazyFrame({"id": [1]}), params=params)
    assert s3.keys() == ["out/a b#1%2F&'/a.csv"]
    assert run(s3.source("out/${x}/a.csv"), params=params)[0].collect().height == 1
    assert len(run(s3.source("out/$x/*.csv"), params=params)[0]) == 1
    with pytest.raises(SourceConfigurationError, match="cannot be a part of a name"):
        run(s3.source("out/$x/a.csv"), params={"x": "*"})


def test_a_url_quotes_its_values_and_keeps_its_keys(site):
    params = {"x": "a#b%2F@c", "q": "../*&admin=1#", "top": datetime(2026, 3, 1, tzinfo=UTC)}
    run(td.HTTPSource(f"{site.url}/${{x}}.csv?q=$q&$top=$top"), params=params)
    assert site.requests[0].path == (
        "/a%23b%252F%40c.csv?q=..%2F%2A%26admin%3D1%23&$top=2026-03-01T00%3A00%3A00%2B00%3A00"
    )


@pytest.mark.parametrize("value", ["..", "a/b", "a?b=1", "a\r\nHost: b"])
def test_a_value_cannot_change_where_a_url_leads(site, value):
    with pytest.raises(SourceConfigurationError, match="cannot be a part of a name"):
        run(td.HTTPSource(f"{site.url}/in/$x/a.csv"), params={"x": value})
    assert site.requests == []


def test_a_path_below_a_connection_takes_values(lab, site):
    lab.connections.add("site", site.url)
    source = td.HTTPSource(td.Connection("site"), path="$x.csv?n=$n")
    lab.register(passing("pub", source, "t", "load", params={"x": "a", "n": 1}))
    lab.trigger("load", params={"x": "b c", "n": "2"})
    assert (ids(lab, "t"), site.requests[-1].path) == ([1], "/b%20c.csv?n=2")


def test_a_missing_page_hints_at_an_undeclared_name(site):
    with pytest.raises(SourceError, match=r'404.*add params=\{"day"'):
        run(td.HTTPSource(f"{site.url}/missing/$day.csv"))
