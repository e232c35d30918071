"""From the command line to an exit code."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from tabsdata_lab.cli.terminal import say
from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.operations.agents import Asking, ServingTools
from tabsdata_lab.operations.commands import asks_for_help, find_command, help_for
from tabsdata_lab.operations.definition import Argument, flag
from tabsdata_lab.operations.opening import check_reach, locate_lab, open_lab
from tabsdata_lab.operations.overview import overview
from tabsdata_lab.operations.parsing import Invocation, Parser, UsageError, parse
from tabsdata_lab.operations.sharing import Serving
from tabsdata_lab.operations.waiting import require_success

FAILED, MISUSED, SIGNALED, INTERRUPTED, PIPE_CLOSED = 1, 2, 128, 130, 141
FORMATS = ("table", "csv", "json")

_PREFIX = "tdlab "
_OPTIONS = (
    Argument("lab", "a lab's folder or URL; by default $TDLAB_PATH, or else ./.tdlab", "option"),
    Argument("format", "table (the default), csv or json", "option"),
)


class Terminated(KeyboardInterrupt):
    """A request to end, which stops a plan as cleanly as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, by default this process's own, and return its exit code."""
    return _exit_code(list(sys.argv[1:] if arguments is None else arguments))


def _exit_code(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    earlier = signal.getsignal(signal.SIGTERM)
    try:
        try:
            _dispatch(arguments)
        finally:
            sys.stdout.flush()
    except TabsdataError as error:
        say(f"error: {error}")
        return MISUSED if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt as interrupt:
        say(str(interrupt) or "Interrupted.")
        return SIGNALED + signal.SIGTERM if isinstance(interrupt, Terminated) else INTERRUPTED
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        say(f"error: {error}")
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 0


def terminate(*_: object) -> NoReturn:
    raise Terminated


def _dispatch(arguments: list[str]) -> None:
    parser = _top_parser()
    leading = parser.parse_args(arguments)
    words = leading.words
    if words[:1] == ["help"]:
        words, leading.help = words[1:], True
    if leading.version:
        from importlib.metadata import version

        print(f"tdlab {version('tabsdata-lab')}")
    elif not words:
        print(parser.format_help(), end="")
    elif leading.help or asks_for_help(words):
        print(help_for(words, _PREFIX, _OPTIONS))
    else:
        invocation = parse(*find_command(words, _PREFIX), _PREFIX, _OPTIONS)
        format = invocation.options["format"] or leading.format or "table"
        if format not in FORMATS:
            raise UsageError(f"There is no format {format!r}. Choose table, csv or json.")
        _read_input(invocation)
        _run(invocation, invocation.options["lab"] or leading.lab, format)


def _top_parser() -> Parser:
    parser = Parser(
        "tdlab",
        (*_OPTIONS, flag("version", "show the version")),
        usage="tdlab [--lab LAB] [--format FORMAT] COMMAND ...",
        description=f"Pub/sub for tables.\n\n{overview()}",
        epilog="`tdlab COMMAND --help` explains a command, with examples.",
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _read_input(invocation: Invocation) -> None:
    for argument in invocation.operation.arguments:
        if argument.from_stdin and invocation.values[argument.name] == "-":
            invocation.values[argument.name] = _piped_text()
    invocation.ask_secrets(_ask)


def _ask(prompt: str) -> str:
    from getpass import getpass

    return getpass(prompt) if sys.stdin.isatty() else _piped_text().removesuffix("\n")


def _piped_text() -> str:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # Windows would read a pipe in its code page, and its tools write a byte order mark.
        sys.stdin.reconfigure(encoding="utf-8-sig")
    try:
        return sys.stdin.read()
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Save it as UTF-8.") from None


def _run(invocation: Invocation, address: str | None, format: str) -> None:
    operation = invocation.operation
    if operation.plan:
        signal.signal(signal.SIGTERM, terminate)
    check_reach(operation, address)
    if invocation.options.get("detach"):
        from tabsdata_lab.cli.detaching import start_detached

        if isinstance(locate_lab(address), str):  # its server runs the plan
            with open_lab(address, create=False) as lab:
                number = invocation.run(lab).id
        else:
            number = start_detached(invocation, address)
        print({"table": "{}", "csv": "id\n{}", "json": '{{"id": {}}}'}[format].format(number))
        return
    from tabsdata_lab.cli.output import write_result

    if not operation.needs_lab:
        write_result(invocation.run(None), format)
        return
    settings = operation.settings(**invocation.values)
    # An agent that may write may start from nothing, as `register` does.
    create = operation.creates_lab or invocation.values.get("allow_write", False)
    with open_lab(address, create=create, **settings) as lab:
        with redirect_stdout(sys.stderr):  # a file that is being registered may print
            result = invocation.run(lab)
        if isinstance(result, Serving):
            from tabsdata_lab.cli.serving import serve

            serve(lab, result)
            return
        if isinstance(result, ServingTools | Asking):
            from tabsdata_lab.cli import agents

            signal.signal(signal.SIGTERM, terminate)
            if isinstance(result, Asking):
                agents.ask(lab, result, format)
            else:
                agents.serve_tools(lab, result)
            return
        if operation.plan is None:
            write_result(result, format)
            return
        from tabsdata_lab.cli.progress import follow

        follow(result, started_here=operation.plan == "starts")
        write_result(result, format)
        require_success(result)
