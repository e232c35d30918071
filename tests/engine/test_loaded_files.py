import os
import time
from pathlib import Path

import pytest

import tabsdata_lab as td
from tabsdata_lab.storage import checkpoints


def put(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"n\n{number}\n")


def publish(lab, path, **options):
    @td.publisher(path, td.Table("t", mode="append"), **options)
    def load(rows):
        return td.concat(rows) if isinstance(rows, list) else rows

    lab.register(load)


def loaded(lab, **options):
    lab.trigger("load", **options)
    return sorted(lab.read("t").collect()["n"])


def stamps(lab):
    with lab._store.catalog.read() as db:
        [checkpoint] = checkpoints.of_places(db, ["main/t"]).values()
        return {path: stamp for path, _, stamp, _ in checkpoints.files_loaded(db, checkpoint)}


def test_a_plain_path_looks_up_only_its_content(lab, monkeypatch):
    publish(lab, "a.csv")
    for number in (1, 2, 3):
        put("a.csv", number)
        lab.trigger("load")
    monkeypatch.delattr(checkpoints, "files_loaded")
    put("a.csv", 1)
    assert loaded(lab) == [1, 2, 3]
    put("a.csv", 10)
    lab.replay("load", [1])
    put("a.csv", 1)
    assert loaded(lab) == [1, 2, 3, 10]
    lab.retract("t", 2)
    put("a.csv", 3)
    assert loaded(lab) == [1, 3, 10]
    for number in (4, 2):
        put("a.csv", number)
        found = loaded(lab)
    assert found == [1, 2, 3, 4, 10]


@pytest.mark.parametrize("query", ["_LAST_OF_PATH", "_CORRECTIONS", "_OF_DIGEST"])
def test_loads_are_found_by_an_index(lab, query):
    with lab._store.catalog.read() as db:
        if db.dialect.name != "sqlite":
            pytest.skip("PostgreSQL scans a table that is this small")
        text = str(getattr(checkpoints, query).compile(db))
        plan = db.exec_driver_sql(f"EXPLAIN QUERY PLAN {text}", (1,) * text.count("?")).all()
    assert "loaded_files_by_" in str(plan)


@pytest.mark.parametrize("count", [2, 40])
def test_a_moved_folder_does_not_load_again(lab, count):
    numbers = list(range(count))
    for number in numbers:
        put(f"in/{number}.csv", number)
    publish(lab, "in/*.csv")
    lab.trigger("load")
    Path("in").rename("moved")
    publish(lab, "moved/*.csv")
    assert loaded(lab) == numbers
    put("moved/0.csv", 100)
    with pytest.raises(td.PlanFailed, match=r'replay\("load", \[1\]\)'):
        lab.trigger("load")
    lab.replay("load", [1])
    put("moved/copy.csv", 100)
    assert loaded(lab) == [*numbers[1:], 100, 100]


def test_a_moved_file_stands_for_one_load_and_can_be_retracted(lab):
    put("in/a.csv", 1)
    publish(lab, "in/**/*.csv")
    lab.trigger("load")
    Path("in").rename("moved")
    put("moved/b.csv", 2)
    publish(lab, "moved/**/*.csv")
    assert loaded(lab) == [1, 2]
    put("moved/other/a.csv", 1)
    assert loaded(lab) == [1, 1, 2]
    lab.retract("t", 1)
    assert loaded(lab) == [1, 2]
    put("moved/a.csv", 3)
    assert loaded(lab) == [1, 2, 3]


def test_equal_files_for_two_values_are_two_batches(lab):
    publish(lab, "$shop/*.csv", params={"shop": "a"})
    for shop in "ab":
        put(f"{shop}/sales.csv", 1)
        found = loaded(lab, params={"shop": shop})
    assert found == [1, 1]


def test_a_new_stamp_is_saved_with_the_next_batch(lab):
    put("a.csv", 1)
    publish(lab, "*.csv")
    lab.trigger("load")
    before = stamps(lab)["a.csv"]
    os.utime("a.csv", (1e9, 1e9))
    time.sleep(0.1)
    put("b.csv", 2)
    assert loaded(lab) == [1, 2]
    assert stamps(lab)["a.csv"] not in ("", before)
