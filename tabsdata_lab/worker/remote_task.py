"""A task on another machine, which lacks the folder that its function was registered from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabsdata_lab.connectors.plugin import LoadedFile
from tabsdata_lab.exceptions import Conflict, CredentialError
from tabsdata_lab.worker.task import Task

_RELATIVE = (
    "A remote run starts in an empty scratch folder, which is removed when it ends, so a relative "
    "path leads nowhere."
)
_UNDECLARED = "A remote run has only the variables that its executor's option `environment` names."


@dataclass(frozen=True, kw_only=True)
class RemoteTask(Task):
    scratch: str  # its working folder
    keeps_files: bool  # whether what it writes to an absolute path outlives it

    def check_paths(self, connector: Any) -> None:
        """Refuse a file connector whose paths do not exist here, or would be lost with the run."""
        if not _is_local(connector):
            return
        from tabsdata_lab.connectors.files.local import _locate

        for path in connector._paths:
            if not _locate(path).is_absolute():
                raise Conflict(f"{path!r} is a relative path. {_RELATIVE} {self._alternatives}")
            if self.spec.kind == "subscriber" and not self.keeps_files:
                raise Conflict(f"{path!r} would be lost with the run's pod. {self._alternatives}")

    @contextmanager
    def guard_scratch(self) -> Iterator[None]:
        """Fail a destination that writes into the scratch folder, where its output would be lost."""
        before = set(os.listdir(self.scratch))  # noqa: PTH208
        yield
        if left := sorted(set(os.listdir(self.scratch)) - before):  # noqa: PTH208
            raise Conflict(
                f"Its destination wrote to the relative path {left[0]!r}. {_RELATIVE} "
                f"{self._alternatives} Temporary files belong in working_dir."
            )

    def advice(self, error: BaseException, reason: str) -> str:
        """What a remote run adds to the reason for a failure."""
        if self.scratch in reason or (
            isinstance(error, FileNotFoundError)
            # polars gives the path only at the end of its message.
            and not os.path.isabs(error.filename or reason.rpartition(": ")[2])  # noqa: PTH117
        ):
            return f"\n{_RELATIVE} {self._alternatives}"
        if isinstance(error, CredentialError) and "environment variable" in reason:
            return f"\n{_UNDECLARED}"
        return ""

    # A local run records a loaded file by its path relative to the function's folder. These
    # convert from and to that form, so that a change of executor loads no file a second time.

    def with_absolute_paths(self, source: Any, files: Iterable[LoadedFile]) -> list[LoadedFile]:
        if not _is_local(source):
            return list(files)
        return [file._replace(path=Path(self.folder, file.path).as_posix()) for file in files]

    def with_relative_paths(self, source: Any, files: Iterable[LoadedFile]) -> list[LoadedFile]:
        return [file._replace(path=self.relative_path(source, file.path)) for file in files]

    def relative_path(self, source: Any, path: str) -> str:
        within = f"{Path(self.folder).as_posix().rstrip('/')}/" if _is_local(source) else ""
        return path.removeprefix(within)

    @property
    def _alternatives(self) -> str:
        shared = ", or an absolute path that every worker shares" if self.keeps_files else ""
        return f"Use object storage or a database{shared}."


def _is_local(connector: Any) -> bool:
    if connector is None:
        return False
    from tabsdata_lab.connectors.files.local import LocalFileDestination, LocalFileSource

    return isinstance(connector, LocalFileSource | LocalFileDestination)
