"""Tags: names for the state of the whole lab."""

from __future__ import annotations

import polars as pl
import sqlalchemy as sa

from tabsdata_lab.exceptions import Conflict, InvalidReference
from tabsdata_lab.model.graph import Graph
from tabsdata_lab.model.names import check_tag
from tabsdata_lab.model.references import RESERVED_TAGS, Tag
from tabsdata_lab.security.access import User
from tabsdata_lab.security.users import as_of_now
from tabsdata_lab.storage import users, versions
from tabsdata_lab.storage.records import now
from tabsdata_lab.storage.schema import commits, tags


def tag(db: sa.Connection, graph: Graph, user: User, name: str, move: bool) -> None:
    known, commit = versions.tag_commits(db), versions.last_commit(db)
    if known.get(check_tag(name)) == commit:
        return
    if name in known and not move:
        raise Conflict(
            f"The tag {name!r} already names an earlier state. Choose another name, or move it "
            "with replace=True."
        )
    if name in RESERVED_TAGS and name not in known:
        raise InvalidReference(
            f"{name!r} cannot name a tag, since table@{name} means something else. Choose another."
        )
    if name in known:
        _remove(db, graph, user, name)
    db.execute(tags.insert(), {"name": name, "commit": commit, "at": now()})
    users.record(db, user.name, "move tag" if name in known else "tag", name)


def untag(db: sa.Connection, graph: Graph, user: User, name: str) -> None:
    versions.commit_at(db, Tag(check_tag(name)))
    _remove(db, graph, user, name)
    users.record(db, user.name, "untag", name)


def _remove(db: sa.Connection, graph: Graph, user: User, name: str) -> None:
    """Any function may read a table at a tag, and a tag may be all that keeps a version from a vacuum."""
    as_of_now(db, user).require([*graph.tables, *graph.functions], "whose state the tag names")
    db.execute(tags.delete().where(tags.c.name == name))


def listing(db: sa.Connection) -> pl.DataFrame:
    query = sa.select(tags.c.name, commits.c.plan, tags.c.at).order_by(tags.c.at)
    rows = db.execute(query.outerjoin(commits, commits.c.id == tags.c.commit))
    schema = pl.Schema(
        {"tag": pl.String(), "plan": pl.Int64(), "tagged_at": pl.Datetime("us", "UTC")}
    )
    return pl.DataFrame([tuple(row) for row in rows], schema, orient="row")
