"""Copying the installed tutorials to where the user can run and change them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from jupyter_core.paths import jupyter_path

from tabsdata_lab.exceptions import NotFound, StorageError
from tabsdata_lab.jupyter.root import Root

FOLDER = "tabsdata-tutorials"


def copy_tutorials(root: Root, folder: str) -> dict[str, str]:
    """Add those that are missing, and overwrite nothing. Returns the path of the first."""
    source = _installed()
    here = root.inside(folder, "That folder")
    target = here if here.name == FOLDER else here / FOLDER
    names = [file.relative_to(source) for file in source.rglob("*") if file.is_file()]
    try:
        for name in names:
            if not any(part.startswith((".", "__")) for part in name.parts):
                parent = root.inside((target / name).parent, f"The folder {FOLDER}")
                parent.mkdir(parents=True, exist_ok=True)
                _copy_if_absent(source / name, parent / name.name)
    except OSError as error:
        raise StorageError(
            f"The tutorials cannot be copied to {root.relative(target)} ({error.strerror}). Go "
            "to a folder that you may write in."
        ) from None
    return {"first": root.relative(target / min(source.glob("*.ipynb")).name)}


def _installed() -> Path:
    for folder in map(Path, jupyter_path("tabsdata-lab", "tutorials")):
        if any(folder.glob("*.ipynb")):
            return folder
    raise NotFound("The tutorials are not installed. Install tabsdata-lab again.")


def _copy_if_absent(source: Path, target: Path) -> None:
    content = source.read_bytes()
    # Exclusive creation also refuses a link, even a broken one.
    with suppress(FileExistsError):
        file = target.open("xb")
        try:
            with file:
                file.write(content)
        except OSError:
            target.unlink()  # half a notebook would be kept as the user's own next time
            raise
