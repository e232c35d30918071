"""Reads JSON as a stream of records: an array of them, or one after another as in NDJSON."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from tabsdata_lab.connectors.files.decoding import decoded
from tabsdata_lab.connectors.files.draft import SAMPLE_ROWS, Draft
from tabsdata_lab.connectors.files.errors import listed, shown
from tabsdata_lab.connectors.files.formats import JSONFormat, NDJSONFormat
from tabsdata_lab.connectors.files.hints import table_in_one_object
from tabsdata_lab.connectors.files.json_blocks import parse_block
from tabsdata_lab.connectors.files.readings import float_survives
from tabsdata_lab.connectors.files.staging import InputFile, Staging, empty_file, too_deep
from tabsdata_lab.connectors.files.values import (
    Batch,
    Digits,
    TypeSoFar,
    columns_of,
    draft_of_values,
)
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES

_BATCH_CHARACTERS = 4 * BLOCK_BYTES
_FIRST_CHARACTERS = BLOCK_BYTES // 4  # enough to learn the types, with which Arrow can go on
_MARGIN = 4400  # longer than any number, so that the end of the buffer never cuts one short
_SPACE = re.compile(r"[ \t\r\n]*")
_SEAM = re.compile(r'[ \t\r\n]*(,?)[ \t\r\n]*\{[ \t\r\n]*"[^"]*"')  # up to a record's first key
_ENVELOPE_KEYS = {"data", "records", "results", "rows", "value", "features"}


def read_json(file: InputFile, format: JSONFormat | NDJSONFormat, staging: Staging) -> Draft:
    document = isinstance(format, JSONFormat)
    path = decoded(file, format.input_encoding, staging, limit_lines=not document).path

    def batches(type_so_far: TypeSoFar) -> Iterator[Batch]:
        for records in _records(file.name, path, format, staging, type_so_far):
            if isinstance(records, pl.DataFrame):
                yield Batch(records.height, records.to_dict())
                continue
            if not all(type(record) is dict for record in records):
                records = [_as_record(record) for record in records]
            yield Batch(len(records), columns_of(records, file.name))

    return draft_of_values(file.name, batches, format.schema, staging)


def _as_record(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {} if value is None else {"value": value}


def _records(
    name: str,
    path: Path,
    format: JSONFormat | NDJSONFormat,
    staging: Staging,
    type_so_far: TypeSoFar,
) -> Iterator[list[Any] | pl.DataFrame]:
    with path.open(encoding="utf-8-sig") as file:
        stream = _Stream(name, file)
        if not stream.peek():
            raise empty_file(name)
        batch, started = [], 0
        place = format.records if isinstance(format, JSONFormat) else None
        for count, (value, in_array) in enumerate(stream.values()):
            if place:
                batch += _records_at(name, value, place)
            elif isinstance(format, JSONFormat) and not (count or in_array or stream.peek()):
                batch += _unwrapped(name, value, staging)
            else:
                batch.append(value)
            is_sample = not started and len(batch) >= SAMPLE_ROWS
            if stream.offset - started > (_FIRST_CHARACTERS if is_sample else _BATCH_CHARACTERS):
                yield batch
                if not place:
                    yield from stream.blocks(type_so_far(), in_array)
                batch, started = [], stream.offset
        if batch:
            yield batch


class _Stream:
    """Decodes one value at a time, holding little more than that value."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._ended = "", 0, False
        self._lines_before = self._characters_before = 0
        self._decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number).raw_decode

    @property
    def offset(self) -> int:
        return self._characters_before + self._at

    def values(self) -> Iterator[tuple[Any, bool]]:
        """Each value at the top, or in an array at the top, and which of the two it is."""
        while mark := self.peek():
            if mark != "[":
                yield self._value(), False
                continue
            self._at += 1
            if self.peek() != "]":
                yield self._value(), True
                while self.peek() == ",":
                    self._at += 1
                    self.peek()
                    yield self._value(), True
                if self.peek() != "]":
                    raise self._invalid("Expecting ',' or ']'", self._at)
            self._at += 1

    def blocks(self, record: Any, in_array: bool) -> Iterator[pl.DataFrame]:
        """The records after the value just given, for as long as Arrow can read them exactly."""
        while record.num_fields:
            while len(self._text) - self._at < _BATCH_CHARACTERS and self._read_more():
                pass
            seam = _SEAM.match(self._text, self._at)
            if not seam or bool(seam[1]) != in_array:
                return
            # The same seam is likely to lie between later records. If not, the block is invalid.
            if (end := self._text.rfind(seam[0], seam.end())) < 0:
                return
            block = parse_block(self._text[self._at : end], seam[0], record)
            if block is None:
                return
            self._at = end
            yield block

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > _MARGIN or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = len(self._text) - error.pos < _MARGIN or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from None
            except RecursionError:
                raise too_deep(self._name) from None
            except ValueError as error:
                raise self._invalid(str(error).partition(";")[0], self._at) from None
            else:
                return value

    def _read_more(self) -> bool:
        if self._ended:
            return False
        # Doubling keeps the cost of trying a long value again in proportion to its length.
        more = self._file.read(max(BLOCK_BYTES, len(self._text) - self._at))
        self._ended = not more
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._characters_before += self._at
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, problem: str, at: int) -> SourceError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        found = self._text[at : at + 30].partition("\n")[0]
        return SourceError(
            f"Line {line:,} of {self._name!r} is not valid JSON: {problem.removesuffix(' at')}, at "
            f"{shown(found) if found else 'its end'}. Correct it, or fetch the file again."
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {shown(key)} twice")
    return record


def _number(text: str) -> float | Digits:
    short = len(text) <= 16 and "e" not in text and "E" not in text
    return float(text) if short or float_survives(text) else Digits(text)


def _records_at(name: str, document: Any, place: str) -> list[Any]:
    for key in [place] if isinstance(document, dict) and place in document else place.split("."):
        if not isinstance(document, dict) or key not in document:
            known = f" It has {listed(list(document))}." if isinstance(document, dict) else ""
            raise SourceError(f"{name!r} has no key {key!r}.{known} Correct records={place!r}.")
        document = document[key]
    return document if isinstance(document, list) else [document]


def _unwrapped(name: str, document: Any, staging: Staging) -> list[Any]:
    """The records of a file that is a single object, such as the reply of a web service."""
    if not isinstance(document, dict):
        return [document]
    if list(document.values()) == [[]]:
        return []
    lists = [
        key
        for key, items in document.items()
        if isinstance(items, list) and (type(items[0]) is dict if items else key in _ENVELOPE_KEYS)
    ]
    if not lists:
        staging.notice(table_in_one_object(name, document))
        return [document]
    key = lists[0]
    if len(lists) > 1 or (len(document) > 1 and key not in _ENVELOPE_KEYS):
        staging.notice(
            f"{name!r} is a single object, and was read as one row. For a row for each item of "
            f"{key!r}, give JSONFormat(records={key!r})."
        )
        return [document]
    if others := [other for other in document if other != key]:
        staging.notice(
            f"The rows of {name!r} were taken from its key {key!r}, leaving out {listed(others)}. "
            f"Confirm that with JSONFormat(records={key!r})."
        )
    return list(document[key])
