"""Parquet and Arrow, as other tools write them."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.mark.parametrize("kind", ["parquet", "feather"])
@pytest.mark.parametrize("years", [[2020, 2021, 2022], [2030, 2020, 2010], [2020, 2021, 2024]])
def test_the_named_index_of_pandas_is_a_column(files, kind, years):
    table = pd.DataFrame({"year": years, "kg": [4, 7, 9]}).set_index("year")
    getattr(table, f"to_{kind}")(f"in.{kind}")
    assert files.read(f"in.{kind}").to_dict(as_series=False) == {"kg": [4, 7, 9], "year": years}


def test_no_index_is_made_up(files):
    table = pd.DataFrame({"kg": [4, 7, 9]})
    table.to_parquet("unnamed.parquet")
    pq.write_table(pa.Table.from_pandas(table.rename_axis("id")).slice(1), "part.parquet")
    assert files.read("unnamed.parquet").columns == files.read("part.parquet").columns == ["kg"]
