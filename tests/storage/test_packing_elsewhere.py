"""Packing in a bucket with a PostgreSQL catalog, where another machine sees no lease."""

import shutil

import pytest
from history.snapshots import assert_history, assert_same, packed, publish, register, snapshots
from support import wait_for

import tabsdata_lab as td
from tabsdata_lab.history import packer, packing


def test_a_bucket_is_packed_beside_readers_on_another_machine(lab, other, places, monkeypatch):
    monkeypatch.setattr(packer, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(packer, "NICE", 0)
    register(lab)
    history = snapshots(3)
    publish(lab, history[0])
    frame = other.read("t")
    publish(lab, history[1])
    wait_for(lambda: len(places.objects("parts")) == 3)
    assert_same(frame, history[0])

    def after_packing(paths):
        """Between its look at the catalog and its download."""
        monkeypatch.undo()
        held.clear()
        lab.vacuum()
        other._store.folder.fetch(paths)

    held = [lab.read("t")]
    publish(lab, history[2])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(other._store.folder, "fetch", after_packing)
        assert_same(other.read("t@2"), history[1])
    assert len(places.objects("parts")) == 5 and places.objects("staging") == []
    assert_history(other, history)
    lab.verify()


def test_a_duplicate_catalog_packs_nothing(places, monkeypatch):
    monkeypatch.setattr(packer.Packer, "wake", lambda _: None)
    history = snapshots(3)
    with td.Lab("original", **places.new("folder")) as lab:
        register(lab)
        publish(lab, *history[:2])
    shutil.copytree("original", "duplicate")
    with td.Lab("original") as lab, td.Lab("duplicate") as duplicate:
        publish(lab, history[2])
        with pytest.raises(td.exceptions.StorageError, match="duplicate"):
            packing.pack(duplicate._store)
        assert packed(duplicate) == []
        assert_history(lab, history)
