"""Types that are right for every row, usually in one pass.

The first rows suggest a reading for each column, and the pass that writes the Parquet checks every
value against it. If one objects, the columns at fault are widened and the pass is repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.columns import Column
from tabsdata_lab.connectors.files.conversion import Job, Text, grouped, surveyor, twins, write
from tabsdata_lab.connectors.files.draft import Draft, declared_type
from tabsdata_lab.connectors.files.errors import listed
from tabsdata_lab.connectors.files.readings import COMMA_AMOUNTS, COMMA_FLOAT
from tabsdata_lab.connectors.files.staging import Staging
from tabsdata_lab.exceptions import SourceError, did_you_mean


def write_typed(
    drafts: list[Draft], staging: Staging, advance: Callable[[str], None]
) -> list[Path]:
    _check_declared_names(drafts)
    columns: dict[tuple[str, bool], Column] = {}
    jobs = [Job(draft, {}, staging.new_path()) for draft in drafts]
    for draft, job in zip(drafts, jobs, strict=True):
        styles = {draft.conventions} if any(draft.samples.values()) else set()
        for position, sample in draft.samples.items():
            name = draft.columns[position]
            if (key := (name, draft.conventions.numbers)) not in columns:
                columns[key] = Column(name, draft.conventions, declared_type(draft.schema, name))
            column = job.text[str(position)] = columns[key]
            column.join(draft.conventions)
            column.styles |= styles
            column.witness(sample, draft.name)
    for column in columns.values():
        column.choose()
    guesses = [column.dtype for column in columns.values()]

    groups = grouped(jobs)
    _seek_twins(groups, columns.values())
    if _objection(groups, staging, advance):
        _widen(groups)
        if _heed_decimal_commas(columns.values()):
            _widen(groups)
        if _seek_twins(groups, columns.values()):
            _widen(groups)
        if objection := _objection(groups, staging, advance):
            raise SourceError(f"{objection} Correct schema=, or cast the column in the function.")

    for draft, job in zip(drafts, jobs, strict=True):
        if draft.check_lines and (draft.missing_text is not None or job.ends_in_gaps):
            draft.check_lines()
        if count := job.repeated_headers:
            staging.notice(
                f"The header of {draft.name!r} comes again in {count:,} of its rows, which were "
                "kept and make every column text. Remove them, or read the parts as separate "
                "files with a wildcard."
            )
    alike: dict[object, list[tuple[Column, pl.DataType]]] = {}
    for column, guess in zip(columns.values(), guesses, strict=True):
        alike.setdefault(column.shared_doubt, []).append((column, guess))
    for (column, guess), *others in alike.values():
        staging.notice(column.notice(guess, [other.name for other, _ in others]))
    return [job.path for job in jobs]


def _check_declared_names(drafts: list[Draft]) -> None:
    names = list(dict.fromkeys(name for draft in drafts for name in draft.columns))
    schema = drafts[0].schema if names else None
    for name in schema if isinstance(schema, Mapping) else ():
        if name not in names:
            raise SourceError(
                f"schema= names the column {name!r}, which {drafts[0].name!r} does not have. "
                f"{did_you_mean(str(name), names) or f'Its columns are {listed(names, 20)}.'}"
            )


def _objection(
    groups: list[list[Job]], staging: Staging, advance: Callable[[str], None]
) -> str | None:
    """Write every file's typed rows, or say what stopped that."""
    for group in groups:
        for job, objection in write(group, staging):
            if objection:
                return f"{job.draft.name!r} does not fit its schema ({objection})."
            advance(job.draft.name)
    return None


def _heed_decimal_commas(columns: Collection[Column]) -> bool:
    """A decimal comma far down one column puts 1.250 in doubt in all, as one at the top does."""
    if not any(column.reading in (COMMA_FLOAT, COMMA_AMOUNTS) for column in columns):
        return False
    guessed = [column for column in columns if column.declared is None]
    before = [column.reading for column in guessed]
    for column in guessed:
        column.join(replace(column.conventions, continental=True))
        column.choose()
    return before != [column.reading for column in guessed]


def _seek_twins(groups: list[list[Job]], columns: Iterable[Column]) -> bool:
    """No check of one value at a time can find two that would become the same number."""
    suspects = {id(column): column for column in columns if column.may_hide_twins}
    found = twins(groups, set(suspects)) if suspects else {}
    for key, pair in found.items():
        column = suspects[key]
        column.witness(pair, next(iter(column.evidence.values())))
        column.choose()
    return bool(found)


def _widen(groups: list[list[Job]]) -> None:
    """Give each column a reading that fits all of its values. Every survey rules one out."""
    tried: list[dict[str, object]] = [{} for _ in groups]

    def untried(number: int) -> Text:
        return {
            key: column
            for key, column in groups[number][0].text.items()
            if column.reading is not None
            and not column.settled
            and tried[number].get(key) != (column.reading, column.padded)
        }

    # What a later group widens must be tried on the earlier ones again.
    while numbers := list(filter(untried, range(len(groups)))):
        for number in filter(untried, numbers):
            misfits_of = surveyor(groups[number])
            while asked := untried(number):
                tried[number] |= {key: (c.reading, c.padded) for key, c in asked.items()}
                for key, misfits in misfits_of(asked).items():
                    asked[key].refuse(misfits)
                    asked[key].choose()
