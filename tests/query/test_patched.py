"""Every reader answers alike for a version with patches, and for its rows stored plainly."""

from dataclasses import replace

from tabsdata_lab.query.diff import diff_versions
from tabsdata_lab.query.explorer import page, profile
from tabsdata_lab.remote.routes import _rows_of


def test_every_reader_applies_a_patch(store, patch, sql):
    old = store({"id": [1, 2, 3], "v": ["a", "b", "c"]})
    new = patch(old, {"id": [1, 4], "v": ["x", "y"]}, [3, 2, 4])
    for confined in (False, True, ("/nowhere/",)):
        assert sql("SELECT list(v) FROM t", t=new, confined=confined).item().to_list() == [*"xcy"]
    assert sql("SELECT v FROM t", t=replace(new, skip=1))["v"].to_list() == [*"cy"]
    assert sql("SELECT v FROM t@1..2", t=[old, new])["v"].to_list() == [*"abcxcy"]
    assert page(new, offset=0, limit=9, sort=[("v", True)]).rows["id"].to_list() == [4, 1, 3]
    assert profile(new, ["id"])[0].distinct == 3
    assert diff_versions(old, new, "id").counts == {"added": 1, "removed": 1, "changed": 1}
    assert [v for batch in _rows_of(new, None, 2).batches for v in batch["v"]] == [*"xc"]
