"""DuckDB set up our way: offline, in UTC, silent, and spilling only to a private folder."""

from __future__ import annotations

import glob
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import duckdb

from tabsdata_lab.query.interrupts import interrupted_after, using
from tabsdata_lab.query.limits import Limits, abandoned, in_force, nobody_waits
from tabsdata_lab.query.scratch import Scratch

Cursor = duckdb.DuckDBPyConnection

CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "arrow_large_buffer_size": True,
}


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def fold(name: str) -> str:
    """A name as DuckDB compares it: ignoring the case of ASCII letters, even inside quotes."""
    return name.encode().lower().decode()


def file_list(paths: Iterable[str]) -> str:
    """A SQL list of exactly these files. DuckDB would take `*`, `?` and `[` for wildcards."""
    return "[" + ",".join(literal(glob.escape(path)) for path in paths) + "]"


def _open(spill: Scratch | None) -> Cursor:
    folder = str(spill.path) if spill else ""
    database = duckdb.connect(config={**CONFIG, "temp_directory": folder})
    # A Parquet file's min and max leave out NaN. Trusting them, DuckDB would filter wrongly.
    database.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; "
        "SET GLOBAL parquet_can_have_nan = true"
    )
    return database


def _locked(database: Cursor, kind: str, only: Iterable[str] | None) -> Cursor:
    """From now on it is held to the limits in force, and to those paths or directories if any are given."""
    limits = in_force.get()
    settings = {name: literal(value) for name, value in limits.settings().items()} if limits else {}
    if only is not None:
        allowed = {form for path in only for form in (path, glob.escape(path))}
        settings[f"allowed_{kind}"] = f"[{','.join(map(literal, allowed))}]"
        settings["enable_external_access"] = "false"
    settings["lock_configuration"] = "true"
    database.execute(";".join(f"SET {name} = {value}" for name, value in settings.items()))
    return database


class _Shared:
    """A database that is opened once, since opening takes ten times as long as a small query."""

    def __init__(self, folders: tuple[str, ...] | None) -> None:
        """It can read only in `folders`, or anywhere if that is None."""
        self._folders = folders
        self._lock = threading.Lock()
        self._databases: dict[Limits | None, tuple[Cursor, Scratch | None]] = {}

    @contextmanager
    def __call__(self) -> Iterator[Cursor]:
        limits = in_force.get()
        with self._lock:
            if limits not in self._databases:
                spill = None if self._folders == () else Scratch()
                database = _locked(_open(spill), "directories", self._folders)
                self._databases[limits] = database, spill
            cursor = self._databases[limits][0].cursor()
        try:
            with using(cursor), _within_limits(cursor, limits):
                yield cursor
        except (duckdb.FatalException, duckdb.InternalException):
            # After one of these, DuckDB may refuse every later query.
            self._databases.pop(limits, None)
            raise


@contextmanager
def _within_limits(cursor: Cursor, limits: Limits | None) -> Iterator[None]:
    if limits is None:
        yield
        return
    try:
        with interrupted_after(limits.seconds, cursor):
            yield
    except (duckdb.Error, OSError) as error:
        # An Arrow reader turns DuckDB's errors into OSError. These two quote its settings.
        if isinstance(error, duckdb.InterruptException) or str(error).startswith("INTERRUPT"):
            gone = abandoned.get()
            raise (nobody_waits() if gone and gone.is_set() else limits.too_slow()) from None
        if "Out of Memory Error" in str(error):
            raise limits.too_large() from None
        raise


# Each gives a cursor of its own, whose temporary views no other cursor sees.
open_cursor = _Shared(None)
sealed_cursor = _Shared(())
_within = lru_cache(maxsize=2)(_Shared)
_opened_ahead: list[tuple[Cursor, Scratch]] = []


def open_ahead() -> None:
    """Open the database of the next confined query, while there is nothing else to do."""
    if not _opened_ahead:
        spill = Scratch()
        _opened_ahead.append((_open(spill), spill))


@contextmanager
def confined_cursor(paths: Iterable[str], folders: tuple[str, ...] = ()) -> Iterator[Cursor]:
    """A cursor that can open no file but these, on a new database.

    Where they all lie in `folders`, one that can open those folders is used, and kept for reuse.
    """
    paths = list(paths)
    if folders and all(path.startswith(folders) for path in paths):
        with _within(folders)() as cursor:
            yield cursor
        return
    try:
        database, spill = _opened_ahead.pop()
    except IndexError:
        database = _open(spill := Scratch())
    try:
        with (
            _locked(database, "paths", paths),
            using(database.cursor()) as cursor,
            _within_limits(cursor, in_force.get()),
        ):
            yield cursor
    finally:
        spill.remove()
