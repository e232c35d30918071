"""Columns that Spark, pandas and DuckDB keep only in the names of folders, such as year=2024."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from tabsdata_lab.connectors.files.paths import fixed_folder

_FOLDER = re.compile(r"(?<![^/])([^/=]+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


class FolderValue(NamedTuple):
    column: str
    value: Any
    dtype: pl.DataType


def folder_values(wildcard: str, paths: Sequence[str]) -> dict[str, tuple[FolderValue, ...]]:
    """By path. Folders before the first wildcard only say where the table is kept."""
    fixed = len(_FOLDER.findall(fixed_folder(wildcard)))
    texts: dict[str, dict[str, str | None]] = {}
    for path in paths:
        for column, text in _FOLDER.findall(path)[fixed:]:
            texts.setdefault(unquote(column), {})[path] = None if text == _NULL else unquote(text)
    found: dict[str, tuple[FolderValue, ...]] = {}
    for column, by_path in texts.items():
        values = _typed(pl.Series(by_path.values(), dtype=pl.String))
        for path, value in zip(by_path, values, strict=True):
            found[path] = (*found.get(path, ()), FolderValue(column, value, values.dtype))
    return found


def _typed(texts: pl.Series) -> pl.Series:
    """A type is taken only if every value, written again, is the same text."""
    for typed in (texts.cast(pl.Int64, strict=False), texts.str.to_date("%F", strict=False)):
        if typed.count() and typed.cast(pl.String).equals(texts):
            return typed
    return texts
