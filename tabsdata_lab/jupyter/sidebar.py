"""The sidebar's data. These calls block, and none of them runs a lab's code.

A notebook's text names its lab, and is not trusted: it may point out of the root or at any host.
"""

from __future__ import annotations

import hashlib
import json
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tabsdata_lab.commands.locator import consent_mark, holds_lab, open_lab
from tabsdata_lab.exceptions import Forbidden, NotFound, TabsdataError, Unauthorized
from tabsdata_lab.jupyter.root import OutsideRoot, Root

if TYPE_CHECKING:
    from tabsdata_lab.engine.plan import Plan
    from tabsdata_lab.lab import Lab

SERVER_TIMEOUT_SECONDS = 30  # with a server that has stopped answering
PLANS_SHOWN = 25
PLANS_SEARCHED = 1000  # for one that is still running
VERSIONS_SHOWN = 8
# File times are coarse (two seconds on FAT), so a recent one may hide a second change.
SETTLED_SECONDS = 2

Answer = dict[str, Any]


class Notebook(NamedTuple):
    """A notebook's `path` under the root, and the address that it `opened` with `%td_open`."""

    root: Root
    path: str
    opened: str | None
    changes_folder: bool = False  # before it opens its lab
    kernel_pid: int | None = None

    @property
    def lab(self) -> Path | str:
        if self.changes_folder:
            start = self.root.kernel_folder(self.path, self.kernel_pid)
        else:
            start = self.root.folder_of(self.path)
        return self.root.lab_in(start, self.opened)


def overview(notebook: Notebook, since: str | None) -> Answer:
    """A lab's tables, functions and plans, or `unchanged` if they are still at revision `since`.

    A missing or unreachable lab is a state that the sidebar shows, not a failed request.
    """
    try:
        where = notebook.lab
        if isinstance(where, Path) and not _is_lab(where):
            return {"state": "absent", "path": notebook.root.relative(where)}
        stamp = _catalog_stamp(notebook.root, where)
        settled = stamp and all(time.time() - at / 1e9 > SETTLED_SECONDS for at, *_ in stamp)
        answer = _cached_overview(notebook.root, where, stamp) if settled else None
        # A plan's process may die without a write.
        if answer is None or any("live" in plan for plan in answer["plans"]):
            answer = _read_overview(notebook.root, where, stamp)
    except (OutsideRoot, Unauthorized, Forbidden) as error:
        return {"state": "unreachable", "message": str(error)}
    except (TabsdataError, OSError) as error:
        return {"state": "error", "message": str(error)}
    return {"state": "unchanged"} if answer["revision"] == since else answer


def table(notebook: Notebook, name: str) -> Answer:
    """The columns of a table's newest version, and its newest versions."""
    with _open_lab(notebook.root, notebook.lab) as lab:
        versions = lab.versions(name).tail(VERSIONS_SHOWN).reverse()
        columns = lab.schema(name).items() if versions.height else ()
    return {
        "columns": [
            {"name": column, "type": dtype.base_type().__name__, "full_type": str(dtype)}
            for column, dtype in columns
        ],
        "versions": versions.to_dicts(),
    }


def plan(notebook: Notebook, number: Any) -> Answer:
    with _open_lab(notebook.root, notebook.lab) as lab:
        return _plan_detail(lab.plan(number))


def cancel(notebook: Notebook, number: Any) -> Answer:
    """Cancel a plan, in whichever process it runs, and wait until it has stopped."""
    with _open_lab(notebook.root, notebook.lab) as lab:
        return _plan_detail(lab.cancel(number))


def _read_overview(root: Root, where: Path | str, stamp: object) -> Answer:
    with _open_lab(root, where) as lab:
        # Plans are read first, so that the tables of one shown as committed are up to date.
        recent = lab.plans(PLANS_SEARCHED).reverse().to_dicts()
        plans = [
            each | {"live": _plan_detail(lab.plan(each["plan"]))} if running else each
            for age, each in enumerate(recent)
            if (running := each["status"] == "running") or age < PLANS_SHOWN
        ]
        answer = {
            "state": "ready",
            "path": where if isinstance(where, str) else root.relative(where),
            "tables": lab.tables().to_dicts(),
            "functions": lab.functions().to_dicts(),
            "plans": plans,
        }
        stamp = stamp or lab.tags().rows()
    # The stamp covers what only expanded rows show, such as tags.
    digest = hashlib.sha256(json.dumps([stamp, answer], default=str).encode())
    return answer | {"revision": digest.hexdigest()[:16]}


_cached_overview = lru_cache(maxsize=16)(_read_overview)


def _plan_detail(plan: Plan) -> Answer:
    """A plan without its logs and tracebacks, which can be long."""
    view = plan.view()
    shown = ("number", "function", "status", "reason", "rows", "progress", "about")
    runs = [{field: run[field] for field in shown} for run in view["runs"]]
    kept = ("status", "waiting", "open", "error", "notices", "asked", "progress")
    return {field: view[field] for field in kept} | {"runs": runs}


def _open_lab(root: Root, where: Path | str) -> Lab:
    """Open a lab for one request only, so that its folder can be moved or deleted afterwards."""
    if isinstance(where, str):
        return _connect(where)
    if not _is_lab(where):
        raise NotFound(f"There is no lab at {root.relative(where)}. Register a function first.")
    from tabsdata_lab.security import settings
    from tabsdata_lab.storage.folder import PARTS, STAGING

    root.check_links(where)
    if (mark := consent_mark(where)) and not mark.exists():
        # Merely viewing a notebook must not send credentials to the hosts that it names.
        raise OutsideRoot(
            f"The lab in {root.relative(where)} is kept or run on other machines. To see it here, "
            "first open it yourself, with any magic or `tdlab` command."
        )
    kept = settings.load(where)
    for what, place in (("storage", kept.storage), ("catalog", kept.catalog)):
        if place and "://" not in place:
            root.inside(Path(place).absolute(), f"The lab's {what}")
    files = where if kept.storage is None or "://" in kept.storage else Path(kept.storage)
    root.check_links(files, files / PARTS, files / STAGING)
    return open_lab(where, create=False)


def _connect(url: str) -> Lab:
    """Use only a saved login, so that a notebook cannot have a token sent to a new host."""
    from tabsdata_lab.remote.client import RemoteLab
    from tabsdata_lab.remote.logins import saved_login

    if (login := saved_login(url)) is None:
        raise Unauthorized(f"To see the lab at {url} here, run %td_login {url} once.")
    return RemoteLab(login, SERVER_TIMEOUT_SECONDS)


def _is_lab(folder: Path) -> bool:
    # Most notebooks have no lab, and the first test imports nothing.
    if not (folder.is_dir() and holds_lab(folder)):
        return False
    return not _catalog(folder).exists() or _catalog(folder).stat().st_size > 0


def _catalog(folder: Path) -> Path:
    from tabsdata_lab.storage.folder import CATALOG

    return folder / CATALOG


def _catalog_stamp(root: Root, where: Path | str) -> tuple[tuple[int, int, int], ...]:
    """The time, size and inode of the catalog's files, which change with every write.

    Empty files are left out, since reading alone creates an empty write-ahead log. The stamp is
    empty if the catalog is not a file here.
    """
    if isinstance(where, str):
        return ()
    catalog, found = _catalog(where), []
    for path in (catalog, catalog.with_name(f"{catalog.name}-wal")):
        with suppress(FileNotFoundError):
            found.append(root.inside(path, f"What the lab's {path.name} links to").stat())
    return tuple((file.st_mtime_ns, file.st_size, file.st_ino) for file in found if file.st_size)
