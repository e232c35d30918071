import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabsdata_lab.exceptions import QueryError, StorageError


@pytest.mark.parametrize("confined", [False, True])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize(
    ("test", "expected"),
    [("isnan(x)", [2]), ("isfinite(x)", [1, 3]), ("x < 5", [1, 3]), ("x <> 1", [2])],
)
def test_nan_is_seen_though_a_files_statistics_omit_it(store, sql, test, expected, dtype, confined):
    version = store({"id": [1, 2, 3], "x": pl.Series([1.0, float("nan"), 1.0], dtype=dtype)})
    found = sql(f"SELECT id FROM t WHERE {test}", t=version, confined=confined)
    assert found["id"].to_list() == expected


def test_rows_keep_their_order_across_parts_and_row_groups(store, sql):
    frame = pl.select(n=pl.int_range(400_000).shuffle(seed=1))
    version = store(frame[:300_000], frame[300_000:], skip=5)
    assert_frame_equal(sql("SELECT n FROM t", t=version), frame[5:])
    assert_frame_equal(sql("SELECT n FROM t", t=version, lazy=True).collect(), frame[5:])
    assert_frame_equal(sql("FROM t", t=version), frame[5:])


def test_a_range_unites_columns_by_name(store, sql):
    first = store({"a": [1], "b": ["x"]})
    grown = store({"a": [1], "b": ["x"]}, {"a": [2], "b": ["y"]}, number=2)
    other = store({"c": [True], "a": [3]}, number=3, committed=False)
    second, third = (datetime(2024, 1, day, tzinfo=UTC) for day in (2, 3))
    found = sql("FROM t@1..3", t=[first, grown, other, first])
    assert found.columns == ["a", "b", "c", "_version", "_committed_at"]
    assert found.rows() == [
        (1, "x", None, 1, second),
        (1, "x", None, 2, third),
        (2, "y", None, 2, third),
        (3, None, True, 3, None),
        (1, "x", None, 1, second),
    ]
    with pytest.raises(QueryError, match=r"t@4\.\.5 covers no version"):
        sql("FROM t@4..5", t=[])


def test_a_range_whose_schema_changes_with_every_version(store, sql):
    versions = [store({"a": [1]}), store({"a": [1], "b": [2]})]
    many = [replace(versions[n % 2], number=n + 1) for n in range(1100)]
    assert sql("SELECT _version FROM t@1..1100", t=many)["_version"].to_list() == [*range(1, 1101)]


@pytest.mark.parametrize(
    ("old", "new", "united"),
    [
        (pl.Series([-1], dtype=pl.Int8), pl.Series([2**64 - 1], dtype=pl.UInt64), [-1, 2**64 - 1]),
        ([2], [0.5], [2.0, 0.5]),
        ([Decimal("19.99")], [0.5], [19.99, 0.5]),
        ([2**62], [Decimal("0.125")], [Decimal(2**62), Decimal("0.125")]),
        ([7], ["007"], ["7", "007"]),
        ([None], [[1]], [None, [1]]),
        ([date(2024, 5, 1)], [datetime(2024, 5, 1, 9)], [datetime(2024, 5, 1, h) for h in (0, 9)]),
        ([[{"a": 1}]], [[{"b": "x"}]], [[{"a": 1, "b": None}], [{"a": None, "b": "x"}]]),
        (
            pl.Series(["a"], dtype=pl.Enum(["a"])),
            pl.Series(["b"], dtype=pl.Enum(["b"])),
            ["a", "b"],
        ),
    ],
)
def test_types_that_conflict_widen_without_loss(store, sql, old, new, united):
    assert sql("FROM t@1..2", t=[store({"x": old}), store({"x": new})])["x"].to_list() == united


def test_a_value_that_would_be_rounded_in_a_range_is_refused(store, sql):
    versions = [store({"x": [2**53 + 1]}), store({"x": [0.5]})]
    with pytest.raises(QueryError, match=r"'x' is Int64 in one version.*cannot hold exactly"):
        sql("FROM t@1..2", t=versions)


def test_columns_named_like_ours_or_duckdbs_keep_their_values(store, sql):
    own = {"_version": [70, 71], "file_index": [8, 9], "file_row_number": [0, 0], "^.*$": [1, 2]}
    found = sql("FROM t@1..2", t=[store(own, skip=1), store(own, number=2)])
    assert found.columns == [*own, "__version", "_committed_at"]
    assert [row[:5] for row in found.rows()] == [
        (71, 9, 0, 2, 1),
        (70, 8, 0, 1, 2),
        (71, 9, 0, 2, 2),
    ]


def test_columns_that_differ_only_in_case(store, sql):
    frame = pl.DataFrame({"ref": [1], "REF": [2], "": [3], "n": [4]})
    for table in (store(frame), frame):
        assert_frame_equal(sql("SELECT * FROM t WHERE n > 0", t=table), frame)
        assert sql('SELECT "REF#2" FROM t', t=table).to_dicts() == [{"REF": 2}]
        with pytest.raises(QueryError, match=r"""'ref' and 'REF'.*"ref#1" or "REF#2" instead"""):
            sql('SELECT "REF" FROM t', t=table)


@pytest.mark.parametrize("confined", [False, True])
@pytest.mark.parametrize(
    "folder", ["q[1]", "it's", "env=dev", "{a,b}", *["q*"] * (os.name != "nt")]
)
def test_awkward_folder_names(store, sql, tmp_path, folder, confined):
    version = store({"env": ["prod"]}, folder=tmp_path / folder)
    (tmp_path / "q1").mkdir()
    pl.DataFrame({"env": ["decoy"]}).write_parquet(tmp_path / "q1" / Path(version.paths[0]).name)
    assert sql("SELECT env FROM t", t=version, confined=confined).rows() == [("prod",)]


def test_parameters_and_frames(store, sql):
    tables = {"t": store({"id": [1, 2]}), "names": pl.LazyFrame({"id": [2], "name": ["b"]})}
    text = "SELECT name FROM t AT (VERSION => $v) JOIN names USING (id) WHERE id IN $ids"
    params = {"v": 1, "ids": [2], "unused": object()}
    assert sql(text, params, **tables).item() == "b"
    assert sql(text, params, **tables, lazy=True).collect().item() == "b"
    assert (
        sql("SELECT ? + id FROM t AT (VERSION => ?) WHERE id = ?", [10, 1, 2], **tables).item()
        == 12
    )
    with pytest.raises(QueryError, match="has 1 parameters, but 2 values"):
        sql("SELECT ?", [1, 2])
    with pytest.raises(QueryError, match="The query failed"):
        sql("SELECT $x", {"x": object()})


def test_pivot_describe_and_explain(store, sql):
    version = store({"k": ["x", "y"], "n": [1, 2]})
    assert sql("PIVOT t@1 ON k USING sum(n)", t=version).to_dicts() == [{"x": 1, "y": 2}]
    assert sql("DESCRIBE t@1", t=version)["column_name"].to_list() == ["k", "n"]
    assert sql("EXPLAIN FROM t@1", t=version).columns == ["explain_key", "explain_value"]
    assert sql("FROM t a, t b", t=version).columns == ["k", "n", "k_1", "n_1"]


@pytest.mark.parametrize("confined", [False, True])
def test_a_lazy_result_can_be_reused_joined_and_sunk(store, sql, tmp_path, confined):
    version = store(pl.select(n=pl.int_range(300_000)))
    left, right = (
        sql(f"SELECT n, n * {k} AS m FROM t", t=version, lazy=True, confined=confined)
        for k in (2, 3)
    )
    assert left.select(pl.len()).collect().item() == 300_000
    assert left.head(2).filter(pl.col("n") > 0).select("m").collect().rows() == [(2,)]
    left.join(right, on="n").join(left, on="n", suffix="_again").sink_parquet(
        tmp_path / "o.parquet"
    )
    assert pl.read_parquet(tmp_path / "o.parquet").sort("n").row(-1)[1:] == (
        599_998,
        899_997,
        599_998,
    )
    assert sql("SELECT n FROM t WHERE false", t=version, lazy=True).collect().schema == {
        "n": pl.Int64
    }


def test_a_lazy_result_streams(sql):
    endless = sql("FROM range(1000000000000000)", lazy=True)
    assert endless.head(3).collect().to_series().to_list() == [0, 1, 2]


def test_a_lazy_result_fails_with_our_error(store, sql):
    lazy = sql("SELECT k::INT FROM t", t=store({"k": ["x"]}), lazy=True)
    with pytest.raises(QueryError, match="Could not convert string 'x'"):
        lazy.collect()


@pytest.mark.parametrize(
    "text",
    [
        "FROM 'other.csv'",
        "FROM read_csv('other.csv')",
        "SELECT (FROM glob('*'))",
        "DESCRIBE 'other.csv'",
        "FROM duckdb_settings()",
        "SELECT current_setting('home_directory')",
    ],
)
def test_a_confined_query_reads_only_its_tables(sql, text):
    Path("other.csv").write_text("a\n1\n")
    assert sql(text).height > 0
    with pytest.raises(QueryError, match="may read only the lab's tables"):
        sql(text, confined=True)


@pytest.mark.parametrize("call", ["query('SELECT 1')", "enable_profiling()", "enable_logging()"])
def test_table_functions_with_effects_are_refused(sql, call):
    with pytest.raises(QueryError, match="those that only read"):
        sql(f"FROM {call}")


def test_errors_show_the_users_own_sql(store, sql):
    version = store({"amount": ["x"]})
    for text in ("SELECT amont FROM t@HEAD^", "SELECT 1,\n  amount::INT FROM t AT (VERSION => 1)"):
        with pytest.raises(QueryError) as caught:
            sql(text, t=version)
        assert text.splitlines()[-1] in str(caught.value)
        assert "parquet" not in str(caught.value)
        assert "amount" in str(caught.value)


@pytest.mark.parametrize("text", ["FROM t", "SELECT sum(n) FROM t"])
@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("harm", ["missing", "cut", "overwritten"])
def test_a_damaged_part_names_its_version(store, sql, tmp_path, text, part, harm):
    version = store({"n": range(5000)}, {"n": range(9000)}, number=7, folder=tmp_path)
    path = Path(version.paths[part])
    content = path.read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes(content[:-20] if harm == "cut" else b"PAR1" + b"\xff" * 99 + content[103:])
    with pytest.raises(StorageError, match="Version 7 of table 't' is damaged") as caught:
        sql(text, t=version)
    assert path.name in str(caught.value)


def test_threads_do_not_see_each_others_tables(store, sql):
    versions = [store({"n": [n]}) for n in range(8)] * 10
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda version: sql("SELECT n FROM t", t=version).item(), versions)
    assert list(found) == [*range(8)] * 10


@pytest.mark.parametrize("lazy", [False, True])
def test_an_interrupt_stops_a_query(lazy):
    """In a process of its own, since `asyncio.run` takes away the handler that polars installs."""
    script = f"""
import signal, threading, time
from tabsdata_lab.query.parser import parse_query
from tabsdata_lab.query.run import run_query
endless = parse_query("SELECT max(hash(range)) FROM range(1000000000000000)")
threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
try:
    run_query(endless, {{}}, lazy={lazy}).lazy().collect()
except KeyboardInterrupt:
    busy = time.process_time()
    time.sleep(0.2)
    print(time.process_time() - busy < 0.1, run_query(parse_query("SELECT 1"), {{}}).item())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == "True 1\n"


def test_settings_do_not_follow_the_computer(tmp_path):
    script = """
from tabsdata_lab.query.parser import parse_query
from tabsdata_lab.query.run import run_query
print(*run_query(parse_query('''SELECT (TIMESTAMPTZ '2024-05-01 23:30:00Z')::DATE,
    current_setting('enable_progress_bar'), current_setting('autoinstall_known_extensions'),
    current_setting('temp_directory')'''), {}).row(0))
"""
    env = os.environ | {"TZ": "Asia/Tokyo", "LC_ALL": "th_TH.UTF-8"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    day, progress, installs, spill = output.strip().split(maxsplit=3)
    assert (day, progress, installs) == ("2024-05-01", "False", "False")
    assert Path(spill).is_absolute()
    assert not Path(spill).is_relative_to(tmp_path)
    assert not Path(spill).exists()
