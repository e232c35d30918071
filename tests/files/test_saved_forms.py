"""Files as other programs save them."""

from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tabsdata_lab.storage.blocks import BLOCK_BYTES


@pytest.mark.parametrize(("character", "before"), [("é", 1), ("€", 2), ("😀", 3)])
def test_the_first_accent_may_lie_across_two_blocks(files, character, before):
    start = ("a,b\n" + "x,y\n" * 200 + "x,").ljust(BLOCK_BYTES - before, "y")
    assert files.parse(f"{start}{character}\n")["b"][-1][-2:] == f"y{character}"
    assert files.notices == []


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_or_a_latin_start(files, encoding):
    content = "Название,price\n" + "apple,1\n" * 5
    assert files.parse(content.encode(encoding)).row(0, named=True) == {
        "Название": "apple",
        "price": 1,
    }


def test_a_second_byte_order_mark(files):
    assert files.parse("\ufeff\ufeffa,b\n1,2\n").columns == ["a", "b"]


@pytest.mark.parametrize("between", [0, 200])
@pytest.mark.parametrize("pair", [("1.1", "1.100"), ("1.100", "1.10")])
def test_sections_that_differ_by_any_number_of_zeros(files, pair, between):
    values = [pair[0], *["2.5"] * between, pair[1]]
    assert files.parse("\n".join(["v", *values]))["v"].to_list() == values
    assert "would equal another" in files.said


def test_only_an_exponent_as_programs_write_it_makes_numbers(files):
    assert files.parse("a,b\n12e3,1e21\n7654321,5\n").rows() == [("12e3", 1e21), ("7654321", 5)]
    assert files.parse("a;b\n1e+05;x\n1,5e-07;y\n")["a"].to_list() == [1e5, 1.5e-7]


def test_a_late_decimal_comma_puts_other_columns_in_doubt(files):
    table = files.parse("a\tb\n" + "1.251\t1\n" * 200 + "2.345\t1,5\n")
    assert table.row(-1) == ("2.345", 1.5)
    assert "the point in '1.251' may mark thousands" in files.said


def test_one_notice_names_the_columns_that_one_option_settles(files):
    files.parse('a,b,c\n"6,718",x,"1,234"\n')
    [said] = files.notices
    assert said.startswith("Columns 'a', 'c' of 'in.csv' stay text: the comma in '6,718' may")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('"a,b"\n"1,""x"""\n"2,""y"""\n', "each of its lines is in quotes"),
        ("'a','b'\n'x',1\n", """give quote_char="'"."""),
        ('zip,n\n="00731",1\n="48201",2\n', "is a formula"),
    ],
)
def test_wrappers_that_are_kept_are_pointed_out(files, content, cause):
    files.parse(content)
    assert cause in files.said


@pytest.mark.parametrize("digits", [38, 76])
@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("in.parquet", parquet.ParquetWriter),
        ("in.arrow", pa.ipc.new_file),
        ("in.arrows", pa.ipc.new_stream),
    ],
)
def test_decimals_of_256_bits(files, name, writer, digits):
    kind, text = pa.decimal256(digits, 2), "-" + "9" * (digits - 2) + ".05"

    def row(value):
        return {"d": value, "l": [value, None], "s": {"d": value}, "m": {"k": value}, "n": 1}

    schema = pa.schema(
        {
            "d": kind,
            "l": pa.list_(kind),
            "s": pa.struct({"d": kind}),
            "m": pa.map_(pa.string(), kind),
            "n": pa.int8(),
        }
    )
    for columns in (schema.names, ["m"]):
        table = pa.Table.from_pylist([row(Decimal(text))], schema).select(columns)
        with writer(name, table.schema) as file:
            file.write_table(table)
        expected = row(text if digits > 38 else Decimal(text))
        assert files.read(name).to_dicts() == [{column: expected[column] for column in columns}]
        assert len(files.notices) == (min(len(columns), 4) if digits > 38 else 0)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.Enum(["1"]), pl.Float16])
def test_an_arrow_file_with_types_of_polars_own(files, dtype):
    (table := pl.select(a=pl.lit("1").cast(dtype))).write_ipc("in.arrow")
    assert files.read("in.arrow").equals(table)
