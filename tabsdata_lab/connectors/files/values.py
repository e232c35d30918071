"""Columns from values that carry their own types, as those of JSON and of a sheet do."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from tabsdata_lab.connectors.files.columns import Conventions
from tabsdata_lab.connectors.files.draft import SAMPLE_ROWS, Draft, Objects, Place, declared_type
from tabsdata_lab.connectors.files.errors import shown
from tabsdata_lab.connectors.files.formats import Schema
from tabsdata_lab.connectors.files.staging import MAX_NESTING, Staging, check_width, too_deep
from tabsdata_lab.exceptions import SourceError


class Batch(NamedTuple):
    rows: int
    columns: Mapping[str, Sequence[Any] | pl.Series]  # a series has the type found so far


TypeSoFar = Callable[[], Any]  # gives Arrow's type for a record like those read until now


class Digits(str):
    """A number that no float holds exactly, as it was written."""


_TYPES = {
    frozenset[type](): pa.null(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({str}): pa.large_string(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({date, datetime}): pa.timestamp("us"),
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
}


@dataclass
class _Shape:
    """All that has been seen at one place in the records."""

    examples: dict[type, Any] = field(default_factory=dict)
    counts: dict[type, int] = field(default_factory=dict)
    fields: dict[str, _Shape] = field(default_factory=dict)
    item: _Shape | None = None
    largest: int = 0

    def absorb(self, values: Sequence[Any], file: str, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise too_deep(file)
        kinds = dict.fromkeys(map(type, values))
        for kind in kinds:
            if kind is NoneType:
                continue
            same: Any = values if len(kinds) == 1 else [v for v in values if type(v) is kind]
            self.examples.setdefault(kind, same[0])
            self.counts[kind] = self.counts.get(kind, 0) + len(same)
            if kind is int:
                self.largest = max(self.largest, min(same), max(same), key=_magnitude)
            elif kind is list:
                self.item = self.item or _Shape()
                self.item.absorb(list(chain.from_iterable(same)), file, depth + 1)
            elif kind is dict:
                for key, column in columns_of(same, file).items():
                    self.fields.setdefault(key, _Shape()).absorb(column, file, depth + 1)
                check_width(file, len(self.fields))

    def absorb_typed(self, values: pl.Series) -> None:
        """As `absorb`, for values that change no type."""
        values = values.drop_nulls() if values.has_nulls() else values
        if values.is_empty():
            return
        kind: Any = values.dtype.to_python()
        if kind not in self.examples:
            self.examples[kind] = values[0]
        self.counts[kind] = self.counts.get(kind, 0) + len(values)
        if kind is int:
            ends: Any = values.min(), values.max()
            self.largest = max(self.largest, *ends, key=_magnitude)
        elif kind is list and self.item:
            self.item.absorb_typed(values.explode())
        elif kind is dict:
            for part in values.struct.unnest():
                if part.name in self.fields:  # and not only in a type that was lent
                    self.fields[part.name].absorb_typed(part)

    def odd_one(self) -> Any:
        """A value that keeps the others from sharing a type, if there is one."""
        kinds = frozenset(self.examples)
        if kinds not in _TYPES and not (len(kinds) == 1 and kinds <= {list, dict}):
            return self.examples[min(reversed(self.counts), key=self.counts.__getitem__)]
        if _magnitude(self.largest) >= 2 ** (53 if float in kinds else 63):
            return self.largest
        return None

    def arrow_type(self, place: Place, lent: Objects) -> Any:
        if self.odd_one() is not None:
            return pa.large_string()
        if self.item is not None:
            return pa.large_list(self.item.arrow_type((*place, None), lent))
        if self.fields:
            return pa.struct(
                {key: shape.arrow_type((*place, key), lent) for key, shape in self.fields.items()}
            )
        if dict in self.examples and place in lent:
            return lent[place].arrow_type(place, lent)
        # Parquet has no place for an object without keys.
        return _TYPES.get(frozenset(self.examples), pa.large_string())

    def objects(self, place: Place) -> Iterator[tuple[Place, _Shape | None]]:
        if self.odd_one() is not None:
            return
        if dict in self.examples:
            yield place, self if self.fields else None
        if self.item is not None:
            yield from self.item.objects((*place, None))
        for key, shape in self.fields.items():
            yield from shape.objects((*place, key))

    def oddities(self, place: str) -> Iterable[tuple[str, Any]]:
        if (value := self.odd_one()) is not None:
            yield place, value
            return
        if self.item is not None:
            yield from self.item.oddities(f"{place}[]")
        for key, shape in self.fields.items():
            yield from shape.oddities(f"{place}.{key}")


def _magnitude(number: int) -> int:
    return number if number >= 0 else ~number


def columns_of(records: Sequence[dict[str, Any]], file: str) -> dict[str, list[Any]]:
    keys = dict.fromkeys(chain.from_iterable(records))
    check_width(file, len(keys))
    return {key: [record.get(key) for record in records] for key in keys}


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def to_series(values: Sequence[Any], arrow_type: Any) -> pl.Series:
    try:
        array = pa.array(values, arrow_type)
    except (pa.ArrowException, TypeError):
        array = pa.array([_fitted(value, arrow_type) for value in values], arrow_type)
    return pl.Series(array)


def _fitted(value: Any, arrow_type: Any) -> Any:
    if value is None:
        return None
    if pa.types.is_large_string(arrow_type):
        return as_text(value)
    if pa.types.is_large_list(arrow_type):
        return [_fitted(item, arrow_type.value_type) for item in value]
    if pa.types.is_struct(arrow_type):
        return {part.name: _fitted(value.get(part.name), part.type) for part in arrow_type}
    if pa.types.is_map(arrow_type):
        return {key: _fitted(item, arrow_type.item_type) for key, item in value.items()}
    if pa.types.is_timestamp(arrow_type) and type(value) is date:
        return datetime.combine(value, time())
    return value


def draft_of_values(
    file: str,
    batches: Callable[[TypeSoFar], Iterable[Batch]],
    schema: Schema | None,
    staging: Staging,
    advice: Callable[[str, Any], str] | None = None,
    lent: Objects | None = None,
) -> Draft:
    """Read the batches once, and again those before one that changes a type."""
    shapes: dict[str, _Shape] = {}
    samples: dict[str, list[str]] = {}

    def type_of(column: str) -> Any:
        declared = declared_type(schema, column)
        nested = isinstance(declared, pl.DataType) and declared.is_nested()
        if declared is None or nested:
            return shapes[column].arrow_type((column,), lent or {})
        return pa.large_string()

    def type_so_far() -> Any:
        return pa.struct({name: type_of(name) for name in shapes})

    def convert(batch: Batch) -> pl.LazyFrame:
        columns = {}
        for position, name in enumerate(shapes):
            values = batch.columns[name] if name in batch.columns else [None] * batch.rows
            column = values if isinstance(values, pl.Series) else to_series(values, type_of(name))
            columns[str(position)] = column
            if column.dtype == pl.String and not samples.get(name):
                samples[name] = column.drop_nulls().head(SAMPLE_ROWS).to_list()
        return staging.spill(pl.DataFrame(columns))

    try:
        parts: list[pl.LazyFrame] = []
        count = outdated = 0
        for batch in batches(type_so_far):
            for name, values in batch.columns.items():
                if isinstance(values, pl.Series):
                    shapes[name].absorb_typed(values)
                else:
                    shapes.setdefault(name, _Shape()).absorb(values, file)
            check_width(file, len(shapes))
            part = convert(batch)
            if parts and part.collect_schema() != parts[-1].collect_schema():
                parts, outdated = [], count
            parts.append(part)
            count += batch.rows
        again = []
        for batch in batches(type_so_far) if outdated else ():
            again.append(convert(batch).head(outdated))
            if (outdated := outdated - batch.rows) <= 0:
                break
        parts = again + parts
    except UnicodeEncodeError as error:
        raise SourceError(
            f"{file!r} holds half of a Unicode character, in {shown(error.object)}. Correct it."
        ) from None

    for name, shape in shapes.items():
        for place, value in shape.oddities(name) if declared_type(schema, name) is None else ():
            option = f" Confirm it with schema={{{name!r}: pl.String}}." if place == name else ""
            option += advice(name, value) if advice else ""
            staging.notice(
                f"Column {place!r} of {file!r} is read as text: no other type holds both "
                f"{shown(as_text(value))} and its other values.{option}"
            )
    names = list(shapes)
    texts = {position: samples[name] for position, name in enumerate(names) if name in samples}
    rows = pl.concat(parts) if names else pl.LazyFrame()
    draft = Draft(file, lambda: rows, names, texts, Conventions(numbers=False), schema)
    draft.objects = dict(pair for name in names for pair in shapes[name].objects((name,)))
    if None in draft.objects.values():
        draft.redraft = partial(draft_of_values, file, batches, schema, staging, advice)
    return draft
