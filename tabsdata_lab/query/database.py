"""DuckDB connections: quoting, opening cursors, and interrupting the queries that run on them.

Every database is offline, works in UTC and spills only to a private folder. DuckDB does not always
notice Ctrl-C, so `interruptible` and `with_heartbeat` run it on another thread.
"""

from __future__ import annotations

import atexit
import glob
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import cache, lru_cache, wraps
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

import duckdb

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query.limits import Limits, Watchdog, current_limits, query_memory
from tabsdata_lab.query.scratch import Scratch

Cursor = duckdb.DuckDBPyConnection
P = ParamSpec("P")
T = TypeVar("T")

CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "arrow_large_buffer_size": True,
}

_BYTES_A_THREAD = 250 * 10**6  # with much less, DuckDB runs out of memory before it can spill
_HEARTBEAT_SECONDS = 0.1
_RETRY_SECONDS = 0.005

_thread = threading.local()  # `cursors` lists those that an `interruptible` call has opened
_open_cursors: set[Cursor] = set()
_preopened: list[tuple[Cursor, Scratch]] = []


def identifier(name: str) -> str:
    """A name, quoted for SQL."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Text, quoted for SQL."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def fold(name: str) -> str:
    """Case-fold a name as DuckDB does: ASCII letters only, and even inside quotes."""
    return name.encode().lower().decode()


def file_list(paths: Iterable[str]) -> str:
    """A SQL list of exactly these files. DuckDB would take `*`, `?` and `[` for wildcards."""
    return "[" + ",".join(literal(glob.escape(path)) for path in paths) + "]"


class _SharedDatabase:
    """A database that is opened once for each set of limits. Calling it gives a cursor.

    It is shared because opening one takes ten times as long as a small query.
    """

    def __init__(self, folders: tuple[str, ...] | None) -> None:
        """It can read only in `folders`, or anywhere if that is None."""
        self._folders = folders
        self._lock = threading.Lock()
        self._databases: dict[Limits | None, tuple[Cursor, Scratch | None]] = {}

    @contextmanager
    def __call__(self) -> Iterator[Cursor]:
        limits = current_limits.get()
        with self._lock:
            if limits not in self._databases:
                spill = None if self._folders == () else Scratch()
                database = _lock_down(_open(spill), "directories", self._folders)
                self._databases[limits] = database, spill
            cursor = self._databases[limits][0].cursor()
        try:
            with _tracked(cursor), _within_limits(cursor, limits):
                yield cursor
        except (duckdb.FatalException, duckdb.InternalException):
            # After one of these, DuckDB may refuse every later query.
            self._databases.pop(limits, None)
            raise


# Each call gives a new cursor, whose temporary views no other cursor sees.
open_cursor = _SharedDatabase(None)  # may read any file
sealed_cursor = _SharedDatabase(())  # may read no file
_shared_for_folders = lru_cache(maxsize=2)(_SharedDatabase)


@contextmanager
def confined_cursor(paths: Iterable[str], folders: tuple[str, ...] = ()) -> Iterator[Cursor]:
    """A cursor that can read only `paths`, on a new database.

    If they all lie in `folders`, a shared database that can read those folders is used instead,
    which is much quicker.
    """
    paths = list(paths)
    if folders and all(path.startswith(folders) for path in paths):
        with _shared_for_folders(folders)() as cursor:
            yield cursor
        return
    try:
        database, spill = _preopened.pop()
    except IndexError:
        database = _open(spill := Scratch())
    try:
        with (
            _lock_down(database, "paths", paths),
            _tracked(database.cursor()) as cursor,
            _within_limits(cursor, current_limits.get()),
        ):
            yield cursor
    finally:
        spill.remove()


def preopen() -> None:
    """Open a database for the next `confined_cursor` call, while the process is idle."""
    if not _preopened:
        spill = Scratch()
        _preopened.append((_open(spill), spill))


def _open(spill: Scratch | None) -> Cursor:
    folder = str(spill.path) if spill else ""
    memory = query_memory()
    config = CONFIG | {"temp_directory": folder, "memory_limit": f"{memory}B"}
    if (threads := max(1, memory // _BYTES_A_THREAD)) < (os.cpu_count() or 1):
        config["threads"] = threads
    database = duckdb.connect(config=config)
    # A Parquet file's min and max leave out NaN. Trusting them, DuckDB would filter wrongly.
    database.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; "
        "SET GLOBAL parquet_can_have_nan = true"
    )
    return database


def _lock_down(database: Cursor, kind: str, allowed: Iterable[str] | None) -> Cursor:
    """Apply the current limits and forbid further changes to the settings.

    `kind` is "paths" or "directories". Unless `allowed` is None, the database can read only those.
    """
    limits = current_limits.get()
    settings = {name: literal(value) for name, value in limits.settings().items()} if limits else {}
    if allowed is not None:
        forms = {form for path in allowed for form in (path, glob.escape(path))}
        settings[f"allowed_{kind}"] = f"[{','.join(map(literal, forms))}]"
        settings["enable_external_access"] = "false"
    settings["lock_configuration"] = "true"
    database.execute(";".join(f"SET {name} = {value}" for name, value in settings.items()))
    return database


@contextmanager
def _tracked(cursor: Cursor) -> Iterator[Cursor]:
    """Make a cursor interruptible, and close it after use, stopping any query still on it."""
    getattr(_thread, "cursors", []).append(cursor)
    _open_cursors.add(cursor)
    try:
        yield cursor
    finally:
        _open_cursors.discard(cursor)
        while True:
            try:
                cursor.close()
                break
            except duckdb.ResourceInUseException:
                cursor.interrupt()
                time.sleep(_RETRY_SECONDS)


@contextmanager
def _within_limits(cursor: Cursor, limits: Limits | None) -> Iterator[None]:
    """Enforce the time limit, and turn DuckDB's errors for an exceeded limit into ours."""
    watchdog = limits and Watchdog(limits, lambda: _interrupt([cursor]))
    try:
        with watchdog or nullcontext():
            yield
    except (duckdb.Error, OSError) as error:
        # An Arrow reader turns DuckDB's errors into OSError. These two would quote its settings.
        if "Out of Memory Error" in str(error):
            raise (limits.too_large() if limits else _out_of_memory(error)) from None
        is_interrupt = isinstance(error, duckdb.InterruptException)
        if limits and watchdog and (is_interrupt or str(error).startswith("INTERRUPT")):
            raise (watchdog.error or limits.too_slow()) from None
        raise


def _out_of_memory(error: Exception) -> QueryError:
    reason = str(error).partition("\n")[0]
    return QueryError(
        f"The query failed. {reason}. Narrow it, or give it more memory: it is held to the least of "
        "the machine's, its container's limit and TDLAB_MEMORY_MB."
    )


def interruptible(work: Callable[P, T]) -> Callable[P, T]:
    """Run `work` on another thread, so that the main thread can take Ctrl-C and interrupt it."""

    @wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return work(*args, **kwargs)
        cursors: list[Cursor] = []

        def work_on_thread() -> T:
            _thread.cursors = cursors
            return work(*args, **kwargs)

        future = _thread_pool(os.getpid()).submit(copy_context().run, work_on_thread)
        try:
            while not wait([future], _HEARTBEAT_SECONDS).done:
                pass
        finally:
            while not future.done():
                _interrupt(cursors)
                wait([future], _RETRY_SECONDS)
        return future.result()

    return call


@cache
def _thread_pool(_pid: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork.

    Threads are reused because a query takes a millisecond longer on a new one.
    """
    return ThreadPoolExecutor(thread_name_prefix="tdlab-sql")


def with_heartbeat(batches: Iterator[T], heartbeat: T) -> Generator[T, None, None]:
    """Yield `batches`, and `heartbeat` at intervals while the next one is not ready.

    polars reads a source on a thread that gets no signals, and checks for Ctrl-C only between
    batches.
    """
    requests: SimpleQueue[Future[T | None] | None] = SimpleQueue()

    def fetch() -> None:
        while (pending := requests.get()) is not None:
            try:
                pending.set_result(next(batches, None))
            except BaseException as error:
                pending.set_exception(error)

    # A daemon, or Python could not exit while a stream that was abandoned waits for rows.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        while True:
            pending: Future[T | None] = Future()
            requests.put(pending)
            while not wait([pending], _HEARTBEAT_SECONDS).done:
                yield heartbeat
            if (batch := pending.result()) is None:
                return
            yield batch
    finally:
        requests.put(None)  # Closing the cursor ends the query that it waits for.


def _interrupt(cursors: Iterable[Cursor]) -> None:
    for cursor in list(cursors):
        with suppress(duckdb.ConnectionException):  # It may be closed already.
            cursor.interrupt()


@atexit.register
def _stop_abandoned_queries() -> None:
    if _open_cursors:
        _interrupt(_open_cursors)
        time.sleep(_HEARTBEAT_SECONDS)  # for their threads to leave DuckDB
