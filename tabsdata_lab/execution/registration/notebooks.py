"""Keeping functions in step with the notebook that defines their helpers and constants."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from tabsdata_lab.exceptions import RegistrationError
from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.names import short
from tabsdata_lab.security.access import User

if TYPE_CHECKING:
    from tabsdata_lab.execution.registration.registering import Saved
    from tabsdata_lab.execution.registration.submitting import Candidate, Submission
    from tabsdata_lab.execution.snapshot.capture import Identity

# For each lab's folder or address, the functions that this kernel has registered, with digests.
_followed: dict[str, dict[str, tuple[Candidate, str]]] = {}


class Registry(Protocol):
    """A lab, here or on a server."""

    @property
    def _place(self) -> str: ...

    def _registered(self, names: Sequence[str]) -> dict[str, str]: ...

    def _save(
        self, submissions: Sequence[Submission], take_over: bool, again: bool = False
    ) -> list[Saved]: ...


def follow(lab: Registry, candidates: Sequence[Candidate], saved: Sequence[Saved]) -> bool:
    """Note those that a notebook defined, and say whether there were any."""
    here = _followed.setdefault(lab._place, {})
    for candidate, done in zip(candidates, saved, strict=True):
        here.pop(candidate.name, None)
        if candidate.snapshot.from_notebook:
            # Only its identity is needed from now on, and a payload can be large.
            snapshot = replace(candidate.snapshot, payload=b"", recipe=b"")
            here[candidate.name] = replace(candidate, snapshot=snapshot), done.digest
    return any(candidate.name in here for candidate in candidates)


def registered(graph: Graph, user: User, names: Sequence[str]) -> dict[str, str]:
    """The digests of the functions in the plan of these, or of all, that could be saved again."""
    from tabsdata_lab.execution.requests import named_functions

    named = named_functions(user.known(graph), names) if names else graph.functions
    members = map(graph.functions.__getitem__, graph.downstream(named))
    return {f.name: f.digest for f in members if not f.lost and user.may("develop", f.name)}


def refresh_from_notebook(lab: Registry, names: Sequence[str]) -> list[str]:
    """Register again those of a plan's functions whose helpers or constants have changed.

    With no names, all functions are looked at. Returns a notice for each change.
    """
    here = _followed.get(lab._place)
    if not here:
        return []
    from tabsdata_lab.execution.snapshot.capture import capture, identify

    current = lab._registered(names)
    notices, changed = [], []
    for name in sorted(here.keys() & current.keys()):
        old, digest = here[name]
        if digest != current[name]:
            continue
        notices += _redefined_plugin(old, short(name))
        was, now = old.snapshot.identity, identify(old.declared, old.connector, old.collection)
        if (now.digest, now.secrets) == (was.digest, was.secrets):
            continue
        edited = _edited(was, now)
        if deleted := sorted(now.undefined & was.parts.keys()):
            if not edited:
                continue  # A deleted name keeps the value that it was registered with.
            raise RegistrationError(
                f"{', '.join(edited)} changed, but {short(name)} cannot be registered again: it "
                f"also uses {', '.join(deleted)}, which is no longer defined. Define that again."
            )
        what = ", ".join(edited) or "a value that it uses"
        notices.append(f"{short(name)} was registered again, because {what} changed.")
        snapshot = capture(old.declared, old.connector, old.collection)
        changed.append(replace(old, snapshot=snapshot))
    if changed:
        submissions = [candidate.submission() for candidate in changed]
        follow(lab, changed, lab._save(submissions, take_over=False, again=True))
    return notices


def _edited(was: Identity, now: Identity) -> list[str]:
    parts = sorted(part for part, digest in now.parts.items() if was.parts.get(part) != digest)
    # What an edited helper has begun to use is no change of its own.
    parts = [part for part in parts if part in was.parts or part in was.undefined] or parts
    return parts + [name for name, value in now.secrets.items() if was.secrets.get(name) != value]


def _redefined_plugin(candidate: Candidate, name: str) -> list[str]:
    kind = type(candidate.connector)
    latest = getattr(sys.modules["__main__"], kind.__name__, kind)
    if latest is kind or kind.__module__ != "__main__" or not isinstance(latest, type):
        return []
    return [
        f"{kind.__name__} has been defined again, and {name} still uses an instance of the earlier "
        f"class. Run the cell that registers {name} to use the new one."
    ]
