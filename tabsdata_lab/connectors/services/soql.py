"""As much of a SOQL query's shape as typing and incremental reading need."""

from __future__ import annotations

import re
from datetime import UTC, datetime

from tabsdata_lab.exceptions import SourceConfigurationError

_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*'")
_PLACEHOLDER = re.compile(r"\$lastModified\b")
_SELECT = re.compile(r"(?is)\s*SELECT\s(.+?)\sFROM\s+(\w+)(?:\s+(?:AS\s+)?(\w+))?")
_FIELD = re.compile(r"\s*([\w.]+)(?:\s+(\w+))?\s*")


class Query:
    """Attributes:
    fields: The path of each plain field that is selected, with the name that it is given, if any.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._unquoted = _LITERAL.sub(lambda found: " " * len(found[0]), text)
        outer = _outermost(self._unquoted)
        found = _SELECT.match(outer)
        if not found:
            raise SourceConfigurationError(
                f"{text[:80]!r} is not a SOQL query. Write it as SELECT Id, Name FROM Account."
            )
        self.object = found[2]
        self._end_of_fields = found.end(1)
        self.is_incremental = _PLACEHOLDER.search(self._unquoted) is not None
        self.is_grouped = re.search(r"(?i)\bGROUP\s+BY\b", outer) is not None
        self.is_count = (
            re.fullmatch(r"(?i)\s*COUNT\(\s*\)\s*", text[slice(*found.span(1))]) is not None
        )
        self.has_field_groups = re.search(r"(?i)\bFIELDS\s*\(", found[1]) is not None
        own_name = re.compile(rf"(?i)^({found[2]}|{found[3] or found[2]})\.")
        items = re.sub(r"(?is)\bTYPEOF\b.*?\bEND\b", "", found[1]).split(",")
        plain = filter(None, map(_FIELD.fullmatch, items))
        self.fields = [(own_name.sub("", item[1]), item[2]) for item in plain]
        if self.is_incremental and (cut := re.search(r"(?i)\b(LIMIT|OFFSET|GROUP\s+BY)\b", outer)):
            raise SourceConfigurationError(
                f"The query of {self.object} has both $lastModified and {cut[1].upper()}, so rows "
                "would be passed over for good. Take one of them out."
            )

    def lacks(self, field: str) -> bool:
        selected = (path.lower() for path, _ in self.fields)
        standard = re.search(r"(?i)\bFIELDS\s*\(\s*(ALL|STANDARD)", self._unquoted)
        return not standard and field.lower() not in selected

    def since(self, time: datetime, more_fields: list[str]) -> str:
        """The text with `$lastModified` filled in, and with more fields selected."""
        text, literal = self.text, f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        end = self._end_of_fields
        changes = [(*found.span(), literal) for found in _PLACEHOLDER.finditer(self._unquoted)]
        changes.append((end, end, "".join(f", {field}" for field in more_fields)))
        for start, stop, new in sorted(changes, reverse=True):
            text = text[:start] + new + text[stop:]
        return text


def _outermost(text: str) -> str:
    """With blanks for whatever is in parentheses."""
    kept, depth = [], 0
    for character in text:
        depth -= character == ")"
        kept.append(" " if depth > 0 else character)
        depth += character == "("
    return "".join(kept)
