"""Labs that `busy_lab.py` left in the middle of their work read whole, and finish it once."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from connectors.databases.servers import PASSWORD, Postgres
from formats import busy_lab
from formats.busy_lab import EVENTS, KINDS, NOON, UNDONE_EVENT, VISITS, execute, insert
from formats.write_fixture import KEY, add_order
from polars.testing import assert_frame_equal

import tabsdata_lab as td
from tabsdata_lab.functions import format_1, payload
from tabsdata_lab.functions.pinned_code import PinnedCode
from tabsdata_lab.security.keys import load_key
from tabsdata_lab.security.lab_keys import lab_key
from tabsdata_lab.storage.catalog import Catalog

FIXTURES = sorted(Path(__file__).parent.glob("format-*-busy*.zip"))
ORIGINALS = [path for path in FIXTURES if not path.stem.endswith("backup")]
with_backups = pytest.mark.parametrize("stored", FIXTURES, ids=lambda path: path.stem)

HELD_PLAN, PREVIEW = 11, 13


def frame(rows, **schema):
    return pl.DataFrame(rows, schema, orient="row")


def orders(last):
    return [(id, id * 10) for id in range(1, last + 1)]


def prices(**cents):
    return frame(list(cents.items()), sku=pl.String, cents=pl.Int64)


def quotes(**cents):
    rates = {"NOK": 10, "SEK": 11}
    rows = [(sku, name, cents[sku] * rate + 5) for sku in cents for name, rate in rates.items()]
    return frame(rows, sku=pl.String, currency=pl.String, local=pl.Int64).sort("local")


# Each table's versions from the first, with None for those that were vacuumed.
TABLES = {
    "prices": [None, *(prices(tea=tea, jam=400) for tea in (310, 320, 330))],
    "sales/quotes": [None, None, *(quotes(tea=tea, jam=400) for tea in (320, 330))],
    "sales/cheapest": [None, None, *(pl.DataFrame({"cents": [tea]}) for tea in (320, 330))],
    "orders": [None, None, *(frame(orders(n), id=pl.Int64, amount=pl.Int64) for n in range(3, 7))],
    "events": [
        frame(rows, id=pl.Int64, seq=pl.Int64) for rows in (EVENTS, [*EVENTS, UNDONE_EVENT], EVENTS)
    ],
    "visits": [frame(VISITS, id=pl.Int64, seen=pl.Datetime("us"))],
    "kinds": [KINDS],
    "today": [pl.DataFrame({"day": [day]}) for day in (1, 3)],
    "days": [pl.DataFrame({"day": days}) for days in ([1], [1, 3])],
}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=ORIGINALS, ids=lambda path: path.stem)
def stored(request):
    return request.param


@pytest.fixture
def written(stored, request, monkeypatch):
    """Unpacks the project, and gives its users' tokens."""
    monkeypatch.setenv("TDLAB_KEY", KEY)
    shutil.unpack_archive(stored)
    if Path("catalog.sql").exists():
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        load_catalog(request.getfixturevalue("postgres"))
    return json.loads(Path("written.json").read_text())


def load_catalog(server):
    import psycopg

    server.admin("DROP DATABASE IF EXISTS lab WITH (FORCE)")
    server.create("lab")
    url = f"postgresql://tester@127.0.0.1:{server.port}/lab"
    with psycopg.connect(url) as db:
        db.execute(Path("catalog.sql").read_bytes())
    settings = Path(".tdlab/lab.json")
    text = settings.read_text().replace("$catalog", url).replace("$project", Path.cwd().as_posix())
    settings.write_text(text)


@pytest.fixture
def lab(written):
    with td.Lab() as lab:
        yield lab


def read(lab, ref):
    return lab.read(ref).collect()


def delivered():
    """The rows of the two appending databases."""
    return [execute(name, "SELECT * FROM orders") for name in ("warehouse.db", "archive.db")]


def rows(listing, *columns):
    return listing.select(columns).rows()


@with_backups
def test_every_version_reads_exactly(lab):
    assert sorted(lab.tables()["table"]) == sorted(TABLES)
    for table, versions in TABLES.items():
        assert lab.versions(table)["removed"].to_list() == [each is None for each in versions]
        for number, expected in enumerate(versions, 1):
            if expected is None:
                with pytest.raises(td.TabsdataError):
                    read(lab, f"{table}@{number}")
            else:
                assert_frame_equal(read(lab, f"{table}@{number}"), expected, check_exact=True)
    live = [each for versions in TABLES.values() for each in versions if each is not None]
    assert lab.verify().versions == len(live)
    assert lab.sql("SELECT sum(cents) FROM prices@audited").item() == 320 + 400
    when = lab.versions("orders")["committed_at"][3]
    assert lab.sql("FROM orders AT (TIMESTAMP => $when)", {"when": when}).rows() == orders(4)


@with_backups
def test_its_history_reads_whole(lab):
    unusual = {7: ("restore", "committed"), PREVIEW: ("preview", "previewed")}
    unusual |= dict.fromkeys([8, 9, HELD_PLAN], ("trigger", "failed"))
    plans = [(id, *unusual.get(id, ("trigger", "committed"))) for id in range(1, PREVIEW + 1)]
    assert rows(lab.plans(), "plan", "kind", "status") == plans
    assert rows(lab.versions("events"), "plan", "restored_from") == [(5, None), (6, None), (7, 1)]
    assert rows(lab.tags(), "tag", "plan") == [("audited", 3)]

    runs = rows(lab.plan(8).runs, "function", "status")
    assert dict(runs) == {"load_orders": "committed", "ship": "failed", "archive": "failed"}
    assert lab.plan(8).runs.filter(function="load_orders")["wrote"].to_list() == [["orders@5"]]
    assert lab.runs("keep_days").sort("plan")["plan"].to_list() == [10, HELD_PLAN, 12]
    assert lab.plan(10).logs("keep_days") == "keeping a day\n"
    assert "bug is on" in lab.plan(HELD_PLAN).error
    assert 'fail_if("bug")' in lab.plan(HELD_PLAN).logs("keep_days")
    assert lab.debug(HELD_PLAN, "keep_days")["today"].collect().rows() == [(2,)]

    edited = {"sales/quote": 2}
    functions = dict(rows(lab.functions(), "function", "version"))
    assert len(functions) == 12 and functions == dict.fromkeys(functions, 1) | edited
    assert "return prices\n" in lab.code("sales/quote", 1)
    assert "fee.added_to" in lab.code("sales/quote") and "class Fee" in lab.code("sales/quote")
    assert busy_lab.CHEAPEST in lab.code("sales/cheapest")
    assert rows(lab.provenance("sales/quotes@3"), "table", "version", "plan", "code_version") == [
        ("sales/quotes", 3, 3, 2),
        ("prices", 3, 3, 1),
    ]

    audit = lab.audit()
    assert audit["plan"].drop_nulls().to_list() == list(range(1, PREVIEW + 1))
    assert audit["user"].unique().sort().to_list() == ["bob", "owner (local)"]
    assert "sales/cheapest" in audit.filter(user="bob")["subject"].item()
    assert {"register", "grant", "revoke", "tag", "vacuum"} <= set(audit["action"])


@with_backups
def test_its_credentials_and_users_read_whole(lab):
    assert td.Secret("token").secret_value == "abcde"
    assert rows(lab.secrets.list(), "name", "allowed_to") == [("token", ["sales"])]
    bi = td.Connection("bi").resolve()
    assert bi.url.endswith("db.example.com/bi") and (bi.user, bi.password) == ("lab", "made up")
    assert rows(lab.users.list(), "user", "admin", "read", "trigger", "develop") == [
        ("ann", False, ["main"], [], []),
        ("bob", False, ["main", "sales"], [], ["sales"]),
        ("boss", True, [], [], []),
    ]


@pytest.mark.parametrize(
    "stored", [each for each in ORIGINALS if "-1-" in each.name], ids=lambda path: path.stem
)
def test_a_catalog_that_cannot_be_migrated_now_is_read_from_a_copy(written, monkeypatch):
    def refuse(self):
        raise td.exceptions.StorageError("not now")

    def listings():
        with td.Lab() as lab:
            return [each.rows() for each in (lab.functions(), *map(lab.batches, TABLES))]

    with monkeypatch.context() as patch:
        patch.setattr(Catalog, "_migrate", refuse)
        copied = listings()
    assert all(copied) and copied == listings()


def test_its_tokens_and_grants_hold_on_a_server(written, team):
    tokens = written["tokens"]
    with td.connect(team.url, tokens["ann"]) as ann:
        assert read(ann, "orders").rows() == orders(6)
        with pytest.raises(td.exceptions.Forbidden):
            read(ann, "sales/quotes")
        with pytest.raises(td.exceptions.Forbidden):
            ann.trigger("load_orders")
    with td.connect(team.url, tokens["bob"]) as bob:
        assert_frame_equal(read(bob, "sales/quotes"), TABLES["sales/quotes"][-1])
    with td.connect(team.url, tokens["boss"]) as boss:
        assert boss.users.list().height == 3
    with pytest.raises(td.exceptions.Unauthorized), td.connect(team.url, tokens["revoked"]) as gone:
        gone.tables()


def test_a_developers_function_still_reads_with_their_permissions(lab):
    lab.users.revoke("bob", "read", "main")
    with pytest.raises(td.PlanFailed, match="bob"):
        lab.trigger("sales/cheapest")


@pytest.mark.parametrize("first", ["recover", "trigger"])
def test_owed_deliveries_arrive_once(lab, first):
    # The archive has had order 5, but the lab never learned of that.
    assert delivered() == [orders(4), orders(5)]
    if first == "recover":
        lab.recover(9)
        assert delivered() == [orders(6)] * 2
    add_order(7)
    for _ in range(2):
        lab.trigger("load_orders")
        assert delivered() == [orders(7)] * 2
        assert read(lab, "orders").rows() == orders(7)


def test_the_held_batch_is_recovered_once(lab):
    lab.trigger("load_today")  # the same file, so no new batch
    assert read(lab, "days")["day"].to_list() == [1, 3]
    lab.recover(HELD_PLAN)
    assert sorted(read(lab, "days")["day"]) == [1, 2, 3]
    assert read(lab, "today").item() == 3
    with suppress(td.TabsdataError):  # a repeat may be refused, or do nothing
        lab.recover(HELD_PLAN)
    busy_lab.set_today(4)
    lab.trigger("load_today")
    assert sorted(read(lab, "days")["day"]) == [1, 2, 3, 4]


def test_an_edit_replaces_only_the_newest_batch(lab):
    declare = td.transformer("today", td.Table("days", mode="append"), "keep_days")
    lab.register(declare(lambda today: today.select(pl.col("day") * 10)))
    lab.trigger("keep_days")
    assert read(lab, "days")["day"].to_list() == [1, 30]


@pytest.fixture
def commit_preview(lab, stored):
    def commit():
        if not stored.name.startswith("format-1"):
            return lab.commit(PREVIEW)  # its source file is gone
        with pytest.raises(td.TabsdataError, match=r"format has changed.* Preview again"):
            lab.commit(PREVIEW)
        busy_lab.set_prices(busy_lab.PREVIEWED_PRICES)
        return lab.commit(lab.preview("load_prices"))

    return commit


def test_the_open_preview_is_committed(lab, commit_preview):
    diff = lab.plan(PREVIEW).diffs["prices"]
    assert diff.added.rows() == [("rye", 200)]
    assert rows(diff.changed, "sku", "cents_old", "cents_new") == [("jam", 400, 450)]
    commit_preview()
    cents = {"tea": 330, "jam": 450, "rye": 200}
    assert_frame_equal(read(lab, "prices@5"), prices(**cents))
    assert_frame_equal(read(lab, "sales/quotes@5"), quotes(**cents))
    assert_frame_equal(pl.read_csv("out/prices.csv"), prices(**cents))


def test_the_cursors_resume(lab):
    # One that ties with the newest, one that is late but within the look-back, and a newer one.
    events = [(6, 5000), (7, 4600), (8, 5002)]
    visits = [(7, NOON), (8, NOON.replace(hour=11, minute=58)), (9, NOON.replace(hour=13))]
    insert("events", *events)
    insert("visits", *visits)
    for _ in range(2):
        lab.trigger("sync_events", "sync_visits")
        # The restore took the cursor back too, so the event that it undid comes again.
        assert sorted(read(lab, "events").rows()) == [*EVENTS, UNDONE_EVENT, *events]
        assert sorted(read(lab, "visits").rows()) == [*VISITS, *visits]


def test_checks_and_keys_still_refuse_bad_rows(lab):
    busy_lab.set_prices([("tea", 1000)])
    with pytest.raises(td.PlanFailed, match="cheap"):
        lab.trigger("load_prices")
    for row, reason in [("7,0", "positive"), ("1,70", "key")]:
        Path("in/7.csv").write_text(f"id,amount\n{row}\n")
        with pytest.raises(td.PlanFailed, match=reason):
            lab.trigger("load_orders")
    for table in ("prices", "orders"):
        assert_frame_equal(read(lab, table), TABLES[table][-1])


def test_the_captured_frame_and_class_still_work(lab):
    busy_lab.set_prices([("tea", 340), ("oat", 90)])
    lab.trigger("load_prices")
    cents = {"tea": 340, "jam": 400, "oat": 90}
    assert_frame_equal(read(lab, "prices"), prices(**cents))
    assert_frame_equal(read(lab, "sales/quotes"), quotes(**cents))
    assert read(lab, "sales/cheapest").item() == 90


def test_a_restore_takes_back_rows_and_the_files_that_were_loaded(lab):
    lab.restore("audited")
    assert_frame_equal(read(lab, "sales/quotes"), quotes(tea=320, jam=400))
    assert read(lab, "orders").rows() == orders(3)
    lab.trigger("load_orders")
    assert sorted(read(lab, "orders").rows()) == orders(6)


def test_a_vacuum_keeps_what_unfinished_work_needs(lab, commit_preview):
    assert 2 in lab.vacuum(keep_last=1).versions["events"]
    lab.verify()
    assert_frame_equal(read(lab, "prices@audited"), prices(tea=320, jam=400))
    commit_preview()
    assert_frame_equal(read(lab, "prices"), prices(tea=330, jam=450, rye=200))
    lab.recover(9)
    lab.recover(HELD_PLAN)
    assert delivered() == [orders(6)] * 2
    assert sorted(read(lab, "days")["day"]) == [1, 2, 3]


@with_backups
def test_only_a_copy_waits_to_be_activated(lab, stored):
    assert lab.activate(deliver=True) == (stored not in ORIGINALS)


def test_the_same_code_registered_again_changes_nothing(lab, commit_preview):
    before = lab.functions()
    busy_lab.register(lab)  # which goes back to the first version of `quote`, and on to the second
    assert_frame_equal(lab.functions(), before)
    assert lab.code_versions("sales/quote")["version"].to_list() == [1, 2]
    assert "its code has changed" not in before["reason"].to_list()
    commit_preview()
    lab.recover(HELD_PLAN)
    assert sorted(read(lab, "days")["day"]) == [1, 2, 3]


def test_an_edited_publisher_keeps_its_held_batch(lab):
    lab.register(td.publisher("today.csv", "today", "load_today")(lambda raw: raw.select("day")))
    lab.recover(HELD_PLAN)
    assert sorted(read(lab, "days")["day"]) == [1, 2, 3]


def test_a_renamed_publisher_keeps_its_cursor(lab):
    source = td.SQLiteSource(td.Connection("shop"), "SELECT * FROM visits", cursor="seen")
    declare = td.publisher(source, td.Table("visits", mode="append"), "renamed")
    lab.register(declare(lambda new: new), replace=True)
    insert("visits", later := (7, NOON.replace(hour=13)))
    lab.trigger("renamed")
    assert sorted(read(lab, "visits").rows()) == [*VISITS, later]


def test_its_export_registers_as_unchanged(lab):
    Path("exported.py").write_text(lab.export())
    assert {each.status for each in lab.register("exported.py")} == {"unchanged"}


@pytest.mark.parametrize("stored", [Path(__file__).with_name("format-1-busy.zip")])
def test_a_function_that_runs_from_its_pickle_gets_todays_connector(lab, monkeypatch):
    def connectors():
        monkeypatch.setattr(payload, "_programs", {})
        for name in names:
            with payload.opened(saved.payload(name)) as code:
                yield type(code.connector).__name__, sorted(vars(code.connector))

    with lab._reading() as (db, graph):
        saved = PinnedCode(db, lab_key(db, load_key()), [*graph.functions.values()])
        names = [f.name for f in graph.functions.values() if f.kind != "transformer"]
    monkeypatch.setattr(td.Secret, "secret_value", "unused")
    expected = list(connectors())
    monkeypatch.setattr(format_1, "_reads_clock", lambda recipe: True)
    try:
        assert list(connectors()) == expected
    except td.TabsdataError as error:
        if "as bytecode" not in str(error):
            raise
        pytest.skip("it takes the Python that made the fixture")


def test_new_versions_of_sources_keep_their_cursors_and_add_no_row_twice(lab):
    tables = ("visits", "orders")
    before = [read(lab, table).rows() for table in tables]
    edited = busy_lab.PIPELINE.replace("return new", "return new.select(pl.all())")
    edited = edited.replace("FROM visits", "FROM visits WHERE 1").replace("files)\n", "files[:])\n")
    Path("edited.py").write_text(edited)
    names = ("sync_visits", "load_orders")
    statuses = {each.name: each.status for each in lab.register("edited.py")}
    assert [statuses[name] for name in names] == ["updated"] * 2
    for name in names:
        lab.trigger(name)
    assert [read(lab, table).rows() for table in tables] == before
    assert delivered() == [orders(6)] * 2


@pytest.mark.skipif(pl.__version__ != "2.2.0", reason="it takes the polars that made the fixture")
@pytest.mark.parametrize("stored", [Path(__file__).with_name("format-1-busy.zip")])
def test_a_check_that_is_now_written_otherwise_is_the_same_version(lab, monkeypatch):
    monkeypatch.setattr(format_1, "recipe_of", respelled(format_1.recipe_of))
    for limit, status in (("0", "unchanged"), ("-1", "updated")):
        Path("again.py").write_text(busy_lab.PIPELINE.replace(") > 0", f") > {limit}"))
        assert lab.register("again.py")[0].status == status


def respelled(recipe_of):
    def changed(fields):
        recipe = recipe_of(fields)
        recipe.declaration.text = recipe.declaration.text.replace(") > 0", ").gt(0)")
        return recipe

    return changed
