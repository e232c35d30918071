"""Temporary room on disk."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """A private temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tdlab-sql-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
