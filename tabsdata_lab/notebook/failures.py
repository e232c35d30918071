"""Showing a magic's failure as the user's own lines."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

from tabsdata_lab.exceptions import TabsdataError

_PACKAGE = Path(__file__).parents[1]
# How a message that is for every interface points to a listing.
_LISTING = re.compile(r"`(functions|tables|plans|tags)`(?= lists| shows)")


class InvalidSyntax(TabsdataError):
    """A magic's line or cell is not Python. IPython would show a SyntaxError under our frames."""

    @classmethod
    def of(cls, error: SyntaxError) -> InvalidSyntax:
        place = traceback.format_exception_only(error)[1:-1]
        file = f" of {error.filename}" if Path(error.filename or "").is_file() else ""
        message = f"{type(error).__name__} in line {error.lineno}{file}: {error.msg}"
        return cls("".join([f"{message}\n", *place]).rstrip())


@contextmanager
def reporting(shell: Any) -> Iterator[None]:
    """Errors keep their types, and IPython is told how to show them."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _show_as(interrupt, [f"\x1b[31mKeyboardInterrupt\x1b[39m: {str(interrupt) or 'Stopped.'}"])
        raise
    except SyntaxError as error:
        raise InvalidSyntax.of(error) from None
    except Exception as error:
        if isinstance(error, TabsdataError):
            _show_as(error, [_LISTING.sub(_as_magic, line) for line in error._render_traceback_()])
        # One that never passed through the user's code is a fault of ours, and keeps its frames.
        elif frames := _users_frames(error, shell):
            render = shell.InteractiveTB.structured_traceback
            _show_as(error, render(type(error), error, frames, tb_offset=0))
        raise


def _as_magic(listing: re.Match[str]) -> str:
    return "%td_tag" if listing[1] == "tags" else f"%td_{listing[1]}"


def _show_as(error: BaseException, lines: list[str]) -> None:
    vars(error)["_render_traceback_"] = lines.copy


def _users_frames(error: Exception, shell: Any) -> TracebackType | None:
    """The frames from the user's first one on, without ours."""
    kept: list[TracebackType] = []
    step = error.__traceback__
    while step is not None:
        frame = step.tb_frame
        begun = kept or frame.f_globals is shell.user_global_ns
        if begun and not Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
            kept.append(step)
        step = step.tb_next
    chain = None
    for step in reversed(kept):
        chain = TracebackType(chain, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return chain
