"""Binding values to a query that PostgreSQL streams.

COPY takes no parameters, and without it the driver holds the whole result in memory. So each value
is bound to a setting of the transaction, which the query then reads.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from tabsdata_lab.connectors.databases.queries import Bound, Query
from tabsdata_lab.connectors.databases.values import Unfit

Run = Callable[..., list[Any]]

_PARAMETER_TYPES = {
    bool: "boolean",
    float: "double precision",
    Decimal: "numeric",
    date: "date",
    time: "time",
    uuid.UUID: "uuid",
}
# An error would end the transaction, and its snapshot, so the server catches it and leaves its text.
_TRY_STATEMENT = """DO $$ BEGIN
    EXECUTE current_setting('tdlab.statement');
    PERFORM set_config('tdlab.statement', '', true);
EXCEPTION WHEN indeterminate_datatype THEN
    PERFORM set_config('tdlab.statement', SQLERRM, true);
END $$"""


def bind(run: Run, query: Query) -> str:
    """The query as text that COPY can run."""
    values = {
        at: part.value
        for at, part in enumerate(query)
        if isinstance(part, Bound) and part.value is not None
    }
    types = {at: _parameter_type(value) for at, value in values.items()}
    if None in types.values():
        types = _inferred(run, query, types)
    for at, value in values.items():
        _set(run, f"p{at}", str(value))
    return _filled(
        query, {at: f"CAST(current_setting('tdlab.p{at}') AS {types[at]})" for at in values}
    )


def _set(run: Run, name: str, value: str) -> None:
    run(f"SELECT set_config('tdlab.{name}', $1, true)", value)


def _inferred(run: Run, query: Query, types: dict[int, str | None]) -> dict[int, str | None]:
    """Text takes the type that its place in the query calls for, as a literal would."""
    places, name = list(types), f"tdlab_{uuid.uuid4().hex}"
    while True:
        marks = {
            at: f"CAST(${number} AS {types[at]})" if types[at] else f"${number}"
            for number, at in enumerate(places, 1)
        }
        _set(run, "statement", f"PREPARE {name} AS {_filled(query, marks)}")
        run(_TRY_STATEMENT)
        complaint = run("SELECT current_setting('tdlab.statement')")[0][0]
        if not complaint:
            break
        number = re.search(r"\$(\d+)", complaint)
        if not number or types[places[int(number[1]) - 1]]:
            raise Unfit(f"{complaint}. Give it a type with CAST")
        types[places[int(number[1]) - 1]] = "text"
    found = run(
        "SELECT format_type(type, -1) FROM pg_prepared_statements, unnest(parameter_types) "
        f"WITH ORDINALITY p(type, place) WHERE name = '{name}' ORDER BY place"
    )
    run(f"DEALLOCATE {name}")
    return {at: row[0] for at, row in zip(places, found, strict=True)}


def _parameter_type(value: Any) -> str | None:
    if isinstance(value, datetime):
        return "timestamptz" if value.tzinfo else "timestamp"
    if type(value) is int:
        return "integer" if abs(value) < 2**31 else "bigint" if abs(value) < 2**63 else "numeric"
    return _PARAMETER_TYPES.get(type(value))


def _filled(query: Query, marks: dict[int, str]) -> str:
    return "".join(
        marks.get(at, "NULL") if isinstance(part, Bound) else part for at, part in enumerate(query)
    )
