import pytest


@pytest.fixture(autouse=True)
def real_flushes(monkeypatch):
    """`.ci/run` turns fsync off. With it, a kill lands inside a commit as often as in use."""
    monkeypatch.delenv("LD_PRELOAD", raising=False)
