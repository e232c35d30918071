"""Files on this machine's disks."""

from __future__ import annotations

import errno
import glob
import os
import re
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from tabsdata_lab.connectors.files.destination import FileDestination
from tabsdata_lab.connectors.files.paths import (
    FilePaths,
    PathArgument,
    fixed_folder,
    has_wildcard,
    is_lock_file,
)
from tabsdata_lab.connectors.files.source import Entry, FileSource
from tabsdata_lab.connectors.locations import Location
from tabsdata_lab.exceptions import SourceError, did_you_mean
from tabsdata_lab.security.urls import scheme_of
from tabsdata_lab.storage.parquet import make_durable

_ABANDONED_SECONDS = 24 * 3600
_FILE_URL = re.compile(r"file://(?:localhost(?=/))?", re.IGNORECASE)


class _LocalPaths(FilePaths):
    @property
    def path(self) -> str | list[str]:
        return self._given

    @path.setter
    def path(self, path: PathArgument) -> None:
        self._set_paths(path)

    def _file_labels(self) -> tuple[str, ...]:
        return tuple(map(_spelling, self._paths))

    def _check_path(self, path: str) -> None:
        if len(scheme := scheme_of(path)) > 1 and not _FILE_URL.match(path):  # C:// is a drive
            raise self._misconfigured(
                f"{type(self).__name__} takes a local path or a file:// URL, and was given a URL "
                f"that starts with {scheme}://. Use the connector for that kind of storage."
            )
        super()._check_path(path)


class LocalFileSource(_LocalPaths, FileSource):
    """Reads local files: one argument of the function for each path.

    Args:
        path: A path or a list of paths. One with `*` or `?` gives a list of frames, oldest file
            first. A relative path starts at the folder that the function was registered from.
        format: A format or its name. By default, each file's extension decides.
        initial_last_modified: Read only new and changed files, and none older than this time.
    """

    def _list(self, path: str) -> list[Entry]:
        if not has_wildcard(path):
            if _locate(path).is_dir():
                raise SourceError(
                    f"{path!r} is a folder. To read its files, add a wildcard: "
                    f"{path.rstrip('/') + '/*'!r}."
                )
            names = [_spelling(path)]
        else:
            # The folders before the first wildcard are kept as written, `~` included.
            spelling = _spelling(path)
            root = fixed_folder(spelling)
            pattern = spelling.removeprefix(root)
            _check_folders(root, pattern)
            names = _matches(root, pattern)
            names = [name for name in names if not is_lock_file(name)]
        return [entry for name in dict.fromkeys(names) if (entry := _entry(name))]

    def _fetch(self, entry: Entry, working_dir: str) -> Path:
        return _locate(entry.path).resolve()

    def _identity(self, path: str) -> str:
        # Relative to the function's folder if it lies within, so that a project can move.
        # In text, since pathlib is slow for the thousands of files that a wildcard may match.
        place = os.path.abspath(os.path.expanduser(_spelling(path)))  # noqa: PTH100, PTH111
        return place.removeprefix(os.path.join(os.getcwd(), "")).replace(os.sep, "/")  # noqa: PTH109, PTH118

    def _has_changed(self, entry: Entry) -> bool:
        now = _entry(entry.path)
        return now is None or now.stamp != entry.stamp

    def _explain_absence(self, path: str) -> str:
        place = _locate(path).absolute()
        if not place.parent.is_dir():
            return f"Check the path: there is no folder {str(place.parent)!r}."
        names = [] if has_wildcard(path) else [item.name for item in place.parent.iterdir()]
        advice = did_you_mean(place.name, names) or "Check the path."
        return f"It was looked for in {str(place.parent)!r}. {advice}"


class LocalFileDestination(_LocalPaths, FileDestination):
    """Writes local files: one result of the function for each path. Each appears whole.

    Args:
        path: A path or a list of paths, which may hold `$EXPORT_TIMESTAMP`, `$TRIGGER_TIMESTAMP`,
            `$SCHEDULER_TIMESTAMP`, `$EXECUTION_ID`, `$TRANSACTION_ID`, `$FUNCTION_RUN_ID`, and
            `$FRAGMENT_IDX` for a result that is a list. Missing folders are made.
        format: A format or its name. By default, each path's extension decides.
    """

    def write(self, files: list[tuple[Path, str]]) -> None:
        super().write(files)
        for folder in {draft.parent for draft, _ in files}:
            _sweep_drafts(folder)

    def _locations(self) -> list[Location]:
        return [Location("file", path) for path in self._file_labels()]

    def _place(self, target: str) -> str:
        return str(_locate(target).resolve())  # a link stays a link, and its file is replaced

    def _draft_path(self, target: str, working_dir: str) -> Path:
        place = Path(self._place(target))
        if place.exists() and not place.is_file():
            raise OSError(errno.EINVAL, "it is a folder or a device, and not a file")
        place.parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, since only a rename within one disk is atomic. No wildcard sees it.
        draft = place.with_name(f".tdlab-{os.urandom(8).hex()}.tmp")
        # The draft of a private file is private from its first byte.
        mode = place.stat().st_mode & 0o777 | 0o600 if place.exists() else 0o666
        draft.touch(mode, exist_ok=False)
        return draft

    def _put(self, draft: Path, target: str) -> None:
        place = Path(self._place(target))
        make_durable(draft)
        if place.exists():
            shutil.copymode(place, draft)
        draft.replace(place)
        make_durable(place.parent)


def _matches(root: str, pattern: str) -> list[str]:
    found = glob.glob(  # noqa: PTH207 (Path.glob would match hidden files)
        pattern.replace("[", "[[]"), root_dir=Path(root).expanduser(), recursive=True
    )
    return [root + name.replace(os.sep, "/") for name in found]


def _check_folders(root: str, pattern: str) -> None:
    """Raise for a folder that may not be searched, whose files glob would leave out in silence."""
    parts = pattern.split("/")
    parts += ["*"] * (parts[-1] == "**")
    for depth, part in enumerate(parts):
        for folder in _matches(root, "/".join([*parts[:depth], ""])) if depth else [root]:
            if (place := _locate(folder)).name != "lost+found":  # which only root may read
                with suppress(FileNotFoundError, NotADirectoryError):
                    if has_wildcard(part):
                        os.scandir(place).close()
                    else:
                        (place / part).lstat()


def _sweep_drafts(folder: Path) -> None:
    """Remove what killed exports left. Only age tells, since other machines may write here too."""
    for draft in folder.glob(f".tdlab-{'[0-9a-f]' * 16}.tmp"):
        with suppress(OSError):  # it may be another user's, or gone already
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def _spelling(path: str) -> str:
    """A path without `file://` or a needless `./`, so that one file has one name."""
    if url := _FILE_URL.match(path):
        from urllib.request import url2pathname

        path = url2pathname(path[url.end() :])
    return Path(path).as_posix()


def _locate(path: str) -> Path:
    return Path(os.path.expanduser(_spelling(path)))  # noqa: PTH111 (`~name.csv` is no user's home)


def _entry(name: str) -> Entry | None:
    try:
        status = os.stat(os.path.expanduser(name))  # noqa: PTH111, PTH116 (pathlib takes longer)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
    # A file system's clock moves in ticks, of up to two seconds where it keeps no fractions.
    tick = 0.02 if status.st_ctime_ns % 1_000_000_000 else 2
    return Entry(name, status.st_mtime, status.st_size, stamp, time.time() - status.st_ctime > tick)
