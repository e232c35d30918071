import os

# nbval starts its kernels before any fixture runs, and they must not touch the user's own key.
os.environ["TDLAB_KEY"] = "a key for tests only"


def pytest_collectstart(collector):
    """Every view's text form is compared. Its HTML holds times and random ids."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html",)
