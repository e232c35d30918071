"""Going through a whole file on every core."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

BLOCK_BYTES = 1 << 20  # digests depend on it
_BLOCKS_A_TASK = 8

_Seen = TypeVar("_Seen")


def map_blocks(path: str | Path, look: Callable[[bytes], _Seen]) -> Iterator[_Seen]:
    """What `look` makes of each block, in order. It should be small, since it may wait its turn."""

    def look_from(start: int) -> list[_Seen]:
        with open(path, "rb") as file:  # noqa: PTH123
            file.seek(start)
            blocks = (file.read(BLOCK_BYTES) for _ in range(_BLOCKS_A_TASK))
            return list(map(look, takewhile(bool, blocks)))

    starts = range(0, os.stat(path).st_size, BLOCK_BYTES * _BLOCKS_A_TASK)  # noqa: PTH116
    if len(starts) <= 1:
        yield from look_from(0)
        return
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for seen in threads.map(look_from, starts):
            yield from seen
