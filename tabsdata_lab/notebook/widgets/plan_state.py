"""A plan as the browser is told of it: plain values, and then only what has changed."""

from __future__ import annotations

import math
import re
from datetime import datetime
from typing import Any

from tabsdata_lab.notebook.widgets.view import State

LOG_TAIL = 4_000  # characters of a log that are sent unasked

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


def log_tail(log: str) -> State:
    tail = log[-LOG_TAIL:]
    cut = len(tail) < len(log)
    return {"text": readable(tail.partition("\n")[2] or tail if cut else tail), "cut": cut}


def readable(log: str) -> str:
    """As a terminal would leave it: a progress bar that redraws its line shows once."""
    return _OVERWRITTEN.sub("", _TERMINAL_CODES.sub("", log))


def plain(view: State) -> State:
    head = {key: _seconds(value) for key, value in view.items() if key != "runs"}
    runs = [
        run
        | {"started_at": _seconds(run["started_at"]), "stopped_at": _seconds(run["stopped_at"])}
        | {"log": log_tail(run["log"]), "progress": _known(run["progress"] or {})}
        for run in view["runs"]
    ]
    return {"plan": head, "runs": runs}


def _seconds(value: Any) -> Any:
    return value.timestamp() if isinstance(value, datetime) else value


def _known(progress: State) -> State:
    """Without what a plugin has not reported, or an infinite total, for which JSON has no word."""
    return {
        key: value
        for key, value in progress.items()
        if (math.isfinite(value) if isinstance(value, float) else value is not None)
    }


def changes(before: State, now: State) -> State:
    """Of two plain states. It has all the `runs` where they are no longer the same ones."""
    change = {"plan": now["plan"]} if now["plan"] != before["plan"] else {}
    known = {run["number"]: run for run in before["runs"]}
    if [run["number"] for run in now["runs"]] != list(known):
        return change | {"runs": now["runs"]}
    runs = [_changed(known[r["number"]], r) for r in now["runs"] if r != known[r["number"]]]
    return change | ({"changed": runs} if runs else {})


def _changed(before: State, run: State) -> State:
    return {key: value for key, value in run.items() if key == "number" or value != before[key]}
