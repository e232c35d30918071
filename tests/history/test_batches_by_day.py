"""A table that replaces has a batch for each day, and what reads it gets the right day's."""

from datetime import date

import pytest
from support import appended, held, stopped, write

import tabsdata_lab as td

DAYS = {"day": "2026-03-01..2026-03-03"}
FIRST = {"day": date(2026, 3, 1)}
BY_DAY = td.Table("h", "partition", key="d")


@pytest.fixture(autouse=True)
def sales(lab):
    for number in (1, 2, 3):
        write(f"sales-2026-03-0{number}.csv", id=[number])
        write(f"rate-2026-03-0{number}.csv", rate=[number * 10])
    for name in ("sales", "rate"):
        publisher = td.publisher(f"{name}-$day.csv", name, name=f"load_{name}")
        lab.register(publisher(lambda frame, day=date(2026, 3, 1): frame))


def rows(lab):
    return sorted(lab.read("h").collect().rows())


def test_a_corrected_day_is_joined_with_that_day_of_another_table(lab):
    lab.register(td.sql_transformer("SELECT day($day) d, * FROM sales, rate", BY_DAY, params=FIRST))
    lab.trigger("load_sales", "load_rate", each=DAYS)
    write("sales-2026-03-01.csv", id=[11])
    lab.trigger("load_sales", "load_rate", params=FIRST)
    assert rows(lab) == [(1, 11, 10), (2, 2, 20), (3, 3, 30)]
    write("rate-2026-03-01.csv", rate=[15])
    lab.replay("load_rate", [1])
    assert rows(lab) == [(1, 11, 15), (2, 2, 20), (3, 3, 30)]


def test_a_transformer_that_is_given_a_day_reads_that_day(lab):
    lab.register(td.sql_transformer("SELECT day($day) d, id FROM sales", BY_DAY, params=FIRST))
    lab.trigger("load_sales", each=DAYS)
    lab.trigger("h", params=FIRST)
    stopped(lab.trigger, "h", params={"day": date(2026, 3, 9)}, naming=["day=2026-03-03"])
    assert rows(lab) == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("shown", [1, 3])
def test_an_accumulator_that_is_attached_later_is_filled_by_the_same_backfill(lab, shown):
    lab.register(td.sql_transformer("FROM sales", "clean"))
    lab.trigger("load_sales", each=DAYS)
    lab.trigger("load_sales", params={"day": date(2026, 3, shown)})
    lab.register(td.sql_transformer("FROM clean", appended("h")))
    lab.trigger("h")
    assert lab.batches("h")["params"].to_list() == [f"day=2026-03-0{shown}"]
    lab.trigger("load_sales", each=DAYS)
    assert held(lab, "h") == [1, 2, 3]
