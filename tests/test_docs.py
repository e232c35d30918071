"""The examples of these pages run, each page from top to bottom in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tabsdata_lab as td

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["concepts", "history", "plugins", "schedules", "storage"])
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    assert blocks
    Path("example.py").write_text("\n".join(blocks))
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("kind", [td.Lab, td.Plan])
def test_every_public_member_is_in_the_reference(kind):
    words = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert {name for name in vars(kind) if not name.startswith("_")} - words == set()
