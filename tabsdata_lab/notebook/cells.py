"""Running the Python of a magic's line and cell as IPython runs a cell's."""

from __future__ import annotations
import __future__

import ast
import linecache
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from inspect import signature
from itertools import product
from typing import Any

from tabsdata_lab.exceptions import DecoratorConfigurationError, TabsdataError, did_you_mean
from tabsdata_lab.notebook.continuation import argument_lines
from tabsdata_lab.notebook.failures import InvalidSyntax

_EXAMPLES = {
    "td_publisher": 'source="orders.csv", tables="orders"',
    "td_transformer": 'input_tables="orders", output_tables="big_orders"',
    "td_subscriber": 'tables="orders", destination="out/orders.csv"',
    "td_sql": 'into="df"',
    "td_ask": 'model="PROVIDER:NAME", new=True',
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


def split_cell(line: str, cell: str) -> tuple[str, str]:
    """The argument list, and the rest of the cell."""
    lines = [line, *cell.split("\n")]
    count = argument_lines(lines)
    return "\n".join(lines[:count]), "\n".join(lines[count:])


class Source:
    """Compiled Python whose text stays where tracebacks and snapshots look for it."""

    def __init__(self, shell: Any, text: str, mode: str) -> None:
        self._shell = shell
        file = shell.compile.cache(text, shell.displayhook.prompt_count)
        # IPython also splits at form feeds and the like, which Python does not count as lines.
        linecache.cache[file] = len(text), None, [f"{line}\n" for line in text.split("\n")], file
        flags = shell.compile.flags & __future__.annotations.compiler_flag
        self.tree = ast.parse(text, file, mode)
        self._code = compile(self.tree, file, mode, flags, dont_inherit=True)  # type: ignore[call-overload]

    def run(self, variables: Mapping[str, Any] | None = None) -> Any:
        return eval(self._code, self._shell.user_global_ns, variables or self._shell.user_ns)


class Arguments:
    """A magic's argument list. It is checked at once, and evaluated on request."""

    def __init__(self, shell: Any, magic: str, text: str) -> None:
        self.text, self._magic = text, magic
        try:
            self._source = Source(shell, f"{magic}({text}\n)", "eval")
        except SyntaxError as error:
            raise InvalidSyntax(
                f"The line of {magic} is not a list of Python arguments: {error.msg.split('. ')[0]}."
                f" Put text in quotes, and commas between arguments, as in {_EXAMPLES[magic]}."
                + " The query starts on the next line."
                * (magic == "td_sql")
            ) from None
        call = getattr(self._source.tree, "body", None)
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise DecoratorConfigurationError(
                f"The line of {magic} closes a bracket that it did not open. Write only the arguments."
            )

    def evaluate(self, variables: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def collect(*args: Any, **kwargs: Any) -> Any:
            return args, kwargs

        scope: Mapping[str, Any] = ChainMap({self._magic: collect}, variables)  # type: ignore[arg-type]
        try:
            found: tuple[tuple[Any, ...], dict[str, Any]] = self._source.run(scope)
        except NameError as error:
            if not (written := self._bare_argument(error.name)):
                raise
            raise DecoratorConfigurationError(
                f'{self._magic}: {error}. If that is text, put it in quotes: "{written}".'
            ) from None
        return found

    def _bare_argument(self, name: str | None) -> str | None:
        """The argument that begins with this name, if it may be a table or a path without quotes."""
        call: Any = self._source.tree.body  # type: ignore[attr-defined]
        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        texts = (ast.unparse(value).replace(" / ", "/") for value in values)
        return next((text for text in texts if re.fullmatch(rf"{name}([./]\w+)*", text)), None)


def check_keywords(
    magic: str, given: Iterable[str], known: Sequence[str], error: type[TabsdataError]
) -> None:
    for name in given:
        if name not in known:
            advice = _place_of(name, magic) or did_you_mean(name, known)
            advice = advice or f"Its arguments are {', '.join(known)}."
            raise error(f"{magic} has no argument {name!r}. {advice}")


def _place_of(option: str, magic: str) -> str | None:
    """Where an option of a table or of a file goes."""
    from tabsdata_lab import CSVFormat, ExcelFormat, Table

    file = {"td_publisher": "LocalFileSource", "td_subscriber": "LocalFileDestination"}.get(magic)
    writes_tables = magic in ("td_publisher", "td_transformer", "td_sql")
    if writes_tables and option in signature(Table).parameters:
        return f'Give it to the table, as in td.Table("orders", {option}=...).'
    if file and option == "format":
        return f"Give it to the file, as in td.{file}(path, format=...)."
    names = [_FAMILIAR_OPTIONS.get(option, option)]
    if magic == "td_publisher":
        names.append(_FAMILIAR_READING_OPTIONS.get(option, f"input_{option}"))
    for format, name in product((CSVFormat, ExcelFormat), names):
        if file and name in signature(format).parameters:
            written = f"td.{file}(path, format=td.{format.__name__}({name}=...))"
            return f"Give it to the file's format, as in {written}."
    return None
