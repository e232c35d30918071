"""Telling the values that may be credentials. A false alarm only makes a value unreadable."""

from __future__ import annotations

import os
import re

_NAME = re.compile(
    r"token|secret|passw|passphrase|passcode|credential|bearer|cookie|private|webhook|api_?key"
    r"|signature|licen[cs]e|authori[sz]ation"
    r"|(?<![a-z])(o?auth|keys?|pass|pwd?|pin|pat|jwt|sas|sig|salt|dsn|creds?|login)(?![a-z])"
)
_NUMERIC_NAME = re.compile(r"secret|passw|passcode|(?<![a-z])(pin|pwd|token|key)$")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_USER_IN_URL = re.compile(r"://[^/\s]*@|://[^/\s:]+:\S*@|://\S*[?#]\S*=|-----BEGIN|^Basic \S+$")
_LONG_RUN = re.compile(r"[A-Za-z0-9+]{12,}")
_HARMLESS = re.compile(r"\d{4}-\d\d-\d\d[\dTZ:.+-]*|\S+\.[A-Za-z]{2,7}|\S*[/\\]\S*")


def names_credential(name: str) -> bool:
    return _NAME.search(_WORD_START.sub("_", name).lower()) is not None


def may_be_credential(value: object, name: str) -> bool:
    """Judged by the name that it goes under, by its shape, and by the environment."""
    if type(value) is int:
        return _NUMERIC_NAME.search(name.lower()) is not None
    if isinstance(value, bytes):
        return bool(value)
    if not isinstance(value, str) or not value:
        return False
    return names_credential(name) or _looks_secret(value) or _is_from_environment(value)


def _looks_secret(text: str) -> bool:
    if _USER_IN_URL.search(text[:4096]) or any(map(_looks_random, _LONG_RUN.findall(text))):
        return True
    words = text.split()
    # As in "Password=...;" and "Bearer ...".
    labels = re.findall(r"\b(\w+)[\"']?\s*[=:]", text) + words[:-1][:1]
    if any(map(names_credential, labels)):
        return True
    if len(words) != 1 or len(text) < 6 or (len(text) < 4096 and _HARMLESS.fullmatch(text)):
        return False
    is_mixed = any(map(str.isdigit, text)) and any(map(str.isalpha, text))
    return is_mixed or names_credential(text)


def _looks_random(run: str) -> bool:
    digits, capitals = sum(map(str.isdigit, run)), sum(map(str.isupper, run))
    return len(run) >= 24 or digits >= 3 or len(run) // 3 <= capitals < len(run)


def _is_from_environment(text: str) -> bool:
    return any(
        len(value) >= 4 and value in text and name != "PWD" and names_credential(name)
        for name, value in os.environ.items()
    )


def is_plain_but_for_references(text: str) -> bool:
    """Whether the rest of a URL can be shown, now that its credentials are references."""
    rest = re.sub(r"[\w.-]*[=:]?<secret\([^)]*\)>", "", text)
    return not may_be_credential(re.sub(r"[?@#=;&]", "/", rest), "")


def item_name(name: str, key: object) -> str:
    """The name of an item. A key that may be a credential itself is left out of it."""
    is_word = isinstance(key, str) and len(key) < 40 and key.replace("-", "_").isidentifier()
    if not is_word or (may_be_credential(key, "") and any(map(str.isdigit, str(key)))):
        return f"{name}.key" if names_credential(str(key)) else name
    return name if names_credential(name) else f"{name}.{key}".lstrip(".")
