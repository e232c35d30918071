"""What is known of one column of text, and the reading that follows from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations, islice

import polars as pl

from tabsdata_lab.connectors.files.dates import date_readings
from tabsdata_lab.connectors.files.declared import declared_readings, type_declared
from tabsdata_lab.connectors.files.errors import listed, shown
from tabsdata_lab.connectors.files.hints import has_unit, serial_dates
from tabsdata_lab.connectors.files.readings import (
    BOOLEANS,
    COMMA_TWO_WAYS,
    EMPTY,
    INTEGER,
    MIXED_MARKS,
    POINT_TWO_WAYS,
    Reading,
    could_have_twins,
    number_readings,
    only_if_clear,
)
from tabsdata_lab.exceptions import SourceError

PADDING = " \t"
_MISSING_WORD = re.compile(r"(?i)n\.?/?a\.?|null|none|nil|missing|unknown|\\N|[-.?]+|#.+")


@dataclass(frozen=True)
class Conventions:
    """What a file and its options say about how its text is to be read."""

    numbers: bool = True  # False where the format has numbers of its own
    dates: bool = True
    decimal_comma: bool | None = None
    continental: bool = False
    comma_separated: bool = False
    ignore_errors: bool = False
    mark: str | None = None  # the decimal mark that its first rows show, if they show one

    def contradicts(self, other: Conventions) -> bool:
        return {self.mark, other.mark} == {",", "."} or (
            self.continental != other.continental and self.comma_separated != other.comma_separated
        )


@dataclass
class Column:
    """Every column of one name among the files of a slot, so that they agree on its type."""

    name: str
    conventions: Conventions
    declared: pl.DataType | str | None
    evidence: dict[str, str] = field(default_factory=dict)  # values, and a file that holds each
    padded: bool = False
    refused: dict[Reading, str] = field(default_factory=dict)  # with a value that did not fit
    reading: Reading | None = None  # None is text
    settled: bool = False  # True once no value can change the reading
    styles: set[Conventions] = field(default_factory=set)  # of the files that have rows

    def join(self, other: Conventions) -> None:
        """Add a file whose conventions may differ: what any one file leaves unclear is unclear."""
        if other.continental and not self.conventions.continental:
            self.conventions = replace(self.conventions, continental=True)

    def witness(self, values: list[str], file: str) -> None:
        trimmed = [value.strip(PADDING) for value in values]
        self.padded = self.padded or trimmed != values
        # Spaces alone are a missing value, but a quoted empty string is text.
        for short, value in zip(trimmed, values, strict=True):
            if short or not value:
                self.evidence.setdefault(short, file)

    def choose(self) -> None:
        values = list(self.evidence)
        if self.declared == pl.String:
            self.reading = None
        elif not values:
            self.reading = EMPTY
        else:
            fitting = (r for r in self._readings(values[0]) if r not in self.refused)
            self.reading = next((reading for reading in fitting if reading.suits(values)), None)
            if self.declared is not None and (self.reading is None or self.reading.doubt):
                self._doubt_declaration(values)

    def refuse(self, misfits: dict[str, str]) -> None:
        """Take in values that do not fit the reading, each with a file that holds it."""
        assert self.reading is not None
        was_padded = self.padded
        for value, file in misfits.items():
            self.witness([value], file)
        if self.padded == was_padded and self.reading is not EMPTY:
            self.refused[self.reading] = next(iter(misfits)).strip(PADDING)

    @property
    def may_hide_twins(self) -> bool:
        """Whether two of its values may be one number, as sections 1.1 and 1.10 are."""
        is_guess = self.declared is None and self.conventions.decimal_comma is None
        return is_guess and self.dtype == pl.Float64 and could_have_twins(self.evidence)

    @property
    def dtype(self) -> pl.DataType:
        if self.reading is EMPTY and self.declared is not None:
            return type_declared(self.declared)
        return pl.String() if self.reading is None else self.reading.dtype

    def expressions(self, key: str) -> tuple[pl.Expr, pl.Expr]:
        """The value of the text column `key`, and whether a row fits, given the value as `key'`."""
        assert self.reading is not None
        return _expressions(self.reading, key, self.padded)

    def _readings(self, example: str) -> Iterator[Reading]:
        readings = self._usual_readings(example)
        is_mixed = any(one.contradicts(other) for one, other in combinations(self.styles, 2))
        if not is_mixed or self.conventions.decimal_comma is not None:
            yield from readings
            return
        if self.declared is None or type_declared(self.declared).is_numeric():
            yield MIXED_MARKS
        yield from (only_if_clear(r) if r.dtype.is_numeric() else r for r in readings)

    def _usual_readings(self, example: str) -> Iterator[Reading]:
        rules = self.conventions
        if self.declared is not None:
            comma = rules.decimal_comma
            if comma is None:
                comma = rules.continental and not rules.comma_separated
            if rules.decimal_comma is None and type_declared(self.declared).is_numeric():
                yield from [POINT_TWO_WAYS] if rules.continental else []
                yield from [] if comma else [COMMA_TWO_WAYS]
            yield from declared_readings(self.declared, example, comma)
            return
        if rules.numbers:
            yield from number_readings(
                rules.decimal_comma, rules.continental, rules.comma_separated
            )
            yield from BOOLEANS
        if rules.dates:
            yield from date_readings(example)

    def _doubt_declaration(self, values: list[str]) -> None:
        nearest, value = self._nearest(values)
        if self.conventions.ignore_errors and nearest and not nearest.doubt:
            self.reading, self.settled = nearest, True
            return
        start = (
            f"Column {self.name!r} of {self.evidence[value]!r} cannot be read as {self.declared}"
        )
        if self.reading and self.reading.doubt:
            raise SourceError(f"{start}: {self._doubt(self.reading)}.")
        raise SourceError(
            f"{start}: it holds {shown(value)}. Correct the value or the schema, or, if it means "
            f"that there is no value, give input_null_values=[{value[:60]!r}]."
        )

    def _nearest(self, values: list[str]) -> tuple[Reading | None, str]:
        """The reading that most values have the look of, and a value that does not fit it."""
        probe = values[:10] + values[-2:]
        readings = dict.fromkeys(r for v in probe for r in self._readings(v) if not r.sign)
        if self.declared is not None:
            readings = {reading: None for reading in readings if not reading.doubt}
        scores = Counter({r: sum(map(bool, map(r.matches, probe))) for r in readings})
        for reading in self.refused:
            scores[reading] += reading in readings
        for reading, score in scores.most_common(1):
            if score * 2 >= len(probe) or self.declared is not None or reading in self.refused:
                misfit = next((value for value in values if not reading.matches(value)), values[0])
                return reading, self.refused.get(reading, misfit)
        return None, values[0]

    def _doubt(self, reading: Reading) -> str:
        assert reading.doubt is not None
        value = next((v for v in self.evidence if not INTEGER.matches(v)), "")
        return reading.doubt.format(
            value=shown(reading.sign([*self.evidence]) if reading.sign else value),
            date_option=f"schema={{{self.name!r}: {_format_like(value)!r}}}",
            number_option=self._option(pl.Float64()),
        )

    @property
    def shared_doubt(self) -> object:
        """Equal among the columns of a file that one and the same option would settle."""
        doubt = self.reading.doubt if self.reading else None
        if doubt and "input_decimal_comma" in doubt:
            return doubt, next(iter(self.evidence.values()))
        return id(self)

    def notice(self, guessed: pl.DataType, alike: list[str]) -> str | None:
        """What the user should know of the column's type.

        `guessed` is what its first rows had, and `alike` the other columns that share its doubt.
        """
        values = list(self.evidence)
        if not values or (self.declared is not None and not self.settled):
            return None
        subject = f"Column {self.name!r} of"
        if self.reading is None:
            value, cause = self._why_text(values)
            return cause and f"{subject} {self.evidence[value]!r} stays text: {cause}."
        file = self.evidence[values[0]]
        if self.settled:
            value = shown(self._nearest(values)[1])
            return f"{subject} {file!r} has nulls for values that are not {self.dtype}: {value}."
        if alike:
            names = listed([self.name, *alike], 20)
            return f"Columns {names} of {file!r} stay text: {self._doubt(self.reading)}."
        if self.reading.doubt:
            return f"{subject} {file!r} stays text: {self._doubt(self.reading)}."
        if guessed not in (self.dtype, pl.Null, pl.String):
            value = next(value for r, value in self.refused.items() if r.dtype == guessed)
            return (
                f"{subject} {self.evidence[value]!r} starts as {guessed} and widens to "
                f"{self.dtype} for {shown(value)}. Settle it with {self._option(self.dtype)}."
            )
        return serial_dates(file, self.name, values) if self.dtype.is_numeric() else None

    def _why_text(self, values: list[str]) -> tuple[str, str | None]:
        as_text = f"Confirm it with {self._option(pl.String())}"
        if self.conventions.numbers:
            if all(re.fullmatch("[+-]?[0-9]+", value) for value in values):
                value = self.refused.get(INTEGER) or self._nearest(values)[1]
                value = next((v for v in values if not INTEGER.matches(v)), value)
                lost = {"0": "its leading zero", "+": "its plus sign"}.get(value.lstrip("-")[0])
                return (
                    value,
                    f"as a number, {shown(value)} would lose {lost or 'digits'}. {as_text}",
                )
            if all(re.fullmatch('="[^"]*"', value) for value in islice(values, 20)):
                return values[0], (
                    f"{shown(values[0])} is a formula that makes a spreadsheet keep text as it is. "
                    f"Remove the = and the quotes in the function. {as_text}"
                )
            if all(map(has_unit, islice(values, 20))):
                return values[0], (
                    f"{shown(values[0])} has a unit beside its number. Remove the unit in the "
                    f"function. {as_text}"
                )
        nearest, value = self._nearest(values)
        if nearest is None:
            return value, None
        if _MISSING_WORD.fullmatch(value) or not value:
            advice = f"If that means no value, give input_null_values=[{value!r}]"
            advice = advice if self.conventions.numbers else as_text
        else:
            advice = f"Correct it, or settle the type with {self._option(pl.String())}"
        if value == values[0] and self.conventions.numbers and re.fullmatch(r"\D{1,24}", value):
            advice += (
                ". If the first row holds units, give input_skip_rows_after_header=1; if it is the "
                "true header, raise input_skip_rows"
            )
        kind = "exactly as a number" if nearest.matches("1") else "like its other values"
        return value, f"{shown(value)} cannot be read {kind}. {advice}"

    def _option(self, dtype: pl.DataType) -> str:
        return f"schema={{{self.name!r}: pl.{dtype}}}"


@lru_cache(maxsize=1024)
def _expressions(reading: Reading, key: str, padded: bool) -> tuple[pl.Expr, pl.Expr]:
    text = pl.col(key)
    if padded:
        trimmed = text.str.strip_chars(PADDING)
        text = pl.when((trimmed != "") | (text == "")).then(trimmed)
    return reading.parse(text).alias(f"{key}'"), reading.fits(text, pl.col(f"{key}'"))


def _format_like(value: str) -> str:
    """A format that reads an unclear date, to offer as an example."""
    date = re.match(r"([0-9]+)(\W)(\w+)\W([0-9]+)", value)
    if date is None:
        return "%d/%m/%Y"
    order = (
        ["%d", "%b"] if date[3].isalpha() else ["%m", "%d"] if int(date[3]) > 12 else ["%d", "%m"]
    )
    time = ["", " %H:%M", " %H:%M:%S"][min(value.count(":"), 2)]
    return date[2].join([*order, "%Y" if len(date[4]) == 4 else "%y"]) + time
