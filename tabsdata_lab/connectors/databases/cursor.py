"""Incremental reads by a cursor: a column whose values grow.

Rows can tie on that column, and a slow transaction can commit behind it. So each read starts one
look-back before the high watermark, and drops the rows whose digests it has already seen.
"""

from __future__ import annotations

import base64
import hashlib
import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl

from tabsdata_lab.connectors.databases.sql import match_name
from tabsdata_lab.connectors.databases.values import Refusal, json_text, parse_datetimes
from tabsdata_lab.exceptions import did_you_mean
from tabsdata_lab.storage.parquet import write_parquet
from tabsdata_lab.tableframe.frame import scan

Lookback = timedelta | int | float | Decimal
# What a lab stores for one query. A `Cursor` uses these keys, which are part of the stored format:
#   query     a digest of the query's text
#   column    the cursor column, and `is_text`, whether it holds times as text
#   newest    the high watermark: the greatest value so far
#   floor     the low watermark, where the next read starts
#   identity  the columns that identify a row
#   seen      digests of the rows from `floor` on
#   absent    digests of earlier rows in that range that have since left the result
State = dict[str, Any]

_TIME_LOOKBACK = timedelta(minutes=10)
_NUMBER_LOOKBACK = 1_000
_FURTHEST_ZONE = timedelta(hours=14)
_CLOCK_CHANGE = timedelta(hours=1)
# No zone puts its clocks back between these times of day.
_MORNING, _EVENING = time(4), time(21)
_DIGEST_BYTES = 8
_OR_RESET = "Or trigger with reset=True, which starts its tables over"


@dataclass(frozen=True)
class Cursor:
    """A source's cursor settings. Its position is a `State`, which the lab stores."""

    column: str
    key: Sequence[str]
    lookback: Lookback | None
    # Whether the rows feed an append table, where a repeated row would be stored twice.
    appends: bool

    def lower_bound(self, state: State) -> Any:
        """The least cursor value to ask the database for, or None for all rows."""
        if state["column"].casefold() != self.column.casefold():
            raise Refusal(
                f"its cursor was {state['column']!r} until now, and is {self.column!r}. Put that "
                f"back to keep its position. {_OR_RESET}"
            )
        floor = state["floor"]
        if state["is_text"] and floor is not None:
            # Whatever their separator or offset, times in text sort by their date.
            return (_subtract(floor, timedelta(days=1))).date().isoformat()
        return floor

    def advance(self, paths: list[str], state: State | None) -> tuple[list[str], State]:
        """Drop the rows that were read before. Returns the remaining files and the next state."""
        schema = scan(paths).collect_schema()
        column = find_column(self.column, schema, "cursor")
        key = [find_column(name, schema, "key") for name in self.key]
        # Without a key, or where a repeat does no harm, all of a row's values identify it.
        identity = list(dict.fromkeys([*key, column])) if key and self.appends else schema.names()
        old = state or {"floor": None, "newest": None, "identity": identity, "seen": ""}
        if (gone := set(old["identity"]) - set(schema)) and self.appends:
            raise Refusal(
                f"it no longer gives column {min(gone)!r}, by which the rows that were read are "
                f"known. Put it back for one run, with key= naming columns that stay. {_OR_RESET}"
            )
        floor, newest = self._watermarks(paths, column, old)
        # Each group of digests is paired with an upper bound on its rows' cursor values.
        groups = (
            [] if gone else [(_capped_at_now(old["newest"]), old["seen"]), *old.get("absent", ())]
        )
        known = Counter(digest for _, digests in groups for digest in _unpack(digests))
        seen, kept = bytearray(), []
        for path in paths:
            position = _cursor_values(path, column)
            is_new = _between(position, old["floor"], None)
            may_repeat = is_new & _between(position, None, old["newest"]) & bool(known)
            window = _between(position, floor, None)
            if (may_repeat | window).any():
                rows = scan([path]).collect()
                seen += b"".join(_row_digests(rows.filter(window), identity))
                digests = _row_digests(rows.filter(may_repeat), old["identity"]) if known else []
                repeats = pl.Series([_take_one(known, each) for each in digests], dtype=pl.Boolean)
                is_new = is_new.scatter(may_repeat.arg_true().filter(repeats), False)
            if is_new.all():
                kept.append(path)
            elif is_new.any():
                kept.append(str(Path(path).with_stem(uuid.uuid4().hex)))
                write_parquet(scan([path]).collect().filter(is_new).lazy(), kept[-1])
        keeps_absent = self.appends and identity == old["identity"]
        return kept, {
            "column": column,
            "is_text": schema[column] == pl.String,
            "floor": floor,
            "newest": newest,
            "identity": identity,
            "seen": base64.b64encode(seen).decode(),
            "absent": list(_absent(groups, known, floor)) if keeps_absent else [],
        }

    def _watermarks(self, paths: list[str], column: str, old: State) -> tuple[Any, Any]:
        """The next `floor` and `newest`."""
        floors, greatest = [old["floor"]], [old["newest"]]
        for path in paths:
            position = _cursor_values(path, column).drop_nulls()
            if position.is_empty():
                continue
            greatest.append(position.max())
            if old["newest"] is not None and _time_kind(old["newest"]) != _time_kind(greatest[-1]):
                raise Refusal(
                    f"its cursor {column!r} has changed its type. CAST it back in the query to "
                    f"keep its position. {_OR_RESET}"
                )
            lookback = self._lookback_for(position)
            # A mistaken date in the future must not carry the cursor past all that follows.
            if (latest := _without_future(position).max()) is not None:
                floors.append(_subtract(_allow_for_clock_change(latest), lookback))
        return _greatest(floors), _greatest(greatest)

    def _lookback_for(self, position: pl.Series) -> Lookback:
        is_time = position.dtype.is_temporal()
        if self.lookback is None:
            return _TIME_LOOKBACK if is_time else _NUMBER_LOOKBACK
        if self.lookback and isinstance(self.lookback, timedelta) != is_time:
            wanted = "a timedelta, or text such as '10m'" if is_time else "a number"
            raise Refusal(
                f"its cursor {position.name!r} is {position.dtype}. Make lookback {wanted}"
            )
        return self.lookback or (timedelta() if is_time else 0)


def match_states(queries: Sequence[str], saved: Sequence[State]) -> list[State | None]:
    """The saved state of each query, or None for a new one.

    States are matched by the query's text, so reordering is safe. An edited query keeps the state
    that was saved at its position in the list.
    """
    digests = list(map(query_digest, queries))
    by_text = {state["query"]: state for state in saved}
    edited = {at: state for at, state in enumerate(saved) if state["query"] not in digests}
    return [by_text.get(digest, edited.get(at)) for at, digest in enumerate(digests)]


def tag_state(query: str, old: State | None, new: State, notice: Callable[[str], Any]) -> State:
    """Add the query's digest to its next state, with a notice if the query was edited."""
    if old and old["query"] != query_digest(query):
        notice(
            "A query was edited, and its cursor kept its place. If it now selects older rows too, "
            "they are not read unless you trigger with reset=True, which starts its tables over."
        )
    return {**new, "query": query_digest(query)}


def describe_range(column: str, old: Any, new: Any) -> str:
    """How far a cursor moved in one run."""
    return f"{column} {'up' if old is None else f'from {old}'} to {new}"


def query_digest(query: str) -> str:
    return hashlib.sha256(" ".join(query.split()).encode()).hexdigest()[:16]


def find_column(name: str, schema: pl.Schema, role: str) -> str:
    if (found := match_name(name, schema)) is None:
        advice = did_you_mean(name, schema) or "Add it to the SELECT"
        raise Refusal(f"it gives no column {name!r} for {role}=. {advice}")
    return found


def _cursor_values(path: str, column: str) -> pl.Series:
    values = scan([path]).select(pl.selectors.by_name(column)).collect().to_series()
    if values.dtype == pl.String:
        return parse_datetimes(values, "Choose a column of times or numbers for cursor=")
    if not (values.dtype.is_numeric() or values.dtype in (pl.Date, pl.Datetime, pl.Null)):
        raise Refusal(
            f"its cursor {column!r} is {values.dtype}. Choose a column of times or numbers"
        )
    return values.fill_nan(None) if values.dtype.is_float() else values


def _time_kind(value: Any) -> object:
    """Equal for two values if they can be compared: dates, naive times, zoned times or numbers."""
    return (type(value), bool(getattr(value, "tzinfo", None))) if isinstance(value, date) else None


def _without_future(position: pl.Series) -> pl.Series:
    if not position.dtype.is_temporal():
        return position
    return position.filter(position <= _capped_at_now(position.max()))


def _capped_at_now(value: Any) -> Any:
    """The value, or the current time if that is earlier."""
    if not isinstance(value, date):
        return value
    now = datetime.now(UTC)
    if not getattr(value, "tzinfo", None):
        now = (now + _FURTHEST_ZONE).replace(tzinfo=None)
    return min(value, now if isinstance(value, datetime) else now.date())


def _allow_for_clock_change(value: Any) -> Any:
    """Step a naive time back an hour at night, since daylight saving may be about to end.

    Doing so only at night keeps the saved state small for the rest of the day.
    """
    if isinstance(value, datetime) and not value.tzinfo and not _MORNING < value.time() < _EVENING:
        return _subtract(value, _CLOCK_CHANGE)
    return value


def _absent(
    groups: Iterable[tuple[Any, str]], unmatched: Counter[bytes], floor: Any
) -> Iterator[tuple[Any, str]]:
    """Digests of known rows that this read lacked. They may return if the table is refilled."""
    for newest, digests in groups:
        if floor is not None and (newest is None or newest < floor):
            continue  # no later read reaches these rows
        if left := b"".join(d for d in _unpack(digests) if _take_one(unmatched, d)):
            yield newest, base64.b64encode(left).decode()


def _subtract(value: Any, lookback: Any) -> Any:
    if isinstance(value, int):
        return value - math.ceil(lookback)
    if not isinstance(value, date):
        return value - type(value)(str(lookback))
    if not isinstance(value, datetime):
        lookback = timedelta(days=-(-lookback // timedelta(days=1)))
    try:
        return value - lookback
    except OverflowError:  # the year 1 often stands for "never"
        return value


def _greatest(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def _between(position: pl.Series, low: Any, high: Any) -> pl.Series:
    """Whether each value is in the range. A null always is, as its row could arrive at any time."""
    within = pl.repeat(True, len(position), eager=True)
    if position.null_count() < len(position):
        within = within if low is None else within & (position >= low)
        within = within if high is None else within & (position <= high)
    return within.fill_null(True)


def _take_one(known: Counter[bytes], digest: bytes) -> bool:
    """Use up one occurrence of a digest. Equal rows are counted, so an extra copy is new."""
    if digest not in known or not known[digest]:
        return False
    known[digest] -= 1
    return True


def _row_digests(rows: pl.DataFrame, columns: Sequence[str]) -> list[bytes]:
    # polars' own hash may change with its version, and these outlive an upgrade.
    texts = pl.DataFrame({str(at): _canonical(rows[name]) for at, name in enumerate(columns)})
    lines = texts.to_struct().struct.json_encode().cast(pl.Binary)
    return [hashlib.blake2b(line, digest_size=_DIGEST_BYTES).digest() for line in lines]


def _canonical(values: pl.Series) -> pl.Series:
    """Each value as text that does not depend on the type inferred for its batch."""
    if isinstance(values.dtype, pl.List):
        return json_text(values.list.eval(_canonical_text(pl.element(), values.dtype.inner)))
    return pl.select(_canonical_text(pl.lit(values), values.dtype)).to_series()


def _canonical_text(values: pl.Expr, dtype: Any) -> pl.Expr:
    if dtype == pl.Binary:
        return values.bin.encode("hex")
    if dtype == pl.Boolean or dtype.is_temporal():
        values = values.to_physical().cast(pl.Int64)
    text = values.cast(pl.String)
    if dtype.is_float() or dtype.is_decimal():
        return text.str.replace(r"(\.\d*?)0+$", "${1}").str.strip_suffix(".")
    return text


def _unpack(text: str) -> list[bytes]:
    packed = base64.b64decode(text)
    return [packed[at : at + _DIGEST_BYTES] for at in range(0, len(packed), _DIGEST_BYTES)]
