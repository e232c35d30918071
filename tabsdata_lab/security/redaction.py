"""Hiding known values in text that is about to be stored or shown."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from tabsdata_lab.security import urls
from tabsdata_lab.security.urls import MASK

_SHORTEST_LINE = 8
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")
_WORD_START = r"(?:(?<![^\W_])|(?<=%[0-9A-F]{2})|(?<=\\[nrt]))"


def is_distinctive(value: str) -> bool:
    """Whether it is unlikely to occur by chance, as "sa" and "postgres" are not."""
    return len(value) > 8 or (len(value) > 5 and not value.isalpha())


def forms_of(value: str) -> set[str]:
    """The value and its secret parts, as a message may spell them."""
    parts = {value, value.strip(), *(value[a:b] for a, b, _ in urls.find_credentials(value))}
    parts |= {value.removeprefix(scheme) for scheme in ("Bearer ", "Basic ")}
    if value.lstrip().startswith("{"):
        with suppress(ValueError):
            parts |= {
                item
                for name, item in json.loads(value).items()
                if isinstance(item, str) and urls.names_parameter_credential(name)
            }
    for part in list(parts):
        parts |= {unquote(part), unquote_plus(part)}
        parts |= {line for line in map(str.strip, part.splitlines()) if len(line) >= _SHORTEST_LINE}
        if part[:1] + part[-1:] in ("{}", "''"):  # quoted in a connection string
            parts.add(part[1:-1].replace("}}", "}"))
    forms = set()
    for part in parts:
        raw = part.encode(errors="backslashreplace")
        forms |= {part, quote(raw), quote(raw, safe=""), quote_plus(raw)}
        forms |= {json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1]}
        # Python escapes a quote only where the whole text holds both kinds.
        forms |= {repr(part)[1:-1], repr(part + '"')[1:-2], ascii(part)[1:-1], repr(raw)[2:-1]}
    return {form for form in forms if form.strip()}


class Redactor:
    """A short word is hidden only where it stands alone. Any URL's password is always hidden."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values: set[str] = set()
        self.longest = 0
        self._forms: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self.add(values)

    def add(self, values: Iterable[str]) -> None:
        for value in set(values) - self.values:
            self.values.add(value)
            forms = forms_of(value)
            self._forms |= forms
            self.longest, self._pattern = max([self.longest, *map(len, forms)]), None

    def finds(self, text: str) -> bool:
        return bool(self._forms) and self._compiled().search(text) is not None

    def known_only(self, text: str) -> str:
        return self._compiled().sub(MASK, text) if self._forms else text

    def __call__(self, text: str) -> str:
        text = self.known_only(text)
        return _URL_PASSWORD.sub(rf"\1{MASK}@", text) if "://" in text else text

    def _compiled(self) -> re.Pattern[str]:
        if self._pattern is None:
            self._pattern = re.compile(
                "|".join(
                    re.escape(form)
                    if is_distinctive(form)
                    else rf"{_WORD_START}{re.escape(form)}(?![^\W_])"
                    for form in sorted(self._forms, key=len, reverse=True)
                )
            )
        return self._pattern


class LogRedactor:
    """For text that comes in pieces, any of which may end in the middle of a value.

    Args:
        gap: What stands in the text where a part of it has been left out.
    """

    def __init__(self, redact: Redactor, gap: str) -> None:
        self._redact, self._gap = redact, gap
        self._held = ""

    def feed(self, text: str) -> str:
        """What can be shown so far. The end of an unfinished line is held back."""
        longest = self._redact.longest
        if not longest:
            return self._redact(text)
        pieces = (self._held + text).split(self._gap)
        line_end = max(pieces[-1].rfind("\n"), pieces[-1].rfind("\r")) + 1
        self._held = ""
        if len(pieces) == 1 and len(pieces[0]) - line_end <= longest:
            self._held = pieces[0][line_end:]
            return self._redact(pieces[0][:line_end])
        pieces = list(map(self._redact, pieces))
        for after in range(1, len(pieces)):
            pieces[after - 1] = pieces[after - 1][: self._last_line(pieces[after - 1])]
            first_line = pieces[after].partition("\n")[0]
            pieces[after] = pieces[after][min(len(first_line), longest) :]
        text = self._gap.join(pieces)
        cut = self._last_line(text)
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        held, self._held = self._held, ""
        return self._redact(held)

    def _last_line(self, text: str) -> int:
        return max(text.rfind("\n") + 1, len(text) - self._redact.longest)
