"""What runs in a Dask worker: a slot that waits for one run, and drives it in a subprocess."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from distributed import get_worker

from tabsdata_lab.execution.executors.dask.meeting import EXCHANGE, HOLD_SECONDS, TOPIC, Handshake
from tabsdata_lab.execution.executors.dask.sites import site_for
from tabsdata_lab.execution.executors.local import shared_executor
from tabsdata_lab.execution.executors.remote.line import Line, Refused
from tabsdata_lab.execution.executors.remote.runner import Runner

_ROUTINE_SECONDS = 0.25  # between letters that hold only output and progress

_slots: dict[str, tuple[Line, asyncio.Event]] = {}


def serve(coordinator: str, lease: int, reuse: bool) -> None:
    worker: Any = get_worker()
    key, handshake, urgent = worker.get_current_task(), Handshake(), asyncio.Event()
    line = Line(handshake.secret_with(coordinator), "runner")
    line.on_urgent = partial(worker.loop.add_callback, urgent.set)
    home = Path(worker.local_directory, "tabsdata-lab")  # Dask removes it, even after a crash
    home.mkdir(mode=0o700, exist_ok=True)
    runner = Runner(line, shared_executor(reuse=reuse), partial(site_for, home), home)

    def is_abandoned() -> bool:
        # Dask cancels the tasks of a client that has gone, but cannot stop their threads.
        return bool(worker.state.tasks[key].state == "cancelled")

    worker.handlers[EXCHANGE] = _exchange
    _slots[handshake.public] = line, urgent
    try:
        worker.log_event(TOPIC, {"key": key, "worker": worker.address, "public": handshake.public})
        runner.run(lease, is_abandoned)
    finally:
        del _slots[handshake.public]


async def _exchange(slot: str, letter: bytes) -> bytes | None:
    if slot not in _slots:
        return None
    line, urgent = _slots[slot]
    with suppress(Refused):
        line.read(bytes(letter))
    for _ in range(round(HOLD_SECONDS / _ROUTINE_SECONDS)):
        urgent.clear()
        if not (line.is_urgent and line.backlog):
            with suppress(TimeoutError):
                await asyncio.wait_for(urgent.wait(), _ROUTINE_SECONDS)
        if line.backlog:
            break
    return line.letter()
