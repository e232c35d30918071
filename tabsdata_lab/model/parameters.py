"""A function's parameters, and the values that a plan gives them.

A value is kept as text. Each function parses it by the type of its own default.
"""

from __future__ import annotations

import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, ClassVar
from zoneinfo import ZoneInfo

from tabsdata_lab.exceptions import DecoratorConfigurationError, TabsdataError, did_you_mean

MOST_VALUES = 10_000  # of one backfill
LONGEST_VALUE = 2_000  # characters

Values = dict[str, str]


def _truth(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


# For each type: its parser, the Python types that it takes beside text, and an example.
_TYPES: dict[str, tuple[Callable[[str], Any], tuple[type, ...], str]] = {
    "str": (str, (date,), "'north'"),
    "bool": (_truth, (bool,), "true"),
    "int": (int, (int,), "7"),
    "float": (float, (int, float), "0.5"),
    "Decimal": (Decimal, (int, Decimal), "19.99"),
    "date": (date.fromisoformat, (date,), "2026-03-01"),
    "datetime": (datetime.fromisoformat, (date,), "2026-03-01T09:00+01:00"),
    "time": (time.fromisoformat, (time,), "09:30"),
}


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value.isoformat() if isinstance(value, date | time) else str(value)


class Clock:
    """A default that stands for the time of the plan: under a schedule, the scheduled time."""

    _type: ClassVar[str]

    def __init__(self, timezone: str = "UTC") -> None:
        try:
            ZoneInfo(timezone)
        except (KeyError, ValueError, TypeError, OSError):
            raise DecoratorConfigurationError(
                f"td.{type(self).__name__} was given the time zone {timezone!r:.80}. Give a name "
                "such as 'UTC' or 'Europe/Madrid'."
            ) from None
        self.timezone = timezone

    def at(self, moment: datetime) -> Any:
        local = moment.astimezone(ZoneInfo(self.timezone))
        return local.date() if self._type == "date" else local

    def __repr__(self) -> str:
        return f"td.{type(self).__name__}({'' if self.timezone == 'UTC' else repr(self.timezone)})"


class Today(Clock):
    """A parameter's default: the plan's date in `timezone`. The function gets a `date`."""

    _type = "date"


class Tick(Clock):
    """A parameter's default: the plan's time. The function gets a `datetime` in `timezone`."""

    _type = "datetime"


def type_of(default: object) -> str | None:
    """A key of `_TYPES`, or None if no parameter can have this default."""
    if isinstance(default, Clock):
        return default._type
    exact = type(default) in (str, bool, int, float, Decimal, date, datetime, time)
    return type(default).__name__ if exact else None


def body_defaults(body: Callable[..., Any]) -> dict[str, Any]:
    """The defaults that a plan can override, since they have one of the types and a keyword."""
    return {
        name: each.default
        for name, each in _signature(body).items()
        if each.kind is not each.POSITIONAL_ONLY and type_of(each.default)
    }


def _signature(body: Callable[..., Any] | None) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(body).parameters if body else {}
    except ValueError:  # some built-in functions have none
        return {}


def checked_defaults(
    function: str, params: object, body: Callable[..., Any] | None
) -> dict[str, Any]:
    """A declaration's `params=`, in the order of its names."""

    def refusal(problem: str) -> DecoratorConfigurationError:
        return DecoratorConfigurationError(f"{function}: {problem}")

    taken, given = _signature(body), {} if params is None else params
    for name, each in taken.items():
        if each.kind is each.POSITIONAL_ONLY and isinstance(each.default, Clock):
            raise refusal(f"{name} is positional-only, so no plan can set it. Put it after the /.")
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() for name in given
    ):
        raise refusal('params takes a dict of names and defaults, as in {"day": td.Today()}.')
    for name, default in given.items():
        if name in taken:
            raise refusal(
                f"{name} is in params, and is also an argument of the function. Take it out of "
                f"params, and give it its default there, as in {name}=..."
            )
        if not (kind := type_of(default)):
            raise refusal(
                f"the default of {name} is {type(default).__name__}. Give a {', '.join(_TYPES)}, "
                "td.Today() or td.Tick()."
            )
        if not isinstance(default, Clock) and Param.of(name, default).default is None:
            raise refusal(
                f"the default of {name} is no {kind} that a parameter takes. Give valid text of at "
                f"most {LONGEST_VALUE:,} characters, with no NUL."
            )
    return dict(sorted(given.items()))


@dataclass(frozen=True)
class Param:
    """Attributes:
    type: A key of `_TYPES`.
    default: As text. None where it is the plan's clock, or must not be stored in clear.
    timezone: Set if its default is `td.Today` (a date) or `td.Tick` (a datetime).
    fingerprint: Of a default that is not stored, so that a value can be told to equal it. A
        credential has none, and cannot be set.
    """

    name: str
    type: str
    default: str | None = None
    timezone: str | None = None
    fingerprint: str | None = None

    @classmethod
    def of(cls, name: str, default: Any) -> Param:
        """From a default that has a `type_of`."""
        param = cls(name, type_of(default) or "")
        if isinstance(default, Clock):
            return replace(param, timezone=default.timezone)
        with suppress(TabsdataError):
            return replace(param, default=param.text_of(default))
        return param

    @property
    def value(self) -> Any:
        """The default that `of` was given, or None where its text is left out."""
        if self.timezone is not None:
            return {"date": Today, "datetime": Tick}[self.type](self.timezone)
        return None if self.default is None else self.parse(self.default)

    def parse(self, text: str) -> Any:
        value = _TYPES[self.type][0](text)
        if self.timezone and isinstance(value, datetime):
            zone = ZoneInfo(self.timezone)
            return value.astimezone(zone) if value.tzinfo else value.replace(tzinfo=zone)
        return value

    def text_of(self, value: Any) -> str:
        """Raises unless the value is of this parameter's type, or is text that spells one."""
        _, accepted, example = _TYPES[self.type]
        fits = isinstance(value, (str, *accepted)) and (
            not isinstance(value, bool) or self.type == "bool"
        )
        try:
            if fits and len(text := as_text(value)) <= LONGEST_VALUE and "\0" not in text:
                text.encode()
                return as_text(self.parse(text))
        except (ValueError, KeyError, ArithmeticError):
            pass
        article = "an" if self.type == "int" else "a"
        raise TabsdataError(
            f"The parameter {self.name} takes {article} {self.type}, like its default, and was "
            f"given {value!r:.80}. Give one such as {example}."
        )

    def at(self, moment: datetime) -> str:
        return as_text(self.value.at(moment))


def set_values(params: Iterable[Param], given: Mapping[str, str], moment: datetime) -> Values:
    """The values that a plan sets for a function: those given, and those of its clock."""
    return {
        param.name: param.text_of(given[param.name]) if param.name in given else param.at(moment)
        for param in params
        if param.name in given or param.timezone
    }


def is_valid(param: Param) -> bool:
    """For one that a client has described."""
    try:
        is_named = param.name.isidentifier() and param.type in _TYPES
        return is_named and (param.value is None or Param.of(param.name, param.value) == param)
    except (TabsdataError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return False


def digest_of(text: str) -> str:
    """A lab stores it only as a keyed fingerprint."""
    return hashlib.sha256(text.encode()).hexdigest()


def params_text(values: Mapping[str, str] | None) -> str | None:
    """As listings show them."""
    return ", ".join(f"{name}={text}" for name, text in sorted((values or {}).items())) or None


def defaults(params: Iterable[Param]) -> Values:
    return {param.name: param.default for param in params if param.default is not None}


def backfill(
    declared: Sequence[Param], params: Mapping[str, Any], each: Mapping[str, Any]
) -> tuple[Values, dict[str, list[str]]]:
    """A request's values as text, checked against the parameters of its plan's functions."""

    def text_of(name: str, value: Any) -> str:
        texts = [param.text_of(value) for param in declared if param.name == name]
        return value if isinstance(value, str) and len(set(texts)) > 1 else texts[0]

    known = sorted({param.name for param in declared})
    for name in (*params, *each):
        if name not in known:
            have = f"They have {', '.join(known)}." if known else _NONE_DECLARED
            raise TabsdataError(
                f"No function of this plan has the parameter {name!r:.80}. "
                f"{did_you_mean(str(name), known) or have}"
            )
        if any(p.name == name and p.default == p.timezone == p.fingerprint for p in declared):
            raise TabsdataError(
                f"{name} looks like a credential, and a plan's values are stored in clear. Read it "
                "from a td.Secret instead."
            )
        if name in params and name in each:
            raise TabsdataError(f"{name} is in both params and each. Give it in one of them.")
    listed = {name: _listed(name, values) for name, values in each.items()}
    if (count := math.prod(map(len, listed.values()))) > MOST_VALUES:
        raise _too_many(count)
    return (
        {name: text_of(name, value) for name, value in params.items()},
        {name: [*dict.fromkeys(text_of(name, v) for v in found)] for name, found in listed.items()},
    )


_NONE_DECLARED = "A function declares one by giving it a default, as in day=date(2026, 3, 1)."


def _listed(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, str):
        return _range(name, values)
    if not isinstance(values, list | tuple | range) or not values:
        raise TabsdataError(f"each takes a list of at least one value for {name}.")
    return values


def _range(name: str, text: str) -> Sequence[Any]:
    """`a..b`, of dates or whole numbers, with both ends."""
    first, _, last = text.partition("..")
    try:
        if first.lstrip("-").isdecimal():
            start, step, count = int(first), 1, int(last) - int(first) + 1
        else:
            start, step = date.fromisoformat(first), timedelta(days=1)  # type: ignore[assignment]
            count = (date.fromisoformat(last) - date.fromisoformat(first)).days + 1
    except ValueError:
        count = 0
    if count < 1:
        raise TabsdataError(
            f"each was given {text!r:.80} for {name}. Give a list, or a range of dates or whole "
            "numbers from the first to the last, as in 2026-03-01..2026-03-31."
        )
    if count > MOST_VALUES:
        raise _too_many(count)
    return [start + step * index for index in range(count)]


def _too_many(count: int) -> TabsdataError:
    return TabsdataError(
        f"That is {count:,} values, and a backfill takes at most {MOST_VALUES:,}. Check the range, "
        "or do it in several backfills."
    )
