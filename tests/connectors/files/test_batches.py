from pathlib import Path

import pytest

import tabsdata_lab as td
from tabsdata_lab.connectors.plugin import RETRACTED
from tabsdata_lab.exceptions import Conflict, SourceError


def put(**numbers):
    for name, number in numbers.items():
        Path(f"{name}.csv").write_text(f"n\n{number}\n")


def numbers(slot):
    if isinstance(slot, list):
        return [numbers(frame) for frame in slot]
    return None if slot is None else slot.collect().item()


class Feed:
    """A file source into an append table. Each run that reads new files is a batch."""

    def __init__(self, files):
        self.files, self.history, self.batches = files, [], {}

    def load(self, path, batch=None, **context):
        source = td.LocalFileSource(path)
        context |= {"function": "main/load", "reread": self.batches.get(batch, ())}
        slots = self.files.run(
            source, feeds_append=True, loaded_before=lambda *_: self.history, **context
        )
        run = self.files.context
        number = batch if run.was_reread else len(self.batches) + 1
        if run.loaded_now:
            self.batches[number] = [file._replace(batch=number) for file in run.loaded_now]
            self.history += self.batches[number]
        return numbers(slots)

    def replay(self, path, batch):
        return self.load(path, batch, replays=True)

    def retract(self, batch):
        self.history = [
            f._replace(batch=RETRACTED) if f.batch == batch else f for f in self.history
        ]


@pytest.fixture
def feed(files):
    return Feed(files)


@pytest.mark.parametrize(
    ("path", "since", "appends", "incremental"),
    [
        ("*.csv", None, False, False),
        ("*.csv", None, True, True),
        ("a.csv", None, True, False),
        ("a.csv", "2020-01-01T00:00:00Z", False, True),
    ],
)
def test_a_run_says_what_it_read(files, path, since, appends, incremental):
    put(a=1)
    files.run(td.LocalFileSource(path, initial_last_modified=since), feeds_append=appends)
    assert [file.path for file in files.context.read_now] == ["a.csv"]
    assert (files.context.origin, files.context.is_incremental) == ("a.csv", incremental)


def test_an_origin_is_short(files):
    put(a=1, b=2, c=3, d=4, e=5)
    files.read("*.csv")
    assert files.context.origin == "a.csv, b.csv, c.csv and 2 more"


def test_new_parameters_read_a_plain_path_again(feed):
    put(a=1, b=2)
    assert feed.load(["a.csv", "b*.csv"]) == [1, [2]]
    assert feed.load(["a.csv", "b*.csv"], has_new_params=True) == [1, []]


def test_a_replay_corrects_a_file_and_reads_no_other(feed):
    put(a=1)
    feed.load("*.csv")
    put(b=2, c=3)
    feed.load("*.csv")
    put(b=20, d=4)
    Path("a.csv").unlink()
    with pytest.raises(SourceError, match=r"""'b.csv' changed.*lab.replay\("load", \[2\]\)"""):
        feed.load("*.csv")
    assert feed.replay("*.csv", 2) == [[20, 3]]
    assert feed.load("*.csv") == [[4]]
    with pytest.raises(Conflict, match=r"read from 'a.csv'"):
        feed.replay("*.csv", 1)
    put(b=2)
    with pytest.raises(SourceError, match=r"'b.csv' changed"):
        feed.load("*.csv")


def test_a_replay_gives_each_file_to_its_own_argument(feed):
    paths = ["a.csv", "b*.csv"]
    put(a=1, b1=2)
    feed.load(paths)
    put(b2=3)
    feed.load(paths)
    assert [feed.replay(paths, 1), feed.replay(paths, 2)] == [[1, [2]], [None, [3]]]
    with pytest.raises(Conflict, match=r"read from 'b2.csv'"):
        feed.replay(["a.csv", "b1*.csv"], 2)


def test_a_replay_follows_a_plain_path_that_moved(feed):
    put(a=1)
    feed.load("a.csv")
    Path("a.csv").rename("b.csv")
    assert feed.replay("b.csv", 1) == [1]


def test_a_replay_refuses_a_path_that_holds_a_later_batch(feed):
    for number in (1, 2):
        put(a=number)
        feed.load("a.csv")
    with pytest.raises(Conflict, match="now holds batch 2"):
        feed.replay("a.csv", 1)
    put(a=10)
    assert feed.replay("a.csv", 1) == [10]
    put(a=1)
    assert feed.load("a.csv") == [1]


def test_an_edit_rereads_a_batch_only_if_it_is_whole_and_nothing_is_new(feed, files):
    put(a=1, b=2)
    feed.load("*.csv")
    assert feed.load("*.csv", 1) == [[1, 2]]
    assert (files.context.was_reread, files.context.loaded_now) == (True, [])
    put(c=3)
    assert feed.load("*.csv", 1) == [[3]]
    Path("a.csv").unlink()
    assert feed.load("*.csv", 1) == [[]]
    assert not files.context.was_reread


@pytest.mark.parametrize(("path", "nothing", "new"), [("*.csv", [], [2]), ("a.csv", None, 2)])
def test_a_retracted_file_loads_again_once_it_changes(feed, path, nothing, new):
    put(a=1)
    feed.load(path)
    feed.retract(1)
    assert feed.load(path) == [nothing]
    put(a=2)
    assert feed.load(path) == [new]
