"""Merges that are stored as patches read back as if each had been written whole."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tabsdata_lab as td
from tabsdata_lab.storage import patches

ROWS = 60_000  # enough for a table to be patched


def table_of(ids, salt):
    ids = pl.Series("id", ids, pl.Int64)
    text = pl.format("{}-{}", pl.col("id").hash(salt), pl.col("id").hash(salt + 1))
    return ids.to_frame().with_columns(text=text, salt=pl.lit(salt, pl.Int64))


def merged(table, batch):
    """The model: a dict keeps a key's place when its value changes."""
    rows = {row["id"]: row for row in table.to_dicts()}
    changes = batch.to_dicts()
    again = {row["id"] for row in changes if row.get("_change") not in ("delete", "update_old")}
    for row in changes:
        if row.pop("_change", "insert") not in ("delete", "update_old"):
            rows[row["id"]] = rows.get(row["id"], {}) | row
        elif row["id"] not in again:
            rows.pop(row["id"], None)
    return pl.DataFrame(list(rows.values()), table.schema)


@pytest.fixture
def load(lab, tmp_path):
    path = tmp_path / "batch.parquet"

    def load(batch, **options):
        batch.write_parquet(path)
        table = td.Table("rows", **{"mode": "merge", "key": "id"} | options)
        lab.register(td.publisher(td.LocalFileSource(str(path)), table, name="load")(lambda f: f))
        return lab.trigger("load")

    return load


def stored_bytes(lab):
    return sum(file.stat().st_size for file in (lab.path / "parts").iterdir())


def test_scattered_updates_store_only_themselves(lab, load):
    first, batch = table_of(range(ROWS), 1), table_of(range(5, ROWS, 1_000), 2)
    load(first)
    before = stored_bytes(lab)
    load(batch)
    assert stored_bytes(lab) - before < before / 100
    assert_frame_equal(lab.read("rows").collect(), merged(first, batch))
    assert_frame_equal(lab.read("rows@1").collect(), first)


@pytest.mark.parametrize("seed", range(2))
def test_every_version_reads_back_after_random_merges(lab, load, seed):
    rng, versions = random.Random(seed), [table_of(range(ROWS), 0)]
    load(versions[0])
    for salt in range(1, 16):
        start = rng.choice([0, 0, 0, ROWS + 200 * salt])
        batch = table_of(
            rng.sample(range(start, start + ROWS + 500), rng.choice([1, 40, 200])), salt
        )
        if rng.random() < 0.3:
            batch = batch.drop("text")
        if rng.random() < 0.5:
            kinds = rng.choices(["insert", "delete", "update_new"], k=batch.height)
            batch = batch.with_columns(_change=pl.Series(kinds))
        load(batch)
        versions.append(merged(versions[-1], batch))
    for number, expected in enumerate(versions, 1):
        assert_frame_equal(lab.read(f"rows@{number}").collect(), expected)
    lab.vacuum(keep_last=1)
    lab.verify()
    assert_frame_equal(lab.read("rows").collect(), versions[-1])


def test_a_partition_is_replaced_by_a_patch(lab, load):
    first = table_of(range(ROWS), 1).with_columns(day=pl.col("id") % 500)
    batch = table_of([1, 2], 2).with_columns(day=pl.lit(7, pl.Int64))
    load(first, mode="partition", key="day")
    before = stored_bytes(lab)
    load(batch, mode="partition", key="day")
    assert stored_bytes(lab) - before < before / 100
    assert_frame_equal(lab.read("rows").collect(), pl.concat([first.remove(day=7), batch]))


@pytest.mark.parametrize("seed", range(30))
def test_any_list_of_parts_and_indexes_is_read_by_its_definition(tmp_path, seed):
    rng, expected, files = random.Random(seed), [], patches.Files((), ())
    for number in range(rng.randint(2, 9)):
        path, is_index = str(tmp_path / f"{number}.parquet"), number > 0 and rng.random() < 0.5
        if is_index:
            chosen = [n for n in range(len(expected)) if rng.random() < rng.choice([0.2, 0.9, 1])]
            for _ in range(rng.choice([0, 2, 50]) * bool(chosen)):
                chosen.insert(rng.randrange(len(chosen)), chosen.pop())
            ranges = patches.to_ranges(pl.Series(chosen, dtype=pl.Int64))
            added = patches.write_index(ranges, len(expected), path)
            assert patches.rows_added_by(path) == added
            expected = [expected[n] for n in chosen]
        else:
            added = rng.choice([0, 3, 40])
            rows = [100 * number + n for n in range(added)]
            pl.DataFrame({"*": rows}, {"*": pl.Int64}).write_parquet(path)
            expected += rows
        indexes = files.indexes + (number,) * is_index
        files = patches.Files((*files.paths, path), (*files.rows, added), indexes)
    assert files.frame().collect().to_series().to_list() == expected
    skip, count = rng.randint(0, len(expected)), rng.randint(0, 30)
    assert files.frame(skip, count).collect().to_series().to_list() == expected[skip:][:count]
