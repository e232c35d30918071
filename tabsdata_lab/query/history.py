"""`@HISTORY`: a row for each state that each key has had, and the time for which it was valid.

`storage.differences` says which stored rows each version adds and drops. Those that were only
written again cancel out. Each row that is left opens a state or closes one, and a query joins the
two. What is kept for the next query is the offsets of those rows, and never a value, so that
nothing that is erased lingers here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from operator import eq
from typing import NamedTuple

import polars as pl

from tabsdata_lab.exceptions import Conflict, QueryError
from tabsdata_lab.model.names import short
from tabsdata_lab.model.references import history_from
from tabsdata_lab.query.database import file_list, interruptible, open_cursor
from tabsdata_lab.query.dtypes import DType
from tabsdata_lab.query.parser import parse_query
from tabsdata_lab.query.relations import (
    Relation,
    columns_as,
    microsecond_times,
    numbered_rows,
    schema_of,
    translate_errors,
    united_schema,
    with_added,
)
from tabsdata_lab.query.run import run_query
from tabsdata_lab.query.scratch import Scratch
from tabsdata_lab.storage.differences import DIFFERENCES, differences, net
from tabsdata_lab.storage.folder import Folder, VersionFiles
from tabsdata_lab.storage.parquet import write_parquet
from tabsdata_lab.storage.patches import Files
from tabsdata_lab.storage.records import Part, Version, now, to_microseconds

CELLS_AT_ONCE = 16_000_000  # are compared, or else all those of one version

VALIDITY = dict.fromkeys(("_valid_from", "_valid_to"), pl.Datetime("us", "UTC"))
_BLOCK = 64  # rows. DuckDB joins quickly only on equal values, so ranges are cut into blocks.
_SCHEMA_OFFSET = 1 << 44  # between the rows of one schema and those of the next
_MOST_KNOWN = 8
_NO_FILES = Files((), ())
_VERSION, _START, _COUNT, _COPIES = map(pl.col, DIFFERENCES)


class _Known(NamedTuple):
    versions: list[Files]
    schema: dict[str, DType]
    changes: pl.DataFrame


_known: list[_Known] = []


@interruptible
def history_of(versions: Sequence[Version], key: Sequence[str], folder: Folder) -> Relation:
    """Of consecutive versions. It is in the order of the key, and then of time."""
    versions, times = _in_effect(versions)
    stored = _Stored(versions, folder)
    label = f"{short(versions[0].table)}@HISTORY"
    if not stored.schema:
        raise QueryError(f"{label} has no columns, since no version of the table has any.")
    is_unique = all(set(each.key) == set(key) for each in versions if each.rows)
    scratch, names = Scratch(), list(stored.names.values())
    with translate_errors(stored.files, f"Reading {label}"):
        changes = _changes(stored, is_unique)
        # From here on, a version goes by its time.
        changes = changes.with_columns(version=pl.Series(times).gather(changes["version"]))
        sides = stored.sides(changes, scratch)
    keys = [stored.names[name] for name in key if name in stored.names]
    if is_unique and keys:
        both = _joined(sides, "ASOF LEFT", keys, by_turn=False)
        both += " AND added.version < dropped.version"
    else:  # Some version is from before the key, so only its values identify a row.
        both = _joined(sides, "LEFT", names, by_turn=True)
    select = (
        f"SELECT {', '.join(f'added.{name}' for name in names)}, "
        f"make_timestamptz(added.version), make_timestamptz(dropped.version) FROM {both} "
        f"ORDER BY {', '.join(f'added.{name}' for name in (*keys, 'version'))}"
    )
    own = [VersionFiles(label, 0, (str(path),), (0,)) for path in scratch.path.iterdir()]
    schema = with_added(stored.schema, VALIDITY)
    return Relation(label, schema, [*stored.files, *own], select, scratch=scratch)


def history_frame(history: Relation) -> pl.LazyFrame:
    query = parse_query("FROM history")
    return run_query(query, {query.references[0]: history}, lazy=True)


def _in_effect(versions: Sequence[Version]) -> tuple[list[Version], list[int]]:
    """Those that were ever the newest, with the microsecond from which each was.

    One that has not been committed, as in a preview, counts from now.
    """
    times: list[int] = []
    for version in versions:
        at = to_microseconds(version.committed_at or now())
        times.append(at if version.committed_at or not times else max(at, times[-1] + 1))
    if early := [versions[n] for n in range(1, len(times)) if times[n] < times[n - 1]]:
        table, number = short(early[-1].table), early[-1].number
        raise Conflict(
            f"The history of {table} cannot be told, as a wrong clock dated version {number} before "
            f"version {number - 1}. For its history since, read {history_from(table, number)}."
        )
    newest = dict(zip(times, versions, strict=True))
    return list(newest.values()), list(newest)


def _changes(stored: _Stored, is_unique: bool) -> pl.DataFrame:
    """The rows that open and close states, as differences. The first version opens all of its own."""
    versions = [_NO_FILES, *stored.versions]

    def shared(known: _Known) -> int:
        same = takewhile(bool, map(eq, known.versions, versions))
        return len(list(same)) if known.schema == stored.schema else 1

    known = max([_Known([_NO_FILES], {}, DIFFERENCES.to_frame()), *_known], key=shared)
    last = shared(known) - 1
    found = [known.changes.filter(_VERSION.le(last))]
    if last + 1 < len(versions):
        new = differences(versions[last:], stored.offsets).with_columns(_VERSION + last)
        has_both = ((_COPIES > 0).any() & (_COPIES < 0).any()).over("version")
        found += [new.filter(~has_both), *_compared(stored, new.filter(has_both), is_unique)]
    changes = pl.concat(found)
    if last + 1 < len(versions):
        _known[:] = [each for each in _known if each is not known][-_MOST_KNOWN:]
        _known.append(_Known(versions, stored.schema, changes))
    return changes.with_columns(_VERSION - 1)


def _compared(stored: _Stored, ranges: pl.DataFrame, is_unique: bool) -> Iterator[pl.DataFrame]:
    """Those differences, without each row that its version both drops and adds."""
    matched = ["version", *stored.names.values()]
    cells = _COUNT.cum_sum() * len(stored.names)
    for _, chunk in ranges.group_by(cells.max().over("version") // CELLS_AT_ONCE):
        scratch = Scratch()
        sides = stored.sides(chunk, scratch, raw=True)
        both = _joined(sides, "FULL", matched, by_turn=not is_unique)
        sql = (
            "SELECT coalesce(added.version, dropped.version) AS version, "
            "coalesce(added.position, dropped.position) AS start, 1::BIGINT AS count, "
            "if(added.position IS NULL, -1, 1)::BIGINT AS copies "
            f"FROM {both} WHERE added.position IS NULL OR dropped.position IS NULL"
        )
        with open_cursor() as cursor:
            yield net(cursor.sql(sql).pl())


def _joined(sides: Sequence[str], how: str, columns: list[str], *, by_turn: bool) -> str:
    """SQL that joins `added` rows to `dropped` ones. `by_turn` pairs equal rows off, oldest first."""
    if by_turn:
        turn = f"row_number() OVER (PARTITION BY {', '.join(columns)} ORDER BY version) AS turn"
        sides, columns = [f"(SELECT *, {turn} FROM {rows})" for rows in sides], [*columns, "turn"]
    same = " AND ".join(f"added.{name} IS NOT DISTINCT FROM dropped.{name}" for name in columns)
    return f"{sides[0]} AS added {how} JOIN {sides[1]} AS dropped ON {same}"


class _Stored:
    """The parts of some versions, with an offset for each row that no later version shifts.

    Attributes:
        versions: The files of each, and none for one with no rows.
        files: Each part by itself, under the number of the first version that has it.
    """

    def __init__(self, versions: Sequence[Version], folder: Folder) -> None:
        self.versions: list[Files] = []
        self.files: list[VersionFiles] = []
        by_schema: dict[int, list[VersionFiles]] = {}
        schemas: dict[bool, dict[int, pl.Schema]] = {True: {}, False: {}}
        seen: set[Part] = set()
        for version in versions:
            new = tuple(part for part in dict.fromkeys(version.parts) if part not in seen)
            folder.check_present(replace(version, parts=new))
            whole = folder.stored(version)
            schema = schema_of(whole)
            has_rows = bool(version.rows and schema)
            schemas[has_rows][id(schema)] = schema
            self.versions.append(whole.files if has_rows else _NO_FILES)
            # Offsets are remembered by `versions`, so they must follow from nothing else.
            seen.update(new := new if has_rows else ())
            for part in (part for part in new if not part.is_index):
                self.files.append(folder.stored(replace(version, parts=(part,))))
                by_schema.setdefault(id(schema), []).append(self.files[-1])
        # The types of a version with no rows, which are often guesses, widen no others.
        self.schema = united_schema(schemas[True].values())
        for name, dtype in united_schema(schemas[False].values()).items():
            self.schema.setdefault(name, dtype)
        self.names = {name: f"c{n}" for n, name in enumerate(self.schema)}
        self._alike = {
            name
            for name, dtype in self.schema.items()
            if all(each.get(name) == dtype for each in schemas[True].values())
        }
        self._as_time = microsecond_times(self.schema, self.files)
        self._groups: dict[int, VersionFiles] = {}
        self.offsets: dict[str, int] = {}
        for n, parts in enumerate(by_schema.values()):
            paths, rows = zip(*((part.paths[0], part.rows) for part in parts), strict=True)
            self._groups[n * _SCHEMA_OFFSET] = replace(parts[0], paths=paths, part_rows=rows)
            self.offsets.update(
                zip(paths, accumulate(rows, initial=n * _SCHEMA_OFFSET), strict=False)
            )

    def sides(self, ranges: pl.DataFrame, scratch: Scratch, *, raw: bool = False) -> list[str]:
        """SQL for the rows that differences add, and for those that they drop.

        Each has `c0` and on, `position` and `version`. With `raw`, a column whose type never
        changes is left as DuckDB reads it.
        """
        return [
            self._rows(ranges.filter(side), str(scratch.path / f"{n}.parquet"), raw)
            for n, side in enumerate([_COPIES > 0, _COPIES < 0])
        ]

    def _rows(self, ranges: pl.DataFrame, path: str, raw: bool) -> str:
        """The ranges are written to `path`, to be joined to the parts."""
        last = _START + _COUNT - 1
        blocks = ranges.lazy().select(
            "version",
            _START,
            last.alias("last"),
            block=pl.int_ranges(_START // _BLOCK, last // _BLOCK + 1),
            copy=pl.int_ranges(_COPIES.abs()),
        )
        write_parquet(blocks.explode("copy").explode("block"), path)
        selects = []
        for first, group in self._groups.items():
            ends = pl.Series(group.part_rows).cum_sum() + first
            own = ranges.filter(_START.is_between(first, first + _SCHEMA_OFFSET - 1))
            low, high = (ends.search_sorted(at, "right") for at in own.select(_START, last=last))
            parts = pl.int_ranges(low, high + 1, eager=True).explode().drop_nulls().unique().sort()
            if parts.is_empty():
                continue
            schema = schema_of(group)
            as_read = {name: f"c{n}" for n, name in enumerate(schema) if name in self._alike}
            columns = columns_as(schema, self.schema, self._as_time)
            if raw:
                columns = list(map(as_read.get, self.schema, columns))
            selects.append(
                f"SELECT {', '.join(columns)}, position + {first} "
                f"FROM {numbered_rows(group, parts.to_list())}"
            )
        names = ", ".join(self.names.values())
        nulls = ", ".join(columns_as(pl.Schema(), self.schema, self._as_time))
        scans = " UNION ALL ".join(selects) or f"SELECT {nulls}, 0 WHERE false"
        return (
            f"(SELECT {names}, position, version FROM ({scans}) AS stored({names}, position) "
            f"JOIN read_parquet({file_list([path])}, hive_partitioning = false) "
            f"ON block = position // {_BLOCK} AND position BETWEEN start AND last)"
        )
