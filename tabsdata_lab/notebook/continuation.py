"""Finding where a magic's argument list ends, when it goes on past its line."""

from __future__ import annotations

import ast
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any

from IPython.core.inputtransformer2 import TokenTransformBase

LINE_FORMS = ("td_publisher", "td_subscriber")


def argument_lines(lines: Sequence[str]) -> int:
    """How many of these lines, which have no line ends, the argument list takes.

    It goes on while a bracket or a string is open, and after a backslash. After a comma it goes on
    if what follows is more arguments.
    """
    taken = 0
    for count, last in _pauses(lines):
        if not _is_argument_list("\n".join(lines[:count])):
            if last in ("=", "+", "|", "&"):
                continue
            return taken or count
        taken = count
        if last != ",":
            break
    return taken or len(lines)


def _pauses(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each line that ends outside all brackets, with its last token. Blank lines are passed over."""
    source = (f"{line}\n" for line in chain([f"({lines[0]}"], lines[1:]))
    depth, last = 0, None
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(lambda: next(source, "")):
            if token.type in (tokenize.NL, tokenize.NEWLINE):
                if depth <= 1 and last is not None:
                    yield token.start[0], last
                    last = None
            elif token.type != tokenize.COMMENT:
                last = token.string
                if token.type == tokenize.OP:
                    depth += (last in ("(", "[", "{")) - (last in (")", "]", "}"))


def _is_argument_list(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({text}\n)", mode="eval").body
    except (SyntaxError, ValueError):
        return False
    return isinstance(call, ast.Call) and isinstance(call.func, ast.Name)


def without_leading_comments(lines: list[str]) -> list[str]:
    """IPython takes a cell magic only on the first line. Ours may have comments above them."""
    above = len(list(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), lines)))
    if not "".join(lines[above : above + 1]).startswith("%%td_"):
        return lines
    # Blank lines keep the numbers of those below, and go after any that a backslash joins.
    end = above + 1 + len(list(takewhile(lambda line: line.endswith("\\\n"), lines[above:])))
    return [*lines[above:end], *["\n"] * above, *lines[end:]]


class ContinuedLineMagic(TokenTransformBase):
    """IPython gives a line magic one line. This hands ours their whole argument list."""

    priority = 1

    @classmethod
    def find(cls, tokens_by_line: list[list[Any]]) -> ContinuedLineMagic | None:
        for line in tokens_by_line:
            tokens = [t for t in line if t.type not in (tokenize.INDENT, tokenize.DEDENT)]
            words = [token.string for token in tokens[:5]]
            at = 2 if words[1:2] == ["="] else 0
            sign, name, following = [*words[at:], "", "", ""][:3]
            if sign == "%" and name in LINE_FORMS and "?" not in following:
                return cls(tokens[at].start)
        return None

    def transform(self, lines: list[str]) -> list[str]:
        row, column = self.start_line, self.start_col
        first, *rest = (line.rstrip("\r\n") for line in lines[row:])
        name, _, arguments = first[column + 1 :].partition(" ")
        count = argument_lines([arguments, *rest])
        text = "\n".join([arguments, *rest][:count])
        call = f"{first[:column]}get_ipython().run_line_magic({name!r}, {text!r})\n"
        # Blank lines keep the numbers of those below.
        return [*lines[:row], call, *["\n"] * (count - 1), *lines[row + count :]]
