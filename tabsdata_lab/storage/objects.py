"""What a lab needs of an object store."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")

_AT_ONCE = 8


class Objects(Protocol):
    """The objects below one URL, by relative paths. An object appears whole or not at all.

    Failures are StorageErrors. It can be pickled, with its credentials.
    """

    label: str
    put_headers: dict[str, str]  # which a PUT to a signed URL must carry

    def upload(self, path: str, file: Path) -> None: ...

    def download(self, path: str, file: Path) -> None:
        """Raises FileNotFoundError if there is no such object."""

    def put(self, path: str, content: bytes) -> None:
        """For a few bytes."""

    def get(self, path: str) -> bytes | None: ...

    def size(self, path: str) -> int | None: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every object below a folder."""

    def folders(self, folder: str) -> set[str]:
        """The names of those right inside a folder."""

    def copy(self, source: str, target: str) -> None: ...

    def delete(self, paths: Iterable[str]) -> None:
        """Those that do not exist are passed over."""

    def sign(self, method: Literal["GET", "PUT"], path: str, seconds: int) -> str:
        """A URL that allows this one request to whoever has it."""


def in_parallel(do: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(do, items))
    finally:
        pool.shutdown(cancel_futures=True)
