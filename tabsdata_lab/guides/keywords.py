"""Ranking by keyword: BM25 over stemmed words, with SQLite's FTS5, in memory."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

from tabsdata_lab.guides.entries import Entry, spelled_out

_FILLERS = """
a about all am an and any are as at be been but by can could d did do does for from get had has have
how i if in into is isn it its just ll m me my no not of on one only or our out s should so some t
that the their them then there these they this to up us ve want was we were what when where which
who will with would you your
"""
_IGNORED = frozenset(_FILLERS.split())


def keyword_ranking(question: str, entries: Sequence[Entry]) -> list[int]:
    """The positions of the entries that share a word with the question, best first."""
    words = re.findall(r"[^\W_]+", f"{question} {spelled_out(question)}".lower())
    query = " OR ".join(f'"{word}"' for word in dict.fromkeys(words) if word not in _IGNORED)
    if not query or not entries:
        return []
    rows = (
        (position, f"{entry.name} {spelled_out(entry.name)}", spelled_out(entry.words))
        for position, entry in enumerate(entries)
    )
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE t USING fts5(name, words, content='', tokenize=porter)")
        db.executemany("INSERT INTO t (rowid, name, words) VALUES (?, ?, ?)", rows)
        found = db.execute("SELECT rowid FROM t(?) ORDER BY bm25(t, 3, 1), rowid", [query])
        return [position for (position,) in found]
