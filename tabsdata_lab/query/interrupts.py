"""Stopping a query: on Ctrl-C, which DuckDB does not always look for, or for a server."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, wraps
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

import duckdb

from tabsdata_lab.query.limits import WATCH_SECONDS, abandoned

P = ParamSpec("P")
T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.1
_RETRY_SECONDS = 0.005
_thread = threading.local()
_in_use: set[duckdb.DuckDBPyConnection] = set()


def _interrupt(cursors: Iterable[duckdb.DuckDBPyConnection]) -> None:
    for cursor in list(cursors):
        with suppress(duckdb.ConnectionException):  # It may be closed already.
            cursor.interrupt()


@contextmanager
def using(cursor: duckdb.DuckDBPyConnection) -> Iterator[duckdb.DuckDBPyConnection]:
    """Close a cursor after use, stopping any query that another thread still runs on it."""
    getattr(_thread, "cursors", []).append(cursor)
    _in_use.add(cursor)
    try:
        yield cursor
    finally:
        _in_use.discard(cursor)
        while True:
            try:
                cursor.close()
                break
            except duckdb.ResourceInUseException:
                cursor.interrupt()
                time.sleep(_RETRY_SECONDS)


@contextmanager
def interrupted_after(seconds: float, cursor: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Stop the cursor's queries once the time is up, or as soon as the caller has gone."""
    done, gone, deadline = threading.Event(), abandoned.get(), time.monotonic() + seconds

    def watch() -> None:
        while (left := deadline - time.monotonic()) > 0 and not (gone and gone.is_set()):
            if done.wait(min(left, WATCH_SECONDS)):
                return
        # Again and again, since an interrupt that lands between two statements is lost.
        while not done.is_set():
            _interrupt([cursor])
            done.wait(_RETRY_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Threads are kept, since a query takes a millisecond longer on a new one."""
    return ThreadPoolExecutor(thread_name_prefix="tdlab-sql")


def interruptible(work: Callable[P, T]) -> Callable[P, T]:
    """Do `work` on another thread, so that the main one is free to take a signal and stop it."""

    @wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return work(*args, **kwargs)
        cursors: list[duckdb.DuckDBPyConnection] = []

        def watched() -> T:
            _thread.cursors = cursors
            return work(*args, **kwargs)

        outcome = _pool(os.getpid()).submit(copy_context().run, watched)
        try:
            while not wait([outcome], _HEARTBEAT_SECONDS).done:
                pass
        finally:
            while not outcome.done():
                _interrupt(cursors)
                wait([outcome], _RETRY_SECONDS)
        return outcome.result()

    return call


def with_heartbeat(batches: Iterator[T], nothing: T) -> Generator[T, None, None]:
    """`batches`, and `nothing` whenever one is slow to come.

    polars reads a source on a thread that gets no signals, and heeds Ctrl-C only between batches.
    """
    asked: SimpleQueue[Future[T | None] | None] = SimpleQueue()

    def fetch() -> None:
        while (coming := asked.get()) is not None:
            try:
                coming.set_result(next(batches, None))
            except BaseException as error:
                coming.set_exception(error)

    # A daemon, or Python could not exit while a stream that was abandoned waits for rows.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        while True:
            coming: Future[T | None] = Future()
            asked.put(coming)
            while not wait([coming], _HEARTBEAT_SECONDS).done:
                yield nothing
            if (batch := coming.result()) is None:
                return
            yield batch
    finally:
        asked.put(None)  # Closing the cursor ends the query that it waits for.


@atexit.register
def _stop_abandoned_queries() -> None:
    if _in_use:
        _interrupt(_in_use)
        time.sleep(_HEARTBEAT_SECONDS)  # for their threads to leave DuckDB
