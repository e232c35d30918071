"""A lab's catalog and folder, together."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

import sqlalchemy as sa

from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.storage import registry, schema
from tabsdata_lab.storage.catalog import Catalog
from tabsdata_lab.storage.folder import CATALOG, Folder


class Store:
    def __init__(self, root: Path) -> None:
        self.folder = Folder(root)
        self.folder.prepare()
        self.catalog = Catalog(root / CATALOG)
        self._cached: tuple[str, Graph] | None = None

    @cached_property
    def lab_id(self) -> str:
        with self.catalog.read() as db:
            return str(db.scalar(sa.select(schema.lab.c.id)))

    def graph(self, db: sa.Connection) -> Graph:
        revision = registry.revision(db)
        cached = self._cached
        if cached is None or cached[0] != revision:
            cached = self._cached = revision, registry.load_graph(db)
        return cached[1]

    def graph_changed(self, db: sa.Connection, graph: Graph | None = None) -> None:
        """Tell every reader. Passing the new graph spares this process loading it again."""
        revision = registry.touch(db)
        self._cached = None if graph is None else (revision, graph)

    def portable(self, folder: Path) -> str:
        """A folder in the project that holds the lab is stored as relative, so both can move."""
        root = self.folder.root
        if root.name.startswith(".") and folder.is_relative_to(root.parent):
            return Path(os.path.relpath(folder, root)).as_posix()
        return str(folder)

    def resolved(self, folder: str) -> str:
        return os.path.normpath(self.folder.root / folder)
