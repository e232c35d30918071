from datetime import datetime

import polars as pl
import pytest

import tabsdata_lab as td
from tabsdata_lab.tableframe import Column
from tabsdata_lab.tableframe.udf.function import UDF, UDFList, UDFUnpacked

LOG = td.TableFrame({"line": ["2024-01-02T03:04:05Z GET /a?b=1 200 0.25", "noise", None]})


def test_grok_appends_cast_columns_in_the_schemas_order():
    pattern = "%{TIMESTAMP_ISO8601:at} %{WORD:verb} %{URIPATHPARAM:path} %{INT:code} %{NUMBER:s}"
    schema = {"s": Column("seconds", td.Float64), "at": Column(dtype=td.Datetime), "path": Column()}
    parsed = LOG.grok("line", pattern, schema)
    assert parsed.columns() == ["line", "seconds", "at", "path"]
    assert parsed.drop("line").collect().rows() == [
        (0.25, datetime(2024, 1, 2, 3, 4, 5), "/a?b=1"),
        *[(None, None, None)] * 2,
    ]


@pytest.mark.parametrize("number", ["INT", "NUMBER"])
def test_grok_gives_the_same_with_and_without_look_behind(number):
    pattern = f" %{{WORD:verb}} %{{NOTSPACE}} %{{{number}:code}}"
    schema = {"code": Column("code", td.Int16), "verb": Column()}
    assert LOG.grok(td.col("line"), pattern, schema).to_dict()["code"] == [200, None, None]
    assert LOG.select(td.col("line").str.grok(pattern, schema)).to_dict() == {
        "line": [["200", "GET"], [None, None], [None, None]]
    }


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("%{WROD:a}", "no grok pattern 'WROD'. Did you mean 'WORD'"),
        ("%{WORD:b}", "no capture 'a'. Its captures: b"),
        ("(%{WORD:a}", "is malformed"),
    ],
)
def test_a_bad_grok_pattern_is_refused_at_once(pattern, message):
    with pytest.raises(td.TabsdataError, match=message):
        LOG.grok("line", pattern, {"a": Column()})


def test_a_grok_schema_that_is_a_list_says_what_to_write():
    with pytest.raises(td.TabsdataError, match="maps captures to columns"):
        LOG.grok("line", "%{WORD:a}", ["a"])


class Batch(UDFList):
    def on_batch(self, series):
        return [series[0] + series[1], series[0] * series[1]]


class Element(UDF):
    def on_element(self, values):
        return [values[0] + values[1], values[0] * values[1]]


class Spread(UDFUnpacked):
    def on_element(self, a, b):
        return a + b, a * b


NUMBERS = td.TableFrame({"a": [1, 2], "b": [3, 4]})
OUTPUTS = [("sum", td.Int64), ("product", td.Float64)]


@pytest.mark.parametrize("kind", [Batch, Element, Spread])
def test_a_udf_appends_its_outputs(kind):
    udf = kind(OUTPUTS)
    changed = udf.with_columns([("total", None), (None, td.String)])
    result = NUMBERS.udf(["a", td.col("b")], udf)
    assert result.to_dict() == {"a": [1, 2], "b": [3, 4], "sum": [4, 6], "product": [3, 8]}
    assert result.clear().udf(td.col("a", "b"), udf).collect().schema == result.schema
    assert NUMBERS.udf(["a", "b"], changed).last_row(named=True) == {
        "a": 2,
        "b": 4,
        "total": 6,
        "product": "8",
    }


def test_a_batch_is_the_whole_column():
    class Share(UDFUnpacked):
        def on_batch(self, values):
            return [values / values.sum()]

    many = td.concat([pl.DataFrame({"a": [1]})] * 4)
    assert many.udf("a", Share(("share", td.Float64))).to_dict()["share"] == [0.25] * 4


def test_a_udfs_mistakes_are_named():
    with pytest.raises(td.TabsdataError, match="exactly one of on_batch and on_element"):
        UDF(OUTPUTS)
    with pytest.raises(td.TabsdataError, match=r"as a \(name, dtype\) pair"):
        Batch("sum")
    with pytest.raises(td.TabsdataError, match="at position 2 does not fit"):
        Batch(OUTPUTS).with_columns({2: ("x", None)})
    with pytest.raises(td.TabsdataError, match="Element must return a list of 1 from on_element"):
        NUMBERS.udf(["a", "b"], Element(OUTPUTS[0])).collect()
