"""What a function's parameters say about its inputs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from tabsdata_lab.exceptions import DecoratorConfigurationError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ADMITS_NONE = re.compile(r"\b(None|NoneType|Optional|TableFrameSpec)\b")


def table_parameters(body: Callable[..., Any]) -> list[Parameter]:
    """The parameters that name tables: a default other than None marks an ordinary option."""
    if not callable(body):
        raise DecoratorConfigurationError(f"A function was expected, not {type(body).__name__}.")
    return [
        parameter
        for parameter in inspect.signature(body).parameters.values()
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        and (parameter.default is Parameter.empty or parameter.default is None)
    ]


def inferred_inputs(body: Callable[..., Any]) -> list[str]:
    return [parameter.name for parameter in table_parameters(body)]


def receiving_parameters(body: Callable[..., Any], inputs: list[str]) -> list[Parameter]:
    """The parameter that receives each input. Raises TypeError if they cannot all be passed."""
    if inputs == inferred_inputs(body):
        return table_parameters(body)
    signature = inspect.signature(body)
    signature.bind(*inputs)
    parameters = list(signature.parameters.values())
    named = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    rest = [parameter for parameter in parameters if parameter.kind is Parameter.VAR_POSITIONAL]
    return (named + rest * len(inputs))[: len(inputs)]


def keyword_for(body: Callable[..., Any], parameters: list[Parameter]) -> list[str | None]:
    """For each input, the keyword to pass it by, or None where its position is right."""
    declared = list(inspect.signature(body).parameters.values())
    return [
        None
        if parameter.kind is Parameter.VAR_POSITIONAL
        or (parameter.kind in _POSITIONAL and declared[position] == parameter)
        else parameter.name
        for position, parameter in enumerate(parameters)
    ]


def admits_none(parameter: Parameter) -> bool:
    # Annotations may be strings that cannot be evaluated, so their text is read.
    return parameter.default is None or bool(_ADMITS_NONE.search(str(parameter.annotation)))
