"""DuckDB's results as polars frames, with no value changed on the way."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa

from tabsdata_lab.exceptions import QueryError
from tabsdata_lab.query.dtypes import (
    SQL_NAMES,
    DType,
    convert,
    from_raw,
    map_leaves,
    refusal,
    sql_type,
    within,
)

BATCH_ROWS = 131_072

_AS_TEXT = pl.Object()  # marks a type that polars lacks, such as BIT or UNION
_TYPES: dict[str, DType] = {name.strip('"').lower(): dtype() for dtype, name in SQL_NAMES.items()}
_TYPES |= {
    "time": pl.Time(),
    "timestamp": pl.Datetime("us"),
    "timestamp_s": pl.Datetime("ms"),
    "timestamp_ms": pl.Datetime("ms"),
    "timestamp_ns": pl.Datetime("ns"),
    "timestamp with time zone": pl.Datetime("us", "UTC"),
    "timestamptz_ns": pl.Datetime("ns", "UTC"),
}


def polars_type(duck: Any) -> DType:
    """The polars type that holds the values of a DuckDB type."""
    if duck.id in _TYPES:
        return _TYPES[duck.id]
    if duck.id not in ("decimal", "enum", "list", "array", "map", "struct", "tuple"):
        return _AS_TEXT
    inner = [child for _, child in duck.children]
    match duck.id:
        case "decimal":
            return pl.Decimal(*inner)
        case "enum":
            return pl.Enum(inner[0])
        case "list":
            return pl.List(polars_type(inner[0]))
        case "array":
            return pl.Array(polars_type(inner[0]), inner[1])
        case "map":
            return pl.Map(*map(polars_type, inner))
    names = [name or f"element{n}" for n, (name, _) in enumerate(duck.children, start=1)]
    return pl.Struct(dict(zip(names, map(polars_type, inner), strict=True)))


def columns_of(arrow: Any) -> list[pl.Series]:
    """The columns of an Arrow table or batch, whose names may repeat."""
    return _numbered(arrow).get_columns()


def _numbered(arrow: Any) -> pl.DataFrame:
    return pl.DataFrame(arrow.rename_columns([f"c{n}" for n in range(arrow.num_columns)]))


class Result:
    """A bound query, and the polars schema of its rows.

    `stored` has, for each column, the type of the stored column that it repeats, if any.
    With `narrow`, the 128-bit integers that DuckDB makes of sums become Int64.
    """

    def __init__(
        self,
        relation: duckdb.DuckDBPyRelation,
        stored: Sequence[DType],
        real_names: Mapping[str, str],
        *,
        narrow: bool,
    ) -> None:
        names = distinct_names([real_names.get(name, name) for name in relation.columns])
        types = [polars_type(duck) for duck in relation.types]
        plain = [f"#{number}" for number in range(1, len(names) + 1)]
        exported = list(map(_exported, plain, types, names))
        self._relation = relation if exported == plain else relation.project(", ".join(exported))
        carried = [map_leaves(dtype, _text_for_unknown) for dtype in types]
        self._carried = dict(zip(names, carried, strict=True))
        self.schema = {
            name: _final_type(dtype, own, narrow)
            for name, dtype, own in zip(names, carried, stored, strict=True)
        }

    def collect(self) -> pl.DataFrame:
        return self._frame(self._relation.to_arrow_table())

    def batches(self, most_rows: int | None = None) -> Generator[pl.DataFrame, None, None]:
        relation = self._relation if most_rows is None else self._relation.limit(most_rows)
        with relation.to_arrow_reader(BATCH_ROWS) as reader:
            for batch in reader:
                yield self._frame(pa.Table.from_batches([batch]))

    def _frame(self, arrow: Any) -> pl.DataFrame:
        frame = _numbered(arrow)
        for index, (raw, name) in enumerate(zip(frame.get_columns(), self.schema, strict=True)):
            if any(map(_is_beyond_polars, arrow.column(index).chunks)):
                raise QueryError(
                    f"Column {name!r} holds an infinite date or the time 24:00, which polars "
                    "cannot. Cast it to VARCHAR, or filter those rows out."
                )
            if raw.dtype != self.schema[name]:
                frame.replace_column(index, self._converted(raw, name).alias(raw.name))
        frame.columns = list(self.schema)
        return frame

    def _converted(self, raw: pl.Series, name: str) -> pl.Series:
        carried = self._carried[name]
        if any(inner == pl.Duration for inner in within(carried)):
            raw = from_raw(raw, carried)  # Counts of microseconds, whatever the final unit.
        try:
            return from_raw(raw, self.schema[name])
        except pl.exceptions.InvalidOperationError:
            if not any(inner == pl.Int128 for inner in within(carried)):
                raise
            raise QueryError(
                f"Column {name!r} has a sum too large for a 64-bit integer. "
                "To get it as a 128-bit one, write sum(...)::HUGEINT."
            ) from None


def _text_for_unknown(dtype: DType) -> DType:
    return pl.String() if dtype == _AS_TEXT else dtype


def _final_type(dtype: DType, stored: DType, narrow: bool) -> DType:
    if stored is not None and (stored == dtype or sql_type(stored) == sql_type(dtype)):
        return stored
    if narrow:
        return map_leaves(dtype, lambda leaf: pl.Int64() if leaf == pl.Int128 else leaf)
    return dtype


def _exported(column: str, dtype: DType, name: str) -> str:
    """SQL for a column in a form that Arrow carries to polars exactly."""

    def leaf(value: str, dtype: DType) -> str:
        if dtype == pl.Duration:
            problem = refusal(
                f"Column {name!r} has an interval of months or years, which have no fixed length. "
                "Cast it to VARCHAR, or count days with date_diff."
            )
            months = f"year({value}) <> 0 OR month({value}) <> 0"
            return f"CASE WHEN {months} THEN {problem} ELSE epoch_us({value}) END"
        return f"{value}::VARCHAR" if dtype in (_AS_TEXT, pl.UInt128) else value

    return convert(column, dtype, leaf)


def _is_beyond_polars(values: Any) -> bool:
    """Whether an Arrow array holds a value that polars would turn into a null or a false date."""
    kind = values.type
    if pa.types.is_struct(kind):
        return any(_is_beyond_polars(values.field(n)) for n in range(kind.num_fields))
    if pa.types.is_nested(kind):
        return _is_beyond_polars(values.values)
    if pa.types.is_time(kind):
        return bool(pl.Series(values).null_count() != values.null_count)
    if not pa.types.is_temporal(kind):
        return False
    counts = pl.Series(values.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    infinity = 2 ** (kind.bit_width - 1) - 1
    return bool(counts.max() == infinity or counts.min() == -infinity)


def distinct_names(names: list[str]) -> list[str]:
    """Names for a frame: a second `id` becomes `id_1`."""
    taken, seen, distinct = set(names), set(), []
    for name in names:
        candidate, number = name, 0
        while name in seen and candidate in taken:
            number += 1
            candidate = f"{name}_{number}"
        seen.add(name)
        taken.add(candidate)
        distinct.append(candidate)
    return distinct
