"""Parsing a query, refusing what must not run, and rewriting it to read a view for each table.

A `Statement` is what the text alone says, and is cached. A `Query` adds the versions that the AT
clauses evaluate to, which can differ from call to call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import duckdb

from tabsdata_lab.exceptions import QueryError, RegistrationError
from tabsdata_lab.model.references import Reference, Time, parse_reference
from tabsdata_lab.query.database import fold, identifier, sealed_cursor
from tabsdata_lab.query.syntax import (
    Edit,
    Mention,
    Syntax,
    Tokens,
    common_tables,
    find_mentions,
    is_a,
    read_syntax,
    walk,
)
from tabsdata_lab.storage.records import from_microseconds

Params = Mapping[str, Any] | Sequence[Any] | None

_PURE_TABLE_FUNCTIONS = {
    "generate_series",
    "json_each",
    "json_tree",
    "pg_timezone_names",
    "range",
    "repeat",
    "repeat_row",
    "unnest",
}
_READING_TABLE_FUNCTIONS = {"glob", "histogram", "histogram_values", "sniff_csv", "summary"}
_READING_PREFIXES = ("read_", "parquet_", "duckdb_", "pragma_", "icu_", "test_")
# These can reveal settings or the rewritten query, which holds the paths of the tables' files.
_REVEALING_FUNCTIONS = {
    "current_query",
    "current_setting",
    "get_block_size",
    "getenv",
    "json_serialize_plan",
    "pg_get_constraintdef",
    "pg_get_viewdef",
}


@dataclass(frozen=True, eq=False)
class Query:
    """A parsed query. `text` is `sql` with each reference replaced by a name in `views`."""

    sql: str
    references: tuple[Reference, ...]
    parameters: tuple[str, ...]  # the named ones
    text: str
    views: Mapping[str, Reference]
    statement: Statement
    view_of: Mapping[int, str]  # by the id of a table's node in the syntax tree

    @property
    def mentioned(self) -> list[Reference]:
        """The reference at each mention, from which `Statement.query` rebuilds this query."""
        return [self.views[self.view_of[id(each.node)]] for each in self.statement.mentions]

    def bind(self, params: Params) -> dict[str, Any]:
        """The values of the parameters that `text` uses, by name."""
        return self.statement.bind(params, self.statement.parameters_outside_at)


def parse_query(sql: str, params: Params = None) -> Query:
    """Parse one read-only query. `params` is needed only where an AT clause uses one."""
    statement = parse_statement(sql)
    if any(mention.at for mention in statement.mentions):
        # AT is evaluated on every call, because it may hold a parameter or now().
        return statement.query(
            [statement.resolve(mention, params) for mention in statement.mentions]
        )
    return statement.fixed_query


def parameter_names(sql: str) -> tuple[str, ...]:
    """The `$name` parameters of a query, for a caller that must look up their values."""
    return parse_statement(sql).names


def parse_statement(sql: object) -> Statement:
    """Check and parse SQL text, without evaluating anything in it."""
    if not isinstance(sql, str):
        raise QueryError(f"A query is SQL text, not {type(sql).__name__}.")
    if "\0" in sql:
        raise QueryError("The SQL holds a NUL character. Write chr(0), or pass a parameter.")
    try:
        # A statement takes about 600 times the memory of its text, so a long one is not cached.
        return (_cached_statement if len(sql) <= 2_000 else _cached_statement.__wrapped__)(sql)
    except RecursionError:
        raise QueryError("The SQL is nested too deeply. Split it up with WITH.") from None
    except UnicodeError as error:
        raise QueryError(f"The SQL is not valid Unicode ({error}). Retype that part.") from None


@lru_cache(maxsize=256)
def _cached_statement(sql: str) -> Statement:
    return Statement(sql, read_syntax(sql))


class Statement:
    """What the text alone says about a query: its syntax, tables, parameters and functions."""

    def __init__(self, sql: str, syntax: Syntax) -> None:
        self.sql, self.syntax, self.tokens = sql, syntax, syntax.tokens
        self.first_word = self.tokens[0].word
        self.nodes = list(walk(syntax.root))
        self.mentions, self.other_tables = find_mentions(syntax)
        self._parameters = dict(_find_parameters(self.tokens))
        self.names = tuple(
            name for name in dict.fromkeys(self._parameters.values()) if not name.isdigit()
        )
        # Numbering each ? keeps its value when an AT clause before it is taken out.
        self._numbering = [
            self.tokens.replace(index, index, f"${name} ")
            for index, name in self._parameters.items()
            if self.tokens[index].text == "?"
        ]
        clauses = [mention.at for mention in self.mentions if mention.at]
        self.parameters_outside_at = [
            name for i, name in self._parameters.items() if not any(a < i < b for a, b in clauses)
        ]

    @cached_property
    def fixed_query(self) -> Query:
        """The query, for a statement with no AT clause."""
        return self.query([mention.reference for mention in self.mentions])

    @cached_property
    def words(self) -> frozenset[str]:
        """The case-folded names and keywords in the query, except aliases after AS."""
        return frozenset(
            fold(token.name)
            for index, token in enumerate(self.tokens)
            if token.is_name and self.tokens[index - 1].word != "AS"
        )

    @cached_property
    def functions(self) -> frozenset[str]:
        return frozenset(fold(n["function_name"]) for n in self.nodes if "function_name" in n)

    @cached_property
    def table_functions(self) -> frozenset[str]:
        calls = (node["function"] for node in self.nodes if is_a(node, "TABLE_FUNCTION"))
        return frozenset(fold(call.get("function_name", "")) for call in calls)

    def bind(self, params: Params, names: Sequence[str]) -> dict[str, Any]:
        """The value of each of `names`. Positional parameters are named "1", "2" and so on."""
        if isinstance(params, Mapping):
            given: Mapping[str, Any] = params
        elif params is None or (isinstance(params, Sequence) and not isinstance(params, str)):
            given = {str(number): value for number, value in enumerate(params or (), start=1)}
            if len(given) > len(set(self._parameters.values())):
                raise QueryError(
                    f"The query has {len(set(self._parameters.values()))} parameters, but "
                    f"{len(given)} values were given. Give one value for each."
                )
        else:
            raise QueryError(f"params is a dict or a list, not {type(params).__name__}.")
        for name in names:
            if name not in given:
                how = "a list with a value for each" if name.isdigit() else f"{{{name!r}: ...}}"
                raise QueryError(f"The query uses ${name}, which has no value. Pass params={how}.")
        return {name: _numpy_to_python(given[name]) for name in names}

    def check_defaults(self, function: str, defaults: Collection[str]) -> None:
        """Refuse a transformer unless its query uses just the parameters that have defaults."""
        in_at = Counter(self._parameters.values()) - Counter(self.parameters_outside_at)
        for name in self._parameters.values():
            if name.isdigit():
                problem = 'a parameter with no name. Write $day, with params={"day": default}.'
            elif name in in_at:
                problem = f"${name} in an AT clause, which no plan can change. Write the version."
            elif name not in defaults:
                problem = f'${name}, which has no default. Add params={{"{name}": default}}.'
            else:
                continue
            raise RegistrationError(f"{function} uses {problem}")
        if unused := [name for name in defaults if name not in self.names]:
            raise RegistrationError(
                f"{function} has a default for {unused[0]}, and its query has no ${unused[0]}. "
                "Use it there, outside any quotes, or take it out of params."
            )

    def resolve(self, mention: Mention, params: Params) -> Reference:
        """Evaluate a mention's AT clause, if it has one, and return the reference that it means."""
        if mention.at is None:
            return mention.reference
        at, close = mention.at
        clause = self.tokens.text(at, close)
        if "@" in mention.written:
            raise QueryError(f"{mention.written} names a version already. Take out {clause}.")
        if any(is_a(node, "SUBQUERY") for node in walk(mention.node["at_clause"])):
            raise QueryError(f"{clause} holds a subquery. Pass its result as a $parameter.")
        value = self.tokens.edited(
            self._numbering, self.tokens[at + 3].end, self.tokens[close].start
        )
        by_time = mention.node["at_clause"]["unit"].upper() == "TIMESTAMP"
        select = f"epoch_us(({value})::TIMESTAMPTZ)" if by_time else f"({value})::VARCHAR"
        values = self.bind(params, [name for i, name in self._parameters.items() if at < i < close])
        try:
            with sealed_cursor() as cursor:
                found = cursor.execute(f"SELECT {select}", values).fetchall()[0][0]
            if found is None:
                raise QueryError(f"{clause} names no version. Give it a number, a tag or a time.")
            if by_time:
                moment = Time(from_microseconds(found))
                return replace(mention.reference, points=(moment,))
        except (duckdb.Error, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise QueryError(f"{clause} cannot be worked out. {reason}") from None
        return parse_reference(f"{mention.written}@{found}")

    def query(self, references: Sequence[Reference]) -> Query:
        """Rewrite the text to read a view at each mention, given each mention's reference."""
        tokens = self.tokens
        views: dict[str, Reference] = {}
        view_of: dict[int, str] = {}
        edits = list(self._numbering)
        ctes = {name for node in self.nodes for name, _ in common_tables(node)}
        taken: dict[str, str] = {}  # each view, by its folded name
        for mention, reference in zip(self.mentions, references, strict=True):
            view = f"{reference.name}@{reference.versions}" if mention.at else mention.written
            while (fold(view) in taken and views[taken[fold(view)]] != reference) or (
                fold(view) in ctes and view != mention.node["table_name"]
            ):
                view += " "  # DuckDB would confuse names that differ only in case.
            view_of[id(mention.node)] = taken.setdefault(fold(view), view)
            views[taken[fold(view)]] = reference
            alias = "" if mention.standalone or "alias" in mention.node else self.alias(mention)
            named = identifier(view) + (
                f" AS {identifier(alias)}" if alias not in ("", view) else ""
            )
            if (
                mention.at
                or mention.first != mention.last
                or named != identifier(mention.node["table_name"])
            ):
                edits.append(tokens.replace(mention.first, mention.last, f" {named} "))
            if mention.at:
                edits.append(tokens.replace(*mention.at, ""))
        text = tokens.edited([*edits, *self._unqualified_columns()])
        return Query(
            self.sql, tuple(dict.fromkeys(references)), self.names, text, views, self, view_of
        )

    def alias(self, mention: Mention) -> str:
        """The implicit alias of a table: its short name, unless that would be ambiguous."""
        table = mention.reference.table
        shared = self._names_in_scope[mention.scope, fold(table)] > 1
        return mention.written if shared or fold(mention.written) in self._qualifiers else table

    @cached_property
    def _names_in_scope(self) -> Counter[tuple[int, str]]:
        return Counter(
            (m.scope, fold(m.node.get("alias", m.reference.table))) for m in self.mentions
        )

    @cached_property
    def _qualifiers(self) -> set[str]:
        """The case-folded names that come before a dot."""
        tokens = self.tokens
        return {fold(t.name) for i, t in enumerate(tokens) if tokens[i + 1].text == "."}

    def _unqualified_columns(self) -> Iterator[Edit]:
        """Edits that turn `sales.orders.amount` into a column of the alias of `sales.orders`."""
        aliases = {
            (fold(m.node["schema_name"]), fold(m.node["table_name"])): self.alias(m)
            for m in self.mentions
            if "schema_name" in m.node and "alias" not in m.node
        }
        for node in self.nodes:
            names = node.get("column_names", ()) if is_a(node, "COLUMN_REF") else ()
            alias = aliases.get(tuple(map(fold, names[:2]))) if len(names) > 2 else None  # type: ignore[arg-type]
            if alias and (first := self.syntax.first_token(node)) is not None:
                yield self.tokens.replace(first, first + 2, identifier(alias))


def _numpy_to_python(value: Any) -> Any:
    """Convert a numpy number to Python's, since DuckDB refuses most of numpy's."""
    is_number = getattr(getattr(value, "dtype", None), "kind", "") in ("b", "i", "u", "f")
    return value.tolist() if is_number else value


def _find_parameters(tokens: Tokens) -> Iterator[tuple[int, str]]:
    """Yield each parameter's token index and name. A positional one is named by its number."""
    count = 0
    for index, token in enumerate(tokens):
        if token.text in ("$", "?") and tokens[index + 1].text.isdigit():
            yield index + 1, tokens[index + 1].text
        elif token.text == "$":
            yield index + 1, tokens[index + 1].name
        elif token.text == "?":
            count += 1
            yield index, str(count)


def check_allowed(query: Query | Statement, *, confined: bool) -> None:
    """Refuse a query that has side effects, or whose answer would mislead.

    That is one which reads DuckDB's catalog, has an ambiguous table name, or calls a table function
    that is not known only to read. A `confined` query may read nothing but the lab's tables.
    """
    statement = query if isinstance(query, Statement) else query.statement
    if _reads_duckdb_catalog(statement):
        raise QueryError(
            "DuckDB's own catalog does not hold the lab's tables. `tables` lists them, and "
            "DESCRIBE gives the columns of one."
        )
    _check_shadowing(statement)
    impure = sorted(statement.table_functions - _PURE_TABLE_FUNCTIONS)
    if confined:
        calls = [f"{name}()" for name in (*impure, *statement.functions & _REVEALING_FUNCTIONS)]
        calls += ["EXPLAIN"] * (statement.first_word == "EXPLAIN")
        if outside := calls + [repr(name) for name in statement.other_tables]:
            raise QueryError(
                f"This query may read only the lab's tables, so it cannot use {outside[0]}. "
                "Bring outside data in with a publisher."
            )
    for name in impure:
        if name not in _READING_TABLE_FUNCTIONS and not name.startswith(_READING_PREFIXES):
            raise QueryError(
                f"{name}() is not among the table functions that SQL here can call, which are "
                "those that only read, such as range, unnest and read_csv."
            )


def _reads_duckdb_catalog(statement: Statement) -> bool:
    """Whether the query lists DuckDB's tables, which would wrongly show none of the lab's."""
    listings = {"duckdb_tables", "duckdb_views", "duckdb_columns", "sqlite_master", "pg_tables"}
    names = {name.lower().rpartition(".")[2] for name in statement.other_tables}
    return (
        (statement.first_word == "SHOW" and not statement.mentions and "tables" in statement.words)
        or any("information_schema" in name.lower() for name in statement.other_tables)
        or not listings.isdisjoint(names | statement.table_functions)
    )


class _Binding(NamedTuple):
    """What a table's name refers to at one place in a query."""

    mention: Mention
    shadows: bool  # its implicit alias hides another version in an outer query


def _check_shadowing(statement: Statement) -> None:
    """Refuse `orders.x` in a subquery on `orders@1`, if the outer query reads `orders` too."""
    scopes: dict[int, list[Mention]] = {}
    for mention in statement.mentions:
        scopes.setdefault(mention.scope, []).append(mention)
    if len(scopes) < 2 or not any("@" in mention.written for mention in statement.mentions):
        return
    pending: list[tuple[Any, dict[str, _Binding]]] = [(statement.syntax.root, {})]
    while pending:
        node, outer = pending.pop()
        if isinstance(node, list):
            pending += [(item, outer) for item in node]
        elif isinstance(node, dict):
            path = node["column_names"] if is_a(node, "COLUMN_REF") else []
            if len(path) > 1 and (binding := outer.get(fold(path[0]))) and binding.shadows:
                version = binding.mention.written
                raise QueryError(
                    f"{'.'.join(path)} could be a column of {version}, or of the table in the "
                    f"query around it. Give the version an alias: {version} AS other."
                )
            inner = dict(outer) if id(node) in scopes else outer
            for mention in scopes.get(id(node), ()):
                name = fold(mention.node.get("alias") or statement.alias(mention))
                is_short = "@" in mention.written and "alias" not in mention.node
                differs = name in outer and outer[name].mention.reference != mention.reference
                inner[name] = _Binding(mention, shadows=is_short and differs)
            pending += [(v, outer if key == "cte_map" else inner) for key, v in node.items()]
