"""What polars would misread in a delimited file, without a word."""

from __future__ import annotations

import re
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.decoding import TextFile
from tabsdata_lab.connectors.files.dialect import Dialect
from tabsdata_lab.connectors.files.staging import blocks_of
from tabsdata_lab.storage.blocks import map_blocks

_LONE_RETURN = r"\r[^\n]"


def misleads_polars(text: TextFile, dialect: Dialect) -> bool:
    """It may drop a quote that has plain text on both sides, and ends no line at a lone CR."""
    quote = dialect.quote if text.has_quote else None
    if quote:
        mark = f"\\x{ord(quote):02x}"
        plain = f"[^\\x{ord(dialect.separator):02x}{mark}\\r\\n\ufeff]"
        if _holds(text.path, plain + mark + plain):
            return True
    if not (text.has_return and _holds(text.path, _LONE_RETURN)):
        return False
    return not quote or bool(dialect.comment) or _has_unquoted_return(text.path, quote.encode())


def _holds(path: Path, pattern: str) -> bool:
    def look(block: bytes) -> bool:
        return bool(pl.Series([block.decode(errors="ignore")]).str.contains(pattern).item())

    return any(map_blocks(path, look, overlap=8))


def _has_unquoted_return(path: Path, quote: bytes) -> bool:
    quoted, bare = False, b""
    for block in blocks_of(path):
        parts = block.split(quote)
        bare = bare[-1:] + quote.join(parts[quoted::2])
        quoted ^= len(parts) % 2 == 0
        if re.search(_LONE_RETURN.encode(), bare + quote * quoted):
            return True
    return False
