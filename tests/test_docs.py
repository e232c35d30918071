"""The manual is true: each page's examples run from top to bottom, as a notebook's cells."""

import ast
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

import tabsdata_lab as td
from tabsdata_lab.cli import main
from tabsdata_lab.operations.commands import find_command
from tabsdata_lab.operations.parsing import parse

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# A block with one of these in it is only parsed.
NEEDS_A_SERVICE = ("%td_connection test", "%%td_ask")

ORDERS = "id,city,amount\n1,Oslo,40\n2,Lima,250\n3,Oslo,120\n"
FILES = {
    "orders.csv": ORDERS,
    "data/orders.csv": ORDERS,
    "daily/monday.csv": "page;visits\nhome;7\n",
    "pipeline.py": """
import tabsdata_lab as td

@td.publisher("orders.csv", "orders")
def load_orders(raw):
    return raw
""",
}

A_LAB = "%load_ext tabsdata_lab\nlab = %td_open\n"
TWO_VERSIONS = f"""{A_LAB}
%td_publisher "orders.csv", "orders", run=True
later = dict(id=[2, 3, 4], city=["Lima", "Oslo", "Rome"], amount=[250, 9, 5])
pl.DataFrame(later).write_csv("orders.csv")
%td_trigger publish_orders
"""
# What a page takes for granted.
GIVEN = {
    "connectors": f"{A_LAB}def my_dlt_source(token): ...",
    "credentials": f"{A_LAB}id, key = td.Secret('aws_id'), td.Secret('aws_key')",
    "databases": A_LAB,
    "files": A_LAB,
    "sql": TWO_VERSIONS,
    "widgets": TWO_VERSIONS,
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.S | re.M)
    return [text for language, text in found if language in languages]


def cells(page):
    found = blocks(page, "python", "sql")
    return [cell for cell in found if not any(sign in cell for sign in NEEDS_A_SERVICE)]


@pytest.fixture
def files():
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("page", list(filter(cells, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, files, monkeypatch):
    monkeypatch.setenv("TDLAB_SEARCH_MODEL", "none")  # so that a search downloads nothing
    monkeypatch.setenv("TDLAB_CACHE", "cache")
    sources = [GIVEN.get(page.stem, ""), *cells(page)]
    notebook = {"cells": [{"cell_type": "code", "source": source} for source in sources]}
    Path("page.ipynb").write_text(json.dumps(notebook))
    command = [sys.executable, "-X", "utf8", ROOT / "scripts" / "demo.py", "page.ipynb"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


def test_the_terminal_session_is_as_shown(files, capsys):
    (session,) = blocks(ROOT / "docs" / "cli.md", "console")
    for step in session.split("$ tdlab ")[1:]:
        line, _, shown = step.partition("\n")
        assert main(shlex.split(line)) == 0
        assert capsys.readouterr().out == shown


@each_page
def test_the_other_examples_parse(page):
    for cell in blocks(page, "python", "sql"):
        ast.parse(TransformerManager().transform_cell(cell))
    for text in blocks(page, "toml"):
        tomllib.loads(text)
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"\btdlab ([^\n|)]+)", script):
        words = shlex.split(re.sub(r"--lab \S+|\$plan", "", line), comments=True)
        parse(*find_command([word for word in words if word], ""), "")


@each_page
def test_the_names_in_its_prose_exist(page):
    named = set(re.findall(r"`@?td\.(\w+)", PAGES[page])) - {"KafkaTrigger"}  # named as absent
    assert {name for name in named if not hasattr(td, name)} == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.M)
    return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists() and anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"docs/{page.name}" not in PAGES[readme]] == []


@pytest.mark.parametrize("kind", [td.Lab, td.Plan])
def test_every_public_member_is_in_the_reference(kind):
    words = set(re.findall(r"`(\w+)", PAGES[ROOT / "docs" / "api.md"]))
    assert {name for name in vars(kind) if not name.startswith("_")} - words == set()
