"""A user's query, cut into its text and the values that are bound to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tabsdata_lab.connectors.databases.values import Unfit


class Bound(NamedTuple):
    value: Any


Query = list[str | Bound]


class Syntax(NamedTuple):
    """Patterns for the stretches of a dialect's SQL in which a colon is only a colon."""

    string: str = r"[Nn]?'(?:[^']|'')*'"
    name: str = r'"(?:[^"]|"")*"'
    comment: str = r"--[^\n]*|/\*.*?\*/"
    # DATE '...' wants a literal, unless the driver itself writes values into the text.
    casts_typed_strings: bool = True


_PARAMETER = re.compile(r"(?<![:\w]):([^\W\d]\w*)")
_TYPE_BEFORE = re.compile(
    r"(?i)\b(date|time|interval|timestamptz|timestamp(\s+with(out)?\s+time\s+zone)?)\s*$"
)


def parse(sql: str, values: Mapping[str, Any], syntax: Syntax) -> Query:
    """The query without a closing semicolon or comment, so that it can stand in brackets."""
    tokens = re.finditer(
        rf"(?P<blank>\s+|{syntax.comment})|(?P<string>{syntax.string})|{syntax.name}"
        rf"|(?P<parameter>{_PARAMETER.pattern})|\w+|.",
        sql,
        re.DOTALL,
    )
    query: Query = []
    text: list[str] = []
    significant, closed = 0, False
    for token in tokens:
        if token["blank"]:
            text.append(token[0])
            continue
        if token[0] == ";":
            closed = True
            continue
        if closed:
            raise Unfit("it holds several statements. Give a list, with one query in each entry")
        if token["parameter"]:
            query += ["".join(text), Bound(_value(token[0][1:], values))]
            text = []
        elif token["string"] and (bound := _in_string(token[0], values)):
            before, text = "".join(text), []
            if syntax.casts_typed_strings and (typed := _TYPE_BEFORE.search(before)):
                query += [f"{before[: typed.start()]}CAST(", bound, f" AS {typed[1]})"]
            else:
                query += [before, bound]
        else:
            text.append(token[0])
        significant = len(text)
    return [*query, "".join(text[:significant])]


def _value(name: str, values: Mapping[str, Any]) -> Any:
    if name not in values:
        raise Unfit(
            f"it uses :{name}, which has no value. Put {name!r} in initial_values and in the dict "
            "that the function returns. If it is new, trigger with reset=True"
        )
    return values[name]


def _in_string(literal: str, values: Mapping[str, Any]) -> Bound | None:
    """A string such as ':since' or ':day 09:00' is bound whole, as text."""
    quote = literal[-1]
    content = literal[literal.index(quote) + 1 : -1].replace(quote * 2, quote)
    names = [name for name in _PARAMETER.findall(content) if name in values]
    if not names:
        return None
    if "\\" in content:
        raise Unfit(
            f"it has :{names[0]} in a string with a backslash. Write :{names[0]} outside the "
            "quotes, and join the two in SQL"
        )
    if any(values[name] is None for name in names):
        return Bound(None)
    return Bound(_PARAMETER.sub(lambda found: str(values.get(found[1], found[0])), content))
