from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from support import Api, gated, ids, mark, marks, passing, put, reasons, wait_for

import tabsdata_lab as td


class Returns(td.SourcePlugin):
    def __init__(self, files):
        self.files = files

    def chunk(self, working_dir):
        mark(working_dir)
        for id, name in enumerate("ab", 1):
            pl.DataFrame({"id": [id]}).write_parquet(Path(working_dir, name))
        return self.files


def shape(value):
    if isinstance(value, list | tuple):
        return [shape(item) for item in value]
    assert value is None or isinstance(value, td.TableFrame)
    return None if value is None else value.collect().item()


@pytest.mark.parametrize(
    ("files", "call"),
    [
        ("a", [1]),
        (None, [None]),
        (["a", "b"], [1, 2]),
        (("a", "a"), [1, 1]),
        ([["a", "b"]], [[1, 2]]),
        (["a", None, ["b", None]], [1, None, [2, None]]),
        ([[]], [[]]),
        ([], []),
    ],
)
def test_what_chunk_returns_becomes_the_arguments(lab, files, call):
    describe = td.publisher(Returns(files), "t", name="load")
    lab.register(describe(lambda *given: pl.DataFrame({"call": [repr(shape(given))]})))
    lab.trigger("load")
    assert lab.read("t").collect().item() == repr(call)
    assert not Path(marks()[0]).exists()


class Streams(td.SourcePlugin):
    def stream(self, working_dir):
        return pl.DataFrame()


class NotParquet(td.SourcePlugin):
    def chunk(self, working_dir):
        Path(working_dir, "x").write_text("id\n1\n2\n3\n4\n5\n6\n")
        return "x"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (Returns("missing"), "named 'missing', which does not exist"),
        (Returns([[["a"]]]), "lists nest only once"),
        (NotParquet(), "not a Parquet file"),
        (Streams(), "Return a list"),
        (td.SourcePlugin(), "must override chunk or stream"),
    ],
)
def test_a_mistaken_source_is_explained_and_its_folder_removed(lab, source, says):
    lab.register(passing("pub", source, "t", "load"))
    with pytest.raises(td.PlanFailed, match=says):
        lab.trigger("load")
    assert not any(Path(folder).exists() for folder in marks())


def test_run_cannot_be_overridden():
    with pytest.raises(td.TabsdataError, match="overrides _run"):
        type("Mine", (td.SourcePlugin,), {"_run": lambda self: None})


def test_yielded_files_are_one_frame_and_progress_is_live(lab):
    class Pages(td.SourcePlugin):
        def chunk(self, working_dir):
            for page in range(3):
                columns = {"id": [page]} | ({"late": ["x"]} if page == 2 else {})
                pl.DataFrame(columns).write_parquet(Path(working_dir, "page"))
                self.progress(page + 1, 3, f"page {page + 1}")
                yield "page"
                if page == 1:
                    wait_for("go")

    lab.register(passing("pub", Pages(), "t", "load"))
    plan = lab.trigger("load", wait=False)
    wait_for(lambda: plan.view()["runs"] and plan.view()["runs"][0]["progress"].get("chunks") == 2)
    progress = plan.view()["runs"][0]["progress"]
    wanted = {"phase": "reading", "done": 2, "total": 3, "note": "page 2", "rows": 2}
    assert wanted.items() <= progress.items()
    with td.Lab(lab.path) as other:
        wait_for(
            lambda: any(run["progress"].get("done") == 2 for run in other.plan(1).view()["runs"])
        )
    Path("go").touch()
    plan.wait()
    assert lab.read("t").collect().rows() == [(0, None), (1, None), (2, "x")]


def test_a_file_outside_the_working_folder_is_copied(lab):
    pl.DataFrame({"id": [1]}).write_parquet("mine.parquet")
    lab.register(passing("pub", Returns(str(Path("mine.parquet").resolve())), "t", "load"))
    lab.trigger("load")
    with Path("mine.parquet").open("r+b") as file:
        file.write(b"overwritten in place")
    assert ids(lab, "t") == [1]


class Counter(td.SourcePlugin):
    def __init__(self):
        self.initial_values = {"next": 1}
        self.calls = 0

    def stream(self, working_dir):
        self.calls += 1
        assert self.calls == 1
        id = self.initial_values["next"]
        if Path("dry").exists():
            return [None]
        self.initial_values["next"] += 1
        return [pl.DataFrame({"id": [id]})]


def test_state_commits_with_the_tables_and_outlives_an_update(lab):
    lab.register(passing("pub", Counter(), "t", "load"))
    lab.register(gated("t", "u", "gate"))
    lab.trigger("load")
    Path("gate").touch()
    with pytest.raises(td.PlanFailed):
        lab.trigger("load")
    Path("gate").unlink()
    lab.register(td.publisher(Counter(), "t", name="load")(lambda raw: raw.head(5)))
    lab.trigger("load")
    assert ids(lab, "t") == [2]
    lab.trigger("load", reset=True)
    assert (ids(lab, "t"), lab.versions("t").height) == ([1], 3)


def test_nothing_new_keeps_the_rows_and_no_rows_is_a_version(lab):
    lab.register(passing("pub", Counter(), "incremental", "load"))
    lab.trigger("load")
    Path("dry").touch()
    assert "no new version" in reasons(lab.trigger("load"))["load"]
    assert ids(lab, "incremental") == [1]

    lab.register(passing("pub", Api(), "full", "full"))
    for rows in ((1, 2), ()):
        put(*rows)
        lab.trigger("full")
    assert lab.versions("full")["rows"].to_list() == [2, 0]
    assert lab.schema("full") == {"id": pl.Int64}


def test_state_keeps_its_types_and_what_the_body_sets(lab):
    values = {
        "at": datetime(2024, 1, 2, 3, tzinfo=UTC),
        "day": date(2024, 1, 2),
        "exact": Decimal("0.10"),
        "big": 2**70,
        "nested": {"float": [1.0, float("inf")], "none": None},
    }

    class Remembers(td.SourcePlugin):
        def stream(self, working_dir):
            return [pl.DataFrame({"state": [repr(self.initial_values)]})]

    source = Remembers()

    @td.publisher(source, "t")
    def load(raw):
        source.initial_values = values
        return raw

    lab.register(load)
    for expected in ({}, values):
        lab.trigger("load")
        assert lab.read("t").collect().item() == repr(expected)


def subscribe(lab, destination, body=lambda frame: frame):
    put(*range(25))
    lab.register(passing("pub", Api(), "t", "load"))
    lab.register(td.subscriber("t", destination, name="send")(body))
    return lab.trigger("load")


class Files(td.DestinationPlugin):
    chunk_rows = 10

    def write(self, files):
        def contents(item):
            if isinstance(item, list):
                return [contents(each) for each in item]
            assert Path(item).is_absolute()
            mark(item)
            return pl.read_parquet(item)["id"].to_list()

        print(contents(files))


def test_overriding_write_alone_gets_bounded_files_in_order(lab):
    plan = subscribe(lab, Files())
    assert plan.logs("send").strip() == str([[*range(10)], [*range(10, 20)], [*range(20, 25)]])
    assert {"chunks": 3, "rows": 25}.items() <= plan.view()["runs"][-1]["progress"].items()
    assert not any(Path(file).exists() for file in marks()[1:])


def test_several_results_give_a_list_of_files_each(lab):
    plan = subscribe(lab, Files(), lambda t: (None, t.clear(), [t.head(1), None, t.tail(1)]))
    assert plan.logs("send").strip() == "[[], [[]], [[0], [24]]]"


def test_each_step_of_a_destination_can_be_overridden(lab):
    class Traced(td.DestinationPlugin):
        def trigger_output(self, working_dir, *results):
            print("trigger_output")
            super().trigger_output(working_dir, *results)

        def stream(self, working_dir, *results):
            print("stream", isinstance(results[0], pl.LazyFrame), results[1])
            super().stream(working_dir, *results)

        def chunk(self, working_dir, *results):
            return {"anything": "at all"}

        def write(self, files):
            print(files)

    log = subscribe(lab, Traced(), lambda frame: (frame.collect(), None)).logs("send")
    assert log.splitlines() == ["trigger_output", "stream True None", "{'anything': 'at all'}"]


class Counts(td.SourcePlugin):
    """Gives one row, whose id is one more than the rows that its table has."""

    _gives_changes = True

    def stream(self, working_dir):
        stored = self._context.stored_rows(self._context.outputs[0])
        self.initial_values["runs"] = self.initial_values.get("runs", 0) + 1
        count = 0 if stored is None else stored.collect().height
        return [pl.DataFrame({"id": [count + 1], "_change": ["insert"]})]


def test_a_source_of_changes_sees_the_rows_of_its_table(lab):
    table = td.Table("rows", mode="merge", key="id")
    lab.register(td.publisher(Counts(), table, "load")(lambda rows: rows))
    lab.trigger("load")
    lab.trigger("load")
    lab.register(td.publisher(Counts(), table, "load")(lambda rows: rows.sort("id")))
    lab.trigger("load")
    assert ids(lab, "rows") == [1, 2, 3]
    lab.trigger("load", reset=True)
    assert ids(lab, "rows") == [1]
