"""The search's folder in the user's cache. All that is in it can be made again."""

from __future__ import annotations

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    root = os.environ.get("TDLAB_CACHE") or user_cache_path("tabsdata_lab", appauthor=False)
    return Path(root).expanduser().absolute() / "search"


def make_private(folder: Path) -> None:
    """Raises OSError if it cannot be made, or is another user's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
