"""`tdlab serve` itself: under load, killed, stopped, and over TLS."""

import ipaddress
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import psutil
import pytest
from serving import tdlab_serve
from support import Api, appended, ids, passing, put, wait_for

import tabsdata_lab as td
from tabsdata_lab.cli import main
from tabsdata_lab.exceptions import ServerError
from tabsdata_lab.storage import schema

LOAD_SECONDS = float(os.environ.get("TDLAB_TEST_LOAD_SECONDS", 3))


@pytest.fixture
def token(lab):
    return lab.users.add("boss", admin=True)


@pytest.fixture
def held(lab):
    """`load` appends a batch from a service, and then `copy` waits for the file `go`."""

    @td.transformer("t@NEW", appended("copy"))
    def copy(new):
        Path("begun").touch()
        wait_for("go")
        return new

    lab.register(passing("pub", Api(), appended("t"), "load"))
    lab.register(copy)
    put(1)
    Path("go").touch()
    lab.trigger("load")
    for name in ("go", "begun"):
        Path(name).unlink()
    put(2)


def test_twenty_clients_lose_no_commit(lab):
    @td.publisher(Api(), appended("t"))
    def load(raw, user=-1, turn=0):
        return raw  # the same rows, which each pair of values makes a batch of its own

    put(1)
    teams = [f"team{n}" for n in range(4)]
    for team in teams:
        lab.register(load, team)
        lab.register(td.sql_transformer("SELECT count(*) AS n FROM t", "total"), team)
        lab.trigger(f"{team}/load")

    def client(number):
        team, plans, seen = teams[number % 4], [], 0
        token = lab.users.add(f"user{number}")
        lab.users.grant(f"user{number}", ["read", "trigger"], team)
        with td.connect(url, token) as served:
            while not plans or time.monotonic() < deadline:
                plans.append(served.trigger("load", params={"user": number, "turn": len(plans)}).id)
                rows, total = served.sql("SELECT count(*), max(n) FROM t, total").row(0)
                assert rows == total > seen and len(ids(served, "t")) >= rows
                seen = rows
        return plans

    with tdlab_serve() as (_, url), ThreadPoolExecutor(20) as threads:
        deadline = time.monotonic() + LOAD_SECONDS
        committed = list(threads.map(client, range(20)))
    for number, team in enumerate(teams):
        plans = sorted(plan for own in committed[number::4] for plan in own)
        assert lab.versions(f"{team}/t")["plan"].to_list()[1:] == plans
        assert (
            len(ids(lab, f"{team}/t"))
            == lab.read(f"{team}/total").collect().item()
            == len(plans) + 1
        )
    print(f"{sum(map(len, committed))} commits; {lab.verify()}")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_server_that_ends_in_a_plan_loses_nothing(lab, token, held, how):
    with tdlab_serve() as (server, url), td.connect(url, token) as served:
        served.sql("SELECT 1")
        with ThreadPoolExecutor() as thread:
            waiting = thread.submit(served.trigger, "load")
            wait_for("begun")
            children = psutil.Process(server.pid).children()
            server.send_signal(how)
            error = waiting.exception()
        assert server.wait() == (0 if how == signal.SIGTERM else -how)
    assert isinstance(error, td.PlanFailed if how == signal.SIGTERM else ServerError)
    wait_for(lambda: not any(map(is_alive, children)))
    put(99)  # The service will not give that batch again.
    Path("go").touch()
    with tdlab_serve() as (_, url), td.connect(url, token) as served:
        assert served.plan().status == ("canceled" if how == signal.SIGTERM else "failed")
        assert ids(served, "t") == ids(served, "copy") == [1]
        served.recover()
        assert ids(served, "t") == ids(served, "copy") == [1, 2]
        served.verify()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_it_serves_tls_and_fires_schedules(lab, token, monkeypatch):
    put(1)
    every_minute = td.CronTrigger("* * * * *")
    done = lab.register(passing("pub", "in.csv", "t", "load", trigger_by=every_minute))
    assert "only while `tdlab serve` runs" in done.notices[0]
    with lab._store.catalog.write() as db:
        db.execute(schema.schedules.update().values(tick=datetime.now(UTC) - timedelta(minutes=2)))
    write_certificate("lab.pem")
    with tdlab_serve("--tls-certificate", "lab.pem") as (_, url):
        assert url.startswith("https://127.0.0.1:")
        with pytest.raises(ServerError, match="certificate verify failed"):
            td.connect(url, token)
        monkeypatch.setenv("SSL_CERT_FILE", "lab.pem")
        with td.connect(url, token) as served:
            wait_for(lambda: served.versions("t").height)
            assert served.audit().filter(pl.col("plan") == 1)["user"].item() == "schedule"


def write_certificate(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=lab")
    now, address = datetime.now(UTC), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    draft = draft.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    Path(path).write_bytes(draft.sign(key, hashes.SHA256()).public_bytes(pem) + private)


def test_a_server_that_cannot_start_says_why(host, capsys):
    for words, complaint in [
        (["--port", host.url.rpartition(":")[2]], "Choose another with --port"),
        (["--port", "99999"], "Choose another with --port"),
        (["--tls-certificate", "none.pem"], "cannot be loaded"),
        (["--query-seconds", "0"], "above 0"),
        (["--lab", host.url], "is a server"),
    ]:
        assert main(["serve", *words]) and complaint in capsys.readouterr().err


def test_an_interrupt_reaches_a_plan_that_runs_elsewhere_and_drops_nothing(lab, team, held):
    with td.Lab(lab.path) as other:
        plan = other.trigger("load", wait=False)
        try:
            wait_for("begun")
            team.user("ann", main="trigger").plan(plan.id).interrupt()
        finally:
            put(99)  # The service will not give that batch again.
            Path("go").touch()
    assert plan.error == f"Plan {plan.id} was interrupted."
    assert lab.audit().select("user", "action").row(-1) == ("ann", "interrupt")
    lab.recover()
    assert ids(lab, "copy") == [1, 2]
