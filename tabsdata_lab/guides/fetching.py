"""Getting the model from a folder or from the hub, without holding a search up for long."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tabsdata_lab.connectors.extras import MissingDriver, require
from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.guides.cache import cache_folder, make_private
from tabsdata_lab.guides.model import FILES, Model, load_runtime

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

_PROBE_SECONDS = 3
_PATIENCE_SECONDS = 5
_RETRY_SECONDS = 3600
_FOLDER_ADVICE = f"$TDLAB_SEARCH_MODEL to a folder with {' and '.join(FILES)} from {REPOSITORY}"

_lock = threading.Lock()


class NoModel(TabsdataError):
    """The model cannot be had for now."""


def get_model(*, insist: bool = False) -> Model:
    """Raises NoModel. `insist` tries again after a failure, and waits for the whole download."""
    with _lock:
        supply = _supply(os.environ.get("TDLAB_SEARCH_MODEL", ""), cache_folder())
    return supply.get(insist)


class _Supply:
    """One attempt at a time, whose outcome every search shares."""

    def __init__(self, named: str, folder: Path) -> None:
        self._named = named
        # Each command is a new process, so a failed download is remembered on disk too.
        self._marker = folder / "download-failed"
        self._lock = threading.Lock()
        self._model: Model | None = None
        self._failure, self._retry_at = "", 0.0
        self._download: threading.Thread | None = None
        self._wait_until = 0.0

    def get(self, insist: bool) -> Model:
        with self._lock:
            if not (self._model or self._download) and (insist or time.time() >= self._retry_at):
                self._attempt(may_download=True, insist=insist)
            download = self._download
        if download:
            download.join(None if insist else max(0, self._wait_until - time.monotonic()))
            if download.is_alive():
                raise NoModel(f"The model {REPOSITORY} is still downloading. Search again later.")
        with self._lock:
            if download and download is self._download:
                self._download = None
                self._attempt(may_download=False, insist=insist)
            if self._model is None:
                raise NoModel(self._failure)
            return self._model

    def _attempt(self, may_download: bool, insist: bool) -> None:
        self._retry_at = time.time() + _RETRY_SECONDS
        folder = None
        try:
            load_runtime()  # Without it, a download would be wasted.
            if folder := Path(self._named).expanduser() if self._named else _downloaded():
                self._model = Model(folder)
            elif may_download and (insist or not self._failed_lately()):
                self._wait_until = time.monotonic() + _PATIENCE_SECONDS
                self._download = threading.Thread(target=self._fetch, daemon=True)
                self._download.start()
        except MissingDriver:
            self._failure = (
                "The model needs packages that cannot be imported. In your clone of Tabsdata Lab, "
                'run: pip install ".[ai]"'
            )
        except Exception as error:  # The runtime's errors share no narrower base.
            advice = f"Set {_FOLDER_ADVICE}" if self._named else "Delete it to download it again"
            self._failure = f"The model in {folder} cannot be loaded ({_brief(error)}). {advice}."

    def _failed_lately(self) -> bool:
        with suppress(OSError):
            retry_at = self._marker.stat().st_mtime + _RETRY_SECONDS
            if time.time() < retry_at:
                self._failure = _download_failure(self._marker.read_text("ascii", "replace"))
                self._retry_at = retry_at
                return True
        return False

    def _fetch(self) -> None:
        hub = _hub()
        try:
            # A download retries for half a minute where there is no network. This asks only once.
            address = hub.hf_hub_url(REPOSITORY, FILES[0], revision=REVISION)
            hub.get_hf_file_metadata(address, token=False, timeout=_PROBE_SECONDS)
            for name in FILES:
                hub.hf_hub_download(REPOSITORY, name, revision=REVISION, token=False)
        except Exception as error:
            # Only its kind: the message may hold a proxy's or a mirror's password.
            self._failure = _download_failure(type(error).__name__)
            with suppress(OSError):
                make_private(self._marker.parent)
                self._marker.write_text(type(error).__name__)


_supply = cache(_Supply)


def _hub() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # The variable comes too late if something else has imported the client.
    require("huggingface_hub.constants", "ai").HF_HUB_DISABLE_TELEMETRY = True
    return require("huggingface_hub", "ai")


def _downloaded() -> Path | None:
    paths = [_hub().try_to_load_from_cache(REPOSITORY, name, revision=REVISION) for name in FILES]
    return Path(paths[0]).parent if all(isinstance(path, str) for path in paths) else None


def _download_failure(kind: str) -> str:
    return (
        f"The model {REPOSITORY} could not be downloaded ({kind[:60]}), and is tried again after "
        f"an hour. To work offline, set {_FOLDER_ADVICE}."
    )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
