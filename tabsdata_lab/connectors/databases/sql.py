"""SQL text: the names of tables and columns, and a user's query with its bound parameters."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tabsdata_lab.connectors.databases.values import Refusal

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

    def quoted(self) -> str:
        """As `parse` reads it back, whatever its parts hold."""
        return ".".join(quote_name(part, '"') for part in self if part)

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def _unquoted(part: str) -> str:
    if part[0] == '"':
        return part[1:-1].replace('""', '"')
    return part[1:-1] if part[0] in "`[" else part


def quote_name(name: str, mark: str) -> str:
    """The name between two of `mark`, with each `mark` inside it doubled."""
    return mark + name.replace(mark, mark * 2) + mark


def match_name(name: str, known: Collection[str]) -> str | None:
    """The known name that equals `name`, or else the only one that differs just in case."""
    if name in known:
        return name
    alike = [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


class Parameter(NamedTuple):
    """A value to bind at this position in a query."""

    value: Any


Query = list[str | Parameter]


class Syntax(NamedTuple):
    """Patterns for the parts of a dialect's SQL in which a colon starts no parameter."""

    string: str = r"[Nn]?'(?:[^']|'')*'"
    name: str = r'"(?:[^"]|"")*"'
    comment: str = r"--[^\n]*|/\*.*?\*/"
    # Whether DATE ':day' must become CAST(? AS DATE). Not if the driver inlines the values.
    casts_typed_strings: bool = True


_PLACEHOLDER = re.compile(r"(?<![:\w]):([^\W\d]\w*)")
_TYPE_BEFORE = re.compile(
    r"(?i)\b(date|time|interval|timestamptz|timestamp(\s+with(out)?\s+time\s+zone)?)\s*$"
)


def parse_query(sql: str, values: Mapping[str, Any], syntax: Syntax) -> Query:
    """Split a query into text and the values of its `:name` parameters.

    A closing semicolon or comment is dropped, so that the result can be used as a subquery.
    """
    tokens = re.finditer(
        rf"(?P<blank>\s+|{syntax.comment})|(?P<string>{syntax.string})|{syntax.name}"
        rf"|(?P<parameter>{_PLACEHOLDER.pattern})|\w+|.",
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
            raise Refusal("it holds several statements. Give a list, with one query in each entry")
        if token["parameter"]:
            query += ["".join(text), Parameter(_value(token[0][1:], values))]
            text = []
        elif token["string"] and (bound := _string_parameter(token[0], values)):
            before, text = "".join(text), []
            if syntax.casts_typed_strings and (typed := _TYPE_BEFORE.search(before)):
                query += [f"{before[: typed.start()]}CAST(", bound, f" AS {typed[1]})"]
            else:
                query += [before, bound]
        else:
            text.append(token[0])
        significant = len(text)
    return [*query, "".join(text[:significant])]


def names_in(sql: str) -> set[str]:
    """The `:name` parameters that a query may have, in any dialect."""
    return set(_PLACEHOLDER.findall(sql))


def _value(name: str, values: Mapping[str, Any]) -> Any:
    if name not in values:
        raise Refusal(
            f"it uses :{name}, which has no value. Give it a default, as in params={{{name!r}: ...}}. "
            f"Or put {name!r} in initial_values and in the dict that the function returns, and if "
            "it is new there, have the function return it for one run before the query uses it"
        )
    return values[name]


def _string_parameter(literal: str, values: Mapping[str, Any]) -> Parameter | None:
    """The parameter for a string such as ':since' or ':day 09:00', bound whole as text."""
    quote = literal[-1]
    content = literal[literal.index(quote) + 1 : -1].replace(quote * 2, quote)
    names = [name for name in _PLACEHOLDER.findall(content) if name in values]
    if not names:
        return None
    if "\\" in content:
        raise Refusal(
            f"it has :{names[0]} in a string with a backslash. Write :{names[0]} outside the "
            "quotes, and join the two in SQL"
        )
    if any(values[name] is None for name in names):
        return Parameter(None)
    return Parameter(_PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), content))
