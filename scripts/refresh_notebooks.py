"""Run the tutorials, all or those named, and save their outputs."""

import os
import re
import secrets
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# These tie an output to the kernel that made it.
LIVE_CLASSES = re.compile(r" td-(?:hub|id)-\w+")
WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, the kernel is this very Python.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, record_timing=False, store_widget_state=False)
    client.execute(cwd=path.parent, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata = {name: value for name, value in cell.metadata.items() if name == "tags"}
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(WIDGET, None)
    text = LIVE_CLASSES.sub("", nbformat.writes(notebook))
    for folder in (ROOT, Path.home(), Path(tempfile.gettempdir()), Path(sys.prefix)):
        if f"{folder}{os.sep}" in text:
            sys.exit(f"{path.name} shows a path under {folder}. Make that path relative.")
    path.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    os.environ["TDLAB_KEY"] = secrets.token_urlsafe()
    for path in map(Path, sys.argv[1:] or sorted((ROOT / "notebooks").glob("*.ipynb"))):
        refresh(path)
        print(f"Refreshed {path.name}")
