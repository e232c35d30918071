"""Where a connector reads or writes, in a form that has no credential and one spelling."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from tabsdata_lab.security import urls

KINDS = ("file", "object", "table", "plugin")

_PRODUCTS = {"postgres": "postgresql", "mariadb": "mysql"}
_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433, "oracle": 1521}
_IN_FILES = ("sqlite", "duckdb")
_LOOPBACK = ("127.0.0.1", "[::1]")
_HOST = re.compile(r"(?:tcp:)?(.*?)(?:[:,](\d+))?\Z", re.DOTALL)
_ODBC_SETTING = re.compile(r"\s*([^=;]+?)\s*=\s*(?:\{((?:[^}]|\}\})*)\}\s*|([^;]*))(?:;|$)")
_SYNONYMS = {"server": "host", "dbname": "database", "service_name": "database"}
# The settings that choose the data, besides the host, the port and the database.
_CHOOSING = (
    *("account", "catalog", "dsn", "hostaddr", "http_path", "project", "project_id"),
    *("schema", "search_path", "service", "sid", "unix_socket"),
)
_DEFAULT_SCHEMAS = {"postgresql": "public", "sqlite": "main", "duckdb": "main", "mssql": "dbo"}
_CASE_BLIND = ("sqlite", "duckdb", "mssql", "oracle")


class Location(NamedTuple):
    """One table or file that a destination writes, as the user named it.

    An `address` is an endpoint's label, so it may name a Connection or a secret.

    | `kind` | `address` | `name` | `detail` |
    | --- | --- | --- | --- |
    | "file" | the path | | |
    | "object" | the URL | a path below it | the server or account, if given apart |
    | "table" | the database | `table` or `schema.table` | the user, if known |
    | "plugin" | the class | a digest of its arguments | the same, with their credentials |
    """

    kind: str
    address: str
    name: str = ""
    detail: str = ""


def odbc_settings(text: str) -> dict[str, str]:
    """The settings of an ODBC connection string. If one is repeated, the last wins."""
    return {
        found[1].lower(): found[3].strip() if found[2] is None else found[2].replace("}}", "}")
        for found in _ODBC_SETTING.finditer(text)
    }


def server_address(url: str, options: Mapping[str, str], locate: Callable[[str], str]) -> str:
    """A URL or an ODBC string, less its login, its driver and any setting that only tunes it.

    `options` are a Connection's. `locate` spells the path of a database that is a file.
    """
    scheme, host, path = urls.scheme_of(url).partition("+")[0], "", ""
    product = _PRODUCTS.get(scheme, scheme) or "mssql"
    if product in _IN_FILES:
        file = url.partition("://")[2].partition("?")[0].partition("/")[2]
        return f"{product}:///{locate(unquote(file))}"
    if scheme:
        place, _, query = urls.with_login(url, "", None).partition("://@")[2].partition("?")
        host, _, path = place.partition("#")[0].partition("/")
        given = dict(parse_qsl(query))
        given |= odbc_settings(host.partition(";")[2] + ";" + given.get("odbc_connect", ""))
    else:
        given = odbc_settings(url)
    settings = {_SYNONYMS.get(n.lower(), n.lower()): v for n, v in {**options, **given}.items()}
    if found := re.search(r"search_path=(\S+)", settings.get("options", "")):
        settings["search_path"] = found[1]
    host, port = _HOST.findall(settings.get("host", unquote(host.partition(";")[0])).lower())[0]
    port = settings.get("port") or port or _PORTS.get(product)
    server = ("localhost" if host in _LOOPBACK else host) + (f":{port}" if port else "")
    database = settings.get("database") or unquote(path.partition(";")[0]).rstrip("/")
    more = urlencode({name: settings[name] for name in _CHOOSING if name in settings})
    return f"{product}://{server}/{database}{more and '?'}{more}"


def table_address(database: str, schema: str | None, table: str, user: str) -> str:
    """A table in a `server_address`. On Oracle, the user is the default schema."""
    product = urls.scheme_of(database)
    if product == "mysql":  # whose schemas are its databases
        server, _, own = database.partition("?")[0].rpartition("/")
        database, schema = server + "".join(database.partition("?")[1:]), schema or own
    schema = schema or (user if product == "oracle" else _DEFAULT_SCHEMAS.get(product, ""))
    name = f"{schema}.{table}"
    return f"{name.casefold() if product in _CASE_BLIND else name} in {database}"


def portable_path(path: str) -> str:
    """Relative to the function's folder, unless it is given as an absolute path outside that."""
    given = os.path.expanduser(path)  # noqa: PTH111
    full, here = os.path.abspath(given), os.getcwd()  # noqa: PTH100, PTH109 (keeps links)
    is_near = not os.path.isabs(given) or full.startswith(here + os.sep)  # noqa: PTH117
    return (os.path.relpath(full) if is_near else full).replace(os.sep, "/")


def is_address(label: str) -> bool:
    """Whether an endpoint's label is an address itself, and not the name of one."""
    return bool(urls.scheme_of(label)) or urls.is_odbc_string(label)


def table_location(label: str, table: str, user: str = "") -> Location:
    """For a table at an endpoint. Of its URL, only what says where the table is gets stored."""
    address = server_address(label, {}, quote) if is_address(label) else label
    return Location("table", address, table, user or urls.login_of(label)[0] or "")


def plugin_location(name: str, arguments: Mapping[str, Any]) -> Location:
    """For a destination whose address the lab cannot see, so that its arguments stand for it."""
    texts = (_spelled(arguments, is_exact) for is_exact in (False, True))
    digests = (hashlib.sha256(text.encode(errors="replace")).hexdigest() for text in texts)
    return Location("plugin", name, *digests)


def _spelled(value: Any, is_exact: bool, depth: int = 0) -> str:
    """A value as text that is the same in any process. Only if exact does it show credentials."""
    if depth > 6:
        return ""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return repr(value if is_exact else urls.masked(value))
    if isinstance(value, Mapping):
        kept = (p for p in value.items() if is_exact or not urls.is_credential_name(str(p[0])))
        return repr(sorted(_spelled(pair, is_exact, depth) for pair in kept))
    if isinstance(value, list | tuple | set | frozenset):
        items = [_spelled(item, is_exact, depth + 1) for item in value]
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    if inspect.isfunction(value):
        texts = [text for text in value.__code__.co_consts if is_exact and isinstance(text, str)]
        return f"{value.__name__}{texts}"
    if inspect.isclass(value):
        return value.__name__
    if repr(value) == object.__repr__(value):
        fields = getattr(value, "__dict__", {}).items()
        plain = {n: v for n, v in fields if isinstance(v, str | os.PathLike) and n[0] != "_"}
        return type(value).__name__ + _spelled(plain, is_exact, depth + 1)
    return re.sub(r" at 0x\w+", "", repr(value))
