"""SQL text as DuckDB's tokens, and edits to it. Positions count UTF-8 bytes, as DuckDB's do."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import duckdb


class Token(NamedTuple):
    start: int
    end: int
    kind: str
    text: str
    depth: int  # brackets around it; a bracket itself counts as outside

    @property
    def word(self) -> str:
        return self.text.upper()

    @property
    def is_name(self) -> bool:
        return self.kind in ("identifier", "keyword")

    @property
    def name(self) -> str:
        """The text without its quotes."""
        quote = self.text[:1]
        return self.text[1:-1].replace(quote * 2, quote) if quote in ("'", '"') else self.text


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Tokens:
    """The tokens of a query, without its comments. An index outside them gives an empty token."""

    def __init__(self, sql: str) -> None:
        self.source = sql.encode()
        found = duckdb.tokenize(sql)
        ends = [start for start, _ in found[1:]] + [len(self.source)]
        self._tokens: list[Token] = []
        depth = 0
        for (start, kind), end in zip(found, ends, strict=False):
            raw = self.source[start:end].rstrip()
            if kind.name != "comment" and raw:
                depth -= raw in (b")", b"]", b"}")
                self._tokens.append(Token(start, start + len(raw), kind.name, raw.decode(), depth))
                depth += raw in (b"(", b"[", b"{")
        self._starts = [token.start for token in self._tokens]

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)

    def __getitem__(self, index: int) -> Token:
        if 0 <= index < len(self._tokens):
            return self._tokens[index]
        return Token(len(self.source), len(self.source), "none", "", -1)

    def index_at(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def touches_next(self, index: int) -> bool:
        return index + 1 < len(self) and self[index].end == self[index + 1].start

    def closing(self, opening: int) -> int:
        """The index of the bracket that closes the one at `opening`."""
        index = opening + 1
        while self[index].depth > self[opening].depth:
            index += 1
        return index

    def text(self, first: int, last: int) -> str:
        return self.source[self[first].start : self[last].end].decode()

    def replace(self, first: int, last: int, text: str) -> Edit:
        """An edit of whole tokens that keeps the lines' numbers, for the sake of error messages."""
        breaks = "\n" * self.text(first, last).count("\n")
        return Edit(self[first].start, self[last].end, text + breaks)

    def edited(self, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
        """The text from `start` to `end`, with the edits inside it. An outer edit wins."""
        end = len(self.source) if end is None else end
        pieces = []
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.start != edit.end, -edit.end)):
            if start <= edit.start and edit.end <= end:
                pieces += [self.source[start : edit.start].decode(), edit.text]
                start = edit.end
        return "".join([*pieces, self.source[start:end].decode()])

    def point_at(self, position: int) -> str:
        """The line that holds `position`, with a caret under it."""
        before = self.source[:position].decode(errors="ignore").split("\n")
        rest = self.source[position:].decode(errors="ignore").partition("\n")[0]
        lead = f"LINE {len(before)}: {before[-1][-80:]}".expandtabs(1)
        return f"{lead}{rest[:80].rstrip()}\n{' ' * len(lead)}^"


def original_position(position: int, edits: Iterable[Edit]) -> int:
    """Where a position in the edited text was before the edits."""
    for edit in sorted(edits):
        if position <= edit.start:
            break
        position = max(edit.start, position - len(edit.text.encode()) + edit.end - edit.start)
    return position
