"""The magics, which `%load_ext tabsdata_lab` brings into IPython."""

from __future__ import annotations

from typing import Any


def load(shell: Any) -> None:
    """Loading touches no file: the lab is opened by the first magic that needs it."""
    from tabsdata_lab.notebook.extension import install

    install(shell)
