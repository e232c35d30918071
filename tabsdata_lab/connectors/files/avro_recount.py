"""Shows whether polars passed over a byte that Avro does not allow.

It takes any index of a union for one of the two branches, and any boolean but 1 for false. A true
index is the byte 0 or 2, so all other bytes must be as many as the decoded values account for.
"""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tabsdata_lab.connectors.files.avro_blocks import as_blocks


def other_bytes(content: bytes) -> int:
    """How many of the bytes could not be a union's index."""
    return len(content.translate(None, b"\0\2"))


def other_bytes_behind(values: Any, plain: Any) -> int:
    """As `other_bytes`, for the shortest encoding of `values` under the schema `plain`."""
    match plain:
        case ["null", branch] | [branch, "null"]:
            return other_bytes_behind(values, branch)
        case {"type": "record", "fields": fields}:
            return sum(map(other_bytes_behind, values.flatten(), (f["type"] for f in fields)))
        case {"type": "array", "items": items}:
            counts = other_bytes_behind(pc.list_value_length(values), "long")
            return counts + other_bytes_behind(values.flatten(), items)
        case {"type": "fixed", "size": size}:
            return _in_buffer(values.cast(pa.binary(size)))
        case "float" | "double":
            return _in_buffer(values)
    return sum(other_bytes(block.content) for block in as_blocks(values.drop_null()))


def _in_buffer(values: Any) -> int:
    if not len(values := values.drop_null()):
        return 0
    width = values.type.byte_width
    content = values.buffers()[1].slice(values.offset * width, len(values) * width)
    return other_bytes(content.to_pybytes())
