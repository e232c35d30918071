"""What PostgreSQL's catalog says of a table that is written to, and how values get into it."""

from __future__ import annotations

import re
from typing import NamedTuple

import polars as pl

from tabsdata_lab.connectors.databases.session import Column

# Domains and arrays nest in any order. Each step takes off one of them.
ATTRIBUTES = """
WITH RECURSIVE layers AS (
    SELECT attnum, attname, atttypid, atttypmod, atttypid AS id, atttypmod AS modifier,
        false AS is_array, false AS has_domain
    FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, attname, atttypid, atttypmod, coalesce(nullif(typbasetype, 0), typelem),
        greatest(modifier, typtypmod), is_array OR typtype <> 'd', has_domain OR typtype = 'd'
    FROM layers JOIN pg_type t ON t.oid = id WHERE typtype = 'd' OR typcategory = 'A'
)
SELECT attname::text, format_type(atttypid, atttypmod), format_type(id, modifier),
    format_type(id, -1), is_array, has_domain, typcategory = 'S'
FROM layers JOIN pg_type t ON t.oid = id WHERE typtype <> 'd' AND typcategory <> 'A' ORDER BY attnum
"""

# COPY refuses views and row security, and passes by rules. A view has a rule.
NEEDS_INSERT = (
    "SELECT relhasrules OR row_security_active(oid) FROM pg_class WHERE oid = to_regclass($1)"
)

# A delete from $1 reaches its partitions, its heirs and a view's tables. $2 are emptied anyway.
CASCADES = """
WITH RECURSIVE below (above, id) AS (
    SELECT inhparent, inhrelid FROM pg_inherits
    UNION ALL
    SELECT ev_class, refobjid FROM pg_rewrite r JOIN pg_depend ON objid = r.oid
    WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
        AND ev_type IN ('1', '4')
), reached (id) AS (
    SELECT to_regclass($1)::oid UNION SELECT b.id FROM below b JOIN reached r ON above = r.id
), emptied (id) AS (
    SELECT to_regclass(name)::oid FROM unnest($2::text[]) name
    UNION SELECT inhrelid FROM pg_inherits JOIN emptied ON inhparent = id
)
SELECT conrelid::regclass::text FROM pg_constraint
WHERE confdeltype IN ('c', 'n', 'd') AND confrelid IN (TABLE reached)
    AND conrelid NOT IN (TABLE emptied)
ORDER BY conparentid
"""

LONGEST_NAME = 63
_CUT_AT = {"name": LONGEST_NAME, '"char"': 1}
# By an interval's last field. Only the duration zero is a whole number of months.
_MICROSECONDS = {"minute": 60 * 10**6, "hour": 3_600 * 10**6, "day": 86_400 * 10**6}
_MICROSECONDS |= dict.fromkeys(("month", "year"), 2**63 - 1)


class Attribute(NamedTuple):
    """A row of `ATTRIBUTES`."""

    name: str
    declared: str
    item: str  # the type inside all domains and arrays
    bare_item: str  # and that without its length or precision
    is_array: bool
    has_domain: bool
    is_text: bool

    def column(self) -> Column:
        type, item = self.declared, self.item
        digits = int(last[1]) if (last := re.search(r"(-?\d+)\)", item)) else None
        if item in ("smallint", "integer", "bigint", "money"):
            return Column(type, places=2 * (item == "money"))
        if item.startswith("numeric("):
            return Column(type, places=digits)
        if self.bare_item == "interval":
            step = 10 ** (6 - (6 if digits is None else digits))
            return Column(type, microseconds=_MICROSECONDS.get(item.split()[-1], step))
        if item.startswith("time"):
            # A time of day drops a date, and a duration's whole days.
            misreads = (pl.Datetime, pl.Duration) if self.bare_item.startswith("time ") else ()
            return Column(type, seconds=digits, misreads=misreads)
        return Column(type, seconds="date" if item == "date" else None, bytes=_CUT_AT.get(item))

    def takes_copy(self, sent: str) -> bool:
        """Binary COPY does not convert: it would take a bigint's bytes for a float's."""
        if self.has_domain or self.item == "interval day":
            return False
        if sent == "text" and self._bare in ("character varying", "bpchar", "json"):
            return True
        return re.sub(r"\(.*\)", "", sent) == self._bare

    def converted(self, quoted: str, sent: str) -> str:
        """What an INSERT selects, so that it can be assigned to this column."""
        given, wanted = sent.removesuffix("[]"), self._bare
        if sent != "text" and wanted in ("json", "jsonb"):
            return f"to_{wanted}({quoted})"
        if given == "text" and self.bare_item == "timestamp without time zone":
            wanted = wanted.replace("without", "with")  # or an offset would be ignored
        # A cast to a domain, or to a length, would cut text short where an assignment fails.
        if given == "text" and (self.is_array or not self.is_text):
            return f"CAST({quoted} AS {wanted})"
        if given in ("real", "double precision") and self.bare_item == "numeric":
            # Directly, it keeps only 15 digits.
            return f"CAST(CAST({quoted} AS text{'[]' * self.is_array}) AS {wanted})"
        if given == "interval" and self.item == "interval day":
            return f"justify_hours({quoted})"  # it drops hours, and a duration is sent as those
        return quoted

    @property
    def _bare(self) -> str:
        return self.bare_item + "[]" * self.is_array
