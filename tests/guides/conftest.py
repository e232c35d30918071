import pytest

from tabsdata_lab import guides


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    """A cache folder with the package's own texts embedded, by the real model."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TDLAB_CACHE", str(folder))
        patch.delenv("TDLAB_SEARCH_MODEL", raising=False)
        guides.prepare()
    return folder


@pytest.fixture
def cache(warm_cache, monkeypatch):
    """The folder of the indexes, with no lab's in it."""
    monkeypatch.setenv("TDLAB_CACHE", str(warm_cache))
    monkeypatch.delenv("TDLAB_SEARCH_MODEL", raising=False)
    yield warm_cache / "search"
    for path in warm_cache.glob("search/lab-*"):
        path.unlink()
