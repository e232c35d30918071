"""What every suite has: a real lab, and rows to send through it."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabsdata_lab.lab import Lab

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


class Suite:
    """Attributes:
    kinds: The kinds of value that the connector keeps exactly. Leave out any that it cannot.
    many: A number of rows that takes the connector more than one chunk.
    secret: A credential that the connectors are given, which must not reach the lab's files.
    """

    kinds: ClassVar[tuple[str, ...]] = tuple(_SAMPLES)
    many = 140_000
    secret: str | None = None

    lab: Lab
    collection: str

    @pytest.fixture(scope="class")
    @classmethod
    def suite_lab(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
        """One for all of a class's tests, so that its worker starts once."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TDLAB_KEY", cls._key)
            with Lab(tmp_path_factory.mktemp("lab") / ".tdlab") as lab:
                yield lab

    _key = "a key for tests only"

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
        """Awkward values of each kind, and a row of nulls."""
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
