"""Writing one global, with the values in it, as the statement that makes it again."""

from __future__ import annotations

import ast
import builtins
import copyreg
import enum
import functools
import keyword
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import polars as pl

from tabsdata_lab.functions import values
from tabsdata_lab.functions.constructors import (
    Construction,
    class_construction,
    name_secrets,
    own_construction,
    reduced,
    security_construction,
    standard_construction,
)
from tabsdata_lab.functions.decompiler import Source
from tabsdata_lab.functions.definitions import (
    Cycle,
    Definition,
    NoSource,
    is_made_by,
    other_decorators,
    unwrapped,
    virtual_subclasses,
)
from tabsdata_lab.functions.expressions import (
    SourceFinder,
    holds_users_code,
    literal_names,
    placeless,
)
from tabsdata_lab.functions.origins import (
    PACKAGE,
    Address,
    address_of,
    is_local,
    is_local_module,
    is_ours,
    is_third_party,
)
from tabsdata_lab.functions.recipe import (
    EXPORT,
    VALUE_CALL,
    Global,
    Statement,
    Value,
    bracketed,
    digest_of,
    indented,
    quoted,
)
from tabsdata_lab.functions.script import (
    CONTAINERS,
    MOST_ITEMS,
    SCALARS,
    WHOLE,
    Namespace,
    Script,
    ValuePickler,
    unsavable_kind,
)
from tabsdata_lab.functions.secret_extraction import (
    is_ordinary,
    is_plain_but_for_references,
    item_name,
    may_be_credential,
    names_credential,
)
from tabsdata_lab.functions.sources import (
    Located,
    closure_of,
    global_names,
    imported_local_modules,
    statements_naming,
    texts_of,
    usage_of,
)
from tabsdata_lab.model.functions import TabsdataFunction
from tabsdata_lab.security.connections import Connection
from tabsdata_lab.security.secrets import EnvironmentSecret, HashiCorpSecret, Secret
from tabsdata_lab.storage.folder import Lease
from tabsdata_lab.tableframe.expressions import Expr
from tabsdata_lab.tableframe.frame import TableFrame

SECRET, OPAQUE = "it may be a credential", "it has no readable form"

_ALIASES = {"polars": "pl", PACKAGE: "td"}
_MOST_CHARACTERS, _MOST_LEVELS = 1 << 18, 40  # of what is written as source
_MOST_SEALED_ITEMS = 8
_NAMING = ("col", "alias", "over")  # polars' calls whose arguments are the names of columns


class Writer:
    """Writes one statement, and notes the globals that it needs."""

    def __init__(self, script: Script, namespace: Namespace, statement: Statement) -> None:
        self._script, self._namespace, self._statement = script, namespace, statement
        self._secrets = script.secrets
        self._own: Any = self  # the value that the statement assigns, if it does
        # Code that may hold the text of the polars expressions to be written.
        self.candidates: Callable[[], Iterable[ast.AST]] = list
        self._finder = SourceFinder(self._candidates, namespace.variables)

    def assign(self, value: Any) -> None:
        script, statement, name = self._script, self._statement, self._statement.name
        if isinstance(value, TabsdataFunction) and value.original_function:
            statement.decorated, value = True, value.original_function
        address = address_of(value)
        if address and (address[0] != "builtins" or not address[1]) and "." not in address[1]:
            module, member = address
            rename = "" if name == (member or module) else f" as {name}"
            statement.form = "import"
            statement.text = f"from {module} import {member}" if member else f"import {module}"
            statement.text += rename
            return
        if is_local_module(value):
            statement.text = f"{name} = {self._module(script.module(value).label)}"
            return
        is_code = not address and isinstance(value, FunctionType | type)
        shared = script.shared.get(id(value))
        place = shared.place if shared else None
        home = (
            script.binding_of(value)
            if is_code
            else place and (script.namespace(place[0]), place[1])
        )
        if address or id(value) in script.holders or home not in (None, (self._namespace, name)):
            statement.text = f"{name} = {self.expression(value, name)}"
            return
        self._own = value
        if is_code or (callable(value) and unwrapped(value) is not value):
            with self._entered(value):
                if self._define(value):
                    return
        statement.text = f"{name} = {self.expression(value, name, is_own=True)}"

    # Functions and classes

    def _define(self, value: Any) -> bool:
        """False for a wrapper that is to be written as any other object."""
        script, statement, name = self._script, self._statement, self._statement.name
        inner, found = unwrapped(value), script.locate(unwrapped(value))
        is_decorated = bool(
            found
            and inner is not value
            and is_made_by(value, inner, other_decorators(found), found, self._secrets)
        )
        if not is_decorated and not isinstance(value, FunctionType | type):
            return False
        found = found if is_decorated else script.locate(value)
        if found and found.variables is not self._namespace.variables:
            owner = script.namespace(found.variables)
            there = inner.__name__ if is_decorated else getattr(found.node, "name", "lambda")
            if owner.variables.get(there) is not value:
                there = script.free_name(owner, f"_{there}", value)
            del script.entered[id(value)]
            statement.text = f"{name} = {self._global(script.define(owner, there, value).key)}"
            return True
        if found:
            definition = Definition(value, found, self, self._secrets)
            changes = {} if is_decorated else _changes(value, found)
            self._write_definition(value, definition, changes)
            script.definitions.append((statement, value, found, definition))
            statement.file, statement.private = found.file, definition.is_private
        else:
            statement.text = f"{name} = {self._without_definition(value)}"
        if isinstance(value, type):
            for number, other in enumerate(virtual_subclasses(value)):
                self._later(f"register{number}", "register({})", other)
        elif not is_decorated and not _is_single_dispatch(value):
            inherited = getattr(vars(value).get("__wrapped__"), "__dict__", {})
            for attribute, item in vars(value).items():
                if attribute != "__wrapped__" and inherited.get(attribute, self) is not item:
                    self.postpone(value, attribute, item)
        return True

    def _write_definition(
        self, value: Any, definition: Definition, changes: dict[str, Any]
    ) -> None:
        script, statement, name = self._script, self._statement, self._statement.name
        for function, node in definition.functions:
            script.read_body(function, node, statement)
        text, inner, statement.numbers = definition.text, definition.name, definition.numbers
        if not definition.closure and inner in ("", name) and not changes:
            statement.form = "definition" if inner else "value"
            statement.text = text if inner else f"{name} = {text}"
            return
        usages = (usage_of(node, function.__code__) for function, node in definition.functions)
        if any(inner in usage.globals for usage in usages):
            # Its body means the global of that name, which a local one would hide.
            text = re.sub(rf"\b(def|class)(\s+){inner}\b", rf"\1\2{inner}_", text, count=1)
            text = re.sub(rf"^{inner}\.", f"{inner}_.", text, flags=re.MULTILINE)
            inner, changes = f"{inner}_", changes | {"__name__": value.__name__}
        if isinstance(value, type) and "<locals>" not in value.__qualname__:
            changes["__qualname__"] = value.__qualname__
        maker = f"_make_{name.lstrip('_')}"
        body = f"{text}\n\nreturn {inner}" if inner else f"return {text}"
        given = [f"{n}={self._enclosed(value, n, item)}" for n, item in definition.closure.items()]
        made = self._filled(bracketed(f"{maker}(", given, ")"), changes)
        statement.numbers = statement.numbers[:1] + statement.numbers
        statement.text = (
            f"def {maker}({', '.join(definition.closure)}):\n{indented(body)}\n\n\n{name} = {made}"
        )

    def _enclosed(self, function: Any, name: str, value: Any) -> str:
        """A variable of the function around this one."""
        self._script.trail.append(name)
        self._secrets.consider(name, value)
        try:
            if is_local_module(value):
                return self._module(self._script.module(value).label)
            return self.expression(value, name)
        except Cycle:
            if not isinstance(function, FunctionType) or name not in closure_of(function):
                raise
            self._later(name, f"{EXPORT}.rebind(OWNER, {name}={{}})", value)
            return "None"
        finally:
            self._script.trail.pop()

    def _without_definition(self, value: Any) -> str:
        if isinstance(value, type):
            if construction := class_construction(value):
                return self._call(construction, "")
            if is_third_party(value.__mro__[1]):
                raise NoSource(
                    "is a class that a library has made, and has no source. Write it as a class "
                    "statement, apply that library's decorator with @, or make what holds it "
                    "inside a function"
                )
            raise NoSource(
                "is a class with no source that can be found. Write it as a class statement, in a "
                "notebook's cell or a module that you import, or make it inside the function"
            )
        if _is_single_dispatch(value):
            return f"{EXPORT}.dispatcher({self.expression(dict(value.registry), '')})"
        if not is_local(value.__globals__) and "<locals>" in value.__code__.co_qualname:
            items = [quoted(value.__globals__["__name__"]), quoted(value.__code__.co_qualname)]
            items += [
                f"{n}={self._enclosed(value, n, item)}" for n, item in closure_of(value).items()
            ]
            defaults = {
                n: d for n in ("__defaults__", "__kwdefaults__") if (d := getattr(value, n))
            }
            made = bracketed(f"{EXPORT}.closure(", items, ")")
            return self._filled(made, _changes(value, None) | defaults)
        file = getattr(getattr(value, "__code__", None), "co_filename", "<>")
        if not file.startswith("<") and is_local(value.__globals__):
            raise NoSource(
                f"was imported from {file}, which has been edited since. Reload that module or "
                "restart the kernel, and define the function again"
            )
        raise NoSource(
            "has no source that can be found, and a function is saved as its source. Define it in "
            "a file or a notebook's cell, and not at Python's own prompt or in piped input"
        )

    def _filled(self, made: str, attributes: dict[str, Any]) -> str:
        if not attributes:
            return made
        return bracketed(f"{EXPORT}.fill(", [made, *self._keywords(attributes, "", {})], ")")

    @contextmanager
    def attribute(self, name: str) -> Iterator[None]:
        """Within the block, a refusal names this attribute."""
        trail = self._script.trail
        owner, trail[-1] = trail[-1], f"{trail[-1]}.{name}"
        try:
            yield
        finally:
            trail[-1] = owner

    def postpone(self, owner: Any, name: str, value: Any) -> None:
        is_class = isinstance(owner, type)
        self._later(
            name, f"{name} = {{}}" if is_class else f"{EXPORT}.fill(OWNER, {name}={{}})", value
        )

    def _later(self, part: str, template: str, value: Any) -> None:
        owner = self._statement.name
        template = (
            template.replace("OWNER", owner, 1) if "(OWNER" in template else f"{owner}.{template}"
        )
        self._script.postpone(
            self._namespace,
            owner,
            part,
            lambda writer: template.format(writer.expression(value, part)),
        )

    def use(self, names: list[str], *, later: bool = False) -> None:
        script, namespace = self._script, self._namespace
        if names[0] not in namespace.variables and hasattr(builtins, names[0]):
            namespace.absent.add(names[0])
            return
        for position, name in enumerate(names):
            if name == EXPORT or name not in namespace.variables:
                if later and not position:
                    return
                raise NoSource(
                    f"is defined with {'.'.join(names)}, which is no global. Define both at the "
                    "top level, or both inside the function"
                )
            value = namespace.variables[name]
            if later:
                script.use_later(namespace, name, [tuple(names[1:])])
                return
            self._statement.needs.append(script.define(namespace, name, value).key)
            if not is_local_module(value):
                script.follow(value, [tuple(names[position + 1 :])])
                return
            namespace = script.module(value)

    # Values

    @contextmanager
    def _entered(self, value: object) -> Iterator[None]:
        entered = self._script.entered
        if id(value) in entered:
            raise Cycle(value)
        entered[id(value)] = value
        try:
            yield
        finally:
            entered.pop(id(value), None)

    def expression(self, value: Any, name: str, *, is_own: bool = False) -> str:
        """`name` is what the value goes by, which may mark it as a credential."""
        script, kind = self._script, type(value)
        if kind in (str, bytes):
            return self._text(value, name)
        if kind in SCALARS:
            if kind is float and not math.isfinite(value):
                return f'{self.expression(float, "")}("{value}")'
            text = hex(value) if kind is int and value.bit_length() > 999 else repr(value)
            return self._hidden(text, name) if self._may_be_credential(value, name) else text
        if address := address_of(value):
            return self.library(address)
        if isinstance(value, ModuleType):
            script.follow(value, WHOLE)
            return self._module(script.module(value).label)
        if reference := self._credential(value):
            return reference
        if isinstance(value, type) and (outer := self._outer_class(value)):
            with suppress(Cycle):
                return f"{self.expression(outer, '')}.{value.__name__}"
        if not is_own and (key := script.holder(value)):
            return self._global(key)
        script.meet(value)
        with self._entered(value):
            try:
                return self._composite(value, name)
            except NoSource as error:
                if error.args:
                    raise
            except Cycle as cycle:
                if cycle.args[0] is not value:
                    raise
            return self._stored(value, name)

    def _outer_class(self, cls: type) -> type | None:
        """The class whose statement defines this one too, as a model's or a dataclass's does."""
        outer, *path = cls.__qualname__.split(".")
        found = self._script.locate(cls) if len(path) == 1 else None
        owner = found.variables.get(outer) if found else None
        is_inside = isinstance(owner, type) and vars(owner).get(cls.__name__) is cls
        return owner if is_inside and (type(owner) is not type or is_dataclass(owner)) else None

    def _may_be_credential(self, value: object, name: str) -> bool:
        return not self._script.is_quick and may_be_credential(value, name)

    def _text(self, value: str | bytes, name: str) -> str:
        self._script.count(value, len(value))
        self._script.contents.append(value)
        self._secrets.consider(name, value)
        marked, names = self._secrets.marked(value) if isinstance(value, str) else (value, [])
        if len(value) > _MOST_CHARACTERS:
            return self._stored(marked, name)
        if isinstance(marked, bytes):
            return self._hidden(repr(marked), name) if marked else repr(marked)
        is_plain = (
            is_plain_but_for_references(marked)
            if names
            else not self._may_be_credential(value, name)
        )
        is_plain = is_plain and self._secrets.masked(marked) == marked
        return quoted(marked) if is_plain else self._hidden(quoted(marked), name)

    def _hidden(self, literal: str, name: str) -> str:
        return self._value(
            Value(name or "str", SECRET, "literal", digest_of(literal), literal.encode())
        )

    def _value(self, value: Value, held: Iterable[str] = ()) -> str:
        self._script.values[value.id] = value
        return f"{EXPORT}.value({', '.join([quoted(value.id), *held])})"

    def _credential(self, value: Any) -> str | None:
        """A reference to the store, or one of our objects that holds such."""
        if isinstance(value, Secret):
            value = self._secrets.reference(value)
        if type(value) in (Secret, EnvironmentSecret, HashiCorpSecret, Connection):
            fields = list(map(quoted, vars(value).values()))
            return bracketed(f"{self.expression(type(value), '')}(", fields, ")")
        construction = security_construction(value)
        return construction and self._call(construction, "")

    def _composite(self, value: Any, name: str) -> str:
        kind = type(value)
        if len(self._script.entered) > _MOST_LEVELS:
            raise NoSource
        if kind in CONTAINERS:
            if len(value) > MOST_ITEMS:
                raise NoSource
            self._script.count(value, 8 * len(value))
            return self._in_one_piece(self._container(value, name), name)
        if isinstance(value, TabsdataFunction) and value.original_function:
            return f"{EXPORT}.helper({self.expression(value.original_function, name)})"
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return f"{self.expression(kind, '')}[{quoted(value.name)}]"
        if isinstance(value, pl.Expr | pl.LazyFrame):
            try:
                return self._polars(value, name)
            except pl.exceptions.ComputeError:  # polars cannot serialize it, and storing says why
                raise NoSource from None
        if construction := standard_construction(value):
            return self._call(construction, name)
        if kind is functools.cached_property:
            made = self._call(Construction(kind, (value.func,)), name)
            return self._filled(made, {"attrname": value.attrname})
        return self._instance(value, name)

    def _container(self, value: Any, name: str) -> str:
        kind = type(value)
        if kind is dict:
            for key, item in value.items():
                self._secrets.consider(key, item)
            pairs = [
                f"{self._key(key, name)}: {self.expression(item, self._item_name(name, key))}"
                for key, item in value.items()
            ]
            return bracketed("{", pairs, "}")
        if kind in (list, tuple):
            # As in ("Authorization", "...").
            is_pair = len(value) == 2 and not is_ordinary(name)
            names = [name, self._item_name(name, value[0])] if is_pair else [name] * len(value)
            items = list(map(self.expression, value, names))
            if kind is tuple and len(items) == 1:
                return f"({items[0]},)"
            return bracketed("[", items, "]") if kind is list else bracketed("(", items, ")")
        text = bracketed("{", sorted(self.expression(item, name) for item in value), "}")
        if value and kind is set:
            return text
        return f"{self.expression(kind, '')}({text if value else ''})"

    def _item_name(self, name: str, key: object) -> str:
        return name if self._script.is_quick else item_name(name, key)

    def _key(self, key: object, name: str) -> str:
        is_field = isinstance(key, str) and key.replace("_", "").replace("-", "").isalpha()
        # The field "password" is no secret, but the keys of TOKENS may be.
        if type(key) is str and is_field and len(key) < 20 and not names_credential(name):
            return quoted(key)
        return self.expression(key, name)

    def _in_one_piece(self, text: str, name: str) -> str:
        """A container with many items to seal is sealed whole, if it is all literals."""
        found = [self._script.values[id] for id in VALUE_CALL.findall(text)]
        if len(found) <= _MOST_SEALED_ITEMS or any(each.format != "literal" for each in found):
            return text
        literals = (each.data.decode() for each in found)
        literal = re.sub(rf"{VALUE_CALL.pattern}\)", lambda _: next(literals), text)
        with suppress(ValueError):
            ast.literal_eval(literal)
            return self._hidden(literal, name)
        return text

    def _instance(self, value: Any, name: str) -> str:
        script, kind = self._script, type(value)
        address = address_of(kind)
        if (
            (address and not is_ours(kind))
            or hasattr(kind, "__setstate__")
            or unsavable_kind(value)
        ):
            raise NoSource
        if names_credential(kind.__name__) and not hasattr(kind, "__getattr__"):
            return self._stored(value, name, SECRET)
        try:
            reduction: list[Any] = [*reduced(value), None]
        except Exception:
            raise NoSource from None
        make, arguments, state, *rest = reduction
        is_plain = make is copyreg.__newobj__ and len(arguments) == 1  # type: ignore[attr-defined]
        if not is_plain or any(rest) or not isinstance(state, dict | None):
            raise NoSource
        state = state or {}
        if address:
            name_secrets(value, self._secrets)
        if construction := own_construction(value, state, self._secrets):
            with suppress(Cycle), self._secrets.closed() if address else nullcontext():
                return self._call(construction, name)
        items = [self.expression(kind, "")]
        for attribute, item in state.items():
            try:
                with self.attribute(attribute):
                    items += self._keywords({attribute: item}, name, {})
            except Cycle as cycle:
                if value is self._own:
                    self.postpone(value, attribute, item)
                    continue
                if cycle.args[0] is value:
                    script.share(value)  # so that the next pass gives it a name
                raise
        return bracketed(f"{EXPORT}.instance(", items, ")")

    def _call(self, construction: Construction, name: str) -> str:
        make, args, kwargs = construction
        # The key of one of our connectors is never a credential, as a plugin's may be.
        renamed = {"key": "key_columns"} if is_ours(make) else {}
        names = [name] * len(args)
        if isinstance(make, type) and isinstance(make.__init__, FunctionType):  # type: ignore[misc]
            code = make.__init__.__code__  # type: ignore[misc]
            parameters = code.co_varnames[1 : code.co_argcount]
            names[: len(parameters)] = [item_name(name, renamed.get(p, p)) for p in parameters]
            for parameter, argument in zip(parameters, args, strict=False):
                self._secrets.consider(parameter, argument)
        items = [*map(self.expression, args, names), *self._keywords(kwargs or {}, name, renamed)]
        callee = (
            self._call(make, name) if isinstance(make, Construction) else self.expression(make, "")
        )
        return bracketed(f"{callee}(", items, ")")

    def _keywords(self, given: dict[str, Any], name: str, renamed: dict[str, str]) -> list[str]:
        if not all(str(key).isidentifier() and not keyword.iskeyword(key) for key in given):
            raise NoSource
        for key, value in given.items():
            self._secrets.consider(key, value)
        return [
            f"{key}={self.expression(value, item_name(name, renamed.get(key, key)))}"
            for key, value in given.items()
        ]

    # polars expressions

    def _candidates(self) -> Iterator[ast.AST]:
        given = list(self.candidates())
        yield from given
        mentioned = [names[0] for each in given for names in global_names(each)]
        for each in dict.fromkeys((self._statement.name, *mentioned)):
            yield from statements_naming(each, self._namespace.variables)

    def _polars(self, value: pl.Expr | pl.LazyFrame, name: str) -> str:
        if source := self._finder.source_of(value):
            text = self._with_values(source, name)
            if type(value) is Expr and not (source.is_written or name.startswith("the check ")):
                text = f"{EXPORT}.expression({text})"
            if isinstance(value, pl.Expr):
                with suppress(pl.exceptions.PolarsError):  # then format 1 could not save it either
                    state = digest_of(value.__getstate__())
                    self._script.expressions[state] = self._namespace.label, text
            return text
        if values.holds_function(value) and (key := self._in_another_module(value)):
            return self._global(key)
        if holds_users_code(value):
            raise NoSource(
                "holds a polars expression with a Python function in it, which can be written "
                "neither from its structure nor from the text that made it. Write it out with "
                "literals where it is assigned or declared, or build it inside the function"
            )
        # Packing may delete the files that a frame of one of the lab's versions scans.
        if isinstance(value, pl.LazyFrame) and (
            Lease.is_held_by(value) or value.explain(optimized=False).startswith("DF [")
        ):
            rows = self.expression(pl.LazyFrame.collect(value), name)
            is_table = type(value) is TableFrame
            return f"{self.expression(TableFrame, '')}({rows})" if is_table else f"{rows}.lazy()"
        raise NoSource

    def _in_another_module(self, value: Any) -> Global | None:
        """A global for it in the local module whose text made it."""
        script = self._script
        for module in self._local_modules():
            if (variables := vars(module)) is self._namespace.variables:
                continue
            trees = [text.tree for text in texts_of(variables, "")]
            source = SourceFinder(trees.copy, variables).source_of(value)
            if source:
                del script.entered[id(value)]
                namespace = script.module(module)
                return script.define(
                    namespace, script.free_name(namespace, "_made", value), value
                ).key
        return None

    def _local_modules(self) -> list[ModuleType]:
        """Those that the function can have had a value from. Many more may be loaded."""
        home = self._script.home.variables
        if carried := getattr(home.get("__imports__"), "modules", None):  # by an exported module
            return list(filter(is_local_module, carried.values()))
        return imported_local_modules(home, self._namespace.variables)

    @functools.cached_property
    def _literal_names(self) -> dict[object, set[str]]:
        homes = [self._namespace.variables, *map(vars, self._local_modules())]
        trees = {text.tree for home in homes for text in texts_of(home, "")}
        names: dict[object, set[str]] = {}
        for tree in (*trees, *self.candidates()):
            for literal, name in literal_names(tree):
                names.setdefault(literal, set()).add(name)
        return names

    def _literal(self, value: Any, name: str) -> str:
        """One in an expression has lost its own name, so it goes by those that the code gives it.

        Text that no code spells out may have come from anywhere, and is sealed.
        """
        names: set[str] = set()
        for item in [] if self._script.is_quick else value if type(value) is list else [value]:
            if type(item) is str and item:
                names |= self._literal_names.get(item, {"private text"})
            elif type(item) is int and item >= 1000:
                names |= self._literal_names.get(item, set())
        return self.expression(value, " ".join(sorted(names)).strip() or name)

    def _with_values(self, source: Source, name: str) -> str:
        """Its text, with the value in place of each name that no longer stands for that."""
        variables, texts = self._namespace.variables, {}
        for names in global_names(source.node):
            if names[0] not in source.names:
                self.use(names, later=names[0] in variables)
                continue
            value = source.names[names[0]]
            is_current = source.is_written and variables.get(names[0], self) is value
            with suppress(Cycle):  # as in `valid = valid & positive`
                if is_current:
                    self.use(names)
                    continue
            if names[0].startswith("_value"):
                texts[names[0]] = self._literal(value, name)
            elif names[0] not in texts:
                texts[names[0]] = self.expression(
                    value, names[0] if source.is_written else "column"
                )
        tree, writer = ast.parse(ast.unparse(source.node), mode="eval"), self
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        columns = {a for c in calls if getattr(c.func, "attr", 0) in _NAMING for a in c.args}

        class Substitution(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return ast.parse(texts.get(node.id, node.id), mode="eval").body

            def visit_Constant(self, node: ast.Constant) -> ast.expr:
                if not isinstance(node.value, str | bytes) or not source.is_written:
                    return node
                text = writer._literal(node.value, "column" if node in columns else name)
                return ast.parse(text, mode="eval").body

            def visit_Lambda(self, node: ast.expr) -> ast.expr:
                return node

            visit_JoinedStr = visit_Lambda

        text = ast.unparse(Substitution().visit(tree))
        return re.sub(rf"({EXPORT}\.(?:value|module)\()'([\w.]+)'", r'\1"\2"', text)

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

    def _stored(self, value: Any, name: str, reason: str = OPAQUE) -> str:
        script = self._script
        if isinstance(value, pl.DataFrame | pl.Series):
            size = value.estimated_size()
        else:
            size = value.nbytes if hasattr(type(value), "nbytes") else 0
        script.count(value, size if isinstance(size, int) else 0)  # before any copy of it is made
        pickler = ValuePickler(script, value)
        pickled = pickler.pickled()
        script.count(value, len(pickled))
        script.contents.append(pickled)
        held = [self.expression(each, name) for each in pickler.held]
        stored = Value(name or type(value).__name__, reason, *values.encode(value, pickled))
        if isinstance(value, pl.Expr) and values.holds_function(value):
            stored.digest = digest_of(placeless(value))
        return self._value(stored, held)


def _changes(value: Any, found: Located | None) -> dict[str, Any]:
    """The attributes of a function that `functools.wraps`, or an assignment, has changed."""
    if isinstance(value, type):
        return {}
    wrapped = vars(value).get("__wrapped__")
    changes = {} if wrapped is None else {"__wrapped__": wrapped}
    if value.__name__ != getattr(wrapped, "__name__", value.__code__.co_name):
        changes["__name__"] = value.__name__
    if found and wrapped is None and isinstance(found.node, ast.FunctionDef):
        is_as_written = (value.__doc__ or "").split() == (
            ast.get_docstring(found.node) or ""
        ).split()
        changes |= {} if is_as_written or value.__doc__ is None else {"__doc__": value.__doc__}
    return changes


def _is_single_dispatch(function: FunctionType) -> bool:
    return function.__globals__ is vars(functools) and "registry" in vars(function)
