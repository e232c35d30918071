"""Appending through dlt once, although it commits the rows and its record of them apart.

The table's size goes into dlt's state at the destination before the rows do. An attempt that finds
that note without a record of the load goes ahead only if the size is still the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tabsdata_lab.exceptions import DestinationError

_DELIVERIES_KEPT = 100
_COMPLETE = "complete"


class Append:
    def __init__(self, dlt: Any, pipeline: Any, table: str, rows: int, delivery: str) -> None:
        self._dlt, self._pipeline = dlt, pipeline
        self._table, self._rows, self._delivery = table, rows, delivery

    def begin(self, if_unsure: str) -> bool:
        """False if the rows are there already."""
        size, unit = self._size()
        noted: Any = None

        def note() -> Iterator[Any]:
            nonlocal noted
            noted = self._deliveries().get(self._delivery)
            if noted is not None and noted not in (_COMPLETE, size):
                # Growth by just these rows proves nothing: it may be another writer's.
                if if_unsure == "fail":
                    raise DestinationError(
                        f"An attempt to append {self._rows:,} row(s) to {self._table!r} was cut "
                        f"short, and the table has since gone from {noted:,} to {size:,} {unit}. "
                        "Look there, then recover with if_unsure='skip' if it has them all, or "
                        "if_unsure='append' if it has none. Or remove what arrived, and recover."
                    )
                noted = _COMPLETE if if_unsure == "skip" else size
            self._deliveries()[self._delivery] = _COMPLETE if noted == _COMPLETE else size
            yield from ()

        self._pipeline.run(self._dlt.resource(note, name="tdlab_note")).raise_on_failed_jobs()
        return bool(noted != _COMPLETE)

    def complete(self) -> None:
        """Call it from the resource with the rows. dlt counts it only once they have loaded."""
        deliveries = self._deliveries()
        deliveries[self._delivery] = _COMPLETE
        for old in list(deliveries)[:-_DELIVERIES_KEPT]:
            del deliveries[old]

    def _deliveries(self) -> dict[str, Any]:
        deliveries: dict[str, Any] = self._dlt.current.source_state().setdefault("deliveries", {})
        return deliveries

    def _size(self) -> tuple[int, str]:
        from dlt.common.destination.exceptions import DestinationUndefinedEntity
        from dlt.destinations.job_client_impl import SqlJobClientBase

        with self._pipeline.destination_client() as client:
            table = client.schema.naming.normalize_tables_path(self._table)
            if hasattr(client, "list_table_files"):
                try:
                    return len(client.list_table_files(table)), "files"
                except DestinationUndefinedEntity:
                    return 0, "files"
            if not isinstance(client, SqlJobClientBase):
                return 0, "nothing that can be counted"
            name = client.sql_client.make_qualified_table_name(table)
            try:
                counted: Any = client.sql_client.execute_sql(f"SELECT COUNT(*) FROM {name}")
            except DestinationUndefinedEntity:
                return 0, "rows"
            return int(counted[0][0]), "rows"
