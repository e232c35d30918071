from datetime import date

import polars as pl
import pytest

from tabsdata_lab.storage.parquet import write_parquet
from tabsdata_lab.worker import comparison


@pytest.mark.parametrize("many", [1, 100])
@pytest.mark.parametrize(
    ("other", "any_type", "is_same"),
    [
        (pl.Series([4, 1]), False, True),
        (pl.Series([2, 3]), False, False),
        (pl.Series([1, 1]), False, False),
        (pl.Series([4, 1], dtype=pl.Int32), False, False),
        (pl.Series([4, 1], dtype=pl.Int32), True, True),
        (pl.Series([[4], [1]]), True, False),
    ],
)
def test_rows_are_compared_in_any_order(monkeypatch, many, other, any_type, is_same):
    monkeypatch.setattr(comparison, "MANY_ROWS", many)
    first, second = pl.LazyFrame({"n": [1, 4]}), pl.LazyFrame({"n": other})
    assert comparison.same_rows(first, second, 2, any_type=any_type) == is_same


def test_footers_differ_only_where_rows_do(tmp_path):
    def parts(*frames):
        paths = [str(tmp_path / f"{frame.hash_rows().sum()}.parquet") for frame in frames]
        for frame, path in zip(frames, paths, strict=True):
            write_parquet(frame.lazy(), path)
        return paths

    rows = pl.DataFrame({"n": [-1, 5, None, 2], "x": [0.0, 1, 2, 3]})
    rows = rows.with_columns(day=date(2026, 1, 1), at=pl.col("n").cast(pl.Datetime("ms")))
    whole, finer = parts(rows), rows.with_columns(pl.col("at").dt.cast_time_unit("us"))
    assert not comparison.footers_differ(whole, parts(rows[2:], rows[:2]))
    assert not comparison.footers_differ(whole, parts(rows[2:3], rows[:2], rows[3:]))
    assert not comparison.footers_differ(whole, parts(finer))
    assert comparison.footers_differ(whole, parts(rows.with_columns(pl.col("n").fill_null(2))))
    assert comparison.footers_differ(whole, parts(rows.with_columns(day=date(2026, 1, 2))))
