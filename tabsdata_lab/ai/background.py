"""Work on another thread, so that the caller's is free to draw, to ask, and to be interrupted.

It also keeps the model's event loop apart from one that the caller may be running, as a kernel is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

# A wait is made in slices: once polars has hooked SIGINT, Ctrl-C does not end an untimed one.
_TICK_SECONDS = 0.05


class Background(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._future: Future[T] = Future()
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)
        finally:
            self._ended.set()

    def wait(self, tick: Callable[[], object] = lambda: None) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            tick()
        tick()

    def result(self) -> T:
        return self._future.result()
