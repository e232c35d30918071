from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support import Api, Outbox, delivered, ids, passing, put, wait_for

import tabsdata_lab as td
from tabsdata_lab.exceptions import NotFound, StorageError


@pytest.fixture
def lab(lab):
    lab.register(passing("pub", Api(), "t", "load"))
    return lab


def publish(lab, *batches):
    for id in batches:
        put(id)
        lab.trigger("load")


def kept(lab, table="t"):
    return lab.versions(table).filter(removed=False)["version"].to_list()


def parts(lab):
    return sorted((lab.path / "parts").iterdir())


def test_a_dry_run_shows_what_a_vacuum_then_frees(lab):
    publish(lab, 1, 2, 3, 4)
    size = sum(part.stat().st_size for part in parts(lab))
    planned = lab.vacuum(keep_last=2, dry_run=True)
    assert (kept(lab), len(parts(lab))) == ([1, 2, 3, 4], 4)
    done = lab.vacuum(keep_last=2)
    assert planned.versions == done.versions == {"t": [1, 2]}
    assert planned.bytes == done.bytes == size - sum(part.stat().st_size for part in parts(lab))
    publish(lab, 5)
    assert (kept(lab), ids(lab, "t@3")) == ([3, 4, 5], [3])
    for read in (lambda: lab.read("t@2"), lambda: lab.sql('FROM "t@INITIAL..HEAD"')):
        with pytest.raises(NotFound, match="t@2 has been removed by a vacuum"):
            read()


def test_with_no_arguments_only_garbage_goes(lab):
    publish(lab, 1, 2)
    garbage, foreign = lab.path / "parts" / f"{'0' * 40}.parquet", lab.path / "parts" / "notes.txt"
    garbage.write_text("left by a crash")
    foreign.touch()
    assert lab.vacuum().files == 1
    assert (kept(lab), garbage.exists(), foreign.exists()) == ([1, 2], False, True)


def test_age_never_removes_the_current_version(lab):
    publish(lab, 1, 2, 3)
    assert lab.vacuum(older_than="7d").versions == {}
    assert lab.vacuum(keep_last=1, older_than=timedelta(days=7)).versions == {}
    lab.vacuum(older_than="0s")
    assert (kept(lab), ids(lab, "t")) == ([3], [3])


def test_tags_and_inputs_keep_their_versions(lab):
    publish(lab, 1, 2)
    lab.tag("audited")
    publish(lab, 3, 4, 5, 6, 7)
    reader = td.transformer(["t@HEAD~2", "t@1"], "out", name="f", trigger_by=None)
    lab.register(reader(lambda back, first: td.concat([back, first])))
    lab.vacuum(keep_last=1)
    assert kept(lab) == [1, 2, 5, 6, 7]
    publish(lab, 8)
    lab.trigger("f")
    assert ids(lab, "out") == [6, 1]


def test_owed_work_keeps_its_versions(lab):
    lab.register(passing("sub", "t", Outbox(), "send"))
    Path("down").touch()
    for id in (1, 2, 3):
        with pytest.raises(td.PlanFailed):
            publish(lab, id)
    lab.vacuum(keep_last=1)
    Path("down").unlink()
    lab.recover()
    assert delivered() == [[1], [2], [3]]


def test_a_shared_part_outlives_a_dropped_table(lab):
    lab.register(passing("tr", "t", "twin", "twin"))
    publish(lab, 1)
    assert len(parts(lab)) == 1
    lab.delete("twin")
    lab.drop("twin")
    lab.vacuum(keep_last=1)
    assert ids(lab, "t") == [1]
    lab.delete("load")
    lab.drop("t")
    lab.vacuum()
    assert parts(lab) == []


def test_a_running_plan_keeps_what_it_has_pinned_and_written(lab):
    publish(lab, 1)
    write = td.transformer("t", "a", name="write", trigger_by=None)
    lab.register(write(lambda t: t.with_columns(x=1)))

    @td.transformer(["a", "t"], "b", trigger_by="a")
    def slow(a, t):
        Path("started").touch()
        wait_for("go")
        return t

    lab.register(slow)
    plan = lab.trigger("write", wait=False)
    wait_for("started")
    publish(lab, 2, 3)
    lab.vacuum(keep_last=1)
    Path("go").touch()
    plan.wait()
    assert (ids(lab, "a"), ids(lab, "b")) == ([1], [1])
    lab.verify()


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"older_than": "soon"}, {"older_than": 7}])
def test_unclear_limits_are_refused(lab, options):
    with pytest.raises(td.TabsdataError, match="Give "):
        lab.vacuum(**options)


def test_a_time_that_has_not_come_yet_removes_nothing(lab):
    publish(lab, 1, 2)
    an_hour_ago_in_tokyo = datetime.now(UTC).replace(tzinfo=None) + timedelta(hours=8)
    for slip in (an_hour_ago_in_tokyo, "2926-01-01"):
        with pytest.raises(td.TabsdataError, match="is in the future"):
            lab.vacuum(older_than=slip)
    assert kept(lab) == [1, 2]
    assert lab.vacuum(older_than=datetime.now(UTC)).versions == {"t": [1]}


@pytest.mark.parametrize("harm", ["remove", "cut", "flip"])
def test_damage_is_named_by_version_and_mended_by_publishing_again(lab, harm):
    publish(lab, 1, 1)
    (part,) = parts(lab)
    publish(lab, 2)
    assert lab.verify().parts == 2
    content = bytearray(part.read_bytes())
    content[20] ^= 1
    part.unlink()
    if harm != "remove":
        part.write_bytes(content if harm == "flip" else content[:-9])
    with pytest.raises(StorageError, match="It belongs to t@1, t@2"):
        lab.verify()
    with pytest.raises(StorageError, match="t@1 cannot be read"):
        lab.read("t@1")
    publish(lab, 1)
    assert lab.verify().versions == 4
