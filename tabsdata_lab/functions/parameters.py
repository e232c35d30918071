"""A declared function's parameters, with only those defaults that may be stored in clear."""

from __future__ import annotations

import ast
from dataclasses import replace
from decimal import Decimal
from types import FunctionType
from typing import Any

from tabsdata_lab.exceptions import RegistrationError
from tabsdata_lab.functions.definitions import unwrapped
from tabsdata_lab.functions.secret_extraction import (
    SecretExtractor,
    is_named_credential,
    may_be_credential,
)
from tabsdata_lab.functions.sources import locate_function
from tabsdata_lab.model.functions import TabsdataFunction
from tabsdata_lab.model.parameters import Param, body_defaults, digest_of

_MAY_BE_SECRET = ("str", "int", "float", "Decimal")


def declared_params(function: TabsdataFunction, secrets: SecretExtractor) -> tuple[Param, ...]:
    body = function.original_function
    spelled_out, params = _spelled_out(body), []
    for name, default in ((body_defaults(body) if body else {}) | function.params).items():
        param = Param.of(name, default)
        text = param.default or ""
        is_secret = is_named_credential(name, default) or secrets.shown(text) != text
        if function.sql is not None:
            # A server declares a query again from its spec, so none can be left out.
            if is_secret:
                raise RegistrationError(
                    f"The default of {name} looks like a credential, and {function.name} would "
                    "store it in clear, as it does its query. Use a Python function with td.Secret."
                )
        elif is_secret:
            param = replace(param, default=None)
        elif param.type in _MAY_BE_SECRET and (
            may_be_credential(default, name) if name in function.params else name not in spelled_out
        ):
            param = replace(param, default=None, fingerprint=digest_of(text))
        params.append(param)
    return tuple(params)


def _spelled_out(body: Any) -> set[str]:
    """The arguments whose defaults can be read in its source. The others are captured values."""
    inner = unwrapped(body)
    if not (isinstance(inner, FunctionType) and (found := locate_function(inner))):
        return set()
    arguments, defaults = found.node.args, body_defaults(inner)  # type: ignore[union-attr]
    written = [
        *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]

    def shows(node: ast.expr, value: object) -> bool:
        match node:
            case ast.Constant(literal):
                return literal == value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number == value
            case ast.Call(maker, [ast.Constant()]):
                return type(value) is Decimal and found.value_of(maker) is Decimal
        return False

    return {it.arg for it, node in written if node and shows(node, defaults.get(it.arg))}
