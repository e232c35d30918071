"""DuckDB set up our way: offline, in UTC, silent, and spilling only to a private folder."""

from __future__ import annotations

import glob
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import duckdb

from tabsdata_lab.query.interrupts import using

Cursor = duckdb.DuckDBPyConnection

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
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


class Scratch:
    """A private temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tdlab-sql-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _connect(spill: Scratch | None, only: Iterable[str] | None, kind: str = "paths") -> Cursor:
    folder = str(spill.path) if spill else ""
    database = duckdb.connect(config={**_CONFIG, "temp_directory": folder})
    settings = ["SET GLOBAL TimeZone = 'UTC'", "SET GLOBAL Calendar = 'gregorian'"]
    if only is not None:
        allowed = {form for path in only for form in (path, glob.escape(path))}
        settings += [
            f"SET allowed_{kind} = [{','.join(map(literal, allowed))}]",
            "SET enable_external_access = false",
        ]
    database.execute(";".join([*settings, "SET lock_configuration = true"]))
    return database


class _Shared:
    """A database that is opened once, since opening takes ten times as long as a small query."""

    def __init__(self, folders: tuple[str, ...] | None) -> None:
        """It can read only in `folders`, or anywhere if that is None."""
        self._folders = folders
        self._lock = threading.Lock()
        self._database: Cursor | None = None
        self._spill: Scratch | None = None

    @contextmanager
    def __call__(self) -> Iterator[Cursor]:
        with self._lock:
            if self._database is None:
                self._spill = None if self._folders == () else Scratch()
                self._database = _connect(self._spill, self._folders, "directories")
            cursor = self._database.cursor()
        try:
            with using(cursor):
                yield cursor
        except (duckdb.FatalException, duckdb.InternalException):
            self._database = None  # After one of these, DuckDB may refuse every later query.
            raise


# Each gives a cursor of its own, whose temporary views no other cursor sees.
open_cursor = _Shared(None)
sealed_cursor = _Shared(())
_within = lru_cache(maxsize=2)(_Shared)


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
    spill = Scratch()
    try:
        with _connect(spill, paths) as database, using(database.cursor()) as cursor:
            yield cursor
    finally:
        spill.remove()
