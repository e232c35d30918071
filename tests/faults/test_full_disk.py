import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from faults.pipeline import build, check_catches_up, check_settled
from support import python

FILLING = """
import os, sys
import tabsdata_lab as td
from faults.pipeline import build, check_catches_up, check_settled

lab = build(td.Lab("disk/lab"))
refused = 0
with open("acknowledged", "w", buffering=1) as acknowledged:
    for free in range(0, 300_000, 8_192):
        with open("disk/filler", "wb") as filler:
            space = os.statvfs("disk")
            filler.write(bytes(max(space.f_bavail * space.f_frsize - free, 0)))
        try:
            print(lab.trigger("load").id, file=acknowledged)
        except td.TabsdataError as error:
            assert "space" in str(error) or "disk is full" in str(error), error
            assert "fault of its own" not in str(error), error
            refused += 1
        os.remove("disk/filler")
        check_settled(lab)
check_catches_up(lab)
print(refused)
"""


def test_a_full_disk_fails_the_plan_and_changes_nothing(monkeypatch):
    """The disk is a small file system in memory, which only the test's own process sees."""
    Path("disk").mkdir()
    mounting = 'mount -t tmpfs -o size=16m none disk && exec "$@"'
    apart = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounting, "-"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this system lets no process mount a file system of its own")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    done = subprocess.run([*apart, sys.executable, "-c", FILLING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 0
    assert Path("acknowledged").read_text()


def test_a_quota_fails_the_plan_and_changes_nothing(lab):
    """A limit on file size makes writes fail as a full disk does, at each size in turn."""
    pytest.importorskip("resource")
    code = """
        import resource, signal, sys
        import tabsdata_lab as td

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        lab = td.Lab()
        for limit in range(100, 400_000, 12_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                print(lab.trigger("load").id)
            except td.TabsdataError as error:
                assert "fault of its own" not in str(error), error
                print("refused", file=sys.stderr)
    """
    build(lab).close()
    with python(code, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        acknowledged, refusals = writer.communicate()
    assert (writer.returncode, "refused" in refusals) == (0, True), refusals
    Path("acknowledged").write_text(acknowledged)
    check_settled(lab)
    check_catches_up(lab)
