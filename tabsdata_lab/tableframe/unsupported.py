"""The error for a name that Tabsdata has, or seems to have, and Tabsdata Lab does not."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable

import polars as pl

from tabsdata_lab.exceptions import TabsdataError, did_you_mean

_ADVICE = {
    "Read the stream in batches, on a td.CronTrigger.": "KafkaTrigger Stage stream_publisher",
    "Give trigger_by= a table's name, or a list of them.": "TablesTrigger",
    "Tables have no system columns; in SQL, a range has _version and _committed_at.": "SysCol",
    "That is a lab's method, as in lab = td.Lab().": "read sql register trigger",
    "Use td.Lab(), or td.connect(url, token).": "TabsdataServer api",
    "Give a table checks, with td.Table(name, checks=...).": "DataQuality dataquality",
    "Subclass td.SourcePlugin or td.DestinationPlugin.": "SrcPlugin DestPlugin",
    "Write Iceberg tables with td.DltDestination(..., table_format='iceberg').": "AWSGlue",
    "Load a warehouse with td.DltDestination.": (
        "SnowflakeDestination DatabricksDestination BigQueryDest BigQueryConn"
    ),
    "Call to_polars_lf() or to_polars_df() on the frame.": "to_polars",
}
_CONNECTOR_ENDINGS = ("Source", "Destination", "Src", "Dest", "Conn", "Credentials", "Secret")


class UnsupportedName(TabsdataError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `getattr` with a default still work."""


class UnsupportedImport(TabsdataError, ImportError):
    """For `from ... import`, which would replace an AttributeError's text with its own."""


def missing_name(name: str, module: str, known: Iterable[str]) -> TabsdataError:
    """What the `__getattr__` of `module` raises. `known` is the names that it does have."""
    asker = sys._getframe(1).f_back
    is_import = asker and dis.opname[asker.f_code.co_code[asker.f_lasti]] == "IMPORT_FROM"
    # A submodule that is still being imported is found only after an AttributeError.
    is_missing = is_import and f"{module}.{name}" not in sys.modules
    return (UnsupportedImport if is_missing else UnsupportedName)(
        f"{module} has no {name!r}. {_advice(name, known)}".rstrip()
        + ' "Coming from Tabsdata" (docs/coming-from-tabsdata.md) lists what is not supported.'
    )


def _advice(name: str, known: Iterable[str]) -> str:
    if name.startswith("_"):
        return ""
    for advice, names in _ADVICE.items():
        if name in names.split():
            return advice
    if name.endswith(_CONNECTOR_ENDINGS):
        return "docs/connectors.md lists the connectors; a plugin can reach any other system."
    if name in vars(pl):
        return f"Use polars' own, pl.{name}."
    return did_you_mean(name, known)
