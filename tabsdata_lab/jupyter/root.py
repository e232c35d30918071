"""The folder that Jupyter serves. Nothing outside it is read or written, even through a link."""

from __future__ import annotations

import os
from pathlib import Path

from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.operations.opening import locate_lab


class OutsideRoot(TabsdataError):
    """A path leads out of the folder that Jupyter serves."""


class Root:
    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).resolve()

    def inside(self, path: str | Path, what: str) -> Path:
        """Where a path, taken from the root, really leads. The refusal is the same whether or
        not anything is there."""
        if "\0" in str(path):
            raise TabsdataError(f"{what} has a null character in its path. Remove it.")
        real = Path(os.path.realpath(self._path / path))
        if not real.is_relative_to(self._path):
            raise OutsideRoot(
                f"{what} is outside the folder that Jupyter serves. Move it there, or start "
                "Jupyter in a folder that holds it."
            )
        return real

    def relative(self, path: Path) -> str:
        return path.relative_to(self._path).as_posix()

    def lab_of(self, notebook: str, opened: str | None) -> Path:
        """The folder of a notebook's lab. A kernel starts in its notebook's folder."""
        beside = self.inside(Path(notebook).parent, "The notebook")
        address = opened or os.environ.get("TDLAB_PATH") or ".tdlab"
        if "://" in address:
            return self.inside(locate_lab(address), "The lab")
        # Path.expanduser raises for an unknown user.
        return self.inside(beside / os.path.expanduser(address), f"The lab {address}")  # noqa: PTH111

    def check_links(self, *folders: Path) -> None:
        """Refuse a lab whose own files are links to somewhere outside."""
        for folder in filter(Path.is_dir, folders):
            with os.scandir(folder) as entries:
                for link in filter(os.DirEntry.is_symlink, entries):
                    self.inside(link.path, f"What the lab's {link.name} links to")
