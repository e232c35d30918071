"""Declaring parameters, and the values that a body and a query get."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from serving import Team
from support import ids, passing, put

import tabsdata_lab as td
from tabsdata_lab.exceptions import DecoratorConfigurationError, RegistrationError
from tabsdata_lab.functions.submission import Candidate
from tabsdata_lab.model.parameters import Param
from tabsdata_lab.model.specs import Spec

REGION, PLANTED = "a captured region", "planted-9f8e7d6c"
HOSTILE = ["'; DROP TABLE t; --", 'a"b\\', "$other ? :x %s", "é" * 2_000, ""]


@pytest.fixture
def loaded(lab):
    put(1, 2, 3)
    lab.register(passing("pub", "in.csv", "t", "load"))
    lab.trigger("load")
    return lab


def params_of(function):
    return Spec.from_json(Candidate.of(function, "main").submission().spec).params


def row(lab, table="out"):
    return lab.read(table).collect().row(0)


def test_a_body_declares_its_typed_defaults_that_take_no_table():
    @td.transformer(["t", "u"], "out")
    def f(t, u=0, n=-3, cut=0.5, on=True, who="ann", *, day=date(2026, 3, 1), at=time(9, 30),
          price=Decimal("19.99"), now=td.Tick("Asia/Tokyo"), cols=("a",), none=None):  # fmt: skip
        return t

    assert params_of(f) == (
        Param("n", "int", "-3"),
        Param("cut", "float", "0.5"),
        Param("on", "bool", "true"),
        Param("who", "str", "ann"),
        Param("day", "date", "2026-03-01"),
        Param("at", "time", "09:30:00"),
        Param("price", "Decimal", "19.99"),
        Param("now", "datetime", None, "Asia/Tokyo"),
    )


def test_captured_values_and_credentials_reach_the_run_and_are_not_stored_in_clear(loaded):
    class Echo(td.SourcePlugin):
        def stream(self, working_dir):
            return [pl.DataFrame({name: [len(value)] for name, value in self.params.items()})]

    @td.publisher(Echo(), "out", params={"token": PLANTED})
    def f(raw, region=REGION, password="planted-pass", url="postgres://u:planted-pw@h/d"):
        return raw.with_columns(own=len(region))

    assert [param.default for param in params_of(f)] == [None] * 4
    loaded.register(f)
    loaded.trigger("f")
    assert row(loaded) == (17, 12, 27, 16, 17)
    stored = b"".join(path.read_bytes() for path in loaded.path.rglob("*") if path.is_file())
    assert b"planted" not in stored and REGION.encode() not in stored
    assert loaded.code("f").endswith("# Parameters: token\n")
    assert PLANTED not in loaded.export()


def test_a_value_that_equals_a_captured_default_is_a_repeat(loaded):
    @td.transformer("t", td.Table("out", mode="append"))
    def f(t, region=REGION, token="planted-token"):
        return t.head(1).select(region=pl.lit(region))

    loaded.register(f)
    loaded.trigger("f")
    loaded.trigger("f", each={"region": ["west", REGION]})
    assert loaded.read("out").collect()["region"].to_list() == [REGION, "west"]
    with pytest.raises(td.TabsdataError, match="token looks like a credential"):
        loaded.trigger("f", params={"token": "another"})


def test_a_body_gets_typed_values(loaded):
    @td.transformer("t", "out")
    def f(t, n=1, day=td.Today("Pacific/Kiritimati"), *, now=td.Tick("Asia/Tokyo")):
        return pl.DataFrame({"n": [n], "day": [day], "now": [now], "zone": [str(now.tzinfo)]})

    loaded.register(f)
    before = datetime.now(UTC)
    loaded.trigger("f")
    n, day, now, zone = row(loaded)
    assert (n, day, zone) == (
        1,
        now.astimezone(ZoneInfo("Pacific/Kiritimati")).date(),
        "Asia/Tokyo",
    )
    assert before.replace(microsecond=0) <= now <= datetime.now(UTC)
    loaded.trigger("f", params={"n": "7", "day": "2026-03-01", "now": "2026-03-01T09:00"})
    assert row(loaded) == (7, date(2026, 3, 1), datetime(2026, 3, 1, tzinfo=UTC), "Asia/Tokyo")
    assert 'day=td.Today("Pacific/Kiritimati")' in loaded.code("f")


def test_a_direct_call_gets_a_real_date_unless_it_gives_one():
    f = td.transformer("t", "out", "f")(lambda t, day=td.Today(), now=td.Tick(): (day, now))
    day, now = f(None)
    assert (type(day), now.date(), now.utcoffset().seconds) == (date, day, 0)
    assert f(None, 1, now=2) == (1, 2)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "../etc", "Europe", None, "a\0", "x" * 999])
def test_an_unknown_time_zone_is_refused_at_once(zone):
    with pytest.raises(DecoratorConfigurationError, match="time zone"):
        td.Today(zone)


@pytest.mark.parametrize(
    ("params", "body", "problem"),
    [
        (["day"], lambda t: t, "takes a dict"),
        ({"a b": 1}, lambda t: t, "takes a dict"),
        ({None: 1}, lambda t: t, "takes a dict"),
        ({"day": None}, lambda t: t, "default of day is NoneType"),
        ({"day": td.Today}, lambda t: t, r"td.Today\(\)"),
        ({"day": "a\0"}, lambda t: t, "no NUL"),
        ({"day": "a" * 2_001}, lambda t: t, "at most 2,000"),
        ({"day": 1}, lambda t, day: t, "also an argument"),
        (None, lambda t, day=td.Today(), /: t, "positional-only"),
    ],
)
def test_bad_declarations(params, body, problem):
    with pytest.raises(DecoratorConfigurationError, match=problem):
        td.publisher("in.csv", "t", "f", params=params)(body)


def test_a_query_binds_each_type(loaded):
    params = {
        "a": "x",
        "b": True,
        "c": 2,
        "d": 0.5,
        "e": Decimal("19.99"),
        "f": date(2026, 3, 1),
        "g": datetime(2026, 3, 1, 9),
        "h": datetime(2026, 3, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo")),
        "i": time(9, 30),
    }
    query = f"SELECT {', '.join(f'${name} AS {name}' for name in params)} FROM t WHERE id = $c"
    loaded.register(td.sql_transformer(query, "out", params=params))
    loaded.trigger("out")
    assert row(loaded) == tuple(params.values())


@pytest.mark.parametrize("is_developer", [False, True])
def test_a_query_takes_hostile_text_as_a_value(tmp_path, host, is_developer):
    put(1)
    with td.Lab(tmp_path / "lab") as own, Team(own, host) as team:
        own.register(passing("pub", "in.csv", "t", "load"))
        own.trigger("load")
        lab = team.user("dev", main="read trigger develop") if is_developer else own
        query = "SELECT $text AS text, $day AS day, '$text' AS quoted FROM t"
        lab.register(td.sql_transformer(query, "out", params={"text": "a", "day": td.Today()}))
        for text in HOSTILE:
            lab.trigger("out", params={"text": text, "day": "2026-03-01"})
            assert row(lab) == (text, date(2026, 3, 1), "$text")


def test_a_query_that_reads_its_own_output_binds_on_its_first_run(loaded):
    query = "FROM out UNION ALL BY NAME FROM t WHERE id > $least"
    loaded.register(td.sql_transformer(query, "out", params={"least": 2}))
    loaded.trigger("out")
    assert ids(loaded, "out") == [3]


@pytest.mark.parametrize(
    ("query", "params", "problem"),
    [
        ("FROM t WHERE id > $n", None, r"\$n, which has no default"),
        ("FROM t WHERE '$n' = 'a'", {"n": 1}, r"has no \$n"),
        ("FROM t WHERE id > ?", None, "no name"),
        ("FROM t AT (VERSION => $n) WHERE id > $n", {"n": 1}, "AT clause"),
        ("FROM t WHERE $password = 'a'", {"password": PLANTED}, "looks like a credential"),
    ],
)
def test_a_query_and_its_defaults_must_agree(loaded, query, params, problem):
    with pytest.raises(RegistrationError, match=problem):
        loaded.register(td.sql_transformer(query, "out", params=params))
    assert loaded.functions().height == 1


def declarations(default):
    def body(t, n=default):
        return t

    return [
        td.transformer("t", "by_body", "by_body")(body),
        td.sql_transformer("SELECT $n AS n FROM t -- all", "by_sql", params={"n": default}),
        td.subscriber("t", "a_$n.csv", "by_path", params={"n": default})(lambda t: t),
        td.TabsdataFunction(
            "subscriber",
            None,
            name="no_body",
            input="t",
            output="b_$n.csv",
            trigger_by="*",
            params={"n": default},
        ),
    ]


def test_changing_a_default_is_an_edit_and_an_export_keeps_it(loaded):
    def statuses(default):
        return {loaded.register(function).status for function in declarations(default)}

    assert statuses(1) == {"new"}
    for default in (2, "2", date(2026, 3, 1), td.Today(), td.Today("Asia/Tokyo"), td.Tick()):
        assert statuses(default) == {"updated"}
        assert statuses(default) == {"unchanged"}
        Path("exported.py").write_text(loaded.export())
        assert {each.status for each in loaded.register("exported.py")} == {"unchanged"}
    assert loaded.code("by_sql").endswith("-- all\n-- Parameters: n=td.Tick()")
    assert "td.Tick()" in loaded.code("no_body")
    assert 'params={"n": td.Tick()}' in loaded.export()


@pytest.mark.parametrize(
    "param",
    [
        Param("a b", "int", "1"),
        Param("n", "list", "1"),
        Param("n", "int", "one"),
        Param("n", "str", 5),
        Param("n", "date", None, "Mars/Olympus"),
        Param("n", "int", None, "UTC"),
        Param("m", "int", "1"),
    ],
)
def test_a_server_refuses_a_malformed_parameter(tmp_path, host, param):
    given = Candidate.of(td.transformer("t", "out", "f")(lambda t, m=1: t), "main").submission()
    spec = {**given.spec, "params": [*given.spec["params"], vars(param)]}
    refusal = pytest.raises(RegistrationError, match="not a function as this release")
    with td.Lab(tmp_path / "lab") as lab, Team(lab, host) as team, refusal:
        team.user("admin", admin=True)._save([replace(given, spec=spec)], False)


def test_a_query_registered_as_text_takes_defaults(tmp_path, host):
    with td.Lab(tmp_path / "lab") as lab, Team(lab, host) as team:
        query, dev = "SELECT $n AS n, $day AS day", team.user("dev", main="read trigger develop")
        dev._session.call("register_sql", query=query, table="out", params={"n": 2}, today="day")
        dev.trigger("out")
        assert lab.schema("out") == {"n": pl.Int32, "day": pl.Date}


def test_a_plugin_reads_values_unless_it_has_params_of_its_own(loaded):
    class Reader(td.DestinationPlugin):
        def write(self, files):
            with pytest.raises(TypeError):
                self.params["n"] = 0
            Path("read").write_text(repr(dict(self.params)))

    @dataclass
    class Own(td.SourcePlugin):
        params: dict
        url: str

        def stream(self, working_dir):
            return [pl.DataFrame(self.params)]

    loaded.register(td.publisher(Own({"id": [7]}, "x"), "u", "own")(lambda raw, n=1: raw))
    loaded.register(td.subscriber("u", Reader(), "send", params={"m": "a"})(lambda u, n=1: u))
    loaded.trigger("own", params={"n": "5"})
    assert (ids(loaded, "u"), Path("read").read_text()) == ([7], "{'n': 5, 'm': 'a'}")
