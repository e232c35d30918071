"""Erased rows leave no trace, and all else is as if they had never come."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from history.traces import traces
from polars.testing import assert_frame_equal
from support import (
    Api,
    Outbox,
    appended,
    fail_if,
    failing,
    gated,
    ids,
    passing,
    put,
    python,
    wait_for,
)

import tabsdata_lab as td
from tabsdata_lab.exceptions import Conflict, NotFound, QueryError, StorageError
from tabsdata_lab.history.erased_rows import Search

SECRET = "zelda-quux"
HER = {"people": f"email = '{SECRET}'"}
MERGED = td.Table("people", mode="merge", key="id")


def people(*numbers, **columns):
    emails = [SECRET if number == 7 else f"user-{number}" for number in numbers]
    frame = pl.DataFrame({"id": numbers, "email": emails}, {"id": pl.Int64, "email": pl.String})
    return frame.with_columns(**{name: pl.lit(value) for name, value in columns.items()})


def publish(lab, table, *frames):
    lab.register(passing("pub", "in.parquet", table, "load"))
    for frame in frames:
        pl.DataFrame(frame).write_parquet("in.parquet")
        lab.trigger("load")


def history(lab, table="people"):
    kept = lab.versions(table).filter(~pl.col("removed"))["version"]
    return {number: lab.read(f"{table}@{number}").collect() for number in kept}


def check_erases(lab, conditions=HER, gone=None):
    """Every version is as it was, but for those rows, and no file has the value."""
    before, gone = history(lab), pl.col("id") == 7 if gone is None else gone
    assert traces(lab.path, SECRET)
    erased = lab.erase(conditions)
    after = history(lab)
    for number, frame in before.items():
        assert_frame_equal(after[number], frame.filter(~gone.fill_null(False)))
    listed = lab.versions("people").filter(~pl.col("removed"))
    assert listed["rows"].to_list() == [frame.height for frame in after.values()]
    assert traces(lab.path, SECRET) == []
    lab.verify()
    return erased


def test_a_dry_run_says_what_an_erasure_does_and_what_it_leaves(lab):
    lab.register(passing("tr", "raw", "people", "clean"))
    lab.register(passing("tr", "people", "same", "copy"))
    lab.register(td.sql_transformer("SELECT count(*) AS id FROM same", "size"))
    lab.register(passing("sub", "same", Outbox(), "send"))
    lab.register(passing("pub", "other.csv", "other", "other"))
    put(1, path="other.csv")
    lab.trigger("other")
    publish(lab, "raw", people(1), people(1, 7), people(7, 2, 7))
    files, plans = traces(lab.path / "parts", SECRET), lab.plans()
    dry = lab.erase(HER, dry_run=True)
    assert repr(dry).splitlines() == [
        "Would erase rows of people in 2 version(s) and 2 batch(es), with 2 in its newest version.",
        "Would drop the logs, errors and notices of 3 plan(s).",
        "Downstream, and not named: same, size. What they made of those rows stays, until you erase it too.",
        "Sharing a file that has those rows, and not named: raw, same. Erase there too, to delete it.",
        "Upstream, and not named: raw. The next run or a replay can bring the rows back from there.",
        "The next load or a replay of load brings the rows back, if the source still has them.",
        "These destinations may have had the rows, and are sent no delete: send (Outbox).",
    ]  # fmt: skip
    assert (traces(lab.path / "parts", SECRET), lab.plans().height) == (files, plans.height)

    assert vars(lab.erase(HER)) == vars(dry) | {"dry_run": False}
    assert (ids(lab, "people"), ids(lab, "same"), ids(lab, "raw@2")) == ([2], [7, 2, 7], [1, 7])
    lab.erase(dict.fromkeys(["raw", "same"], HER["people"]))
    assert traces(lab.path, SECRET) == []
    assert lab.audit(1).select("action", "subject").row(0) == ("erase", "from raw, same")
    assert set(lab.functions()["status"]) == {"fresh"}
    assert "No version or batch of people has a row" in repr(lab.erase(HER))


def test_an_append_table_goes_on_as_if_the_rows_had_never_come(lab):
    lab.register(passing("tr", "people@NEW", appended("mirror"), "mirror"))
    batches = people(1, 7, 2), people(7), people(3, 7, 7, 4), people(5, 7, city="Oslo")
    publish(lab, appended("people"), *batches)
    lab.tag("whole")
    lab.retract("people", 3)
    lab.vacuum(keep_last=1)
    erased = check_erases(lab, HER | {"mirror": "id = 7"})
    assert erased.batches["people"] == [1, 2, 3, 4]
    assert lab.batches("people").select("batch", "rows").rows() == [(1, 2), (2, 0), (4, 1)]
    lab.trigger("load")  # its file has been loaded
    assert ids(lab, "people") == [1, 2, 5]
    lab.restore("whole")
    assert lab.batches("people")["rows"].to_list() == [2, 0, 2, 1]
    lab.replay("mirror")
    lab.retract("people", 1)
    publish(lab, appended("people"), people(6))
    assert ids(lab, "people") == ids(lab, "mirror") == [3, 4, 5, 6]
    assert traces(lab.path, SECRET) == []


def test_batches_are_counted_for_a_removed_version_that_has_a_copy(lab):
    publish(lab, appended("people"), people(1, 7), people(2, 7))
    lab.retract("people", 2)
    lab.restore(2)
    lab.delete("load")
    assert 2 in lab.vacuum(keep_last=1).versions["people"]
    check_erases(lab)
    lab.restore(2)
    assert lab.batches("people")["rows"].to_list() == [1, 1]


def test_a_key_goes_in_all_its_states_also_from_feeds_and_partial_merges(lab):
    feed = {"id": [7, 7, 2], "email": [SECRET, "new", None]}
    publish(
        lab,
        MERGED,
        people(1, 7, 2, phone="0"),
        {"id": [7, 1], "phone": [f"{SECRET}'s", "1"]},
        feed | {"_change": ["update_old", "update_new", "delete"]},
        people(3, phone="3"),
    )
    # The partial batch and the deletion have no email, which does not make it null.
    erased = check_erases(lab, {"people": f"email = '{SECRET}' OR email IS NULL"})
    assert "1 of the rows of people match only in an earlier state" in erased.notices[0]
    assert lab.batches("people")["rows"].to_list() == [2, 1, 1, 1]
    lab.retract("people", 2)
    assert lab.read("people").collect().rows() == [(1, "user-1", "0"), (3, "user-3", "3")]


def test_batches_that_were_merged_by_an_earlier_key(lab):
    publish(lab, MERGED, people(1, 7, phone="0"), {"id": [7, 1], "phone": [SECRET, "1"]})
    publish(lab, td.Table("people", key="email"), people(1, 7, 2))
    check_erases(lab)


def test_patches_are_renumbered(lab, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("temporary").resolve()))

    def rows(numbers, salt):
        noise = pl.format("{}-{}", pl.col("id").hash(salt), pl.col("id").hash(salt + 9))
        return people(*numbers).with_columns(noise=noise)

    deletions = rows([3, 7, 30_000], 0).with_columns(_change=pl.lit("delete"))
    batches = rows(range(60_000), 1), rows([9, 7, 5, 70_000], 2), rows([7], 3), deletions
    publish(lab, MERGED, *batches, rows([7, 8, 59_999], 4))
    assert len(lab._files_of("people").indexes) == 4
    lab.vacuum(keep_last=3)  # so that only rows which patches have replaced are left of the others
    assert lab.sql("SELECT max(id) FROM people").item() == 70_000 and traces("temporary", SECRET)
    gone = pl.col("id").is_in([7, 59_999]) | (pl.col("id") % 1_000 == 0)
    check_erases(lab, {"people": "id IN (7, 59999) OR people.id % 1000 = 0 -- a comment"}, gone)
    assert traces("temporary", SECRET) == []
    publish(lab, MERGED, rows([8], 5))
    assert ids(lab, "people")[:7] == [1, 2, 4, 5, 6, 8, 9]
    check = lab.erase({"people": "id >= 0"})
    assert check.rows == {"people": 59_937}
    assert [frame.shape for frame in history(lab).values()] == [(0, 3)] * 4


def test_the_key_of_a_partition_is_not_a_customer(lab):
    table = td.Table("people", mode="partition", key="day")
    publish(lab, table, people(1, 7, day=1), people(7, 2, day=2), people(3, 7, day=1))
    check_erases(lab)
    assert ids(lab, "people") == [2, 3]


def test_a_key_that_once_repeated_is_not_trusted(lab):
    publish(lab, "people", people(1, 7, team=1))
    publish(lab, td.Table("people", key="team"), people(7, team=1))
    with pytest.raises(Conflict, match=r"repeats in people@1.*may be someone else's"):
        lab.erase(HER)
    assert ids(lab, "people@1") == [1, 7]


def test_versions_that_lack_or_retype_a_column(lab):
    renamed = people(1, 7).rename({"email": "mail"})
    publish(lab, "people", renamed, people(7, 2).cast({"id": pl.String}), people(7, 3))
    notices = lab.erase({"people": "id = '7' OR email = ''"}, dry_run=True).notices
    assert "1 version(s) of people, up to 1, have no column email" in "".join(notices)
    assert "id of people has been Int64 and String" in "".join(notices)
    either = {"people": f"'{SECRET}' IN (mail, email)"}
    check_erases(lab, either, pl.col("id").cast(pl.String) == "7")


def test_types_survive_and_dictionaries_forget(lab):
    email = pl.col("email").cast(pl.Categorical)
    frame = people(7, 1, 2).with_columns(
        email,
        pl.lit(2**63, pl.UInt64).alias("*"),
        listed=pl.concat_list(email),
        nested=pl.struct(pl.concat_list(email), "id"),
        at=pl.lit(1).cast(pl.Datetime("ns", "Asia/Tokyo")),
        kind=pl.lit("a", pl.Enum(["b", "a"])),
    )
    publish(lab, td.Table("people", key="id"), frame)
    lab.register(td.publisher("in.parquet", "people", name="load")(lambda f: f.collect()[1:]))
    lab.trigger("load")
    assert len(traces(lab.path / "parts", SECRET)) == 2  # though one has no such row
    check_erases(lab)


def test_bad_input_changes_nothing(lab):
    refused = {
        "id": "is of type Int64",
        "id = 7, id = 8": "not true or false",
        "true": "names none of its columns",
        "nme = 7": "nme",
        "id = 7) OR (true": "closes a bracket",
        "id = 7; SELECT 1": "cannot be read",
        "id = 7 /*": "cannot be read",
        "id IN (FROM 'in.parquet' SELECT id)": "has a subquery",
        "id = (SELECT 7 FROM read_text('in.parquet'))": "has a subquery",
        "id = max(id)": "aggregate",
        "id = row_number() OVER ()": "window",
        "COLUMNS(*) = 7": "COLUMNS",
        "id = $id": "parameter",
        "id < random()": r"calls random\(\)",
        "id < year(now())": r"calls now\(\)",
        "id < year(current_date)": "uses current_date",
        "id = 7 AND _version = 1": "uses _version",
    }
    publish(lab, "people", people(1, 7))
    for condition, message in refused.items():
        with pytest.raises(QueryError, match=message):
            lab.erase({"people": condition})
    for conditions in ({}, "id = 7", {"people": 7}, {"people": " "}, HER | {"main/people": "id"}):
        with pytest.raises(td.TabsdataError, match=r"Give each table|named twice"):
            lab.erase(conditions)
    with pytest.raises(NotFound, match="people"):
        lab.erase({"peple": "id = 7"})
    assert lab.plans().height == 1
    with pytest.raises(QueryError, match="user-1"):
        lab.erase({"people": f"email::INT = 1 OR email = '{SECRET}-typed'"})
    assert lab.plan().error.endswith("nothing was erased. Erase again.")
    assert (ids(lab, "people"), traces(lab.path, f"{SECRET}-typed")) == ([1, 7], [])


def test_logs_failed_plans_previews_and_garbage(lab):
    @td.transformer("people", td.Table("checked", checks={"small": pl.col("id") < 5}))
    def check(rows):
        print(rows.collect())
        return rows if Path("strict").exists() else rows.select("id").head(0)

    @td.transformer([], "unrelated")
    def unrelated():
        print("kept")
        return pl.DataFrame({"id": [1]})

    lab.register(check), lab.register(unrelated), lab.trigger("unrelated")
    publish(lab, "people", people(7, 1))
    lab.register(td.sql_transformer("SELECT email FROM people", "dropped"))
    lab.trigger("dropped"), lab.delete("dropped"), lab.drop("dropped")
    people(7, 2).write_parquet("in.parquet")
    preview = lab.preview("load")
    people(7, 3).write_parquet("in.parquet")
    failed = failing("strict", lab.trigger, "load")
    assert SECRET in failed.error and traces(lab.path / "staging", SECRET)
    lab.copy("backup")
    check_erases(lab)
    assert traces("backup", SECRET)
    lab.copy("backup")
    assert traces("backup", SECRET) == []
    assert failed.error == "An erasure has removed this text."
    assert "kept" in lab.plan(1).logs()
    with pytest.raises(NotFound, match="An erasure has removed the inputs"):
        lab.debug()
    with pytest.raises(Conflict, match="outdated, since rows were erased"):
        preview.commit()
    people(3).write_parquet("in.parquet")
    lab.recover(failed)
    assert ids(lab, "people") == [3]


def test_the_only_copy_of_a_batch_is_never_dropped(lab):
    lab.register(passing("pub", Api(), "people", "load"))
    lab.register(passing("pub", Api("codes.csv"), "codes", "codes"))
    lab.register(gated("people", appended("log"), "keep"))

    @td.transformer(["codes", "people"], appended("coded"), trigger_by="codes")
    def code(codes, _):
        fail_if("code")
        return codes

    lab.register(code)
    put(1, 7), put(5, path="codes.csv")
    failed = failing("keep", lab.trigger, "load")
    with pytest.raises(Conflict, match=f"Recover plan {failed.id} to add it, or cancel"):
        lab.erase({"people": "id = 7"})
    lab.recover()
    failed = failing("code", lab.trigger, "codes")
    put(6, path="codes.csv")
    lab.erase({"people": "id = 7", "log": "id = 7"})
    lab.recover(failed)
    assert (ids(lab, "log"), ids(lab, "coded")) == ([1], [5])


def test_it_waits_for_a_preview_that_has_the_rows(lab):
    @td.transformer("people", "slow")
    def slow(rows):
        Path("begun").touch()
        wait_for("go")
        return rows.with_columns(more=1)

    publish(lab, "people", people(1, 7))
    lab.register(slow)
    lab.preview("slow", wait=False)
    wait_for("begun")
    eraser = threading.Thread(target=lab.erase, args=[HER])
    eraser.start()
    wait_for(lambda: lab.plans().height == 3)
    assert lab.plan().view()["waiting"]
    Path("go").touch()
    eraser.join()
    assert traces(lab.path, SECRET) == []


def test_a_vacuum_meanwhile_is_not_undone(lab, monkeypatch):
    publish(lab, "people", people(1, 7), people(2, 7))
    place = lab._store.folder.place
    monkeypatch.setattr(lab._store.folder, "place", lambda p: (lab.vacuum(keep_last=1), place(p)))
    assert lab.erase(HER).versions == {"people": [2]}
    assert (list(history(lab)), traces(lab.path, SECRET)) == ([2], [])


def test_a_dry_run_starts_again_if_its_files_go(lab, monkeypatch):
    publish(lab, "people", people(1, 7), people(2, 7))
    run = Search.run
    monkeypatch.setattr(Search, "run", lambda search: (lab.vacuum(keep_last=1), run(search)))
    assert lab.erase(HER, dry_run=True).versions == {"people": [2]}


def test_opening_the_lab_finishes_after_a_crash(lab):
    publish(lab, "people", people(1, 7))
    crash = f"""
        import os, tabsdata_lab as td
        from tabsdata_lab.history import erasure
        erasure.finish = lambda *_: os._exit(9)
        td.Lab().erase({{"people": "email IN ('{SECRET}', 'only-typed')"}})
    """
    assert python(crash).wait() == 9
    assert ids(lab, "people") == [1] and traces(lab.path, SECRET)
    assert traces(lab.path, "only-typed") == []
    assert "not all deleted yet" in repr(lab.plan())
    with pytest.raises(Conflict, match="cannot be canceled"):
        lab.plan().cancel()
    td.Lab().close()
    assert traces(lab.path, SECRET) == []
    assert lab.plan().view()["note"] == "from people"


def test_a_reader_of_old_pages_is_not_passed_over(monkeypatch):
    monkeypatch.setattr("tabsdata_lab.storage.sqlite.LOCK_WAIT_SECONDS", 0.2)
    with td.Lab() as lab:
        lab.register(
            td.publisher("in.parquet", "people", name="load")(lambda f: print(f.collect()) or f)
        )
        people(1, 7).write_parquet("in.parquet")
        lab.trigger("load")
        with closing(sqlite3.connect(lab.path / "catalog.db")) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM runs").fetchall()
            with pytest.raises(StorageError, match=r"not yet from the disk.*still reading"):
                lab.erase(HER)
        assert traces(lab.path, SECRET)
        lab.vacuum()
        assert traces(lab.path, SECRET) == []
