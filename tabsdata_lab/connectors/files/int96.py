"""The INT96 timestamps that Spark and Hive write to Parquet.

polars reads them as nanoseconds, and gives a day in 2262 for any outside 1677 to 2262, such as the
usual 9999-12-31. Microseconds reach far enough, and are all that Spark has.
"""

from __future__ import annotations

from pathlib import Path

import polars as pl
from pyarrow import ArrowNotImplementedError
from pyarrow.parquet import ParquetFile

from tabsdata_lab.connectors.files.exactness import series_within
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.tableframe.frame import scan

_OUT_OF_RANGE = 2**63 - 1


def _has_int96(path: Path) -> bool:
    try:
        with ParquetFile(path) as source:
            return any(leaf.physical_type == "INT96" for leaf in source.schema)
    except ArrowNotImplementedError:  # Int128, from polars, which writes no INT96
        return False


def needs_microseconds(path: Path, columns: list[str], file: str) -> bool:
    """`columns` are those in which polars finds nanoseconds."""
    if not _has_int96(path):
        return False
    distant = fine = None
    for batch in scan([str(path)]).select(pl.selectors.by_name(columns)).collect_batches():
        for column in batch:
            for moments in series_within(column):
                if isinstance(moments.dtype, pl.Datetime) and moments.dtype.time_unit == "ns":
                    ticks = moments.to_physical()
                    distant = column.name if (ticks == _OUT_OF_RANGE).any() else distant
                    has_nanos = ((ticks % 1000 != 0) & (ticks != _OUT_OF_RANGE)).any()
                    fine = column.name if has_nanos else fine
    if distant is not None and fine is not None:
        raise SourceError(
            f"Column {distant!r} of {file!r} has times outside the years 1677 to 2262, and column "
            f"{fine!r} has nanoseconds, which reach no further. Export it with microseconds."
        )
    return fine is None
