"""Calling a decorated function outside a lab, as a unit test does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def call_directly(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return body(*args, **kwargs)
