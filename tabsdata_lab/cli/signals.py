"""Ending a command when the system asks."""

from __future__ import annotations

import signal
from typing import NoReturn


class Terminated(KeyboardInterrupt):
    """A request to end, which stops a plan as cleanly as Ctrl-C does."""


def heed_termination() -> None:
    def terminate(*_: object) -> NoReturn:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)
