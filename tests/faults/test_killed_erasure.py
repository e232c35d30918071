"""An erasure that is killed has happened wholly, or not at all."""

import random
import subprocess
import time
from collections import Counter

import polars as pl
import pytest
from faults.test_kills import KILLS, SEED
from history.traces import traces
from support import appended, ids, passing, python

import tabsdata_lab as td

PEOPLE = 3_000
ERASER = """
    import itertools, sys
    import tabsdata_lab as td

    lab = td.Lab()
    for id in itertools.count(int(sys.argv[1])):
        condition = f"email IN ('person-{id}-mail', 'only-typed')"
        lab.erase(dict.fromkeys(["people", "mirror"], condition))
        print(id, flush=True)
"""


@pytest.mark.timeout(180 + 10 * KILLS)
def test_a_killed_erasure_is_finished_by_the_next_to_open_the_lab(lab):
    @td.publisher("in.parquet", appended("people"))
    def load(rows):
        print(rows.collect()["email"].to_list())
        return rows

    lab.register(load)
    lab.register(passing("tr", "people@NEW", td.Table("mirror", mode="merge", key="id"), "keep"))
    batches = [range(first, PEOPLE, 3) for first in range(3)]
    for batch in batches:
        rows = pl.DataFrame({"id": batch}).with_columns(email=pl.format("person-{}-mail", "id"))
        rows.write_parquet("in.parquet")
        lab.trigger("load")
    dice, erased, killed = random.Random(SEED), 0, Counter()
    for _ in range(max(KILLS // 16, 1)):
        with python(ERASER, erased, stdout=subprocess.PIPE) as eraser:
            try:
                acknowledged, began = eraser.stdout.readline(), time.monotonic()
                acknowledged += eraser.stdout.readline()
                time.sleep(dice.uniform(0, time.monotonic() - began))
                assert eraser.poll() is None
            finally:
                eraser.kill()
            acknowledged += eraser.stdout.read()
        assert traces(lab.path, "only-typed") == []
        plan = lab.plan().view()
        killed["unfinished" if plan["open"] else plan["status"]] += 1
        with td.Lab() as reopened:
            erased = PEOPLE - len(ids(reopened, "people"))
            assert erased - int(acknowledged.split()[-1]) in (1, 2)
            assert traces(lab.path, f"person-{erased - 1}-mail") == []
            left = [[id for id in batch if id >= erased] for batch in batches]
            assert reopened.batches("people")["rows"].to_list() == list(map(len, left))
            for number in (1, 2, 3):
                expected = [id for batch in left[:number] for id in batch]
                assert ids(reopened, f"people@{number}") == expected
                assert ids(reopened, f"mirror@{number}") == expected
            reopened.verify()
    print(dict(killed))
