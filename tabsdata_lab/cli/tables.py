"""Rows as aligned columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from tabsdata_lab.cli.terminal import one_line
from tabsdata_lab.operations.encoding import as_text
from tabsdata_lab.query.batches import Rows

GAP = "  "
NARROWEST = 16  # no column is cut to less
WIDEST_PADDING = 80  # one long value must not lengthen every line


def table_lines(rows: Rows, room: int | None, null: str = "null") -> Iterator[str]:
    """Given `room`, text is cut to fit it; numbers and times never are. The first batch sets the
    widths, so that the rest can stream."""
    names = [one_line(name) for name in rows.schema]
    numeric = [dtype.is_numeric() for dtype in rows.schema.values()]
    cuttable = [
        room is not None and not (dtype.is_numeric() or dtype.is_temporal())
        for dtype in rows.schema.values()
    ]
    widths: list[int] | None = None

    def lines(columns: Sequence[list[str]], widths: list[int]) -> str:
        fitted = map(_fitted, columns, widths, numeric, cuttable)
        return "".join(f"{GAP.join(cells).rstrip()}\n" for cells in zip(*fitted, strict=True))

    def header(widths: list[int]) -> str:
        return lines([[name, "-" * n] for name, n in zip(names, widths, strict=True)], widths)

    for batch in rows.batches:
        columns = [list(map(one_line, column.fill_null(null))) for column in as_text(batch)]
        if widths is None and batch.height:
            widths = _widths(names, columns, cuttable, room)
            yield header(widths)
        yield lines(columns, widths) if widths else ""
    if widths is None:
        yield header(list(map(cell_len, names)))


def _widths(
    names: list[str], columns: list[list[str]], cuttable: list[bool], room: int | None
) -> list[int]:
    wanted = [
        max(map(cell_len, [name, *cells])) for name, cells in zip(names, columns, strict=True)
    ]
    if room is None:
        return [min(width, WIDEST_PADDING) for width in wanted]
    for most in range(max(room, NARROWEST), NARROWEST - 1, -1):
        widths = [min(n, most) if cut else n for n, cut in zip(wanted, cuttable, strict=True)]
        if sum(widths) + len(GAP) * (len(widths) - 1) <= room:
            break
    return widths


def _fitted(cells: list[str], width: int, to_the_right: bool, cuttable: bool) -> Iterator[str]:
    for cell in cells:
        spare = width - (len(cell) if cell.isascii() else cell_len(cell))
        if spare < 0 and cuttable:
            yield f"{set_cell_size(cell, width - 1)}…"
        else:
            yield " " * spare + cell if to_the_right else cell + " " * spare
