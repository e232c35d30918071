"""Types that are right for every row, usually in one pass.

The first rows suggest a reading for each column, and the pass that writes the Parquet checks every
value against it. If one objects, the columns at fault are widened and the pass is repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from tabsdata_lab.connectors.files.columns import Column, Conventions
from tabsdata_lab.connectors.files.declared import type_declared
from tabsdata_lab.connectors.files.errors import first_line, listed
from tabsdata_lab.connectors.files.formats import Schema
from tabsdata_lab.connectors.files.readings import EMPTY
from tabsdata_lab.connectors.files.staging import Staging
from tabsdata_lab.exceptions import SourceError, did_you_mean
from tabsdata_lab.storage.parquet import PARQUET_OPTIONS, read_schema
from tabsdata_lab.tableframe.frame import scan

SAMPLE_ROWS = 100


@dataclass
class Draft:
    """A file's rows, before its text is typed.

    Columns go by position ("0", "1", ...) until the end, so that no name is taken for a pattern.
    """

    name: str
    rows: pl.LazyFrame
    columns: list[str]
    samples: dict[int, list[str]]  # the first values of each column of text
    conventions: Conventions
    schema: Schema | None
    unnamed: set[int] = field(default_factory=set)  # left out if they hold nothing
    missing_text: str | None = None
    # Gives the rows by a more careful route when polars cannot parse them, or says what is wrong.
    reparse: Callable[[], pl.LazyFrame] | None = None
    # Looks for lines that lack fields. It is only needed when the last column has gaps.
    check_lines: Callable[[], None] | None = None


def declared_type(schema: Schema | None, column: str) -> pl.DataType | str | None:
    kind = schema.get(column) if isinstance(schema, Mapping) else schema
    return kind() if isinstance(kind, type) else kind


_Text = dict[str, Column]  # a draft's columns of text, by key


def write_typed(
    drafts: list[Draft], staging: Staging, advance: Callable[[str], None]
) -> list[Path]:
    _check_declared_names(drafts)
    columns: dict[tuple[str, bool], Column] = {}
    texts: list[_Text] = []
    for draft in drafts:
        texts.append({})
        for position, sample in draft.samples.items():
            name = draft.columns[position]
            fresh = Column(name, draft.conventions, declared_type(draft.schema, name))
            column = columns.setdefault((name, draft.conventions.numbers), fresh)
            column.join(draft.conventions)
            column.witness(sample, draft.name)
            texts[-1][str(position)] = column
    for column in columns.values():
        column.choose()
    guesses = [column.dtype for column in columns.values()]

    paths = [staging.new_path() for _ in drafts]
    jobs = list(zip(drafts, texts, paths, strict=True))
    if any(_objection(*job, advance) for job in jobs):
        _widen(drafts, texts)
        for draft, text, path in jobs:
            if objection := _objection(draft, text, path, advance):
                raise SourceError(
                    f"{draft.name!r} does not fit its schema ({objection}). Correct schema=, or "
                    "cast the column in the function."
                )

    for draft, path in zip(drafts, paths, strict=True):
        if draft.check_lines and (draft.missing_text is not None or _ends_in_gaps(path)):
            draft.check_lines()
        staging.notice(_repeated_header(draft.name, path))
    for column, guess in zip(columns.values(), guesses, strict=True):
        staging.notice(column.notice(guess))
    return paths


def _ends_in_gaps(path: Path) -> bool:
    return any(scan([str(path)]).select(pl.last().null_count()).collect().row(0))


def _repeated_header(file: str, path: Path) -> str | None:
    """As left by joining files end to end. It makes every column text, so no others are searched."""
    schema = read_schema(path)
    if len(schema) < 2 or set(schema.values()) != {pl.String()}:
        return None
    same = [pl.nth(position) == name for position, name in enumerate(schema.names()[:10])]
    if not (count := scan([str(path)]).filter(same).select(pl.len()).collect().item()):
        return None
    return (
        f"The header of {file!r} comes again in {count:,} of its rows, which were kept and make "
        "every column text. Remove them, or read the parts as separate files with a wildcard."
    )


def _check_declared_names(drafts: list[Draft]) -> None:
    names = list(dict.fromkeys(name for draft in drafts for name in draft.columns))
    schema = drafts[0].schema if names else None
    for name in schema if isinstance(schema, Mapping) else ():
        if name not in names:
            raise SourceError(
                f"schema= names the column {name!r}, which {drafts[0].name!r} does not have. "
                f"{did_you_mean(str(name), names) or f'Its columns are {listed(names, 20)}.'}"
            )


def _objection(draft: Draft, text: _Text, path: Path, advance: Callable[[str], None]) -> str | None:
    """Write the typed rows, or say what stopped that."""

    def write() -> None:
        # The optimiser finds nothing to gain here, and on a small file takes a fifth of the time.
        as_written = pl.QueryOptFlags.none()
        _typed(draft, text).sink_parquet(path, optimizations=as_written, **PARQUET_OPTIONS)

    try:
        _parsing(draft, write)
    except pl.exceptions.InvalidOperationError as error:
        return first_line(error)
    advance(draft.name)
    return None


def _parsing(draft: Draft, action: Callable[[], object]) -> None:
    try:
        action()
    except (pl.exceptions.ComputeError, pl.exceptions.SchemaError):
        if draft.reparse is None:
            raise
    else:
        return
    # Outside the handler, so that polars' complaint is not shown above ours.
    draft.rows, draft.reparse = draft.reparse(), None
    action()


def _typed(draft: Draft, text: _Text) -> pl.LazyFrame:
    parsed, checks, outputs = [], [], []
    for position, name in enumerate(draft.columns):
        key = str(position)
        column, output = text.get(key), pl.col(key)
        if column is None:
            declared = declared_type(draft.schema, name)
            output = output if declared is None else output.cast(type_declared(declared))
        elif column.reading is not None:
            value, fits = column.expressions(key)
            parsed.append(value)
            if column.settled:
                output = pl.when(fits).then(pl.col(f"{key}'"))
            else:
                checks.append(fits)
                output = output if column.reading.doubt else pl.col(f"{key}'")
            if column.reading is EMPTY:
                if position in draft.unnamed:
                    continue
                output = output.cast(column.dtype)
        if draft.missing_text is not None and column and column.dtype in (pl.String, pl.Null):
            output = output.fill_null(draft.missing_text)
        outputs.append(output.alias(name))
    rows = draft.rows.with_columns(parsed)
    if checks:
        # A row that does not fit gives -1, and the cast of that stops the pass at once.
        verdict = pl.all_horizontal(checks).cast(pl.Int8) - 1
        rows = rows.filter(verdict.cast(pl.UInt8) == 0)
    return rows.select(outputs)


def _widen(drafts: list[Draft], texts: list[_Text]) -> None:
    """Give each column a reading that fits all of its values. Every round rules one out."""
    unsure = {id(column) for text in texts for column in text.values()}
    while unsure:
        changed: set[int] = set()
        for draft, text in zip(drafts, texts, strict=True):
            asked = {
                key: column
                for key, column in text.items()
                if id(column) in unsure and column.reading is not None and not column.settled
            }
            for key, values in _misfits(draft, asked).items():
                asked[key].refuse(values, draft.name)
                asked[key].choose()
                changed.add(id(asked[key]))
        unsure = changed


def _misfits(draft: Draft, text: _Text) -> dict[str, list[str]]:
    """A few values of each column that do not fit its reading."""
    found: dict[str, list[str]] = {}

    def survey() -> None:
        values, verdicts = zip(*(c.expressions(key) for key, c in text.items()), strict=True)
        misfits = [
            pl.when(~fits).then(pl.col(key)).alias(key)
            for key, fits in zip(text, verdicts, strict=True)
        ]
        # The least and the greatest need no memory, and are the likeliest to differ in kind.
        rows = draft.rows.with_columns(values).select(misfits)
        ends = rows.select(pl.all().min(), pl.all().max().name.suffix("'")).collect()
        row = ends.row(0, named=True)
        found.update({key: [row[key], row[f"{key}'"]] for key in text if row[key] is not None})

    if text:
        _parsing(draft, survey)
    return found
