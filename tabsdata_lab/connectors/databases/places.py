"""Which saved place belongs to which query, once a source's list of queries has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

State = dict[str, Any]


def paired(queries: Sequence[str], saved: Sequence[State]) -> list[State | None]:
    """Each query's state. One that has moved keeps its own, and one edited in place does too."""
    digests = list(map(_digest, queries))
    by_text = {state["query"]: state for state in saved}
    edited = {at: state for at, state in enumerate(saved) if state["query"] not in digests}
    return [by_text.get(digest, edited.get(at)) for at, digest in enumerate(digests)]


def signed(query: str, old: State | None, new: State, notice: Callable[[str], Any]) -> State:
    """The next state, marked as this query's."""
    if old and old["query"] != _digest(query):
        notice(
            "A query was edited, and its cursor kept its place. If it now selects older rows too, "
            "trigger with reset=True to read them."
        )
    return {**new, "query": _digest(query)}


def _digest(query: str) -> str:
    return hashlib.sha256(" ".join(query.split()).encode()).hexdigest()[:16]
