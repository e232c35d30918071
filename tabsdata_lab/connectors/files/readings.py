"""The ways in which a column of text can be read as numbers or truth values."""

from __future__ import annotations

import decimal
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import polars as pl

Step = Callable[[pl.Expr], pl.Expr]


@dataclass(frozen=True, eq=False)
class Reading:
    """One way to read a column. It fits a value that has its pattern and parses to something."""

    dtype: pl.DataType
    pattern: str  # in the syntax that Python and polars share
    parse: Step  # gives null for a value that would not survive
    # A faster stand-in for the pattern, which need only refuse what `parse` wrongly accepts.
    quick_check: Step | None = None
    in_range: Callable[[pl.Expr, pl.Expr], pl.Expr] | None = None  # given the text and its value
    needs: tuple[str, ...] = ()  # patterns that must each turn up in some value, to rule out codes
    doubt: str | None = None  # set when the values have two meanings, and so stay text
    sign: Callable[[Sequence[str]], str | None] | None = None  # finds the value that calls for it

    def fits(self, text: pl.Expr, value: pl.Expr) -> pl.Expr:
        if self.quick_check:
            looks_right = self.quick_check(text)
        else:
            looks_right = text.str.contains(f"^(?:{self.pattern})$")
        parsed = self.in_range(text, value) if self.in_range else value.is_not_null()
        return text.is_null() | (looks_right & parsed)

    @cached_property
    def matches(self) -> Callable[[str], object]:
        return re.compile(self.pattern).fullmatch

    def suits(self, values: Sequence[str]) -> bool:
        return (
            all(map(self.matches, values))
            and all(any(map(re.compile(needed).search, values)) for needed in self.needs)
            and (self.sign is None or self.sign(values) is not None)
        )


def float_survives(text: str) -> bool:
    """Whether the nearest float gives back every digit that was written."""
    try:
        written, number = decimal.Decimal(text), float(text)
    except (ArithmeticError, ValueError):
        return False
    if not written.is_finite() or decimal.Decimal(repr(number)) == written:
        return True
    # C's %.17g and numpy's %.18e write more digits than the shortest form, and all are the float's.
    digits = len(written.as_tuple().digits)
    return digits < 40 and decimal.Decimal(f"{number:.{digits - 1}e}") == written


def exact_floats(text: pl.Series) -> pl.Series:
    numbers = text.cast(pl.Float64, strict=False)
    short = (text.str.len_bytes() <= 15) & numbers.abs().is_between(1e-300, 1e300)
    unsure = (~short & (numbers.cast(pl.String) != text)).arg_true()
    verdicts = {value: float_survives(value) for value in text.gather(unsure).unique()}
    lost = [value for value, survives in verdicts.items() if not survives]
    return numbers.set(text.is_in(lost).fill_null(False), None) if lost else numbers


def _integer(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Int64, strict=False)


def _float(text: pl.Expr) -> pl.Expr:
    return text.map_batches(exact_floats, pl.Float64, is_elementwise=True)


def unchanged(text: pl.Expr) -> pl.Expr:
    return text


def ungrouped(text: pl.Expr, decimal_comma: bool) -> pl.Expr:
    """A number without its thousands marks, and with a decimal point."""
    marks = [*_SPACES, "." if decimal_comma else ","]
    plain = text.str.replace_many(marks, [""] * len(marks))
    return plain.str.replace(",", ".", literal=True) if decimal_comma else plain


def signed(text: pl.Expr) -> pl.Expr:
    """A number with a plain sign, for one written as (5), 5-, +5 or with a true minus sign."""
    negative = r"^(?:\((.+)\)|(.+)-|\x{2212}(.+))$"
    return text.str.replace(negative, "-${1}${2}${3}").str.strip_prefix("+")


def _between(text: pl.Expr, low: str, high: str) -> pl.Expr:
    return (text >= low) & (text < high)


def either(usual: pl.Expr, rare: pl.Expr) -> pl.Expr:
    """Unlike `|`, this skips `rare` for a batch of rows that are all usual or null."""
    return pl.when(~usual).then(rare).otherwise(True)


# Text is compared in the order + - . 0 1 ... 9 : and that is ten times faster than a pattern.
def _no_leading_zero(text: pl.Expr) -> pl.Expr:
    return either(text >= "1", either(text == "0", _between(text, "-1", "-:")))


def _is_short_float(text: pl.Expr) -> pl.Expr:
    sound_sign = either(text >= ".", (text >= "-") & ~_between(text, "-00", "-0:"))
    return sound_sign & ~_between(text, "00", "0:") & (text.str.len_bytes() <= 15)


def _short_float(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Float64, strict=False)


def _in_range(text: pl.Expr, value: pl.Expr) -> pl.Expr:
    # A number too small for a float turns into zero, and takes six characters, as 1e-400 does.
    short_zero = (value == 0) & (text.str.len_bytes() < 6)
    usual = value.abs().is_between(1e-300, 1e300) | short_zero
    return value.is_not_null() & either(usual, pl.lit("0.0000000000000").str.starts_with(text))


def _truths(true: str, false: str) -> Reading:
    return Reading(
        pl.Boolean(),
        f"{true}|{false}",
        lambda text: text == true,
        lambda text: text.is_not_null(),
        lambda text, value: value | (text == false),
    )


_SPACES = " \u00a0\u202f'\u2019"
_WHOLE = "(?:0|[1-9][0-9]*)"
_LEAD = "[1-9][0-9]{0,2}"
_SPARE_ZERO = r"\.[0-9]+0$"
_EXPONENT = "(?:[eE][+-]?[0-9]+)"


def _grouped(marks: str) -> str:
    return f"(?:{_WHOLE}|{_LEAD}(?:[{marks}][0-9]{{3}})+)"


def _two_ways(mark: str, name: str) -> Reading:
    return Reading(
        pl.String(),
        f"-?(?:0|{_LEAD}(?:[{mark}][0-9]{{3}})?)",
        unchanged,
        needs=(f"[{mark}]",),
        doubt=f"the {name} in {{value}} may mark thousands or decimals. Say which with "
        "input_decimal_comma=True or input_decimal_comma=False",
    )


def _twin(values: Sequence[str]) -> str | None:
    """A value such as 1.10 or 1.100, where 1.1 is there too."""
    known = set(values)
    padded = (v for v in values if re.search(_SPARE_ZERO, v))
    return next((v for v in padded if v[:-1] in known or v.rstrip("0") in known), None)


def _no_spare_zero(text: pl.Expr) -> pl.Expr:
    is_needed = text.str.ends_with(".0") | ~text.str.contains(".", literal=True)
    return either(~text.str.ends_with("0"), is_needed)


def could_have_twins(values: Collection[str]) -> bool:
    """Whether values that are not in sight could show these to be a numbering, as 1.1 would 1.10."""
    return all(map(_NUMBERING.matches, values)) and any(re.search(_SPARE_ZERO, v) for v in values)


def _localised(
    dtype: pl.DataType, pattern: str, comma: bool, needs: tuple[str, ...] = ()
) -> Reading:
    parse = _float if dtype.is_float() else _integer
    return Reading(dtype, pattern, lambda text: parse(ungrouped(text, comma)), needs=needs)


EMPTY = Reading(pl.Null(), "[^\\s\\S]", lambda text: pl.lit(None), lambda text: text.is_null())
# A plus sign is left out, since it starts a telephone number.
INTEGER = Reading(pl.Int64(), "0|-?[1-9][0-9]{0,18}", _integer, _no_leading_zero)
_SHORT_FLOAT = Reading(
    pl.Float64(),
    f"-?{_WHOLE}(?:\\.[0-9]+)?",
    _short_float,
    _is_short_float,
    _in_range,
    needs=("\\.",),
)
FLOAT = Reading(
    pl.Float64(),
    f"-?{_WHOLE}|[+-]?(?:(?:{_WHOLE}\\.[0-9]*|\\.[0-9]+){_EXPONENT}?|{_WHOLE}{_EXPONENT}"
    "|[Ii]nf(?:inity)?|INF)|-?nan|NaN|NAN",
    _float,
    needs=("\\.|[eE][+-]|^-?[0-9]e|[nN]",),  # 2E5 or 12e3 alone may be a code
)
BOOLEANS = (
    *(_truths(spell("true"), spell("false")) for spell in (str.lower, str.title, str.upper)),
    Reading(pl.Boolean(), "(?i:true|false)", lambda text: text.str.to_lowercase() == "true"),
)
_COMMA_NUMBER = f"-?{_grouped('.' + _SPACES)}(?:,[0-9]+{_EXPONENT}?)?|-?[1-9][eE][+-][0-9]+"
COMMA_FLOAT = _localised(pl.Float64(), _COMMA_NUMBER, True, needs=(",",))
POINT_TWO_WAYS = _two_ways(".", "point")
# Whoever writes decimals gives 2.000 beside 1.500, or 2 beside 1.5, and not 2 beside 1.500.
_POINT_AMONG_WHOLES = replace(POINT_TWO_WAYS, needs=("^[^.]+$", "\\...0$"))
# Sections and versions count on from 1.9 to 1.10. Unlike amounts, they have no 1.05 and no sign.
_NUMBERING = Reading(
    pl.String(),
    f"{_WHOLE}(?:\\.(?:0|{_LEAD}))?",
    unchanged,
    doubt="as a number, {value} would equal another of its values, which has fewer zeros at its end. "
    "If they are the same, give {number_option}",
    sign=_twin,
)
# What may yet prove a numbering is read as numbers only until the first value such as 1.10.
_FLOAT_SO_FAR = replace(
    _SHORT_FLOAT,
    pattern=_NUMBERING.pattern,
    quick_check=lambda text: _is_short_float(text) & _no_spare_zero(text),
    sign=lambda values: None if could_have_twins(values) else values[0],
)
COMMA_TWO_WAYS = _two_ways(",", "comma")
_POINT_GROUPS = (
    _localised(pl.Int64(), f"-?{_grouped(',' + _SPACES[1:])}", False),
    _localised(pl.Float64(), f"-?{_grouped(',' + _SPACES)}(?:\\.[0-9]+)?", False, needs=("\\.",)),
)
# Between commas, a quoted "1,2" is as likely a list as a number.
_COMMA_OR_LIST = Reading(
    pl.String(),
    _COMMA_NUMBER,
    unchanged,
    needs=(",",),
    doubt="{value} may be a list or a number. For a number, give input_decimal_comma=True",
)
_POINT_GROUPED_INTEGER = _localised(pl.Int64(), f"-?{_grouped('.' + _SPACES)}", True)


def _amounts(comma: bool) -> Reading:
    """Numbers as banks and ledgers sign them. Decimals set them apart from phones and codes."""
    whole, mark = (_grouped("." + _SPACES), ",") if comma else (_grouped("," + _SPACES), "\\.")
    amount = f"{whole}{mark}[0-9]{{1,2}}"
    return Reading(
        pl.Float64(),
        f"[-\u2212]?{whole}|[-+\u2212]?{amount}|{amount}-|\\({amount}\\)",
        lambda text: _float(ungrouped(signed(text), comma)),
        needs=(f"{mark}[0-9]{{2}}|\u2212.*{mark}",),
    )


POINT_AMOUNTS, COMMA_AMOUNTS = _amounts(False), _amounts(True)


_EITHER_WAY = f"^[-+]?{_LEAD}[.,][0-9]{{3}}$"
MIXED_MARKS = Reading(
    pl.String(),
    f"[-+(\u2212]?[0-9.,{_SPACES}]+{_EXPONENT}?[-)]?",
    unchanged,
    doubt="its files differ in their decimal mark, so {value} may have thousands or decimals. "
    "Read each kind of file with a source of its own",
    sign=lambda values: next((v for v in values if re.match(_EITHER_WAY, v)), None),
)


@cache
def only_if_clear(reading: Reading) -> Reading:
    """The same, but refusing a value such as 1.250, whose mark could be of either kind."""
    return replace(
        reading, parse=lambda t: pl.when(~t.str.contains(_EITHER_WAY)).then(reading.parse(t))
    )


def number_readings(
    decimal_comma: bool | None, continental: bool, comma_separated: bool
) -> Sequence[Reading]:
    """Best first. `continental` gives reason to suspect that 1.250 is a whole number."""
    if decimal_comma:
        return INTEGER, _POINT_GROUPED_INTEGER, COMMA_FLOAT, COMMA_AMOUNTS
    if decimal_comma is False:
        return INTEGER, _SHORT_FLOAT, FLOAT, *_POINT_GROUPS, POINT_AMOUNTS
    doubts = [POINT_TWO_WAYS] if continental else [] if comma_separated else [_POINT_AMONG_WHOLES]
    return (
        INTEGER,
        *doubts,
        *(_NUMBERING, _FLOAT_SO_FAR),
        *(_SHORT_FLOAT, FLOAT, COMMA_TWO_WAYS, *_POINT_GROUPS),
        POINT_AMOUNTS,
        *([_COMMA_OR_LIST] if comma_separated else [COMMA_FLOAT, COMMA_AMOUNTS]),
    )
