"""Keeping functions in step with the notebook that defines their helpers and constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabsdata_lab.resources.names import short
from tabsdata_lab.security.keys import Key
from tabsdata_lab.storage.store import Store

if TYPE_CHECKING:
    from tabsdata_lab.execution.registration.registering import Candidate

# For each lab's folder, the functions that this kernel has registered there.
_registered: dict[Path, dict[str, Candidate]] = {}


def follow(store: Store, candidates: Sequence[Candidate]) -> bool:
    """Note those that a notebook defined, and say whether there were any."""
    here = _registered.setdefault(store.path, {})
    for candidate in candidates:
        assert candidate.saved is not None
        here.pop(candidate.saved.name, None)
        if "get_ipython" in _namespace(candidate):
            # Only its identity is needed from now on, and a payload can be large.
            snapshot = replace(candidate.snapshot, payload=b"", recipe=b"")
            here[candidate.saved.name] = replace(candidate, snapshot=snapshot)
    return any(candidate.saved and candidate.saved.name in here for candidate in candidates)


def _namespace(candidate: Candidate) -> dict[str, Any]:
    declared = candidate.declared
    if declared.declaration:
        return declared.declaration[1]
    return getattr(declared.original_function, "__globals__", {})


def refresh_from_notebook(store: Store, key: Key, names: Sequence[str]) -> list[str]:
    """Register again those of a plan's functions whose helpers or constants have changed.

    With no names, all functions are looked at. Returns a notice for each change.
    """
    here = _registered.get(store.path)
    if not here:
        return []
    from tabsdata_lab.execution.registration.registering import register
    from tabsdata_lab.execution.requests import named_functions
    from tabsdata_lab.execution.snapshot.capture import capture, identify

    with store.catalog.read() as db:
        graph = store.graph(db)
    members = graph.downstream(named_functions(graph, names)) if names else graph.functions.keys()
    notices, changed = [], []
    for name in sorted(here.keys() & members):
        old, current = here[name], graph.functions[name]
        if old.saved is None or old.saved.digest != current.digest or current.lost:
            continue
        notices += _redefined_plugin(old, short(name))
        was, now = old.snapshot.identity, identify(old.declared, old.connector, old.collection)
        # A name that has since been deleted keeps the value that it was registered with.
        if (now.digest, now.secrets) == (was.digest, was.secrets) or now.undefined - was.undefined:
            continue
        parts = sorted(part for part, digest in now.parts.items() if was.parts.get(part) != digest)
        parts += [
            secret for secret, value in now.secrets.items() if was.secrets.get(secret) != value
        ]
        what = ", ".join(parts) or "a value that it uses"
        notices.append(f"{short(name)} was registered again, because {what} changed.")
        folder = Path(store.resolved(current.folder))
        snapshot = capture(old.declared, old.connector, old.collection)
        changed.append(replace(old, snapshot=snapshot, folder=folder))
    if changed:
        register(store, key, changed, take_over=False)
        follow(store, changed)
    return notices


def _redefined_plugin(candidate: Candidate, name: str) -> list[str]:
    kind = type(candidate.connector)
    latest = _namespace(candidate).get(kind.__name__, kind)
    if latest is kind or kind.__module__ != "__main__" or not isinstance(latest, type):
        return []
    return [
        f"{kind.__name__} has been defined again, and {name} still uses an instance of the earlier "
        f"class. Run the cell that registers {name} to use the new one."
    ]
