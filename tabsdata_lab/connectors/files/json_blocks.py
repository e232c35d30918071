"""Parses many JSON records at once with Arrow, where their types are known already.

It gives up at anything new, wrong or inexact, which is then left to the reader in Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import json as arrow_json

from tabsdata_lab.connectors.files.exactness import series_within
from tabsdata_lab.connectors.files.readings import exact_floats

_DOCUMENT_CHARACTERS = 100_000
# Any number with an exponent, or with a fraction and over 15 digits, and perhaps some other text.
_NUMBER = r"[:,\[]\s*-?[0-9]+(?:\.[0-9]+)?[eE][-+]?[0-9]+|[:,\[]\s*-?[0-9.]{16,}"


def parse_block(text: str, seam: str, record: Any) -> pl.DataFrame | None:
    """`text` is records of the type `record`, each led by a `seam`: with a comma, in an array."""
    in_array = seam.lstrip().startswith(",")
    documents = list(_as_documents(text, seam)) if in_array else [text]
    record = _with_small_lists(record)
    data = "\n".join(documents).encode()
    schema = pa.schema({"items": pa.list_(record)} if in_array else record)
    try:
        table = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(schema, True, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    if in_array:
        if table.num_rows != len(documents):
            return None
        table = pa.Table.from_struct_array(table["items"].combine_chunks().flatten())
    frame = pl.DataFrame(table)
    floats = [part for column in frame for part in series_within(column) if part.dtype.is_float()]
    if floats and (_loses_digits(text) or any(map(_is_large, floats))):
        return None
    return frame


def _as_documents(text: str, seam: str) -> Iterator[str]:
    """Arrow reads only objects, and none of more than a megabyte."""
    start = 0
    while start < len(text):
        end = text.find(seam, start + _DOCUMENT_CHARACTERS)
        end = len(text) if end < 0 else end
        yield f'{{"items":[{text[start + seam.index(",") + 1 : end]}]}}'
        start = end


def _is_large(floats: pl.Series) -> bool:
    """Whether one of them may have been written as an integer, and rounded."""
    ends: Any = floats.min(), floats.max()
    return any(abs(end or 0) >= 2**53 for end in ends)


def _with_small_lists(kind: Any) -> Any:
    """Arrow's parser makes no large ones."""
    if pa.types.is_struct(kind):
        return pa.struct({part.name: _with_small_lists(part.type) for part in kind})
    return pa.list_(_with_small_lists(kind.value_type)) if pa.types.is_large_list(kind) else kind


def _loses_digits(text: str) -> bool:
    found = pl.Series([text]).str.extract_all(_NUMBER).explode()
    numbers = found.str.strip_chars_start(":,[ \t\r\n").filter(found.str.contains("[.eE]"))
    return exact_floats(numbers).has_nulls()
