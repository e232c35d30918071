import os
from pathlib import Path

import pytest
from ai.scripted import Scripted
from ai.shop import LOAD, MONDAY, REVENUE, TUESDAY, orders

import tabsdata_lab as td


@pytest.fixture(autouse=True)
def no_real_model(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "TDLAB_MODEL", "TDLAB_BASE", "TDLAB_API")):
            monkeypatch.delenv(name)
    # Search by meaning has tests of its own. Here it falls back on keywords, and says so.
    monkeypatch.setenv("TDLAB_SEARCH_MODEL", str(tmp_path / "no model"))
    monkeypatch.setenv("TDLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model(monkeypatch, no_real_model):
    with Scripted() as model:
        monkeypatch.setenv("TDLAB_MODEL", "scripted")
        monkeypatch.setenv("TDLAB_BASE_URL", model.url)
        yield model


@pytest.fixture
def shop(lab):
    """Two days, on the second of which the source lost order 2."""
    Path("pipeline.py").write_text(LOAD)
    lab.register("pipeline.py")
    lab.register(td.sql_transformer(REVENUE, "revenue"))
    for day in (MONDAY, TUESDAY):
        orders(day)
        lab.trigger("load")
    held = Path("hold").resolve()
    yield lab
    held.unlink(missing_ok=True)
