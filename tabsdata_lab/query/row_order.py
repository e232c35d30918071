"""Whether a query's result depends on the order of its tables' rows.

A version with patches has to be sorted to give its rows in order, and DuckDB keeps that sort even
under an aggregate. As in DuckDB's docs on order preservation, a join, GROUP BY, DISTINCT and the
ties of an ORDER BY promise no order. Anything that is not recognised here is taken to need it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from tabsdata_lab.query.database import fold, sealed_cursor
from tabsdata_lab.query.parser import Statement
from tabsdata_lab.query.relations import Need
from tabsdata_lab.query.syntax import Node, common_tables, is_a, walk

_ANY_ORDER = {
    *("count", "count_star", "count_if", "countif", "approx_count_distinct", "min", "max"),
    *("sum", "fsum", "kahan_sum", "sumkahan", "avg", "favg", "mean", "product", "histogram"),
    *("bool_and", "bool_or", "bit_and", "bit_or", "bit_xor", "corr", "covar_pop", "covar_samp"),
    *("median", "mad", "quantile", "quantile_cont", "quantile_disc"),
    *("stddev", "stddev_pop", "stddev_samp", "variance", "var_pop", "var_samp"),
}
_BY_POSITION = {
    *("positional", "sample", "tablesample", "nextval"),
    *("pivot", "pivot_wider", "pivot_longer", "unpivot"),
}
_MOST_LEADING = 100_000  # rows
_ONLY_SELECTS = {"type", "modifiers", "cte_map", "select_list", "from_table", "aggregate_handling"}
_COLUMNS = ("COLUMN_REF", "POSITIONAL_REFERENCE", "STAR")


def need_of(statement: Statement) -> Need:
    if (rows := _leading_rows(statement)) is not None:
        return rows
    nodes = statement.nodes
    limited = [node for node in nodes if _has(node, "LIMIT_MODIFIER", "LIMIT_PERCENT_MODIFIER")]
    if (
        statement.words & _BY_POSITION
        or any(map(_picks_by_order, nodes))
        or any(_keeps_order(node, statement, ()) for node in (statement.syntax.root, *limited))
    ):
        return "order"
    names_columns = statement.words & {"using", "natural"} or any(is_a(n, *_COLUMNS) for n in nodes)
    return "rows" if names_columns else "count"


def _leading_rows(statement: Statement) -> int | None:
    """How many rows a query reads that only selects columns from one table, with a small LIMIT."""
    root = statement.syntax.root
    if not (
        is_a(root, "SELECT_NODE")
        and root.keys() <= _ONLY_SELECTS
        and root["aggregate_handling"] == "STANDARD_HANDLING"
        and [id(each.node) for each in statement.mentions] == [id(root["from_table"])]
        and not (statement.functions or statement.words & _BY_POSITION)
        and [each["type"] for each in root.get("modifiers", ())] == ["LIMIT_MODIFIER"]
    ):
        return None
    (window,) = root["modifiers"]
    given = [window.get("limit", {}), *([window["offset"]] if "offset" in window else [])]
    texts = [each.get("literal", {}).get("text", "") for each in given]
    if window.get("limit_type") != "ROW_COUNT" or not all(map(str.isdecimal, texts)):
        return None
    return rows if (rows := sum(int(text[:20]) for text in texts)) <= _MOST_LEADING else None


def _picks_by_order(node: Node) -> bool:
    """Whether it is such as `first(a)`, `row_number() OVER ()` or DISTINCT ON."""
    if node.get("class") == "WINDOW":
        return "orders" not in node
    name = fold(node.get("function_name", ""))
    if name in _ANY_ORDER or "orders" in node.get("order_bys", ()):
        return False
    # json_group_array and the like are macros.
    return (
        "distinct_on_targets" in node or "_group_" in name or bool(name and name in _aggregates())
    )


@cache
def _aggregates() -> set[str]:
    with sealed_cursor() as cursor:
        sql = "SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
        return {name for (name,) in cursor.execute(sql).fetchall()}


def _keeps_order(node: Node, statement: Statement, within: tuple[str, ...]) -> bool:
    """Whether a query or a FROM clause gives rows in a table's order. `within` names CTEs."""
    if is_a(node, "JOIN") or _has(node, "ORDER_MODIFIER", "DISTINCT_MODIFIER"):
        return False
    if is_a(node, "SELECT_NODE"):
        is_grouped = "group_expressions" in node or any(
            call.get("class") == "FUNCTION" and fold(call["function_name"]) in _ANY_ORDER
            for call in _outside_subqueries(node["select_list"])
        )
        return not is_grouped and _keeps_order(node["from_table"], statement, within)
    if is_a(node, "SUBQUERY"):
        return _keeps_order(node["subquery"]["node"], statement, within)
    if is_a(node, "SET_OPERATION_NODE"):
        branches = node.get("children") or [node["left"], node["right"]]
        return any(_keeps_order(branch, statement, within) for branch in branches)
    if is_a(node, "BASE_TABLE") and not any(node is each.node for each in statement.mentions):
        name = fold(node["table_name"])
        ctes = [cte for n in statement.nodes for key, cte in common_tables(n) if key == name]
        return name in within or any(
            _keeps_order(cte["query_node"], statement, (*within, name)) for cte in ctes
        )
    return any(is_a(each, "BASE_TABLE") for each in walk(node))


def _has(node: Node, *modifiers: str) -> bool:
    return any(is_a(modifier, *modifiers) for modifier in node.get("modifiers", ()))


def _outside_subqueries(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict) and not is_a(tree, "SUBQUERY"):
        yield tree
        tree = list(tree.values())
    for item in tree if isinstance(tree, list) else ():
        yield from _outside_subqueries(item)
