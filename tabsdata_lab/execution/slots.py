"""A function's arguments, from the files that hold them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from tabsdata_lab.storage.folder import Folder
from tabsdata_lab.tableframe.frame import TableFrame, concat, scan, wrap

# None, a list of slots, or {"files": [paths in the lab]}, with "skip" for rows to leave out and
# "mixed" where the files' schemas differ.
Slot = Any

_MOST_PRELOADED, _LARGEST_PRELOADED = 128, 256 << 10


def files_of(slot: Slot) -> list[str]:
    if isinstance(slot, list):
        return [path for item in slot for path in files_of(item)]
    return slot["files"] if slot else []


def frames_of(slot: Slot, folder: Folder) -> Any:
    files = files_of(slot)
    sizes = map(os.path.getsize, map(folder.locate, files))
    preload = len(files) <= _MOST_PRELOADED and all(size <= _LARGEST_PRELOADED for size in sizes)
    return _frames_of(slot, folder, partial(scan, preload=preload))


def _frames_of(slot: Slot, folder: Folder, scan: Callable[[list[str]], TableFrame]) -> Any:
    if isinstance(slot, list):
        return [_frames_of(item, folder, scan) for item in slot]
    if slot is None:
        return None
    paths = [folder.locate(path) for path in slot["files"]]
    if slot.get("mixed"):
        return concat([scan([path]) for path in paths])
    return wrap(scan(paths).slice(slot["skip"])) if slot.get("skip") else scan(paths)
