"""What the reader cannot report of a sheet: a vast extent, and values that it leaves out."""

from __future__ import annotations

import posixpath
import re
import zipfile
from collections.abc import Iterator
from datetime import time
from typing import Any
from xml.etree import ElementTree

from tabsdata_lab.connectors.files.staging import InputFile, Staging
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES

_MAX_CELLS = 100_000_000
_WORKBOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+[0-9]+:([A-Z]+)([0-9]+)"')
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+[0-9]+)"(?![^>]*t="str")[^<]*<f[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]+([0-9]+):[A-Z]+(?!\2")[0-9]+)"')
_NEGATIVE = re.compile(rb'<c r="([A-Z]+)([0-9]+)"[^<]*(?:<f[^<]*(?:</f>)?)?<v>-')


def inspect_sheet(file: InputFile, position: int, name: str, staging: Staging) -> None:
    place, formula, merged = f"Sheet {name!r} of {file.name!r}", None, None
    for number, block in enumerate(_xml_of(file, position)):
        if number == 0:
            _check_extent(place, block)
        formula = formula or (b"</f>" in block and _UNCALCULATED.search(block))
        merged = merged or (b"mergeCell " in block and _MERGED_DOWN.search(block))
    if formula:
        staging.notice(
            f"{place} has formulas that were never calculated, as in cell {formula[1].decode()}, "
            "and they read as null. Open it in a spreadsheet and save."
        )
    if merged:
        staging.notice(
            f"{place} has cells merged over several rows, as in {merged[1].decode()}, and only the "
            "first row gets the value. If it holds for all, use .forward_fill() in the function, "
            "or save without merging, as pandas does with merge_cells=False."
        )


def refuse_early_dates(file: InputFile, position: int, name: str, rows: list[list[Any]]) -> None:
    """The reader gives only the time of day of a negative date, and writers differ on its day."""
    if not any(time in map(type, row) for row in rows):
        return
    for block in _xml_of(file, position):
        for letters, line in _NEGATIVE.findall(block) if b"<v>-" in block else ():
            if type(rows[int(line) - 1][_column_number(letters) - 1]) is time:
                raise SourceError(
                    f"Cell {(letters + line).decode()} of sheet {name!r} of {file.name!r} holds a "
                    "date before 1900 or a negative time, which a sheet cannot tell exactly. Save "
                    "its column as text, or use another format."
                )


def _xml_of(file: InputFile, position: int) -> Iterator[bytes]:
    """Blocks that overlap. Only .xlsx and .xlsm keep a sheet as this XML."""
    if not zipfile.is_zipfile(file.path):
        return
    with zipfile.ZipFile(file.path) as archive:
        if (member := _member(archive, position)) is None:
            return
        with archive.open(member) as sheet:
            block = b""
            while more := sheet.read(BLOCK_BYTES):
                yield (block := block[-10_000:] + more)


def _member(archive: zipfile.ZipFile, position: int) -> str | None:
    members = {name.lower(): name for name in archive.namelist()}  # their case does not count
    if not {_WORKBOOK, _LINKS} <= members.keys():
        return None
    book, links = (ElementTree.fromstring(archive.read(members[n])) for n in (_WORKBOOK, _LINKS))
    sheet = book.findall("{*}sheets/{*}sheet")[position]
    ids = [value for key, value in sheet.items() if key.endswith("}id")]
    target = next((link.get("Target", "") for link in links if link.get("Id") in ids), "")
    return members.get(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/").lower())


def _check_extent(place: str, sheet_start: bytes) -> None:
    """The reader makes room for every cell up to the last, however few are filled."""
    extent = _EXTENT.search(sheet_start)
    if extent and _column_number(extent[1]) * int(extent[2]) > _MAX_CELLS:
        raise SourceError(
            f"{place} reaches to cell {(extent[1] + extent[2]).decode()}, past the limit of "
            f"{_MAX_CELLS:,} cells. Delete the stray rows and columns."
        )


def _column_number(letters: bytes) -> int:
    return int(sum((letter - 64) * 26**i for i, letter in enumerate(reversed(letters))))
