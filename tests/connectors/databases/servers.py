"""Database servers of the tests' own, on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from support import wait_for

PASSWORD = "pl@nted/pa55:word"
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0


def lacking(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


def need(*modules):
    for module in modules:
        if find_spec(module) is None:
            lacking(module)


def program(name):
    folders = [os.environ["PATH"], "/usr/sbin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or lacking(name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    user = None

    def __init__(self):
        self.port = free_port()
        # Not under pytest's own folder, which another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="tdlab-server-"))
        self.process = None

    def __enter__(self):
        try:
            if self.user:
                shutil.chown(self.folder, self.user)
            assert self.launch(self.initializer()).wait() == 0, self.log()
            self.start()
            self.admin(self.create_user)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)

    def launch(self, command):
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=log, user=self.user, cwd=self.folder
            )

    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        self.process = self.launch(self.command())

        def answers():
            assert self.process.poll() is None, self.log()
            with suppress(sa.exc.OperationalError):
                return self.admin("SELECT 1")

        wait_for(answers)

    def stop(self):
        self.kill()

    def kill(self):
        main = psutil.Process(self.process.pid)
        main.suspend()  # so that it starts no more children
        children = main.children(recursive=True)
        for process in [main, *children]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_for(lambda: not any(map(is_alive, children)))

    def admin(self, sql, database=None):
        return execute(self.admin_url(database), sql)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def execute(url, sql):
    """Runs statements that are separated by `; `, and returns the rows of the last."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect().execution_options(no_parameters=True) as connection:
        for statement in sql.split("; "):
            result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


class Postgres(Server):
    user = "nobody" if IS_ROOT else None  # PostgreSQL refuses to run as root
    create_user = f"CREATE USER tester PASSWORD '{PASSWORD}'"
    settings = ()

    def initializer(self):
        need("adbc_driver_postgresql", "psycopg")
        return [
            program("initdb"),
            "-D",
            "data",
            "-U",
            "admin",
            "-E",
            "UTF8",
            "--no-sync",
            "--no-locale",
        ]

    def command(self):
        rules = self.folder / "data" / "pg_hba.conf"
        rules.write_text("host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n")
        place = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        settings = ["--fsync=off", "--timezone=Asia/Kolkata", *self.settings]
        return [program("postgres"), "-D", "data", *place, *settings]

    def stop(self):
        # Killed, it would leave its shared memory behind.
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def admin_url(self, database):
        return f"postgresql+psycopg://admin@127.0.0.1:{self.port}/{database or 'postgres'}"

    def create(self, name):
        self.admin(f"CREATE DATABASE {name} OWNER tester")


class LogicalPostgres(Postgres):
    settings = ("--wal_level=logical", "--autovacuum=off")


class MariaDB(Server):
    create_user = f"CREATE USER tester IDENTIFIED BY '{PASSWORD}'"

    def options(self):
        user = ["--user=root"] if IS_ROOT else []
        return [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            *user,
            "--innodb-log-file-size=16M",
        ]

    def initializer(self):
        need("pymysql")
        access = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        return [program("mariadb-install-db"), *self.options(), *access]

    def command(self):
        place = [
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
        ]
        # Lax and far from UTC, as the connector must not rely on a server's settings.
        settings = [
            "--sql-mode=",
            "--default-time-zone=+05:30",
            "--innodb-flush-log-at-trx-commit=2",
        ]
        return [program("mariadbd"), *self.options(), *place, "--skip-name-resolve", *settings]

    def admin_url(self, database):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{database or ''}"

    def create(self, name):
        self.admin(f"CREATE DATABASE {name} CHARACTER SET utf8mb4; GRANT ALL ON {name}.* TO tester")


class RunningMySQL(MariaDB):
    """A spare MySQL on a loopback port, whose root has no password. No test starts or stops it."""

    def __init__(self, port):
        self.port = port
        self.admin(f"CREATE USER IF NOT EXISTS tester IDENTIFIED BY '{PASSWORD}'")
