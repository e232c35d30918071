import threading
import time
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace

import polars as pl
import pytest

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query import comparison
from tabsdata_lab.query.database import confined_cursor, open_cursor
from tabsdata_lab.query.diff import diff_versions
from tabsdata_lab.query.explorer import page, profile
from tabsdata_lab.query.limits import (
    Limits,
    _cgroup_limits,
    cancel_event,
    current_limits,
    limited,
    query_memory,
)


def test_work_is_stopped_once_its_caller_has_gone():
    gone, context = threading.Event(), copy_context()
    context.run(cancel_event.set, gone)

    def ask(sql):
        with limited(Limits(seconds=3_600)), open_cursor() as cursor:
            threading.Timer(0.05, gone.set).start()
            return cursor.execute(sql).fetchall()

    with pytest.raises(QueryError, match="nobody waits"):
        context.run(ask, "SELECT max(hash(range)) FROM range(1000000000000000)")
    assert ask("SELECT 1") == [(1,)]


@pytest.mark.parametrize(
    "work",
    [
        lambda version, _: page(version, offset=0, limit=5, search="no such text"),
        lambda version, _: profile(version),
        lambda version, other: diff_versions(version, other).counts,
    ],
)
def test_a_page_a_profile_or_a_diff_that_nobody_waits_for_is_stopped(store, work):
    part = store(pl.select(id=pl.int_range(1_000_000)))
    endless = replace(part, paths=part.paths * 10_000, part_rows=part.part_rows * 10_000)
    gone, context = threading.Event(), copy_context()
    context.run(cancel_event.set, gone)
    context.run(current_limits.set, Limits(seconds=3_600))
    gone.set()
    with pytest.raises(QueryError, match="nobody waits"):
        context.run(work, endless, store({"id": [1]}))


def test_a_cursor_is_interrupted_at_its_time_limit():
    with (
        pytest.raises(QueryError, match=r"took more than 0\.05 s"),
        limited(Limits(seconds=0.05)),
        open_cursor() as cursor,
    ):
        time.sleep(0.2)  # An interrupt before the statement starts is lost, so it must be repeated.
        cursor.execute("SELECT max(hash(range)) FROM range(1000000000000000)").fetchall()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pods/mine", {"pods/mine/memory.max": "max", "pods/memory.max": "2000"}),
        ("0::/", {"memory.max": "2000"}),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "2000"}),
    ],
)
def test_a_containers_limit_on_memory_is_found(tmp_path, groups, files):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(_cgroup_limits(tmp_path)) == [2000]
    assert not list(_cgroup_limits(tmp_path / "nothing"))


def test_a_limit_on_memory_must_be_a_number(monkeypatch):
    monkeypatch.setenv("TDLAB_MEMORY_MB", "2GB")
    with pytest.raises(QueryError, match="TDLAB_MEMORY_MB is '2GB'"):
        query_memory()


def test_a_query_that_cannot_spill_says_what_limits_it(sql, monkeypatch):
    monkeypatch.setenv("TDLAB_MEMORY_MB", "40")
    with pytest.raises(QueryError, match=r"Out of Memory.* TDLAB_MEMORY_MB\.$"):
        sql("SELECT len(list(range)) FROM range(9000000)", confined=True)


def test_a_sort_and_a_diff_of_more_than_the_memory_spill(store, sql, monkeypatch):
    monkeypatch.setenv("TDLAB_MEMORY_MB", "400")
    text = pl.col("id").hash().cast(pl.String).str.pad_end(400)
    rows = pl.select(id=pl.int_range(300_000)).with_columns(text=text)
    version, settings = store(rows), []
    ordered = sql("FROM t ORDER BY text", t=version, lazy=True, confined=True)
    other = store(ordered.with_columns(pl.col("id").replace(7, -7)))
    assert other.frame().select(pl.col("text").is_sorted()).collect().item()

    @contextmanager
    def cursor_on_a_new_database():
        with confined_cursor(version.paths + other.paths) as cursor:
            settings.extend(cursor.execute("SELECT current_setting('memory_limit')").fetchall())
            yield cursor

    monkeypatch.setattr(comparison, "open_cursor", cursor_on_a_new_database)
    assert diff_versions(version, other, "id").counts == {"added": 1, "removed": 1, "changed": 0}
    assert settings == [("95.3 MiB",)]
