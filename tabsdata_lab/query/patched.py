"""Versions that have patches, for the readers that take plain parts."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from tabsdata_lab.query.scratch import Scratch
from tabsdata_lab.storage.folder import VersionFiles
from tabsdata_lab.storage.parquet import write_parquet
from tabsdata_lab.storage.patches import Files


class _ScratchFile(str):
    """The path of a temporary file that lasts as long as this object."""

    scratch: Scratch


def written_out(stored: VersionFiles) -> VersionFiles:
    """The same version without patches, in a temporary file if it has any."""
    if not stored.indexes:
        return stored
    rows = (sum(stored.part_rows),)
    return replace(stored, paths=(_write(stored.files),), part_rows=rows, indexes=())


@lru_cache(maxsize=4)
def _write(files: Files) -> str:
    scratch = Scratch()
    path = _ScratchFile(scratch.path / f"{scratch.path.name}.parquet")
    path.scratch = scratch
    write_parquet(files.frame(), path)
    return path
