"""A query's syntax tree, from DuckDB's own parser.

The parser is shown a stand-in for the text where it has to be: it does not know bare references,
and gives no tree for EXPLAIN or for a PIVOT whose columns come from the data.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query.database import fold, sealed_cursor
from tabsdata_lab.query.tokens import Edit, Tokens, original_position

Node = dict[str, Any]

_NO_LOCATION = 2**64 - 1
_READING_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_BEFORE_LONE_TABLE = {"DESCRIBE", "DESC", "SHOW", "SUMMARIZE", "TABLE"}
_VERSION_SIGNS = set("~^.-:+")
_READ_ONLY = (
    "SQL here only reads: write one SELECT, FROM, WITH, VALUES, DESCRIBE, SUMMARIZE, PIVOT or "
    "EXPLAIN query. To store a result as a table, register the query with output_tables=."
)


@dataclass(frozen=True)
class Syntax:
    tokens: Tokens
    root: Node
    stand_ins: tuple[Edit, ...]
    bare: dict[int, int]  # the first token of each bare reference, to its last

    def first_token(self, node: Node) -> int | None:
        location = node.get("query_location", _NO_LOCATION)
        if location == _NO_LOCATION:
            return None
        return self.tokens.index_at(original_position(location, self.stand_ins))

    def lone_table(self, node: Node, taken: set[int]) -> int | None:
        """The first token of the name in `DESCRIBE name` and its like, which the tree omits."""
        path = node["qualified_name"]["path"]
        for index, token in enumerate(self.tokens, start=1):
            if token.word in _BEFORE_LONE_TABLE and index not in taken:
                name = _stand_in(index) if index in self.bare else self.tokens[index].name
                if name == path[0]:
                    return index
        return None


def walk(tree: Any) -> Iterator[Node]:
    """Every node of a tree."""
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def is_a(node: Node, *types: str) -> bool:
    return isinstance(node.get("type"), str) and node["type"] in types


def common_tables(node: Node) -> list[tuple[str, Node]]:
    """The folded name and the definition of each entry in a node's WITH clause."""
    return [(fold(cte["key"]), cte["value"]) for cte in node.get("cte_map", {}).get("map", ())]


def read_syntax(sql: str) -> Syntax:
    """Parse one query that only reads, or say why the text is not one."""
    tokens = Tokens(sql)
    edits = _hide_explain(tokens)
    bare: dict[int, int] = {}
    pivots = list(_pivots_as_selects(tokens))
    # Text is taken for a bare reference only where the parser stops, so valid SQL is left alone.
    while (answer := _serialize(tokens.edited(edits)))["error"]:
        if answer["error_type"] != "parser":
            if not pivots:
                raise QueryError(f"{_refused(tokens.edited(edits))} cannot run here. {_READ_ONLY}")
            edits, pivots = edits + pivots, []
            continue
        position = original_position(int(answer.get("position", len(tokens.source))), edits)
        span = _bare_reference(tokens, tokens.index_at(position))
        if span is None or span[0] in bare:
            raise syntax_error(tokens, position, answer["error_message"])
        bare[span[0]] = span[1]
        edits.append(tokens.replace(*span, f'"{_stand_in(span[0])}"'))
    statements = answer.get("statements", [])
    if len(statements) != 1:
        count = f"{len(statements)} statements" if statements else "no query"
        raise QueryError(f"The SQL holds {count}. {_READ_ONLY}")
    root = statements[0]["node"]
    for node in walk(root):
        if "cte_map" in node and node["type"] not in _READING_NODES:
            raise QueryError(f"{node['type'].partition('_')[0]} cannot run here. {_READ_ONLY}")
    return Syntax(tokens, root, tuple(edits), bare)


def syntax_error(tokens: Tokens, position: int, message: str) -> QueryError:
    hint = ""
    if any(token.text.startswith("@") for token in tokens):
        hint = '\nA reference with a list or a time goes in double quotes, as in "orders@1,3".'
    return QueryError(f"The SQL cannot be read: {message}\n\n{tokens.point_at(position)}{hint}")


def _refused(sql: str) -> str:
    tokens = Tokens(sql)
    if any(token.text == ";" and tokens[i + 1].text for i, token in enumerate(tokens)):
        return "Several statements"
    words = (t.word for t in tokens if t.word in ("INSERT", "UPDATE", "DELETE", "MERGE"))
    return next(words, "This") if tokens[0].word == "WITH" else tokens[0].word


def _serialize(sql: str) -> Node:
    with sealed_cursor() as cursor:
        call = "SELECT json_serialize_sql(?, skip_empty := true, skip_null := true)"
        answer: Node = json.loads(cursor.execute(call, [sql]).fetchall()[0][0])
    return answer


def _stand_in(index: int) -> str:
    return f"reference {index}"


def _bare_reference(tokens: Tokens, stop: int) -> tuple[int, int] | None:
    """The first and last tokens of `[collection/]table[@versions]`, if `stop` is its / or @."""
    if tokens[stop].is_name and tokens[stop + 1].text in ("/", "@"):
        stop += 1  # A table named like a keyword stops the parser one token sooner.
    first = last = stop - 1
    if not (tokens[first].is_name and tokens.touches_next(first)):
        return None
    if tokens[stop].text == "/" and tokens.touches_next(stop) and tokens[stop + 1].is_name:
        last = stop + 1
    elif tokens[first - 1].text == "." and tokens[first - 2].is_name:
        first -= 2
    if tokens.touches_next(last) and tokens[last + 1].text.startswith("@"):
        last += 1
        while tokens.touches_next(last) and _continues_versions(tokens, last + 1):
            last += 1
    return (first, last) if last >= stop else None


def _continues_versions(tokens: Tokens, index: int) -> bool:
    token = tokens[index]
    if token.text == ",":  # No table's name starts with a digit, so this is a list of versions.
        following = tokens[index + 1]
        listed = following.kind == "numeric_const" or following.text in ("HEAD", "INITIAL")
        return listed and tokens.touches_next(index)
    if token.kind == "operator":
        return set(token.text) <= _VERSION_SIGNS
    return token.kind != "string_const" and not token.text.startswith('"')


def _hide_explain(tokens: Tokens) -> list[Edit]:
    if tokens[0].word != "EXPLAIN":
        return []
    last = 1 if tokens[1].word in ("ANALYZE", "ANALYSE") else 0
    if tokens[last + 1].text == "(" and tokens[last + 2].word in ("ANALYZE", "FORMAT"):
        last = tokens.closing(last + 1)
    return [tokens.replace(0, last, "")]


def _pivots_as_selects(tokens: Tokens) -> Iterator[Edit]:
    """Edits that turn `PIVOT t ON a USING f(b)` into `FROM t SELECT a, f(b)`."""
    for index, token in enumerate(tokens):
        if token.word not in ("PIVOT", "PIVOT_WIDER") or tokens[index - 1].text == ".":
            continue
        end = index + 1
        while tokens[end].depth >= token.depth and not (
            tokens[end].depth == token.depth
            and tokens[end].word in ("UNION", "EXCEPT", "INTERSECT")
        ):
            end += 1
        level = [i for i in range(index, end) if tokens[i].depth == token.depth]
        inside = [i for i in range(index, end) if tokens[i].depth == token.depth + 1]
        on = max((i for i in level if tokens[i].word == "ON"), default=None)
        if on is None or any(tokens[i].word == "FOR" for i in inside):
            continue
        using = next((i for i in level if i > on and tokens[i].word == "USING"), end)
        yield tokens.replace(index, index, "FROM")
        yield tokens.replace(on, on, "SELECT")
        if using < end:
            yield tokens.replace(using, using, ",")
        for i in inside:  # A label, as in `ON a IN (1 AS one)`, is no part of an expression.
            if on < i < using and tokens[i].word == "AS" and _is_in_list(tokens, i):
                yield tokens.replace(i, i + 1, "")


def _is_in_list(tokens: Tokens, index: int) -> bool:
    opening = next(i for i in range(index, -1, -1) if tokens[i].depth < tokens[index].depth)
    return tokens[opening - 1].word == "IN"
