"""Added, removed and changed rows, with the changed cells marked."""

from __future__ import annotations

from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import polars as pl

from tabsdata_lab.notebook.widgets import cells
from tabsdata_lab.notebook.widgets.view import State, View

if TYPE_CHECKING:
    from tabsdata_lab.query.diff import Diff, Kind

_KINDS: tuple[Kind, ...] = ("changed", "added", "removed")
_CONTEXT = 20  # characters shown before the first difference between two long values


class DiffView(View):
    kind = "diff"

    def __init__(self, diff: Diff) -> None:
        super().__init__()
        self.diff = diff

    def text(self) -> str:
        return self.diff.summary()

    def html(self) -> str:
        parts, changes = [cells.paragraph(self.text())], self.diff.schema_changes
        if changes.height:
            parts.append(cells.static_table(changes.columns, changes.fill_null("").rows()))
        for kind, page in self._first_pages.items():
            parts += [cells.paragraph("", kind.title()), cells.static_grid(page)]
        return "".join(parts)

    def state(self) -> State:
        return {
            "old": self.diff.old,
            "new": self.diff.new,
            "key": self.diff.key or [],
            "counts": self.diff.counts,
            "schema": self.diff.schema_changes.to_dicts(),
            "pages": self._first_pages,
        }

    def on_page(self, kind: Kind, offset: int = 0) -> cells.Grid:
        rows, total = self.diff.page(kind, offset, cells.PAGE_ROWS), self.diff.counts[kind]
        return (self._changed if kind == "changed" else cells.grid)(rows, total, offset)

    @cached_property
    def _first_pages(self) -> dict[Kind, cells.Grid]:
        return {kind: self.on_page(kind) for kind in _KINDS if self.diff.counts[kind]}

    def _changed(self, rows: pl.DataFrame, total: int, offset: int) -> cells.Grid:
        """The key, the columns that changed in any row, and then the others."""
        key, changes = self.diff.key or (), self.diff.changes_by_column
        flags = [set(names) for names in rows[self.diff.flags].to_list()]
        page = cells.grid(pl.DataFrame([rows[name] for name in key]), total, offset)
        page["rows"] = [list(row) for row in page["rows"]]
        page["width"] += len(self.diff.pairs)
        ordered = sorted(self.diff.pairs, key=lambda name: name not in changes)
        for name in ordered[: cells.MOST_COLUMNS]:
            old, new = (rows[side] for side in self.diff.pairs[name])
            page["columns"].append(cells.heading(name, new.dtype) | {"changes": changes.get(name)})
            shown = _marked(name, flags, old, new) if name in changes else cells.clipped_texts(new)
            for row, cell in zip(page["rows"], shown, strict=True):
                row.append(cell)
        return page


def _marked(name: str, flags: list[set[str]], old: pl.Series, new: pl.Series) -> list[Any]:
    """A column's cells, with both values in each row where it changed."""
    rows = zip(flags, cells.texts(old), cells.texts(new), strict=True)
    return [_pair(was, now) if name in changed else cells.clip(now) for changed, was, now in rows]


def _pair(old: str | None, new: str | None) -> tuple[str | None, str | None]:
    """Both values, cut so that where they first differ is in sight."""
    shared = len(commonprefix([old or "", new or ""]))  # noqa: RUF071
    start = shared - _CONTEXT if shared > 2 * _CONTEXT else 0
    return cells.clip(old, start), cells.clip(new, start)
