"""What a search looks through."""

from __future__ import annotations

import re
from dataclasses import dataclass

_JOINS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[_/]")


@dataclass(frozen=True)
class Entry:
    """`text` is shown, `words` are matched by keyword, and `passage` gets a vector."""

    name: str
    text: str
    words: str
    passage: str


def spelled_out(text: str) -> str:
    """With `netAmount` and `net_amount` as the words that a question would use."""
    return _JOINS.sub(" ", text)


def encodable(text: str) -> str:
    """Without lone surrogates, which JSON can carry and no library here accepts."""
    return text.encode(errors="replace").decode()
