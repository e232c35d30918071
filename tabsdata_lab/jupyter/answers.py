"""What the sidebar is told. These calls block, and none of them runs a lab's code."""

from __future__ import annotations

import hashlib
import json
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tabsdata_lab.exceptions import Forbidden, NotFound, TabsdataError, Unauthorized
from tabsdata_lab.jupyter.root import OutsideRoot, Root
from tabsdata_lab.operations import OPERATIONS
from tabsdata_lab.operations.opening import consent_mark, holds_lab, open_lab
from tabsdata_lab.operations.parsing import parse

if TYPE_CHECKING:
    from tabsdata_lab.execution.plan import Plan
    from tabsdata_lab.lab import Lab

PLANS_SHOWN = 25
PLANS_SEARCHED = 1000  # for one that is still running
VERSIONS_SHOWN = 8
# A file's time moves in steps, of two seconds on FAT, so a newer one may hide a second change.
SETTLED_SECONDS = 2
PATIENCE_SECONDS = 30  # with a server that has stopped answering

Answer = dict[str, Any]


class Place(NamedTuple):
    """A notebook's path under the root, and what it gave to `%td_open`."""

    root: Root
    notebook: str
    opened: str | None
    moves: bool = False  # it changes folder before it opens its lab
    kernel_process: int | None = None

    @property
    def lab(self) -> Path | str:
        if self.moves:
            start = self.root.moved_to(self.notebook, self.kernel_process)
        else:
            start = self.root.folder_of(self.notebook)
        return self.root.lab_in(start, self.opened)


def overview(place: Place, since: str | None) -> Answer:
    """A lab's tables, functions and plans, or why there are none. Having none is an ordinary
    state of the sidebar, and so is not an error of the request."""
    try:
        where = place.lab
        if isinstance(where, Path) and not _is_lab(where):
            return {"state": "absent", "path": place.root.relative(where)}
        stamp = _stamp(place.root, where)
        settled = stamp and all(time.time() - at / 1e9 > SETTLED_SECONDS for at, *_ in stamp)
        answer = _remembered(place.root, where, stamp) if settled else None
        # A plan's process may die without a write.
        if answer is None or any("live" in plan for plan in answer["plans"]):
            answer = _survey(place.root, where, stamp)
    except (OutsideRoot, Unauthorized, Forbidden) as error:
        return {"state": "unreachable", "message": str(error)}
    except (TabsdataError, OSError) as error:
        return {"state": "error", "message": str(error)}
    return {"state": "unchanged"} if answer["revision"] == since else answer


def table(place: Place, name: str) -> Answer:
    """The columns of a table's newest version, and its newest versions."""
    with _open(place.root, place.lab) as lab:
        versions = _run(lab, "versions", "--", name).tail(VERSIONS_SHOWN).reverse()
        columns = lab.schema(name).items() if versions.height else ()
    return {
        "columns": [
            {"name": column, "type": dtype.base_type().__name__, "full_type": str(dtype)}
            for column, dtype in columns
        ],
        "versions": versions.to_dicts(),
    }


def plan(place: Place, number: str) -> Answer:
    with _open(place.root, place.lab) as lab:
        return _plan_detail(_run(lab, "plans", "--", number))


def cancel(place: Place, number: str) -> Answer:
    """It returns once the plan has stopped, in whichever process runs it."""
    with _open(place.root, place.lab) as lab:
        return _plan_detail(_run(lab, "cancel", "--", number))


def _run(lab: Lab, name: str, *words: str) -> Any:
    return parse(OPERATIONS[name], words, prefix="").run(lab)


def _is_lab(folder: Path) -> bool:
    # Most notebooks have no lab, and the first test imports nothing.
    if not (folder.is_dir() and holds_lab(folder)):
        return False
    return not _catalog(folder).exists() or _catalog(folder).stat().st_size > 0


def _catalog(folder: Path) -> Path:
    from tabsdata_lab.storage.folder import CATALOG

    return folder / CATALOG


def _open(root: Root, where: Path | str) -> Lab:
    """A lab is held only for one request, so that its folder can be moved or deleted."""
    if isinstance(where, str):
        return _connect(where)
    if not _is_lab(where):
        raise NotFound(f"There is no lab at {root.relative(where)}. Register a function first.")
    from tabsdata_lab.security import settings
    from tabsdata_lab.storage.folder import PARTS, STAGING

    root.check_links(where)
    if (mark := consent_mark(where)) and not mark.exists():
        # Only to look at a notebook must not send anybody's credentials to the hosts that it names.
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
    """Only a saved login is used, so that no notebook's text can send a token anywhere new."""
    from tabsdata_lab.client.lab import RemoteLab
    from tabsdata_lab.client.logins import saved_login

    if (login := saved_login(url)) is None:
        raise Unauthorized(f"To see the lab at {url} here, run %td_login {url} once.")
    return RemoteLab(login, PATIENCE_SECONDS)


def _stamp(root: Root, where: Path | str) -> tuple[tuple[int, int, int], ...]:
    """It changes with every write to the catalog. Reading alone makes an empty log. It is empty
    where the catalog is elsewhere, and no file here shows a change."""
    if isinstance(where, str):
        return ()
    catalog, found = _catalog(where), []
    for path in (catalog, catalog.with_name(f"{catalog.name}-wal")):
        with suppress(FileNotFoundError):
            found.append(root.inside(path, f"What the lab's {path.name} links to").stat())
    return tuple((file.st_mtime_ns, file.st_size, file.st_ino) for file in found if file.st_size)


def _survey(root: Root, where: Path | str, stamp: object) -> Answer:
    with _open(root, where) as lab:
        # Plans come first: one that is shown as committed then has its tables beside it.
        recent = _run(lab, "plans", f"--last={PLANS_SEARCHED}").reverse().to_dicts()
        plans = [
            each | {"live": _plan_detail(lab.plan(each["plan"]))} if running else each
            for age, each in enumerate(recent)
            if (running := each["status"] == "running") or age < PLANS_SHOWN
        ]
        answer = {
            "state": "ready",
            "path": where if isinstance(where, str) else root.relative(where),
            "tables": _run(lab, "tables").to_dicts(),
            "functions": _run(lab, "functions").to_dicts(),
            "plans": plans,
        }
        stamp = stamp or lab.tags().rows()
    # The stamp stands for what only open rows show, such as tags.
    digest = hashlib.sha256(json.dumps([stamp, answer], default=str).encode())
    return answer | {"revision": digest.hexdigest()[:16]}


_remembered = lru_cache(maxsize=16)(_survey)


def _plan_detail(plan: Plan) -> Answer:
    """Logs and tracebacks can be long, and are left to the plan's view in the notebook."""
    view = plan.view()
    shown = ("number", "function", "status", "reason", "rows", "progress")
    runs = [{field: run[field] for field in shown} for run in view["runs"]]
    kept = ("status", "waiting", "open", "error", "notices")
    return {field: view[field] for field in kept} | {"runs": runs}
