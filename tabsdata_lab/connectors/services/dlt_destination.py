"""Any of dlt's destinations: warehouses, lakes and databases."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import polars as pl

from tabsdata_lab.connectors.destination import DestinationPlugin
from tabsdata_lab.connectors.services.dlt_running import concealed, revealed, running
from tabsdata_lab.exceptions import DestinationConfigurationError, DestinationError
from tabsdata_lab.tableframe.frame import concat

_BATCH_ROWS = 100_000
_DELIVERIES_KEPT = 100


class DltDestination(DestinationPlugin):
    """Loads tables through dlt: one result of the function for each.

    Args:
        destination: The name of a dlt destination, such as `"snowflake"`, or a function that
            returns one.
        destination_table: A table's name, or a list of them.
        dataset: The schema or dataset that holds the tables.
        credentials: A connection string, a `td.Connection`, a secret, or a dict under dlt's names.
            By default, dlt looks in the environment and in `.dlt/secrets.toml`.
        if_table_exists: `"append"`, `"replace"`, or `"merge"` with `key`.
        key: The column or columns that identify a row.
        table_format: `"delta"` or `"iceberg"`, where the destination has them.
        options: Further keywords for the destination, such as `bucket_url`. They may hold secrets.
    """

    def __init__(
        self,
        destination: str | Callable[..., Any],
        destination_table: str | Sequence[str],
        dataset: str,
        credentials: Any = None,
        if_table_exists: Literal["append", "replace", "merge"] = "append",
        *,
        key: str | Sequence[str] | None = None,
        table_format: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(destination, str) and not callable(destination):
            raise DestinationConfigurationError(
                f"DltDestination was given {type(destination).__name__}. Give a name such as "
                "'snowflake', or a function that returns a dlt destination."
            )
        if if_table_exists not in ("append", "replace", "merge"):
            raise DestinationConfigurationError(
                f"if_table_exists is {if_table_exists!r}. Give 'append', 'replace' or 'merge'."
            )
        if (if_table_exists == "merge") != bool(key):
            raise DestinationConfigurationError(
                "key= and if_table_exists='merge' go together. Give both, or neither."
            )
        _names("destination_table", destination_table)
        _names("dataset", [dataset])
        self.destination = destination
        self.destination_table = destination_table
        self.dataset = dataset
        self.credentials = concealed(credentials, "credentials")
        self.if_table_exists = if_table_exists
        self.key = _names("key", key) if key else []
        self.table_format = table_format
        self.options = concealed(options or {})

    @property
    def write_mode(self) -> Literal["append", "replace"] | None:  # type: ignore[override]
        return None if self.if_table_exists == "merge" else self.if_table_exists

    def stream(self, working_dir: str, *results: Any) -> None:
        tables = _names("destination_table", self.destination_table)
        if len(results) != len(tables):
            raise DestinationError(
                f"The function returned {len(results)} result(s) for {len(tables)} table(s): "
                f"{', '.join(tables)}. Return one for each table, with None for a table to skip."
            )
        staged = {}
        for table, result in zip(tables, results, strict=True):
            # On disk first, so that a frame that cannot be computed fails before anything loads.
            if files := self._stage(result, working_dir):
                staged[table] = concat([pl.scan_parquet(file, glob=False) for file in files])
                self._check_keys(table, staged[table])
        for table, frame in staged.items():
            with running(working_dir, f"write {table!r} through dlt", DestinationError) as dlt:
                self._load(dlt, table, frame)

    def _check_keys(self, table: str, frame: pl.LazyFrame) -> None:
        """dlt would keep any one of the rows that share a key."""
        if missing := [name for name in self.key if name not in frame.collect_schema()]:
            raise DestinationError(
                f"The result for {table!r} has no column {missing[0]!r}. Return it, or correct key=."
            )
        if self.key:
            is_unfit = pl.struct(self.key).is_duplicated() | pl.any_horizontal(pl.all().is_null())
            for row in frame.select(self.key).filter(is_unfit).head(1).collect().to_dicts():
                raise DestinationError(
                    f"In the result for {table!r}, the key {row} is null or is repeated. Return "
                    "one row for each key."
                )

    def _load(self, dlt: Any, table: str, frame: pl.LazyFrame) -> None:
        """A pipeline for each table, since a load of several is not one transaction."""
        name = "tdlab_" + dlt.Schema("names").naming.normalize_table_identifier(table)
        pipeline = dlt.pipeline(name, destination=self._build(dlt), dataset_name=self.dataset)
        delivery, total = self._context.delivery, frame.select(pl.len()).collect().item()

        def batches() -> Iterator[Any]:
            # dlt keeps this state in the destination, and counts it once the load is complete.
            state = dlt.current.resource_state()
            if self.if_table_exists == "append":
                if delivery in state.get("deliveries", []):
                    self._context.notice(
                        f"{table!r} has these rows already, from an earlier attempt."
                    )
                    return
                state["deliveries"] = [*state.get("deliveries", []), delivery][-_DELIVERIES_KEPT:]
            done = 0
            for batch in (
                frame.collect_batches(chunk_size=_BATCH_ROWS) if total else [frame.collect()]
            ):
                yield batch.to_arrow(compat_level=pl.CompatLevel.oldest())
                done += batch.height
                self.progress(done, total, table)

        try:
            rows = dlt.resource(
                batches,
                name=table,
                columns=_hints(frame.collect_schema()),
                write_disposition=self.if_table_exists,
                primary_key=self.key or None,
                table_format=self.table_format,
            )
            pipeline.run(rows).raise_on_failed_jobs()
        finally:
            pipeline.deactivate()

    def _build(self, dlt: Any) -> Any:
        from dlt.common.destination import Destination
        from dlt.common.destination.utils import resolve_merge_strategy, resolve_replace_strategy

        options = revealed(self.options)
        if self.credentials is not None:
            options["credentials"] = revealed(self.credentials)
        destination: Any
        if isinstance(self.destination, str):
            destination = Destination.from_reference(self.destination, **options)
        else:
            destination = self.destination(**options)
        able = destination.capabilities()
        table: Any = {"name": "t", "columns": {}, "write_disposition": self.if_table_exists}
        table |= {"table_format": self.table_format} if self.table_format else {}
        if self.if_table_exists == "merge" and not resolve_merge_strategy(
            {"t": table}, table, able
        ):
            raise DestinationError(
                f"dlt's {destination.destination_name} destination cannot merge, and would append. "
                "Give table_format='delta' or 'iceberg', or another if_table_exists."
            )
        # dlt's default empties the table first, which a failed load would leave empty.
        safe: Any = "insert-from-staging"
        if self.if_table_exists == "replace" and resolve_replace_strategy(table, safe, able):
            destination.config_params.setdefault("replace_strategy", safe)
        # Left unset, dlt empties and refills the table in two transactions even so.
        if able.supports_transactions is None and able.supports_ddl_transactions:
            destination.caps_params["supports_transactions"] = True
        return destination

    def _describe(self) -> str:
        kind = self.destination if isinstance(self.destination, str) else "destination"
        tables = _names("destination_table", self.destination_table)
        return f"dlt {kind} {', '.join(f'{self.dataset}.{table}' for table in tables)}"


def _hints(schema: pl.Schema) -> dict[str, Any]:
    """dlt would take a time without a zone for UTC. Naming every column keeps their order."""
    naive = {"data_type": "timestamp", "timezone": False}
    return {
        name: dict(naive) if isinstance(dtype, pl.Datetime) and not dtype.time_zone else {}
        for name, dtype in schema.items()
    }


def _names(parameter: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise DestinationConfigurationError(f"{parameter} is {given!r}. Give a name, as text.")
    if len({name.lower() for name in names}) < len(names):
        raise DestinationConfigurationError(f"{parameter} is {given!r}. Give each name once.")
    return names
