"""From Salesforce's records to frames, typed by the object's description and not by the values."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from tabsdata_lab.connectors.services.salesforce_api import Session
from tabsdata_lab.connectors.services.soql import Query

_TYPES: dict[str, type[pl.DataType]] = {
    "boolean": pl.Boolean,
    **dict.fromkeys(["int", "long"], pl.Int64),
    **dict.fromkeys(["double", "currency", "percent"], pl.Float64),
}


class Records:
    """Makes the frames of one query. `more_fields` were selected beside the query's own."""

    def __init__(self, session: Session, query: Query, more_fields: list[str]) -> None:
        self._session = session
        self._query = query
        self._kinds: dict[str, str] = {}
        for path, alias in (*query.fields, *((field, None) for field in more_fields)):
            if found := self._describe(path):
                name, kind = found
                # A group's field comes without the relationships that lead to it.
                self._kinds[alias or (name.rpartition(".")[2] if query.is_grouped else name)] = kind

    def frame(self, records: list[dict[str, Any]]) -> pl.DataFrame:
        rows = [dict(self._flattened(record)) for record in records]
        names = dict.fromkeys([*self._kinds, *(name for row in rows for name in row)])
        # A record without a parent has a null in place of all the parent's fields.
        parents = {name[:at] for name in names for at, sign in enumerate(name) if sign == "."}
        return pl.DataFrame(
            [
                _column(name, [row.get(name) for row in rows], self._kind(name))
                for name in names
                if name not in parents
            ]
        )

    def _kind(self, name: str) -> str | None:
        if name not in self._kinds and self._query.has_field_groups:
            return (self._describe(name) or (None, None))[1]
        return self._kinds.get(name)

    def _describe(self, path: str) -> tuple[str, str] | None:
        """A field's path as Salesforce spells it, and its type."""
        object, spelled = self._query.object, []
        *links, last = path.lower().split(".")
        for link in links:
            field = self._field(object, "relationshipName", link)
            if not field or not (targets := field["referenceTo"]):
                return None
            spelled.append(field["relationshipName"])
            # What several kinds of parent have in common is described by the object `Name`.
            object = targets[0] if len(targets) == 1 else "Name"
        field = self._field(object, "name", last)
        return (".".join([*spelled, field["name"]]), field["type"]) if field else None

    def _field(self, object: str, key: str, name: str) -> dict[str, Any] | None:
        fields = self._session.fields(object)
        return next((field for field in fields if (field.get(key) or "").lower() == name), None)

    def _flattened(self, record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in record.items():
            if name == "attributes":
                continue
            if isinstance(value, dict) and "attributes" in value:
                yield from self._flattened(value, f"{prefix}{name}.")
            elif isinstance(value, dict | list):
                yield prefix + name, json.dumps(self._nested(value), ensure_ascii=False)
            else:
                yield prefix + name, value

    def _nested(self, value: Any) -> Any:
        """A subquery has pages of its own."""
        if not isinstance(value, dict):
            return value
        if "records" in value and "done" in value:
            pages = self._session.continued(value)
            return [self._nested(record) for page in pages for record in page["records"]]
        return {name: self._nested(item) for name, item in value.items() if name != "attributes"}


def _column(name: str, values: list[Any], kind: str | None) -> pl.Series:
    if kind is None:  # an aggregate, or another function's result
        return pl.Series(name, values, strict=False)
    if kind in _TYPES:
        return pl.Series(name, values, _TYPES[kind])
    # A field of any type may hold a number in one record and text in the next.
    texts = [item if item is None or isinstance(item, str) else json.dumps(item) for item in values]
    column = pl.Series(name, texts, pl.String)
    if kind == "datetime":
        return column.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", time_zone="UTC")
    if kind == "time":
        return column.str.to_time("%H:%M:%S%.fZ")
    return column.str.to_date("%Y-%m-%d") if kind == "date" else column
