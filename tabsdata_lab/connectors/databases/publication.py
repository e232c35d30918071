"""The PostgreSQL tables whose changes are read: whether they can be, and what is known of them."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from tabsdata_lab.connectors.databases.sql import TableName
from tabsdata_lab.connectors.databases.values import Refusal
from tabsdata_lab.tableframe.changes import CHANGE

if TYPE_CHECKING:
    from tabsdata_lab.connectors.databases.dialects.postgres import PostgresSession

# The table $1, and then its partitions. `pg_partition_tree` would not keep to the snapshot.
_RELATIONS = """
WITH RECURSIVE tree (id, attached) AS (
    SELECT to_regclass($1)::oid, NULL::text
    UNION ALL SELECT inhrelid, i.xmin::text FROM pg_inherits i JOIN tree ON inhparent = id
)
SELECT json_build_object(
    'oid', id::bigint, 'name', relnamespace::regnamespace || '.' || quote_ident(relname),
    'kind', relkind, 'is_logged', relpersistence = 'p', 'file', relfilenode, 'attached', attached,
    'inherits', attached IS NOT NULL AND NOT relispartition, 'identity', relreplident,
    'is_readable', has_table_privilege(id, 'SELECT'), 'hides_rows', row_security_active(id),
    'user', quote_ident(current_user),
    'key', (
        SELECT json_agg(attname ORDER BY attname) FROM pg_index
        JOIN pg_attribute ON attrelid = id AND attnum = ANY (indkey[0 : indnkeyatts - 1])
        WHERE indrelid = id AND indisvalid AND (indimmediate OR relreplident = 'f')
            AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
    )
)::text FROM tree JOIN pg_class c ON c.oid = id ORDER BY attached IS NOT NULL, id
"""

# Renaming an enum's label, or altering a composite type, changes values but logs no row.
_COLUMNS = """
WITH RECURSIVE used (number, id) AS (
    SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0
    UNION SELECT number, inner_type FROM used JOIN pg_type t ON t.oid = id, LATERAL (
        VALUES (typbasetype), (typelem)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
    ) inside (inner_type)
)
SELECT attname::text, format_type(atttypid, atttypmod), attgenerated <> '', concat(
    attnum,
    ARRAY(SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
        WHERE adrelid = a.attrelid AND adnum = a.attnum AND a.attgenerated <> ''),
    ARRAY(SELECT enumlabel FROM used JOIN pg_enum e ON enumtypid = id
        WHERE number = a.attnum ORDER BY e.oid),
    ARRAY(SELECT f.atttypid FROM used JOIN pg_type t ON t.oid = id
        JOIN pg_attribute f ON f.attrelid = typrelid WHERE number = a.attnum ORDER BY id, f.attnum)
) FROM pg_attribute a
WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""

# A table that left the publication and came back, or whose publication was altered, has a new id.
_MEMBERS = """
SELECT prrelid::bigint, r.oid || '.' || p.xmin,
    pubinsert AND pubupdate AND pubdelete AND NOT pubviaroot
    AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
FROM pg_publication p LEFT JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname::text = $1
"""


class SourceTable(NamedTuple):
    oid: int
    name: str  # with its schema, and quoted by the server
    types: dict[str, str]  # of its columns
    key: list[str]
    files: dict[str, str]  # by the OID of it and of each partition: which file, attached when
    leaves: dict[str, str | None]  # the names of those with rows; None for one it may not read
    definition: str  # a digest


def describe(session: PostgresSession, table: TableName) -> SourceTable:
    """Refuses a table whose changes would not all be logged, each with its key."""
    quoted = session.quote_table(table)
    relations = [json.loads(row[0]) for row in session.run(_RELATIONS, quoted)]
    if not relations:
        raise Refusal(f"there is no table {quoted}. Check its name, its case and its schema")
    root, columns = relations[0], session.run(_COLUMNS, quoted)
    name, leaves = root["name"], [each for each in relations if each["kind"] != "p"]
    if not root["is_readable"]:
        raise Refusal(f"it may not read {name}. Run: GRANT SELECT ON {name} TO {root['user']}")
    if root["hides_rows"]:
        raise Refusal(
            f"row security hides some of {name}, and a row may be hidden with no change to it. "
            f"Have a superuser run: ALTER ROLE {root['user']} BYPASSRLS"
        )
    key = (leaves or relations)[0]["key"]
    for relation in leaves or relations:
        _check_logged(relation, name, key)
    for column, _, is_generated, _ in columns:
        if column == CHANGE:
            raise Refusal(f"{name} has a column {CHANGE}, as a change feed does. Rename it")
        if is_generated and column in key:
            raise Refusal(
                f"the key of {name} has the generated column {column!r}, which is not logged. "
                "Read it with td.PostgresSource"
            )
    files = {str(each["oid"]): f"{each['file']} {each['attached']}" for each in relations}
    names = {
        str(each["oid"]): each["name"] if each["is_readable"] and not each["hides_rows"] else None
        for each in leaves
    }
    types = {column[0]: column[1] for column in columns}
    digest = hashlib.sha256(json.dumps([columns, key]).encode()).hexdigest()[:16]
    return SourceTable(root["oid"], name, types, key, files, names, digest)


def _check_logged(relation: dict[str, Any], table: str, key: list[str] | None) -> None:
    name = relation["name"]
    if relation["inherits"]:
        raise Refusal(f"{name} inherits from {table}. Read that with td.PostgresSource")
    if relation["kind"] not in "rp":
        raise Refusal(
            f"{name} is no ordinary table, so its changes are not logged. Name the tables behind "
            "it, or read it with td.PostgresSource"
        )
    if not relation["is_logged"]:
        raise Refusal(f"{name} is unlogged. Run: ALTER TABLE {name} SET LOGGED")
    if not relation["key"] or relation["identity"] == "n":
        remedy = "REPLICA IDENTITY DEFAULT" if relation["key"] else "ADD PRIMARY KEY (its columns)"
        raise Refusal(
            f"{name} has no replica identity with a key, and PostgreSQL refuses to update or delete "
            f"from such a table while it is published. Run: ALTER TABLE {name} {remedy}. If it "
            "has a deferrable one, give the table REPLICA IDENTITY FULL"
        )
    if relation["key"] != key:
        raise Refusal(
            f"the partitions of {table} differ in their keys. Give it a primary key, and each "
            "partition REPLICA IDENTITY DEFAULT"
        )


def members(session: PostgresSession, publication: str) -> dict[int, str] | None:
    """The id of each table's membership, by its OID. None if there is no such publication."""
    rows = session.run(_MEMBERS, publication)
    if not all(is_whole for _, _, is_whole in rows):
        raise Refusal(
            f"the publication {publication} has settings that leave changes out. Run: DROP "
            f"PUBLICATION {publication}"
        )
    return {oid: id for oid, id, _ in rows if oid} if rows else None


def publish(
    session: PostgresSession, publication: str, tables: list[SourceTable]
) -> dict[int, str]:
    """Make the publication have just these tables. Returns its `members`."""
    found, names = members(session, publication), ", ".join(table.name for table in tables)
    if found is None:
        statement = f"CREATE PUBLICATION {publication} FOR TABLE {names}"
    elif found.keys() != {table.oid for table in tables}:
        statement = f"ALTER PUBLICATION {publication} SET TABLE {names}"
    else:
        return found
    try:
        session.run(statement)
    except Exception as error:
        if not is_denied(error):
            raise
        raise Refusal(
            "to publish tables, a user must own them and have CREATE on the database. Have one "
            f"who does run: {statement}"
        ) from None
    return members(session, publication) or {}


def is_denied(error: Exception) -> bool:
    return getattr(error, "sqlstate", None) == "42501"
