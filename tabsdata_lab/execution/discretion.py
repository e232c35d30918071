"""The coordinator's side of secrets: it answers workers, and nothing that they say gets past it
with a value in clear."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from tabsdata_lab.exceptions import CredentialError, NotFound, TabsdataError
from tabsdata_lab.execution.executors import Event
from tabsdata_lab.execution.pinning import Pinned, unseal
from tabsdata_lab.execution.work import Task
from tabsdata_lab.resources.names import short
from tabsdata_lab.security import store
from tabsdata_lab.security.keys import Key
from tabsdata_lab.security.lab_keys import lab_key
from tabsdata_lab.security.redaction import Redactor
from tabsdata_lab.storage.catalog import Catalog

_LONGEST_REASON = 2_000


class Discretion:
    """One for each plan, since a value may pass from one of its runs to the next."""

    def __init__(self, catalog: Catalog, user_key: Key, pinned: Pinned) -> None:
        self._catalog, self._user_key, self._pinned = catalog, user_key, pinned
        self.redact = Redactor()

    def prepared(self, task: Task) -> Task:
        """The task with its state in clear, once the values that its code holds are known."""
        name, pinned = task.spec.name, self._pinned
        if sealed := pinned.hidden.get(name):
            digest = pinned.state.graph.functions[name].digest
            self.redact.add(json.loads(unseal(pinned.key, name, digest, sealed, "hidden")))
        if _is_sealed(task.state):
            task = replace(task, state=self._opened(name, task.state))
        if task.source and _is_sealed(task.source.state):
            source = replace(task.source, state=self._opened(name, task.source.state))
            task = replace(task, source=source)
        return task

    def answer(self, event: Event) -> dict[str, Any]:
        about, text = event["about"], event["text"]
        if about == "revealed":
            self.redact.add([text])
            return {"value": ""}
        # Pinned with the code, so that a newer version's password never goes to this one's host.
        sealed = self._pinned.moved.get(text) if about == "secret" else None
        try:
            value = sealed and store.unsealed(self._pinned.key, about, text, sealed)
            return {"value": value or store.read(self._catalog, about, text, self._user_key)}
        except TabsdataError as error:
            return {"error": str(error), "missing": isinstance(error, NotFound)}

    def screen(self, event: Event) -> None:
        """Take every known value out of an event other than a log."""
        redact = self.redact
        for name, value in (event.get("status") or {}).items():
            if isinstance(value, str):
                event["status"][name] = redact(value)
        if event["kind"] == "failed":
            # Shortened only now, so that no value is cut in two.
            event["reason"] = redact(event["reason"])[:_LONGEST_REASON]
            event["traceback"] = event["traceback"] and redact(event["traceback"])
        if outcome := event.get("read") or event.get("result"):
            outcome["notices"] = list(map(redact, outcome["notices"]))
            if redact.values and outcome["state"] is not None:
                outcome["state"] = self._sealed(outcome["state"])

    def _sealed(self, state: Any) -> Any:
        """State has to come back as it was, so it is encrypted where text would be masked."""
        text = json.dumps(state, sort_keys=True)
        if not self.redact.finds(text):
            return state
        held = [value for value in self.redact.values if Redactor([value]).finds(text)]
        with self._catalog.write() as db:
            key = lab_key(db, self._user_key, create=True)
            name = key.fingerprint(text)  # so that equal states stay equal
            store.save(db, key, "state", name, json.dumps([state, held]))
        return {"sealed": name}

    def _opened(self, function: str, state: Any) -> Any:
        text = store.read_state(self._catalog, state["sealed"], self._user_key)
        if text is None:
            raise CredentialError(
                f"The incremental state of {short(function)} holds a secret, and was encrypted "
                "with another key. Set TDLAB_KEY to that key, or trigger with reset."
            )
        clear, held = json.loads(text)
        self.redact.add(held)
        return clear


def _is_sealed(state: Any) -> bool:
    return isinstance(state, dict) and "sealed" in state
