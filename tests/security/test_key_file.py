import errno
import os
from concurrent.futures import ThreadPoolExecutor

from tabsdata_lab.security.keys import load_key


def test_first_uses_agree_on_one_private_key_without_hard_links(key_file, monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda _: load_key().fingerprint("text"), range(8)))
    assert seen == {load_key().fingerprint("text")}
    assert len(key_file.read_text().splitlines()) == 1
    assert key_file.stat().st_mode & 0o077 == 0
