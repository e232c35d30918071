"""The file formats, their options, and how a file's name picks one."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Literal

import polars as pl

from tabsdata_lab.connectors.files.errors import FormatConfigurationError
from tabsdata_lab.exceptions import did_you_mean

# A column's type, or the strptime format of its dates. One type alone stands for every column.
Schema = Mapping[str, Any] | pl.DataType | type[pl.DataType]
Compression = Literal["uncompressed", "gzip", "zstd"]


@dataclass(repr=False)
class FileFormat:
    """The base of every format."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (wanted := _wanted_instead(name, value)):
                raise FormatConfigurationError(
                    f"{type(self).__name__} was given {name}={value!r}. Give {wanted}."
                )

    def __repr__(self) -> str:
        given = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in given)})"


@dataclass(repr=False)
class CSVFormat(FileFormat):
    """Delimited text. An input option that is left at None is worked out from the file.

    `schema` maps column names to polars types, or to a date format such as `"%d/%m/%Y"`.
    `schema=pl.String` reads every column as text.
    """

    separator: str | None = None
    quote_char: str | None = '"'
    eol_char: str = "\n"
    input_encoding: str | None = None
    input_null_values: str | Sequence[str] | None = None
    input_missing_is_null: bool = True
    input_truncate_ragged_lines: bool = False
    input_comment_prefix: str | None = None
    input_try_parse_dates: bool = True
    input_decimal_comma: bool | None = None
    input_has_header: bool = True
    input_skip_rows: int | None = None
    input_skip_rows_after_header: int = 0
    input_raise_if_empty: bool = True
    input_ignore_errors: bool = False
    output_include_header: bool = True
    output_datetime_format: str | None = None
    output_date_format: str | None = None
    output_time_format: str | None = None
    output_float_scientific: bool | None = None
    output_float_precision: int | None = None
    output_null_value: str | None = None
    output_quote_style: Literal["necessary", "always", "non_numeric", "never"] | None = None
    output_maintain_order: bool = True
    _: KW_ONLY
    schema: Schema | None = None
    output_escape_formulas: bool | None = None


@dataclass(repr=False)
class ParquetFormat(FileFormat):
    """Apache Parquet."""


@dataclass(repr=False)
class ArrowFormat(FileFormat):
    """Arrow IPC, also known as Feather. Both the file and the stream form are read."""


@dataclass(repr=False)
class AvroFormat(FileFormat):
    """An Avro container file. `chunk_size` is the rows in a batch, and never splits a block."""

    chunk_size: int = 50_000


@dataclass(repr=False, kw_only=True)
class NDJSONFormat(FileFormat):
    """One JSON object on each line."""

    schema: Schema | None = None
    input_encoding: str | None = None


@dataclass(repr=False, kw_only=True)
class JSONFormat(FileFormat):
    """A JSON array of objects. `records` names the key that holds it, as in `"data.items"`."""

    records: str | None = None
    schema: Schema | None = None
    input_encoding: str | None = None


@dataclass(repr=False)
class ExcelFormat(FileFormat):
    """One sheet of a workbook, by name or by position from 0. By default, the first in use."""

    sheet: str | int | None = None
    _: KW_ONLY
    schema: Schema | None = None
    input_has_header: bool = True
    input_skip_rows: int | None = None
    input_skip_rows_after_header: int = 0
    input_null_values: str | Sequence[str] | None = None


@dataclass(repr=False, kw_only=True)
class LogFormat(FileFormat):
    """Lines of text, read into the columns `file` and `message`. It cannot be written."""

    input_encoding: str | None = None


def _wanted_instead(option: str, value: Any) -> str | None:
    """What an option takes, if `value` is not that."""
    match option:
        case "separator" | "quote_char" | "eol_char":
            fits = isinstance(value, str) and len(value.encode()) == 1
            fits = fits or (option, value) == ("eol_char", "\r\n")
            return None if fits else "one ASCII character"
        case "input_encoding":
            try:
                codec_of(value)
            except (LookupError, AttributeError):
                return "the name of an encoding, such as 'utf-8' or 'cp1252'"
            return None
        case "input_null_values":
            fits = isinstance(value, Sequence) and all(isinstance(word, str) for word in value)
            return None if fits else "a string or a list of strings"
        case "input_skip_rows" | "input_skip_rows_after_header" | "output_float_precision":
            return None if type(value) is int and value >= 0 else "a whole number, from 0"
        case "chunk_size":
            return None if type(value) is int and value > 0 else "a whole number, from 1"
        case "sheet":
            fits = isinstance(value, str) or (type(value) is int and value >= 0)
            return None if fits else "a sheet's name, or its position from 0"
        case "output_quote_style":
            styles = ("necessary", "always", "non_numeric", "never")
            return None if value in styles else f"one of {', '.join(styles)}"
        case "schema":
            kinds = value.values() if isinstance(value, Mapping) else [value]
            fits = all(_is_type(kind) or (isinstance(kind, str) and "%" in kind) for kind in kinds)
            return None if fits else "a dict of polars types or date formats, by column name"
        case "records" | "input_comment_prefix":
            return None if isinstance(value, str) and value else "a string"
    if option.endswith(("_format", "_null_value")):
        return None if isinstance(value, str) else "a string"
    return None if isinstance(value, bool) else "True or False"


def _is_type(kind: object) -> bool:
    return isinstance(kind, pl.DataType) or (
        isinstance(kind, type) and issubclass(kind, pl.DataType)
    )


_BY_NAME: dict[str, FileFormat] = {
    "csv": CSVFormat(),
    "tsv": CSVFormat(separator="\t"),
    "parquet": ParquetFormat(),
    "json": JSONFormat(),
    "ndjson": NDJSONFormat(),
    "jsonl": NDJSONFormat(),
    "avro": AvroFormat(),
    "arrow": ArrowFormat(),
    "excel": ExcelFormat(),
    "log": LogFormat(),
}
_BY_EXTENSION = {
    **_BY_NAME,
    **dict.fromkeys(["tsv", "tab", "psv", "txt"], _BY_NAME["csv"]),
    **dict.fromkeys(["pq", "parq"], _BY_NAME["parquet"]),
    **dict.fromkeys(["feather", "ipc", "arrows"], _BY_NAME["arrow"]),
    **dict.fromkeys(["xlsx", "xlsm", "xlsb", "xls", "ods"], _BY_NAME["excel"]),
}
_COMPRESSIONS: dict[str, Compression] = {
    "gz": "gzip",
    "gzip": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
}


def as_format(given: object) -> FileFormat | None:
    """The format that a `format=` argument stands for."""
    if given is None or isinstance(given, FileFormat):
        return given
    if isinstance(given, type) and issubclass(given, FileFormat):
        return given()
    if isinstance(given, str) and (known := (_BY_EXTENSION | _BY_NAME).get(given.lower())):
        return type(known)(**vars(known))
    raise FormatConfigurationError(
        f"There is no file format {given!r}. "
        f"{did_you_mean(str(given), _BY_NAME) or f'Give one of {_names()}, or a format object.'}"
    )


def format_of(path: str, given: FileFormat | None) -> FileFormat:
    if found := given or _BY_EXTENSION.get(extension_of(path)):
        return found
    if extension_of(path) in ("zip", "bz2", "xz", "7z", "tar", "tgz"):
        raise FormatConfigurationError(
            f"{path!r} is packed in a way that is not supported. Use a plain file, or one that is "
            "compressed with gzip (.gz) or zstd (.zst)."
        )
    raise FormatConfigurationError(
        f"The name {path!r} does not tell its format. Give format=, as one of {_names()}."
    )


def extension_of(path: str) -> str:
    """The extension in lower case, past that of a compression or a rotation (`.log.2.gz`)."""
    endings = reversed(PurePosixPath(path.lower()).name.split(".")[1:])
    return next((end for end in endings if end not in _COMPRESSIONS and not end.isdigit()), "")


def compression_of(path: str) -> Compression:
    return _COMPRESSIONS.get(path.lower().rpartition(".")[2], "uncompressed")


def usual_separator(path: str) -> str:
    return {"tsv": "\t", "tab": "\t", "psv": "|"}.get(extension_of(path), ",")


def null_words(format: CSVFormat | ExcelFormat) -> list[str]:
    words = format.input_null_values
    return [words] if isinstance(words, str) else list(words or ())


def codec_of(encoding: str) -> tuple[str, str]:
    """Python's codec and error handler for a name, which may be polars' `utf8-lossy`."""
    if encoding.lower().replace("-", "") == "utf8lossy":
        return "utf-8", "replace"
    "".encode(encoding)  # refuses codecs that are not for text
    return codecs.lookup(encoding).name, "strict"


def _names() -> str:
    return ", ".join(_BY_NAME)
