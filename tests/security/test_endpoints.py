import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url

import tabsdata_lab as td
from tabsdata_lab.security.redaction import LogRedactor, Redactor
from tabsdata_lab.security.secrets import as_secret, reveal


@pytest.mark.parametrize(
    ("template", "value"),
    [
        *(
            ("postgresql://ann:{}@db:5432/shop?application_name=a@b", value)
            for value in ["plain", "p%40ss", "p@ss/w#rd", "12/x", "a?b=c", "a:b", "12;a=b", "a b"]
        ),
        ("postgresql://ann:{}@[::1]:5432/shop", "pw"),
        ("postgresql://ann%40server:{}@db/shop", "pw"),
        ("mysql+pymysql://db/shop?user=ann&password={}&ssl=1", "pw"),
        ("mssql+pyodbc:///?odbc_connect=DRIVER%3Dx%3BPWD%3D{}%3BUID%3Dann", "a%21b"),
        ("mssql://db:1433;user=ann@corp;password={};database=shop", "p@x"),
        ("Driver=x;UID=ann;PWD={};Encrypt=yes", "{a;b}}c}"),
        ("host=db password={} user=ann", "'a b'"),
        ("https://host:8443/@team/a.csv?sv=1&sig={}&se=2", "a%2Bb="),
        ("https://host/a.csv?X-Amz-Expires=5&X-Amz-Signature={}", "00ff"),
        ("https://{}@host/a.csv", "token"),
        ("https://ann:{}@host/a.csv", "p/w"),
    ],
)
def test_a_credential_is_split_out_of_an_address(template, value):
    endpoint = td.Endpoint(template.format(value))
    assert endpoint.label == template.format("***")
    assert repr(endpoint.resolve()) == f"<Resolved {endpoint.label}>"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann@db:5432/shop?application_name=a@b",
        "abfss://box@account.dfs.core.windows.net/a.csv",
        "s3://bucket/key=1/a@b.csv",
        "https://host:80/a@b.csv?q=1",
        "sqlite:///C:/a@b.db",
    ],
)
def test_an_address_without_one_stays_as_it_is(url):
    assert td.Endpoint(url).label == td.Endpoint(url).resolve().url == url


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_login_reaches_the_driver_intact(user, password):
    credentials = td.UserPasswordCredentials(user, password)
    by_object = td.Endpoint("postgresql://old:old@db/shop", credentials).resolve()
    by_url = td.Endpoint(by_object.url).resolve()
    for each in (by_object, by_url):
        url = make_url(each.url)
        assert (url.username, url.password, url.host) == (user, password, "db")
        assert (each.user, each.password) == (user, password)


def test_a_connection_is_looked_up_late_and_may_refer_to_other_secrets(lab, monkeypatch):
    endpoint = td.Endpoint(td.Connection("lake"))
    assert (endpoint.scheme, endpoint.label) == (None, "connection lake")
    keys = td.S3AccessKeyCredentials("the-id", td.EnvironmentSecret("LAKE_KEY"))
    lab.connections.add("lake", "s3://lake", credentials=keys, region="eu", secure=True)
    monkeypatch.setenv("LAKE_KEY", "the-key")
    assert endpoint.resolve().options == {
        "aws_access_key_id": "the-id",
        "aws_secret_access_key": "the-key",
        "region": "eu",
        "secure": "true",
    }


def test_every_field_of_a_credential_is_a_secret_that_no_repr_shows(planted):
    value = planted.password
    for credentials, field in [
        (td.UserPasswordCredentials("ann", value), "password"),
        (td.S3AccessKeyCredentials(value, value), "aws_secret_access_key"),
        (td.AzureAccountKeyCredentials("ann", value), "account_key"),
        (td.GCPServiceAccountKeyCredentials(value), "service_account_key"),
        (td.SalesforceTokenCredentials("ann", value, value), "security_token"),
    ]:
        assert getattr(credentials, field).secret_value == value
        assert all(isinstance(each, td.Secret) for each in vars(credentials).values())
        planted.not_in(credentials, vars(credentials), vars(td.Endpoint("s3://b", credentials)))
    assert reveal(as_secret(value, "token")) == reveal(value) == value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lab: td.UserPasswordCredentials("ann", None), "password is missing. Give text"),
        (lambda lab: td.Endpoint("s3://b", ("a", "b")), "cannot be of type tuple"),
        (lambda lab: td.EnvironmentSecret("NOT_SET").secret_value, "NOT_SET is not set"),
        (lambda lab: td.Secret("two words"), "not a secret's name"),
        (lambda lab: td.Secret("api").secret_value, "Store it with `tdlab secret set api`"),
        (lambda lab: lab.secrets.set("api", ""), "is empty, so nothing was stored"),
        (lambda lab: lab.secrets.set("api", b"x"), "of type bytes"),
        (lambda lab: lab.secrets.set("api", "x" * 70_000), "longer than 65,536"),
        (lambda lab: lab.secrets.remove("api"), "There is no secret 'api'"),
        (lambda lab: lab.connections.add("db", "db/shop"), "starts with its scheme"),
        (lambda lab: lab.connections.add("db", "s3://b", tags=[1]), "tags is of type list"),
        (lambda lab: lab.connections.test("db"), "tdlab connection add db URL"),
    ],
)
def test_bad_input_is_explained(lab, call, message):
    with pytest.raises(td.TabsdataError, match=message):
        call(lab)
    assert lab.secrets.list().is_empty() and lab.connections.list().is_empty()


def test_outside_a_run_a_secret_comes_from_the_lab_opened_last(lab):
    lab.secrets.set("api", "first")
    assert td.Secret("api").secret_value == "first"
    with td.Lab("other") as other:
        other.secrets.set("api", "second")
    assert td.Secret("api").secret_value == "second"


def test_each_spelling_of_a_value_is_redacted_and_a_short_one_only_as_a_word(planted):
    value, redact = planted.password, Redactor([planted.password, "sa"])
    for spelled in (value, quote(value), planted.escaped, json.dumps(value), repr(value.encode())):
        planted.not_in(redact(f"<{spelled}>"), redact(repr(spelled)) if spelled is value else "")
    assert redact("sales for sa, PWD%3Dsa") == "sales for ***, PWD%3D***"


@given(st.lists(st.integers(0, 120), max_size=6), st.sampled_from(["\n", "", "x" * 90]))
def test_a_value_is_redacted_wherever_the_log_is_cut(cuts, separator):
    text = separator.join(["start ", "topsecret-value", " and topsecret-value", " end"])
    log, edges = LogRedactor(Redactor(["topsecret-value"]), "<gap>"), [0, *sorted(cuts), None]
    shown = "".join(log.feed(text[a:b]) for a, b in zip(edges, edges[1:], strict=False))  # noqa: RUF007
    assert shown + log.rest() == text.replace("topsecret-value", "***")


def test_the_halves_of_a_value_beside_omitted_output_are_dropped():
    log = LogRedactor(Redactor(["topsecret-value"]), "<gap>")
    assert log.feed("one\ntopsecret-va<gap>secret-value\ntwo\n") == "one\n<gap>\ntwo\n"


class Vault(BaseHTTPRequestHandler):
    """A stand-in for the key-value engine, version 2, written from its documentation."""

    def do_GET(self):
        place = self.headers["X-Vault-Namespace"], self.path
        found = {
            (None, "/v1/secret/data/apps/shop"): {"password": "from-the-vault", "port": 5432},
            ("team", "/v1/kv/data/apps/shop"): {"password": "from-the-team"},
        }.get(place)
        status = 403 if self.headers["X-Vault-Token"] != "vault-token" else 200 if found else 404
        self.send_response(307 if self.path.endswith("moved") else status)
        self.send_header("Location", "/v1/secret/data/apps/shop")
        self.end_headers()
        body = {"data": {"data": found, "metadata": {"version": 1}}}
        self.wfile.write(json.dumps(body if status == 200 else {"errors": []}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def vault(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Vault) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HASHICORP", "TEAM"):
            monkeypatch.setenv(f"TDS_{name}_URL", f"http://127.0.0.1:{server.server_port}/")
            monkeypatch.setenv(f"TDS_{name}_TOKEN", "vault-token")
        yield server
        server.shutdown()


def test_a_run_reads_from_vault_and_shows_neither_value_nor_token(
    vault, lab, register, seen, monkeypatch
):
    register("""
@td.transformer([], "t")
def f():
    value = td.HashiCorpSecret("/apps/shop", "password").secret_value
    print(value, os.environ["TDS_HASHICORP_TOKEN"])
    return saw(value)
""")
    assert seen() == "from-the-vault"
    assert lab.runs("f")["log"].item() == "*** ***\n"
    monkeypatch.setenv("TDS_TEAM_NAMESPACE", "team")
    monkeypatch.setenv("TDS_TEAM_MOUNT", "kv")
    assert td.HashiCorpSecret("apps/shop", "password", "TEAM").secret_value == "from-the-team"
    assert td.HashiCorpSecret("apps/shop", "port").secret_value == "5432"


def test_vaults_refusals_are_explained(vault, monkeypatch):
    def fails(path, name, message, vault="HASHICORP"):
        with pytest.raises(td.TabsdataError, match=message):
            assert td.HashiCorpSecret(path, name, vault).secret_value

    fails("apps/shop", "pasword", "no field 'pasword'. Did you mean 'password'")
    fails("apps/none", "password", "404 .* Check the path")
    fails("moved", "password", "307 .* the active server")
    fails("apps/shop", "password", "TDS_OTHER_URL is not set", "OTHER")
    monkeypatch.setenv("TDS_HASHICORP_TOKEN", "expired-token")
    fails("apps/shop", "password", "403 .* TDS_HASHICORP_TOKEN is valid")
    vault.shutdown()
    vault.server_close()
    fails("apps/shop", "password", "cannot be reached")
