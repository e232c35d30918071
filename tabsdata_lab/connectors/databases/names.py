"""The names of a database's tables and columns."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_PART = r'"(?:[^"\0]|"")+"|`[^`\0]+`|\[[^\]\0]+\]|[^."`\[\0]+'
_TABLE = re.compile(rf"(?:({_PART})\.)?({_PART})")


class TableName(NamedTuple):
    schema: str | None
    name: str

    @classmethod
    def parse(cls, text: str) -> TableName | None:
        """`table` or `schema.table`. A part that holds a dot is in quotes."""
        found = _TABLE.fullmatch(text.strip())
        return cls(found[1] and _unquoted(found[1]), _unquoted(found[2])) if found else None

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def _unquoted(part: str) -> str:
    if part[0] == '"':
        return part[1:-1].replace('""', '"')
    return part[1:-1] if part[0] in "`[" else part


def spelled(name: str, known: Collection[str]) -> str | None:
    """The known name that is the same, or else the only one that differs just in case."""
    if name in known:
        return name
    alike = [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None
