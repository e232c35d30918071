import io
import sqlite3
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import tabsdata_lab as td
from tabsdata_lab.cli import main


@pytest.fixture
def tdlab(capsys, monkeypatch, planted):
    def run(*words, piped="", code=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        status, output = main(list(words)), "".join(capsys.readouterr())
        assert status == code, output
        planted.not_in(output)
        return output

    return run


def test_secrets_are_set_listed_rotated_and_removed(tdlab, planted):
    tdlab("secret", "set", "api", piped=f"{planted.password}\nsecond line\n")
    assert "Encrypted 1 stored" in tdlab("secret", "rotate")
    assert td.Secret("api").secret_value == f"{planted.password}\nsecond line"
    for format in ("table", "csv", "json"):
        assert "api" in tdlab("secret", "--format", format)
    assert "is empty" in tdlab("secret", "set", "api", code=1)
    assert "Did you mean 'api'" in tdlab("secret", "remove", "apy", code=1)
    tdlab("secret", "remove", "api")
    assert "api" not in tdlab("secret", "list")


def test_connections_are_added_listed_and_removed(tdlab, lab, planted):
    url = f"nosuch://ann:{planted.escaped}@db/shop"
    assert "history still holds it" in tdlab("connection", "add", "a", url)
    assert "history" not in tdlab("connection", "add", "b", piped=url)
    asking = ["nosuch://db/shop", "--option", "user=ann", "--ask", "password", "--ask", "role"]
    assert "No role was given" in tdlab("connection", "add", "c", *asking, piped="x\n", code=2)
    tdlab("connection", "add", "c", *asking, piped=f"{planted.password}\nreader\n")
    lab.secrets.set("pw", planted.password)
    tdlab("connection", "add", "d", "nosuch://ann@db/shop", "--secret", "password=pw")
    assert [td.Connection(name).resolve().url for name in "abcd"] == [url] * 4
    assert td.Connection("c").resolve().options == {"role": "reader"}
    assert "nosuch://ann:***@db/shop" in tdlab("connection", "list", "--format", "csv")
    assert "no driver for nosuch://" in tdlab("connection", "test", "a", code=1)
    assert "equals sign" in tdlab("connection", "add", "e", url, "--option", planted.core, code=2)
    assert "not a connection's name" in tdlab("connection", "add", url, code=1)
    planted.nowhere_in(lab)
    tdlab("connection", "remove", "a")
    assert lab.connections.list()["name"].to_list() == ["b", "c", "d"]


def test_a_built_in_connector_is_tested_run_and_exported_with_references(tdlab, lab, register):
    with closing(sqlite3.connect("shop.db")) as db:
        db.execute("CREATE TABLE orders AS SELECT 1 AS id")
    tdlab("connection", "add", "shop", "sqlite:///shop.db")
    assert "SQLite" in tdlab("connection", "test", "shop")
    code = """
@td.publisher(td.PostgresSource("postgresql://ann:{0}@127.0.0.1/shop", "SELECT 1"), "a")
def f(frame): return frame

login = td.UserPasswordCredentials("ann", "{0}")
@td.subscriber("a", td.PostgresDestination("postgresql://127.0.0.1/shop", "a", login))
def g(frame): return frame
"""
    register(code.format("first-pw"))
    assert [done.status for done in register(code.format("second-pw"))] == ["unchanged"] * 2
    text = lab.export()
    assert '"postgresql://ann:<secret(main.f.password)>@127.0.0.1/shop"' in text
    assert 'td.UserPasswordCredentials("ann", td.Secret("main.g.password"))' in text
    Path("exported.py").write_text(text)
    assert [done.status for done in lab.register("exported.py")] == ["unchanged"] * 2
    assert td.Secret("main.f.password").secret_value == "second-pw"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    "words", ["secret set api", "connection add api pg://ann@db/shop --ask password"]
)
def test_a_terminal_asks_without_echo(lab, planted, words):
    import pexpect

    command = ["-m", "tabsdata_lab.cli", *words.split()]
    # Forking is harmless here, as the child at once becomes another program.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        terminal = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=60)
    with terminal:
        terminal.expect("(Value|password): ")
        terminal.sendline(planted.password)
        shown = terminal.read()
    assert "Stored the" in shown
    planted.not_in(shown)
    is_secret = words.startswith("secret")
    stored = td.Secret("api").secret_value if is_secret else td.Connection("api").resolve().password
    assert stored == planted.password


def test_a_kernel_asks_without_echo_and_follows_a_changed_password(lab, planted, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    manager, client = start_new_kernel()
    requests, outputs = [], []

    def answer(message):
        requests.append(message["content"])
        client.input(planted.password)

    def run(cell):
        reply = client.execute_interactive(
            cell, timeout=90, allow_stdin=True, stdin_hook=answer, output_hook=outputs.append
        )
        assert reply["content"]["status"] == "ok", reply["content"]

    try:
        run("%load_ext tabsdata_lab")
        run("%td_secret set api")
        run("%td_connection add db pg://ann@db/shop --ask password")
        run("%td_secret\n%td_connection")
        run("held = td.Secret('api').secret_value\nlogin = td.UserPasswordCredentials('a', 'one')")
        run(
            "%%td_transformer [], 't'\ndef f():\n    print(held)\n"
            "    return pl.DataFrame({'n': [len(login.password.secret_value)]})"
        )
        run("login = td.UserPasswordCredentials('a', 'longer')")
        run("%td_trigger f")
        run("%td_logs")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [request["password"] for request in requests] == [True, True]
    assert (
        td.Secret("api").secret_value == td.Connection("db").resolve().password == planted.password
    )
    assert lab.plan().notices == ["f was registered again, because main.f.password changed."]
    assert (lab.sql("FROM t").item(), lab.runs("f")["log"].item()) == (6, "***\n")
    planted.not_in(
        [message["content"] for message in outputs if message["msg_type"] != "execute_input"]
    )
    planted.nowhere_in(lab)


def test_a_token_given_in_place_of_its_number_is_not_shown(lab):
    token = lab.users.add("ann").removeprefix("tdlab_")
    with pytest.raises(td.TabsdataError, match="No token has that number") as raised:
        lab.users.revoke_tokens("ann", f"tdlab_{token}")
    assert token not in str(raised.value)
    assert lab.users.tokens()["status"].to_list() == ["valid"]
