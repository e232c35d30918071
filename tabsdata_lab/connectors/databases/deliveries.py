"""A record of appends, kept in the target database and committed with their rows.

A lab that crashes just after the commit cannot know of it, and sends the same delivery again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import polars as pl

from tabsdata_lab.connectors.databases.names import TableName
from tabsdata_lab.connectors.databases.session import Session
from tabsdata_lab.connectors.databases.values import Unfit

KEPT = 1_000  # for each set of tables
_COLUMNS = pl.Schema({"target": pl.String, "delivery": pl.String, "ordinal": pl.Int64})
_KEY = ("target", "delivery")


class Deliveries:
    def __init__(
        self, session: Session, table: TableName, targets: Sequence[TableName], delivery: str
    ) -> None:
        self._session, self._table = session, table
        # Digests are safe to write into a statement as they are.
        self._target, self._delivery = _digest(repr(list(map(str, targets)))), _digest(delivery)

    def create(self) -> None:
        session, table = self._session, self._table
        if session.columns(table) is not None:
            return
        session.lock(table)
        if session.columns(table) is None:
            types = session.column_types(pl.LazyFrame(schema=_COLUMNS), _KEY)
            statement = session.create_statement(table, types, _KEY)
            try:
                session.run(statement)
            except Exception as cause:
                reason = str(getattr(cause, "orig", cause)).partition("\n")[0]
                raise Unfit(
                    f"{table}, which keeps a delivery from being appended twice after a crash, "
                    f"cannot be created ({reason}). Give deliveries_table=None to do without, or "
                    f"have this run, and be allowed to read, insert and delete there: {statement}"
                ) from None

    def record(self) -> bool:
        """False if this delivery has arrived before."""
        run, table = self._session.run, self._session.spell(self._table)
        target, delivery, ordinal = map(self._session.quote, _COLUMNS)
        ours = f"FROM {table} WHERE {target} = '{self._target}'"
        if run(f"SELECT 1 {ours} AND {delivery} = '{self._delivery}'"):
            return False
        number = int(run(f"SELECT MAX({ordinal}) {ours}")[0][0] or 0) + 1
        run(
            f"INSERT INTO {table} ({target}, {delivery}, {ordinal}) "
            f"VALUES ('{self._target}', '{self._delivery}', {number})"
        )
        if number > KEPT:
            run(f"DELETE {ours} AND {ordinal} <= {number - KEPT}")
        return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
