"""Writing text that a terminal will show, and never obey."""

from __future__ import annotations

import json
import re
import sys

# Control characters, and the marks that reverse the direction of what follows.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"
_IN_TEXT, _IN_LINE = re.compile(f"[{_UNSAFE}]"), re.compile(f"[\t\n{_UNSAFE}]")


def printable(text: str) -> str:
    """Control characters become JSON's escapes, so JSON stays valid. Tabs and newlines stay."""
    return text if text.replace("\n", "").isprintable() else _IN_TEXT.sub(_escaped, text)


def one_line(text: str) -> str:
    return text if text.isprintable() else _IN_LINE.sub(_escaped, text)


def _escaped(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
