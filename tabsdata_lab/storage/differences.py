"""Which stored rows each version adds and drops, worked out from lists of files and their indexes.

No part is read, and the files that two versions start with are never expanded into their rows. So
the time follows the size of the indexes, and not that of the table or the number of versions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import polars as pl

from tabsdata_lab.storage.patches import RANGES, Files, compose
from tabsdata_lab.tableframe.frame import SCAN_OPTIONS

# Ranges, each with how many more copies of its rows a version has than the one before.
DIFFERENCES = pl.Schema({"version": pl.Int64(), **RANGES, "copies": pl.Int64()})

_START, _COUNT, _COPIES = pl.col("start"), pl.col("count"), pl.col("copies")
_STORED = 1 << 61  # added to the offset of a stored row, to tell it from a position in a level


@dataclass
class _Level:
    """The distinct lists of so many files, with their rows laid end to end.

    Each is a shorter list, of the level before, and one more file.

    Attributes:
        lists: The number and the start of each, by the number of the shorter list and that file.
        ranges: For each that ends with a part, its number with each range of its rows.
        indexes: For each that ends with an index, its number, the shorter list's start, and the file.
        wanted: The differences that whole versions on this level make.
    """

    rows: int = 0
    lists: dict[tuple[int, str], tuple[int, int]] = field(default_factory=dict)
    ranges: list[tuple[int, int, int]] = field(default_factory=list)
    indexes: list[tuple[int, int, str]] = field(default_factory=list)
    wanted: list[tuple[int, int, int, int]] = field(default_factory=list)

    def selected(self) -> pl.DataFrame:
        """Its rows, as ranges of the level before and of stored rows."""
        found = pl.DataFrame(self.ranges, {"list": pl.Int64, **RANGES}, orient="row")
        if self.indexes:
            lists = pl.DataFrame(self.indexes, ["list", "shorter", "path"], orient="row")
            paths = lists["path"].unique().to_list()
            read = pl.scan_parquet(paths, include_file_paths="path", **SCAN_OPTIONS).collect()
            read = read.join(lists, on="path", maintain_order="left")
            found = pl.concat([found, read.select("list", _START + pl.col("shorter"), _COUNT)])
        return found.filter(_COUNT > 0).sort("list", maintain_order=True).drop("list")


def differences(versions: Sequence[Files], offsets: Mapping[str, int]) -> pl.DataFrame:
    """Those of each version but the first. `offsets` numbers the first row of each part."""
    levels: dict[int, _Level] = defaultdict(_Level)
    placed = [_place(files, levels, offsets) for files in versions]
    for version, pair in enumerate(pairwise(placed), 1):
        for (depth, start, rows), copies in zip(pair, (-1, 1), strict=True):
            levels[depth].wanted.append((version, start, rows, copies))
    found, pending = [], DIFFERENCES.to_frame()
    for depth in range(max(levels, default=0), 0, -1):
        wanted = pl.DataFrame(levels[depth].wanted, DIFFERENCES, orient="row")
        pending = net(pl.concat([pending, wanted]))
        if pending.height:
            pieces = compose(pending.select(RANGES.names()), levels[depth].selected())
            whole = pending["count"].cum_sum().search_sorted(pieces["count"].cum_sum(), "left")
            pieces = pending[whole].with_columns(pieces)
            found.append(pieces.filter(_START >= _STORED).with_columns(_START - _STORED))
            pending = pieces.filter(_START < _STORED)
    return net(pl.concat([pending, *found]))


def _place(
    files: Files, levels: dict[int, _Level], offsets: Mapping[str, int]
) -> tuple[int, int, int]:
    """A version's level, where it starts in that, and its rows."""
    number = start = rows = 0
    for n, (path, added) in enumerate(zip(files.paths, files.rows, strict=True)):
        level = levels[n + 1]
        if (number, path) not in level.lists:
            own = len(level.lists)
            level.lists[number, path] = own, level.rows
            level.rows += rows + added
            if n in files.indexes:
                level.indexes.append((own, start, path))
            else:
                level.ranges += [(own, start, rows), (own, _STORED + offsets[path], added)]
        (number, start), rows = level.lists[number, path], rows + added
    return len(files.paths), start, rows


def net(ranges: pl.DataFrame) -> pl.DataFrame:
    """The sum of each version's ranges, in ascending order and without those that cancel out."""
    edges = pl.concat(
        ranges.select("version", start=at, copies=step)
        for at, step in ((_START, _COPIES), (_START + _COUNT, -_COPIES))
    )
    edges = edges.group_by("version", "start").sum().filter(_COPIES != 0).sort("version", "start")
    spans = edges.select(
        "version", _START, count=_START.shift(-1) - _START, copies=_COPIES.cum_sum()
    )
    return spans.filter(_COPIES != 0)
