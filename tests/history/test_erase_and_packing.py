"""Packing neither keeps erased rows nor brings them back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from history.snapshots import assert_history, packed, publish, register, snapshots
from history.traces import traces
from support import wait_for

from tabsdata_lab.history import packing

SECRET = "zelda-quux"
HER = {"t": f"email = '{SECRET}'"}


@pytest.fixture
def left(lab):
    """Her row is 101, which the second version updates. Gives the versions without it."""
    email = pl.when(id=101).then(pl.lit(SECRET)).alias("email")
    frames = [frame.with_columns(email) for frame in snapshots(3)]
    lab._store.after_large_commit = lambda: None
    register(lab)
    publish(lab, *frames)
    return [frame.filter(pl.col("id") != 101) for frame in frames]


def test_rows_that_only_a_packed_version_lists(lab, left):
    assert lab.vacuum().packed == 2
    lab.erase(HER)
    assert (packed(lab), traces(lab.path, SECRET)) == ([1, 2], [])
    assert_history(lab, left)
    lab.verify()


def test_it_waits_for_a_packer_that_has_drafted_the_rows(lab, left, monkeypatch):
    drafted, go = threading.Event(), threading.Event()
    replace = packing._Work._replace
    monkeypatch.setattr(
        packing._Work, "_replace", lambda *given: (drafted.set(), go.wait(), replace(*given))[-1]
    )
    with ThreadPoolExecutor() as threads:
        try:
            packer = threads.submit(packing.pack, lab._store)
            wait_for(drafted.is_set)
            assert traces(lab.path / packing.WORK, SECRET)
            eraser = threads.submit(lab.erase, HER)
            wait_for(lambda: (lab.plan().id, lab.plan().status) == (4, "committed"))
            with pytest.raises(TimeoutError):
                eraser.result(0.3)
        finally:
            go.set()
        assert (packer.result().versions, eraser.result().rows) == (0, {"t": 1})
    assert traces(lab.path, SECRET) == []
    assert lab.vacuum().packed == 2
    assert_history(lab, left)


def test_the_drafts_of_a_killed_packer(lab, left):
    (lab.path / packing.WORK).mkdir()
    lab.read("t").sink_parquet(lab.path / packing.WORK / "draft.parquet")
    lab.erase(HER)
    assert traces(lab.path, SECRET) == []
