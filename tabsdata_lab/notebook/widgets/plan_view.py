"""A plan as it runs, and what became of it."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable
from datetime import datetime
from html import escape
from typing import TYPE_CHECKING, Any

from tabsdata_lab.exceptions import Forbidden, TabsdataError
from tabsdata_lab.execution.plan import describe
from tabsdata_lab.notebook.widgets import cells, picture
from tabsdata_lab.notebook.widgets.diff_view import DiffView
from tabsdata_lab.notebook.widgets.layout import Edge, Layout, Node, arrange
from tabsdata_lab.notebook.widgets.view import State, View, current_shell
from tabsdata_lab.resources.names import DEFAULT_COLLECTION

if TYPE_CHECKING:
    from tabsdata_lab.execution.plan import Plan
    from tabsdata_lab.lab import Lab

SECONDS_BETWEEN_UPDATES = 0.2
LOG_TAIL = 4_000  # characters of a log that are sent unasked

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


class Launcher(View):
    """A view with Run and Preview buttons. Their plans are not waited for, so Cancel works."""

    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self._lab = lab

    def on_run(self, name: str, preview: bool = False) -> State:
        start = self._lab.preview if preview else self._lab.trigger
        return self._nest("plan", PlanView(self._lab, start(name, wait=False)))


class PlanView(View):
    """It looks at the plan a few times a second and sends what changed, however much happens."""

    kind = "plan"

    def __init__(self, lab: Lab, plan: Plan) -> None:
        super().__init__()
        self._lab = lab
        self._lock = threading.RLock()
        self._displayed = self._has_text = self._owes_text = False
        self._take(plan)

    def _take(self, plan: Plan) -> None:
        self.plan, self._view = plan, plan.view()
        self._sent = _plain(self._view)
        self._drawn: tuple[list[str], Layout] | None = None
        self._watcher: threading.Thread | None = None

    def finish(self) -> None:
        """Bring the view and its saved output to the plan's final state."""
        self._advance(self.plan, self.plan.view())
        self._add_text(self.text)

    def text(self) -> str:
        if self._view["status"] == "running":
            return self._started()
        return "\n".join([describe(self._view), *self._diff_summaries()])

    def html(self) -> str:
        view = self._view
        note = f" ({view['note']})" if view["note"] else ""
        parts = [cells.paragraph(view["status"] + note, f"Plan {view['id']}")]
        if len(view["runs"]) > 1:
            parts.append(picture.image(self._layout(), f"The runs of plan {view['id']}"))
        rows = [
            (run["function"], _words(run["status"]), _outcome(run) or run["reason"] or "")
            for run in view["runs"]
        ]
        if rows:
            parts.append(cells.static_table(("function", "status", "result"), rows))
        parts += [cells.paragraph(notice, "Notice:") for notice in view["notices"]]
        parts += map(cells.paragraph, self._diff_summaries())
        if view["error"]:
            parts.append(f"<pre>{escape(view['error'])}</pre>")
        return "".join(parts)

    def state(self) -> State:
        with self._lock:
            if self.hub and self._view["status"] == "running" and not self._watcher:
                self._watcher = threading.Thread(
                    target=self._watch, name="plan-view", args=[self.plan], daemon=True
                )
                self._watcher.start()
            drawn = picture.svg(self._layout())
            return self._sent | {"picture": drawn, "now": time.time()}

    def on_reload(self) -> None:
        self._advance(self.plan, self.plan.view())

    def on_cancel(self) -> None:
        # A busy kernel hands over a click late. By then, canceling could drop a failed plan's batch.
        if self.plan.status == "running":
            self.plan.cancel()
        self.on_reload()

    def on_discard(self) -> None:
        if self.plan.status == "previewed":
            self.plan.cancel()
        self.on_reload()

    def on_recover(self) -> None:
        self._follow(self._lab.recover(self.plan, wait=False))

    def on_commit(self) -> None:
        self._follow(self.plan.commit(wait=False))

    def on_tables(self) -> list[str]:
        return list(self.plan.diffs)

    def on_diff(self, table: str) -> State:
        return self._nest("diff", DiffView(self.plan.diffs[table]))

    def on_log(self, number: int) -> str:
        return next(_readable(r["log"]) for r in self.plan.view()["runs"] if r["number"] == number)

    def _follow(self, plan: Plan) -> None:
        """Show the plan that continues this one, in its place."""
        with self._lock:
            self._take(plan)
            if hub := self.hub:
                hub.update(self, self.state())
            self._save()

    def _watch(self, plan: Plan) -> None:
        try:
            for view in plan.watch(SECONDS_BETWEEN_UPDATES):
                if self.hub is None:
                    break
                self._advance(plan, view)
        except TabsdataError as error:
            if hub := self.hub:
                hub.update(self, {"plan": self._sent["plan"] | {"error": str(error)}})
        finally:
            if self.plan is plan:
                self._watcher = None

    def _advance(self, plan: Plan, view: State) -> None:
        with self._lock:
            running = view["status"] == "running"
            if plan is not self.plan or (running and self._view["status"] != "running"):
                return  # a look that a later one has overtaken
            before, now = self._sent, _plain(view)
            self._view, self._sent = view, now
            known = {run["number"]: run for run in before["runs"]}
            change: State = {}
            if now["plan"] != before["plan"]:
                change["plan"] = now["plan"]
            if [run["number"] for run in now["runs"]] != list(known):
                change |= {"runs": now["runs"], "picture": picture.svg(self._layout())}
            elif runs := [
                _changed(known[r["number"]], r) for r in now["runs"] if r != known[r["number"]]
            ]:
                change["changed"] = runs
            if change and (hub := self.hub):
                hub.update(self, change)
            if change and not running:
                self._save()

    def _save(self) -> None:
        if self._displayed:
            self._publish(update=True)

    def _ipython_display_(self) -> None:
        with self._lock:
            self._go_live()
            self._displayed = True
            # Whether it is waited for decides its text, so that comes at `finish` or the cell's end.
            self._owes_text = self._view["status"] == "running"
            self._has_text = not self._owes_text
            self._publish(update=False)
        if self._owes_text and (shell := current_shell()):

            def cell_ended(_: object) -> None:
                shell.events.unregister("post_run_cell", cell_ended)
                self._add_text(self._started)

            shell.events.register("post_run_cell", cell_ended)

    def _started(self) -> str:
        return f"Plan {self.plan.id} started."

    def _add_text(self, text: Callable[[], str]) -> None:
        if self._owes_text:
            self._owes_text = False
            # The empty HTML keeps the text out of sight wherever the view itself shows.
            _display({"text/plain": text(), "text/html": ""})

    def _publish(self, update: bool) -> None:
        text = {"text/plain": self.text()} if self._has_text else {}
        _display(self._output() | text, display_id=self.id, update=update)

    def _layout(self) -> Layout:
        """The plan's functions, each with the status of its latest run."""
        runs = {run["function"]: run for run in self._view["runs"]}
        if self._drawn is None or self._drawn[0] != list(runs):
            nodes = [
                Node(f"f:{name}", run["kind"], name.rpartition("/")[0] or DEFAULT_COLLECTION)
                for name, run in runs.items()
            ]
            self._drawn = list(runs), arrange(nodes, self._edges(runs) if len(runs) > 1 else [])
        for node in self._drawn[1].nodes:
            node.status = runs[node.name]["status"]
            node.detail = _words(node.status)
        return self._drawn[1]

    def _edges(self, runs: dict[str, State]) -> list[Edge]:
        try:
            known = self._lab.graph()["edges"]
        except Forbidden:  # One may be allowed to trigger, and to read nothing.
            return []
        edges = [edge for edge in known if edge["function"] in runs]
        writers = {edge["table"]: edge["function"] for edge in edges if edge["kind"] == "writes"}
        kinds: dict[tuple[str, str], str] = {}
        for edge in edges:
            ends = writers.get(edge["table"], edge["function"]), edge["function"]
            if ends[0] != ends[1] and kinds.get(ends) != "triggers":
                kinds[ends] = edge["kind"]
        return [
            Edge(f"f:{source}", f"f:{target}", kind) for (source, target), kind in kinds.items()
        ]

    def _diff_summaries(self) -> list[str]:
        if self._view["status"] != "previewed" or not self._view["open"]:
            return []
        return [diff.summary() for diff in self.plan.diffs.values()]


def _display(bundle: dict[str, Any], **options: Any) -> None:
    from IPython.display import display

    display(bundle, raw=True, **options)  # type: ignore[no-untyped-call]


def log_tail(log: str) -> State:
    tail = log[-LOG_TAIL:]
    cut = len(tail) < len(log)
    return {"text": _readable(tail.partition("\n")[2] or tail if cut else tail), "cut": cut}


def _readable(log: str) -> str:
    """As a terminal would leave it: a progress bar that redraws its line shows once."""
    return _OVERWRITTEN.sub("", _TERMINAL_CODES.sub("", log))


def _plain(view: State) -> State:
    head = {key: _seconds(value) for key, value in view.items() if key != "runs"}
    runs = [
        {key: _seconds(value) for key, value in run.items()}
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


def _changed(before: State, run: State) -> State:
    return {key: value for key, value in run.items() if key == "number" or value != before[key]}


def _words(status: str) -> str:
    return status.replace("_", " ")


def _outcome(run: State) -> str:
    written = zip(run["wrote"], run["rows"], strict=True)
    return ", ".join(f"{name} ({cells.counted(rows, 'row')})" for name, rows in written)
