"""A pipeline of daily files that is backfilled, replayed and retracted, and a model of its tables.

A state of the model lists each day with its file's revision, and the rate that it was priced at.
"""

import json
import sqlite3
from contextlib import closing
from itertools import accumulate
from pathlib import Path

import polars as pl
from support import appended, passing, staged_files

import tabsdata_lab as td

KINDS = ["backfill", "correction", "reload", "replay", "retract"]
JOURNAL, RATE = Path("journal"), Path("rate")


def build(lab):
    @td.publisher("in/$day.csv", appended("sales"))
    def load(rows, day=0):
        return rows

    @td.transformer("sales@NEW", appended("priced"))
    def price(rows):
        return rows.with_columns(pl.col("value") * int(Path("rate").read_text()))

    @td.transformer(["priced@NEW", "account"], "account")
    def book(rows, account):
        rows = rows if account is None else td.concat([account.drop("balance"), rows])
        return rows.with_columns(balance=pl.col("value").cum_sum())

    merged = td.Table("latest", mode="merge", key="id")
    destination = td.SQLiteDestination("out.db", "sent", if_table_exists="append")
    for function in (load, price, book, passing("tr", "priced@NEW", merged, "merge")):
        lab.register(function)
    lab.register(passing("tr", "main/priced@NEW", appended("mirror"), "mirror"), collection="b")
    lab.register(passing("sub", "sales@NEW", destination, "send"))
    Path("in").mkdir()
    step = backfill({"states": [[]], "last_day": 0, "rate": 1}, 3)
    begin(lab, step)
    run(lab, step)
    return lab


def rows_of(day, revision, rate=1):
    """One key is the day's own, and the other is shared with other days."""
    return [(day, id, (1_000 * revision + day) * rate) for id in (day % 3, 10 + day)]


# A step has its `kind`, and the `states` that it goes through: the first is the one before it.


def backfill(last, count):
    days = list(range(last["last_day"] + 1, last["last_day"] + 1 + count))
    added = ([[day, 0, last["rate"]]] for day in days)
    states = list(accumulate(added, initial=last["states"][-1]))
    return last | {"kind": "backfill", "days": days, "last_day": days[-1], "states": states}


def next_step(lab, dice):
    last = journal()
    before, rate = last["states"][-1], last["rate"]
    # The history stays short, so that a long run does not spend its time in ever longer replays.
    (kind,) = dice.choices(KINDS, [3 * (len(before) < 7), 2, 1, 2, 4 * (len(before) > 2)])
    if kind == "backfill":
        return backfill(last, dice.randint(2, 3))
    index = dice.randrange(len(before))
    day, revision, _ = before[index]
    rate += kind == "replay"
    after = {
        "correction": [*before[:index], [day, revision + 1, rate], *before[index + 1 :]],
        "reload": [[day, revision + 1, rate] for day, revision, _ in before],
        "replay": [[day, revision, rate] for day, revision, _ in before],
        "retract": before[:index] + before[index + 1 :],
    }[kind]
    batch = lab.batches("sales")["batch"][index]
    return last | {"kind": kind, "batch": batch, "rate": rate, "states": [before, after]}


def begin(lab, step):
    draft = JOURNAL.with_suffix(".draft")
    draft.write_text(json.dumps(step | {"plans_before": lab.plans(1)["plan"].max() or 0}))
    draft.replace(JOURNAL)


def journal():
    """The last step that was begun."""
    return json.loads(JOURNAL.read_text())


def run(lab, step):
    RATE.write_text(str(step["rate"]))
    for day, revision, _ in step["states"][-1]:
        rows = pl.DataFrame(rows_of(day, revision), ["day", "id", "value"], orient="row")
        rows.write_csv(f"in/{day}.csv")
    match step["kind"]:
        case "backfill":
            lab.trigger("load", each={"day": step["days"]})
        case "correction":
            lab.replay("load", [step["batch"]])
        case "reload":
            lab.replay("load")
        case "replay":
            lab.replay("price")
        case "retract":
            lab.retract("sales", step["batch"])


def expected(state):
    priced = [row for day in state for row in rows_of(*day)]
    balances = accumulate(value for *_, value in priced)
    return {
        "sales": [row for day, revision, _ in state for row in rows_of(day, revision)],
        "priced": priced,
        "account": [(*row, balance) for row, balance in zip(priced, balances, strict=True)],
        "latest": list({row[1]: row for row in priced}.values()),
        "mirror": priced,
    }


def reached(lab, tables, states):
    """The index of the one state that these tables all have, in their rows and in their batches."""
    found = {table: lab.read(table).collect().rows() for table in tables}
    allowed = [{table: expected(state)[table] for table in tables} for state in states]
    assert found in allowed
    index = allowed.index(found)
    for table in tables:
        assert lab.batches(table)["params"].to_list() == [f"day={d}" for d, *_ in states[index]]
    return index


def days_sent():
    """How many. An appending destination keeps each day as it first came, and is never corrected."""
    with closing(sqlite3.connect("out.db")) as database:
        rows = database.execute("SELECT day, id, value FROM sent ORDER BY day, id").fetchall()
    days = len(rows) // 2
    assert rows == [row for day in range(1, days + 1) for row in rows_of(day, 0)]
    return days


def check_whole(lab, step):
    """Each collection is in one of the step's states, and nothing is ahead of what it reads.

    Returns whether the step is complete.
    """
    lab.verify()
    assert "running" not in lab.plans()["status"]
    states = step["states"]
    main = reached(lab, ["sales", "priced", "account", "latest"], states)
    mirror, sent, steps_left = reached(lab, ["mirror"], states), days_sent(), len(states) - 1 - main
    assert mirror <= main
    assert sent <= step["last_day"] - steps_left * (step["kind"] == "backfill")
    return (mirror, sent) == (len(states) - 1, step["last_day"])


def finish(lab, step, *, by_recovering):
    """Returns how it was done."""
    was_complete, last = check_whole(lab, step), lab.plan()
    if by_recovering and last.id > step["plans_before"]:
        how = "complete" if was_complete else "recovered"
        if not was_complete:
            lab.recover()
    else:
        how = "run again"
        run(lab, step)
    assert check_whole(lab, step)
    return how


def check_leaves_nothing(lab):
    step = backfill(journal(), 1)
    begin(lab, step)
    run(lab, step)
    lab.vacuum()
    assert check_whole(lab, step)
    assert staged_files(lab) == []
