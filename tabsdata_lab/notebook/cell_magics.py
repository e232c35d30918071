"""The cell magics, which register functions, run SQL and ask Tabby, and their one-line forms."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from keyword import iskeyword
from textwrap import indent
from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.commands.registry import HELP_WORDS
from tabsdata_lab.commands.results import Text
from tabsdata_lab.exceptions import (
    DecoratorConfigurationError,
    QueryError,
    TabsdataError,
    did_you_mean,
)
from tabsdata_lab.model import functions
from tabsdata_lab.model.functions import Kind, TabsdataFunction, sql_transformer
from tabsdata_lab.model.names import DEFAULT_COLLECTION
from tabsdata_lab.notebook import command_magics, tabby, widgets
from tabsdata_lab.notebook.command_magics import value_of
from tabsdata_lab.notebook.syntax import LINE_FORMS, Arguments, CompiledSource, split_cell
from tabsdata_lab.notebook.workspace import Workspace

if TYPE_CHECKING:
    from tabsdata_lab.functions.registration import Registration

DECORATORS: dict[Kind, Callable[..., Any]] = {
    "publisher": functions.publisher,
    "transformer": functions.transformer,
    "subscriber": functions.subscriber,
}
OPTIONS = {"collection": DEFAULT_COLLECTION, "replace": False, "run": False, "preview": False}

_OPTIONS_HELP = """\
    collection: The collection to register in. "main" by default.
    replace: True takes a table over from its present writer, or redirects an export.
    run: True triggers the function at once. Otherwise the cell only registers it.
    preview: True previews the function instead. Only %td_commit then registers it.

The line holds these arguments, as Python, and may go on over several lines. The cell is ordinary
Python, and its last def is the function."""
_HELP_EXAMPLES = {
    "publisher": """\
%%td_publisher source="data/orders.csv", tables="orders"
def load_orders(raw):
    return raw.filter(pl.col("amount") > 0)

%td_publisher "data/*.csv", "orders"    # passes the data through, as publish_orders""",
    "transformer": """\
%%td_transformer
def big_orders(orders):
    return orders.filter(pl.col("amount") > 100)""",
    "subscriber": """\
%%td_subscriber tables="revenue", destination="out/best.csv"
def export_best(revenue):
    return revenue.top_k(10, by="total")

%td_subscriber "revenue", "out/revenue.csv"    # passes the data through, as subscribe_revenue""",
}

# What pandas and polars call the options of a file.
_FAMILIAR_OPTIONS = {
    "sep": "separator",
    "delimiter": "separator",
    "sheet_name": "sheet",
    "dtype": "schema",
    "schema_overrides": "schema",
}
_FAMILIAR_READING_OPTIONS = {
    "skiprows": "input_skip_rows",
    "header": "input_has_header",
    "na_values": "input_null_values",
    "decimal": "input_decimal_comma",
    "thousands": "input_decimal_comma",
}


def register_cell(kind: Kind, workspace: Workspace, line: str, cell: str) -> Any:
    """Run the cell, and register its last def as a function of this kind."""
    shell, magic = workspace.shell, f"td_{kind}"
    text, body = split_cell(line, cell)
    arguments = Arguments(shell, magic, text)
    # Blank lines replace the magic's own, so that line numbers match the cell's.
    source = CompiledSource(shell, "\n" * (text.count("\n") + 1) + body, "exec")
    name = _last_def(source, kind)
    # The cell runs first, so that the line may use a plugin or a constant that it defines.
    source.run()
    args, kwargs = arguments.evaluate(shell.user_ns)
    given, options = _bind(DECORATORS[kind], magic, args, kwargs)
    function = DECORATORS[kind](**given)(shell.user_ns[name])
    shell.user_ns[name] = function
    return _register(workspace, function, text, options)


def _last_def(source: CompiledSource, kind: Kind) -> str:
    statements = getattr(source.tree, "body", ())
    names = [s.name for s in statements if isinstance(s, ast.FunctionDef | ast.AsyncFunctionDef)]
    if not names:
        through = f" To pass data through as it is, use %td_{kind}, with one %."
        raise DecoratorConfigurationError(
            f"This cell has no def at its margin. Write the {kind} as the cell's last def."
            + through * (kind in LINE_FORMS)
        )
    return names[-1]


def register_line(kind: Kind, workspace: Workspace, line: str, variables: Mapping[str, Any]) -> Any:
    """Register a publisher or a subscriber that passes its data through unchanged."""
    if line.strip() in HELP_WORDS:
        return Text(registration_help(kind))
    magic, publishes = f"td_{kind}", kind == "publisher"
    args, kwargs = Arguments(workspace.shell, magic, line).evaluate(variables)
    given, options = _bind(DECORATORS[kind], magic, args, kwargs)
    if given["tables"] is None:
        raise DecoratorConfigurationError(
            f"%{magic} has no function to name its tables after. Give tables=."
        )
    reads, writes = ("source", "tables") if publishes else ("tables", "destination")
    given["input"], given["output"] = given.pop(reads), given.pop(writes)
    name = given.pop("name")
    function = TabsdataFunction(kind, None, name=name or magic, **given)
    if not name:
        names = [t.name for t in function.output_tables] + [t.table for t in function.input_tables]
        name = "_".join(["publish" if publishes else "subscribe", *dict.fromkeys(names)])
        function = TabsdataFunction(kind, None, name=name, **given)
    return _register(workspace, function, line, options)


def _register(
    workspace: Workspace, function: TabsdataFunction, text: str, options: Mapping[str, Any]
) -> Any:
    """Returns the registration or, with run=True or preview=True, the plan."""
    lab = workspace.lab
    function.declaration = text, workspace.shell.user_ns
    if options["preview"]:
        plan = lab.preview_edit(function, options["collection"], options["replace"], wait=False)
        return command_magics.follow(workspace, plan)
    registration: Registration = lab.register(function, options["collection"], options["replace"])  # type: ignore[assignment]
    workspace.display(widgets.card(lab, registration))
    if options["run"]:
        plan = lab.trigger(registration.name, wait=False)
        return command_magics.follow(workspace, plan, shown_notices=registration.notices)
    return workspace.shown_as(registration, None)


def registration_help(kind: Kind) -> str:
    declared = inspect.getdoc(DECORATORS[kind])
    return f"{declared}\n{_OPTIONS_HELP}\n\nexamples:\n{indent(_HELP_EXAMPLES[kind], '  ')}"


def sql_cell(workspace: Workspace, line: str, cell: str) -> Any:
    """Query any versions of any tables with DuckDB, and return a polars frame.

    `$name` binds a Python variable. Frames in the notebook can be joined by name, though a table
    of the same name wins. The line holds Python arguments:

        into: The name of a variable to assign the result to.
        output_tables: Registers the query as a transformer that writes this table. It then reads
            tables only, and takes name, trigger_by, retries, timeout, collection, replace and run.
        params: For a transformer, a default for each `$name`, as in {"day": td.Today()}.

    examples:
      %%td_sql into="gone"
      SELECT * FROM orders@HEAD^ EXCEPT SELECT * FROM orders

      %%td_sql output_tables="revenue"
      SELECT city, sum(amount) AS total FROM orders GROUP BY city

      local = %td_sql SELECT * FROM orders WHERE city = $city
    """
    variables = workspace.shell.user_ns
    text, query = split_cell(line, cell)
    args, kwargs = Arguments(workspace.shell, "td_sql", text).evaluate(variables)
    _check_keywords("td_sql", kwargs, SQL_KEYWORDS, QueryError)
    if args:
        raise QueryError('The line of %%td_sql takes keywords, as in into="df". Put the SQL below.')
    if "output_tables" in kwargs:
        if "into" in kwargs:
            raise QueryError(
                "output_tables= registers a query, so there is nothing for into=. Give one."
            )
        declare = partial(sql_transformer, query.strip("\n"))
        given, options = _bind(declare, "td_sql", (), kwargs)
        return _register(workspace, declare(**given), text, options)
    into = kwargs.pop("into", None)
    if kwargs:
        raise QueryError(f"{next(iter(kwargs))}= is for a transformer. Add output_tables=.")
    if into is not None and not (
        isinstance(into, str) and into.isidentifier() and not iskeyword(into)
    ):
        raise QueryError('into= takes the name of a variable, in quotes, as in into="df".')
    result = _query(workspace, query, variables)
    if into:
        variables[into] = result
    return result


def sql_line(workspace: Workspace, line: str, variables: Mapping[str, Any]) -> Any:
    # No query begins with one of these, so the line is parsed as `tdlab sql` parses its own.
    if line.lstrip()[:1] in ("", "'", '"', "$", "-"):
        return command_magics.run_command("sql", workspace, line, variables)
    return _query(workspace, line, variables)


def _query(workspace: Workspace, query: str, variables: Mapping[str, Any]) -> pl.DataFrame:
    from tabsdata_lab.query.parser import parameter_names

    params = {name: value_of(name, variables) for name in parameter_names(query)}
    frame = workspace.lab.sql(query, params or None, frames=variables)
    return workspace.shown_as(frame, widgets.table)


def ask_cell(workspace: Workspace, line: str, cell: str) -> Any:
    """Ask Tabby, the lab's agent. The cell is the question, and later cells go on from it.

    It changes nothing, and runs no code, without your approval of that exact call. Code that it
    writes arrives as a new cell. The line holds Python arguments, those of td.ask:

        model: PROVIDER:NAME, or a name on base_url. By default the last one, or $TDLAB_MODEL.
        base_url: Of an OpenAI-compatible server. By default the last one, or $TDLAB_BASE_URL.
        steps: The most turns that the model may take. 20 by default.
        new: True forgets the earlier questions and answers.

    examples:
      %%td_ask model="anthropic:claude-sonnet-5-6"
      Why did revenue drop yesterday?

      %%td_ask model="qwen3:8b", base_url="http://127.0.0.1:11434/v1", new=True
      Build a table of revenue by month, and preview it.
    """
    text, question = split_cell(line, cell)
    misplaced = TabsdataError(
        'The line of %%td_ask takes keywords, as in model="...". Put the question below it.'
    )
    if text.strip() and "=" not in text and not text.lstrip().startswith(("#", "**")):
        raise misplaced
    args, kwargs = Arguments(workspace.shell, "td_ask", text).evaluate(workspace.shell.user_ns)
    if args:
        raise misplaced
    _check_keywords("td_ask", kwargs, ASK_KEYWORDS, TabsdataError)
    return tabby.ask(workspace.lab, question, **kwargs)


def keywords_of(declare: Callable[..., Any]) -> list[str]:
    """The keywords of the magic that wraps `declare`."""
    return [*inspect.signature(declare).parameters, *OPTIONS]


SQL_KEYWORDS = ["into", *keywords_of(partial(sql_transformer, ""))]
ASK_KEYWORDS = list(inspect.signature(tabby.ask).parameters)[2:]


def _bind(
    declare: Callable[..., Any], magic: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a magic's arguments into those of `declare`, by name, and its own options."""
    known = keywords_of(declare)
    _check_keywords(magic, kwargs, known, DecoratorConfigurationError)
    options = {name: kwargs.get(name, default) for name, default in OPTIONS.items()}
    for name in ("replace", "run", "preview"):
        if not isinstance(options[name], bool):
            raise DecoratorConfigurationError(f"{name} is {options[name]!r}. Give True or False.")
    if options["run"] and options["preview"]:
        raise DecoratorConfigurationError("Give run=True or preview=True, not both.")
    own = {name: value for name, value in kwargs.items() if name not in OPTIONS}
    try:
        bound = inspect.signature(declare).bind(*args, **own)
    except TypeError as error:
        raise DecoratorConfigurationError(
            f"{magic}: {error}. Its arguments are {', '.join(known)}."
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments), options


def _check_keywords(
    magic: str, given: Iterable[str], known: Sequence[str], error: type[TabsdataError]
) -> None:
    for name in given:
        if name not in known:
            advice = _option_advice(name, magic) or did_you_mean(name, known)
            advice = advice or f"Its arguments are {', '.join(known)}."
            raise error(f"{magic} has no argument {name!r}. {advice}")


def _option_advice(option: str, magic: str) -> str | None:
    """Say where an option belongs, if it is one of a table or of a file format."""
    from tabsdata_lab import CSVFormat, ExcelFormat, Table

    file = {"td_publisher": "LocalFileSource", "td_subscriber": "LocalFileDestination"}.get(magic)
    writes_tables = magic in ("td_publisher", "td_transformer", "td_sql")
    if writes_tables and option in inspect.signature(Table).parameters:
        return f'Give it to the table, as in td.Table("orders", {option}=...).'
    if file and option == "format":
        return f"Give it to the file, as in td.{file}(path, format=...)."
    names = [_FAMILIAR_OPTIONS.get(option, option)]
    if magic == "td_publisher":
        names.append(_FAMILIAR_READING_OPTIONS.get(option, f"input_{option}"))
    for format, name in product((CSVFormat, ExcelFormat), names):
        if file and name in inspect.signature(format).parameters:
            written = f"td.{file}(path, format=td.{format.__name__}({name}=...))"
            return f"Give it to the file's format, as in {written}."
    return None
