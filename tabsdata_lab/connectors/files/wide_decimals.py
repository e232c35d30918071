"""Decimals of 256 bits, which Arrow and Parquet have and polars does not."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from tabsdata_lab.connectors.files.staging import MAX_DIGITS, Staging


def narrowed(schema: Any, file: str, staging: Staging) -> Any:
    """An Arrow schema with ordinary decimals in their place, or text where those are too short."""

    def narrow(field: Any, column: str) -> Any:
        kind = field.type
        if pa.types.is_decimal256(kind) and kind.precision <= MAX_DIGITS:
            return field.with_type(pa.decimal128(kind.precision, kind.scale))
        if pa.types.is_decimal256(kind):
            staging.notice(
                f"Column {column!r} of {file!r} has more than {MAX_DIGITS} digits, and is read as "
                "text."
            )
            return field.with_type(pa.large_string())
        parts = [kind.field(position) for position in range(kind.num_fields)]
        if (narrow_parts := [narrow(part, column) for part in parts]) == parts:
            return field
        if pa.types.is_struct(kind):
            return field.with_type(pa.struct(narrow_parts))
        [item] = narrow_parts
        return field.with_type(
            pa.map_(*item.type) if pa.types.is_map(kind) else pa.large_list(item)
        )

    return pa.schema([narrow(field, field.name) for field in schema])
