"""Run a notebook's cells in IPython, the first tutorial's by default, and print them as text."""

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path
from textwrap import indent

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

TUTORIAL = Path(__file__).resolve().parents[1] / "notebooks" / "01-first-pipeline.ipynb"


def show(data: dict[str, str], *_: object, **__: object) -> None:
    if "text/plain" in data:
        print(data["text/plain"])


def main(notebook: Path, profile: str) -> int:
    # The demo's lab is thrown away, so it leaves no key and no profile behind.
    os.environ["TDLAB_KEY"] = secrets.token_urlsafe()
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=profile)
    shell.display_pub.publish = shell.displayhook.write_format_data = show
    shell.displayhook.write_output_prompt = lambda: None
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            source = "".join(cell["source"])
            print(f"\n{indent(source, '> ', lambda _: True)}\n")
            if not shell.run_cell(source, store_history=True).success:
                return 1
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else TUTORIAL, folder))
