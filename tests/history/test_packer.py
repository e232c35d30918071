"""Packing happens without being asked, and no process waits long for it."""

import threading

import psutil
from history.snapshots import (
    assert_history,
    lists,
    packed,
    publish,
    register,
    snapshots,
    stored_bytes,
    table_of,
)
from support import python, staged_files, wait_for

import tabsdata_lab as td
from tabsdata_lab.history import packer


def is_watching():
    return "tdlab packer" in [thread.name for thread in threading.enumerate()]


def test_disk_comes_back_in_a_process_that_has_read_those_versions(lab, monkeypatch):
    monkeypatch.setattr(packer, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(packer, "LONGEST_PAUSE", 0.1)
    monkeypatch.setattr(packer, "NICE", 0)
    register(lab, key="id")
    history, kept = snapshots(3), []
    for frame in history:
        publish(lab, frame)
        kept.append(lab.read("t"))
        lab.sql("SELECT sum(salt) FROM t"), lab.page("t"), lab.diff("t@1", "t").changed
    assert [frame.collect().height for frame in kept] == [history[0].height] * 3
    del kept
    wait_for(lambda: packed(lab) == [1, 2] and not is_watching())
    assert stored_bytes(lab) < 1.1 * lab.versions("t")["bytes"][0]
    assert_history(lab, history)
    lab.restore("t@1")
    lab.close()
    assert len(lists(lab)[-1]) == 1


def test_small_commits_start_nothing(lab):
    register(lab)
    publish(lab, table_of([1]), table_of([2]))
    assert not is_watching()


def test_short_lived_processes_pack_once_several_versions_wait(monkeypatch):
    monkeypatch.setattr(packer, "FIRST_PAUSE", 60)
    history = snapshots(packer.BACKLOG + 1)
    for frame in history[:-1]:
        with td.Lab() as lab:
            register(lab)
            publish(lab, frame)
    assert (packed(lab), is_watching()) == ([], False)
    history[-1].write_parquet("t.parquet")
    assert python("import tabsdata_lab as td; td.Lab().trigger('load_t')").wait() == 0
    assert (packed(lab), staged_files(lab)) == ([1, 2, 3, 4], [])


def test_closing_ends_the_process(lab, monkeypatch):
    monkeypatch.setattr(packer, "FIRST_PAUSE", 0.02)
    register(lab)
    publish(lab, *snapshots(2))
    wait_for(lambda: lab._packer._process)
    pid = lab._packer._process.pid
    lab.close()
    assert (psutil.pid_exists(pid), is_watching(), staged_files(lab)) == (False, False, [])
