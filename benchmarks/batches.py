"""Backfills, corrections of earlier batches, and a commit after very many batches."""

import itertools
import time
from collections import Counter
from contextlib import ExitStack
from datetime import date, timedelta
from pathlib import Path

import long_history
import polars as pl
from harness import DOCS, Row, always, beside, folders, take_turns, timed
from labs import assert_ran, unchanged
from workloads import orders, summary, write_csv

import tabsdata_lab as td

FIRST_DAY, ROWS_A_DAY = date(2025, 1, 1), 1_000
PLAIN, ONE, TENTH = "as many plain triggers", "loading one", "the 10th"
SETTLING = 0.1  # seconds, after which the lab trusts a file's size and time, and does not hash it


def on_a_day(rows, day=FIRST_DAY):
    return rows


def united(files):
    return td.concat(files) if files else None


class DailyFiles:
    """`daily` appends files to `sales`, and `extend` appends `sales@NEW` to `extended`.

    `totals` has the summary of each batch that the last of those should hold.
    """

    def __init__(self, lab, folder, pattern):
        self.lab, self.folder, self.totals, self.writes = lab, folder, {}, itertools.count()
        folder.mkdir()
        body = {"$day.csv": on_a_day, "*.csv": united}.get(pattern, unchanged)
        lab.register(
            td.publisher(folder / pattern, td.Table("sales", mode="append"), "daily")(body)
        )
        self.register_extend(1)

    def register_extend(self, increment):
        @td.transformer("sales@NEW", td.Table("extended", mode="append"))
        def extend(sales):
            return sales.with_columns(extra=pl.col("quantity") + increment)

        self.lab.register(extend)

    def write(self, batch, folder=None):
        """Its rows differ from all that were written before, or they would be skipped as a repeat."""
        rows = orders(ROWS_A_DAY, next(self.writes) * ROWS_A_DAY)
        file = (folder or self.folder) / f"{FIRST_DAY + timedelta(batch - 1)}.csv"
        write_csv(rows, file)
        self.totals[batch] = summary(rows.with_columns(extra=pl.col("quantity") + 1))
        return file

    def total(self):
        return dict(sum(map(Counter, self.totals.values()), Counter()))

    def stored(self):
        assert self.lab.batches("extended")["batch"].to_list() == sorted(self.totals)
        return self.lab.read("extended")

    def load(self):
        seconds, plan = timed(self.lab.trigger, "daily")
        assert_ran(plan)
        return seconds

    def arrive(self, file):
        """By a link, so that the file is not as new as its name in the folder."""
        (self.folder / file.name).symlink_to(file)
        return self.load()


def archive(files, count):
    (folder := files.folder.with_name(f"{files.folder.name}-archive")).mkdir()
    written = [files.write(batch + 1, folder) for batch in range(count)]
    time.sleep(SETTLING)
    return written


def backfills(days):
    def in_turns(pattern):
        """Each lab has loaded one day before, so that its worker is warm."""
        for folder in folders():
            with td.Lab(folder / "lab") as lab:
                files = DailyFiles(lab, folder / "in", pattern)
                yield files, archive(files, days + 1)

    def backfill():
        for files, (first, *rest) in in_turns("$day.csv"):
            files.arrive(first)
            for file in rest:
                (files.folder / file.name).symlink_to(file)
            each = {"day": f"{rest[0].stem}..{rest[-1].stem}"}
            seconds, _ = timed(files.lab.trigger, "daily", each=each)
            yield seconds, summary(files.stored()) == files.total()

    def triggers():
        for files, written in in_turns("today.csv"):
            seconds, today = [], files.folder / "today.csv"
            for file in written:
                today.unlink(missing_ok=True)
                today.symlink_to(file)
                seconds.append(files.load())
            yield sum(seconds[1:]), summary(files.stored()) == files.total()

    times = take_turns({"lab": backfill(), PLAIN: triggers()}, 3, always(True), warmup=0)
    yield beside(f"A backfill of {days} days", times, PLAIN, 1.2, shown=DOCS)


def corrections(count, repeat):
    def steps(files, action):
        for turn in itertools.count():
            yield action(files, turn), summary(files.stored()) == files.total()

    def load(files, turn):
        files.write(max(files.totals) + 1)
        time.sleep(SETTLING)
        return files.load()

    def correct(files, turn):
        files.write(batch := 2 + 2 * turn)
        time.sleep(SETTLING)
        return timed(files.lab.replay, "daily", [batch])[0]

    def retract(files, turn):
        del files.totals[batch := 1 + 2 * turn]
        return timed(files.lab.retract, "sales", batch)[0]

    def trigger_again(files, turn):
        return timed(files.lab.trigger, "daily")[0]

    with td.Lab("long") as lab, td.Lab("young") as young:
        files, few = (DailyFiles(it, Path(f"{it.path}-in"), "*.csv") for it in (lab, young))
        loading = sum(map(files.arrive, archive(files, count)))
        for file in archive(few, 4):
            few.arrive(file)
        actions = {ONE: load, "lab": correct, "retract": retract, "repeat": trigger_again}
        cases = {name: steps(files, action) for name, action in actions.items()}
        times = take_turns(cases | {TENTH: steps(few, load)}, repeat, always(True))
        yield beside(f"Correcting one batch of {count:,}", times, ONE, 3, shown=DOCS)
        yield beside(f"Retracting one batch of {count:,}", times, ONE, ours="retract", shown=DOCS)
        work = f"A repeat trigger after {count:,} files"
        yield beside(work, times, ONE, ours="repeat", shown=DOCS)
        work = f"Loading file {count:,} under a wildcard"
        yield beside(work, times, TENTH, ours=ONE, shown=DOCS)

        # A retraction has followed each further load, so there are `count` batches still.
        files.register_extend(2)
        seconds, _ = timed(lab.replay, "extend")
        right = files.total()
        right["extra"] += 100 * count * ROWS_A_DAY  # a summary counts in hundredths
        assert summary(files.stored()) == right
        work, note = f"Replaying a transformer over all {count:,} batches", "Each is timed once"
        yield Row(work, seconds / loading, "the time of loading them", shown=DOCS, note=note)


def commits(count):
    def loads(lab, earlier, table):
        for number in itertools.count(earlier + 1):
            seconds = long_history.load(lab, number)
            yield seconds, lab.read(table).collect().equals(long_history.batches(1, number))

    kinds = {
        long_history.CURSOR: ("from a cursor", "copy"),
        long_history.FILE: ("from a file that is overwritten", "t"),
    }
    for kind, (source, table) in kinds.items():
        long_history.check_extension(kind)
        old = long_history.build(Path(f"old-{kind}").resolve(), kind, count)
        young = long_history.start(Path(f"young-{kind}").resolve(), kind)
        with ExitStack() as stack:
            cases = {
                name: loads(stack.enter_context(td.Lab(path)), earlier, table)
                for name, path, earlier in (("lab", old, count), (TENTH, young, 0))
            }
            times = take_turns(cases, 19, always(True))
        yield beside(f"A commit after {count:,} batches, {source}", times, TENTH, 1.2, shown=DOCS)


def measure(small):
    yield from backfills(5 if small else 365)
    yield from corrections(*(12, 3) if small else (1_000, 9))
    yield from commits(100 if small else 100_000)
