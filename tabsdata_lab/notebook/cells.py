"""Running the Python of a magic's line and cell as IPython runs a cell's."""

from __future__ import annotations
import __future__

import ast
import linecache
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from tabsdata_lab.exceptions import DecoratorConfigurationError
from tabsdata_lab.notebook.continuation import argument_lines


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
        self._source = Source(shell, f"{magic}({text}\n)", "eval")
        call = getattr(self._source.tree, "body", None)
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise DecoratorConfigurationError(
                f"The line of {magic} closes a bracket that it did not open. Write only the arguments."
            )

    def evaluate(self, variables: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def collect(*args: Any, **kwargs: Any) -> Any:
            return args, kwargs

        scope: Mapping[str, Any] = ChainMap({self._magic: collect}, variables)  # type: ignore[arg-type]
        found: tuple[tuple[Any, ...], dict[str, Any]] = self._source.run(scope)
        return found
