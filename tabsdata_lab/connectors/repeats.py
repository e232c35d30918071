"""Stops a destination that appends only by default from storing the last delivery's rows again."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import polars as pl

from tabsdata_lab.connectors.plugin import DestinationPlugin
from tabsdata_lab.exceptions import Conflict

_SAMPLE_ROWS = 128


def check_not_repeated(
    destination: DestinationPlugin, tables: Iterable[tuple[str, pl.LazyFrame]]
) -> None:
    """Compare each table's rows with a sample of those last sent to it, and sample them in turn."""
    if not _appends_by_default(destination):
        return
    context = destination._context
    last = context.last_delivery or {}
    samples = dict(last)
    for table, rows in tables:
        if table in last and not context.confirmed and _repeats(rows, last[table]):
            raise Conflict(
                f"The rows for {table} include at least half of the last delivery's rows, and "
                "if_table_exists was left out, so they would be appended again. Nothing was "
                "written. Give "
                'if_table_exists="replace", or "merge" with a key, or "append" if the repeat is '
                "meant. To append it this once, recover with confirm=True."
            )
        columns = sorted(rows.collect_schema())
        # The least hashes are an even sample, whatever the order of the rows.
        least = _hashes(rows, columns).bottom_k(_SAMPLE_ROWS, by="hash").collect()["hash"]
        if len(least):
            hashes = least.unique().sort().to_list()
            samples[table] = {"polars": pl.__version__, "columns": columns, "hashes": hashes}
    context.this_delivery = samples


def _appends_by_default(destination: Any) -> bool:
    # A subclass with a constructor of its own may have chosen for its users.
    is_offered = "if_table_exists" in inspect.signature(destination.__init__).parameters
    arguments = destination._named_arguments()
    is_left_out = is_offered and bool(arguments) and "if_table_exists" not in arguments
    return is_left_out and destination.if_table_exists == "append"


def _repeats(rows: pl.LazyFrame, sample: dict[str, Any]) -> bool:
    # polars' hashes may change with its version.
    if sample["polars"] != pl.__version__ or set(sample["columns"]) - set(rows.collect_schema()):
        return False
    found = _hashes(rows, sample["columns"]).filter(pl.col("hash").is_in(sample["hashes"]))
    return 2 * found.unique().collect().height >= len(sample["hashes"])


def _hashes(rows: pl.LazyFrame, columns: list[str]) -> pl.LazyFrame:
    """Of 53 bits, which any reader of JSON keeps exactly."""
    row = pl.struct(pl.selectors.by_name(columns))
    return rows.select(hash=(row.hash() // 2048).cast(pl.Int64))
