"""SQL and diffs through a lab."""

import subprocess

import polars as pl
import pytest
from support import python

import tabsdata_lab as td
from tabsdata_lab.exceptions import NotFound
from tabsdata_lab.query.results import BATCH_ROWS


@pytest.fixture
def publish(lab, tmp_path):
    file = tmp_path / "orders.parquet"

    def publish(**columns):
        pl.DataFrame(columns).write_parquet(file)
        lab.trigger("load")

    @td.publisher(str(file), "orders")
    def load(raw):
        return raw

    lab.register(load)
    return publish


def test_sql_and_diff_over_committed_versions(lab, publish):
    publish(id=[1, 2], amount=[10, 20])
    publish(id=[2, 3], amount=[25, 30], city=["Oslo", "Lima"])
    totals = "SELECT _version, sum(amount) FROM orders@INITIAL..HEAD GROUP BY 1 ORDER BY 1"
    assert lab.sql(totals).rows() == [(1, 30), (2, 55)]
    assert lab.sql("SELECT id FROM orders EXCEPT SELECT orders.id FROM orders@HEAD^").item() == 3
    first = lab.versions("orders")["committed_at"][0]
    then = lab.sql(
        "SELECT max(id) FROM main.orders AT (TIMESTAMP => $at)", {"at": first}, lazy=True
    )
    assert then.collect().item() == 2

    diff = lab.diff("orders@1", "orders@2", key="id")
    assert diff.changed.rows() == [(2, ["amount"], 20, 25)]
    assert diff.summary() == (
        "From orders@1 to orders@2, by id: 1 row added, 1 removed, 1 changed; 1 column added."
    )
    with pytest.raises(NotFound, match="Did you mean"):
        lab.sql("FROM ordrs")


@pytest.mark.parametrize("copies", [0, 3, BATCH_ROWS, BATCH_ROWS + 1])
def test_a_sql_transformer_keeps_every_row_that_a_small_table_gives(lab, publish, copies):
    lab.register(
        td.sql_transformer(f"SELECT range FROM orders, range({copies}) ORDER BY 1", "many")
    )
    publish(id=[1])
    assert lab.read("many").collect().equals(pl.select(range=pl.int_range(copies)))


def test_an_abandoned_stream_does_not_keep_python_from_exiting():
    code = """
        import tabsdata_lab as td
        query = "FROM range(1000000000000) WHERE range < 500000 OR hash(range) = 1"
        batches = td.Lab().sql(query, lazy=True).collect_batches()
        print(next(iter(batches)).height > 0)
    """
    with python(code, stdout=subprocess.PIPE) as process:
        try:
            assert (process.communicate(timeout=60)[0], process.returncode) == ("True\n", 0)
        finally:
            process.kill()


def test_the_first_version_compares_with_no_rows(lab):
    lab.register(td.sql_transformer("SELECT 1 AS id", "t"))
    lab.trigger("t")
    assert lab.sql("FROM t@HEAD EXCEPT FROM t@HEAD^").rows() == [(1,)]
    for query in ("FROM t@HEAD^", "FROM t EXCEPT FROM t@HEAD~2"):
        with pytest.raises(td.TabsdataError, match="has only version 1"):
            lab.sql(query)


@pytest.mark.parametrize(
    "query",
    ["SHOW TABLES", "show all tables", "FROM information_schema.tables", "FROM duckdb_tables()"],
)
def test_asking_duckdb_for_the_tables_points_to_the_listing(lab, query):
    with pytest.raises(td.TabsdataError, match="`tables` lists them"):
        lab.sql(query)


@pytest.mark.parametrize(
    ("query", "is_text"),
    [("FROM (SELECT 'a' AS c) WHERE c = \"US\"", True), ('SELECT "US" FROM range(1)', False)],
)
def test_text_in_double_quotes_is_told_from_a_misspelled_column(lab, query, is_text):
    with pytest.raises(td.TabsdataError, match="not found") as refused:
        lab.sql(query)
    assert ("Text goes in single quotes" in str(refused.value)) == is_text


@pytest.mark.parametrize("outer", ["orders", "orders@2", "main.orders", "orders@2 AS orders"])
def test_a_version_in_a_subquery_does_not_hide_the_table_around_it(lab, publish, outer):
    publish(id=[1, 2])
    publish(id=[2, 3])
    new = f"SELECT id FROM {outer} WHERE NOT EXISTS (FROM orders@HEAD^ {{}} WHERE id = orders.id)"
    with pytest.raises(td.TabsdataError, match=r"orders\.id could .* orders@HEAD\^"):
        lab.sql(new.format(""))
    assert lab.sql(new.format("AS old")).item() == 3
    assert lab.sql("FROM orders n WHERE n.id NOT IN (SELECT orders.id FROM orders@1)").item() == 3
    assert (
        lab.sql(
            "WITH o AS (SELECT orders.id FROM orders@1) FROM orders ANTI JOIN o USING (id)"
        ).item()
        == 3
    )


def test_a_worker_that_runs_no_sql_loads_no_database_library():
    @td.transformer([], "loaded")
    def look():
        import sys

        return pl.DataFrame({"name": list(sys.modules)})

    with td.Lab(isolation="fresh") as lab:  # a warm worker may have run SQL for another lab
        lab.register(look)
        lab.trigger("look")
        loaded = set(lab.read("loaded").collect()["name"])
    assert "polars" in loaded and not {"duckdb", "sqlalchemy"} & loaded


def test_a_version_with_patches_reads_as_a_plain_one(lab, tmp_path):
    def merge(rows):
        rows.write_parquet(tmp_path / "in.parquet")
        lab.trigger("load")

    table = td.Table("orders", mode="merge", key="id")
    lab.register(td.publisher(str(tmp_path / "in.parquet"), table, "load")(lambda raw: raw))
    rows = pl.select(id=pl.int_range(150_000)).with_columns(pl.col("id").hash().alias("^a$"))
    batch = pl.DataFrame({"id": [70_001, 3], "^a$": [1, 2]}, rows.schema)
    merge(rows)
    before = set((lab.path / "parts").iterdir())
    lab.register(td.sql_transformer("FROM orders WHERE id % 2 = 1 LIMIT 9", "odd"))
    merge(batch)
    assert sum(f.stat().st_size for f in set((lab.path / "parts").iterdir()) - before) < 20_000
    right = pl.concat([batch, rows]).unique("id", keep="first").sort("id")

    assert lab.read("orders").collect().equals(right)
    assert lab.read("orders").head(5).collect().equals(right[:5])
    assert lab.sql("FROM orders").equals(right)
    assert lab.sql("FROM orders WHERE id > 1").equals(right[2:])
    assert lab.read("odd").collect().equals(right[1:18:2])
    assert lab.page("orders", sort=[("^a$", False)], limit=2).rows.equals(batch)
    assert lab.diff("orders@1", "orders@2").changed["id"].to_list() == [3, 70_001]
