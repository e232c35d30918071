from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

import polars as pl
import pytest

from tabsdata_lab.query.parser import parse_query
from tabsdata_lab.query.run import run_query
from tabsdata_lab.storage.folder import VersionFiles
from tabsdata_lab.storage.parquet import digest_of, write_parquet
from tabsdata_lab.storage.patches import to_ranges, write_index


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Makes a version from frames or dicts, one part for each, named by content as in a lab."""
    parts, serial = tmp_path_factory.mktemp("parts"), count()

    def store(*frames, number=1, skip=0, folder=parts, committed=True):
        folder.mkdir(parents=True, exist_ok=True)
        paths, rows = [], []
        for frame in frames:
            staged = parts / f"staged-{next(serial)}"
            frame = pl.DataFrame(frame) if isinstance(frame, dict) else frame
            rows.append(write_parquet(frame.lazy(), staged))
            paths.append(str(staged.replace(folder / f"{digest_of(staged)}.parquet")))
        at = datetime(2024, 1, number % 28 + 1, tzinfo=UTC) if committed else None
        return VersionFiles("main/t", number, tuple(paths), tuple(rows), at, skip)

    return store


@pytest.fixture(scope="session")
def sql():
    """Runs a query, with a keyword for each table that stands for every reference to it."""

    def sql(text, params=None, *, lazy=False, confined=False, **tables):
        query = parse_query(text, params)
        given = {reference: tables[reference.table] for reference in query.references}
        return run_query(query, given, params, lazy=lazy, confined=confined)

    return sql


@pytest.fixture(scope="session")
def patch(store, tmp_path_factory):
    """Makes the next version: one with more rows, of which it has those at `positions`."""
    staged = tmp_path_factory.mktemp("indexes") / "staged"

    def patch(base, added, positions):
        new = store(added)
        rows = sum(base.part_rows) + new.rows
        change = write_index(to_ranges(pl.Series(positions, dtype=pl.Int64)), rows, staged)
        index = str(staged.replace(staged.with_name(f"{digest_of(staged)}.parquet")))
        return replace(
            base,
            number=base.number + 1,
            paths=(*base.paths, *new.paths, index),
            part_rows=(*base.part_rows, new.rows, change),
            indexes=(*base.indexes, len(base.paths) + 1),
        )

    return patch
