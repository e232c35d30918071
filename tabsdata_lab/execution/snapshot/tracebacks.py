"""A failure as the user's own lines."""

from __future__ import annotations

import linecache
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException

from tabsdata_lab.execution.snapshot.origins import PACKAGE, is_library_path

# The cells and files of the functions that are open now.
saved_files: set[str] = set()


def user_traceback(error: BaseException) -> str:
    """Python's own report of `error` and its causes, less our frames and those of libraries."""
    report = TracebackException.from_exception(error, lookup_lines=False, compact=True)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack = StackSummary.from_list([_plain(f) for f in part.stack if _is_users(f)])
        pending += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    lines = (line.removeprefix(f"{PACKAGE}.exceptions.") for line in report.format())
    return "".join(lines).rstrip("\n")


def _is_users(frame: FrameSummary) -> bool:
    file = frame.filename
    # Compiled libraries report source files that are not on this computer.
    return file in saved_files or (not is_library_path(file) and Path(file).is_file())


def _plain(frame: FrameSummary) -> FrameSummary:
    line = linecache.getline(frame.filename, frame.lineno or 0)
    return FrameSummary(frame.filename, frame.lineno, frame.name, line=line)
