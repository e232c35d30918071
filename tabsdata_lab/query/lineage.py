"""Which columns of a result are a table's own, so that they can get their stored type back.

SQL has no time zone for a column, no categorical and no 16-bit float. Where this cannot tell
that a column passes through unchanged, it says nothing, and the column keeps SQL's type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tabsdata_lab.query.database import fold
from tabsdata_lab.query.dtypes import DType
from tabsdata_lab.query.parse import Query
from tabsdata_lab.query.relations import Relation
from tabsdata_lab.query.syntax import Node, common_tables, is_a, walk

# Each returns one of the values of its first argument.
_PICKS = {"min", "max", "first", "last", "any_value", "mode", "arg_min", "arg_max", "min_by"}
_PICKS |= {"max_by", "first_value", "last_value", "nth_value"}


class _Column(NamedTuple):
    name: str | None  # folded; None where DuckDB makes one up
    dtype: DType = None
    table: str = ""


_UNKNOWN = _Column("*")  # stands for any number of columns
Scope = Mapping[str, list[_Column]]


def stored_types(
    query: Query, relations: Mapping[str, Relation], names: Sequence[str]
) -> list[DType]:
    """For each column of the result, the stored type of the column that it repeats, or None."""
    columns = _Tracer(query, relations).of_query(query.outline.syntax.root, {})
    if _UNKNOWN in columns or len(columns) != len(names):
        folded = [fold(name) for name in names]
        return [_lookup(columns, [name]) if folded.count(name) == 1 else None for name in folded]
    return [column.dtype for column in columns]


def _agreed(dtypes: Sequence[DType]) -> DType:
    known = bool(dtypes) and all(dtype is not None and dtype == dtypes[0] for dtype in dtypes)
    return dtypes[0] if known else None


def _lookup(columns: list[_Column], path: Sequence[str]) -> DType:
    *table, name = map(fold, path)
    return _agreed([c.dtype for c in columns if c.name == name and table[-1:] in ([], [c.table])])


def _renamed(columns: list[_Column], names: Sequence[str]) -> list[_Column]:
    if names and _UNKNOWN in columns:
        return [_UNKNOWN]
    given = [column._replace(name=fold(name)) for column, name in zip(columns, names, strict=False)]
    return given + columns[len(given) :]


class _Tracer:
    def __init__(self, query: Query, relations: Mapping[str, Relation]) -> None:
        self._relations = {node: relations[view] for node, view in query.view_of.items()}
        self._aliases = {id(m.node): query.outline.alias(m) for m in query.outline.mentions}

    def of_query(self, node: Node, ctes: Scope) -> list[_Column]:
        for name, cte in common_tables(node):
            columns = self._of_subquery(cte["query_node"], ctes)
            ctes = {**ctes, name: _renamed(columns, cte.get("aliases", ()))}
        if is_a(node, "SET_OPERATION_NODE"):
            return self._of_set_operation(node, ctes)
        if not is_a(node, "SELECT_NODE"):
            return [_UNKNOWN]
        available = self._of_table(node["from_table"], ctes)
        return [column for item in node["select_list"] for column in _of_item(item, available)]

    def _of_subquery(self, node: Node, ctes: Scope) -> list[_Column]:
        columns = self.of_query(node, ctes)
        # The first column of a name wins, so an unknown one may hide any that follows it.
        return columns[: columns.index(_UNKNOWN) + 1] if _UNKNOWN in columns else columns

    def _of_set_operation(self, node: Node, ctes: Scope) -> list[_Column]:
        branches = node.get("children") or [node["left"], node["right"]]
        sides = [self.of_query(branch, ctes) for branch in branches]
        every = [column for side in sides for column in side]
        if _UNKNOWN in every:
            return [_UNKNOWN]
        if node["setop_type"] == "UNION_BY_NAME":
            names = dict.fromkeys(column.name for column in every)
            return [_Column(name, _lookup(every, [name])) if name else _UNKNOWN for name in names]
        return [
            _Column(stack[0].name, _agreed([column.dtype for column in stack]))
            for stack in zip(*sides, strict=False)
        ]

    def _of_table(self, node: Node, ctes: Scope) -> list[_Column]:
        if is_a(node, "JOIN"):
            columns = self._of_join(node, ctes)
        elif is_a(node, "SUBQUERY"):
            columns = self._of_subquery(node["subquery"]["node"], ctes)
        elif is_a(node, "BASE_TABLE") and (relation := self._relations.get(id(node))):
            columns = list(map(_Column, map(fold, relation.names), relation.schema.values()))
        elif is_a(node, "BASE_TABLE") and "schema_name" not in node:
            columns = ctes.get(fold(node["table_name"]), [_UNKNOWN])
        else:
            return [_UNKNOWN]
        alias = node.get("alias") or self._aliases.get(id(node)) or node.get("table_name")
        columns = _renamed(columns, node.get("column_name_alias", ()))
        if not alias:
            return columns
        return [c if c == _UNKNOWN else c._replace(table=fold(alias)) for c in columns]

    def _of_join(self, node: Node, ctes: Scope) -> list[_Column]:
        left, right = self._of_table(node["left"], ctes), self._of_table(node["right"], ctes)
        if node["join_type"] in ("SEMI", "ANTI"):
            return left
        merged = set(map(fold, node.get("using_columns", ())))
        if node["ref_type"] == "NATURAL":
            if _UNKNOWN in left + right:
                return [_UNKNOWN]
            merged = {c.name for c in left if c.name} & {c.name for c in right if c.name}
        both = {n: _agreed([_lookup(left, [n]), _lookup(right, [n])]) for n in merged}
        kept = [c._replace(dtype=both[c.name]) if c.name in both else c for c in left]
        return kept + [column for column in right if column.name not in merged]


def _of_item(item: Node, available: list[_Column]) -> list[_Column]:
    if is_a(item, "STAR"):
        return _of_star(item, available)
    if any(is_a(node, "STAR") or node.get("function_name") == "unnest" for node in walk(item)):
        return [_UNKNOWN]  # Either can stand for several columns.
    name = item.get("alias") or (item["column_names"][-1] if is_a(item, "COLUMN_REF") else None)
    return [_Column(name and fold(name), _of_expression(item, available))]


def _of_expression(node: Node, available: list[_Column]) -> DType:
    if is_a(node, "COLUMN_REF"):
        return _lookup(available, node["column_names"])
    if fold(node.get("function_name", "")) in _PICKS and node.get("arguments"):
        return _of_expression(node["arguments"][0]["expression"], available)
    return None


def _of_star(star: Node, available: list[_Column]) -> list[_Column]:
    if "expr" in star or "qualified_exclude_list" in star:
        return [_UNKNOWN]
    table = fold(star.get("relation_name", ""))
    excluded = set(map(fold, star.get("exclude_list", ())))
    replaced = {fold(entry["key"]) for entry in star.get("replace_list", ())}
    renamed = {fold(e["key"]["column"]): fold(e["value"]) for e in star.get("rename_list", ())}
    columns = [
        _Column(renamed.get(c.name or "", c.name), None if c.name in replaced else c.dtype)
        for c in available
        if c.name not in excluded and (c == _UNKNOWN or table in ("", c.table))
    ]
    return columns or [_UNKNOWN]
