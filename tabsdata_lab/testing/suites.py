"""The test suites for sources and destinations."""

from __future__ import annotations

import copy
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabsdata_lab.connectors.plugin import DestinationPlugin, RunContext, SourcePlugin
from tabsdata_lab.exceptions import PlanFailed
from tabsdata_lab.lab import Lab
from tabsdata_lab.model.functions import publisher, subscriber
from tabsdata_lab.model.tables import Table

_SAMPLES: dict[str, tuple[pl.DataType, list[Any]]] = {
    "integer": (pl.Int64(), [-(2**63), 2**63 - 1, 0]),
    "float": (pl.Float64(), [0.1 + 0.2, -1e-300, 1e300]),
    "boolean": (pl.Boolean(), [True, False, True]),
    "text": (pl.String(), ["", "'; DROP TABLE t; -- \\ %s :a \"", "NULL ñ 数 🙂\r\n\t"]),
    "binary": (pl.Binary(), [b"", b"\x00\xff'\\", bytes(range(256))]),
    "decimal": (
        pl.Decimal(38, 12),
        [Decimal("0.000000000025"), Decimal("-12345678901234567890123456.5"), Decimal(100)],
    ),
    "date": (pl.Date(), [date(1000, 1, 1), date(2024, 2, 29), date(9999, 12, 31)]),
    "datetime": (
        pl.Datetime("us"),
        [datetime(1900, 1, 1), datetime(2024, 3, 31, 2, 30, 0, 1), datetime(2100, 1, 1, 12)],
    ),
    "instant": (
        pl.Datetime("us", "UTC"),
        [datetime(2024, 10, 27, hour, 30, 0, 999_999, UTC) for hour in range(3)],
    ),
}

_NINE = datetime(2024, 5, 1, 9)


class Suite:
    """What every suite has: a real lab, and rows to send through it.

    Attributes:
        kinds: The kinds of value that the connector keeps exactly. Leave out any that it cannot.
        many: A number of rows that takes the connector more than one chunk.
        secret: A credential that the connectors are given, which must not reach the lab's files.
    """

    kinds: ClassVar[tuple[str, ...]] = tuple(_SAMPLES)
    many = 140_000
    secret: str | None = None
    _key = "a key for tests only"

    lab: Lab
    collection: str

    @pytest.fixture(scope="class")
    @classmethod
    def suite_lab(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
        """One lab for all of a class's tests, so that its worker starts once."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TDLAB_KEY", cls._key)
            with Lab(tmp_path_factory.mktemp("lab") / ".tdlab") as lab:
                yield lab

    @pytest.fixture(autouse=True)
    def in_own_collection(
        self, suite_lab: Lab, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> Iterator[None]:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("TDLAB_KEY", self._key)
        self.lab, self.collection = suite_lab, f"c{uuid.uuid4().hex}"
        yield
        if self.secret:
            files = (path for path in suite_lab.path.rglob("*") if path.is_file())
            leaks = [path for path in files if self.secret.encode() in path.read_bytes()]
            assert not leaks, f"the secret is in {leaks}"

    def samples(self) -> pl.DataFrame:
        """Edge-case values of each kind, and a row of nulls."""
        columns = [
            pl.Series(f"a_{kind}", [*_SAMPLES[kind][1], None], _SAMPLES[kind][0])
            for kind in self.kinds
        ]
        return pl.DataFrame([pl.Series("id", range(4)), *columns])

    def numbered(self, *ids: int, note: str = "a") -> pl.DataFrame:
        return pl.DataFrame({"id": ids}, {"id": pl.Int64}).with_columns(note=pl.lit(note))

    def register(self, function: Any) -> str:
        self.lab.register(function, collection=self.collection)
        return f"{self.collection}/{function.name}"

    def assert_same(self, found: pl.DataFrame, expected: pl.DataFrame) -> None:
        assert_frame_equal(found.sort("id"), expected.sort("id"), check_exact=True)


# Sources


def pass_on(rows: Any) -> Any:
    """A publisher's function. It runs in a worker, so a test makes it fail by creating a file."""
    if Path("fail").exists():
        raise RuntimeError("told to fail")
    return rows


class _SourceBase(Suite):
    def publishing(self, source: SourcePlugin, mode: Any = "replace") -> str:
        return self.register(publisher(source, Table("rows", mode=mode), name="load")(pass_on))

    def published(self) -> pl.DataFrame:
        rows: pl.LazyFrame = self.lab.read(f"{self.collection}/rows")
        return rows.collect()

    def versions(self) -> int:
        return self.lab.versions(f"{self.collection}/rows").height


class SourceSuite(_SourceBase, ABC):
    """A source that reads everything on each run."""

    @abstractmethod
    def put(self, rows: pl.DataFrame) -> None:
        """Make the system hold just these rows."""

    @abstractmethod
    def source(self) -> SourcePlugin:
        """A source that gives them as one frame."""

    def _assert_arrives(self, rows: pl.DataFrame) -> None:
        self.put(rows)
        self.lab.trigger(self.publishing(self.source()))
        self.assert_same(self.published(), rows)

    def test_values_and_types_arrive_unchanged(self) -> None:
        self._assert_arrives(self.samples())

    def test_columns_of_nulls_arrive_typed(self) -> None:
        self._assert_arrives(self.samples().tail(1))

    def test_many_rows_arrive_once_each(self) -> None:
        self._assert_arrives(self.numbered(*range(self.many)))

    def test_no_rows_make_an_empty_version_with_its_types(self) -> None:
        self._assert_arrives(self.samples())
        self.put(self.samples().clear())
        self.lab.trigger(f"{self.collection}/load")
        self.assert_same(self.published(), self.samples().clear())
        assert self.versions() == 2


class IncrementalSuite(_SourceBase, ABC):
    """A source that gives only what is new."""

    @abstractmethod
    def add(self, rows: pl.DataFrame) -> None:
        """Add rows, with `id` and `updated_at`, to a system that starts with none."""

    @abstractmethod
    def incremental_source(self) -> SourcePlugin:
        """A source that gives the new ones as one frame, with a look-back of a minute if any."""

    def add_at(self, **seconds: int) -> None:
        """`add_at(r1=5)` adds the row with id 1, five seconds after nine."""
        rows = [(int(id[1:]), _NINE + timedelta(seconds=late)) for id, late in seconds.items()]
        self.add(pl.DataFrame(rows, ["id", "updated_at"], orient="row"))

    def ids(self) -> list[int]:
        return sorted(self.published()["id"])

    def test_each_row_is_read_once(self) -> None:
        load = self.publishing(self.incremental_source(), "append")
        for rows in ({"r1": 0, "r2": 1}, {"r3": 2}, {"r4": 3_600}):
            self.add_at(**rows)
            self.lab.trigger(load)
        assert self.ids() == [1, 2, 3, 4]

    def test_nothing_new_leaves_the_table_alone(self) -> None:
        self.add_at(r1=0, r2=1)
        load = self.publishing(self.incremental_source())
        self.lab.trigger(load)
        self.lab.trigger(load)
        assert (self.ids(), self.versions()) == ([1, 2], 1)

    def test_a_failed_run_skips_nothing(self) -> None:
        self.add_at(r1=0)
        load = self.publishing(self.incremental_source(), "append")
        self.lab.trigger(load)
        self.add_at(r2=3_600)
        Path("fail").touch()
        with pytest.raises(PlanFailed, match="told to fail") as failure:
            self.lab.trigger(load)
        self.lab.cancel(failure.value.plan.id)
        Path("fail").unlink()
        self.lab.trigger(load)
        assert self.ids() == [1, 2]

    def test_a_reset_reads_everything_again(self) -> None:
        self.add_at(r1=0, r2=3_600)
        load = self.publishing(self.incremental_source(), "append")
        self.lab.trigger(load)
        self.lab.trigger(load, reset=True)
        assert (self.ids(), self.versions()) == ([1, 2], 2)


class LateRowsSuite(IncrementalSuite):
    """An incremental source that looks back."""

    def test_tied_and_late_rows_are_read_once(self) -> None:
        self.add_at(r1=0)
        load = self.publishing(self.incremental_source(), "append")
        self.lab.trigger(load)
        self.add_at(r2=0, r3=-2)
        self.lab.trigger(load)
        self.lab.trigger(load)
        assert self.ids() == [1, 2, 3]


# Destinations


def unchanged(rows: Any) -> Any:
    return rows


def send(rows: Any) -> Any:
    """A subscriber's function. A test makes it fail, or return None, by creating a file."""
    if Path("nothing").exists():
        return None
    # Lazy, so it fails only when the destination comes to the last row.
    last = pl.when(pl.col("id") == pl.col("id").max()).then(pl.lit("x")).cast(pl.Int64)
    return rows.with_columns(id=pl.coalesce(last, "id")) if Path("fail").exists() else rows


class _DestinationBase(Suite, ABC):
    @abstractmethod
    def destination(self, mode: str) -> DestinationPlugin:
        """A destination for one result, where nothing has been written before this test.

        `mode` is "replace", "append" or "merge". A merge matches rows by `id`.
        """

    @abstractmethod
    def get(self) -> pl.DataFrame:
        """What the system holds there now."""

    def export(self, mode: str, *batches: pl.DataFrame) -> None:
        load = self.register(publisher("batch.parquet", "batch", name="batch")(unchanged))
        # An earlier test of the class may have fed the same address, hence `replace` and `confirm`.
        sender = subscriber("batch", self.destination(mode), name="send")(send)
        self.lab.register(sender, collection=self.collection, replace=True)
        for batch in batches:
            batch.write_parquet("batch.parquet")
            self.lab.trigger(load, confirm=True)


class DestinationSuite(_DestinationBase):
    """A destination that replaces."""

    def test_values_and_types_are_written_unchanged(self) -> None:
        self.export("replace", self.samples())
        self.assert_same(self.get(), self.samples())

    def test_a_replace_leaves_only_the_new_rows(self) -> None:
        rows = self.numbered(*range(self.many))
        self.export("replace", self.numbered(-1, 0, note="old"), rows)
        self.assert_same(self.get(), rows)

    def test_a_replace_with_no_rows_empties(self) -> None:
        self.export("replace", self.samples(), self.samples().clear())
        self.assert_same(self.get(), self.samples().clear())

    def test_none_changes_nothing(self) -> None:
        self.export("replace", self.numbered(1))
        Path("nothing").touch()
        self.export("replace", self.numbered(2))
        self.assert_same(self.get(), self.numbered(1))

    def test_a_failed_export_changes_nothing(self) -> None:
        self.export("replace", self.numbered(1))
        Path("fail").touch()
        with pytest.raises(PlanFailed):
            self.export("replace", self.numbered(*range(self.many)))
        self.assert_same(self.get(), self.numbered(1))


class AppendSuite(_DestinationBase):
    """A destination that appends."""

    def test_an_append_keeps_earlier_rows(self) -> None:
        self.export("append", self.numbered(1), self.numbered(), self.numbered(1, 2))
        self.assert_same(self.get(), self.numbered(1, 1, 2))

    def test_it_tells_the_lab_that_it_appends(self) -> None:
        assert self.destination("append").write_mode == "append"

    def test_a_delivery_that_is_repeated_is_appended_once(self) -> None:
        destination, rows = self.destination("append"), self.numbered(1).lazy()
        for delivery in ("first", "second", "first", "second"):
            context = RunContext(delivery=f"{self.collection} {delivery}")
            copy.deepcopy(destination)._run(tempfile.mkdtemp(dir=Path.cwd()), context, [rows])
        self.assert_same(self.get(), self.numbered(1, 1))


class MergeSuite(_DestinationBase):
    """A destination that merges."""

    def test_it_does_not_tell_the_lab_another_mode(self) -> None:
        assert self.destination("merge").write_mode in ("merge", None)

    def test_a_merge_updates_inserts_and_keeps(self) -> None:
        new = self.numbered(2, 3, note="new")
        self.export("merge", self.numbered(1, 2), new)
        self.assert_same(self.get(), pl.concat([self.numbered(1), new]))

    def test_a_merge_writes_values_unchanged(self) -> None:
        moved = self.samples().with_columns(pl.col("id") + 2)
        self.export("merge", self.samples(), moved)
        self.assert_same(self.get(), pl.concat([self.samples().head(2), moved]))

    def test_a_merge_obeys_a_change_feed_and_can_repeat_it(self) -> None:
        if not self.destination("merge").obeys_changes:
            pytest.skip("it does not declare obeys_changes")
        # 1 stays, 2 is updated, 3 is deleted, 4 is filtered out, 5 is new, and 6 was never there.
        old, new = self.numbered(2, 3, 4, 6), self.numbered(2, 5, note="new")
        kinds = ["update_new", "insert", "update_old", "delete", "update_old", "delete"]
        feed = pl.concat([new, old]).with_columns(_change=pl.Series(kinds))
        self.export("merge", self.numbered(1, 2, 3, 4), feed)
        self.assert_same(self.get(), pl.concat([self.numbered(1), new]))
        folder = tempfile.mkdtemp(dir=Path.cwd())
        self.destination("merge")._run(folder, RunContext(), [feed.lazy()])
        self.assert_same(self.get(), pl.concat([self.numbered(1), new]))
