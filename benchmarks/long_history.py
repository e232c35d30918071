"""Labs with more plans behind them than there is time to run.

A few real triggers come first. The catalog rows that the last two added then serve as the pattern
for all later plans, whose parts are real files, compacted as a worker would. `check_extension`
compares the outcome with what real triggers leave.
"""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import polars as pl
import pyarrow as pa
from harness import timed
from labs import assert_ran, unchanged
from pyarrow import parquet
from settings import sink

import tabsdata_lab as td
from tabsdata_lab.storage.folder import CATALOG, PARTS, part_path, stamp_digest
from tabsdata_lab.storage.parquet import digest_of
from tabsdata_lab.worker.staging import group_parts

CURSOR, FILE, REPLACE = "cursor", "file", "replace"
ROWS, REAL_PLANS = 10, 4
DIGEST, TIME = r"[0-9a-f]{32,}", r"\d{16}|\d{10}\.\d+"


def batches(first, last):
    """Batch n is ten rows of the quantity n."""
    quantities = pl.int_range(ROWS * first, ROWS * (last + 1), eager=True) // ROWS
    return quantities.to_frame("quantity")


class Cursor(td.SourcePlugin):
    def stream(self, working_dir):
        self.initial_values = {"last": (number := self.initial_values.get("last", 0) + 1)}
        return [batches(number, number)]


def start(path, kind):
    """A lab whose function `load` writes `t`. From a cursor, `t@NEW` is appended to `copy`."""
    source = Cursor() if kind == CURSOR else path / "today.parquet"
    table = td.Table("t", mode="replace" if kind == REPLACE else "append")
    with td.Lab(path) as lab:
        lab.register(td.publisher(source, table, "load")(unchanged))
        if kind == CURSOR:
            lab.register(td.transformer("t@NEW", td.Table("copy", mode="append"))(unchanged))
    return path


def load(lab, number):
    """The seconds that a real trigger takes."""
    sink(batches(number, number), lab.path / "today.parquet")
    seconds, plan = timed(lab.trigger, "load")
    assert_ran(plan)
    return seconds


def catalog_rows(path):
    """Of each table, with what depends on the files themselves left empty."""
    found, empty = {}, {"parts": "'[]'", "size": "0", "stamp": "''"}
    with closing(sqlite3.connect(path / CATALOG)) as db:
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            names = [name for _, name, *_ in db.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join(empty.get(name, f'"{name}"') for name in names)
            found[table] = set(db.execute(f"SELECT {columns} FROM {table}"))
    return found


def write_part(rows, folder):
    """Arrow writes so small a file several times sooner than polars."""
    draft, content = folder / "draft", pa.BufferOutputStream()
    parquet.write_table(rows, content, compression="zstd", store_schema=False)
    size, digest = draft.write_bytes(content.getvalue()), digest_of(draft)
    stamp_digest(draft.rename(folder / part_path(digest)), digest)
    return digest, len(rows), size


@cache
def stored_versions(count, appends, folder):
    """Writes parts into `folder`. Returns their rows for the catalog, and each version's parts."""
    (folder / PARTS).mkdir(parents=True)
    parts, versions, held, rows = [], [], [], batches(1, count).to_arrow()
    for number in range(1, count + 1):
        # Each part is its first batch, id and size. A new one is about as large as the first was.
        held = [*held * appends, (number, None, parts[0][-1] if parts else 0)]
        kept = []
        for group in group_parts([size for *_, size in held]):
            first, id, size = held[group.start]
            if len(group) > 1 or id is None:
                last = held[group.stop][0] - 1 if group.stop < len(held) else number
                part = write_part(rows[ROWS * (first - 1) : ROWS * last], folder)
                id, size = len(parts) + 1, part[-1]
                parts.append((id, *part))
            kept.append((first, id, size))
        versions.append(held := kept)
    return parts, versions


def continuation(earlier, later):
    """Given a cell in two successive plans, a function that gives it so many plans after those."""
    if earlier == later:
        return lambda ahead: later
    if isinstance(later, int):
        # Times advance by 10 microseconds, so that none comes to lie in the future.
        step = 10 if re.fullmatch(TIME, str(later)) else later - earlier
        return lambda ahead: later + step * ahead
    text, numbers = "", []
    pieces = (re.split(rf"({DIGEST}|{TIME}|\d+)", cell) for cell in (earlier, later))
    for old, new in zip(*pieces, strict=True):
        if old == new or re.fullmatch(TIME, new):
            text += new.replace("%", "%%")
        elif re.fullmatch(DIGEST, new):
            text += new[:-8] + "%08x"
            numbers.append((0, 1))
        else:
            text += "%d"
            numbers.append((int(new), int(new) - int(old)))
    return lambda ahead: text % tuple([start + step * ahead for start, step in numbers])


def add_plans(db, states, count):
    """`states` are the catalog's rows after each real plan."""
    for table in states[-1].keys() - {"parts"}:
        added = (sorted(states[n][table] - states[n - 1][table], key=str) for n in (-2, -1))
        if patterns := [list(map(continuation, *rows)) for rows in zip(*added, strict=True)]:
            rows = ([cell(n + 1) for cell in row] for n in range(count) for row in patterns)
            db.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(patterns[0]))})", rows)


def set_parts(db, path, count, appends):
    folder = path.with_name(f"parts-{count}-{appends}")
    parts, versions = stored_versions(count, appends, folder)
    shutil.rmtree(path / PARTS)
    (path / PARTS).mkdir()
    for _, digest, *_ in parts:
        os.link(f"{folder}/{part_path(digest)}", f"{path}/{part_path(digest)}")
    db.executemany("REPLACE INTO parts VALUES (?, ?, ?, ?)", parts)
    rows = [
        (str([id for _, id, _ in held]), sum(size for *_, size in held), number)
        for number, held in enumerate(versions, 1)
    ]
    which = "\"table\" IN ('main/t', 'main/copy') AND number = ?"
    db.executemany(f"UPDATE versions SET parts = ?, size = ? WHERE {which}", rows)
    if not appends:  # an append's contribution is a range of the table, and lists no parts
        rows = [(json.dumps([part]), id) for id, *part in parts]
        which = "place = 'main/t' AND version = ?"
        db.executemany(f"UPDATE contributions SET parts = ? WHERE {which}", rows)


def build(path, kind, count):
    """A lab in which `load` has committed `count` batches, each in a plan of its own."""
    states = []
    with td.Lab(start(path, kind)) as lab:
        for number in range(1, REAL_PLANS + 1):
            load(lab, number)
            states.append(catalog_rows(path))
    with closing(sqlite3.connect(path / CATALOG)) as db, db:
        add_plans(db, states, count - REAL_PLANS)
        set_parts(db, path, count, kind != REPLACE)
    with td.Lab(path) as lab:
        assert lab.verify().parts == count
        assert lab.batches("t")["batch"].to_list() == list(range(1, count + 1))
        assert lab.read("t").collect().equals(batches(count if kind == REPLACE else 1, count))
    return path


def check_extension(kind, count=20):
    """Fails unless `build` leaves the rows that real triggers do, but for times, digests and parts."""

    def comparable(path):
        rows = catalog_rows(path)
        return {
            table: sorted(re.sub(f"{DIGEST}|{TIME}", "", str(row)) for row in rows[table])
            for table in rows
            if len(rows[table]) >= count and table != "parts"
        }

    path = Path("compared").resolve()
    built = comparable(build(path, kind, count))
    shutil.rmtree(path)
    with td.Lab(start(path, kind)) as lab:
        for number in range(count):
            load(lab, number + 1)
    real = comparable(path)
    shutil.rmtree(path)
    for table in built.keys() | real.keys():
        assert built[table] == real[table], set(built[table]) ^ set(real[table])
