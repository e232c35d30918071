import os
from pathlib import Path

import pytest

import tabsdata_lab as td

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder, and never touches the user's key or lab."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TDLAB_KEY", "a key for tests only")
    monkeypatch.delenv("TDLAB_PATH", raising=False)


@pytest.fixture
def lab(tmp_path):
    with td.Lab(tmp_path / ".tdlab") as lab:
        yield lab


@pytest.fixture(scope="session")
def data():
    """Public data files, which are kept beside the checkout and not in it."""
    folder = Path(os.environ.get("TDLAB_TEST_DATA", SHARED_DATA))
    if not folder.is_dir():
        pytest.skip("the public test data is absent; set TDLAB_TEST_DATA to its folder")
    return folder
