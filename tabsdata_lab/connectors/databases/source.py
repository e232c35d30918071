"""`SQLSource`, which runs queries and stages their results as Parquet files."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import polars as pl

from tabsdata_lab.connectors.databases.connector import (
    Address,
    DatabaseConnector,
    explain,
    open_session,
)
from tabsdata_lab.connectors.databases.cursor import (
    Cursor,
    Lookback,
    State,
    describe_range,
    find_column,
    match_states,
    query_digest,
    tag_state,
)
from tabsdata_lab.connectors.databases.deletes import (
    Comparison,
    check_result,
    check_table,
    is_empty,
)
from tabsdata_lab.connectors.databases.dialects.base import Session
from tabsdata_lab.connectors.databases.sql import Query, names_in, parse_query
from tabsdata_lab.connectors.databases.values import CHUNK_BYTES, CHUNK_ROWS, item_type, mixed_types
from tabsdata_lab.connectors.locations import portable_path, server_address
from tabsdata_lab.connectors.plugin import SourcePlugin
from tabsdata_lab.exceptions import Conflict, ResultError, SourceConfigurationError, SourceError
from tabsdata_lab.model.names import short
from tabsdata_lab.model.parameters import Param, as_text
from tabsdata_lab.model.specs import Output
from tabsdata_lab.security import urls
from tabsdata_lab.security.connections import Credentials
from tabsdata_lab.storage.parquet import count_rows, write_parquet
from tabsdata_lab.tableframe.frame import scan
from tabsdata_lab.tableframe.schemas import align, unite_schemas

_TABLE = re.compile(r'\s*(\w+|"[^"]+")(\.(\w+|"[^"]+")){0,2}\s*')
_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(s|sec|second|m|min|minute|h|hour|d|day|w|week)s?")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_SCALARS = str | int | float | Decimal | date | time | UUID | None
_CURSORS = "tabsdata_lab.cursors"  # a key in stored labs
# Another: the values of the parameters that the state is for, and the states for other values.
_BY_PARAMS = "tabsdata_lab.by_params"
# With `deletes`: for each query that has been compared with its table, by its digest, how many
# feeds it has given and, with no cursor, a hash of its rows.
_COMPARED = "tabsdata_lab.compared"


class SQLSource(DatabaseConnector, SourcePlugin):
    """Reads from a database: one argument of the function for each query, all from one snapshot.

    Args:
        uri: Any SQLAlchemy URL, a `td.Connection`, or a secret that holds a URL.
        query: A SELECT or a table's name, or a list of those. `:name` binds the function's
            parameter of that name. Each set of their values has its own cursor, or saved values.
        credentials: A `td.UserPasswordCredentials`, in place of those in the URL.
        initial_values: The first values of the queries' other `:name`s. The function returns
            the next ones after its tables, as a dict, or "SAME".
        cursor: A column of times or numbers that grows. Each run then reads only the new rows.
        key: With `cursor` or `deletes`, the columns that tell one row from another.
        lookback: How far behind the newest row a late one can land: a timedelta, text such as
            "10m", or a number. By default ten minutes, or 1,000. At night, times with no zone
            get an hour more, since the clocks may go back.
        deletes: Also compare each query's keys with its table's, and give a change feed, in which
            the missing ones are `delete`. The function must keep each row's key and `_change`.
    """

    deletes = False
    _misconfigured = SourceConfigurationError
    _first_values: Mapping[str, Any] = {}
    _address_is_label = False

    def __init__(
        self,
        uri: Address,
        query: str | Sequence[str],
        credentials: Credentials | None = None,
        initial_values: Mapping[str, Any] | None = None,
        *,
        cursor: str | None = None,
        key: str | Sequence[str] | None = None,
        lookback: Lookback | str | None = None,
        deletes: bool = False,
    ) -> None:
        self._set_address(uri, credentials)
        self.query, self.cursor, self.key, self.lookback = query, cursor, key, lookback
        if deletes is not False:  # a new attribute would make every registered source an edited one
            self.deletes = deletes
        self.initial_values = _checked_parameters(
            {} if initial_values is None else initial_values,
            "initial_values",
            SourceConfigurationError,
        )
        self._declares_values = bool(self.initial_values)
        self._first_values = dict(self.initial_values)
        self._queries()
        self._cursor(appends=False)
        self._check_deletes()

    @property
    def _gives_changes(self) -> bool:
        return bool(self.deletes)

    def _describe(self) -> str:
        self._queries()
        return self.uri

    def _queries(self) -> list[str]:
        queries = self._text_list("query", self.query, "a SELECT or a table's name")
        return [f"SELECT * FROM {sql}" if _TABLE.fullmatch(sql) else sql for sql in queries]

    def _cursor(self, appends: bool) -> Cursor | None:
        name = type(self).__name__
        if self.cursor is None:
            if (self.key is not None and not self.deletes) or self.lookback is not None:
                raise self._misconfigured(
                    f"{name} takes key= and lookback= only with cursor=. Name the column that "
                    "grows, as in cursor='updated_at'."
                )
            return None
        if not isinstance(self.cursor, str) or not self.cursor:
            raise self._misconfigured(f"{name} was given cursor={self.cursor!r}. Name one column.")
        if self.initial_values.keys() - {_CURSORS, _BY_PARAMS, _COMPARED}:
            raise self._misconfigured(
                f"{name} has both cursor= and initial_values, which are two ways to read what is "
                "new. Keep the one that it has run with, and its position stays. To change over, "
                "keep the other and trigger with reset=True, which starts its tables over."
            )
        return Cursor(self.cursor, self._key(), self._lookback(), appends)

    def _key(self) -> list[str]:
        return [] if self.key is None else self._text_list("key", self.key, "a column's name")

    def _check_deletes(self) -> None:
        name = type(self).__name__
        if not isinstance(self.deletes, bool):
            raise self._misconfigured(
                f"{name} was given deletes={self.deletes!r}. Give True or False."
            )
        if self.deletes and not self._key():
            raise self._misconfigured(
                f"{name} finds deletes by comparing keys. Name the columns, as in key='id'."
            )
        if self.deletes and self._has_parameters():
            raise self._misconfigured(
                f"With initial_values, {name} reads only some rows, and deletes=True would take the "
                "others for deleted. Use cursor= instead."
            )

    def _check_modes(self, modes: list[str]) -> None:
        self._check_deletes()
        if self.deletes and (len(modes) != len(self._queries()) or {*modes} - {"merge", "append"}):
            raise self._misconfigured(
                "With deletes=True, each query needs a table of its own, in the same order, that "
                "merges or appends. Give td.Table(name, mode='merge', key=...) for each."
            )

    def _check_params(self, params: Sequence[Param], for_it_alone: Collection[str]) -> None:
        used, name = names_in(" ".join(self._queries())), type(self).__name__
        for param in params:
            if param.name in self.initial_values:
                raise self._misconfigured(
                    f"{param.name} is both in {name}'s initial_values, which are saved from run to "
                    "run, and a parameter of the function, which a plan sets. Rename one of them."
                )
            if self.deletes and param.name in used:
                raise self._misconfigured(
                    f"{name} reads only the rows for one value of :{param.name}, and deletes=True "
                    "would take the others for deleted. Write the value into the query, or use "
                    "mode='partition' without deletes=, which replaces the rows of each value."
                )
            is_tick = param.timezone and param.type == "datetime"
            if is_tick and param.name in used and (self.cursor or self.initial_values):
                raise self._misconfigured(
                    f"{name} keeps its position for each value of :{param.name}, and td.Tick is new "
                    "in every run, so each would start again. Use the database's own clock there."
                )

    def _select_state(self) -> None:
        """Make `initial_values` those of this run's parameters, since other values select other
        rows. A state from before the query had parameters goes to the first values that run."""
        params, used = self._context.params, names_in(" ".join(self._queries()))
        values = {name: as_text(params[name]) for name in sorted(used & params.keys())}
        state = {name: it for name, it in self.initial_values.items() if name not in params}
        kept = state.pop(_BY_PARAMS, None)
        if (self.cursor or self._has_parameters()) and (values or kept):
            key, others = json.dumps(values), dict(kept["others"]) if kept else {}
            # If the query has gained or lost a parameter, it was edited, and keeps its place.
            if kept and json.loads(kept["key"]).keys() == values.keys():
                others[kept["key"]] = state
                state = dict(others.pop(key, self._first_values))
            state[_BY_PARAMS] = {"key": key, "others": others}
        self.initial_values = state

    def _has_parameters(self) -> bool:
        """Whether the function manages `:name` values.

        Saved values alone do not count: they may be left from an earlier query.
        """
        text = " ".join(self._queries())
        return self._declares_values or any(f":{name}" in text for name in self.initial_values)

    def _lookback(self) -> Lookback | None:
        given = self.lookback
        if (
            isinstance(given, str)
            and (span := _SPAN.fullmatch(given.strip()))
            and "ms" not in given
        ):
            return timedelta(**{_UNITS[span[2][0]]: float(span[1])})
        if given is None or (isinstance(given, timedelta) and given >= timedelta()):
            return given
        if isinstance(given, int | float | Decimal) and 0 <= given < float("inf"):
            return given
        raise self._misconfigured(
            f"{type(self).__name__} was given lookback={given!r}. Give a timedelta, text such as "
            "'90s', '10m', '2h' or '1d', or a number that is not negative."
        )

    def stream(self, working_dir: str) -> list[Any]:
        self._select_state()
        self._check_deletes()
        queries, cursor = self._queries(), self._cursor(self._context.feeds_append)
        self._context.skips_when_empty = cursor is not None or self.deletes
        for output in self._context.outputs if self.deletes else ():
            check_table(output, self._key())
        states = match_states(queries, self.initial_values.get(_CURSORS, []))
        address = self._endpoint.resolve()
        dialect = self._dialect_for(address.scheme)
        others = self.initial_values.get(_BY_PARAMS, {}).get("others")
        has_position = any(states) or bool(others) if cursor else self._has_parameters()
        self._compared = self.initial_values.pop(_COMPARED, {})
        self._check_address(
            server_address(address.url, address.options, portable_path),
            has_position or bool(self._compared and self.deletes),
        )
        frames, self._rows, before = [], 0, list(states)
        with open_session(address, dialect, SourceError, notice=self._context.notice) as session:
            for at in range(len(queries)):
                try:
                    if not at:
                        session.begin_snapshot(len(queries) * (1 + self.deletes))
                    frame, states[at] = self._read(session, at, cursor, states[at], working_dir)
                except Conflict:
                    raise
                except Exception as cause:
                    which = f"Query {at + 1}" if len(queries) > 1 else "The query"
                    reason = explain(cause, address, "Check the query, and the user's privileges.")
                    raise SourceError(f"{which} on {address.label} failed: {reason}") from None
                frames.append(frame)
        if cursor:
            self.initial_values[_CURSORS] = states
            ranges = (
                describe_range(new["column"], old and old["newest"], new["newest"])
                for old, new in zip(before, states, strict=True)
                if new
            )
            self._context.origin = "; ".join(ranges)
        elif has_position:
            values = (pair for pair in self.initial_values.items() if pair[0] != _BY_PARAMS)
            self._context.origin = "; ".join(f"{name} from {value}" for name, value in values)
        return frames

    def _respell(self, address: str) -> str:
        if not urls.scheme_of(address):
            return address
        return server_address(address, {}, lambda path: os.path.realpath(portable_path(path)))

    def _read(
        self, session: Session, at: int, cursor: Cursor | None, state: State | None, folder: str
    ) -> tuple[pl.LazyFrame | None, State | None]:
        """Stage one query. Returns its rows (None if nothing is new) and its next state."""
        sql, values = self._queries()[at], {**self.initial_values, **self._context.params}
        query = bounded = parse_query(sql, values, session.syntax)
        if cursor and state and (lowest := cursor.lower_bound(state)) is not None:
            column = state["column"]
            recent = session.lower_bound(column, lowest)
            or_null = f" OR {session.quote(column)} IS NULL"
            bounded = ["SELECT * FROM (", *query, ") q WHERE ", *recent, or_null]
        paths = read = stage_frames(
            self._with_progress(session.read(bounded)), folder, self._count_staged
        )
        is_incremental = bool(state) if cursor else self._has_parameters()
        if cursor:
            paths, advanced = cursor.advance(read, state)
            state = tag_state(sql, state, advanced, session.notice)
        filled = [path for path in paths if count_rows(path)]
        if self.deletes:
            new = scan(filled) if filled else scan(read).clear()
            whole = scan(read) if bounded is query else None
            return self._changes(session, at, query, new, whole, folder), state
        # A full read with no rows keeps one empty file, for its schema.
        paths = filled if filled or is_incremental else paths[:1]
        return scan(paths) if paths else None, state

    def _changes(
        self,
        session: Session,
        at: int,
        query: Query,
        new: pl.LazyFrame,
        whole: pl.LazyFrame | None,
        folder: str,
    ) -> pl.LazyFrame | None:
        """One query's change feed, or None if its table lacks nothing."""

        def read(query: Query) -> pl.LazyFrame:
            return scan(
                stage_frames(self._with_progress(session.read(query)), folder, lambda path: None)
            )

        context, schema = self._context, new.collect_schema()
        key = [find_column(name, schema, "key") for name in self._key()]
        name = query_digest(f"{self._queries()[at]} {key}")
        feeds, last_hash = self._compared.get(name, (0, None))
        hashed = None if self.cursor else _hash_of_rows(new)
        if hashed and hashed == last_hash:
            new = new.clear()
        output = context.outputs[at] if context.outputs else Output("")
        is_first, stored = name not in self._compared, context.stored_rows(output)
        changes = Comparison(
            session, query, key, read, short(output.table), is_first, context.confirmed
        ).changes(new, whole, stored)
        has_changes = not is_empty(changes)
        # A state that moves on tells the lab that it need not keep a failed plan's feed.
        self.initial_values.setdefault(_COMPARED, {})[name] = [feeds + has_changes, hashed]
        return changes if has_changes or stored is None else None

    def _with_progress(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for frame in frames:
            self._rows += frame.height
            self.progress(self._rows, note="rows read")
            yield frame

    def _check_results(self, given: list[Any], results: list[pl.LazyFrame | None]) -> None:
        for rows, result in zip(given, results, strict=True):
            check_result(rows, result, self._key())

    def _take_state(self, returned: Any, tables: int) -> Any:
        if self.cursor is not None or not self._has_parameters():
            return returned
        *results, state = returned if isinstance(returned, tuple) and returned else [returned]
        if isinstance(state, Mapping):
            kept = _checked_parameters(state, "The state that the function returned", ResultError)
            if not kept:
                raise ResultError(
                    "The function returned an empty dict as its state. Return the next value of "
                    "each parameter, or 'SAME'."
                )
            by_params = self.initial_values.get(_BY_PARAMS)
            if both := kept.keys() & json.loads(by_params["key"] if by_params else "{}"):
                raise ResultError(
                    f"The function returned {min(both)} in its state, but that is a parameter, "
                    "which a plan sets. Leave it out of the dict."
                )
            self.initial_values = kept | ({_BY_PARAMS: by_params} if by_params else {})
        elif not (isinstance(state, str) and state == "SAME"):
            raise ResultError(
                f"{type(self).__name__} has initial_values, so the function returns their next "
                f"values last, and it gave {type(state).__name__} there. Return a dict after the "
                "tables, as in `return rows, {'since': newest}`, or 'SAME' to keep them."
            )
        return tuple(results) or (None,) * tables


def _hash_of_rows(rows: pl.LazyFrame) -> str:
    """Order aside. Another version of polars may hash otherwise, which only gives the rows again."""
    return str(rows.select(pl.struct(pl.all()).hash().cast(pl.Int128).sum()).collect().item())


def _checked_parameters(given: object, what: str, error: type[Exception]) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise error(f"{what} must be a dict from each parameter's name to its value.")
    # Unwrap NumPy scalars.
    values = {n: v.item() if getattr(v, "ndim", None) == 0 else v for n, v in given.items()}
    for name, value in values.items():
        if not isinstance(value, _SCALARS):
            raise error(
                f"{what} has {type(value).__name__} for {name!r}. Give text, a number, a date or "
                "a time; .item() takes one out of a frame."
            )
    return values


def stage_frames(
    frames: Iterable[pl.DataFrame], folder: str, staged: Callable[[str], None]
) -> list[str]:
    """Write frames to bounded Parquet files with one schema, at least one, and return their paths.

    Each file is written in another thread while the rows of the next arrive.
    """

    def write(chunk: list[pl.DataFrame]) -> str:
        parts = [frame.lazy() for frame in chunk]
        schema = _common_schema(parts)
        path = save_frame(pl.concat([_cast(part, schema) for part in parts]), folder)
        staged(path)
        return path

    written: list[Future[str]] = []
    with ThreadPoolExecutor(1) as writer:
        for chunk in _regroup(frames):
            if written:
                written[-1].result()
            written.append(writer.submit(write, chunk))
    paths = [future.result() for future in written]
    schema = _common_schema([scan([path]) for path in paths])
    return [
        path if scan([path]).collect_schema() == schema else _rewrite(path, schema)
        for path in paths
    ]


def save_frame(frame: pl.LazyFrame, folder: str | Path) -> str:
    path = str(Path(folder, f"{uuid.uuid4().hex}.parquet").resolve())
    write_parquet(frame, path)
    return path


def _rewrite(path: str, schema: pl.Schema) -> str:
    new = save_frame(_cast(scan([path]), schema), Path(path).parent)
    Path(path).unlink()
    return new


def _regroup(frames: Iterable[pl.DataFrame]) -> Iterator[list[pl.DataFrame]]:
    """Group frames into chunks of at most `CHUNK_ROWS` rows and about `CHUNK_BYTES` bytes."""
    chunk: list[pl.DataFrame] = []
    rows, size, is_first = 0, 0.0, True
    for frame in frames:
        if frame.is_empty() and not is_first:
            continue
        is_first = False
        while rows + frame.height >= CHUNK_ROWS:
            yield [*chunk, frame.head(CHUNK_ROWS - rows)]
            frame, chunk, rows, size = frame.slice(CHUNK_ROWS - rows), [], 0, 0
        chunk.append(frame)
        rows, size = rows + frame.height, size + frame.estimated_size()
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, rows, size = [], 0, 0
    if chunk:
        yield chunk


def _common_schema(frames: Sequence[pl.LazyFrame]) -> pl.Schema:
    """A schema that holds every part. Parts differ where types are inferred from the values."""
    schemas = [frame.collect_schema() for frame in frames]
    return pl.Schema(
        (name, _common_type(name, [schema[name] for schema in schemas], frames))
        for name in schemas[0]
    )


def _common_type(
    name: str, dtypes: list[pl.DataType], frames: Sequence[pl.LazyFrame]
) -> pl.DataType:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    column = pl.selectors.by_name(name).as_expr()
    # Parts in which the column is all null do not count.
    filled = [
        (dtype, frame)
        for dtype, frame in zip(dtypes, frames, strict=True)
        if frame.select(column.count()).collect().item()
    ]
    kinds = list(dict.fromkeys(dtype for dtype, _ in filled)) or dtypes[:1]
    if len(kinds) > 1 and pl.Boolean in kinds:
        kinds = [pl.Int8() if kind == pl.Boolean else kind for kind in kinds]
    has_decimals = any(item_type(kind).is_decimal() for kind in kinds)
    text = pl.List(pl.String) if kinds[0] == pl.List else pl.String()
    try:
        common = pl.Schema({name: kinds[0]})
        for kind in kinds[1:]:
            common = unite_schemas(common, {name: kind})
        for _, frame in filled if has_decimals else ():
            frame.select(column.cast(common[name])).collect()
    except (ResultError, pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError):
        if has_decimals:
            return text
        raise mixed_types(name, kinds) from None
    return common[name]


def _cast(frame: pl.LazyFrame, schema: pl.Schema) -> pl.LazyFrame:
    as_text = {
        name: dtype
        for name, dtype in schema.items()
        if item_type(dtype) == pl.String and frame.collect_schema()[name] != dtype
    }
    casts = (pl.selectors.by_name(name).cast(dtype) for name, dtype in as_text.items())
    return align(frame.with_columns(*casts), schema)
