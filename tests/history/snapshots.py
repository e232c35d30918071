"""Tables that are large enough to be packed, and what is stored of them."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl

import tabsdata_lab as td

ROWS = 1_200  # of about 1 kB each, so that tests have few rows to compare


def table_of(ids, salt=0):
    noise = [pl.col("id").hash(64 * salt + n) for n in range(128)]
    rows = pl.Series("id", ids, pl.Int64).to_frame()
    return rows.with_columns(salt=pl.lit(salt, pl.Int64), noise=pl.concat_list(noise))


def updated(table, salt, every=100):
    changed = table_of(table["id"].gather_every(every, salt % every), salt)
    return table.update(changed, on="id")


def snapshots(count):
    found = [table_of(range(ROWS))]
    for salt in range(1, count):
        found.append(updated(found[-1], salt))
    return found


class Batch(td.SourcePlugin):
    def __init__(self, file):
        self.file = str(Path(file).resolve())

    def chunk(self, working_dir):
        return self.file


def register(lab, table="t", **options):
    publisher = td.publisher(Batch(f"{table}.parquet"), td.Table(table, **options), f"load_{table}")
    lab.register(publisher(lambda frame: frame))


def publish(lab, *frames, table="t"):
    for frame in frames:
        frame.write_parquet(f"{table}.parquet")
        plan = lab.trigger(f"load_{table}")
    return plan


def stored_bytes(lab):
    return sum(file.stat().st_size for file in Path(lab.path, "parts").iterdir())


def lists(lab, table="t"):
    """The ids of each version's files, where those of indexes are negative."""
    query = 'SELECT parts FROM versions WHERE "table" = ? ORDER BY number'
    with closing(sqlite3.connect(lab.path / "catalog.db")) as db:
        return [json.loads(parts) for (parts,) in db.execute(query, [f"main/{table}"])]


def packed(lab, table="t"):
    """The numbers of the versions that have an index."""
    return [n for n, ids in enumerate(lists(lab, table), 1) if min(ids, default=0) < 0]


def assert_same(found, expected):
    """`equals` takes -0.0 for 0.0."""
    found = found.lazy().collect()
    assert found.schema == expected.schema
    assert found.equals(expected)
    signed = pl.exclude("noise")
    assert repr(found.select(signed).rows()) == repr(expected.select(signed).rows())


def assert_history(lab, expected, table="t"):
    for number, frame in enumerate(expected, 1):
        assert_same(lab.read(f"{table}@{number}"), frame)
