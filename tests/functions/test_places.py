import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from formats.write_fixture import KEY
from support import passing

import tabsdata_lab as td
from tabsdata_lab.exceptions import RegistrationError
from tabsdata_lab.executors.local import LocalExecutor
from tabsdata_lab.functions.submission import Candidate
from tabsdata_lab.model.specs import format_1_place

SHOP = "postgresql://ann:first-password@127.0.0.1/shop"


def functions(lab):
    with lab._store.catalog.read() as db:
        return lab._store.graph(db).functions


def places(lab, destination, name="send", table="orders", **options):
    lab.register(passing("sub", table, destination, name), **options)
    return functions(lab)[f"main/{name}"].places


class Hook(td.DestinationPlugin):
    def __init__(self, url="", token=None, write_mode=None):
        self.url, self.token, self.write_mode = url, token, write_mode


def sql(address, table="t", **options):
    return td.SQLDestination(address, table, **options)


SAME = {
    "file": lambda: ("out/a.csv", f"{Path.cwd()}/x/../out/a.csv"),
    "sqlite": lambda: (
        td.SQLiteDestination("a.db", "T"),
        sql(f"sqlite:///{Path.cwd()}/a.db", "main.t", if_table_exists="merge", key="id"),
    ),
    "login": lambda: (sql(SHOP), sql("postgres://bo:other@localhost:5432/shop?sslmode=disable")),
    "connection": lambda: (sql(SHOP), sql(td.Connection("shop"), "public.t")),
    "secret": lambda: (sql(td.Secret("url")), sql(td.Connection("shop"))),
    "mysql": lambda: (sql("mysql://127.0.0.1/a", "b.t"), sql("mariadb+pymysql://127.0.0.1:3306/b")),
    "odbc": lambda: (
        td.MSSQLDestination("Server=tcp:127.0.0.1,1433;Database=d;PWD=first-password", "t"),
        sql("mssql://ann@127.0.0.1/d", "dbo.T"),
    ),
    "object": lambda: (
        td.S3Destination("s3://lake/raw/a.csv", endpoint="http://127.0.0.1:9"),
        td.S3Destination(td.Connection("lake"), path="a.csv"),
    ),
    "dlt": lambda: (
        td.DltDestination("postgres", "t", "sales", SHOP),
        td.DltDestination("postgres", "t", "sales", {"host": "127.0.0.1", "database": "shop"}),
    ),
    "dlt's own settings": lambda: (
        td.DltDestination("duckdb", "t", "sales"),
        td.DltDestination("duckdb", "t", "sales", if_table_exists="merge", key="id"),
    ),
    "placeholders": lambda: ("out/$EXECUTION_ID.csv", "./out/$EXECUTION_ID.csv"),
    "plugin": lambda: (Hook("a"), Hook(url="a", token=None, write_mode="append")),
}
DIFFERENT = {
    "file": lambda: ("a.csv", "b.csv"),
    "table": lambda: (sql(SHOP), sql(SHOP, "T")),
    "schema": lambda: (sql(SHOP), sql(f"{SHOP}?options=-csearch_path%3Dtest")),
    "database": lambda: (sql(SHOP), sql(f"{SHOP}_test")),
    "port": lambda: (sql(SHOP), sql("postgresql://127.0.0.1:5433/shop")),
    "oracle": lambda: (sql("oracle://ann@127.0.0.1/s"), sql("oracle://bo@127.0.0.1/s")),
    "variable": lambda: (sql(td.EnvironmentSecret("A")), sql(td.EnvironmentSecret("B"))),
    "server": lambda: [
        td.S3Destination("s3://b/a.csv", endpoint=f"http://[::1]:{n}") for n in "89"
    ],
    "dlt": lambda: [td.DltDestination("duckdb", "t", "d", name) for name in ("a.db", "b.db")],
    "plugin": lambda: (Hook("a"), Hook("b")),
}


@pytest.fixture
def stored(lab):
    lab.connections.add("shop", "postgresql://127.0.0.1/shop", "bo", "second-password")
    lab.connections.add("lake", "s3://lake/raw", endpoint="http://127.0.0.1:9")
    lab.secrets.set("url", SHOP)


@pytest.mark.parametrize("case", SAME)
def test_a_destination_has_one_place_and_one_writer(lab, stored, case):
    one, other = SAME[case]()
    first = places(lab, one)
    assert places(lab, other) == first
    with pytest.raises(RegistrationError, match=r"as send does.*replace=True"):
        places(lab, one, "renamed")
    done = lab.register(passing("sub", "orders", one, "renamed"), replace=True)
    assert "from send, which has been deleted" in done.notices[0]
    assert {name: f.places for name, f in functions(lab).items()} == {"main/renamed": first}
    assert "-password" not in repr(functions(lab))
    lab.delete("renamed")
    assert places(lab, other, "third") == first


@pytest.mark.parametrize("case", DIFFERENT)
def test_another_destination_is_another_place(lab, case):
    one, other = DIFFERENT[case]()
    first, second = places(lab, one), places(lab, other)
    assert first != second
    assert places(lab, one, "back") == first


@pytest.mark.parametrize(
    "credentials",
    [
        "planted-password",
        "acme://127.0.0.1/d?x=planted-password",
        {"host": "h", "x": "planted-password"},
    ],
)
def test_a_location_keeps_no_setting_that_may_be_a_credential(lab, credentials):
    places(lab, td.DltDestination("acme", "t", "d", credentials))
    assert "planted" not in repr(functions(lab))


def test_each_table_of_a_destination_has_its_own_place(lab):
    (a,) = places(lab, sql(SHOP, "a"))
    b, same = places(lab, sql(SHOP, ["b", "a"]))
    assert same == a != b


def test_a_connection_that_is_pointed_elsewhere_keeps_its_place(lab, stored):
    first = places(lab, sql(td.Connection("shop")))
    lab.connections.add("shop", "postgresql://127.0.0.1/moved")
    assert places(lab, sql(td.Connection("shop"))) == first
    assert places(lab, sql(SHOP), "old") != first


@pytest.mark.parametrize("destination", [Hook(), "out/$FUNCTION_RUN_ID.csv"])
def test_one_generic_destination_serves_several_tables(lab, destination):
    first = places(lab, destination)
    assert places(lab, destination, "other", "stock", replace=True) != first
    assert places(lab, destination, table="cleaned") == first


def test_a_plugin_s_credential_tells_functions_apart_but_may_change(lab):
    first = places(lab, Hook(SHOP, token="first-token"))
    assert places(lab, Hook(SHOP, token="second-token"), "other") != first
    assert places(lab, Hook(SHOP.replace("first", "new"), token="third-token")) == first


def test_places_outlive_a_move_and_a_lost_key(tmp_path, monkeypatch):
    def register(project):
        with monkeypatch.context() as patch:
            patch.chdir(project)
            with td.Lab() as lab:
                database = td.SQLiteDestination(Path.cwd() / "a.db", "t")
                destinations = {"file": Path.cwd() / "a.csv", "db": database, "hook": Hook("a")}
                return [places(lab, each, name) for name, each in destinations.items()]

    Path("here").mkdir()
    first = register("here")
    Path("here").rename("over there é")
    monkeypatch.setenv("TDLAB_KEY", "another key for tests")
    assert register("over there é") == first


def test_a_relative_path_starts_at_the_function_s_folder(lab, monkeypatch):
    first = places(lab, "a.csv")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert places(lab, "../a.csv") == first != places(lab, "a.csv")


@pytest.mark.parametrize(
    ("stored", "name", "destination"),
    [
        ("format-1", "export", lambda: Path("out/total.csv").absolute()),
        ("format-1-busy", "ship", lambda: sql("sqlite:///./warehouse.db", "orders")),
    ],
)
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_subscriber_of_format_1_hands_on_its_progress(
    monkeypatch, stored, name, destination, is_renamed
):
    monkeypatch.setenv("TDLAB_KEY", KEY)
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / f"{stored}.zip")
    with td.Lab() as lab:
        old, new = (format_1_place(f"main/{name}"),), "renamed" if is_renamed else name
        assert functions(lab)[f"main/{name}"].places == old
        assert places(lab, destination(), new, "orders@NEW", replace=is_renamed) == old
        assert places(lab, "elsewhere.csv", new, "orders@NEW") != old
        assert places(lab, destination(), new, "orders@NEW") == old


@pytest.fixture
def developer(team, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "confines", True)
    return team.user("dev", ads="read develop")


def test_a_developer_cannot_take_or_name_another_collection_s_place(lab, developer):
    theirs = places(lab, sql(SHOP), "payroll")
    mine = passing("sub", "clicks", sql(SHOP), "send")
    with pytest.raises(RegistrationError, match=r"as another function does.*`develop`") as error:
        developer.register(mine, "ads", replace=True)
    assert "payroll" not in str(error.value)
    lab.delete("payroll")
    developer.register(mine, "ads")
    assert functions(lab)["ads/send"].places != theirs
    assert places(lab, sql(SHOP), "payroll", replace=True) == theirs


def test_a_client_cannot_claim_a_place_by_its_id(lab, developer):
    theirs = places(lab, "a.csv")
    given = Candidate.of(passing("sub", "clicks", "b.csv", "send"), "ads").submission()
    claims = {"places": theirs, "address": functions(lab)["main/send"].spec.address}
    developer._save([replace(given, spec=given.spec | claims)], False)
    assert functions(lab)["ads/send"].places != theirs
    with pytest.raises(RegistrationError, match="not a function as this release describes"):
        developer._save([replace(given, locations=[["file"]])], False)


def test_a_developer_learns_nothing_of_a_connection_that_is_not_allowed(lab, stored, developer):
    guess = passing("sub", "clicks", sql(SHOP), "guess")
    developer.register(passing("sub", "clicks", sql(td.Connection("shop")), "send"), "ads")
    developer.register(guess, "ads")
    lab.connections.allow("shop", "ads")
    with pytest.raises(RegistrationError, match="one writer"):
        developer.register(guess, "ads")
