"""Writing captured values as the statements that make them again."""

from __future__ import annotations

import ast
import builtins
import copyreg
import enum
import inspect
import keyword
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import polars as pl

from tabsdata_lab.exceptions import RegistrationError
from tabsdata_lab.execution.snapshot.constructors import (
    Construction,
    expression_node,
    own_construction,
    security_construction,
    standard_construction,
)
from tabsdata_lab.execution.snapshot.credentials import (
    is_plain_but_for_references,
    item_name,
    may_be_credential,
    names_credential,
)
from tabsdata_lab.execution.snapshot.definitions import (
    Definition,
    NoSource,
    for_each_name,
    reads_own_name,
)
from tabsdata_lab.execution.snapshot.namespaces import EXPORT, Namespace
from tabsdata_lab.execution.snapshot.origins import PACKAGE, Address, address_of, is_local_module
from tabsdata_lab.execution.snapshot.reducing import reduce_value
from tabsdata_lab.execution.snapshot.saving import Saver
from tabsdata_lab.execution.snapshot.sources import assignments_to, locate
from tabsdata_lab.execution.snapshot.statements import (
    Global,
    Statement,
    bracketed,
    import_line,
    indented,
    quoted,
    to_seal,
)
from tabsdata_lab.execution.snapshot.walk import Walk
from tabsdata_lab.resources.functions import TabsdataFunction
from tabsdata_lab.security.connections import Connection
from tabsdata_lab.security.secrets import EnvironmentSecret, HashiCorpSecret, Secret

_ALIASES = {"polars": "pl", PACKAGE: "td"}
_SECRET, _OPAQUE = "it may be a credential", "it has no readable form"
_MOST_ITEMS, _MOST_SEALED_ITEMS = 10_000, 8


class _HoldsItself(Exception):
    pass


class Script:
    """The statements that define a function's globals, in each module that it uses."""

    def __init__(self, walk: Walk, labels: dict[str, str], seals_objects: bool = False) -> None:
        self.walk, self.labels, self.seals_objects = walk, labels, seals_objects
        self.statements: dict[Global, Statement] = {}
        self.unfinished: set[Global] = set()
        self.entered: set[int] = set()
        # The global that holds an object, so that two names for one object stay so.
        self.holders: dict[int, Global] = {}

    def complete(self) -> None:
        while missing := [
            (namespace, name, value)
            for namespace in list(self.walk.namespaces.values())
            if self.is_written(namespace)
            for name, value in namespace.used.items()
            if (namespace.label, name) not in self.statements
        ]:
            for namespace, name, value in missing:
                self.define(namespace, name, value)

    def is_written(self, namespace: Namespace) -> bool:
        is_module = "__spec__" in namespace.variables and not namespace.library
        return namespace is self.walk.home or is_module

    def define(self, namespace: Namespace, name: str, value: Any) -> Statement:
        statement = Statement(namespace.label, name)
        if statement.key in self.unfinished:
            raise NoSource
        if statement.key not in self.statements:
            self.unfinished.add(statement.key)
            try:
                Writer(self, namespace, statement).assign(value)
            finally:
                self.unfinished.remove(statement.key)
            self.statements[statement.key] = statement
            if not isinstance(value, str | int | float | tuple | None) and not address_of(value):
                self.holders.setdefault(id(value), statement.key)
        return self.statements[statement.key]

    def free_name(self, namespace: Namespace, name: str) -> str:
        taken = self.statements.keys() | self.unfinished
        taken |= {(namespace.label, absent) for absent in namespace.absent}
        while name in namespace.variables or (namespace.label, name) in taken:
            name += "_"
        return name

    def holder(self, value: Any) -> Global | None:
        """The global that a function or class is defined as. One is made up if need be."""
        if id(value) in self.holders or not isinstance(value, FunctionType | type):
            return self.holders.get(id(value))
        if binding := self.walk.binding_of(value):
            return self.define(*binding, value).key if self.is_written(binding[0]) else None
        if id(value) in self.entered:
            raise NoSource
        found = locate(value, self.walk)
        if found and self.is_written(namespace := self.walk.namespace(found.variables)):
            name = self.free_name(namespace, f"_{value.__name__.strip('<>')}")
            return self.define(namespace, name, value).key
        return None


class Writer:
    """Writes one statement, and notes what that needs."""

    def __init__(self, script: Script, namespace: Namespace, statement: Statement) -> None:
        self._script, self._namespace, self._statement = script, namespace, statement
        self._walk = script.walk
        # Code that may hold the text of the polars expressions to be written.
        self.candidates: list[ast.AST] = []

    def assign(self, value: Any) -> None:
        statement, name = self._statement, self._statement.name
        if isinstance(value, TabsdataFunction) and value.original_function:
            statement.decorated, value = True, value.original_function
        address = address_of(value)
        if address and (address[0] != "builtins" or not address[1]) and "." not in address[1]:
            statement.form, statement.text = "import", import_line(address, name)
            return
        is_callable = callable(value) and not address and id(value) not in self._script.holders
        is_code = isinstance(value, FunctionType | type)
        home = self._walk.binding_of(value) if is_callable and is_code else None
        if not is_callable or home not in (None, (self._namespace, name)):
            statement.text = f"{name} = {self.expression(value, name)}"
            return
        try:
            self._define(value)
        except NoSource:
            made = self._sealed(value, name, _OPAQUE) if is_code else self.expression(value, name)
            statement.text = f"{name} = {made}"

    @contextmanager
    def _entered(self, value: object) -> Iterator[None]:
        """Guards against a value that holds itself."""
        if id(value) in self._script.entered:
            raise _HoldsItself(value)
        self._script.entered.add(id(value))
        try:
            yield
        except _HoldsItself as cycle:
            if cycle.args[0] is value:
                raise NoSource from None
            raise
        finally:
            self._script.entered.remove(id(value))

    def _define(self, value: Any) -> None:
        statement, name = self._statement, self._statement.name
        if self._script.seals_objects:
            raise NoSource
        inner = value if isinstance(value, type) else inspect.unwrap(value)
        found = locate(inner, self._walk) if isinstance(inner, FunctionType | type) else None
        if found is None:
            raise NoSource
        if found.variables is not self._namespace.variables:
            owner = self._walk.namespace(found.variables)
            if not self._script.is_written(owner):
                raise NoSource
            is_there = owner.variables.get(inner.__name__) is value
            there = inner.__name__ if is_there else f"_{inner.__name__.strip('<>')}"
            there = there if is_there else self._script.free_name(owner, there)
            key = self._script.define(owner, there, value).key
            statement.text = f"{name} = {self._global(key)}"
            return
        with self._entered(value):
            self._write_definition(value, Definition(value, found, self, self._walk.secrets))

    def _write_definition(self, value: Any, definition: Definition) -> None:
        statement, name = self._statement, self._statement.name
        if not definition.closure and definition.name in ("", name):
            statement.form = "definition" if definition.name else "value"
            statement.text = definition.text if definition.name else f"{name} = {definition.text}"
            return
        if reads_own_name(value):
            raise NoSource
        maker = f"_make_{name.lstrip('_')}"
        body = f"{definition.text}\n\nreturn {definition.name}"
        given = [f"{n}={self.expression(item, n)}" for n, item in definition.closure.items()]
        statement.text = (
            f"def {maker}({', '.join(definition.closure)}):\n"
            + indented(body if definition.name else f"return {definition.text}")
            + f"\n\n\n{name} = {bracketed(f'{maker}(', given, ')')}"
        )

    def use(self, node: ast.expr) -> None:
        namespace, names = self._namespace, ast.unparse(node).split(".")
        if names[0] not in namespace.variables and hasattr(builtins, names[0]):
            namespace.absent.add(names[0])
            return
        for name in names:
            if name == EXPORT or name not in namespace.variables:
                raise NoSource
            value = namespace.variables[name]
            if name not in namespace.used and not is_local_module(value):
                try:
                    # Tried apart first, so that a refusal leaves nothing half done.
                    Walk("", namespace.variables).digest(name, value)
                except RegistrationError:
                    raise NoSource from None
                self._walk.digest(name, value)
            self._statement.needs.append(self._script.define(namespace, name, value).key)
            if not is_local_module(value):
                return
            namespace = self._walk.namespace(vars(value))

    def expression(self, value: Any, name: str) -> str:
        """`name` is what the value goes by, which may mark it as a credential."""
        if (text := self._credential(value, name)) is not None:
            return text
        if may_be_credential(value, name):
            return self._sealed(value, name, _SECRET)
        if type(value) is str:
            return quoted(value)
        if type(value) is float and not math.isfinite(value):
            return f'{self.expression(float, "")}("{value}")'
        if type(value) in (type(None), bool, int, float, complex, bytes):
            return hex(value) if type(value) is int and value.bit_length() > 999 else repr(value)
        if address := address_of(value):
            return self.library(address)
        if isinstance(value, ModuleType):
            return self._module(self._walk.namespace(vars(value)).label)
        with suppress(NoSource):
            if key := self._script.holder(value):
                return self._global(key)
            with self._entered(value):
                text = self._composite(value, name)
            if text.count("\0") <= 4 * _MOST_SEALED_ITEMS:
                return text
        return self._sealed(value, name, _OPAQUE)

    def _credential(self, value: Any, name: str) -> str | None:
        """A reference to the store, or text that holds a known credential."""
        secrets = self._walk.secrets
        if type(value) is str:
            marked, names = secrets.marked(value)
            if secrets.masked(marked) != marked:
                return self._sealed(value, name, _SECRET)
            return quoted(marked) if names and is_plain_but_for_references(marked) else None
        if isinstance(value, Secret):
            value = secrets.reference(value)
        if type(value) in (Secret, EnvironmentSecret, HashiCorpSecret, Connection):
            fields = list(map(quoted, vars(value).values()))
            return bracketed(f"{self.expression(type(value), '')}(", fields, ")")
        construction = security_construction(value)
        return construction and self._call(construction, "")

    def _composite(self, value: Any, name: str) -> str:
        kind = type(value)
        is_long = kind in (dict, list, tuple, set, frozenset) and len(value) > _MOST_ITEMS
        if is_long or self._script.seals_objects:
            raise NoSource
        if kind is dict:
            pairs = [
                f"{self._key(key, name)}: {self.expression(item, item_name(name, key))}"
                for key, item in value.items()
            ]
            return bracketed("{", pairs, "}")
        if kind in (list, tuple):
            # As in ("Authorization", "...").
            names = [name, item_name(name, value[0])] if len(value) == 2 else [name] * len(value)
            items = list(map(self.expression, value, names))
            if kind is tuple and len(items) == 1:
                return f"({items[0]},)"
            return bracketed("[", items, "]") if kind is list else bracketed("(", items, ")")
        if kind in (set, frozenset):
            text = bracketed("{", sorted(self.expression(item, name) for item in value), "}")
            if value and kind is set:
                return text
            return f"{self.expression(kind, '')}({text if value else ''})"
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return f"{self.expression(kind, '')}[{quoted(value.name)}]"
        if isinstance(value, pl.Expr):
            return self._polars(value)
        if construction := standard_construction(value):
            return self._call(construction, name)
        return self._instance(value, name)

    def _key(self, key: object, name: str) -> str:
        is_field = isinstance(key, str) and key.replace("_", "").replace("-", "").isalpha()
        # The field "password" is no secret, but the keys of TOKENS may be.
        if isinstance(key, str) and is_field and len(key) < 20 and not names_credential(name):
            return quoted(key)
        return self.expression(key, name)

    def _instance(self, value: Any, name: str) -> str:
        kind = type(value)
        address = address_of(kind)
        is_library = address and address[0].partition(".")[0] != PACKAGE
        if (
            is_library
            or isinstance(value, TabsdataFunction | type)
            or hasattr(kind, "__setstate__")
        ):
            raise NoSource
        if names_credential(kind.__name__):
            return self._sealed(value, name, _SECRET)
        reduction: list[Any] = [*reduce_value(value), None]
        make, arguments, state, *rest = reduction
        is_ordinary = make is copyreg.__newobj__ and len(arguments) == 1  # type: ignore[attr-defined]
        if not is_ordinary or any(rest) or not isinstance(state, dict | None):
            raise NoSource
        state = state or {}
        if construction := own_construction(value, state, self._walk.secrets):
            return self._call(construction, name)
        items = [self.expression(kind, ""), *self._keywords(state, name)]
        return bracketed(f"{EXPORT}.instance(", items, ")")

    def _call(self, construction: Construction, name: str) -> str:
        make, args, kwargs = construction
        names = [name] * len(args)
        if isinstance(make, type) and isinstance(make.__init__, FunctionType):  # type: ignore[misc]
            code = make.__init__.__code__  # type: ignore[misc]
            parameters = code.co_varnames[1 : code.co_argcount]
            names[: len(parameters)] = [item_name(name, parameter) for parameter in parameters]
        items = [*map(self.expression, args, names), *self._keywords(kwargs or {}, name)]
        return bracketed(f"{self.expression(make, '')}(", items, ")")

    def _keywords(self, values: dict[str, Any], name: str) -> list[str]:
        if not all(str(key).isidentifier() and not keyword.iskeyword(key) for key in values):
            raise NoSource
        return [f"{key}={self.expression(v, item_name(name, key))}" for key, v in values.items()]

    def _polars(self, expression: pl.Expr) -> str:
        variables = self._namespace.variables
        candidates = [*self.candidates]
        mentioned = [n.id for c in candidates for n in ast.walk(c) if isinstance(n, ast.Name)]
        for name in dict.fromkeys((self._statement.name, *mentioned)):
            candidates += assignments_to(name, variables)
        node = expression_node(expression, candidates, variables)
        if node is None or self._walk.secrets.shown(ast.unparse(node)) != ast.unparse(node):
            raise NoSource
        for_each_name(node, self.use, set())
        return ast.unparse(node)

    def library(self, address: Address) -> str:
        module, dotted = address
        variables = self._namespace.variables
        if module == "builtins" and dotted and dotted.partition(".")[0] not in variables:
            self._namespace.absent.add(dotted.partition(".")[0])
            return dotted
        alias = _ALIASES.get(module, module.rpartition(".")[2])
        while variables.get(alias, sys.modules[module]) is not sys.modules[module]:
            alias = f"_{alias}"
        key = self._script.define(self._namespace, alias, sys.modules[module]).key
        return ".".join(filter(None, (self._global(key), dotted)))

    def _module(self, label: str) -> str:
        return f"{EXPORT}.module({quoted(label)})"

    def _global(self, key: Global) -> str:
        self._statement.needs.append(key)
        module, name = key
        return name if module == self._namespace.label else f"{self._module(module)}.{name}"

    def _sealed(self, value: object, name: str, reason: str) -> str:
        def outside(part: Any) -> tuple[str, ...] | None:
            """Definitions that the module has in clear are referred to, and not copied."""
            if isinstance(part, ModuleType) and is_local_module(part):
                part = self._walk.namespace(vars(part))
            if isinstance(part, Namespace):
                return (part.label,) if self._script.is_written(part) else None
            if part is not value and isinstance(part, FunctionType | type):
                with suppress(NoSource):
                    is_known = id(part) in self._script.holders or self._walk.binding_of(part)
                    if is_known and (key := self._script.holder(part)):
                        self._statement.needs.append(key)
                        return key
            return None

        saved = Saver(self._walk, self._script.labels, outside).saved(value)
        return to_seal(name or type(value).__name__, reason, saved)
