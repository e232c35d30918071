"""The call that would make a value again, and whether two values are the same."""

from __future__ import annotations

import ast
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import logging
import pathlib
import random
import re
import sys
import typing
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import polars as pl

from tabsdata_lab.connectors.plugin import Plugin
from tabsdata_lab.functions.origins import address_of, is_local, is_ours
from tabsdata_lab.functions.secret_extraction import SecretExtractor
from tabsdata_lab.functions.sources import closure_of, locate_function, methods_of
from tabsdata_lab.functions.values import PROTOCOL
from tabsdata_lab.security.connections import Credentials, Endpoint
from tabsdata_lab.security.redaction import is_distinctive
from tabsdata_lab.security.secrets import InlineSecret, Secret

_CACHED_FUNCTION = type(functools.cache(len))
_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_PLUGIN_BOOKKEEPING = ("_arguments", "_context", "_first_values", "_staged_so_far")


class Construction(NamedTuple):
    """A call. What it calls may be the result of another."""

    make: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


def standard_construction(value: Any) -> Construction | None:
    kind = type(value)
    if kind is datetime.date:
        return Construction(kind, (value.year, value.month, value.day))
    if kind in (datetime.datetime, datetime.time):
        day = (value.year, value.month, value.day) if kind is datetime.datetime else ()
        clock = (value.hour, value.minute, value.second)
        return Construction(kind, day + clock, _given(value, "microsecond", "tzinfo", "fold"))
    if kind is datetime.timedelta:
        return Construction(kind, (), _given(value, "days", "seconds", "microseconds"))
    if kind is datetime.timezone:
        return Construction(kind, value.__getinitargs__())
    if kind is zoneinfo.ZoneInfo and value.key:
        return Construction(kind, (value.key,))
    if kind is decimal.Decimal:
        return Construction(kind, (str(value),))
    if isinstance(value, pathlib.Path):
        return Construction(pathlib.Path, (value.as_posix(),))
    if kind is re.Pattern:
        flags = value.flags & ~re.UNICODE.value
        return Construction(re.compile, (value.pattern, flags) if flags else (value.pattern,))
    if kind is range:
        return Construction(range, (value.start, value.stop, value.step))
    if kind is logging.Logger:
        return Construction(logging.getLogger, (value.name,))
    if kind is functools.partial:
        return Construction(kind, (value.func, *value.args), value.keywords)
    if kind is pl.Schema:
        return Construction(kind, (dict(value),))
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return Construction(kind, (), dict(zip(kind._fields, value, strict=True)))
    if isinstance(value, pl.DataType):
        return _dtype_construction(value)
    return special_construction(value)


def special_construction(value: Any) -> Construction | None:
    """For what the standard pickle refuses, or would save by its name or as a copy."""
    kind = type(value)
    if kind is _CACHED_FUNCTION:
        options = value.cache_parameters()
        cache = Construction(functools.lru_cache, (options["maxsize"], options["typed"]))
        return Construction(cache, (value.__wrapped__,))
    if kind in (staticmethod, classmethod):
        return Construction(kind, (value.__func__,))
    if kind is property:
        return Construction(kind, (value.fget, value.fset, value.fdel))
    if kind is MethodType and isinstance(value.__func__, FunctionType):
        if getattr(value.__self__, value.__name__, None) == value:
            return Construction(getattr, (value.__self__, value.__name__))
        return Construction(kind, (value.__func__, value.__self__))
    if kind is MappingProxyType:
        return Construction(kind, (dict(value),))
    if kind in _VIEWS:
        return Construction(Construction(getattr, (dict(value.mapping), _VIEWS[kind])))
    if kind is random.SystemRandom:
        return Construction(kind)
    if kind is typing.NewType:
        return Construction(kind, (value.__name__, value.__supertype__))
    if kind is typing.TypeVar and not address_of(value):
        options = _given(value, "__bound__", "__covariant__", "__contravariant__")
        keywords = {name.strip("_"): item for name, item in options.items()}
        return Construction(kind, (value.__name__, *value.__constraints__), keywords)
    if kind is typing.ParamSpec:
        return Construction(kind, (value.__name__,))
    if value is sys.stdout or value is sys.stderr:
        return Construction(getattr, (sys, "stdout" if value is sys.stdout else "stderr"))
    if function := _module_function_of(value):
        return Construction(getattr, (function, "__self__"))
    return None


def _module_function_of(generator: Any) -> Any:
    """`random.random` or `np.random.random`, if it draws on this generator."""
    for module in (random, sys.modules.get("numpy.random")):
        if module and generator is getattr(module.random, "__self__", module):
            return module.random
    return None


def is_copied_generator(value: Any) -> bool:
    """Whether it is a random generator that every run would load in the same state."""
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence)
    if not isinstance(value, kinds):
        return False
    return not isinstance(value, random.SystemRandom) and not _module_function_of(value)


def class_construction(cls: Any) -> Construction | None:
    """For a class that a call made, and not a class statement."""
    if cls.__bases__ == (tuple,) and hasattr(cls, "_fields"):
        defaults = {"defaults": list(cls._field_defaults.values())} if cls._field_defaults else {}
        return Construction(collections.namedtuple, (cls.__name__, cls._fields), defaults)
    if isinstance(cls, enum.EnumType) and len(cls.__bases__) == 1 and address_of(cls.__base__):
        members = {name: member.value for name, member in cls.__members__.items()}  # type: ignore[var-annotated]
        is_bare = not any(is_local(method.__globals__) for method in methods_of(cls))
        return Construction(cls.__base__, (cls.__name__, members)) if is_bare else None
    if typing.is_typeddict(cls) and not (cls.__required_keys__ and cls.__optional_keys__):
        return Construction(
            typing.TypedDict, (cls.__name__, cls.__annotations__), {"total": cls.__total__}
        )
    if type(cls) is type and not dataclasses.is_dataclass(cls):
        skipped = ("__module__", "__dict__", "__weakref__", "__slotnames__", "__firstlineno__")
        members = {name: item for name, item in vars(cls).items() if name not in skipped}
        return Construction(type, (cls.__name__, cls.__bases__, members))
    return None


def _given(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names if getattr(value, name)}


def _dtype_construction(dtype: pl.DataType) -> Construction | None:
    if isinstance(dtype, pl.Struct):
        return Construction(pl.Struct, (dtype.to_schema(),))
    if isinstance(dtype, pl.Enum):
        return Construction(pl.Enum, (dtype.categories.to_list(),))
    if isinstance(dtype, pl.Datetime | pl.Duration | pl.Decimal | pl.List) or not vars(dtype):
        return Construction(type(dtype), (), dict(vars(dtype)))
    return None


def security_construction(value: Any) -> Construction | None:
    is_known = isinstance(value, Credentials | Endpoint) and is_ours(type(value))
    return Construction(type(value), value._arguments()) if is_known else None


def reduced(value: Any) -> Any:
    """As `__reduce_ex__`, less what a plugin holds only for the engine."""
    reduction = value.__reduce_ex__(PROTOCOL)
    if isinstance(value, Plugin) and len(reduction) > 2 and isinstance(reduction[2], dict):
        state = {
            name: item for name, item in reduction[2].items() if name not in _PLUGIN_BOOKKEEPING
        }
        # Merely looking at a source's initial_values stores this default.
        if type(state.get("initial_values")) is dict and not state["initial_values"]:
            del state["initial_values"]
        return (*reduction[:2], state, *reduction[3:])
    return reduction


def own_construction(
    value: Any, state: dict[str, Any], secrets: SecretExtractor
) -> Construction | None:
    """A call of its class that is known to give an instance with these attributes.

    The user's constructors are never run to find out, since they may connect somewhere.
    """
    kind = type(value)
    parameters = inspect.signature(kind.__init__).parameters
    # An append that was asked for differs from the default one, which stops at a repeat.
    is_built_in = is_ours(kind) and isinstance(value, Plugin)
    chosen = value._named_arguments().keys() & {"if_table_exists"} if is_built_in else ()
    changed = {
        name: item
        for name, item in state.items()
        if name in parameters and (name in chosen or item is not parameters[name].default)
    }
    by_attributes = Construction(kind, (), changed)
    as_written = [Construction(kind, *value._arguments)] if isinstance(value, Plugin) else []
    if is_ours(kind):
        choices = [*(_referring(c, secrets) for c in as_written), *as_written, by_attributes]
        usable = (c for c in choices if not _spells_out(c[1:], secrets))
        return next((c for c in usable if _gives(c, value, secrets)), None)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        is_generated = kind.__init__.__code__.co_filename == "<string>"
        return by_attributes if is_generated and list(state) == list(parameters)[1:] else None
    for construction in as_written if _only_assigns(kind) else ():
        with suppress(TypeError):
            bound = inspect.signature(kind.__init__).bind(
                value, *construction.args, **construction.kwargs or {}
            )
            bound.apply_defaults()
            given = {
                n: a for n, a in list(bound.arguments.items())[1:] if not _is_rest(n, a, bound)
            }
            if given.keys() == state.keys() and all(given[name] is state[name] for name in state):
                return construction
    return None


def _only_assigns(kind: type) -> bool:
    """Whether the user's constructors can be left to run again in every run."""
    for owner in kind.__mro__:
        for method in filter(None, map(vars(owner).get, ("__new__", "__init__"))):
            if address_of(owner):
                continue
            if not (isinstance(method, FunctionType) and (found := locate_function(method))):
                return False
            nodes = list(ast.walk(found.node))
            callees = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
            if callees - {"super", "super().__init__"} or any(
                isinstance(n, ast.Global) for n in nodes
            ):
                return False
    return True


def _is_rest(name: str, argument: Any, bound: inspect.BoundArguments) -> bool:
    """An empty `*args` or `**kwargs`."""
    parameter = bound.signature.parameters[name]
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and not argument


def _referring(construction: Construction, secrets: SecretExtractor) -> Construction:
    """With a reference for each argument that the constructor made a secret of."""

    def changed(value: Any) -> Any:
        if type(value) is dict:
            return {key: changed(item) for key, item in value.items()}
        return (type(value) is str and secrets.inline(value)) or value

    make, args, kwargs = construction
    return Construction(make, tuple(map(changed, args)), changed(kwargs))


def _spells_out(value: Any, secrets: SecretExtractor) -> bool:
    """Whether it has a secret that was moved, which a new value in the store would not reach."""
    if type(value) is str:
        with secrets.closed():
            marked = secrets.marked(value)[0]
        return any(is_distinctive(moved) and moved in marked for moved in secrets.moved.values())
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return any(_spells_out(item, secrets) for item in items)


def _gives(construction: Construction, value: object, secrets: SecretExtractor) -> bool:
    try:
        made = construction.make(*construction.args, **construction.kwargs or {})
        return is_same(made, value, secrets)
    except Exception:
        return False


def is_same(
    made: Any,
    value: Any,
    secrets: SecretExtractor,
    is_ignored: Callable[[str], bool] = lambda text: False,
) -> bool:
    """Whether what was made again has the state of the original. The user's classes go by name."""
    seen: dict[tuple[int, int], object] = {}

    def same(one: Any, other: Any) -> bool:
        if one is other or (id(one), id(other)) in seen:
            return True
        seen[id(one), id(other)] = one, other
        if isinstance(one, Secret) and isinstance(other, Secret):
            one, other = secrets.reference(one), secrets.reference(other)
        kind = type(one)
        if kind.__name__ != type(other).__name__:
            return False
        if kind is str:
            return is_ignored(one) or secrets.marked(one)[0] == secrets.marked(other)[0]
        if kind in (bool, int, float, complex, bytes):
            return bool(one == other or repr(one) == repr(other))
        if kind in (set, frozenset):
            return bool(one == other) or sorted(map(repr, one)) == sorted(map(repr, other))
        if kind in (list, tuple, dict):
            items = (list(each.items() if kind is dict else each) for each in (one, other))
            return len(one) == len(other) and all(map(same, *items))
        if isinstance(one, type | ModuleType):
            return bool(one.__name__ == other.__name__)
        if kind is FunctionType and address_of(one) != address_of(other):
            return False
        return same(_state(one), _state(other))

    return same(made, value)


def _state(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return value.__code__.co_name, closure_of(value), value.__defaults__, vars(value)
    if construction := special_construction(value):
        return tuple(construction), getattr(value, "__dict__", None)
    try:
        reduction = reduced(value)
    except Exception:
        return None  # a lock, for example, of which any new one will do
    if isinstance(reduction, str):
        return reduction, getattr(value, "__dict__", None)
    make, arguments, state, *contents = (*reduction, None, None, None)[:5]
    state = sorted(state.items(), key=lambda item: str(item[0])) if type(state) is dict else state
    return make, arguments, state, [list(items or ()) for items in contents]


def name_secrets(value: Any, secrets: SecretExtractor, depth: int = 0) -> None:
    """Extract those in one of our objects, under the labels that it gave them."""
    if type(value) is InlineSecret:
        secrets.reference(value)
    elif type(value) is str:
        secrets.marked(value)
    elif type(value) in (list, tuple, dict) and depth < 20:
        for item in value.values() if type(value) is dict else value:
            name_secrets(item, secrets, depth + 1)
    elif is_ours(type(value)) and not callable(value):
        _, arguments, state, _ = _state(value) or (None,) * 4
        name_secrets([arguments, state], secrets, depth + 1)
