import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from support import passing

import tabsdata_lab as td
from tabsdata_lab.connectors.plugin import RunContext
from tabsdata_lab.exceptions import Conflict
from tabsdata_lab.functions.submission import Candidate


def run(plugin, *results, **context):
    context = RunContext(**context)
    plugin._run(tempfile.mkdtemp(dir=Path.cwd()), context, *results)
    return context


def execute(file, sql):
    with closing(sqlite3.connect(file)) as db, db:
        return db.execute(sql).fetchall()


def resumed(source, earlier):
    source.initial_values = earlier.initial_values
    return source


@pytest.fixture
def first():
    for file, ids in {"a.db": "(5000)", "b.db": "(1), (2), (6000)"}.items():
        execute(file, "CREATE TABLE t (id INTEGER)")
        execute(file, f"INSERT INTO t VALUES {ids}")
    run(source := td.SQLiteSource("a.db", "t", cursor="id"))
    return source


def test_a_cursor_stops_at_another_database_unless_that_is_confirmed(first):
    last = first._context.address
    assert (last, first._context.origin) == ("sqlite:///a.db", "id up to 5000")
    moved = resumed(td.SQLiteSource("b.db", "t", cursor="id"), first)
    with pytest.raises(Conflict, match=r"a\.db.*b\.db.*confirm=True.*reset=True"):
        run(moved, last_address=last)
    assert run(moved, last_address=last, confirmed=True).origin == "id from 5000 to 6000"
    run(td.SQLiteSource("b.db", "t", cursor="id"), last_address=last)
    run(resumed(td.SQLiteSource("b.db", "t"), first), last_address=last)


def test_a_cursor_goes_on_under_another_spelling_or_in_a_copied_project(lab, first, monkeypatch):
    lab.connections.add("shop", f"sqlite+pysqlite:///{Path.cwd()}/a.db")
    last, source = first._context.address, td.SQLSource(td.Connection("shop"), "t", cursor="id")
    for known in (last, "connection shop", f"sqlite:///{Path.cwd()}/a.db"):
        assert run(resumed(source, first), last_address=known).address == last
    Path("copy").mkdir()
    shutil.copy("a.db", "copy")
    monkeypatch.chdir("copy")
    run(resumed(td.SQLiteSource(Path.cwd() / "a.db", "t", cursor="id"), first), last_address=last)


def test_a_plugin_s_address_is_its_label():
    class Pages(td.SourcePlugin):
        def chunk(self, working_dir):
            self.initial_values = {"page": 2}

    pages = Pages()
    assert run(pages, last_address="Feed").address == "Pages"
    with pytest.raises(Conflict, match="from Feed, and it now reads Pages"):
        run(pages, last_address="Feed")


def deliver(destination, *deliveries, **context):
    last = None
    for rows in deliveries:
        rows = pl.LazyFrame(rows if isinstance(rows, dict) else {"id": list(rows)})
        done = run(destination, [rows], last_delivery=last, **context)
        last = json.loads(json.dumps(done.this_delivery))


def stored():
    return [id for (id,) in execute("out.db", "SELECT id FROM t")]


@pytest.mark.parametrize(
    "deliveries",
    [
        ([1, 2], [3, 2, 1]),
        (range(5_000), range(1_000, 9_000)),
        ([1, 2], {"id": pl.Series([], dtype=pl.Int64)}, [1, 2]),
        ({"id": [1], "a": [[{"b": None}]]}, {"new": [0], "a": [[{"b": None}]], "id": [1]}),
    ],
)
def test_a_default_append_stops_at_a_repeat_of_the_last_delivery(deliveries):
    with pytest.raises(Conflict, match=r'"replace".*"merge".*"append".*confirm=True'):
        deliver(td.SQLiteDestination("out.db", "t", schema_strategy="update"), *deliveries)
    assert len(stored()) == len(deliveries[0]["id"] if "id" in deliveries[0] else deliveries[0])


@pytest.mark.parametrize(
    ("options", "second", "context"),
    [
        ((), [3, 4], {}),
        ((None, "append"), [1, 2, 3], {}),
        ((), [1, 2, 3], {"confirmed": True}),
    ],
)
def test_fresh_rows_and_a_chosen_append_go_through(options, second, context):
    destination = td.SQLiteDestination("out.db", "t", *options)
    deliver(destination, [1, 2], second, **context)
    assert (stored(), destination.if_table_exists) == ([1, 2, *second], "append")


URL = "postgresql://ann:planted-password@127.0.0.1/shop"


@pytest.mark.parametrize(
    "make",
    [
        lambda **mode: td.PostgresDestination(URL, "t", **mode),
        lambda **mode: td.MSSQLDestination("Server=127.0.0.1;PWD=planted-password", "t", **mode),
        lambda **mode: td.DltDestination("postgres", "t", "d", URL, **mode),
        lambda **mode: td.DltDestination("a", "t", "d", {"password": "planted-password"}, **mode),
        lambda **mode: td.DltDestination("a", "t", "d", options={"a": [{"pwd": "x" * 9}]}, **mode),
    ],
)
def test_saved_code_tells_a_chosen_append_from_the_default(make):
    for mode in ({}, {"if_table_exists": "append"}):
        recipe = Candidate.of(passing("sub", "a", make(**mode), "send"), "main").snapshot.recipe
        assert b"Destination(" in recipe
        assert (b"if_table_exists" in recipe) == bool(mode)
