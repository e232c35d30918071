"""What the reader cannot report of a sheet: a vast extent, and formulas without results."""

from __future__ import annotations

import posixpath
import re
import zipfile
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


def inspect_sheet(file: InputFile, position: int, name: str, staging: Staging) -> None:
    """Only .xlsx and .xlsm keep a sheet as this XML."""
    if not zipfile.is_zipfile(file.path):
        return
    place = f"Sheet {name!r} of {file.name!r}"
    with zipfile.ZipFile(file.path) as archive:
        if (member := _member(archive, position)) is None:
            return
        with archive.open(member) as sheet:
            block = sheet.read(BLOCK_BYTES)
            _check_extent(place, block)
            while block and not (found := b"</f>" in block and _UNCALCULATED.search(block)):
                more = sheet.read(BLOCK_BYTES)
                block = more and block[-10_000:] + more
    if block and found:
        staging.notice(
            f"{place} has formulas that were never calculated, as in cell {found[1].decode()}, and "
            "they read as null. Open it in a spreadsheet and save."
        )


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
    if extent := _EXTENT.search(sheet_start):
        width = sum((letter - 64) * 26**i for i, letter in enumerate(reversed(extent[1])))
        if width * int(extent[2]) > _MAX_CELLS:
            raise SourceError(
                f"{place} reaches to cell {(extent[1] + extent[2]).decode()}, past the limit of "
                f"{_MAX_CELLS:,} cells. Delete the stray rows and columns."
            )
