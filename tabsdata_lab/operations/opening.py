"""Finding the lab that a command is about."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabsdata_lab.exceptions import NotFound

if TYPE_CHECKING:
    from tabsdata_lab.lab import Lab


def locate_lab(address: str | Path | None) -> Path:
    chosen = str(address or os.environ.get("TDLAB_PATH") or ".tdlab")
    if "://" in chosen:
        # Only the scheme is quoted: the rest may hold a token.
        scheme = chosen.partition("://")[0]
        raise NotFound(f"A lab cannot be opened over {scheme}://. Give the path of its folder.")
    return Path(chosen).expanduser().resolve()


def holds_lab(folder: Path) -> bool:
    from tabsdata_lab.storage import folder as files

    return files.holds_lab(folder)


def open_lab(address: str | Path | None, *, create: bool, **settings: Any) -> Lab:
    from tabsdata_lab.lab import Lab

    folder = locate_lab(address)
    if not holds_lab(folder):
        if holds_lab(folder / ".tdlab"):
            raise NotFound(f"{folder} is not a lab, but has one in it. Open {folder / '.tdlab'}.")
        if not create:
            raise NotFound(
                f"There is no lab at {folder}. Name one with --lab or $TDLAB_PATH, or start one "
                "with `tdlab register FILE`."
            )
    return Lab(folder, **settings)
