"""Results and errors as HTTP responses."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from tabsdata_lab import exceptions
from tabsdata_lab.client import wire
from tabsdata_lab.exceptions import ServerError, TabsdataError
from tabsdata_lab.operations.encoding import to_json
from tabsdata_lab.query.batches import message

JSON = "application/json"
HELD_BYTES = 256 << 10

STATUSES: dict[type[TabsdataError], int] = {
    exceptions.Unauthorized: 401,
    exceptions.Forbidden: 403,
    exceptions.NotFound: 404,
    exceptions.Conflict: 409,
    exceptions.InvalidCall: 422,
    exceptions.StorageError: 500,
    exceptions.ServerError: 500,
}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

_log = logging.getLogger("tabsdata_lab.server")


def success(result: Any, accept: str) -> Response:
    """Our own clients get exact values and Arrow, and any other gets JSON. It blocks."""
    if wire.MEDIA_TYPE in accept:
        kind, pieces = wire.MEDIA_TYPE, _ending_in_error(wire.answer(result))
    else:
        # A fault part of the way through ends the connection, which every client reports.
        kind, pieces = JSON, (text.encode(errors="replace") for text in to_json(result))
    chunks = _gathered(pieces)
    first = next(chunks)
    if len(first) < HELD_BYTES:
        return Response(first, headers=_HEADERS, media_type=kind)
    return StreamingResponse(_after(first, chunks), headers=_HEADERS, media_type=kind)


def refusal(error: BaseException, status: int | None = None) -> Response:
    told = _told(error)
    status = status or next((n for kind, n in STATUSES.items() if isinstance(told, kind)), 400)
    headers = _HEADERS | ({"WWW-Authenticate": "Bearer"} if status == 401 else {})
    return Response(wire.error_text(told), status, headers, JSON)


def _told(error: BaseException) -> TabsdataError:
    if isinstance(error, TabsdataError):
        return error
    _log.error("A call met a fault.", exc_info=error)
    return ServerError("The server met a fault of its own. Its log tells an admin what it was.")


def _ending_in_error(pieces: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from pieces
    except GeneratorExit:
        raise
    except BaseException as error:  # A panic of polars is no Exception.
        yield message(wire.ERROR, wire.error_text(_told(error)))


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Chunks of at least HELD_BYTES, and then the rest, since each one costs a change of thread."""
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= HELD_BYTES:
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)


def _after(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    yield first
    yield from rest
